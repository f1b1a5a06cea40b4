"""Inexact Newton steps from products alone (Dembo, Eisenstat and Steihaug 1982)."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

from mapreg._linalg.conjugate_gradients import conjugate_gradients
from mapreg._linalg.factors import reciprocal
from mapreg._linalg.hessian import Hessian, Preconditioner
from mapreg._planner.costs import MAX_PRODUCTS
from mapreg._planner.plan import Inexactness
from mapreg._planner.shortcuts import prior_is_weak
from mapreg._priors.penalty import Penalty
from mapreg._solvers.subproblem.base import SLACK, Direction, Subproblem
from mapreg._solvers.subproblem.dual import by_dual_products
from mapreg._solvers.subproblem.quasi_newton import quasi_newton
from mapreg._typing import Array

FORCING = 0.03  # the share of its decrement that an inexact step may leave
ROUGH = 1e-6  # a tolerance above this asks for no exact step
SOFT = 1e-3  # a curvature, in the columns' units, along which progress comes in spurts
NEAR = 1e3  # an iterate that gains over NEAR * tol * null loss is far from the end
SOLVED = 1e-27  # a squared residual over the null loss that is only rounding: (140 eps)**2
STRIDE = 2  # quasi-Newton steps between looks at their progress

# Each iterate, its increase, its optimality residual as a share of the first, and its subgradient.
Iterates = Iterator[tuple[Array, float, float, Array]]


def by_products(subproblem: Subproblem, preconditioner: Preconditioner | None) -> Direction:
    """Conjugate gradients if the penalty is smooth, and quasi-Newton steps if not."""
    plan = subproblem.plan
    centre = subproblem.centre
    if not subproblem.penalty.smooth:
        direction, _ = _far_enough(
            subproblem, _by_quasi_newton(subproblem), plan.max_products // STRIDE + 1
        )
        return _doubted(subproblem, _recentred(subproblem, direction))
    if dual := by_dual_products(subproblem):
        return dual
    hessian = subproblem.hessian
    ridge = subproblem.ridge
    apply, life = preconditioner or hessian.preconditioner(ridge, plan.block_life)
    steps = conjugate_gradients(partial(hessian.times_with, ridge), apply, subproblem.gradient)
    iterates = (iterate._replace(step=centre + iterate.step) for iterate in steps)
    direction, count = _far_enough(subproblem, iterates, plan.max_products)
    life -= count
    kept = Preconditioner(apply, life) if life > 0 else None
    return _doubted(subproblem, direction._replace(preconditioner=kept))


def _by_quasi_newton(subproblem: Subproblem) -> Iterates:
    first = subproblem.optimality_residual(subproblem.centre, subproblem.gradient)
    rounding = SOLVED * subproblem.null_loss
    for count, (theta, gradient, slope) in enumerate(quasi_newton(subproblem), 1):
        residual = float(np.square(slope * subproblem.scale).sum())
        if count % STRIDE == 0 or residual <= rounding:
            yield theta, subproblem.increase(theta, gradient), residual / (first or 1), slope
        if residual <= rounding:
            return


def _recentred(subproblem: Subproblem, direction: Direction) -> Direction:
    """Shift each column's coefficients together, which a softmax ignores, as their prior likes.

    Products would only creep that way (Friedman, Hastie and Tibshirani 2010, section 4.1).
    """
    penalty = subproblem.penalty
    layout = subproblem.objective.log_likelihood.layout
    shape = layout.shape
    if not layout.shift_invariant or penalty.curved or not penalty.separable:
        return direction
    arrays = penalty.mean, penalty.l1, penalty.precision, penalty.lower, penalty.upper
    mean, l1, precision, lower, upper = (array.reshape(shape) for array in arrays)
    target = direction.target.reshape(shape)
    ranked = np.sort(away := target - mean, axis=0)
    median = np.clip(0, ranked[(shape[0] - 1) // 2], ranked[shape[0] // 2])
    shift = np.where(l1.any(axis=0), median, away.mean(axis=0))
    shift = shift.clip((target - upper).max(axis=0), (target - lower).min(axis=0))
    gains = (l1 * (abs(away) - abs(away - shift)) + precision * shift * (away - shift / 2)).sum(0)
    if not (gain := float(gains.clip(0).sum())):
        return direction
    target = penalty.clip(np.where(gains > 0, mean + (away - shift), target).ravel())
    decrement = direction.decrement + gain
    left = direction.left + gain
    return direction._replace(target=target, decrement=decrement, left=left)


def _far_enough(subproblem: Subproblem, iterates: Iterates, budget: int) -> tuple[Direction, int]:
    """Iterate to the end if the subproblem is the objective, and part of the way if not.

    A direction that claims the end has an `error` below one. The iterates are counted too.
    """
    objective = subproblem.objective
    tol = subproblem.tol
    last = subproblem.centre
    forcing = min(max(FORCING, 20 * tol), 0.2)  # a loose tolerance makes each step cheaper too
    increases = [0.0]
    moves = []
    count = 0
    marks = deque([(last, 0.0)], maxlen=2)  # the iterates at the last two powers of two
    for count, (theta, increase, share, slope) in enumerate(islice(iterates, budget), 1):
        increases.append(increase)
        # Only a claim of the exact end looks at the moves, and each costs a pass over theta.
        near = tol <= ROUGH and increase - increases[-2] <= NEAR * tol * subproblem.null_loss
        moves.append(subproblem.norm(theta - last) ** 2 if near else np.inf)
        last = theta
        decrement = max(increase, 0)
        if count.bit_count() == 1:
            marks.append((theta, increase))
        if share > forcing:
            continue
        # The slower the progress, the further back this looks to judge what is left.
        window = 1 + count // 8
        decay = max(share ** (window / count), 0.02)
        left = max(increase * share, abs(increase - increases[-1 - window]) * decay)
        loss = objective.loss_scale(subproblem.value + increase * objective.quadratic)
        if left > tol * loss:  # Newton's method squares the share left, so finer is waste
            if not objective.quadratic and left <= increase * min(forcing, 10 * increase / loss):
                return Direction(theta, decrement, left), count
        elif tol > ROUGH:
            if subproblem.plan.rough or _most_left(subproblem, slope) <= SLACK * tol * loss:
                return Direction(theta, decrement, left), count
        elif count > 2:  # the end, unless the coefficients are still crossing a plateau
            soft = 2 * (increase - marks[0][1]) < SOFT * subproblem.norm(theta - marks[0][0]) ** 2
            moving = sum(moves[-3 - window :]) if soft else sum(moves[-window:]) * decay
            if 2 * moving <= tol * subproblem.norm(theta) ** 2 or count >= MAX_PRODUCTS:
                inexactness = Inexactness.SLIGHT if soft else Inexactness.NONE
                return Direction(theta, decrement, left, inexactness, tol**0.5), count
    if count == budget:
        return Direction(last, max(increases[-1], 0), np.inf, Inexactness.FAILED), count
    return Direction(last, max(increases[-1], 0), 0.0), count


def _most_left(subproblem: Subproblem, slope: Array) -> float:
    """What a plateau may hide: among correlated columns, only the prior's curvature is sure.

    Coefficients whose prior has none give no bound, and are left out.
    """
    return float(slope**2 @ reciprocal(subproblem.ridge)) / 2


def _doubted(subproblem: Subproblem, direction: Direction) -> Direction:
    """The direction, with its inexactness if it claims the end on ill-conditioned data."""
    hessian = subproblem.hessian
    penalty = subproblem.penalty
    ridge = subproblem.ridge
    if direction.error == 1 or subproblem.plan.matrix_at is Inexactness.NEVER:
        return direction
    if penalty.smooth:
        # Products cannot see the directions that only a very weak prior decides.
        weak = prior_is_weak(hessian.rough_diagonal, ridge)
        return direction._replace(inexactness=Inexactness.SERIOUS) if weak else direction
    blind = unseen_valley(hessian, penalty, direction.target, subproblem.null_loss, ridge)
    return direction._replace(inexactness=Inexactness.FAILED) if blind else direction


def unseen_valley(
    hessian: Hessian, penalty: Penalty, theta: Array, null_loss: float, ridge: Array
) -> bool:
    """Whether there is a valley between columns in huge units, which the prior hardly holds.

    Quasi-Newton steps and descent cannot even see it. Conjugate gradients can, through their
    preconditioner.
    """
    curvature = hessian.rough_diagonal + ridge
    unconstrained = (penalty.l1**2 < 1e-10 * null_loss * curvature) & (ridge < 1e-6 * curvature)
    return hessian.collinear(unconstrained & ~penalty.inactive(theta))
