"""The log-likelihood of rows that are in memory."""

from collections.abc import Callable
from itertools import chain

import numpy as np

from mapreg._caching import cached_property
from mapreg._likelihoods import Family, Response
from mapreg._likelihoods.curvature import Curvature, Diagonal, Operator, RowCurvature, Softmax
from mapreg._likelihoods.density import require_finite_curvature
from mapreg._linalg.hessian import DenseHessian, Hessian, semidefinite
from mapreg._matrix.base import DesignMatrix, require_finite
from mapreg._objective.hessians.general import GeneralHessian
from mapreg._objective.hessians.rows import RowsHessian, SparseGramHessian
from mapreg._objective.hessians.softmax import SoftmaxHessian
from mapreg._objective.log_likelihood import (
    Line,
    LogLikelihood,
    NullModel,
    Point,
    RowRule,
    RowSum,
    between,
)
from mapreg._objective.origin import Origin
from mapreg._objective.quadratic import GramLogLikelihood
from mapreg._planner.costs import LIKELIHOOD_ENTRY
from mapreg._planner.plan import HessianForm, Plan
from mapreg._terms.layout import Layout
from mapreg._threads import Answer, count_threads, even_spans, side_by_side
from mapreg._typing import Array

CHUNK = 2**15  # scores at a time, so that the likelihood's temporaries stay in the cache
LEAST_CURVATURE = 1e-30  # of a row, over its gradient; below this a step would overflow
UNDERFLOW = 745  # a score whose exponential is zero
SATURATED = 1e-6  # a row's gradient, over a typical one's
LIGHT = 1e-6  # a row's weight, over the greatest
PER_COLUMN = 100  # the rows that a subsample should have of each column


class RowsPoint(Point):
    """A point that remembers its scores, so that a line search needs no pass over X."""

    def __init__(self, rows: "RowsLogLikelihood", theta: Array, score: Array) -> None:
        self.rows = rows
        self.theta = theta
        self.score = score
        # Each row's weighted gradient in its scores comes free with the value. It is as large as
        # the scores, so it is kept only until `gradient` has used it.
        self.value, row_gradients = rows.value_and_row_gradients(score)
        self._row_gradients: Array | None = row_gradients

    def seen_from(self, rows: "RowsLogLikelihood", theta: Array, gradient: Array | None) -> Point:
        """A point with these scores in `rows`, whose other columns give them at this `theta`."""
        point = object.__new__(RowsPoint)
        vars(point).update(vars(self), rows=rows, theta=theta)
        vars(point).pop("gradient", None)
        if gradient is not None:
            point.gradient = gradient
        return point

    @cached_property
    def gradient(self) -> Array:
        """X' times the rows' gradients."""
        row_gradients = (
            self.rows.value_and_row_gradients(self.score)[1]
            if self._row_gradients is None
            else self._row_gradients
        )
        self._row_gradients = None
        gradient = self.rows.design.transpose_times(row_gradients)
        require_finite(gradient)
        if (
            self.rows.layout.shift_invariant
        ):  # they sum to zero; rounding would outpull a weak prior
            gradient -= gradient.sum(axis=0) / len(gradient)
        return self.rows.layout.flat(gradient)


