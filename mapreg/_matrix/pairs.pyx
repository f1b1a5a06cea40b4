"""Gram matrices of sparse rows, from each row's pairs of entries."""

import numpy as np

from mapreg._linalg.lines cimport Lines, add, require

cdef Py_ssize_t TILE = 32  # a square that stays in the cache while it is read both ways


def add_half_gram(Lines rows not None, const double[::1] weights, double[:, :] out not None, span):
    """Add a matrix which, with its transpose, makes the weighted Gram matrix of these rows."""
    cdef Py_ssize_t first, last, row, one, other, stop, place
    cdef bint weighted = weights is not None
    cdef double weight, value
    require(out.shape[0] == out.shape[1] == rows.width)
    require(not weighted or len(weights) == rows.n_lines)
    first, last = rows.ends(span)
    with nogil:
        for row in range(first, last):
            weight = weights[row] if weighted else 1
            stop = rows.starts[row + 1]
            for one in range(rows.starts[row], stop):
                value, place = weight * rows.values[one], rows.places[one]
                out[place, place] += value * rows.values[one] / 2
                for other in range(one + 1, stop):
                    out[place, rows.places[other]] += value * rows.values[other]


def fold(
    double[:, :] half not None,
    const double[::1] left not None,
    const double[::1] right not None,
):
    """Replace `half` by A + A', where A = half - outer(left, right)."""
    cdef Py_ssize_t side = len(left), down, along, i, j
    cdef double entry
    require(half.shape[0] == half.shape[1] == side == len(right))
    with nogil:
        for down in range(side // TILE + 1):
            for along in range(down, side // TILE + 1):
                for i in range(down * TILE, min(down * TILE + TILE, side)):
                    for j in range(max(along * TILE, i), min(along * TILE + TILE, side)):
                        entry = half[i, j] + half[j, i] - (left[i] * right[j] + left[j] * right[i])
                        half[i, j] = half[j, i] = entry


def sparse_gram(Lines rows not None, Lines columns not None, const double[::1] weights, span):
    """A span of the weighted Gram matrix's rows, as data, indices and lengths (Gustavson 1978)."""
    cdef Py_ssize_t first, last, column, one, other, row, place, start, to = 0, most = 0
    cdef bint weighted = weights is not None
    require(rows.width == columns.n_lines and rows.n_lines == columns.width)
    require(not weighted or len(weights) == rows.n_lines)
    first, last = columns.ends(span)
    counts = np.zeros(last - first, np.intp)
    cdef Py_ssize_t[::1] lengths = counts
    with nogil:
        for column in range(first, last):
            for one in range(columns.starts[column], columns.starts[column + 1]):
                row = columns.places[one]
                lengths[column - first] += rows.starts[row + 1] - rows.starts[row]
            most += min(lengths[column - first], rows.width)
    # The pages past the last entry are never touched.
    data, indices = np.empty(most + 1), np.empty(most + 1, np.intc)
    cdef double[::1] values = data, sums = np.zeros(rows.width)
    cdef int[::1] places = indices, met_by = np.full(rows.width, -1, np.intc)
    cdef double value
    cdef bint full
    with nogil:
        for column in range(first, last):
            # Where most places will be met, it is quicker to look for them afterwards.
            start, full = to, lengths[column - first] >= rows.width
            for one in range(columns.starts[column], columns.starts[column + 1]):
                row = columns.places[one]
                value = columns.values[one] * (weights[row] if weighted else 1)
                if full:
                    add(rows, row, value, sums)
                    continue
                for other in range(rows.starts[row], rows.starts[row + 1]):
                    place = rows.places[other]
                    sums[place] += value * rows.values[other]
                    places[to] = place
                    to += met_by[place] != column
                    met_by[place] = column
            for place in range(rows.width * full):
                places[to] = place
                to += sums[place] != 0
            for one in range(start, to):
                values[one] = sums[places[one]]
                sums[places[one]] = 0
            lengths[column - first] = to - start
    return data[:to], indices[:to], counts
