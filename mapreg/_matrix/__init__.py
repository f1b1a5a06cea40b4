"""The design matrix: a column of ones, then X less a shift. X is never copied whole or changed."""

from typing import Any

import numpy as np
from scipy.sparse import issparse

from mapreg._linalg.factors import EPS
from mapreg._matrix.base import (
    CACHED_ENTRIES,
    SQUARABLE,
    DesignMatrix,
    largest_entries,
    require_finite,
)
from mapreg._matrix.coded import CodedMatrix, Codes
from mapreg._matrix.dense import DenseMatrix
from mapreg._matrix.layouts import quickest_layout
from mapreg._matrix.sparse import SparseMatrix
from mapreg._typing import Array

__all__ = [
    "DenseMatrix",
    "DesignMatrix",
    "design_matrix",
    "quickest_layout",
    "scores",
    "without_tails",
]

FAINT = 1e10 / SQUARABLE  # a mean square of entries below this may be out of range


def design_matrix(X: Any, weights: Array | None, intercept: bool) -> DesignMatrix:
    """The design of an array, or of a CSR or CSC matrix."""
    layout = CodedMatrix if isinstance(X, Codes) else SparseMatrix if issparse(X) else DenseMatrix
    return layout.of(X, weights, intercept)


def scores(X: Any, coefficients: Array) -> Array:
    """Each row of `coefficients` times X, in float64 and without a copy of X."""
    if issparse(X):
        require_finite(X.data)
        return np.asarray(X @ coefficients.T, dtype=float).T
    zeros = np.zeros(X.shape[1])
    design = DenseMatrix(X, zeros, False, zeros)  # whose own `times` would copy a small X
    score = DesignMatrix.times(design, coefficients.astype(float, copy=False))
    require_finite(score)
    return score


def without_tails(X: Any) -> Any:
    """An array or a CSR matrix, less the entries that are both too faint to square and negligible.

    They may be all that some rows have of a column, as in the tails of a radial basis function.
    X is copied only if it has any.
    """
    values = X.data if issparse(X) else X
    if values.dtype != float:  # no narrower type holds such numbers
        return X
    runs = np.array_split(values, min(values.size // CACHED_ENTRIES, len(values)) + 1)
    if not any(np.any((abs(run) < FAINT) & (run != 0)) for run in runs):
        return X
    X = X.copy()
    least = np.minimum(FAINT, EPS**2 * largest_entries(X))
    if issparse(X):
        X.data[abs(X.data) < least[X.indices]] = 0
    else:
        X[abs(X) < least] = 0
    return X
