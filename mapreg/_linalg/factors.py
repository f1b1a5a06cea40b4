"""Factors of a curvature plus a diagonal `ridge`, the prior's share of it.

Products and factorisations run in numpy's BLAS. scipy's has its own pool of threads, so only
its single-threaded triangular solves are called in between.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from scipy.linalg import blas, lapack, qr, solve_triangular

from mapreg._typing import Array

EPS = float(np.finfo(float).eps)
WELL_CONDITIONED = 1e-9  # the least reciprocal condition at which Cholesky keeps seven digits


class Factor(ABC):
    """Solves with curvature + diag(ridge); where that is singular, for the least norm."""

    rank: int
    precise: bool  # False when rounding in the Gram matrix or the gradient can move a solution

    @abstractmethod
    def solve(self, vector: Array) -> Array: ...

    @abstractmethod
    def inverse(self) -> Array: ...

    @abstractmethod
    def shrinkage(self) -> Array:
        """The share of each coefficient that the prior decides: ridge * diag(inverse)."""

    @abstractmethod
    def log_determinant(self) -> float: ...

    def degrees_of_freedom(self) -> float:
        return self.rank - float(self.shrinkage().sum())


class Cholesky(Factor):
    """Factor of the matrix scaled to a unit diagonal; raises LinAlgError if it is singular."""

    def __init__(self, matrix: Array, ridge: Array, damping: float = 0.0) -> None:
        diagonal = matrix.diagonal() + ridge
        self.ridge, self.rank = ridge, int(np.count_nonzero(diagonal > 0))
        self.scale = inverse_root(diagonal)
        self.scaled = matrix * self.scale
        self.scaled *= self.scale[:, None]
        self.scaled.flat[:: len(ridge) + 1] = 1 + damping
        self.upper = np.linalg.cholesky(self.scaled).T

    @cached_property
    def reciprocal_condition(self) -> float:
        return float(lapack.dpocon(self.upper, lapack.dlange("1", self.scaled.T))[0])

    @cached_property
    def precise(self) -> bool:  # type: ignore[override]
        return self.reciprocal_condition >= WELL_CONDITIONED

    def solve(self, vector: Array) -> Array:
        half = blas.dtrsv(self.upper, vector * self.scale, trans=1)
        solution: Array = blas.dtrsv(self.upper, half) * self.scale
        return solution

    @cached_property
    def inverse_root(self) -> Array:
        """The matrix whose product with its own transpose is the inverse."""
        root: Array = invert_upper(self.upper) * self.scale[:, None]
        return root

    def inverse(self) -> Array:
        inverse: Array = self.inverse_root @ self.inverse_root.T
        return inverse

    def shrinkage(self) -> Array:
        if not self.ridge.any():
            return self.ridge
        shares: Array = self.ridge * np.einsum("ij,ij->i", self.inverse_root, self.inverse_root)
        return shares

    def log_determinant(self) -> float:
        kept = self.scale > 0
        return 2 * float(np.log(self.upper.diagonal()[kept] / self.scale[kept]).sum())


class RootFactor(Factor):
    """Factor from a `root` whose Gram matrix is the curvature.

    It never squares the condition number, nor forms a matrix larger than the root. Columns
    with no ridge are eliminated first; the rest are scaled so that their ridge is one.
    """

    def __init__(self, root: Array, ridge: Array) -> None:
        self.flat, self.held = np.flatnonzero(ridge == 0), np.flatnonzero(ridge)
        basis, self.pseudo_inverse, self.flat_log_determinant = _flat_part(root[:, self.flat])
        self.spread = 1 / np.sqrt(ridge[self.held])
        rest = root.take(self.held, axis=1)
        self.overlap = basis.T @ rest
        rest -= basis @ self.overlap
        rest *= self.spread
        # The trace bounds the condition number of the identity plus the Gram matrix.
        self.precise = bool(np.vdot(rest, rest) * WELL_CONDITIONED < 1)
        wide = len(rest) < len(self.held)
        self.inner = _SampleSpace(rest) if self.precise and wide else _Spectrum(rest)
        self.rank = basis.shape[1] + len(self.held)
        self.precise &= len(self.flat) <= 1

    def solve(self, vector: Array) -> Array:
        explained = vector[self.flat] @ self.pseudo_inverse
        held = (vector[self.held] - explained @ self.overlap) * self.spread
        held = self.inner.solve(held) * self.spread
        solution = np.empty_like(vector)
        solution[self.held] = held
        solution[self.flat] = self.pseudo_inverse @ (explained - self.overlap @ held)
        return solution

    def inverse(self) -> Array:
        size = len(self.flat) + len(self.held)
        lift = np.zeros((size, len(self.held)))
        lift[self.held] = np.diag(self.spread)
        lift[self.flat] = -self.pseudo_inverse @ self.overlap * self.spread
        inverse: Array = lift @ self.inner.inverse() @ lift.T
        inverse[np.ix_(self.flat, self.flat)] += self.pseudo_inverse @ self.pseudo_inverse.T
        return inverse

    def shrinkage(self) -> Array:
        shares = np.zeros(len(self.flat) + len(self.held))
        shares[self.held] = self.inner.inverse_diagonal()
        return shares

    def degrees_of_freedom(self) -> float:
        return self.rank - len(self.held) + self.inner.degrees_of_freedom()

    def log_determinant(self) -> float:
        ridge = -2 * float(np.log(self.spread).sum())
        return self.flat_log_determinant + ridge + self.inner.log_determinant()


class _SampleSpace:
    """The identity plus a wide matrix's Gram matrix, by Woodbury's identity."""

    def __init__(self, rows: Array) -> None:
        self.rows, self.kernel = rows, Cholesky(rows @ rows.T, np.ones(len(rows)))

    @cached_property
    def explained(self) -> Array:
        explained: Array = self.kernel.inverse_root.T @ self.rows
        return explained

    def solve(self, vector: Array) -> Array:
        solution: Array = vector - self.kernel.solve(self.rows @ vector) @ self.rows
        return solution

    def inverse(self) -> Array:
        inverse: Array = np.eye(self.rows.shape[1]) - self.explained.T @ self.explained
        return inverse

    def inverse_diagonal(self) -> Array:
        diagonal: Array = 1 - np.einsum("ij,ij->j", self.explained, self.explained)
        return diagonal

    def degrees_of_freedom(self) -> float:
        return self.kernel.degrees_of_freedom()

    def log_determinant(self) -> float:
        return self.kernel.log_determinant()


class _Spectrum:
    """The identity plus any matrix's Gram matrix, by its singular values."""

    def __init__(self, rows: Array) -> None:
        _, singular, self.axes = np.linalg.svd(rows, full_matrices=False)
        self.squares = singular**2
        self.complete = len(self.axes) == rows.shape[1]

    def solve(self, vector: Array) -> Array:
        along = self.axes @ vector
        solution: Array = (along / (1 + self.squares)) @ self.axes
        if not self.complete:
            # Project twice: what rounding leaves of the stiff directions would not be damped.
            across = vector - along @ self.axes
            solution += across - (self.axes @ across) @ self.axes
        return solution

    def inverse(self) -> Array:
        return np.array([self.solve(unit) for unit in np.eye(self.axes.shape[1])], ndmin=2)[
            : self.axes.shape[1]
        ]

    def inverse_diagonal(self) -> Array:
        diagonal: Array = (1 / (1 + self.squares)) @ self.axes**2
        if not self.complete:
            diagonal += np.maximum(1 - (self.axes**2).sum(axis=0), 0)
        return diagonal

    def degrees_of_freedom(self) -> float:
        return float((self.squares / (1 + self.squares)).sum())

    def log_determinant(self) -> float:
        return float(np.log1p(self.squares).sum())


