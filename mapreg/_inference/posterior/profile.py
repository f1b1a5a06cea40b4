"""Intervals from the profile of the log-posterior, which need not be symmetric or finite.

A spring pulls one coefficient towards a target while the ascent refits the rest. Wherever it
comes to rest is a point on the profile, and the spring's target is searched for the point at
which the log-posterior has dropped far enough. Unlike holding the coefficient fixed, this also
serves the intercept and a softmax's contrasts, which are not coordinates of the fit.
"""

from functools import cache

import numpy as np
from scipy.optimize import brentq

from mapreg._inference.earlier import gaussian
from mapreg._inference.posterior.marginals import Marginals, t_quantile
from mapreg._linalg.factors import inverse_root
from mapreg._objective.expansion import SumLogLikelihood, SumPoint
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._solvers import Settings, maximise
from mapreg._typing import Array

MAX_COEFFICIENTS = 300  # each end takes several fits
STIFFNESS = 100.0  # of the spring, against the posterior's own
LEVEL = 1e-3  # the drop, as a share of the one sought, under which a profile has not begun to fall


class Profile:
    """The profiles of one record's coefficients, given the log-likelihood of its rows."""

    def __init__(self, part: Marginals, log_likelihood: LogLikelihood) -> None:
        record, origin = part.record, log_likelihood.origin
        self.part, self.log_likelihood, self.separated = part, log_likelihood, part.separated
        self.penalty = part.penalty.times(record["variance"])
        start = origin.from_raw(record["raw"])
        if abs(
            2 * log_likelihood.at(start).value + record["squares"]
        ) > 1e-6 * log_likelihood.null.loss + 1e-12 * abs(record["squares"]):
            raise ValueError(
                "method='profile' needs exactly the X, y and sample_weight that the model was "
                "fitted on, and these give another likelihood. It cannot serve a model that has "
                "also learned from other rows, by partial_fit or a posterior as its prior."
            )
        objective = LogPosterior(log_likelihood, self.penalty)
        top = maximise(objective, start, Settings()).point
        self.theta, self.peak = top.theta, objective.value(top)
        self.estimate = part.centred(origin.to_raw(top.theta))[0]
        # Row j turns a change of theta into the change of the user's coefficient j.
        self.axes = part.centred(origin._replace(level=0.0).to_raw(np.eye(len(start)))).T

    def interval(self, level: float) -> Array:
        """The lower ends and the upper ends."""
        if self.separated:
            units = inverse_root(
                self.log_likelihood.hessian(
                    self.log_likelihood.at(self.log_likelihood.start()), self.log_likelihood.plan
                ).diagonal
            )
            widths = np.linalg.norm(self.axes * np.where(units > 0, units, 1), axis=1)
        else:
            widths = self.part.std_error
        quantile = t_quantile(np.inf if self.separated else self.part.df, level)
        ends = [
            [self._end(j, side * width, quantile) for j, width in enumerate(widths)]
            for side in (-1, 1)
        ]
        return np.array(ends)

    def _end(self, j: int, width: float, quantile: float) -> float:
        """Where the signed root of twice the drop is `quantile`, on the side of `width`'s sign."""
        bound = float((self.penalty.upper if width > 0 else self.penalty.lower)[j])
        if self.part.fixed[j] or self.estimate[j] == bound:
            return float(self.penalty.clip(self.estimate)[j])
        variance, axis = self.part.record["variance"], self.axes[j] / width
        solved = {0.0: self.theta}
        spring = STIFFNESS * variance * np.outer(axis, axis)

        @cache
        def rest(target: float) -> tuple[float, float]:
            """With the spring this many widths out: the root of the drop, and the coefficient."""
            anchor = self.theta + target * axis / (axis @ axis)
            pull = gaussian(self.log_likelihood.origin, anchor, spring)
            pulled = SumLogLikelihood(self.log_likelihood, pull, self.log_likelihood.null)
            objective = LogPosterior(pulled, self.penalty)
            ends = (
                maximise(objective, own, Settings()).point
                for own in self._starts(solved, target, axis)
            )
            point = max(ends, key=objective.value)
            assert isinstance(point, SumPoint)
            drop = self.peak - point.inner.value - self.penalty.value(point.theta)
            solved[target] = point.theta
            value = self.estimate[j] + self.axes[j] @ (point.theta - self.theta)
            return (2 * max(drop, 0) / variance) ** 0.5, bound if point.theta[j] == bound else value

        near, far = 0.0, quantile
        while rest(far)[0] < quantile:
            root, value = rest(far)
            beyond = far > 20 + 2 * abs(self.estimate[j] / width)
            if value == bound or far > 1e12 or (self.separated and beyond and root**2 < LEVEL):
                return bound
            near, far = far, 2 * far
        target = brentq(lambda at: (rest(at)[0] if at else 0) - quantile, near, far, rtol=1e-7)
        return rest(target)[1]

    def _starts(self, solved: dict[float, Array], target: float, axis: Array) -> list[Array]:
        """The line through the two nearest points of the profile.

        Under separation the curvature has vanished, so an ascent from further off would stick.
        There the mode's own direction, in which the likelihood may rise for ever, is tried too.
        """
        near, *rest = sorted(solved, key=lambda known: abs(known - target))[:2]
        slope = (solved[rest[0]] - solved[near]) / (rest[0] - near) if rest else 0
        starts = [solved[near] + slope * (target - near)]
        if self.separated and (along := axis @ self.theta) > 0:
            starts.append(self.theta * (1 + target / along))
        return starts
