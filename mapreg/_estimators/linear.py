"""Linear regression by maximum likelihood and by maximum a posteriori."""

import warnings
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin

from mapreg._ascent import Settings
from mapreg._ascent.loop import TOL
from mapreg._estimators.base import LinearModel, converged, penalty_of
from mapreg._estimators.inputs import features, finite_features, real_targets, row_weights
from mapreg._estimators.parameters import ascent_settings, number
from mapreg._inference.linear import LinearMode, Strength, fit_linear
from mapreg._inference.linear_data import LinearData
from mapreg._priors.beliefs import Beliefs
from mapreg._typing import Array


class Regressor(MultiOutputMixin, RegressorMixin, LinearModel):
    """A linear regression whose subclass says what the prior is and how strong."""

    _keeps_target_axis = False  # whether a y of one column gives a `coef_` of one row

    def _prior(self) -> Any:
        raise NotImplementedError

    def _strengths(self, n_targets: int) -> list[Strength]:
        raise NotImplementedError

    def _settings(self) -> Settings:
        return ascent_settings(self)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Find the coefficients that maximise the log-posterior.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            The columns, in any units.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            The targets. Each is fitted on its own.
        sample_weight : array of shape (n_samples,), optional
            A weight counts as that many copies of its row.

        Returns
        -------
        self
            The fitted model. If the fit fails, the model is left as it was.
        """
        settings = self._settings()
        with self._draft() as draft:
            X = features(draft, X, reset=True)
            n_rows, n_features = np.shape(X)
            y, weights = real_targets(self, y, n_rows), row_weights(sample_weight, n_rows)
            targets = y.reshape(n_rows, -1)
            beliefs, strengths = draft._beliefs(self._prior()), self._strengths(targets.shape[1])
            with finite_features(draft, X):
                flat = strengths[0].alpha == 0 or beliefs.flat
                data = LinearData.of(X, targets, weights, self.fit_intercept, flat, beliefs.smooth)
                starts = self._warm_start(len(strengths), n_features)
                draft._fit_data(data, beliefs, strengths, settings, starts, y.ndim)
        return self

    def _fit_data(
        self,
        data: LinearData,
        beliefs: Beliefs,
        strengths: list[Strength],
        settings: Settings,
        starts: Array | None,
        y_ndim: int,
    ) -> None:
        if beliefs.autoscaled:
            beliefs = beliefs.with_variance(data.variances())
        modes = [
            fit_linear(data, k, beliefs, strength, settings, None if starts is None else starts[k])
            for k, strength in enumerate(strengths)
        ]
        self._publish_coefficients(modes, y_ndim)
        self._publish(data, modes, beliefs, strengths)

    def _publish_coefficients(self, modes: list[LinearMode], y_ndim: int) -> None:
        raw = np.concatenate([mode.raw for mode in modes])
        coef = np.ascontiguousarray(raw[:, int(self.fit_intercept) :])
        keeps_axis = len(modes) > 1 or (y_ndim == 2 and self._keeps_target_axis)
        self.coef_ = coef if keeps_axis else coef[0]
        self.intercept_ = 0.0
        if self.fit_intercept:
            self.intercept_ = raw[:, 0].copy() if y_ndim == 2 else raw[0, 0]
        self.n_iter_ = max(len(mode.history) for mode in modes)
        self.converged_ = converged([mode.status for mode in modes])

    def _publish(
        self, data: LinearData, modes: list[LinearMode], stated: Beliefs, strengths: list[Strength]
    ) -> None:
        """Set the attributes that describe the posterior."""
        if any(mode.noise_matters and not mode.noise_known for mode in modes):
            warnings.warn(
                "The noise cannot be estimated, because the fit leaves no degrees of freedom "
                f"(the rows' weights sum to {data.weight:g}), yet the coefficients depend on it. "
                "Give noise_scale, or state the prior's strength as alpha.",
                UserWarning,
                stacklevel=4,
            )
        histories = [
            np.append(m.history, np.full(self.n_iter_ - len(m.history), m.history[-1]))
            for m in modes
        ]
        self.history_ = sum(histories[1:], histories[0])
        self.log_posterior_ = float(self.history_[-1])
        self.log_likelihood_ = sum(mode.log_likelihood for mode in modes)
        noises = [m.variance**0.5 if m.noise_known or m.noise_matters else np.nan for m in modes]
        self.noise_scale_ = by_target(noises)
        priors = [mode.beliefs.stated() for mode in modes]
        self.prior_ = priors if len(modes) > 1 else priors[0]
        leaders = [mode.beliefs.leader(stated) for mode in modes]
        self.prior_scale_ = by_target([np.nan if p is None else p.scale for p in leaders])
        alphas = []
        for leader, mode, strength in zip(leaders, modes, strengths, strict=True):
            if strength.alpha is not None and any(belief.tuned for belief in stated.items):
                alphas.append(strength.alpha)
            else:
                alphas.append(
                    np.nan if leader is None else leader._alpha(mode.variance, data.weight)
                )
        self.alpha_ = by_target(alphas)
        if stated.flat or strengths[0].alpha == 0:
            self.rank_ = modes[0].rank

    def predict(self, X: ArrayLike) -> Array:
        """Predict the targets.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            Rows with the columns that `fit` saw.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions at the posterior mode.
        """
        return self._scores(X)


def by_target(values: list[Any]) -> Any:
    """One target's value as it is, and several in an array."""
    stacked = np.array(values, dtype=float)
    return stacked if len(values) > 1 else stacked[0] if stacked.ndim > 1 else float(stacked[0])


