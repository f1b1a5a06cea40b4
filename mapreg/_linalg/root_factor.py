"""A factor that works from a root of the Hessian, for ill-conditioned and for wide data."""

import numpy as np
from scipy.linalg import cho_solve, lapack, qr

from mapreg._caching import cached_property
from mapreg._linalg.factors import (
    WELL_CONDITIONED,
    Cholesky,
    Factor,
    inverse_root,
    invert_upper,
    rank_tolerance,
    triangle,
)
from mapreg._typing import Array


class RootFactor(Factor):
    """Factor from a `root` whose Gram matrix is the Hessian.

    It never squares the condition number, nor forms a matrix larger than the root. Columns
    with no ridge are eliminated first; the rest are scaled so that their ridge is one.
    """

    def __init__(self, root: Array, ridge: Array, precise: bool = True) -> None:
        """`precise` is False if the matrix is already known to be ill-conditioned."""
        self.flat = np.flatnonzero(ridge == 0)
        self.held = np.flatnonzero(ridge)
        basis, self.pseudo_inverse, self.flat_log_determinant = _flat_part(root[:, self.flat])
        self.spread = 1 / np.sqrt(ridge[self.held])
        rest = root.take(self.held, axis=1)
        self.overlap = basis.T @ rest
        rest -= basis @ self.overlap
        rest *= self.spread
        # The trace bounds the condition number of the identity plus the Gram matrix.
        self.precise = bool(np.vdot(rest, rest) * WELL_CONDITIONED < 1)
        self.inner: _Triangle | _SampleSpace | _Spectrum
        if len(rest) >= len(self.held) > 0:
            self.inner = _Triangle(rest)
        else:
            self.inner = _SampleSpace(rest) if self.precise and rest.size else _Spectrum(rest)
        self.rank = basis.shape[1] + len(self.held)
        self.precise &= precise and len(self.flat) <= 1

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


class _Triangle:
    """The identity plus a tall matrix's Gram matrix, by a QR factor, which no scaling upsets."""

    def __init__(self, rows: Array) -> None:
        self.upper = triangle(np.concatenate([rows, np.eye(rows.shape[1])]))

    def solve(self, vector: Array) -> Array:
        return np.asarray(cho_solve((self.upper.T, True), vector, check_finite=False))

    def inverse(self) -> Array:
        root = invert_upper(self.upper)
        return np.asarray(root @ root.T)

    def inverse_diagonal(self) -> Array:
        return np.asarray((invert_upper(self.upper) ** 2).sum(axis=1))

    def degrees_of_freedom(self) -> float:
        return len(self.upper) - float(self.inverse_diagonal().sum())

    def log_determinant(self) -> float:
        return 2 * float(np.log(abs(self.upper.diagonal())).sum())


class _SampleSpace:
    """The identity plus a wide matrix's Gram matrix, by Woodbury's identity."""

    def __init__(self, rows: Array) -> None:
        self.rows = rows
        self.kernel = Cholesky(rows @ rows.T, np.ones(len(rows)))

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
    """The identity plus a wide matrix's Gram matrix, by its singular values."""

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
        inverse: Array = self.axes.T / (1 + self.squares) @ self.axes
        if not self.complete:
            across = np.eye(self.axes.shape[1]) - self.axes.T @ self.axes
            inverse += across.T @ across
        return inverse

    def inverse_diagonal(self) -> Array:
        diagonal: Array = (1 / (1 + self.squares)) @ self.axes**2
        if not self.complete:
            diagonal += np.maximum(1 - (self.axes**2).sum(axis=0), 0)
        return diagonal

    def degrees_of_freedom(self) -> float:
        return float((self.squares / (1 + self.squares)).sum())

    def log_determinant(self) -> float:
        return float(np.log1p(self.squares).sum())


