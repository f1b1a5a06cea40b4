"""The log-evidence of Gaussian priors in groups, with its gradient and Hessian.

It is exact for a quadratic likelihood, and Laplace's approximation for any other (MacKay 1992).
"""

from dataclasses import replace
from math import exp, log, pi
from typing import NamedTuple

import numpy as np

from mapreg._linalg.factors import Factor, reciprocal
from mapreg._linalg.hessian import Hessian
from mapreg._objective.log_likelihood import LogLikelihood, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._priors.penalty import Penalty
from mapreg._solvers import Settings, maximise
from mapreg._typing import Array

# The determinant is not stationary at the mode, so the mode must be found to many digits.
TIGHT = Settings(tol=1e-18, max_iter=60)
NUDGE = 1e-4  # of a central difference, whose error is then about 1e-9


def centred_diagonal(log_likelihood: LogLikelihood, hessian: Hessian) -> Array:
    """The Hessian's diagonal about the columns' exact means, whatever the rows' shift."""
    if not isinstance(log_likelihood, RowsLogLikelihood) or not log_likelihood.origin.intercept:
        return hessian.diagonal
    weights = log_likelihood.response.mass
    squares = log_likelihood.design.squares(weights[None] / weights.sum())[0]
    shares = np.append(1, log_likelihood.design.variances(log_likelihood.weights)) * reciprocal(
        squares
    )
    return np.asarray(hessian.diagonal * log_likelihood.layout.by_column(shares))


def precisions_of(penalty: Penalty) -> Array:
    """The precision of each term of a Gaussian penalty: coefficients, then coupling rows."""
    return np.append(penalty.precision, penalty.coupling.weights if penalty.coupling else [])


def with_precisions(penalty: Penalty, precisions: Array) -> Penalty:
    diagonal, rows = np.split(precisions, [len(penalty.mean)])
    coupling = penalty.coupling and penalty.coupling._replace(weights=rows)
    return replace(penalty, precision=diagonal, coupling=coupling)


class Evaluation(NamedTuple):
    """The mode at one `place`: each group's log-variance, then the noise's."""

    place: Array
    value: float
    point: Point
    ridge: Array  # the precision of each term
    hessian: Hessian  # the data's
    factor: Factor


