cdef class Descent:
    cdef readonly Py_ssize_t size
    cdef const double[::1] diagonal, mean, l1, ridge, lower, upper
    cdef double[::1] theta, gradient, noise
    cdef double work, checked

    cdef object pose(self, theta, gradient, prior, ridge, double rounding, Py_ssize_t first)
    cdef double slope(self, Py_ssize_t j) noexcept nogil
    cdef void shift(self, Py_ssize_t j, double change) noexcept nogil
    cdef double best(self, Py_ssize_t j, double slope) noexcept nogil
    cdef double move(self, Py_ssize_t j, double new, double slope) noexcept nogil
    cdef double sweep(self, const Py_ssize_t[::1] order, Py_ssize_t count) noexcept nogil
    cdef int heed_signals(self) except -1 nogil


cdef inline bint inactive(Descent it, Py_ssize_t j) noexcept nogil:
    """Whether a coefficient sits on a bound, or on its mean under an L1 weight."""
    cdef double value = it.theta[j]
    return (value == it.mean[j] and it.l1[j] > 0) or value == it.lower[j] or value == it.upper[j]


cdef inline double limit(Descent it, Py_ssize_t j, double direction) noexcept nogil:
    """The first bound or kink that an active coefficient meets in this direction."""
    cdef double away = it.theta[j] - it.mean[j]
    cdef bint kinked = it.l1[j] > 0 and away != 0 and (away > 0) != (direction > 0)
    if direction > 0:
        return min(it.upper[j], it.mean[j]) if kinked else it.upper[j]
    return max(it.lower[j], it.mean[j]) if kinked else it.lower[j]
