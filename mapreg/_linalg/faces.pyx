"""The exact maximum of `descent`'s subproblem, where the Hessian is a dense matrix.

Once it is known which coefficients are inactive and on which side the rest lie (a face), the
subproblem is a plain quadratic. A few sweeps of descent guess the face. A Cholesky factor then
solves on it, and drops the coefficients that cross over (Osborne, Presnell and Turlach 2000).
"""

from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, copysign, fabs, hypot, sqrt
from libc.stdlib cimport qsort
from scipy.linalg.cython_blas cimport daxpy, ddot, dgemv, dger, drot, dtrsv
from scipy.linalg.cython_lapack cimport dpotrf

import numpy as np

from mapreg._linalg.descent cimport Descent, inactive, limit
from mapreg._linalg.lines cimport require

# On a singular face this turns an endless ridge into a long step, which an L1 term then stops.
cdef double DAMPING = 1e-13
cdef double ROUGH_DAMPING = 1e-7  # for a matrix that was summed in single precision
cdef double MOST_DAMPING = 1e-3  # past which a matrix is given up as indefinite
cdef double DEPENDENT = 100  # a pivot under this many times the damping is only rounding
cdef double LEVEL = 1e-8  # a slope, over its L1 weight, that an exchange may leave behind
cdef Py_ssize_t FIRST_BATCH = 16  # coefficients that may enter together
cdef int ONE = 1


cdef int by_first(const void *one, const void *other) noexcept nogil:
    cdef double first = (<const double *> one)[0], second = (<const double *> other)[0]
    if first == second:  # so that every platform's sort gives one order
        first, second = (<const double *> one)[1], (<const double *> other)[1]
    return (first > second) - (first < second)


