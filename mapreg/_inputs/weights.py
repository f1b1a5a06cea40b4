"""Check the weights of rows and of classes, and combine them."""

from numbers import Real
from typing import Any

import numpy as np

from mapreg._inputs.arrays import finite_reals, require_length
from mapreg._terms.columns import listing
from mapreg._typing import Array

# The share of all the weight that a class without any is given. It keeps that class's intercept
# finite, and its probability about this small.
TRACE = 1e-12


class NoWeightError(ValueError):
    """Every row has a weight of zero."""


def row_weights(sample_weight: Any, n_rows: int) -> Array | None:
    weights = some_weights(sample_weight, n_rows)
    require_weight(weights is None or bool(weights.any()))
    return weights


def require_weight(found: bool) -> None:
    if not found:
        raise NoWeightError("Every sample_weight is zero; at least one weight must be positive.")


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
        factors = _by_label(class_weight, classes.tolist())
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError(f"class_weight must be finite and not negative; got {class_weight}.")
    elif isinstance(class_weight, str) and class_weight == "balanced":
        factors = mass.sum() / np.count_nonzero(mass) / np.where(mass > 0, mass, 1)
    else:
        raise ValueError(f"class_weight must be None, 'balanced' or a dict; got {class_weight!r}.")
    return np.asarray(factors)


def _by_label(class_weight: dict[Any, Any], labels: list[Any]) -> Array:
    """As in scikit-learn, a number also names the text of its digits, and 1 is the default."""
    texts = {str(key): key for key in class_weight}
    keys = [label if label in class_weight else texts.get(label, label) for label in labels]
    unnamed = [label for label, key in zip(labels, keys, strict=True) if key not in class_weight]
    if unnamed and (stray := [key for key in class_weight if key not in keys]):
        raise ValueError(
            f"The classes {listing(unnamed)} are not in class_weight, which names {listing(stray)}."
        )
    return np.array([class_weight.get(key, 1) for key in keys], dtype=float)


def require_two_classes(classes: Array) -> None:
    if len(classes) < 2:
        raise ValueError(
            f"y has only one class, {listing(classes)}; a classifier needs two or more."
        )


def weight_floors(mass: Array, n_rows: int) -> Array | None:
    """The least weight of each class's rows, if some class has none, as in a bootstrap sample."""
    require_weight(bool(mass.any()))
    return None if mass.all() else (mass == 0) * (TRACE * mass.sum() / n_rows)
