"""The `Factor` interface, and the factors that hold a whole matrix."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack, solve_triangular
from sklearn.utils import gen_batches

from mapreg._caching import cached_property
from mapreg._threads import blas_held, blas_released
from mapreg._typing import Array

EPS = float(np.finfo(float).eps)
ENTRIES = 2**22  # of a dense run of rows, where all of them would be too many
WELL_CONDITIONED = 1e-9  # the least reciprocal condition at which Cholesky keeps seven digits
CANCELLED = 1e-4  # a difference below this share of its terms has under twelve digits


class NonFiniteError(ValueError):
    """X holds NaN, infinity, or numbers that cannot be squared.

    The products find this out, which saves a pass over X; the caller names the column.
    """


class Factor(ABC):
    """A factor of M = Hessian + diag(ridge), where the ridge is the prior's precision.

    It applies a matrix R with R @ R.T = inverse(M), or the pseudo-inverse if M is singular.
    """

    ridge: Array
    rank: int
    truncated = False  # whether it drops directions that only a Gram matrix shows to be null
    precise = True  # False when rounding in the Gram matrix or the gradient can move a solution
    has_overlaps = True  # False if `overlaps` would need far more memory than the factor
    error = 1.0  # a bound on the relative error of a solution

    @property
    def n_normals(self) -> int:
        """The number of columns of R."""
        return len(self.ridge)

    @abstractmethod
    def whitened(self, rows: Array) -> Array:
        """`rows @ R`."""

    @abstractmethod
    def draws(self, normal: Array) -> Array:
        """`normal @ R.T`: rows of standard normal numbers become draws from N(0, inverse(M))."""

    @abstractmethod
    def log_determinant(self) -> float: ...

    def solve(self, vector: Array) -> Array:
        return self.draws(self.whitened(vector[None])).ravel()

    @cached_property
    def inverse_root(self) -> Array:
        """R, written out."""
        return self.draws(np.eye(self.n_normals)).T

    def inverse(self) -> Array:
        return np.asarray(self.inverse_root @ self.inverse_root.T)

    def variances_of(self, rows: Any) -> Array:
        """diag(rows @ inverse(M) @ rows.T), for a dense or a CSR array."""
        variances = np.empty(rows.shape[0])
        for run in runs_of(*rows.shape):
            variances[run] = row_squares(self.whitened(self._readable(rows[run])))
        return variances

    def covariance_of(self, rows: Any) -> Array:
        """`rows @ inverse(M) @ rows.T`."""
        whitened = self.whitened(self._readable(rows))
        return np.asarray(whitened @ whitened.T)

    def _readable(self, rows: Any) -> Any:
        """The rows in a form that `whitened` takes."""
        return rows.toarray() if sparse.issparse(rows) else rows

    def _variances_by_difference(self, rows: Any, total: Array, explained: Array) -> Array:
        """`total - explained`. The rows where that cancels are whitened, if they fit one run."""
        variances = np.maximum(total - explained, EPS * total)
        lost = np.flatnonzero(variances < CANCELLED * total)
        if len(runs_of(len(lost), len(self.ridge))) == 1:
            variances[lost] = Factor.variances_of(self, rows[lost])
        return np.asarray(variances)

    def variances(self) -> Array:
        """diag(inverse(M))."""
        return self.variances_of(sparse.eye_array(len(self.ridge), format="csr"))

    def shrinkage(self) -> Array:
        """`ridge * diag(inverse(M))`: the share of each coefficient that the prior decides."""
        return self.ridge * self.variances() if self.ridge.any() else self.ridge

    def degrees_of_freedom(self) -> float:
        """trace(inverse(M) @ Hessian)."""
        return self.rank - float(self.shrinkage().sum())

    def overlaps(self, ridge: Array, groups: Array) -> Array:
        """`groups @ H**2 @ groups.T`, for H = I - S @ inverse(M) @ S and S = diag(sqrt(ridge))."""
        return overlaps_of(self.inverse(), ridge, groups)


class DiagonalFactor(Factor):
    """A factor of diag(diagonal + ridge)."""

    def __init__(self, diagonal: Array, ridge: Array) -> None:
        self.ridge = ridge
        self.inverses = reciprocal(diagonal + ridge)
        self.rank = int(np.count_nonzero(self.inverses))

    def solve(self, vector: Array) -> Array:
        return np.asarray(vector * self.inverses)

    def whitened(self, rows: Array) -> Array:
        return np.asarray(rows * np.sqrt(self.inverses))

    def draws(self, normal: Array) -> Array:
        return self.whitened(normal)

    def regression(self, border: Any) -> Any:
        """The inverse times a sparse matrix."""
        return sparse.csr_array(sparse.diags_array(self.inverses) @ border)

    def variances_of(self, rows: Any) -> Array:
        return np.asarray(rows**2 @ self.inverses)

    def variances(self) -> Array:
        return self.inverses

    def log_determinant(self) -> float:
        return -float(np.log(self.inverses[self.inverses > 0]).sum())

    def overlaps(self, ridge: Array, groups: Array) -> Array:
        return np.asarray(groups * (1 - self.shrinkage()) ** 2 @ groups.T)


class DenseFactor(Factor):
    """A factor that works from `inverse_root`, which each subclass must supply."""

    @property
    def n_normals(self) -> int:
        return int(self.inverse_root.shape[1])

    def _readable(self, rows: Any) -> Any:
        return rows

    def whitened(self, rows: Array) -> Array:
        return np.asarray(rows @ self.inverse_root)

    def draws(self, normal: Array) -> Array:
        return np.asarray(normal @ self.inverse_root.T)

    def variances(self) -> Array:
        return row_squares(self.inverse_root)


class TriangularFactor(DenseFactor):
    """upper.T @ upper = diag(scale) @ M @ diag(scale). A zero scale leaves a coefficient out."""

    def __init__(self, upper: Array, scale: Array, ridge: Array) -> None:
        self.upper = np.asfortranarray(upper)
        self.scale = scale
        self.ridge = ridge
        self.rank = int(np.count_nonzero(scale))

    def solve(self, vector: Array) -> Array:
        half = blas.dtrsv(self.upper, vector * self.scale, trans=1)
        return np.asarray(blas.dtrsv(self.upper, half) * self.scale)

    @cached_property
    def inverse_root(self) -> Array:
        root = invert_upper(self.upper)
        root *= self.scale[:, None]
        return root

    def inverse(self) -> Array:
        with blas_released(len(self.upper) ** 3):
            upper = np.triu(lapack.dlauum(self.inverse_root)[0])
        return np.asarray(upper + np.triu(upper, 1).T)

    def log_determinant(self) -> float:
        kept = self.scale > 0
        return 2 * float(np.log(abs(self.upper.diagonal()[kept]) / self.scale[kept]).sum())


def qr_factor(root: Array, ridge: Array) -> TriangularFactor:
    """A factor of root.T @ root + diag(ridge), of full rank, that never forms that matrix."""
    stacked = np.concatenate([root, np.diag(np.sqrt(ridge))])
    scale = row_squares(stacked.T) ** -0.5
    stacked *= scale
    return TriangularFactor(triangle(stacked), scale, ridge)


class Cholesky(TriangularFactor):
    """A factor of the matrix scaled to a unit diagonal; raises LinAlgError if it is singular."""

    def __init__(
        self,
        matrix: Array,
        ridge: Array,
        damping: Array | float = 0.0,
        column_rounding: float = 0.0,
    ) -> None:
        """`column_rounding` is the rounding of the stored columns, as a share of their spread."""
        self.well_conditioned = max(WELL_CONDITIONED, (100 * column_rounding) ** 2)
        scale = inverse_root(matrix.diagonal() + ridge)
        scaled = np.multiply(matrix, scale, order="C")
        scaled *= scale[:, None]
        scaled.flat[:: len(ridge) + 1] = 1 + damping
        self.norm = lapack.dlange("1", scaled.T)
        with blas_released(len(ridge) ** 3 / 3):
            upper, failed = lapack.dpotrf(scaled.T, overwrite_a=True)
        if failed:
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        super().__init__(upper, scale, ridge)

    @cached_property
    def reciprocal_condition(self) -> float:
        return float(lapack.dpocon(self.upper, self.norm)[0])

    @property
    def precise(self) -> bool:  # type: ignore[override]
        return self.reciprocal_condition >= self.well_conditioned

    @property
    def error(self) -> float:  # type: ignore[override]
        return 1000 * EPS / max(self.reciprocal_condition, EPS)


class PivotedCholesky(DenseFactor):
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
        null[self.basic] = -parts * (abs(parts) > 1e-10)
        null[order[rank:]] = np.eye(null.shape[1])
        self.null = np.linalg.qr(null * np.where(scale > 0, scale, 1)[:, None])[0]

    def _shortest(self, solutions: Array) -> Array:
        return np.asarray(solutions - self.null @ (self.null.T @ solutions))

    def solve(self, vector: Array) -> Array:
        solution = np.zeros_like(vector)
        solution[self.basic] = self.part.solve(vector[self.basic])
        return self._shortest(solution)

    @cached_property
    def inverse_root(self) -> Array:
        root = np.zeros((len(self.ridge), self.rank))
        root[self.basic] = self.part.inverse_root
        return self._shortest(root)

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
    return np.asarray(1 / np.sqrt(np.where(values > 0, values, np.inf)))


def row_squares(rows: Array) -> Array:
    """Each row's sum of squares."""
    return np.asarray(np.einsum("ij,ij->i", rows, rows))


def runs_of(n_rows: int, width: int) -> list[slice]:
    """Runs of rows of this width that are few enough to be held densely."""
    return list(gen_batches(n_rows, ENTRIES // max(width, 1) + 1)) if n_rows else []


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
    """A scale that equalises the columns' rounding, and the pivoted factor's rows and order.

    The factor stops at the first pivot that is only rounding.
    """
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
