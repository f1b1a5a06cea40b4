"""The log-likelihood of rows that are in memory."""

from collections.abc import Callable
from copy import copy
from itertools import chain

import numpy as np

from mapreg._caching import cached_property
from mapreg._likelihoods import Likelihood, RowHessians
from mapreg._likelihoods.checks import require_finite_rows
from mapreg._linalg.hessian import DenseHessian, Hessian, semidefinite
from mapreg._matrix.base import DesignMatrix, require_finite
from mapreg._objective.hessians.rows import RowsHessian, SparseGramHessian
from mapreg._objective.log_likelihood import (
    Line,
    LogLikelihood,
    NullModel,
    Origin,
    Point,
    RowRule,
    RowSum,
    between,
)
from mapreg._objective.quadratic import GramLogLikelihood
from mapreg._planner.costs import LIKELIHOOD_ENTRY
from mapreg._planner.plan import Plan, Rung
from mapreg._threads import Answer, count_threads, even_spans, side_by_side
from mapreg._typing import Array

CHUNK = 2**15  # scores at a time, so that the likelihood's temporaries stay in the cache
LEAST_CURVATURE = 1e-30  # of a row, over its slope; below this a step would overflow
UNDERFLOW = 745  # a score whose exponential is zero
SATURATED = 1e-6  # a row's slope, over a typical one's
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
        self.value, slopes = rows.value_and_slopes(score)
        self._slopes: Array | None = slopes

    def seen_from(self, rows: "RowsLogLikelihood", theta: Array, gradient: Array | None) -> Point:
        """A point with these scores in `rows`, whose other columns give them at this `theta`."""
        point = copy(self)
        point.rows = rows
        point.theta = theta
        vars(point).pop("gradient", None)
        if gradient is not None:
            point.gradient = gradient
        return point

    @cached_property
    def gradient(self) -> Array:
        """X' times the rows' slopes."""
        slopes = self.rows.value_and_slopes(self.score)[1] if self._slopes is None else self._slopes
        self._slopes = None
        gradient = self.rows.design.transpose_times(slopes)
        require_finite(gradient)
        if len(gradient) > 1:  # a softmax's sum to zero; their rounding would outpull a weak prior
            gradient -= gradient.sum(axis=0) / len(gradient)
        return gradient.ravel()


