"""The exact maximum of a smooth subproblem: Newton's equations, solved by a factor."""

from functools import partial
from itertools import islice

import numpy as np

from mapreg._linalg.conjugate_gradients import conjugate_gradients
from mapreg._linalg.factors import Factor, inverse_root
from mapreg._planner.plan import Inexactness
from mapreg._solvers.subproblem.base import EXACT, Direction, Subproblem
from mapreg._typing import Array

UNSOLVED = 1e-24  # an optimality residual, against the numbers summed, that is more than rounding


def by_factor(subproblem: Subproblem) -> Direction:
    factor = subproblem.hessian.factor(subproblem.ridge)
    step = factor.solve(subproblem.gradient)
    if not subproblem.penalty.concave:
        step = _with_true_curvature(subproblem, factor, step)
    target = subproblem.centre + step
    decrement = abs(float(subproblem.gradient @ step)) / 2
    inexactness = Inexactness.NONE
    if factor.truncated:
        # A slope along a direction that the matrix calls null shows that only rounding hid it.
        residual = subproblem.optimality_residual(target, subproblem.gradient_at(target))
        rounding = UNSOLVED + (10 * subproblem.hessian.column_rounding.max()) ** 2
        if residual > rounding * subproblem.magnitude(target):
            return Direction(target, decrement, np.inf, Inexactness.FAILED)
        inexactness = Inexactness.SLIGHT
    if not factor.precise:
        return Direction(target, decrement, EXACT * decrement, Inexactness.SERIOUS, factor.error)
    return Direction(target, decrement, EXACT * decrement, inexactness, factor.error)


def _with_true_curvature(subproblem: Subproblem, factor: Factor, step: Array) -> Array:
    """Lengthen a step where the prior's stand-in for a negative curvature has held it back."""
    penalty = subproblem.penalty
    centre = subproblem.centre
    nudge = 1e-5 * np.where(subproblem.ridge > 0, inverse_root(subproblem.ridge), 1)
    ridge = (penalty.gradient(centre - nudge) - penalty.gradient(centre + nudge)) / (2 * nudge)
    times = partial(subproblem.hessian.times_with, ridge)
    for iterate in islice(conjugate_gradients(times, factor.solve, subproblem.gradient), 20):
        step = iterate.step
        if iterate.share < EXACT:
            break
    return step
