"""Regression by maximum a posteriori, with any likelihood."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from mapreg._estimators.attributes import Attributes, columns_of
from mapreg._estimators.base import MAPEstimator
from mapreg._estimators.outcomes import Amounts, Outcome
from mapreg._estimators.prediction import DevianceRegressor
from mapreg._estimators.scaled import ScaledEstimator
from mapreg._estimators.training import Fitted
from mapreg._inputs.alerts import changed, warn
from mapreg._inputs.parameters import store_parameters
from mapreg._likelihoods import Family, Likelihood, checked_likelihood, family_of
from mapreg._priors.strength import Strength
from mapreg._solvers.driver import TOL
from mapreg._streams.stream import Stream


class LikelihoodEstimator(MAPEstimator):
    """An estimator whose likelihood is its argument `likelihood`."""

    likelihood: Any
    weight_type: str
    likelihood_: Any
    _checked: Callable[[Any], Any] = staticmethod(checked_likelihood)
    _cure_for_noise = "Give the likelihood its scale or dispersion, as in Normal(scale=1)."

    def set_params(self, **params: Any) -> Any:
        """Set parameters, such as `likelihood__scale`, which makes an object of a string."""
        if any(name.startswith("likelihood__") for name in params):
            params["likelihood"] = self._checked(params.get("likelihood", self.likelihood))
        return super().set_params(**params)

    def _likelihood(self) -> Family:
        return family_of(self._checked(self.likelihood))

    def _outcome(self) -> Outcome:
        return Amounts(self._likelihood(), weight_type=self.weight_type)

    def _fitted_likelihood(self) -> Family:
        state = vars(self)
        family = family_of(self.likelihood_).with_scores(1 + len(state.get("_others_", ())))
        return family.weighted_by(state.get("_weight_type_", "frequency")).over(columns_of(self))

    def _likelihood_attributes(self, fitted: Fitted) -> Attributes:
        fit = fitted.fits[0]
        likelihood = fit.likelihood
        if fit.estimated:
            known = fit.dispersion.known or fit.dispersion_matters
            likelihood = likelihood.with_variance(
                (likelihood.parameter.variance or 0) if known else np.nan
            )
        found = self._estimate_attributes([likelihood])
        found["likelihood_"].__dict__.update(fit.mode.regression.data.estimates(fit.mode.raw))
        return found

    def _estimate_attributes(self, likelihoods: list[Family]) -> Attributes:
        likelihood = deepcopy(self._checked(self.likelihood))
        if family_of(likelihood).parameter.variance is None:
            likelihood = likelihood.with_variance(likelihoods[0].parameter.variance or 0)
        elif family_of(likelihood) is not likelihood and (
            name := getattr(likelihood, "estimated_parameter", None)
        ):
            warn(
                f"{type(likelihood).__name__} rewrites a method of its family, so its {name} is "
                "not estimated, and is taken for 1. Give it a value."
            )
        return {"likelihood_": likelihood}


class GeneralRegressor(DevianceRegressor, LikelihoodEstimator):
    """One that predicts the mean of y."""


class LikelihoodStream(LikelihoodEstimator, ScaledEstimator):
    """One of a given strength, which can take further rows."""

    def _strengths(self, n_targets: int) -> list[Strength]:
        if self.prior_scale is None:
            return [Strength(None if self._likelihood().link == "identity" else 1.0)]
        return super()._strengths(n_targets)

    def _declared(self, outcome: Outcome, stream: Stream | None, classes: Any) -> Outcome:
        """The earlier rows were summarised under one likelihood, up to its dispersion."""
        if stream is None:
            return outcome
        family = replace(self._setup(), outcome=outcome).likelihood
        name, variance, _, joint = family.parameter
        new = self._checked(self.likelihood)
        now = (family if family_of(new) is new else new).get_params()
        before = self.likelihood_.get_params()
        if name and (stream.estimates_parameter or not (joint or variance is None)):
            del now[name]
        now.pop(family.free_parameter, None)
        same_family = type(new) is type(self.likelihood_)
        is_same = same_family and all(np.array_equal(now[key], before[key]) for key in now)
        same_scores = family.n_scores == self._fitted_likelihood().n_scores
        if not (same_scores and (is_same or stream.can_refit)):
            raise ValueError(changed("likelihood"))
        return outcome


class MAPRegression(GeneralRegressor, LikelihoodStream):
    """Regression with any likelihood, and a prior on the coefficients.

    Parameters
    ----------
    likelihood : str or Likelihood, default="normal"
        "normal", "student_t", "poisson", "negative_binomial", "gamma", "tweedie", "binomial",
        "beta", an object from `mapreg.likelihoods` such as `ZeroInflated`, or one of your own
        subclass of its `Likelihood`.
    prior : str, prior, dict or Posterior, default="gaussian"
        As for `MAPLinearRegression`.
    prior_scale : float or "evidence", optional
        The scale of each prior that has none of its own, in the score's units per unit of the
        column. By default it is 1 or, for `Normal` and `StudentT`, the noise of a row of mean
        weight, so that it follows the units of y.
    weight_type, formula, categorical_features, handle_unknown, \
fit_intercept, positive, solver, learning_rate, batch_size, early_stopping, \
validation_fraction, max_iter, tol, warm_start, forgetting, store_posterior, random_state, verbose
        As for `MAPLinearRegression`. For a likelihood of your own, `tol` is a share of the rows'
        total weight.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The coefficients at the mode.
    intercept_ : float
        The intercept at the mode.
    likelihood_ : Likelihood
        The likelihood as applied, with its parameters filled in.
    converged_, n_iter_, history_, log_likelihood_, log_posterior_, prior_, prior_scale_, \
posterior_, log_evidence_, random_covariance_, coef_names_, n_features_in_, feature_names_in_
        As for `MAPLinearRegression`.

    Examples
    --------
    >>> from mapreg import MAPRegression
    >>> shares, trials = [0.2, 0.5], [50, 40]
    >>> model = MAPRegression("binomial", "flat").fit([[0], [1]], shares, sample_weight=trials)
    >>> model.predict([[0], [2]]).round(2)
    array([0.2, 0.8])
    """

    def __init__(
        self,
        likelihood: str | Likelihood | Family = "normal",
        prior: Any = "gaussian",
        *,
        prior_scale: float | Literal["evidence"] | None = None,
        weight_type: Literal["auto", "frequency", "precision"] = "auto",
        formula: str | None = None,
        categorical_features: Literal["auto"] | Sequence[str | int] = "auto",
        handle_unknown: Literal["auto", "ignore", "error"] = "auto",
        fit_intercept: bool = True,
        positive: bool = False,
        solver: str = "auto",
        learning_rate: float | None = None,
        batch_size: int | None = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        max_iter: int | None = None,
        tol: float = TOL,
        warm_start: bool = False,
        forgetting: float = 1.0,
        store_posterior: bool | Literal["auto", "diagonal"] = "auto",
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        store_parameters(self, locals())
