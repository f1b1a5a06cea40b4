"""What every logistic regression does: check the data, fit, publish, predict."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

from mapreg._estimators.base import LinearModel, by_blocks, converged
from mapreg._estimators.earlier import matched
from mapreg._inference.informed import fit_logistic_after
from mapreg._inference.logistic import fit_logistic, logistic_term
from mapreg._inference.mode import Mode
from mapreg._inference.posterior import Posterior
from mapreg._inference.streams import Survey, blocks_term
from mapreg._inputs.arrays import class_labels, features, finite_features
from mapreg._inputs.blocks import (
    MAX_FILE_COEFFICIENTS,
    CheckedBlocks,
    lazy_on_dask,
    require_few,
)
from mapreg._inputs.frames import in_memory
from mapreg._inputs.parameters import ascent_settings
from mapreg._inputs.weights import (
    class_factors,
    class_weighted,
    require_every_class,
    row_weights,
)
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.spread import Spread
from mapreg._priors.beliefs import Beliefs
from mapreg._solvers import Settings
from mapreg._typing import Array


class Classifier(ClassifierMixin, LinearModel):
    """A logistic regression whose subclass says what the prior is and how strong."""

    class_weight: Any
    classes_: Array

    def _prior_scale(self) -> float | str:
        raise NotImplementedError

    def _settings(self) -> Settings:
        return ascent_settings(self)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Find the coefficients that maximise the log-posterior.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            The columns, in any units. A `numpy.memmap` is read in blocks.
        y : array of shape (n_samples,)
            The labels, of two classes or more.
        sample_weight : array of shape (n_samples,), optional
            A weight counts as that many copies of its row.

        Returns
        -------
        self
            The fitted model. If the fit fails, the model is left as it was.
        """
        settings, _ = self._settings(), self._prior_scale()
        with self._draft() as draft:
            if not (by_blocks(X, settings) and draft._fit_blocks(X, y, sample_weight, self)):
                draft._fit_rows(X, y, sample_weight, settings, self)
        return self

    def _fit_rows(self, X: Any, y: Any, sample_weight: Any, settings: Settings, old: Self) -> None:
        X = features(self, X, reset=True)
        n_rows, n_features = np.shape(X)
        classes, labels = class_labels(self, y, n_rows)
        weights = row_weights(sample_weight, n_rows)
        weights = class_weighted(self.class_weight, classes, labels, weights)
        require_every_class(classes, np.bincount(labels, weights))
        self.classes_, beliefs, spread = classes, self._stated_beliefs(), None
        self._keeps_posterior(self._n_scores * n_features)
        with finite_features(self, X):
            term = logistic_term(X, labels, len(classes), weights, self.fit_intercept)
            if beliefs.autoscaled:
                spread = Spread.of(X, weights)
                beliefs = beliefs.with_variance(spread.variance)
            start = old._warm_start(self._n_scores, n_features)
            self._remember(term, self._fit_term(term, beliefs, settings, start), spread)

    def _fit_blocks(self, X: Any, y: Any, sample_weight: Any, old: Self) -> bool:
        """Fit from summaries of X's blocks, unless X is a file with too many classes for that."""
        blocks = CheckedBlocks(self, X, y, sample_weight, reset=True)
        beliefs, survey = self._stated_beliefs(), blocks.reduce(Survey.of, Survey.merged)
        self.classes_, n_features = survey.classes, self.n_features_in_
        if not blocks.lazy and self._n_scores * n_features > MAX_FILE_COEFFICIENTS:
            return False
        require_few(n_features, self._n_scores)
        blocks, survey = self._weighted(blocks, survey)
        require_every_class(survey.classes, survey.mass)
        term = blocks_term(blocks, survey.mass, survey.spread.mean, self.fit_intercept)
        if beliefs.autoscaled:
            beliefs = beliefs.with_variance(survey.spread.variance)
        start = old._warm_start(self._n_scores, n_features)
        self._remember(term, self._fit_term(term, beliefs, self._settings(), start), survey.spread)
        return True

    @property
    def _n_scores(self) -> int:
        return len(self.classes_) if len(self.classes_) > 2 else 1

    def _weighted(self, blocks: CheckedBlocks, survey: Survey) -> tuple[CheckedBlocks, Survey]:
        """The blocks with their labels as places, and both with `class_weight` applied."""
        if self.class_weight is None:
            return blocks.labelled(survey.classes, None), survey
        factors = class_factors(self.class_weight, survey.classes, survey.mass)
        blocks = blocks.labelled(survey.classes, factors)
        spread = blocks.reduce(Survey.of, Survey.merged).spread
        return blocks, replace(survey, mass=survey.mass * factors, spread=spread)

    def _fit_term(
        self, term: LogLikelihood, beliefs: Beliefs, settings: Settings, start: Array | None
    ) -> Mode:
        prior, scale = self._prior(), self._prior_scale()
        with np.errstate(invalid="ignore", over="ignore"):
            if isinstance(prior, Posterior):
                mode = fit_logistic_after(term, beliefs, matched(prior, self)[0], settings, start)
            else:
                mode = fit_logistic(term, beliefs, scale, settings, start)
            self._publish_coefficients(mode)
            self._publish(mode, beliefs)
        if isinstance(prior, Posterior):
            self.prior_, self.prior_scale_ = prior, np.nan
        return mode

    def _remember(self, term: LogLikelihood, mode: Mode, spread: Spread | None) -> None:
        """Keep what a later update needs, if this model offers any."""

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
        y, predicted, weights = map(in_memory, (y, self.predict(X), sample_weight))
        return float(accuracy_score(y, predicted, sample_weight=weights))