class EvidenceSurface:
    """`groups` marks each group's terms, whose variances in `unit` are to be multiplied.

    A term in no group keeps its variance relative to the noise's. `weight` is
    the rows' total, and zero if the likelihood has no noise.
    """

    def __init__(
        self, log_likelihood: LogLikelihood, unit: Penalty, groups: Array, weight: float
    ) -> None:
        self.log_likelihood = log_likelihood
        self.unit = unit
        self.groups = groups
        self.weight = weight
        self.precisions = precisions_of(unit)
        self.held = self.precisions > 0
        self.centre = log_likelihood.at(log_likelihood.start() + unit.mean)
        self.unidentified = LogPosterior(log_likelihood, unit).unidentified
        self.first_hessian = log_likelihood.hessian(
            self.centre, log_likelihood.plan.for_statistics(), self.unidentified
        )
        self.theta: Array | None = None

    def ridge(self, place: Array) -> Array:
        return np.asarray(self.precisions * np.exp((place[-1] - place[:-1]) @ self.groups))

    def by_term(self, values: Array) -> Array:
        """A value for each coefficient, followed by their mean over each row of the coupling."""
        if self.unit.coupling is None:
            return values
        shares = self.unit.coupling.rows.power(2)
        return np.append(values, shares @ values / shares.sum(axis=1))

    def _factor(self, hessian: Hessian, ridge: Array) -> Factor:
        if self.unit.coupling is None:
            return hessian.factor(ridge)
        penalty = with_precisions(self.unit, ridge)
        return hessian.plus(penalty.coupling).factor(penalty.precision)

    def shrinkage(self, here: Evaluation) -> Array:
        """The prior's share in each term: its precision times its posterior variance."""
        coupling = with_precisions(self.unit, here.ridge).coupling
        by_coefficient = here.factor.shrinkage()
        return (
            by_coefficient
            if coupling is None
            else np.append(by_coefficient, coupling.shrinkage(here.factor))
        )

    def rough(self, place: Array, count: float) -> tuple[float, float]:
        """The log-evidence of the first quadratic model, up to a constant.

        If the noise has a `count` of degrees of freedom, every variance is first moved by the
        best common amount, which is returned too.
        """
        ridge = self.ridge(place)
        gradient = self.centre.gradient
        variance = exp(place[-1])
        factor = self._factor(self.first_hessian, ridge)
        misfit = -(2 * self.centre.value + float(gradient @ factor.solve(gradient))) / variance
        move = log(max(misfit / count, 1e-6)) if count else 0.0
        volume = float(np.log(ridge[self.held]).sum()) - factor.log_determinant()
        return (volume - misfit / exp(move) - count * move) / 2, move

    def at(self, place: Array) -> Evaluation:
        log_likelihood = self.log_likelihood
        ridge = self.ridge(place)
        variance = exp(place[-1])
        objective = LogPosterior(log_likelihood, with_precisions(self.unit, ridge))
        if log_likelihood.quadratic:
            factor = self._factor(self.first_hessian, ridge)
            self.theta = self.centre.theta + factor.solve(self.centre.gradient)
            if not factor.precise:  # one step of iterative refinement
                self.theta += factor.solve(objective.gradient(log_likelihood.at(self.theta)))
        else:
            self.theta = maximise(objective, self.theta, TIGHT).point.theta
        point = log_likelihood.at(self.theta)
        hessian = self.first_hessian
        if not log_likelihood.quadratic:
            hessian = log_likelihood.information(point, self.unidentified)
            factor = self._factor(hessian, ridge)
        log_determinant, rank = self._volume(factor)
        n_flat = rank - np.count_nonzero(self.held)
        value = np.log(ridge[self.held]).sum() - log_determinant
        value += (n_flat - self.weight) * log(2 * pi * variance)
        value = value / 2 + objective.value(point) / variance
        return Evaluation(place, float(value), point, ridge, hessian, factor)

    def _volume(self, factor: Factor) -> tuple[float, int]:
        """The log-determinant and rank, leaving out the common shifts that a softmax ignores."""
        log_determinant = factor.log_determinant()
        layout = self.log_likelihood.layout
        columns = np.flatnonzero([] if self.unidentified is None else self.unidentified)
        for column in columns:
            shift = np.zeros(layout.shape)
            shift[:, column] = layout.n_scores**-0.5
            lent = float(shift.ravel() @ factor.solve(shift.ravel()))
            log_determinant += log(lent) if lent > 0 else 0
        return log_determinant, factor.rank - len(columns)

    def derivatives(self, here: Evaluation) -> tuple[Array, Array]:
        """The log-evidence's gradient and Hessian in `place`.

        The Hessian treats the data's curvature as constant, which is exact for a quadratic.
        """
        place, _, point, ridge, _, factor = here
        away = point.theta - self.unit.mean
        variance = exp(place[-1])
        rows = self.unit.coupling and self.unit.coupling.rows
        size = len(away)
        terms = away if rows is None else np.append(away, rows @ away)
        pulls = self.groups * (ridge * terms)
        pulls = pulls if rows is None else pulls[:, :size] + pulls[:, size:] @ rows
        drifts = np.array([factor.solve(pull) for pull in pulls]).reshape(pulls.shape)
        sizes = pulls @ away / variance
        dfs = self.groups @ (1 - self.shrinkage(here))
        gradient = (sizes - dfs) / 2
        second = self._overlaps(here, dfs) / 2 + pulls @ drifts.T / variance
        second -= np.diag(sizes + dfs) / 2
        if not self.log_likelihood.quadratic:
            gradient -= [self._volume_slope(here, drift) / 2 for drift in drifts]
        # So far each variance is relative to the noise's.
        misfit = (float(ridge @ terms**2) - 2 * point.value) / variance
        count = self.weight - factor.rank + np.count_nonzero(self.held)
        gradient = np.append(gradient, (misfit - count) / 2)
        second = np.block([[second, -sizes[:, None] / 2], [-sizes / 2, -misfit / 2]])
        chain = np.eye(len(place))
        chain[:-1, -1] = -1
        return gradient @ chain, chain.T @ second @ chain

    def _overlaps(self, here: Evaluation, dfs: Array) -> Array:
        """The sum of squares of each block of the hat matrix, in units of the priors' scales."""
        tied = self.unit.coupling is not None and self.log_likelihood.size.n_levels > 0
        if here.hessian.wide or tied:  # its inverse would be far larger than the data
            slopes = []
            nudge = NUDGE if tied else 1e-5  # a sum over many levels has fewer digits
            for group in self.groups:
                ridge = here.ridge * np.exp(-nudge * group)
                nudged = here._replace(ridge=ridge, factor=self._factor(here.hessian, ridge))
                slopes.append((self.groups @ (1 - self.shrinkage(nudged)) - dfs) / nudge)
            return np.asarray(np.diag(dfs) - (np.array(slopes) + np.transpose(slopes)) / 2)
        penalty = with_precisions(self.unit, here.ridge)
        by_coefficient, rest = np.split(self.groups, [len(penalty.mean)], axis=1)
        overlaps = here.factor.overlaps(penalty.precision, by_coefficient)
        if penalty.coupling is not None:
            rows = penalty.coupling.rows
            roots = np.sqrt(penalty.coupling.weights)
            solved = penalty.coupling.solved(here.factor) * roots[:, None]
            across = rest @ (solved**2 * penalty.precision) @ by_coefficient.T
            among = np.eye(len(roots)) - solved @ rows.T * roots
            overlaps += across + across.T + rest @ among**2 @ rest.T
        return overlaps

    def _volume_slope(self, here: Evaluation, drift: Array) -> float:
        """How the log-determinant changes as the mode moves by `drift`."""
        change = self.log_likelihood.line(here.point, here.point.theta + drift).score_change
        if not self.log_likelihood.likelihood.self_concordant:  # a stand-in may not change at all
            errors = abs(drift @ here.hessian.times(drift)) / exp(here.place[-1])
            change = max(change, float(errors**0.5))
        nudge = NUDGE / (change or 1.0)
        volumes = []
        for sign in 1, -1:
            point = self.log_likelihood.at(here.point.theta + sign * nudge * drift)
            factor = self._factor(
                self.log_likelihood.information(point, self.unidentified), here.ridge
            )
            volumes.append(self._volume(factor)[0])
        return (volumes[0] - volumes[1]) / (2 * nudge)
