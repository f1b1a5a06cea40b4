cdef class Lines:
    cdef readonly object data, indices, indptr
    cdef readonly Py_ssize_t n_lines, width
    cdef const double[::1] values
    cdef const int[::1] places
    cdef const Py_ssize_t[::1] starts

    cdef Lines hold(self, data, indices, indptr, Py_ssize_t width)
    cdef (Py_ssize_t, Py_ssize_t) ends(self, slice span) except *


cdef inline int require(bint condition) except -1:
    if not condition:
        raise ValueError("A kernel was given arrays whose shapes or places do not fit together.")
    return 0


cdef inline double dot(Lines lines, Py_ssize_t line, const double[::1] vector) noexcept nogil:
    """A line times a vector. With two sums, an addition need not wait for the one before."""
    cdef Py_ssize_t at = lines.starts[line], stop = lines.starts[line + 1]
    cdef double even = 0, odd = 0
    while at + 1 < stop:
        even += lines.values[at] * vector[lines.places[at]]
        odd += lines.values[at + 1] * vector[lines.places[at + 1]]
        at += 2
    if at < stop:
        even += lines.values[at] * vector[lines.places[at]]
    return even + odd


cdef inline void add(Lines lines, Py_ssize_t line, double factor, double[::1] sums) noexcept nogil:
    """Add a multiple of a line to the sums."""
    cdef Py_ssize_t at
    for at in range(lines.starts[line], lines.starts[line + 1]):
        sums[lines.places[at]] += factor * lines.values[at]