cdef class FaceSearch(Descent):
    """Searches under one matrix. Each face's factor serves the next face, and later searches."""

    exact = True

    def __cinit__(self, matrix, bint rough=False):
        cdef Py_ssize_t size = len(matrix)
        require(matrix.shape == (size, size))
        self.matrix = np.require(matrix, float, "CA")
        self.diagonal = matrix.diagonal().astype(float)
        self.factor = np.empty((size, size), order="F")
        self.order, self.swept = np.zeros((2, size), np.intp)
        self.member = np.zeros(size, np.uint8)
        self.factored_ridge, self.slopes, self.step, self.saved = np.zeros((4, size))
        self.ranking = np.empty((size, 2))
        self.damping = ROUGH_DAMPING if rough else DAMPING * max(1, size / 20.0)
        self.size = self.stride = size

    def maximise(self, theta, gradient, prior, ridge, double rounding, goal=0, double forcing=0):
        """Go on to the maximum, which meets any `goal`; or until a cycle adds under `forcing`.

        Returns the coefficients, the gain, and what is left: infinity if it did not end.
        """
        target = self.pose(theta, gradient, prior, ridge, rounding, 0)
        cdef Py_ssize_t j, cycle, sweep, n_swept, n_before, batch
        cdef double gain = 0, latest, left = INFINITY
        with nogil:
            for j in range(self.size):
                if self.member[j] and self.ridge[j] != self.factored_ridge[j]:
                    self.forget()
                self.factored_ridge[j] = self.ridge[j]
            batch = max(FIRST_BATCH, self.n_active())
            for cycle in range(100 + 10 * self.size):
                latest, n_before = 0, self.n_active()
                n_swept = self.choose(batch)
                if n_swept:
                    latest = self.sweep(self.swept, n_swept)
                    for sweep in range(1 if self.count else 3 + self.n_active() // 24):
                        latest += self.sweep(self.swept, n_swept)
                        self.heed_signals()
                elif cycle:
                    left = 0
                    break
                latest += self.cover()
                latest += self.solve()
                if self.least_pivot < 1e-4:  # which takes out the damping's bias
                    latest += self.solve()
                gain += latest
                # Among columns that are alike, most of a crowd would only leave again.
                batch = max(FIRST_BATCH, 3 * (self.n_active() - n_before), batch // 2)
                if cycle and not latest > max(forcing, DBL_EPSILON) * gain:
                    left = max(latest, 0)
                    break
        if not fabs(gain) < INFINITY:
            return np.array(theta, dtype=float), 0.0, INFINITY
        return target, gain, left

    def update(self, const double[::1] step not None, const double[::1] fall not None):
        """The BFGS update, after which matrix @ step = fall (Nocedal and Wright 2006, eq. 6.19)."""
        require(len(step) == len(fall) == self.size > 0)
        if not self.owns_matrix:
            self.matrix, self.owns_matrix = np.array(self.matrix), True
        cdef double[::1] expected = self.saved, diagonal = np.asarray(self.diagonal.base)
        cdef double *matrix = <double *> &self.matrix[0, 0]
        cdef double *moved = <double *> &step[0]
        cdef double one = 1, zero = 0, seen, modelled
        cdef int n = self.stride
        cdef Py_ssize_t j
        with nogil:
            dgemv("N", &n, &n, &one, matrix, &n, moved, &ONE, &zero, &expected[0], &ONE)
            seen = ddot(&n, moved, &ONE, <double *> &fall[0], &ONE)
            modelled = ddot(&n, moved, &ONE, &expected[0], &ONE)
            # Far from the model, a pair tells of rounding or of a likelihood that is not concave.
            if 1e-3 * modelled < seen < 1e3 * modelled:
                self.add_square(fall, 1 / seen)
                self.add_square(expected, -1 / modelled)
                for j in range(n):
                    diagonal[j] = self.matrix[j, j]

    cdef void add_square(self, const double[::1] vector, double weight) noexcept nogil:
        """Add weight * outer(vector, vector) to the matrix and its factor (Gill et al. 1974)."""
        cdef double *entries = <double *> &vector[0]
        cdef double *matrix = <double *> &self.matrix[0, 0]
        cdef double sign = copysign(1, weight), old, square, growth, lean
        cdef int n = self.stride
        cdef Py_ssize_t row, column
        dger(&n, &n, &weight, entries, &ONE, entries, &ONE, matrix, &n)
        for row in range(self.count):
            self.step[row] = vector[self.order[row]] * sqrt(fabs(weight))
        for column in range(self.count):
            old = self.factor[column, column]
            square = old * old + sign * self.step[column] * self.step[column]
            if not square > 1e-6 * old * old:
                self.forget()
                return
            self.factor[column, column] = sqrt(square)
            growth, lean = sqrt(square) / old, self.step[column] / old
            old, square = 1 / growth, sign * lean / growth
            for row in range(column + 1, self.count):
                self.factor[row, column] = old * self.factor[row, column] + square * self.step[row]
                self.step[row] = growth * self.step[row] - lean * self.factor[row, column]

    cdef void shift(self, Py_ssize_t j, double change) noexcept nogil:
        change = -change
        daxpy(&self.stride, &change, <double *> &self.matrix[j, 0], &ONE, &self.gradient[0], &ONE)
        self.work += self.size

    cdef bint is_free(self, Py_ssize_t j) noexcept nogil:
        return self.l1[j] == 0 and self.lower[j] == -INFINITY and self.upper[j] == INFINITY

    cdef double curvature(self, Py_ssize_t j) noexcept nogil:
        """With the damping of those that no exchange can remove."""
        cdef bint damped = self.damps_all or self.l1[j] == 0
        return (self.diagonal[j] + self.ridge[j]) * (1 + self.damping * damped)

    cdef double face_slope(self, Py_ssize_t j) noexcept nogil:
        return self.gradient[j] - copysign(self.l1[j], self.theta[j] - self.mean[j])

    cdef Py_ssize_t n_active(self) noexcept nogil:
        cdef Py_ssize_t j, count = 0
        for j in range(self.size):
            count += not inactive(self, j)
        return count

    cdef Py_ssize_t choose(self, Py_ssize_t batch) noexcept nogil:
        """Put in `swept` the `batch` that most want to enter, and then the active coefficients.

        Returns their number, or zero if none wants to enter.
        """
        cdef Py_ssize_t j, count = 0, n_free = 0
        cdef double change
        for j in range(self.size):
            n_free += self.is_free(j)
            if inactive(self, j) or not self.curvature(j) > 0:  # only a sweep can place those
                change = self.best(j, self.gradient[j]) - self.theta[j]
                if fabs(change) > 0:
                    change = fabs(change) * sqrt(self.curvature(j))
                    self.ranking[count, 0], self.ranking[count, 1] = -change if change > 0 else 0, j
                    count += 1
        if not count:
            return 0
        qsort(&self.ranking[0, 0], count, 2 * sizeof(double), by_first)
        count = min(count, batch)
        for j in range(count):
            self.swept[j] = <Py_ssize_t> self.ranking[j, 1]
        # Descent would give all to the first of several flat copies, which the factor shares.
        for j in range(self.size):
            if not inactive(self, j) and self.curvature(j) > 0:
                if n_free == 1 or not self.is_free(j):
                    self.swept[count] = j
                    count += 1
        return count

    cdef double cover(self) except? -1 nogil:
        """Bring the factor into line with the face. Returns what any exchanges gained."""
        cdef Py_ssize_t j, k, n_new = 0, n_leaving = 0
        cdef double gain = 0
        for j in range(self.size):
            if self.member[j]:
                n_leaving += inactive(self, j)
            else:
                n_new += not inactive(self, j)
        if 6 * n_leaving + 2 * n_new > self.count // 2 + 8:
            self.forget()
        for k in reversed(range(self.count)):
            if inactive(self, self.order[k]):
                self.drop(k)
        while True:
            n_new = self.rank_new()
            k = self.factorise(n_new) if n_new and not self.count else 0
            while k < n_new and self.admit(<Py_ssize_t> self.ranking[k, 1], &gain):
                k += 1
                self.heed_signals()
            if k == n_new:
                return gain
            # A pivot was lost in rounding. To floor it would let the later rows grow without end.
            self.forget()
            if self.damping > MOST_DAMPING:
                return INFINITY
            self.damping *= 100 if self.damps_all else 1
            self.damps_all = True

    cdef Py_ssize_t rank_new(self) noexcept nogil:
        """Rank those that the factor lacks. The likeliest to leave go last, where that is cheap."""
        cdef Py_ssize_t j, count = 0
        cdef double reach
        for j in range(self.size):
            if not (self.member[j] or inactive(self, j)) and self.curvature(j) > 0:
                reach = fabs(self.theta[j] - self.mean[j]) * sqrt(self.curvature(j))
                self.ranking[count, 0] = -reach if self.l1[j] > 0 and reach >= 0 else -INFINITY
                self.ranking[count, 1] = j
                count += 1
        if count:
            qsort(&self.ranking[0, 0], count, 2 * sizeof(double), by_first)
        return count

    cdef void forget(self) noexcept nogil:
        while self.count:
            self.count -= 1
            self.member[self.order[self.count]] = False

    cdef int factorise(self, int wanted) noexcept nogil:
        """Factor the ranked coefficients, up to the first that depends on those before it."""
        cdef Py_ssize_t row, column, j
        cdef int failed
        for row in range(wanted):
            self.order[row] = <Py_ssize_t> self.ranking[row, 1]
        for column in range(wanted):
            j = self.order[column]
            self.factor[column, column] = self.curvature(j)
            for row in range(column + 1, wanted):
                self.factor[row, column] = self.matrix[j, self.order[row]]
        dpotrf("L", &wanted, &self.factor[0, 0], &self.stride, &failed)
        self.work += wanted**3.0 / 6
        while self.count < (failed - 1 if failed else wanted):
            if not self.pivot(self.count) > DEPENDENT * self.damping:
                break
            self.member[self.order[self.count]] = True
            self.count += 1
        return self.count

    cdef double pivot(self, Py_ssize_t k) noexcept nogil:
        return self.factor[k, k] * self.factor[k, k] / self.curvature(self.order[k])

    cdef void substitute(self, char *way, double[::1] vector) noexcept nogil:
        """Solve with the factor ("N") or its transpose ("T"), in place."""
        if self.count:
            dtrsv("L", way, "N", &self.count, &self.factor[0, 0], &self.stride, &vector[0], &ONE)
        self.work += self.count**2.0

    cdef double border(self, Py_ssize_t j) noexcept nogil:
        """Work out a new coefficient's row of the factor, in `step` too. Returns its pivot."""
        cdef Py_ssize_t k
        for k in range(self.count):
            self.step[k] = self.matrix[j, self.order[k]]
        self.substitute("N", self.step)
        for k in range(self.count):
            self.factor[self.count, k] = self.step[k]
        self.order[self.count] = j
        return self.curvature(j) - ddot(&self.count, &self.step[0], &ONE, &self.step[0], &ONE)

    cdef void append(self, double pivot) noexcept nogil:
        """Take in the coefficient of the last `border`."""
        self.factor[self.count, self.count] = sqrt(pivot)
        self.member[self.order[self.count]] = True
        self.count += 1

    cdef bint admit(self, Py_ssize_t j, double *gain) noexcept nogil:
        """Append a coefficient. If the others span its column, one of them all is put to zero.

        That move changes no score, so it goes whichever way the L1 terms prefer, and adds to
        `gain`. Returns False if the factor has too few digits to take the coefficient.
        """
        cdef Py_ssize_t k, first
        cdef double pivot, slope, bend, direction, length, curvature = self.curvature(j)
        while True:
            pivot = self.border(j)
            if self.l1[j] == 0 or not fabs(pivot) <= DEPENDENT * self.damping * curvature:
                break
            self.substitute("T", self.step)
            self.step[self.count] = -1
            slope = 0
            for k in range(self.count + 1):
                slope += self.step[k] * self.face_slope(self.order[k])
            direction = slope if fabs(slope) > self.noise[j] else self.theta[j] - self.mean[j]
            for k in range(self.count + 1):
                self.step[k] *= copysign(1, direction)
            length, first = self.room(self.count + 1, INFINITY)
            bend = max(fabs(pivot), DBL_EPSILON * curvature)
            if not length * bend < fabs(slope) + LEVEL * self.l1[j]:
                break  # in huge units, even the rounding of that move outweighs the L1 weight
            for k in range(self.count + 1):
                gain[0] += self.move(
                    self.order[k], self.along(k, length, first), self.gradient[self.order[k]]
                )
            if first == self.count:
                return True
            self.drop(first)
        if not pivot > self.damping * curvature / 2:
            return False
        self.append(pivot)
        return True

    cdef void drop(self, Py_ssize_t place) noexcept nogil:
        """Take a coefficient out of the factor, by Givens rotations (Golub and Van Loan 2013)."""
        cdef Py_ssize_t row, column, last = self.count - 1
        cdef int length
        cdef double norm, cosine, sine
        self.member[self.order[place]] = False
        for column in range(place + 1, self.count):
            norm = hypot(self.factor[column, column], self.factor[column, place])
            cosine, sine = self.factor[column, column] / norm, self.factor[column, place] / norm
            length = self.count - column
            drot(
                &length, &self.factor[column, column], &ONE, &self.factor[column, place], &ONE,
                &cosine, &sine,
            )
        for column in range(place):
            for row in range(place, last):
                self.factor[row, column] = self.factor[row + 1, column]
        for column in range(place, last):
            self.order[column] = self.order[column + 1]
            for row in range(column, last):
                self.factor[row, column] = self.factor[row + 1, column + 1]
        self.work += self.count**2.0
        self.count = last

    cdef (double, Py_ssize_t) room(self, Py_ssize_t count, double length) noexcept nogil:
        """How much of `step` stays on the face, and whose limit ends it; -1 for none."""
        cdef Py_ssize_t k, j, first = -1
        cdef double gap
        for k in range(count):
            j = self.order[k]
            if self.step[k] != 0:
                gap = 0 if inactive(self, j) else limit(self, j, self.step[k]) - self.theta[j]
                if gap / self.step[k] < length:
                    length, first = gap / self.step[k], k
        return length, first

    cdef double along(self, Py_ssize_t k, double length, Py_ssize_t first) noexcept nogil:
        """A coefficient after this much of `step`. The `first` meets its limit exactly."""
        cdef Py_ssize_t j = self.order[k]
        cdef double end = limit(self, j, self.step[k]), change = length * self.step[k]
        if inactive(self, j) or self.step[k] == 0:
            return self.theta[j]
        if k == first or fabs(change) >= fabs(end - self.theta[j]):
            return end
        return self.theta[j] + change

    cdef double solve(self) except? -1 nogil:
        """Take Newton's step on the face, dropping each coefficient that would leave it."""
        cdef Py_ssize_t j, k, first = 0
        cdef double length, end, gain = 0
        for j in range(self.size):
            self.saved[j] = self.theta[j]
        for k in range(self.count):
            self.slopes[self.order[k]] = self.face_slope(self.order[k])
        while first >= 0:
            for k in range(self.count):
                self.step[k] = self.slopes[self.order[k]]
            self.substitute("N", self.step)
            self.substitute("T", self.step)
            length, first = self.room(self.count, 1)
            for k in range(self.count):
                self.theta[self.order[k]] = self.along(k, length, first)
                self.slopes[self.order[k]] *= 1 - length
            if first >= 0:
                self.drop(first)
            self.heed_signals()
        self.least_pivot = DAMPING if self.damps_all else 1
        for k in range(self.count):
            self.least_pivot = min(self.least_pivot, self.pivot(k))
        # The slopes are brought up to date once, by making the whole move a coefficient at a time.
        for j in range(self.size):
            end, self.theta[j] = self.theta[j], self.saved[j]
            gain += self.move(j, end, self.gradient[j])
        return gain
