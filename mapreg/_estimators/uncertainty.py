"""The posterior and its intervals, as the estimators offer them."""

from functools import cached_property
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from mapreg._estimators.base import LinearModel
from mapreg._estimators.classifier import Classifier
from mapreg._estimators.regressor import Regressor
from mapreg._inference.linear import LinearMode
from mapreg._inference.linear_data import LinearData
from mapreg._inference.logistic import logistic_term
from mapreg._inference.marginals import record_of
from mapreg._inference.mode import Mode
from mapreg._inference.posterior import Posterior
from mapreg._inference.prediction import predictive, probability_interval, target_interval
from mapreg._inference.profile import MAX_COEFFICIENTS
from mapreg._inference.summary import Summary, as_odds_ratios
from mapreg._inputs.arrays import class_labels, features, finite_features, real_targets
from mapreg._inputs.blocks import lazy_on_dask
from mapreg._inputs.parameters import option
from mapreg._inputs.weights import class_weighted, row_weights
from mapreg._linalg import cost
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._typing import Array

AUTO_LIMIT = 1000  # coefficients; their curvature takes 8 MB
NOT_STORED = (
    "This model has no posterior_, and so no intervals: store_posterior='auto' keeps it for up to "
    f"{AUTO_LIMIT:,} coefficients, and False never does. Fit again with store_posterior=True."
)


def checked_level(level: Any) -> float:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level!r}.")
    return float(level)


class Uncertainty(LinearModel):
    """What regressions and classifiers share."""

    store_posterior: Any

    @cached_property
    def posterior_(self) -> Posterior:
        """The distribution of the coefficients."""
        # A stored posterior hides this method, which is left to say why there is none.
        check_is_fitted(self, "coef_")
        raise AttributeError(NOT_STORED)

    def _posterior(self) -> Posterior:
        check_is_fitted(self, "coef_")
        if "posterior_" not in vars(self):
            raise ValueError(NOT_STORED)
        return self.posterior_

    def _keeps_posterior(self, n_coefficients: int) -> bool:
        """Whether a fit of this size stores its posterior. It refuses one that cannot."""
        if isinstance(self.store_posterior, str):
            return n_coefficients <= AUTO_LIMIT
        if self.store_posterior and n_coefficients > cost.MAX_MATRIX_SIDE:
            raise ValueError(
                f"store_posterior=True is limited to {cost.MAX_MATRIX_SIDE:,} coefficients, and "
                f"this model has {n_coefficients:,}: their covariance would take "
                f"{8e-9 * n_coefficients**2:,.1f} GB. Use store_posterior='auto', or fewer columns."
            )
        return bool(self.store_posterior)

    def _store(self, modes: list[Any], weight: float = np.inf) -> None:
        self.__dict__.pop("posterior_", None)
        if self._keeps_posterior(len(modes) * len(modes[0].raw) * self.n_features_in_):
            records = [record_of(mode, weight) for mode in modes]
            labels = vars(self).get("feature_names_in_"), vars(self).get("classes_")
            self.posterior_ = Posterior(records, *labels)

    def _terms(self, X: Any, y: Any, weights: Array | None) -> list[LogLikelihood]:
        """The log-likelihood of these rows, for each target or for a classifier."""
        raise NotImplementedError

    def _interval(self, X: Any, level: float) -> tuple[Array, Array]:
        raise NotImplementedError

    def summary(
        self,
        X: ArrayLike | None = None,
        y: ArrayLike | None = None,
        *,
        level: float = 0.95,
        method: Literal["auto", "profile"] = "auto",
        sample_weight: ArrayLike | None = None,
        odds_ratios: bool = False,
    ) -> Summary:
        """Tabulate each coefficient with its standard error and interval.

        Parameters
        ----------
        X, y : array-like, optional
            The data that the model was fitted on. Only ``method="profile"`` reads them.
        level : float, default=0.95
            The probability that an interval holds its coefficient.
        method : {"auto", "profile"}, default="auto"
            "auto" gives central intervals of `posterior_`, which respect the priors' bounds.
            "profile" refits to find where the log-posterior has dropped by half a chi-squared
            quantile, which suits small or separated classes. It takes up to 300 coefficients.
        sample_weight : array of shape (n_samples,), optional
            The weights that the model was fitted with, to go with `X` and `y`.
        odds_ratios : bool, default=False
            For a classifier, whether to show the exponential of each coefficient.

        Returns
        -------
        Summary
            The table, which prints as one.
        """
        if isinstance(X, Real):
            raise ValueError(f"summary takes the data first. Did you mean summary(level={X})?")
        level, posterior = checked_level(level), self._posterior()
        option(method, "method", ("auto", "profile"))
        if odds_ratios and posterior._classes is None:
            raise ValueError("odds_ratios is for classifiers; a regression has no odds.")
        if method == "profile":
            if X is None or y is None:
                raise ValueError(
                    "method='profile' refits the model, which does not keep its data. Pass the "
                    "training data: summary(X, y, method='profile')."
                )
            if np.size(self.coef_) > MAX_COEFFICIENTS:
                raise ValueError(
                    f"method='profile' is limited to {MAX_COEFFICIENTS} coefficients, and this "
                    f"model has {np.size(self.coef_):,}. Use method='auto'."
                )
            X = features(self, X, reset=False)
            with finite_features(self, X):
                terms = self._terms(X, y, row_weights(sample_weight, np.shape(X)[0]))
                table = posterior._summary(level, terms)
        else:
            table = posterior._summary(level)
        return as_odds_ratios(table) if odds_ratios else table


