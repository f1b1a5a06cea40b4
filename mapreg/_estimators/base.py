"""The base of every regression estimator: check the input, run the pipeline, publish the fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from mapreg._inference.fit import Fit
from mapreg._inference.mode import Regression
from mapreg._inference.posterior.public import Posterior
from mapreg._inference.streams.passes import Survey
from mapreg._inference.streams.past import Past
from mapreg._inputs.alerts import warn
from mapreg._inputs.arrays import finite_features, require_in_memory
from mapreg._inputs.blocks import MAX_FILE_COEFFICIENTS, CheckedBlocks, by_blocks, require_few
from mapreg._inputs.earlier import matched
from mapreg._inputs.encoding import (
    Unseen,
    columns_of,
    known_features,
    new_features,
    training_features,
)
from mapreg._inputs.frames import column_labels
from mapreg._inputs.parameters import ascent_settings
from mapreg._inputs.weights import row_weights
from mapreg._likelihoods import Likelihood
from mapreg._matrix import scores
from mapreg._objective.data import Data
from mapreg._priors.beliefs import Beliefs
from mapreg._priors.columns import Columns, listing
from mapreg._priors.strength import Strength
from mapreg._saving import Saved
from mapreg._selection.pipeline import fit_regression, with_totals
from mapreg._solvers import Settings, Status
from mapreg._threads import blas_held
from mapreg._typing import Array

# The attributes that only some fits set, and which must not outlive theirs.
OPTIONAL = (
    "feature_names_in_",
    "posterior_",
    "log_evidence_",
    "rank_",
    "cv_results_",
    "_stream_",
    "_diagonal_",
    "_targets_",
    "_levels_",
    "_unseen_",
)


class LinearModel(Saved, BaseEstimator):
    """A model whose scores are `X @ coef_.T + intercept_`.

    A subclass says what y is, and what the likelihood, the prior and its strength are.
    """

    coef_: Any
    intercept_: Any
    n_features_in_: int
    n_iter_: Any
    _targets_: list[Any]  # the labels of y's columns, if it had any
    _levels_: dict[int, list[Any]]  # of each category column, if there are any
    _unseen_: dict[int, Array]  # for each target, a new level's mean and variance
    fit_intercept: bool
    positive: bool
    warm_start: bool
    _multi_output = False
    _cure_for_separation = "Give them a prior, such as prior='gaussian' with prior_scale=2.5."

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _likelihood(self) -> Likelihood:
        raise NotImplementedError

    def _prior(self) -> Any:
        raise NotImplementedError

    def _strengths(self, n_targets: int) -> list[Strength]:
        raise NotImplementedError

    def _targets(
        self, y: Any, n_rows: int, weights: Array | None, reset: bool
    ) -> tuple[Array, Array | None]:
        """The targets as the likelihood takes them, and the weights of the fit."""
        raise NotImplementedError

    def _blocks(
        self, X: Any, y: Any, weights: Any, first: bool, streaming: bool
    ) -> tuple[CheckedBlocks, Survey | None]:
        """The same as blocks, and their survey if checking them took one."""
        raise NotImplementedError

    def _publish_coefficients(self, raw: Array, n_iter: int, y_ndim: int) -> None:
        raise NotImplementedError

    def _publish(self, fits: list[Fit], stated: Beliefs) -> None:
        """Set the attributes beyond the coefficients."""

    def _remember(self, past: Past, fit: Fit, y_ndim: int) -> None:
        """Keep what a later update needs, if this model offers any."""

    def _keeps_posterior(self, n_targets: int, data: Data | None = None) -> bool:
        """Whether a fit of this size stores its posterior. It refuses one that cannot."""
        return False

    def _settings(self) -> Settings:
        return ascent_settings(self)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Find the coefficients that maximise the log-posterior.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            The columns, in any units. A `numpy.memmap` is read in blocks.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            The targets, or a classifier's labels. A linear regression takes several targets, and
            fits each on its own.
        sample_weight : array of shape (n_samples,), optional
            A weight counts as that many copies of its row.

        Returns
        -------
        self
            The fitted model. If the fit fails, the model is left as it was.
        """
        settings, categories = self._settings(), vars(self).get("categorical_features", "auto")
        with self._draft(y) as draft:
            if not (
                by_blocks(X, settings, categories)
                and draft._fit_blocks(X, y, sample_weight, settings)
            ):
                draft._fit_rows(X, y, sample_weight, settings)
        return self

    @contextmanager
    def _draft(self, y: Any) -> Iterator[Self]:
        """A copy to fit, which takes this model's place in one step if nothing goes wrong."""
        draft = object.__new__(type(self))
        draft.__dict__ = {name: own for name, own in vars(self).items() if name not in OPTIONAL}
        if labels := column_labels(y):
            draft._targets_ = labels
        with np.errstate(invalid="ignore", over="ignore"):  # the products are checked instead
            yield draft
        self.__dict__ = draft.__dict__

    def _rows(self, X: Any, y: Any, sample_weight: Any, reset: bool) -> tuple[Any, Array, Any]:
        """X, y and the weights, checked."""
        require_in_memory(X)
        X = (
            training_features(self, X, reset, sample_weight)
            if reset
            else known_features(self, X, sample_weight)
        )
        return X, *self._targets(y, X.shape[0], row_weights(sample_weight, X.shape[0]), reset)

    def _fit_rows(self, X: Any, y: Any, sample_weight: Any, settings: Settings) -> None:
        X, y, weights = self._rows(X, y, sample_weight, reset=True)
        likelihood, stated = self._likelihood(), self._stated_beliefs()
        strengths = self._strengths(y.size // len(y))
        self._keeps_posterior(len(strengths))
        with (
            blas_held(X.shape[0] * X.shape[1] * likelihood._n_scores),
            finite_features(self._columns, X),
        ):
            data = Data.of(
                likelihood,
                X,
                y,
                weights,
                self.fit_intercept,
                smooth=stated.smooth,
                flat=stated.flat or strengths[0].alpha == 0,
                form="rows" if settings.solver == "sgd" else None,
            )
            fit = self._fit_data(data, stated, strengths, settings, self._warm_start(data), y.ndim)
            spread = data.column_spread if stated.autoscaled else None
            self._remember(Past(spread=spread), fit, y.ndim)

    def _fit_blocks(self, X: Any, y: Any, sample_weight: Any, settings: Settings) -> bool:
        """Fit from summaries of X's blocks, unless X is a file with too many classes for that."""
        blocks, survey = self._blocks(X, y, sample_weight, first=True, streaming=False)
        likelihood, n_features = self._likelihood(), self._columns.width
        if not blocks.lazy and likelihood._n_scores * n_features > MAX_FILE_COEFFICIENTS:
            return False
        require_few(n_features, likelihood._n_scores)
        stated = self._stated_beliefs()
        data, past = Past().joined(likelihood, blocks, self.fit_intercept, survey)
        strengths, start = self._strengths(len(data.log_likelihoods)), self._warm_start(data)
        fit = self._fit_data(data, stated, strengths, settings, start, blocks.y_ndim)
        self._remember(past, fit, blocks.y_ndim)
        return True

    def _fit_data(
        self,
        data: Data,
        stated: Beliefs,
        strengths: list[Strength],
        settings: Settings,
        start: Array | None,
        y_ndim: int,
    ) -> Fit:
        """Fit each target and publish them all. Return the last, which has the sharpest data."""
        stated.require_effect(data.likelihood._n_scores)
        prior, count, fits = self._prior(), len(strengths), []
        earlier = matched(prior, self, count, stated) if isinstance(prior, Posterior) else None
        starts = [None] * count if start is None else np.split(start, count)
        stated = with_totals(stated, data)
        if stated.autoscaled:
            stated = stated.with_variance(_variances(data))
        for target, strength in enumerate(strengths):
            regression = Regression(data, target, settings, earlier[target] if earlier else None)
            fits.append(fit_regression(regression, stated, strength, starts[target]))
            data = fits[-1].mode.regression.data
        n_iter = max(len(fit.mode.result.history) for fit in fits)
        self._publish_coefficients(np.concatenate([fit.mode.raw for fit in fits]), n_iter, y_ndim)
        self.converged_ = self._converged([fit.status for fit in fits])
        self._publish(fits, stated)
        return fits[-1]

    def _converged(self, statuses: list[Status]) -> bool:
        """Warn of each way in which a fit fell short."""
        if all(status is Status.CONVERGED for status in statuses):
            return True
        first_order = getattr(self, "solver", None) in ("gradient", "sgd")
        cure = "Raise max_iter, or use solver='natural'" if first_order else "Raise max_iter"
        outcomes = "classes" if is_classifier(self) else "values of y"
        for status, message in {
            Status.OUT_OF_ITERATIONS: "The ascent ran out of iterations before it reached the "
            f"optimum. {cure}. Under a flat prior, separated {outcomes} also do this.",
            Status.STALLED: "The ascent stalled short of the optimum: rounding hides any further "
            "gain. Use a stronger prior, rescale the columns, or drop near-duplicate ones.",
            Status.UNBOUNDED: f"The {outcomes} are separated, wholly or in part, so under a flat "
            "prior no optimum exists and some coefficients grow without end. "
            + self._cure_for_separation
            + " No prior helps if y is all zeros." * (not is_classifier(self)),
            Status.COLLAPSED: "The likelihood's scale collapsed to zero, because the rows, or "
            "most of them, can be fitted exactly. Give it a scale or a dispersion, as in "
            "StudentT(scale=1) or Tweedie(dispersion=1), or use a stronger prior.",
        }.items():
            if status in statuses:
                warn(message, ConvergenceWarning)
        return False

    def _stated_beliefs(self) -> Beliefs:
        """The prior on each column, which is flat where a posterior stands in for them all."""
        prior = self._prior()
        if isinstance(prior, Posterior):
            return Beliefs.of("flat", self._columns, self.positive)
        return self._beliefs(prior)

    def _beliefs(self, prior: Any) -> Beliefs:
        columns = self._columns
        beliefs = Beliefs.of(prior, columns, self.positive)
        for belief in beliefs.items:
            if (
                belief.learned
                and len(belief.columns) == 1
                and (j := columns.inputs[belief.columns[0]]) not in columns.levels
            ):
                warn(
                    f"The column {columns.name(j)!r} has an 'evidence' prior to itself, and is "
                    "read as numbers. For a random intercept on its codes, list it in "
                    "categorical_features."
                )
        if not columns.levels:
            return beliefs
        own = vars(self)
        flat = np.array_equal(own.get("alpha", 1), 0) or own.get("prior_scale") == np.inf
        return beliefs.with_references(columns, self.fit_intercept, bool(flat))

    @property
    def _columns(self) -> Columns:
        return columns_of(self)

    def _new_levels(self, unseen: list[Unseen], n_rows: int, n_targets: int) -> Array:
        """The mean and the variance that they add to each row's score, for each target."""
        extra = np.zeros((n_targets, 2, n_rows))
        for column, levels, rows in unseen:
            if column not in vars(self).get("_unseen_", {}):
                raise ValueError(
                    f"The column {self._columns.name(column)!r} holds {listing(levels)}, which "
                    "training did not see, and its prior says nothing of a new level. Give the "
                    "whole column one such as Gaussian(scale='evidence'), or drop those rows."
                )
            extra[:, :, rows] += self._unseen_[column][:, :, None]
        return extra

    def _dense_coef(self) -> Array:
        return np.asarray(self.coef_.toarray() if sparse.issparse(self.coef_) else self.coef_)

    def _warm_start(self, data: Data) -> Array | None:
        """The last fit's raw coefficients, if they are wanted and have this shape."""
        if not (self.warm_start and hasattr(self, "coef_")):
            return None
        coef = np.atleast_2d(self._dense_coef())
        n_scores = len(data.log_likelihoods) * data.likelihood._n_scores
        if coef.shape != (n_scores, self._columns.width):
            return None
        intercept = np.broadcast_to(self.intercept_, n_scores)
        return np.column_stack([intercept, coef]) if self.fit_intercept else coef

    def _factors_of_scores(self, X: Any) -> tuple[Any, Array]:
        """X and `coef_`, or the parts of them that bear on the product."""
        return X, self._dense_coef()

    def _scores(self, X: Any) -> Array:
        """A score for each row, with a column for each row of a two-dimensional `coef_`."""
        check_is_fitted(self, "intercept_")
        X, unseen = new_features(self, X)
        with finite_features(self._columns, X):
            X, coef = self._factors_of_scores(X)
            score = scores(X, np.atleast_2d(coef)).T + self.intercept_
        if unseen:
            n_targets = 1 if is_classifier(self) else score.shape[1]
            score = score + self._new_levels(unseen, len(score), n_targets)[:, 0].T
        return np.asarray(score if coef.ndim == 2 else score[:, 0])


class PriorArgument(LinearModel):
    """For an estimator whose prior is its argument `prior`."""

    prior: Any

    def set_params(self, **params: Any) -> Self:
        """Set parameters, such as `prior__scale` where the prior is an object."""
        nested = [name for name in params if name.startswith("prior__")]
        if nested and not hasattr(params.get("prior", self.prior), "set_params"):
            raise ValueError(
                f"{nested[0]} needs a prior object, such as prior=Gaussian(). For a string or a "
                "dict, search prior_scale, or list whole priors under prior."
            )
        super().set_params(**params)
        return self

    @property
    def penalty(self) -> str | None:
        """The penalty as scikit-learn names it; "l1" tells `SelectFromModel` of exact zeros."""
        priors = self.prior.values() if isinstance(self.prior, dict) else [self.prior]
        names = [each if isinstance(each, str) else type(each).__name__.lower() for each in priors]
        if "laplace" in names or any(getattr(each, "kink", 0) for each in priors):
            return "l1"
        return None if names == ["flat"] else "l2"

    def _prior(self) -> Any:
        return self.prior


def _variances(data: Data) -> Array:
    """Those of the columns, for `autoscale`."""
    if data.column_spread is not None:
        return data.column_spread.variance
    if data.moments is None:
        raise ValueError(changed("The prior's autoscale"))
    warn(
        "autoscale needs the columns' means, which this stream has not kept, so it is using their "
        "spread about zero. Start afresh, with fit or a clone, to use their standard deviations."
    )
    return data.moments.spread().variance


def changed(parameter: str) -> str:
    return (
        f"{parameter} has changed since the earlier rows were fitted, and they cannot be read "
        "again. Change it back, or start afresh with fit or a clone."
    )
