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
        self.matrix = matrix
        self.diagonal = matrix.diagonal() + ridge
        self.curved = self.diagonal > 0  # no step moves the others
        self.damping = DAMPING * max(1, len(matrix) / 20)
        self.order = np.empty(0, dtype=np.intp)
        self.members = bytes(len(matrix))
        self.lower = np.empty(matrix.shape, order="F")  # the factor is its leading block
        self.pivots = np.empty(0)  # the share of each one's curvature that those before it leave
        self.least_pivot = 1.0

    def cover(self, members: Array, priority: Array) -> None:
        """Factor these coefficients. Those that are factored anew go by falling `priority`."""
        if (key := members.tobytes()) == self.members:
            return
        fresh = members & self.curved
        old = self.order
        first = 0
        if len(old) > SHORT:
            stay = members[old]
            first = len(stay) if np.count_nonzero(stay) == len(stay) else int(stay.argmin())
            fresh[old[:first]] = False
        tail = fresh.nonzero()[0]
        tail = tail[(-priority[tail]).argsort(kind="stable")]
        self.order = np.concatenate([old[:first], tail])
        self.members = key
        with blas_released(len(tail) * len(self.order) ** 2 / 3):
            while not self._factor_from(first, old):  # the matrix's rounding outweighed the damping
                self.damping = 100 * self.damping
                first = 0
        self.curvatures = self.diagonal[self.order]
        self.pivots = self.lower.diagonal()[: len(self.order)] ** 2 / self.curvatures
        self.least_pivot = float(self.pivots[self.pivots.argmin()]) if len(self.order) else 1.0

    def _factor_from(self, first: int, old: Array) -> bool:
        tail = self.order[first:]
        end = len(self.order)
        if first == end:
            return True
        schur = self.matrix.take(tail, axis=0).take(tail, axis=1)
        schur.flat[:: len(tail) + 1] = self.diagonal[tail] * (1 + self.damping)
        if first:
            border = self.lower[first:end, :first] = self._border(tail, first, old)
            schur -= border @ border.T
        corner, failed = lapack.dpotrf(schur.T, lower=True, clean=False, overwrite_a=True)
        self.lower[first:end, first:end] = corner
        return not failed

    def _border(self, tail: Array, first: int, old: Array) -> Array:
        """The tail's rows under the kept columns. Those that the `old` order had still hold."""

        def solved(new: Array) -> Array:
            rows = self.matrix.take(new, axis=0).take(old[:first], axis=1)
            return np.asarray(lapack.dtrtrs(self.lower[:, :first], rows.T, lower=1)[0].T)

        if first == len(old) or first < 4 * SHORT:
            return solved(tail)
        places = np.zeros(len(self.matrix), dtype=np.intp)
        places[old] = np.arange(len(old))
        border = self.lower[:, :first][places[tail]]
        if (new := places[tail] == 0).any():
            border[new] = solved(tail[new])
        return border

    def solve(self, vector: Array, refine: bool = True) -> Array:
        """The solution on these coefficients, and zero on the others."""
        solution = np.zeros(len(vector))
        if len(self.order):
            part = self._solve(vector[self.order])
            if refine:  # which takes the damping's bias out of every direction that has curvature
                part += self._solve(self.damping * self.curvatures * part)
            solution[self.order] = part
        return solution

    def _solve(self, vector: Array) -> Array:
        lower = self.lower[:, : len(vector)]
        half = lapack.dtrtrs(lower, vector, lower=1)[0]
        solution: Array = lapack.dtrtrs(lower, half, lower=1, trans=1)[0]
        return solution
