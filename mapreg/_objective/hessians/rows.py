"""The Hessian of rows in memory: a weighted Gram matrix, formed only if that pays."""

from collections.abc import Iterator
from itertools import combinations, pairwise

import numpy as np

from mapreg._caching import cached_property
from mapreg._likelihoods import RowHessians
from mapreg._linalg.contrasts import ContrastFactor, Contrasts
from mapreg._linalg.factors import Cholesky, Factor, inverse_root, rank_tolerance
from mapreg._linalg.hessian import DenseHessian, Hessian, Preconditioner
from mapreg._linalg.root_factor import resolved_directions
from mapreg._linalg.sparse_gram import SparseGram
from mapreg._matrix.base import DesignMatrix, spread_rows, triangle_of
from mapreg._objective.hessians.preconditioners import by_heavy_block, by_prior, by_score
from mapreg._objective.hessians.sample_space import Kernel, KernelFactor
from mapreg._objective.log_likelihood import Origin
from mapreg._planner.costs import BLOCK_COLUMNS
from mapreg._planner.plan import preconditioner_rows
from mapreg._planner.shortcuts import kernel_is_even
from mapreg._threads import blas_released
from mapreg._typing import Array


class RowsHessian(Hessian):
    """The sum over rows of each one's curvature times the outer product of its columns.

    Under a softmax, moving an `unanchored` column's coefficients together changes nothing. That
    direction is given a curvature of its own; its gradient is zero, so no step takes it.
    """

    _kernel: tuple[Array, Kernel] | None = None

    def __init__(
        self,
        design: DesignMatrix,
        rows: RowHessians | None,
        unanchored: Array | None = None,
        has_root: bool = False,
    ) -> None:
        """`rows` is None if each has a curvature of one."""
        self.design = design
        self.rows = rows
        self.wide = design.size.wide
        self.has_root = has_root
        self.n_scores = 1 if rows is None else len(rows.diagonal)
        self.weights = None if rows is None else rows.diagonal[0]
        self.unanchored = np.arange(0) if unanchored is None else unanchored.nonzero()[0]

    def restricted(self, index: Array) -> Hessian:
        if self.n_scores == 1:
            if len(index) == self.design.n_columns:
                return self
            return RowsHessian(self.design.with_columns(index), self.rows, has_root=self.has_root)
        if self.has_root or "matrix" in vars(self):
            return super().restricted(index)
        return DenseHessian(self.softmax_matrix(index))

    def collinear(self, mask: Array) -> bool:
        chosen = np.asarray(mask.reshape(self.n_scores, -1).any(axis=0))
        chosen[: self.design.intercept] = True
        if not 1 + self.design.intercept < np.count_nonzero(chosen) <= BLOCK_COLUMNS:
            return False
        gram = self.design.with_columns(np.flatnonzero(chosen)).gram(None)
        return Cholesky(gram, np.zeros(len(gram)), damping=1e-9).reciprocal_condition < 1e-5

    @cached_property
    def diagonal(self) -> Array:
        if "matrix" in vars(self):
            return self.matrix.diagonal().copy()
        ones = np.ones((1, self.design.n_rows))
        return self.design.squares(ones if self.rows is None else self.rows.diagonal).ravel()

    @cached_property
    def rough_diagonal(self) -> Array:
        variance = np.append(np.ones(int(self.design.intercept)), self.design.rough_variance())
        if self.rows is None:
            return np.asarray(self.design.n_rows * variance)
        return np.ravel(self.rows.diagonal.sum(axis=1, keepdims=True) * variance)

    def times(self, vector: Array) -> Array:
        if "matrix" in vars(self):
            return super().times(vector)
        runs = vector.reshape(self.n_scores, -1)
        if self.rows is None or self.rows.coupling is None:
            return self.design.gram_times(self.weights, runs).ravel()
        diagonal, coupling = self.rows
        score = self.design.times(runs)
        # Each row's Hessian times its scores, in place because the arrays are as long as X.
        coupled = coupling * score
        coupled -= coupled.sum(axis=0)
        coupled *= coupling
        score *= diagonal
        score += coupled
        return self.design.transpose_times(score).ravel()

    @cached_property
    def blocks(self) -> list[Array]:
        """The Hessian of each score's coefficients with the others held."""
        if self.rows is None:
            return [self.design.gram(None)]
        diagonal = self.rows.diagonal
        # At a cold start every row weighs the same, so one plain Gram matrix serves.
        if (diagonal == diagonal[:, :1]).all():
            return list(diagonal[:, :1, None] * self.design.gram(None))
        return [self.design.gram(weights) for weights in diagonal]

    @cached_property
    def matrix(self) -> Array:
        if self.rows is None or self.rows.coupling is None:
            return self.blocks[0]
        side = self.n_scores * self.design.n_columns
        if not self.design.size.n_levels:
            return self.softmax_matrix(np.arange(side))
        # A table of the levels for each pair of scores costs far less than their rows written out.
        diagonal = self.rows.diagonal
        coupling = self.rows.coupling
        matrix = np.empty((side, side))
        blocks = matrix.reshape(self.n_scores, -1, self.n_scores, self.design.n_columns)
        for k, weights in enumerate(diagonal):
            blocks[k, :, k] = self.design.gram(weights)
        for k, other in combinations(range(self.n_scores), 2):
            blocks[k, :, other] = blocks[other, :, k] = -self.design.gram(
                coupling[k] * coupling[other]
            )
        return self._anchored(matrix, np.arange(side) % self.design.n_columns)

    def softmax_matrix(self, index: Array) -> Array:
        """A softmax's Hessian as a matrix, for these sorted coefficients alone."""
        assert self.rows is not None
        diagonal, coupling = self.rows
        assert coupling is not None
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
                spread = picked * coupling[scores, rows]
                matrix -= spread @ spread.T
                picked *= np.sqrt(diagonal[:, rows])[scores]
                for within_score, run in zip(same, runs, strict=True):
                    within_score += picked[run] @ picked[run].T
        for within_score, run in zip(same, runs, strict=True):
            matrix[run, run] = within_score
        return self._anchored(matrix, columns)

    def _anchored(self, matrix: Array, columns: Array) -> Array:
        """Add the anchors, in place. `columns` has the column of each of the matrix's rows."""
        for column, anchor in zip(self.unanchored, self.anchors, strict=True):
            places = np.flatnonzero(columns == column)
            matrix[places[:, None], places] += anchor
        return matrix

    @cached_property
    def by_levels(self) -> Hessian | None:
        size = self.design.size._replace(n_scores=self.n_scores)
        return self.design.levels_gram(self.weights) if size.by_levels and size.factorable else None

    def _factor(self, ridge: Array) -> Factor:
        if self.by_levels and not self.has_root:
            return self.by_levels.factor(ridge)
        if self.wide and self.n_scores == 1 and not self.has_root:
            by_kernel = KernelFactor.of(self.design, self.weights, ridge, self.rough_diagonal)
            return by_kernel or super()._factor(ridge)
        runs = ridge.reshape(self.n_scores, -1)
        if self.n_scores == 1 or (runs != runs[0]).any():
            return super()._factor(ridge)
        common = runs[0].copy()
        common[self.unanchored] += self.n_scores * self.anchors
        return ContrastFactor(Contrasts(self, self.n_scores), self.n_scores, runs[0], common)

    def suits_kernel(self, ridge: Array) -> bool:
        """Whether conjugate gradients are quick in the space of the rows."""
        size = self.design.size
        slopes = slice(int(self.design.intercept), None)
        if size.n_rows >= size.n_columns or not ridge[slopes].all():
            return False
        return kernel_is_even(size, self.rough_diagonal[slopes] / ridge[slopes])

    def kernel(self, ridge: Array) -> Kernel:
        """I + A diag(1 / ridge) A', for the weighted design A. The last one is remembered."""
        if self._kernel is None or not np.array_equal(self._kernel[0], ridge):
            self._kernel = ridge, Kernel(self.design, self.weights, ridge)
        return self._kernel[1]

    @cached_property
    def anchors(self) -> Array:
        """The curvature given to each unanchored column, of the same order as its own."""
        assert self.rows is not None
        weights = self.rows.diagonal.mean(axis=0, keepdims=True)
        plain = (self.unanchored < self.design.intercept).all()  # the ones need no pass over X
        squares = weights.sum(axis=1, keepdims=True) if plain else self.design.squares(weights)
        anchors: Array = squares[0, self.unanchored] / self.n_scores
        return anchors

    @cached_property
    def blur(self) -> Array:  # type: ignore[override]
        return Origin(self.design.intercept, self.design.shift).blur(self.diagonal)

    def root(self) -> Array:
        if self.wide:
            if self.n_scores > 1:
                return np.concatenate(list(self._softmax_root()))
            return self.design.written_out(self.weights)
        root = (
            triangle_of(self._softmax_root())
            if self.n_scores > 1
            else self.design.root(self.weights)
        )
        if self.blur.max() < rank_tolerance(0) / 10:
            return root
        unit = root * inverse_root(np.einsum("ij,ij->j", root, root))
        basis = resolved_directions(unit, self.blur)
        return root if basis.shape[1] == len(root) else np.asarray(basis @ (basis.T @ root))

    def _softmax_root(self) -> Iterator[Array]:
        assert self.rows is not None
        diagonal, coupling = self.rows
        assert coupling is not None
        side = self.n_scores * self.design.n_columns
        total = diagonal + coupling**2
        for rows, block in self.design.blocks(None, repeats=self.n_scores**2):
            lean = coupling[:, rows] * inverse_root(total[:, rows])
            uncoupled = np.eye(self.n_scores)[:, :, None] * np.sqrt(total[:, rows])
            factor = uncoupled - lean[:, None] * coupling[:, rows]
            yield np.einsum("kli,ij->iklj", factor, block).reshape(-1, side)
        anchors = np.zeros((len(self.unanchored), self.n_scores, self.design.n_columns))
        anchors[np.arange(len(anchors)), :, self.unanchored] = np.sqrt(self.anchors)[:, None]
        yield anchors.reshape(-1, side)

    def preconditioner(self, ridge: Array, block_life: int = 0) -> Preconditioner:
        design = self.design
        slopes = ridge[self.design.intercept :]
        if self.n_scores > 1:
            blocks = np.array(self.blocks) if block_life else self.diagonal
            return by_score(blocks, ridge.reshape(self.n_scores, -1), block_life)
        if self.wide and (not slopes.any() or (slopes.all() and design.similar_columns)):
            return by_prior(self.rough_diagonal, ridge, design.intercept, design.n_rows)
        block = None
        if block_life:
            block = by_heavy_block(self.diagonal, ridge, design.intercept, self._block, block_life)
        return block or super().preconditioner(ridge)

    def _block(self, heavy: Array) -> tuple[Array, float]:
        """These columns' block from a sample of the rows, and the share that it may miss."""
        count = preconditioner_rows(self.design.n_rows)
        rows = spread_rows(self.design.n_rows, count)
        weights = np.ones(count) if self.weights is None else self.weights[rows]
        sample = self.design.with_rows(rows).with_columns(heavy)
        return sample.gram(weights * (self.design.n_rows / count)), 1 / count


class SparseGramHessian(RowsHessian):
    """A quadratic likelihood's, whose products come from a sparse `gram` and not from the rows."""

    def __init__(self, design: DesignMatrix, rows: RowHessians | None, gram: SparseGram) -> None:
        super().__init__(design, rows)
        self.gram = gram
        self.diagonal = gram.diagonal

    def times(self, vector: Array) -> Array:
        return self.gram.times(vector)

    def restricted(self, index: Array) -> Hessian:
        return super().restricted(index) if self.has_root else self.gram.restricted(index)

    def _block(self, heavy: Array) -> tuple[Array, float]:
        return self.gram.restricted(heavy).matrix, self.design.n_rows**-2.0
