"""Orthant-wise limited-memory BFGS (Andrew and Gao 2007), for L1 terms and bounds.

On one face it is nearly as quick as conjugate gradients, and it keeps its memory when the face
changes. That takes about half the products that FISTA does.
"""

from collections.abc import Callable, Iterator

import numpy as np

from mapreg._solvers.subproblem.base import Subproblem
from mapreg._typing import Array

MEMORY = 5  # pairs of a move and its change of gradient; ten save few more products
WHOLE = 0.55  # a move whose maximum lies beyond this share of it is taken whole, to reach zeros


def quasi_newton(subproblem: Subproblem) -> Iterator[tuple[Array, Array, Array]]:
    """Yield each iterate with its gradient and subgradient, for one product each."""
    penalty = subproblem.penalty
    units = subproblem.scale**2
    theta = subproblem.centre
    gradient = subproblem.gradient
    # A coefficient with no curvature has no gradient either: the prior alone places it.
    theta = np.where((units == 0) & (penalty.l1 > 0), penalty.zeros, theta)
    slope = penalty.subgradient(theta, gradient)
    pairs = np.zeros((2, 0, len(theta)))
    precondition = subproblem.preconditioner(units)
    while True:
        free = (slope != 0) | ~penalty.inactive(theta)
        low, high = penalty.face(theta, slope)
        target = theta + _two_loops(pairs * free, slope, precondition)
        np.minimum(np.maximum(target, low, out=target), high, out=target)
        move = target - theta
        change = subproblem.times(move)
        rise = float(slope @ move)
        curvature = float(move @ change)
        if rise > 0:
            length = 1.0 if rise > WHOLE * curvature else rise / curvature
            theta = target if length == 1 else penalty.clip(theta + length * move)
            gradient = gradient - length * change
            slope = penalty.subgradient(theta, gradient)
            pairs = np.concatenate([[[move], [change]], pairs[:, : MEMORY - 1]], axis=1)
            yield theta, gradient, slope
        elif pairs.size:  # the face cut off what the memory promised; the subgradient cannot fail
            pairs = pairs[:, :0]
        else:
            yield theta, gradient, 0 * slope
            return


def _two_loops(pairs: Array, slope: Array, precondition: Callable[[Array], Array]) -> Array:
    """The quasi-Newton step, from the newest pair first (Nocedal and Wright 2006, section 7.2)."""
    step = slope.copy()
    used = []
    size = 0.0
    for move, change in zip(*pairs, strict=True):
        if (curvature := float(move @ change)) > 0:
            size = size or curvature / (float(change @ precondition(change)) or curvature)
            weight = float(move @ step) / curvature
            step -= weight * change
            used.append((move, change, curvature, weight))
    step = precondition(step) * (size or 1.0)
    for move, change, curvature, weight in reversed(used):
        step += (weight - float(change @ step) / curvature) * move
    return step
