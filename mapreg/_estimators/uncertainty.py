"""The posterior and its intervals, as the estimators offer them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from mapreg._caching import cached_property
from mapreg._estimators.base import LinearModel
from mapreg._fit.result import Fit
from mapreg._inputs.alerts import warn
from mapreg._inputs.arrays import finite_features
from mapreg._inputs.blocks import lazy_on_dask, with_predictions
from mapreg._inputs.encoding import new_features
from mapreg._inputs.factors import cluster_codes
from mapreg._inputs.frames import is_dask, require_same_order
from mapreg._inputs.parameters import option
from mapreg._inputs.weights import row_weights
from mapreg._likelihoods import Binomial, Family, Normal
from mapreg._matrix.base import require_finite
from mapreg._objective.data import Data
from mapreg._planner.costs import MAX_MATRIX_SIDE
from mapreg._posterior.prediction import interval
from mapreg._posterior.public import Posterior
from mapreg._posterior.state import FLAWS, NO_WEIGHT_TYPE, PosteriorState, state_of
from mapreg._posterior.unseen import new_level
from mapreg._priors.beliefs import Beliefs
from mapreg._reports.profile import MAX_COEFFICIENTS
from mapreg._reports.report import Given, Model, report
from mapreg._reports.residuals import quantile_residuals
from mapreg._reports.summary import Summary, exponentiated
from mapreg._snapshot import on_snapshot
from mapreg._typing import Array

AUTO_LIMIT = 1000  # coefficients; their curvature takes 8 MB
NOT_STORED = (
    "This model has no posterior_, and so no intervals: store_posterior='auto' keeps it for up to "
    f"{AUTO_LIMIT:,} coefficients, and False never does. Fit again with store_posterior=True, "
    f"which is limited to {MAX_MATRIX_SIDE:,} coefficients, or 5,000 under a joint prior. Unless "
    "there are three classes or more, or X is sparse, the largest category's levels do not count."
)


def checked_level(level: Any) -> float:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level!r}.")
    return float(level)


def checked_output(output: Any, count: int) -> int:
    if (output is None and count > 1) or (output or 0) not in range(count):
        raise ValueError(f"output must pick a row of coef_, from 0 to {count - 1}; got {output!r}.")
    return int(output or 0)


class Uncertainty(LinearModel):
    """A model that publishes its posterior."""

    store_posterior: Any
    _posterior_options: tuple[Any, ...] = ("auto", True, False)
    _cure_for_noise = "Give noise_scale, or use more rows."

    @cached_property
    def posterior_(self) -> Posterior:
        """The distribution of the coefficients."""
        # A stored posterior hides this method, which is left to say why there is none.
        check_is_fitted(self, "coef_")
        raise AttributeError(NOT_STORED)

    @property
    @on_snapshot
    def coef_names_(self) -> Array:
        """The name of each coefficient in `coef_`, such as "age" or "fuel[diesel]"."""
        check_is_fitted(self, "coef_")
        return self._columns.coef_names

    @property
    @on_snapshot
    def feature_importances_(self) -> Array:
        """For each column of X, the Euclidean norm of all its coefficients."""
        check_is_fitted(self, "coef_")
        squares = (np.atleast_2d(self._dense_coef()) ** 2).sum(axis=0)
        return np.sqrt(np.bincount(self._columns.inputs, squares))

    def _posterior(self) -> Posterior:
        check_is_fitted(self, "coef_")
        if not hasattr(self, "posterior_"):
            raise ValueError(NOT_STORED)
        return self.posterior_

    def _keeps_posterior(self, n_targets: int, data: Data | None = None) -> bool:
        """Whether a fit of this size stores its posterior. It refuses one that cannot.

        Until the `data` is known, it takes the largest category's levels to be eliminated.
        """
        columns = self._columns
        layout = self._likelihood().layout(self.fit_intercept, columns.width)
        sizes = [len(own) for own in columns.levels.values()]
        by_levels = layout.is_glm and (data is None or data.log_likelihoods[0].size.by_levels)
        n_coefficients = n_targets * (layout.n_slopes - by_levels * max(sizes, default=0))
        if isinstance(self.store_posterior, str):
            if by_levels and sizes:  # the other categories' block is stored sparsely too
                numbers = columns.width - sum(sizes)
                return n_targets * numbers <= AUTO_LIMIT and n_coefficients < MAX_MATRIX_SIDE
            return n_coefficients <= AUTO_LIMIT
        if self.store_posterior and n_coefficients > MAX_MATRIX_SIDE:
            raise ValueError(
                f"store_posterior=True is limited to {MAX_MATRIX_SIDE:,} coefficients, and "
                f"this model has {n_coefficients:,}: their covariance would take "
                f"{8e-9 * n_coefficients**2:,.1f} GB. Use store_posterior='auto', or fewer columns."
            )
        return bool(self.store_posterior)

    def _publish(self, fits: list[Fit], stated: Beliefs) -> None:
        if any(fit.dispersion_matters and not fit.dispersion.known for fit in fits):
            warn(
                "The noise cannot be estimated, because the fit leaves no degrees of freedom (the "
                f"rows count as {fits[0].mode.regression.data.count:g}), yet the "
                f"coefficients depend on it. {self._cure_for_noise}"
            )
        histories = [fit.history for fit in fits]
        steps = np.arange(max(map(len, histories)))
        self.history_ = np.sum([own.take(steps, mode="clip") for own in histories], axis=0)
        self.log_posterior_ = float(self.history_[-1])
        self.log_likelihood_ = sum(fit.log_likelihood for fit in fits)
        if fits[0].chosen.log_evidence is not None:
            self.log_evidence_ = sum(fit.log_evidence or 0.0 for fit in fits)
        priors, leaders = [fit.beliefs.stated() for fit in fits], self._leaders(fits, stated)
        self.prior_ = priors if len(fits) > 1 else priors[0]
        if isinstance(self._prior(), Posterior):
            self.prior_ = self._prior()
        self.prior_scale_ = by_target([np.nan if own is None else own.scale for own in leaders])
        if self._columns.levels:
            self._unseen_ = self._unseen([fit.beliefs for fit in fits])
        if self._keeps_posterior(len(fits), fits[0].mode.regression.data):
            self.posterior_ = self._labelled([state_of(fit, is_classifier(self)) for fit in fits])

    def _publish_likelihoods(self, likelihoods: list[Family]) -> None:
        """Set the attributes that tell each target's likelihood, whose parameter is filled in."""

    @property
    def _weights_need_type(self) -> bool:
        """Whether an estimated dispersion, shape or scale rests on weights of unknown meaning."""
        return self._weight_type == "unstated" and self._likelihood().parameter.variance is None

    def _labelled(self, states: list[PosteriorState]) -> Posterior:
        columns = self._columns
        if self._weights_need_type:
            states = [replace(state, weights_need_type=True) for state in states]
        posterior = Posterior(states, columns.known_names, vars(self).get("classes_"))
        if columns.levels:
            posterior._levels = {columns.name(j): own for j, own in columns.levels.items()}
            posterior._unseen = {columns.name(j): own for j, own in self._unseen_.items()}
        if "_targets_" in vars(self):
            posterior._targets = self._targets_
        return posterior

    def _unseen(self, beliefs: list[Beliefs]) -> dict[int, Array]:
        columns, prior = self._columns, self._prior()
        if isinstance(prior, Posterior):
            return {
                j: prior._unseen[name]
                for j in columns.levels
                if (name := columns.name(j)) in prior._unseen
            }
        found = {j: [new_level(own, j) for own in beliefs] for j in columns.levels}
        return {j: np.array(own) for j, own in found.items() if None not in own}

    @staticmethod
    def _leaders(fits: list[Fit], stated: Beliefs) -> list[Any]:
        """For each target, the prior whose scale stands for all, if there is one."""
        return [None if fit.mode.regression.earlier else fit.beliefs.leader(stated) for fit in fits]

    def _fitted_likelihood(self) -> Family:
        return self._likelihood()

    def _by_target(self, function: Callable[..., Array], X: Any, *options: Any) -> list[Array]:
        parts, (X, unseen) = self._posterior()._parts, new_features(self, X)
        extra = self._new_levels(unseen, len(parts) * parts[0].shape[0], X.shape[0])
        extras = np.split(extra, len(parts), axis=1)
        with finite_features(self._columns, X):
            return [
                function(part, X, own, *options) for part, own in zip(parts, extras, strict=True)
            ]

    @lazy_on_dask
    def _interval(self, X: Any, level: float) -> tuple[Array, Array]:
        ends = np.concatenate(
            self._by_target(interval, X, self._fitted_likelihood(), level), axis=2
        )
        columns = ends.shape[2] > 1 or (self._multi_output and self.coef_.ndim == 2)
        lower, upper = ends if columns else ends[:, :, 0]
        return lower, upper

    @on_snapshot
    def _quantile_residuals(
        self, X: Any, y: Any, sample_weight: Any, output: int | None, random_state: Any
    ) -> tuple[Array, Array]:
        """The fitted mean and the residual of each row that has weight."""
        likelihood = self._fitted_likelihood()
        if likelihood.n_scores > 1:
            raise ValueError("Three classes or more have no quantiles, and so no such residuals.")
        if self._weights_need_type:
            raise ValueError(NO_WEIGHT_TYPE)
        score, y, weights = with_predictions(self._scores, X, y, sample_weight)
        y = self._targets(y, len(score), None, reset=False)[0].reshape(len(score), -1)
        score, k = score.reshape(len(y), -1), checked_output(output, y.shape[1])
        if y.shape != score.shape:
            raise ValueError(f"y has {y.shape[1]} targets, but the model has {score.shape[1]}.")
        if "noise_scale_" in vars(self):
            likelihood = Normal(np.ravel(vars(self)["noise_scale_"])[k])
        if np.isnan(likelihood.parameter.variance or 0):
            raise ValueError(FLAWS["no_df"])
        if likelihood.support == "shares" and weights is None and (y % 1).any():
            raise ValueError("y holds shares. Give their numbers of trials as sample_weight.")
        weights = np.ones(len(y)) if weights is None else weights
        y, score, weights = (own[weights > 0] for own in (y[:, k], score[:, k], weights))
        precisions = weights if self._likelihood().averages(y) else np.ones(len(y))
        uniform = np.random.default_rng(random_state).random(len(y))
        found = quantile_residuals(likelihood, y.astype(float), score, precisions, uniform)
        return likelihood.expected_value(score[None]), found

    @on_snapshot
    def summary(
        self,
        X: ArrayLike | None = None,
        y: ArrayLike | None = None,
        *,
        level: float = 0.95,
        method: Literal["auto", "profile", "sandwich"] = "auto",
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        contrasts: Mapping[Any, Mapping[str, float]] | None = None,
        reference: Any = None,
        exponentiate: bool = False,
    ) -> Summary:
        """Tabulate each coefficient with its standard error, interval and p-value.

        Parameters
        ----------
        X, y : array-like, optional
            The data that the model was fitted on. "profile" and "sandwich" need it. "auto" uses it
            where the posterior is too skewed for the Laplace approximation.
        level : float, default=0.95
            The probability that an interval holds its coefficient.
        method : {"auto", "profile", "sandwich"}, default="auto"
            "auto" gives central intervals of `posterior_`, which respect the priors' bounds.
            "profile" refits to find where the log-posterior has dropped by half a chi-squared
            quantile, which suits small or separated classes. It takes up to 300 coefficients.
            "sandwich" gives robust errors: HC3, or clustered ones with `groups`.
        sample_weight : array of shape (n_samples,), optional
            The weights that the model was fitted with, to go with `X` and `y`.
        groups : array of shape (n_samples,), optional
            The cluster of each row, for ``method="sandwich"``.
        contrasts : dict, optional
            Weighted sums to report instead, as ``{label: {coefficient name: weight}}``.
        reference : label, optional
            For a classifier, the class against which to report each of the others.
        exponentiate : bool, default=False
            Whether to show each row's exponential: a rate ratio, an odds ratio, or the like.

        Returns
        -------
        Summary
            The table, which prints as one.
        """
        if isinstance(X, Real):
            raise ValueError(f"summary takes the data first. Did you mean summary(level={X})?")
        level, posterior, prior = checked_level(level), self._posterior(), self._prior()
        option(method, "method", ("auto", "profile", "sandwich"))
        likelihood = self._fitted_likelihood()
        mean = getattr(type(vars(self).get("likelihood_", likelihood)), "mean", None)
        has_odds = likelihood.shift_invariant or mean is Binomial.mean
        if groups is not None and method != "sandwich":
            raise ValueError("groups is for clustered errors: give method='sandwich' too.")
        if method != "auto" and (X is None or y is None or is_dask(X)):
            raise ValueError(
                f"method={method!r} reads the rows, which the model does not keep. Pass the "
                "training data, in memory (for Dask input, after .compute()): "
                f"summary(X, y, method={method!r})."
            )
        if method == "profile" and np.size(self.coef_) > MAX_COEFFICIENTS:
            raise ValueError(
                f"method='profile' is limited to {MAX_COEFFICIENTS} coefficients, and this "
                f"model has {np.size(self.coef_):,}. Use method='auto'."
            )
        earlier = prior if isinstance(prior, Posterior) else None
        searched, reweighted = hasattr(self, "coef_path_"), vars(self).get("class_weight")
        model = Model(posterior, likelihood, self._columns, earlier, searched, bool(reweighted))
        read = None
        if not (X is None or y is None or is_dask(X)):
            read = cache(partial(self._given_rows, X, y, sample_weight, groups, method))
        table = report(model, read, method, level, contrasts, reference)
        return exponentiated(table, has_odds) if exponentiate else table

    def _given_rows(self, X: Any, y: Any, sample_weight: Any, groups: Any, method: str) -> Given:
        require_same_order(groups, "groups", X, y)
        X, y, weights = self._rows(X, y, sample_weight, reset=False)
        if (found := np.size(y) // len(y)) != (expected := len(self.posterior_._states)):
            raise ValueError(f"y has {found} targets, but the model has {expected}.")
        copies = None if self._likelihood().averages(y) else row_weights(sample_weight, len(y))
        if copies is not None and (copies % 1).any():  # sampling weights, then
            copies = None
        likelihood, form = self._fitted_likelihood(), None if method == "profile" else "rows"
        with finite_features(self._columns, X):
            data = Data.of(likelihood, X, y, weights, self.fit_intercept, flat=True, form=form)  # type: ignore[arg-type]
            if moments := data.column_moments():  # the means show any NaN
                require_finite(moments[0])
        clusters = None if groups is None else cluster_codes(groups, len(y))
        return Given(X, data, clusters, np.ones(len(y)) if copies is None else copies)


def by_target(values: list[Any]) -> Any:
    """One target's value as it is, and several in an array."""
    stacked = np.array(values, dtype=float)
    return stacked if len(values) > 1 else stacked[0] if stacked.ndim > 1 else float(stacked[0])
