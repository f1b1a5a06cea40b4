"""Likelihoods and a prior written as a user would, outside the package."""

import numpy as np
from scipy import special, stats

from mapreg.likelihoods import Likelihood
from mapreg.priors import Prior


class Waiting(Likelihood):
    """Exponential waits, in four methods. Its log-density is positive for short ones."""

    def log_density(self, y, score):
        return -score - y * np.exp(-score)

    def gradient(self, y, score):
        return y * np.exp(-score) - 1

    def curvature(self, y, score):
        return y * np.exp(-score)

    def mean(self, score):
        return np.exp(score)


class Counts(Likelihood):
    """Poisson counts, with every optional method but the information."""

    def log_density(self, y, score):
        return y * score - np.exp(score) - special.gammaln(y + 1)

    def gradient(self, y, score):
        return y - np.exp(score)

    def curvature(self, y, score):
        return np.exp(score)

    def mean(self, score):
        return np.exp(score)

    def deviance(self, y, score):
        return 2 * special.kl_div(y, np.exp(score))

    def cdf(self, y, score):
        return stats.poisson.cdf(y, np.exp(score))

    def in_support(self, y):
        return y >= 0


class Robust(Likelihood):
    """Student's t on 4 degrees of freedom. Its curvature is the stand-in of reweighting."""

    def __init__(self, scale=1.0):
        self.scale = scale

    def log_density(self, y, score):
        return -2.5 * np.log1p(((y - score) / self.scale) ** 2 / 4)

    def gradient(self, y, score):
        return (y - score) * self.curvature(y, score)

    def curvature(self, y, score):
        return 5 / (4 * self.scale**2 + (y - score) ** 2)

    def mean(self, score):
        return score


class Logistic(Prior):
    """A user's own family."""

    def log_density(self, z):
        return stats.logistic.logpdf(z)

    def gradient(self, z):
        return -np.tanh(z / 2)

    def curvature(self, z):
        return 2 * special.expit(z) * special.expit(-z)
