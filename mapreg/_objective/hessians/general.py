"""The Hessian of rows under any layout and any curvature: J' W J, for the scores' Jacobian J."""

import numpy as np
from sklearn.utils import gen_batches

from mapreg._caching import cached_property
from mapreg._likelihoods.curvature import ByRow, Curvature, Operator
from mapreg._linalg.hessian import Hessian
from mapreg._matrix.base import DesignMatrix
from mapreg._objective.origin import Origin
from mapreg._terms.layout import Layout
from mapreg._typing import Array

ENTRIES = 2**20  # of the scores' changes that are held at once
CANCELLED = 1e-14  # what is left of a sum of squares, if it is only rounding


class GeneralHessian(Hessian):
    """It takes the curvature as it is, so a negative one gives an indefinite matrix."""

    def __init__(self, design: DesignMatrix, layout: Layout, curvature: Curvature) -> None:
        self.design = design
        self.layout = layout
        self.curvature = curvature

    def _products(self, vectors: Array) -> Array:
        """J' W J v for each row v."""
        changes = self.design.times(self.layout.table(vectors))
        weighted = self.curvature.times(changes.reshape(len(vectors), self.layout.n_scores, -1))
        table = self.design.transpose_times(weighted.reshape(changes.shape))
        return self.layout.flat(table).reshape(vectors.shape)

    def times(self, vector: Array) -> Array:
        return super().times(vector) if "matrix" in vars(self) else self._products(vector[None])[0]

    @cached_property
    def diagonal(self) -> Array:
        """Of an operator it has only the rows' own curvatures, which give the order of size."""
        if "matrix" in vars(self):
            return self.matrix.diagonal().copy()
        return self.layout.flat(self.design.squares(self.curvature.diagonal))

    @cached_property
    def column_rounding(self) -> Array:  # type: ignore[override]
        return Origin(self.layout, self.design.shift).column_rounding(self.diagonal)

    @cached_property
    def matrix(self) -> Array:
        size = self.layout.size
        if isinstance(self.curvature, Operator):
            return self._of_operator(self.curvature)
        matrix = np.zeros((size, size))
        entries = [(k, k, row) for k, row in enumerate(self.curvature.diagonal)]
        entries += self.curvature.pairs() if isinstance(self.curvature, ByRow) else []
        places = self.layout.table(np.arange(size), fill=-1)
        for one, other, weights in entries:
            left, right = np.flatnonzero(places[one] >= 0), np.flatnonzero(places[other] >= 0)
            block = self._block(left, right, weights)
            matrix[np.ix_(places[one, left], places[other, right])] = block
            matrix[np.ix_(places[other, right], places[one, left])] = block.T
        return matrix

    def _of_operator(self, operator: Operator) -> Array:
        """By products, a few columns at a time, if its own sums would take too much memory."""
        design, size = self.design, self.layout.size
        kept = np.ix_(*[self.layout.columns_of(np.arange(size))] * 2)
        gram = design.gram(operator.diagonal[0].clip(0))[kept]
        if operator.rank * size <= max(ENTRIES, design.size.entries):
            matrix = gram - operator.shared(design.blocks(None))[kept]
        else:
            runs = gen_batches(size, ENTRIES // design.n_rows + 1)
            units = (np.eye(run.stop - run.start, size, run.start) for run in runs)
            matrix = np.vstack([*map(self._products, units)])
        is_seen = matrix.diagonal() > CANCELLED * gram.diagonal()
        return np.asarray((matrix + matrix.T) / 2 * is_seen * is_seen[:, None])

    def _block(self, left: Array, right: Array, weights: Array) -> Array:
        """X[:, left]' diag(weights) X[:, right], for weights of either sign."""
        design = self.design
        if design.intercept and not (left.any() or right.any()):
            return np.full((len(left), len(right)), weights.sum())
        if design.intercept and not (left.any() and right.any()):  # one side is the ones alone
            sums = design.transpose_times(weights[None])[0]
            return np.asarray(sums[left, None] if left.any() else sums[None, right])
        columns = np.unique(np.concatenate([np.arange(design.intercept), left, right]))
        design = design if len(columns) == design.n_columns else design.with_columns(columns)
        gram = design.gram(weights.clip(0))
        if weights.min() < 0:
            gram -= design.gram((-weights).clip(0))
        return gram[np.ix_(columns.searchsorted(left), columns.searchsorted(right))]
