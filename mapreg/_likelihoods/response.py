"""What is observed of some rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mapreg._typing import Array


@dataclass(frozen=True, eq=False)
class Response:
    """Each row's y and weight. A y with censoring has a field for the time and one for the event.

    A weight multiplies its row's term of the log-likelihood. If it also says that y is the mean of
    that many observations, it is the row's precision too, which later reweighting leaves alone.
    """

    y: Array
    weights: Array | None = None
    precisions: Array | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Array | slice) -> Self:
        weights = None if self.weights is None else self.weights[rows]
        precisions = None if self.precisions is None else self.precisions[rows]
        return type(self)(self.y[rows], weights, precisions)

    def repeated(self, count: int) -> Self:
        """Each row that many times in a row, at a weight of one."""
        precisions = None if self.precisions is None else self.precisions.repeat(count)
        return type(self)(self.y if count == 1 else self.y.repeat(count), None, precisions)

    def reweighted(self, weights: Array | None) -> Self:
        return type(self)(self.y, weights, self.precisions)

    @property
    def mass(self) -> Array:
        """The weights, or ones."""
        return np.ones(len(self.y)) if self.weights is None else self.weights

    def counted(self, scores: Array) -> tuple[Self, Array]:
        """The rows that have weight, and their scores. The others may overflow freely."""
        if self.weights is None or self.weights.all():
            return self, scores
        return self[self.weights > 0], scores[:, self.weights > 0]
