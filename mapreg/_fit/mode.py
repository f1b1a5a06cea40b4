"""The mode of one target's posterior, at given scales and a given dispersion."""

from dataclasses import dataclass
from math import log, pi
from typing import NamedTuple

import numpy as np

from mapreg._caching import cached_property
from mapreg._fit.degrees_of_freedom import coupled_df, effective_df
from mapreg._fit.posterior_prior import PosteriorPrior
from mapreg._likelihoods import Family
from mapreg._linalg.factors import triangle
from mapreg._linalg.hessian import Hessian
from mapreg._objective.data import Data
from mapreg._objective.expansion import SumLogLikelihood, SumPoint
from mapreg._objective.jeffreys import JeffreysPoint, WithJeffreys
from mapreg._objective.log_likelihood import LogLikelihood, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.plan import Inexactness
from mapreg._planner.shortcuts import prior_is_weak
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._solvers import Result, Settings, Status, maximise
from mapreg._solvers.optimality import verified
from mapreg._solvers.unbounded import lacks_mode
from mapreg._threads import blas_held
from mapreg._typing import Array


class Regression(NamedTuple):
    """One target of some data, and how its ascent is to run."""

    data: Data
    target: int
    settings: Settings
    earlier: PosteriorPrior | None = None  # a posterior that serves as the prior
    revisits: bool = True  # whether its rows can be read again, as a stream's cannot

    @property
    def log_likelihood(self) -> LogLikelihood:
        return self.data.log_likelihoods[self.target]

    def by_qr(self, inexactness: Inexactness) -> "Regression | None":
        """The regression with its rows as a QR factor, or None if it is not worth one."""
        return self._replace(data=self.data.by_qr) if inexactness >= self.data.qr_at else None


@blas_held()
def find_mode(
    regression: Regression, prior_blocks: PriorBlocks, dispersion: float, start: Array | None = None
) -> "Mode":
    """Climb from the raw coefficients `start`, if they are given; and afresh if it is in doubt."""
    while True:
        objective = _log_posterior(regression, prior_blocks, dispersion)
        theta = _first_theta(objective, start)
        result = maximise(objective, theta, regression.settings)
        if regression.earlier is not None:
            break
        # A start may hold a part that no gradient can see.
        suspect_start = start is not None and result.inexactness >= Inexactness.SERIOUS
        if sharper := regression.by_qr(result.inexactness):
            regression = sharper
        elif not (suspect_start and objective.penalty.concave and not objective.penalty.has_l1):
            break
        start = None
    result = verified(objective, result, regression.settings)
    if lacks_mode(objective, result.point):
        result = result._replace(status=Status.UNBOUNDED)
    return Mode(regression, objective, result)


def _log_posterior(
    regression: Regression, prior_blocks: PriorBlocks, dispersion: float
) -> LogPosterior:
    """It is multiplied by the dispersion, so that the data's part is the same at any dispersion."""
    log_likelihood = regression.log_likelihood
    if regression.earlier is not None:
        known = regression.earlier.density.times(dispersion)
        log_likelihood = SumLogLikelihood(log_likelihood, known)
    penalty = prior_blocks.penalty(log_likelihood.layout).times(dispersion)
    if prior_blocks.jeffreys:
        log_likelihood = WithJeffreys(log_likelihood, penalty.fixed)
    return LogPosterior(log_likelihood, penalty)


def _first_theta(objective: LogPosterior, start: Array | None) -> Array | None:
    """None leaves the choice to the solver. Under a prior with local modes, so does any start."""
    if start is not None and objective.penalty.concave:
        return objective.log_likelihood.origin.from_raw(start)
    return None


