"""What the cross-validated estimators share: folds, scorers, metadata and the choice."""

from collections.abc import Collection
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils import check_random_state
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.parallel import Parallel, delayed

from mapreg._estimators.advice import warn_of_dispersion
from mapreg._estimators.base import LinearModel
from mapreg._fit.dominant_row import dominant_row
from mapreg._fit.model import Model, fit
from mapreg._inputs.alerts import warn
from mapreg._inputs.arrays import finite_features
from mapreg._inputs.frames import is_frame
from mapreg._inputs.parameters import number, option, whole_number
from mapreg._inputs.scorers import Given, PathScorer
from mapreg._inputs.weights import row_weights
from mapreg._objective.data import Data
from mapreg._threads import blas_held
from mapreg._tuning.paths import Path, Problem
from mapreg._tuning.validation import (
    Scorer,
    Split,
    Validation,
    by_leaving_one_out,
    score_fold,
    standard_errors,
)
from mapreg._typing import Array


class Selection(LinearModel):
    """A model that chooses its strength by cross-validation."""

    cv: Any
    scoring: Any = None
    n_jobs: int | None = None
    verbose: int = 0
    random_state: Any = None
    _by_alpha = False  # whether the grid holds alphas, and not prior scales

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, **params: Any
    ) -> Self:
        """Score each strength on held-out rows, and fit all the rows at the best.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            The columns, in any units.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            The targets, or a classifier's labels.
        sample_weight : array of shape (n_samples,), optional
            Weights for the fits and the scores. A row is held out with all its weight.
        **params
            `groups` for the splitter; with metadata routing on, whatever the splitter and the
            scorer request.

        Returns
        -------
        self
            The fitted model. If the fit fails, the model is left as it was.
        """
        settings = self._settings()
        with self._draft(y) as draft:
            table, column = X, y
            X, y, weights = draft._rows(X, y, sample_weight, reset=True)
            require_two_rows(len(y), weights)
            likelihood = draft._likelihood()
            stated = draft._beliefs(self._prior())
            draft._keeps_posterior(np.size(y) // len(y))
            stated.require_effect(likelihood.shift_invariant)
            seen = draft.classes_[y] if is_classifier(self) else y
            if hasattr(column, "iloc") and np.ndim(column) == seen.ndim:
                seen = column
            given_weights = row_weights(sample_weight, len(y))
            given = self._given(table if is_frame(table) else X, seen, given_weights, params)
            with blas_held(), finite_features(draft._columns, X):
                data = Data.of(likelihood, X, y, weights, self.fit_intercept, smooth=stated.smooth)
                draft._select(Problem(data, stated, settings, self._by_alpha), given)
        return self

    def _select(self, problem: Problem, given: Given) -> None:
        """Choose a strength, and call `_refit`."""
        raise NotImplementedError

    def _refit(self, problem: Problem, values: Any, start: Array | None, y_ndim: int) -> None:
        values = np.broadcast_to(values, len(problem.data.log_likelihoods))
        strengths = [problem.strength(value) for value in values]
        likelihood, settings = problem.data.likelihood, problem.settings
        model = Model(likelihood, self.fit_intercept, lambda: problem.stated, strengths, settings)
        fits = fit(model, problem.data, start)
        self._publish_fits(fits, model, y_ndim)
        warn_of_dispersion(fits[0].inflated, dominant_row(fits[0], None))

    def _plain(self) -> Any:
        """An unfitted estimator of the same kind, in which a scorer is shown each candidate."""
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

    def _path_scorer(self, given: Given) -> Scorer | None:
        scorer = self._scorer()
        if scorer is None:
            return None
        levels = self._columns.levels
        return PathScorer(
            self.scoring, scorer, self._plain, given, levels, self._second_is_positive
        )

    def _second_is_positive(self, parameters: Collection[str]) -> bool:
        """Whether a metric with these parameters takes the second class as the positive one."""
        return True

    def _splits(self, given: Given) -> list[Split]:
        splitter = check_cv(self.cv, given.y, classifier=is_classifier(self))
        every = np.arange(len(given.y))
        splits = splitter.split(given.X, given.y, **given.split_params)
        found = [
            (every[np.asarray(train)], every[np.asarray(test)])
            for train, test in splits
            if len(train) and len(test)
        ]
        if not found:
            raise ValueError(f"cv={self.cv!r} gives no split with both training and test rows.")
        return found

    def _dealt(self, problem: Problem, count: int) -> list[Array]:
        """The rows that have weight, shuffled and dealt out, with a like share of each class."""
        _, y, weights, _ = problem.rows
        rows = np.arange(len(y)) if weights is None else weights.nonzero()[0]
        rows = check_random_state(self.random_state or 0).permutation(rows)
        strata = problem.data.likelihood.strata(y[:, 0])
        rows = rows[np.argsort(strata[rows], kind="stable")]
        rows = rows[np.bincount(strata[rows])[strata[rows]] > 1]  # a class's only row must train
        return [np.sort(rows[k::count]) for k in range(min(count, len(rows)))]

    def _five_folds(self, problem: Problem) -> list[Split]:
        every = np.arange(len(problem.rows.y))
        return [(np.delete(every, test), test) for test in self._dealt(problem, 5)]

    def _by_folds(
        self,
        problem: Problem,
        grid: Array,
        guide: Path | None,
        splits: list[Split],
        path_scorer: Scorer | None,
        method: str = "splitter",
        keep_paths: bool = False,
    ) -> Validation:
        folds = Parallel(n_jobs=self.n_jobs, prefer="threads")(
            delayed(score_fold)(
                problem, grid, guide, split, path_scorer, f"fold {k} of {len(splits)}", keep_paths
            )
            for k, split in enumerate(splits, 1)
        )
        scores = np.reshape([scores for scores, _, _ in folds], (len(splits), len(grid)))
        lost = int(np.isnan(scores).all(axis=1).sum())
        cause = problem.fold_needs
        if lost == len(splits):
            raise ValueError(f"No fold could be scored: {cause}. Use more rows, or another cv.")
        if lost:
            warn(f"{lost} of {len(splits)} folds are left out: {cause}.")
        statuses = [status for _, statuses, _ in folds for status in statuses]
        paths = [path for _, _, path in folds if path is not None]
        return Validation(scores, standard_errors(scores), method, statuses, paths)

    def _validate(
        self, problem: Problem, grid: Array, path: Path, given: Given, with_errors: bool = False
    ) -> Validation:
        path_scorer = self._path_scorer(given)
        if self.cv is not None:
            return self._by_folds(problem, grid, path, self._splits(given), path_scorer)
        found = by_leaving_one_out(
            problem, grid, path, path_scorer, lambda: self._dealt(problem, 5) if with_errors else []
        )
        if found is not None:
            return found
        return self._by_folds(
            problem, grid, path, self._five_folds(problem), path_scorer, "five folds"
        )


class PathSelection(Selection):
    """A `Selection` that publishes its path and its scores."""

    rule: str
    _default_scoring: str | None = None  # scikit-learn's name for what `scoring=None` gives
    _score_per_deviance = 1.0

    def _path_scorer(self, given: Given) -> Scorer | None:
        # A scorer's checks of its input cost as much as a fit, so the default one is not called.
        reweighted = getattr(self, "class_weight", None) is not None
        default = self.scoring == self._default_scoring and not reweighted
        return None if default else super()._path_scorer(given)

    def _select(self, problem: Problem, given: Given) -> None:
        name = "alphas" if self._by_alpha else "prior_scales"
        grid = np.sort(self._grid(problem, getattr(self, name), name))
        grid = grid[::-1].copy() if self._by_alpha else grid
        setattr(self, f"{name}_", grid)
        path = problem.path(grid)
        best = self._choose(problem.judged(path), grid, path, given, name)
        self._refit(problem, grid[best], path.raw[best], given.y.ndim)
        first = int(self.fit_intercept)
        count = len(grid)
        self.coef_path_ = path.raw[:, :, first:].reshape(count, *self.coef_.shape).copy()
        moments = problem.data.column_moments()
        self._deviations_ = moments and np.sqrt(moments[1])
        intercepts = path.raw[:, :, 0] * first
        self.intercept_path_ = intercepts if self.coef_.ndim > 1 else intercepts[:, 0]

    def _choose(self, problem: Problem, grid: Array, path: Path, given: Given, name: str) -> int:
        """Publish the scores, and return the winner's place in the grid."""
        cautious = self.rule == "1se"
        if problem.judge is not None:  # for a scorer to see, until the winner's takes its place
            self.likelihood_ = problem.judge
        found = self._validate(problem, grid, path, given, cautious)
        if self._path_scorer(given) is None:
            unit = self._score_per_deviance
            found = found._replace(scores=found.scores * unit, errors=found.errors * unit)
        if cautious and found.method == "splitter" and len(found.scores) == 1:
            raise ValueError("rule='1se' needs a standard error, so cv needs two folds or more.")
        self.cv_scores_, self.cv_std_errors_, self.cv_method_ = found[:3]
        self.best_index_ = found.best(cautious)
        top = found.best()
        self.best_score_ = float(found.means[self.best_index_])
        self._converged([*path.statuses, *found.statuses])
        if len(grid) > 1 and top in (0, len(grid) - 1):
            end, hint = "weakest", "the data may need no prior"
            if top == 0:
                end, hint = "strongest", "the columns may say nothing of y"
            warn(
                f"The best score is at the edge of the grid, under its {end} prior "
                f"({name[:-1]}={grid[top]:.3g}). Give {name} that go further; or {hint}.",
            )
        return self.best_index_

    def _grid(self, problem: Problem, given: Any, name: str) -> Array:
        """The automatic grid of this length, or the given one."""
        option(self.rule, "rule", ("best", "1se"))
        if not any(belief.tuned and len(belief.columns) for belief in problem.stated.items):
            raise ValueError(
                f"There is nothing for {name} to choose: every prior is flat or has a scale of its "
                f"own. Leave scale=None on those to tune, or use {type(self._plain()).__name__}."
            )
        return (
            problem.grid(whole_number(given, name))
            if is_count(given)
            else values_of(given, name, zero=self._by_alpha)
        )


def is_count(grid: Any) -> bool:
    return isinstance(grid, Integral)


def values_of(grid: Any, name: str, zero: bool) -> Array:
    """Check a grid that the user gave."""
    if np.ndim(grid) != 1 or not len(grid):
        raise ValueError(f"{name} must be a count, or a list of numbers to try; got {grid!r}.")
    return np.array([number(value, f"Each of {name}", zero=zero) for value in grid])


def require_two_rows(n_rows: int, weights: Array | None) -> None:
    if (n_rows if weights is None else np.count_nonzero(weights)) < 2:
        raise ValueError("Cross-validation needs two rows or more with weight; got n_samples=1.")
