"""Log-likelihoods as functions of y and the score. None of them sees X."""

from mapreg._likelihoods.base import Likelihood, RowHessians
from mapreg._likelihoods.binomial import Binomial
from mapreg._likelihoods.categorical import Categorical
from mapreg._likelihoods.counts import NegativeBinomial, Poisson
from mapreg._likelihoods.gamma import Gamma
from mapreg._likelihoods.normal import Normal
from mapreg._likelihoods.student_t import StudentT
from mapreg._likelihoods.tweedie import Tweedie

__all__ = [
    "BY_NAME",
    "Binomial",
    "Categorical",
    "Gamma",
    "Likelihood",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "RowHessians",
    "StudentT",
    "Tweedie",
]

BY_NAME: dict[str, type[Likelihood]] = {
    "normal": Normal,
    "student_t": StudentT,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "gamma": Gamma,
    "tweedie": Tweedie,
    "binomial": Binomial,
}
