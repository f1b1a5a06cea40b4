"""Proximal Newton ascent (Lee, Sun and Saunders 2014, algorithm 1)."""

from collections.abc import Iterator

import numpy as np

from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner import Plan
from mapreg._solvers.driver import TRUSTED_CHANGE, Step
from mapreg._solvers.line_search import line_search
from mapreg._solvers.subproblem import Direction, Subproblem, solve
from mapreg._typing import Array

PATIENCE = 3  # steps in a row that settle whether the ascent is stuck, or has no end
# Changes of score since a Hessian was made, which bound its relative error.
STALE = 0.02  # up to this it steers further steps
FRESH = 0.005  # up to this it gives the standard errors, which are then within half of it


def proximal_newton(
    objective: LogPosterior, point: Point, plan: Plan, tol: float
) -> Iterator[Step]:
    """Maximise a quadratic model plus the penalty, search along the way there, and repeat."""
    log_likelihood, penalty = objective
    unanchored, loose = objective.unanchored, _may_diverge(objective)
    value, hessian = objective.value(point), log_likelihood.hessian(point, plan, unanchored)
    preconditioner, drift, idle, diverging = None, 0.0, 0, 0
    last_size = last_decrement = np.inf
    while True:
        subproblem = Subproblem(objective, point, value, hessian, plan, tol)
        direction, subproblem = solve(subproblem, preconditioner)
        target, decrement = direction.target, direction.decrement
        hessian, plan, preconditioner = (
            subproblem.hessian,
            subproblem.plan,
            direction.preconditioner,
        )
        if _is_last_by_products(subproblem, direction):
            yield _without_a_pass(subproblem, direction)
            return
        line = log_likelihood.line(point, target)
        change = line.score_change
        found = line_search(objective, line, value, decrement, penalty.smooth and loose is None)

        small = tol * objective.loss_scale(value)
        promising = max(decrement, direction.left) > small and decrement >= last_decrement / 2
        idle = idle + 1 if promising and found and found.value - value <= small / 100 else 0
        if found is None or idle >= PATIENCE:
            yield Step(
                point, value, max(direction.left, decrement / 100), change, doubt=direction.doubt
            )
            return
        diverges = change > TRUSTED_CHANGE and _diverges(objective, point, direction, loose)
        diverging = diverging + 1 if diverges else 0
        left, size = _still_to_go(subproblem, direction, drift, change)
        settled = size <= tol**0.5 or (size > 0.95 * last_size and not penalty.curved)

        (point, value, length), last_size, last_decrement = found, size, decrement
        drift += length * change
        fresh = log_likelihood.likelihood._self_concordant and drift <= FRESH * plan.keeps_hessian
        del line, subproblem, found  # each holds vectors as long as X
        yield Step(
            point,
            value,
            left,
            change,
            settled,
            direction.doubt,
            unbounded=diverging >= PATIENCE,
            hessian=hessian if fresh else None,
        )

        if log_likelihood.quadratic or (plan.keeps_hessian and hessian.formed and drift < STALE):
            continue
        del hessian
        if length < 0.1 and change > 10:  # it overshot, from so far out that the curvature vanished
            hessian, drift = log_likelihood.damped_hessian(point, plan, unanchored), np.inf
        else:
            hessian, drift = log_likelihood.hessian(point, plan, unanchored), 0.0


def newton_direction(objective: LogPosterior, point: Point, value: float, tol: float) -> Direction:
    """The step that would be taken from here."""
    plan = objective.plan(point.theta)
    hessian = objective.log_likelihood.hessian(point, plan, objective.unanchored)
    return solve(Subproblem(objective, point, value, hessian, plan, tol))[0]


def _is_last_by_products(subproblem: Subproblem, direction: Direction) -> bool:
    """Whether conjugate gradients have solved a quadratic objective to the tolerance."""
    objective, value = subproblem.objective, subproblem.value + direction.decrement
    iterated = objective.quadratic and objective.penalty.smooth and not subproblem.plan.hessian
    return iterated and direction.left <= subproblem.tol * objective.loss_scale(value)


def _without_a_pass(subproblem: Subproblem, direction: Direction) -> Step:
    """They know the increase, so the scores need not be worked out to find the value."""
    (log_likelihood, penalty), theta = subproblem.objective, direction.target
    value = subproblem.value + direction.decrement
    point = Point(theta, value - penalty.value(theta), lambda: log_likelihood.at(theta).gradient)
    return Step(point, value, direction.left, hessian=subproblem.hessian)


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
    bounded = log_likelihood.likelihood._self_concordant and not penalty.curved
    error = drift + (min(change / 2, 1) if bounded else 1)
    left = max(direction.left, direction.decrement * error**2) if error < np.inf else error
    if not (subproblem.plan.polish and subproblem.plan.hessian):
        return left, 0.0
    step = subproblem.norm(direction.target - subproblem.centre)
    return left, step / (subproblem.norm(direction.target) or np.inf)


def _may_diverge(objective: LogPosterior) -> Array | None:
    """The coefficients that the prior lets go to infinity, unless none can want to."""
    log_likelihood, penalty = objective
    if log_likelihood.quadratic:
        return None
    loose: Array = penalty.flat & (np.isinf(penalty.lower) | np.isinf(penalty.upper))
    first = log_likelihood.origin.intercept and log_likelihood.null.exists
    return loose if loose.reshape(log_likelihood.shape)[:, int(first) :].any() else None


def _diverges(
    objective: LogPosterior, point: Point, direction: Direction, loose: Array | None
) -> bool:
    """Whether a long step gains nothing, and only `loose` coefficients make it long.

    A weak prior lets scores move far too, but not for ever.
    """
    log_likelihood = objective.log_likelihood
    if loose is None or direction.decrement >= 1e-9 * log_likelihood.null.loss:
        return False
    held = np.where(loose, point.theta, direction.target)
    return log_likelihood.line(point, held).score_change < TRUSTED_CHANGE / 3
