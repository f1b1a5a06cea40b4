"""Modes under a series of penalties with L1 terms or bounds, by prediction and correction.

Each mode is extrapolated from the last ones, and corrected by proximal Newton steps (Park and
Hastie 2007). The working set, its Hessian and that one's factor pass from mode to mode, and are
renewed only when a coefficient outside wants to enter or the steps converge slowly. Where that does
not settle at once, the full ascent takes over.
"""

from typing import Self

import numpy as np

from mapreg._objective.log_likelihood import LogLikelihood, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.shortcuts import path_columns, path_renews
from mapreg._priors.penalty import Penalty
from mapreg._solvers.driver import Settings
from mapreg._solvers.subproblem.active_set import FUTILE, SMALL_PIVOT, ActiveSet
from mapreg._solvers.working_set import WorkingSet, columns_with
from mapreg._typing import Array

MAX_STEPS = 20  # of one correction
SLOW = 0.02  # the Hessian is renewed when decrement / last decrement exceeds this
DEEPEST = 1e4  # `saturated_start` lowers the L1 weights by at most this factor


class PathFollower:
    """Remembers the modes so far, and the work that found them."""

    def __init__(self, log_likelihood: LogLikelihood, tol: float) -> None:
        self.whole = log_likelihood
        self.tol = tol
        self.modes: list[Array] = []
        self.corrector: _Corrector | None = None

    def restart(self, point: Point) -> None:
        """Go on from a mode that was found in another way."""
        self.modes = [*self.modes[-2:], point.theta]
        self.corrector = None
        self.gradients = [point.gradient] * 2

    def advance(self, penalty: Penalty) -> tuple[Array, int] | None:
        """The mode under the next penalty and its Newton steps; None if it needs a full ascent."""
        whole = self.whole
        theta = self.modes[-1]
        gradient = self.gradients[1]
        if not whole.quadratic:
            theta, gradient = self._predicted(penalty), 2 * gradient - self.gradients[0]
            # Like the strong rule (Tibshirani et al. 2012), this renews the set before it fails.
            if self.corrector and not self.corrector.suffices(penalty, theta, gradient):
                self.corrector = None
        n_steps = 0
        for _ in range(MAX_STEPS):
            self.corrector = self.corrector or _Corrector.of(whole, penalty, theta, gradient)
            if not (self.corrector and (found := self.corrector.climb(penalty, theta, self.tol))):
                return None
            point, steps = found
            n_steps += steps
            theta, gradient = point.theta, point.gradient
            if self.corrector.suffices(penalty, theta, gradient):
                self.modes = [*self.modes[-2:], theta]
                self.gradients = [self.gradients[1], gradient]
                return theta, n_steps
            self.corrector = None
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