def alphas_for(alpha: Any, n_targets: int) -> list[float]:
    """Check an alpha that is one number, or one for each target."""
    values = np.ravel(alpha).tolist()
    if len(values) not in (1, n_targets):
        raise ValueError(f"alpha has {len(values)} values, but y has {n_targets} targets.")
    return [number(value, "alpha", zero=True) for value in values] * (n_targets // len(values))


class MLELinearRegression(Regressor):
    """Linear regression by maximum likelihood: least squares, with classical intervals.

    Parameters
    ----------
    fit_intercept, positive, solver, learning_rate, max_iter, tol, warm_start, store_posterior, \
random_state, verbose
        As for `MAPLinearRegression`.

    Attributes
    ----------
    rank_ : int or None
        The rank of X, centred if there is an intercept. Where it is below the number of columns,
        `coef_` is the solution of least norm. None if the fit formed no factor: with
        `positive=True`, or on a problem so large that it ran on products alone.

    Notes
    -----
    The other attributes are those of `MAPLinearRegression`.
    """

    _keeps_target_axis = True

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        positive: bool = False,
        solver: str = "auto",
        learning_rate: float | None = None,
        max_iter: int | None = None,
        tol: float = TOL,
        warm_start: bool = False,
        store_posterior: bool | Literal["auto"] = "auto",
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.solver = solver
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.store_posterior = store_posterior
        self.random_state = random_state
        self.verbose = verbose

    def _prior(self) -> Any:
        return "flat"

    def _strengths(self, n_targets: int) -> list[Strength]:
        return [Strength(None, 0.0, None)] * n_targets


class MAPLinearRegression(Regressor):
    """Linear regression with a prior on the coefficients: ridge, lasso and beyond.

    Parameters
    ----------
    prior : str, prior or dict, default="gaussian"
        "gaussian" (L2), "laplace" (L1), "flat", an object from `mapreg.priors`, or a dict of
        them keyed by column name, pattern with ``*``, index or range. The intercept's is flat.
    prior_scale : float, optional
        The scale of each prior that has none of its own, in the coefficient's units: a
        Gaussian's standard deviation, or b in ``exp(-abs(w) / b)``.
    alpha : float or array of shape (n_targets,), optional
        The strength relative to the noise instead: `Ridge`'s alpha for a Gaussian prior and
        `Lasso`'s for a Laplace one. It is 1 if neither it nor `prior_scale` is given.
    noise_scale : float, optional
        The standard deviation of the noise. By default it is estimated.
    fit_intercept : bool, default=True
        Whether to fit an intercept.
    positive : bool, default=False
        Whether to keep every coefficient at or above zero.
    solver : {"auto", "natural", "gradient"}, default="auto"
        "natural", which "auto" runs, preconditions the gradient by the curvature. "gradient" is
        first-order and accelerated.
    learning_rate : float, optional
        With ``solver="gradient"``, run the textbook ``theta += learning_rate * gradient`` from
        zero on the raw columns.
    max_iter : int, optional
        The most iterations: by default 500 natural steps, or 20,000 first-order ones.
    tol : float, default=1e-10
        Stop when the gain still to be had is under this share of the loss.
    warm_start : bool, default=False
        Whether to start from the last fit.
    store_posterior : bool or "auto", default="auto"
        Whether to keep `posterior_`; "auto" does for up to 1,000 coefficients.
    random_state : int, RandomState or None, default=None
        The seed of a solver that shuffles.
    verbose : int, default=0
        If positive, print the log-posterior at each iteration.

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

    def __init__(
        self,
        prior: Any = "gaussian",
        *,
        prior_scale: float | None = None,
        alpha: ArrayLike | None = None,
        noise_scale: float | None = None,
        fit_intercept: bool = True,
        positive: bool = False,
        solver: str = "auto",
        learning_rate: float | None = None,
        max_iter: int | None = None,
        tol: float = TOL,
        warm_start: bool = False,
        store_posterior: bool | Literal["auto"] = "auto",
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.prior = prior
        self.prior_scale = prior_scale
        self.alpha = alpha
        self.noise_scale = noise_scale
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.solver = solver
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.store_posterior = store_posterior
        self.random_state = random_state
        self.verbose = verbose

    @property
    def penalty(self) -> str | None:
        """The penalty as scikit-learn names it; "l1" tells `SelectFromModel` of exact zeros."""
        return penalty_of(self.prior)

    def _prior(self) -> Any:
        return self.prior

    def _strengths(self, n_targets: int) -> list[Strength]:
        noise = None if self.noise_scale is None else number(self.noise_scale, "noise_scale")
        if self.prior_scale is None:
            alphas = alphas_for(1.0 if self.alpha is None else self.alpha, n_targets)
            return [Strength(None, alpha, noise) for alpha in alphas]
        if self.alpha is not None:
            raise ValueError(
                "alpha and prior_scale are two spellings of the prior's strength, so give only "
                f"one; got alpha={self.alpha!r} and prior_scale={self.prior_scale!r}."
            )
        scale = number(self.prior_scale, "prior_scale", infinite=True)
        return [Strength(scale, None, noise)] * n_targets
