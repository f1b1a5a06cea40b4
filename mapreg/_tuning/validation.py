"""Score a grid on rows that the fit has not seen, and choose from it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mapreg._objective.data import Data
from mapreg._progress import Meter, say
from mapreg._solvers import Status
from mapreg._threads import blas_held
from mapreg._tuning import leave_one_out
from mapreg._tuning.paths import Path, Problem
from mapreg._typing import Array

Split = tuple[Array, Array]


class Scorer(Protocol):
    """A user's scoring, in which more is better."""

    def __call__(
        self, X: Any, raw: Array, intercept: bool, rows: Array, fitted: Data | None
    ) -> Array:
        """The score of each model in `raw` on these `rows`.

        X holds their features if the models were `fitted` to some data, and else their scores.
        """


class Validation(NamedTuple):
    scores: Array  # (folds, grid); leave-one-out pools its rows into one fold
    errors: Array  # the standard error of each mean score
    method: str
    statuses: list[Status]
    paths: Sequence[Path] = ()  # of the folds that were fitted, if they were asked for
    whole: Path | None = None  # that of all the rows, likewise

    @property
    def means(self) -> Array:
        return _mean(self.scores)

    def best(self, one_standard_error: bool = False) -> int:
        """The winner, or the first that is within a standard error of it."""
        means = np.nan_to_num(self.means, nan=-np.inf)
        best = int(means.argmax())
        if one_standard_error:
            return int((means >= means[best] - np.nan_to_num(self.errors[best])).argmax())
        return best


def _mean(scores: Array) -> Array:
    """The mean at each point of the grid, over the folds that gave a score."""
    counts = np.count_nonzero(~np.isnan(scores), axis=0)
    return np.asarray(np.nansum(scores, axis=0) / np.where(counts, counts, np.nan))


def standard_errors(scores: Array) -> Array:
    counts = np.count_nonzero(~np.isnan(scores), axis=0)
    return np.asarray(
        (_mean((scores - _mean(scores)) ** 2) / np.where(counts > 1, counts - 1, np.nan)) ** 0.5
    )


@blas_held()
def whole_path(problem: Problem, grid: Array) -> Path:
    """The path of all the rows, as a task to run beside the folds."""
    with np.errstate(invalid="ignore", over="ignore"):
        return problem.path(grid)


@blas_held()
def score_fold(
    problem: Problem,
    grid: Array,
    guide: Path | None,
    split: Split,
    scorer: Scorer | None,
    label: str = "a fold",
    keep_path: bool = False,
) -> tuple[Array, list[Status], Path | None]:
    """The test rows' scores along the training rows' path; NaN if either set cannot serve.

    The path's statuses follow, and with `keep_path` the path, even if it could not be scored.
    """
    train, test = split
    scores = np.full(len(grid), np.nan)
    with np.errstate(invalid="ignore", over="ignore"):  # another thread does not inherit this
        fold = problem.fold(train, test, label)
        if fold is None or not (keep_path or problem.can_score(test)):
            return scores, [], None
        path = fold.path(grid, guide)
        if problem.settings.verbose:
            say(f"{label} is fitted")
        if problem.can_score(test):
            scores = _test_scores(problem, fold, path.raw, split, scorer)
    return scores, path.statuses, path if keep_path else None


def _test_scores(
    problem: Problem, fold: Problem, raw: Array, split: Split, scorer: Scorer | None
) -> Array:
    """The scorer's figure for each fit in `raw`, or else minus the test rows' mean deviance."""
    test, moments = split[1], fold.held_out
    if scorer is None and not problem.data.likelihood.sum_over_rows:
        return _added_by_test_rows(problem, fold, raw, split)
    if scorer is None and moments and (means := moments.mean_squared_errors(raw)) is not None:
        return -means
    X, _, weights = problem.take(test)
    if scorer is not None:
        return scorer(X, raw, problem.rows.design.intercept, test, fold.data)
    runs = leave_one_out.chunks(len(raw), X.shape[0] * raw.shape[1])
    losses = (problem.deviances(problem.scores(X, raw[run]), test) for run in runs)
    return -np.concatenate([np.average(each, 1, weights) for each in losses])


def _added_by_test_rows(problem: Problem, fold: Problem, raw: Array, split: Split) -> Array:
    """Twice the log-likelihood of all the rows less the training rows', over the test rows' weight.

    It serves where a row has no part of its own (Verweij and van Houwelingen 1993).
    """
    (whole,), (train,) = problem.data.log_likelihoods, fold.data.log_likelihoods
    weight = problem.data.weight
    if not np.array_equal(np.sort(both := np.concatenate(split)), np.arange(len(problem.rows.y))):
        data = problem.data_of(np.unique(both))
        (whole,), weight = data.log_likelihoods, data.weight
    gains = [
        whole.at(whole.origin.from_raw(each)).value - train.at(train.origin.from_raw(each)).value
        for each in raw
    ]
    return np.multiply(gains, 2 / (weight - fold.data.weight or np.nan))


def by_leaving_one_out(
    problem: Problem,
    grid: Array,
    path: Path,
    scorer: Scorer | None,
    batches: Callable[[], list[Array]],
) -> Validation | None:
    """Leave-one-out scores; None if five folds cost less, or the winner cannot be trusted.

    A scorer sees all the rows at once, so its standard error comes from scoring `batches` of them.
    """
    if exact := leave_one_out.is_exact(problem):
        runs = leave_one_out.exactly(problem, grid)
    elif leave_one_out.is_affordable(problem, path):
        runs = leave_one_out.by_one_step(problem, path)
    else:
        return None
    groups = [] if scorer is None else [np.arange(problem.rows.design.n_rows), *batches()]
    found = []
    meter = Meter(problem.settings.verbose, "leave-one-out, point", len(grid))
    for score, trusted in runs:
        if scorer is None:
            means, errors = _pooled(problem.deviances(score, slice(None)), problem.rows.weights)
        else:
            table = np.array([[scored(scorer, each, rows) for each in score] for rows in groups])
            means, errors = table[0], standard_errors(table[1:])
        found.append([means, errors, trusted])
        for mean in means:
            meter(f"score {mean:.6g}")
    means, errors, trusted = np.concatenate(found, axis=1)
    method = "leave-one-out" if exact else "approximate leave-one-out"
    validation = Validation(means[None], errors, method, [])
    margin = 0 if exact else max(len(grid) // 10, 1)
    return validation if trusted[: validation.best() + margin + 1].all() else None


def scored(scorer: Scorer, score: Array, rows: Array) -> float:
    """Apply a scorer to linear predictors, by way of a model whose coefficients are identity."""
    return float(scorer(score.T[rows], np.eye(len(score))[None], False, rows, None)[0])


def _pooled(losses: Array, weights: Array | None) -> tuple[Array, Array]:
    """Minus the mean loss, and its standard error."""
    shares = np.ones(losses.shape[1]) if weights is None else weights
    count = int(np.count_nonzero(shares))
    shares = shares / shares.sum()
    means = losses @ shares
    losses -= means[:, None]
    units = np.where(means, abs(means), 1)
    losses /= units[:, None]  # so that their squares stay in range
    variances = np.square(losses, out=losses) @ shares**2 * (count / max(count - 1, 1))
    return -means, units * variances**0.5
