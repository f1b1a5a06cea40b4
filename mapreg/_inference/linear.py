"""The mode of a linear regression, and its noise."""

from collections.abc import Callable
from dataclasses import dataclass
from math import log, nan, pi
from typing import NamedTuple

import numpy as np

from mapreg._inference.evidence import Learned, Noise, Unknowns, learn_scales, needs_evidence
from mapreg._inference.freedom import degrees_of_freedom
from mapreg._inference.lasso_path import saturated_start
from mapreg._inference.linear_data import SMALL, LinearData
from mapreg._inference.mode import Mode
from mapreg._inference.noise import INTERPOLATING, LEAST, consistent_variance, variance_on_path
from mapreg._inference.ridge_evidence import Peak, RidgeEvidence
from mapreg._inference.spectrum import MAX_SIDE, spectrum_side
from mapreg._linalg import cost
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._priors.beliefs import Beliefs
from mapreg._priors.penalty import Penalty
from mapreg._solvers import Result, Settings, maximise
from mapreg._solvers.homotopy import is_straight
from mapreg._typing import Array

FAINT = 1e-6  # a noise variance, as a share of y's, of which a Gram matrix keeps too few digits


class Strength(NamedTuple):
    """How strong the estimator's own prior is: one of `prior_scale` and `alpha` is None."""

    prior_scale: float | str | None
    alpha: float | None
    noise_scale: float | None

    def applied(self, stated: Beliefs, variance: float, weight: float) -> Beliefs:
        """The beliefs with this strength for each that has no scale of its own."""
        if self.alpha is not None:
            return stated.at_alpha(self.alpha, variance, weight)
        return (
            stated
            if isinstance(self.prior_scale, str | None)
            else stated.at_scale(self.prior_scale)
        )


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
        self.natural = settings.solver in ("auto", "natural")

    @property
    def term(self) -> LogLikelihood:
        return self.data.terms[self.target]

    @property
    def total_variance(self) -> float:
        return 2 * self.term.null_loss / self.data.weight or 1.0

    def climb(self, beliefs: Beliefs, variance: float) -> None:
        term = self.term
        prior = beliefs.log_prior(term.origin.intercept).times(variance)
        start = None if self.raw is None or not prior.concave else term.origin.from_raw(self.raw)
        if start is None and self.natural:
            start = saturated_start(term, prior, self.settings)
        self.objective = LogPosterior(term, prior)
        self.result = maximise(self.objective, start, self.settings)
        if not self.result.precise and self.settings.learning_rate is None:
            # Nor is a warm start safe here: it may hold a part that no gradient can see.
            sharper = self.data.sharpen()
            if sharper or (start is not None and prior.smooth):
                self.raw = None
                return self.climb(beliefs, variance)
        self.raw = term.origin.to_raw(self.result.point.theta)[0]

    def squares(self) -> float:
        """The sum of squared residuals."""
        point = self.result.point
        squares = -2 * point.value
        if self.data.moments is not None and squares <= 1e-5 * self.objective.term.null_loss:
            squares = self.data.residual_squares(self.target, point.theta)
        return squares

    def freedom_left(self, needed: bool) -> float:
        return self.data.weight - degrees_of_freedom(self.objective, self.result.point, needed)


def fit_linear(
    data: LinearData,
    target: int,
    stated: Beliefs,
    strength: Strength,
    settings: Settings,
    start: Array | None = None,
) -> LinearMode:
    """Find one target's mode, from the raw coefficients `start` if they are given."""
    fit = TargetFit(data, target, settings, start)
    if needs_evidence(stated, strength.prior_scale):
        return _by_evidence(fit, stated, strength)
    matters = noise_matters(stated, strength)
    variance, known = 1.0, True
    if strength.noise_scale is not None:
        variance = strength.noise_scale**2
    elif matters:
        variance, known = _noise_with_fit(fit, stated, strength)
    fit.climb(strength.applied(stated, variance, data.weight), variance)
    squares, estimated = fit.squares(), strength.noise_scale is None
    freedom = fit.freedom_left(needed=matters) if estimated else np.inf
    if estimated and not matters:
        known, total = freedom > 1e-9 * data.weight, fit.total_variance
        variance = max(squares / freedom, 1e-32 * total) if known else total
    beliefs = strength.applied(stated, variance, data.weight)
    return linear_mode(fit, beliefs, squares, freedom, variance, known, matters)


