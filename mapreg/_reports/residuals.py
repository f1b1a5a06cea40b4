"""Randomised quantile residuals (Dunn and Smyth 1996)."""

import numpy as np
from scipy.special import betainc, ndtri

from mapreg._likelihoods.base import Likelihood
from mapreg._typing import Array

LEAST = 2.0**-53  # the gap between 1 and the largest float below it


def quantile_residuals(
    likelihood: Likelihood, y: Array, score: Array, precisions: Array, uniform: Array
) -> Array:
    """Phi^-1(F(y-) + uniform * (F(y) - F(y-))), where F is the row's distribution function.

    Each row is the mean of as many observations as its precision.
    """
    if likelihood._logit_link and type(likelihood).cdf is Likelihood.cdf:
        trials = np.maximum(precisions.round(), 1)
        successes = (y * precisions).round()
        below = _binomial_cdf(successes - 1, trials, likelihood.mean(score))
        at = _binomial_cdf(successes, trials, likelihood.mean(score))
    else:
        if likelihood._counts:  # a rate has no distribution, but its total has
            y = (y * precisions).round()
            score = score + np.log(precisions)
            precisions = precisions if likelihood._joint else np.ones(len(y))
        below, at = np.empty((2, len(y)))
        # A likelihood holds one dispersion, so precisions that agree to 0.1% are taken together.
        levels, codes = np.unique(np.log(precisions).round(3), return_inverse=True)
        members = np.split(np.argsort(codes), np.bincount(codes).cumsum()[:-1])
        for level, rows in zip(levels, members, strict=True):
            variance = (likelihood._estimate or 0) / np.exp(level)
            scaled = likelihood._filled(variance) if level else likelihood
            below[rows], at[rows] = _jump(scaled, y[rows], score[rows])
    return np.asarray(ndtri((below + uniform * (at - below)).clip(LEAST, 1 - LEAST)))


def _jump(likelihood: Likelihood, y: Array, score: Array) -> tuple[Array, Array]:
    """The distribution function just below y, and at it."""
    below = y - np.maximum(4 * np.spacing(abs(y)), 1e-12 * (y == 0))  # clear of a cdf's rounding
    return likelihood._call("cdf", below, score), likelihood._call("cdf", y, score)


def _binomial_cdf(k: Array, trials: Array, chance: Array) -> Array:
    inside = betainc(np.maximum(trials - k, 1), np.maximum(k + 1, 1), 1 - chance)
    return np.where(k < 0, 0, np.where(k >= trials, 1, inside))
