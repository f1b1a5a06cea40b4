"""A Gram matrix that is sparse until it is centred, as that of dummies is."""

from typing import Any

import numpy as np

from mapreg._caching import cached_property
from mapreg._linalg.hessian import Hessian
from mapreg._typing import Array

CONSTANT = 1e-14  # a centred sum of squares below this share of the raw one is rounding


class SparseGram(Hessian):
    """raw - left.T @ right: a sparse matrix, less the term of rank one or two that centres it."""

    def __init__(self, raw: Any, left: Array, right: Array) -> None:
        self.raw = raw
        self.left = left
        self.right = right

    @cached_property
    def matrix(self) -> Array:
        entries = self.raw.tocoo()
        matrix: Array = np.dot(-self.left.T, self.right)
        matrix[entries.row, entries.col] += entries.data
        np.fill_diagonal(matrix, self.diagonal)
        return matrix

    @cached_property
    def diagonal(self) -> Array:
        raw = self.raw.diagonal()
        squares = raw - (self.left * self.right).sum(axis=0)
        return np.asarray(squares * (squares > CONSTANT * raw))

    def times(self, vector: Array) -> Array:
        return np.asarray(self.raw @ vector - np.dot(self.right @ vector, self.left))

    def restricted(self, index: Array) -> "SparseGram":
        return SparseGram(self.raw[index][:, index], self.left[:, index], self.right[:, index])
