"""Likelihoods for counts."""

from collections.abc import Callable
from copy import copy
from typing import Any, Self

import numpy as np
from scipy.special import betainc, gammainc, gammaincc

from mapreg._likelihoods.deviance import LINEAR, LogLink, PowerVariance
from mapreg._likelihoods.family import Family, Parameter
from mapreg._likelihoods.numerics import digamma_excess, small_counts, stirling_error
from mapreg._typing import Array

NEARLY_NONE = np.nextafter(-1, 0)  # a relative change whose logarithm is finite, for a y of zero
TINY = np.finfo(float).tiny  # zero times its logarithm is zero
UNDETECTABLE = 1e-6  # an excess of the variance over the mean, as a share of it
HUGE_COUNT = 1e15  # past which counts are as good as continuous, and the incomplete beta overflows


class Poisson(PowerVariance):
    """Counts, or rates, whose mean is ``exp(score)`` and whose variance is `dispersion` times that.

    Parameters
    ----------
    dispersion : float or None, default=1
        Any other value than 1 makes it quasi-Poisson, and None has a fit estimate it by Pearson's
        statistic. The log-density is then the extended quasi-likelihood (Nelder and Pregibon
        1987). A new y is negative binomial with that variance, or Poisson if that would be wider.
    """

    power = 1
    support = "counts"

    def __init__(self, dispersion: float | None = 1) -> None:
        self.dispersion = dispersion

    def _loss(self, y: Array, score: Array) -> tuple[Array, Array]:
        is_far = not np.min(score, initial=0) > -LINEAR
        mean = np.exp(
            near := np.where(y > 0, np.maximum(score, -LINEAR), score) if is_far else score
        )
        # Both terms see the same rounded ratio, so its error cancels however large the counts.
        ratio = np.fmax(y / mean, TINY)
        logs = np.log(ratio) + (near - score) if is_far else np.log(ratio)
        return y * logs - mean * (ratio - 1), y - mean

    def _curvature(self, y: Array, score: Array) -> Array:
        return np.asarray(np.exp(score))

    def expected_information(self, score: Array) -> tuple[Array, Array]:
        if self.dispersion != 1:
            return super().expected_information(score)
        return np.exp(score), np.exp(score)

    def _peak(self, y: Array, precision: Any) -> Array:
        return np.asarray(count_peak(y * precision, None) - np.log(self._divisor) / 2)

    def _smooth_cdf(self, y: Array, score: Array) -> Array:
        mean = np.exp(score)
        excess = self._divisor - 1
        return count_cdf(y, mean, mean / excess if excess > UNDETECTABLE else None)


