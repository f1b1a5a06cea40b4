"""Beliefs about coefficients, to give an estimator as `prior`, alone or in a dict by column."""

from mapreg._priors.base import Prior
from mapreg._priors.families import Cauchy, Flat, Gaussian, GaussianLaplace, Laplace, StudentT

__all__ = ["Cauchy", "Flat", "Gaussian", "GaussianLaplace", "Laplace", "Prior", "StudentT"]

for _name in __all__:  # pickles name this path, so the code behind it is free to move
    globals()[_name].__module__ = __name__
