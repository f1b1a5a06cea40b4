"""Each column's mean and variance, in a form that can be merged."""

from typing import Any, NamedTuple

import numpy as np

from mapreg._matrix import design_matrix
from mapreg._matrix.base import WILD, require_finite, rounding_of
from mapreg._typing import Array


class WildEntryError(ValueError):
    """The column at this place has entries so large that its sums lose the others."""


class Spread(NamedTuple):
    weight: float
    mean: Array
    variance: Array

    @classmethod
    def of(cls, X: Any, weights: Array | None) -> "Spread":
        design = design_matrix(X, weights, True).centred(weights)
        weight = design.n_rows if weights is None else weights.sum()
        require_finite(design.shift)
        variance = design.variances(weights)
        require_finite(variance)
        return cls(float(weight), design.shift, variance)

    def require_tame(self, typical: Array) -> None:
        """Compare with the `typical` variances, which wild entries do not move.

        A column between 0 and 1 is spared, since a spline's or a kernel's is mostly its tails.
        """
        limit = np.maximum(WILD**4 * typical, 1 / 4)
        if (wild := (typical > 0) & (self.variance > limit)).any():
            raise WildEntryError(int(wild.argmax()))

    def merged(self, other: "Spread") -> "Spread":
        weight, gap = self.weight + other.weight, other.mean - self.mean
        gap[(self.variance + other.variance == 0) & (abs(gap) <= rounding_of(self.mean))] = 0
        share = other.weight / weight
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        return Spread(weight, self.mean + share * gap, variance)
