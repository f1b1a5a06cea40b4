"""Products with a CSR or CSC matrix, in spans that threads work on side by side."""

from itertools import pairwise
from typing import Any

import numpy as np

from mapreg._caching import cached_property
from mapreg._linalg.lines import Lines, interleaved, view
from mapreg._matrix.pairs import sparse_gram
from mapreg._planner.costs import Size, pass_cost
from mapreg._threads import count_threads, side_by_side, total
from mapreg._typing import Array


class Compressed:
    """X as its `lines`, which are its rows or else its columns. Vectors are rows."""

    def __init__(self, lines: Lines, by_row: bool) -> None:
        self.lines = lines
        self.by_row = by_row
        shape = lines.n_lines, lines.width
        self.shape = shape if by_row else shape[::-1]
        self.size = Size(*self.shape, int(lines.indptr[-1]), sparse=True)
        # Each span has a sum as long as a line, so it must have more entries than that.
        most = 1 + self.size.entries // (2 * lines.width + 1)
        self.spans = cuts(lines, min(count_threads(pass_cost(self.size)), most))

    @classmethod
    def of(cls, X: Any) -> "Compressed":
        by_row = X.format == "csr"
        return cls(Lines(X.data, X.indices, X.indptr, X.shape[by_row]), by_row)

    def matrix(self) -> Any:
        """The same as scipy's."""
        lines = self.lines
        layout = "csr" if self.by_row else "csc"
        return view(layout, self.shape, lines.data, lines.indices, lines.indptr)

    @cached_property
    def rows(self) -> Lines:
        return self.lines if self.by_row else self.lines.transposed()

    @cached_property
    def columns(self) -> Lines:
        return self.lines.transposed() if self.by_row else self.lines

    @cached_property
    def counts(self) -> Array:
        """The entries of each column."""
        return self.lines.counts() if self.by_row else np.diff(self.lines.indptr)

    @cached_property
    def n_pairs(self) -> float:
        """The ordered pairs of entries that share a row."""
        lengths = np.diff(self.lines.indptr) if self.by_row else self.lines.counts()
        return float(lengths @ lengths)

    @property
    def n_calls(self) -> int:
        """Into how many calls of a kernel the pairs are cut, so that Ctrl-C need not wait long."""
        return int(self.n_pairs // 2**28) + 1

    def with_columns(self, columns: Array) -> "Compressed":
        if not self.by_row:
            return Compressed(self.lines.taken(columns), False)
        return Compressed(self.lines.picked(columns, self.counts[columns].sum()), True)

    def with_rows(self, rows: Array | slice) -> "Compressed":
        chosen = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        return Compressed(self.rows.taken(np.ascontiguousarray(chosen, np.intp)), True)

    def times(self, coefficients: Array) -> Array:
        return self._along(coefficients) if self.by_row else self._across(coefficients)

    def transpose_times(self, values: Array) -> Array:
        return self._across(values) if self.by_row else self._along(values)

    def _along(self, vectors: Array) -> Array:
        columns = interleaved(vectors)
        products = np.empty((len(vectors), self.lines.n_lines))
        side_by_side(lambda span: self.lines.along(columns, products, span), self.spans)
        return products

    def _across(self, vectors: Array) -> Array:
        vectors = np.ascontiguousarray(vectors, float)
        parts = side_by_side(lambda span: self.lines.across(vectors, span), self.spans)
        return np.ascontiguousarray(total(parts).T)

    def gram_times(self, weights: Array | None, slopes: Array, level: float) -> tuple[Array, float]:
        """X' and the ones, times the weighted scores."""
        if not self.by_row:
            score = self._across(slopes[None]) + level
            if weights is not None:
                score *= weights
            return self._along(score)[0], score.sum()
        weights, slopes = contiguous(weights), np.ascontiguousarray(slopes, float)
        parts = side_by_side(
            lambda span: self.lines.gram_times(weights, slopes, level, span), self.spans
        )
        return total(product for product, _ in parts), sum(mass for _, mass in parts)

    def moments(self, weights: Array) -> Array:
        """Each column's weighted sum, and under those its weighted sum of squares."""
        weights = np.ascontiguousarray(weights, float)
        parts = side_by_side(
            lambda span: self.lines.moments(weights, not self.by_row, span), self.spans
        )
        return np.ascontiguousarray(total(parts).T)

    def sparse_gram(self, weights: Array | None) -> Lines:
        """X' diag(weights) X."""
        rows, columns, weights = self.rows, self.columns, contiguous(weights)
        spans = cuts(columns, max(count_threads(2 * pass_cost(self.size)), self.n_calls))
        parts = side_by_side(lambda span: sparse_gram(rows, columns, weights, span), spans)
        data, indices, lengths = (
            each[0] if len(each) == 1 else np.concatenate(each) for each in zip(*parts, strict=True)
        )
        return Lines(data, indices, np.append(0, lengths.cumsum()), rows.width)


def cuts(lines: Lines, count: int) -> list[slice]:
    """So many spans, with about as many entries each."""
    if count == 1:
        return [slice(0, lines.n_lines)]
    inner = lines.indptr.searchsorted(lines.indptr[-1] * np.arange(1, count) // count).tolist()
    return [slice(*ends) for ends in pairwise([0, *inner, lines.n_lines])]


def contiguous(weights: Array | None) -> Array | None:
    return None if weights is None else np.ascontiguousarray(weights, float)
