"""A Gram matrix that is sparse until it is centred, as that of dummies is."""

from typing import Any

import numpy as np

from mapreg._caching import cached_property
from mapreg._linalg.descent import SparseDescent
from mapreg._linalg.hessian import Hessian, Search
from mapreg._linalg.lines import Lines, view
from mapreg._planner.shortcuts import searches_matrix
from mapreg._typing import Array

CONSTANT = 1e-14  # a centred sum of squares below this share of the raw one is rounding


class SparseGram(Hessian):
    """raw - left.T @ right: a sparse matrix, less the term of rank one or two that centres it."""

    def __init__(self, raw: Any, left: Array, right: Array) -> None:
        self.raw = raw
        self.left = left
        self.right = right

    @cached_property
    def lines(self) -> Lines:
        return Lines(self.raw.data, self.raw.indices, self.raw.indptr, self.raw.shape[0])

    @cached_property
    def matrix(self) -> Array:
        matrix: Array = self.raw.toarray(order="C")
        matrix -= np.dot(self.left.T, self.right)
        np.fill_diagonal(matrix, self.diagonal)
        return matrix

    @cached_property
    def diagonal(self) -> Array:
        raw = self.raw.diagonal()
        squares = raw - (self.left * self.right).sum(axis=0)
        return np.asarray(squares * (squares > CONSTANT * raw))

    def times(self, vector: Array) -> Array:
        product = self.lines.across(np.ascontiguousarray(vector[None], float), slice(None))[:, 0]
        return np.asarray(product - np.dot(self.right @ vector, self.left))

    def search(self, may_descend: bool) -> Search:
        if not may_descend or len(self.left) > 1 or searches_matrix(self.lines.width, self.raw.nnz):
            return super().search(False)
        weight = self.left[0] @ self.right[0] / (self.right[0] @ self.right[0] or 1) or 1
        return SparseDescent(self.lines, None, np.ascontiguousarray(self.left[0]), weight)

    def restricted(self, index: Array) -> "SparseGram":
        rows = self.lines.taken(index)
        part = rows.picked(index, rows.counts()[index].sum())
        raw = view("csr", (len(index),) * 2, part.data, part.indices, part.indptr)
        gram = SparseGram(raw, self.left[:, index], self.right[:, index])
        gram.lines, gram.diagonal = part, self.diagonal[index]
        return gram
