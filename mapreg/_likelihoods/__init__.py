"""Log-likelihoods as functions of the score. None of them sees X."""

from mapreg._likelihoods.base import Likelihood, RowCurvature
from mapreg._likelihoods.binomial import Bernoulli
from mapreg._likelihoods.categorical import Categorical
from mapreg._likelihoods.normal import Normal

__all__ = ["Bernoulli", "Categorical", "Likelihood", "Normal", "RowCurvature"]
