"""The predictions of a regression under any likelihood."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from mapreg._estimators.prediction import lazy_on_dask
from mapreg._inputs.arrays import numeric_targets, require_targets
from mapreg._inputs.blocks import with_predictions
from mapreg._inputs.weights import row_weights
from mapreg._likelihoods import Likelihood
from mapreg._posterior.prediction import deviance_explained, means
from mapreg._snapshot import on_snapshot
from mapreg._typing import Array


class DevianceRegressor(RegressorMixin):
    """For an estimator that predicts its likelihood's mean, and is scored by its deviance."""

    _scores: Callable[[Any], Array]

    def _likelihood(self) -> Likelihood:
        raise NotImplementedError

    def _fitted_likelihood(self) -> Likelihood:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        with suppress(ValueError):  # `fit` reports a bad likelihood
            tags.target_tags.positive_only = self._likelihood()._positive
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
        return means(score, self._fitted_likelihood()).astype(score.dtype, copy=False)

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
        require_targets(y, type(self).__name__)
        y = numeric_targets(y, len(score), likelihood, multi_output=False)
        return deviance_explained(likelihood, y, score.astype(float), row_weights(weights, len(y)))
