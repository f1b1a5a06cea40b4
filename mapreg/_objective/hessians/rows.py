"""The Hessian of rows in memory: a weighted Gram matrix, formed only if that pays."""

import numpy as np

from mapreg._caching import cached_property
from mapreg._linalg.faces import FaceSearch
from mapreg._linalg.factors import Cholesky, Factor, inverse_root, rank_tolerance
from mapreg._linalg.hessian import Hessian, Preconditioner, Search
from mapreg._linalg.root_factor import resolved_directions
from mapreg._linalg.sparse_gram import SparseGram
from mapreg._matrix.base import DesignMatrix, spread_rows
from mapreg._objective.hessians.preconditioners import by_heavy_block, by_prior
from mapreg._objective.hessians.sample_space import Kernel, KernelFactor
from mapreg._objective.origin import Origin
from mapreg._planner.costs import BLOCK_COLUMNS
from mapreg._planner.plan import preconditioner_rows
from mapreg._planner.shortcuts import kernel_is_even
from mapreg._terms.layout import Layout
from mapreg._typing import Array


class DesignHessian(Hessian):
    """One whose scores each have every column. `curvatures` has a row of weights for each."""

    def __init__(self, design: DesignMatrix, curvatures: Array | None, has_root: bool) -> None:
        """None stands for a single row of ones."""
        self.design = design
        self.curvatures = curvatures
        self.wide = design.size.wide
        self.has_root = has_root
        self.n_scores = 1 if curvatures is None else len(curvatures)

    def collinear(self, mask: Array) -> bool:
        chosen = np.asarray(mask.reshape(self.n_scores, -1).any(axis=0))
        chosen[: self.design.intercept] = True
        if np.count_nonzero(chosen) > self.design.n_rows:
            return True
        if not 1 + self.design.intercept < np.count_nonzero(chosen) <= BLOCK_COLUMNS:
            return False
        gram = self.design.with_columns(np.flatnonzero(chosen)).gram(None)
        return Cholesky(gram, np.zeros(len(gram)), damping=1e-9).reciprocal_condition < 1e-5

    @cached_property
    def diagonal(self) -> Array:
        if "matrix" in vars(self):
            return self.matrix.diagonal().copy()
        ones = np.ones((1, self.design.n_rows))
        return self.design.squares(ones if self.curvatures is None else self.curvatures).ravel()

    @cached_property
    def rough_diagonal(self) -> Array:
        variance = np.append(np.ones(int(self.design.intercept)), self.design.rough_variance())
        if self.curvatures is None:
            return np.asarray(self.design.n_rows * variance)
        return np.ravel(self.curvatures.sum(axis=1, keepdims=True) * variance)

    @cached_property
    def column_rounding(self) -> Array:  # type: ignore[override]
        design = self.design
        layout = Layout(design.intercept, len(design.shift), self.n_scores)
        return Origin(layout, design.shift).column_rounding(self.diagonal)

    def _resolved(self, root: Array) -> Array:
        """The root without the directions that are only the rounding of X."""
        if self.column_rounding.max() < rank_tolerance(0) / 10:
            return root
        unit = root * inverse_root(np.einsum("ij,ij->j", root, root))
        basis = resolved_directions(unit, self.column_rounding)
        return root if basis.shape[1] == len(root) else np.asarray(basis @ (basis.T @ root))


class RowsHessian(DesignHessian):
    """X' diag(weights) X, for one score."""

    _kernel: tuple[Array, Kernel] | None = None

    def __init__(self, design: DesignMatrix, weights: Array | None, has_root: bool = False) -> None:
        super().__init__(design, None if weights is None else weights[None], has_root)
        self.weights = weights

    def restricted(self, index: Array) -> Hessian:
        if len(index) == self.design.n_columns:
            return self
        return RowsHessian(self.design.with_columns(index), self.weights, self.has_root)

    def times(self, vector: Array) -> Array:
        if "matrix" in vars(self):
            return super().times(vector)
        return self.design.gram_times(self.weights, vector[None]).ravel()

    @cached_property
    def matrix(self) -> Array:
        if self.curvatures is None:
            return self.design.gram(None)
        return weighted_grams(self.design, self.curvatures)[0]

    @cached_property
    def by_levels(self) -> Hessian | None:
        size = self.design.size
        return self.design.levels_gram(self.weights) if size.by_levels and size.factorable else None

    def _factor(self, ridge: Array) -> Factor:
        if self.by_levels and not self.has_root:
            return self.by_levels.factor(ridge)
        if self.wide and not self.has_root:
            by_kernel = KernelFactor.of(self.design, self.weights, ridge, self.rough_diagonal)
            return by_kernel or super()._factor(ridge)
        return super()._factor(ridge)

    def search(self, may_descend: bool) -> Search:
        return (may_descend and self.design.descent(self.weights)) or super().search(False)

    def rough_search(self) -> FaceSearch | None:
        gram = self.design.rough_gram(self.weights)
        return None if gram is None else FaceSearch(gram, rough=True)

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

    def root(self) -> Array:
        if self.wide:
            return self.design.written_out(self.weights)
        return self._resolved(self.design.root(self.weights))

    def preconditioner(self, ridge: Array, block_life: int = 0) -> Preconditioner:
        design = self.design
        slopes = ridge[self.design.intercept :]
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
    """A quadratic likelihood's, whose products come from its `gram` if that is sparse too."""

    @cached_property
    def gram(self) -> SparseGram | None:
        return self.design.sparse_gram(self.weights)

    def times(self, vector: Array) -> Array:
        return super().times(vector) if self.gram is None else self.gram.times(vector)

    def _block(self, heavy: Array) -> tuple[Array, float]:
        if self.gram is None:
            return super()._block(heavy)
        return self.gram.restricted(heavy).matrix, self.design.n_rows**-2.0


def weighted_grams(design: DesignMatrix, curvatures: Array) -> list[Array]:
    """X' diag(w) X for each row w. At a cold start each is constant, and one pass serves."""
    if curvatures[0, 0] == curvatures[0, -1] and (curvatures == curvatures[:, :1]).all():
        return list(curvatures[:, :1, None] * design.gram(None))
    return [design.gram(weights) for weights in curvatures]
