"""The same design in another layout, where that is quicker than the one it came in."""

from itertools import chain
from typing import Any

import numpy as np

from mapreg._linalg.lines import view
from mapreg._matrix.base import DesignMatrix, spread_rows
from mapreg._matrix.dense import SHARED_ENTRIES, DenseMatrix
from mapreg._matrix.gather import unusual
from mapreg._matrix.sparse import SparseMatrix
from mapreg._planner.shortcuts import most_entries_as_sparse, quicker_as_dense
from mapreg._typing import Array


def quickest_layout(design: DesignMatrix, weights: Array | None, quadratic: bool) -> DesignMatrix:
    if isinstance(design, DenseMatrix):
        return _thinned(design, weights, most_entries_as_sparse(design.size, quadratic)) or design
    assert isinstance(design, SparseMatrix)
    if design.size.n_levels or not quicker_as_dense(design.size, quadratic):
        return design
    X = design.X.toarray()
    X += design.shift - design.lazy
    return DenseMatrix(X, design.shift, design.intercept, design.variance**0.5)


def _thinned(design: DenseMatrix, weights: Array | None, most: int) -> SparseMatrix | None:
    """A sparse matrix plus a shift, if at `most` so many entries are not their column's usual one.

    Dummies are like that, standardised or not.
    """
    X = design.X
    (n_rows, width) = design.X.shape
    if not most or design.constant is not None:
        return None
    sample = X[spread_rows(n_rows, min(n_rows, 31))]
    usual = np.sort(sample, axis=0)[len(sample) // 2].astype(float) * design.intercept
    if np.mean(sample != usual) * X.size > most:
        return None

    def gather(span: slice) -> list[Any]:
        room = int(1.5 * most * (span.stop - span.start) / n_rows)
        parts = []
        for rows in design.spans(4 * SHARED_ENTRIES // width + 1, span):
            block = np.require(X[rows], np.float32 if X.dtype == np.float32 else float, "A")
            if (part := unusual(block, usual, min(room, block.size))) is None:
                return []
            parts.append([array.copy() for array in part])  # without the room that it did not use
            room -= len(part[0])
        return parts

    if not all(runs := design.by_rows(gather, 8)):
        return None
    data, indices, lengths = map(np.concatenate, zip(*chain(*runs), strict=True))
    del runs
    stacked = view("csr", X.shape, data, indices, np.append(0, lengths.cumsum()))
    stacked.has_canonical_format = True
    thin = SparseMatrix.of(stacked, weights, design.intercept)
    return SparseMatrix(thin.X, thin.shift + usual, design.intercept, thin.lazy, thin.variance)