def _noise_with_fit(fit: TargetFit, stated: Beliefs, strength: Strength) -> tuple[float, bool]:
    """The variance of a noise that the fit depends on, and whether the data can tell it."""
    data, total = fit.data, fit.total_variance
    search = fit if fit.natural else TargetFit(data, fit.target, Settings(), None)
    wide = spectrum_side(data) < fit.term.shape[1]
    found, floor = None, (INTERPOLATING if wide else LEAST) * total
    # Then the whole prior is proportional to the variance, and closed forms serve.
    if strength.alpha is None or not any(belief.tuned for belief in stated.items):
        prior = strength.applied(stated, 1.0, data.weight).log_prior(fit.term.origin.intercept)
        if prior.smooth and not prior.curved and _spectrum_is_cheap(fit):
            peak = _ridge_peak(fit, prior, RidgeEvidence.over_noise)
            return peak.variance, peak.noise_known
        if data.moments is not None and is_straight(prior) and len(prior.mean) <= SMALL + 1:
            found = variance_on_path(fit.term, prior, data.weight, total)
    variance, known = total, True
    if found is not None:
        variance, known, theta = found
        search.raw = fit.term.origin.to_raw(theta)[0]

    def residuals_at(variance: float) -> tuple[float, float]:
        search.climb(strength.applied(stated, variance, data.weight), variance)
        return search.squares(), search.freedom_left(needed=True)

    if found is None or (variance < FAINT * total and not wide):
        tol = 1e-5 if data.moments is None else 1e-10
        variance, known = consistent_variance(residuals_at, variance, floor, tol)
    # More columns than rows can fit anything perfectly, which says nothing of the noise.
    return variance, known and not (wide and variance < 2 * floor)


def _spectrum_is_cheap(fit: TargetFit) -> bool:
    if spectrum_side(fit.data) > 2 * SMALL:
        return False
    if fit.data.moments is not None:
        return True
    curvature = fit.term.curvature(fit.term.at(fit.term.start()))
    return curvature.explicit or curvature.factor_seconds < cost.AFFORDABLE


def _ridge_peak(fit: TargetFit, prior: Penalty, find: Callable[[RidgeEvidence], Peak]) -> Peak:
    total = fit.total_variance
    peak = find(RidgeEvidence(fit.term, prior, fit.data.weight, total))
    if peak.variance < FAINT * total and fit.data.moments and fit.data.sharpen():
        return _ridge_peak(fit, prior, find)
    return peak


def _by_evidence(fit: TargetFit, stated: Beliefs, strength: Strength) -> LinearMode:
    learned = _learn(fit, Unknowns(stated, strength.prior_scale), strength)
    fit.climb(learned.beliefs, learned.variance)
    squares = fit.squares()
    freedom = fit.freedom_left(needed=False) if strength.noise_scale is None else np.inf
    beliefs, variance, known = learned[:3]
    return learned.marked(linear_mode(fit, beliefs, squares, freedom, variance, known, True))


def _learn(fit: TargetFit, unknowns: Unknowns, strength: Strength) -> Learned:
    data, total = fit.data, fit.total_variance
    given = None if strength.noise_scale is None else strength.noise_scale**2

    def complete(beliefs: Beliefs, variance: float) -> Beliefs:
        return strength.applied(beliefs, variance, data.weight)

    if len(unknowns.members) == 1:
        unit = complete(unknowns.filled(np.ones(1)), 1.0).log_prior(fit.term.origin.intercept)
        alone = not unit.precision[~unknowns.mask(unknowns.members[0], fit.term)].any()
        side = spectrum_side(data)
        # A few factors of a large square matrix cost less than its eigenvectors.
        if alone and unit.smooth and side <= (MAX_SIDE if side < len(unit.mean) else 2 * SMALL):
            peak = _ridge_peak(fit, unit, lambda evidence: evidence.over_scale(given))
            beliefs = complete(unknowns.filled(np.array([peak.scale])), peak.variance)
            return Learned(beliefs, peak.variance, peak.noise_known, peak.log_evidence)
    noise = Noise(given or total, given is None, data.weight)
    learned = learn_scales(fit.term, unknowns, complete, noise, fit.settings)
    if learned.variance < FAINT * total and data.moments and data.sharpen(cost.AFFORDABLE):
        return _learn(fit, unknowns, strength)
    return learned


def noise_matters(stated: Beliefs, strength: Strength) -> bool:
    """Whether the coefficients depend on the noise. Under `alpha` or flat priors they do not."""
    for belief in stated.items:
        if not belief.tuned:
            scale = belief.values("scale")
        elif strength.alpha is None:
            scale = strength.prior_scale
        else:
            scale = np.inf if belief.prior.quadratic or strength.alpha == 0 else nan
        if not (scale == np.inf if isinstance(scale, float) else np.isinf(scale).all()):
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
        if fit.natural:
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
