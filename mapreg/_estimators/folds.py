"""Split the rows, and score a grid on each split."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from sklearn.model_selection import check_cv
from sklearn.utils import check_random_state
from sklearn.utils.parallel import Parallel, delayed

from mapreg._estimators.mixed_folds import has_lone_levels, score_mixed_fold
from mapreg._estimators.scorers import Given
from mapreg._inputs.alerts import warn
from mapreg._threads import side_by_side
from mapreg._tuning.paths import Path, Problem
from mapreg._tuning.validation import (
    Scorer,
    Split,
    Validation,
    by_leaving_one_out,
    score_fold,
    standard_errors,
    whole_path,
)
from mapreg._typing import Array


@dataclass(frozen=True)
class Folds:
    """An estimator's arguments on how to hold rows out."""

    cv: Any
    stratified: bool
    n_jobs: int | None
    random_state: Any
    averages: bool = False  # whether a random effect's new levels are averaged over their prior

    def splits(self, given: Given) -> list[Split]:
        splitter = check_cv(self.cv, given.y, classifier=self.stratified)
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

    def five(self, problem: Problem) -> list[Split]:
        every = np.arange(len(problem.rows.y))
        return [(np.delete(every, test), test) for test in self._dealt(problem, 5)]

    def score(
        self,
        problem: Problem,
        grid: Array,
        guide: Path | None,
        splits: list[Split],
        path_scorer: Scorer | None,
        method: str = "splitter",
        keep_paths: bool = False,
        with_whole: bool = False,
    ) -> Validation:
        score = partial(score_mixed_fold if self.averages else score_fold, problem, grid, guide)
        tasks: list[Callable[[], Any]] = [partial(whole_path, problem, grid)] * with_whole
        for k, split in enumerate(splits, 1):
            tasks.append(
                partial(score, split, path_scorer, f"fold {k} of {len(splits)}", keep_paths)
            )
        if self.n_jobs is not None or effective_n_jobs(None) > 1:
            folds = Parallel(n_jobs=self.n_jobs, prefer="threads")(
                delayed(task)() for task in tasks
            )
        elif path_scorer is None and problem.suits_threads:
            folds = side_by_side(call, tasks)
        else:
            folds = [task() for task in tasks]
        whole = folds.pop(0) if with_whole else None
        scores = np.reshape([scores for scores, _, _ in folds], (len(splits), len(grid)))
        lost = int(np.isnan(scores).all(axis=1).sum())
        cause = problem.fold_needs
        if lost == len(splits):
            raise ValueError(f"No fold could be scored: {cause}. Use more rows, or another cv.")
        if lost:
            warn(f"{lost} of {len(splits)} folds are left out: {cause}.")
        statuses = [status for _, statuses, _ in folds for status in statuses]
        paths = [path for _, _, path in folds if path is not None]
        return Validation(scores, standard_errors(scores), method, statuses, paths, whole)

    def validate(
        self,
        problem: Problem,
        grid: Array,
        given: Given,
        path_scorer: Scorer | None,
        with_errors: bool,
    ) -> Validation:
        """Score by the splitter, or else by leaving one out or, failing that, by five folds."""
        if self.cv is not None and not problem.guides_folds:
            return self.score(problem, grid, None, self.splits(given), path_scorer, with_whole=True)
        path = problem.path(grid)
        problem = problem.judged(path)
        found = None
        if self.cv is not None:
            found = self.score(problem, grid, path, self.splits(given), path_scorer)
        elif not (self.averages and has_lone_levels(problem)):
            batches = partial(self._dealt, problem, 5) if with_errors else list
            found = by_leaving_one_out(problem, grid, path, path_scorer, batches)
        found = found or self.score(
            problem, grid, path, self.five(problem), path_scorer, "five folds"
        )
        return found._replace(whole=path)
