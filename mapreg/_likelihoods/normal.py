"""The likelihood of linear regression."""

from copy import copy
from math import log, pi
from typing import Self

import numpy as np
from scipy.special import ndtr

from mapreg._likelihoods.curvature import Curvature, Diagonal
from mapreg._likelihoods.density import BuiltIn
from mapreg._likelihoods.family import Parameter
from mapreg._likelihoods.response import Response
from mapreg._typing import Array


class Normal(BuiltIn):
    """Targets scattered normally about the score: least squares.

    Parameters
    ----------
    scale : float, optional
        The standard deviation of the noise. By default a fit estimates it, as
        `MAPLinearRegression` does its `noise_scale`; until then the methods here take it for 1.
    """

    def __init__(self, scale: float | None = None) -> None:
        self.scale = scale

    def log_density(self, y: Array, score: Array) -> Array:
        scale = self.scale or 1.0
        return np.asarray(-(((y - score) / scale) ** 2 + log(2 * pi * scale**2)) / 2)

    def gradient(self, y: Array, score: Array) -> Array:
        return np.asarray((y - score) / (self.scale or 1.0) ** 2)

    def curvature(self, y: Array, score: Array) -> Array:
        return np.full(np.shape(score), (self.scale or 1.0) ** -2)

    def mean(self, score: Array) -> Array:
        return score

    def deviance(self, y: Array, score: Array) -> Array:
        """Return the squared residual. As is usual, it is not divided by the variance."""
        return np.asarray((y - score) ** 2)

    def cdf(self, y: Array, score: Array) -> Array:
        return np.asarray(ndtr((y - score) / (self.scale or 1.0)))

    # The pipeline works at unit variance, and multiplies the log-prior by the variance instead.

    link = "identity"
    quadratic = nonpositive = self_concordant = True
    _parameter = "scale"

    @property
    def parameter(self) -> Parameter:
        variance = None if self.scale is None else float(self.scale) ** 2
        return Parameter(self._parameter, variance, variance)

    def with_variance(self, variance: float) -> Self:
        filled = copy(self)
        filled.scale = variance**0.5
        return filled

    def value_and_gradient(self, response: Response, scores: Array) -> tuple[float, Array]:
        residual = response.y - scores
        slopes = residual if response.weights is None else residual * response.weights
        return -float(np.einsum("ki,ki->", slopes, residual)) / 2, slopes

    def row_curvature(self, response: Response, scores: Array) -> Curvature:
        return Diagonal(np.ones_like(scores))

    def held_out_loss(self, response: Response, scores: Array) -> Array:
        return self.deviance(response.y, scores[0])

    def tally(self, y: Array, weights: Array | None) -> tuple[Array, Array]:
        """Two values with the mean and the variance of y."""
        mean = np.average(y, weights=weights)
        spread = np.average((y - mean) ** 2, weights=weights) ** 0.5
        weight = len(y) if weights is None else weights.sum()
        return np.array([mean - spread, mean + spread]), np.full(2, weight / 2)

    def start(self, y: Array, weights: Array) -> Array:
        return np.array([np.average(y, weights=weights)])

    def _interval(self, score: Array, std: Array, quantile: float, dispersion: float) -> Array:
        return np.asarray(score + np.outer([-quantile, quantile], np.sqrt(std**2 + dispersion)))
