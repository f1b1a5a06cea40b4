"""Solve a subproblem with the plan's form of the Hessian, and then with more exact ones."""

from dataclasses import replace

from mapreg._linalg.hessian import Preconditioner
from mapreg._planner.costs import TYPICAL_PRODUCTS
from mapreg._planner.plan import HessianForm, Inexactness
from mapreg._solvers.subproblem.active_set import by_active_set
from mapreg._solvers.subproblem.base import Direction, Subproblem
from mapreg._solvers.subproblem.factor import by_factor
from mapreg._solvers.subproblem.groups import by_groups
from mapreg._solvers.subproblem.iterative import ROUGH, by_products


def solve(
    subproblem: Subproblem, preconditioner: Preconditioner | None = None
) -> tuple[Direction, Subproblem]:
    """The Newton direction, and the subproblem with the form of the Hessian that found it."""
    if subproblem.penalty.groups:
        return by_groups(subproblem), subproblem
    smooth = subproblem.penalty.smooth
    plan = subproblem.plan
    hessian_form = plan.hessian
    start = None
    # At a rough tolerance, quasi-Newton steps cost less than forming a matrix for an active set.
    rough = subproblem.tol > ROUGH and plan.max_products > TYPICAL_PRODUCTS
    if rough and not smooth and not subproblem.hessian.formed:
        hessian_form = HessianForm.PRODUCTS
    while True:
        if hessian_form is HessianForm.PRODUCTS:
            direction = by_products(subproblem, preconditioner)
        else:
            direction = by_factor(subproblem) if smooth else by_active_set(subproblem, start)
        if (higher := plan.above(hessian_form, direction.inexactness)) is None:
            break
        hessian_form = higher
        start = direction.target
        plan = replace(plan, hessian=higher)
        hessian = subproblem.hessian
        subproblem = subproblem.using(
            hessian.with_root() if hessian_form is HessianForm.ROOT else hessian, plan
        )
    if (
        hessian_form is HessianForm.PRODUCTS
    ):  # an iterative solve's verdict and error do not hold for a factor
        direction = direction._replace(inexactness=Inexactness.NONE, error=1.0)
    if smooth and subproblem.penalty.bounded:  # a fixed zero would show the least of steps
        direction = direction._replace(target=subproblem.penalty.clip(direction.target))
    return direction, subproblem