def resolved_directions(unit: Array, blur: Array) -> Array:
    """A basis for the span of unit columns, less the directions that their `blur` accounts for.

    Left in, such a direction would fit the residual with a huge coefficient.
    """
    basis, singular, axes = np.linalg.svd(unit, full_matrices=False)
    rounding = rank_tolerance(min(unit.shape)) * singular.max(initial=0)
    return np.asarray(basis[:, singular > rounding + np.sqrt(axes**2 @ blur**2)])


def graded_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """A full basis of left vectors, the singular values above rounding, and their right vectors.

    Where the columns' sizes differ hugely, only a pivoted QR and Jacobi rotations keep the small
    singular values (Drmac and Veselic 2008).
    """
    norms = np.sqrt(np.einsum("ij,ij->j", matrix, matrix))
    tolerance = rank_tolerance(len(matrix))
    if norms.max() <= 1e6 * norms.min(where=norms > 0, initial=np.inf):
        left, singular, right = np.linalg.svd(matrix, len(matrix) > matrix.shape[1])
        rank = np.count_nonzero(singular > tolerance * norms.max())
        return left, singular[:rank], right[:rank]
    # The rank is judged on unit columns, or a large one's rounding would outrank a small one.
    span, sizes, _ = np.linalg.svd(matrix * inverse_root(norms**2))
    rank = np.count_nonzero(sizes > tolerance * sizes[0])
    turn, upper, order = qr(span[:, :rank].T @ matrix, mode="economic", pivoting=True)
    singular, inner_right, inner_left, work, *_ = lapack.dgejsv(upper.T, joba=2, jobr=0, jobp=0)
    right = np.empty((rank, len(norms)))
    right[:, order] = inner_right.T
    span[:, :rank] = span[:, :rank] @ turn @ inner_left
    return span, singular * (work[0] / work[1]), right


def _flat_part(columns: Array) -> tuple[Array, Array, float]:
    """An orthonormal basis of the columns, its least-norm coefficients, and the log-volume."""
    norms = np.sqrt(np.einsum("ij,ij->j", columns, columns))
    live = norms > 0
    basis, singular, axes = np.linalg.svd(columns[:, live] / norms[live], full_matrices=False)
    kept = singular > rank_tolerance(len(columns)) * singular.max(initial=0)
    basis = basis[:, kept]
    singular = singular[kept]
    axes = axes[kept].T
    norms = norms[live]
    coefficients = np.zeros((len(live), len(singular)))
    if len(singular) == len(norms):
        coefficients[live] = axes / norms[:, None] / singular
        return basis, coefficients, 2 * float(np.log(singular * norms).sum())
    coefficients[live], volume = _shortest(axes.T, norms)
    return basis, coefficients / singular, 2 * float(volume + np.log(singular).sum())


def _shortest(rows: Array, norms: Array) -> tuple[Array, float]:
    """The least-norm right inverse of `rows * norms`, and the log of its rows' volume.

    Each dependent column is written as a combination of basic ones, the largest first. Parts that
    are only rounding are then dropped, or a change of units would pass them off as short cuts.
    """
    rank = len(rows)
    units = np.maximum(norms / norms.max(), 1e-12)
    turn, upper, order = qr(rows * units, mode="economic", pivoting=True, check_finite=False)
    inverse = invert_upper(upper[:, :rank] / units[order[:rank]])
    norms = norms[order]
    parts = inverse @ (upper[:, rank:] / units[order[rank:]])
    parts[abs(parts) < 1e-11] = 0
    parts *= norms[rank:] / norms[:rank, None]
    sharing = Cholesky(parts @ parts.T, np.ones(rank))
    basic = sharing.inverse() @ (inverse @ turn.T / norms[:rank, None])
    shortest = np.empty((len(norms), rank))
    shortest[order[:rank]], shortest[order[rank:]] = basic, parts.T @ basic
    volume = np.log(norms[:rank] / abs(inverse.diagonal())).sum() + sharing.log_determinant() / 2
    return shortest, float(volume)
