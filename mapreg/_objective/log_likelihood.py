"""The log-likelihood as a function of the coefficients, wherever the data is kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from mapreg._caching import cached_property
from mapreg._likelihoods import Likelihood, RowHessians
from mapreg._likelihoods.checks import require_sound
from mapreg._linalg.factors import EPS, inverse_root
from mapreg._linalg.hessian import DenseHessian, Hessian, semidefinite
from mapreg._planner.costs import Size
from mapreg._planner.plan import Plan
from mapreg._typing import Array

CONSTANT = 1e-10  # a variance, over the mean square, that is only rounding

RowSum: TypeAlias = Callable[[Array, Array, Array | None], Array]  # of y, a score and the weights
RowRule: TypeAlias = Callable[[Array, Array], RowHessians]  # of y and the scores


class Origin(NamedTuple):
    """Where theta is measured from: the score is `level + theta[0] + (x - shift) @ theta[1:]`.

    Measuring from the middle of the data keeps large means out of every product.
    """

    intercept: bool
    shift: Array
    level: float = 0.0

    def runs(self, theta: Array) -> Array:
        """A copy of `theta` with one row for each score."""
        return np.array(theta, dtype=float).reshape(-1, len(self.shift) + self.intercept)

    def to_raw(self, theta: Array) -> Array:
        """Theta as coefficients of the user's X and y, with one row for each score."""
        raw = self.runs(theta)
        if self.intercept:
            raw[:, 0] += self.level - raw[:, 1:] @ self.shift
        return raw

    def from_raw(self, raw: Array) -> Array:
        theta = self.runs(raw)
        if self.intercept:
            theta[:, 0] += theta[:, 1:] @ self.shift - self.level
        return theta.ravel()

    def widened(self, places: Array, width: int, values: Array) -> tuple[Self, Array]:
        """The origin and `values`, with their columns at `places` among `width`.

        Each axis of `values` runs over theta. The new columns get zeros.
        """
        first = int(self.intercept)
        n_scores = len(values) // (len(places) + self.intercept)
        index = (
            np.append(np.arange(first), places + first)
            + (width + first) * np.arange(n_scores)[:, None]
        )
        shift = scattered(self.shift, places, width)
        return self._replace(shift=shift), scattered(
            values, index.ravel(), n_scores * (width + first)
        )

    def blur(self, diagonal: Array) -> Array:
        """The rounding of each stored column over its spread, from the diagonal of a Hessian."""
        runs = self.runs(diagonal)
        if self.intercept:
            runs[:, 1:] = runs[:, :1] * (self.shift * inverse_root(runs[:, 1:])) ** 2
            runs[:, 0] = 0
        return np.asarray(EPS * np.sqrt(1 + runs.ravel() * self.intercept))

    def _borders(self, hessian: Hessian) -> Array:
        """Each intercept's row of a Hessian, as far as its own score's coefficients go."""
        borders = np.zeros_like(self.runs(hessian.diagonal))
        for k, border in enumerate(borders):
            unit = np.zeros_like(borders)  # under a softmax, a contrast, which no anchor touches
            unit[:, 0] = (np.arange(len(unit)) == k) - (len(unit) > 1) / len(unit)
            border[:] = hessian.times(unit.ravel()).reshape(unit.shape)[k]
        return borders

    def raw_diagonal(self, hessian: Hessian) -> Array:
        """A Hessian's diagonal in the user's own coefficients, with a row for each score."""
        diagonal = self.runs(hessian.diagonal)
        if self.intercept:
            mass, sums = np.split(self._borders(hessian), [1], axis=1)
            diagonal[:, :1] = mass
            diagonal[:, 1:] += self.shift * (2 * sums + mass * self.shift)
        return np.asarray(diagonal.clip(0))

    def idle(self, hessian: Hessian) -> Array:
        """The columns that are zero in a Hessian's rows, or constant beside an intercept."""
        diagonal = self.runs(hessian.diagonal)
        idle = diagonal == 0
        if self.intercept:
            mass, sums = np.split(self._borders(hessian), [1], axis=1)
            idle[:, 1:] |= sums**2 >= (1 - CONSTANT) * mass * diagonal[:, 1:]
        return np.ravel(idle)

    def raw_gradient(self, gradient: Array) -> Array:
        raw = self.runs(gradient)
        if self.intercept:
            raw[:, 1:] += raw[:, :1] * self.shift
        return raw


