"""Match an earlier fit's posterior, given as the prior, to the model being fitted."""

from typing import Any

import numpy as np

from mapreg._inference.earlier import Earlier
from mapreg._inference.posterior import Posterior
from mapreg._inputs.alerts import warn
from mapreg._inputs.frames import listing, order_of_targets
from mapreg._priors.beliefs import Beliefs
from mapreg._typing import Array


def matched(posterior: Posterior, model: Any, n_targets: int, stated: Beliefs) -> list[Earlier]:
    """The prior of each target, or of a classifier, in the order of the model's columns."""
    intercept, shift, _ = posterior._records[0]["origin"]
    if bool(intercept) != model.fit_intercept:
        raise ValueError(
            f"The prior is the posterior of a model with fit_intercept={bool(intercept)}. "
            "Give this model the same."
        )
    own, given = (
        _outcome(getattr(model, "classes_", None), n_targets),
        _outcome(posterior._classes, len(posterior._records)),
    )
    if own != given:
        raise ValueError(
            f"The prior is the posterior of a model of {given}, but y has {own}. They must be "
            "the same; for rows that lack a class, use partial_fit and give classes."
        )
    order = _order(posterior._columns, len(shift), model)
    priors = [part.as_prior().reordered(order) for part in posterior._parts]
    if posterior._targets and (labels := getattr(model, "_targets_", None)):
        priors = [priors[k] for k in order_of_targets(labels, posterior._targets)]
    return [prior.of_contrasts() for prior in priors] if stated.smooth else priors


def _outcome(classes: Any, n_targets: int) -> str:
    if classes is None:
        return f"{n_targets} numeric target{'s' * (n_targets > 1)}"
    labels = np.asarray(classes)  # 1, 1.0 and True are one label
    return f"the classes {(labels.astype(int) if labels.dtype.kind in 'fb' else labels).tolist()}"


def _order(known: Array | None, n_known: int, model: Any) -> Array:
    """The place in the posterior of each of the model's columns."""
    names = getattr(model, "feature_names_in_", None)
    if known is not None and names is not None:
        places = {name: place for place, name in enumerate(known)}
        lacks = {"X": set(known) - set(names), "it": set(names) - set(known)}
        faults = [f"{who} lacks {listing(sorted(own))}" for who, own in lacks.items() if own]
        if faults:
            raise ValueError(
                f"The prior is a posterior with other columns: {' and '.join(faults)}. "
                "Give X the columns of the earlier fit, in any order."
            )
        return np.array([places[name] for name in names])
    if n_known != model.n_features_in_:
        raise ValueError(
            f"The prior is the posterior of a model with {n_known} columns, but X has "
            f"{model.n_features_in_}. Give X the columns of the earlier fit."
        )
    if known is not None:
        warn(
            "The prior is a posterior with column names, but X has no names, so its columns are "
            "taken to be in the earlier fit's order. Pass a data frame to match them by name."
        )
    return np.arange(n_known)
