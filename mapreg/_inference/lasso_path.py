"""The modes of a quadratic term at many strengths of a prior that has only kinks."""

from dataclasses import replace

import numpy as np

from mapreg._inference.linear_data import SMALL
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._priors.penalty import Penalty
from mapreg._solvers import Settings, Status, maximise
from mapreg._solvers.homotopy import is_straight, segments, summit
from mapreg._typing import Array

CANDIDATES = 250  # inactive columns that are watched at a time, if there are too many for a matrix
PATIENCE = 5  # stretches that fail their check, after which every mode is climbed to
FEW_ROWS = 600  # beyond, a path has so many turns that it seldom beats the ascent


def lasso_path(
    term: LogLikelihood, prior: Penalty, strengths: Array, settings: Settings
) -> tuple[Array, list[Status]]:
    """A row of theta for each of the falling `strengths`, and how each climb ended.

    Stretches of the path are followed on the likeliest columns, then checked against all. Where
    that fails, or too many coefficients are free, the ascent takes over.
    """
    stretches = _Stretches(term, prior)
    found: list[Array] = []
    statuses, failures = [], 0
    while len(found) < len(strengths):
        ahead = strengths[len(found) :]
        followed = stretches.follow(ahead) if failures < PATIENCE else []
        found.extend(followed)
        if not followed:
            objective = LogPosterior(term, prior.times(ahead[0]))
            point, status, *_ = maximise(objective, stretches.theta, replace(settings, report=None))
            stretches.theta, stretches.gradient = point.theta, point.gradient
            stretches.strength, failures = ahead[0], failures + 1
            found.append(point.theta)
            statuses.append(status)
        if settings.report:
            objective = LogPosterior(term, prior.times(stretches.strength))
            settings.report(len(found), objective.value(term.at(stretches.theta)))
    return np.array(found), statuses


def saturated_start(term: LogLikelihood, prior: Penalty, settings: Settings) -> Array | None:
    """The end of the path, if the prior is so weak that nearly a column for each row will be free.

    There every column that enters pushes another out, and a cold ascent would do so many times.
    """
    few_rows = term.narrows and term.n_rows <= min(FEW_ROWS, term.shape[1])
    if not (few_rows and is_straight(prior)):
        return None
    top = _Stretches(term, prior).strength
    if not top > term.n_rows / 2:  # about where the two ways were measured to cost the same
        return None
    depth = min(top, 1e4)  # by then the free columns have all been found
    strengths = np.geomspace(top, top / depth, 2 + int(2 * np.log(depth)))[1:]
    return np.asarray(lasso_path(term, prior, strengths, replace(settings, report=None))[0][-1])


class _Stretches:
    """Holds the last mode: its theta, the term's gradient there, and its strength."""

    def __init__(self, term: LogLikelihood, prior: Penalty) -> None:
        self.term, self.prior, self.centre = term, prior, term.at(prior.mean)
        self.curvature = term.curvature(self.centre)
        self.whole = len(prior.mean) <= SMALL + 1
        self.rounding = 1e-12 * np.sqrt(self.curvature.rough_diagonal * term.null_loss)
        self.theta, flat = prior.mean.copy(), np.flatnonzero(prior.l1 == 0)
        if 0 < len(flat) <= SMALL:
            gradient = self.centre.gradient[flat]
            self.theta[flat] = summit(self._matrix(flat), gradient, prior.restricted(flat))[0]
        self.gradient = self._gradients(self.theta[None])[0]
        self.strength = float(self._violations().max(where=prior.l1 > 0, initial=0))

    def _matrix(self, index: Array) -> Array:
        if self.whole:
            return self.curvature.matrix[index][:, index]
        return self.curvature.restricted(index).matrix

    def _gradients(self, thetas: Array) -> Array:
        term, away = self.term, thetas - self.prior.mean
        if isinstance(term, RowsLogLikelihood):
            moved = np.asarray(away.any(axis=0))
            moved[0] = True  # an intercept must be among the columns
            score = term.design.with_columns(np.flatnonzero(moved)).times(away[:, moved])
            score *= 1 if term.weights is None else term.weights
            return np.asarray(self.centre.gradient - term.design.transpose_times(score))
        return np.asarray(self.centre.gradient - away @ self.curvature.matrix)

    def _violations(self) -> Array:
        """The strength at which each inactive coefficient would enter, if nothing moved."""
        prior, gradient = self.prior, self.gradient
        blocked = np.where(gradient > 0, prior.upper, prior.lower) == prior.mean
        inactive = (self.theta == prior.mean) & (prior.l1 > 0)
        return np.where(
            inactive, abs(gradient) * ~blocked / np.where(inactive, prior.l1, 1), np.inf
        )

    def follow(self, strengths: Array) -> list[Array]:
        """The modes at as many of the first `strengths` as one stretch gets right."""
        violations = self._violations()
        n_free = int(np.count_nonzero(violations == np.inf))
        count = len(violations) if self.whole else min(n_free + CANDIDATES, len(violations))
        if count > 2 * SMALL:
            return []
        index = np.sort(np.argpartition(-violations, count - 1)[:count])
        # The columns left out are likely to matter once the strength is well below their violations.
        limit = 0 if count == len(violations) else min(violations[index].min(), strengths[0])
        thetas = self._on(index, strengths[strengths >= limit])
        if not len(thetas):
            return []
        good = []
        for theta, gradient, strength in zip(
            thetas, self._gradients(thetas), strengths, strict=False
        ):
            prior = self.prior.times(strength)
            if not (abs(prior.slope(theta, gradient)) <= 1e-8 * prior.l1 + self.rounding).all():
                break
            good.append(theta)
            self.theta, self.gradient, self.strength = theta, gradient, strength
        return good

    def _on(self, index: Array, strengths: Array) -> Array:
        """The modes if only these coefficients may move."""
        prior, top = self.prior, max(self.strength, strengths[0])
        thetas, count = np.tile(prior.mean, (len(strengths), 1)), 0
        start = self.gradient[index], prior.restricted(index), self.theta[index], top
        for high, low, free, away, speed, _ in segments(self._matrix(index), *start):
            while count < len(strengths) and strengths[count] >= low * (1 - 1e-13):
                thetas[count, index[free]] += away + (high - max(strengths[count], low)) * speed
                count += 1
            if count == len(strengths):
                break
        return prior.clip(thetas[:count])
