"""The design matrix: a column of ones, then X less a shift. X is never copied whole or changed."""

from typing import Any

import numpy as np
from scipy.sparse import issparse

from mapreg._design.base import Design, NonFiniteError, require_finite
from mapreg._design.dense import DenseDesign
from mapreg._design.sparse import SparseDesign
from mapreg._typing import Array

__all__ = ["DenseDesign", "Design", "NonFiniteError", "design_of", "scores"]


def design_of(X: Any, weights: Array | None, intercept: bool) -> Design:
    """The design of an array, or of a CSR or CSC matrix."""
    layout = SparseDesign if issparse(X) else DenseDesign
    return layout.of(X, weights, intercept)


def scores(X: Any, coefficients: Array) -> Array:
    """Each row of `coefficients` times X, in float64 and without a copy of X."""
    if issparse(X):
        require_finite(X.data)
        return np.asarray(X @ coefficients.T, dtype=float).T
    zeros = np.zeros(X.shape[1])
    score = DenseDesign(X, zeros, False, zeros).times(coefficients.astype(float, copy=False))
    require_finite(score)
    return score
