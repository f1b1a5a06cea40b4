"""Newton steps on the few columns that are active or violate the KKT conditions.

The working set doubles, as in Johnson and Guestrin (2015).
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner import Doubt, Plan
from mapreg._solvers.driver import MAX_ITER, Status, Step, ascend
from mapreg._solvers.proximal_newton import proximal_newton
from mapreg._typing import Array

NEARLY = 0.1  # a column whose gradient is within this share of its L1 weight may well enter soon


def working_set_steps(
    objective: LogPosterior, point: Point, plan: Plan, tol: float
) -> Iterator[Step]:
    """Each step makes one pass over all of X, then climbs to the top of the chosen columns."""
    log_likelihood, penalty = objective
    value, doubt, settled, stuck = objective.value(point), Doubt.NONE, False, False
    while True:
        chosen, n_waiting, complete = _choose(objective, point, plan.working_set)
        if not n_waiting and (settled or not chosen.any()):
            yield Step(point, value, 0.0, doubt=doubt)
            return
        # While many columns are still arriving, a fine fit would be thrown away.
        arriving = n_waiting / np.count_nonzero(chosen)
        inner_tol = tol if arriving < 0.02 or stuck else max(tol, 1e-4 if complete else 3e-3)
        index = np.flatnonzero(np.tile(chosen, log_likelihood.shape[0]))
        part, start = log_likelihood.restricted(point, np.flatnonzero(chosen))
        narrow = LogPosterior(part, penalty.restricted(index))
        narrow_plan = replace(narrow.plan(start.theta), single_precision=False)
        steps = proximal_newton(narrow, start, narrow_plan, inner_tol)
        result = ascend(narrow, steps, inner_tol, MAX_ITER if inner_tol == tol else 1)
        increase, theta = result.history[-1] - narrow.value(start), point.theta.copy()
        theta[index] = result.point.theta
        point, value, doubt = (
            log_likelihood.extended(result.point, theta),
            value + increase,
            result.doubt,
        )
        settled = result.status is Status.CONVERGED and inner_tol == tol
        left = abs(increase) if complete and settled else np.inf
        del part, narrow, steps, start  # they hold a copy of the chosen columns
        yield Step(point, value, left, doubt=doubt, unbounded=result.status is Status.UNBOUNDED)
        if inner_tol == tol and not settled and increase <= 0:
            return
        stuck = increase <= tol * objective.loss_scale(value)


def _choose(objective: LogPosterior, point: Point, first: int) -> tuple[Array, int, bool]:
    """A mask of the active columns and the likeliest to join them.

    Also return how many of them violate the KKT conditions, and whether that is all such.
    """
    log_likelihood, penalty = objective
    theta, gradient = point.theta, objective.gradient(point)
    inactive = penalty.inactive(theta)
    chosen = np.asarray(~inactive.reshape(log_likelihood.shape).all(axis=0))
    close = inactive & (abs(gradient) > (1 - NEARLY) * penalty.l1)
    index = np.flatnonzero(
        close | (inactive & (theta != penalty.mean)) if penalty.bounded else close
    )
    index = index[~chosen[index % log_likelihood.shape[1]]]
    if not len(index):
        return chosen, 0, True
    near = penalty.restricted(index)
    theta, gradient, rates = theta[index], gradient[index], np.where(near.l1 > 0, near.l1, 1)
    slope = near.subgradient(theta, gradient)
    violation = np.where(slope != 0, abs(slope), np.minimum(abs(gradient) - near.l1, 0)) / rates
    blocked = np.where(gradient > 0, theta == near.upper, theta == near.lower) & (slope == 0)
    violation[blocked] = -np.inf
    n_active, n_violating = int(np.count_nonzero(chosen)), int(np.count_nonzero(slope))
    room = min(max(first, n_active), n_violating + 10 + n_active // 8)
    best = (
        np.argpartition(violation, -room)[-room:]
        if room < len(violation)
        else np.arange(len(violation))
    )
    chosen[index[best[violation[best] > -np.inf]] % log_likelihood.shape[1]] = True
    return chosen, min(n_violating, room), n_violating <= room
