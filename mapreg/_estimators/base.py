"""What the estimators share: fitting all or nothing, scoring, and reporting how a fit ended."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from mapreg._inference.posterior import Posterior
from mapreg._inputs.alerts import warn
from mapreg._inputs.arrays import features, finite_features
from mapreg._inputs.blocks import is_large_file
from mapreg._inputs.frames import is_dask
from mapreg._matrix import scores
from mapreg._priors.beliefs import Beliefs
from mapreg._saving import Saved
from mapreg._solvers import Settings, Status
from mapreg._typing import Array

WARNINGS = {
    Status.OUT_OF_ITERATIONS: "The ascent ran out of iterations before it reached the optimum. "
    "Raise max_iter, or use solver='natural'. Under a flat prior, separated classes also do this.",
    Status.STALLED: "The ascent stalled short of the optimum: rounding hides any further gain. "
    "Use a stronger prior, drop near-duplicate columns, or raise tol.",
    Status.UNBOUNDED: "The classes are separated, wholly or in part, so under a flat prior no "
    "optimum exists and some coefficients grow without end. Give them a prior, such as "
    "MAPLogisticRegression('gaussian', prior_scale=2.5).",
}


class LinearModel(Saved, BaseEstimator):
    """A model whose scores are `X @ coef_.T + intercept_`."""

    coef_: Any
    intercept_: Any
    n_features_in_: int
    prior_: Any
    prior_scale_: Any
    fit_intercept: bool
    positive: bool
    warm_start: bool

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def set_params(self, **params: Any) -> Self:
        """Set parameters, such as `prior__scale` where the prior is an object."""
        prior = params.get("prior", getattr(self, "prior", None))
        nested = [name for name in params if name.startswith("prior__")]
        if nested and prior is not None and not hasattr(prior, "set_params"):
            raise ValueError(
                f"{nested[0]} needs a prior object, such as prior=Gaussian(). For a string or a "
                "dict, search prior_scale, or list whole priors under prior."
            )
        super().set_params(**params)
        return self

    @contextmanager
    def _draft(self, keep_fit: bool = False) -> Iterator[Self]:
        """A copy to fit, which takes this model's place in one step if nothing goes wrong."""
        draft = object.__new__(type(self))
        state = vars(self)
        draft.__dict__ = {name: state[name] for name in state if keep_fit or name[-1] != "_"}
        yield draft
        self.__dict__ = draft.__dict__

    def _prior(self) -> Any:
        raise NotImplementedError

    def _keeps_posterior(self, n_coefficients: int) -> bool:
        """Whether a fit of this size stores its posterior. It refuses one that cannot."""
        return False

    def _stated_beliefs(self) -> Beliefs:
        """The prior on each column, which is flat where a posterior stands in for them all."""
        prior = self._prior()
        return self._beliefs("flat" if isinstance(prior, Posterior) else prior)

    def _beliefs(self, prior: Any) -> Beliefs:
        names = getattr(self, "feature_names_in_", None)
        return Beliefs.of(prior, names, self.n_features_in_, self.positive)

    def _dense_coef(self) -> Array:
        return np.asarray(self.coef_.toarray() if sparse.issparse(self.coef_) else self.coef_)

    def _warm_start(self, n_scores: int, n_features: int) -> Array | None:
        """The last fit's raw coefficients, if they are wanted and have this shape."""
        if not (self.warm_start and hasattr(self, "coef_")):
            return None
        coef = np.atleast_2d(self._dense_coef())
        if coef.shape != (n_scores, n_features):
            return None
        intercept = np.broadcast_to(self.intercept_, n_scores)
        return np.column_stack([intercept, coef]) if self.fit_intercept else coef

    def _scores(self, X: Any) -> Array:
        """A score for each row, with a column for each row of a two-dimensional `coef_`."""
        check_is_fitted(self, "coef_")
        X, coef = features(self, X, reset=False), self._dense_coef()
        with finite_features(self, X):
            score = scores(X, np.atleast_2d(coef)).T + self.intercept_
        return np.asarray(score if coef.ndim == 2 else score[:, 0])


class PriorArgument:
    """For an estimator whose prior is its argument `prior`."""

    prior: Any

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


def by_blocks(X: Any, settings: Settings) -> bool:
    """Whether a fit sees only summaries of X's blocks."""
    if settings.solver != "sgd":
        return is_dask(X) or is_large_file(X)
    if is_dask(X):
        raise ValueError(
            "solver='sgd' shuffles rows, so it needs them in memory or in a numpy.memmap. On "
            "Dask input use solver='auto', which needs fewer passes than sgd needs epochs."
        )
    return False


def converged(statuses: list[Status]) -> bool:
    """Warn of each way in which a fit fell short."""
    for status in WARNINGS:
        if status in statuses:
            warn(WARNINGS[status], ConvergenceWarning)
    return all(status is Status.CONVERGED for status in statuses)
