"""The likelihood of shares that come without counts of trials (Ferrari and Cribari-Neto 2004)."""

import numpy as np
from scipy.special import betainc, digamma, expit, logit

from mapreg._likelihoods.density import BuiltIn
from mapreg._likelihoods.laws import FAR
from mapreg._likelihoods.numerics import digamma_excess, stirling_error, trigamma_excess
from mapreg._likelihoods.quantiles import Search, smooth_quantiles
from mapreg._likelihoods.shaped import Shaped
from mapreg._typing import Array

HALVINGS = 40  # of a bracket on the score that suits a y best


class Beta(Shaped, BuiltIn):
    """Shares strictly between 0 and 1, whose mean is ``expit(score)``.

    Their variance is ``mean * (1 - mean) / (1 + precision)``.

    Parameters
    ----------
    precision : float, optional
        By default a fit estimates it by maximum likelihood, jointly with the coefficients; until
        then the methods here take it for 1.
    """

    link = "logit"
    support = "fractions"
    _parameter = "precision"
    _by_precision = 0, 1
    _limits = -np.inf, 30.0

    def __init__(self, precision: float | None = None) -> None:
        self.precision = precision

    def log_density(self, y: Array, score: Array) -> Array:
        return self._terms(y, self._both(score))[0]

    def gradient(self, y: Array, score: Array) -> Array:
        return np.asarray(self._terms(y, self._both(score))[1][0])

    def curvature(self, y: Array, score: Array) -> Array:
        return np.asarray(self._information(y, self._both(score), False)[0, 0])

    def information(self, y: Array, score: Array) -> Array:
        return np.asarray(self._information(y, self._both(score), True)[0, 0])

    def mean(self, score: Array) -> Array:
        return np.asarray(expit(score))

    def deviance(self, y: Array, score: Array) -> Array:
        best = self._best(y, self._both(score))[0]
        return np.asarray(2 * (self.log_density(y, best) - self.log_density(y, score)).clip(0))

    def cdf(self, y: Array, score: Array) -> Array:
        return self._jump(np.clip(y, 0, 1), self._both(score))[1]

    def in_support(self, y: Array) -> Array:
        return np.asarray((y > 0) & (y < 1))

    def _both(self, score: Array) -> Array:
        return np.array([score, np.full(len(score), np.log(self._value))])

    def _terms(self, y: Array, scores: Array) -> tuple[Array, Array]:
        """Through Stirling's formula, so that nothing cancels at a large precision."""
        a, b = _shapes(scores)
        whole = a + b
        gap = y * b / whole - (1 - y) * a / whole
        with np.errstate(all="ignore"):
            of_a, of_b = _log_ratio(y, a / whole, gap), _log_ratio(1 - y, b / whole, -gap)
            errors = stirling_error(whole) - stirling_error(a) - stirling_error(b)
            by_a, by_b = of_a + digamma_excess(b, a), of_b + digamma_excess(a, b)
        values = a * of_a + b * of_b + errors + np.log(a * b / whole / (2 * np.pi)) / 2
        slopes = np.array([a * b / whole * (by_a - by_b), a * by_a + b * by_b])
        return values - np.log(y) - np.log1p(-y), slopes

    def _information(self, y: Array, scores: Array, observed: bool) -> Array:
        """The stand-in is the expected information."""
        a, b = _shapes(scores)
        mean, rest = a / (a + b), b / (a + b)
        of_a, of_b, of_both = (x**2 * trigamma_excess(x) for x in (a, b, a + b))
        first = a * rest + rest**2 * of_a + mean**2 * of_b
        cross, last = rest * of_a - mean * of_b, of_a + of_b - of_both
        if observed:
            by_score, by_precision = self._terms(y, scores)[1]
            first -= (rest - mean) * by_score
            cross, last = cross - by_score, last - by_precision
        return np.array([[first, cross], [cross, last]])

    def _start(self, y: Array, weights: Array) -> Array:
        """By the moments."""
        mean = np.average(y, weights=weights)
        share = np.average((y - mean) ** 2, weights=weights) / (mean * (1 - mean))
        return np.array([logit(mean), -logit(min(share, 0.9)) if np.ptp(y) else 0])

    def _jump(self, y: Array, scores: Array) -> tuple[Array, Array]:
        below = betainc(*_shapes(scores), y)
        return below, below

    def _best(self, y: Array, scores: Array) -> Array:
        """The score lies between 0 and logit(y), where digamma(a) - digamma(b) = logit(y)."""
        best = np.array([logit(y) / 2, scores[1]])
        reach = abs(best[0])
        for _ in range(HALVINGS):
            reach = reach / 2
            best[0] += np.sign(logit(y) - np.subtract(*digamma(_shapes(best)))) * reach
        return best

    def _interval(self, score: Array, std: Array, quantile: float, dispersion: float) -> Array:
        """The search is in logit(y)."""
        spread = np.sqrt(sum(1 / x + trigamma_excess(x) for x in _shapes(self._both(score))))
        search = Search(score, np.hypot(std, spread), False)

        def cdf(place: Array, scores: Array) -> Array:
            return self.cdf(expit(place), scores)

        with np.errstate(all="ignore"):
            ends = smooth_quantiles(cdf, score, std, spread.clip(max=1), quantile, search)
        return np.asarray(expit(ends))


def _shapes(scores: Array) -> tuple[Array, Array]:
    score, precision = scores[0].clip(-FAR, FAR), np.exp(scores[1])
    return precision * expit(score), precision * expit(-score)


def _log_ratio(share: Array, mean: Array, gap: Array) -> Array:
    """log(share / mean), where gap = share - mean."""
    return np.where(abs(gap) < mean / 2, np.log1p(gap / mean), np.log(share / mean))
