"""A log-density kept as a quadratic, which stands in for rows that are gone or elsewhere."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mapreg._linalg.hessian import DenseHessian, Hessian
from mapreg._objective.log_likelihood import Line, LogLikelihood, Origin, Point
from mapreg._typing import Array


@dataclass(frozen=True)
class Expansion:
    """The value, gradient and curvature `matrix` at `theta`, in the coordinates of `origin`."""

    origin: Origin
    theta: Array
    value: float
    gradient: Array
    matrix: Array

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        fields: dict[str, Any] = state | {"origin": Origin(*state["origin"])}
        return cls(**fields)

    def state(self) -> dict[str, Any]:
        """The same as plain data, for a model to keep."""
        return vars(self) | {"origin": list(self.origin)}

    def at(self, theta: Array) -> tuple[float, Array]:
        """The quadratic's value and gradient."""
        away = theta - self.theta
        gradient = self.gradient - self.matrix @ away
        return self.value + float((self.gradient + gradient) @ away) / 2, gradient

    def about(self, origin: Origin) -> Self:
        """The same function in another origin's coordinates."""
        own, shape = self.origin, self.matrix.shape
        move = Origin(own.intercept, own.shift - origin.shift, own.level - origin.level)
        half = move.raw_gradient(self.matrix).reshape(shape)
        return type(self)(
            origin,
            move.to_raw(self.theta).ravel(),
            self.value,
            move.raw_gradient(self.gradient).ravel(),
            move.raw_gradient(np.ascontiguousarray(half.T)).reshape(shape),
        )

    def times(self, factor: float) -> Self:
        value, gradient, matrix = self.value * factor, self.gradient * factor, self.matrix * factor
        return replace(self, value=value, gradient=gradient, matrix=matrix)

    def plus(self, other: Self) -> Self:
        """The sum with an expansion that has the same origin."""
        value, gradient = other.at(self.theta)
        return replace(
            self,
            value=self.value + value,
            gradient=self.gradient + gradient,
            matrix=self.matrix + other.matrix,
        )

    def without_anchors(self) -> Self:
        """A softmax's likelihood with no curvature left where all scores move together."""
        n_scores, width = self.origin.runs(self.theta).shape
        if n_scores == 1:
            return self
        by_score = self.matrix.reshape(n_scores, width, n_scores, width)
        by_score = by_score - by_score.mean(axis=0, keepdims=True)
        by_score -= by_score.mean(axis=2, keepdims=True)
        return replace(self, matrix=by_score.reshape(self.matrix.shape))


def anchored(matrix: Array, term: LogLikelihood) -> DenseHessian:
    """The matrix, plus a curvature of their own for the term's `unanchored` columns."""
    if term.unanchored is not None:
        matrix, columns = matrix.copy(), np.flatnonzero(term.unanchored)
        anchors = matrix.diagonal().reshape(term.shape).mean(axis=0)[columns] / term.shape[0]
        matrix.reshape(term.shape * 2)[:, columns, :, columns] += anchors[:, None, None]
    return DenseHessian(matrix)


class SumPoint(Point):
    def __init__(self, inner: Point, known: Expansion) -> None:
        value, gradient = known.at(inner.theta)
        super().__init__(inner.theta, inner.value + value, lambda: inner.gradient + gradient)
        self.inner = inner


class SumLogLikelihood(LogLikelihood):
    """The term of the rows at hand, plus what was `known` before them."""

    def __init__(self, inner: LogLikelihood, known: Expansion) -> None:
        self.inner, self.known = inner, known.about(inner.origin)
        self.shape, self.origin, self.quadratic = inner.shape, inner.origin, inner.quadratic
        self._curvatures: tuple[Hessian, Hessian] | None = None

    def start(self) -> Array:
        """Where the earlier rows left off: those at hand may all be of one class."""
        return self.known.theta

    @cached_property
    def null_loss(self) -> float:  # type: ignore[override]
        return self.inner.null_loss if self.quadratic else -self.at(self.start()).value

    def at(self, theta: Array) -> SumPoint:
        return SumPoint(self.inner.at(theta), self.known)

    def line(self, point: Point, target: Array) -> Line:
        assert isinstance(point, SumPoint)
        line = self.inner.line(point.inner, target)
        return Line(lambda length: SumPoint(line.at(length), self.known), line.reach)

    def curvature(self, point: Point, exact: bool = False) -> Hessian:
        assert isinstance(point, SumPoint)
        own = self.inner.curvature(point.inner, exact)
        if self._curvatures is None or self._curvatures[0] is not own:
            total = anchored(own.matrix + self.known.matrix, self)
            total.factor_seconds = max(total.factor_seconds, own.factor_seconds)
            self._curvatures = own, total
        self._curvatures[1].error = own.error
        return self._curvatures[1]
