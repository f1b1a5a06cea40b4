"""A factor of a diagonal plus the Gram matrix of a few rows, in the space of those rows.

With S = diag(ridge)**-0.5, A = root @ S and the kernel K = I + A @ A.T (Woodbury 1950),

    inverse(root.T @ root + diag(ridge)) = S @ (I - A.T @ inverse(K) @ A) @ S.
"""

from typing import Any, Self

import numpy as np
from scipy.linalg import lapack

from mapreg._caching import cached_property
from mapreg._linalg.factors import (
    EPS,
    WELL_CONDITIONED,
    Cholesky,
    DiagonalFactor,
    Factor,
    rank_tolerance,
    row_squares,
)
from mapreg._linalg.operator import Operator
from mapreg._threads import blas_held, blas_released
from mapreg._typing import Array


class Woodbury(Factor):
    """`rows` is A and `kernel` a factor of K. Every entry of the ridge is positive and finite."""

    def __init__(self, rows: Array | Operator, ridge: Array, kernel: Factor) -> None:
        self.rows = rows
        self.ridge = ridge
        self.kernel = kernel
        self.spread = ridge**-0.5
        self.rank = len(ridge)

    @classmethod
    def by_cholesky(cls, rows: Array | Operator, ridge: Array, gram: Array) -> Self:
        """From `gram` = A @ A.T, which is quick but squares the condition number."""
        factor = cls(rows, ridge, Cholesky(gram, np.ones(len(gram))))
        condition = 1 + float(abs(gram).sum(axis=0).max())  # no eigenvalue of K is below one
        factor.precise = condition * WELL_CONDITIONED < 1
        factor.error = 10 * EPS * condition
        return factor

    @cached_property
    def explained(self) -> Array:
        """E, with E.T @ E = A.T @ inverse(K) @ A."""
        return np.asarray(self.kernel.inverse_root.T @ self.rows)

    @cached_property
    def _root_core(self) -> Array:
        """G = inverse(I + sqrt(I - E @ E.T)), so that sqrt(I - E.T @ E) = I - E.T @ G @ E."""
        _, singular, axes = np.linalg.svd(self.kernel.inverse_root)
        return np.asarray(axes.T / (1 + singular) @ axes)

    def _shrunk(self, rows: Array) -> Array:
        """`rows @ sqrt(I - E.T @ E)`."""
        return np.asarray(rows - rows @ self.explained.T @ self._root_core @ self.explained)

    def whitened(self, rows: Array) -> Array:
        return self._shrunk(rows * self.spread)

    def draws(self, normal: Array) -> Array:
        return np.asarray(self._shrunk(normal) * self.spread)

    def solve(self, vector: Array) -> Array:
        scaled = vector * self.spread
        dual = self.kernel.solve(scaled @ self.rows.T)
        return np.asarray((scaled - dual @ self.rows) * self.spread)

    def variances_of(self, rows: Any) -> Array:
        explained = row_squares(rows @ (self.explained * self.spread).T)
        return self._variances_by_difference(rows, rows**2 @ self.spread**2, explained)

    def shrinkage(self) -> Array:
        return np.asarray(np.maximum(1 - row_squares(self.explained.T), 0))

    def degrees_of_freedom(self) -> float:
        return self.kernel.degrees_of_freedom()

    def log_determinant(self) -> float:
        return float(np.log(self.ridge).sum()) + self.kernel.log_determinant()


class SpectralWoodbury(Woodbury):
    """For an ill-conditioned A = turn @ diag(singular) @ axes: turn.T @ A has a diagonal kernel."""

    def __init__(self, rows: Array, ridge: Array) -> None:
        self.turn, singular, self.axes = _wide_svd(rows)
        kernel = DiagonalFactor(singular**2, np.ones(len(singular)))
        turned = singular[:, None] * self.axes
        super().__init__(turned, ridge, kernel)
        self.explained = kernel.whitened(turned.T).T

    def solve(self, vector: Array) -> Array:
        """Woodbury's difference would cancel, so the span of the rows is solved apart."""
        scaled = vector * self.spread
        along = self.axes @ scaled
        across = scaled - along @ self.axes
        across -= (self.axes @ across) @ self.axes  # the first projection leaves its rounding
        # A gradient lies in that span, but for rounding, which a faint ridge would blow up.
        rounding = rank_tolerance(len(along)) * np.linalg.norm(scaled)
        along *= abs(along) > rounding
        across *= np.linalg.norm(across) > rounding
        return np.asarray((self.kernel.solve(along) @ self.axes + across) * self.spread)


def _wide_svd(rows: Array) -> tuple[Array, Array, Array]:
    """The SVD with a singular value for each row, by way of the QR factor of the transpose."""
    count, width = rows.shape
    columns = np.pad(rows, [(0, 0), (0, max(count - width, 0))]).T
    with blas_held(), blas_released(columns.size * count):
        packed, reflections, _ = lapack.dgeqrt(min(32, count), columns, overwrite_a=True)
        turn, singular, axes = np.linalg.svd(np.triu(packed[:count]).T)
        axes = np.pad(axes, [(0, 0), (0, len(columns) - count)])
        axes = lapack.dgemqrt(packed, reflections, axes.T, overwrite_c=True)[0].T
    return turn, singular, axes[:, :width]
