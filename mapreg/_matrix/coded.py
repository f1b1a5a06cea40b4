"""The design of a table with category columns, whose Gram matrix is a set of two-way tables."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from mapreg._caching import cached_property
from mapreg._linalg.block_diagonal import MAX_BLOCK
from mapreg._linalg.lines import view
from mapreg._linalg.schur import LevelsGram
from mapreg._matrix.sparse import SparseMatrix
from mapreg._planner.costs import GRAM_COLUMNS
from mapreg._planner.shortcuts import SMALL_COPY, gram_by_tables
from mapreg._typing import Array


class Codes(sparse.csr_array):
    """A matrix with an entry in each row for each input column: a number, or a value at a level.

    So its `indices`, taken as rows by input columns, are the category codes. It is a CSR matrix as
    well, because scipy's products with one are quicker than numpy's gathers and counts.
    """


def with_codes(places: Array, values: Array, width: int) -> Codes:
    """The `Codes` with these columns and values, each an array of rows by input columns."""
    matrix = Codes((len(places), width))
    n_rows, count = places.shape
    matrix.indptr = np.arange(0, n_rows * count + 1, count, dtype=places.dtype)
    matrix.data = values.ravel()
    matrix.indices = places.ravel()
    matrix.has_canonical_format = True
    return matrix


class CodedMatrix(SparseMatrix):
    """Rows of `Codes`. A column's levels never meet, so their block of X'X is diagonal."""

    def __init__(self, X: Any, shift: Array, intercept: bool, lazy: Array, variance: Array) -> None:
        super().__init__(X, shift, intercept, lazy, variance)
        self.places = X.indices.reshape(self.n_rows, -1)
        self.ranges = [range(places.min(), places.max() + 1) for places in self.places.T]
        if self.n_columns > GRAM_COLUMNS + 1:
            self.size = self.size._replace(n_levels=len(self.largest))

    @cached_property
    def largest(self) -> range:
        """The columns of the largest category, with those of any adjacent slopes on its levels."""
        # The levels that no row has, on either side, belong to the block too.
        stops = [0, *(levels.stop for levels in self.ranges[:-1])]
        starts = [*(levels.start for levels in self.ranges[1:]), self.X.shape[1]]
        rooms = [range(0)]
        first = 0
        for slot, levels in enumerate(self.ranges):
            if len(levels) > 1:
                is_slope = 0 < slot - first < MAX_BLOCK and self._same_codes(slot - 1, slot)
                first = first if is_slope else slot
                rooms.append(range(stops[first], starts[slot]))
        return max(rooms, key=len)

    def _same_codes(self, slot: int, other: int) -> bool:
        if len(self.ranges[slot]) != len(self.ranges[other]):
            return False
        return not np.ptp(self.places[:, other] - self.places[:, slot])

    @staticmethod
    def _stored_in_full(X: Any, columns: Array) -> Any:
        """The numbers are stored in full already, and a level has no room for more entries."""
        return X

    @cached_property
    def _factors(self) -> list[tuple[range, Array, Any]]:
        """The columns, codes and values of each input column that has several levels here."""
        slots = zip(self.ranges, self.places.T, self.X.data.reshape(self.n_rows, -1).T, strict=True)
        return [
            (levels, places - levels.start, 1.0 if (values == 1).all() else values)
            for levels, places, values in slots
            if len(levels) > 1
        ]

    def _tables(self, weights: Array, extra: Array) -> Iterator[tuple[Array, Array, Any]]:
        """The blocks of the Gram matrix of [1, X, extra], each with its rows and columns.

        Those on the diagonal are halved, and those under it are left out.
        """
        slots = [slot for slot, levels in enumerate(self.ranges) if len(levels) == 1]
        values = self.X.data.reshape(self.n_rows, -1)
        last = 1 + len(self.shift)
        numbers = [1 + self.ranges[slot].start for slot in slots]
        sides = np.array([0, *numbers, *range(last, last + extra.shape[1])])
        corner = np.zeros((len(sides),) * 2)
        borders = [np.zeros((len(levels), len(sides))) for levels, *_ in self._factors]
        for rows in self.spans(SMALL_COPY // 8 // len(sides) + 1):
            block = np.column_stack(
                [np.ones(len(values[rows])), values[rows][:, slots], extra[rows]]
            )
            weighted = block * weights[rows, None]
            corner += block.T @ weighted
            each = np.arange(len(block) + 1, dtype=self.places.dtype)
            for border, (levels, codes, slope) in zip(borders, self._factors, strict=True):
                entries = weights[rows] * slope[rows] if np.ndim(slope) else weights[rows]
                border += view("csc", (len(levels), len(block)), entries, codes[rows], each) @ block
        yield sides, sides, corner / 2
        for border, (levels, codes, slope) in zip(borders, self._factors, strict=True):
            squares = np.bincount(codes, weights * slope**2) if np.ndim(slope) else border[:, 0]
            yield np.add(levels, 1), sides, border
            yield np.add(levels, 1), np.add(levels, 1), sparse.diags_array(squares / 2)
        for (one, first, left), (other, second, right) in combinations(self._factors, 2):
            entries = weights * (left * right)
            table = sparse.coo_array((entries, (first, second)), (len(one), len(other)))
            small = len(one) * len(other) <= 4 * self.n_rows
            yield np.add(one, 1), np.add(other, 1), table.toarray() if small else table.tocsr()

    def _raw_gram(self, weights: Array | None, extra: Array | None = None) -> Any:
        weights = np.ones(self.n_rows) if weights is None else weights
        extra = np.empty((self.n_rows, 0)) if extra is None else extra
        parts = []
        side = 1 + len(self.shift) + extra.shape[1]
        for rows, columns, block in self._tables(weights, extra):
            entries = sparse.coo_array(block)
            rows = rows.astype(np.int32)
            columns = columns.astype(np.int32)
            parts.append((entries.data, rows[entries.row], columns[entries.col]))
        data, rows, columns = map(np.concatenate, zip(*parts, strict=True))
        del parts, entries, block
        half = sparse.csr_array((data, (rows, columns)), (side, side))
        del data, rows, columns
        return half + half.T

    def _gram(self, weights: Array | None, extra: Array | None) -> Array:
        if not gram_by_tables(self.size, sum(len(levels) > 1 for levels in self.ranges)):
            return super()._gram(weights, extra)
        whole = self._raw_gram(weights, extra).toarray()
        slopes = slice(1, 1 + len(self.shift))
        sides = np.r_[0, slopes.stop : len(whole)]
        corner = whole[np.ix_(sides, sides)]
        whole = self._assemble(whole[slopes, slopes], whole[sides, slopes], corner, self.lazy)
        return self._mended(whole, self.lazy, weights, extra)

    def _uncentred_gram(self, weights: Array | None) -> Any:
        """The tables need no copy of a large X by columns."""
        if self.size.entries <= SMALL_COPY:
            return super()._uncentred_gram(weights)
        return self._raw_gram(weights)[1:, 1:]

    def levels_gram(self, weights: Array | None) -> LevelsGram:
        first = int(self.intercept)
        raw = self._raw_gram(weights)
        levels = slice(first + self.largest.start, first + self.largest.stop)
        return LevelsGram(raw if first else raw[1:, 1:], np.append([0] * first, self.lazy), levels)
