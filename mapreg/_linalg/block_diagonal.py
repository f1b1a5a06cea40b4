"""Matrices that tie together only each level's few effects, such as an intercept and a slope."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from mapreg._linalg.factors import Factor, inverse_root, rank_tolerance
from mapreg._typing import Array

MAX_BLOCK = 32


def within_levels(matrix: Array, places: Array, size: int) -> Any:
    """Sparse rows that apply a matrix to each level's effects, whose `places` are a column.

    They come in the order of the matrix's rows, and within each in the order of the levels.
    """
    n_effects, n_levels = places.shape
    data = np.repeat(matrix[:, None], n_levels, axis=1).ravel()
    indices = np.tile(places.T.ravel(), len(matrix))
    starts = np.arange(0, len(data) + 1, n_effects)
    rows = sparse.csr_array((data, indices, starts), (len(starts) - 1, size))
    rows.eliminate_zeros()
    return rows


def block_diagonal(blocks: Array) -> Any:
    """The sparse matrix with these blocks, which are shaped (n_levels, k, k)."""
    n_levels, width, _ = blocks.shape
    columns = np.repeat(np.arange(n_levels * width).reshape(n_levels, width), width, axis=0)
    starts = np.arange(0, blocks.size + 1, width)
    return sparse.csr_array((blocks.ravel(), columns.ravel(), starts), (n_levels * width,) * 2)


def blocks_of(matrix: Any) -> Array | None:
    """Each coefficient's block in a sparse symmetric matrix; None if one is too large."""
    labels = connected_components(matrix, directed=False)[1]
    return labels if np.bincount(labels).max() <= MAX_BLOCK else None


class BlockDiagonalFactor(Factor):
    """A factor of a sparse matrix plus diag(ridge), whose `labels` give each row's block."""

    has_overlaps = False

    def __init__(self, matrix: Any, ridge: Array, labels: Array) -> None:
        self.ridge = ridge
        sizes = np.bincount(labels)
        order = labels.argsort(kind="stable")
        slots = np.empty_like(order)
        slots[order] = np.arange(len(order)) - (sizes.cumsum() - sizes)[labels[order]]
        scale = inverse_root(matrix.diagonal() + ridge)
        entries = matrix.tocoo()
        row, column = entries.row, entries.col
        # The blocks lie along the last axis, scaled to a unit diagonal and padded with ones there.
        blocks = np.zeros((sizes.max(), sizes.max(), len(sizes)))
        blocks[slots[row], slots[column], labels[row]] = entries.data * scale[row] * scale[column]
        blocks[np.diag_indices(len(blocks))] = 1
        roots, pivots = _inverse_roots(blocks)
        kept = (pivots[slots, labels] > 0) & (scale > 0)
        self.rank = int(np.count_nonzero(kept))
        self._log_determinant = float(np.log(pivots[slots, labels][kept] / scale[kept] ** 2).sum())
        members = np.zeros((len(sizes), len(blocks)), dtype=int)
        members[labels, slots] = np.arange(len(labels))
        data = roots[slots, :, labels] * scale[:, None]
        starts = np.arange(0, data.size + 1, len(blocks))
        self.root = sparse.csr_array((data.ravel(), members[labels].ravel(), starts), matrix.shape)
        self.root.eliminate_zeros()
        self.transposed = self.root.T.tocsr()

    def whitened(self, rows: Array) -> Array:
        return np.asarray(self.transposed @ rows.T).T

    def draws(self, normal: Array) -> Array:
        return np.asarray(self.root @ normal.T).T

    def regression(self, border: Any) -> Any:
        """The inverse times a sparse matrix."""
        return self.root @ (self.transposed @ border)

    def variances_of(self, rows: Any) -> Array:
        return np.asarray(((rows @ self.root) ** 2).sum(axis=1))

    def variances(self) -> Array:
        return np.asarray((self.root**2).sum(axis=1))

    def log_determinant(self) -> float:
        return self._log_determinant


def _inverse_roots(blocks: Array) -> tuple[Array, Array]:
    """For each block A, an upper triangular R with R' A R = I; and Cholesky's squared pivots.

    A column that depends on those before it has a pivot of zero, and is zero in R.
    """
    size = len(blocks)
    roots = np.zeros_like(blocks)
    roots[np.diag_indices(size)] = 1
    pivots = np.empty(blocks.shape[1:])
    for k in range(size):
        pivots[k] = np.where(blocks[k, k] > 100 * rank_tolerance(size), blocks[k, k], 0)
        scale = inverse_root(pivots[k])
        row = blocks[k, k + 1 :] * scale
        roots[:, k] *= scale
        roots[:, k + 1 :] -= roots[:, k, None] * row
        blocks[k + 1 :, k + 1 :] -= row[:, None] * row
    return roots, pivots
