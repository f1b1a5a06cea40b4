"""The prior under which the counts of many groups are most probable.

A prior is a mean and a strength. At a fixed strength the evidence has one peak in the mean, found
as a root; along the strength it can have several, so that is scanned.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import digamma, expit, gammaln

from mapreg._typing import Array

# All-or-nothing groups drive the strength to zero. At this floor the prior moves no group's rate.
WEAKEST = 1e-6


def best_beta(successes: Array, failures: Array) -> tuple[float, float]:
    """Return the (a, b) that maximise the beta-binomial likelihood."""
    won = successes.sum()
    lost = failures.sum()
    if won == 0 or lost == 0:
        return won + 0.5, lost + 0.5  # the maximum is a point mass; take Jeffreys's posterior
    wins = _Tally(successes)
    losses = _Tally(failures)
    trials = _Tally(successes + failures)

    def parameters(strength: float) -> tuple[float, float]:
        def slope(odds: float) -> float:
            return wins.slope(strength * expit(odds)) - losses.slope(strength * expit(-odds))

        log_odds = _falling_root(slope, np.log(won / lost))
        return strength * expit(log_odds), strength * expit(-log_odds)

    def evidence(strength: float) -> float:
        a, b = parameters(strength)
        return wins.log_rising(a) + losses.log_rising(b) - trials.log_rising(strength)

    strength = _best_strength(evidence, won + lost)
    return (won, lost) if strength == won + lost else parameters(strength)


def best_gamma(events: Array, exposure: Array) -> tuple[float, float]:
    """Return the (shape, rate) that maximise the negative binomial likelihood."""
    total = events.sum()
    if total == 0:
        return 0.5, exposure.sum()  # the maximum is a point mass; take Jeffreys's posterior
    tally = _Tally(events)
    share = exposure / exposure.sum()  # free of the unit of exposure

    def rate(shape: float) -> float:
        def slope(log_mean: float) -> float:
            expected = np.exp(log_mean) * share
            return float(np.sum((events - expected) / (shape + expected)))

        return float(shape / np.exp(_falling_root(slope, np.log(total))))

    def evidence(shape: float) -> float:
        best = rate(shape)
        spread = (events + shape) @ np.log1p(share / best)
        return float(tally.log_rising(shape) - total * np.log(best) - spread)

    shape = _best_strength(evidence, total)
    return shape, rate(shape) * exposure.sum()


class _Tally:
    """Counts, each distinct one held once: a million groups have few."""

    def __init__(self, counts: Array) -> None:
        self.counts, self.repeats = np.unique(counts[counts > 0], return_counts=True)

    def log_rising(self, x: float) -> float:
        """Return the sum over groups of log Gamma(x + count) - log Gamma(x)."""
        k = self.counts
        if x < 1e3:
            return float(self.repeats @ (gammaln(x + k) - gammaln(x)))
        # The two terms now cancel badly, while Stirling's series is good to 3e-12.
        terms = (x + k - 0.5) * np.log1p(k / x) + k * (np.log(x) - 1) - k / (12 * x * (x + k))
        return float(self.repeats @ terms)

    def slope(self, x: float) -> float:
        """Return the derivative of `log_rising`."""
        return float(self.repeats @ (digamma(x + self.counts) - digamma(x)))


def _falling_root(function: Callable[[float], float], guess: float) -> float:
    """Return the point where a decreasing function crosses zero."""
    reach = 0.25
    while function(guess - reach) < 0 or function(guess + reach) > 0:
        reach *= 2
    return float(brentq(function, guess - reach, guess + reach, xtol=1e-10))


def _best_strength(evidence: Callable[[float], float], strongest: float) -> float:
    """Maximise the evidence up to `strongest`, the weight of all the groups pooled.

    Without that limit, groups that differ only by chance would give an infinite strength, and
    intervals narrower than all the data together can justify.
    """
    span = np.log(max(strongest, 1) / WEAKEST)
    grid = np.linspace(-span, 0, int(span) + 1)

    def loss(log_fraction: float) -> float:
        return -evidence(strongest * np.exp(log_fraction))

    losses = [loss(point) for point in grid]
    best = int(np.argmin(losses))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    found = minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 1e-7})
    # A tie within rounding, as when each group has one trial, is no sign of spread.
    if losses[-1] <= found.fun + 1e-13 * strongest * span:
        return float(strongest)
    return float(strongest * np.exp(found.x))
