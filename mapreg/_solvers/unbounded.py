"""Ascents that seem to have ended, although the log-posterior has no mode."""

import numpy as np

from mapreg._linalg.factors import inverse_root
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._typing import Array

FADING = 30.0  # a change of score that can leave a row under 1e-13 of its weight
STEEP = 100.0  # a log-odds far beyond those at which a boundary holds a row


def lacks_mode(objective: LogPosterior, point: Point) -> bool:
    """Whether the ascent to `point` has no end, in a way that its steps cannot show."""
    likelihood = objective.log_likelihood.likelihood
    if not likelihood.sum_over_rows and _has_faded(objective, point):
        return True
    return likelihood.mixture and _is_a_step(objective, point)


def _has_faded(objective: LogPosterior, point: Point) -> bool:
    """Whether the rows have lost all hold on some flat coefficients on the way here.

    The information of rows that are tied together is a difference, so it may vanish in rounding
    before the steps have shown that they lead to no end.
    """
    log_likelihood, penalty = objective
    flat = np.flatnonzero(penalty.flat & ~penalty.fixed)
    if not (len(flat) and log_likelihood.plan.factorises):
        return False
    start = log_likelihood.start()
    if log_likelihood.line(point, start).score_change < FADING:
        return False
    before, after = (
        log_likelihood.information(each).matrix[np.ix_(flat, flat)]
        for each in (log_likelihood.at(start), point)
    )
    return _rank(after) < _rank(before)


def _is_a_step(objective: LogPosterior, point: Point) -> bool:
    """Whether flat coefficients part a mixture's rows outright, so that doubling them is free."""
    log_likelihood, penalty = objective
    layout, value = log_likelihood.layout, objective.value(point)
    flat = layout.table(penalty.flat & ~penalty.fixed)
    for score in np.flatnonzero(flat[:, layout.intercept :].any(axis=1)):
        doubled = layout.flat(flat * (np.arange(len(flat)) == score)[:, None])
        line = log_likelihood.line(point, penalty.clip(point.theta * (1 + doubled)))
        if line.score_change > STEEP and objective.value(line.at(1)) > value - 1:
            return True
    return False


def _rank(matrix: Array) -> int:
    units = inverse_root(matrix.diagonal())
    return int(np.linalg.matrix_rank(matrix * units * units[:, None], 1e-10, hermitian=True))
