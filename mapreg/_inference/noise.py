"""The noise variance that agrees with the fit which it produces: RSS / degrees of freedom left.

Under a prior with kinks the right side jumps as coefficients come and go, so there may be several
solutions, or only a jump across the left side. The answer is the first met on the way down.
"""

from collections.abc import Callable
from math import exp, inf, log

import numpy as np

from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._priors.penalty import Penalty
from mapreg._solvers.homotopy import segments, summit
from mapreg._typing import Array

LEAST = 1e-14  # of the variance of y; a Gram matrix resolves no less
INTERPOLATING = 1e-9  # the same, where only the prior's kinks choose among perfect fits
SPENT = 1e-4  # degrees of freedom left, below which the residuals say nothing


def variance_on_path(
    term: LogLikelihood, prior: Penalty, weight: float, total: float
) -> tuple[float, bool, Array] | None:
    """The variance, whether the data can tell it, and the mode there, for a prior of kinks alone.

    On each segment of the path the equation is a quadratic. None if the path cannot be followed.
    """
    start = term.at(prior.mean)
    matrix, floor = term.curvature(start).matrix, INTERPOLATING * total
    theta, gradient, gain, top = summit(matrix, start.gradient, prior)
    squares = max(-2 * (start.value + gain), 0)
    n_flat = np.count_nonzero((prior.l1 == 0) & (matrix.diagonal() > 0))
    if weight - n_flat <= SPENT:
        return total, False, theta
    top = 2 * max(top, squares / (weight - n_flat), floor)
    for high, low, free, away, speed, bend in segments(matrix, gradient, prior, theta, top):
        if high - low <= 1e-10 * high:  # coefficients that come or go together
            continue
        freedom, least = weight - len(free), max(squares - bend * high**2, 0)
        if squares >= freedom * high or freedom <= SPENT:
            theta[:] = prior.mean
            theta[free] += away
            # Just above the jump, where the coefficient that causes it is still inactive.
            return high * (1 + 1e-9), freedom > SPENT, theta
        room = max(freedom**2 - 4 * bend * least, 0)
        variance = max(2 * least / (freedom + room**0.5), floor)
        if variance >= low:
            theta[:] = prior.mean
            theta[free] += away + (high - variance) * speed
            return variance, True, theta
        squares = least + bend * low**2
    return None


def consistent_variance(
    residuals_at: Callable[[float], tuple[float, float]], start: float, floor: float, tol: float
) -> tuple[float, bool]:
    """Solve the equation by secant steps within a bracket, for any prior.

    `residuals_at` fits at a variance and returns the RSS and the degrees of freedom left; its last
    call is at the answer. The flag is False if the data cannot tell.
    """
    place, below, above = log(start), -inf, inf
    last: tuple[float, float] | None = None
    exhausted = False  # whether the fit at `below` had no freedom left
    for count in range(200):
        variance = exp(place)
        squares, freedom = residuals_at(variance)
        if freedom <= SPENT and (count == 0 or (freedom > 0 and squares < variance * freedom)):
            return variance, False
        excess = log(max(squares / freedom, floor)) - place if freedom > 0 else inf
        if abs(excess) <= tol:
            return variance, True
        if excess > 0:
            below, exhausted = place, excess == inf
        else:
            above = place
        if above - below <= tol and excess < 0:
            return variance, not exhausted
        step = _secant_step(place, excess, last)
        last, place = (place, excess), max(place + step, log(floor))
        if above - below <= tol:
            place = above
        elif above - below < inf and (not below < place < above or (count > 8 and count % 2)):
            place = (below + above) / 2
    return variance, False


def _secant_step(place: float, excess: float, last: tuple[float, float] | None) -> float:
    """At most twice the last step, or plain iteration's if that is longer."""
    if last is None or max(excess, last[1]) == inf or place == last[0]:
        return min(excess, 5)
    slope = (excess - last[1]) / (place - last[0])
    longest = max(2 * abs(place - last[0]), abs(excess))
    return min(excess / max(-slope, abs(excess) / longest), 5)
