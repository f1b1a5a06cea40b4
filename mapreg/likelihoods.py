"""How y varies about its score, to give an estimator as `likelihood`."""

from mapreg._likelihoods import (
    Beta,
    Binomial,
    Cox,
    Gamma,
    Likelihood,
    LogNormal,
    NegativeBinomial,
    Normal,
    Ordinal,
    Poisson,
    StudentT,
    Tweedie,
    Weibull,
    ZeroInflated,
)
from mapreg._saving.saved import claim as _claim

__all__ = [
    "Beta",
    "Binomial",
    "Cox",
    "Gamma",
    "Likelihood",
    "LogNormal",
    "NegativeBinomial",
    "Normal",
    "Ordinal",
    "Poisson",
    "StudentT",
    "Tweedie",
    "Weibull",
    "ZeroInflated",
]

_claim(globals())
