"""Passes over the rows of an array, which choose, shift and weight its entries on the way."""

from cython cimport floating
from libc.math cimport INFINITY, fabs, sqrt
from scipy.linalg.cython_blas cimport dgemv, dsyrk, ssyrk

import numpy as np

from mapreg._linalg.lines cimport require

ctypedef fused stored:
    float
    double

cdef Py_ssize_t RUN = 16  # rows that are read together where the layouts differ
cdef Py_ssize_t BLOCK = 2**15  # entries, which stay in a core's own cache


cdef void copy(
    const stored[:, :] X,
    const Py_ssize_t[::1] chosen,
    const double[::1] shift,
    const double[::1] roots,
    floating[:, :] out,
) noexcept nogil:
    cdef Py_ssize_t n_rows = X.shape[0], width = len(shift), length, run, i, j, column
    cdef bint picks = chosen is not None, by_row = out.strides[1] <= out.strides[0]
    cdef double held
    if by_row and X.strides[1] <= X.strides[0]:
        for i in range(n_rows):
            held = roots[i]
            for j in range(width):
                out[i, j] = held * (X[i, chosen[j] if picks else j] - shift[j])
        return
    length = RUN if by_row or X.strides[1] <= X.strides[0] else n_rows + 1
    for run in range(n_rows // length + 1):
        for j in range(width):
            column, held = chosen[j] if picks else j, shift[j]
            for i in range(run * length, min(run * length + length, n_rows)):
                out[i, j] = roots[i] * (X[i, column] - held)


cdef require_columns(const Py_ssize_t[::1] chosen, Py_ssize_t count, Py_ssize_t width):
    cdef Py_ssize_t j
    require(count == (width if chosen is None else len(chosen)))
    for j in range(count * (chosen is not None)):
        require(0 <= chosen[j] < width)


def gather(
    const stored[:, :] X not None,
    const Py_ssize_t[::1] chosen,
    const double[::1] shift not None,
    const double[::1] roots,
    double[:, :] out not None,
):
    """Write out = roots[:, None] * (X[:, chosen] - shift). None stands for all, or for ones."""
    roots = np.ones(X.shape[0]) if roots is None else roots
    require(out.shape[0] == X.shape[0] == len(roots) and out.shape[1] == len(shift))
    require_columns(chosen, len(shift), X.shape[1])
    with nogil:
        copy(X, chosen, shift, roots, out)


def add_gram(
    const stored[:, :] X not None,
    const Py_ssize_t[::1] chosen,
    const double[::1] shift not None,
    const double[:] weights,
    const double[:, :] extra not None,
    floating[:, ::1] out not None,
):
    """Add the weighted Gram matrix of [1, X[:, chosen] - shift, extra] to `out`'s upper triangle.

    The ones are left out if `out` has no room for them. The products are in `out`'s precision.
    """
    cdef int side = out.shape[0], first = side - len(shift) - extra.shape[1], count, stride
    cdef Py_ssize_t n_rows = X.shape[0], length = min(max(BLOCK // (side + 1), 256), n_rows)
    cdef Py_ssize_t last = first + len(shift), run, start, i, j
    cdef bint weighted = weights is not None, by_row = X.strides[1] < X.strides[0]
    require(side == out.shape[1] and 0 <= first <= 1 and extra.shape[0] == n_rows)
    require(not weighted or len(weights) == n_rows)
    require_columns(chosen, len(shift), X.shape[1])
    if not (side and n_rows):
        return
    # An odd stride keeps the columns of a block out of each other's places in the cache.
    dtype = np.float32 if floating is float else np.float64
    buffer = np.empty((length | 1, side), dtype, "C" if by_row else "F")
    cdef floating[:, :] block = buffer
    cdef double[::1] roots = np.ones(length)
    cdef floating one = 1
    cdef char *way = "N"
    stride = side
    if not by_row:
        way, stride = "T", length | 1
    with nogil:
        for run in range((n_rows - 1) // length + 1):
            start = run * length
            count = min(length, n_rows - start)
            for i in range(count * weighted):
                roots[i] = sqrt(weights[start + i])
            for i in range(count * first):
                block[i, 0] = roots[i]
            copy(X[start : start + count], chosen, shift, roots, block[:, first:last])
            for j in range(extra.shape[1]):
                for i in range(count):
                    block[i, last + j] = roots[i] * extra[start + i, j]
            if floating is float:
                ssyrk("L", way, &side, &count, &one, &block[0, 0], &stride, &one, &out[0, 0], &side)
            else:
                dsyrk("L", way, &side, &count, &one, &block[0, 0], &stride, &one, &out[0, 0], &side)


def mirror(double[:, ::1] matrix not None):
    """Copy the upper triangle to the lower."""
    cdef Py_ssize_t side = matrix.shape[0], run, i, j
    require(side == matrix.shape[1])
    with nogil:
        for run in range(side // RUN + 1):
            for j in range(run * RUN, side):
                for i in range(run * RUN, min(run * RUN + RUN, j)):
                    matrix[j, i] = matrix[i, j]


def summary(const double[:, ::1] sample not None, bint centred):
    """Each column's mean (zero unless `centred`), spread about it, and extreme magnitudes.

    The least leaves out zeros. Going by way of the first row makes a constant's spread zero.
    """
    cdef Py_ssize_t count = sample.shape[0], width = sample.shape[1], i, j
    require(count > 0)
    result = np.zeros((4, width))
    cdef double[:, ::1] sums = result
    cdef double size
    with nogil:
        sums[3, :] = INFINITY
        for i in range(count):
            for j in range(width):
                size = fabs(sample[i, j])
                sums[0, j] += (sample[i, j] - sample[0, j]) * centred
                sums[2, j] = size if size > sums[2, j] else sums[2, j]
                size = size if size > 0 else INFINITY
                sums[3, j] = size if size < sums[3, j] else sums[3, j]
        for j in range(width):
            sums[0, j] = sample[0, j] * centred + sums[0, j] / count
        for i in range(count):
            for j in range(width):
                sums[1, j] += (sample[i, j] - sums[0, j]) ** 2
        for j in range(width):
            sums[1, j] = sqrt(sums[1, j] / count)
            sums[2, j] = sums[2, j] if sums[1, j] == sums[1, j] else sums[1, j]  # NaN must show
    return result


def unusual(const stored[:, :] X not None, const double[::1] usual not None, Py_ssize_t room):
    """X - usual as sparse rows: data, indices and lengths. None if it has over `room` entries."""
    cdef Py_ssize_t n_rows = X.shape[0], width = X.shape[1], i, j, start, to = 0
    require(len(usual) == width < 2**31 and room >= 0)
    data, indices = np.empty(room + width + 1), np.empty(room + width + 1, np.intc)
    counts = np.zeros(n_rows, np.intp)
    cdef double[::1] values = data
    cdef int[::1] places = indices
    cdef Py_ssize_t[::1] lengths = counts
    with nogil:
        for i in range(n_rows):
            start = to
            for j in range(width):  # each is overwritten unless unusual: a branch would be dearer
                places[to] = j
                to += X[i, j] != usual[j]
            for j in range(start, to):
                values[j] = X[i, places[j]] - usual[places[j]]
            lengths[i] = to - start
            if to > room:
                break
    return None if to > room else (data[:to], indices[:to], counts)


def compare(const stored[:, :] X not None, const Py_ssize_t[::1] others not None, Py_ssize_t first):
    """Whether each row from the `first` on equals the one whose place is in `others`."""
    cdef Py_ssize_t i, j
    require(0 <= first <= X.shape[0] - len(others))
    result = np.zeros(len(others), np.uint8)
    cdef unsigned char[::1] equal = result
    cdef bint unlike
    with nogil:
        for i in range(len(others)):
            if 0 <= others[i] < X.shape[0]:
                unlike = False
                for j in range(X.shape[1]):
                    unlike |= X[first + i, j] != X[others[i], j]
                equal[i] = not unlike
    return result.view(bool)


def gram_times(
    const double[:, ::1] X not None,
    const double[:] weights,
    const double[::1] vector not None,
    double level,
):
    """X'u and sum(u) for u = weights * (X @ vector + level), reading X from memory once."""
    cdef Py_ssize_t n_rows = X.shape[0], length = max(BLOCK // (X.shape[1] + 1), 8), run, start, i
    cdef bint weighted = weights is not None
    require(0 < len(vector) == X.shape[1] < 2**31 and (not weighted or len(weights) == n_rows))
    result = np.zeros(len(vector))
    cdef double[::1] sums = result, scores = np.empty(length)
    cdef double one = 1, zero = 0, mass = 0
    cdef double *slopes = <double *> &vector[0]
    cdef double *block
    cdef int width = len(vector), count, step = 1
    with nogil:
        for run in range((n_rows + length - 1) // length):
            start = run * length
            count, block = min(length, n_rows - start), <double *> &X[start, 0]
            dgemv("T", &width, &count, &one, block, &width, slopes, &step, &zero, &scores[0], &step)
            for i in range(count):
                scores[i] = (scores[i] + level) * (weights[start + i] if weighted else 1)
                mass += scores[i]
            dgemv("N", &width, &count, &one, block, &width, &scores[0], &step, &one, &sums[0], &step)
    return result, mass
