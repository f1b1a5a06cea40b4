"""A ridge on wide data, by conjugate gradients on its dual (Saunders, Gammerman and Vovk 1998).

With g the gradient and A, D and K as in `sample_space`, the step is D (g - A' a), where
K a = A D g. The dual a has an entry for each row, and norm(residual)**2 / 2 is the duality gap.
"""

import numpy as np

from mapreg._objective.hessians.rows import RowsHessian
from mapreg._planner.plan import Inexactness
from mapreg._solvers.subproblem.base import Direction, Subproblem
from mapreg._typing import Array

# The dual step is gradient / ridge less a correction. Where gradient @ (gradient / ridge) is over
# this many times the null loss, the two cancel to fewer than ten digits.
CANCELLING = 1e6


def by_dual_products(subproblem: Subproblem) -> Direction | None:
    """None if the problem is no such ridge, or is better solved in the space of its columns."""
    hessian = subproblem.hessian
    objective = subproblem.objective
    tol = subproblem.tol
    if not (isinstance(hessian, RowsHessian) and hessian.wide and objective.quadratic):
        return None
    design = hessian.design
    ridge = subproblem.ridge
    first = int(hessian.design.intercept)
    # Beside a product with a dense X, vectors of a number for each column cost nothing.
    if not (design.size.sparse and hessian.suits_kernel(ridge)):
        return None
    kernel = hessian.kernel(ridge)
    # Eliminating the intercept centres each column on its weighted mean.
    weight = float(kernel.roots @ kernel.roots)
    means = design.transpose_times(kernel.roots[None] ** 2 / weight)[0] * first
    level = subproblem.gradient[0] / weight * first
    gradient = subproblem.gradient - level * weight * means
    prior_step = gradient * kernel.variances
    if prior_step @ gradient > CANCELLING * subproblem.null_loss:
        return None

    def direction_at(dual: Array, residual: Array) -> Direction:
        step = (
            prior_step - kernel.variances * design.transpose_times((dual * kernel.roots)[None])[0]
        )
        increase = (level**2 * weight + gradient @ step - residual @ (dual + residual)) / 2
        step[0] += level - means @ step
        return Direction(subproblem.centre + step, max(increase, 0), residual @ residual / 2)

    scores = kernel.centred(design.times(prior_step[None])[0] * kernel.roots)
    dual = 0 * scores
    residual = scores
    wanted = tol * subproblem.null_loss
    for count, (dual, _, _, residual) in enumerate(kernel.solutions(scores), 1):
        if residual @ residual / 2 <= wanted:
            direction = direction_at(dual, residual)
            # In the prior's norm, the coefficients' error is at most half the residual's length.
            size = -2 * subproblem.penalty.value(direction.target)
            loss = objective.loss_scale(subproblem.value + direction.decrement)
            wanted = tol * min(loss, 2 * size)
            if direction.left <= wanted:
                return direction
        if count >= subproblem.plan.max_products:
            return direction_at(dual, residual)._replace(
                left=np.inf, inexactness=Inexactness.FAILED
            )
    return direction_at(dual, residual)
