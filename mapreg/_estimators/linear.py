"""Linear regression by maximum likelihood and by maximum a posteriori."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score

from mapreg._estimators.attributes import Attributes, by_target
from mapreg._estimators.base import MAPEstimator
from mapreg._estimators.outcomes import Amounts, Outcome
from mapreg._estimators.parameters import penalty_of
from mapreg._estimators.posteriors import leading_priors
from mapreg._estimators.prediction import lazy_on_dask, targets_of
from mapreg._estimators.streaming import StreamingEstimator
from mapreg._estimators.training import Fitted
from mapreg._inputs.blocks import with_predictions
from mapreg._inputs.parameters import alphas_for, number, scale_or_evidence, store_parameters
from mapreg._likelihoods import Family, Normal
from mapreg._posterior.prediction import predictive_std
from mapreg._priors.strength import Strength
from mapreg._snapshot import on_snapshot
from mapreg._solvers.driver import TOL


class NormalRegressor(MultiOutputMixin, RegressorMixin, MAPEstimator):
    """Least squares that publishes its noise, and its strength as an alpha."""

    noise_scale: float | None
    weight_type: str

    def _outcome(self) -> Outcome:
        scale = None if self.noise_scale is None else number(self.noise_scale, "noise_scale")
        return Amounts(Normal(scale), weight_type=self.weight_type, multi_output=True)

    def _fitted_likelihood(self) -> Normal:
        return Normal()  # the posterior knows the noise

    _may_defer = True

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

    def _estimate_attributes(self, likelihoods: list[Family]) -> Attributes:
        return {
            "noise_scale_": by_target(
                [(each.parameter.variance or 0) ** 0.5 for each in likelihoods]
            )
        }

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
    def score(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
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
        y = targets_of(self, X, y)
        predicted, y, weights = with_predictions(self.predict, X, y, sample_weight)
        plain = weights is None and type(y) is np.ndarray and y.dtype == predicted.dtype == float
        if plain and y.shape == predicted.shape == (len(y),) and len(y) > 1:
            # scikit-learn's checks of its input take as long as a small fit.
            residuals, deviations = y - predicted, y - y.mean()
            if 0 < (total := deviations @ deviations) < np.inf and np.isfinite(residuals).all():
                return float(1 - residuals @ residuals / total)
        return float(r2_score(y, predicted, sample_weight=weights))


class MLELinearRegression(NormalRegressor, StreamingEstimator):
    """Linear regression by maximum likelihood: least squares, with classical intervals.

    Parameters
    ----------
    weight_type, formula, categorical_features, handle_unknown, \
