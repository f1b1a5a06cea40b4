"""A quadratic model of a working set, kept from step to step and from penalty to penalty.

BFGS updates keep its Hessian near the truth (Lee, Sun and Saunders 2014). That is formed again once
slow steps have cost as much as forming it does.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mapreg._linalg.conjugate_gradients import ROUNDING
from mapreg._linalg.descent import FUTILE, nearest_to_entering
from mapreg._linalg.hessian import Hessian, Search
from mapreg._objective.log_likelihood import LogLikelihood, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.shortcuts import (
    hessian_life,
    may_descend,
    rounds_hessian,
    working_coefficients,
)
from mapreg._priors.penalty import Penalty
from mapreg._solvers.convergence import overshoots
from mapreg._solvers.subproblem import Direction
from mapreg._solvers.subproblem.active_set import SMALL_PIVOT
from mapreg._solvers.subproblem.iterative import unseen_valley
from mapreg._solvers.working_set import WorkingSet, columns_with
from mapreg._typing import Array

ROUGH_PIVOT = 3e-5  # the least that a Hessian in single precision can be trusted with
HELD_BACK = (
    0.3  # a new set is first solved at this share of the L1 weights that it would suffice for
)


@dataclass
class Ways:
    """How the models of one ascent are made. Each shortcut is given up once it is found wanting."""

    on_path: bool
    descends: bool = True  # on sparse columns, and without a factor
    rounds: bool = True  # its Hessians to single precision


class KeptModel:
    """The coefficients in a `mask`, their columns, and the last search on their Hessian."""

    def __init__(self, whole: LogLikelihood, penalty: Penalty, mask: Array, ways: Ways) -> None:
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
        self.ways = ways
        self.holds_back = 1.0  # the factor on the next direction's L1 weights
        self.overshot = False

    @classmethod
    def of(
        cls, whole: LogLikelihood, penalty: Penalty, theta: Array, gradient: Array, ways: Ways
    ) -> Self | None:
        """The active coefficients and those nearest to entering, unless they are too many."""
        mask = (theta != 0) | ~penalty.inactive(theta)
        if penalty.off_centre:
            mask |= penalty.mean != 0
        n_active = int(np.count_nonzero(mask))
        descends = ways.descends and may_descend(whole.size)
        count, least = working_coefficients(
            whole.size, whole.quadratic, n_active, ways.on_path, descends
        )
        if count >= len(theta) or penalty.smooth:
            return cls(whole, penalty, np.ones(len(theta), dtype=bool), ways)
        if (room := count - n_active) <= 0:
            return None
        near, violations = nearest_to_entering(theta, gradient, penalty, mask.view(np.uint8), least)
        if not ways.on_path:  # the fewer are still to enter, the fewer will follow them
            room = min(room, 2 * int(np.count_nonzero(violations > 0)) + 16 + n_active // 8)
        left_out = 0.0
        if len(near) > room:
            ranks = violations.argpartition(-room - 1)
            near, left_out = near[ranks[-room:]], violations[ranks[-room - 1]]
        mask[near] = True
        if not mask.any():
            return None
        model = cls(whole, penalty, mask, ways)
        if penalty.has_l1 and not penalty.bounded:
            model.holds_back = max(HELD_BACK * (1 + left_out), 1)
        return model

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

    def aged(self, change: float, length: float, slow: bool) -> None:
        """Count a step of this length, along a line that changes the scores by so much."""
        self.drift += length * change
        self.n_slow += slow
        self.stale = length < 1 or self.n_slow >= self.life or not self.search.exact
        self.overshot = overshoots(length, change)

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
        factor, self.holds_back = self.holds_back, 1.0
        target, gain, left = self.search.maximise(
            theta,
            gradient,
            replace(penalty, l1=factor * penalty.l1) if factor > 1 else penalty,
            ridge,
            rounding,
            goal,
            forcing,
        )
        if factor > 1:  # few columns would overfit at the true weights, and that is dear to undo
            gain += (factor - 1) * penalty.norm_growth(theta, target)
            left = max(left, gain)
        lacks_digits = self.is_rough and not self.least_pivot > ROUGH_PIVOT
        if lacks_digits:
            self.ways.rounds, self.stale = False, True
        if lacks_digits or (factor > 1 and not gain > goal):
            return self.direction(point, goal, forcing)
        if places is not None:
            target, found = point.theta.copy(), target
            target[places] = found
        return Direction(target, max(gain, 0.0), left)

    def _renew(self, point: Point) -> None:
        whole, part, *_ = self.working
        if self.overshot:
            damped = part.likelihood.damped_curvature
            hessian = part.hessian_by(damped, point, whole.plan, self.unidentified)
        else:
            hessian = part.hessian(point, whole.plan, self.unidentified)
        if self.places is not None:
            hessian = hessian.restricted(self.places)
        hessian = hessian.plus(self.penalty.coupling)
        rough = hessian.rough_search() if self.rounds and self.ways.rounds else None
        self.is_rough = rough is not None
        search = rough or hessian.search(self.ways.descends and not self.penalty.smooth)
        self.adopt(hessian, search, np.inf if self.overshot else 0.0)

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
