"""Times to an event, some of which are censored; and the accelerated failure time models."""

from abc import abstractmethod
from math import log, pi

import numpy as np
from scipy.special import logsumexp

from mapreg._likelihoods.family import Family
from mapreg._likelihoods.laws import FAR, GUMBEL, NORMAL, Law, LogTerms
from mapreg._likelihoods.numerics import tally
from mapreg._likelihoods.quantiles import Search, smooth_quantiles
from mapreg._likelihoods.shaped import Shaped
from mapreg._typing import Array

TIMES = np.dtype([("event", bool), ("time", float)], align=True)


class Survival(Family):
    """Y says whether each row's event was seen, and when that was or the watch ended.

    The `expected_value` is a risk, which rises as the event nears.
    """

    fields = TIMES
    case_weights = True
    owner = "MAPSurvivalRegression"
    quantity = "the risk"
    _takes_zero = False

    @abstractmethod
    def log_survival(self, scores: Array, times: Array) -> Array:
        """By time and row, the logarithm of the chance of no event up to then."""

    @abstractmethod
    def telling_times(self, scores: Array, count: int) -> Array:
        """Up to `count` times from zero on, over which to draw the curves of rows like these."""

    def require_support(self, y: Array) -> None:
        row = y["time"].argmin()
        if (time := y["time"][row]) < 0:
            raise ValueError(f"y holds a negative time, {time:g}, in row {row}.")
        if time == 0 and not self._takes_zero:
            raise ValueError(
                f"y holds a time of 0 in row {row}, but {type(self).__name__} models the "
                "logarithm of the time. Give such rows half of the least unit, or use 'cox'."
            )

    def strata(self, y: Array) -> Array:
        return np.asarray(y["event"]).view(np.uint8)

    def histogram(self, y: Array, weights: Array) -> Array:
        return np.bincount(self.strata(y), weights, 2)


class AcceleratedFailure(Shaped, Survival):
    """The logarithm of the time is `score + scale * z`, where z has the `_law`."""

    support = "real"
    if_unbounded = "The times of a level that has no events can only grow."
    _parameter = "scale"
    _by_precision = 0, -0.5
    _limits = log(1e-4), np.inf
    _law: Law

    def __init__(self, scale: float | None = None) -> None:
        self.scale = scale

    @abstractmethod
    def _standard(self, z: Array, event: Array) -> LogTerms:
        """The log-density of z at an event, and otherwise the logarithm of its upper tail."""

    def tally(self, y: Array, weights: Array | None) -> tuple[Array, Array]:
        """That of the events' times, and that of the others."""
        times, mass = [], []
        for rows in ~y["event"], y["event"]:
            found = tally(y["time"][rows], None if weights is None else weights[rows])
            times.append(found[0])
            mass.append(found[1])
        values = np.empty(sum(map(len, times)), TIMES)
        values["time"] = np.concatenate(times)
        values["event"] = np.arange(len(values)) >= len(times[0])
        return values, np.concatenate(mass)

    def _start(self, y: Array, weights: Array) -> Array:
        """At a scale that is too wide, where Weibull's intercept has a closed form."""
        logs = np.log(y["time"])
        spread = np.average((logs - np.average(logs, weights=weights)) ** 2, weights=weights) ** 0.5
        scale = spread if self.free_parameter and np.ptp(logs) else self._value
        score = logsumexp(logs / scale, b=weights) - np.log(weights @ y["event"])
        return np.array([scale * score, np.log(scale)])

    def _terms(self, y: Array, scores: Array) -> tuple[Array, Array]:
        logs, inverse, event = np.log(y["time"]), np.exp(-scores[1]), y["event"]
        z = (logs - scores[0]) * inverse
        value, slope, _ = self._standard(z, event)
        return value - event * (logs + scores[1]), np.array([-slope * inverse, -slope * z - event])

    def _information(self, y: Array, scores: Array, observed: bool) -> Array:
        """The stand-in is exact in (score, 1) / scale, where the density is log-concave.

        It lacks only terms that sum to the gradient (Olsen 1978).
        """
        inverse = np.exp(-scores[1])
        z = (np.log(y["time"]) - scores[0]) * inverse
        _, slope, curvature = self._standard(z, y["event"])
        bend = curvature * z - slope if observed else curvature * z
        last = bend * z if observed else bend * z + y["event"]
        return np.array([[curvature * inverse**2, bend * inverse], [bend * inverse, last]])

    def pace(self, scores: Array) -> Array:
        scale = np.exp(scores[1, 0]) if len(scores) > 1 else self._value
        return np.array([NORMAL.pace / scale, NORMAL.pace])[: len(scores)]

    def expected_value(self, scores: Array) -> Array:
        return np.asarray(-scores[0])

    def log_survival(self, scores: Array, times: Array) -> Array:
        scale = np.exp(scores[1]) if len(scores) > 1 else self._value
        with np.errstate(all="ignore"):
            z = (np.log(times)[:, None] - scores[0]) / scale
            return np.where(np.isinf(z), np.minimum(-z, 0), self._law.above(z).value)

    def telling_times(self, scores: Array, count: int) -> Array:
        """Until three in four of the middle row's like have had their event."""
        last = np.median(scores[0]) + self._value * self._law.quantile(np.array(0.75))
        return np.linspace(0, np.exp(last), count)

    def _jump(self, y: Array, scores: Array) -> tuple[Array, Array]:
        """A censored time lies anywhere above its own."""
        z = (np.log(y["time"]) - scores[0]) * np.exp(-scores[1])
        below = np.exp(self._law.below(z).value)
        return below, np.where(y["event"], below, 1)

    def interval(self, scores: Array, roots: Array, quantile: float, dispersion: float) -> Array:
        """The ends for a new time."""
        std, spread = np.linalg.norm(roots[0], axis=1), np.full(scores.shape[1], self._value)

        def cdf(logs: Array, score: Array) -> Array:
            return np.asarray(np.exp(self._law.below((logs - score) / self._value).value))

        search = Search(scores[0], np.hypot(std, spread), False)
        with np.errstate(all="ignore"):
            return np.exp(smooth_quantiles(cdf, scores[0], std, spread, quantile, search))[
                ..., None
            ]


class Weibull(AcceleratedFailure):
    """Times with ``P(T > t) = exp(-(t / exp(score))**(1 / scale))``, for `MAPSurvivalRegression`.

    Parameters
    ----------
    scale : float, optional
        As in R's survreg; 1 gives exponential times. By default a fit estimates it, jointly with
        the coefficients.
    """

    _law = GUMBEL

    def _standard(self, z: Array, event: Array) -> LogTerms:
        hazard = np.exp(z := np.minimum(z, FAR))
        return LogTerms(event * z - hazard, event - hazard, hazard)


class LogNormal(AcceleratedFailure):
    """Times whose logarithm is normal about the score, for `MAPSurvivalRegression`.

    Parameters
    ----------
    scale : float, optional
        The standard deviation of that logarithm. By default a fit estimates it, jointly with the
        coefficients.
    """

    _law = NORMAL

    def _standard(self, z: Array, event: Array) -> LogTerms:
        terms = np.array([-(z**2 + log(2 * pi)) / 2, -z, np.ones_like(z)])
        terms[:, ~event] = NORMAL.above(z[~event])
        return LogTerms(*terms)
