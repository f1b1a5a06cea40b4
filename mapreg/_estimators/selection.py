"""What all the cross-validated estimators share: their search, scorers and metadata."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.metrics import get_scorer
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from mapreg._estimators.attributes import Attributes
from mapreg._estimators.folds import Folds
from mapreg._estimators.posteriors import keeps_posterior
from mapreg._estimators.scorers import Given, PathScorer
from mapreg._estimators.setup import Setup, Spec
from mapreg._estimators.training import Fitted, read_rows, unchecked_overflow, vet_rows_groupings
from mapreg._fit.model import Model, fit
from mapreg._inputs.arrays import finite_features
from mapreg._inputs.frames import is_frame
from mapreg._inputs.parameters import number
from mapreg._objective.data import Data
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._threads import blas_held
from mapreg._tuning.paths import Problem
from mapreg._tuning.validation import Scorer
from mapreg._typing import Array


class Search(NamedTuple):
    """One call to a cross-validated `fit`, with its input checked."""

    setup: Setup
    problem: Problem
    given: Given
    folds: Folds


class CrossValidated:
    """For an estimator that chooses its strength by cross-validation."""

    cv: Any
    scoring: Any = None
    n_jobs: int | None = None
    verbose: int = 0
    random_state: Any = None
    _by_alpha = False  # whether the grid holds alphas, and not prior scales
    _attributes: Callable[[Fitted], Attributes]

    def _cross_validate(
        self, spec: Spec, X: Any, y: Any, sample_weight: Any, params: dict[str, Any]
    ) -> Attributes:
        with unchecked_overflow():
            setup, rows, targets, weights = read_rows(spec, X, y, sample_weight)
            if (len(targets) if weights is None else np.count_nonzero(weights)) < 2:
                raise ValueError(
                    "Cross-validation needs two rows or more with weight; got n_samples=1."
                )
            stated = setup.prior_blocks(spec.prior)
            keeps_posterior(setup, targets.size // len(targets))
            stated.require_effect(setup.likelihood.shift_invariant)
            vet_rows_groupings(setup, stated, rows, targets, weights)
            y, sample_weight = setup.outcome.for_scorers(y, targets, sample_weight, weights)
            given = self._given(
                X if is_frame(X) or setup.columns.formula else rows, y, sample_weight, params
            )
            averages = (
                bool(stated.random_effects)
                and vars(self).get("handle_unknown") == "auto"
                and setup.likelihood.link != "identity"
                and setup.likelihood.sum_over_rows
            )
            stratified = setup.outcome.classes is not None
            folds = Folds(self.cv, stratified, self.n_jobs, self.random_state, averages)
            with posed(setup, stated, rows, targets, weights, self._by_alpha) as problem:
                return self._select(Search(setup, problem, given, folds))

    def _select(self, search: Search) -> Attributes:
        """Choose a strength, and add what is known of the choice to the attributes of `_refit`."""
        raise NotImplementedError

    def _refit(
        self, setup: Setup, problem: Problem, values: Any, start: Array | None, y_ndim: int
    ) -> Attributes:
        """Fit all the rows at a value of the grid, or at one for each target."""
        values = np.broadcast_to(values, len(problem.data.log_likelihoods))
        strengths = [problem.strength(value) for value in values]
        likelihood = problem.data.likelihood
        intercept = setup.spec.intercept
        model = Model(likelihood, intercept, lambda: problem.stated, strengths, problem.settings)
        fitted = Fitted(setup, model, fit(model, problem.data, start), y_ndim)
        attributes = self._attributes(fitted)
        fitted.warn_of_dispersion()
        return attributes

    def _plain(self, search: Search) -> Any:
        """An estimator without cross-validation, in which a scorer is shown each candidate."""
        raise NotImplementedError

    def _scorer(self) -> Any:
        """The scorer that `scoring` names, or None to score by the rows' deviances."""
        if not (self.scoring is None or isinstance(self.scoring, str) or callable(self.scoring)):
            raise ValueError(
                f"scoring must be None, the name of a scorer or a callable; got {self.scoring!r}."
            )
        return get_scorer(self.scoring)

    def get_metadata_routing(self) -> MetadataRouter:
        """Get the routing of `fit`'s metadata to this estimator, its splitter and its scorer.

        Returns
        -------
        MetadataRouter
            See scikit-learn's guide to metadata routing.
        """
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        splitter = self.cv if hasattr(self.cv, "split") else None
        router.add(
            splitter=splitter, method_mapping=MethodMapping().add(caller="fit", callee="split")
        )
        router.add(
            scorer=self._scorer(), method_mapping=MethodMapping().add(caller="fit", callee="score")
        )
        return router

    def _given(self, X: Any, y: Array, weights: Array | None, params: dict[str, Any]) -> Given:
        weighted = {} if weights is None else {"sample_weight": weights}
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", **weighted, **params)
            return Given(X, y, routed["splitter"]["split"], routed["scorer"]["score"])
        if extra := sorted(params.keys() - {"groups"}):
            raise ValueError(
                f"fit takes {extra} only if metadata routing is on. Call "
                "sklearn.set_config(enable_metadata_routing=True), and have the splitter or the "
                "scorer request them."
            )
        if params.get("groups") is not None and not hasattr(self.cv, "split"):
            raise ValueError(
                f"cv={self.cv!r} would ignore groups. Use a splitter such as GroupKFold."
            )
        return Given(X, y, params, weighted)

    def _path_scorer(self, search: Search) -> Scorer | None:
        if (scorer := self._scorer()) is None:
            return None
        plain = partial(self._plain, search)
        columns = search.setup.columns
        held = partial(self._held, search.setup)
        return PathScorer(
            self.scoring, scorer, plain, search.given, columns, self._second_is_positive, held
        )

    def _held(self, setup: Setup, raw: Array, data: Data) -> Attributes:
        """The attributes of a candidate whose likelihood has more to it than one `coef_`."""
        first = int(setup.spec.intercept)
        found = setup.outcome.attributes(raw[:, first:], raw[:, 0] * first, 0, 1)
        found.pop("classes_", None)  # a scorer may be shown their places
        found["likelihood_"] = copy(data.likelihood)
        found["likelihood_"].__dict__.update(data.estimates(raw))
        return found

    def _second_is_positive(self, parameters: Collection[str]) -> bool:
        """Whether a metric with these parameters takes the second class as the positive one."""
        return True


@contextmanager
def posed(
    setup: Setup, stated: PriorBlocks, X: Any, y: Array, weights: Array | None, by_alpha: bool
) -> Iterator[Problem]:
    """The problem of fitting these rows along a grid, under a fit's threads and checks."""
    with blas_held(), finite_features(setup.columns, X):
        data = Data.of(setup.likelihood, X, y, weights, setup.spec.intercept, smooth=stated.smooth)
        yield Problem(data, stated, setup.spec.settings, by_alpha)


def require_tuned(stated: PriorBlocks, parameter: str, alternative: str = "") -> None:
    if not any(block.tuned and len(block.columns) for block in stated.items):
        raise ValueError(
            f"There is nothing for {parameter} to choose: every prior is flat or has a scale of "
            f"its own. Leave scale=None on those to tune{alternative}."
        )


def is_count(grid: Any) -> bool:
    return isinstance(grid, Integral)


def values_of(grid: Any, name: str, zero: bool) -> Array:
    """Check a grid that the user gave."""
    if np.ndim(grid) != 1 or not len(grid):
        raise ValueError(f"{name} must be a count, or a list of numbers to try; got {grid!r}.")
    return np.array([number(value, f"Each of {name}", zero=zero) for value in grid])
