"""A ridge on wide data, by conjugate gradients on its dual (Saunders, Gammerman and Vovk 1998).

Their vectors are as long as the rows are many, and half their squared residual is the duality gap.
"""

import numpy as np

from mapreg._objective.hessians.rows import RowsHessian
from mapreg._planner.plan import Doubt
from mapreg._solvers.subproblem.base import Direction, Subproblem
from mapreg._typing import Array

# The dual step is gradient / ridge less a correction. Where gradient @ (gradient / ridge) is over
# this many times the null loss, the two cancel to fewer than ten digits.
CANCELLING = 1e6


def by_dual_products(subproblem: Subproblem) -> Direction | None:
    """None if the problem is no such ridge, or is better solved in the space of its columns."""
    hessian, objective, tol = subproblem.hessian, subproblem.objective, subproblem.tol
    if not (isinstance(hessian, RowsHessian) and hessian.wide and objective.quadratic):
        return None
    design = hessian.design
    ridge = subproblem.ridge
    first = int(hessian.design.intercept)
    if not (design.size.sparse and hessian.suits_kernel(ridge)):  # else long vectors cost nothing
        return None
    kernel = hessian.kernel(ridge)
    # Without the intercept's share, each column counts from its mean.
    weight = float(kernel.roots @ kernel.roots)
    means = design.transpose_times(kernel.roots[None] ** 2 / weight)[0] * first
    level = subproblem.gradient[0] / weight * first
    gradient = subproblem.gradient - level * weight * means
    if (unseen := gradient * kernel.variances) @ gradient > CANCELLING * subproblem.null_loss:
        return None

    def direction_at(dual: Array, residual: Array) -> Direction:
        step = unseen - kernel.variances * design.transpose_times((dual * kernel.roots)[None])[0]
        increase = (level**2 * weight + gradient @ step - residual @ (dual + residual)) / 2
        step[0] += level - means @ step
        return Direction(subproblem.centre + step, max(increase, 0), residual @ residual / 2)

    scores = kernel.centred(design.times(unseen[None])[0] * kernel.roots)
    dual = 0 * scores
    residual = scores
    wanted = tol * subproblem.null_loss
    for count, (dual, _, _, residual) in enumerate(kernel.solutions(scores), 1):
        if residual @ residual / 2 <= wanted:
            direction = direction_at(dual, residual)
            # In the prior's norm, the coefficients' error is at most half the residual's length.
            size = -2 * subproblem.penalty.value(direction.target)
            loss = objective.loss_scale(subproblem.value + direction.decrement)
            if direction.left <= (wanted := tol * min(loss, 2 * size)):
                return direction
        if count >= subproblem.plan.max_products:
            return direction_at(dual, residual)._replace(left=np.inf, doubt=Doubt.FAILED)
    return direction_at(dual, residual)
