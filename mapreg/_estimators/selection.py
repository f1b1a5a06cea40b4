"""What the cross-validated estimators share: folds, scorers, metadata and the choice."""

import warnings
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils import check_random_state
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.parallel import Parallel, delayed

from mapreg._estimators.base import LinearModel, converged
from mapreg._inference.paths import Path, Problem
from mapreg._inference.validation import (
    Judge,
    Split,
    Validation,
    by_leaving_one_out,
    score_fold,
    standard_errors,
)
from mapreg._inputs.parameters import number, option, whole_number
from mapreg._solvers import Status
from mapreg._typing import Array


class Given(NamedTuple):
    """What splitters and scorers see of a call to `fit`."""

    X: Any
    y: Array
    split_params: dict[str, Any]
    score_params: dict[str, Any]


class Selection(LinearModel):
    """A model that chooses its strength by cross-validation."""

    cv: Any
    scoring: Any = None
    n_jobs: int | None = None
    verbose: int = 0
    random_state: Any = None

    def _plain(self) -> Any:
        """An unfitted estimator of the same kind, in which a scorer is shown each candidate."""
        raise NotImplementedError

    def _scorer(self) -> Any:
        """None if the rows' own losses serve."""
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

    def _judge(self, given: Given) -> Judge | None:
        scorer, params = self._scorer(), dict(given.score_params)
        if scorer is None:
            return None

        def judge(X: Any, raw: Array, intercept: bool, rows: Array) -> Array:
            model, scores = self._plain(), []
            model.n_features_in_, first = X.shape[1], int(intercept)
            own = {name: _of_rows(value, rows, len(given.y)) for name, value in params.items()}
            for each in raw if given.y.ndim > 1 or is_classifier(self) else raw[:, 0]:
                model.coef_, model.intercept_ = each[..., first:], each[..., 0] * first
                scores.append(_score(scorer, model, X, given.y[rows], own))
            return np.array(scores, dtype=float)

        return judge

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
        rows = (
            np.arange(len(problem.y)) if problem.weights is None else problem.weights.nonzero()[0]
        )
        rows = check_random_state(self.random_state or 0).permutation(rows)
        if is_classifier(self):
            rows = rows[np.argsort(problem.y[rows], kind="stable")]
            sizes = np.bincount(problem.y[rows])
            rows = rows[sizes[problem.y[rows]] > 1]  # a class's only row must stay in training
        return [np.sort(rows[k::count]) for k in range(min(count, len(rows)))]

    def _five_folds(self, problem: Problem) -> list[Split]:
        every = np.arange(len(problem.y))
        return [(np.delete(every, test), test) for test in self._dealt(problem, 5)]

    def _by_folds(
        self,
        problem: Problem,
        grid: Array,
        guide: Path | None,
        splits: list[Split],
        judge: Judge | None,
        method: str = "splitter",
    ) -> Validation:
        folds = Parallel(n_jobs=self.n_jobs, verbose=self.verbose, prefer="threads")(
            delayed(score_fold)(problem, grid, guide, split, judge) for split in splits
        )
        scores = np.reshape([scores for scores, _ in folds], (len(splits), len(grid)))
        lost = int(np.isnan(scores).all(axis=1).sum())
        cause = (
            "a fold's training rows need some weight and every class, and its test rows need "
            "some weight and a score that is defined"
        )
        if lost == len(splits):
            raise ValueError(f"No fold could be scored: {cause}. Use more rows, or another cv.")
        if lost:
            warnings.warn(f"{lost} of {len(splits)} folds are left out: {cause}.", stacklevel=5)
        statuses = [status for _, statuses in folds for status in statuses]
        return Validation(scores, standard_errors(scores), method, statuses)

    def _validate(
        self, problem: Problem, grid: Array, path: Path, given: Given, with_errors: bool = False
    ) -> Validation:
        judge = self._judge(given)
        if self.cv is not None:
            return self._by_folds(problem, grid, path, self._splits(given), judge)
        found = by_leaving_one_out(
            problem, grid, path, judge, lambda: self._dealt(problem, 5) if with_errors else []
        )
        if found is not None:
            return found
        return self._by_folds(problem, grid, path, self._five_folds(problem), judge, "five folds")


class PathSelection(Selection):
    """A `Selection` that publishes its path and its scores."""

    rule: str
    solver, learning_rate, warm_start = "auto", None, False

    def _judge(self, given: Given) -> Judge | None:
        # A scorer's checks of its input cost as much as a fit, so the default one is not called.
        default = "neg_log_loss" if is_classifier(self) else "neg_mean_squared_error"
        reweighted = getattr(self, "class_weight", None) is not None
        return None if self.scoring == default and not reweighted else super()._judge(given)

    def _choose(self, problem: Problem, grid: Array, path: Path, given: Given, name: str) -> int:
        """Publish the scores and the path, and return the winner's place in the grid."""
        cautious = self.rule == "1se"
        found = self._validate(problem, grid, path, given, cautious)
        if cautious and found.method == "splitter" and len(found.scores) == 1:
            raise ValueError("rule='1se' needs a standard error, so cv needs two folds or more.")
        self.cv_scores_, self.cv_std_errors_, self.cv_method_ = found[:3]
        self.best_index_, top = found.best(cautious), found.best()
        self.best_score_ = float(found.means[self.best_index_])
        shortfalls = [*path.statuses, *found.statuses]
        converged([status for status in shortfalls if status is not Status.CONVERGED])
        if len(grid) > 1 and top in (0, len(grid) - 1):
            end, hint = "weakest", "the data may need no prior"
            if top == 0:
                end, hint = "strongest", "the columns may say nothing of y"
            warnings.warn(
                f"The best score is at the edge of the grid, under its {end} prior "
                f"({name[:-1]}={grid[top]:.3g}). Give {name} that go further; or {hint}.",
                stacklevel=4,
            )
        return self.best_index_

    def _publish_path(self, path: Path) -> None:
        first, count = int(self.fit_intercept), len(path.raw)
        self.coef_path_ = path.raw[:, :, first:].reshape(count, *self.coef_.shape).copy()
        intercepts = path.raw[:, :, 0] * first
        self.intercept_path_ = intercepts if self.coef_.ndim > 1 else intercepts[:, 0]

    def _grid(self, problem: Problem, given: Any, name: str, zero: bool) -> Array:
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
            else values_of(given, name, zero)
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


def _of_rows(value: Any, rows: Array, n_rows: int) -> Any:
    """Metadata with an entry for each row is cut down to these rows."""
    return np.asarray(value)[rows] if np.shape(value)[:1] == (n_rows,) else value


def _score(scorer: Any, model: Any, X: Any, y: Array, params: dict[str, Any]) -> Any:
    try:
        return scorer(model, X, y, **params)
    except TypeError as error:
        if "sample_weight" not in params or "sample_weight" not in str(error):
            raise
    warnings.warn(
        f"The scoring {scorer!r} takes no sample_weight, so its scores are not weighted.",
        stacklevel=2,
    )
    del params["sample_weight"]
    return scorer(model, X, y, **params)
