"""Directions that the data cannot see, such as a random walk's level, solved apart from the rest.

That keeps the digits that are lost if the walk is very stiff or loose, or runs far beyond the data.
With T = I - moves.T @ means, and V the inverse of the matrix without the anchors,

    inverse = T @ V @ T.T + moves.T @ diag(1 / precisions) @ moves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mapreg._linalg.factors import DenseFactor, Factor
from mapreg._typing import Array


class Anchors(NamedTuple):
    """For each direction: a move of theta, and a prior on the mean that measures that move."""

    moves: Array
    means: Array  # means @ moves.T = I
    precisions: Array  # of means @ theta; an infinite one holds it at zero

    def solve(self, solve_rest: Callable[[Array], Array], vector: Array) -> Array:
        """`inverse @ vector`, where `solve_rest` multiplies by V."""
        pulls = self.moves @ vector
        rest = solve_rest(vector - pulls @ self.means)
        return np.asarray(rest + (pulls / self.precisions - self.means @ rest) @ self.moves)


class AnchoredFactor(Factor):
    """The factor with the anchors, from the factor `rest` whose inverse is V."""

    def __init__(self, rest: Factor, anchors: Anchors, ridge: Array) -> None:
        self.rest = rest
        self.anchors = anchors
        self.ridge = ridge
        self.rank = rest.rank
        self.precise = rest.precise
        self.truncated = rest.truncated
        # A root of the inverse's second term.
        self.levels = (anchors.moves.T * anchors.precisions**-0.5)[:, anchors.precisions < np.inf]

    @property
    def n_normals(self) -> int:
        return self.rest.n_normals + int(self.levels.shape[1])

    def solve(self, vector: Array) -> Array:
        return self.anchors.solve(self.rest.solve, vector)

    def whitened(self, rows: Array) -> Array:
        centred = rows - rows @ self.anchors.moves.T @ self.anchors.means
        return np.hstack([self.rest.whitened(centred), rows @ self.levels])

    def draws(self, normal: Array) -> Array:
        first, second = np.hsplit(normal, [self.rest.n_normals])
        draws = self.rest.draws(first)
        draws -= draws @ self.anchors.means.T @ self.anchors.moves
        return np.asarray(draws + second @ self.levels.T)

    def variances_of(self, rows: Any) -> Array:
        if isinstance(self.rest, DenseFactor):  # whitening each row costs no more than the factor
            return super().variances_of(rows)
        moves, means, precisions = self.anchors
        moved = rows @ moves.T
        across = self.rest.draws(self.rest.whitened(means))  # means @ V
        change = 2 * (rows @ across.T) - moved @ (across @ means.T) - moved / precisions
        total = self.rest.variances_of(rows)
        return self._variances_by_difference(rows, total, (moved * change).sum(axis=1))

    def log_determinant(self) -> float:
        return self.rest.log_determinant() + float(np.log(self.anchors.precisions).sum())
