"""The modes of a quadratic log-likelihood at many strengths of an L1 penalty."""

from dataclasses import replace

import numpy as np

from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._planner import GRAM_COLUMNS
from mapreg._priors.penalty import Penalty
from mapreg._solvers.driver import Settings, Status, report
from mapreg._solvers.homotopy import is_piecewise_linear, path_start, segments
from mapreg._solvers.maximise import maximise
from mapreg._typing import Array

CANDIDATES = 250  # inactive columns that are watched at a time, if there are too many for a matrix
PATIENCE = 5  # stretches that fail their check, after which every mode is climbed to


def lasso_path(
    log_likelihood: LogLikelihood, penalty: Penalty, strengths: Array, settings: Settings
) -> tuple[Array, list[Status]]:
    """A row of theta for each of the falling `strengths`, and how each climb ended.

    Stretches of the path are followed on the likeliest columns, then checked against all. Where
    that fails, or too many coefficients are active, the ascent takes over.
    """
    stretches = _Stretches(log_likelihood, penalty)
    found: list[Array] = []
    statuses, failures = [], 0
    while len(found) < len(strengths):
        ahead = strengths[len(found) :]
        followed = stretches.follow(ahead) if failures < PATIENCE else []
        found.extend(followed)
        if not followed:
            objective = LogPosterior(log_likelihood, penalty.times(ahead[0]))
            point, status, *_ = maximise(
                objective, stretches.theta, replace(settings, verbose=False)
            )
            stretches.theta, stretches.gradient = point.theta, point.gradient
            stretches.strength, failures = ahead[0], failures + 1
            found.append(point.theta)
            statuses.append(status)
        if settings.verbose:
            objective = LogPosterior(log_likelihood, penalty.times(stretches.strength))
            report(len(found), objective.value(log_likelihood.at(stretches.theta)))
    return np.array(found), statuses


def saturated_start(objective: LogPosterior, settings: Settings) -> Array | None:
    """The end of the path, if the prior is so weak that nearly a column for each row will enter.

    There every column that enters pushes another out, and a cold ascent would do so many times.
    """
    log_likelihood, penalty = objective
    if not (
        log_likelihood.quadratic
        and is_piecewise_linear(penalty)
        and objective.plan(penalty.mean).homotopy
    ):
        return None
    top = _Stretches(log_likelihood, penalty).strength
    if (
        not top > log_likelihood.size.n_rows / 2
    ):  # about where the two ways were measured to cost the same
        return None
    depth = min(top, 1e4)  # by then the active columns have all been found
    strengths = np.geomspace(top, top / depth, 2 + int(2 * np.log(depth)))[1:]
    return np.asarray(
        lasso_path(log_likelihood, penalty, strengths, replace(settings, verbose=False))[0][-1]
    )


class _Stretches:
    """Holds the last mode: its theta, the gradient there, and its strength."""

    def __init__(self, log_likelihood: LogLikelihood, penalty: Penalty) -> None:
        self.log_likelihood, self.penalty, self.centre = (
            log_likelihood,
            penalty,
            log_likelihood.at(penalty.mean),
        )
        self.hessian = log_likelihood.information(self.centre)
        self.whole = len(penalty.mean) <= GRAM_COLUMNS + 1
        self.rounding = 1e-12 * np.sqrt(self.hessian.rough_diagonal * log_likelihood.null.loss)
        self.theta, flat = penalty.mean.copy(), np.flatnonzero(penalty.l1 == 0)
        if 0 < len(flat) <= GRAM_COLUMNS:
            gradient = self.centre.gradient[flat]
            self.theta[flat] = path_start(self._matrix(flat), gradient, penalty.restricted(flat))[0]
        self.gradient = self._gradients(self.theta[None])[0]
        self.strength = float(self._violations().max(where=penalty.l1 > 0, initial=0))

    def _matrix(self, index: Array) -> Array:
        if self.whole:
            return self.hessian.matrix[index][:, index]
        return self.hessian.restricted(index).matrix

    def _gradients(self, thetas: Array) -> Array:
        log_likelihood, away = self.log_likelihood, thetas - self.penalty.mean
        if isinstance(log_likelihood, RowsLogLikelihood):
            moved = np.asarray(away.any(axis=0))
            moved[0] = True  # an intercept must be among the columns
            score = log_likelihood.design.with_columns(np.flatnonzero(moved)).times(away[:, moved])
            score *= 1 if log_likelihood.weights is None else log_likelihood.weights
            return np.asarray(self.centre.gradient - log_likelihood.design.transpose_times(score))
        return np.asarray(self.centre.gradient - away @ self.hessian.matrix)

    def _violations(self) -> Array:
        """The strength at which each inactive coefficient would enter, if nothing moved."""
        penalty, gradient = self.penalty, self.gradient
        blocked = np.where(gradient > 0, penalty.upper, penalty.lower) == penalty.mean
        inactive = (self.theta == penalty.mean) & (penalty.l1 > 0)
        return np.where(
            inactive, abs(gradient) * ~blocked / np.where(inactive, penalty.l1, 1), np.inf
        )

    def follow(self, strengths: Array) -> list[Array]:
        """The modes at as many of the first `strengths` as one stretch gets right."""
        violations = self._violations()
        n_active = int(np.count_nonzero(violations == np.inf))
        count = len(violations) if self.whole else min(n_active + CANDIDATES, len(violations))
        if count > 2 * GRAM_COLUMNS:
            return []
        index = np.sort(np.argpartition(-violations, count - 1)[:count])
        # The columns left out are likely to matter once the strength falls well below these.
        limit = 0 if count == len(violations) else min(violations[index].min(), strengths[0])
        thetas = self._on(index, strengths[strengths >= limit])
        if not len(thetas):
            return []
        good = []
        for theta, gradient, strength in zip(
            thetas, self._gradients(thetas), strengths, strict=False
        ):
            penalty = self.penalty.times(strength)
            if not (
                abs(penalty.subgradient(theta, gradient)) <= 1e-8 * penalty.l1 + self.rounding
            ).all():
                break
            good.append(theta)
            self.theta, self.gradient, self.strength = theta, gradient, strength
        return good

    def _on(self, index: Array, strengths: Array) -> Array:
        """The modes if only these coefficients may move."""
        penalty, top = self.penalty, max(self.strength, strengths[0])
        thetas, count = np.tile(penalty.mean, (len(strengths), 1)), 0
        start = self.gradient[index], penalty.restricted(index), self.theta[index], top
        for high, low, active, away, speed, _ in segments(self._matrix(index), *start):
            while count < len(strengths) and strengths[count] >= low * (1 - 1e-13):
                thetas[count, index[active]] += away + (high - max(strengths[count], low)) * speed
                count += 1
            if count == len(strengths):
                break
        return penalty.clip(thetas[:count])
