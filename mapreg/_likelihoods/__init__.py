"""Log-likelihoods as functions of y and the score. None of them sees X."""

from typing import Any

from mapreg._likelihoods.base import Likelihood
from mapreg._likelihoods.binomial import Binomial
from mapreg._likelihoods.categorical import Categorical
from mapreg._likelihoods.counts import NegativeBinomial, Poisson
from mapreg._likelihoods.density import BuiltIn, family_of
from mapreg._likelihoods.family import Family
from mapreg._likelihoods.gamma import Gamma
from mapreg._likelihoods.normal import Normal
from mapreg._likelihoods.response import Response
from mapreg._likelihoods.student_t import StudentT
from mapreg._likelihoods.tweedie import Tweedie

__all__ = [
    "BY_NAME",
    "Binomial",
    "Categorical",
    "Family",
    "Gamma",
    "Likelihood",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "Response",
    "StudentT",
    "Tweedie",
    "checked_likelihood",
    "family_of",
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


def checked_likelihood(given: Any) -> Any:
    """The likelihood that an estimator's argument stands for."""
    if isinstance(given, str) and given in BY_NAME:
        return BY_NAME[given]()
    if not isinstance(given, Likelihood | Family):
        hint = ""
        if isinstance(given, type) and issubclass(given, Likelihood):
            hint = f" That is a class: write {given.__name__}()."
        elif hasattr(given, "kink") or str(given) in ("gaussian", "laplace", "flat"):
            hint = " That is a prior: give it as prior."
            if type(given).__name__ == "StudentT":
                hint += " The likelihood of that name is mapreg.likelihoods.StudentT."
        raise ValueError(
            f"likelihood must be one of {', '.join(map(repr, BY_NAME))}, or an instance of a "
            f"subclass of mapreg.likelihoods.Likelihood; got {given!r}.{hint}"
        )
    if isinstance(given, BuiltIn) and family_of(given) is given:
        given._check()
    return given