class NullModel(NamedTuple):
    """The best fit that ignores X. Its loss is the scale against which rounding is judged."""

    score: Array
    loss: float  # the rows' weight stands in where the log-density has no natural zero
    exists: bool = True  # False if the intercept would be infinite; `score` is then zero
    ceiling: float = np.inf  # on the loss by which a fit is judged, lest it hide the lightest rows

    @classmethod
    def of(cls, likelihood: Likelihood, values: Array, mass: Array, intercept: bool) -> Self:
        """The null model of a tally of y: some `values`, and the `mass` of each."""
        score = np.zeros(likelihood._n_scores)
        best = likelihood._constant_score(values, mass) if intercept else score
        exists = bool(np.isfinite(best).all())
        scores = np.repeat((best if exists else score)[:, None], len(values), axis=1)
        if likelihood._nonpositive:
            loss = -likelihood._total(values, scores, mass)[0]
            loss, ceiling = likelihood._loss_scales(values, mass, loss)
            return cls(scores[:, 0], loss, exists, ceiling)
        require_sound(likelihood, values, scores[0])
        return cls(scores[:, 0], float(mass.sum()), exists)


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

    `theta` is flat: `shape[0]` runs, one for each score, of `shape[1]` coefficients, each led by
    the intercept if there is one. Under a softmax, `unanchored` marks the columns whose
    coefficients could all move together, prior and all.
    """

    def __init__(self, likelihood: Likelihood, size: Size, origin: Origin) -> None:
        self.likelihood, self.size, self.origin = likelihood, size, origin
        self.shape = (size.n_scores, size.n_columns)
        self.quadratic = likelihood._quadratic

    @property
    @abstractmethod
    def null(self) -> NullModel: ...

    @abstractmethod
    def at(self, theta: Array) -> Point: ...

    @abstractmethod
    def hessian(self, point: Point, plan: Plan, unanchored: Array | None = None) -> Hessian:
        """Minus the Hessian, from the likelihood's `curvature`. It steers the ascent."""

    def hessian_by(
        self, rule: RowRule, point: Point, plan: Plan, unanchored: Array | None
    ) -> Hessian:
        """Minus the Hessian, with `rule` for each row's curvature if the rows are at hand."""
        return self.hessian(point, plan, unanchored)

    def information(self, point: Point, unanchored: Array | None = None) -> Hessian:
        """Minus the Hessian, from the likelihood's `information`. It gives the statistics."""
        if self.likelihood._self_concordant:
            return self.hessian(point, self.plan.for_statistics(), unanchored)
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

    def under(self, likelihood: Likelihood) -> Self:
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
        theta = np.zeros(self.shape)
        if self.origin.intercept:
            theta[:, 0] = self.null.score
        return theta.ravel()

    def loss(self, value: float) -> float:
        """How far this value is from a perfect fit, or a stand-in of the same order."""
        return -value if self.likelihood._nonpositive else self.null.loss

    def line(self, point: Point, target: Array) -> Line:
        return Line(lambda length: self.at(between(point.theta, target, length)), 0.0)

    def restricted(self, point: Point, columns: Array) -> tuple["LogLikelihood", Point]:
        """The log-likelihood of these columns alone with the others held, and `point` in it."""
        raise NotImplementedError

    def of_columns(self, columns: Array) -> "LogLikelihood":
        """The log-likelihood of these columns alone, with the others at zero."""
        raise NotImplementedError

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


def scattered(values: Array, places: Array, size: int) -> Array:
    """Zeros, but for `values` at these places along every axis."""
    whole = np.zeros((size,) * values.ndim)
    whole[np.ix_(*[places] * values.ndim)] = values
    return whole
