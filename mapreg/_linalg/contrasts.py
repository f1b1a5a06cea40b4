"""A factor for the Hessian of a softmax, whose data speaks only of contrasts between scores."""

import numpy as np
from scipy.linalg import helmert

from mapreg._caching import cached_property
from mapreg._linalg.factors import EPS, DenseFactor, reciprocal
from mapreg._linalg.hessian import DenseHessian, Hessian
from mapreg._typing import Array


class ContrastFactor(DenseFactor):
    """Factor the contrasts apart from the shift common to all scores.

    The shift has only the prior's curvature, which beside the data's can be lost in rounding.
    `ridge` is one score's, and `common` is the whole curvature of each column's shift.
    """

    def __init__(self, contrasts: Hessian, n_scores: int, ridge: Array, common: Array) -> None:
        self.basis = helmert(n_scores)
        self.ridge = np.tile(ridge, n_scores)
        self.common = common
        self.inner = contrasts.factor(self.ridge[len(ridge) :])
        self.rank = self.inner.rank + int(np.count_nonzero(common))
        self.precise = self.inner.precise
        self.truncated = self.inner.truncated

    def solve(self, vector: Array) -> Array:
        runs = vector.reshape(-1, len(self.common))
        apart = self.inner.solve((self.basis @ runs).ravel()).reshape(-1, len(self.common))
        common = runs.mean(axis=0)
        common[abs(common) <= 10 * EPS * abs(runs).max(axis=0)] = 0  # a weak prior would magnify it
        return np.ravel(self.basis.T @ apart + common * reciprocal(self.common))

    @cached_property
    def inverse_root(self) -> Array:
        n_contrasts, n_scores = self.basis.shape
        apart = self.basis.T @ self.inner.inverse_root.reshape(n_contrasts, -1)
        shared = np.tile(np.diag(reciprocal(n_scores * self.common) ** 0.5), (n_scores, 1))
        return np.hstack([apart.reshape(len(shared), -1), shared])

    def log_determinant(self) -> float:
        return self.inner.log_determinant() + float(np.log(self.common[self.common > 0]).sum())


class Contrasts(DenseHessian):
    """A softmax's Hessian in an orthonormal basis of the contrasts."""

    def __init__(self, whole: Hessian, n_scores: int) -> None:
        self.whole = whole
        self.basis = helmert(n_scores)
        if whole.wide:
            super().__init__(root=self._root_of_whole())
        else:
            super().__init__(_both_sides(self.basis, whole.matrix))
        self.column_rounding = self.column_rounding if whole.wide else whole.column_rounding
        self.has_root = whole.has_root or whole.wide

    def _root_of_whole(self) -> Array:
        root = self.whole.root()
        runs = root.reshape(len(root), self.basis.shape[1], -1)
        return np.reshape(self.basis @ runs, (len(root), -1))

    def root(self) -> Array:
        return self._root_of_whole() if self._root is None else self._root


def _both_sides(basis: Array, matrix: Array) -> Array:
    """Apply `basis` across the scores, to the rows and the columns of a symmetric matrix."""
    for _ in range(2):
        matrix = (basis @ matrix.reshape(basis.shape[1], -1)).reshape(-1, matrix.shape[1]).T
    return matrix
