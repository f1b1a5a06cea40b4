"""Solve a subproblem on the rung that the plan names, and climb while the answer is in doubt."""

from dataclasses import replace

from mapreg._linalg.hessian import Preconditioner
from mapreg._planner.costs import TYPICAL_PRODUCTS
from mapreg._planner.plan import Doubt, Rung
from mapreg._solvers.subproblem.active_set import by_active_set
from mapreg._solvers.subproblem.base import Direction, Subproblem
from mapreg._solvers.subproblem.factor import by_factor
from mapreg._solvers.subproblem.groups import by_groups
from mapreg._solvers.subproblem.iterative import ROUGH, by_products


def solve(
    subproblem: Subproblem, preconditioner: Preconditioner | None = None
) -> tuple[Direction, Subproblem]:
    """The Newton direction, and the subproblem as it stood on the rung where it was found."""
    if subproblem.penalty.groups:
        return by_groups(subproblem), subproblem
    smooth = subproblem.penalty.smooth
    plan = subproblem.plan
    rung = plan.hessian
    start = None
    # At a rough tolerance, quasi-Newton steps cost less than forming a matrix for an active set.
    rough = subproblem.tol > ROUGH and plan.max_products > TYPICAL_PRODUCTS
    if rough and not smooth and not subproblem.hessian.formed:
        rung = Rung.PRODUCTS
    while True:
        if rung is Rung.PRODUCTS:
            direction = by_products(subproblem, preconditioner)
        else:
            direction = by_factor(subproblem) if smooth else by_active_set(subproblem, start)
        if (higher := plan.above(rung, direction.doubt)) is None:
            break
        rung = higher
        start = direction.target
        plan = replace(plan, hessian=higher)
        hessian = subproblem.hessian
        subproblem = subproblem.using(hessian.with_root() if rung is Rung.ROOT else hessian, plan)
    if rung is Rung.PRODUCTS:  # an iterative solve's doubt and error do not hold for a factor
        direction = direction._replace(doubt=Doubt.NONE, error=1.0)
    if smooth and subproblem.penalty.bounded:  # a fixed zero would show the least of steps
        direction = direction._replace(target=subproblem.penalty.clip(direction.target))
    return direction, subproblem
