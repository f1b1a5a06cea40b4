"""Intervals from the profile of the log-posterior, which need not be symmetric or finite.

A spring pulls one coefficient towards a target while the ascent refits the rest. Wherever it
comes to rest is a point on the profile, and the spring's target is searched for the point at
which the log-posterior has dropped far enough. Unlike holding the coefficient fixed, this also
serves the intercept and a softmax's contrasts, which are not coordinates of the fit.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.linalg import pinvh
from scipy.optimize import brentq

from mapreg._fit.posterior_prior import gaussian
from mapreg._linalg.factors import inverse_root
from mapreg._objective.expansion import SumLogLikelihood, SumPoint
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._posterior.integrated import IntegratedMode
from mapreg._posterior.marginals import Marginals, t_quantile
from mapreg._reports.contrasts import Combinations
from mapreg._reports.intervals import SummaryRows, posterior_rows, two_tails
from mapreg._solvers import Settings, maximise
from mapreg._typing import Array

MAX_COEFFICIENTS = 300  # each end takes several fits
STIFFNESS = 100.0  # of the spring, against the posterior's own
RIGID = 1e6  # the same, of one that holds its combinations in place
LEVEL = 1e-3  # the drop, as a share of the one sought, under which a profile has not begun to fall

# From the spring's target, in widths: sqrt(2 * drop in log-posterior), and the combination's value.
Rest: TypeAlias = Callable[[float], tuple[float, float]]


class Profile:
    """The profiles of some combinations of a state's coefficients, given its rows."""

    def __init__(
        self, part: Marginals, X: Any, log_likelihood: LogLikelihood, rows: Combinations
    ) -> None:
        if part.separated and log_likelihood.likelihood.mixture:
            cause = log_likelihood.likelihood.if_unbounded
            raise ValueError(f"A mixture that has no mode has no profile either. {cause}")
        self.part = part
        self.rows = rows
        self.dispersion = part.state.dispersion
        self.weights = rows.weights  # of theta's entries, which a bound holds exactly
        moves, means = part.walk_levels
        on_raw = rows.weights @ (part.centring - part.axes @ moves.T @ means)
        self.profiled = np.ones(rows.weights.shape[0], dtype=bool)
        origin = log_likelihood.origin
        objective = part.objective(log_likelihood)
        start = origin.from_raw(part.state.raw)
        if part.state.integrated:  # its levels are no parameters, and keep their posterior rows
            integrated, point, penalty, places = IntegratedMode.of(part, X, log_likelihood)
            objective, start, self.dispersion = LogPosterior(integrated, penalty), point.theta, 1.0
            origin = integrated.fixed_origin
            self.profiled = ~np.delete(rows.weights.toarray(), places, axis=1).any(axis=1)
            self.weights, on_raw = rows.weights[:, places], on_raw[:, places]
        self.log_likelihood, self.penalty = objective
        mode = maximise(objective, start, Settings()).point
        self.theta = mode.theta
        self.peak = objective.value(mode)
        size = origin.layout.size
        self.estimate = (on_raw @ origin.moved(self.theta[:size])).clip(*rows.limits)
        # Row j turns a change of theta into the change of combination j.
        self.axes = np.pad(on_raw @ origin.jacobian().toarray(), ((0, 0), (0, len(start) - size)))

    def drop_at_zero(self) -> float:
        """Twice the fall of the log-posterior when all the combinations are held at zero."""
        free = sparse.csr_array(self.rows.weights @ sparse.diags_array(1.0 * ~self.part.fixed))
        covariance = self.part.solution.covariance.of_rows(sparse.csr_array(free @ self.part.axes))
        spring = RIGID * self.dispersion * self.axes.T @ pinvh(covariance) @ self.axes
        anchor = self.theta - np.linalg.lstsq(self.axes, self.estimate, rcond=None)[0]
        pull = gaussian(self.log_likelihood.origin, anchor, spring)
        pulled = SumLogLikelihood(self.log_likelihood, pull, self.log_likelihood.null)
        objective = LogPosterior(pulled, self.penalty)
        point = maximise(objective, self.theta, Settings()).point
        return 2 * max(self.peak - objective.value(point), 0) / self.dispersion

    def table(self, level: float) -> SummaryRows:
        """The profile intervals, with the p-values of the likelihood-ratio test."""
        if self.part.separated:
            start = self.log_likelihood.at(self.log_likelihood.start())
            hessian = self.log_likelihood.hessian(start, self.log_likelihood.plan)
            units = inverse_root(hessian.diagonal)
            widths = np.linalg.norm(self.axes * np.where(units > 0, units, 1), axis=1)
            errors, p_values, df = np.full((3, len(widths)), [[np.nan], [np.nan], [np.inf]])
            ends = self.rows.limits.copy()
        else:
            widths, lower, upper, p_values, df = posterior_rows(self.part, self.rows, level)
            errors = widths
            ends = np.where(self.profiled, self.rows.limits, [lower, upper])
        if self.part.state.integrated:  # the profile allows for the scales by itself
            df = np.where(self.profiled, np.inf, df)
        roots = np.full(len(widths), np.nan)
        for j in np.flatnonzero(self.profiled & (ends[0] < ends[1])).tolist():
            quantile = t_quantile(df[j], level)
            estimate = self.estimate[j]
            for side, width in enumerate([-widths[j], widths[j]]):
                if estimate == (bound := self.rows.limits[side, j]):
                    continue
                rest = self._spring(j, width, bound)
                ends[side, j] = self._end(rest, bound, abs(estimate / width), quantile)
                if self.rows.testable[j] and estimate * width <= 0:
                    roots[j] = self._root_at_zero(rest, estimate, abs(estimate / width))
        p_values = np.where(self.profiled, two_tails(roots, df), p_values)
        return SummaryRows(errors, ends[0], ends[1], p_values, df)

    def _end(self, rest: Rest, bound: float, reach: float, quantile: float) -> float:
        """The value at which sqrt(2 * drop) = `quantile`. Zero is `reach` widths from the mode."""
        near, far = 0.0, quantile
        while rest(far)[0] < quantile:
            root, value = rest(far)
            beyond = far > 20 + 2 * reach
            if value == bound or far > 1e12 or (self.part.separated and beyond and root**2 < LEVEL):
                return bound
            near, far = far, 2 * far
        return rest(brentq(lambda at: rest(at)[0] - quantile, near, far, rtol=1e-7))[1]

    @staticmethod
    def _root_at_zero(rest: Rest, estimate: float, reach: float) -> float:
        """The value of sqrt(2 * drop) where the combination is zero."""
        near, far = 0.0, reach
        while rest(far)[1] * estimate > 0:
            if far > 1e12:
                return np.inf
            near, far = far, 2 * far
        return rest(brentq(lambda at: rest(at)[1], near, far, rtol=1e-7) if far else 0.0)[0]

    def _spring(self, j: int, width: float, bound: float) -> Rest:
        """The profile on the side of `width`'s sign."""
        variance = self.dispersion
        axis = self.axes[j] / width
        solved = {0.0: self.theta}
        spring = STIFFNESS * variance * np.outer(axis, axis)

        @cache
        def rest(target: float) -> tuple[float, float]:
            """With the spring this many widths out: the root of the drop, and the coefficient."""
            if not target:
                return 0.0, self.estimate[j]
            anchor = self.theta + target * axis / (axis @ axis)
            pull = gaussian(self.log_likelihood.origin, anchor, spring)
            pulled = SumLogLikelihood(self.log_likelihood, pull, self.log_likelihood.null)
            objective = LogPosterior(pulled, self.penalty)
            starts = self._starts(solved, target, axis)
            ends = (maximise(objective, start, Settings()).point for start in starts)
            point = max(ends, key=objective.value)
            assert isinstance(point, SumPoint)
            drop = self.peak - point.inner.value - self.penalty.value(point.theta)
            solved[target] = point.theta
            value = self.estimate[j] + self.axes[j] @ (point.theta - self.theta)
            at_bound = (self.weights @ point.theta[: self.weights.shape[1]])[j] == bound
            return (2 * max(drop, 0) / variance) ** 0.5, bound if at_bound else value

        return rest

    def _starts(self, solved: dict[float, Array], target: float, axis: Array) -> list[Array]:
        """Starting points: one on the line through the two nearest points of the profile.

        Under separation the curvature has vanished, so an ascent from further off would stick.
        There the mode's own direction, in which the likelihood may rise for ever, is tried too.
        """
        near, *others = sorted(solved, key=lambda known: abs(known - target))[:2]
        slope = (solved[others[0]] - solved[near]) / (others[0] - near) if others else 0
        starts = [solved[near] + slope * (target - near)]
        if self.part.separated and (along := axis @ self.theta) > 0:
            starts.append(self.theta * (1 + target / along))
        return starts
