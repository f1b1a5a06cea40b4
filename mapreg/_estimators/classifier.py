"""Estimators whose y is a label."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

from mapreg._estimators.base import LinearModel
from mapreg._inputs.arrays import class_labels
from mapreg._inputs.blocks import CheckedBlocks, lazy_on_dask, with_predictions
from mapreg._inputs.weights import class_factors, class_weighted, require_two_classes, weight_floors
from mapreg._likelihoods import Binomial, Categorical, Family
from mapreg._snapshot import on_snapshot
from mapreg._streams.passes import Survey
from mapreg._terms.columns import listing
from mapreg._typing import Array


class Classifier(ClassifierMixin, LinearModel):
    """A logistic regression. The pipeline sees each label as its place among the classes."""

    class_weight: Any
    classes_: Array

    def _likelihood(self) -> Family:
        return Binomial() if len(self.classes_) == 2 else Categorical(len(self.classes_))

    def _targets(
        self, y: Any, n_rows: int, weights: Array | None, reset: bool
    ) -> tuple[Array, Array | None]:
        classes, labels = class_labels(self, y, n_rows)
        if not reset:
            classes, labels = self.classes_, self._places_of(classes)[labels]
        weights = class_weighted(self.class_weight, classes, labels, weights)
        if reset:
            require_two_classes(classes)
            self.classes_ = classes
        if weights is not None:
            floors = weight_floors(np.bincount(labels, weights), n_rows)
            weights = weights if floors is None else np.maximum(weights, floors[labels])
        return labels, weights

    def _places_of(self, labels: Array) -> Array:
        places = {label: place for place, label in enumerate(self.classes_.tolist())}
        if unknown := [label for label in labels.tolist() if label not in places]:
            raise ValueError(
                f"y holds {listing(unknown)}, but the classes are {listing(self.classes_)}. A "
                "stream needs every label as classes in the first call to partial_fit."
            )
        return np.array([places[label] for label in labels.tolist()])

    def _blocks(
        self, X: Any, rows: Any, y: Any, weights: Any, streaming: bool
    ) -> tuple[CheckedBlocks, Survey]:
        """A stream has declared its classes; otherwise they are those that a first pass finds."""
        blocks = self._checked_blocks(X, rows, y, weights)
        found, mass, spread, centre = Survey.of(blocks, _distinct)
        if not streaming:
            require_two_classes(found)
            self.classes_ = found
        mass = np.bincount(self._places_of(found), mass, len(self.classes_))
        factors = None
        if self.class_weight is not None:
            factors = class_factors(self.class_weight, self.classes_, mass)
            mass = mass * factors
        floors = None if streaming else weight_floors(mass, blocks.n_rows)
        blocks = blocks.labelled(self.classes_, factors, floors)
        if factors is None and floors is None:
            return blocks, Survey(np.arange(len(mass)), mass, spread, centre)
        return blocks, Survey.of(blocks, self._likelihood().tally)

    def _publish_coefficients(self, raw: Array, n_iter: int, y_ndim: int) -> None:
        self.coef_ = np.ascontiguousarray(raw[:, int(self.fit_intercept) :])
        self.intercept_ = raw[:, 0].copy() if self.fit_intercept else np.zeros(len(raw))
        self.n_iter_ = np.array([n_iter], dtype=np.int32)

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
        return self.classes_.take(score > 0 if score.ndim == 1 else score.argmax(axis=1))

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


def _distinct(y: Array, weights: Array | None) -> tuple[Array, Array]:
    labels, places = np.unique(y, return_inverse=True)
    return labels, np.bincount(places, weights)