class LinearUncertainty(Uncertainty, Regressor):
    """A regression with a posterior."""

    def _publish(self, data: LinearData, modes: list[LinearMode], *rest: Any, **named: Any) -> None:
        super()._publish(data, modes, *rest, **named)
        self._store(modes, data.weight)

    def _terms(self, X: Any, y: Any, weights: Array | None) -> list[LogLikelihood]:
        targets = real_targets(self, y, X.shape[0]).reshape(X.shape[0], -1)
        if targets.shape[1] != (expected := len(self.posterior_._records)):
            raise ValueError(f"y has {targets.shape[1]} targets, but the model has {expected}.")
        return LinearData.of(X, targets, weights, self.fit_intercept, True, True).terms

    def _pairs(self, function: Any, X: Any, *options: Any) -> tuple[Array, Array]:
        """Each target's pair of results, as two arrays with the shape of a prediction."""
        parts, X = self._posterior()._parts, features(self, X, reset=False)
        with finite_features(self, X):
            pairs = np.stack([function(part, X, *options) for part in parts], axis=-1)
        first, second = pairs if self.coef_.ndim == 2 else pairs[:, :, 0]
        return first, second

    @lazy_on_dask
    def _interval(self, X: Any, level: float) -> tuple[Array, Array]:
        return self._pairs(target_interval, X, level)

    @lazy_on_dask
    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict the targets.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            Rows with the columns that `fit` saw.
        return_std : bool, default=False
            Whether to also return the standard deviation of a new target.

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions at the posterior mode.
        std : ndarray of the same shape
            Only if `return_std`. It counts the noise, the coefficients and the intercept.
        """
        predictions = super().predict(X)
        return (predictions, self._pairs(predictive, X)[1]) if return_std else predictions


class LogisticUncertainty(Uncertainty, Classifier):
    """A classifier with a posterior."""

    def _publish(self, mode: Mode, *rest: Any, **named: Any) -> None:
        super()._publish(mode, *rest, **named)
        self._store([mode])

    def _terms(self, X: Any, y: Any, weights: Array | None) -> list[LogLikelihood]:
        classes, labels = class_labels(self, y, X.shape[0])
        if not np.array_equal(classes, self.classes_):
            raise ValueError(f"y has the classes {classes}, but the model has {self.classes_}.")
        weights = class_weighted(self.class_weight, classes, labels, weights)
        return [logistic_term(X, labels, len(classes), weights, self.fit_intercept)]

    @lazy_on_dask
    def _interval(self, X: Any, level: float) -> tuple[Array, Array]:
        (part,), X = self._posterior()._parts, features(self, X, reset=False)
        with finite_features(self, X):
            lower, upper = probability_interval(part, X, level)
        return lower, upper
