"""The likelihood of logistic regression on two classes."""

import numpy as np

from mapreg._likelihoods.base import Likelihood, RowCurvature
from mapreg._typing import Array


class Bernoulli(Likelihood):
    """Labels in {0, 1} whose log-odds are the score.

    Everything goes through exp(-abs(score)), since 1 - p rounds to zero beyond a score of 37.
    """

    def evaluate(self, y: Array, score: Array) -> tuple[Array, Array]:
        shortfall, odds, slopes = _parts(y, score)
        return shortfall - np.log1p(odds), slopes

    def total(self, y: Array, score: Array, weights: Array | None) -> tuple[float, Array]:
        if weights is not None:
            return super().total(y, score, weights)
        shortfall, odds, slopes = _parts(y, score)
        # Logarithms are dear, and log1p(a) + log1p(b) = log1p(a + b + a * b) loses no digits.
        while len(odds) > max(len(y) // 16, 512):
            half = len(odds) // 2
            odds[:half] += odds[-half:] * (1 + odds[:half])
            odds = odds[:-half]
        return float(shortfall.sum() - np.log1p(odds).sum()), slopes

    def curvature(self, score: Array) -> RowCurvature:
        odds = np.exp(-abs(score))
        odds /= (1 + odds) ** 2
        return RowCurvature(odds)

    def constant_score(self, y: Array, weights: Array | None) -> Array:
        return np.diff(np.log(np.bincount(y, weights, minlength=2)))


def _parts(y: Array, score: Array) -> tuple[Array, Array, Array]:
    """Each row's margin if it is on the wrong side, the odds of its rarer label, and its slope."""
    sign = 2.0 * y - 1
    margin = sign * score[0]
    odds = np.exp(-abs(margin))
    missed = np.maximum(odds, margin < 0) / (1 + odds)
    return np.minimum(margin, 0), odds, (sign * missed)[None]
