"""The Cholesky factor of a set of coefficients that changes little at a time."""

import numpy as np
from scipy.linalg import lapack

from mapreg._threads import blas_released
from mapreg._typing import Array

# On a singular set this turns an endless ridge into a long step, which an L1 term then stops.
DAMPING = 1e-13
SHORT = 32  # the columns of a factor that is sooner made again than updated


class UpdatedCholesky:
    """Factors matrix + diag(ridge) on the coefficients in `order`.

    The columns before the first that changes are kept (Golub and Van Loan 2013, section 6.5), so
    the coefficients that are likeliest to leave are put last.
    """

    def __init__(self, matrix: Array, ridge: Array) -> None:
        self.matrix, self.diagonal = matrix, matrix.diagonal() + ridge
        self.curved = self.diagonal > 0  # no step moves the others
        self.damping = DAMPING * max(1, len(matrix) / 20)
        self.order, self.members = np.empty(0, dtype=np.intp), bytes(len(matrix))
        self.lower = np.empty(matrix.shape, order="F")  # the factor is its leading block
        self.pivots = np.empty(0)  # the share of each one's curvature that those before it leave

    def cover(self, members: Array, priority: Array) -> None:
        """Factor these coefficients. Those that are factored anew go by falling `priority`."""
        if (key := members.tobytes()) == self.members:
            return
        fresh, first = members & self.curved, 0
        if len(self.order) > SHORT:
            stay = members[self.order]
            first = len(stay) if stay.all() else int(stay.argmin())
            fresh[self.order[:first]] = False
        tail = fresh.nonzero()[0]
        tail = tail[(-priority[tail]).argsort(kind="stable")]
        self.order, self.members = np.concatenate([self.order[:first], tail]), key
        with blas_released(len(tail) * len(self.order) ** 2 / 3):
            while not self._factor_from(first):  # rounding in the matrix outweighed the damping
                self.damping, first = 100 * self.damping, 0
        self.pivots = self.lower.diagonal()[: len(self.order)] ** 2 / self.diagonal[self.order]

    def _factor_from(self, first: int) -> bool:
        head, tail, end = self.order[:first], self.order[first:], len(self.order)
        if first == end:
            return True
        rows = self.matrix.take(tail, axis=0)
        schur = rows.take(tail, axis=1)
        schur.flat[:: len(tail) + 1] = self.diagonal[tail] * (1 + self.damping)
        if first:
            border = lapack.dtrtrs(self.lower[:, :first], rows.take(head, axis=1).T, lower=1)[0]
            self.lower[first:end, :first] = border.T
            schur -= border.T @ border
        corner, failed = lapack.dpotrf(schur.T, lower=True, clean=False, overwrite_a=True)
        self.lower[first:end, first:end] = corner
        return not failed

    def solve(self, vector: Array) -> Array:
        """The solution on these coefficients, and zero on the others."""
        solution = np.zeros(len(vector))
        if len(self.order):
            part = self._solve(vector[self.order])
            # A second solve takes the damping's bias out of every direction that has curvature.
            part += self._solve(self.damping * self.diagonal[self.order] * part)
            solution[self.order] = part
        return solution

    def _solve(self, vector: Array) -> Array:
        lower = self.lower[:, : len(vector)]
        half = lapack.dtrtrs(lower, vector, lower=1)[0]
        solution: Array = lapack.dtrtrs(lower, half, lower=1, trans=1)[0]
        return solution
