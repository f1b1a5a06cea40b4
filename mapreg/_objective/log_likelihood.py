"""The log-likelihood as a function of the coefficients, wherever the data is kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from mapreg._caching import cached_property
from mapreg._likelihoods import Family, Response
from mapreg._likelihoods.curvature import Curvature
from mapreg._linalg.hessian import DenseHessian, Hessian, semidefinite
from mapreg._objective.origin import Origin
from mapreg._planner.costs import Size
from mapreg._planner.plan import Plan
from mapreg._typing import Array

RowSum: TypeAlias = Callable[[Response, Array], Array]  # of some rows and their scores
RowRule: TypeAlias = Callable[[Response, Array], Curvature]


class NullModel(NamedTuple):
    """The best fit that ignores X. Its loss is the scale against which rounding is judged."""

    score: Array
    loss: float  # the rows' weight stands in where the log-density has no natural zero
    exists: bool = True  # False if the intercept would be infinite; `score` is then zero
    ceiling: float = np.inf  # on the loss by which a fit is judged, lest it hide the lightest rows

    @classmethod
    def of(cls, likelihood: Family, values: Array, mass: Array, intercept: bool) -> Self:
        """The null model of a tally of y: some `values`, and the `mass` of each."""
        score = np.zeros(likelihood.n_scores)
        best = likelihood.start(values, mass) if intercept else score
        exists = bool(np.isfinite(best).all())
        scores = np.repeat((best if exists else score)[:, None], len(values), axis=1)
        loss, ceiling = likelihood.null_loss(values, mass, scores)
        return cls(scores[:, 0], loss, exists, ceiling)


class Point:
    """The log-likelihood at `theta`. The gradient costs a pass, so it waits until it is needed."""

    def __init__(self, theta: Array, value: float, gradient: Callable[[], Array]) -> None:
        self.theta, self.value, self._gradient = theta, value, gradient

    @cached_property
    def gradient(self) -> Array:
        return self._gradient()


class Line(NamedTuple):
    """The points from one `theta` (length 0) towards a target (length 1).

    `score_change` is the largest change of a score on the way, in units over which a row's
    curvature changes by a factor of at most e. It is zero where the curvature is constant.
    """

    at: Callable[[float], Point]
    score_change: float


class LogLikelihood(ABC):
    """The value, gradient and Hessian of a log-likelihood at theta. It never changes.

    `theta` is flat, as its `layout` says. Where only differences between the scores matter,
    `unidentified` marks the columns whose coefficients could all move together, prior and all.
    """

    value_error = 0.0  # beyond rounding, as that of a numerical integral
    has_mode = False  # whatever the rows, and under any prior

    def __init__(self, likelihood: Family, size: Size, origin: Origin) -> None:
        self.likelihood, self.size, self.origin = likelihood, size, origin
        self.layout = origin.layout
        self.quadratic = likelihood.quadratic
        self.self_concordant = likelihood.self_concordant
        self.nonpositive = likelihood.nonpositive

    @property
    @abstractmethod
    def null(self) -> NullModel: ...

    @abstractmethod
    def at(self, theta: Array) -> Point: ...

    @abstractmethod
    def hessian(self, point: Point, plan: Plan, unidentified: Array | None = None) -> Hessian:
        """Minus the Hessian, from the likelihood's `curvature`. It steers the ascent."""

    def hessian_by(
        self, rule: RowRule, point: Point, plan: Plan, unidentified: Array | None
    ) -> Hessian:
        """Minus the Hessian, with `rule` for each row's curvature if the rows are at hand."""
        return self.hessian(point, plan, unidentified)

    def information(self, point: Point, unidentified: Array | None = None) -> Hessian:
        """Minus the Hessian, from the likelihood's `information`. It gives the statistics."""
        if self.self_concordant:
            return self.hessian(point, self.plan.for_statistics(), unidentified)
        return DenseHessian(semidefinite(self.information_matrix(point)))

    def information_matrix(self, point: Point) -> Array:
        """The sum of the rows' information as a matrix, which need not be semi-definite."""
        return self.hessian(point, self.plan.for_statistics()).matrix

    @cached_property
    def plan(self) -> Plan:
        """The plan under a smooth prior."""
        return Plan.of(self.size, self.quadratic)

    @property
    def tally(self) -> tuple[Array, Array]:
        """A few values of y, and their weights, that stand for the rows when X is ignored."""
        raise NotImplementedError

    def under(self, likelihood: Family) -> Self:
        """The log-likelihood of these rows under another value of the family's parameter."""
        twin = copy(self)
        twin.likelihood = likelihood
        vars(twin).pop("null", None)
        return twin

    def over_rows(self, part: RowSum, point: Point | None = None) -> Array:
        """The total of `part` over the rows at hand, each with its score at a point, or zero."""
        raise NotImplementedError

    def require_finite_scores(self, point: Point) -> None:  # noqa: B027
        """Tell a NaN in X from an overflow of the likelihood."""

    def start(self) -> Array:
        table = np.zeros(self.layout.shape)
        if self.layout.intercept:
            table[:, 0] = self.null.score
        return self.layout.flat(table)

    def loss(self, value: float) -> float:
        """How far this value is from a perfect fit, or a stand-in of the same order."""
        return -value if self.nonpositive else self.null.loss

    def line(self, point: Point, target: Array) -> Line:
        return Line(lambda length: self.at(between(point.theta, target, length)), 0.0)

    def restricted(self, point: Point, columns: Array) -> tuple["LogLikelihood", Point]:
        """The log-likelihood of these columns alone with the others held, and `point` in it."""
        raise NotImplementedError

    def of_columns(self, columns: Array) -> "LogLikelihood":
        """The log-likelihood of these columns alone, with the others at zero."""
        raise NotImplementedError

    def summarised(self) -> "LogLikelihood":
        """The same function from a sparse Gram matrix if it has one, which needs no rows."""
        return self

    def narrowed(self, point: Point, places: Array) -> Point:
        """Here, a `point` of more columns whose coefficients are zero but at these `places`."""
        return Point(point.theta[places], point.value, lambda: point.gradient[places])

    def extended(self, restricted: Point, theta: Array) -> Point:
        """The point at `theta`, which a restricted log-likelihood has just evaluated."""
        return self.at(theta)

    def unsaturated(self, point: Point, negligible: float = 0.0) -> "LogLikelihood | None":
        """The log-likelihood without the rows that are fitted all but perfectly; None if none is.

        A row is also left out if its slope, at the rows' mean weight, is `negligible`.
        """
        return None

    @cached_property
    def light_spread(self) -> Array | None:
        """Each column's spread on the rows that are too light to show in the loss, if any."""
        return None

    def subsample(self, n_rows: int) -> "LogLikelihood | None":
        """About this many rows, weighted to stand for all, if they can be had."""
        return None


def between(start: Array, target: Array, length: float) -> Array:
    """A point on the line, which at length 1 has the target's zeros and bounds exactly."""
    return target if length == 1 else start + length * (target - start)
