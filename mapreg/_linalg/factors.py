"""Factors of a Hessian plus a diagonal `ridge`, the prior's share of it."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack, solve_triangular

from mapreg._caching import cached_property
from mapreg._threads import blas_held, blas_released
from mapreg._typing import Array

EPS = float(np.finfo(float).eps)
ENTRIES = 2**22  # of a dense run of rows, where all of them would be too many
WELL_CONDITIONED = 1e-9  # the least reciprocal condition at which Cholesky keeps seven digits


class NonFiniteError(ValueError):
    """X holds NaN, infinity, or numbers that cannot be squared.

    The products find this out, which saves a pass over X; the caller names the column.
    """


class Factor(ABC):
    """Solves with Hessian + diag(ridge); where that is singular, for the least norm."""

    rank: int
    truncated = False  # whether it drops directions on the word of a Gram matrix alone
    precise: bool  # False when rounding in the Gram matrix or the gradient can move a solution

    @property
    def error(self) -> float:
        """A bound on the relative error of a solution."""
        return 1.0

    @abstractmethod
    def solve(self, vector: Array) -> Array: ...

    @abstractmethod
    def inverse(self) -> Array: ...

    @abstractmethod
    def shrinkage(self) -> Array:
        """The share of each coefficient that the prior decides: ridge * diag(inverse)."""

    @abstractmethod
    def log_determinant(self) -> float: ...

    def variances_of(self, rows: Any) -> Array:
        """The diagonal of rows @ inverse @ rows.T, for sparse rows."""
        return np.array([row @ self.solve(row) for row in rows.toarray()])

    def degrees_of_freedom(self) -> float:
        return self.rank - float(self.shrinkage().sum())

    def overlaps(self, ridge: Array, groups: Array) -> Array:
        """The sum of squares of the hat matrix over each pair of groups, in the priors' units."""
        return overlaps_of(self.inverse(), ridge, groups)


class Cholesky(Factor):
    """Factor of the matrix scaled to a unit diagonal; raises LinAlgError if it is singular."""

    def __init__(
        self, matrix: Array, ridge: Array, damping: Array | float = 0.0, blur: float = 0.0
    ) -> None:
        """`blur` is the rounding of the stored columns, as a share of their spread."""
        self.well_conditioned = max(WELL_CONDITIONED, (100 * blur) ** 2)
        self.ridge = ridge
        self.scale = inverse_root(matrix.diagonal() + ridge)
        self.rank = int(np.count_nonzero(self.scale))
        scaled = np.multiply(matrix, self.scale, order="C")
        scaled *= self.scale[:, None]
        scaled.flat[:: len(ridge) + 1] = 1 + damping
        self.norm = lapack.dlange("1", scaled.T)
        with blas_released(len(ridge) ** 3 / 3):
            self.upper, failed = lapack.dpotrf(scaled.T, overwrite_a=True)
        if failed:
            raise np.linalg.LinAlgError("The matrix is not positive definite.")

    @cached_property
    def reciprocal_condition(self) -> float:
        return float(lapack.dpocon(self.upper, self.norm)[0])

    @property
    def precise(self) -> bool:  # type: ignore[override]
        return self.reciprocal_condition >= self.well_conditioned

    @property
    def error(self) -> float:
        return 1000 * EPS / max(self.reciprocal_condition, EPS)

    def solve(self, vector: Array) -> Array:
        half = blas.dtrsv(self.upper, vector * self.scale, trans=1)
        solution: Array = blas.dtrsv(self.upper, half) * self.scale
        return solution

    @cached_property
    def inverse_root(self) -> Array:
        """The matrix whose product with its own transpose is the inverse."""
        root = invert_upper(self.upper)
        root *= self.scale[:, None]
        return root

    def inverse(self) -> Array:
        with blas_released(len(self.upper) ** 3):
            upper = np.triu(lapack.dlauum(self.inverse_root)[0])
        return np.asarray(upper + np.triu(upper, 1).T)

    def variances_of(self, rows: Any) -> Array:
        roots = rows @ self.inverse_root
        return np.asarray(np.einsum("ij,ij->i", roots, roots))

    def shrinkage(self) -> Array:
        if not self.ridge.any():
            return self.ridge
        shares: Array = self.ridge * np.einsum("ij,ij->i", self.inverse_root, self.inverse_root)
        return shares

    def log_determinant(self) -> float:
        kept = self.scale > 0
        return 2 * float(np.log(self.upper.diagonal()[kept] / self.scale[kept]).sum())


