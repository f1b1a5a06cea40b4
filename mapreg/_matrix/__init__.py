"""The design matrix: a column of ones, then X less a shift. X is never copied whole or changed."""

from typing import Any

import numpy as np
from scipy.sparse import issparse

from mapreg._matrix.base import DesignMatrix, require_finite
from mapreg._matrix.coded import CodedMatrix, Codes
from mapreg._matrix.dense import DenseMatrix
from mapreg._matrix.layouts import quickest_layout
from mapreg._matrix.sparse import SparseMatrix
from mapreg._typing import Array

__all__ = ["DenseMatrix", "DesignMatrix", "design_matrix", "quickest_layout", "scores"]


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
