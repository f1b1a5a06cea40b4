"""Match an earlier fit's posterior, given as the prior, to the model being fitted."""

from typing import Any

import numpy as np

from mapreg._fit.posterior_prior import PosteriorPrior
from mapreg._inputs.alerts import warn
from mapreg._inputs.frames import order_of_targets
from mapreg._planner.costs import MAX_MATRIX_SIDE
from mapreg._posterior.public import Posterior
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._terms.columns import Columns, listing
from mapreg._terms.terms import label
from mapreg._typing import Array


def require_same_model(
    posterior: Posterior, fit_intercept: bool, classes: Array | None, n_targets: int
) -> None:
    intercept = posterior._states[0].origin.intercept
    if bool(intercept) != fit_intercept:
        raise ValueError(
            f"The prior is the posterior of a model with fit_intercept={bool(intercept)}. "
            "Give this model the same."
        )
    outcome = _outcome(classes, n_targets)
    given = _outcome(posterior._classes, len(posterior._states))
    if outcome != given:
        raise ValueError(
            f"The prior is the posterior of a model of {given}, but y has {outcome}. They must be "
            "the same; for rows that lack a class, use partial_fit and give classes."
        )
    if posterior._states[0].raw.size > MAX_MATRIX_SIDE + 1:
        raise ValueError(
            f"A posterior serves as a prior for up to {MAX_MATRIX_SIDE:,} coefficients."
        )


def matched(
    posterior: Posterior, columns: Columns, target_labels: list[Any] | None, stated: PriorBlocks
) -> list[PosteriorPrior]:
    """The prior of each target, or of a classifier, in the order of these columns and targets."""
    known = posterior._columns
    _, shift, _ = posterior._states[0].origin
    new, means, variances = _new_levels(posterior, columns)
    order = _order(known if known is None else np.append(known, new), len(shift), columns)
    priors = [
        part.as_prior().with_more(means[k], 1 / variances[k]).reordered(order)
        for k, part in enumerate(posterior._parts)
    ]
    if posterior._targets and target_labels:
        priors = [priors[k] for k in order_of_targets(target_labels, posterior._targets)]
    return [prior.of_contrasts() for prior in priors] if stated.smooth else priors


def _outcome(classes: Any, n_targets: int) -> str:
    if classes is None:
        return f"{n_targets} numeric target{'s' * (n_targets > 1)}"
    labels = np.asarray(classes)  # 1, 1.0 and True are one label
    return f"the classes {(labels.astype(int) if labels.dtype.kind in 'fb' else labels).tolist()}"


def _new_levels(posterior: Posterior, columns: Columns) -> tuple[list[str], Array, Array]:
    """The names of the levels that the earlier fit lacked, and their priors for each target."""
    known = set(() if posterior._columns is None else posterior._columns)
    flat = [[0, np.inf]] * len(posterior._states)
    names: list[str] = []
    priors: list[Any] = []
    for column in columns.levels:
        if (name := columns.name(column)) in posterior._levels:
            coef_names = columns.category(column).coef_names(columns.name)
            new = [coef_name for coef_name in coef_names if coef_name not in known]
            if new and name not in posterior._unseen and _has_prior(posterior, name):
                raise ValueError(
                    f"The prior is a posterior that lacks {listing(new)}, and its own prior said "
                    "nothing of a new level. Declare every level in the column's dtype from the "
                    "first fit on, or use partial_fit."
                )
            names += new
            priors += [posterior._unseen.get(name, flat)] * len(new)
    means, variances = np.reshape(priors, (len(names), len(flat), 2)).T
    return names, means, variances.clip(1e-200)


def _has_prior(posterior: Posterior, name: str) -> bool:
    """Whether the levels of this column had one that was not flat."""
    part = posterior._parts[0]
    levels = {f"{name}[{label(level)}]" for level in posterior._levels[name]}
    free = part.layout.table(part.penalty.flat | part.fixed, True)[0, part.origin.intercept :]
    assert posterior._columns is not None
    return not free[[each in levels for each in posterior._columns]].all()


def _order(known: Array | None, n_known: int, columns: Columns) -> Array:
    """The place in the posterior of each of the model's coefficients."""
    names = columns.known_names
    if known is not None and names is not None:
        places = {name: place for place, name in enumerate(known)}
        lacks = {"X": set(known) - set(names), "it": set(names) - set(known)}
        faults = [f"{who} lacks {listing(sorted(lost))}" for who, lost in lacks.items() if lost]
        if faults:
            raise ValueError(
                f"The prior is a posterior with other columns: {' and '.join(faults)}. "
                "Give X the columns of the earlier fit, in any order."
            )
        return np.array([places[name] for name in names])
    if n_known != columns.width:
        raise ValueError(
            f"The prior is the posterior of a model with {n_known} columns, but X has "
            f"{columns.width}. Give X the columns of the earlier fit."
        )
    if known is not None:
        warn(
            "The prior is a posterior with column names, but X has no names, so its columns are "
            "taken to be in the earlier fit's order. Pass a data frame to match them by name."
        )
    return np.arange(n_known)
