"""Solve variance = RSS(variance) / df(variance), where the fit at a variance gives both sums.

Under an L1 penalty df jumps as coefficients come and go, so there may be several solutions, or only
a jump across the left side. `variance_on_path` visits every jump, and gives the first solution on
the way down. `consistent_variance` suits any prior, but may step over that one to a lower one.
"""

from collections.abc import Callable
from math import exp, inf, log

import numpy as np

from mapreg._fit.ridge_evidence import SPENT
from mapreg._linalg.factors import WELL_CONDITIONED
from mapreg._linalg.homotopy import Homotopy
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._priors.penalty import Penalty
from mapreg._typing import Array

INTERPOLATING = 1e-9  # of the variance of y, where only L1 terms choose among perfect fits


def is_piecewise_linear(penalty: Penalty) -> bool:
    """Whether the prior has only L1 terms, and no bounds but at their zeros."""
    if not (penalty.only_l1 and penalty.has_l1):
        return False
    if not penalty.bounded:
        return True
    zeros = np.where(penalty.l1 > 0, penalty.mean, np.nan)
    ends = np.array([penalty.lower, penalty.upper])
    return bool((np.isinf(ends) | (ends == zeros)).all())


def variance_on_path(
    log_likelihood: LogLikelihood, penalty: Penalty, weight: float, total: float
) -> tuple[float, bool, Array] | None:
    """The variance, whether the data can tell it, and the mode there, under an L1 penalty alone.

    On each segment of the path RSS = least + curvature * variance**2, so the equation is a
    quadratic. `total` is the variance of y. Returns None if the path cannot be followed.
    """
    start = log_likelihood.at(penalty.mean)
    matrix = log_likelihood.information(start).matrix
    floor = INTERPOLATING * total
    path = Homotopy(matrix)
    increase, top = path.start(start.gradient, penalty)
    theta = path.coefficients
    squares = max(-2 * (start.value + increase), 0)
    n_flat = np.count_nonzero((penalty.l1 == 0) & (matrix.diagonal() > 0))
    if weight - n_flat <= SPENT:
        return total, False, theta
    if path.least_pivot < WELL_CONDITIONED:  # the flat columns are too alike
        return None
    high = 2 * max(top, squares / (weight - n_flat), floor)
    for _ in range(100 + 20 * len(theta)):
        length, n_active, curvature = path.segment(high)
        low = high - length
        if length > 1e-10 * high:  # or else coefficients come or go together
            df = weight - n_active
            least = max(squares - curvature * high**2, 0)
            if squares >= df * high or df <= SPENT:
                # Just above the jump, where the coefficient that causes it is still inactive.
                return high * (1 + 1e-9), df > SPENT, theta
            room = max(df**2 - 4 * curvature * least, 0)
            variance = max(2 * least / (df + room**0.5), floor)
            if variance >= low:
                path.advance(high - variance, False)
                return variance, True, theta
            squares = least + curvature * low**2
        if not low > 0:
            break
        path.advance(length, True)
        high = low
    return None


def consistent_variance(
    residuals_at: Callable[[float], tuple[float, float]], start: float, floor: float, tol: float
) -> tuple[float, bool]:
    """Solve log(RSS / df) = log(variance) by secant steps within a bracket, for any prior.

    `residuals_at` fits at a variance and returns the RSS and the degrees of freedom left; its last
    call is at the answer. The flag is False if the data cannot tell.
    """
    place = log(start)
    below = -inf
    above = inf
    last: tuple[float, float] | None = None
    exhausted = False  # whether the fit at `below` had no freedom left
    for count in range(200):
        variance = exp(place)
        squares, df = residuals_at(variance)
        if df <= SPENT and (count == 0 or (df > 0 and squares < variance * df)):
            return variance, False
        excess = log(max(squares / df, floor)) - place if df > 0 else inf
        if abs(excess) <= tol:
            return variance, True
        if place == above and excess < inf:  # a second visit, at which only rounding differs
            return variance, not exhausted
        if excess > 0:
            below = place
            exhausted = excess == inf
        else:
            above = place
        if above - below <= tol and excess < 0:
            return variance, not exhausted
        step = _secant_step(place, excess, last)
        last = (place, excess)
        place = max(place + step, log(floor))
        if above - below <= tol:
            place = above
        elif above - below < inf and (not below < place < above or (count > 8 and count % 2)):
            place = (below + above) / 2
    return variance, False


def _secant_step(place: float, excess: float, last: tuple[float, float] | None) -> float:
    """The secant step in the log-variance, cut to max(twice the last step, |excess|)."""
    if last is None or max(excess, last[1]) == inf or place == last[0]:
        return min(excess, 5)
    slope = (excess - last[1]) / (place - last[0])
    longest = max(2 * abs(place - last[0]), abs(excess))
    return min(excess / max(-slope, abs(excess) / longest), 5)
