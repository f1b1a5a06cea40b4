"""The posterior and its intervals, as the estimators offer them."""

from collections.abc import Callable
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from mapreg._estimators.base import LinearModel
from mapreg._inference.fit import Fit
from mapreg._inference.posterior.prediction import interval
from mapreg._inference.posterior.profile import MAX_COEFFICIENTS
from mapreg._inference.posterior.public import Posterior
from mapreg._inference.posterior.records import record_of
from mapreg._inference.posterior.summary import Summary, as_odds_ratios
from mapreg._inference.posterior.unseen import new_level
from mapreg._inputs.alerts import warn
from mapreg._inputs.arrays import finite_features
from mapreg._inputs.blocks import lazy_on_dask
from mapreg._inputs.encoding import new_features
from mapreg._inputs.parameters import option
from mapreg._likelihoods import Binomial, Categorical, Likelihood
from mapreg._objective.data import Data
from mapreg._planner.costs import MAX_MATRIX_SIDE
from mapreg._priors.beliefs import Beliefs
from mapreg._typing import Array

AUTO_LIMIT = 1000  # coefficients; their curvature takes 8 MB
NOT_STORED = (
    "This model has no posterior_, and so no intervals: store_posterior='auto' keeps it for up to "
    f"{AUTO_LIMIT:,} coefficients, and False never does. Fit again with store_posterior=True."
)


def checked_level(level: Any) -> float:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level!r}.")
    return float(level)


class Uncertainty(LinearModel):
    """A model that publishes its posterior."""

    store_posterior: Any
    _cure_for_noise = "Give noise_scale, or use more rows."

    @cached_property
    def posterior_(self) -> Posterior:
        """The distribution of the coefficients."""
        # A stored posterior hides this method, which is left to say why there is none.
        check_is_fitted(self, "coef_")
        raise AttributeError(NOT_STORED)

    @property
    def coef_names_(self) -> Array:
        """The name of each coefficient in `coef_`, such as "age" or "fuel[diesel]"."""
        check_is_fitted(self, "coef_")
        return self._columns.coef_names

    def _posterior(self) -> Posterior:
        check_is_fitted(self, "coef_")
        if "posterior_" not in vars(self):
            raise ValueError(NOT_STORED)
        return self.posterior_

    def _keeps_posterior(self, n_targets: int, data: Data | None = None) -> bool:
        """Whether a fit of this size stores its posterior. It refuses one that cannot.

        Until the `data` is known, it takes the largest category's levels to be eliminated.
        """
        columns, n_scores = self._columns, self._likelihood()._n_scores
        sizes = [len(own) for own in columns.levels.values()]
        by_levels = n_scores == 1 and (data is None or data.log_likelihoods[0].size.by_levels)
        n_coefficients = n_targets * n_scores * (columns.width - by_levels * max(sizes, default=0))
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
        columns = self._columns
        if columns.levels:
            self._unseen_ = self._unseen(fits)
        if self._keeps_posterior(len(fits), fits[0].mode.regression.data):
            labels = columns.known_names, vars(self).get("classes_")
            self.posterior_ = Posterior([record_of(fit) for fit in fits], *labels)
            if columns.levels:
                self.posterior_._levels = {
                    columns.name(j): own for j, own in columns.levels.items()
                }
                self.posterior_._unseen = {columns.name(j): own for j, own in self._unseen_.items()}
            if "_targets_" in vars(self):
                self.posterior_._targets = self._targets_

    def _unseen(self, fits: list[Fit]) -> dict[int, Array]:
        columns, prior = self._columns, self._prior()
        if isinstance(prior, Posterior):
            return {
                j: prior._unseen[name]
                for j in columns.levels
                if (name := columns.name(j)) in prior._unseen
            }
        found = {j: [new_level(fit.beliefs, j) for fit in fits] for j in columns.levels}
        return {j: np.array(own) for j, own in found.items() if None not in own}

    @staticmethod
    def _leaders(fits: list[Fit], stated: Beliefs) -> list[Any]:
        """For each target, the prior whose scale stands for all, if there is one."""
        return [None if fit.mode.regression.earlier else fit.beliefs.leader(stated) for fit in fits]

    def _fitted_likelihood(self) -> Likelihood:
        return self._likelihood()

    def _by_target(self, function: Callable[..., Array], X: Any, *options: Any) -> list[Array]:
        parts, (X, unseen) = self._posterior()._parts, new_features(self, X)
        extras = self._new_levels(unseen, X.shape[0], len(parts))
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

    def summary(
        self,
        X: ArrayLike | None = None,
        y: ArrayLike | None = None,
        *,
        level: float = 0.95,
        method: Literal["auto", "profile"] = "auto",
        sample_weight: ArrayLike | None = None,
        odds_ratios: bool = False,
    ) -> Summary:
        """Tabulate each coefficient with its standard error and interval.

        Parameters
        ----------
        X, y : array-like, optional
            The data that the model was fitted on. Only ``method="profile"`` reads them.
        level : float, default=0.95
            The probability that an interval holds its coefficient.
        method : {"auto", "profile"}, default="auto"
            "auto" gives central intervals of `posterior_`, which respect the priors' bounds.
            "profile" refits to find where the log-posterior has dropped by half a chi-squared
            quantile, which suits small or separated classes. It takes up to 300 coefficients.
        sample_weight : array of shape (n_samples,), optional
            The weights that the model was fitted with, to go with `X` and `y`.
        odds_ratios : bool, default=False
            For a classifier or a binomial likelihood, whether to show each coefficient's
            exponential.

        Returns
        -------
        Summary
            The table, which prints as one.
        """
        if isinstance(X, Real):
            raise ValueError(f"summary takes the data first. Did you mean summary(level={X})?")
        level, posterior = checked_level(level), self._posterior()
        option(method, "method", ("auto", "profile"))
        likelihood = self._fitted_likelihood()
        if odds_ratios and type(likelihood).mean not in (Binomial.mean, Categorical.mean):
            raise ValueError("odds_ratios is for classifiers and Binomial; this model has no odds.")
        if method == "profile":
            if X is None or y is None:
                raise ValueError(
                    "method='profile' refits the model, which does not keep its data. Pass the "
                    "training data: summary(X, y, method='profile')."
                )
            if np.size(self.coef_) > MAX_COEFFICIENTS:
                raise ValueError(
                    f"method='profile' is limited to {MAX_COEFFICIENTS} coefficients, and this "
                    f"model has {np.size(self.coef_):,}. Use method='auto'."
                )
            X, y, weights = self._rows(X, y, sample_weight, reset=False)
            if (found := np.size(y) // len(y)) != (expected := len(posterior._records)):
                raise ValueError(f"y has {found} targets, but the model has {expected}.")
            with finite_features(self._columns, X):
                data = Data.of(likelihood, X, y, weights, self.fit_intercept, flat=True)
                table = posterior._summary(level, data.log_likelihoods)
        else:
            table = posterior._summary(level)
        return as_odds_ratios(table) if odds_ratios else table


def by_target(values: list[Any]) -> Any:
    """One target's value as it is, and several in an array."""
    stacked = np.array(values, dtype=float)
    return stacked if len(values) > 1 else stacked[0] if stacked.ndim > 1 else float(stacked[0])
