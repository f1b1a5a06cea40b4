"""A factor that works from a root of the Hessian, for ill-conditioned and for wide data."""

import numpy as np
from scipy.linalg import lapack, qr

from mapreg._linalg.factors import (
    WELL_CONDITIONED,
    Cholesky,
    DenseFactor,
    DiagonalFactor,
    Factor,
    inverse_root,
    invert_upper,
    qr_factor,
    rank_tolerance,
    row_squares,
)
from mapreg._linalg.operator import Operator
from mapreg._linalg.partitioned import PartitionedFactor
from mapreg._linalg.woodbury import SpectralWoodbury, Woodbury
from mapreg._typing import Array


def root_factor(root: Array, ridge: Array, precise: bool = True) -> Factor:
    """A factor of root.T @ root + diag(ridge), which forms no matrix larger than the root.

    The columns with no ridge are projected out first. `precise` is False if the matrix is already
    known to be ill-conditioned.
    """
    flat = np.flatnonzero(ridge == 0)
    penalised = np.flatnonzero(ridge)
    block = PseudoInverse(root[:, flat])
    rest = root.take(penalised, axis=1)
    overlap = block.basis.T @ rest
    rest -= block.basis @ overlap
    # In the prior's units, the trace bounds the condition number.
    conditioned = bool(row_squares(rest.T) @ (WELL_CONDITIONED / ridge[penalised]) < 1)
    complement: Factor
    if not rest.size:
        complement = DiagonalFactor(np.zeros(len(penalised)), ridge[penalised])
    elif len(rest) >= len(penalised):
        complement = qr_factor(rest, ridge[penalised])
    elif conditioned:
        rest *= ridge[penalised] ** -0.5
        complement = Woodbury.by_cholesky(rest, ridge[penalised], rest @ rest.T)
    else:
        complement = SpectralWoodbury(rest * ridge[penalised] ** -0.5, ridge[penalised])
    loadings = Operator(
        lambda rows: block.whitened(rows) @ overlap, lambda rows: block.draws(rows @ overlap.T)
    )
    factor = PartitionedFactor(ridge, flat, penalised, block, loadings, complement)
    factor.precise = precise and conditioned and len(flat) <= 1
    return factor


class PseudoInverse(DenseFactor):
    """A factor of columns.T @ columns, of any rank, from the SVD of the columns at unit length.

    `basis` is an orthonormal basis of their span, and `inverse_root` its least-norm coefficients.
    """

    def __init__(self, columns: Array) -> None:
        norms = np.sqrt(row_squares(columns.T))
        live = norms > 0
        norms = norms[live]
        basis, singular, axes = np.linalg.svd(columns[:, live] / norms, full_matrices=False)
        kept = singular > rank_tolerance(len(columns)) * singular.max(initial=0)
        singular = singular[kept]
        self.basis = basis[:, kept]
        self.ridge = np.zeros(len(live))
        self.rank = len(singular)
        if self.rank == len(norms):
            coefficients = axes.T / norms[:, None]
            volume = np.log(norms).sum()
        else:
            coefficients, volume = _shortest(axes[kept], norms)
        self.inverse_root = np.zeros((len(live), self.rank))
        self.inverse_root[live] = coefficients / singular
        self._log_volume = float(volume + np.log(singular).sum())

    def log_determinant(self) -> float:
        return 2 * self._log_volume


def resolved_directions(unit: Array, column_rounding: Array) -> Array:
    """A basis for the span of unit columns, less the directions that are only their rounding.

    Left in, such a direction would fit the residual with a huge coefficient.
    """
    basis, singular, axes = np.linalg.svd(unit, full_matrices=False)
    rounding = rank_tolerance(min(unit.shape)) * singular.max(initial=0)
    return np.asarray(basis[:, singular > rounding + np.sqrt(axes**2 @ column_rounding**2)])


def graded_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """A full basis of left vectors, the singular values above rounding, and their right vectors.

    Where the columns' sizes differ hugely, only a pivoted QR and Jacobi rotations keep the small
    singular values (Drmac and Veselic 2008).
    """
    norms = np.sqrt(row_squares(matrix.T))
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
    shortest[order[:rank]] = basic
    shortest[order[rank:]] = parts.T @ basic
    volume = np.log(norms[:rank] / abs(inverse.diagonal())).sum() + sharing.log_determinant() / 2
    return shortest, float(volume)
