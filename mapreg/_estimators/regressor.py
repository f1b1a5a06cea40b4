"""Estimators whose y is numeric."""

from abc import abstractmethod
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from mapreg._estimators.base import LinearModel
from mapreg._inputs.arrays import numeric_targets
from mapreg._inputs.blocks import CheckedBlocks, lazy_on_dask, with_predictions
from mapreg._inputs.parameters import number
from mapreg._inputs.weights import row_weights
from mapreg._likelihoods import Family, Normal, family_of
from mapreg._snapshot import on_snapshot
from mapreg._typing import Array


class Regressor(RegressorMixin, LinearModel):
    """A model of one numeric target or, if `_multi_output`, of several."""

    _keeps_target_axis = False  # whether a y of one column gives a `coef_` of one row

    def _with_weight_type(self, likelihood: Any) -> Family:
        return family_of(likelihood).weighted_by(self._weight_type)

    def _targets(
        self, y: Any, n_rows: int, weights: Array | None, reset: bool
    ) -> tuple[Array, Array | None]:
        return numeric_targets(self, y, n_rows, self._likelihood(), self._multi_output), weights

    def _blocks(
        self, X: Any, rows: Any, y: Any, weights: Any, streaming: bool
    ) -> tuple[CheckedBlocks, None]:
        return self._checked_blocks(X, rows, y, weights, self._likelihood()), None

    def _publish_coefficients(self, raw: Array, n_iter: int, y_ndim: int) -> None:
        coef, columns = np.ascontiguousarray(raw[:, int(self.fit_intercept) :]), y_ndim == 2
        self.coef_ = coef if len(raw) > 1 or (columns and self._keeps_target_axis) else coef[0]
        self.intercept_, self.n_iter_ = 0.0, n_iter
        if self.fit_intercept:
            self.intercept_ = (
                raw[:, 0].copy() if (columns and self._multi_output) or len(raw) > 1 else raw[0, 0]
            )


class DevianceRegressor(Regressor):
    """A regression that predicts its likelihood's mean, and is scored by its deviance."""

    @abstractmethod
    def _fitted_likelihood(self) -> Family: ...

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
            The likelihood's mean at the posterior mode.
        """
        score = self._scores(X)
        return (
            self._fitted_likelihood()
            .expected_value(np.atleast_2d(score.T))
            .astype(score.dtype, copy=False)
        )

    @on_snapshot
    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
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
        score, y, weights = with_predictions(self._scores, X, y, sample_weight)
        likelihood = self._fitted_likelihood()
        y = numeric_targets(self, y, len(score), likelihood, multi_output=False)
        response = likelihood.bind(y, row_weights(weights, len(y)))
        return likelihood.deviance_explained(response, np.atleast_2d(score.T).astype(float))


class LeastSquares(MultiOutputMixin, Regressor):
    """A regression with a normal likelihood."""

    _multi_output = True
    _default_noise_scale: float | None = None  # of a subclass that has no such parameter

    def _likelihood(self) -> Family:
        scale = getattr(self, "noise_scale", self._default_noise_scale)
        return self._with_weight_type(
            Normal(None if scale is None else number(scale, "noise_scale"))
        )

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