def _flat_part(columns: Array) -> tuple[Array, Array, float]:
    """An orthonormal basis of the columns, its least-norm coefficients, and the log-volume."""
    norms = np.sqrt(np.einsum("ij,ij->j", columns, columns))
    live = norms > 0
    basis, singular, axes = np.linalg.svd(columns[:, live] / norms[live], full_matrices=False)
    kept = singular > rank_tolerance(len(columns)) * singular.max(initial=0)
    basis, singular, axes, norms = basis[:, kept], singular[kept], axes[kept].T, norms[live]
    coefficients = np.zeros((len(live), len(singular)))
    if len(singular) == len(norms):
        coefficients[live] = axes / norms[:, None] / singular
        return basis, coefficients, 2 * float(np.log(singular * norms).sum())
    # A column outside every dependency has one possible coefficient, whatever its units. Giving
    # it the largest keeps its rounding from passing for a way to shorten the solution.
    dependent = (axes**2).sum(axis=1) < 1 - 1e-12
    units = np.where(dependent, norms, norms[dependent].max())
    order = np.argsort(-units)  # Householder's method is stable row by row in this order
    span, triangle, pivots = qr((axes * units[:, None])[order], mode="economic", pivoting=True)
    shortest = np.empty_like(axes)
    shortest[np.ix_(order, pivots)] = solve_triangular(triangle, span.T).T
    coefficients[live] = shortest * (units / norms)[:, None] / singular
    volume = np.log(singular * abs(triangle.diagonal())).sum() + np.log(norms / units).sum()
    return basis, coefficients, 2 * float(volume)


def rank_tolerance(size: int) -> float:
    """The share of the largest singular value below which one of unit columns is rounding."""
    return EPS * (50 + size)


def inverse_root(values: Array) -> Array:
    """1 / sqrt(values), and zero where a value is not positive."""
    roots: Array = np.where(values > 0, values, np.inf) ** -0.5
    return roots


def invert_upper(upper: Array) -> Array:
    """Invert a triangular matrix by halves, so that numpy's products do the work."""
    half = len(upper) // 2
    if half < 32:
        small: Array = lapack.dtrtri(upper)[0]
        return small
    inverse = np.zeros(upper.shape)
    first = inverse[:half, :half] = invert_upper(upper[:half, :half])
    second = inverse[half:, half:] = invert_upper(upper[half:, half:])
    inverse[:half, half:] = -(first @ upper[:half, half:]) @ second
    return inverse


def root_of(matrix: Array) -> Array:
    """A root of a Gram matrix, without the directions that its rounding hides."""
    scale = inverse_root(matrix.diagonal())
    tolerance = rank_tolerance(len(matrix))
    upper, pivots, rank, _ = lapack.dpstrf(matrix * scale * scale[:, None], tol=tolerance)
    root = np.empty((rank, len(matrix)))
    root[:, pivots - 1] = np.triu(upper[:rank])
    root *= np.sqrt(np.maximum(matrix.diagonal(), 0))
    return root