fit_intercept, positive, solver, learning_rate, batch_size, early_stopping, \
validation_fraction, max_iter, tol, warm_start, forgetting, store_posterior, random_state, verbose
        As for `MAPLinearRegression`.

    Attributes
    ----------
    rank_ : int or None
        The rank of X, centred if there is an intercept. Where it is below the number of columns,
        `coef_` is the solution of least norm. None with `positive=True`, or on a problem too
        large to factorise.

    Notes
    -----
    The other attributes are those of `MAPLinearRegression`.
    """

    def __init__(
        self,
        *,
        weight_type: Literal["auto", "frequency", "precision"] = "auto",
        formula: str | None = None,
        categorical_features: Literal["auto"] | Sequence[str | int] = "auto",
        handle_unknown: Literal["auto", "ignore", "error"] = "auto",
        fit_intercept: bool = True,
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

    def _outcome(self) -> Outcome:
        return Amounts(
            Normal(), keeps_target_axis=True, weight_type=self.weight_type, multi_output=True
        )

    def _prior(self) -> Any:
        return "flat"

    def _strengths(self, n_targets: int) -> list[Strength]:
        return [Strength(alpha=0.0)] * n_targets


class MAPLinearRegression(NormalRegressor, StreamingEstimator):
    """Linear regression with a prior on the coefficients: ridge, lasso and beyond.

    Parameters
    ----------
    prior : str, prior, dict or Posterior, default="gaussian"
        "gaussian" (L2), "laplace" (L1), "flat", an object from `mapreg.priors`, or a dict of
        them keyed by column name, pattern with ``*``, index or range. The intercept's is flat.
        Or an earlier fit's `posterior_`, which covers the intercept too, is matched to the
        columns by name, and takes no strength from `prior_scale` or `alpha`.
    prior_scale : float or "evidence", optional
        The scale of each prior that has none of its own, in the coefficient's units: a
        Gaussian's standard deviation, or b in ``exp(-abs(w) / b)``. "evidence" takes
        the scale that maximises the marginal likelihood, and sets `log_evidence_`.
    alpha : float or array of shape (n_targets,), optional
        The strength relative to the noise instead: `Ridge`'s alpha for a Gaussian prior and
        `Lasso`'s for a Laplace one. It is 1 if neither it nor `prior_scale` is given.
    noise_scale : float, optional
        The standard deviation of the noise. By default it is estimated.
    weight_type : {"auto", "frequency", "precision"}, default="auto"
        Whether a sample weight counts copies of its row, or divides its variance. Under the second
        the degrees of freedom count the rows that have weight, as R's `lm` and `glm` do. "auto"
        is "precision" if any weight is not a whole number. Whole weights fit as copies, but
        unless all are 0 or 1, what rests on an estimated noise needs the type to be stated.
    formula : str, optional
        The terms, as in R: ``"y ~ arm * week + s(age) + (1 + week | patient)"``. It is never
        evaluated as Python. Its left side names y's column, for calls that give no y, and the
        columns that it does not use are never read. `prior` takes the terms' labels as keys.
    categorical_features : "auto" or list of names or positions, default="auto"
        "auto" takes as categories the text and category columns of a pandas, polars or Arrow
        frame. A list adds other columns, in arrays too. Each level has a coefficient, and a
        missing value is a level.
    handle_unknown : {"auto", "ignore", "error"}, default="auto"
        What a level that training did not see gets at prediction. "auto" averages the prediction
        over a random effect's prior. Under another prior it gives the prior's mean, with a
        warning. It refuses the level if the prior has no such mean, or if most rows hold a known
        level respelt. "ignore" never averages, warns or refuses: it takes the prior's mean, or
        else that of the known levels. "error" refuses any.
    fit_intercept : bool, default=True
        Whether to fit an intercept.
    positive : bool, default=False
        Whether to keep every coefficient at or above zero.
    solver : {"auto", "natural", "gradient", "sgd"}, default="auto"
        "natural", which "auto" runs, takes proximal Newton steps. "gradient" is first-order and
        accelerated. "sgd" steps on shuffled mini-batches; `partial_fit` runs
        "natural" in its place.
    learning_rate : float, optional
        With ``solver="gradient"``, run the textbook ``theta += learning_rate * gradient`` from
        zero on the raw columns. With "sgd", the first step, in units where no column's curvature
        exceeds one; by default a quarter of the step that would diverge.
    batch_size : int, optional
        The most rows in a batch of "sgd": by default 1/400 of them, but from 16 to 1,024.
    early_stopping : bool, default=False
        Whether "sgd" holds rows out, stops after five epochs that fit those no better, and keeps
        the best epoch. That is not the mode, so `converged_` is False, without a warning.
    validation_fraction : float, default=0.1
        The share of rows that `early_stopping` holds out.
    max_iter : int, optional
        The most iterations: by default 500 Newton steps, 20,000 first-order ones, or for "sgd"
        200 epochs or 50,000 batches, whichever is more.
    tol : float, default=1e-10
        Stop when the gain still to be had is under this share of the loss.
    warm_start : bool, default=False
        Whether to start from the last fit.
    forgetting : float, default=1.0
        Each call of `partial_fit` first multiplies the weight of all earlier rows by this.
    store_posterior : bool, "auto" or "diagonal", default="auto"
        Whether to keep `posterior_`; "auto" does for up to 1,000 coefficients, or more if they are
        levels of categories. "diagonal" keeps one variance for each, under Gaussian priors of a
        given scale, so that `partial_fit` costs what a chunk's non-zeros cost. Such a stream
        ignores the solver's options, and has no `history_`, log-densities, `prior_` or `alpha_`.
    random_state : int, RandomState, Generator or None, default=None
        The seed of "sgd".
    verbose : int, default=0
        If positive, print the plan of the fit, and how far each stage is from its end.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients at the mode.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept at the mode.
    converged_ : bool
        Whether the ascent reached the optimum. If not, `fit` also warns.
    n_iter_ : int
        The number of iterations.
    history_ : ndarray of shape (n_iter_,)
        The log-posterior after each iteration, at the final noise.
    log_likelihood_, log_posterior_ : float
        At the mode, summed over the targets. The second adds the log-density of the prior.
    noise_scale_ : float or ndarray of shape (n_targets,)
        As given, or the root of RSS / (rows - effective degrees of freedom). NaN if no degrees
        of freedom are left and the fit does not need it.
    prior_ : prior or dict, or a list of these for several targets
        The prior as applied, with every scale filled in.
    prior_scale_, alpha_ : float or ndarray of shape (n_targets,)
        The strength in both spellings. For a dict, that of its first entry without a scale.
    posterior_ : Posterior
        The distribution of the coefficients, if `store_posterior` keeps it.
    log_evidence_ : float
        The log marginal likelihood, if a scale is "evidence".
    random_covariance_ : dict of ndarray of shape (k, k) or (n_targets, k, k)
        By the name of each grouping column, the covariance of one level's k random effects: for an
        intercept, its squared scale. A grouping column is a category whose own key in `prior` has
        ``Gaussian(scale="evidence")``, or what follows a bar in the formula. Without one the dict
        is empty.
    coef_names_ : ndarray of str
        The name of each coefficient. A category's are like "fuel[diesel]", so with categories
        `coef_` is longer than n_features.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names, if X had any.

    Examples
    --------
    >>> from mapreg import MAPLinearRegression
    >>> MAPLinearRegression(alpha=2).fit([[0], [1], [2]], [0, 2, 4]).coef_
    array([1.])
    """

    _cure_for_noise = "Give noise_scale, or state the prior's strength as alpha."

    def __init__(
        self,
        prior: Any = "gaussian",
        *,
        prior_scale: float | Literal["evidence"] | None = None,
        alpha: ArrayLike | None = None,
        noise_scale: float | None = None,
        weight_type: Literal["auto", "frequency", "precision"] = "auto",
        formula: str | None = None,
        categorical_features: Literal["auto"] | Sequence[str | int] = "auto",
        handle_unknown: Literal["auto", "ignore", "error"] = "auto",
        fit_intercept: bool = True,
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
        store_posterior: bool | Literal["auto", "diagonal"] = "auto",
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        store_parameters(self, locals())

    penalty = property(penalty_of)

    def _has_no_strength(self) -> bool:
        return np.array_equal(self.alpha, 0) or np.array_equal(self.prior_scale, np.inf)

    def _strengths(self, n_targets: int) -> list[Strength]:
        if self.prior_scale is None:
            alphas = alphas_for(1.0 if self.alpha is None else self.alpha, n_targets)
            return [Strength(alpha=alpha) for alpha in alphas]
        if self.alpha is not None:
            raise ValueError(
                "alpha and prior_scale are two spellings of the prior's strength, so give only "
                f"one; got alpha={self.alpha!r} and prior_scale={self.prior_scale!r}."
            )
        return [Strength(scale_or_evidence(self.prior_scale))] * n_targets