class RowsLogLikelihood(LogLikelihood):
    """sum(weights * log_density(y, offset + design @ theta)); y has had `level` taken from it."""

    def __init__(
        self,
        likelihood: Likelihood,
        design: DesignMatrix,
        y: Array,
        weights: Array | None,
        level: float = 0.0,
        offset: Array | None = None,
        null: NullModel | None = None,
    ) -> None:
        size = design.size._replace(n_scores=likelihood._n_scores, form="rows")
        super().__init__(likelihood, size, Origin(design.intercept, design.shift, level))
        self.design, self.weights, self.offset = design, weights, offset
        self.y = likelihood._observed(y, weights)
        self._null = null  # a part is told the whole's null model
        self.is_whole = null is None

    @property
    def in_one_piece(self) -> bool:
        return len(self.y) <= max(CHUNK // self.shape[0] // 4 * 3, 2048)

    def by_chunks(self, work: Callable[[slice], Answer]) -> list[Answer]:
        """`work` on each chunk of rows. Only the package's families are trusted on threads."""
        if self.in_one_piece:
            return [work(slice(None))]
        n_rows = len(self.y)
        n_scores = self.shape[0]
        cost = n_rows * n_scores * LIKELIHOOD_ENTRY * (not self.quadratic)
        count = count_threads(cost * self.likelihood._self_concordant)
        length = max(min(CHUNK // n_scores, n_rows // 4 // count + 1), CHUNK // 2 // n_scores, 512)

        def work_on_span(span: slice) -> list[Answer]:
            return [work(chunk) for chunk in self.design.spans(length, span)]

        return list(chain(*side_by_side(work_on_span, even_spans(n_rows, count))))

    def value_and_slopes(self, score: Array) -> tuple[float, Array]:
        """The log-likelihood at these scores, and each row's weighted gradient in its scores."""
        if self.in_one_piece:
            return self.likelihood._total(self.y, score, self.weights)
        slopes = np.empty_like(score)

        def evaluate(chunk: slice) -> float:
            weights = None if self.weights is None else self.weights[chunk]
            value, part = self.likelihood._total(self.y[chunk], score[:, chunk], weights)
            slopes[:, chunk] = part
            return value

        return sum(self.by_chunks(evaluate)), slopes

    @cached_property
    def tally(self) -> tuple[Array, Array]:
        return self.likelihood._tally(self.y, self.weights)

    @cached_property
    def null(self) -> NullModel:
        return self._null or NullModel.of(self.likelihood, *self.tally, self.design.intercept)

    def over_rows(self, part: RowSum, point: Point | None = None) -> Array:
        y, weights = self.y, self.weights
        score = np.zeros(len(y)) if point is None else self.scored(point).score[0]
        runs = self.design.spans(2 * CHUNK, slice(max(len(y), 1)))
        parts = (
            part(y[run], score[run], None if weights is None else weights[run]) for run in runs
        )
        return np.asarray(sum(parts))

    def require_finite_scores(self, point: Point) -> None:
        require_finite(self.scored(point).score)

    def _score(self, theta: Array) -> Array:
        runs = theta.reshape(self.shape)
        if np.count_nonzero(runs[:, self.design.intercept :]):
            return self.design.times(runs)
        return np.repeat(runs[:, :1], self.design.n_rows, axis=1)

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
        step = (target - point.theta).reshape(self.shape)
        if len(step) > 1:  # a softmax ignores what all the scores have in common
            step = step - step.mean(axis=0)
        change = self._score(step)

        def at(length: float) -> Point:
            score = point.score + (change if length == 1 else change * length)
            return RowsPoint(self, between(point.theta, target, length), score)

        return Line(at, 0.0 if self.quadratic else self._score_change(point.score, change))

    def _score_change(self, score: Array, change: Array) -> float:
        if not self.likelihood._self_concordant:  # its scores may be in any units, so measure it
            ends = [self.likelihood._row_hessians(self.y, s)[0] for s in (score, score + change)]
            before, after = np.log(np.nan_to_num(ends).clip(np.finfo(float).tiny))
            change = after - before
        counted: Array | bool = True if self.weights is None else self.weights > 0
        if self.likelihood._self_concordant and max(score.max(), -score.min()) > UNDERFLOW:
            # A row that has no curvature at either end, as with a fill value, may move freely.
            ends = [self.likelihood._row_hessians(self.y, s)[0] for s in (score, score + change)]
            counted &= np.any(ends, axis=(0, 1)) | (score * (score + change) < 0).any(axis=0)
        change = change if counted is True else change * counted
        return float(max(change.max(), -change.min()))

    def hessian(self, point: Point, plan: Plan, unanchored: Array | None = None) -> Hessian:
        if self.quadratic:
            constant = self._constant_hessian
            return constant.with_root() if plan.hessian is Rung.ROOT else constant
        return self.hessian_by(self.likelihood._row_hessians, point, plan, unanchored)

    def hessian_by(
        self, rule: RowRule, point: Point, plan: Plan, unanchored: Array | None
    ) -> Hessian:
        rows = self._by_row(self.scored(point).score, rule, "curvature")
        return self._hessian(rows, plan, unanchored)

    def information(self, point: Point, unanchored: Array | None = None) -> Hessian:
        if self.likelihood._self_concordant:
            return super().information(point, unanchored)
        rows = self._by_row(
            self.scored(point).score, self.likelihood._row_information, "information"
        )
        if rows.diagonal.min() >= 0:
            return self._hessian(rows, self.plan.for_statistics(), unanchored)
        return DenseHessian(semidefinite(self._signed_gram(rows.diagonal[0])))

    def information_matrix(self, point: Point) -> Array:
        if self.likelihood._self_concordant:
            return super().information_matrix(point)
        rows = self._by_row(
            self.scored(point).score, self.likelihood._row_information, "information"
        )
        return self._signed_gram(rows.diagonal[0])

    def _signed_gram(self, weights: Array) -> Array:
        gram = self.design.gram(weights.clip(0))
        return gram - self.design.gram((-weights).clip(0)) if weights.min() < 0 else gram

    @cached_property
    def _constant_hessian(self) -> RowsHessian:
        rows = None if self.weights is None else RowHessians(self.weights[None])
        if (
            self.is_whole
            and self.plan.sparse_gram
            and (gram := self.design.sparse_gram(self.weights))
        ):
            return SparseGramHessian(self.design, rows, gram)
        return RowsHessian(self.design, rows)

    def _hessian(self, rows: RowHessians, plan: Plan, unanchored: Array | None) -> RowsHessian:
        has_root = plan.hessian is Rung.ROOT
        return RowsHessian(self.design, rows, unanchored, has_root)

    def _by_row(self, scores: Array, second: RowRule, method: str) -> RowHessians:
        """Each row's weighted second derivatives, from the likelihood's `method`."""
        diagonal = np.empty_like(scores)
        exact = self.likelihood._self_concordant
        coupling = np.empty_like(scores) if len(diagonal) > 1 else None

        def fill(chunk: slice) -> None:
            y = self.y[chunk]
            score = scores[:, chunk]
            weights = 1.0 if self.weights is None else self.weights[chunk]
            curvature, row_coupling = second(y, score)
            if not (exact and curvature.max() < np.inf):  # a row without weight may overflow freely
                curvature = np.where(weights, curvature, 0)
            if not exact:
                require_finite_rows(self.likelihood, method, curvature[0], y, score[0])
            if method == "curvature" and curvature.min() < LEAST_CURVATURE:
                slope = abs(self.likelihood._total(y, score, None)[1])
                # Where there is none, as in Huber's tails, a share of the squared slope stands in.
                floor = LEAST_CURVATURE * slope if exact else np.nan_to_num(1e-6 * slope**2)
                vanished = curvature < LEAST_CURVATURE
                curvature = np.where(vanished, np.maximum(curvature, floor), curvature)
                curvature = np.where(weights, curvature, 0)
            np.multiply(curvature, weights, out=diagonal[:, chunk])
            if coupling is not None and row_coupling is not None:
                coupling[:, chunk] = row_coupling * weights**0.5

        self.by_chunks(fill)
        return RowHessians(diagonal, coupling)

    def restricted(self, point: Point, columns: Array) -> tuple[LogLikelihood, Point]:
        runs = point.theta.reshape(self.shape)
        kept = runs[:, columns]
        if np.count_nonzero(runs) > np.count_nonzero(kept):
            design = self.design.with_columns(columns)
            point = self.scored(point)
            part: LogLikelihood = self._part(design, point.score - design.times(kept))
        else:
            part = self.of_columns(columns)
        if not (isinstance(part, RowsLogLikelihood) and isinstance(point, RowsPoint)):
            return part, part.at(kept.ravel())
        gradient = point.gradient.reshape(self.shape)[:, columns].ravel()
        return part, point.seen_from(part, kept.ravel(), gradient)

    def of_columns(self, columns: Array) -> LogLikelihood:
        if self.quadratic and isinstance(self._constant_hessian, SparseGramHessian):
            gram = self._constant_hessian.restricted(columns)
            zero = self._at_zero
            origin = self.origin._replace(
                shift=self.origin.shift[columns[self.origin.intercept :] - self.origin.intercept]
            )
            return GramLogLikelihood(
                self.likelihood, gram, zero.gradient[columns], -zero.value, origin
            )
        return self._part(self.design.with_columns(columns), self.offset)

    @cached_property
    def _at_zero(self) -> Point:
        point = self.at(np.zeros(self.shape[1]))
        return Point(point.theta, point.value, point.gradient.view)

    def _part(self, design: DesignMatrix, offset: Array | None) -> "RowsLogLikelihood":
        return type(self)(self.likelihood, design, self.y, self.weights, 0, offset, self.null)

    def extended(self, restricted: Point, theta: Array) -> Point:
        if isinstance(restricted, RowsPoint):
            return restricted.seen_from(self, theta, None)
        gradient = self._at_zero.gradient - self._constant_hessian.times(theta)
        return Point(theta, restricted.value, gradient.view)

    def unsaturated(self, point: Point, negligible: float = 0.0) -> LogLikelihood | None:
        if self.quadratic:
            return None
        slopes = abs(self.likelihood._total(self.y, self.scored(point).score, None)[1]).max(axis=0)
        weights = np.ones(len(slopes)) if self.weights is None else self.weights
        slopes = np.where(weights > 0, slopes, 0)
        typical = 1 if self.likelihood._logit_link else np.average(slopes, weights=weights)
        kept = weights * (slopes > max(SATURATED * typical, negligible / weights.mean()))
        if np.array_equal(kept, weights):
            return None
        return RowsLogLikelihood(
            self.likelihood, self.design, self.y, kept, offset=self.offset, null=self.null
        )

    @cached_property
    def light_spread(self) -> Array | None:
        weights = self.weights
        if self.quadratic or weights is None:
            return None
        light = (weights > 0) & (weights < LIGHT * weights.max())
        if not light.any():
            return None
        return np.asarray(np.sqrt(self.design.squares(light[None] / np.count_nonzero(light))))

    def subsample(self, n_rows: int) -> LogLikelihood:
        """Each class gets a like share, so that a rare one is not missed.

        Nor is a rare column, whose rows are drawn by their leverage (Ma, Mahoney and Yu 2015).
        """
        strata = self.likelihood._strata(self.y)
        mass = np.bincount(strata, self.weights)
        chance = (n_rows / np.count_nonzero(mass) / np.where(mass > 0, mass, 1))[strata]
        by_leverage = PER_COLUMN * len(chance) / mass.sum() * self.design.rough_leverage()
        np.maximum(chance, by_leverage, out=chance)
        if self.weights is not None:
            chance *= self.weights
        draws = np.random.default_rng(0).random(len(chance), dtype=np.float32)
        rows = np.flatnonzero(draws < chance)
        weights = (1 if self.weights is None else self.weights[rows]) / np.minimum(chance[rows], 1)
        design = self.design.with_rows(rows)
        return RowsLogLikelihood(self.likelihood, design, self.y[rows], weights, null=self.null)
