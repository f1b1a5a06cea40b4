"""The log-likelihood of rows that are in memory."""

from collections.abc import Callable
from copy import copy
from functools import cached_property

import numpy as np

from mapreg._likelihoods import Likelihood, RowCurvature
from mapreg._linalg import cost
from mapreg._linalg.hessian import Hessian
from mapreg._matrix.base import DesignMatrix, require_finite
from mapreg._objective.log_likelihood import MANY, Line, LogLikelihood, Origin, Point, between
from mapreg._objective.rows_hessian import RowsHessian
from mapreg._typing import Array

CHUNK = 2**13  # scores at a time, so that the likelihood's temporaries stay in the cache
SAMPLE_ROWS = 200  # for each coefficient; the sample's curvature is then within about 15%
MOST_SAMPLED = 1500  # coefficients, beyond which even a sample's curvature is dear to factor
LEAST = 1e-30  # a row's curvature, below which a step would overflow
STALE = 0.02  # the drift in any score, and so the relative change in curvature, that is let pass


class RowsPoint(Point):
    """A point that remembers its scores, so that a line search needs no pass over X."""

    overshot = False  # whether the step that led here had to be cut to a fraction

    def __init__(
        self, term: "RowsLogLikelihood", theta: Array, score: Array, drift: float = np.inf
    ) -> None:
        self.score, self.drift = score, drift  # drift: since the curvature was last computed
        self.residual, value = np.empty_like(score), 0.0
        for rows in term.chunks:
            weights = None if term.weights is None else term.weights[rows]
            part, slopes = term.likelihood.total(term.y[rows], score[:, rows], weights)
            self.residual[:, rows], value = slopes, value + part
        self.theta, self.value, self.design = theta, value, term.design

    def seen_from(
        self, term: "RowsLogLikelihood", theta: Array, gradient: Array | None
    ) -> "RowsPoint":
        """The same scores as a point of a term with other columns, where they have this `theta`."""
        if gradient is None and "gradient" in vars(self):  # the residuals are gone
            point = RowsPoint(term, theta, self.score)
            point.overshot = self.overshot
            return point
        point = copy(self)
        point.theta, point.design, point.drift = theta, term.design, np.inf
        if gradient is not None:
            point.gradient = gradient
        return point

    @cached_property
    def gradient(self) -> Array:
        gradient = self.design.transpose_times(self.residual)
        require_finite(gradient)
        del self.residual
        if len(gradient) > 1:  # a softmax's sum to zero; their rounding would outpull a weak prior
            gradient -= gradient.mean(axis=0)
        return gradient.ravel()