class _Corrector:
    """Newton's method on the `chosen` coefficients. It keeps its factor from mode to mode."""

    def __init__(self, whole: LogLikelihood, penalty: Penalty, chosen: Array, theta: Array) -> None:
        columns = columns_with(whole.layout, chosen | (theta != 0))
        self.whole = whole
        self.part = whole if columns.all() else whole.of_columns(columns.nonzero()[0])
        self.working = WorkingSet.of(whole, self.part, columns)
        # Where the chosen coefficients lie in the whole, and in the part.
        self.index = chosen.nonzero()[0]
        self.places = chosen[self.working.places].nonzero()[0]
        unidentified = LogPosterior(whole, penalty).unidentified
        self.unidentified = None if unidentified is None else unidentified[columns]
        self.renews = not whole.quadratic and path_renews(self.part.size, len(self.index))
        self.plan = whole.plan
        self.search: ActiveSet | None = None
        self.point: Point | None = None

    @classmethod
    def of(
        cls, whole: LogLikelihood, penalty: Penalty, theta: Array, gradient: Array
    ) -> Self | None:
        """The active coefficients and those nearest to entering, unless they are too many."""
        inactive = penalty.inactive(theta)
        n_active = len(theta) - int(np.count_nonzero(inactive))
        if not (count := path_columns(whole.size, whole.quadratic, n_active)):
            return None
        chosen = np.ones(len(theta), dtype=bool)
        if count < len(theta):
            violation = penalty.violations(theta, gradient + penalty.gradient(theta))
            chosen[np.where(inactive, violation, np.inf).argpartition(-count)[:-count]] = False
        return cls(whole, penalty, chosen, theta)

    def suffices(self, penalty: Penalty, theta: Array, gradient: Array) -> bool:
        """Whether the other coefficients meet the KKT conditions."""
        if len(self.index) == len(theta):
            return True
        if not penalty.only_l1:
            gradient = gradient + penalty.gradient(theta)
        outside = penalty.excess(theta, gradient) > FUTILE * penalty.l1
        outside[self.index] = False
        return not np.count_nonzero(outside)

    def climb(self, penalty: Penalty, theta: Array, tol: float) -> tuple[Point, int] | None:
        """The maximum over these coefficients from a start nearby, and the steps that it took."""
        part = self.part
        places = self.places
        narrow = theta[self.working.places]
        restricted = penalty.restricted(self.index) if len(self.index) < len(theta) else penalty
        objective = LogPosterior(part, restricted)
        point = self.point
        if point is None or point.theta.tobytes() != narrow.tobytes():
            point = part.at(narrow)
        spare_rows = self.whole.size.n_rows - int(np.count_nonzero(narrow))
        batch = max(min(len(places), spare_rows // 4), 1)
        value = -np.inf
        last = 0.0
        renew = self.renews
        for n_steps in range(1, MAX_STEPS + 1):
            here = point.theta[places]
            before = value
            value = point.value + restricted.value(here)
            if not value >= before - objective.rounding(value):
                return None
            search = self._search(point, restricted, renew)
            gradient = point.gradient[places]
            if not restricted.only_l1:
                gradient += restricted.gradient(here)
            narrow = point.theta.copy()
            found = search.on_last_face(restricted, here, gradient) if last else None
            found = found or search.maximum(restricted, here, gradient, batch, face_first=True)
            narrow[places], decrement, finished = found
            if not finished or search.factor.least_pivot < SMALL_PIVOT:
                return None
            self.point = point = part.at(narrow)
            # The increase still to come is about decrement * rate; 3 is a safety margin.
            rate = 0.0 if part.quadratic else decrement / last if last else 1.0
            if decrement * min(3 * rate, 1) <= tol * objective.loss_scale(value):
                return self.working.extended(point, theta), n_steps
            renew = last > 0 and rate > SLOW
            last = 0.0 if renew else decrement
        return None

    def _search(self, point: Point, penalty: Penalty, renew: bool) -> ActiveSet:
        """The last active-set search, or a new one if the Hessian or the ridge has changed."""
        part = self.part
        search = self.search
        if renew or search is None:
            hessian = part.hessian(point, self.plan, self.unidentified)
            if len(self.places) < len(point.theta):
                hessian = hessian.restricted(self.places)
        elif penalty.only_l1 or penalty.precision is search.ridge:
            return search
        else:
            hessian = search.hessian
        self.search = ActiveSet(hessian, penalty.precision, part.null.loss)
        return self.search


def saturated_start(objective: LogPosterior, settings: Settings) -> Array | None:
    """The end of a path, if the prior is so weak that nearly a column for each row will enter.

    There every column that enters pushes another out, and a cold ascent would do so many times.
    """
    log_likelihood, penalty = objective
    if not (penalty.has_l1 and penalty.only_l1 and objective.plan(penalty.mean).starts_on_path):
        return None
    point = log_likelihood.at(penalty.zeros)
    top = float((abs(point.gradient) / np.where(penalty.l1, penalty.l1, np.inf)).max())
    if not top > log_likelihood.size.n_rows / 4:  # where the two ways were measured to cost alike
        return None
    follower = PathFollower(log_likelihood, settings.tol)
    depth = min(top, DEEPEST)
    follower.restart(point)
    for strength in np.geomspace(top, top / depth, 2 + int(1.5 * np.log(depth)))[1:]:
        if follower.advance(penalty.times(strength)) is None:
            break
    return follower.modes[-1]
