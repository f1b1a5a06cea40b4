"""Accelerated proximal steps on a local model, which need only products with its curvature."""

from collections.abc import Iterator

from mapreg._solvers.subproblem.base import Subproblem
from mapreg._typing import Array


def fista(model: Subproblem) -> Iterator[tuple[Array, Array]]:
    """Yield each iterate with its gradient, for one product each; the step size finds itself."""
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
        if bend > stiffness * length > 0 and stiffness < 1e20:
            stiffness = max(1.2 * bend / length, 1.5 * stiffness)
            continue
        advance = trial - theta
        age = age + 1 if scaled_move @ advance >= 0 else 0  # restart when momentum opposes
        momentum = max(age - 1, 0) / (age + 2)
        ahead = trial + momentum * advance
        gradient_ahead = trial_gradient + momentum * (trial_gradient - gradient)
        theta, gradient, stiffness = trial, trial_gradient, 0.95 * stiffness
        yield theta, gradient
