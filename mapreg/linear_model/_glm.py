"""Generalised linear models with an L2 penalty."""

from typing import Any, ClassVar

from mapreg._estimators.attributes import Attributes
from mapreg._estimators.outcomes import Amounts, Outcome
from mapreg._estimators.prediction import DevianceRegressor
from mapreg._estimators.training import Fitted
from mapreg._inputs.parameters import number, option, store_parameters
from mapreg._likelihoods import Family, Gamma, Normal, Poisson, Tweedie, checked_likelihood
from mapreg._priors.families import GaussianLaplace
from mapreg._priors.strength import Strength
from mapreg.linear_model._base import PlainDropIn


class GeneralisedLinear(DevianceRegressor, PlainDropIn):
    """Minimises half the mean deviance plus ``alpha * ||w||^2 / 2``."""

    _options: ClassVar = {"solver": ("auto", "lbfgs", "newton-cg", "newton-cholesky")}
    _default_max_iter = 100
    _likelihood_: Family
    _cure_for_separation = "Give them a prior, with an alpha above 0."

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        fit_intercept: bool = True,
        solver: str = "lbfgs",
        max_iter: int = 100,
        tol: float = 1e-4,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        store_parameters(self, locals())

    def _outcome(self) -> Outcome:
        return Amounts(self._likelihood())

    def _prior(self) -> Any:
        return GaussianLaplace(0.0) if number(self.alpha, "alpha", zero=True) else "flat"

    def _strengths(self, n_targets: int) -> list[Strength]:
        return [Strength(alpha=float(self.alpha))]

    def _attributes(self, fitted: Fitted) -> Attributes:
        return fitted.attributes() | {"_likelihood_": fitted.model.likelihood}

    def _fitted_likelihood(self) -> Family:
        return self._likelihood_


class PoissonRegressor(GeneralisedLinear):
    """Poisson regression with a log link, as scikit-learn's class of this name has it.

    It minimises half the mean deviance plus ``alpha * ||w||^2 / 2``.

    Parameters
    ----------
    alpha : float, default=1.0
        The strength of the penalty; 0 for none.
    fit_intercept, solver, max_iter, tol, warm_start, verbose
        As for `LogisticRegression`.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The coefficients.
    intercept_ : float
        The intercept.
    n_iter_ : int
        The number of iterations.
    converged_, n_features_in_, feature_names_in_
        As for `Ridge`.
    """

    def _likelihood(self) -> Family:
        return Poisson()


class GammaRegressor(GeneralisedLinear):
    """Gamma regression with a log link, as scikit-learn's class of this name has it.

    Parameters
    ----------
    alpha, fit_intercept, solver, max_iter, tol, warm_start, verbose
        As for `PoissonRegressor`, whose attributes it also has.
    """

    def _likelihood(self) -> Family:
        return Gamma(1.0)


class TweedieRegressor(GeneralisedLinear):
    """Regression whose variance is a power of its mean, as scikit-learn's class has it.

    Parameters
    ----------
    power : float, default=0.0
        0 (normal), or at least 1: 1 is Poisson, 2 is gamma and 3 is inverse Gaussian.
    link : {"auto", "identity", "log"}, default="auto"
        "auto" is "identity" at a power of 0, and else "log". No other power takes "identity".
    alpha, fit_intercept, solver, max_iter, tol, warm_start, verbose
        As for `PoissonRegressor`, whose attributes it also has.
    """

    def __init__(
        self,
        *,
        power: float = 0.0,
        alpha: float = 1.0,
        fit_intercept: bool = True,
        link: str = "auto",
        solver: str = "lbfgs",
        max_iter: int = 100,
        tol: float = 1e-4,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        store_parameters(self, locals())

    def _likelihood(self) -> Family:
        option(self.link, "link", ("auto", "identity", "log"))
        tweedie: Family = checked_likelihood(Tweedie(self.power, 1.0))
        if self.power == 0 and self.link != "log":
            return Normal(1.0)
        if self.link == "identity":
            raise ValueError(
                f"link='identity' needs power=0; got power={self.power:g}. Use link='log', or "
                "take TweedieRegressor from sklearn.linear_model."
            )
        return tweedie
