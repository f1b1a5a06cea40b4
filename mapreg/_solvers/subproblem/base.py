"""The local model of a log-posterior: a quadratic, plus the prior's kinks and bounds."""

from functools import cached_property
from math import sqrt
from typing import NamedTuple

import numpy as np

from mapreg._linalg.factors import inverse_root
from mapreg._linalg.hessian import Hessian
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._typing import Array


class Direction(NamedTuple):
    """The model's maximum, or near it."""

    target: Array
    gain: float  # what the model promises there
    left: float  # what more it may hold
    precise: bool = True
    error: float = 1.0  # relative, in the step; at most


class Subproblem:
    def __init__(self, objective: LogPosterior, point: Point, curvature: Hessian) -> None:
        self.objective, self.prior, self.curvature = objective, objective.prior, curvature
        self.centre, self.gradient = point.theta, objective.gradient(point)
        self.ridge = self.prior.curvature(point.theta)
        self.distance = abs(point.theta - self.prior.mean)  # from each kink

    @cached_property
    def scale(self) -> Array:
        """The units in which every coefficient has a curvature of one."""
        return inverse_root(self.curvature.diagonal + self.ridge)

    def times(self, vector: Array) -> Array:
        product: Array = self.curvature.times(vector) + self.ridge * vector
        return product

    def gradient_at(self, theta: Array) -> Array:
        """The gradient of the quadratic part."""
        gradient: Array = self.gradient - self.times(theta - self.centre)
        return gradient

    def gain(self, theta: Array, gradient: Array) -> float:
        """The rise from the centre to `theta`, where the quadratic part has this gradient."""
        kinks = self.prior.l1 @ (abs(theta - self.prior.mean) - self.distance)
        return float((self.gradient + gradient) @ (theta - self.centre) / 2 - kinks)

    def magnitude(self, theta: Array) -> float:
        """The squared size of the numbers that are summed at `theta`, and so of their rounding."""
        return float(self.curvature.diagonal @ theta**2 + self.objective.term.null_loss)

    def length(self, vector: Array) -> float:
        """The norm of coefficients, each in its column's units."""
        return sqrt((self.curvature.rough_diagonal * vector) @ vector)

    def true_ridge(self) -> Array:
        """The prior's curvature even where it is negative, by central differences."""
        nudge = 1e-5 * np.where(self.ridge > 0, inverse_root(self.ridge), 1)
        fall = self.prior.gradient(self.centre - nudge) - self.prior.gradient(self.centre + nudge)
        return np.asarray(fall / (2 * nudge))

    def optimality_residual(self, theta: Array, gradient: Array) -> float:
        """The squared, scaled slope that is open at `theta`: zero only at the maximum."""
        slope = self.prior.slope(theta, gradient) * self.scale
        return float(slope @ slope)
