"""The likelihood of logistic regression on three classes or more."""

import numpy as np
from scipy.special import expit, softmax

from mapreg._likelihoods.base import Likelihood, RowHessians
from mapreg._typing import Array


class Categorical(Likelihood):
    """Labels in range(n_classes) whose probabilities are the softmax of the scores.

    Its scores have a row for each class.
    """

    _nonpositive = _self_concordant = _logit_link = True

    def __init__(self, n_classes: int) -> None:
        self.n_classes = self._n_scores = n_classes

    def log_density(self, y: Array, score: Array) -> Array:
        return _log_density_and_gradient(y, score)[0]

    def gradient(self, y: Array, score: Array) -> Array:
        return _log_density_and_gradient(y, score)[1]

    def curvature(self, y: Array, score: Array) -> Array:
        return self._row_hessians(y, score).diagonal

    def mean(self, score: Array) -> Array:
        return np.asarray(softmax(score, axis=0))

    def _total(self, y: Array, score: Array, weights: Array | None) -> tuple[float, Array]:
        values, slopes = _log_density_and_gradient(y, score)
        if weights is not None:
            values *= weights
            slopes *= weights
        return float(values.sum()), slopes

    def _row_hessians(self, y: Array, score: Array) -> RowHessians:
        probability = np.exp(score - score.max(axis=0))
        probability /= probability.sum(axis=0)
        likely = probability > 0.5
        rest = np.where(likely, np.where(likely, 0, probability).sum(axis=0), 1 - probability)
        return RowHessians(probability * rest, probability)

    def _held_out_loss(self, y: Array, score: Array) -> Array:
        return -2 * self.log_density(y, score)

    def _tally(self, y: Array, weights: Array | None) -> tuple[Array, Array]:
        return np.arange(self.n_classes), np.bincount(y, weights, self.n_classes).astype(float)

    def _strata(self, y: Array) -> Array:
        return y

    def _constant_score(self, y: Array, weights: Array) -> Array:
        mass = self._tally(y, weights)[1]
        return np.log(mass) - np.log(mass).mean() if mass.all() else np.full(len(mass), np.inf)

    def _interval(self, score: Array, std: Array, quantile: float, dispersion: float) -> Array:
        """`score` is the log-odds of one class against the rest."""
        return np.asarray(expit(score + np.outer([-quantile, quantile], std)))


def _log_density_and_gradient(y: Array, score: Array) -> tuple[Array, Array]:
    label = y, np.arange(len(y))
    behind = score - score.max(axis=0)
    odds = np.exp(behind)
    label_odds = odds[label]
    # Summing the rivals alone keeps the digits of a probability near one.
    odds[label] = 0
    rivals = odds.sum(axis=0)
    odds[label] = -rivals
    odds /= -(label_odds + rivals)
    return behind[label] - np.log1p(label_odds - 1 + rivals), odds
