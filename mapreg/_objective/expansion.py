"""A log-density kept as a quadratic, which stands in for rows that are gone or elsewhere."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mapreg._caching import cached_property
from mapreg._likelihoods import Family
from mapreg._linalg.hessian import DenseHessian, Hessian
from mapreg._matrix.base import rounding_of
from mapreg._objective.log_likelihood import Line, LogLikelihood, NullModel, Point, RowSum
from mapreg._objective.origin import Origin
from mapreg._planner.plan import Plan, sums_by_products
from mapreg._typing import Array

EXPLODED = 1e10  # a loss, over the null model's, from which Newton's steps would only creep down


@dataclass(frozen=True)
class Expansion:
    """The value, gradient and Hessian `matrix` at `theta`, in the coordinates of `origin`."""

    origin: Origin
    theta: Array
    value: float
    gradient: Array
    matrix: Array

    def at(self, theta: Array) -> tuple[float, Array]:
        """The quadratic's value and gradient."""
        away = theta - self.theta
        gradient = self.gradient - self.matrix @ away
        return self.value + float((self.gradient + gradient) @ away) / 2, gradient

    def about(self, origin: Origin) -> Self:
        """The quadratic in another origin's coordinates."""
        old = self.origin
        gap = old.shift - origin.shift
        unseen = old.table(self.matrix.diagonal()).max(axis=0) == 0
        gap[unseen[old.intercept :] & (abs(gap) <= rounding_of(old.shift))] = 0  # one constant
        move = Origin(old.layout, gap, old.level - origin.level)
        half = move.raw_gradient(self.matrix)
        return type(self)(
            origin,
            move.moved(self.theta),
            self.value,
            move.raw_gradient(self.gradient),
            move.raw_gradient(np.ascontiguousarray(half.T)),
        )

    def widened(self, places: Array, width: int) -> Self:
        """The quadratic with its columns at `places` among `width`; the others were zero."""
        arrays = self.theta, self.gradient, self.matrix
        (origin, theta), (_, gradient), (_, matrix) = (
            self.origin.widened(places, width, array) for array in arrays
        )
        return type(self)(origin, theta, self.value, gradient, matrix)

    def times(self, factor: float) -> Self:
        if factor == 1:
            return self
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
        if not self.origin.layout.shift_invariant:
            return self
        by_score = self.matrix.reshape(self.origin.layout.shape * 2)
        by_score = by_score - by_score.mean(axis=0, keepdims=True)
        by_score -= by_score.mean(axis=2, keepdims=True)
        return replace(self, matrix=by_score.reshape(self.matrix.shape))


def anchored(matrix: Array, origin: Origin, unidentified: Array | None) -> DenseHessian:
    """The matrix, plus a curvature of their own for a softmax's `unidentified` columns."""
    if unidentified is not None:
        shape = (len(matrix) // len(unidentified), len(unidentified))
        columns = unidentified.nonzero()[0]
        anchors = matrix.diagonal().reshape(shape).mean(axis=0)[columns] / shape[0]
        matrix = matrix.copy()
        matrix.reshape(shape * 2)[:, columns, :, columns] += anchors[:, None, None]
    return DenseHessian(matrix, column_rounding=origin.column_rounding(matrix.diagonal()))


class SumHessian(Hessian):
    """The rows' Hessian plus that of what was known. Its products need no matrix of the rows."""

    def __init__(self, of_rows: Hessian, known: Expansion, unidentified: Array | None) -> None:
        self.of_rows, self.known, self.unidentified = of_rows, known, unidentified

    def dense(self) -> DenseHessian:
        return anchored(
            self.of_rows.matrix + self.known.matrix, self.known.origin, self.unidentified
        )

    @cached_property
    def matrix(self) -> Array:
        return self.dense().matrix

    @cached_property
    def column_rounding(self) -> Array:  # type: ignore[override]
        return self.known.origin.column_rounding(self.diagonal)

    @cached_property
    def diagonal(self) -> Array:
        if self.formed or self.unidentified is not None:
            return self.matrix.diagonal().copy()
        return np.asarray(self.of_rows.diagonal + self.known.matrix.diagonal())

    def times(self, vector: Array) -> Array:
        if self.formed or self.unidentified is not None:
            return super().times(vector)
        return np.asarray(self.of_rows.times(vector) + self.known.matrix @ vector)


class SumPoint(Point):
    def __init__(self, inner: Point, known: Expansion) -> None:
        self.inner = inner
        self.known_value, gradient = known.at(inner.theta)
        value = inner.value + self.known_value
        super().__init__(inner.theta, value, lambda: inner.gradient + gradient)


class SumLogLikelihood(LogLikelihood):
    """The log-likelihood of the rows at hand, plus what was `known` before them."""

    def __init__(
        self, inner: LogLikelihood, known: Expansion, null: NullModel | None = None
    ) -> None:
        size = inner.size._replace(form="gram" if inner.quadratic else "summaries")
        if (
            size.form == "summaries"
            and inner.size.form == "rows"
            and sums_by_products(len(known.theta))
        ):
            size = size._replace(form="sum", sparse=False)
        super().__init__(inner.likelihood, size, inner.origin)
        self.self_concordant = inner.self_concordant
        self.nonpositive = inner.nonpositive
        self.value_error = inner.value_error
        self.inner = inner
        self.known = known.about(inner.origin)
        self._null = null

    @property
    def tally(self) -> tuple[Array, Array]:
        return self.inner.tally

    def under(self, likelihood: Family) -> Self:
        return type(self)(self.inner.under(likelihood), self.known)

    def over_rows(self, part: RowSum, point: Point | None = None) -> Array:
        assert isinstance(point, SumPoint | None)
        return self.inner.over_rows(part, point and point.inner)

    def start(self) -> Array:
        """Where the earlier rows left off, unless the mean of a new row explodes there."""
        if self.likelihood.positive and not -self._first.value < EXPLODED * self.null.loss:
            return self.inner.start()
        return self.known.theta

    @cached_property
    def null(self) -> NullModel:
        if self._null or self.quadratic:
            return self._null or self.inner.null
        if self.likelihood.support == "shares":  # the rows at hand may all be of one class
            return NullModel(np.zeros(self.layout.n_scores), -self._first.value)
        null = self.inner.null
        earlier = abs(self.known.value) * self.likelihood.nonpositive
        return null._replace(loss=null.loss + earlier, exists=True)

    @cached_property
    def _first(self) -> SumPoint:
        return SumPoint(self.inner.at(self.known.theta), self.known)

    def at(self, theta: Array) -> SumPoint:
        if np.array_equal(theta, self.known.theta):  # which saves a pass over remote rows
            return self._first
        return SumPoint(self.inner.at(theta), self.known)

    def line(self, point: Point, target: Array) -> Line:
        assert isinstance(point, SumPoint)
        line = self.inner.line(point.inner, target)
        return Line(lambda length: SumPoint(line.at(length), self.known), line.score_change)

    def hessian(self, point: Point, plan: Plan, unidentified: Array | None = None) -> Hessian:
        assert isinstance(point, SumPoint)
        of_rows = self.inner.hessian(point.inner, self.inner.plan.for_statistics())
        total = SumHessian(of_rows, self.known, unidentified)
        return total if self.size.form == "sum" else total.dense()

    def information_matrix(self, point: Point) -> Array:
        assert isinstance(point, SumPoint)
        return np.asarray(self.inner.information_matrix(point.inner) + self.known.matrix)
