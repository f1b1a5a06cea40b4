"""Check the weights of rows and of classes, and combine them."""

from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils.class_weight import compute_class_weight

from mapreg._inputs.arrays import finite_reals, require_length
from mapreg._inputs.frames import listing
from mapreg._typing import Array


def row_weights(sample_weight: Any, n_rows: int) -> Array | None:
    weights = some_weights(sample_weight, n_rows)
    require_weight(weights is None or bool(weights.any()))
    return weights


def require_weight(found: bool) -> None:
    if not found:
        raise ValueError("Every sample_weight is zero; at least one weight must be positive.")


def some_weights(sample_weight: Any, n_rows: int) -> Array | None:
    """The weights of some of the rows, which may all be zero."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.full(n_rows, sample_weight)
    weights = finite_reals(sample_weight, "sample_weight")
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must have one dimension; its shape is {weights.shape}.")
    require_length(weights, "sample_weight", n_rows)
    if weights.min() < 0:
        raise ValueError(f"sample_weight is negative in row {weights.argmin()}.")
    return weights


def class_weighted(
    class_weight: Any, classes: Array, labels: Array, weights: Array | None
) -> Array | None:
    """The row weights times their classes' weights."""
    if class_weight is None:
        return weights
    factors = class_factors(class_weight, classes, np.bincount(labels, weights, len(classes)))
    weighted: Array = factors[labels] * (1 if weights is None else weights)
    return weighted


def class_factors(class_weight: Any, classes: Array, mass: Array) -> Array:
    """The factor on each class, whose rows weigh `mass` without it."""
    if isinstance(class_weight, dict):
        factors = compute_class_weight(class_weight, classes=classes, y=classes)
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError(f"class_weight must be finite and not negative; got {class_weight}.")
    elif isinstance(class_weight, str) and class_weight == "balanced":
        factors = mass.sum() / np.count_nonzero(mass) / np.where(mass > 0, mass, 1)
    else:
        raise ValueError(f"class_weight must be None, 'balanced' or a dict; got {class_weight!r}.")
    return np.asarray(factors)


def require_every_class(classes: Array, mass: Array) -> None:
    """Refuse data in which some class's intercept would be infinite."""
    if len(classes) < 2:
        raise ValueError(
            f"y has only one class, {listing(classes)}; a classifier needs two or more."
        )
    if not mass.all():
        raise ValueError(
            f"Every row of class {listing(classes[mass == 0])} has a weight of zero. "
            "Give that class some weight, or drop its rows."
        )
