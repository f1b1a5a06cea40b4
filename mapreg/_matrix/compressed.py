"""Products with a CSR or CSC matrix, in pieces that threads work on side by side."""

from copy import copy
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from mapreg._caching import cached_property
from mapreg._threads import side_by_side, total
from mapreg._typing import Array

SQUARED_ENTRIES = 2**17  # at a time, so that X's values are never all copied


class Piece:
    """A span of lines, which are the rows of a CSR matrix and the columns of a CSC one.

    It is a view of X, or of its pattern with other `data`. scipy's own slices would copy.
    """

    def __init__(self, X: Any, span: slice, data: Array | None = None) -> None:
        entries = slice(X.indptr[span.start], X.indptr[span.stop])
        whole = data is None and span == slice(0, len(X.indptr) - 1)
        data = X.data[entries] if data is None else data
        indptr = X.indptr[span.start : span.stop + 1]
        self.arrays = data, X.indices[entries], indptr - entries.start if entries.start else indptr
        self.span = span
        self.shape = (span.stop - span.start, X.shape[X.format == "csr"])
        if whole and type(X) is sparse.csr_array:
            self.lines = copy(X)  # which shares the arrays, and is quicker than a `view`

    @cached_property
    def lines(self) -> Any:
        return view("csr", self.shape, *self.arrays)

    @cached_property
    def transposed(self) -> Any:
        return view("csc", self.shape[::-1], *self.arrays)


class Compressed:
    """X in `count` pieces with about as many entries each. Vectors are rows."""

    def __init__(self, X: Any, count: int) -> None:
        self.X = X
        self.by_row = X.format == "csr"
        self.n_lines = len(X.indptr) - 1
        self.pieces = [Piece(X, span) for span in _cuts(X, slice(0, self.n_lines), count)]

    def times(self, coefficients: Array) -> Array:
        return self._along(coefficients) if self.by_row else self._across(coefficients)

    def transpose_times(self, values: Array) -> Array:
        return self._across(values) if self.by_row else self._along(values)

    def _along(self, vectors: Array) -> Array:
        columns = _columns(vectors)
        products = np.empty((len(vectors), self.n_lines))

        def fill(piece: Piece) -> None:
            products[:, piece.span] = (piece.lines @ columns).T

        side_by_side(fill, self.pieces)
        return products

    def _across(self, vectors: Array) -> Array:
        parts = side_by_side(
            lambda piece: piece.transposed @ _columns(vectors[:, piece.span]), self.pieces
        )
        return np.atleast_2d(np.ascontiguousarray(total(parts).T))

    def gram_times(self, weights: Array | None, slopes: Array, level: float) -> tuple[Array, float]:
        """X' and the ones times the weighted scores; the rows of a piece are read while cached."""

        def part(rows: slice, score: Array) -> Array:
            score += level
            if weights is not None:
                score *= weights[rows]
            return score

        if not self.by_row:
            score = part(slice(None), self._across(slopes[None])[0])
            return self._along(score[None])[0], score.sum()

        def products(piece: Piece) -> tuple[Array, float]:
            score = part(piece.span, piece.lines @ slopes)
            return piece.transposed @ score, score.sum()

        parts, sums = zip(*side_by_side(products, self.pieces), strict=True)
        return total(list(parts)), sum(sums)

    def squares(self, weights: Array) -> Array:
        """Each column's sum of squares, under each row of `weights`."""
        X = self.X

        def part(whole: Piece) -> Array:
            if self.by_row and len(whole.arrays[0]) <= SQUARED_ENTRIES:  # which saves a new view
                twin = copy(whole.transposed)
                twin.data = np.square(twin.data)
                return np.atleast_2d((twin @ _columns(weights[:, whole.span])).T)
            squares = np.zeros((len(weights), X.shape[1]))
            size = max(SQUARED_ENTRIES, 2 * squares.size)
            for span in _cuts(X, whole.span, len(whole.arrays[0]) // size + 1):
                data = np.square(X.data[X.indptr[span.start] : X.indptr[span.stop]])
                piece = Piece(X, span, data)
                if self.by_row:
                    squares += (piece.transposed @ _columns(weights[:, span])).T
                else:
                    squares[:, span] = (piece.lines @ _columns(weights)).T
            return squares

        return np.asarray(total(side_by_side(part, self.pieces)))


def view(layout: str, shape: tuple[int, int], data: Array, indices: Array, indptr: Array) -> Any:
    """A matrix of these very arrays, which scipy's constructor would check and might copy."""
    matrix = (sparse.csr_array if layout == "csr" else sparse.csc_array)(shape)
    matrix.data = data
    matrix.indices = indices
    matrix.indptr = indptr
    return matrix


def _cuts(X: Any, span: slice, count: int) -> list[slice]:
    if count == 1:
        return [span]
    first = int(X.indptr[span.start])
    last = int(X.indptr[span.stop])
    marks = np.array([first + (last - first) * k // count for k in range(1, count)], X.indptr.dtype)
    inner = X.indptr.searchsorted(marks).clip(span.start, span.stop).tolist()
    return [slice(*ends) for ends in pairwise(sorted({span.start, *inner, span.stop}))]


def _columns(vectors: Array) -> Array:
    return vectors[0] if len(vectors) == 1 else np.ascontiguousarray(vectors.T)
