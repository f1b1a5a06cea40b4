"""What every logistic regression does: check the data, fit, publish, predict."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import ClassifierMixin

from mapreg._ascent import Settings
from mapreg._estimators.base import LinearModel, converged
from mapreg._estimators.inputs import (
    class_labels,
    class_weighted,
    features,
    finite_features,
    require_every_class,
    row_weights,
)
from mapreg._estimators.parameters import ascent_settings
from mapreg._inference.logistic import fit_logistic, logistic_term
from mapreg._inference.mode import Mode
from mapreg._priors.beliefs import Beliefs
from mapreg._typing import Array


class Classifier(ClassifierMixin, LinearModel):
    """A logistic regression whose subclass says what the prior is and how strong."""

    class_weight: Any
    classes_: Array

    def _prior(self) -> Any:
        raise NotImplementedError

    def _prior_scale(self) -> float | str:
        raise NotImplementedError

    def _settings(self) -> Settings:
        return ascent_settings(self)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Find the coefficients that maximise the log-posterior.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            The columns, in any units.
        y : array of shape (n_samples,)
            The labels, of two classes or more.
        sample_weight : array of shape (n_samples,), optional
            A weight counts as that many copies of its row.

        Returns
        -------
        self
            The fitted model. If the fit fails, the model is left as it was.
        """
        settings, scale = self._settings(), self._prior_scale()
        with self._draft() as draft:
            X = features(draft, X, reset=True)
            n_rows, n_features = np.shape(X)
            classes, labels = class_labels(self, y, n_rows)
            weights = row_weights(sample_weight, n_rows)
            weights = class_weighted(self.class_weight, classes, labels, weights)
            require_every_class(classes, np.bincount(labels, weights))
            draft.classes_, beliefs = classes, draft._beliefs(self._prior())
            with finite_features(draft, X):
                term = logistic_term(X, labels, len(classes), weights, self.fit_intercept)
                if beliefs.autoscaled:
                    beliefs = beliefs.with_variance(term.design.variances(weights))
                start = self._warm_start(term.shape[0], n_features)
                mode = fit_logistic(term, beliefs, scale, settings, start)
                draft._publish_coefficients(mode)
                draft._publish(mode, beliefs)
        return self

    def _publish_coefficients(self, mode: Mode) -> None:
        self.coef_ = np.ascontiguousarray(mode.raw[:, int(self.fit_intercept) :])
        self.intercept_ = mode.raw[:, 0].copy() if self.fit_intercept else np.zeros(len(mode.raw))
        self.n_iter_ = np.array([len(mode.history)], dtype=np.int32)
        self.converged_ = converged([mode.status])

    def _publish(self, mode: Mode, stated: Beliefs) -> None:
        """Set the attributes that describe the posterior."""
        self.history_, self.log_posterior_ = mode.history, float(mode.history[-1])
        self.log_likelihood_ = mode.log_likelihood
        if mode.log_evidence is not None:
            self.log_evidence_ = mode.log_evidence
        self.prior_, leader = mode.beliefs.stated(), mode.beliefs.leader(stated)
        self.prior_scale_ = np.nan if leader is None else leader.scale

    def decision_function(self, X: ArrayLike) -> Array:
        """Compute the scores: the log-odds of the second class, or one for each of several.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            Rows with the columns that `fit` saw.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            The scores at the posterior mode.
        """
        score = self._scores(X)
        return score[:, 0] if score.shape[1] == 1 else score

    def predict(self, X: ArrayLike) -> Array:
        """Predict the most probable class.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            Rows with the columns that `fit` saw.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.
        """
        score = self.decision_function(X)
        return self.classes_.take(score > 0 if score.ndim == 1 else score.argmax(axis=1))

    def predict_proba(self, X: ArrayLike) -> Array:
        """Predict the probability of each class.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            Rows with the columns that `fit` saw.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Probabilities at the posterior mode, in the order of `classes_`.
        """
        score = self._scores(X)
        binary = score.shape[1] == 1
        return np.asarray(expit(np.hstack([-score, score])) if binary else softmax(score, axis=1))

    def predict_log_proba(self, X: ArrayLike) -> Array:
        """Predict the log of each class's probability, which stays finite however small that is.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            Rows with the columns that `fit` saw.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Log-probabilities at the posterior mode, in the order of `classes_`.
        """
        score = self._scores(X)
        if score.shape[1] == 1:
            return np.asarray(log_expit(np.hstack([-score, score])))
        return np.asarray(log_softmax(score, axis=1))