class NegativeBinomial(LogLink):
    """Counts whose mean is ``exp(score)``, and whose variance is ``mean + mean**2 / shape``.

    Parameters
    ----------
    shape : float, optional
        R's theta. Infinity gives `Poisson`. By default a fit estimates it by maximum likelihood,
        jointly with the coefficients; until then the methods here take it for 1.
    """

    _parameter = "shape"
    support = "counts"
    case_weights = True
    _divisor = 1.0

    def __init__(self, shape: float | None = None) -> None:
        self.shape = shape

    @property
    def parameter(self) -> Parameter:
        """The variance is 1 / shape, in which the likelihood is regular at Poisson's."""
        return Parameter(self._parameter, None if self.shape is None else 1 / self.shape, 1.0, True)

    def with_variance(self, variance: float) -> Self:
        filled = copy(self)
        filled.shape = 1 / float(variance) if variance else np.inf
        return filled

    def contains(self, other: Family) -> bool:
        is_poisson = type(other) is Poisson and other.parameter.variance == 1
        return (is_poisson and self.shape is None) or super().contains(other)

    def search_range(self, y: Array, weights: Array, count: float) -> tuple[float, float]:
        mean = np.average(y, weights=weights) or 1.0
        excess = (np.average((y - mean) ** 2, weights=weights) - mean) / mean**2
        scale = weights.sum() / count  # of a precision weight
        return scale * np.clip(excess, 0.01 / (1 + mean), 5), UNDETECTABLE / (1 + mean)

    def _loss(self, y: Array, score: Array) -> tuple[Array, Array]:
        if (shape := self.shape or 1.0) == np.inf:
            return Poisson()._loss(y, score)
        return negative_binomial_loss(y, score, shape)

    def _curvature(self, y: Array, score: Array) -> Array:
        mean = np.exp(np.minimum(score, LINEAR))
        shape = self.shape or 1.0
        return np.asarray(mean / (1 + mean / shape) * (1 + y / shape) / (1 + mean / shape))

    def _expected_information(self, score: Array) -> Array:
        return np.asarray(1 / (np.exp(-score) + 1 / (self.shape or 1.0)))

    def _peak(self, y: Array, precision: Any) -> Array:
        return count_peak(y * precision, (self.shape or 1.0) * precision)

    def _estimating_terms(self, y: Array, score: Array, precision: Any) -> Array:
        """A step of Fisher scoring in the overdispersion (Lawless 1987)."""
        if (shape := self.shape or 1.0) == np.inf:
            mean = np.exp(score)
            return np.array([(precision * (y - mean) ** 2 - y) / 2, mean**2 / 2])
        mean = np.exp(near := np.minimum(score, LINEAR))
        by_shape = _log_ratio(y, mean, shape) + (near - score) - (y - mean) / (mean + shape)
        by_shape += tabulated(digamma_excess, y * precision, shape * precision)
        inflation = 1 + mean / shape
        information = (mean / inflation) * mean / (inflation + 1 / (shape * precision)) / 2
        return np.array([information / shape - shape**2 * precision * by_shape, information])

    def pearson_terms(self, y: Array, scores: Array) -> tuple[Array, Array, float]:
        """The residual is the gradient, so that large means do not swamp the rest."""
        mean = self.mean(scores[0])
        excess = self.parameter.variance or 0.0
        return (y - mean) / (1 + excess * mean), mean / (1 + excess * mean), 6 * excess

    def _smooth_cdf(self, y: Array, score: Array) -> Array:
        return count_cdf(y, np.exp(score), None if self.shape == np.inf else self.shape or 1.0)


def negative_binomial_loss(y: Array, score: Array, shape: Any) -> tuple[Array, Array]:
    """Half the unit deviance, and minus its derivative in the score."""
    mean = np.exp(near := score.clip(-LINEAR, LINEAR))
    residual = y - mean
    # y log(y / mean) - (y + shape) log((y + shape) / (mean + shape)), so that nothing cancels.
    log_relative = np.log1p(np.fmax(residual / (mean * (1 + y / shape)), NEARLY_NONE))
    loss = y * log_relative - shape * _log_ratio(y, mean, shape)
    slope = residual / (1 + mean / shape)
    return loss + slope * (near - score), slope


def count_peak(y: Array, shape: Any) -> Array:
    """The negative binomial's log-density at a mean of y, or Poisson's if there is no shape."""
    with np.errstate(all="ignore"):  # at a y of zero
        return tabulated(_poisson_peak, y) if shape is None else tabulated(_peak, y, shape)


def tabulated(function: Callable[..., Array], y: Array, *shape: Any) -> Array:
    """Special functions are dear, and counts take few values."""
    if any(map(np.ndim, shape)) or (counts := small_counts(y)) is None:
        return function(y, *shape)
    return np.asarray(function(np.arange(counts.max() + 1.0), *shape)[counts])


def _peak(y: Array, shape: Any) -> Array:
    rest = stirling_error(y + shape) - stirling_error(shape) - np.log1p(y / shape) / 2
    return np.asarray(_poisson_peak(y) + rest)


def _poisson_peak(y: Array) -> Array:
    return np.where(y > 0, -np.log(2 * np.pi * y) / 2 - stirling_error(y), 0)


def _log_ratio(y: Array, mean: Array, shape: float) -> Array:
    """log((y + shape) / (mean + shape)), to full precision whether it is small or large."""
    return np.asarray(
        np.copysign(np.log1p(abs(y - mean) / (np.minimum(y, mean) + shape)), y - mean)
    )


def count_cdf(y: Array, mean: Array, shape: Any) -> Array:
    """The negative binomial's, or Poisson's if there is no shape."""
    if shape is None:
        below = gammaincc(y + 1, mean)
    else:
        below = betainc(shape, y + 1, shape / (shape + mean))
        if (huge := y > HUGE_COUNT).any():  # a gamma distribution of the same mean and variance
            fitted = 1 / (1 / mean + 1 / shape)
            below = np.where(huge, gammainc(fitted, fitted * (y / mean)), below)
    return np.where((y < 0) | (mean == np.inf), 0, below)
