"""Regression of ordered classes by maximum a posteriori."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from mapreg._estimators.base import MAPEstimator
from mapreg._estimators.outcomes import Outcome
from mapreg._estimators.prediction import Classifier, lazy_on_dask, targets_of
from mapreg._estimators.ratings import Declared, Ratings
from mapreg._estimators.scaled import ScaledEstimator
from mapreg._inputs.alerts import changed
from mapreg._inputs.parameters import store_parameters
from mapreg._likelihoods import Ordinal
from mapreg._likelihoods.averaging import averaged
from mapreg._likelihoods.laws import law_of
from mapreg._solvers.driver import TOL
from mapreg._streams.stream import Stream
from mapreg._typing import Array


class OrdinalClassifier(ClassifierMixin, MAPEstimator):
    """For an estimator whose y is one of some ordered classes."""

    link: Any
    classes_: Any
    likelihood_: Ordinal
    fit_intercept = True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # on classes that have no order
        return tags

    def _outcome(self) -> Outcome:
        law_of(self.link)
        return Ratings(link=self.link)

    def _fitted_likelihood(self) -> Ordinal:
        return self.likelihood_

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
            At the posterior mode, in the order of `classes_`. For a new level of a random effect
            the probabilities are averaged over that level's prior; see `handle_unknown`.
        """
        scores, variances = self._score_moments(X)
        logs = self.likelihood_.log_probabilities
        if variances is None:
            return logs(scores.T).T
        chances = averaged(lambda moved, _: np.exp(logs(moved)), scores.T, variances)
        return np.log(chances, out=logs(scores.T), where=chances > 0).T

    @lazy_on_dask
    def predict_proba(self, X: ArrayLike) -> Array:
        """Predict the probability of each class.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            As for `predict_log_proba`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            In the order of `classes_`, which is sorted, and need not be `order_`.
        """
        return np.asarray(np.exp(self.predict_log_proba(X)))

    @lazy_on_dask
    def predict(self, X: ArrayLike) -> Array:
        """Predict the most probable class.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            As for `predict_log_proba`.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.
        """
        places = self.predict_log_proba(X).argmax(axis=1)
        return np.asarray(self.classes_.take(places))

    score = Classifier.score


class MAPOrdinalRegression(OrdinalClassifier, ScaledEstimator):
    """A classifier of ordered classes, with ``P(y <= k) = F(threshold k - x @ coef)``.

    Parameters
    ----------
    prior : str, prior, dict or Posterior, default="gaussian"
        As for `MAPLinearRegression`. The thresholds have none.
    link : {"logit", "probit", "cloglog"}, default="logit"
        The inverse of F. "logit" gives proportional odds.
    prior_scale : float or "evidence", default=1.0
        The scale of each prior that has none of its own, in the link's units per unit of a column.
    formula, categorical_features, handle_unknown, \
positive, solver, learning_rate, batch_size, early_stopping, \
validation_fraction, max_iter, tol, warm_start, forgetting, store_posterior, random_state, verbose
        As for `MAPLinearRegression`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels. One that has no weight in `fit` is left out.
    order_ : ndarray of shape (n_classes,)
        The same, from the lowest to the highest: as y's dtype has them, or as numbers. Plain text
        is sorted, with a warning.
    coef_ : ndarray of shape (n_features,)
        The coefficients at the mode. A positive one makes the higher classes likelier.
    thresholds_ : ndarray of shape (n_classes - 1,)
        Those between the classes of `order_`. They leave no room for an `intercept_`, which is 0.
    likelihood_, converged_, n_iter_, history_, log_likelihood_, log_posterior_, prior_, \
prior_scale_, posterior_, log_evidence_, random_covariance_, coef_names_, n_features_in_, \
feature_names_in_
        As for `MAPRegression`.

    Examples
    --------
    >>> from mapreg import MAPOrdinalRegression
    >>> X, stars = [[0], [1], [2], [3], [4], [5]], [1, 2, 1, 3, 2, 3]
    >>> MAPOrdinalRegression().fit(X, stars).predict([[-1], [2.5], [6]])
    array([1, 2, 3])
    """

    def __init__(
        self,
        prior: Any = "gaussian",
        *,
        link: Literal["logit", "probit", "cloglog"] = "logit",
        prior_scale: float | Literal["evidence"] = 1.0,
        formula: str | None = None,
        categorical_features: Literal["auto"] | Sequence[str | int] = "auto",
        handle_unknown: Literal["auto", "ignore", "error"] = "auto",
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

    def partial_fit(  # type: ignore[override]
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Add rows to those seen so far. The result is near that of `fit` on them all.

        Parameters
        ----------
        X, y, sample_weight
            As for `MAPLogisticRegression.partial_fit`.
        classes : array of shape (n_classes,), optional
            Every label that the stream will hold, and for text in their order. The first call
            needs it, unless y's dtype has them.

        Returns
        -------
        self
            The updated model. If the rows are refused, the model is left as it was.
        """
        return self._partial_fit(
            X, y, sample_weight, (classes, Declared.by(targets_of(self, X, y)))
        )

    def _declared(self, outcome: Outcome, stream: Stream | None, classes: Any) -> Outcome:
        assert isinstance(outcome, Ratings)
        listed, declared = classes
        if stream is not None:
            self._stream_classes(listed)
            if self.link != self.likelihood_.link:
                raise ValueError(changed("link"))
            return outcome.recorded(self.__dict__)
        found = self._stream_classes(declared.labels if listed is None and declared else listed)
        if declared is None and found.dtype.kind in "OSU":
            declared = Declared.by(listed) or Declared(list(listed), False)
        return replace(outcome, declared=declared).among(found)
