"""What Newton's steps say of the ascent: how much is left, and whether it is stuck or endless."""

import numpy as np

from mapreg._linalg.hessian import Hessian
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.plan import Plan
from mapreg._solvers.driver import TRUSTED_CHANGE, Step
from mapreg._solvers.line_search import Accepted
from mapreg._solvers.subproblem import Direction, Subproblem
from mapreg._typing import Array

PATIENCE = 3  # steps in a row that settle whether the ascent is stuck, or has no end
# A Hessian's relative error is at most the largest change of a score since it was made.
STALE = 0.02  # up to this change, it may steer further steps
FRESH = 0.005  # up to this change, it may give the standard errors, which are then within 0.25%
SAME = 1e-6  # the same, for a fit so cheap that its errors are to be exact
ROUGHEST = 2e-3  # from this tolerance up, a fit does not wait for the scores to stand still


class ConvergenceMonitor:
    """Judges each Newton step: the increase that is left, and whether the ascent can end."""

    def __init__(self, objective: LogPosterior, tol: float, overshot: bool) -> None:
        self.objective = objective
        self.tol = tol
        self.unconstrained = may_diverge(objective)
        self.may_lengthen = objective.penalty.smooth and self.unconstrained is None
        self.drift = 0.0  # the change of score since the Hessian was made
        self.idle = self.diverging = self.circling = 0  # steps in a row of each kind
        self.last_size = self.last_decrement = self.least_decrement = np.inf
        self.stalled = False
        self.overshot = overshot

    def solved_outright(self, subproblem: Subproblem, direction: Direction) -> Step | None:
        """The last step, if conjugate gradients have solved a quadratic objective.

        They know its increase, which saves a pass over X.
        """
        log_likelihood, penalty = self.objective
        theta = direction.target
        value = subproblem.value + direction.decrement
        iterated = self.objective.quadratic and penalty.smooth and not subproblem.plan.factorises
        if not (iterated and direction.left <= self.tol * self.objective.loss_scale(value)):
            return None
        point = Point(
            theta, value - penalty.value(theta), lambda: log_likelihood.at(theta).gradient
        )
        return Step(point, value, direction.left, hessian=subproblem.hessian.of_data)

    def step(
        self, subproblem: Subproblem, direction: Direction, change: float, found: Accepted | None
    ) -> Step:
        """Judge what the line search `found` along a direction that changes a score by `change`."""
        (log_likelihood, penalty), tol = self.objective, self.tol
        point = subproblem.point
        value = subproblem.value
        decrement = direction.decrement
        small = tol * self.objective.loss_scale(value)
        promising = max(decrement, direction.left) > small and decrement >= self.last_decrement / 2
        gains = found is not None and found.value - value > small / 100
        self.idle = self.idle + 1 if promising and not gains else 0
        advances = gains or decrement < self.least_decrement / 2
        self.circling = 0 if advances else self.circling + 1
        self.least_decrement = decrement if advances else self.least_decrement
        if found is None or self.idle >= PATIENCE:
            self.stalled = True
            left = max(direction.left, decrement / 100)
            return Step(point, value, left, change, inexactness=direction.inexactness)

        diverges = change > TRUSTED_CHANGE and _diverges(
            self.objective, point, direction, self.unconstrained
        )
        self.diverging = self.diverging + 1 if diverges else 0
        left, size = _still_to_go(subproblem, direction, self.drift, change)
        settled = size <= tol**0.5 or (size > 0.95 * self.last_size and not penalty.curved)
        patience = PATIENCE
        if log_likelihood.light_spread is not None:  # only their scores tell how light rows fare
            settled = settled and change <= tol**0.25
            patience = 3 * PATIENCE

        self.last_size, self.last_decrement = size, decrement
        self.drift += found.length * change
        self.overshot = overshoots(found.length, change)
        fresh = self.drift <= (FRESH if subproblem.plan.keeps_hessian else SAME)
        hessian = subproblem.hessian.of_data if fresh and log_likelihood.self_concordant else None
        unbounded = self.diverging >= patience
        if self.unconstrained is None and tol >= ROUGHEST:
            # A mode exists, and even in the flat tail of an exponential it is only a few steps
            # higher. So after a long step, count 2 * decrement as left. The driver compares `left`
            # with tol * loss_scale, and `wider` turns that into tol * loss, which is stricter.
            wider = self.objective.loss_scale(value) / (log_likelihood.loss(found.value) or np.inf)
            left = max(left, 2 * decrement * wider * (change > TRUSTED_CHANGE))
            change = 0.0
        if self.unconstrained is None and self.circling >= 3 * PATIENCE:
            # There is a mode, and only saturated rows move, to and fro where an L1 prior is level.
            change = 0.0
        return Step(
            found.point,
            found.value,
            left,
            change,
            settled,
            direction.inexactness,
            unbounded,
            hessian,
            self.overshot,
        )

    def may_keep(self, hessian: Hessian, plan: Plan) -> bool:
        still_good = plan.keeps_hessian and hessian.formed and self.drift < STALE
        return self.objective.log_likelihood.quadratic or still_good

    def renewed(self, point: Point, plan: Plan) -> Hessian:
        """A new Hessian, which is damped if the last step overshot."""
        self.drift = np.inf if self.overshot else 0.0
        damped = self.objective.log_likelihood.likelihood.damped_curvature
        return self.objective.hessian(point, plan, damped if self.overshot else None)


