"""The predictions and the noise of mapreg's own linear regressions."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score

from mapreg._estimators.attributes import Attributes, by_target
from mapreg._estimators.base import MAPEstimator
from mapreg._estimators.outcomes import Amounts, Outcome
from mapreg._estimators.posteriors import leading_priors
from mapreg._estimators.prediction import lazy_on_dask
from mapreg._estimators.training import Fitted
from mapreg._inputs.blocks import with_predictions
from mapreg._inputs.parameters import number
from mapreg._likelihoods import Likelihood, Normal
from mapreg._posterior.prediction import predictive_std
from mapreg._snapshot import on_snapshot


class NormalRegressor(MultiOutputMixin, RegressorMixin, MAPEstimator):
    """Least squares that publishes its noise, and its strength as an alpha."""

    noise_scale: float | None
    weight_type: str

    def _outcome(self) -> Outcome:
        scale = None if self.noise_scale is None else number(self.noise_scale, "noise_scale")
        return Amounts(Normal(scale), weight_type=self.weight_type, multi_output=True)

    def _fitted_likelihood(self) -> Normal:
        return Normal()  # the posterior knows the noise

    def _likelihood_attributes(self, fitted: Fitted) -> Attributes:
        fits = fitted.fits
        stated = fitted.model.stated
        weight = fits[0].mode.regression.data.weight
        noises = []
        alphas = []
        for fit, leader in zip(fits, leading_priors(fits, stated), strict=True):
            variance, _, known = fit.dispersion
            noises.append(variance**0.5 if known or fit.dispersion_matters else np.nan)
            if fit.strength.is_relative(stated):
                alphas.append(fit.strength.alpha)
            else:
                alphas.append(np.nan if leader is None else leader._alpha(variance, weight))
        found = {"noise_scale_": by_target(noises), "alpha_": by_target(alphas)}
        if (stated.flat or fits[0].strength.alpha == 0) and not fits[0].mode.regression.earlier:
            found["rank_"] = fits[0].mode.rank
        return found

    def _estimate_attributes(self, likelihoods: list[Likelihood]) -> Attributes:
        return {"noise_scale_": by_target([(each._estimate or 0) ** 0.5 for each in likelihoods])}

    @lazy_on_dask
    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict the targets.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            Rows with the columns that `fit` saw.
        return_std : bool, default=False
            Whether to also return the standard deviation of a new target.

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions at the posterior mode.
        std : ndarray of the same shape
            Only if `return_std`. It counts the noise, the coefficients and the intercept.
        """
        predictions = self._scores(X)
        if not return_std:
            return predictions
        deviations = np.transpose(self._by_target(predictive_std, X))
        return predictions, deviations.reshape(predictions.shape)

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
