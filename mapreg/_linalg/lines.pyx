"""A compressed sparse matrix whose indices have been checked, and the passes over it."""

import numpy as np
from scipy import sparse

cdef Py_ssize_t WIDEST = 2**31 - 1
cdef enum:
    GROUP = 4  # vectors whose sums stay in registers


def require_sound(indptr, indices, Py_ssize_t n_values, Py_ssize_t n_lines, Py_ssize_t width):
    """Refuse the arrays of a CSR or CSC matrix if they point outside it. scipy trusts them."""
    sound = indptr.shape == (n_lines + 1,) and indices.ndim == 1
    sound = sound and indptr.dtype.kind in "iu" and indices.dtype.kind in "iu"
    sound = sound and indptr[0] == 0 and indptr[n_lines] <= min(len(indices), n_values)
    sound = sound and not np.count_nonzero(indptr[1:] < indptr[:n_lines])
    if sound and indptr[n_lines]:
        used = indices[: indptr[n_lines]]
        sound = used.min() >= 0 and used.max() < width
    if not sound:
        raise ValueError(
            "The sparse matrix is corrupt: its indices or indptr point outside it. Build it "
            "again, and see X.check_format(full_check=True)."
        )


def view(layout, shape, data, indices, indptr):
    """A matrix of these very arrays, which scipy's constructor would check and might copy."""
    kind = indices.dtype if len(indices) <= WIDEST else np.int64
    matrix = (sparse.csr_array if layout == "csr" else sparse.csc_array)(shape)
    matrix.data = data
    matrix.indices = indices.astype(kind, copy=False)
    matrix.indptr = indptr.astype(kind, copy=False)
    return matrix


def interleaved(vectors):
    """The rows' entries place by place, so that one read from memory serves them all."""
    if len(vectors) == 1:
        return np.require(vectors[0], float, "CA")
    flat = np.empty(vectors.size + GROUP)
    flat[vectors.size :] = 0
    flat[: vectors.size].reshape(vectors.shape[::-1])[:] = vectors.T
    return flat


