"""Maximise a local model: through a factor if the curvature is a matrix, by products if not.

Products are rented and a factor is bought: once the products of one solve have cost what the
factor does, the curvature turns explicit. So a wrong guess costs at most twice the best choice.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from mapreg._ascent.active_set import ActiveSet
from mapreg._ascent.model import Model, Proposal
from mapreg._linalg import cost
from mapreg._linalg.conjugate_gradients import conjugate_gradients
from mapreg._typing import Array

FORCING = 0.05**2  # the share of the squared slope that an inexact step may leave
EXACT = 1e-6  # the share of its gain that an exact step may leave, through rounding
MAX_PRODUCTS = 2000  # in one step
WARM_UP = 30  # proximal steps before an active set; they find most signs for a few factors' price


def propose(model: Model, value: float, tol: float) -> Proposal:
    curvature, smooth = model.curvature, model.prior.smooth
    if not curvature.explicit:
        # An active set needs a matrix, and several factors of it.
        price = curvature.factor_seconds * (1 if smooth else 3)
        fits = smooth or len(model.centre) <= cost.MAX_MATRIX_SIDE
        budget = int(min(price / curvature.product_seconds if fits else np.inf, MAX_PRODUCTS)) + 1
        found = _by_gradients(model, value, tol, budget) if smooth else _by_proximal(model, budget)
        if found.left < np.inf or budget > MAX_PRODUCTS:
            return found
        curvature.explicit = True
    if not smooth:
        return _by_active_set(model)
    factor = curvature.factor(model.ridge)
    step = factor.solve(model.gradient)
    gain = abs(float(model.gradient @ step)) / 2
    return Proposal(model.centre + step, gain, EXACT * gain, factor.precise)


def _by_gradients(model: Model, value: float, tol: float, budget: int) -> Proposal:
    """Conjugate gradients: to the end if the model is the objective, part of the way if not."""
    precondition = model.curvature.preconditioner(model.ridge)
    iterates = conjugate_gradients(model.times, precondition, model.gradient)
    step, gains, total, left = np.zeros_like(model.centre), [], 0.0, 0.0
    for step, gain, share in islice(iterates, budget):  # noqa: B007
        gains.append(gain)
        total += gain
        # Slow progress comes in spurts, so the slower it is, the further back this looks.
        recent = sum(gains[-1 - len(gains) // 8 :])
        left = max(total * share, recent * share ** (1 / len(gains)))
        if model.objective.quadratic:
            if left <= tol * model.objective.yardstick(value + total):
                break
        elif share <= FORCING:
            left = total * share
            break
    else:
        left = np.inf if len(gains) == budget else 0.0
    return Proposal(model.centre + step, total, left)


def _by_proximal(model: Model, budget: int) -> Proposal:
    first = model.unrest(model.centre, model.gradient)
    if first == 0:
        return Proposal(model.centre, 0.0, 0.0)
    floor = 1e-28 * model.objective.term.null_loss
    for count, (theta, gradient) in enumerate(islice(_proximal_steps(model), budget)):
        if count % 3 == 2 and (unrest := model.unrest(theta, gradient)) <= FORCING * first + floor:
            gain = max(model.gain(theta, gradient), 0)
            return Proposal(theta, gain, gain * min(unrest / first, 1))
    return Proposal(theta, model.gain(theta, gradient), np.inf)


def _by_active_set(model: Model) -> Proposal:
    theta, gradient, size = model.centre, model.gradient, len(model.centre)
    model.curvature.matrix  # noqa: B018  (from here on, products go through it)
    moving = np.count_nonzero(model.prior.slope(theta, gradient) * model.prior.pinned(theta))
    warm = cost.cholesky(size) > cost.NEGLIGIBLE and moving > 10
    if warm:
        *_, (theta, gradient) = islice(_proximal_steps(model), WARM_UP)
    search = ActiveSet(model)
    theta, gain = search.maximum(theta, gradient, batch=size if warm else 2)
    return Proposal(theta, gain, EXACT * gain if search.finished else np.inf, search.precise)


def _proximal_steps(model: Model) -> Iterator[tuple[Array, Array]]:
    """Accelerated proximal steps in scaled units, with each iterate's gradient."""
    units = model.scale**2
    # A coefficient with no curvature has no gradient either: any step takes it to its kink.
    units[units == 0] = 1e30
    theta = ahead = model.centre
    gradient = gradient_ahead = model.gradient
    stiffness, age = 1.0, 0
    while True:
        lengths = units / stiffness
        trial = model.prior.proximal(ahead + lengths * gradient_ahead, lengths)
        trial_gradient, move = model.gradient_at(trial), trial - ahead
        scaled_move = move / units
        bend, length = (gradient_ahead - trial_gradient) @ move, scaled_move @ move
        if bend > stiffness * length > 0 and stiffness < len(theta):
            stiffness = max(1.2 * bend / length, 1.5 * stiffness)
            continue
        advance = trial - theta
        age = age + 1 if scaled_move @ advance >= 0 else 0  # restart when momentum opposes
        momentum = max(age - 1, 0) / (age + 2)
        ahead = trial + momentum * advance
        gradient_ahead = trial_gradient + momentum * (trial_gradient - gradient)
        theta, gradient, stiffness = trial, trial_gradient, 0.95 * stiffness
        yield theta, gradient
