"""Coordinate descent (Friedman, Hastie and Tibshirani 2010) on the subproblem of a Newton step:

    maximise  gradient @ d - d @ (H + diag(ridge)) @ d / 2 - l1 @ abs(theta + d - mean)

within bounds. A `prior` is anything with the arrays `mean`, `l1`, `lower` and `upper`.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, fabs, sqrt
from scipy.linalg.cython_lapack cimport dposv

import numpy as np

from mapreg._linalg.lines cimport Lines, add, dot, require

FUTILE = 1e-10  # a slope, over its L1 weight, that could only be followed to the first zero
cdef double HEEDLESS = 5e7  # multiplications between looks for Ctrl-C
cdef double CONSTANT = 1e-14  # a centred sum of squares below this share of the raw one is rounding
cdef enum:
    MAX_CYCLES = 100
    DEPTH = 5  # the sweeps that one extrapolation combines


def nearest_to_entering(
    const double[::1] theta not None,
    const double[::1] gradient not None,
    prior,
    const unsigned char[::1] chosen not None,
    double least,
):
    """The coefficients not `chosen` whose violation of the KKT conditions is above `least`.

    They must be at their means. Returns their places, and their violations, which are
    (|gradient| - l1) / l1 within the bounds.
    """
    cdef const double[::1] l1 = prior.l1, lower = prior.lower, upper = prior.upper
    cdef Py_ssize_t j, count = 0, size = len(theta)
    require(size == len(gradient) == len(chosen) == len(l1) == len(lower) == len(upper))
    found, amounts = np.empty(size, np.intp), np.empty(size)
    cdef Py_ssize_t[::1] places = found
    cdef double[::1] violations = amounts
    cdef double excess, unit
    with nogil:
        for j in range(size):
            excess = fabs(gradient[j]) - l1[j]
            unit = l1[j] if l1[j] > 0 else 1
            if not excess > least * unit or chosen[j]:
                continue
            if theta[j] != (upper[j] if gradient[j] > 0 else lower[j]):
                places[count], violations[count] = j, excess / unit
                count += 1
    return found[:count], amounts[:count]


cdef class Descent:
    """The moves of single coefficients. A subclass holds H, and keeps the slopes up to date."""

    cdef object pose(self, theta, gradient, prior, ridge, double rounding, Py_ssize_t first):
        """Begin a subproblem in the coefficients from `first` on. Returns the array of them all.

        A slope whose square is under `rounding` times its curvature is only rounding.
        """
        target = np.array(theta, dtype=float)
        self.theta, self.gradient = target[first:], np.array(gradient[first:], dtype=float)
        self.mean, self.l1, self.ridge = prior.mean[first:], prior.l1[first:], ridge[first:]
        self.lower, self.upper = prior.lower[first:], prior.upper[first:]
        require(self.size == len(self.theta) == len(self.gradient) == len(self.ridge))
        require(self.size == len(self.mean) == len(self.l1) == len(self.lower) == len(self.upper))
        self.noise = np.empty(self.size)
        self.work = self.checked = 0
        cdef Py_ssize_t j
        cdef double futile = FUTILE
        for j in range(self.size):
            self.noise[j] = sqrt(fabs(self.diagonal[j]) * rounding) + futile * self.l1[j]
        return target

    cdef double slope(self, Py_ssize_t j) noexcept nogil:
        return self.gradient[j]

    cdef void shift(self, Py_ssize_t j, double change) noexcept nogil:
        """Subtract `change` times a row of H from the slopes."""

    cdef double best(self, Py_ssize_t j, double slope) noexcept nogil:
        """Where one coefficient is best, with the others held: a soft threshold."""
        cdef double old = self.theta[j], new = self.mean[j], l1 = self.l1[j]
        cdef double curvature = self.diagonal[j] + self.ridge[j]
        if old == new and l1 > 0 and fabs(slope) <= l1:
            return old
        if not curvature > 0:  # the prior alone places it
            return min(max(new, self.lower[j]), self.upper[j]) if l1 > 0 else old
        if (old - new) * curvature + slope > l1:
            new = old + (slope - l1) / curvature
        elif (old - new) * curvature + slope < -l1:
            new = old + (slope + l1) / curvature
        new = min(max(new, self.lower[j]), self.upper[j])
        return old if inactive(self, j) and fabs(new - old) * curvature <= self.noise[j] else new

    cdef double move(self, Py_ssize_t j, double new, double slope) noexcept nogil:
        """Set one coefficient, and return the exact gain."""
        cdef double old = self.theta[j], change = new - old
        if change == 0:
            return 0
        self.theta[j] = new
        self.shift(j, change)
        self.gradient[j] -= self.ridge[j] * change
        slope -= change * (self.diagonal[j] + self.ridge[j]) / 2
        return change * slope - self.l1[j] * (fabs(new - self.mean[j]) - fabs(old - self.mean[j]))

    cdef double sweep(self, const Py_ssize_t[::1] order, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t k, j
        cdef double slope, gain = 0
        for k in range(count):
            j = order[k]
            slope = self.slope(j)
            gain += self.move(j, self.best(j, slope), slope)
        self.work += 10 * count
        return gain

    cdef int heed_signals(self) except -1 nogil:
        if self.work > self.checked + HEEDLESS:
            self.checked = self.work
            with gil:
                PyErr_CheckSignals()
        return 0


cdef class SparseDescent(Descent):
    """Descent with Anderson's extrapolation (Bertrand and Massias 2021), on a sparse Hessian.

    H = S - outer(sums, sums) / weight. The `lines` are the rows of S; or, if `weights` are given,
    the columns of an X with S = X' diag(weights) X. With a `shift`, theta begins with the intercept
    of the columns X - shift, and H is what is left once that has been eliminated.
    """

    cdef Lines lines
    cdef object tilt
    cdef const double[::1] sums, weights
    cdef double[::1] scores  # the change of X @ theta, times the weights
    cdef double weight, level  # level = sums @ (change of theta) / weight
    cdef bint by_columns

    exact = False

    def __cinit__(self, Lines lines not None, weights, sums, double weight, shift=None):
        self.lines, self.weights, self.sums, self.weight = lines, weights, sums, weight
        self.by_columns = weights is not None
        require(sums is not None and len(sums) == lines.n_lines and weight > 0)
        require(lines.width == (len(weights) if self.by_columns else lines.n_lines))
        self.tilt = None if shift is None else sums / weight - shift
        self.scores = np.zeros(lines.width)
        cdef double[::1] diagonal = np.zeros(lines.n_lines)
        cdef Py_ssize_t j, at, row
        cdef double square
        with nogil:
            for j in range(lines.n_lines):
                add(lines, j, 1, self.scores)  # which adds up any repeated entries
                square = 0 if self.by_columns else self.scores[j]
                for at in range(lines.starts[j], lines.starts[j + 1]):
                    row = lines.places[at]
                    if self.by_columns:
                        square += self.scores[row] ** 2 * self.weights[row]
                    self.scores[row] = 0
                diagonal[j] = square - self.sums[j] ** 2 / weight
                diagonal[j] *= diagonal[j] > CONSTANT * square
        self.diagonal = diagonal
        self.size = lines.n_lines

    cdef double slope(self, Py_ssize_t j) noexcept nogil:
        cdef double slope = self.gradient[j] + self.sums[j] * self.level
        if not self.by_columns:
            return slope
        self.work += self.lines.starts[j + 1] - self.lines.starts[j]
        return slope - dot(self.lines, j, self.scores)

    cdef void shift(self, Py_ssize_t j, double change) noexcept nogil:
        cdef Py_ssize_t at, row
        self.level += self.sums[j] * change / self.weight
        self.work += self.lines.starts[j + 1] - self.lines.starts[j]
        if not self.by_columns:
            add(self.lines, j, -change, self.gradient)
            return
        for at in range(self.lines.starts[j], self.lines.starts[j + 1]):
            row = self.lines.places[at]
            self.scores[row] += change * self.lines.values[at] * self.weights[row]

    def maximise(self, theta, gradient, prior, ridge, double rounding, double goal, double forcing):
        """Go on until what is left seems under `goal`, or under the share `forcing` of the gain.

        Returns the coefficients, the gain, and what is left: infinity if it did not end.
        """
        if self.tilt is None:
            target = self.pose(theta, gradient, prior, ridge, rounding, 0)
            return target, *self.descend(goal, forcing)
        eliminated = np.append(0, gradient[1:] - self.tilt * gradient[0])
        target = self.pose(theta, eliminated, prior, ridge, rounding, 1)
        gain, left = self.descend(goal, forcing)
        target[0] += gradient[0] / self.weight - self.tilt @ (target - theta)[1:]
        return target, gain + gradient[0] ** 2 / (2 * self.weight), left

    cdef tuple descend(self, double goal, double forcing):
        self.level = 0
        self.scores = np.zeros(self.lines.width)
        cdef Py_ssize_t[::1] every = np.arange(self.size, dtype=np.intp), active = every.copy()
        cdef double[:, ::1] iterates = np.empty((DEPTH + 1, self.size))
        cdef double gain = 0, latest, last = 0, rate, left = INFINITY
        cdef Py_ssize_t count, j, k, cycle
        with nogil:
            for cycle in range(MAX_CYCLES):
                latest = self.sweep(every, self.size)
                gain += latest
                left = max(left, 3 * latest) if 1e4 * latest > goal else 100 * latest
                if not left > max(goal, forcing * gain):
                    break
                count = 0
                for j in range(self.size):
                    active[count] = j
                    count += not inactive(self, j)
                gain -= latest
                for k in range(DEPTH + 1):
                    latest += self.sweep(active, count) if k else 0
                    for j in range(count):
                        iterates[k, j] = self.theta[active[j]]
                    self.heed_signals()
                latest += self.extrapolate(iterates, active, count)
                gain += latest
                rate = min(latest / last, 0.95) if cycle else 0.5
                left = latest * max(rate / (1 - rate), 0.2)
                last = latest
            else:
                left = INFINITY
        return gain, left

    cdef double extrapolate(
        self, double[:, ::1] iterates, Py_ssize_t[::1] active, Py_ssize_t count
    ) noexcept nogil:
        """Combine the iterates so that their steps cancel, and undo it if that is downhill."""
        cdef double products[DEPTH][DEPTH]
        cdef double mix[DEPTH]
        cdef double steps[DEPTH]
        cdef int a, b, depth = DEPTH, one = 1, failed
        cdef Py_ssize_t k, j
        cdef double total = 0, gain = 0, change, end
        for a in range(DEPTH):
            mix[a] = 1
            for b in range(DEPTH):
                products[a][b] = 0
        for k in range(count):
            for a in range(DEPTH):
                steps[a] = iterates[a + 1, k] - iterates[a, k]
            for a in range(DEPTH):
                change = steps[a] * (self.diagonal[active[k]] + self.ridge[active[k]])
                for b in range(DEPTH):
                    products[a][b] += change * steps[b]
        for a in range(DEPTH):
            products[a][a] *= 1 + 1e-10
        dposv("U", &depth, &one, &products[0][0], &depth, mix, &depth, &failed)
        for a in range(DEPTH):
            total += mix[a]
        if failed or not 0 < total < INFINITY:
            return 0
        for k in range(count):
            j, change = active[k], 0
            if not inactive(self, j):
                for a in range(DEPTH):
                    change += mix[a] / total * (iterates[a + 1, k] - self.theta[j])
                end = limit(self, j, change)
                end = end if fabs(change) > fabs(end - self.theta[j]) else self.theta[j] + change
                gain += self.move(j, end, self.slope(j))
        if gain > 0:
            return gain
        for k in range(count):
            self.move(active[k], iterates[DEPTH, k], 0)
        return 0
