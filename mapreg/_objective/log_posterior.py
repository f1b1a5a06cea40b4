"""The function that is climbed."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mapreg._linalg.hessian import Hessian
from mapreg._objective.log_likelihood import LogLikelihood, Point, RowRule
from mapreg._planner.costs import Size
from mapreg._planner.plan import Plan
from mapreg._priors.penalty import Penalty
from mapreg._typing import Array


class LogPosterior(NamedTuple):
    """Log-likelihood plus log-prior, up to a constant, and times the dispersion if there is one."""

    log_likelihood: LogLikelihood
    penalty: Penalty

    @property
    def quadratic(self) -> bool:
        """Whether it is a quadratic, but for L1 terms and bounds."""
        return self.log_likelihood.quadratic and not self.penalty.curved

    @property
    def unidentified(self) -> Array | None:
        """Under a softmax, the columns whose coefficients could all move together."""
        layout = self.log_likelihood.layout
        if not layout.shift_invariant:
            return None
        return np.asarray(layout.table(self.penalty.unconstrained).all(axis=0))

    @property
    def size(self) -> Size:
        """The data's size, with the number of coefficients that a joint prior couples."""
        size, coupling = self.log_likelihood.size, self.penalty.coupling
        if coupling is None:
            return size
        return size._replace(n_tied=coupling.n_spread if size.by_levels else len(coupling.tied))

    def to_raw(self, theta: Array) -> Array:
        """A row for each score: the intercept if there is one, then the coefficients."""
        raw = self.log_likelihood.origin.to_raw(theta)
        if (unidentified := self.unidentified) is not None:
            raw[:, unidentified] -= raw[:, unidentified].mean(axis=0)
        return raw

    def value(self, point: Point) -> float:
        return point.value + self.penalty.value(point.theta)

    def gradient(self, point: Point) -> Array:
        """The gradient without the L1 terms."""
        if self.penalty.only_l1:
            return point.gradient
        gradient: Array = point.gradient + self.penalty.gradient(point.theta)
        return gradient

    def plan(self, theta: Array, rough: bool = False) -> Plan:
        """The plan for an ascent from here."""
        log_likelihood, penalty = self
        if penalty.smooth:
            ridge = bool(4 * np.count_nonzero(penalty.flat) <= log_likelihood.size.n_rows)
            return Plan.of(self.size, log_likelihood.quadratic, ridge=ridge, rough=rough)
        n_active = len(theta) - int(np.count_nonzero(penalty.inactive(theta)))
        plan = Plan.of(self.size, log_likelihood.quadratic, False, n_active=n_active)
        return plan if penalty.separable else replace(plan, working_set=0)

    def hessian(self, point: Point, plan: Plan, rule: RowRule | None = None) -> Hessian:
        """Minus the Hessian; the solver adds the `ridge`. A `rule` replaces the rows' curvature."""
        log_likelihood = self.log_likelihood
        make = partial(log_likelihood.hessian_by, rule) if rule else log_likelihood.hessian
        return make(point, plan, self.unidentified).plus(self.penalty.coupling)

    def loss_scale(self, value: float) -> float:
        """What `tol` is a share of: the null model's loss, or less if the fit leaves under 1%."""
        loss = self.log_likelihood.loss(value)
        null = self.log_likelihood.null
        return min(max(loss, min(100 * loss, null.loss), 1e-6 * null.loss), null.ceiling)

    def rounding(self, value: float) -> float:
        """A change of this value that may be only rounding."""
        log_likelihood = self.log_likelihood
        return 1e-14 * (log_likelihood.null.loss + abs(value)) + log_likelihood.value_error
