"""The Hessian of rows under a softmax."""

from collections.abc import Iterator
from itertools import combinations, pairwise

import numpy as np

from mapreg._caching import cached_property
from mapreg._likelihoods.curvature import Softmax
from mapreg._linalg.contrasts import ContrastFactor, Contrasts
from mapreg._linalg.factors import Factor, inverse_root
from mapreg._linalg.hessian import DenseHessian, Hessian, Preconditioner
from mapreg._matrix.base import DesignMatrix, triangle_of
from mapreg._objective.hessians.preconditioners import by_score
from mapreg._objective.hessians.rows import DesignHessian, weighted_grams
from mapreg._planner.shortcuts import hessian_by_pairs
from mapreg._threads import blas_released
from mapreg._typing import Array


class SoftmaxHessian(DesignHessian):
    """The sum over rows of kron(diag(p) - outer(p, p), outer(x, x)).

    Moving an `unidentified` column's coefficients together changes nothing. That direction is given
    a curvature of its own; its gradient is zero, so no step takes it.
    """

    def __init__(
        self, design: DesignMatrix, curvature: Softmax, unidentified: Array | None, has_root: bool
    ) -> None:
        super().__init__(design, curvature.diagonal, has_root)
        self.curvature = curvature
        self.unidentified = np.arange(0) if unidentified is None else unidentified.nonzero()[0]

    def restricted(self, index: Array) -> Hessian:
        if self.has_root or "matrix" in vars(self):
            return super().restricted(index)
        return DenseHessian(self._matrix_of(index))

    def times(self, vector: Array) -> Array:
        if "matrix" in vars(self):
            return super().times(vector)
        change = self.design.times(vector.reshape(self.n_scores, -1))
        return self.design.transpose_times(self.curvature.times(change)).ravel()

    @cached_property
    def blocks(self) -> Array:
        """The Hessian of each score's coefficients with the others held."""
        return np.array(weighted_grams(self.design, self.curvature.diagonal))

    @cached_property
    def matrix(self) -> Array:
        side = self.n_scores * self.design.n_columns
        if not hessian_by_pairs(self.design.size):
            return self._matrix_of(np.arange(side))
        diagonal, probability = self.curvature
        matrix = np.empty((side, side))
        blocks = matrix.reshape(self.n_scores, -1, self.n_scores, self.design.n_columns)
        for k, weights in enumerate(diagonal):
            blocks[k, :, k] = self.design.gram(weights)
        for k, other in combinations(range(self.n_scores), 2):
            gram = self.design.gram(probability[k] * probability[other])
            blocks[k, :, other] = blocks[other, :, k] = -gram
        return self._anchored(matrix, np.arange(side) % self.design.n_columns)

    def _matrix_of(self, index: Array) -> Array:
        """The matrix of these sorted coefficients alone."""
        diagonal, probability = self.curvature
        scores, columns = np.divmod(index, self.design.n_columns)
        ends = scores.searchsorted(np.arange(self.n_scores + 1)).tolist()
        matrix = np.zeros((len(index),) * 2)
        runs = [slice(*pair) for pair in pairwise(ends)]
        same = [np.zeros((run.stop - run.start,) * 2) for run in runs]
        with blas_released(self.design.n_rows * len(index) ** 2):
            least = max(len(index), 256)
            repeats = len(index) // self.design.n_columns + 1
            for rows, block in self.design.blocks(None, least=least, repeats=repeats):
                picked = block.T[columns]
                spread = picked * probability[scores, rows]
                matrix -= spread @ spread.T
                picked *= np.sqrt(diagonal[:, rows])[scores]
                for within_score, run in zip(same, runs, strict=True):
                    within_score += picked[run] @ picked[run].T
        for within_score, run in zip(same, runs, strict=True):
            matrix[run, run] = within_score
        return self._anchored(matrix, columns)

    def _anchored(self, matrix: Array, columns: Array) -> Array:
        """Add the anchors, in place. `columns` has the column of each of the matrix's rows."""
        for column, anchor in zip(self.unidentified, self.anchors, strict=True):
            places = np.flatnonzero(columns == column)
            matrix[places[:, None], places] += anchor
        return matrix

    @cached_property
    def anchors(self) -> Array:
        """The curvature given to each unidentified column, of the same order as its own."""
        weights = self.curvature.diagonal.mean(axis=0, keepdims=True)
        plain = (self.unidentified < self.design.intercept).all()  # the ones need no pass over X
        squares = weights.sum(axis=1, keepdims=True) if plain else self.design.squares(weights)
        anchors: Array = squares[0, self.unidentified] / self.n_scores
        return anchors

    def _factor(self, ridge: Array) -> Factor:
        table = ridge.reshape(self.n_scores, -1)
        if (table != table[0]).any():
            return super()._factor(ridge)
        common = table[0].copy()
        common[self.unidentified] += self.n_scores * self.anchors
        return ContrastFactor(Contrasts(self, self.n_scores), self.n_scores, table[0], common)

    def root(self) -> Array:
        if self.wide:
            return np.concatenate(list(self._root_blocks()))
        return self._resolved(triangle_of(self._root_blocks()))

    def _root_blocks(self) -> Iterator[Array]:
        diagonal, probability = self.curvature
        side = self.n_scores * self.design.n_columns
        total = diagonal + probability**2
        for rows, block in self.design.blocks(None, repeats=self.n_scores**2):
            lean = probability[:, rows] * inverse_root(total[:, rows])
            uncoupled = np.eye(self.n_scores)[:, :, None] * np.sqrt(total[:, rows])
            factor = uncoupled - lean[:, None] * probability[:, rows]
            yield np.einsum("kli,ij->iklj", factor, block).reshape(-1, side)
        anchors = np.zeros((len(self.unidentified), self.n_scores, self.design.n_columns))
        anchors[np.arange(len(anchors)), :, self.unidentified] = np.sqrt(self.anchors)[:, None]
        yield anchors.reshape(-1, side)

    def preconditioner(self, ridge: Array, block_life: int = 0) -> Preconditioner:
        blocks = self.blocks if block_life else self.diagonal
        return by_score(blocks, ridge.reshape(self.n_scores, -1), block_life)
