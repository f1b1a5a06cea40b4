"""The likelihood of positive amounts whose spread grows with their mean."""

from typing import Any

import numpy as np
from scipy.special import gammainc

from mapreg._likelihoods.deviance import LINEAR, PowerVariance, over_mean
from mapreg._likelihoods.numerics import stirling_error
from mapreg._typing import Array


class Gamma(PowerVariance):
    """Positive amounts whose mean is ``exp(score)``, with a variance of ``dispersion * mean**2``.

    Parameters
    ----------
    dispersion : float, optional
        One over the distribution's shape. By default a fit estimates it by Pearson's statistic;
        until then the methods here take it for 1.
    """

    power = 2

    def __init__(self, dispersion: float | None = None) -> None:
        self.dispersion = dispersion

    def in_support(self, y: Array) -> Array:
        return np.asarray(y > 0)

    def _loss(self, y: Array, score: Array) -> tuple[Array, Array]:
        ratio = y * np.exp(-(near := np.minimum(score, LINEAR)))
        excess = ratio - 1
        return excess - np.log(ratio) + (score - near), excess

    def _curvature(self, y: Array, score: Array) -> Array:
        return np.asarray(y * np.exp(-score))

    def _peak(self, y: Array, precision: Any) -> Array:
        shape = precision / self._divisor
        return np.asarray(np.log(shape / (2 * np.pi)) / 2 - stirling_error(shape) - np.log(y))

    def _smooth_cdf(self, y: Array, score: Array) -> Array:
        shape = 1 / self._divisor
        return np.asarray(gammainc(shape, shape * over_mean(np.maximum(y, 0), score)))