class RowsLogLikelihood(LogLikelihood):
    """The likelihood's value at the scores offset + design @ theta. `level` is taken from y."""

    def __init__(
        self,
        likelihood: Family,
        design: DesignMatrix,
        response: Response,
        level: float = 0.0,
        offset: Array | None = None,
        null: NullModel | None = None,
        layout: Layout | None = None,
    ) -> None:
        layout = layout or likelihood.layout(design.intercept, len(design.shift))
        size = design.size._replace(form="rows").under(layout, likelihood.sum_over_rows)
        super().__init__(likelihood, size, Origin(layout, design.shift, level))
        self.design = design
        self.response = response
        self.y = response.y
        self.weights = response.weights
        self.offset = offset
        self._null = null  # a part is told the whole's null model
        self.is_whole = null is None

    @property
    def in_one_piece(self) -> bool:
        few = len(self.y) <= max(CHUNK // self.layout.n_scores // 4 * 3, 2048)
        return few or not self.likelihood.sum_over_rows

    def by_chunks(self, work: Callable[[slice], Answer]) -> list[Answer]:
        """`work` on each chunk of rows. Only the package's families are trusted on threads."""
        n_rows = len(self.y)
        n_scores = self.layout.n_scores
        cost = n_rows * n_scores * LIKELIHOOD_ENTRY * (not self.quadratic)
        count = count_threads(cost * self.likelihood.self_concordant)
        length = max(min(CHUNK // n_scores, n_rows // 4 // count + 1), CHUNK // 2 // n_scores, 512)

        def work_on_span(span: slice) -> list[Answer]:
            return [work(chunk) for chunk in self.design.spans(length, span)]

        return list(chain(*side_by_side(work_on_span, even_spans(n_rows, count))))

    def value_and_row_gradients(self, score: Array) -> tuple[float, Array]:
        """The log-likelihood at these scores, and each row's weighted gradient in its scores."""
        if self.in_one_piece:
            return self.likelihood.value_and_gradient(self.response, score)
        row_gradients = np.empty_like(score)

        def evaluate(chunk: slice) -> float:
            value, part = self.likelihood.value_and_gradient(self.response[chunk], score[:, chunk])
            row_gradients[:, chunk] = part
            return value

        return sum(self.by_chunks(evaluate)), row_gradients

    @cached_property
    def tally(self) -> tuple[Array, Array]:
        return self.likelihood.tally(self.y, self.weights)

    @cached_property
    def null(self) -> NullModel:
        return self._null or NullModel.of(self.likelihood, *self.tally, self.design.intercept)

    def over_rows(self, part: RowSum, point: Point | None = None) -> Array:
        shape = self.layout.n_scores, len(self.y)
        scores = np.zeros(shape) if point is None else self.scored(point).score
        if self.in_one_piece:
            return part(self.response, scores)
        runs = self.design.spans(2 * CHUNK)
        return np.asarray(sum(part(self.response[run], scores[:, run]) for run in runs))

    def require_finite_scores(self, point: Point) -> None:
        require_finite(self.scored(point).score)

    def _score(self, theta: Array) -> Array:
        table = self.layout.table(theta)
        if np.count_nonzero(table[:, self.design.intercept :]):
            return self.design.times(table)
        return np.repeat(table[:, :1], self.design.n_rows, axis=1)

    def scores(self, theta: Array) -> Array:
        score = self._score(theta)
        if self.offset is not None:
            score += self.offset
        return score

    def at(self, theta: Array) -> Point:
        return RowsPoint(self, theta, self.scores(theta))

    def scored(self, point: Point) -> RowsPoint:
        """A point may have been found without its scores."""
        if isinstance(point, RowsPoint):
            return point
        return RowsPoint(self, point.theta, self.scores(point.theta))

    def line(self, point: Point, target: Array) -> Line:
        point = self.scored(point)
        step = target - point.theta
        if self.layout.shift_invariant:  # what all the scores have in common is ignored
            table = self.layout.table(step)
            step = self.layout.flat(table - table.mean(axis=0))
        change = self._score(step)

        def at(length: float) -> Point:
            score = point.score + (change if length == 1 else change * length)
            return RowsPoint(self, between(point.theta, target, length), score)

        return Line(at, 0.0 if self.quadratic else self._score_change(point.score, change))

    def _score_change(self, score: Array, change: Array) -> float:
        def curvatures_at_ends() -> list[Array]:
            ends = score, score + change
            return [self.likelihood.row_curvature(self.response, end).diagonal for end in ends]

        counted: Array | bool = True if self.weights is None else self.weights > 0
        pace = self.likelihood.pace(score)
        if pace is None:  # its scores may be in any units, so measure it
            before, after = np.log(np.nan_to_num(curvatures_at_ends()).clip(np.finfo(float).tiny))
            change = after - before
        elif max(score.max(), -score.min()) > UNDERFLOW:
            # A row that has no curvature at either end, as with a fill value, may move freely.
            crosses_zero = (score * (score + change) < 0).any(axis=0)
            counted &= np.any(curvatures_at_ends(), axis=(0, 1)) | crosses_zero
        change = change if counted is True else change * counted
        largest = np.maximum(change.max(axis=1), -change.min(axis=1))
        return float((largest * (1 if pace is None else pace)).max())

    def hessian(self, point: Point, plan: Plan, unidentified: Array | None = None) -> Hessian:
        if self.quadratic:
            constant = self._constant_hessian
            return constant.with_root() if plan.hessian is HessianForm.ROOT else constant
        if self.likelihood.mixture and plan.factorises:
            # Far from the mode a negative eigenvalue is reversed, which keeps the step uphill.
            return DenseHessian(semidefinite(self.information_matrix(point), reverse=True))
        return self.hessian_by(self.likelihood.row_curvature, point, plan, unidentified)

    def hessian_by(
        self, rule: RowRule, point: Point, plan: Plan, unidentified: Array | None
    ) -> Hessian:
        return self._hessian(self._curvature(point, rule, "curvature"), plan, unidentified)

    def information(self, point: Point, unidentified: Array | None = None) -> Hessian:
        if self.likelihood.self_concordant:
            return super().information(point, unidentified)
        curvature = self._curvature(point, self.likelihood.row_information, "information")
        if isinstance(curvature, Diagonal) and curvature.diagonal.min() >= 0:
            return self._hessian(curvature, self.plan.for_statistics(), unidentified)
        return DenseHessian(
            semidefinite(GeneralHessian(self.design, self.layout, curvature).matrix)
        )

    def information_matrix(self, point: Point) -> Array:
        if self.likelihood.self_concordant:
            return super().information_matrix(point)
        curvature = self._curvature(point, self.likelihood.row_information, "information")
        return GeneralHessian(self.design, self.layout, curvature).matrix

    @cached_property
    def _constant_hessian(self) -> RowsHessian:
        if self.is_whole and self.plan.sparse_gram:
            return SparseGramHessian(self.design, self.weights)
        return RowsHessian(self.design, self.weights)

    def _hessian(self, curvature: Curvature, plan: Plan, unidentified: Array | None) -> Hessian:
        has_root = plan.hessian is HessianForm.ROOT
        if isinstance(curvature, Softmax):
            return SoftmaxHessian(self.design, curvature, unidentified, has_root)
        if isinstance(curvature, Diagonal) and self.layout.is_glm:
            return RowsHessian(self.design, curvature.diagonal[0], has_root)
        return GeneralHessian(self.design, self.layout, curvature)

    def _curvature(self, point: Point, rule: RowRule, method: str) -> Curvature:
        """The weighted second derivatives by a `rule`, which stands for a user's `method`."""
        scores = self.scored(point).score

        def of_rows(rows: slice) -> RowCurvature:
            return _weighted(self.likelihood, rule, method, self.response[rows], scores[:, rows])

        if not self.likelihood.sum_over_rows:
            return rule(self.response, scores)
        if self.in_one_piece:
            return of_rows(slice(None))
        first = of_rows(slice(1))
        whole = type(first)(*(np.empty((len(part), len(self.y))) for part in first))

        def fill(chunk: slice) -> None:
            for into, part in zip(whole, of_rows(chunk), strict=True):
                into[:, chunk] = part

        self.by_chunks(fill)
        return whole

    def restricted(self, point: Point, columns: Array) -> tuple[LogLikelihood, Point]:
        table = self.layout.table(point.theta)
        kept = table[:, columns]
        if np.count_nonzero(table) > np.count_nonzero(kept):
            design = self.design.with_columns(columns)
            point = self.scored(point)
            part: LogLikelihood = self._part(columns, design, point.score - design.times(kept))
        else:
            part = self.of_columns(columns)
        theta = part.layout.flat(kept)
        if not (isinstance(part, RowsLogLikelihood) and isinstance(point, RowsPoint)):
            return part, part.at(theta)
        gradient = part.layout.flat(self.layout.table(point.gradient)[:, columns])
        return part, point.seen_from(part, theta, gradient)

    def of_columns(self, columns: Array) -> LogLikelihood:
        return self._part(columns, self.design.with_columns(columns), self.offset)

    def summarised(self) -> LogLikelihood:
        return self._by_sparse_gram or self

    @cached_property
    def _by_sparse_gram(self) -> LogLikelihood | None:
        if not (self.quadratic and isinstance(self._constant_hessian, SparseGramHessian)):
            return None
        if (gram := self._constant_hessian.gram) is None:
            return None
        zero = self.at(np.zeros(self.layout.size))
        return GramLogLikelihood(self.likelihood, gram, zero.gradient, -zero.value, self.origin)

    def _part(
        self, columns: Array, design: DesignMatrix, offset: Array | None
    ) -> "RowsLogLikelihood":
        layout = self.layout.of_columns(columns)
        return type(self)(self.likelihood, design, self.response, 0, offset, self.null, layout)

    def narrowed(self, point: Point, places: Array) -> Point:
        if not isinstance(point, RowsPoint):
            return super().narrowed(point, places)
        return point.seen_from(self, point.theta[places], point.gradient[places])

    def extended(self, restricted: Point, theta: Array) -> Point:
        if isinstance(restricted, RowsPoint):
            return restricted.seen_from(self, theta, None)
        return self.at(theta)

    def unsaturated(self, point: Point, negligible: float = 0.0) -> LogLikelihood | None:
        if self.quadratic:
            return None
        weights = self.response.mass
        row_gradients = self.likelihood.value_and_gradient(self.response, self.scored(point).score)
        row_gradients = abs(row_gradients[1]).max(axis=0) / np.where(weights > 0, weights, np.inf)
        typical = (
            1 if self.likelihood.support == "shares" else np.average(row_gradients, weights=weights)
        )
        pace = self.likelihood.pace(self.scored(point).score)
        negligible *= 1 if pace is None else np.max(pace)
        kept = weights * (row_gradients > max(SATURATED * typical, negligible / weights.mean()))
        is_idle = (
            not self.likelihood.sum_over_rows
            and np.isinf(self.likelihood.start(self.y, kept)).any()
        )
        if is_idle or np.array_equal(kept, weights):
            return None
        return self.reweighted(kept)

    def reweighted(self, weights: Array) -> "RowsLogLikelihood":
        return self._with_rows(self.design, self.response.reweighted(weights), self.offset)

    def _with_rows(
        self, design: DesignMatrix, response: Response, offset: Array | None = None
    ) -> "RowsLogLikelihood":
        return type(self)(self.likelihood, design, response, 0, offset, self.null, self.layout)

    @cached_property
    def light_spread(self) -> Array | None:
        weights = self.weights
        if self.quadratic or weights is None:
            return None
        light = (weights > 0) & (weights < LIGHT * weights.max())
        if not light.any():
            return None
        return np.asarray(np.sqrt(self.design.squares(light[None] / np.count_nonzero(light))))

    def subsample(self, n_rows: int) -> LogLikelihood | None:
        """Each class gets a like share, so that a rare one is not missed.

        Nor is a rare column, whose rows are drawn by their leverage (Ma, Mahoney and Yu 2015).
        """
        if not self.likelihood.sum_over_rows:
            return None
        strata = self.likelihood.strata(self.y)
        mass = np.bincount(strata, self.weights)
        chance = (n_rows / np.count_nonzero(mass) / np.where(mass > 0, mass, 1))[strata]
        by_leverage = PER_COLUMN * len(chance) / mass.sum() * self.design.rough_leverage()
        np.maximum(chance, by_leverage, out=chance)
        if self.weights is not None:
            chance *= self.weights
        draws = np.random.default_rng(0).random(len(chance), dtype=np.float32)
        rows = np.flatnonzero(draws < chance)
        weights = (1 if self.weights is None else self.weights[rows]) / np.minimum(chance[rows], 1)
        return self._with_rows(self.design.with_rows(rows), self.response[rows].reweighted(weights))


def _weighted(
    likelihood: Family, rule: RowRule, method: str, response: Response, scores: Array
) -> RowCurvature:
    """The rows' curvature times their weights, checked, and kept from vanishing if it steers."""
    curvature = rule(response, scores)
    assert not isinstance(curvature, Operator)
    diagonal = curvature.diagonal
    weights = 1.0 if response.weights is None else response.weights
    exact = likelihood.self_concordant
    if not (exact and diagonal.max() < np.inf):  # a row without weight may overflow freely
        diagonal = np.where(weights, diagonal, 0)
    if not exact:
        require_finite_curvature(likelihood, method, diagonal, response.y, scores)
    # A free parameter may have no part in a row, as a threshold has none in most.
    if method == "curvature" and diagonal[: likelihood.n_linear].min() < LEAST_CURVATURE:
        gradient = abs(likelihood.value_and_gradient(response.reweighted(None), scores)[1])
        # Where there is none, as in Huber's tails, a share of the squared gradient stands in.
        floor = LEAST_CURVATURE * gradient if exact else np.nan_to_num(1e-6 * gradient**2)
        diagonal = np.where(diagonal < LEAST_CURVATURE, np.maximum(diagonal, floor), diagonal)
        diagonal = np.where(weights, diagonal, 0)
    curvature = curvature._replace(diagonal=diagonal)
    return curvature if response.weights is None else curvature.weighted(response.weights)
