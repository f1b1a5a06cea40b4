"""The Tweedie distribution of mean 1, to which any other can be rescaled (Dunn and Smyth 2005).

`variation` is the logarithm of its variance. Under a power of 2 it is a series over the number of
amounts. Above 2 that series cancels, so it is Zolotarev's (1986) integral for a stable law.
"""

from collections.abc import Callable

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import expit, gammainc, logsumexp, roots_legendre

from mapreg._likelihoods.numerics import in_batches, stirling_error
from mapreg._typing import Array

NORMAL = -20.0  # a variation under which the saddlepoint density is right to nine digits
WIDEST = 300.0  # a variation that still has an exponential
REACH = 7  # standard deviations of the terms that are summed
STEP = 0.04  # between the knots of a spline, which is then right to about nine digits


def loss(y: Array, power: float) -> Array:
    """Half the unit deviance."""
    return np.asarray((np.expm1((2 - power) * np.log(y)) / (2 - power) - (y - 1)) / (1 - power))


def log_density_at_mean(variation: Array, power: float) -> Array:
    """The log-density at y = 1, the mean, for each `variation`.

    It is smooth, so many rows share a spline through a few exact values.
    """
    if not len(variation):
        return variation
    exact = _by_series if power < 2 else _by_integral
    within = variation.clip(NORMAL, WIDEST)
    # Near a power of 1 the density has a peak for each whole number of amounts.
    count = int(np.ptp(within) / (STEP * min(power - 1, 1 / (power - 1)))) + 4
    knots = np.linspace(within.min() - STEP, within.max() + STEP, min(count, len(within)))
    found = in_batches(lambda batch: exact(batch, power), knots if count < len(within) else within)
    if count < len(within):
        found = CubicSpline(knots, found)(within)
    return np.asarray(found - np.minimum(variation - NORMAL, 0) / 2)


def cdf(y: Array, variation: Array, power: float) -> Array:
    way: Callable[..., Array] = _cdf_by_series if power < 2 else _cdf_by_quadrature
    return in_batches(lambda *batch: way(*batch, power), y, variation.clip(1.5 * NORMAL, WIDEST))


def _terms(variation: Array, power: float, spread: float) -> tuple[Array, Array, Array, float]:
    """The numbers of amounts that matter, their stride, their mean, and one amount's shape.

    Their variance is `spread` times their mean. Where they are many and vary smoothly, a sum with
    strides of a standard deviation is right to nine digits.
    """
    mean = np.exp(-variation)[:, None] / (2 - power)
    reach = REACH * np.sqrt(mean * spread) + REACH
    stride = np.where(mean > 30, np.floor(np.sqrt(mean * (power - 1))).clip(1), 1)
    first = np.floor(mean - reach).clip(1)
    count = int(((mean + reach - first) / stride).max()) + 2
    return first + stride * np.arange(count), stride, mean, (2 - power) / (power - 1)


def _poisson_loss(count: Array, mean: Array) -> Array:
    return np.asarray(count * np.log1p((count - mean) / mean) - (count - mean))


def _by_series(variation: Array, power: float) -> Array:
    count, stride, mean, shape = _terms(variation, power, power - 1)
    terms = (1 + shape) * _poisson_loss(count, mean) + stirling_error(count)
    terms += stirling_error(count * shape)
    least = terms.min(axis=1, keepdims=True)
    total = (np.exp(least - terms) * stride).sum(axis=1)
    return np.asarray(np.log(total * shape**0.5 / (2 * np.pi)) - least[:, 0])


def _cdf_by_series(y: Array, variation: Array, power: float) -> Array:
    count, stride, mean, shape = _terms(variation, power, 1.0)
    chance = np.exp(-_poisson_loss(count, mean) - stirling_error(count))
    chance *= stride / np.sqrt(2 * np.pi * count)
    rows, terms = np.nonzero(chance > 1e-15)
    below = gammainc(count[rows, terms] * shape, (y * mean[:, 0] * shape)[rows])
    return np.asarray(np.exp(-mean[:, 0]) + np.bincount(rows, chance[rows, terms] * below, len(y)))


def _by_integral(variation: Array, power: float) -> Array:
    """The log-density at the mean for a power above 2, from Zolotarev's integral.

    The trapezoid rule runs in the log-odds of the angle, which resolves both of its ends.
    """
    index = (power - 2) / (power - 1)
    step = 0.25 / (power - 1)
    odds = np.arange(-35, 35, step)
    angle = np.pi * expit(odds)
    rest = np.pi * expit(-odds)
    growth = index * np.log(np.sin(index * angle) / index) - np.log(np.sin(np.minimum(angle, rest)))
    growth += (1 - index) * np.log(np.sin((1 - index) * angle) / (1 - index))
    growth = np.where(angle < 1e-3, index * angle**2 / 2, growth * (power - 1))
    rate = np.exp(-variation)[:, None] / ((power - 1) * (power - 2))
    terms = np.log(rate * angle * rest / np.pi**2) + growth - rate * np.expm1(growth)
    return np.asarray(logsumexp(terms, axis=1) + np.log(step * (power - 2)))


def _cdf_by_quadrature(y: Array, variation: Array, power: float) -> Array:
    """The density of log(y), from there to where the tail on that side has died away."""
    variance = np.exp(variation)
    start = np.fmin(np.log(y).clip(-WIDEST), WIDEST)
    side = np.where(start > 0, 1, -1)
    end = side * np.sqrt(variance).clip(max=1)
    while (short := loss(np.exp(end), power) < 30 * variance).any():
        end[short] *= 1.25
    nodes, weights = roots_legendre(48)
    half = (side * (end - start)).clip(0) / 2
    places = (end - side * half)[:, None] + np.outer(half, nodes)
    peaks = log_density_at_mean((variation[:, None] + (power - 2) * places).ravel(), power)
    density = np.exp(peaks.reshape(places.shape) - loss(np.exp(places), power) / variance[:, None])
    tail = density @ weights * half
    return np.asarray(np.where(side > 0, 1 - tail, tail))
