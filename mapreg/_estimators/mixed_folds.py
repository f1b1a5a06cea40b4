"""Score a fold whose test rows hold levels of a random effect that its training rows lack."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from mapreg._estimators.prediction import doubts
from mapreg._estimators.scorers import PathScorer
from mapreg._fit.model import Model, fit
from mapreg._inputs.groupings import LevelCounts
from mapreg._likelihoods.averaging import averaged, averaged_log_odds, matching_scores
from mapreg._progress import say
from mapreg._solvers import Status
from mapreg._threads import blas_held
from mapreg._tuning.paths import Path, Problem
from mapreg._tuning.validation import Scorer, Split, score_fold
from mapreg._typing import Array


@blas_held()
def score_mixed_fold(
    problem: Problem,
    grid: Array,
    guide: Path | None,
    split: Split,
    scorer: Scorer | None,
    label: str,
    keep_path: bool,
) -> tuple[Array, list[Status], Path | None]:
    """As `score_fold`, with each new level averaged over the prior that the fold learns."""
    train, test = split
    X, _, weights = problem.take(test)
    absent = _absent_levels(problem, train)
    if not any(abs(X[:, levels.ravel()]).sum() for levels in absent.values()):
        return score_fold(problem, grid, guide, split, scorer, label, keep_path)
    scores = np.full(len(grid), np.nan)
    statuses = []
    likelihood = problem.data.likelihood
    intercept = problem.rows.design.intercept
    layout = problem.data.log_likelihoods[0].layout
    present = layout.mask[:, layout.intercept :]
    settings = replace(problem.settings, verbose=False)
    with np.errstate(invalid="ignore", over="ignore"):  # another thread does not inherit this
        fold = problem.fold(train, test, label)
        if fold is None or not problem.can_score(test):
            return scores, [], None
        raw = None
        for point, value in enumerate(grid):
            strengths = [problem.strength(value)]
            model = Model(likelihood, intercept, lambda: problem.stated, strengths, settings)
            (found,) = fit(model, fold.data, raw)
            raw = found.mode.raw
            statuses.append(found.status)
            root = found.prior_blocks.covariance_root(absent)
            roots = [sparse.diags_array(row, dtype=float) @ root for row in present]
            if isinstance(scorer, PathScorer):
                shown = scorer._replace(new_level_roots=roots)
                (scores[point],) = shown(X, raw[None], intercept, test, fold.data)
                continue
            losses = _deviances(problem, problem.scores(X, raw[None])[0], doubts(X, roots), test)
            scores[point] = -np.average(losses, weights=weights)
    if problem.settings.verbose:
        say(f"{label} is fitted")
    return scores, statuses, None


def _deviances(problem: Problem, score: Array, variances: Array, test: Array) -> Array:
    """Those of the predictions, which are averaged over the scores' variances."""
    likelihood = problem.data.likelihood
    if likelihood.shift_invariant or likelihood.expected_value(score[:, :1]).ndim == 1:
        average = averaged_log_odds if likelihood.shift_invariant else matching_scores
        return np.asarray(problem.deviances(average(likelihood, score, variances)[None], test)[0])
    (response,) = problem.responses(test)  # no scores give several averages at once

    def chances(moved: Array, rows: Array) -> Array:
        return np.exp(-likelihood.held_out_loss(response[rows], moved) / 2)

    with np.errstate(divide="ignore"):
        return np.asarray(-2 * np.log(averaged(chances, score, variances)))


def has_lone_levels(problem: Problem) -> bool:
    """Whether a random effect has a level of one row, which is new once that row is left out."""
    X, y, weights, _ = problem.rows
    counts = LevelCounts.of(X, y, weights).by_column
    blocks = problem.stated.items
    levels = (blocks[k].by_effect for k in problem.stated.random_effects)
    return any((counts[each].max(axis=0) == 1).any() for each in levels)


def _absent_levels(problem: Problem, rows: Array) -> dict[int, Array]:
    """By each random effect's place among the priors, its levels that have no weight in `rows`.

    They have a row for each of a level's effects.
    """
    counts = LevelCounts.of(*problem.take(rows)).by_column
    columns = {k: problem.stated.items[k].by_effect for k in problem.stated.random_effects}
    return {k: levels[:, ~counts[levels].any(axis=0)] for k, levels in columns.items()}
