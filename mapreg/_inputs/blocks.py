"""Present a chunk, a memory-mapped file or a Dask collection as checked blocks of rows."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from numbers import Real
from typing import Any, Self, cast

import numpy as np

from mapreg._inputs import dask_blocks
from mapreg._inputs.arrays import (
    class_labels,
    finite_features,
    matrix,
    numeric_targets,
    require_labels,
    require_length,
    require_targets,
)
from mapreg._inputs.design import encoded
from mapreg._inputs.frames import as_frame, frame_values, in_memory, is_dask, is_frame, rows_of
from mapreg._inputs.weights import require_weight, some_weights
from mapreg._likelihoods import Family
from mapreg._objective.blocks import Blocks, Search, Summary
from mapreg._progress import Meter
from mapreg._terms.columns import Columns
from mapreg._typing import Array

MAX_COEFFICIENTS = 5000  # their curvature takes 200 MB, and an update holds several copies
MAX_FILE_COEFFICIENTS = 2000  # beyond, products with the file are cheaper than its Gram matrices
BLOCK_ENTRIES = 2**20
BLOCK_ROWS = 2**16  # the most in a block, which bounds the memory of scores and residuals
THINNING = 16  # a rough fit on one block in this many saves about half of the passes
LARGE_FILE = 2**25  # bytes


def by_blocks(X: Any, solver: str, encodes: bool) -> bool:
    """Whether a fit sees only summaries of X's blocks. A file that it `encodes` is read whole."""
    if solver != "sgd":
        return is_dask(X) or (is_large_file(X) and not encodes)
    if is_dask(X):
        raise ValueError(
            "solver='sgd' shuffles rows, so it needs them in memory or in a numpy.memmap. On "
            "Dask input use solver='auto', which needs fewer passes than sgd needs epochs."
        )
    return False


def is_large_file(X: Any) -> bool:
    """Whether X is a memory map so large that even a few numbers for each row may not fit."""
    mapped = isinstance(X, np.memmap) and X.ndim == 2 and X.dtype.kind in "fiub"
    return mapped and X.nbytes > LARGE_FILE and X.shape[1] <= MAX_FILE_COEFFICIENTS


def require_few(n_columns: int, n_scores: int = 1) -> None:
    if n_columns * n_scores > MAX_COEFFICIENTS:
        size = f"{n_columns:,} columns" + (f" for {n_scores} classes" if n_scores > 1 else "")
        raise ValueError(
            f"partial_fit and Dask input are limited to {MAX_COEFFICIENTS:,} columns (times the "
            f"classes, if there are more than two), because they keep a number for each pair; X "
            f"has {size}. Call fit on an array, a sparse matrix or a numpy.memmap, or start "
            "a stream of chunks in memory with store_posterior='diagonal', which needs a MAP "
            "estimator with a Gaussian prior of a given scale."
        )


@dataclass(frozen=True)
class Reader:
    """Checks one block and summarises it. It is small, since it travels with every task."""

    columns: Columns
    likelihood: Family | None  # of a regression; None for labels
    multi_output: bool
    classes: Array | None = None  # once these are known, each label becomes its place among them
    factors: Array | None = None  # on each class's weights
    floors: Array | None = None  # the least weight of each class's rows
    lazy: bool = False  # whether blocks come as the user has them, and not yet as numbers

    def __call__(
        self, summarise: Callable[..., Summary], start: int, X: Any, y: Any, weights: Any
    ) -> Summary | None:
        if not self.columns.encodes:
            X = matrix(frame_values(as_frame(X)) if is_frame(X) else X)
        elif self.lazy:
            X = encoded(X, self.columns)[0]
        try:
            y, weights = self._targets(y, some_weights(weights, X.shape[0]), X.shape[0])
        except ValueError as error:
            if not start:
                raise
            raise ValueError(f"In the block that starts at row {start}: {error}") from None
        with finite_features(self.columns, X):
            return summarise(X, y, weights) if weights is None or weights.any() else None

    def _targets(self, y: Any, weights: Array | None, n_rows: int) -> tuple[Array, Array | None]:
        if self.likelihood is not None:
            return numeric_targets(y, n_rows, self.likelihood, self.multi_output), weights
        found, labels = class_labels(y, n_rows)
        if self.classes is None:
            return found[labels], weights
        # A label that is not among the classes has only rows of no weight.
        labels = np.searchsorted(self.classes, found).clip(max=len(self.classes) - 1)[labels]
        if self.factors is not None:
            weights = self.factors[labels] * (1 if weights is None else weights)
        if self.floors is not None and weights is not None:
            weights = np.maximum(weights, self.floors[labels])
        return labels, weights


