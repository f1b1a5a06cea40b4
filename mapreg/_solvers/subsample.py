"""Start a tall fit from a subsample of its rows (Erdogdu and Montanari 2015)."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mapreg._linalg.hessian import DenseHessian, Hessian
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.plan import Doubt, Plan, Rung
from mapreg._solvers.driver import Status, Step, ascend
from mapreg._solvers.line_search import line_search
from mapreg._solvers.progress import FRESH
from mapreg._solvers.proximal_newton import proximal_newton
from mapreg._solvers.subproblem import Subproblem, solve
from mapreg._typing import Array


def from_a_subsample(
    objective: LogPosterior, point: Point, plan: Plan, tol: float
) -> Iterator[Step]:
    """Fit the subsample, and keep its Hessian for as long as that makes fast progress.

    Those steps claim nothing about what is left: the Newton steps after them decide.
    """
    log_likelihood, penalty = objective
    rough, well_conditioned = _rough_fit(objective, point.theta, plan), False
    if rough and objective.value(trial := log_likelihood.at(rough[0])) > objective.value(point):
        point, value, hessian = trial, objective.value(trial), rough[1]
        del trial
        well_conditioned = hessian.factor(penalty.hessian(point.theta)).error < 1e-9
        direct = replace(plan, hessian=Rung.MATRIX, root_at=Doubt.NEVER)
        last, change_per_root = np.inf, np.inf
        while plan.keeps_hessian:
            direction = solve(Subproblem(objective, point, value, hessian, direct, tol))[0]
            decrement = direction.decrement
            # Once the scores all but stand still, one Hessian serves Newton and the statistics.
            if not (0 < decrement < last / 5 and change_per_root * decrement**0.5 > FRESH / 1.5):
                break
            line = log_likelihood.line(point, direction.target)
            if (found := line_search(objective, line, value, decrement)) is None:
                break
            (point, value, _), last = found, decrement
            change_per_root = line.score_change / decrement**0.5
            del line, found  # each holds vectors as long as X
            yield Step(point, value)
    plan = replace(plan, single_precision=plan.single_precision and well_conditioned)
    steps = proximal_newton(objective, point, plan, tol)
    del point
    yield from steps


def _rough_fit(objective: LogPosterior, start: Array, plan: Plan) -> tuple[Array, Hessian] | None:
    """The subsample's mode and its Hessian there, which outlive its rows."""
    if (few := objective.log_likelihood.subsample(plan.subsample)) is None:
        return None
    rough, tol = LogPosterior(few, objective.penalty), 1e-3
    plan = rough.plan(start).in_double_precision
    result = ascend(rough, proximal_newton(rough, few.at(start), plan, tol), tol, max_iter=15)
    if result.status is not Status.CONVERGED:
        return None
    matrix = rough.hessian(result.point, plan).matrix
    return result.point.theta, DenseHessian(matrix)
