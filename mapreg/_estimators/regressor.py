"""What every linear regression does: check the data, fit each target, publish."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score

from mapreg._estimators.base import LinearModel, by_blocks, converged
from mapreg._estimators.earlier import matched
from mapreg._inference.informed import fit_linear_after
from mapreg._inference.linear import LinearMode, Strength, fit_linear
from mapreg._inference.linear_data import LinearData
from mapreg._inference.posterior import Posterior
from mapreg._inference.streams import moments_of
from mapreg._inputs.alerts import warn
from mapreg._inputs.arrays import features, finite_features, real_targets
from mapreg._inputs.blocks import CheckedBlocks, lazy_on_dask
from mapreg._inputs.frames import in_memory
from mapreg._inputs.parameters import ascent_settings, number
from mapreg._inputs.weights import row_weights
from mapreg._objective.moments import Moments
from mapreg._priors.beliefs import Beliefs
from mapreg._solvers import Settings
from mapreg._typing import Array


class Regressor(MultiOutputMixin, RegressorMixin, LinearModel):
    """A linear regression whose subclass says what the prior is and how strong."""

    rank_: int | None
    _keeps_target_axis = False  # whether a y of one column gives a `coef_` of one row

    def _strengths(self, n_targets: int) -> list[Strength]:
        raise NotImplementedError

    def _settings(self) -> Settings:
        return ascent_settings(self)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Find the coefficients that maximise the log-posterior.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            The columns, in any units. A `numpy.memmap` is read in blocks.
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
            if by_blocks(X, settings):
                blocks = CheckedBlocks(draft, X, y, sample_weight, reset=True)
                draft._stated_beliefs()  # a bad prior is refused before a long pass, not after
                draft._fit_moments(*moments_of(blocks, self.fit_intercept), settings, self)
            else:
                draft._fit_rows(X, y, sample_weight, settings, self)
        return self

    def _fit_rows(self, X: Any, y: Any, sample_weight: Any, settings: Settings, old: Self) -> None:
        X = features(self, X, reset=True)
        n_rows, n_features = np.shape(X)
        y, weights = real_targets(self, y, n_rows), row_weights(sample_weight, n_rows)
        targets = y.reshape(n_rows, -1)
        beliefs, strengths = self._stated_beliefs(), self._strengths(targets.shape[1])
        self._keeps_posterior(len(strengths) * n_features)
        with finite_features(self, X):
            if settings.solver == "sgd":
                data = LinearData.for_batches(X, targets, weights, self.fit_intercept)
            else:
                flat = strengths[0].alpha == 0 or beliefs.flat
                data = LinearData.of(X, targets, weights, self.fit_intercept, flat, beliefs.smooth)
            starts = old._warm_start(len(strengths), n_features)
            self._fit_data(data, beliefs, strengths, settings, starts, y.ndim)
            self._remember(data, y.ndim)

    def _fit_moments(self, moments: Moments, y_ndim: int, settings: Settings, old: Self) -> None:
        data, strengths = LinearData(moments), self._strengths(moments.n_targets)
        starts = old._warm_start(moments.n_targets, moments.n_features)
        with np.errstate(invalid="ignore", over="ignore"):
            self._fit_data(data, self._stated_beliefs(), strengths, settings, starts, y_ndim)
        self._remember(data, y_ndim)

    def _remember(self, data: LinearData, y_ndim: int) -> None:
        """Keep what a later update needs, if this model offers any."""

    def _fit_data(
        self,
        data: LinearData,
        beliefs: Beliefs,
        strengths: list[Strength],
        settings: Settings,
        starts: Array | None,
        y_ndim: int,
    ) -> None:
        if isinstance(prior := self._prior(), Posterior):
            noise = strengths[0].noise_scale
            modes = [
                fit_linear_after(data, k, beliefs, prior, density, noise, settings)
                for k, density in enumerate(matched(prior, self, len(strengths)))
            ]
            self._publish_coefficients(modes, y_ndim)
            self._publish(data, modes, beliefs, strengths)
            del self.rank_
            self.prior_ = prior
            self.prior_scale_ = self.alpha_ = by_target([np.nan] * len(modes))
            return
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
            warn(
                "The noise cannot be estimated, because the fit leaves no degrees of freedom "
                f"(the rows' weights sum to {data.weight:g}), yet the coefficients depend on it. "
                "Give noise_scale, or state the prior's strength as alpha."
            )
        self.history_ = modes[0].history
        if len(modes) > 1:
            padded = (np.pad(m.history, (0, self.n_iter_ - len(m.history)), "edge") for m in modes)
            self.history_ = np.sum(list(padded), axis=0)
        self.log_posterior_ = float(self.history_[-1])
        self.log_likelihood_ = sum(mode.log_likelihood for mode in modes)
        if modes[0].log_evidence is not None:
            self.log_evidence_ = sum(mode.log_evidence or 0.0 for mode in modes)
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
        y, predicted, weights = map(in_memory, (y, self.predict(X), sample_weight))
        return float(r2_score(y, predicted, sample_weight=weights))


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
