"""The design of a CSR or CSC matrix, centred lazily so that it stays sparse."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any, Self

import numpy as np
from scipy import sparse

from mapreg._caching import cached_property
from mapreg._linalg.descent import SparseDescent
from mapreg._linalg.factors import reciprocal
from mapreg._linalg.lines import view
from mapreg._linalg.sparse_gram import SparseGram
from mapreg._matrix.base import (
    FAR,
    WILD,
    DesignMatrix,
    require_finite,
    require_squarable,
    rounding_of,
)
from mapreg._matrix.compressed import Compressed, contiguous, cuts
from mapreg._matrix.gather import gather
from mapreg._matrix.pairs import add_half_gram
from mapreg._planner.costs import Size, pass_cost
from mapreg._planner.shortcuts import (
    SMALL_COPY,
    descent_form,
    gram_by_pairs,
    gram_stays_sparse,
)
from mapreg._threads import count_threads, product, side_by_side, total
from mapreg._typing import Array

NEAR = 30  # an offset of this many spreads costs a lazily centred Gram matrix three digits


class SparseMatrix(DesignMatrix):
    """A compressed matrix less `lazy`, the part of the shift not already taken from its entries."""

    def __init__(self, X: Any, shift: Array, intercept: bool, lazy: Array, variance: Array) -> None:
        super().__init__(X, shift, intercept)
        self.lazy = lazy
        self.variance = variance
        self.has_lazy = bool(lazy.any())
        self.size = Size(self.n_rows, self.n_columns, X.nnz, sparse=True)

    @classmethod
    def of(cls, X: Any, weights: Array | None, intercept: bool) -> Self:
        dtype = X.dtype
        X = _with_data(X, X.data.astype(float, copy=False))
        share = np.ones(X.shape[0]) if weights is None else weights.copy()
        share /= share.sum()
        mean, squares = _moments(pieces := Compressed.of(X), share, intercept)
        # Repeated entries are squared apart. That only blunts a preconditioner, unless the mean
        # is large enough to cancel what is left; and looking for them all means sorting.
        if _has_repeats(X, np.flatnonzero(mean**2 > 0.75 * squares)):
            return cls.of(canonical(X), weights, intercept)
        require_finite(squares)
        require_squarable(np.maximum(np.sqrt(squares), abs(mean)))
        variance = squares - mean**2
        taken = np.zeros_like(mean)
        far = mean**2 > NEAR**2 * variance
        if far.any():
            X = cls._stored_in_full(X, np.flatnonzero(mean**2 > FAR**2 * variance))
            X, taken = _shift_full_columns(X, far, int(share.argmax()), dtype)
            mean, squares = _moments(pieces := Compressed.of(X), share, intercept)
            variance = squares - mean**2
        if (typical := _typical_squares(X, variance)) is not None:
            wild = variance > WILD**2 * typical
            mean = np.where(wild, 0, mean)
            variance = np.where(wild, typical, variance)
        design = cls(X, taken + mean, intercept, mean, np.maximum(variance, 0))
        design.compressed = pieces
        return design

    @staticmethod
    def _stored_in_full(X: Any, columns: Array) -> Any:
        """X with the zeros of these columns stored, so that a shift can be taken from them.

        Zeros in rows of little or no weight do not bring a column any nearer to zero.
        """
        n_rows = X.shape[0]
        if not len(columns) or X[:, columns].nnz == n_rows * len(columns):
            return X
        entries = X.tocoo()
        rows = np.append(entries.row, np.tile(np.arange(n_rows), len(columns)))
        places = np.append(entries.col, columns.repeat(n_rows))
        data = np.append(entries.data, np.zeros(n_rows * len(columns)))
        return sparse.coo_array((data, (rows, places)), X.shape).asformat(X.format)

    def variances(self, weights: Array | None) -> Array:
        if self.exact_squares:
            return super().variances(weights)
        return self.of(canonical(self.X), weights, True).variance

    @property
    def exact_squares(self) -> bool:  # type: ignore[override]
        return bool(self.X.has_canonical_format)

    def rough_variance(self) -> Array:
        return self.variance

    def rough_leverage(self) -> Array:
        inverse = reciprocal(self.n_rows * (self.variance + self.lazy**2))
        runs = (self.compressed.with_rows(rows).lines for rows in self.spans(2**15))
        parts = [run.moments(inverse, True, slice(None))[:, 1] for run in runs]
        return np.concatenate(parts).clip(max=self.n_rows)  # a wild entry's may overflow

    @cached_property
    def compressed(self) -> Compressed:
        return Compressed.of(self.X)

    def _fill(self, rows: slice, out: Array, roots: Array | None = None) -> None:
        gather(self.compressed.with_rows(rows).matrix().toarray(), None, self.lazy, roots, out)

    def _times(self, coefficients: Array) -> Array:
        score = self.compressed.times(coefficients)
        if self.has_lazy:
            score -= (coefficients @ self.lazy)[:, None]
        return score

    def _transpose_times(self, values: Array, sums: Array) -> Array:
        products = self.compressed.transpose_times(values)
        if self.has_lazy:
            products -= sums * self.lazy
        return products

    def gram_times(self, weights: Array | None, theta: Array) -> Array:
        if len(theta) > 1:
            return super().gram_times(weights, theta)
        first = int(self.intercept)
        product = np.empty_like(theta)
        level = theta[0, :first].sum() - theta[0, first:] @ self.lazy
        raw, mass = self.compressed.gram_times(weights, theta[0, first:], level)
        product[0, :first] = mass
        np.multiply(self.lazy, -mass, out=product[0, first:])
        product[0, first:] += raw
        return product

    def _kernel(self, variances: Array) -> Array:
        X = self.X.tocsc(copy=True)
        X.data *= np.repeat(np.sqrt(variances), counts := np.diff(X.indptr))
        full = (counts > self.n_rows // 10) & (variances > 0)  # BLAS is quicker at these
        thin = X[:, ~full & (variances > 0)]
        block = X[:, full].toarray()
        kernel: Array = (thin.tocsr() @ thin.T).toarray()
        shift = self.lazy * np.sqrt(variances)
        block -= shift[full]
        shift[full] = 0
        along = X @ shift - shift @ shift / 2
        ones = np.ones(self.n_rows)
        kernel += np.column_stack([block, along, ones]) @ np.vstack([block.T, -ones, -along])
        return kernel

    def kernel_product(self, variances: Array) -> Callable[[Array], Array]:
        """A column with one entry adds only to the diagonal, as most words of a text do."""
        pieces = self.compressed
        variances = variances[self.intercept :]
        diagonal = np.zeros(self.n_rows)
        shared = pieces.counts > 1
        if np.count_nonzero(shared) < len(shared) / 2:
            alone = pieces.lines.moments(variances * ~shared, pieces.by_row, slice(None))
            diagonal = alone[:, 1].copy()
            pieces = pieces.with_columns(shared.nonzero()[0])
            variances = variances[shared]

        def times(values: Array) -> Array:
            score = pieces.times(pieces.transpose_times(values[None]) * variances)[0]
            return np.asarray(score + diagonal * values)

        return times

    def _squares(self, weights: Array) -> Array:
        totals, raw = np.stack([self.compressed.moments(each) for each in weights], axis=1)
        if not self.has_lazy:
            return np.asarray(raw)
        squares = raw - self.lazy * (2 * totals - weights.sum(axis=1, keepdims=True) * self.lazy)
        return np.where(abs(squares) > 1e-14 * raw, abs(squares), 0)

    def _gram(self, weights: Array | None, extra: Array | None) -> Array:
        sides = np.ones((1, self.n_rows))
        if extra is not None:
            sides = np.concatenate([sides, extra.T])
        weighted = sides if weights is None else sides * weights
        rows, each = self.compressed.rows, contiguous(weights)
        slopes = slice(1, 1 + rows.width)

        def half_gram(span: slice, n_threads: int) -> Array:
            half = np.zeros((rows.width + len(sides),) * 2)
            if gram_by_pairs(self.size):
                for run in self.spans(self.n_rows // self.compressed.n_calls + 1, span):
                    add_half_gram(rows, each, half[slopes, slopes], run)
                return half
            for run in self.spans(max(4 * self.run_length(rows.width) // n_threads, 256), span):
                block = self.compressed.with_rows(run).matrix().toarray()
                if weights is not None:
                    block *= np.sqrt(weights[run, None])
                half[slopes, slopes] += product(block.T, block) / 2
            return half

        border = self.compressed.transpose_times(weighted)
        half = self._summed_over_rows(half_gram)
        whole = self._completed(half, border, weighted @ sides.T, self.lazy)
        return self._mended(whole, self.lazy, weights, extra)

    def sparse_gram(self, weights: Array | None) -> SparseGram | None:
        if not gram_stays_sparse(self.size, self.compressed.counts):
            return None
        raw = self._uncentred_gram(weights)
        weight = self.n_rows if weights is None else weights.sum()
        mean = np.append([0] * self.intercept, self.lazy)[None]
        if self.intercept:  # about the exact mean, the ones are orthogonal to the other columns
            entries = np.append(weight, raw.data), np.insert(raw.indices + 1, 0, 0)
            raw = type(raw)((*entries, np.insert(raw.indptr + 1, 0, 0)), (self.n_columns,) * 2)
        found = SparseGram(raw, weight * mean, mean)
        # A column with a wild entry is not centred on its mean.
        exact = np.allclose(found.diagonal[self.intercept :], weight * self.variance, 1e-6, 0)
        return found if exact else None

    def _uncentred_gram(self, weights: Array | None) -> Any:
        return Compressed(self.compressed.sparse_gram(weights), True).matrix()

    def descent(self, weights: Array | None) -> SparseDescent | None:
        X = self.compressed
        each = np.ones(self.n_rows) if weights is None else np.ascontiguousarray(weights)
        if (form := descent_form(self.size, X.n_pairs)) is None or not (weight := each.sum()) > 0:
            return None
        sums = X.transpose_times(each[None])[0] * self.intercept
        lines, by = (X.sparse_gram(weights), None) if form == "gram" else (X.columns, each)
        return SparseDescent(lines, by, sums, weight, self.lazy if self.intercept else None)

    def _with_columns(self, columns: Array) -> "SparseMatrix":
        part = self.compressed.with_columns(columns)
        arrays = self.shift[columns], self.intercept, self.lazy[columns], self.variance[columns]
        design = SparseMatrix(part.matrix(), *arrays)
        design.compressed = part
        return design

    def with_rows(self, rows: Array | slice) -> Self:
        part = self.compressed.with_rows(rows)
        design = type(self)(part.matrix(), self.shift, self.intercept, self.lazy, self.variance)
        design.compressed = part
        return design

    def equal_rows(self, others: Array) -> Array:
        rows, equal = self.compressed.rows, np.empty(self.n_rows, np.uint8)
        others = np.ascontiguousarray(others, np.intp)
        spans = cuts(rows, count_threads(pass_cost(self.size)))
        side_by_side(lambda span: rows.compare(others, equal, span), spans)
        return equal.view(bool)


def _with_data(X: Any, data: Array) -> Any:
    """A matrix with X's pattern and these values, which shares X's index arrays."""
    if data is X.data and type(X) in (sparse.csr_array, sparse.csc_array):
        return copy(X)
    return view(X.format, X.shape, data, X.indices, X.indptr)


def _has_repeats(X: Any, columns: Array) -> bool:
    if not len(columns) or X.has_canonical_format:
        return False
    part = X[:, columns]
    return bool(canonical(part).nnz < part.nnz)


def canonical(X: Any) -> Any:
    X = X.copy()
    X.sum_duplicates()
    return X


def _moments(pieces: Compressed, share: Array, centred: bool) -> tuple[Array, Array]:
    """Each column's mean, or zero if it is not to be `centred`, and its mean square."""
    mean, squares = pieces.moments(share)
    return mean if centred else np.zeros(len(squares)), squares


