"""How y varies about its score, to give `MAPRegression` as `likelihood`."""

from mapreg._likelihoods import (
    Binomial,
    Gamma,
    Likelihood,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
    Tweedie,
)
from mapreg._saving.saved import claim as _claim

__all__ = [
    "Binomial",
    "Gamma",
    "Likelihood",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "StudentT",
    "Tweedie",
]

_claim(globals())
