"""The likelihood of logistic regression on two classes, or on shares."""

import numpy as np
from scipy.special import entr, expit, log_expit

from mapreg._likelihoods.base import Likelihood, RowHessians
from mapreg._typing import Array


class Binomial(Likelihood):
    """Shares of successes whose log-odds are the score. `sample_weight` counts a row's trials.

    y may be 0 or 1, or anything between. The log-density leaves out the binomial coefficient.
    `predict_interval` bounds the probability, not a new share.
    """

    def log_density(self, y: Array, score: Array) -> Array:
        return np.asarray(y * log_expit(score) + (1 - y) * log_expit(-score))

    def gradient(self, y: Array, score: Array) -> Array:
        return np.asarray(y * expit(-score) - (1 - y) * expit(score))

    def curvature(self, y: Array, score: Array) -> Array:
        odds = np.exp(-abs(score))  # since 1 - p rounds to zero beyond a score of 37
        return np.asarray(odds / (1 + odds) ** 2)

    def mean(self, score: Array) -> Array:
        return np.asarray(expit(score))

    def deviance(self, y: Array, score: Array) -> Array:
        return np.asarray(-2 * (self.log_density(y, score) + entr(y) + entr(1 - y)))

    def in_support(self, y: Array) -> Array:
        return np.asarray((y >= 0) & (y <= 1))

    _nonpositive = _self_concordant = _logit_link = True

    def _total(self, y: Array, score: Array, weights: Array | None) -> tuple[float, Array]:
        """The density and its gradient share one exponential: the odds of the rarer outcome."""
        score = score[0]
        odds = np.exp(-abs(score))
        wrong_side = np.subtract(y, ~np.signbit(score), dtype=float)
        slopes = np.copysign(odds / (1 + odds), score) + wrong_side
        values = wrong_side * score - np.log1p(odds)
        if weights is not None:
            values *= weights
            slopes *= weights
        return float(values.sum()), slopes[None]

    def _row_hessians(self, y: Array, score: Array) -> RowHessians:
        return RowHessians(self.curvature(y, score))

    def _held_out_loss(self, y: Array, score: Array) -> Array:
        values = np.subtract(y, score[0] > 0, dtype=float) * score[0]
        values -= np.log1p(np.exp(-abs(score[0])))
        return np.asarray(-2 * (values + entr(y) + entr(1 - y) if y.dtype == float else values))

    def _tally(self, y: Array, weights: Array | None) -> tuple[Array, Array]:
        """The weight of the failures and of the successes."""
        shares = (1 - y, y) if weights is None else ((1 - y) * weights, y * weights)
        return np.arange(2), np.array([share.sum(dtype=float) for share in shares])

    def _strata(self, y: Array) -> Array:
        return (y > 0).view(np.uint8)

    def _constant_score(self, y: Array, weights: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.diff(np.log(self._tally(y, weights)[1]))

    def _interval(self, score: Array, std: Array, quantile: float, dispersion: float) -> Array:
        return self.mean(score + np.outer([-quantile, quantile], std))
