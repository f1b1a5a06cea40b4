"""Maximise a local model: through a factor if the curvature is a matrix, by products if not.

Products are rented and a factor is bought: once the products of one solve have cost what the
factor does, the curvature turns explicit. So a wrong guess costs at most twice the best choice.
"""

from itertools import islice

import numpy as np

from mapreg._linalg import cost
from mapreg._linalg.conjugate_gradients import conjugate_gradients
from mapreg._linalg.factors import Factor
from mapreg._solvers.subproblem.active_set import ActiveSet
from mapreg._solvers.subproblem.base import Direction, Subproblem
from mapreg._solvers.subproblem.fista import fista
from mapreg._solvers.subproblem.iterative import MAX_PRODUCTS, ROUGH, Progress, far_enough
from mapreg._typing import Array

EXACT = 1e-6  # the share of its gain that an exact step may leave, through rounding


WARM_UP = 30  # proximal steps before an active set; they find most signs for a few factors' price
FEW = 24  # coefficients, of which all that want to be are freed at once
STRIDE = 3  # proximal steps between looks at their progress


def propose(model: Subproblem, value: float, tol: float) -> Direction:
    curvature, smooth = model.curvature, model.prior.smooth
    rents = curvature.inherited is not None if smooth else tol > ROUGH and not curvature.factored
    if rents or not curvature.explicit:
        price = curvature.factor_seconds
        if not smooth:  # an active set needs the matrix, and several factors of it
            n_free = len(model.centre) - int(np.count_nonzero(model.prior.inactive(model.centre)))
            price = (price + 5 * cost.cholesky(n_free)) / STRIDE
        fits = smooth or len(model.centre) <= cost.MAX_MATRIX_SIDE
        budget = int(min(price / curvature.product_seconds if fits else np.inf, MAX_PRODUCTS)) + 1
        progress = _by_gradients(model) if smooth else _by_proximal(model)
        found = far_enough(model, progress, value, tol, budget)
        affordable = fits and (budget <= MAX_PRODUCTS or price <= cost.LAST_RESORT)
        if not (affordable and (found.left == np.inf or _doubt(model, found))):
            return found._replace(precise=True, error=1.0)
        curvature.explicit = True
        if not smooth:
            return _by_active_set(model, found.target)
    if not smooth:
        return _by_active_set(model, None)
    return _by_factor(model)


def _doubt(model: Subproblem, found: Direction) -> bool:
    """Whether to check a last inexact step by an exact one, as is wise on ill-conditioned data."""
    price = model.curvature.factor_seconds
    if found.error == 1:
        return False
    if model.prior.smooth:
        # Products cannot see the directions that only a very weak prior decides.
        if (
            price <= cost.PATIENT
            and np.median(model.ridge - 1e-4 * model.curvature.rough_diagonal) < 0
        ):
            return True
    else:
        # Proximal steps cannot even see a valley between columns in huge units, which the prior
        # hardly holds. Conjugate gradients can, through their preconditioner.
        pull = model.prior.l1 * model.scale / model.objective.term.null_loss**0.5
        loose = (pull < 1e-5) & (model.ridge * model.scale**2 < 1e-6)
        if model.curvature.entangled(loose & ~model.prior.inactive(found.target)):
            return True
    return not found.precise and price <= cost.AFFORDABLE


def _by_factor(model: Subproblem) -> Direction:
    factor = model.curvature.factor(model.ridge)
    step = factor.solve(model.gradient)
    if not model.prior.concave:
        step = _with_true_curvature(model, factor, step)
    target, gain = model.centre + step, abs(float(model.gradient @ step)) / 2
    # A slope along a direction that the matrix calls null shows that only rounding hid it.
    unsolved = (
        model.optimality_residual(target, model.gradient_at(target)) if factor.truncated else 0
    )
    if unsolved and unsolved > 1e-24 * model.magnitude(target):
        if model.curvature.turn_to_root():
            return _by_factor(model)
        return Direction(target, gain, np.inf, precise=False)
    precise = factor.precise and not (factor.truncated and model.curvature.refit_is_cheap)
    return Direction(target, gain, EXACT * gain, precise, factor.error)


def _with_true_curvature(model: Subproblem, factor: Factor, step: Array) -> Array:
    """Lengthen a step where the prior's stand-in for a negative curvature has held it back."""
    ridge = model.true_ridge()
    iterates = conjugate_gradients(
        lambda vector: model.curvature.times(vector) + ridge * vector, factor.solve, model.gradient
    )
    for step, _, share in islice(iterates, 20):  # noqa: B007
        if share < EXACT:
            break
    return step


def _by_gradients(model: Subproblem) -> Progress:
    curvature, total = model.curvature, 0.0
    guide = curvature.guide = curvature.inherited or curvature.preconditioner(model.ridge)
    for step, gain, share in conjugate_gradients(model.times, guide.apply, model.gradient):
        guide.credit -= curvature.product_seconds
        total += gain
        yield model.centre + step, total, share


def _by_proximal(model: Subproblem) -> Progress:
    first = optimality_residual = model.optimality_residual(model.centre, model.gradient)
    steps = islice(fista(model), STRIDE - 1, None, STRIDE)
    while optimality_residual > 1e-27 * model.objective.term.null_loss:
        theta, gradient = next(steps)
        optimality_residual = model.optimality_residual(theta, gradient)
        yield theta, model.gain(theta, gradient), optimality_residual / first


def _by_active_set(model: Subproblem, start: Array | None) -> Direction:
    search, size = ActiveSet(model), len(model.centre)
    if start is not None:
        theta, gradient, batch = start, model.gradient_at(start), size
    else:
        theta, gradient, batch = model.centre, model.gradient, size if size <= FEW else 2
        if cost.cholesky(size) > cost.NEGLIGIBLE:
            moving = model.prior.slope(theta, gradient) * model.prior.inactive(theta)
            if np.count_nonzero(moving) > 10:
                *_, (theta, gradient) = islice(fista(model), WARM_UP)
                batch = size
    theta, gain = search.maximum(theta, gradient, batch)
    if not search.finished:
        return Direction(theta, gain, np.inf, search.precise)
    return Direction(theta, gain, EXACT * gain, search.precise, search.error)
