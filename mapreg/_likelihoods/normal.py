"""The likelihood of linear regression."""

import numpy as np

from mapreg._likelihoods.base import Likelihood, RowCurvature
from mapreg._typing import Array


class Normal(Likelihood):
    """Targets scattered about the score with unit variance; the prior carries the noise."""

    quadratic = True

    def evaluate(self, y: Array, score: Array) -> tuple[Array, Array]:
        residual = y - score
        return -0.5 * residual[0] ** 2, residual

    def curvature(self, score: Array) -> RowCurvature:
        return RowCurvature(np.ones_like(score))

    def constant_score(self, y: Array, weights: Array | None) -> Array:
        return np.array([np.average(y, weights=weights)])
