"""Newton steps on the few columns that are active or violate the KKT conditions.

The working set doubles, as in Johnson and Guestrin (2015).
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from mapreg._linalg.descent import FUTILE
from mapreg._objective.log_likelihood import LogLikelihood, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.costs import TYPICAL_PRODUCTS
from mapreg._planner.plan import Inexactness, Plan
from mapreg._solvers.driver import MAX_ITER, Status, Step, ascend
from mapreg._solvers.proximal_newton import proximal_newton
from mapreg._solvers.subproblem.iterative import ROUGH
from mapreg._terms.layout import Layout
from mapreg._typing import Array

FORCING = 1e-3  # a narrow fit's tolerance, as a share of the last step's increase
NEARLY = 0.1  # a column whose gradient is within this share of its L1 weight may well enter soon


class WorkingSet(NamedTuple):
    """Some columns of a log-likelihood, as a `part` that is climbed while the rest are held."""

    whole: LogLikelihood
    part: LogLikelihood
    columns: Array  # a mask of the design's
    places: Array  # of the part's coefficients in the whole's theta

    @classmethod
    def of(cls, whole: LogLikelihood, part: LogLikelihood, columns: Array) -> Self:
        return cls(whole, part, columns, whole.layout.by_column(columns).nonzero()[0])

    def narrowed(self, point: Point) -> Point:
        """The whole's `point` as one of the part. Its other coefficients must be zero."""
        return point if self.part is self.whole else self.part.narrowed(point, self.places)

    def extended(self, point: Point, theta: Array) -> Point:
        """The part's `point` as one of the whole, with the other coefficients as in `theta`."""
        if self.part is self.whole:
            return point
        theta = theta.copy()
        theta[self.places] = point.theta
        return self.whole.extended(point, theta)


def columns_with(layout: Layout, coefficients: Array) -> Array:
    """A mask of the ones, and of the columns that have a coefficient in this mask."""
    columns = np.asarray(layout.table(coefficients).any(axis=0))
    columns[: layout.intercept] = True
    return columns


def working_set_steps(
    objective: LogPosterior, point: Point, plan: Plan, tol: float
) -> Iterator[Step]:
    """Each step makes one pass over all of X, then climbs to the top of the chosen columns."""
    log_likelihood, penalty = objective
    layout = log_likelihood.layout
    value = objective.value(point)
    inexactness = Inexactness.NONE
    settled = False
    stuck = overshot = False
    increase = np.inf
    last = np.zeros(0, dtype=bool)
    while True:
        chosen, waiting, complete = _choose(objective, point, plan.working_set)
        if not len(waiting) and (settled or not layout.by_column(chosen).any()):
            yield Step(point, value, 0.0, inexactness=inexactness)
            return
        count = np.count_nonzero(chosen)
        # The last set serves again if no other column wants to enter, and few have left.
        again = 0 < np.count_nonzero(last) < 1.5 * count and last[waiting].all()
        if not again:
            last = chosen
            part, start = log_likelihood.restricted(point, np.flatnonzero(chosen))
            working = WorkingSet.of(log_likelihood, part, chosen)
            narrow = LogPosterior(part, penalty.restricted(working.places))
        narrow_plan = narrow.plan(start.theta)
        # While many columns are still arriving, a fine fit would be thrown away.
        left = abs(increase) / objective.loss_scale(value) * FORCING
        inner_tol = max(tol, min(left, 1e-4 if complete else 3e-3))
        few = inner_tol <= ROUGH and (again or len(waiting) < 0.002 * count)
        # Steps by a factor are exact anyway, and the last few of them can share one Hessian.
        exact = narrow_plan.factorises and narrow_plan.max_products <= TYPICAL_PRODUCTS
        nearly = narrow.quadratic or (complete and inner_tol <= 30 * ROUGH)
        if stuck or few or not len(waiting) or (exact and nearly):
            inner_tol = tol
        steps = proximal_newton(narrow, start, narrow_plan, inner_tol, overshot)
        result = ascend(narrow, steps, inner_tol, MAX_ITER if inner_tol == tol else 1)
        del steps  # it holds vectors as long as X
        increase = result.history[-1] - narrow.value(start)
        start = result.point
        inexactness, overshot = result.inexactness, result.overshot
        point = working.extended(start, point.theta)
        value = value + increase
        settled = result.status is Status.CONVERGED and inner_tol == tol
        left = abs(increase) if complete and settled else np.inf
        yield Step(
            point, value, left, inexactness=inexactness, unbounded=result.status is Status.UNBOUNDED
        )
        if inner_tol == tol and not settled and increase <= 0:
            return
        stuck = increase <= tol * objective.loss_scale(value)


def _choose(objective: LogPosterior, point: Point, first: int) -> tuple[Array, Array, bool]:
    """A mask of the active columns and the likeliest to join them.

    Also return the joining columns that violate the KKT conditions, and whether no others do.
    """
    log_likelihood, penalty = objective
    theta = point.theta
    gradient = objective.gradient(point)
    inactive = penalty.inactive(theta)
    layout = log_likelihood.layout
    chosen = columns_with(layout, ~inactive)
    close = inactive & (abs(gradient) > (1 - NEARLY) * penalty.l1)
    index = np.flatnonzero(
        close | (inactive & (theta != penalty.mean)) if penalty.bounded else close
    )
    index = index[~chosen[layout.columns_of(index)]]
    if not len(index):
        return chosen, index, True
    near = penalty.restricted(index)
    violation = near.violations(theta[index], gradient[index])
    violates = violation > FUTILE * (near.l1 > 0)
    columns = layout.columns_of(index)
    n_active = int(np.count_nonzero(chosen))
    n_violating = int(np.count_nonzero(violates))
    room = min(max(first, n_active), n_violating + 10 + n_active // 8, len(index))
    best = np.argpartition(violation, -room)[-room:]
    chosen[columns[best[violation[best] > -np.inf]]] = True
    return chosen, columns[best[violates[best]]], n_violating <= room
