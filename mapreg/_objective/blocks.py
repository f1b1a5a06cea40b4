"""The log-likelihood of rows that are read a block at a time, from a file or on a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any, TypeVar

import numpy as np

from mapreg._likelihoods import Likelihood
from mapreg._linalg import cost
from mapreg._linalg.hessian import Hessian
from mapreg._matrix import design_matrix
from mapreg._matrix.base import require_finite
from mapreg._objective.expansion import Expansion, anchored
from mapreg._objective.log_likelihood import Line, LogLikelihood, Origin, Point, between
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._typing import Array

Summary = TypeVar("Summary")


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

    def thinned(self) -> "Blocks | None":
        """A few of the blocks, if there are many."""
        return None


class BlocksPoint(Point):
    def __init__(self, expansion: Expansion, reach: float) -> None:
        super().__init__(expansion.theta, expansion.value, lambda: expansion.gradient)
        self.matrix, self.reach = expansion.matrix, reach
        self.curvature: Hessian | None = None


class BlocksLogLikelihood(LogLikelihood):
    """Labelled blocks. Reading them is what costs, so each pass finds all that a step needs.

    `mass` is the weight of each class.
    """

    factor = 1.0  # on every row's weight, so that a sample can stand for the whole

    def __init__(self, blocks: Blocks, likelihood: Likelihood, origin: Origin, mass: Array) -> None:
        self.blocks, self.likelihood, self.origin, self.mass = blocks, likelihood, origin, mass
        self.shape = likelihood.n_scores, len(origin.shift) + origin.intercept
        self.quadratic = likelihood.quadratic
        self._last: BlocksPoint | None = None

    def start(self) -> Array:
        theta = np.zeros(self.shape)
        if self.origin.intercept:
            theta[:, 0] = self.likelihood.constant_score(np.arange(len(self.mass)), self.mass)
        return theta.ravel()

    @property
    def null_loss(self) -> float:  # type: ignore[override]
        score = np.repeat(self.start().reshape(self.shape)[:, :1], len(self.mass), axis=1)
        return -float(self.mass @ self.likelihood.evaluate(np.arange(len(self.mass)), score)[0])

    def at(self, theta: Array) -> BlocksPoint:
        if self._last is not None and np.array_equal(self._last.theta, theta):
            self._last.curvature = None  # `unanchored` may have changed
            return self._last
        return self._read(theta, np.zeros_like(theta))

    def _read(self, theta: Array, step: Array) -> BlocksPoint:
        expand = partial(_expand, self.likelihood, self.origin, theta, step)
        expansion, reach = self.blocks.reduce(expand, _add)
        self._last = BlocksPoint(expansion.times(self.factor), reach)
        return self._last

    def line(self, point: Point, target: Array) -> Line:
        end = self._read(target, target - point.theta)

        def at(length: float) -> Point:
            return end if length == 1 else self.at(between(point.theta, target, length))

        return Line(at, end.reach)

    def curvature(self, point: Point, exact: bool = False) -> Hessian:
        assert isinstance(point, BlocksPoint)
        if point.curvature is None:
            point.curvature = anchored(point.matrix, self)
            # The next one costs a pass, which tells the ascent not to polish for its own sake.
            point.curvature.factor_seconds += self.blocks.n_rows * self.shape[1] * cost.DENSE_ENTRY
        return point.curvature

    def sample(self) -> LogLikelihood | None:
        if (few := self.blocks.thinned()) is None:
            return None
        try:
            mass = few.reduce(partial(_class_mass, len(self.mass)), add)
        except ValueError:  # none of them has any weight
            return None
        term = BlocksLogLikelihood(few, self.likelihood, self.origin, self.mass)
        term.factor, term.unanchored = self.mass.sum() / mass.sum(), self.unanchored
        return term if mass.all() else None


def _class_mass(n_classes: int, X: Any, labels: Array, weights: Array | None) -> Array:
    return np.bincount(labels, weights, n_classes)


def _expand(
    likelihood: Likelihood,
    origin: Origin,
    theta: Array,
    step: Array,
    X: Any,
    labels: Array,
    weights: Array | None,
) -> tuple[Expansion, float]:
    """One block's expansion at `theta`, and the furthest that `step` moves one of its scores."""
    term = RowsLogLikelihood(
        design_matrix(X, weights, origin.intercept), likelihood, labels, weights
    )
    term.null_loss = np.nan  # a block may lack a class, and then has no null model of its own
    move = Origin(origin.intercept, origin.shift - term.origin.shift)
    point = term.at(move.to_raw(theta).ravel())
    matrix = term.curvature(point, exact=True).matrix
    require_finite(matrix)
    own = Expansion(term.origin, point.theta, point.value, point.gradient, matrix)
    reach = term.line(point, point.theta + move.to_raw(step).ravel()).reach
    return replace(own.about(origin), theta=theta), reach


def _add(one: tuple[Expansion, float], other: tuple[Expansion, float]) -> tuple[Expansion, float]:
    return one[0].plus(other[0]), max(one[1], other[1])
