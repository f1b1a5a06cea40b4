"""Intervals from the profile of the log-posterior, which need not be symmetric or finite.

A spring pulls one coefficient towards a target while the ascent refits the rest. Wherever it
comes to rest is a point on the profile, and the spring's target is searched for the point at
which the log-posterior has dropped far enough. Unlike holding the coefficient fixed, this also
serves the intercept and a softmax's contrasts, which are not coordinates of the fit.
"""

from functools import cache

import numpy as np
from scipy.optimize import brentq

from mapreg._inference.marginals import Marginals, student_reach
from mapreg._linalg.factors import inverse_root
from mapreg._objective.expansion import Expansion, SumLogLikelihood, SumPoint
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._solvers import Settings, maximise
from mapreg._typing import Array

MAX_COEFFICIENTS = 300  # each end takes several fits
STIFFNESS = 100.0  # of the spring, against the posterior's own
LEVEL = 1e-3  # the drop, as a share of the one sought, under which a profile has not begun to fall


class Profile:
    """The profiles of one record's coefficients, given the `term` of the rows that it saw."""

    def __init__(self, part: Marginals, term: LogLikelihood) -> None:
        record, origin = part.record, term.origin
        self.part, self.term, self.separated = part, term, part.separated
        self.prior = part.prior.times(record["variance"])
        if part.shape[0] > 1:
            term.unanchored = part.unanchored
        start = origin.from_raw(record["raw"])
        if abs(2 * term.at(start).value + record["squares"]) > 1e-6 * term.null_loss:
            raise ValueError(
                "method='profile' needs exactly the X, y and sample_weight that the model was "
                "fitted on, and these give another likelihood. It cannot serve a model that has "
                "also learned from other rows, by partial_fit or a posterior as its prior."
            )
        objective = LogPosterior(term, self.prior)
        top = maximise(objective, start, Settings()).point
        self.theta, self.peak = top.theta, objective.value(top)
        self.estimate = part.centred(origin.to_raw(top.theta))[0]
        # Row j turns a change of theta into the change of the user's coefficient j.
        self.axes = part.centred(origin._replace(level=0.0).to_raw(np.eye(len(start)))).T

    def interval(self, level: float) -> Array:
        """The lower ends and the upper ends."""
        if self.separated:
            units = inverse_root(self.term.curvature(self.term.at(self.term.start())).diagonal)
            widths = np.linalg.norm(self.axes * np.where(units > 0, units, 1), axis=1)
        else:
            widths = self.part.std_error
        reach = student_reach(np.inf if self.separated else self.part.freedom, level)
        ends = [
            [self._end(j, side * width, reach) for j, width in enumerate(widths)]
            for side in (-1, 1)
        ]
        return np.array(ends)

    def _end(self, j: int, width: float, reach: float) -> float:
        """Where the signed root of twice the drop is `reach`, on the side of `width`'s sign."""
        bound = float((self.prior.upper if width > 0 else self.prior.lower)[j])
        if self.part.fixed[j] or self.estimate[j] == bound:
            return float(self.prior.clip(self.estimate)[j])
        variance, axis, theta = self.part.record["variance"], self.axes[j] / width, self.theta
        spring = STIFFNESS * variance * np.outer(axis, axis)

        @cache
        def rest(target: float) -> tuple[float, float]:
            """With the spring this many widths out: the root of the drop, and the coefficient."""
            nonlocal theta
            anchor = self.theta + target * axis / (axis @ axis)
            pull = Expansion(self.term.origin, anchor, 0.0, np.zeros(len(axis)), spring)
            pulled = SumLogLikelihood(self.term, pull)
            pulled.unanchored, pulled.null_loss = self.term.unanchored, self.term.null_loss
            point = maximise(LogPosterior(pulled, self.prior), theta, Settings()).point
            assert isinstance(point, SumPoint)
            drop = self.peak - point.inner.value - self.prior.value(point.theta)
            # Far out under separation the curvature vanishes, which makes a poor start.
            theta = self.theta if self.separated else point.theta
            value = self.estimate[j] + self.axes[j] @ (point.theta - self.theta)
            return (2 * max(drop, 0) / variance) ** 0.5, bound if point.theta[j] == bound else value

        near, far = 0.0, reach
        while rest(far)[0] < reach:
            root, value = rest(far)
            beyond = far > 20 + 2 * abs(self.estimate[j] / width)
            if value == bound or far > 1e12 or (self.separated and beyond and root**2 < LEVEL):
                return bound
            near, far = far, 2 * far
        target = brentq(lambda at: (rest(at)[0] if at else 0) - reach, near, far, rtol=1e-7)
        return rest(target)[1]
