"""The maximum of a subproblem with a group lasso (Bareilles, Iutzeler and Malick 2023).

Each round takes a proximal gradient step, by which groups enter and leave, and then a Newton step
on the coefficients that are active, where the penalty is smooth.
"""

from itertools import islice

import numpy as np

from mapreg._linalg.conjugate_gradients import conjugate_gradients
from mapreg._linalg.descent import FUTILE
from mapreg._linalg.factors import Cholesky, reciprocal
from mapreg._planner.costs import GRAM_COLUMNS, MAX_PRODUCTS
from mapreg._solvers.subproblem.base import Direction, Subproblem
from mapreg._typing import Array

MAX_ROUNDS = 300
FORCING = 1e-3  # the share of the tolerance, or of an inexact step's increase, that may be left


def by_groups(subproblem: Subproblem) -> Direction:
    search = _Search(subproblem)
    objective = subproblem.objective
    violations = search.violations()
    for _ in range(MAX_ROUNDS):
        search.proximal_step(violations)
        left = search.newton_step()
        violations = search.violations()
        waiting = float(violations.sum())
        loss = objective.loss_scale(subproblem.value + search.increase * objective.quadratic)
        if not waiting and left <= FORCING * subproblem.tol * loss:
            return Direction(search.theta, search.increase, left, error=1e-10)
        if left + waiting <= FORCING * search.increase and not objective.quadratic:
            break
        if search.idle > 2:  # rounding hides the rest
            break
    return Direction(search.theta, search.increase, left + waiting)


class _Search:
    """The coefficients so far, the quadratic's gradient there, and the increase to there."""

    def __init__(self, subproblem: Subproblem) -> None:
        assert subproblem.penalty.groups is not None
        self.subproblem = subproblem
        self.penalty = subproblem.penalty
        self.groups = subproblem.penalty.groups
        hessian = subproblem.hessian
        self.theta = subproblem.centre
        self.gradient = subproblem.gradient
        self.increase = 0.0
        self.known = np.arange(0)
        self.matrix = np.empty((0, 0))  # the Hessian of the `known` columns
        if subproblem.plan.factorises and len(self.theta) <= GRAM_COLUMNS + 1:
            self.known = np.arange(len(self.theta))
            self.matrix = hessian.matrix
        self.units = self.groups.least(subproblem.scale**2)
        self.length = 1.0
        self.idle = 0
        # A coefficient in no group enters on its own.
        alone = len(self.groups.weights) + np.arange(len(self.theta))
        self.members = np.where(self.groups.labels > 0, self.groups.labels, alone)

    def violations(self) -> Array:
        """About what each inactive coefficient would gain by entering."""
        penalty = self.penalty
        theta = self.theta
        slope = penalty.subgradient(theta, self.gradient) * penalty.inactive(theta)
        gains = slope**2 * self.units / 2
        rounding = (abs(slope) <= FUTILE * abs(self.gradient)) | (
            gains < 1e-28 * self.subproblem.null_loss
        )
        return np.where(rounding, 0, gains)

    def _take(self, theta: Array, change: Array) -> bool:
        """Move to `theta` if that is uphill. `change` is the Hessian times the move."""
        rise = float((theta - self.theta) @ (self.gradient - change / 2))
        rise -= self.penalty.norm_growth(self.theta, theta)
        if rise > 0:
            self.theta = theta
            self.gradient = self.gradient - change
            self.increase += rise
        self.idle = 0 if rise > 1e-16 * self.increase else self.idle + 1
        return rise > 0

    def proximal_step(self, violations: Array) -> None:
        """Only the worst violators may enter, so that the active set at most doubles."""
        gains = np.bincount(self.members, violations)
        moving = ~self.penalty.inactive(self.theta)
        count = max(4, int(np.count_nonzero(np.bincount(self.members, moving))))
        if len(gains) > count:
            gains[gains < np.partition(gains, -count)[-count]] = 0
        units = self.units * (moving | (gains > 0)[self.members])
        self.length = min(2 * self.length, 1)
        while True:
            steps = self.length * units
            theta = self.penalty.proximal(self.theta + steps * self.gradient, steps)
            move = theta - self.theta
            change = self.subproblem.times(move)
            curvature = move @ change
            allowed = move @ (move / np.where(steps > 0, steps, 1))
            if not curvature > 1.5 * allowed:
                break
            self.length *= min(allowed / curvature, 0.5)
        idle = self.idle
        if not self._take(theta, change):
            self.idle = idle

    def newton_step(self) -> float:
        """A group that would pass through zero stops there. Return what the step promised."""
        penalty = self.penalty
        groups = self.groups
        theta = self.theta
        face = np.flatnonzero(~penalty.inactive(theta))
        slope = penalty.subgradient(theta, self.gradient)
        step = np.zeros(len(theta))
        if not len(face):
            return 0.0
        step[face] = self._solve(face, slope[face])
        low, high = penalty.face(theta, slope)
        inward = -groups.sums(step * theta) * (groups.weights > 0)
        reach = groups.sums(theta**2) / np.where(inward > 0, inward, np.nan)
        length = 1.0
        first = float(np.nanmin(reach, initial=1))
        idle = self.idle
        promise = abs(float(slope @ step)) / 2
        for _ in range(30 if promise > 1e-16 * self.increase else 1):
            trial = np.where((reach <= length)[groups.labels], 0, theta + length * step).clip(
                low, high
            )
            self.idle = idle
            if self._take(trial, self.subproblem.times(trial - theta)):
                break
            length = max(first, length / 8) if first < length else length / 3
        return promise

    def _solve(self, face: Array, slope: Array) -> Array:
        subproblem = self.subproblem
        groups = self.groups.restricted(face)
        radial = groups.radial(self.theta[face])
        ridge = subproblem.ridge[face]
        ridge = ridge + groups.stiffness(self.theta[face])
        if len(face) <= 2 * GRAM_COLUMNS:
            matrix = self._matrix(face) - np.outer(radial, radial) * np.equal.outer(
                *[groups.labels] * 2
            )
            for damping in 1e-13 * len(face), 1e-9, 1e-5:  # the active groups may be dependent
                try:
                    return Cholesky(matrix, ridge, damping).solve(slope)
                except np.linalg.LinAlgError:
                    continue

        def whole(vector: Array) -> Array:
            return np.bincount(face, vector, len(self.theta))

        def times(vector: Array) -> Array:
            of_prior = ridge * vector - radial * groups.sums(radial * vector)[groups.labels]
            return np.asarray(subproblem.hessian.times(whole(vector))[face] + of_prior)

        inverse = reciprocal(subproblem.hessian.diagonal[face] + ridge)
        step = 0 * slope
        precondition = subproblem.preconditioner(whole(inverse))
        iterates = conjugate_gradients(times, lambda each: precondition(whole(each))[face], slope)
        for iterate in islice(iterates, MAX_PRODUCTS):
            step = iterate.step
            if iterate.share < FORCING**2:
                break
        return step

    def _matrix(self, face: Array) -> Array:
        if len(self.known) < len(self.theta) and not np.isin(face, self.known).all():
            self.known = np.union1d(face, [0])  # a design keeps its column of ones
            self.matrix = self.subproblem.hessian.restricted(self.known).matrix
        places = self.known.searchsorted(face)
        return np.asarray(self.matrix.take(places, axis=0).take(places, axis=1))
