"""Classification by ridge regression on targets of -1 and 1."""

from collections.abc import Collection
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import is_multilabel

from mapreg._estimators.classifier import Classifier
from mapreg._estimators.parameters import store_parameters
from mapreg._estimators.selection import require_two_rows
from mapreg._inputs.arrays import class_labels, finite_features, real_targets
from mapreg._inputs.blocks import lazy_on_dask
from mapreg._inputs.frames import is_frame
from mapreg._inputs.weights import class_weighted, row_weights
from mapreg._likelihoods import Likelihood, Normal
from mapreg._objective.data import Data
from mapreg._threads import blas_held
from mapreg._tuning.paths import Problem
from mapreg._typing import Array
from mapreg.linear_model._base import BOOLEAN, DropIn, compressed
from mapreg.linear_model._cv import RidgeSelection
from mapreg.linear_model._least_squares import RidgePenalty


class SignClassifier(ClassifierMixin, DropIn):
    """Least squares on a column of signs for each class, or on one column for two classes."""

    class_weight: Any
    classes_: Array
    _multilabel_ = _sparse_labels_ = False
    score = Classifier.score

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _likelihood(self) -> Likelihood:
        return Normal(1.0)

    def _targets(
        self, y: Any, n_rows: int, weights: Array | None, reset: bool
    ) -> tuple[Array, Array | None]:
        """As in scikit-learn's ridge, "balanced" counts the rows and not their weights."""
        self._multilabel_ = bool(is_multilabel(y))
        self._sparse_labels_ = sparse.issparse(y)
        if self._multilabel_:
            member = real_targets(self, y.toarray() if sparse.issparse(y) else y, n_rows) > 0
            self.classes_ = np.arange(member.shape[1])
            factors = (
                compute_sample_weight(self.class_weight, member) if self.class_weight else None
            )
        else:
            self.classes_, labels = class_labels(self, y, n_rows)
            count = len(self.classes_)
            member = labels[:, None] == (np.arange(count) if count > 2 else [1])
            factors = class_weighted(self.class_weight, self.classes_, labels, None)
        if factors is not None:
            weights = row_weights(factors if weights is None else factors * weights, n_rows)
        return np.where(member, 1.0, -1.0), weights

    def _fit_blocks(self, *args: Any) -> bool:
        return False  # a block does not know the classes of the others

    def _publish_coefficients(self, raw: Array, n_iter: int, y_ndim: int) -> None:
        coef = np.ascontiguousarray(raw[:, int(self.fit_intercept) :])
        self.coef_ = coef if len(raw) > 1 else coef[0]
        self.n_iter_ = n_iter
        self.intercept_ = raw[:, 0].copy() if self.fit_intercept else 0.0

    def _labels(self, score: Array) -> Array:
        if self._multilabel_:
            return (score > 0).astype(int)
        score = score.reshape(len(score), -1)
        places = score[:, 0] > 0 if score.shape[1] == 1 else score.argmax(axis=1)
        return self.classes_.take(places, mode="clip")  # there may be only one class

    @lazy_on_dask
    def decision_function(self, X: ArrayLike) -> Array:
        """Compute the fitted targets: that of the second class, or one for each of several.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            Rows with the columns that `fit` saw. Dask input gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            Values near 1 speak for the class, and near -1 against it.
        """
        score = self._scores(X)
        return score[:, 0] if score.shape[1:] == (1,) else score

    @lazy_on_dask
    def predict(self, X: ArrayLike) -> Any:
        """Predict the class whose fitted target is greatest.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            Rows with the columns that `fit` saw. Dask input gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_labels)
            Labels from `classes_`, or zeros and ones if y was a multilabel indicator, which are
            sparse if that was.
        """
        labels = self._labels(self.decision_function(X))
        return compressed(labels) if self._sparse_labels_ else labels


class RidgeClassifier(SignClassifier, RidgePenalty):
    """`Ridge` on targets of -1 and 1, as scikit-learn's class of this name has it.

    y holds labels, or is a multilabel indicator matrix.

    Parameters
    ----------
    class_weight : dict or "balanced", optional
        A factor on the weight of each class's rows.
    alpha, fit_intercept, copy_X, max_iter, tol, solver, positive, random_state
        As for `Ridge`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    coef_ : ndarray of shape (n_features,) or (n_classes, n_features)
        The coefficients; a vector for two classes.
    intercept_, n_iter_, solver_, converged_, n_features_in_, feature_names_in_
        As for `Ridge`.
    """

    def __init__(
        self,
        alpha: ArrayLike = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        class_weight: dict[Any, float] | Literal["balanced"] | None = None,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
    ) -> None:
        store_parameters(self, locals())


class RidgeClassifierCV(SignClassifier, RidgeSelection):
    """`RidgeClassifier` with alpha chosen by cross-validation, as scikit-learn's class has it.

    Parameters
    ----------
    scoring : str, callable or None, default=None
        None is minus the mean squared error under leave-one-out, and accuracy under a `cv`.
    class_weight : dict or "balanced", optional
        A factor on the weight of each class's rows, in the fits and in the scores.
    alphas, fit_intercept, cv, store_cv_results
        As for `RidgeCV`. A number as `cv` gives stratified folds.

    Attributes
    ----------
    alpha_, best_score_, cv_results_
        As for `RidgeCV` with several targets; two classes make one.
    classes_, coef_, intercept_, converged_, n_features_in_, feature_names_in_
        As for `RidgeClassifier`.
    """

    _options: ClassVar = {"store_cv_results": BOOLEAN}
    alpha_per_target = False

    def __init__(
        self,
        alphas: ArrayLike = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        class_weight: dict[Any, float] | Literal["balanced"] | None = None,
        store_cv_results: bool = False,
    ) -> None:
        store_parameters(self, locals())

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, **params: Any
    ) -> Self:
        """Score each alpha on held-out rows, and fit all the rows at the best.

        Parameters
        ----------
        X, y, sample_weight, **params
            As for `mapreg.MAPLogisticRegressionCV.fit`. y may also be a multilabel indicator.

        Returns
        -------
        self
            The fitted model. If the fit fails, the model is left as it was.
        """
        settings = self._settings()
        with self._draft(y) as draft:
            rows, signs, weights = draft._rows(X, y, sample_weight, reset=True)
            require_two_rows(len(signs), weights)
            given = self._given(X if is_frame(X) else rows, draft._labels(signs), weights, params)
            with blas_held(), finite_features(draft._columns, rows):
                data = Data.of(self._likelihood(), rows, signs, weights, self.fit_intercept)
                draft._select(Problem(data, draft._stated_beliefs(), settings, True), given)
        return self._take_dtype_of(X)

    def _second_is_positive(self, parameters: Collection[str]) -> bool:
        return self.cv is None  # scikit-learn's hands a `cv` to GridSearchCV

    def _plain(self) -> Any:
        model = RidgeClassifier()
        model.classes_ = self.classes_
        model._multilabel_ = self._multilabel_
        return model
