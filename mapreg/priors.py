"""Beliefs about coefficients, to give an estimator as `prior`, alone or in a dict by column."""

from mapreg._priors.base import Prior
from mapreg._priors.families import (
    Cauchy,
    Fixed,
    Flat,
    Gaussian,
    GaussianLaplace,
    Jeffreys,
    Laplace,
    StudentT,
)
from mapreg._priors.joint import CorrelatedEffects, GroupLaplace, MultivariateGaussian, RandomWalk
from mapreg._saving.saved import claim as _claim

__all__ = [
    "Cauchy",
    "CorrelatedEffects",
    "Fixed",
    "Flat",
    "Gaussian",
    "GaussianLaplace",
    "GroupLaplace",
    "Jeffreys",
    "Laplace",
    "MultivariateGaussian",
    "Prior",
    "RandomWalk",
    "StudentT",
]

_claim(globals())
