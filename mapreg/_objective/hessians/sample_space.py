"""Newton's equations in the space of a few rows, by Woodbury's identity.

With A the weighted design and D the prior's variances, the inverse of A'A + 1 / D is
D - D A' inverse(I + A D A') A D. The kernel I + A D A' has a row for each row of X, and no
eigenvalue below one.
"""

from collections.abc import Iterator
from typing import Self

import numpy as np

from mapreg._caching import cached_property
from mapreg._linalg.conjugate_gradients import Iterate, conjugate_gradients
from mapreg._linalg.factors import EPS, WELL_CONDITIONED, Cholesky, Factor, reciprocal
from mapreg._matrix import DesignMatrix
from mapreg._typing import Array

HEAVY = 1e8  # a column's curvature over its prior's, which would cost the kernel half its digits


class KernelFactor(Factor):
    """The columns that the prior hardly holds stay `apart`, and get a Schur complement."""

    def __init__(
        self, design: DesignMatrix, weights: Array | None, ridge: Array, apart: Array
    ) -> None:
        self.design, self.weights, self.ridge, self.apart = design, weights, ridge, apart
        self.roots = np.ones(design.n_rows) if weights is None else np.sqrt(weights)
        self.variances = 1 / np.where(ridge > 0, ridge, np.inf)
        self.variances[apart] = 0
        matrix = design.kernel(self.variances)
        matrix *= self.roots
        matrix *= self.roots[:, None]
        self.norm = 1 + float(abs(matrix).sum(axis=0).max())
        self.kernel = Cholesky(matrix, np.ones(design.n_rows))
        columns = self.roots[:, None] if design.intercept and len(apart) == 1 else self._rows(apart)
        self.whitened = np.column_stack([self.kernel.solve(column) for column in columns.T])
        self.schur = Cholesky(columns.T @ self.whitened, ridge[apart])
        self.rank = len(ridge) - len(apart) + self.schur.rank
        self.precise = self.norm * WELL_CONDITIONED < 1 and self.schur.precise

    @classmethod
    def of(
        cls, design: DesignMatrix, weights: Array | None, ridge: Array, diagonal: Array
    ) -> Self | None:
        """None if it would lose digits. The Hessian's `diagonal` may be rough."""
        heavy = (diagonal > HEAVY * ridge) | (ridge == 0)
        heavy[0] = True
        if np.count_nonzero(heavy) > 1 + design.n_rows // 4:
            return None
        try:
            factor = cls(design, weights, ridge, heavy.nonzero()[0])
        except np.linalg.LinAlgError:
            return None
        return factor if factor.precise else None

    def _rows(self, columns: Array | None = None) -> Array:
        design = self.design if columns is None else self.design.with_columns(columns)
        return design.written_out(self.weights)

    @property
    def error(self) -> float:
        return max(10 * EPS * self.norm, self.schur.error)

    def solve(self, vector: Array) -> Array:
        scores = self.design.times((self.variances * vector)[None])[0] * self.roots
        of_apart = self.schur.solve(vector[self.apart] - scores @ self.whitened)
        dual = self.kernel.solve(scores) + self.whitened @ of_apart
        solution: Array = vector - self.design.transpose_times((dual * self.roots)[None])[0]
        solution *= self.variances
        solution[self.apart] = of_apart
        return solution

    @cached_property
    def _inverse_parts(self) -> tuple[Array, Array]:
        """Roots of what the rows take from the prior's variances, and the columns apart add."""
        rows = self._rows() * self.variances
        lift = -self.whitened.T @ rows
        lift[np.arange(len(lift)), self.apart] = 1
        return self.kernel.inverse_root.T @ rows, self.schur.inverse_root.T @ lift

    def inverse(self) -> Array:
        taken, added = self._inverse_parts
        return np.asarray(np.diag(self.variances) - taken.T @ taken + added.T @ added)

    def shrinkage(self) -> Array:
        taken, added = (np.einsum("ij,ij->j", part, part) for part in self._inverse_parts)
        return np.asarray(self.ridge * (self.variances - taken + added))

    def degrees_of_freedom(self) -> float:
        apart = np.square(self.whitened @ self.schur.inverse_root).sum()
        return self.kernel.degrees_of_freedom() + float(apart)

    def log_determinant(self) -> float:
        ridge = -float(np.log(self.variances[self.variances > 0]).sum())
        return ridge + self.kernel.log_determinant() + self.schur.log_determinant()


class Kernel:
    """The kernel as an operator, with the intercept projected out. No other column is flat."""

    def __init__(self, design: DesignMatrix, weights: Array | None, ridge: Array) -> None:
        self.roots = np.ones(design.n_rows) if weights is None else np.sqrt(weights)
        self.level = self.roots / np.linalg.norm(self.roots) * design.intercept
        self.variances = reciprocal(ridge)
        self.covariance = design.kernel_product(self.variances)

    def centred(self, vector: Array) -> Array:
        return np.asarray(vector - self.level * (self.level @ vector))

    def solutions(self, vector: Array) -> Iterator[Iterate]:
        """Conjugate gradients, whose error is never longer than their residual."""

        def times(dual: Array) -> Array:
            return dual + self.centred(self.covariance(dual * self.roots) * self.roots)

        return conjugate_gradients(times, self.centred, self.centred(vector))
