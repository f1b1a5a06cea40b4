"""`predict` and `score`, as mapreg's own estimators share them with the drop-ins."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from mapreg._estimators.attributes import columns_of
from mapreg._estimators.outcomes import Labels, Outcome
from mapreg._inputs import dask_blocks
from mapreg._inputs.arrays import numeric_targets
from mapreg._inputs.blocks import with_predictions
from mapreg._inputs.encoding import one_row
from mapreg._inputs.formulas import response_in
from mapreg._inputs.frames import is_dask
from mapreg._inputs.weights import row_weights
from mapreg._likelihoods import Family
from mapreg._likelihoods.averaging import averaged_log_odds, averaged_mean, matching_scores
from mapreg._matrix import scores
from mapreg._snapshot import on_snapshot
from mapreg._typing import Array

Method = TypeVar("Method", bound=Callable[..., Any])


def linear_scores(X: Any, coef: Array, intercept: Any) -> Array:
    """`X @ coef.T + intercept`, with a column for each row of a two-dimensional `coef`."""
    score = scores(X, np.atleast_2d(coef)).T + intercept
    return np.asarray(score if coef.ndim == 2 else score[:, 0])


def doubts(X: Any, roots: list[Any]) -> Array:
    """By score and row, the variance under coefficients whose covariance is `root @ root.T`."""
    X = sparse.csr_array(X)
    return np.array([np.ravel((X @ root).power(2).sum(axis=1)) for root in roots])


def targets_of(estimator: Any, X: Any, y: Any) -> Any:
    """Y if it is given, or else the column of X that a formula's left side names."""
    formula = vars(estimator).get("formula")
    return response_in(X, formula) if y is None and formula is not None else y


def lazy_on_dask(method: Method) -> Method:
    """Make a method that predicts see one fit, and give a lazy array for a Dask collection."""

    @on_snapshot
    @wraps(method)
    def predict(self: Any, X: Any, *options: Any, **named: Any) -> Any:
        if not is_dask(X):
            return method(self, X, *options, **named)
        check_is_fitted(self, "intercept_")
        model = copy(self)  # so that a later fit does not change the lazy result
        vars(model).pop("_stream_", None)
        return dask_blocks.mapped(
            lambda rows: method(model, rows, *options, **named),
            X,
            one_row(X, columns_of(model)),
        )

    return cast(Method, predict)


class DevianceRegressor(RegressorMixin):
    """For an estimator that predicts its likelihood's mean, and is scored by its deviance."""

    _score_moments: Callable[[Any], tuple[Array, Array | None]]
    _likelihood: Callable[[], Family]
    _fitted_likelihood: Callable[[], Family]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        with suppress(ValueError):  # `fit` reports a bad likelihood
            tags.target_tags.positive_only = self._likelihood().positive
        return tags

    @lazy_on_dask
    def predict(self, X: ArrayLike) -> Array:
        """Predict the mean of y.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            Rows with the columns that `fit` saw. Dask input gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples,)
            The likelihood's mean at the posterior mode. For a new level of a random effect it is
            averaged over that level's prior; see `handle_unknown`.
        """
        score, variances = self._score_moments(X)
        likelihood = self._fitted_likelihood()
        if variances is None:
            means = likelihood.expected_value(np.atleast_2d(score.T))
        else:
            means = averaged_mean(likelihood, np.atleast_2d(score.T), variances)
        return means.astype(score.dtype, copy=False)

    def _matching_scores(self, X: Any) -> Array:
        """The scores whose means `predict` gives."""
        score, variances = self._score_moments(X)
        if variances is None:
            return score
        found = matching_scores(self._fitted_likelihood(), np.atleast_2d(score.T), variances)
        return found.T.reshape(score.shape)

    @on_snapshot
    def score(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Compute the share of the deviance that the model explains; R² for a normal likelihood.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`. Of Dask input, all but X is brought into memory.

        Returns
        -------
        float
            At most 1. It is 0 for the weighted mean of this y or, under a likelihood of your own,
            for the best constant.
        """
        y = targets_of(self, X, y)
        score, y, weights = with_predictions(self._matching_scores, X, y, sample_weight)
        likelihood = self._fitted_likelihood()
        y = numeric_targets(y, len(score), likelihood, multi_output=False)
        response = likelihood.bind(y, row_weights(weights, len(y)))
        return likelihood.deviance_explained(response, np.atleast_2d(score.T).astype(float))


class Classifier(ClassifierMixin):
    """For an estimator whose y is a label, and whose scores are log-odds."""

    class_weight: Any
    classes_: Any
    _score_moments: Callable[[Any], tuple[Array, Array | None]]

    def _outcome(self) -> Outcome:
        return Labels(class_weight=self.class_weight)

    def _log_odds(self, X: Any) -> Array:
        """The scores of the probabilities that are predicted, with a column for each."""
        score, variances = self._score_moments(X)
        if variances is None:
            return score
        return averaged_log_odds(Labels(classes=self.classes_).likelihood, score.T, variances).T

    @lazy_on_dask
    def decision_function(self, X: ArrayLike) -> Array:
        """Compute the scores: the log-odds of the second class, or one for each of several.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            Rows with the columns that `fit` saw. Dask input gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            The scores at the posterior mode. For a new level of a random effect they are those of
            the averaged probabilities that `predict_proba` gives.
        """
        score = self._log_odds(X)
        return score[:, 0] if score.shape[1] == 1 else score

    @lazy_on_dask
    def predict(self, X: ArrayLike) -> Array:
        """Predict the most probable class.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            Rows with the columns that `fit` saw. Dask input gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.
        """
        score = self.decision_function(X)
        places = score > 0 if score.ndim == 1 else score.argmax(axis=1)
        return np.asarray(self.classes_.take(places))

    @lazy_on_dask
    def predict_proba(self, X: ArrayLike) -> Array:
        """Predict the probability of each class.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            Rows with the columns that `fit` saw. Dask input gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Probabilities at the posterior mode, in the order of `classes_`. For a new level of a
            random effect they are averaged over that level's prior; see `handle_unknown`.
        """
        score = self._log_odds(X)
        binary = score.shape[1] == 1
        return np.asarray(expit(np.hstack([-score, score])) if binary else softmax(score, axis=1))

    @lazy_on_dask
    def predict_log_proba(self, X: ArrayLike) -> Array:
        """Predict the log of each class's probability, which stays finite however small that is.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            Rows with the columns that `fit` saw. Dask input gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Log-probabilities at the posterior mode, in the order of `classes_`.
        """
        score = self._log_odds(X)
        if score.shape[1] == 1:
            return np.asarray(log_expit(np.hstack([-score, score])))
        return np.asarray(log_softmax(score, axis=1))

    @on_snapshot
    def score(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Compute the accuracy of the predictions.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`. Of Dask input, all but X is brought into memory.

        Returns
        -------
        float
            At most 1.
        """
        y = targets_of(self, X, y)
        predicted, y, weights = with_predictions(self.predict, X, y, sample_weight)
        return float(accuracy_score(y, predicted, sample_weight=weights))