class PivotedCholesky(Factor):
    """Factor of a matrix that is singular, as far as its rounding lets one tell.

    It solves on a set of independent columns, then removes the part in the null space.
    """

    truncated = True

    def __init__(self, matrix: Array, ridge: Array, rounding: Array | float = 0.0) -> None:
        """`rounding` is that of each diagonal entry, if it may be more than its last digits."""
        matrix = matrix + np.diag(ridge)
        scale, upper, order = _pivoted(matrix, rounding)
        rank = len(upper)
        self.basic = order[:rank]
        self.rank = rank
        self.part = Cholesky(matrix[np.ix_(self.basic, self.basic)], np.zeros(rank))
        self.ridge = ridge
        self.precise = self.part.precise
        # Each other column is a combination of these; tiny parts in it are only rounding.
        parts = solve_triangular(upper[:, :rank], upper[:, rank:])
        null = np.zeros((len(order), len(order) - rank))
        null[self.basic], null[order[rank:]] = -parts * (abs(parts) > 1e-10), np.eye(null.shape[1])
        self.null = np.linalg.qr(null * np.where(scale > 0, scale, 1)[:, None])[0]

    def _shortest(self, solutions: Array) -> Array:
        shortest: Array = solutions - self.null @ (self.null.T @ solutions)
        return shortest

    def solve(self, vector: Array) -> Array:
        solution = np.zeros_like(vector)
        solution[self.basic] = self.part.solve(vector[self.basic])
        return self._shortest(solution)

    def inverse(self) -> Array:
        root = np.zeros((len(self.ridge), self.rank))
        root[self.basic] = self.part.inverse_root
        root = self._shortest(root)
        inverse: Array = root @ root.T
        return inverse

    def shrinkage(self) -> Array:
        return self.ridge * self.inverse().diagonal() if self.ridge.any() else self.ridge

    def log_determinant(self) -> float:
        return self.part.log_determinant()


def rank_tolerance(size: int) -> float:
    """The share of the largest singular value below which one of unit columns is rounding."""
    return EPS * (50 + size)


def reciprocal(values: Array) -> Array:
    """1 / values, and zero where a value is not positive."""
    return np.asarray(1 / np.where(values > 0, values, np.inf))


def inverse_root(values: Array) -> Array:
    """1 / sqrt(values), and zero where a value is not positive."""
    roots: Array = 1 / np.sqrt(np.where(values > 0, values, np.inf))
    return roots


def triangle(rows: Array) -> Array:
    """The R of a QR factorisation."""
    if not rows.size:
        return rows[: min(rows.shape)]
    with blas_held(), blas_released(rows.size * min(rows.shape)):
        # The recursive kind (Elmroth and Gustavson 2000) is several times as quick as numpy's.
        packed: Array = lapack.dgeqrt(min(32, *rows.shape), rows)[0]
    return np.triu(packed[: min(rows.shape)])


def overlaps_of(inverse: Array, ridge: Array, groups: Array) -> Array:
    """`Factor.overlaps` from the inverse, which is overwritten."""
    hat = inverse
    roots = np.sqrt(ridge)
    hat *= roots
    hat *= roots[:, None]
    hat.flat[:: len(hat) + 1] -= 1
    return np.asarray(groups @ np.square(hat, out=hat) @ groups.T)


def invert_upper(upper: Array) -> Array:
    with blas_released(len(upper) ** 3 / 3):
        return np.asarray(lapack.dtrtri(upper)[0])


def _pivoted(matrix: Array, rounding: Array | float = 0.0) -> tuple[Array, Array, Array]:
    """The scale to an even rounding, the rows of the factor above that, and their pivots."""
    tolerance = max(rank_tolerance(len(matrix)), 1e-13)
    scale = inverse_root(np.maximum(matrix.diagonal(), rounding / tolerance))
    unit = matrix * scale * scale[:, None]
    upper, pivots, rank, _ = lapack.dpstrf(unit.T, tol=tolerance)
    return scale, np.triu(upper[:rank]), pivots - 1


def root_of(matrix: Array) -> Array:
    """A root of a Gram matrix, without the directions that its rounding hides."""
    _, upper, order = _pivoted(matrix)
    root = np.empty_like(upper)
    root[:, order] = upper
    root *= np.sqrt(np.maximum(matrix.diagonal(), 0))
    return root
