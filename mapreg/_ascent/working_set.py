"""Natural steps on the few columns that are free or want to be, with the rest left pinned."""

from collections.abc import Iterator

import numpy as np

from mapreg._ascent.loop import Status, Step, ascend
from mapreg._ascent.natural import MAX_ITER, natural_steps
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.term import Point

FIRST_SIZE = 100
ROUGH_TOL = 1e-5  # while the set is still growing, a finer fit would be thrown away


def working_set_steps(objective: LogPosterior, point: Point, tol: float) -> Iterator[Step]:
    """Each step makes one pass over all of X, then climbs to the top of the chosen columns."""
    term, prior = objective
    value, precise, settled = objective.value(point), True, False
    rates = np.where(prior.kink > 0, prior.kink, 1)
    while True:
        urge = abs(prior.slope(point.theta, objective.gradient(point))) / rates
        urge = urge.reshape(term.shape).max(axis=0)
        chosen = ~prior.pinned(point.theta).reshape(term.shape).all(axis=0)
        waiting = np.flatnonzero((urge > 0) & ~chosen)
        if not len(waiting) and (settled or not chosen.any()):
            yield Step(point, value, 0.0, precise=precise)
            return
        n_free = np.count_nonzero(chosen)
        room = max(FIRST_SIZE, n_free)
        complete, inner_tol = len(waiting) <= room, tol
        if not complete:
            waiting = waiting[np.argpartition(urge[waiting], -room)[-room:]]
        if 10 * len(waiting) > n_free:
            inner_tol = max(tol, ROUGH_TOL)
        chosen[waiting] = True
        index = np.flatnonzero(np.tile(chosen, term.shape[0]))
        narrow_term, start = term.narrowed(point, np.flatnonzero(chosen))
        narrow = LogPosterior(narrow_term, prior.restricted(index))
        result = ascend(narrow, natural_steps(narrow, start, inner_tol), inner_tol, MAX_ITER)
        theta = point.theta.copy()
        theta[index] = result.point.theta
        point, precise = term.widened(result.point, theta), result.precise
        before, value = value, objective.value(point)
        converged = result.status is Status.CONVERGED
        settled = converged and inner_tol == tol
        left = abs(value - before) if complete and converged else np.inf
        yield Step(point, value, left, precise=precise, unbounded=result.status is Status.UNBOUNDED)
        if not converged and value <= before:
            return
