"""What an estimator keeps of its random effects."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from mapreg._estimators.attributes import Attributes, columns_of
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._terms.columns import Columns


def random_attributes(applied: list[PriorBlocks], columns: Columns) -> Attributes:
    """The covariances under each target's priors, whose scales are filled in."""
    members = defaultdict(list)
    for k in applied[0].random_effects:
        members[applied[0].items[k].grouping].append(k)
    covariances, effects = {}, {}
    for grouping, blocks in members.items():
        terms = [columns.inputs[applied[0].items[k].by_effect[:, 0]] for k in blocks]
        order = np.argsort(np.concatenate(terms))
        parts = ([each.level_covariance(each.items[k]) for k in blocks] for each in applied)
        covariances[grouping] = np.array([block_diag(*each)[order][:, order] for each in parts])
        effects[grouping] = np.concatenate(terms)[order].tolist()
    return {"_covariances_": covariances, "_effects_": effects} if members else {}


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
        state |= random_attributes(
            [stated.with_scales(each) for each in scales], columns_of(estimator)
        )
        for target, saved in enumerate(states):
            priors = [
                prior._replace(grouping=stated.items[k].grouping) if k in keys else prior
                for k, prior in enumerate(saved.priors)
            ]
            states[target] = replace(saved, priors=priors)
