"""Proximal Newton steps by the compiled searches, on the coefficients that are active or nearly so.

The working set, its Hessian and that one's factor pass from step to step, and along a path from
penalty to penalty. BFGS updates keep the Hessian near the truth (Lee, Sun and Saunders 2014). It is
formed again once slow steps have cost as much as that does, or a coefficient outside wants to enter.

These steps serve a problem that is well conditioned and has a mode. At any doubt they end without a
verdict, and `proximal_newton` takes over.
"""

from collections.abc import Iterator
from typing import Self

import numpy as np

from mapreg._linalg.conjugate_gradients import ROUNDING
from mapreg._linalg.descent import FUTILE, nearest_to_entering
from mapreg._linalg.faces import FaceSearch
from mapreg._linalg.hessian import Hessian, Search
from mapreg._objective.log_likelihood import LogLikelihood, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.shortcuts import (
    hessian_life,
    rounds_hessian,
    summarises_for_one_fit,
    working_coefficients,
)
from mapreg._priors.penalty import Penalty
from mapreg._solvers.convergence import FRESH, SAME, may_diverge
from mapreg._solvers.driver import TRUSTED_CHANGE, Step
from mapreg._solvers.line_search import line_search
from mapreg._solvers.subproblem.active_set import SMALL_PIVOT
from mapreg._solvers.subproblem.iterative import unseen_valley
from mapreg._solvers.working_set import WorkingSet, columns_with
from mapreg._typing import Array

MAX_STEPS = 60  # under one penalty
SLOW = 0.02  # a step is slow if gain / last gain exceeds this
FORCING = 1e-2  # the share of its gain that an early step may leave
ROUGH_PIVOT = 3e-5  # the least that a Hessian in single precision can be trusted with
# The scores' change since the Hessian was made, past which it may hide a curvature that has faded.
FADED = 3.0


class ActiveNewton:
    """Climbs one log-likelihood under concave penalties, which are separable or else smooth."""

    def __init__(self, whole: LogLikelihood, tol: float, on_path: bool = False) -> None:
        self.whole = whole.summarised() if on_path or summarises_for_one_fit(whole.size) else whole
        self.tol = tol
        self.on_path = on_path
        self.set: _Set | None = None
        self.rough = True  # until a Hessian turns out to need double precision

    def start_with(self, objective: LogPosterior, hessian: Hessian) -> None:
        """Begin with all the coefficients, and this estimate of their Hessian."""
        mask = np.ones(self.whole.layout.size, dtype=bool)
        self.set = _Set(self.whole, objective.penalty, mask)
        self.set.adopt(hessian, hessian.search(False), FADED)

    @property
    def solves_outright(self) -> bool:
        """Whether one search finds the mode from any start, so that a forecast is no help."""
        chosen = self.set
        return bool(self.whole.quadratic and chosen and not chosen.stale and chosen.search.exact)

    def steps(self, penalty: Penalty, start: Point | Array, gradient: Array) -> Iterator[Step]:
        """Climb from `start`. The log-likelihood's `gradient` there need only be a forecast."""
        whole, tol, plan = self.whole, self.tol, self.whole.plan
        theta = start.theta if isinstance(start, Point) else start
        # A smooth fit's statistics need the Hessian at the mode, so that may as well decide.
        endless = not self.on_path and may_diverge(LogPosterior(whole, penalty)) is not None
        decides = self.on_path or not (endless or penalty.smooth)
        # The scores' next change, at which the coefficients have settled.
        still = tol**0.5 * (0.01 if plan.polish and not self.on_path else 100)
        still = still if decides else FRESH / 3 if plan.keeps_hessian else SAME / 3
        growing = self._admit(penalty, theta, gradient)
        point, forcing = None, 0.0 if self.on_path else FORCING
        for _ in range(MAX_STEPS):
            if (chosen := self.set) is None:
                return
            if point is None:
                objective, point = chosen.posed(penalty, start)
                value, last = objective.value(point), 0.0
            goal = tol * objective.loss_scale(value)
            target, gain, left = chosen.maximum(objective, point, goal, forcing, self.rough)
            if chosen.rough and not chosen.least_pivot > ROUGH_PIVOT:
                self.rough, chosen.stale = False, True
                continue
            if not (left + gain < np.inf and (decides or chosen.least_pivot > SMALL_PIVOT)):
                return
            line = objective.log_likelihood.line(point, target)
            change = line.score_change
            if endless and change > TRUSTED_CHANGE and gain < 1e-3 * objective.loss_scale(value):
                return
            if (found := line_search(objective, line, value, gain)) is None:
                return
            point, value, length = found
            del line, found  # each holds vectors as long as X
            rate = 0.0 if objective.quadratic else min(gain / last, 1) if last else 1.0
            scale = objective.loss_scale(value)
            # The next gain over this one, with a margin; an old Hessian's next step may be slower.
            share = min(max(3 * rate, min(chosen.drift, 1) ** 2 / 10), 1)
            left = left + gain * share if decides else 0.0
            settled = left <= tol * scale and change * rate**0.5 <= still
            settled = settled and change <= TRUSTED_CHANGE
            if not whole.quadratic:
                chosen.aged(length * change, slow=SLOW * last < gain and last > 0, cut=length < 1)
                if settled and decides and chosen.drift > FADED + change:
                    settled, chosen.stale = False, True
            forcing = min(forcing, FORCING if growing else gain / scale) if scale else 0.0
            last = gain
            start = chosen.working.extended(point, theta)
            theta = start.theta
            if (growing or settled) and (growing := self._admit(penalty, theta, start)):
                point = None
            elif settled:
                sound = decides and chosen.is_sound(objective, point)
                yield Step(start, value, left if sound else np.inf)
                return
            elif whole.quadratic:
                forcing = 0.0
            yield Step(start, value)

    def _admit(self, penalty: Penalty, theta: Array, at: Point | Array) -> bool:
        """Choose the set anew, unless all outside it meet the KKT conditions. Returns whether."""
        chosen = self.set
        if chosen and chosen.is_whole:
            return False
        gradient = at.gradient if isinstance(at, Point) else at
        if not penalty.only_l1:
            gradient = gradient + penalty.gradient(theta)
        if chosen and not len(
            nearest_to_entering(theta, gradient, penalty, chosen.mask, FUTILE)[0]
        ):
            return False
        self.set = chosen = None  # its columns make room for the next
        self.set = _Set.of(self.whole, penalty, theta, gradient, self.on_path)
        return True


