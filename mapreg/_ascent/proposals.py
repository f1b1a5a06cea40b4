"""Maximise a local model: through a factor if the curvature is a matrix, by products if not.

Products are rented and a factor is bought: once the products of one solve have cost what the
factor does, the curvature turns explicit. So a wrong guess costs at most twice the best choice.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from mapreg._ascent.active_set import ActiveSet
from mapreg._ascent.model import Model, Proposal
from mapreg._ascent.proximal import proximal_steps
from mapreg._linalg import cost
from mapreg._linalg.conjugate_gradients import conjugate_gradients
from mapreg._typing import Array

FORCING = 0.03  # the share of its gain that an inexact step may leave
EXACT = 1e-6  # the share of its gain that an exact step may leave, through rounding
ROUGH = 1e-6  # a tolerance above this asks for no exact step
MAX_PRODUCTS = 3000  # in one step
WARM_UP = 30  # proximal steps before an active set; they find most signs for a few factors' price
STRIDE = 3  # proximal steps between looks at their progress

# An iterate, its gain, and its squared slope as a share of the first.
Progress = Iterator[tuple[Array, float, float]]


def propose(model: Model, value: float, tol: float) -> Proposal:
    curvature, smooth = model.curvature, model.prior.smooth
    if smooth:
        rents, price = curvature.inherited is not None, curvature.factor_seconds
    else:  # an active set needs the matrix, and several factors of it
        rents, price = tol > ROUGH and not curvature.factored, curvature.factor_seconds
        price = (price + 5 * cost.cholesky(len(model.centre))) / STRIDE
    if rents or not curvature.explicit:
        fits = smooth or len(model.centre) <= cost.MAX_MATRIX_SIDE
        budget = int(min(price / curvature.product_seconds if fits else np.inf, MAX_PRODUCTS)) + 1
        progress = _by_gradients(model) if smooth else _by_proximal(model)
        found = _far_enough(model, progress, value, tol, budget)
        if found.left < np.inf or budget > MAX_PRODUCTS:
            return found
        curvature.explicit = True
        if not smooth:
            return _by_active_set(model, found.target)
    if not smooth:
        return _by_active_set(model, None)
    factor = curvature.factor(model.ridge)
    step = factor.solve(model.gradient)
    gain = abs(float(model.gradient @ step)) / 2
    return Proposal(model.centre + step, gain, EXACT * gain, factor.precise)


def _far_enough(
    model: Model, progress: Progress, value: float, tol: float, budget: int
) -> Proposal:
    """Iterate to the end if the model is the objective, and part of the way if not."""
    objective, theta, gains = model.objective, model.centre, [0.0]
    for count, (theta, gain, share) in enumerate(islice(progress, budget), 1):
        gains.append(gain)
        # Slow progress comes in spurts, so the slower it is, the further back this looks.
        window = 1 + count // 8
        recent = abs(gain - gains[-1 - window]) * min(share, 1) ** (window / count)
        left = max(gain * share, recent)
        if objective.quadratic:
            enough = tol * objective.yardstick(value + gain) / 2
        else:  # Newton's method squares the share that is left, so solving finer is waste
            loss = objective.yardstick(value)
            enough = max(tol * loss / 2, gain * min(FORCING, 10 * gain / loss))
        if left <= enough and share <= FORCING:
            return Proposal(theta, max(gain, 0), left)
    return Proposal(theta, max(gains[-1], 0), np.inf if len(gains) > budget else 0.0)


def _by_gradients(model: Model) -> Progress:
    curvature, total = model.curvature, 0.0
    guide = curvature.guide = curvature.inherited or curvature.preconditioner(model.ridge)
    for step, gain, share in conjugate_gradients(model.times, guide.apply, model.gradient):
        guide.credit -= curvature.product_seconds
        total += gain
        yield model.centre + step, total, share


def _by_proximal(model: Model) -> Progress:
    first = unrest = model.unrest(model.centre, model.gradient)
    steps = islice(proximal_steps(model), STRIDE - 1, None, STRIDE)
    while unrest > 1e-27 * model.objective.term.null_loss:
        theta, gradient = next(steps)
        unrest = model.unrest(theta, gradient)
        yield theta, model.gain(theta, gradient), unrest / first


def _by_active_set(model: Model, start: Array | None) -> Proposal:
    search, size = ActiveSet(model), len(model.centre)
    if start is not None:
        theta, gradient, batch = start, model.gradient_at(start), size
    else:
        theta, gradient, batch = model.centre, model.gradient, 2
        if cost.cholesky(size) > cost.NEGLIGIBLE:
            moving = model.prior.slope(theta, gradient) * model.prior.pinned(theta)
            if np.count_nonzero(moving) > 10:
                *_, (theta, gradient) = islice(proximal_steps(model), WARM_UP)
                batch = size
    theta, gain = search.maximum(theta, gradient, batch)
    return Proposal(theta, gain, EXACT * gain if search.finished else np.inf, search.precise)
