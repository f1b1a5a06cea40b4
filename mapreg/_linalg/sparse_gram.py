"""A Gram matrix that is sparse until it is centred, as that of dummies is."""

from typing import Any, Self

import numpy as np
from scipy.linalg import blas

from mapreg._caching import cached_property
from mapreg._linalg.hessian import Hessian
from mapreg._typing import Array


class SparseGram(Hessian):
    """The Gram matrix of [1, X - mean], from `raw` = X'X; without an intercept, `raw` itself.

    The mean must be exact, so that the ones are orthogonal to the other columns.
    """

    def __init__(self, raw: Any, mean: Array, weight: float, intercept: bool) -> None:
        self.raw = raw
        self.mean = mean
        self.weight = weight
        self.first = int(intercept)

    @cached_property
    def matrix(self) -> Array:
        mean = np.append(np.zeros(self.first), self.mean)
        entries = self.raw.tocoo()
        matrix: Array = blas.dger(-self.weight, mean, mean).T
        matrix[self.first :, self.first :][entries.row, entries.col] += entries.data
        np.fill_diagonal(matrix, self.diagonal)
        return matrix

    @cached_property
    def diagonal(self) -> Array:
        raw = self.raw.diagonal()
        squares = raw - self.weight * self.mean**2
        return np.append(np.full(self.first, self.weight), squares * (squares > 1e-14 * raw))

    def times(self, vector: Array) -> Array:
        product = self.weight * vector
        slopes = vector[self.first :]
        np.multiply(self.mean, -self.weight * (self.mean @ slopes), out=product[self.first :])
        product[self.first :] += self.raw @ slopes
        return product

    def restricted(self, index: Array) -> Self:
        first = int(np.count_nonzero(index[: self.first] == 0))
        columns = index[first:] - self.first
        raw = self.raw[columns][:, columns]
        return type(self)(raw, self.mean[columns], self.weight, bool(first))
