"""Log-likelihoods as functions of y and the score. None of them sees X."""

from mapreg._likelihoods.base import Likelihood, RowHessians
from mapreg._likelihoods.binomial import Binomial
from mapreg._likelihoods.categorical import Categorical
from mapreg._likelihoods.normal import Normal

__all__ = ["BY_NAME", "Binomial", "Categorical", "Likelihood", "Normal", "RowHessians"]

BY_NAME: dict[str, type[Likelihood]] = {"normal": Normal, "binomial": Binomial}
