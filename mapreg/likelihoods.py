"""How y varies about its score, to give `MAPRegression` as `likelihood`."""

from mapreg._likelihoods import Binomial, Likelihood, Normal
from mapreg._saving import claim as _claim

__all__ = ["Binomial", "Likelihood", "Normal"]

_claim(globals())
