"""Regression of times to an event by maximum a posteriori."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from mapreg._estimators.general import LikelihoodEstimator, LikelihoodStream
from mapreg._estimators.outcomes import Outcome, Times
from mapreg._estimators.prediction import lazy_on_dask, targets_of
from mapreg._inputs.arrays import numeric_targets
from mapreg._inputs.blocks import with_predictions
from mapreg._inputs.parameters import checked_times, store_parameters
from mapreg._inputs.weights import row_weights
from mapreg._likelihoods import Survival, checked_survival
from mapreg._likelihoods.averaging import averaged
from mapreg._likelihoods.concordance import concordance
from mapreg._likelihoods.density import require_sum_over_rows
from mapreg._snapshot import on_snapshot
from mapreg._solvers.driver import TOL
from mapreg._streams.stream import Stream
from mapreg._typing import Array


class SurvivalEstimator(LikelihoodEstimator):
    """For an estimator whose y is a time, and whether an event was seen then."""

    _checked = staticmethod(checked_survival)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _outcome(self) -> Outcome:
        return Times(self._likelihood(), weight_type=self.weight_type)

    @lazy_on_dask
    def predict(self, X: ArrayLike) -> Array:
        """Predict a risk, which rises as the event nears.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            Rows with the columns that `fit` saw. Dask input gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples,)
            Under Cox's model ``X @ coef_``, the logarithm of a relative hazard. Under the others
            it is minus the linear predictor of the log time.
        """
        scores = np.atleast_2d(self._scores(X).T)
        return self._fitted_likelihood().expected_value(scores)

    @lazy_on_dask
    def predict_survival(self, X: ArrayLike, times: ArrayLike) -> Array:
        """Predict the probability of having had no event by each time.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            As for `predict`.
        times : float or array of shape (n_times,)
            In the units of y. Past the last training event, Cox's curve is level.

        Returns
        -------
        ndarray of shape (n_samples, n_times)
            At the posterior mode. For a new level of a random effect it is averaged over that
            level's prior; see `handle_unknown`.
        """
        scores, variances = self._score_moments(X)
        return self._survival(checked_times(times), np.atleast_2d(scores.T), variances).T

    def _survival(self, times: Array, scores: Array, variances: Array | None) -> Array:
        likelihood = self._fitted_likelihood()
        assert isinstance(likelihood, Survival)
        logs = likelihood.log_survival
        return averaged(lambda moved, _: np.exp(logs(moved, times)), scores, variances)

    @on_snapshot
    def score(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Compute Harrell's concordance: the share of comparable pairs that the risks put in order.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`. Of Dask input, all but X is brought into memory.

        Returns
        -------
        float
            From 0 to 1, where 0.5 is chance. Equal risks count half.
        """
        risks, y, weights = with_predictions(self.predict, X, targets_of(self, X, y), sample_weight)
        likelihood = self._fitted_likelihood()
        y = numeric_targets(y, len(risks), likelihood, multi_output=False)
        return concordance(y, risks, likelihood.bind(y, row_weights(weights, len(y))).mass)


class _UnavailableError(ValueError, AttributeError):
    """A refusal that `hasattr`, by which scikit-learn finds a method, also understands."""


class _IfSumOverRows:
    """`partial_fit`, for the likelihoods that allow it."""

    def __get__(self, model: SurvivalEstimator | None, owner: type) -> Any:
        try:
            if model is not None:
                require_sum_over_rows(model._likelihood(), "partial_fit", "Use fit.")
        except ValueError as error:
            raise _UnavailableError(*error.args) from None
        return LikelihoodStream.partial_fit.__get__(model, owner)


class MAPSurvivalRegression(SurvivalEstimator, LikelihoodStream):
    """Regression of times to an event, which may be censored, with a prior on the coefficients.

    y is a structured array or a data frame with two fields: a boolean one, which is True where the
    event was seen, and one for the time.

    Parameters
    ----------
    likelihood : {"cox", "weibull", "lognormal"} or likelihood, default="cox"
        Proportional hazards with Efron's rule for ties, or a model of the logarithm of the time.
        ``Weibull(scale=1)``, from `mapreg.likelihoods`, gives exponential times.
    prior : str, prior, dict or Posterior, default="gaussian"
        As for `MAPLinearRegression`.
    prior_scale : float or "evidence", default=1.0
        The scale of each prior that has none of its own, in log hazard or log time per unit of the
        column.
    weight_type : {"auto", "frequency", "precision"}, default="auto"
        A weight multiplies its row's log-likelihood, as in R, unless it is a "precision", which
        divides the variance of the log time. Under "auto", whole weights over 1 leave an estimated
        scale without errors. Cox's model has no scale, and ignores this.
    formula, categorical_features, handle_unknown, \
fit_intercept, positive, solver, learning_rate, batch_size, early_stopping, \
validation_fraction, max_iter, tol, warm_start, forgetting, store_posterior, random_state, verbose
        As for `MAPLinearRegression`. Cox's model never has an intercept. Its likelihood is not a
        sum over rows, so it refuses `partial_fit`, Dask and ``solver="sgd"``.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The coefficients at the mode: on the log hazard for Cox's model, and else on the log time.
    likelihood_ : likelihood
        As applied: with its `scale`, or with Cox's baseline.
    intercept_, converged_, n_iter_, history_, log_likelihood_, log_posterior_, prior_, \
prior_scale_, posterior_, log_evidence_, random_covariance_, coef_names_, n_features_in_, \
feature_names_in_
        As for `MAPRegression`. Cox's log-likelihood is the partial one.

    Examples
    --------
    >>> import numpy as np
    >>> from mapreg import MAPSurvivalRegression
    >>> y = np.rec.fromarrays([[True, False, True, True], [9.0, 6.0, 2.0, 4.0]])
    >>> model = MAPSurvivalRegression().fit([[0], [1], [2], [3]], y)
    >>> model.predict_survival([[0], [3]], 5).round(2)
    array([[0.82],
           [0.31]])
    """

    def __init__(
        self,
        likelihood: Literal["cox", "weibull", "lognormal"] | Survival = "cox",
        prior: Any = "gaussian",
        *,
        prior_scale: float | Literal["evidence"] = 1.0,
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
        store_posterior: bool | Literal["auto"] = "auto",
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        store_parameters(self, locals())

    partial_fit = _IfSumOverRows()

    def _declared(self, outcome: Outcome, stream: Stream | None, classes: Any) -> Outcome:
        outcome = super()._declared(outcome, stream, classes)
        assert isinstance(outcome, Times)
        return replace(outcome, needs_events=stream is None)
