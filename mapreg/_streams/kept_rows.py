"""The rows that a young stream keeps as they are.

An expansion stands for its rows only near the mode at which it was made. While the rows say little,
later ones move that mode far, and a dispersion estimated from them would misweigh them for good.
So they are kept, and expanded afresh whenever their number has grown enough.
"""

from dataclasses import dataclass, replace
from operator import add
from typing import Any, Self

import numpy as np
from scipy import sparse

from mapreg._objective.blocks import Blocks
from mapreg._streams.passes import Block, stacked
from mapreg._streams.past import RowSummary
from mapreg._typing import Array

MAX_BYTES = 64 * 2**20
FEW_BYTES = 4 * 2**20  # of rows, which are kept however much they say, since they cost so little
GROWTH = 1.25  # the factor on the rows between two refits, so that all refits cost O(rows)
EARLY_GROWTH = 1.1  # that factor under FEW_BYTES


@dataclass(frozen=True)
class KeptRows:
    """The `blocks` of rows that came after the past `before` them."""

    before: RowSummary
    blocks: tuple[Block, ...] = ()
    n_rows: int = 0
    n_bytes: int = 0
    n_refitted: int = 0  # the rows at the last refit

    def times(self, factor: float) -> Self:
        """The rows, with every row's weight multiplied by `factor`."""
        if factor == 1:
            return self
        blocks = tuple((X, y, weights * factor) for X, y, weights in self.blocks)
        return replace(self, before=self.before.times(factor), blocks=blocks)

    def widened(self, places: Array, width: int) -> Self:
        """The rows, with their columns at `places` among `width`. The others are new levels."""
        if blocks := self.blocks:
            X, y, weights = stacked(*blocks)
            X = sparse.csr_array(X)
            X = sparse.csr_array((X.data, places[X.indices], X.indptr), (len(y), width))
            blocks = ((X, y, weights),)
        return replace(self, before=self.before.widened(places, width), blocks=blocks)

    def has_room_for(self, chunk: Blocks) -> bool:
        return bool(self.n_bytes + chunk.reduce(_bytes, add) <= MAX_BYTES)

    def is_refit_due(self, chunk: Blocks, n_columns: int) -> bool:
        n_rows = self.n_rows + chunk.n_rows
        growth = EARLY_GROWTH if self.n_bytes < FEW_BYTES else GROWTH
        return self.n_rows < enough_rows(n_columns) or n_rows >= growth * self.n_refitted

    def are_few(self, n_columns: int) -> bool:
        return self.n_bytes < FEW_BYTES or self.n_rows < enough_rows(n_columns)

    def ranges(self) -> Array:
        """Each column's largest entry less its least, at the last refit."""
        X = self.blocks[0][0]
        spans = X.max(axis=0) - X.min(axis=0)
        return np.ravel(spans.toarray() if sparse.issparse(spans) else spans)

    def plus(self, chunk: Blocks, refitted: bool) -> Self:
        """With a copy of these rows, which may just have been `refitted` with the others."""
        block = chunk.reduce(_copied, stacked)
        blocks = (*self.blocks, block)
        n_rows = self.n_rows + len(block[1])
        kept = replace(self, blocks=blocks, n_rows=n_rows, n_bytes=self.n_bytes + _bytes(*block))
        return replace(kept, blocks=(stacked(*blocks),), n_refitted=n_rows) if refitted else kept


def enough_rows(n_columns: int) -> int:
    """How many rows estimate a dispersion or shape, in little more memory than a Hessian."""
    return 100 + min(10 * n_columns, n_columns + 1000)


def _copied(X: Any, y: Array, weights: Array | None) -> Block:
    X = sparse.csr_array(X, dtype=float, copy=True) if sparse.issparse(X) else np.array(X, float)
    return X, y.copy(), np.ones(len(y)) if weights is None else weights.copy()


def _bytes(X: Any, y: Array, weights: Array | None) -> int:
    """The size of a block's copy."""
    return int((12 * X.nnz if sparse.issparse(X) else 8 * X.size) + 20 * len(y))
