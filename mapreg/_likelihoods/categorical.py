"""The likelihood of logistic regression on three classes or more."""

import numpy as np

from mapreg._likelihoods.base import Likelihood, RowCurvature
from mapreg._typing import Array


class Categorical(Likelihood):
    """Labels in range(n_scores) whose probabilities are the softmax of the scores."""

    def __init__(self, n_classes: int) -> None:
        self.n_scores = n_classes

    def evaluate(self, y: Array, score: Array) -> tuple[Array, Array]:
        own = y, np.arange(len(y))
        behind = score - score.max(axis=0)
        odds = np.exp(behind)
        own_odds = odds[own]
        # Summing the rivals alone keeps the digits of a probability near one.
        odds[own] = 0
        rivals = odds.sum(axis=0)
        odds[own] = -rivals
        odds /= -(own_odds + rivals)
        return behind[own] - np.log1p(own_odds - 1 + rivals), odds

    def curvature(self, score: Array) -> RowCurvature:
        probability = np.exp(score - score.max(axis=0))
        probability /= probability.sum(axis=0)
        likely = probability > 0.5
        rest = np.where(likely, np.where(likely, 0, probability).sum(axis=0), 1 - probability)
        return RowCurvature(probability * rest, probability)

    def constant_score(self, y: Array, weights: Array | None) -> Array:
        score: Array = np.log(np.bincount(y, weights, minlength=self.n_scores))
        score -= score.mean()
        return score
