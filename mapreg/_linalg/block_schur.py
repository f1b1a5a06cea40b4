"""The precision of standardised random effects: the identity plus [[A, B], [B', D]].

A is block diagonal, with a small block for each level of one grouping column, and is eliminated.
"""

from itertools import product
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve, lapack
from sklearn.utils import gen_batches

from mapreg._caching import cached_property
from mapreg._linalg.block_diagonal import block_diagonal
from mapreg._threads import blas_released
from mapreg._typing import Array

ENTRIES = 2**22  # of a dense product that are held at once


class BlockSchur:
    def __init__(self, blocks: Array, border: Any, corner: Array) -> None:
        """`blocks` is shaped (n_levels, k, k), and the `border` is sparse unless it is empty."""
        self.blocks = blocks
        self.border = border
        self.corner = corner
        n_levels, self.width, _ = blocks.shape
        self.n_first = n_levels * self.width
        whole = blocks + np.eye(self.width)
        self.inverses = 1 / whole if self.width == 1 else np.linalg.inv(whole)
        determinants = whole if self.width == 1 else np.linalg.det(whole)
        self.log_determinant = float(np.log(determinants).sum())
        if len(corner):
            self.solved = block_diagonal(self.inverses) @ border
            schur = corner + np.eye(len(corner)) - (border.T @ self.solved).toarray()
            with blas_released(len(corner) ** 3 / 3):
                self.cholesky = cho_factor(schur, overwrite_a=True, check_finite=False)
            self.log_determinant += 2 * float(np.log(self.cholesky[0].diagonal()).sum())

    def solve(self, values: Array) -> Array:
        """For a vector, or for each column of a matrix."""
        first, rest = np.split(values, [self.n_first])
        by_level = first.reshape(len(self.blocks), self.width, -1)
        found = np.einsum("gkl,glj->gkj", self.inverses, by_level).reshape(first.shape)
        if not len(rest):
            return np.asarray(found)
        rest = cho_solve(self.cholesky, rest - self.solved.T @ first, check_finite=False)
        return np.concatenate([found - self.solved @ rest, rest])

    @property
    def diagonal(self) -> Array:
        """That of A and D."""
        return np.append(self.blocks.diagonal(axis1=1, axis2=2), self.corner.diagonal())

    def without_identity(self) -> Any:
        """[[A, B], [B', D]] as a sparse matrix."""
        border = sparse.csr_array(self.border)
        parts = [[block_diagonal(self.blocks), border], [border.T, sparse.csr_array(self.corner)]]
        return sparse.block_array(parts, format="csr")

    def covariances(self, left: Array, right: Array) -> Array:
        """Entries of the inverse at which the matrix has one too.

        All of `left` lies on one side of the partition, and so does all of `right`.
        """
        left, right = (left, right) if left[0] <= right[0] else (right, left)
        blocks, border, corner = self._selected_inverse
        if right[0] < self.n_first:
            return np.asarray(blocks[left // self.width, left % self.width, right % self.width])
        if left[0] < self.n_first:
            return np.ravel(border[left, right - self.n_first])
        return np.asarray(corner[left - self.n_first, right - self.n_first])

    @cached_property
    def _selected_inverse(self) -> tuple[Array, Any, Array]:
        if not len(self.corner):
            return self.inverses, None, self.corner
        with blas_released(len(self.corner) ** 3):
            upper = np.triu(lapack.dpotri(self.cholesky[0])[0])
        corner = upper + np.triu(upper, 1).T
        solved = self.solved.sorted_indices()
        border = solved.copy()
        for run in gen_batches(self.n_first, ENTRIES // len(corner) + 1):
            part = solved[run]
            lines = np.repeat(np.arange(part.shape[0]), np.diff(part.indptr))
            entries = slice(solved.indptr[run.start], solved.indptr[run.stop])
            border.data[entries] = -(part @ corner)[lines, part.indices]
        blocks = self.inverses.copy()
        for one, other in product(range(self.width), repeat=2):
            products = border[one :: self.width] * solved[other :: self.width]
            blocks[:, one, other] -= products.sum(axis=1)
        return blocks, border, corner
