"""The likelihood of logistic regression on two classes."""

import numpy as np

from mapreg._likelihoods.base import Likelihood, RowCurvature
from mapreg._typing import Array


class Bernoulli(Likelihood):
    """Labels in {0, 1} whose log-odds are the score.

    Everything goes through exp(-abs(score)), since 1 - p rounds to zero beyond a score of 37.
    """

    def evaluate(self, y: Array, score: Array) -> tuple[Array, Array]:
        sign = 2.0 * y - 1
        margin = sign * score[0]
        odds = np.exp(-abs(margin))
        missed = np.maximum(odds, margin < 0) / (1 + odds)
        return np.minimum(margin, 0) - np.log1p(odds), (sign * missed)[None]

    def curvature(self, score: Array) -> RowCurvature:
        odds = np.exp(-abs(score))
        odds /= (1 + odds) ** 2
        return RowCurvature(odds)

    def constant_score(self, y: Array, weights: Array | None) -> Array:
        return np.diff(np.log(np.bincount(y, weights, minlength=2)))