class RowsLogLikelihood(LogLikelihood):
    """A design, a likelihood, targets and weights."""

    def __init__(
        self,
        design: DesignMatrix,
        likelihood: Likelihood,
        y: Array,
        weights: Array | None,
        level: float = 0.0,
        unanchored: Array | None = None,
    ) -> None:
        self.design, self.likelihood, self.y, self.weights = design, likelihood, y, weights
        self.shape = likelihood.n_scores, design.n_columns
        self.origin = Origin(design.intercept, design.shift, level)
        self.quadratic = likelihood.quadratic
        self.narrows = design.n_columns > MANY
        per_column = max(design.X.size / max(design.X.shape[1], 1), 32)  # stored entries
        self.idle_columns = int(design.n_rows / per_column)
        self.unanchored, self.n_rows = unanchored, design.n_rows
        self.held: Array | None = None  # the part of the score that is not this design's
        length = max(min(CHUNK // likelihood.n_scores, len(y) // 8), 2048)
        self.chunks = [slice(start, start + length) for start in range(0, len(y), length)]
        self._curvature: RowsHessian | None = None

    def start(self) -> Array:
        theta = np.zeros(self.shape)
        if self.design.intercept:
            theta[:, 0] = self._constant_score
        return theta.ravel()

    @cached_property
    def _constant_score(self) -> Array:
        return self.likelihood.constant_score(self.y, self.weights)

    @cached_property
    def null_loss(self) -> float:  # type: ignore[override]
        return -self.at(self.start()).value

    def _score(self, theta: Array) -> Array:
        runs = theta.reshape(self.shape)
        if runs[:, self.design.intercept :].any():
            return self.design.times(runs)
        return np.repeat(runs[:, :1], self.design.n_rows, axis=1)

    def at(self, theta: Array) -> RowsPoint:
        score = self._score(theta)
        if self.held is not None:
            score += self.held
        point = RowsPoint(self, theta, score)
        if "null_loss" not in vars(self) and np.array_equal(theta, self.start()):
            self.null_loss = -point.value
        return point

    def line(self, point: Point, target: Array) -> Line:
        assert isinstance(point, RowsPoint)
        change = self._score(target - point.theta)
        if len(change) > 1:  # a softmax ignores what its scores have in common
            change -= change.mean(axis=0)
        reach, counted = 0.0, True if self.weights is None else self.weights > 0
        if not self.quadratic:
            ends = change.max(where=counted, initial=0), -change.min(where=counted, initial=0)
            reach = float(max(ends))

        def at(length: float) -> Point:
            theta, score = between(point.theta, target, length), change * length
            score += point.score
            found = RowsPoint(self, theta, score, point.drift + length * reach)
            found.overshot = length < 0.1 and reach > 10
            return found

        return Line(at, reach)

    def curvature(self, point: Point, exact: bool = False) -> Hessian:
        assert isinstance(point, RowsPoint)
        last = self._curvature
        if last is not None and (self.quadratic or point.drift == 0):
            return last
        least = cost.CHEAP if exact else 5 * cost.NEGLIGIBLE
        if last and last.factored and last.factor_seconds > least and point.drift < STALE:
            last.error = point.drift
            return last
        explicit, guide = (last.explicit, last.guide) if last else (False, None)
        last = self._curvature = None  # frees its vectors before the next are made
        self._curvature = RowsHessian(
            self.design, self._row_curvature(point, exact), self.unanchored
        )
        self._curvature.explicit |= explicit
        self._curvature.coarse = self.well_conditioned
        self._curvature.inherited = guide if guide and guide.credit > 0 else None
        point.drift = 0.0
        if point.overshot and not exact:
            self._curvature.error = point.drift = np.inf
        return self._curvature

    def _row_curvature(self, point: RowsPoint, exact: bool) -> RowCurvature | None:
        if self.quadratic and self.weights is None:
            return None
        diagonal = np.empty_like(point.score)
        coupling = np.empty_like(point.score) if len(diagonal) > 1 else None
        for rows in self.chunks:
            score = point.score[:, rows]
            weights = 1.0 if self.weights is None else self.weights[rows]
            if point.overshot and not exact:
                # Far out in a tail the curvature vanishes, and with it any sense of distance.
                # That of the scores drawn back in is a safe guide for one step.
                shrink = 2 / np.maximum(abs(score).max(axis=0), 2)
                score, weights = score * shrink, weights * shrink
            part = self.likelihood.curvature(score)
            diagonal[:, rows] = np.maximum(part.diagonal, LEAST) * weights
            if coupling is not None and part.coupling is not None:
                coupling[:, rows] = part.coupling * weights**0.5
        return RowCurvature(diagonal, coupling)

    def _like(
        self, design: DesignMatrix, pick: Callable[[Array], Array], columns: Array | slice
    ) -> "RowsLogLikelihood":
        weights = None if self.weights is None else pick(self.weights)
        unanchored = None if self.unanchored is None else self.unanchored[columns]
        return RowsLogLikelihood(design, self.likelihood, pick(self.y), weights, 0.0, unanchored)

    def narrowed(self, point: Point, columns: Array) -> tuple[LogLikelihood, Point]:
        assert isinstance(point, RowsPoint)
        term = self._like(self.design.with_columns(columns), lambda values: values, columns)
        term.narrows, term.null_loss = False, self.null_loss
        runs = point.theta.reshape(self.shape)
        theta = runs[:, columns].ravel()
        if np.count_nonzero(runs) > np.count_nonzero(theta):
            term.held = point.score - term._score(theta)
        gradient = point.gradient.reshape(self.shape)[:, columns].ravel()
        return term, point.seen_from(term, theta, gradient)

    def widened(self, narrow: Point, theta: Array) -> Point:
        assert isinstance(narrow, RowsPoint)
        return narrow.seen_from(self, theta, None)

    def sample(self) -> LogLikelihood | None:
        side = self.shape[0] * self.shape[1]
        n_rows, count = self.design.n_rows, SAMPLE_ROWS * side
        share = n_rows // 10  # a smaller sample, down to half the size, still pays
        count, enough = max(min(count, share), 4096), 2 * share >= count and share >= 4096
        if self.quadratic or self.held is not None or not enough:
            return None
        if self.design.gram_seconds < 3 * self.design.pass_seconds or side > MOST_SAMPLED:
            return None
        # Each class gets a like share of the sample, so that a rare one is not missed.
        mass = np.bincount(self.y, self.weights)
        chance = (count / np.count_nonzero(mass) / np.where(mass > 0, mass, 1))[self.y]
        if self.weights is not None:
            chance *= self.weights
        rows = np.flatnonzero(np.random.default_rng(0).random(n_rows, dtype=np.float32) < chance)
        term = self._like(self.design.with_rows(rows), lambda values: values[rows], slice(None))
        term.weights = (1 if term.weights is None else term.weights) / np.minimum(chance[rows], 1)
        return term
