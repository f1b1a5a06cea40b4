"""Read a fit from an estimator's attributes, and put a new one there in one step."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from mapreg._terms.columns import Columns
from mapreg._typing import Array

Attributes: TypeAlias = dict[str, Any]

# The attributes that only some fits set, and which must not outlive theirs.
OPTIONAL = (
    "coef_",  # which a diagonal stream works out when it is read
    "feature_names_in_",
    "posterior_",
    "log_evidence_",
    "rank_",
    "cv_results_",
    "_stream_",
    "_others_",  # the intercept and the coefficients of each score after the first
    "_absorbs_intercept_",
    "_deferred_",
    "_targets_",  # the labels of y's columns
    "_levels_",  # of each category column
    "_unseen_",  # by column, for each target, a new level's mean and variance under its prior
    "_formula_",  # whose terms are then the columns that these attributes go by
    "_covariances_",  # by grouping column, for each target, that of its random effects
    "_effects_",  # by grouping column, the columns of those effects
    "_frame_library_",  # of the frame that the levels came in
    "_weighting_",  # of all the rows so far, unless their weights are stated copies
    "_weight_type_",  # the one that they were fitted under
)
# Those that a fit may leave to be worked out on first use, from the sums in its `_deferred_`.
DEFERRED = (
    *("history_", "log_posterior_", "log_likelihood_", "prior_", "prior_scale_", "posterior_"),
    *("noise_scale_", "alpha_", "rank_", "_stream_"),
)


def publish(estimator: object, attributes: Attributes, stale: Iterable[str] = ()) -> None:
    """Replace the estimator's fit. Another thread sees the old one or the new, never a mixture."""
    kept = dict(vars(estimator))  # in one step, since a reader may add to it
    for name in *OPTIONAL, *stale, *DEFERRED * ("_deferred_" in attributes):
        kept.pop(name, None)
    estimator.__dict__ = kept | attributes


def columns_of(estimator: object) -> Columns:
    state = vars(estimator)
    if "_formula_" in state:
        return Columns.of(state["_formula_"], state.get("_levels_", {}))
    return Columns(
        state.get("n_features_in_", 0), state.get("feature_names_in_"), state.get("_levels_", {})
    )


def column_attributes(columns: Columns) -> Attributes:
    """What `columns_of` reads."""
    count, names, formula = columns.count, columns.names, columns.formula
    if formula:
        count = len(formula.inputs)
        names = np.array(formula.inputs, dtype=object) if formula.named else None
    found = {"feature_names_in_": names, "_levels_": columns.levels or None, "_formula_": formula}
    return {k: value for k, value in found.items() if value is not None} | {"n_features_in_": count}


def has_intercept(estimator: Any) -> bool:
    """Whether the fit has a column of ones, which a formula may have taken away."""
    if "_absorbs_intercept_" in vars(estimator):
        return True
    formula = vars(estimator).get("_formula_")
    return bool(estimator.fit_intercept and (formula is None or formula.intercept))


def dense_coef(estimator: Any) -> Array:
    coef = estimator.coef_
    return np.asarray(coef.toarray() if sparse.issparse(coef) else coef)


def first_and_others(coef: Array, intercept: Array | None) -> Attributes:
    """The first score's `coef_` and `intercept_`, with those of the others kept apart."""
    intercept = np.zeros(len(coef)) if intercept is None else intercept
    others = np.column_stack([intercept, coef])[1:]
    return {"coef_": coef[0], "intercept_": intercept[0], "_others_": others}


def all_coef(estimator: Any) -> Array:
    """`coef_`, above the coefficients of any scores that it leaves out."""
    coef, others = dense_coef(estimator), vars(estimator).get("_others_")
    return coef if others is None else np.vstack([coef, others[:, 1:]])


def all_intercepts(estimator: Any) -> Any:
    others = vars(estimator).get("_others_")
    return estimator.intercept_ if others is None else np.append(estimator.intercept_, others[:, 0])


def last_coefficients(estimator: Any) -> Array | None:
    """The intercept and the coefficients of each score, for a warm start; None before any fit."""
    if "coef_" not in vars(estimator):
        return None
    coef = np.atleast_2d(all_coef(estimator))
    return np.column_stack([np.broadcast_to(all_intercepts(estimator), len(coef)), coef])


def by_target(values: list[Any]) -> Any:
    """One target's value as it is, and several in an array."""
    stacked = np.array(values, dtype=float)
    return stacked if len(values) > 1 else stacked[0] if stacked.ndim > 1 else float(stacked[0])
