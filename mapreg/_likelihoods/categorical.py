"""The likelihood of logistic regression on three classes or more."""

import numpy as np
from scipy.special import expit, logsumexp, softmax

from mapreg._likelihoods.binomial import shrinkage
from mapreg._likelihoods.curvature import Softmax
from mapreg._likelihoods.family import Family
from mapreg._likelihoods.response import Response
from mapreg._terms.layout import Predictor
from mapreg._typing import Array


class Categorical(Family):
    """Labels in range(n_classes) whose probabilities are the softmax of a score for each class."""

    link = "logit"
    support = "shares"
    nonpositive = self_concordant = shift_invariant = True

    def __init__(self, n_classes: int) -> None:
        self.n_classes = n_classes

    @property
    def predictors(self) -> list[Predictor]:
        return [Predictor()] * self.n_classes

    def row_terms(self, response: Response, scores: Array) -> tuple[Array, Array]:
        return _log_density_and_gradient(response.y, scores)

    def row_curvature(self, response: Response, scores: Array) -> Softmax:
        probability = np.exp(scores - scores.max(axis=0))
        probability /= probability.sum(axis=0)
        likely = probability > 0.5
        rest = np.where(likely, np.where(likely, 0, probability).sum(axis=0), 1 - probability)
        return Softmax(probability * rest, probability)

    def damped_curvature(self, response: Response, scores: Array) -> Softmax:
        shrink = shrinkage(scores)
        return self.row_curvature(response, scores * shrink).weighted(shrink)

    def tally(self, y: Array, weights: Array | None) -> tuple[Array, Array]:
        return np.arange(self.n_classes), np.bincount(y, weights, self.n_classes).astype(float)

    def strata(self, y: Array) -> Array:
        return y

    def start(self, y: Array, weights: Array) -> Array:
        mass = self.tally(y, weights)[1]
        return np.log(mass) - np.log(mass).mean() if mass.all() else np.full(len(mass), np.inf)

    def expected_value(self, scores: Array) -> Array:
        return np.asarray(softmax(scores, axis=0))

    def interval(self, scores: Array, roots: Array, quantile: float, dispersion: float) -> Array:
        return self.mean_interval(scores, roots, quantile)

    def mean_interval(self, scores: Array, roots: Array, quantile: float) -> Array:
        """For each probability, by the delta method on the class's log-odds against the rest."""
        ends = []
        for k, (score, root) in enumerate(zip(scores, roots, strict=True)):
            rivals = np.where(np.arange(len(scores))[:, None] == k, -np.inf, scores)
            contrast = root - np.einsum("ki,kij->ij", softmax(rivals, axis=0), roots)
            reach = np.outer([-quantile, quantile], np.linalg.norm(contrast, axis=1))
            ends.append(expit(score - logsumexp(rivals, axis=0) + reach))
        return np.stack(ends, axis=-1)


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
