"""Newton steps on the few columns that are active or violate the KKT conditions.

The working set doubles, as in Johnson and Guestrin (2015).
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner import TYPICAL_PRODUCTS, Doubt, Plan
from mapreg._priors.penalty import Penalty
from mapreg._solvers.driver import MAX_ITER, Status, Step, ascend
from mapreg._solvers.proximal_newton import proximal_newton
from mapreg._solvers.subproblem.active_set import FUTILE
from mapreg._solvers.subproblem.iterative import ROUGH
from mapreg._typing import Array

FORCING = 1e-3  # of the last increase, which is about what newcomers will add
NEARLY = 0.1  # a column whose gradient is within this share of its L1 weight may well enter soon


def working_set_steps(
    objective: LogPosterior, point: Point, plan: Plan, tol: float
) -> Iterator[Step]:
    """Each step makes one pass over all of X, then climbs to the top of the chosen columns."""
    log_likelihood, penalty = objective
    value, doubt, settled, stuck = objective.value(point), Doubt.NONE, False, False
    increase = np.inf
    while True:
        chosen, n_waiting, complete = _choose(objective, point, plan.working_set)
        if not n_waiting and (settled or not chosen.any()):
            yield Step(point, value, 0.0, doubt=doubt)
            return
        # While many columns are still arriving, a fine fit would be thrown away.
        left = abs(increase) / objective.loss_scale(value) * FORCING
        inner_tol = max(tol, min(left, 1e-4 if complete else 3e-3)) if n_waiting else tol
        index = np.flatnonzero(np.tile(chosen, log_likelihood.shape[0]))
        part, start = log_likelihood.restricted(point, np.flatnonzero(chosen))
        narrow = LogPosterior(part, penalty.restricted(index))
        narrow_plan = replace(narrow.plan(start.theta), single_precision=False)
        # Steps by a factor are exact anyway, and the last few of them can share one Hessian.
        nearly = inner_tol <= 30 * ROUGH and complete
        exact = narrow_plan.hessian and narrow_plan.max_products <= TYPICAL_PRODUCTS
        few = inner_tol <= ROUGH and n_waiting < 0.002 * np.count_nonzero(chosen)
        if stuck or few or (exact and (nearly or narrow.quadratic)):
            inner_tol = tol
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
    violation = violations(near, theta[index], gradient[index])
    n_active = int(np.count_nonzero(chosen))
    n_violating = int(np.count_nonzero(violation > FUTILE * (near.l1 > 0)))
    room = min(max(first, n_active), n_violating + 10 + n_active // 8)
    best = (
        np.argpartition(violation, -room)[-room:]
        if room < len(violation)
        else np.arange(len(violation))
    )
    chosen[index[best[violation[best] > -np.inf]] % log_likelihood.shape[1]] = True
    return chosen, min(n_violating, room), n_violating <= room


def violations(penalty: Penalty, theta: Array, gradient: Array) -> Array:
    """By how much of its L1 weight each inactive coefficient's pull exceeds it, or falls short."""
    excess = abs(gradient) - penalty.l1
    if penalty.bounded:
        slope = penalty.subgradient(theta, gradient)
        excess = np.where(slope != 0, abs(slope), np.minimum(excess, 0))
        blocked = np.where(gradient > 0, theta == penalty.upper, theta == penalty.lower)
        excess[blocked & (slope == 0)] = -np.inf
    return np.asarray(excess / np.where(penalty.l1 > 0, penalty.l1, 1))
