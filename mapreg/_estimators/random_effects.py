"""What an estimator keeps of its random effects."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mapreg._estimators.attributes import Attributes, columns_of
from mapreg._posterior.unseen import level_variance
from mapreg._priors.prior_blocks import PriorBlocks


def random_attributes(applied: list[PriorBlocks]) -> Attributes:
    """The covariances under each target's priors, whose scales are filled in."""
    covariances = {
        applied[0].items[k].grouping: np.array(
            [[[level_variance(each, each.items[k])]] for each in applied]
        )
        for k in applied[0].random_effects
    }
    return {"_covariances_": covariances} if covariances else {}


def mark_random_effects(estimator: Any) -> None:
    """Find them in a model of format 3, which saved their scales but not which they were."""
    state = vars(estimator)
    if not (isinstance(state.get("prior"), Mapping) and {"_levels_", "prior_"} <= state.keys()):
        return
    by_target = state["prior_"] if isinstance(state["prior_"], list) else [state["prior_"]]
    if not all(
        isinstance(each, dict) and list(each) == list(estimator.prior) for each in by_target
    ):
        return  # the prior was changed after the fit
    with suppress(ValueError):  # or changed to one that is not valid
        stated = PriorBlocks.of(estimator.prior, columns_of(estimator))
        states = state["posterior_"]._states if "posterior_" in state else []
        spread = states[0].column_scales if states else None
        stated = replace(stated, spread=np.ones(stated.n_features) if spread is None else spread)
        keys = {k: stated.items[k].key for k in stated.random_effects}
        scales = [{k: priors[key].scale for k, key in keys.items()} for priors in by_target]
        state |= random_attributes([stated.with_scales(each) for each in scales])
        for target, saved in enumerate(states):
            priors = [
                prior._replace(grouping=stated.items[k].grouping) if k in keys else prior
                for k, prior in enumerate(saved.priors)
            ]
            states[target] = replace(saved, priors=priors)
