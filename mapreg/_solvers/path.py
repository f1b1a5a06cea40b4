"""Modes under a series of penalties with L1 terms or bounds, by prediction and correction.

Each mode is extrapolated from the last ones, and corrected by proximal Newton steps (Park and
Hastie 2007). Where those end in doubt, the full ascent takes over.
"""

import numpy as np

from mapreg._objective.log_likelihood import LogLikelihood, Point
from mapreg._priors.penalty import Penalty
from mapreg._solvers.active_newton import ActiveNewton
from mapreg._threads import heed_failures
from mapreg._typing import Array

MAX_STEPS = 20  # of one correction


class PathFollower:
    """Remembers the modes so far, and the work that found them."""

    def __init__(self, log_likelihood: LogLikelihood, tol: float) -> None:
        self.whole = log_likelihood
        self.tol = tol
        self.modes: list[Array] = []

    def restart(self, point: Point) -> None:
        """Go on from a mode that was found in another way."""
        self.modes = [*self.modes[-2:], point.theta]
        self.newton = ActiveNewton(self.whole, self.tol, on_path=True)
        self.gradients = [point.gradient] * 2

    def advance(self, penalty: Penalty) -> tuple[Array, int] | None:
        """The mode under the next penalty and its Newton steps; None if it needs a full ascent."""
        # Like the strong rule (Tibshirani et al. 2012), a forecast renews the set before it fails.
        gradient = 2 * self.gradients[1] - self.gradients[0]
        theta = self.modes[-1] if self.newton.solves_outright else self._predicted(penalty)
        steps = self.newton.steps(penalty, theta, gradient)
        for count, step in zip(range(1, MAX_STEPS + 1), steps, strict=False):
            heed_failures()
            if step.left < np.inf:
                self.modes = [*self.modes[-2:], step.point.theta]
                self.gradients = [self.gradients[1], step.point.gradient]
                return step.point.theta, count
        return None

    def _predicted(self, penalty: Penalty) -> Array:
        """Extrapolate the last three modes by a parabola. An L1 coefficient stops at its mean."""
        *earlier, last = self.modes
        if len(earlier) < 2:
            return penalty.clip(last)
        change = last - earlier[1]
        before = earlier[1] - earlier[0]
        growth = change - before
        if abs(growth).sum() > abs(change).sum():  # the grid is uneven, or the path turns
            return penalty.clip(last)
        guess = last + change + growth * (change * before * penalty.away(earlier[0]) != 0)
        crossed = penalty.away(guess) * penalty.away(last) <= 0
        return penalty.clip(np.where(crossed & (penalty.l1 > 0), penalty.mean, guess))
