"""The design of a CSR or CSC matrix, centred lazily so that it stays sparse."""

from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy import sparse

from mapreg._matrix.base import (
    SPARE_ENTRIES,
    WILD,
    DesignMatrix,
    require_finite,
    require_squarable,
    rounding_of,
)
from mapreg._planner import Size, gram_by_pairs
from mapreg._typing import Array

NEAR = 30  # an offset of this many spreads costs a lazily centred Gram matrix three digits


class SparseMatrix(DesignMatrix):
    """A compressed matrix less `lazy`, the part of the shift not already taken from its entries."""

    def __init__(self, X: Any, shift: Array, intercept: bool, lazy: Array, variance: Array) -> None:
        super().__init__(X, shift, intercept)
        self.lazy, self.variance, self.transposed = lazy, variance, X.T
        self.size = Size(self.n_rows, self.n_columns, X.nnz, sparse=True)

    @classmethod
    def of(cls, X: Any, weights: Array | None, intercept: bool) -> Self:
        dtype, X = X.dtype, _with_data(X, X.data.astype(float, copy=False))
        share = np.ones(X.shape[0]) if weights is None else weights.copy()
        share /= share.sum()
        mean = X.T @ share if intercept else np.zeros(X.shape[1])
        squares = _column_squares(X, share[None])[0]
        # Repeated entries are squared apart. That only blunts a preconditioner, unless the mean
        # is large enough to cancel what is left; and looking for them all means sorting.
        if _has_repeats(X, np.flatnonzero(mean**2 > 0.75 * squares)):
            return cls.of(canonical(X), weights, intercept)
        require_finite(squares)
        require_squarable(np.maximum(np.sqrt(squares), abs(mean)))
        variance, taken = squares - mean**2, np.zeros_like(mean)
        far = mean**2 > NEAR**2 * variance
        if far.any():
            X, taken = _shift_full_columns(X, far, int(share.argmax()), dtype)
            mean = X.T @ share
            variance = _column_squares(X, share[None])[0] - mean**2
        if (typical := _typical_squares(X, variance)) is not None:
            wild = variance > WILD**2 * typical
            mean, variance = np.where(wild, 0, mean), np.where(wild, typical, variance)
        return cls(X, taken + mean, intercept, mean, np.maximum(variance, 0))

    def variances(self, weights: Array | None) -> Array:
        if self.exact_squares:
            return super().variances(weights)
        return self.of(canonical(self.X), weights, True).variance

    @property
    def exact_squares(self) -> bool:  # type: ignore[override]
        return bool(self.X.has_canonical_format)

    def rough_variance(self) -> Array:
        return self.variance

    @cached_property
    def by_row(self) -> Any:
        return self.X.tocsr()

    @cached_property
    def _for_picking(self) -> Any:
        """X in the layout that gives up columns fastest, if a copy is too small to matter."""
        return self.X.tocsc() if self.X.nnz <= SPARE_ENTRIES // 4 else self.X

    def _fill(self, rows: slice, out: Array) -> None:
        np.subtract(self.by_row[rows].toarray(), self.lazy, out=out)

    def _times(self, coefficients: Array) -> Array:
        score = _product(self.X, coefficients)
        score -= np.einsum("kj,j->k", coefficients, self.lazy)[:, None]
        return score

    def _transpose_times(self, values: Array, sums: Array) -> Array:
        products = _product(self.transposed, values)
        products -= sums * self.lazy
        return products

    def _squares(self, weights: Array) -> Array:
        raw, sums = _column_squares(self.X, weights), weights.sum(axis=1, keepdims=True)
        squares = raw - self.lazy * (2 * _product(self.transposed, weights) - sums * self.lazy)
        return np.where(abs(squares) > 1e-14 * raw, abs(squares), 0)

    def single_precision_gram(self, weights: Array) -> Array:
        if gram_by_pairs(self.size):
            return self.gram(weights)
        return super().single_precision_gram(weights)

    def _gram(self, weights: Array | None, extra: Array | None) -> Array:
        sides = np.ones((1, self.n_rows))
        if extra is not None:
            sides = np.concatenate([sides, extra.T])
        weighted = sides if weights is None else sides * weights
        raw = np.zeros((len(self.lazy), len(self.lazy)))
        by_pairs = gram_by_pairs(self.size)
        length = max(self.n_rows // 4, 2**14) if by_pairs else 4 * self.run_length(self.n_columns)
        for rows in self.spans(length):  # which bounds the copies
            block = self.by_row[rows]
            if weights is not None:
                roots = np.repeat(np.sqrt(weights[rows]), np.diff(block.indptr))
                block = _with_data(block, block.data * roots)
            block = block if by_pairs else block.toarray()
            raw += (block.T.tocsr() @ block).toarray() if by_pairs else block.T @ block
        border = _product(self.transposed, weighted)
        return self._assemble(raw, border, weighted @ sides.T, self.lazy)

    def _with_columns(self, columns: Array) -> Self:
        shift, lazy, variance = self.shift[columns], self.lazy[columns], self.variance[columns]
        return type(self)(self._for_picking[:, columns], shift, self.intercept, lazy, variance)

    def with_rows(self, rows: Array) -> Self:
        return type(self)(self.by_row[rows], self.shift, self.intercept, self.lazy, self.variance)


def _with_data(X: Any, data: Array) -> Any:
    """A matrix with X's pattern and these values, which shares X's index arrays."""
    layout = sparse.csr_array if X.format == "csr" else sparse.csc_array
    matrix = layout(X.shape)
    matrix.data, matrix.indices, matrix.indptr = data, X.indices, X.indptr
    return matrix


def _has_repeats(X: Any, columns: Array) -> bool:
    if not len(columns) or X.has_canonical_format:
        return False
    part = X[:, columns]
    return bool(canonical(part).nnz < part.nnz)


def canonical(X: Any) -> Any:
    X = X.copy()
    X.sum_duplicates()
    return X


def _product(matrix: Any, vectors: Array) -> Array:
    if len(vectors) == 1:
        return np.asarray(matrix @ vectors[0])[None]
    return np.ascontiguousarray((matrix @ vectors.T).T)


def _column_squares(X: Any, weights: Array) -> Array:
    """The weighted sums of squares, in pieces so that X's values are never all copied."""
    squares = np.zeros((len(weights), X.shape[1]))
    cuts = np.linspace(0, len(X.indptr) - 1, 2 + min(X.nnz // 2**19, 4), dtype=int)
    for start, stop in pairwise(cuts):
        entries = slice(X.indptr[start], X.indptr[stop])
        piece = sparse.csr_array((stop - start, X.shape[X.format == "csr"]))
        piece.data, piece.indices = np.square(X.data[entries]), X.indices[entries]
        piece.indptr = X.indptr[start : stop + 1] - entries.start
        if X.format == "csr":
            squares += _product(piece.T, weights[:, start:stop])
        else:
            squares[:, start:stop] = _product(piece, weights)
    return squares


def _shift_full_columns(X: Any, far: Array, row: int, dtype: Any) -> tuple[Any, Array]:
    """Take one row's values from the `far` columns that have an entry in every row.

    Any other column has a zero, so its offset is at most the root of the row count in spreads.
    """
    columns = _entry_columns(X)
    full = far & (np.bincount(columns, minlength=X.shape[1]) == X.shape[0])
    taken = np.where(full, X[[row]].toarray()[0], 0)
    data = taken[columns]
    np.subtract(X.data, data, out=data)
    # A column that varies only by rounding is constant.
    varies = np.bincount(
        columns[abs(data) > rounding_of(taken, dtype)[columns]], minlength=len(far)
    )
    data *= varies[columns] > 0
    return _with_data(X, data), taken


def _typical_squares(X: Any, variance: Array) -> Array | None:
    """The square of each column's geometric mean, if any column may hold a wild entry."""
    some = abs(X.data[:: max(X.nnz // 256, 1)])
    if not some.any() or variance.max() <= (WILD * np.median(some[some > 0])) ** 2:
        return None
    columns, stored = _entry_columns(X), X.data != 0
    logs = np.bincount(columns[stored], np.log(abs(X.data[stored])), X.shape[1])
    return np.asarray(np.exp(2 * logs / np.bincount(columns[stored], None, X.shape[1]).clip(1)))


def _entry_columns(X: Any) -> Array:
    if X.format == "csr":
        return np.asarray(X.indices)
    return np.repeat(np.arange(X.shape[1], dtype=np.int32), np.diff(X.indptr))
