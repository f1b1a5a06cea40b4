"""The log-likelihood of rows that are read a block at a time, from a file or on a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any, TypeAlias, TypeVar

import numpy as np

from mapreg._caching import cached_property
from mapreg._likelihoods import Family
from mapreg._linalg.hessian import Hessian
from mapreg._matrix import design_matrix
from mapreg._matrix.base import require_finite
from mapreg._objective.expansion import Expansion, anchored
from mapreg._objective.log_likelihood import Line, LogLikelihood, NullModel, Point, RowSum, between
from mapreg._objective.origin import Origin
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._planner.costs import Size
from mapreg._planner.plan import Plan, sums_by_products
from mapreg._typing import Array

Summary = TypeVar("Summary")
# Of a block's X, y and weights: the largest of some value, and its row.
Search: TypeAlias = Callable[[Any, Array, Array | None], tuple[float, int]]


class Blocks(ABC):
    """Rows of which only summaries are ever seen."""

    n_rows: int

    @abstractmethod
    def reduce(
        self,
        summarise: Callable[[Any, Array, Array | None], Summary],
        merge: Callable[[Summary, Summary], Summary],
    ) -> Summary:
        """One pass: summarise the X, y and weights of each block that has weight, and merge."""

    def largest(self, search: Search) -> tuple[float, int]:
        """One pass: the largest value that the `search` finds, and its position among all rows."""
        raise NotImplementedError

    def whole(self) -> tuple[Any, Array, Array | None] | None:
        """X, y and the weights, if they are one block in memory."""
        return None

    def thinned(self) -> "Blocks | None":
        """A few of the blocks, if there are many."""
        return None


class BlocksPoint(Point):
    def __init__(self, expansion: Expansion) -> None:
        super().__init__(expansion.theta, expansion.value, lambda: expansion.gradient)
        self.matrix = expansion.matrix


class BlocksLogLikelihood(LogLikelihood):
    """Reading the blocks is what costs, so each pass finds all that a Newton step needs.

    `tally` is the likelihood's, of all their y. Every row's weight is multiplied by `factor`.
    """

    def __init__(
        self,
        likelihood: Family,
        blocks: Blocks,
        origin: Origin,
        tally: tuple[Array, Array],
        factor: float = 1.0,
    ) -> None:
        n_rows = blocks.n_rows
        width = len(origin.shift) + origin.intercept
        size = Size(n_rows, width, n_rows * width, form="summaries")
        size = size.under(origin.layout, likelihood.sum_over_rows)
        super().__init__(likelihood, size, origin)
        self.blocks, self._tally, self.factor = blocks, tally, factor

    @property
    def tally(self) -> tuple[Array, Array]:
        return self._tally

    def over_rows(self, part: RowSum, point: Point | None = None) -> Array:
        theta = None if point is None else point.theta
        summarise = partial(_over_block, self.likelihood, self.origin, part, theta)
        return np.asarray(self.blocks.reduce(summarise, add))

    @cached_property
    def null(self) -> NullModel:
        return NullModel.of(self.likelihood, *self.tally, self.origin.intercept)

    def _read(
        self, start: Array, end: Array, information: bool = False
    ) -> tuple[BlocksPoint, float]:
        """One pass: the point at `end`, and the largest change of a score since `start`."""
        expand = partial(_expand, self.likelihood, self.origin, start, end, information)
        expansion, score_change = self.blocks.reduce(expand, _add)
        return BlocksPoint(expansion.times(self.factor)), score_change

    def at(self, theta: Array) -> BlocksPoint:
        return self._read(theta, theta)[0]

    def line(self, point: Point, target: Array) -> Line:
        end, score_change = self._read(point.theta, target)

        def at(length: float) -> Point:
            return end if length == 1 else self.at(between(point.theta, target, length))

        return Line(at, score_change)

    def hessian(self, point: Point, plan: Plan, unidentified: Array | None = None) -> Hessian:
        assert isinstance(point, BlocksPoint)
        return anchored(point.matrix, self.origin, unidentified)

    def information_matrix(self, point: Point) -> Array:
        if self.likelihood.self_concordant:
            return super().information_matrix(point)
        return self._read(point.theta, point.theta, information=True)[0].matrix

    def subsample(self, n_rows: int) -> LogLikelihood | None:
        if (few := self.blocks.thinned()) is None:
            return None
        try:
            weight = few.reduce(_weight, add)
        except ValueError:  # none of them has any weight
            return None
        factor = self.tally[1].sum() / weight
        return BlocksLogLikelihood(self.likelihood, few, self.origin, self.tally, factor)


def of_blocks(
    likelihood: Family, blocks: Blocks, origin: Origin, tally: tuple[Array, Array]
) -> LogLikelihood:
    """The log-likelihood of a stream's chunk.

    Many columns in memory stay as rows, which spares them a Gram matrix at every point.
    """
    dear = sums_by_products(origin.layout.size)
    if dear and (block := blocks.whole()):
        return _in_memory(likelihood, origin, *block)[0]
    return BlocksLogLikelihood(likelihood, blocks, origin, tally)


def _weight(X: Any, y: Array, weights: Array | None) -> float:
    return float(len(y) if weights is None else weights.sum())


def _in_memory(
    likelihood: Family, origin: Origin, X: Any, y: Array, weights: Array | None
) -> tuple[RowsLogLikelihood, Origin]:
    """One block's log-likelihood, and an origin whose `moved` gives theta in its coordinates."""
    design = design_matrix(X, weights, origin.intercept)
    rows = RowsLogLikelihood(likelihood, design, likelihood.bind(y, weights))
    return rows, Origin(origin.layout, origin.shift - rows.origin.shift)


def _over_block(
    likelihood: Family, origin: Origin, part: RowSum, theta: Array | None, *block: Any
) -> Array:
    rows, move = _in_memory(likelihood, origin, *block)
    return rows.over_rows(part, None if theta is None else rows.at(move.moved(theta)))


def _expand(
    likelihood: Family,
    origin: Origin,
    start: Array,
    end: Array,
    information: bool,
    *block: Any,
) -> tuple[Expansion, float]:
    """One block's part of `BlocksLogLikelihood._read`."""
    rows, move = _in_memory(likelihood, origin, *block)
    point = rows.at(move.moved(end))
    score_change = rows.line(point, move.moved(start)).score_change
    if not np.isfinite(point.value):  # a step too far, which the line search will shorten
        return Expansion(origin, end, point.value, 0 * end, np.zeros((len(end),) * 2)), score_change
    if information:
        matrix = rows.information_matrix(point)
    else:
        matrix = rows.hessian(point, rows.plan.for_statistics()).matrix
    require_finite(matrix)
    expansion = Expansion(rows.origin, point.theta, point.value, point.gradient, matrix)
    return replace(expansion.about(origin), theta=end), score_change


def _add(one: tuple[Expansion, float], other: tuple[Expansion, float]) -> tuple[Expansion, float]:
    return one[0].plus(other[0]), max(one[1], other[1])