class CheckedBlocks(Blocks):
    """The user's y and weights, with X as numbers or as a Dask collection."""

    def __init__(self, reader: Reader, X: Any, y: Any, weights: Any, verbose: bool) -> None:
        self.lazy = is_dask(X)
        self.reader = replace(reader, lazy=self.lazy)
        y_shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
        self.y_ndim = len(y_shape)
        self.n_targets = int(y_shape[1]) if reader.multi_output and self.y_ndim == 2 else 1
        self.n_rows, self.parts = (dask_blocks.aligned if self.lazy else _cut)(X, y, weights)
        self.verbose = verbose and len(self.parts) > 1
        self.passes = count(1)

    def labelled(self, classes: Array, factors: Array | None, floors: Array | None = None) -> Self:
        """These blocks, with each label's place among these classes, and weighted by class."""
        blocks = copy(self)
        blocks.reader = replace(self.reader, classes=classes, factors=factors, floors=floors)
        return blocks

    def whole(self) -> tuple[Any, Array, Array | None] | None:
        if self.lazy or len(self.parts) > 1:
            return None
        return self.reader(lambda *block: block, *self.parts[0])

    def thinned(self) -> Self | None:
        if len(self.parts) < 2 * THINNING:
            return None
        blocks = copy(self)
        blocks.parts = self.parts[THINNING // 2 :: THINNING]
        return blocks

    def reduce(
        self,
        summarise: Callable[[Any, Array, Array | None], Summary],
        merge: Callable[[Summary, Summary], Summary],
    ) -> Summary:
        return self._reduce(partial(self.reader, summarise), merge)

    def largest(self, search: Search) -> tuple[float, int]:
        return self._reduce(partial(_search_block, self.reader, search), max)

    def _reduce(
        self, read: Callable[..., Summary | None], merge: Callable[[Summary, Summary], Summary]
    ) -> Summary:
        join = partial(_join, merge)
        meter = Meter(self.verbose, f"pass {next(self.passes)}, block", len(self.parts))
        if self.lazy:
            total = dask_blocks.reduce(read, join, self.parts, meter)
        else:
            total = None
            for part in self.parts:
                total = join(total, read(*part))
                meter()
        require_weight(total is not None)
        return cast(Summary, total)


def _search_block(
    reader: Reader, search: Search, start: int, *block: Any
) -> tuple[float, int] | None:
    found = reader(search, start, *block)
    return found and (found[0], start + found[1])


def _join(merge: Callable[[Any, Any], Any], one: Any, other: Any) -> Any:
    return other if one is None else one if other is None else merge(one, other)


def _cut(X: Any, y: Any, weights: Any) -> tuple[int, list[tuple[Any, ...]]]:
    """The number of rows, and views of each block's X, y and weights, led by its first row."""
    n_rows, width = X.shape
    if not (isinstance(X, np.memmap) and X.nbytes > LARGE_FILE):
        return n_rows, [(0, X, y, weights)]
    y, weights = (np.asarray(v) if isinstance(v, list) else in_memory(v) for v in (y, weights))
    require_length(y, "y", n_rows)
    if not isinstance(weights, Real | None):
        require_length(weights, "sample_weight", n_rows)
    length = min(max(BLOCK_ENTRIES // width, 8 * width), BLOCK_ROWS)
    return n_rows, [
        (start, *(rows_of(values, start, start + length) for values in (X, y, weights)))
        for start in range(0, n_rows, length)
    ]


def with_predictions(predict: Callable[[Any], Any], X: Any, y: Any, weights: Any) -> list[Any]:
    """The predictions for X, with y and the weights, all in memory and row for row."""
    require_targets(y, "This call")
    if is_dask(X):
        predicted, y, weights = dask_blocks.paired(predict, X, y, weights)
    else:
        predicted = predict(X)
        y = in_memory(y)
        weights = in_memory(weights)
    require_labels(y)
    return [predicted, y, some_weights(weights, predicted.shape[0])]
