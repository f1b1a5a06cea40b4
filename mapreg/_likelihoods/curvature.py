"""Minus the Hessian of a log-likelihood in its scores, in whichever form it has.

Every form has a `diagonal`, shaped (n_scores, n_rows) as the scores are, and a product with
changes of the scores, shaped (..., n_scores, n_rows).
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from mapreg._typing import Array


class Diagonal(NamedTuple):
    """Each score is on its own, as in a generalised linear model."""

    diagonal: Array

    def times(self, change: Array) -> Array:
        return np.asarray(self.diagonal * change)

    def weighted(self, weights: Array) -> Self:
        return type(self)(self.diagonal * weights)

    def matrices(self) -> Array:
        """Each row's, shaped (n_rows, n_scores, n_scores)."""
        return np.asarray(self.diagonal.T[:, :, None] * np.eye(len(self.diagonal)))


class ByRow(NamedTuple):
    """A symmetric matrix for each row. `upper` has its entries in `numpy.triu_indices`' order."""

    diagonal: Array
    upper: Array

    @classmethod
    def of(cls, entries: Array) -> Self:
        """From entries shaped (n_scores, n_scores, n_rows)."""
        each = np.arange(len(entries))
        return cls(entries[each, each], entries[np.triu_indices(len(entries), 1)])

    def pairs(self) -> list[tuple[int, int, Array]]:
        """Each pair of scores, and its entry for each row."""
        return list(zip(*np.triu_indices(len(self.diagonal), 1), self.upper, strict=True))

    def times(self, change: Array) -> Array:
        product: Array = self.diagonal * change
        for one, other, entry in self.pairs():
            product[..., one, :] += entry * change[..., other, :]
            product[..., other, :] += entry * change[..., one, :]
        return product

    def weighted(self, weights: Array) -> Self:
        return type(self)(self.diagonal * weights, np.where(weights, self.upper, 0) * weights)

    def matrices(self) -> Array:
        matrices = Diagonal(self.diagonal).matrices()
        for one, other, entry in self.pairs():
            matrices[:, one, other] = matrices[:, other, one] = entry
        return matrices


class Bordered(ByRow):
    """One in which a score meets only the first and its own neighbours, in that order."""

    def pairs(self) -> list[tuple[int, int, Array]]:
        others = range(1, len(self.diagonal))
        places = [*((0, k) for k in others), *pairwise(others)]
        return [(*pair, entry) for pair, entry in zip(places, self.upper, strict=True)]


class Softmax(NamedTuple):
    """diag(p) - outer(p, p) for each row. Its diagonal is kept apart, as 1 - p loses digits."""

    diagonal: Array
    probability: Array  # times the root of any weight

    def times(self, change: Array) -> Array:
        """It overwrites `change`, since the arrays are as long as X."""
        coupled = self.probability * change
        coupled -= coupled.sum(axis=-2, keepdims=True)
        coupled *= self.probability
        change *= self.diagonal
        change += coupled
        return change

    def weighted(self, weights: Array) -> Self:
        return type(self)(self.diagonal * weights, self.probability * weights**0.5)

    def matrices(self) -> Array:
        matrices: Array = -self.probability.T[:, :, None] * self.probability.T[:, None]
        each = np.arange(len(self.diagonal))
        matrices[:, each, each] = self.diagonal.T
        return matrices


class Operator(NamedTuple):
    """That of a likelihood which ties rows together, as Cox's does. It includes the weights."""

    diagonal: Array
    times: Callable[[Array], Array]
    # Each row's pull along a change of the scores: the derivative of the slope in its log-weight.
    influence: Callable[[Array], Array]
    # What X' W X lacks of X' diag(diagonal) X, from blocks of X's rows; and the numbers that it
    # holds for each column.
    shared: Callable[[Iterable[tuple[slice, Array]]], Array]
    rank: int


RowCurvature: TypeAlias = Diagonal | ByRow | Softmax
Curvature: TypeAlias = RowCurvature | Operator


def row_matrices(curvature: Curvature) -> Array:
    """Those of a sum over rows, shaped (n_rows, n_scores, n_scores)."""
    assert not isinstance(curvature, Operator)
    return curvature.matrices()
