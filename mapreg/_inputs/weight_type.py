"""`weight_type`: whether a weight counts copies of its row, or divides its variance."""

from typing import Any, NamedTuple

import numpy as np

from mapreg._objective.data import PrecisionSums
from mapreg._typing import Array


class Weighting(NamedTuple):
    """What the weights of some rows show. It is all that "auto" and precision weights need."""

    n_rows: float = 0.0  # the rows whose weight is not zero
    total: float = 0.0
    log_weights: float = 0.0
    fractional: bool = False  # whether some weight is not a whole number
    repeated: bool = False  # whether some weight is neither 0 nor 1
    rates: bool = False  # whether some y is not a whole number

    @classmethod
    def of(cls, X: Any, y: Array, weights: Array | None) -> "Weighting":
        if weights is None:
            return cls.unweighted(len(y))._replace(rates=_has_fractions(y))
        y = y[weights > 0]
        weights = weights[weights > 0]
        return cls(
            n_rows=float(len(weights)),
            total=float(weights.sum()),
            log_weights=float(np.log(weights).sum()),
            fractional=bool((weights != np.floor(weights)).any()),
            repeated=bool((weights != 1).any()),
            rates=_has_fractions(y),
        )

    @classmethod
    def unweighted(cls, n_rows: int) -> "Weighting":
        return cls(float(n_rows), float(n_rows))

    def plus(self, other: "Weighting") -> "Weighting":
        return Weighting(
            n_rows=self.n_rows + other.n_rows,
            total=self.total + other.total,
            log_weights=self.log_weights + other.log_weights,
            fractional=self.fractional or other.fractional,
            repeated=self.repeated or other.repeated,
            rates=self.rates or other.rates,
        )

    def times(self, factor: float) -> "Weighting":
        """The weighting if each row counts as `factor` of a row."""
        return self._replace(
            n_rows=factor * self.n_rows,
            total=factor * self.total,
            log_weights=factor * self.log_weights,
        )

    @property
    def precision_sums(self) -> PrecisionSums:
        return PrecisionSums(self.n_rows, self.log_weights)

    def automatic_type(self, case_weights: bool) -> str:
        """Fractions cannot be copies, but R takes them so for counts and times, and so does this.

        "unstated" is for whole numbers, which fit as copies but may be either.
        """
        if self.fractional:
            return "frequency" if case_weights and not self.rates else "precision"
        return "unstated" if self.repeated else "frequency"


def _has_fractions(y: Array) -> bool:
    return y.dtype.names is None and bool((y != np.floor(y)).any())
