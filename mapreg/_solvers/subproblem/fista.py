"""FISTA (Beck and Teboulle 2009), with the restarts of O'Donoghue and Candès (2015)."""

from collections.abc import Iterator

from mapreg._solvers.subproblem.base import Subproblem
from mapreg._typing import Array


def fista(subproblem: Subproblem) -> Iterator[tuple[Array, Array]]:
    """Yield each iterate with its gradient, for one product each; the step size finds itself."""
    units = subproblem.scale**2
    # A coefficient with no curvature has no gradient either: any step takes it to its mean.
    units[units == 0] = 1e30
    theta = ahead = subproblem.centre
    gradient = gradient_ahead = subproblem.gradient
    lipschitz, age = 1.0, 0
    while True:
        lengths = units / lipschitz
        trial = subproblem.penalty.proximal(ahead + lengths * gradient_ahead, lengths)
        trial_gradient, move = subproblem.gradient_at(trial), trial - ahead
        scaled_move = move / units
        curvature, length = (gradient_ahead - trial_gradient) @ move, scaled_move @ move
        if curvature > lipschitz * length > 0 and lipschitz < 1e20:
            lipschitz = max(1.2 * curvature / length, 1.5 * lipschitz)
            continue
        advance = trial - theta
        age = age + 1 if scaled_move @ advance >= 0 else 0  # restart when momentum opposes
        momentum = max(age - 1, 0) / (age + 2)
        ahead = trial + momentum * advance
        gradient_ahead = trial_gradient + momentum * (trial_gradient - gradient)
        theta, gradient, lipschitz = trial, trial_gradient, 0.95 * lipschitz
        yield theta, gradient
