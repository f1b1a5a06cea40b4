"""The exact maximum of a subproblem with L1 terms or bounds, whose Hessian is a matrix.

The compiled search finds it. Where the face that it ends on is nearly singular, the matrix has lost
digits that a root of it still has, and an active set on the root goes on from there.
"""

import numpy as np
from scipy.linalg import lapack

from mapreg._linalg.conjugate_gradients import ROUNDING
from mapreg._linalg.descent import FUTILE
from mapreg._linalg.faces import FaceSearch
from mapreg._linalg.factors import EPS, WELL_CONDITIONED
from mapreg._linalg.hessian import DenseHessian
from mapreg._planner.plan import Inexactness
from mapreg._solvers.subproblem.base import EXACT, Direction, Subproblem
from mapreg._threads import blas_released
from mapreg._typing import Array

ROOT_DAMPING = 1e-22
GRAM_ROUNDING = 200 * EPS  # what the sums over many rows leave of a zero pivot
UNSEEN = 1e-9  # a step, over the coefficients, that only mends their rounding
SMALL_PIVOT = 100 * WELL_CONDITIONED


def by_active_set(subproblem: Subproblem, start: Array | None) -> Direction:
    """Solve from `start`; where the face is nearly singular, again from a root if there is one."""
    penalty, hessian = subproblem.penalty, subproblem.hessian
    theta, gradient, before = subproblem.centre, subproblem.gradient, 0.0
    if start is not None:
        theta, gradient = start, subproblem.gradient_at(start)
        before = subproblem.increase(theta, gradient)
    search = FaceSearch(hessian.matrix)
    with blas_released(np.count_nonzero(theta) ** 3 / 3):
        theta, increase, left = search.maximise(
            theta, gradient, penalty, subproblem.ridge, ROUNDING * subproblem.null_loss
        )
    increase += before
    finished = left < np.inf
    inexactness = Inexactness.NONE
    pivot = search.least_pivot
    if not (finished and pivot >= SMALL_PIVOT):
        move = theta - subproblem.centre
        withheld = search.damping * float(hessian.diagonal @ move**2)
        # Only a gradient from a Gram matrix has rounding that the rows cannot account for.
        from_rows = subproblem.plan.form == "rows"
        rounding = 1e-17 * (subproblem.null_loss if from_rows else subproblem.magnitude(theta))
        futile = max(rounding, FUTILE * float(penalty.l1 @ abs(move)))
        held_back = not finished or 100 * withheld > abs(increase) > futile
        harmless = not held_back and _only_copies(subproblem, ~penalty.inactive(theta))
        if hessian.has_root:
            inexactness = Inexactness.NONE if harmless else Inexactness.SERIOUS
            rooted = subproblem.using(DenseHessian(root=hessian.root()), subproblem.plan)
            theta, increase, finished = _on_root(rooted, theta)
        elif held_back:
            inexactness, finished = Inexactness.FAILED, False
        else:
            inexactness = Inexactness.SLIGHT if harmless else Inexactness.SERIOUS
    if not finished:
        return Direction(theta, increase, np.inf, inexactness)
    decrement = max(increase, 0.0)
    return Direction(theta, decrement, EXACT * decrement, inexactness, 1000 * EPS / pivot)


def _only_copies(subproblem: Subproblem, face: Array) -> bool:
    """Whether each small pivot of the face is an exact dependency, which needs no care."""
    scale = subproblem.scale[face]
    unit = subproblem.hessian.matrix[np.ix_(face, face)] * scale * scale[:, None]
    np.fill_diagonal(unit, 1)
    upper, _, rank, _ = lapack.dpstrf(unit, tol=GRAM_ROUNDING) if len(unit) else (unit, 0, 0, 0)
    return bool(upper.diagonal()[:rank].min(initial=1) ** 2 > WELL_CONDITIONED)


def _on_root(subproblem: Subproblem, theta: Array) -> tuple[Array, float, bool]:
    """Let the worst violator enter, solve on the face, and repeat (Lawson and Hanson 1974).

    Returns the coefficients, their increase, and whether the search came to its end.
    """
    penalty = subproblem.penalty
    gradient = subproblem.gradient_at(theta)
    before, increase = subproblem.increase(theta, gradient), 0.0
    rounding = np.sqrt(subproblem.hessian.diagonal * (ROUNDING * subproblem.null_loss))
    for count in range(100 + 10 * len(theta)):
        active = ~penalty.inactive(theta)
        slope = penalty.subgradient(theta, gradient)
        if count:  # a huge column turns theta's own rounding into slopes that hide the others
            step = _face_step(subproblem, slope, active.nonzero()[0], rounding)
            if abs(step).max() <= UNSEEN * abs(theta).max():
                gradient = gradient - subproblem.times(step)
                slope = penalty.subgradient(theta, gradient)
        entering = ~active & (abs(slope) > rounding + FUTILE * penalty.l1)
        if count:
            if not entering.any():
                break
            active[(abs(slope) * subproblem.scale * entering).argmax()] = True
        trial = _face_maximum(subproblem, theta, slope, active, rounding)
        change = subproblem.times(trial - theta)
        if (rise := float((trial - theta) @ (slope - change / 2))) > EPS * increase:
            theta, gradient, increase = trial, gradient - change, increase + rise
        elif count:
            break
    else:
        return theta, before + increase, False
    return theta, before + increase, True


def _face_maximum(
    subproblem: Subproblem, theta: Array, slope: Array, active: Array, rounding: Array
) -> Array:
    """Solve on the face, go as far as the first coefficient that leaves it, and drop that one."""
    low, high = subproblem.penalty.face(theta, slope)
    while True:
        step = _face_step(subproblem, slope, active.nonzero()[0], rounding)
        reached: Array = (theta + step).clip(low, high)
        if not (crossed := (reached < theta + step) | (reached > theta + step)).any():
            return reached
        room = np.where(crossed, reached - theta, 1) / np.where(crossed, step, 1)
        crossed &= room <= room[crossed].min()
        end = np.where(crossed, reached, (theta + room.min() * step).clip(low, high))
        slope = slope - subproblem.times(end - theta)
        theta, active = end, active & ~crossed


def _face_step(subproblem: Subproblem, slope: Array, face: Array, rounding: Array) -> Array:
    """The step that removes the slope on a face. It is damped only if some remains on a ridge."""
    step, l1 = np.zeros(len(slope)), subproblem.penalty.l1
    if not len(face):
        return step
    hessian, ridge = subproblem.hessian.restricted(face), subproblem.ridge[face]
    step[face] = hessian.factor(ridge).solve(slope[face])
    if (abs(slope - subproblem.times(step)) > rounding + 1e-13 * l1)[face].any():
        damping = ROOT_DAMPING * hessian.diagonal * (l1[face] > 0)
        step[face] = hessian.factor(ridge + damping).solve(slope[face])
    return step
