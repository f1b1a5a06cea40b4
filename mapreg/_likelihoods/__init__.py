"""Log-likelihoods as functions of y and the score. None of them sees X."""

from typing import Any

from mapreg._likelihoods.base import Likelihood
from mapreg._likelihoods.beta import Beta
from mapreg._likelihoods.binomial import Binomial
from mapreg._likelihoods.categorical import Categorical
from mapreg._likelihoods.counts import NegativeBinomial, Poisson
from mapreg._likelihoods.cox import Cox
from mapreg._likelihoods.density import family_of
from mapreg._likelihoods.family import Family
from mapreg._likelihoods.gamma import Gamma
from mapreg._likelihoods.normal import Normal
from mapreg._likelihoods.ordinal import Ordinal
from mapreg._likelihoods.response import Response
from mapreg._likelihoods.student_t import StudentT
from mapreg._likelihoods.survival import LogNormal, Survival, Weibull
from mapreg._likelihoods.tweedie import Tweedie
from mapreg._likelihoods.zero_inflated import ZeroInflated

__all__ = [
    "BY_NAME",
    "Beta",
    "Binomial",
    "Categorical",
    "Cox",
    "Family",
    "Gamma",
    "Likelihood",
    "LogNormal",
    "NegativeBinomial",
    "Normal",
    "Ordinal",
    "Poisson",
    "Response",
    "StudentT",
    "Survival",
    "Tweedie",
    "Weibull",
    "ZeroInflated",
    "checked_likelihood",
    "checked_survival",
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
    "beta": Beta,
}
OF_TIMES: dict[str, type[Survival]] = {"cox": Cox, "weibull": Weibull, "lognormal": LogNormal}


def checked_likelihood(given: Any) -> Any:
    """The likelihood that an estimator's argument stands for."""
    if isinstance(given, str) and given in BY_NAME:
        return BY_NAME[given]()
    named = OF_TIMES.get(given) if isinstance(given, str) else given
    if isinstance(named, Family | type) and (owner := getattr(named, "owner", None)):
        raise ValueError(f"The likelihood {given!r} has an estimator of its own: {owner}.")
    if not isinstance(given, Likelihood | Family):
        hint = ""
        if isinstance(given, type) and issubclass(given, Likelihood | Family):
            hint = f" That is a class: write {given.__name__}()."
        elif hasattr(given, "kink") or str(given) in ("gaussian", "laplace", "flat"):
            hint = " That is a prior: give it as prior."
            if type(given).__name__ == "StudentT":
                hint += " The likelihood of that name is mapreg.likelihoods.StudentT."
        raise ValueError(
            f"likelihood must be one of {', '.join(map(repr, BY_NAME))}, or an instance of a "
            f"subclass of mapreg.likelihoods.Likelihood; got {given!r}.{hint}"
        )
    family_of(given)._check()
    return given


def checked_survival(given: Any) -> Survival:
    """The likelihood of times that an estimator's argument stands for."""
    if isinstance(given, str) and given in OF_TIMES:
        return OF_TIMES[given]()
    if not isinstance(given, Survival):
        raise ValueError(
            f"likelihood must be one of {', '.join(map(repr, OF_TIMES))}, or an object such as "
            f"mapreg.likelihoods.Weibull(scale=1); got {given!r}."
        )
    given._check()
    return given
