"""What every layout of X provides, and the column of ones that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, Self

import numpy as np

from mapreg._linalg.descent import SparseDescent
from mapreg._linalg.factors import EPS, NonFiniteError, triangle
from mapreg._linalg.hessian import Hessian
from mapreg._linalg.sparse_gram import SparseGram
from mapreg._matrix.pairs import fold
from mapreg._planner.costs import GRAM_COLUMNS, Size, gram_cost, kernel_cost
from mapreg._threads import blas_released, count_threads, even_spans, side_by_side, total
from mapreg._typing import Array

FAR = 1e3  # an offset of this many spreads costs a lazily centred product three digits
CANCELLED = 1e-6  # a centred sum of squares below this share of the shift's has under ten digits
WILD = 1e4  # an entry this many typical sizes out must not decide its column's shift
CACHED_ENTRIES = 2**17  # a megabyte of float64, which stays in a core's own cache
SQUARABLE = 1e140  # beyond this, or its inverse, sums of squares leave float64's range


class DesignMatrix(ABC):
    """The matrix [1, X - shift], or X alone without an intercept.

    Vectors are rows: coefficients have the shape (k, n_columns) and scores (k, n_rows).
    """

    size: Size
    exact_squares = True  # False where entries that are stored twice are squared apart
    _last_kernel: tuple[Array, Array] | None = None

    def __init__(self, X: Any, shift: Array, intercept: bool) -> None:
        self.X = X
        self.shift = shift
        self.intercept = intercept
        self.n_rows: int = X.shape[0]
        self.n_columns = len(shift) + intercept

    @classmethod
    @abstractmethod
    def of(cls, X: Any, weights: Array | None, intercept: bool) -> Self: ...

    @abstractmethod
    def _times(self, coefficients: Array) -> Array: ...

    @abstractmethod
    def _transpose_times(self, values: Array, sums: Array) -> Array: ...

    @abstractmethod
    def _squares(self, weights: Array) -> Array: ...

    @abstractmethod
    def _kernel(self, variances: Array) -> Array: ...

    @abstractmethod
    def _fill(self, rows: slice, out: Array, roots: Array | None = None) -> None:
        """Write these rows of X - shift, each times its entry of `roots`."""

    @abstractmethod
    def _with_columns(self, columns: Array) -> Self: ...

    @abstractmethod
    def with_rows(self, rows: Array | slice) -> Self: ...

    @abstractmethod
    def equal_rows(self, others: Array) -> Array:
        """Whether each row is known to equal the one whose place is in `others`."""

    @abstractmethod
    def rough_variance(self) -> Array:
        """Each column's variance, as well as it is known without a pass over X."""

    @property
    def similar_columns(self) -> bool:
        """Whether no column has ten times the variance that a typical row's worth of them has."""
        variance = self.rough_variance()
        return bool(variance.max(initial=0) * self.n_rows <= 10 * variance.sum())

    def centred(self, weights: Array | None) -> Self:
        """The design whose shift is the exact mean."""
        return self

    def sparse_gram(self, weights: Array | None) -> SparseGram | None:
        """The Gram matrix of the `centred` design, if it can be held about as sparsely as X."""
        return None

    def descent(self, weights: Array | None) -> SparseDescent | None:
        """A search under the Gram matrix, if one that keeps it sparse is the quicker."""
        return None

    def rough_gram(self, weights: Array | None) -> Array | None:
        """The Gram matrix to seven digits, if that is quicker and the numbers are in range."""
        return None

    def rough_leverage(self) -> Array | float:
        """Each row's leverage if the columns were orthogonal; 0 if none is likely to be rare."""
        return 0.0

    def levels_gram(self, weights: Array | None) -> Hessian:
        """The Gram matrix of a design whose size is `by_levels`."""
        raise NotImplementedError

    def times(self, theta: Array) -> Array:
        score = self._times(theta[:, self.intercept :])
        if self.intercept:
            score += theta[:, :1]
        return score

    def transpose_times(self, values: Array) -> Array:
        sums = values.sum(axis=1, keepdims=True)
        products = self._transpose_times(values, sums)
        return np.concatenate([sums, products], axis=1) if self.intercept else products

    def gram_times(self, weights: Array | None, theta: Array) -> Array:
        """The weighted Gram matrix times each row of `theta`."""
        score = self.times(theta)
        if weights is not None:
            score *= weights
        return self.transpose_times(score)

    def kernel(self, variances: Array, keep: bool = True) -> Array:
        """The scores' covariance under the slopes' `variances`, which it may `keep` for later."""
        if self._last_kernel is not None and np.array_equal(self._last_kernel[0], variances):
            return self._last_kernel[1].copy()
        with blas_released(kernel_cost(self.size)):
            kernel = self._kernel(variances[self.intercept :])
        require_finite(kernel.diagonal())
        self._last_kernel = (variances, kernel.copy()) if keep else None
        return kernel

    def kernel_product(self, variances: Array) -> Callable[[Array], Array]:
        """The function v -> X diag(variances) X' v.

        With an intercept, v must sum to zero, and the result is right up to a constant.
        """
        return lambda values: self.times(self.transpose_times(values[None]) * variances)[0]

    def squares(self, weights: Array) -> Array:
        """The diagonal of the Gram matrix under each row of `weights`."""
        squares = self._squares(weights)
        require_finite(squares)
        return np.column_stack([weights.sum(axis=1), squares]) if self.intercept else squares

    def variances(self, weights: Array | None) -> Array:
        """The exact variance of each column of X, even where there is no intercept."""
        return self.of(self.X, weights, True).column_moments(weights)[1]

    def column_moments(self, weights: Array | None) -> tuple[Array, Array]:
        """Each column's mean, and its variance to as many digits as the shift keeps."""
        share = (np.ones(self.n_rows) if weights is None else weights)[None]
        share = share / share.sum()
        offset = self.transpose_times(share)[0, self.intercept :]
        return self.shift + offset, np.maximum(self._squares(share)[0] - offset**2, 0)

    def with_columns(self, columns: Array) -> Self:
        """The design of these sorted columns, among which is the intercept if there is one."""
        return self._with_columns(columns[self.intercept :] - self.intercept)

    def run_length(self, width: int) -> int:
        """Rows at a time: enough for BLAS, and few for the cache and beside X."""
        return min(max(self.n_rows // 24, 2**17 // max(width, 1), 1), 4096)

    def spans(self, length: int, within: slice = slice(None)) -> list[slice]:
        first, last, _ = within.indices(self.n_rows)
        return [slice(start, min(start + length, last)) for start in range(first, last, length)]

    def _summed_over_rows(self, gram: Callable[[slice, int], Array]) -> Array:
        """Add up a `gram` of some rows, which is told how many threads share the memory."""
        if self.n_rows <= 256 and self.n_columns <= GRAM_COLUMNS:
            return gram(slice(0, self.n_rows), 1)
        cost = gram_cost(self.size)
        few = self.n_columns <= GRAM_COLUMNS
        # Each thread has a matrix of its own, so a large one is left to BLAS's threads.
        count = min(count_threads(cost / 4), self.n_rows // (4 * self.n_columns) + 1) if few else 1
        spans = even_spans(self.n_rows, count)
        with blas_released(cost * (len(spans) == 1)):
            return np.asarray(total(side_by_side(lambda rows: gram(rows, len(spans)), spans)))

    def blocks(
        self,
        weights: Array | None,
        extra: Array | None = None,
        least: int = 256,
        repeats: int = 1,
        within: slice = slice(None),
    ) -> Iterator[tuple[slice, Array]]:
        """Dense runs of rows, with `extra` columns, times the root of their weights.

        Each block is overwritten by the next. It is shorter if the caller `repeats` its entries.
        """
        width = self.n_columns + (0 if extra is None else extra.shape[1])
        spans = self.spans(max(self.run_length(width) // repeats, least), within)
        by_column = isinstance(self.X, np.ndarray) and self.X.strides[0] < self.X.strides[1]
        buffer = np.empty((spans[0].stop - spans[0].start, width), order="CF"[by_column])  # type: ignore[call-overload]
        for rows in spans:
            block = buffer[: rows.stop - rows.start]
            roots = None if weights is None else np.sqrt(weights[rows], dtype=float)
            scale = 1 if roots is None else roots[:, None]
            block[:, : self.intercept] = scale
            self._fill(rows, block[:, self.intercept : self.n_columns], roots)
            if extra is not None:
                block[:, self.n_columns :] = extra[rows] * scale
            yield rows, block

    def written_out(self, weights: Array | None) -> Array:
        """All the rows as one of `blocks`."""
        return next(self.blocks(weights, least=self.n_rows))[1]

    def gram(self, weights: Array | None, extra: Array | None = None) -> Array:
        """The weighted Gram matrix of the columns, followed by the `extra` ones."""
        gram = self._gram(weights, extra)
        require_finite(gram.diagonal())
        return gram

    @abstractmethod
    def _gram(self, weights: Array | None, extra: Array | None) -> Array: ...

    def root(self, weights: Array | None, extra: Array | None = None) -> Array:
        """The triangle whose Gram matrix is `gram`'s, found without squaring anything."""
        blocks = self.blocks(weights, extra, least=max(4 * self.n_columns, 1024))
        root = triangle_of(block for _, block in blocks)
        require_finite(float(np.vdot(root, root)))
        return root

    def _assemble(self, raw: Array, border: Array, corner: Array, shift: Array) -> Array:
        """Make `gram`'s result from X'X, [1, extra]'X and [1, extra]'[1, extra]."""
        whole = np.empty((len(shift) + len(corner),) * 2)
        np.multiply(raw, 0.5, out=whole[1 : 1 + len(shift), 1 : 1 + len(shift)])
        return self._completed(whole, border, corner, shift)

    def _completed(self, whole: Array, border: Array, corner: Array, shift: Array) -> Array:
        """`_assemble` in place, where the slopes' block and its transpose add up to X'X."""
        slopes = slice(1, 1 + len(shift))
        sides = np.append(0, np.arange(slopes.stop, len(whole)))
        fold(whole[slopes, slopes], shift, border[0] - corner[0, 0] / 2 * shift)
        whole[sides, slopes] = border - np.outer(corner[0], shift)
        whole[slopes, sides] = whole[sides, slopes].T
        whole[sides[:, None], sides] = corner
        return whole if self.intercept else whole[1:, 1:]

    def _mended(
        self, gram: Array, lazy: Array, weights: Array | None, extra: Array | None
    ) -> Array:
        """A lazily centred Gram matrix, with the columns that cancelled read again from X.

        The `lazy` shift was judged by the spread of all the rows. In some of them, or under other
        weights, a column may hardly leave it, and then its products are only rounding.
        """
        squares = gram.diagonal()[self.intercept : self.n_columns]
        lost = np.flatnonzero(squares < CANCELLED * gram[0, 0] * lazy**2) + self.intercept
        if not len(lost):
            return gram
        border = np.zeros((len(lost), len(gram)))
        corner = np.zeros((len(lost),) * 2)
        for rows, block in self.with_columns(np.append(0, lost)).blocks(weights):
            roots = block[:, 0]
            centred = block[:, 1:].T
            if not centred.any():  # as for dummies that are never set
                continue
            corner += centred @ centred.T
            weighted = centred * roots
            border[:, : self.n_columns] += self.with_rows(rows).transpose_times(weighted)
            if extra is not None:
                border[:, self.n_columns :] += weighted @ extra[rows]
        border[:, lost] = corner
        gram[lost] = border
        gram[:, lost] = border.T
        return gram


@lru_cache(maxsize=8)
def spread_places(count: int) -> Array:
    """Sorted places in [0, 1): multiples of the golden ratio, which keep step with no period."""
    return np.sort(np.arange(count) * 0.6180339887498949 % 1)


def spread_rows(n_rows: int, count: int) -> Array:
    return np.arange(count) if count == n_rows else (spread_places(count) * n_rows).astype(int)


def triangle_of(blocks: Iterable[Array]) -> Array:
    """The R of a QR factorisation of these blocks stacked, holding one at a time."""
    stack: list[Array] = []
    for block in blocks:
        stack = [triangle(np.concatenate([*stack, block]))]
    return stack[0]


def largest_entries(X: Any) -> Array:
    """The largest magnitude in each column."""
    ends = X.max(axis=0), X.min(axis=0)
    arrays = [end if isinstance(end, np.ndarray) else end.toarray().ravel() for end in ends]
    return np.asarray(abs(np.array(arrays, dtype=float)).max(axis=0))


def rounding_of(values: Array, dtype: Any = float) -> Array:
    """How far numbers of this size and type may be from each other, and still be the same one."""
    eps = np.finfo(dtype).eps if np.dtype(dtype).kind == "f" else 0
    return np.asarray(abs(values) * max(16 * EPS, 2 * eps))


def require_finite(values: Array | float) -> None:
    if np.count_nonzero(np.isfinite(values)) < np.size(values):
        raise NonFiniteError("X holds NaN, infinity or numbers too large to square.")


def require_squarable(magnitudes: Array) -> None:
    """Refuse columns whose squares would overflow, or vanish unnoticed."""
    usable = (magnitudes < SQUARABLE) & (magnitudes > 1 / SQUARABLE)
    if np.count_nonzero(usable) < np.count_nonzero(magnitudes):
        raise NonFiniteError("X holds NaN, infinity or numbers that cannot be squared.")
