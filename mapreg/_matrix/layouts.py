"""The same design in another layout, where that is quicker than the one it came in."""

from typing import Any

import numpy as np
from scipy import sparse

from mapreg._matrix.base import DesignMatrix, spread_rows
from mapreg._matrix.coded import CodedMatrix
from mapreg._matrix.dense import SHARED_ENTRIES, DenseMatrix
from mapreg._matrix.sparse import SparseMatrix
from mapreg._planner.shortcuts import NARROW, most_entries_as_sparse, quicker_as_dense
from mapreg._typing import Array


def quickest_layout(design: DesignMatrix, weights: Array | None, quadratic: bool) -> DesignMatrix:
    if isinstance(design, DenseMatrix):
        return _thinned(design, weights, most_entries_as_sparse(design.size, quadratic)) or design
    assert isinstance(design, SparseMatrix)
    # Category codes have a Gram matrix of their own, which pays only for many levels.
    is_narrow = isinstance(design, CodedMatrix) and design.n_columns <= NARROW
    plain = type(design) is SparseMatrix and (design.shift == design.lazy).all()
    if not ((plain or is_narrow) and quicker_as_dense(design.size, quadratic)):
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
        room = 1.5 * most * (span.stop - span.start) / n_rows
        blocks = []
        for rows in design.spans(SHARED_ENTRIES // width + 1, span):
            unusual = X[rows] != usual
            lines, columns = np.divmod(np.flatnonzero(unusual), width)
            if (room := room - len(lines)) < 0:
                return []
            data = X[rows][lines, columns] - usual[columns]
            indptr = lines.searchsorted(np.arange(len(unusual) + 1))
            arrays = data, columns.astype(np.int32), indptr.astype(np.int32)
            blocks.append(sparse.csr_array(arrays, shape=unusual.shape))
        return blocks

    if not all(parts := design.by_rows(gather, 8)):
        return None
    stacked = sparse.vstack([block for blocks in parts for block in blocks], format="csr")
    thin = SparseMatrix.of(stacked, weights, design.intercept)
    return SparseMatrix(thin.X, thin.shift + usual, design.intercept, thin.lazy, thin.variance)
