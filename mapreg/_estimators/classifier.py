"""The predictions of a logistic regression."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

from mapreg._estimators.outcomes import Labels, Outcome
from mapreg._estimators.prediction import lazy_on_dask
from mapreg._inputs.blocks import with_predictions
from mapreg._snapshot import on_snapshot
from mapreg._typing import Array


class Classifier(ClassifierMixin):
    """For an estimator whose y is a label, and whose scores are log-odds."""

    class_weight: Any
    classes_: Any
    _scores: Callable[[Any], Array]

    def _outcome(self) -> Outcome:
        return Labels(class_weight=self.class_weight)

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
            The scores at the posterior mode.
        """
        score = self._scores(X)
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
            Probabilities at the posterior mode, in the order of `classes_`.
        """
        score = self._scores(X)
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
        score = self._scores(X)
        if score.shape[1] == 1:
            return np.asarray(log_expit(np.hstack([-score, score])))
        return np.asarray(log_softmax(score, axis=1))

    @on_snapshot
    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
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
        predicted, y, weights = with_predictions(self.predict, X, y, sample_weight)
        return float(accuracy_score(y, predicted, sample_weight=weights))