@dataclass(frozen=True)
class Mode:
    """The maximum of a log-posterior. It refers to the data, so an estimator never keeps it."""

    regression: Regression
    objective: LogPosterior
    result: Result

    @property
    def point(self) -> Point:
        return self.result.point

    @property
    def data_point(self) -> Point:
        """The mode as a point of the data's log-likelihood, without a prior that has joined it."""
        if self.objective.log_likelihood is self.regression.log_likelihood:
            return self.point
        assert isinstance(self.point, SumPoint | JeffreysPoint)
        return self.point.inner

    @cached_property
    def raw(self) -> Array:
        raw = self.objective.to_raw(self.point.theta)
        return raw + self._refinement(raw[0]) if self.regression.settings.newton else raw

    @cached_property
    def information(self) -> Hessian:
        log_likelihood, unidentified = self.objective.log_likelihood, self.objective.unidentified
        return self.result.hessian or log_likelihood.information(self.point, unidentified)

    @cached_property
    def root(self) -> Array | None:
        """A root of the information for a model to keep, if it is the smaller or comes free."""
        log_likelihood, hessian = self.objective.log_likelihood, self.information
        if hessian.wide and log_likelihood.size.form == "rows":
            return triangle(hessian.root())  # it was the rows themselves
        return hessian.root() if hessian.wide or log_likelihood.plan.tiny else None

    @cached_property
    def misfit(self) -> float:
        """Minus twice the data's log-likelihood at unit dispersion: the sum of squares, if any."""
        data, target, *_ = self.regression
        return data.misfit(target, self.point.theta, self.data_point.value)

    @cached_property
    def estimating_sums(self) -> tuple[float, float]:
        """The numerator and denominator that estimate the likelihood's parameter, at the mode.

        A stream's earlier rows count too. For a dispersion the numerator is Pearson's statistic.
        """
        log_likelihood, earlier = self.regression.log_likelihood, self.regression.data.sums
        if log_likelihood.quadratic:
            return self.misfit, 0.0
        likelihood = log_likelihood.likelihood
        sums = log_likelihood.over_rows(likelihood.estimating_sums, self.data_point)
        numerator, denominator = sums
        if earlier is None:
            return numerator, denominator
        # To second order, their Pearson statistic has since changed as their deviance has.
        change = 0.0 if likelihood.parameter.joint else 2 * self._earlier_rows_loss()
        return numerator + max(earlier.numerator + change, 0), denominator + earlier.denominator

    def _earlier_rows_loss(self) -> float:
        """What a stream's earlier rows have lost by the mode's move."""
        log_likelihood, point = self.regression.log_likelihood, self.data_point
        assert isinstance(log_likelihood, SumLogLikelihood)
        assert isinstance(point, SumPoint)
        return log_likelihood.known.value - point.known_value

    def peak(self, likelihood: Family, dispersion: float) -> float:
        """The part of the log-likelihood that does not depend on the coefficients."""
        data, log_likelihood = self.regression.data, self.regression.log_likelihood
        if log_likelihood.quadratic:
            log_precisions = data.precision_sums.log_weights if data.precision_sums else 0.0
            return (log_precisions - data.count * log(2 * pi * dispersion)) / 2
        if likelihood.normalised:
            return 0.0
        peak = float(log_likelihood.over_rows(likelihood.peak_sum))
        if data.sums is None:
            return peak
        assert isinstance(log_likelihood, SumLogLikelihood)
        return peak + data.sums.log_likelihood - log_likelihood.known.value / dispersion

    def residual_df(self, needed: bool = True, by_evidence: bool = False) -> float:
        """The number of observations less the trace of their hat matrix.

        The trace is worth more time if the coefficients `needed` it, or if the scales were chosen
        `by_evidence`, which is dearer than a factor.
        """
        penalty, theta = self.objective.penalty, self.point.theta
        weight = self.regression.data.count
        active = np.flatnonzero(~penalty.inactive(theta))
        active = np.arange(len(theta)) if penalty.smooth else active
        ridge, coupling = penalty.whole_hessian(theta)
        ridge = ridge[active]
        if self.regression.earlier is not None and len(active):
            of_data = self.regression.log_likelihood.information(self.data_point).matrix
            inverse = self.information.restricted(active).factor(ridge).inverse()
            return weight - float(np.vdot(inverse, of_data[np.ix_(active, active)]))
        if not (
            penalty.smooth or ridge.any() or penalty.coupling
        ):  # Zou, Hastie and Tibshirani (2007)
            return weight - len(active)
        if coupling is not None:
            return weight - coupled_df(self.information, active, ridge, coupling, weight)
        if penalty.smooth and self._is_worth_a_factor(ridge, by_evidence):
            return weight - self.information.factor(ridge).degrees_of_freedom()
        hessian = self.information if penalty.smooth else self.information.restricted(active)
        unexplained = self.misfit / (2 * self.objective.log_likelihood.null.loss or 1)
        return weight - effective_df(hessian, ridge, weight, unexplained, needed)

    def _is_worth_a_factor(self, ridge: Array, by_evidence: bool) -> bool:
        """Whether a smooth problem of this size, under a prior of this strength, is factorised.

        This foretells what Newton's method does, and does not ask what it did, so that no
        statistic depends on the course of the ascent.
        """
        plan = self.objective.plan(self.point.theta)
        if plan.factorises or (by_evidence and plan.matrix_at is not Inexactness.NEVER):
            return True
        affordable = plan.matrix_at <= Inexactness.SERIOUS
        return affordable and prior_is_weak(self.information.rough_diagonal, ridge)

    @property
    def rank(self) -> int | None:
        """The rank of the centred X under least squares, unless a factor is too dear."""
        log_likelihood, penalty = self.objective
        plan = log_likelihood.plan
        if not (self._least_squares and (plan.factorises or plan.matrix_at <= Inexactness.SERIOUS)):
            return None
        rank = self.information.factor(penalty.hessian(penalty.mean)).rank
        return rank - int(np.count_nonzero(penalty.fixed)) - log_likelihood.origin.intercept

    @property
    def _least_squares(self) -> bool:
        log_likelihood, penalty = self.objective
        plain = log_likelihood.quadratic and self.regression.earlier is None
        return plain and penalty.smooth and bool(penalty.flat.all())

    def _refinement(self, raw: Array) -> Array | float:
        """A last step of least squares from residuals in extended precision (Björck 1967).

        An intercept is a difference of large products, so it needs more digits of the slopes
        than they need themselves. Only small problems are worth it.
        """
        rows, log_likelihood = self.regression.data.rows, self.objective.log_likelihood
        small = rows is not None and isinstance(rows.X, np.ndarray) and rows.X.size <= 2**12
        if not (rows and small and log_likelihood.size.form == "qr" and self._least_squares):
            return 0.0
        origin = log_likelihood.origin
        X = rows.X.astype(np.longdouble)
        first = int(origin.intercept)
        penalty = self.objective.penalty
        factor = self.information.factor(penalty.hessian(penalty.mean))
        if factor.rank < len(raw):
            return 0.0
        residual = rows.y[:, self.regression.target] - X @ raw[first:] - raw[:first].sum()
        residual *= 1 if rows.weights is None else rows.weights
        gradient = np.append(np.full(first, residual.sum()), residual @ (X - origin.shift))
        return origin._replace(level=0.0).to_raw(
            factor.solve(gradient.astype(float)) * ~penalty.fixed
        )
