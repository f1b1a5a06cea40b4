"""Follow the maximum of a quadratic as its L1 weights fall (Osborne, Presnell and Turlach 2000).

It moves in straight lines, and turns where a coefficient enters the active set or leaves it.
"""

from libc.math cimport fabs

import numpy as np

from mapreg._linalg.faces cimport FaceSearch

cdef double INDEPENDENT = 1e-11  # the least share of a column's curvature that the rest must leave
cdef double TINY = 1e-200  # stands in for a gap that has closed


cdef class Homotopy(FaceSearch):
    """The path under a prior of L1 terms alone, which has no bounds but at their means."""

    cdef readonly object coefficients
    cdef double[::1] pull, speed  # by coefficient, its signed L1 weight; by row of the factor
    cdef double[::1] change  # of each slope, as the strength falls by one
    cdef unsigned char[::1] spanned  # whether the active columns span its own
    cdef Py_ssize_t leaving, entering
    cdef double side

    def start(self, gradient, prior):
        """Fit the coefficients that have no L1 weight, from the `gradient` at the prior's mean.

        Returns the increase, and the least strength that holds the others at their means.
        """
        self.coefficients = self.pose(prior.mean, gradient, prior, np.zeros(self.size), 0, 0)
        self.pull, self.speed, self.change = np.zeros((3, self.size))
        self.spanned = np.zeros(self.size, np.uint8)
        self.leaving = self.entering = -1
        self.forget()
        cdef double increase = self.cover() + self.solve() + self.solve(), top = 0
        cdef Py_ssize_t j
        for j in range(self.size):
            if self.l1[j] > 0:
                top = max(top, fabs(self.gradient[j]) / self.l1[j])
        return increase, top

    def segment(self, double strength):
        """The straight line down from here: its length, its active count and speed @ H @ speed."""
        if self.coefficients is None:
            raise ValueError("The path has not been started.")
        cdef Py_ssize_t j, k
        cdef double rate, soonest = 0, curvature = 0, side
        with nogil:
            for k in range(self.count):
                self.speed[k] = self.pull[self.order[k]]
            self.substitute("N", self.speed)
            self.substitute("T", self.speed)
            self.change[:] = 0
            self.leaving = self.entering = -1
            # Each rate is one over the fall in strength at which that event would come.
            for k in range(self.count):
                for j in range(self.size):
                    self.change[j] += self.speed[k] * self.matrix[self.order[k], j]
                j = self.order[k]
                curvature += self.speed[k] * self.pull[j]
                rate = -self.speed[k] * self.pull[j]
                rate /= max((self.theta[j] - self.mean[j]) * self.pull[j], TINY)
                if rate > soonest:
                    soonest, self.leaving = rate, k
            for k in range(2 * self.size):
                j = k % self.size
                if self.member[j] or self.spanned[j] or not self.l1[j] > 0:
                    continue
                if self.mean[j] == (self.upper[j] if k == j else self.lower[j]):
                    continue
                side = (1 if k == j else -1) / self.l1[j]
                rate = 1 - INDEPENDENT - side * self.change[j]
                rate /= max(strength - side * self.gradient[j], TINY)
                if rate > soonest:
                    soonest, self.entering, self.side, self.leaving = rate, j, side, -1
        return 1 / soonest if soonest * strength > 1 else strength, self.count, curvature

    def advance(self, double length, bint turns):
        """Go this far along the last segment; if that is to its end, the path `turns` there."""
        if self.coefficients is None:
            raise ValueError("The path has not been started.")
        cdef Py_ssize_t j, k
        cdef double pivot
        for k in range(self.count):
            self.theta[self.order[k]] += length * self.speed[k]
        for j in range(self.size):
            self.gradient[j] -= length * self.change[j]
        if turns and 0 <= self.leaving < self.count:
            j = self.order[self.leaving]
            self.theta[j], self.pull[j] = self.mean[j], 0
            self.drop(self.leaving)
            self.spanned[:] = False
        elif turns and self.entering >= 0 and not self.member[self.entering]:
            j = self.entering
            pivot = self.border(j)
            self.spanned[j] = not pivot > INDEPENDENT * self.diagonal[j]
            if not self.spanned[j]:
                self.append(pivot)
                self.pull[j] = self.l1[j] if self.side > 0 else -self.l1[j]
        self.leaving = self.entering = -1
