"""The conventions of scikit-learn that all its linear models share."""

from collections.abc import Collection
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from mapreg._estimators.attributes import (
    Attributes,
    columns_of,
    dense_coef,
    last_coefficients,
    publish,
)
from mapreg._estimators.outcomes import Amounts, Outcome
from mapreg._estimators.parameters import BOOLEAN, MIN_TOL
from mapreg._estimators.prediction import lazy_on_dask, linear_scores
from mapreg._estimators.setup import Spec
from mapreg._estimators.training import Fitted, fitting
from mapreg._inputs.arrays import features, finite_features
from mapreg._inputs.blocks import with_predictions
from mapreg._inputs.frames import is_single_precision
from mapreg._inputs.parameters import number, option, whole_number
from mapreg._likelihoods import Normal
from mapreg._priors.strength import Strength
from mapreg._saving.saved import Saved
from mapreg._snapshot import on_snapshot, snapshot
from mapreg._solvers import Settings
from mapreg._solvers.driver import MAX_ITER, TOL
from mapreg._typing import Array

FOLLOW_X = "coef_", "intercept_", "singular_", "dual_gap_"  # the attributes that take X's dtype


class DropIn(Saved, BaseEstimator):
    """A linear model of numeric columns, without a posterior.

    It reads `tol` and `max_iter` so that scikit-learn's defaults cost nothing, and keeps float32.
    """

    _options: ClassVar[dict[str, Collection[Any]]] = {}  # the parameters that are one of a few
    _default_max_iter: ClassVar[int] = 0
    _cure_for_separation = "Give them a prior, such as prior='gaussian' with prior_scale=2.5."
    positive = warm_start = False
    fit_intercept: bool
    tol: float
    coef_: Any
    intercept_: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _outcome(self) -> Outcome:
        raise NotImplementedError

    def _prior(self) -> Any:
        raise NotImplementedError

    def _strengths(self, n_targets: int) -> list[Strength]:
        raise NotImplementedError

    def _attributes(self, fitted: Fitted) -> Attributes:
        return fitted.attributes()

    def _spec(self) -> Spec:
        return Spec(
            owner=type(self).__name__,
            settings=self._settings(),
            outcome=self._outcome(),
            prior=self._prior(),
            strengths=self._strengths,
            intercept=self.fit_intercept,
            positive=self.positive,
            cure_for_separation=self._cure_for_separation,
        )

    def _settings(self) -> Settings:
        for name in "fit_intercept", "positive", "warm_start":
            option(getattr(self, name), name, BOOLEAN)
        for name, options in self._options.items():
            option(getattr(self, name), name, options)
        given = getattr(self, "max_iter", None)
        limit = MAX_ITER if given is None else whole_number(given, "max_iter")
        return Settings(
            max_iter=limit if limit < self._default_max_iter else max(limit, MAX_ITER),
            tol=min(max(number(self.tol, "tol", zero=True), MIN_TOL), TOL),
            verbose=bool(getattr(self, "verbose", False)),
        )

    def _in_dtype_of(self, X: Any, attributes: Attributes) -> Attributes:
        if not is_single_precision(X):
            return attributes
        return attributes | {
            name: attributes[name].astype(np.float32)
            for name in FOLLOW_X
            if isinstance(attributes.get(name), np.ndarray | np.floating)
        }

    def _scores(self, X: Any) -> Array:
        check_is_fitted(self, "intercept_")
        rows, columns = features(X, type(self).__name__, columns_of(self))
        with finite_features(columns, rows):
            score = linear_scores(rows, dense_coef(self), self.intercept_)
        is_single = is_single_precision(self.coef_) and is_single_precision(X)
        return score.astype(np.float32) if is_single else score

    def _score_moments(self, X: Any) -> tuple[Array, Array | None]:
        """Numeric columns have no new levels to average over."""
        return self._scores(X), None


class PlainDropIn(DropIn):
    """A drop-in without cross-validation."""

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Find the coefficients that minimise the objective.

        Parameters
        ----------
        X, y, sample_weight
            As for `mapreg.MAPLinearRegression.fit`.

        Returns
        -------
        self
            The fitted model. If the fit fails, the model is left as it was.
        """
        spec = self._spec()
        last = last_coefficients(snapshot(self)) if self.warm_start else None
        with fitting(spec, X, y, sample_weight, last) as fitted:
            attributes = self._attributes(fitted)
        publish(self, self._in_dtype_of(X, attributes))
        return self


class LeastSquares(MultiOutputMixin, RegressorMixin, DropIn):
    """A drop-in with a normal likelihood, whose noise is not estimated."""

    _keeps_target_axis = False

    def _outcome(self) -> Outcome:
        return Amounts(Normal(1.0), self._keeps_target_axis, multi_output=True)

    @lazy_on_dask
    def predict(self, X: ArrayLike) -> Array:
        """Predict the targets.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            Rows with the columns that `fit` saw. Dask input gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions at the posterior mode.
        """
        return self._scores(X)

    @on_snapshot
    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute R², the share of y's variance that the predictions explain.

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
        return float(r2_score(y, predicted, sample_weight=weights))


def is_default(value: Any) -> bool:
    """Whether this is one of the words that stand for a default which scikit-learn is changing."""
    return isinstance(value, str) and value in ("warn", "deprecated")


def compressed(coef: Any) -> Any:
    """Return the coefficients as CSR, in the interface that scikit-learn is set to use."""
    as_array = get_config().get("sparse_interface") == "sparray"
    layout = sparse.csr_array if as_array else sparse.csr_matrix
    return layout(coef if sparse.issparse(coef) else np.atleast_2d(coef))


def share(value: Any, name: str) -> float:
    """Check a number between 0 and 1."""
    if number(value, name, zero=True) > 1:
        raise ValueError(f"{name} must be between 0 and 1; got {value!r}.")
    return float(value)
