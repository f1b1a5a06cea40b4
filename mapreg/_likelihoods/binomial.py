"""The likelihood of logistic regression on two classes, or on shares."""

from typing import Literal

import numpy as np
from scipy.special import betainc, entr, expit

from mapreg._likelihoods.base import Likelihood
from mapreg._likelihoods.curvature import Curvature, Diagonal
from mapreg._likelihoods.density import BuiltIn
from mapreg._likelihoods.laws import LogTerms, law_of
from mapreg._likelihoods.response import Response
from mapreg._typing import Array


class Binomial(BuiltIn):
    """Shares of successes whose chance is F(score). `sample_weight` counts a row's trials.

    y may be 0 or 1, or anything between. The log-density leaves out the binomial coefficient.
    `predict_interval` bounds the probability, not a new share.

    Parameters
    ----------
    link : {"logit", "probit", "cloglog"}, default="logit"
        The inverse of F. The score is then the log-odds, a normal quantile, or the logarithm of a
        cumulative hazard.
    """

    link: Literal["logit", "probit", "cloglog"] = "logit"

    def __init__(self, link: Literal["logit", "probit", "cloglog"] = "logit") -> None:
        self.link = link

    def log_density(self, y: Array, score: Array) -> Array:
        return self._terms(y, score).value

    def gradient(self, y: Array, score: Array) -> Array:
        return self._terms(y, score).slope

    def curvature(self, y: Array, score: Array) -> Array:
        if self.link != "logit":
            return self._terms(y, score).curvature
        odds = np.exp(-abs(score))  # since 1 - p rounds to zero beyond a score of 37
        return np.asarray(odds / (1 + odds) ** 2)

    def mean(self, score: Array) -> Array:
        if self.link != "logit":
            return np.asarray(np.exp(law_of(self.link).below(np.asarray(score)).value))
        return np.asarray(expit(score))

    def deviance(self, y: Array, score: Array) -> Array:
        return np.asarray(-2 * (self.log_density(y, score) + entr(y) + entr(1 - y)))

    def in_support(self, y: Array) -> Array:
        return np.asarray((y >= 0) & (y <= 1))

    support = "shares"
    nonpositive = observed = True

    @property
    def self_concordant(self) -> bool:  # type: ignore[override]
        return self.link == "logit"

    def _check(self) -> None:
        law_of(self.link)

    def _terms(self, y: Array, score: Array) -> LogTerms:
        law, score = law_of(self.link), np.asarray(score, dtype=float)
        pairs = zip(law.below(score), law.above(score), strict=True)
        return LogTerms(*(y * success + (1 - y) * failure for success, failure in pairs))

    def pace(self, scores: Array) -> float:
        return law_of(self.link).pace

    def expected_information(self, score: Array) -> tuple[Array, Array]:
        below, above = law_of(self.link).below(score), law_of(self.link).above(score)
        slope = below.curvature * above.slope + below.slope * above.curvature
        return -below.slope * above.slope, slope

    def row_terms(self, response: Response, scores: Array) -> tuple[Array, Array]:
        """Under a logit link both share one exponential: the odds of the rarer outcome."""
        y, score = response.y, scores[0]
        if self.link != "logit":
            values, slopes, _ = self._terms(y, score)
            return values, slopes[None]
        odds = np.exp(-abs(score))
        wrong_side = np.subtract(y, ~np.signbit(score), dtype=float)
        slopes = np.copysign(odds / (1 + odds), score) + wrong_side
        return wrong_side * score - np.log1p(odds), slopes[None]

    def row_curvature(self, response: Response, scores: Array) -> Curvature:
        return Diagonal(self.curvature(response.y, scores))

    def damped_curvature(self, response: Response, scores: Array) -> Curvature:
        shrink = shrinkage(scores)
        return Diagonal(self.curvature(response.y, scores * shrink) * shrink)

    def held_out_loss(self, response: Response, scores: Array) -> Array:
        y, score = response.y, scores[0]
        if self.link != "logit":
            return self.deviance(y.astype(float), score)
        values = np.subtract(y, score > 0, dtype=float) * score
        values -= np.log1p(np.exp(-abs(score)))
        return np.asarray(-2 * (values + entr(y) + entr(1 - y) if y.dtype == float else values))

    def tally(self, y: Array, weights: Array | None) -> tuple[Array, Array]:
        """The weight of the failures and of the successes."""
        shares = (1 - y, y) if weights is None else ((1 - y) * weights, y * weights)
        return np.arange(2), np.array([share.sum(dtype=float) for share in shares])

    def strata(self, y: Array) -> Array:
        return (y > 0).view(np.uint8)

    def start(self, y: Array, weights: Array) -> Array:
        with np.errstate(divide="ignore"):
            mass = self.tally(y, weights)[1]
            if self.link != "logit":
                return law_of(self.link).quantile(mass[1:] / mass.sum())
            return np.diff(np.log(mass))

    def _interval(self, score: Array, std: Array, quantile: float, dispersion: float) -> Array:
        return self.mean(score + np.outer([-quantile, quantile], std))

    def cdf_jump(self, response: Response, scores: Array) -> tuple[Array, Array]:
        if type(self).cdf is not Likelihood.cdf:
            return super().cdf_jump(response, scores)
        trials = np.maximum(response.mass.round(), 1)
        successes = (response.y * response.mass).round()
        chance = self.mean(scores[0])
        return _cdf(successes - 1, trials, chance), _cdf(successes, trials, chance)

    def pearson_terms(self, y: Array, scores: Array) -> tuple[Array, Array, float]:
        mean = self.mean(scores[0])
        return y - mean, mean * (1 - mean), 0.0


def shrinkage(scores: Array) -> Array:
    """What draws far-out scores back in. It nearly gives Jaakkola and Jordan's (2000) bound."""
    return np.asarray(2 / np.maximum(abs(scores).max(axis=0), 2))


def _cdf(k: Array, trials: Array, chance: Array) -> Array:
    inside = betainc(np.maximum(trials - k, 1), np.maximum(k + 1, 1), 1 - chance)
    return np.where(k < 0, 0, np.where(k >= trials, 1, inside))
