"""Cheap first steps for a tall fit, whose Hessians cost many gradients each.

It may start from the mode of a subsample of its rows (Erdogdu and Montanari 2015). One Hessian
then serves, with secant updates, until the scores all but stand still. Those steps claim nothing
about what is left: the Newton steps after them decide.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mapreg._linalg.hessian import DenseHessian, Hessian, bfgs_updated
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.plan import HessianForm, Inexactness, Plan
from mapreg._solvers.convergence import FRESH
from mapreg._solvers.driver import Status, Step, ascend
from mapreg._solvers.line_search import line_search
from mapreg._solvers.proximal_newton import proximal_newton
from mapreg._solvers.subproblem import Subproblem, solve
from mapreg._typing import Array

MARGIN = 1.25  # multiplies the forecast change of score, which is then too low in one fit of thirty


def from_a_cold_start(
    objective: LogPosterior, point: Point, plan: Plan, tol: float
) -> Iterator[Step]:
    """Secant steps, and then Newton's."""
    if plan.subsample:
        point, hessian = _from_a_subsample(objective, point, plan)
    else:
        hessian = objective.hessian(point, plan)
    for step in _secant_steps(objective, point, hessian, plan, tol) if hessian else ():
        point = step.point
        yield step
        del step
    steps = proximal_newton(objective, point, plan, tol)
    del point, hessian  # each holds vectors as long as X
    yield from steps


def _from_a_subsample(
    objective: LogPosterior, point: Point, plan: Plan
) -> tuple[Point, Hessian | None]:
    """A subsample's mode and its Hessian there; or `point` and None, if that is no better."""
    if (rough := _rough_fit(objective, point.theta, plan)) is None:
        return point, None
    trial = objective.log_likelihood.at(rough[0])
    return (trial, rough[1]) if objective.value(trial) > objective.value(point) else (point, None)


def _secant_steps(
    objective: LogPosterior, point: Point, hessian: Hessian, plan: Plan, tol: float
) -> Iterator[Step]:
    """BFGS on the log-likelihood, with the prior as it is (Lee, Sun and Saunders 2014)."""
    log_likelihood, penalty = objective
    direct = replace(plan, hessian=HessianForm.MATRIX, root_at=Inexactness.NEVER)
    value = objective.value(point)
    change_per_root = np.inf
    for _ in range(plan.secant_steps):
        direction = solve(Subproblem(objective, point, value, hessian, direct, tol))[0]
        decrement = direction.decrement
        theta = point.theta
        gradient = point.gradient
        # Once the scores all but stand still, one Hessian serves Newton and the statistics.
        moving = decrement > 0 and change_per_root * decrement**0.5 > FRESH / MARGIN
        if direction.inexactness > Inexactness.SLIGHT or not moving:
            return
        line = log_likelihood.line(point, direction.target)
        if (found := line_search(objective, line, value, decrement)) is None:
            return
        point, value, _ = found
        change_per_root = line.score_change / decrement**0.5
        del line, found
        yield Step(point, value)
        matrix = bfgs_updated(
            hessian.of_data.matrix, point.theta - theta, gradient - point.gradient
        )
        hessian = DenseHessian(matrix, column_rounding=hessian.column_rounding).plus(
            penalty.coupling
        )


def _rough_fit(objective: LogPosterior, start: Array, plan: Plan) -> tuple[Array, Hessian] | None:
    """The subsample's mode and its Hessian there, which outlive its rows."""
    if (few := objective.log_likelihood.subsample(plan.subsample)) is None:
        return None
    rough = LogPosterior(few, objective.penalty)
    tol = 1e-3
    plan = rough.plan(start)
    result = ascend(rough, proximal_newton(rough, few.at(start), plan, tol), tol, max_iter=15)
    if result.status is not Status.CONVERGED:
        return None
    matrix = rough.hessian(result.point, plan).of_data.matrix
    return result.point.theta, DenseHessian(matrix).plus(objective.penalty.coupling)
