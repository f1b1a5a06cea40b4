"""A quadratic model of a working set, kept from step to step and from penalty to penalty.

BFGS updates keep its Hessian near the truth (Lee, Sun and Saunders 2014). That is formed again once
slow steps have cost as much as forming it does.
"""

from typing import Self

import numpy as np

from mapreg._linalg.conjugate_gradients import ROUNDING
from mapreg._linalg.descent import FUTILE, nearest_to_entering
from mapreg._linalg.hessian import Hessian, Search
from mapreg._objective.log_likelihood import LogLikelihood, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.shortcuts import hessian_life, rounds_hessian, working_coefficients
from mapreg._priors.penalty import Penalty
from mapreg._solvers.subproblem import Direction
from mapreg._solvers.subproblem.active_set import SMALL_PIVOT
from mapreg._solvers.subproblem.iterative import unseen_valley
from mapreg._solvers.working_set import WorkingSet, columns_with
from mapreg._typing import Array

ROUGH_PIVOT = 3e-5  # the least that a Hessian in single precision can be trusted with


class KeptModel:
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
        self.rounds = not whole.quadratic and rounds_hessian(part.size, len(places))
        self.life = hessian_life(part.size, len(places))
        self.stale = True
        self.is_rough = False  # whether the Hessian is in single precision
        self.needs_digits = False  # whether one such was found wanting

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
        if not on_path:  # the fewer are still to enter, the fewer will follow them
            room = min(room, 2 * int(np.count_nonzero(violations > 0)) + 16 + n_active // 8)
        mask[near if len(near) <= room else near[violations.argpartition(-room)[-room:]]] = True
        return cls(whole, penalty, mask) if mask.any() else None

    def suffices(self, penalty: Penalty, theta: Array, gradient: Array) -> bool:
        """Whether the other coefficients meet the KKT conditions."""
        return not len(nearest_to_entering(theta, gradient, penalty, self.mask, FUTILE)[0])

    def posed(self, penalty: Penalty, start: Point | Array) -> tuple[LogPosterior, Point]:
        """The objective of these columns, and the whole's `start` as a point of it."""
        whole, part, _, places = self.working
        if part is not whole:
            penalty = penalty.restricted(places)
        self.penalty = penalty if self.places is None else penalty.restricted(self.places)
        self.last: tuple[Array, Array] | None = None  # the coefficients and gradient
        point = self.working.narrowed(start) if isinstance(start, Point) else part.at(start[places])
        return LogPosterior(part, penalty), point

    def adopt(self, hessian: Hessian, search: Search, drift: float = 0.0) -> None:
        self.hessian, self.search = hessian, search
        self.drift = drift  # the change of score since the Hessian was made
        self.n_slow = 0
        self.stale = False

    def aged(self, change: float, slow: bool, cut: bool) -> None:
        """Count a step that changed the scores by this much."""
        self.drift += change
        self.n_slow += slow
        self.stale = cut or self.n_slow >= self.life

    def direction(self, point: Point, goal: float, forcing: float) -> Direction:
        """The model's maximum, to within `goal` or the share `forcing` of its increase."""
        places, penalty, part = self.places, self.penalty, self.working.part
        theta, gradient = point.theta, point.gradient
        if places is not None:
            theta, gradient = theta[places], gradient[places]
        if self.stale:
            self._renew(point)
        elif self.last and self.search.exact and not part.quadratic:
            step, fall = theta - self.last[0], self.last[1] - gradient
            self.search.update(
                step, fall + penalty.coupling.times(step) if penalty.coupling else fall
            )
        self.last = theta, gradient
        if not penalty.only_l1:
            gradient = gradient + penalty.gradient(theta)
        ridge, rounding = penalty.hessian(theta), ROUNDING * part.null.loss
        target, gain, left = self.search.maximise(
            theta, gradient, penalty, ridge, rounding, goal, forcing
        )
        if self.is_rough and not self.least_pivot > ROUGH_PIVOT:
            self.needs_digits = self.stale = True
            return self.direction(point, goal, forcing)
        if places is not None:
            target, found = point.theta.copy(), target
            target[places] = found
        return Direction(target, max(gain, 0.0), left)

    def _renew(self, point: Point) -> None:
        whole, part, *_ = self.working
        hessian = part.hessian(point, whole.plan, self.unidentified)
        if self.places is not None:
            hessian = hessian.restricted(self.places)
        hessian = hessian.plus(self.penalty.coupling)
        search = hessian.rough_search() if self.rounds and not self.needs_digits else None
        self.is_rough = search is not None
        self.adopt(hessian, search or hessian.search(may_descend=not self.penalty.smooth))

    @property
    def least_pivot(self) -> float:
        """That of the last search's factor; descent has none."""
        return self.search.least_pivot if self.search.exact else 1.0

    def is_sound(self, point: Point) -> bool:
        """Whether the last search kept enough digits to be believed."""
        if self.search.exact:
            return self.least_pivot >= SMALL_PIVOT
        null_loss, ridge = self.working.part.null.loss, self.penalty.hessian(point.theta)
        return not unseen_valley(self.hessian, self.penalty, point.theta, null_loss, ridge)
