"""Proximal Newton steps by the compiled searches, on the coefficients that are active or nearly so.

    repeat:
        maximise the `KeptModel` of a working set, and search the line to there
        while the set grows, and at the end: choose it anew if a coefficient outside would enter

These steps serve a problem that is well conditioned and has a mode. At any doubt they end without a
verdict, and `proximal_newton` takes over.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mapreg._linalg.hessian import Hessian
from mapreg._objective.log_likelihood import LogLikelihood, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.shortcuts import ends_exactly, summarises_for_one_fit
from mapreg._priors.penalty import Penalty
from mapreg._solvers.convergence import FRESH, SAME, may_diverge
from mapreg._solvers.driver import TRUSTED_CHANGE, Step
from mapreg._solvers.kept_model import KeptModel, Ways
from mapreg._solvers.line_search import line_search
from mapreg._solvers.subproblem.active_set import SMALL_PIVOT
from mapreg._typing import Array

MAX_STEPS = 60  # under one penalty
SLOW = 0.02  # a step is slow if its increase over the last one exceeds this
FORCING = 1e-2  # the share of its increase that an early step may leave
CREEPING = 3  # steps of descent that fail to halve the increase
FADED = 3.0  # the scores' change, past which an old Hessian may hide that a curvature has faded
FLAT = 1e-3  # an increase, over the loss, that is too little for a long step if there is a mode


class Aim(NamedTuple):
    """Where the steps under one penalty are to end."""

    decides: bool  # whether with a verdict, or only near enough for one careful step to give it
    still: float  # the scores' next change, at which the coefficients have settled
    endless: bool  # whether there may be no mode


class ActiveNewton:
    """Climbs one log-likelihood under concave penalties, which are separable or else smooth."""

    def __init__(self, whole: LogLikelihood, tol: float, on_path: bool = False) -> None:
        self.whole = whole.summarised() if on_path or summarises_for_one_fit(whole.size) else whole
        self.tol = tol
        self.ways = Ways(on_path)
        self.creeps = False  # whether descent has been seen to
        self.model: KeptModel | None = None

    def start_with(self, penalty: Penalty, hessian: Hessian) -> None:
        """Begin with all the coefficients, and this estimate of their Hessian."""
        every = np.ones(self.whole.layout.size, dtype=bool)
        self.model = KeptModel(self.whole, penalty, every, self.ways)
        self.model.adopt(hessian, hessian.search(may_descend=False), FADED)

    @property
    def solves_outright(self) -> bool:
        """Whether one search finds the mode from any start, so that a forecast is no help."""
        model = self.model
        return bool(self.whole.quadratic and model and not model.stale and model.search.exact)

    def steps(self, penalty: Penalty, start: Point | Array, gradient: Array) -> Iterator[Step]:
        """Climb from `start`. The log-likelihood's `gradient` there need only be a forecast."""
        aim = self._aim(penalty)
        theta = start.theta if isinstance(start, Point) else start
        on_path = self.ways.on_path
        if on_path and self.whole.size.sparse and self.ways.descends != self._may_descend(theta):
            self.ways.descends, self.model = not self.ways.descends, None
        growing, n_creeping = self._admit(penalty, theta, gradient), 0
        point, forcing = None, 0.0 if on_path else FORCING
        for _ in range(MAX_STEPS):
            if (model := self.model) is None:
                return
            if point is None:
                objective, point = model.posed(penalty, start)
                value, last = objective.value(point), 0.0
            scale = objective.loss_scale(value)
            target, gain, left, *_ = model.direction(point, self.tol * scale / 10, forcing)
            if not (gain < np.inf and (aim.decides or model.least_pivot > SMALL_PIVOT)):
                return
            rate = 0.0 if objective.quadratic else min(gain / last, 1) if last else 1.0
            # The next increase over this one, with a margin: an old Hessian's next may be slower.
            left += gain * min(max(3 * rate, min(model.drift, 1) ** 2 / 10), 1)

            line = objective.log_likelihood.line(point, target)
            change = line.score_change
            if aim.endless and change > TRUSTED_CHANGE and gain < FLAT * scale:
                return
            if (found := line_search(objective, line, value, gain)) is None:
                return
            point, value, length = found
            del line, found  # each holds vectors as long as X
            settled = change <= TRUSTED_CHANGE and change * rate**0.5 <= aim.still
            settled &= left <= self.tol * objective.loss_scale(value) or not aim.decides
            if settled and aim.decides and model.drift > FADED:
                settled, model.stale = False, True
            elif not self.whole.quadratic:
                model.aged(change, length, slow=0 < SLOW * last < gain)
            n_creeping += CREEPING if left == np.inf else 0 < last < 2 * gain
            last = gain

            start = model.working.extended(point, theta)
            theta = start.theta
            inexact = not model.search.exact or model.least_pivot < SMALL_PIVOT
            creeps = n_creeping >= CREEPING and inexact
            if (growing or settled) and (growing := self._admit(penalty, theta, start)):
                point, n_creeping = None, 0
            elif not (model.search.exact or self._may_descend(theta, creeps)):
                self.ways.descends, self.model, point = False, None, None
                growing = self._admit(penalty, theta, start)
            elif creeps or left == np.inf:
                return
            elif settled:
                yield Step(start, value, left if aim.decides and model.is_sound(point) else np.inf)
                return
            else:
                forcing = 0.0 if objective.quadratic or not scale else min(forcing, gain / scale)
            yield Step(start, value)

    def _may_descend(self, theta: Array, creeps: bool = False) -> bool:
        """Whether to go on without a factor. Creeping is remembered."""
        self.creeps |= creeps
        return not ends_exactly(int(np.count_nonzero(theta)), self.ways.on_path, self.creeps)

    def _aim(self, penalty: Penalty) -> Aim:
        plan, still = self.whole.plan, self.tol**0.5
        if self.ways.on_path:
            return Aim(True, 100 * still, False)
        endless = may_diverge(LogPosterior(self.whole, penalty)) is not None
        # A smooth fit's statistics need the Hessian at the mode, so that may as well decide.
        if endless or penalty.smooth:
            return Aim(False, (FRESH if plan.keeps_hessian else SAME) / 3, endless)
        return Aim(True, still / 100 if plan.polish else 100 * still, False)

    def _admit(self, penalty: Penalty, theta: Array, at: Point | Array) -> bool:
        """Choose the set anew, unless all outside it meet the KKT conditions. Returns whether."""
        if self.model and self.model.is_whole:
            return False
        gradient = at.gradient if isinstance(at, Point) else at
        if not penalty.only_l1:
            gradient = gradient + penalty.gradient(theta)
        if self.model and self.model.suffices(penalty, theta, gradient):
            return False
        self.model = KeptModel.of(self.whole, penalty, theta, gradient, self.ways)
        return True