class _Set:
    """The coefficients in a `mask`, their columns, and the last search on their Hessian."""

    def __init__(self, whole: LogLikelihood, penalty: Penalty, mask: Array) -> None:
        columns = columns_with(whole.layout, mask)
        part = whole if columns.all() else whole.of_columns(columns.nonzero()[0])
        self.working = WorkingSet.of(whole, part, columns)
        # Under several scores, a column's coefficients need not all be chosen.
        places = mask[self.working.places].nonzero()[0]
        self.places = None if len(places) == len(self.working.places) else places
        self.mask = mask.view(np.uint8)
        self.is_whole = len(places) == len(mask)
        unidentified = LogPosterior(whole, penalty).unidentified
        self.unidentified = None if unidentified is None else unidentified[columns]
        self.may_round = not whole.quadratic and rounds_hessian(part.size, len(places))
        self.life = hessian_life(part.size, len(places))
        self.stale = True
        self.rough = False

    @classmethod
    def of(
        cls, whole: LogLikelihood, penalty: Penalty, theta: Array, gradient: Array, on_path: bool
    ) -> Self | None:
        """The active coefficients and those nearest to entering, unless they are too many."""
        mask = (theta != 0) | ~penalty.inactive(theta)
        if penalty.off_centre:
            mask |= penalty.mean != 0
        n_active = int(np.count_nonzero(mask))
        count, least = working_coefficients(whole.size, whole.quadratic, n_active, on_path)
        if count >= len(theta) or penalty.smooth:
            return cls(whole, penalty, np.ones(len(theta), dtype=bool))
        if (room := count - n_active) <= 0:
            return None
        near, violations = nearest_to_entering(theta, gradient, penalty, mask.view(np.uint8), least)
        mask[near if len(near) <= room else near[violations.argpartition(-room)[-room:]]] = True
        return cls(whole, penalty, mask) if mask.any() else None

    def posed(self, penalty: Penalty, start: Point | Array) -> tuple[LogPosterior, Point]:
        """The objective of these columns, and `start` as a point of it."""
        whole, part, _, places = self.working
        if part is not whole:
            penalty = penalty.restricted(places)
        self.penalty = penalty if self.places is None else penalty.restricted(self.places)
        self.last: tuple[Array, Array] | None = None
        if isinstance(start, Point):
            return LogPosterior(part, penalty), self.working.narrowed(start)
        return LogPosterior(part, penalty), part.at(start[places])

    def adopt(self, hessian: Hessian, search: Search, drift: float = 0.0) -> None:
        self.hessian, self.search, self.drift = hessian, search, drift
        self.stale, self.age = False, 0

    def aged(self, change: float, slow: bool, cut: bool) -> None:
        """Count a step that changed the scores by this much."""
        self.drift += change
        self.age += slow
        self.stale = cut or self.age >= self.life

    def maximum(
        self, objective: LogPosterior, point: Point, goal: float, forcing: float, rough: bool
    ) -> tuple[Array, float, float]:
        """The subproblem's maximum, its gain, and what may be left."""
        part, places, penalty = objective.log_likelihood, self.places, self.penalty
        theta, gradient = point.theta, point.gradient
        if places is not None:
            theta, gradient = theta[places], gradient[places]
        if self.stale:
            hessian = part.hessian(point, self.working.whole.plan, self.unidentified)
            hessian = (
                hessian.plus(penalty.coupling) if places is None else hessian.restricted(places)
            )
            search = hessian.rough_search() if rough and self.may_round else None
            self.rough = search is not None
            self.adopt(hessian, search or hessian.search(not penalty.smooth))
        elif self.last and isinstance(self.search, FaceSearch) and not part.quadratic:
            step, fall = theta - self.last[0], self.last[1] - gradient
            self.search.update(
                step, fall + penalty.coupling.times(step) if penalty.coupling else fall
            )
        self.last = theta, gradient
        if not penalty.only_l1:
            gradient = gradient + penalty.gradient(theta)
        rounding = ROUNDING * part.null.loss
        found, gain, left = self.search.maximise(
            theta, gradient, penalty, penalty.hessian(theta), rounding, goal / 10, forcing
        )
        if places is None:
            return found, max(gain, 0), left
        target = point.theta.copy()
        target[places] = found
        return target, max(gain, 0), left

    @property
    def least_pivot(self) -> float:
        """That of the last search's factor; descent has none."""
        return self.search.least_pivot if self.search.exact else 1.0

    def is_sound(self, objective: LogPosterior, point: Point) -> bool:
        """Whether the last search kept enough digits to be believed."""
        if self.search.exact:
            return self.search.least_pivot >= SMALL_PIVOT
        penalty, null_loss = self.penalty, objective.log_likelihood.null.loss
        return not unseen_valley(self.hessian, penalty, point.theta, null_loss, penalty.precision)
