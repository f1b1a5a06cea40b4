"""Natural steps on the few columns that are free or want to be, with the rest left inactive."""

from collections.abc import Iterator

import numpy as np

from mapreg._objective.log_likelihood import MANY, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._solvers.driver import Status, Step, ascend
from mapreg._solvers.proximal_newton import MAX_ITER, proximal_newton
from mapreg._typing import Array

NEARLY = 0.1  # a column whose pull is within this share of freeing it may well be freed soon


def working_set_steps(objective: LogPosterior, point: Point, tol: float) -> Iterator[Step]:
    """Each step makes one pass over all of X, then climbs to the top of the chosen columns."""
    term, prior = objective
    value, precise, settled, stuck = objective.value(point), True, False, False
    while True:
        chosen, n_waiting, complete = _choose(objective, point)
        if not n_waiting and (settled or not chosen.any()):
            yield Step(point, value, 0.0, precise=precise)
            return
        # While many columns are still arriving, a fine fit would be thrown away.
        arriving = n_waiting / np.count_nonzero(chosen)
        inner_tol = tol if arriving < 0.02 or stuck else max(tol, 1e-4 if complete else 3e-3)
        index = np.flatnonzero(np.tile(chosen, term.shape[0]))
        narrow_term, start = term.narrowed(point, np.flatnonzero(chosen))
        narrow = LogPosterior(narrow_term, prior.restricted(index))
        steps = proximal_newton(narrow, start, inner_tol)
        result = ascend(narrow, steps, inner_tol, MAX_ITER if inner_tol == tol else 1)
        gain, theta = result.history[-1] - narrow.value(start), point.theta.copy()
        theta[index] = result.point.theta
        point, value, precise = term.widened(result.point, theta), value + gain, result.precise
        settled = result.status is Status.CONVERGED and inner_tol == tol
        left = abs(gain) if complete and settled else np.inf
        del narrow_term, narrow, steps, start  # they hold a copy of the chosen columns
        yield Step(point, value, left, precise=precise, unbounded=result.status is Status.UNBOUNDED)
        if inner_tol == tol and not settled and gain <= 0:
            return
        stuck = gain <= tol * objective.loss_scale(value)


def _choose(objective: LogPosterior, point: Point) -> tuple[Array, int, bool]:
    """A mask of the free columns and the likeliest to join them.

    Also return how many of them are pulled hard enough to move now, and whether that is all such.
    """
    term, prior = objective
    theta, gradient = point.theta, objective.gradient(point)
    inactive = prior.inactive(theta)
    chosen = np.asarray(~inactive.reshape(term.shape).all(axis=0))
    close = inactive & (abs(gradient) > (1 - NEARLY) * prior.l1)
    index = np.flatnonzero(close | (inactive & (theta != prior.mean)) if prior.bounded else close)
    index = index[~chosen[index % term.shape[1]]]
    if not len(index):
        return chosen, 0, True
    near = prior.restricted(index)
    theta, gradient, rates = theta[index], gradient[index], np.where(near.l1 > 0, near.l1, 1)
    slope = near.slope(theta, gradient)
    violation = np.where(slope != 0, abs(slope), np.minimum(abs(gradient) - near.l1, 0)) / rates
    violation[
        np.where(gradient > 0, theta == near.upper, theta == near.lower) & (slope == 0)
    ] = -np.inf
    n_free, n_pulled = int(np.count_nonzero(chosen)), int(np.count_nonzero(slope))
    # The set doubles, from a size that is little beside a pass over X and leaves rows to spare.
    first = min(max(MANY, term.shape[1] // 256, term.idle_columns), 1 + term.n_rows // 3)
    room = min(max(first, n_free), n_pulled + 10 + n_free // 8)
    best = (
        np.argpartition(violation, -room)[-room:]
        if room < len(violation)
        else np.arange(len(violation))
    )
    chosen[index[best[violation[best] > -np.inf]] % term.shape[1]] = True
    return chosen, min(n_pulled, room), n_pulled <= room
