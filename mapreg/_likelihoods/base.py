"""What a likelihood provides."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from mapreg._typing import Array


class RowCurvature(NamedTuple):
    """Each row's negative Hessian in its scores.

    Entry (k, k) is `diagonal[k]`, and entry (k, l) is `-coupling[k] * coupling[l]`.
    """

    diagonal: Array
    coupling: Array | None = None


class Likelihood(ABC):
    """The log-density of y given scores of shape (n_scores, n_rows), which peaks at zero."""

    n_scores = 1
    quadratic = False  # if so, its curvature is one everywhere

    @abstractmethod
    def evaluate(self, y: Array, score: Array) -> tuple[Array, Array]:
        """Each row's log-density and its gradient, together because they share the work."""

    def total(self, y: Array, score: Array, weights: Array | None) -> tuple[float, Array]:
        """The weighted sum of the rows' log-densities, and its gradient."""
        values, slopes = self.evaluate(y, score)
        if weights is not None:
            values *= weights
            slopes *= weights
        return float(values.sum()), slopes

    @abstractmethod
    def curvature(self, score: Array) -> RowCurvature: ...

    @abstractmethod
    def constant_score(self, y: Array, weights: Array | None) -> Array:
        """The best scores if every row must have the same."""
