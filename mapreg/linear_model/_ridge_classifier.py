"""Classification by ridge regression on targets of -1 and 1."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import is_multilabel

from mapreg._estimators.attributes import Attributes
from mapreg._estimators.outcomes import Outcome
from mapreg._estimators.parameters import BOOLEAN
from mapreg._estimators.prediction import Classifier, lazy_on_dask
from mapreg._estimators.selection import Search
from mapreg._inputs.arrays import class_labels, real_targets
from mapreg._inputs.parameters import store_parameters
from mapreg._inputs.weights import class_weighted, row_weights
from mapreg._likelihoods import Family, Normal
from mapreg._typing import Array
from mapreg.linear_model._base import DropIn, compressed
from mapreg.linear_model._cv import RidgeSelection
from mapreg.linear_model._least_squares import RidgePenalty


@dataclass(frozen=True)
class Signs(Outcome):
    """A column of signs for each class or label, or one column for two classes."""

    multilabel: bool = False
    sparse_labels: bool = False
    reads_blocks: ClassVar[bool] = False  # a block does not know the classes of the others

    @property
    def likelihood(self) -> Family:
        """The normal one, with no noise to estimate."""
        return Normal(1.0)

    def read(self, y: Any, n_rows: int, weights: Array | None) -> tuple[Self, Array, Array | None]:
        """As in scikit-learn's ridge, "balanced" counts the rows and not their weights."""
        outcome = replace(self, multilabel=bool(is_multilabel(y)), sparse_labels=sparse.issparse(y))
        if outcome.multilabel:
            member = real_targets(y.toarray() if sparse.issparse(y) else y, n_rows) > 0
            classes = np.arange(member.shape[1])
            factors = (
                compute_sample_weight(self.class_weight, member) if self.class_weight else None
            )
        else:
            classes, labels = class_labels(y, n_rows)
            member = labels[:, None] == (np.arange(len(classes)) if len(classes) > 2 else [1])
            factors = class_weighted(self.class_weight, classes, labels, None)
        if factors is not None:
            weights = row_weights(factors if weights is None else factors * weights, n_rows)
        return replace(outcome, classes=classes), np.where(member, 1.0, -1.0), weights

    def for_scorers(
        self, y: Any, targets: Array, sample_weight: Any, weights: Array | None
    ) -> tuple[Any, Array | None]:
        """As in scikit-learn's ridge, the classes' weights count in the scores too."""
        return _labels(targets, self.classes, self.multilabel), weights

    def attributes(
        self, coef: Array, intercept: Array | None, n_iter: int, y_ndim: int
    ) -> Attributes:
        """Two classes give a `coef_` of one dimension."""
        return {
            "classes_": self.classes,
            "coef_": coef if len(coef) > 1 else coef[0],
            "intercept_": 0.0 if intercept is None else intercept,
            "n_iter_": n_iter,
            "_multilabel_": self.multilabel,
            "_sparse_labels_": self.sparse_labels,
        }


def _labels(score: Array, classes: Any, multilabel: bool) -> Any:
    if multilabel:
        return (score > 0).astype(int)
    score = score.reshape(len(score), -1)
    places = score[:, 0] > 0 if score.shape[1] == 1 else score.argmax(axis=1)
    return classes.take(places, mode="clip")  # there may be only one class


class SignClassifier(ClassifierMixin, DropIn):
    """Least squares on `Signs`."""

    class_weight: Any
    classes_: Array
    _multilabel_ = _sparse_labels_ = False
    score = Classifier.score

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _outcome(self) -> Outcome:
        return Signs(class_weight=self.class_weight)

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
        labels = _labels(self.decision_function(X), self.classes_, self._multilabel_)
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
        return super().fit(X, y, sample_weight, **params)

    def _second_is_positive(self, parameters: Collection[str]) -> bool:
        return self.cv is None  # with a `cv`, scikit-learn scores as GridSearchCV does

    def _plain(self, search: Search) -> Any:
        signs: Any = search.setup.outcome
        model = RidgeClassifier()
        model.classes_ = signs.classes
        model._multilabel_ = signs.multilabel
        return model
