"""The mode of a linear regression, and its noise."""

from dataclasses import dataclass
from math import log, nan, pi
from typing import NamedTuple

import numpy as np

from mapreg._ascent import Result, Settings, maximise
from mapreg._inference.freedom import degrees_of_freedom
from mapreg._inference.linear_data import LinearData
from mapreg._inference.mode import Mode
from mapreg._inference.noise import consistent_variance
from mapreg._linalg import cost
from mapreg._objective.log_posterior import LogPosterior
from mapreg._priors.beliefs import Beliefs
from mapreg._typing import Array

QR_BUDGET = 60.0  # seconds; past this, an ill-conditioned fit makes do with the Gram matrix


class Strength(NamedTuple):
    """How strong the estimator's own prior is: one of `prior_scale` and `alpha` is None."""

    prior_scale: float | str | None
    alpha: float | None
    noise_scale: float | None


@dataclass(frozen=True)
class LinearMode(Mode):
    variance: float  # of the noise; that of y stands in if it could not be estimated
    noise_known: bool  # given or estimated
    noise_matters: bool  # whether the coefficients depend on it
    freedom_left: float  # the weight less the degrees of freedom; infinite if the noise was given
    rank: int | None  # of the centred X, under a flat prior and where a factor was formed


class TargetFit:
    """Fits of one target at any noise, each starting from the last.

    The objective is the log-posterior times the noise variance, so that the data's term is the
    same at every noise.
    """

    result: Result
    objective: LogPosterior

    def __init__(
        self, data: LinearData, target: int, settings: Settings, raw: Array | None
    ) -> None:
        self.data, self.target, self.settings, self.raw = data, target, settings, raw

    @property
    def total_variance(self) -> float:
        return 2 * self.data.terms[self.target].null_loss / self.data.weight or 1.0

    def climb(self, beliefs: Beliefs, variance: float) -> None:
        term = self.data.terms[self.target]
        prior = beliefs.log_prior(term.origin.intercept).times(variance)
        start = None if self.raw is None or not prior.concave else term.origin.from_raw(self.raw)
        self.objective = LogPosterior(term, prior)
        self.result = maximise(self.objective, start, self.settings)
        if not self.result.precise and self.settings.learning_rate is None:
            # Nor is a warm start safe here: it may hold a part that no gradient can see.
            sharper = self.data.sharpen(QR_BUDGET if prior.smooth else cost.AFFORDABLE)
            if sharper or (start is not None and prior.smooth):
                self.raw = None
                return self.climb(beliefs, variance)
        self.raw = term.origin.to_raw(self.result.point.theta)[0]

    def residuals(self, needed: bool) -> tuple[float, float]:
        """The sum of squared residuals and the degrees of freedom left to them."""
        point = self.result.point
        squares = -2 * point.value
        if self.data.moments is not None and squares <= 1e-5 * self.objective.term.null_loss:
            squares = self.data.residual_squares(self.target, point.theta)
        return squares, self.data.weight - degrees_of_freedom(self.objective, point, needed)


def fit_linear(
    data: LinearData,
    target: int,
    stated: Beliefs,
    strength: Strength,
    settings: Settings,
    start: Array | None = None,
) -> LinearMode:
    """Find one target's mode, from the raw coefficients `start` if they are given."""

    def beliefs_at(variance: float) -> Beliefs:
        if strength.alpha is not None:
            return stated.at_alpha(strength.alpha, variance, data.weight)
        assert strength.prior_scale is not None
        return stated.at_scale(strength.prior_scale)

    fit, matters = TargetFit(data, target, settings, start), noise_matters(stated, strength)
    variance, known, residuals = 1.0, True, None
    if strength.noise_scale is not None:
        variance = strength.noise_scale**2
    elif matters:
        search = (
            fit
            if settings.solver in ("auto", "natural")
            else TargetFit(data, target, Settings(), None)
        )

        def residuals_at(variance: float) -> tuple[float, float]:
            nonlocal residuals
            search.climb(beliefs_at(variance), variance)
            residuals = search.residuals(needed=True)
            return residuals

        tol = 1e-5 if data.moments is None else 1e-10
        variance, known = consistent_variance(residuals_at, fit.total_variance, tol)
        residuals = residuals if search is fit else None
    if residuals is None:
        fit.climb(beliefs_at(variance), variance)
        residuals = fit.residuals(needed=False)
    squares, freedom = residuals
    if strength.noise_scale is not None:
        freedom = np.inf
    elif not matters:
        known = freedom > 1e-9 * data.weight
        variance = (
            max(squares / freedom, 1e-32 * fit.total_variance) if known else fit.total_variance
        )
    return linear_mode(fit, beliefs_at(variance), squares, freedom, variance, known, matters)


def noise_matters(stated: Beliefs, strength: Strength) -> bool:
    """Whether the coefficients depend on the noise. Under `alpha` or flat priors they do not."""
    for belief in stated.items:
        if not belief.tuned:
            scale = belief.values("scale")
        elif strength.alpha is None:
            scale = strength.prior_scale
        else:
            scale = np.inf if belief.prior.quadratic or strength.alpha == 0 else nan
        if not np.all(np.isinf(scale)):
            return True
    return False


def linear_mode(
    fit: TargetFit,
    beliefs: Beliefs,
    squares: float,
    freedom: float,
    variance: float,
    known: bool,
    matters: bool,
) -> LinearMode:
    """Put the last climb into the units of the log-posterior."""
    (term, prior), result, data = fit.objective, fit.result, fit.data
    assert fit.raw is not None
    raw, rank, first = fit.raw, None, int(term.origin.intercept)
    if prior.smooth and prior.flat.all():
        curvature = term.curvature(result.point)
        if curvature.explicit:
            rank = curvature.factor(prior.precision).rank - first
        if fit.settings.solver in ("auto", "natural"):
            raw = data.refined(fit.target, result.point.theta)
    level = -data.weight / 2 * log(2 * pi * variance)
    log_likelihood = level - squares / (2 * variance)
    log_prior = prior.value(result.point.theta) / variance + beliefs.normaliser()
    history = np.array(result.history)
    history = (history - history[-1]) / variance + log_likelihood + log_prior
    return LinearMode(
        raw[None],
        result.status,
        history,
        log_likelihood,
        beliefs,
        fit.objective,
        result.point,
        variance,
        known,
        matters,
        freedom,
        rank,
    )