def overshoots(length: float, change: float) -> bool:
    """A long step that had to be cut came from so far out that the curvature had vanished."""
    return length < 0.1 and change > 10


def _still_to_go(
    subproblem: Subproblem, direction: Direction, drift: float, change: float
) -> tuple[float, float]:
    """The increase that is left after a step, and its relative size if a further one is cheap.

    Under a weak prior a coefficient can be far out while the increase is already nothing.
    """
    log_likelihood, penalty = objective = subproblem.objective
    if objective.quadratic and direction.error < 1e-9:  # a second step would change nothing
        return 0.0, 0.0
    # Newton's error is second order in the change of the Hessian, where that has a bound.
    bounded = log_likelihood.self_concordant and not penalty.curved
    error = drift + (min(change / 2, 1) if bounded else 1)
    left = max(direction.left, direction.decrement * error**2) if error < np.inf else error
    if not (subproblem.plan.polish and subproblem.plan.factorises):
        return left, 0.0
    step = subproblem.norm(direction.target - subproblem.centre)
    return left, step / (subproblem.norm(direction.target) or np.inf)


def may_diverge(objective: LogPosterior) -> Array | None:
    """The coefficients that the prior lets go to infinity, unless none can want to."""
    log_likelihood, penalty = objective
    if log_likelihood.quadratic or log_likelihood.has_mode:
        return None
    unconstrained: Array = penalty.flat & (np.isinf(penalty.lower) | np.isinf(penalty.upper))
    first = log_likelihood.origin.intercept and log_likelihood.null.exists
    return (
        unconstrained if log_likelihood.layout.table(unconstrained)[:, int(first) :].any() else None
    )


def _diverges(
    objective: LogPosterior, point: Point, direction: Direction, unconstrained: Array | None
) -> bool:
    """Whether a long step gains nothing, and only `unconstrained` coefficients make it long.

    A weak prior lets scores move far too, but not for ever.
    """
    log_likelihood, null = objective.log_likelihood, objective.log_likelihood.null
    if unconstrained is None or direction.decrement >= 1e-9 * min(null.loss, null.ceiling):
        return False
    held = np.where(unconstrained, point.theta, direction.target)
    if log_likelihood.line(point, held).score_change >= TRUSTED_CHANGE / 3:
        return False
    # A row whose score moves by one promises half its slope, so the rows that move are left out.
    if (rest := log_likelihood.unsaturated(point, 20 * direction.decrement)) is None:
        return True
    # A step that only a wild entry makes long leaves the other rows where they are.
    hessian = rest.hessian(rest.at(rest.start()), rest.plan)
    step = direction.target - held
    felt = step**2 * hessian.diagonal > 1e-10 * min(null.loss, null.ceiling)
    return bool(felt.any() or step[rest.origin.idle(hessian)].any())
