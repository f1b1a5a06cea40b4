"""Rows whose scores are too many to keep, as those of a tall X with several classes are.

Each sum over the rows works them out again, a chunk at a time, while that is in the cache.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mapreg._caching import cached_property
from mapreg._likelihoods import RowHessians
from mapreg._linalg.hessian import Hessian
from mapreg._objective.hessians.rows import RowsHessian
from mapreg._objective.log_likelihood import Line, LogLikelihood, Point, between
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._planner.plan import Plan, Rung
from mapreg._threads import Answer, total
from mapreg._typing import Array


class ChunksLogLikelihood(RowsLogLikelihood):
    """The rare steps that need every score at once are left to the parent class."""

    def on_chunks(self, work: Callable[[RowsLogLikelihood], Answer]) -> Any:
        """The sum of `work` on the log-likelihood of each chunk."""
        return total(self.by_spans(lambda chunks: total(map(work, map(self._of_rows, chunks)))))

    def _of_rows(self, rows: slice) -> RowsLogLikelihood:
        weights = None if self.weights is None else self.weights[rows]
        offset = None if self.offset is None else self.offset[:, rows]
        design = self.design.with_rows(rows)
        return RowsLogLikelihood(
            self.likelihood, design, self.y[rows], weights, 0, offset, self.null
        )

    def at(self, theta: Array) -> Point:
        def evaluate(part: RowsLogLikelihood) -> Array:
            point = part.at(theta)
            return np.append(point.value, point.gradient if np.isfinite(point.value) else 0 * theta)

        sums = self.on_chunks(evaluate)
        return Point(theta, float(sums[0]), sums[1:].view)

    def line(self, point: Point, target: Array) -> Line:
        step = target - point.theta
        changes = self.on_chunks(
            lambda part: [part.score_change(part.scores(point.theta), part.changes(step))]
        )
        return Line(lambda length: self.at(between(point.theta, target, length)), max(changes))

    def hessian(self, point: Point, plan: Plan, unanchored: Array | None = None) -> Hessian:
        has_root = plan.hessian is Rung.ROOT
        return ChunksHessian(self, point.theta, unanchored, has_root, plan.single_precision)

    def extended(self, restricted: Point, theta: Array) -> Point:
        return LogLikelihood.extended(self, restricted, theta)


class ChunksHessian(RowsHessian):
    """A softmax's at `theta`, with the `options` of its parent class."""

    def __init__(self, source: ChunksLogLikelihood, theta: Array, *options: Any) -> None:
        super().__init__(source.design, None, *options)
        self.options = options
        self.source, self.theta, self.n_scores = source, theta, source.shape[0]
        del self.rows

    @cached_property
    def rows(self) -> RowHessians:  # type: ignore[override]
        return self.source.row_hessians(self.source.scores(self.theta))

    def _sum(self, work: Callable[[RowsHessian], Any]) -> Array:
        def of_chunk(part: RowsLogLikelihood) -> Array:
            rows = part.row_hessians(part.scores(self.theta))
            return np.asarray(work(RowsHessian(part.design, rows, *self.options)))

        return np.asarray(self.source.on_chunks(of_chunk))

    @cached_property
    def masses(self) -> Array:
        return self._sum(lambda part: part.masses)

    @cached_property
    def diagonal(self) -> Array:
        return self._sum(lambda part: part.diagonal)

    @cached_property
    def blocks(self) -> list[Array]:
        return list(self._sum(lambda part: part.blocks))

    @cached_property
    def matrix(self) -> Array:
        return self._sum(lambda part: part.matrix)

    @cached_property
    def anchors(self) -> Array:
        return self._sum(lambda part: part.anchors)

    def softmax_matrix(self, index: Array) -> Array:
        return self._sum(lambda part: part.softmax_matrix(index))

    def times(self, vector: Array) -> Array:
        if "matrix" in vars(self):
            return super().times(vector)
        return self._sum(lambda part: part.times(vector))

    def coarse(self, ridge: Array) -> Hessian:
        return self
