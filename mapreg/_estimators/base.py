"""The base of mapreg's own estimators: it states a model, and reads the fit that it holds."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from inspect import signature
from numbers import Real
from typing import Any, Literal, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from mapreg._caching import cached_property
from mapreg._estimators.advice import warn_of_unknown_noise
from mapreg._estimators.attributes import (
    Attributes,
    all_coef,
    all_intercepts,
    by_target,
    columns_of,
    has_intercept,
)
from mapreg._estimators.outcomes import Outcome
from mapreg._estimators.parameters import require_prior_object
from mapreg._estimators.posteriors import NOT_STORED, posterior_attributes
from mapreg._estimators.prediction import doubts, linear_scores, targets_of
from mapreg._estimators.random_effects import mark_random_effects
from mapreg._estimators.setup import Setup, Spec
from mapreg._estimators.summaries import check_method, given_rows
from mapreg._estimators.training import Fitted
from mapreg._inputs.arrays import finite_features
from mapreg._inputs.encoding import Coding, new_features
from mapreg._inputs.frames import is_dask
from mapreg._inputs.new_levels import vet_new_levels
from mapreg._inputs.parameters import checked_level
from mapreg._likelihoods import Binomial, Family
from mapreg._posterior.public import Posterior
from mapreg._priors.strength import Strength
from mapreg._reports.report import ReportedModel, report
from mapreg._reports.summary import Summary, exponentiated
from mapreg._saving.saved import Saved
from mapreg._saving.schema import plain, typed
from mapreg._snapshot import on_snapshot
from mapreg._solvers import Settings
from mapreg._terms.formula.definitions import Formula
from mapreg._terms.formula.parser import syntax_of
from mapreg._terms.terms import Unseen
from mapreg._typing import Array


@cache
def _parameter_names(constructor: Callable[..., None]) -> list[str]:
    """The sorted names of its parameters; none if it takes `*args`, which scikit-learn refuses."""
    parameters = list(signature(constructor).parameters.values())[1:]
    if any(each.kind == each.VAR_POSITIONAL for each in parameters):
        return []
    return sorted(each.name for each in parameters if each.kind != each.VAR_KEYWORD)


class MAPEstimator(Saved, BaseEstimator):
    """A model whose scores are `X @ coef_.T + intercept_`, with a posterior of those.

    One subclass says what y is, and predicts it. Another gives `fit`.
    """

    prior: Any
    formula: Any
    categorical_features: Any
    handle_unknown: str
    fit_intercept: bool
    positive: bool
    store_posterior: bool | str
    coef_: Any
    intercept_: Any
    _cure_for_noise = "Give noise_scale, or use more rows."

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters by name, and if `deep` those of priors and likelihoods too."""
        # A search asks several times for each fit, and scikit-learn reads the signature each time.
        params = {name: getattr(self, name) for name in _parameter_names(type(self).__init__)}
        nested = deep and any(hasattr(value, "get_params") for value in params.values())
        return dict(super().get_params()) if nested or not params else params

    def set_params(self, **params: Any) -> Self:
        """Set parameters, such as `prior__scale` where the prior is an object."""
        if "prior" in vars(self):
            require_prior_object(params, self.prior)
        return cast(Self, super().set_params(**params))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {"_formula_": plain(state["_formula_"])} if "_formula_" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_formula_" in state:
            self._formula_ = typed(Formula, state["_formula_"])
        if state["_format_version"] < 4:
            mark_random_effects(self)

    def _outcome(self) -> Outcome:
        raise NotImplementedError

    def _prior(self) -> Any:
        return self.prior

    def _strengths(self, n_targets: int) -> list[Strength]:
        """For each target, the strength of the priors without a scale. A search never asks."""
        raise NotImplementedError

    def _has_no_strength(self) -> bool:
        return False

    def _spec(self, settings: Settings) -> Spec:
        prior = self._prior()
        earlier = (prior._levels, prior._knots) if isinstance(prior, Posterior) else ({}, {})
        is_kept = self.formula is None or syntax_of(self.formula).intercept
        outcome = self._outcome()
        return Spec(
            owner=type(self).__name__,
            outcome=outcome,
            prior=prior,
            strengths=self._strengths,
            intercept=(self.fit_intercept and is_kept) or outcome.absorbs_intercept,
            positive=self.positive,
            settings=settings,
            cure_for_separation="Give them a prior, such as prior='gaussian' with prior_scale=2.5.",
            coding=Coding(self.categorical_features, prior, *earlier, self.formula),
            has_no_strength=self._has_no_strength(),
            store_posterior=self.store_posterior,
        )

    def _setup(self) -> Setup:
        """The setup of the fit that this model holds."""
        return Setup.recorded(replace(self._spec(Settings()), intercept=has_intercept(self)), self)

    def _attributes(self, fitted: Fitted) -> Attributes:
        return self._mode_attributes(fitted) | self._statistics(fitted)

    def _mode_attributes(self, fitted: Fitted) -> Attributes:
        found = fitted.attributes()
        warn_of_unknown_noise(fitted.fits, self._cure_for_noise)
        return found

    def _statistics(self, fitted: Fitted) -> Attributes:
        found = posterior_attributes(fitted.setup, fitted.fits, fitted.model.stated)
        return found | self._likelihood_attributes(fitted)

    def _likelihood_attributes(self, fitted: Fitted) -> Attributes:
        """The attributes that depend on the kind of y, such as `noise_scale_`."""
        return {}

    def _estimate_attributes(self, likelihoods: list[Family]) -> Attributes:
        """The attributes that tell the parameter in each target's fitted likelihood."""
        return {}

    def _fitted_likelihood(self) -> Family:
        return self._setup().likelihood

    @cached_property
    def posterior_(self) -> Posterior:
        """The distribution of the coefficients."""
        # A stored posterior hides this method, which is left to say why there is none.
        check_is_fitted(self, "coef_")
        raise AttributeError(NOT_STORED)

    def _posterior(self) -> Posterior:
        check_is_fitted(self, "coef_")
        if not hasattr(self, "posterior_"):
            raise ValueError(NOT_STORED)
        return self.posterior_

    @property
    @on_snapshot
    def coef_names_(self) -> Array:
        """The name of each coefficient in `coef_`, such as "age" or "fuel[diesel]"."""
        check_is_fitted(self, "coef_")
        return columns_of(self).coef_names

    @property
    @on_snapshot
    def feature_importances_(self) -> Array:
        """For each column of X, the Euclidean norm of all its coefficients."""
        check_is_fitted(self, "coef_")
        squares = (np.atleast_2d(all_coef(self)) ** 2).sum(axis=0)
        columns = columns_of(self)
        squares = np.bincount(columns.inputs, squares, columns.count)
        if not columns.formula:
            return np.sqrt(squares)
        by_input = dict.fromkeys(columns.formula.inputs, 0.0)
        for term, square in zip(columns.formula.terms, squares, strict=True):
            for name in set(term.columns):
                by_input[name] += square
        return np.sqrt(list(by_input.values()))

    @property
    @on_snapshot
    def random_covariance_(self) -> dict[str, Array]:
        """By the name of each grouping column, the covariance of one level's random effects."""
        check_is_fitted(self, "intercept_")
        term = columns_of(self).definition
        found = vars(self).get("_covariances_", {})
        return {term(j).group: by_target(list(each)) for j, each in found.items()}

    @property
    def _random_columns(self) -> set[int]:
        return {j for effects in vars(self).get("_effects_", {}).values() for j in effects}

    def _scores(self, X: Any) -> Array:
        """The scores, with each new level at its mean."""
        return self._score_moments(X)[0]

    def _score_moments(self, X: Any) -> tuple[Array, Array | None]:
        """The `_scores`, and by score and row any variance over which a prediction is averaged."""
        check_is_fitted(self, "intercept_")
        columns = columns_of(self)
        X, unseen = new_features(X, type(self).__name__, columns)
        with finite_features(columns, X):
            score = linear_scores(*self._operands(X), all_intercepts(self))
        shape = score.size // len(score), len(score)
        if "_doubts_" in vars(self):  # a scorer is being shown a fold's fit
            return score, doubts(X, vars(self)["_doubts_"])
        if not unseen:
            return score, None
        shifts, _ = self._new_levels(unseen, *shape)
        score = np.asarray(score + shifts.T.reshape(score.shape))
        if not any(self._averages(new.column) for new in unseen):
            return score, None
        return score, self._random_variances(unseen, *shape)

    def _averages(self, column: int) -> bool:
        """Whether a prediction for a new level of this column is averaged over its prior."""
        return self.handle_unknown == "auto" and column in self._random_columns

    def _operands(self, X: Any) -> tuple[Any, Array]:
        """X and `coef_`, or the parts of them that bear on their product."""
        return X, all_coef(self)

    def _new_levels(self, unseen: list[Unseen], n_scores: int, n_rows: int) -> Array:
        """The mean and the variance that they add, each by row of `coef_` and by row of X."""
        random = self._random_columns
        covered = random | vars(self).get("_unseen_", {}).keys()
        vet_new_levels(unseen, columns_of(self), self.handle_unknown, covered, random)
        means = np.zeros((n_scores, n_rows))
        variances = self._random_variances(unseen, n_scores, n_rows)
        for new in unseen:
            mean, variance = self._new_level(new.column)
            means += np.outer(mean, new.loadings)
            variances += 0 if new.column in random else np.outer(variance, new.loadings**2)
        return np.array([means, variances])

    def _random_variances(self, unseen: list[Unseen], n_scores: int, n_rows: int) -> Array:
        """Z' covariance z by score and row, where z is what a new level's effects multiply."""
        state = vars(self)
        variances = np.zeros((n_scores, n_rows))
        loadings = {new.column: new.loadings for new in unseen if not new.slope_on}
        for grouping, effects in state.get("_effects_", {}).items():
            if loadings.keys() & effects:
                z = np.array([loadings.get(j, np.zeros(n_rows)) for j in effects])
                enters = self._entering(effects)
                covariances = state["_covariances_"][grouping] * enters[:, None] * enters[..., None]
                variances += np.einsum("ki,skl,li->si", z, covariances, z).clip(0)
        return variances

    def _entering(self, chosen: list[int]) -> Array:
        """For each score, which of these columns it has."""
        columns = columns_of(self)
        layout = self._fitted_likelihood().layout(has_intercept(self), columns.width)
        present = layout.mask[:, int(layout.intercept) :]
        return np.asarray(present[:, columns.inputs.searchsorted(chosen)])

    def _new_level(self, column: int) -> Array:
        """The mean and the variance of a new level's coefficient, by row of `coef_`.

        The variance of correlated effects is left to `_random_variances`.
        """
        columns = columns_of(self)
        coef = np.atleast_2d(all_coef(self))[:, columns.coefficients([column])]
        default = np.zeros((1, 2)) if column in self._random_columns else None
        from_prior = vars(self).get("_unseen_", {}).get(column, default)
        return columns.category(column).new_level(coef, from_prior)

    def _by_target(self, function: Callable[..., Array], X: Any, *options: Any) -> list[Array]:
        """Call `function` on each target's marginals, X, and the moments of X's new levels."""
        parts = self._posterior()._parts
        columns = columns_of(self)
        X, unseen = new_features(X, type(self).__name__, columns)
        moments = self._new_levels(unseen, len(parts) * parts[0].shape[0], X.shape[0])
        pairs = zip(parts, np.split(moments, len(parts), axis=1), strict=True)
        with finite_features(columns, X):
            return [function(part, X, added, *options) for part, added in pairs]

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
            where the posterior is too skewed for the Laplace approximation, unless the model has
            random effects.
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
        y = y if X is None else targets_of(self, X, y)
        table = self._report(X, y, level, method, sample_weight, groups, contrasts, reference)
        if not exponentiate:
            return table
        likelihood = vars(self).get("likelihood_") or self._fitted_likelihood()
        of_chances = is_classifier(self) or getattr(type(likelihood), "mean", None) is Binomial.mean
        has_odds = of_chances and likelihood.link == "logit"
        return exponentiated(table, has_odds, self._fitted_likelihood().free_parameter)

    def _report(
        self,
        X: Any,
        y: Any,
        level: float,
        method: str,
        sample_weight: Any,
        groups: Any,
        contrasts: Any,
        reference: Any = None,
    ) -> Summary:
        level = checked_level(level)
        posterior = self._posterior()
        has_rows = not (X is None or y is None or is_dask(X))
        check_method(method, has_rows, groups, np.size(self.coef_))
        setup = self._setup()
        likelihood = self._fitted_likelihood()
        earlier = setup.spec.prior if isinstance(setup.spec.prior, Posterior) else None
        searched = hasattr(self, "coef_path_")
        reweighted = bool(setup.outcome.class_weight)
        model = ReportedModel(posterior, likelihood, setup.columns, earlier, searched, reweighted)
        n_targets = len(posterior._states)
        read = partial(
            given_rows, setup, likelihood, n_targets, method, X, y, sample_weight, groups
        )
        return report(model, cache(read) if has_rows else None, method, level, contrasts, reference)