def _shift_full_columns(X: Any, far: Array, row: int, dtype: Any) -> tuple[Any, Array]:
    """Take one row's values from the `far` columns that have an entry in every row.

    Any other column is a category's level, or is within `FAR` spreads of zero.
    """
    counts = total(np.bincount(columns, minlength=len(far)) for _, columns in _entries(X))
    taken = np.where(far & (counts == X.shape[0]), X[[row]].toarray()[0], 0)
    data = X.data.copy()
    rounding = rounding_of(taken, dtype)
    varies = taken == 0
    for run, columns in _entries(X):
        data[run] -= taken[columns]
        varies[columns[abs(data[run]) > rounding[columns]]] = True
    for run, columns in _entries(X) if not varies.all() else ():
        data[run] *= varies[columns]  # a column that varies only by rounding is constant
    return _with_data(X, data), taken


def _typical_squares(X: Any, variance: Array) -> Array | None:
    """The square of each column's geometric mean, if any column may hold a wild entry."""
    some = abs(X.data[:: max(X.nnz // 256, 1)])
    most = variance.max() / WILD**2
    some = some[some > 0]
    if not len(some) or most <= some.min() ** 2 or most <= np.median(some) ** 2:
        return None
    logs, counts = np.zeros((2, X.shape[1]))
    for run, columns in _entries(X):
        stored = X.data[run] != 0
        logs += np.bincount(columns[stored], np.log(abs(X.data[run][stored])), X.shape[1])
        counts += np.bincount(columns[stored], None, X.shape[1])
    return np.asarray(np.exp(2 * logs / counts.clip(1)))


def _entries(X: Any) -> Iterator[tuple[slice, Array]]:
    """Runs of entries with their columns, so that no temporary is as long as X."""
    columns = _entry_columns(X)
    length = max(SMALL_COPY // 8, 4 * X.shape[1])
    for start in range(0, max(X.nnz, 1), length):
        yield slice(start, start + length), columns[start : start + length]


def _entry_columns(X: Any) -> Array:
    if X.format == "csr":
        return np.asarray(X.indices)
    return np.repeat(np.arange(X.shape[1], dtype=np.int32), np.diff(X.indptr))
