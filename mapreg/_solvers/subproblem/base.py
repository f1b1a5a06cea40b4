"""The log-posterior near a point: a quadratic, plus the L1 terms and the bounds as they are."""

from collections.abc import Callable
from math import sqrt
from typing import NamedTuple

import numpy as np

from mapreg._caching import cached_property
from mapreg._linalg.factors import inverse_root
from mapreg._linalg.hessian import Hessian, Preconditioner
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.plan import Inexactness, Plan
from mapreg._typing import Array

EXACT = 1e-6  # the share of its decrement that an exact solve may leave, through rounding
SLACK = 100  # a fit that calls itself converged must be short by at most SLACK * tol * loss


class Direction(NamedTuple):
    """The Newton direction, which leads to the subproblem's maximum or near it."""

    target: Array
    decrement: float  # the increase that the subproblem promises there
    left: float  # what more it may hold
    inexactness: Inexactness = Inexactness.NONE
    error: float = 1.0  # relative, in the step; at most
    preconditioner: Preconditioner | None = None  # one that may serve the next step


class Subproblem:
    """About a `point` where the objective has this `value`, and is wanted to within `tol`."""

    def __init__(
        self,
        objective: LogPosterior,
        point: Point,
        value: float,
        hessian: Hessian,
        plan: Plan,
        tol: float,
    ) -> None:
        self.objective = objective
        self.point = point
        self.value = value
        self.hessian = hessian
        self.plan = plan
        self.tol = tol
        self.penalty = objective.penalty
        self.null_loss = objective.log_likelihood.null.loss
        self.centre = point.theta
        self.gradient = objective.gradient(point)
        self.ridge = self.penalty.hessian(point.theta)
        if self.penalty.bounded and self.penalty.smooth:
            self.gradient = np.where(self.penalty.fixed, 0, self.gradient)

    def using(self, hessian: Hessian, plan: Plan) -> "Subproblem":
        return Subproblem(self.objective, self.point, self.value, hessian, plan, self.tol)

    @cached_property
    def scale(self) -> Array:
        """The units in which every coefficient has a curvature of one."""
        return inverse_root(self.hessian.diagonal + self.ridge)

    def preconditioner(self, units: Array) -> Callable[[Array], Array]:
        """Multiply by `units`, but solve for the coefficients that a joint prior couples."""
        if self.penalty.coupling is None:
            return units.__mul__
        tied = self.penalty.unconstrained.copy()  # the intercept moves with a walk's level
        tied[self.penalty.coupling.tied] = True
        solve = self.hessian.preconditioner(self.ridge).apply
        return lambda vector: np.where(tied, solve(vector * tied), vector * units)

    @cached_property
    def _distance(self) -> Array:
        return np.asarray(abs(self.centre - self.penalty.mean))

    def times(self, vector: Array) -> Array:
        return self.hessian.times_with(self.ridge, vector)

    def gradient_at(self, theta: Array) -> Array:
        """The gradient of the quadratic part."""
        gradient: Array = self.gradient - self.times(theta - self.centre)
        return gradient

    def increase(self, theta: Array, gradient: Array) -> float:
        """The rise from the centre to `theta`, where the quadratic part has this gradient."""
        l1 = self.penalty.l1 @ (abs(theta - self.penalty.mean) - self._distance)
        return float((self.gradient + gradient) @ (theta - self.centre) / 2 - l1)

    def optimality_residual(self, theta: Array, gradient: Array) -> float:
        """The squared norm of the scaled subgradient at `theta`: zero only at the maximum."""
        slope = self.penalty.subgradient(theta, gradient) * self.scale
        return float(slope @ slope)

    def magnitude(self, theta: Array) -> float:
        """The squared size of the numbers that are summed at `theta`, and so of their rounding."""
        return float(self.hessian.diagonal @ theta**2 + self.null_loss)

    def norm(self, vector: Array) -> float:
        """The norm of coefficients, each in its column's units."""
        return sqrt(np.einsum("j,j,j->", self.hessian.rough_diagonal, vector, vector))
