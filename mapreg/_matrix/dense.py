"""The design of an array, in any order and of any real type."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from mapreg._caching import cached_property
from mapreg._matrix.base import CACHED_ENTRIES, FAR, WILD, DesignMatrix
from mapreg._matrix.centring import centre_of
from mapreg._matrix.gather import add_gram, compare, gather, gram_times, mirror
from mapreg._planner.costs import Size, pass_cost
from mapreg._planner.shortcuts import gathers_columns, writes_out
from mapreg._threads import Answer, count_threads, even_spans, product, side_by_side, total
from mapreg._typing import Array

NEAR = 4  # an offset of this many spreads costs a lazily centred kernel one digit
RUN_FLOPS = 2**32
SINGLE = 1e25  # beyond this or its inverse, a sum of squares is not safe in single precision
SHARED_ENTRIES = 2**18  # two megabytes, which stay in a core's part of the shared cache


class DenseMatrix(DesignMatrix):
    """An array, handed straight to BLAS where that is accurate and by shifted blocks if not."""

    _gathered: tuple[Array | None, Any] = None, None

    def __init__(
        self,
        X: Array,
        shift: Array,
        intercept: bool,
        spread: Array,
        chosen: Array | None = None,
        constant: Array | None = None,
    ) -> None:
        """The `constant` columns differ from their shift only by rounding, and count as zero."""
        super().__init__(X, shift, intercept)
        self.constant = constant
        self.spread = spread
        self.chosen = chosen
        native = X.dtype == float and (X.flags.forc or X.strides[1] == 8)
        # A few columns with large offsets are shifted on the side, and the rest left to BLAS.
        self.far = (abs(shift) > FAR * spread).nonzero()[0]
        self.direct = bool(native and len(self.far) <= len(shift) // 10)
        entries = self.n_rows * self.n_columns
        # BLAS passes over all of X sooner than a share of its columns can be gathered.
        passed = X.size if self.direct else entries * (3 if chosen is None else 6)
        self.size = Size(
            self.n_rows, self.n_columns, passed if entries > SHARED_ENTRIES else entries
        )

    @classmethod
    def of(cls, X: Array, weights: Array | None, intercept: bool) -> Self:
        shift, spread, constant = centre_of(X, weights, intercept)
        return cls(X, shift, intercept, spread, constant=constant)

    def centred(self, weights: Array | None) -> Self:
        if not self.intercept:
            return self
        sums = self.transpose_times(np.ones((1, self.n_rows)) if weights is None else weights[None])
        offset = sums[0, 1:] / sums[0, 0]
        shift = self.shift + np.where(
            (abs(offset) > WILD * self.spread) & (self.spread > 0), 0, offset
        )
        spread = np.maximum(self.spread, abs(shift - self.shift))
        return type(self)(self.X, shift, True, spread, self.chosen, self.constant)

    def equal_rows(self, others: Array) -> Array:
        X, others = self.X, np.ascontiguousarray(others, np.intp)
        if X.dtype not in (float, np.float32) or not X.flags.aligned:  # which would need a copy
            runs = self.spans(CACHED_ENTRIES // X.shape[1] + 1)
            return np.concatenate([(X[rows] == X[others[rows]]).all(axis=1) for rows in runs])
        return np.concatenate(self.by_rows(lambda rows: compare(X, others[rows], rows.start), 8))

    def rough_variance(self) -> Array:
        return self.spread**2

    @cached_property
    def _explicit(self) -> Array | None:
        """A small design written out, a row for each column, which saves each product's calls."""
        return self._by_column() if writes_out(self.size) else None

    def _by_column(self, known: Array | None = None, copies: Any = None) -> Array:
        """Write it out. The sorted `known` columns of X are taken from their `copies`."""
        columns = np.empty((self.n_columns, self.n_rows))
        columns[: self.intercept] = 1
        slopes = columns[self.intercept :]
        if known is None or self.chosen is None:
            self.by_rows(lambda rows: self._fill(rows, slopes[:, rows].T), 8)
            return columns
        places = known.searchsorted(self.chosen)
        old = np.append(known, -1)[places] == self.chosen
        slopes[old] = copies[places[old]]
        slopes[~old] = self._part((~old).nonzero()[0])._by_column()[self.intercept :]
        return columns

    def times(self, theta: Array) -> Array:
        return super().times(theta) if self._explicit is None else theta @ self._explicit

    def transpose_times(self, values: Array) -> Array:
        if self._explicit is None:
            return super().transpose_times(values)
        return np.asarray(values @ self._explicit.T)

    def gram_times(self, weights: Array | None, theta: Array) -> Array:
        X, first = self.X, int(self.intercept)
        plain = self.direct and self.chosen is None and not len(self.far) and X.flags.c_contiguous
        if not (plain and X.flags.aligned and len(theta) == 1 and X.size > SHARED_ENTRIES):
            return super().gram_times(weights, theta)
        slopes = np.ascontiguousarray(theta[0, first:], float)
        level = theta[0, :first].sum() - slopes @ self.shift
        each = None if weights is None else weights.astype(float, copy=False)
        parts = self.by_rows(
            lambda rows: gram_times(X[rows], None if each is None else each[rows], slopes, level), 4
        )
        raw, mass = total(part for part, _ in parts), sum(part for _, part in parts)
        return np.append([mass] * first, raw - mass * self.shift)[None]

    def _readable(self, rows: slice) -> tuple[Array, Array | None, Array]:
        """These rows in a type that the kernels take, the columns to choose, and their shift."""
        if (explicit := vars(self).get("_explicit")) is not None:
            return explicit[self.intercept :, rows].T, None, np.zeros(len(self.shift))
        block, chosen = self.X[rows], self.chosen
        if block.dtype not in (float, np.float32) or not block.flags.aligned:
            block, chosen = (block if chosen is None else block[:, chosen]).astype(float), None
        return block, chosen, self.shift

    def _fill(self, rows: slice, out: Array, roots: Array | None = None) -> None:
        gather(*self._readable(rows), roots, out)
        if self.constant is not None:
            out[:, self.constant] = 0

    def _count_threads(self, n_vectors: int) -> int:
        # An array that stays in the cache is read at thrice the speed that the cost model has.
        return count_threads(pass_cost(self.size, n_vectors) / 3)

    def by_rows(self, work: Callable[[slice], Answer], n_vectors: int) -> list[Answer]:
        return side_by_side(work, even_spans(self.n_rows, self._count_threads(n_vectors)))

    def _shifted(self, within: slice) -> Iterator[tuple[slice, Array]]:
        """Runs of X - shift that are used while still in the cache."""
        width = len(self.shift)
        by_column = self.X.strides[0] < self.X.strides[1]
        length = max(CACHED_ENTRIES // max(width, 1), 64 if by_column else 8)
        length = min(length, self.n_rows)
        buffer = np.empty((width, length)).T if by_column else np.empty((length, width))
        for rows in self.spans(length, within):
            self._fill(rows, block := buffer[: rows.stop - rows.start])
            yield rows, block

    @cached_property
    def _far_columns(self) -> Array:
        places = self.far if self.chosen is None else self.chosen[self.far]
        return self._centred_columns(self.X[:, places], self.far)

    def _centred_columns(self, values: Array, columns: Array) -> Array:
        centred: Array = values - self.shift[columns]
        return centred if self.constant is None else centred * ~self.constant[columns]

    def _widened(self, coefficients: Array) -> Array:
        """The coefficients with a zero for each column of X that is not chosen."""
        if self.chosen is None:
            return coefficients
        wide = np.zeros((len(coefficients), self.X.shape[1]))
        wide[:, self.chosen] = coefficients
        return wide

    def _narrowed(self, products: Array) -> Array:
        return products if self.chosen is None else products[:, self.chosen]

    def _times(self, coefficients: Array) -> Array:
        score = np.empty((len(coefficients), self.n_rows))
        lazy = coefficients
        if len(self.far):
            lazy = coefficients.copy()
            lazy[:, self.far] = 0
        wide = self._widened(lazy)
        level = (lazy @ self.shift)[:, None]

        def fill(span: slice) -> None:
            if self.direct:
                np.subtract(product(wide, self.X[span].T), level, out=score[:, span])
            else:
                for rows, block in self._shifted(span):
                    score[:, rows] = product(coefficients, block.T)

        self.by_rows(fill, len(score))
        if self.direct and len(self.far):
            score += coefficients[:, self.far] @ self._far_columns.T
        return score

    def _transpose_times(self, values: Array, sums: Array) -> Array:
        def part(span: slice) -> Array:
            if self.direct:
                return product(values[:, span], self.X[span])
            blocks = self._shifted(span)
            return np.asarray(total(product(values[:, rows], block) for rows, block in blocks))

        if self.direct and self.X.flags.f_contiguous:  # only spans of its columns are contiguous
            spans = even_spans(self.X.shape[1], self._count_threads(len(values)))
            products = np.hstack(side_by_side(lambda run: product(values, self.X[:, run]), spans))
        else:
            products = total(self.by_rows(part, len(values)))
        if not self.direct:
            return products
        products = np.asarray(self._narrowed(products) - sums * self.shift)
        if len(self.far):
            products[:, self.far] = values @ self._far_columns
        return products

    def _kernel(self, variances: Array) -> Array:
        near = self.direct and self.chosen is None and (abs(self.shift) <= NEAR * self.spread).all()
        if near and (variances == variances[0]).all():
            kernel: Array = self.X @ self.X.T
            along = self.X @ self.shift - self.shift @ self.shift / 2
            kernel -= along
            kernel -= along[:, None]
            kernel *= variances[0]
            return kernel
        kernel = np.zeros((self.n_rows,) * 2)
        spread = np.sqrt(variances)
        spread = spread if self.constant is None else spread * ~self.constant
        length = max(CACHED_ENTRIES // 4 // self.n_rows, 2 * self.n_rows)
        for start in range(0, len(spread), length):
            run = slice(start, start + length)
            block = self.X[:, run if self.chosen is None else self.chosen[run]] - self.shift[run]
            block *= spread[run]
            kernel += block @ block.T
        return kernel

    def _squares(self, weights: Array) -> Array:
        if self._explicit is not None:  # in runs, whose squares stay in the cache
            columns = self._explicit[self.intercept :]
            runs = self.spans(CACHED_ENTRIES // 4 // self.n_columns + 64)
            return np.asarray(total(weights[:, run] @ np.square(columns[:, run]).T for run in runs))

        def part(span: slice) -> Array:
            squares = ((rows, np.square(block, out=block)) for rows, block in self._shifted(span))
            return np.asarray(total(product(weights[:, rows], block) for rows, block in squares))

        return np.asarray(total(self.by_rows(part, 8 + len(weights))))

    def rough_gram(self, weights: Array | None) -> Array | None:
        gram = self._gram(weights, None, np.float32)
        diagonal = gram.diagonal()
        least = diagonal[self.intercept :].min(where=self.spread > 0, initial=np.inf)
        return gram if least > 1 / SINGLE and diagonal.max() < SINGLE else None

    def _gram(self, weights: Array | None, extra: Array | None, dtype: type = float) -> Array:
        extra = np.empty((self.n_rows, 0)) if extra is None else extra.astype(float, copy=False)
        weights = None if weights is None else weights.astype(float, copy=False)
        side = self.n_columns + extra.shape[1]
        # A run is one call, during which Ctrl-C must wait. Other types are converted run by run.
        length = max(min(RUN_FLOPS // side**2, 2**15), 256)
        length = length if self.X.dtype.kind == "f" else min(length, self.run_length(side))

        def gram(span: slice, n_threads: int) -> Array:
            sums = np.zeros((side, side), dtype)
            for rows in self.spans(length, span):
                each = None if weights is None else weights[rows]
                add_gram(*self._readable(rows), each, extra[rows], sums)
            return sums

        whole = self._summed_over_rows(gram).astype(float, copy=False)
        mirror(whole)
        if self.constant is not None:
            constant = self.constant.nonzero()[0] + self.intercept
            whole[constant] = whole[:, constant] = 0
        return whole

    def _part(self, columns: Array) -> Self:
        chosen = columns if self.chosen is None else self.chosen[columns]
        constant = None if self.constant is None else self.constant[columns]
        shift, spread = self.shift[columns], self.spread[columns]
        return type(self)(self.X, shift, self.intercept, spread, chosen, constant)

    def _with_columns(self, columns: Array) -> Self:
        part = self._part(columns)
        if self._explicit is not None:
            part._explicit = self._explicit[
                np.append(np.arange(int(self.intercept)), columns + self.intercept)
            ]
        elif gathers_columns(Size(self.n_rows, self.X.shape[1]), len(columns)):
            # Gathering a column from rows misses the cache at every entry, so the last are kept.
            part._explicit = part._by_column(*self._gathered)
            self._gathered = part.chosen, part._explicit[self.intercept :]
            part.size = part.size._replace(entries=part._explicit.size)
        return part

    def with_rows(self, rows: Array | slice) -> Self:
        if self.chosen is None or isinstance(rows, slice):
            X = self.X[rows]
            chosen = self.chosen
        else:
            X = self.X[np.ix_(rows, self.chosen)]
            chosen = None
        return type(self)(X, self.shift, self.intercept, self.spread, chosen, self.constant)
