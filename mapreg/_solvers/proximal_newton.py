"""Proximal Newton ascent (Lee, Sun and Saunders 2014, algorithm 1).

    repeat:
        H      = minus the Hessian of the log-likelihood at theta
        target = argmax of  g @ (t - theta) - (t - theta) @ H @ (t - theta) / 2 + log-prior(t)
        theta  = theta + length * (target - theta), with the length from a line search

g is the log-likelihood's gradient. Under a Gaussian prior the target is Newton's:
`theta + solve(H + ridge, g - ridge * (theta - mean))`.
"""

from collections.abc import Iterator

from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.plan import Plan
from mapreg._solvers.convergence import ConvergenceMonitor
from mapreg._solvers.driver import Step
from mapreg._solvers.line_search import line_search
from mapreg._solvers.subproblem import Direction, Subproblem, solve


def proximal_newton(
    objective: LogPosterior, point: Point, plan: Plan, tol: float, overshot: bool = False
) -> Iterator[Step]:
    """Each step maximises the subproblem, searches the line to there, and renews the Hessian."""
    value = objective.value(point)
    monitor = ConvergenceMonitor(objective, tol, overshot)
    hessian = monitor.renewed(point, plan)
    preconditioner = None
    while True:
        subproblem = Subproblem(objective, point, value, hessian, plan, tol)
        direction, subproblem = solve(subproblem, preconditioner)
        if last := monitor.solved_outright(subproblem, direction):
            yield last
            return
        line = objective.log_likelihood.line(point, direction.target)
        found = line_search(objective, line, value, direction.decrement, monitor.may_lengthen)
        step = monitor.step(subproblem, direction, line.score_change, found)
        point = step.point
        value = step.value
        preconditioner = direction.preconditioner
        hessian, plan = subproblem.hessian, subproblem.plan  # perhaps in a more exact form
        del line, subproblem, found  # each holds vectors as long as X
        yield step
        if monitor.stalled:
            return
        if not monitor.may_keep(hessian, plan):
            del hessian, step
            hessian = monitor.renewed(point, plan)


def newton_direction(objective: LogPosterior, point: Point, value: float, tol: float) -> Direction:
    """The step that would be taken from here."""
    plan = objective.plan(point.theta)
    hessian = objective.hessian(point, plan)
    return solve(Subproblem(objective, point, value, hessian, plan, tol))[0]