cdef class Lines:
    """The rows of a CSR matrix or the columns of a CSC one, each `width` long.

    Entries may be unsorted or repeated. A `span` of lines is a slice, so that threads can share a
    pass, and weights have an entry for each line of the whole.
    """

    def __init__(self, data, indices, indptr, Py_ssize_t width):
        require_sound(indptr, indices, len(data), max(len(indptr) - 1, 0), width)
        if not 0 <= width <= WIDEST or len(indptr) > WIDEST:
            raise ValueError(f"A sparse matrix may have at most {WIDEST:,} rows or columns.")
        self.hold(
            np.require(data, float, "CA"),
            np.require(indices, np.intc, "CA"),
            np.require(indptr, np.intp, "CA"),
            width,
        )

    def __reduce__(self):
        return Lines, (self.data, self.indices, self.indptr, self.width)

    cdef Lines hold(self, data, indices, indptr, Py_ssize_t width):
        self.values = self.data = data
        self.places = self.indices = indices
        self.starts = self.indptr = indptr
        self.n_lines = len(indptr) - 1
        self.width = width
        return self

    cdef (Py_ssize_t, Py_ssize_t) ends(self, slice span) except *:
        first, last, _ = span.indices(self.n_lines)
        return first, max(first, last)

    def along(self, const double[::1] vector not None, double[:, ::1] out not None, slice span):
        """Write out[k, line] = line @ vectors[k], from those vectors `interleaved`."""
        cdef Py_ssize_t first, last, line, at, k, place, group, count = out.shape[0]
        require(len(vector) == self.width * count + (GROUP if count != 1 else 0))
        require(out.shape[1] == self.n_lines)
        first, last = self.ends(span)
        cdef double sums[GROUP]
        cdef double value
        with nogil:
            for line in range(first, last):
                if count == 1:
                    out[0, line] = dot(self, line, vector)
                for group in range((count + GROUP - 1) // GROUP * (count > 1)):
                    group *= GROUP
                    for k in range(GROUP):
                        sums[k] = 0
                    for at in range(self.starts[line], self.starts[line + 1]):
                        value, place = self.values[at], self.places[at] * count + group
                        for k in range(GROUP):
                            sums[k] += value * vector[place + k]
                    for k in range(min(GROUP, count - group)):
                        out[group + k, line] = sums[k]

    def across(self, const double[:, ::1] weights not None, slice span):
        """The sum of the lines under each row of `weights`, as the columns of an array."""
        cdef Py_ssize_t first, last, line, at, k, place, count = weights.shape[0]
        require(weights.shape[1] == self.n_lines)
        first, last = self.ends(span)
        result = np.zeros((self.width, count))
        cdef double[:, ::1] sums = result
        cdef double[::1] flat = result.ravel(), factors = np.empty(count)
        cdef double value
        with nogil:
            for line in range(first, last):
                if count == 1:
                    if weights[0, line] != 0:  # most coefficients of a lasso are
                        add(self, line, weights[0, line], flat)
                    continue
                for k in range(count):
                    factors[k] = weights[k, line]
                for at in range(self.starts[line], self.starts[line + 1]):
                    value, place = self.values[at], self.places[at]
                    for k in range(count):
                        sums[place, k] += value * factors[k]
        return result

    def gram_times(
        self,
        const double[::1] weights,
        const double[::1] vector not None,
        double level,
        slice span,
    ):
        """L'u and sum(u) for u = weights * (L @ vector + level), reading each line once."""
        cdef Py_ssize_t first, last, line
        cdef bint weighted = weights is not None
        require(len(vector) == self.width and (not weighted or len(weights) == self.n_lines))
        first, last = self.ends(span)
        result = np.zeros(self.width)
        cdef double[::1] sums = result
        cdef double score, mass = 0
        with nogil:
            for line in range(first, last):
                score = dot(self, line, vector) + level
                if weighted:
                    score *= weights[line]
                mass += score
                add(self, line, score, sums)
        return result, mass

    def moments(self, const double[::1] weights not None, bint of_lines, slice span):
        """The weighted sums of the entries and of their squares, as two columns.

        There is a row for each line if they are `of_lines`, and otherwise for each place in one.
        """
        cdef Py_ssize_t first, last, line, at, row
        require(len(weights) == (self.width if of_lines else self.n_lines))
        first, last = self.ends(span)
        result = np.zeros((self.n_lines if of_lines else self.width, 2))
        cdef double[:, ::1] sums = result
        cdef double value, weight
        with nogil:
            for line in range(first, last):
                for at in range(self.starts[line], self.starts[line + 1]):
                    value = self.values[at]
                    weight = weights[self.places[at] if of_lines else line]
                    row = line if of_lines else self.places[at]
                    sums[row, 0] += weight * value
                    sums[row, 1] += weight * (value * value)
        return result

    def compare(self, const Py_ssize_t[::1] others not None, unsigned char[::1] out not None, span):
        """Write whether each line is stored just as the one whose place is in `others`."""
        cdef Py_ssize_t first, last, line, at, twin, stop
        require(len(others) == len(out) == self.n_lines)
        first, last = self.ends(span)
        with nogil:
            for line in range(first, last):
                out[line] = False
                if not 0 <= others[line] < self.n_lines:
                    continue
                at, stop, twin = self.starts[line], self.starts[line + 1], self.starts[others[line]]
                if self.starts[others[line] + 1] - twin != stop - at:
                    continue
                while at < stop and self.places[at] == self.places[twin]:
                    if self.values[at] != self.values[twin]:
                        break
                    at, twin = at + 1, twin + 1
                out[line] = at == stop

    def counts(self):
        """The number of entries at each place."""
        result = np.zeros(self.width, np.intp)
        cdef Py_ssize_t[::1] counts = result
        cdef Py_ssize_t at
        with nogil:
            for at in range(self.starts[self.n_lines] if self.n_lines else 0):
                counts[self.places[at]] += 1
        return result

    def transposed(self):
        """The same matrix by its other lines, found by a counting sort."""
        indptr = np.zeros(self.width + 1, np.intp)
        np.cumsum(self.counts(), out=indptr[1:])
        data, indices = np.empty(indptr[self.width]), np.empty(indptr[self.width], np.intc)
        cdef Py_ssize_t[::1] free = indptr.copy()
        cdef double[::1] values = data
        cdef int[::1] places = indices
        cdef Py_ssize_t line, at, to
        with nogil:
            for line in range(self.n_lines):
                for at in range(self.starts[line], self.starts[line + 1]):
                    to = free[self.places[at]]
                    free[self.places[at]] = to + 1
                    values[to], places[to] = self.values[at], line
        return Lines.hold(Lines.__new__(Lines), data, indices, indptr, self.n_lines)

    def taken(self, const Py_ssize_t[::1] chosen not None):
        """These lines alone."""
        cdef Py_ssize_t k, at, offset, count = len(chosen)
        indptr = np.zeros(count + 1, np.intp)
        cdef Py_ssize_t[::1] starts = indptr
        for k in range(count):
            require(0 <= chosen[k] < self.n_lines)
            starts[k + 1] = starts[k] + self.starts[chosen[k] + 1] - self.starts[chosen[k]]
        data, indices = np.empty(starts[count]), np.empty(starts[count], np.intc)
        cdef double[::1] values = data
        cdef int[::1] places = indices
        with nogil:
            for k in range(count):
                offset = self.starts[chosen[k]] - starts[k]
                for at in range(starts[k], starts[k + 1]):
                    values[at], places[at] = self.values[at + offset], self.places[at + offset]
        return Lines.hold(Lines.__new__(Lines), data, indices, indptr, self.width)

    def picked(self, const Py_ssize_t[::1] chosen not None, Py_ssize_t n_entries):
        """The entries at these distinct places of each line, of which there are `n_entries`."""
        cdef Py_ssize_t k, line, at, to = 0
        cdef int[::1] renamed = np.full(self.width, -1, np.intc)
        require(n_entries >= 0 and len(chosen) <= self.width)
        for k in range(len(chosen)):
            require(0 <= chosen[k] < self.width)
            renamed[chosen[k]] = k
        indptr = np.zeros(self.n_lines + 1, np.intp)
        data, indices = np.empty(n_entries + 1), np.empty(n_entries + 1, np.intc)
        cdef Py_ssize_t[::1] starts = indptr
        cdef double[::1] values = data
        cdef int[::1] places = indices
        cdef int place
        with nogil:
            for line in range(self.n_lines):
                for at in range(self.starts[line], self.starts[line + 1]):
                    if to > n_entries:
                        break
                    # Each is written, and overwritten unless chosen: a branch would be dearer.
                    place = renamed[self.places[at]]
                    values[to], places[to] = self.values[at], place
                    to += place >= 0
                starts[line + 1] = to
        require(to == n_entries)
        return Lines.hold(Lines.__new__(Lines), data[:to], indices[:to], indptr, len(chosen))
