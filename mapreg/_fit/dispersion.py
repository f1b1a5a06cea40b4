"""The dispersion that agrees with the fit which it produces: RSS / degrees of freedom left.

Under an L1 penalty the right side jumps as coefficients come and go, so there may be several
solutions, or only a jump across the left side. The answer is the first met on the way down.
"""

from collections.abc import Callable
from math import exp, inf, log

import numpy as np

from mapreg._fit.mode import Regression, find_mode
from mapreg._fit.result import Hyperparameters
from mapreg._fit.ridge_evidence import FAINT, LEAST, SPENT, RidgeEvidence, ridge_peak
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._planner.costs import GRAM_COLUMNS
from mapreg._planner.plan import Doubt
from mapreg._priors.beliefs import Beliefs
from mapreg._priors.penalty import Penalty
from mapreg._priors.strength import Strength
from mapreg._solvers import Settings
from mapreg._solvers.homotopy import is_piecewise_linear, path_start, segments
from mapreg._typing import Array

INTERPOLATING = 1e-9  # of the variance of y, where only L1 terms choose among perfect fits
FEW_ROWS = 10  # fewer say less about the noise than an earlier fit did


def solve_for_dispersion(
    regression: Regression, stated: Beliefs, strength: Strength, start: Array | None
) -> Hyperparameters:
    """The dispersion of a fit that depends on it."""
    data, log_likelihood, earlier = regression.data, regression.log_likelihood, regression.earlier
    size, origin, plan = log_likelihood.size, log_likelihood.origin, log_likelihood.plan
    variance, known = data.total_variance(regression.target), True
    wide = data.wide
    floor, faint = (INTERPOLATING if wide else LEAST) * variance, FAINT * variance
    search = regression if regression.settings.newton else regression._replace(settings=Settings())
    solved = False
    if earlier is not None:  # the prior's mean alone leaves the most that the noise could be
        most = -2 * log_likelihood.at(earlier.density.about(origin).theta).value / data.count
        variance = most or earlier.dispersion
        floor, solved, known = LEAST * variance, data.count < FEW_ROWS, data.count >= FEW_ROWS
    elif not strength.is_relative(stated):  # then the penalty is proportional to the variance
        penalty = strength.applied(stated, 1.0, data.weight).penalty(origin.intercept)
        ridge = penalty.smooth and penalty.separable and not penalty.curved
        if ridge and plan.spectrum and (plan.hessian or plan.matrix_at is Doubt.SLIGHT):
            peak, regression = ridge_peak(regression, penalty, RidgeEvidence.over_noise)
            return Hyperparameters(regression, stated, peak.variance, peak.noise_known)
        small = size.n_columns <= GRAM_COLUMNS + 1
        on_path = small and is_piecewise_linear(penalty)
        if on_path and (found := variance_on_path(log_likelihood, penalty, data.count, variance)):
            (variance, known, theta), solved = found, wide or found[0] >= faint
            start = origin.to_raw(theta)

    def residuals_at(variance: float) -> tuple[float, float]:
        nonlocal search, start
        mode = find_mode(search, strength.applied(stated, variance, data.weight), variance, start)
        search, start = mode.regression, mode.raw
        return mode.misfit, mode.residual_df()

    if not solved:
        tol = 1e-5 if data.moments is None and earlier is None else 1e-10
        variance, known = consistent_variance(residuals_at, variance, floor, tol)
    regression = regression._replace(data=search.data)
    if earlier is None:
        # More columns than rows can fit anything perfectly, which says nothing of the noise.
        known &= not (wide and variance < 2 * floor)
        return Hyperparameters(regression, stated, variance, known, start)
    variance, df = (variance, None) if known else (earlier.dispersion, earlier.df)
    # Under bounds the intervals would estimate the noise anew, taking the prior for rows.
    return Hyperparameters(regression, stated, variance, df=df if stated.smooth else inf)


def variance_on_path(
    log_likelihood: LogLikelihood, penalty: Penalty, weight: float, total: float
) -> tuple[float, bool, Array] | None:
    """The variance, whether the data can tell it, and the mode there, under an L1 penalty alone.

    On each segment of the path the equation is a quadratic. None if the path cannot be followed.
    """
    start = log_likelihood.at(penalty.mean)
    matrix, floor = log_likelihood.information(start).matrix, INTERPOLATING * total
    theta, gradient, increase, top = path_start(matrix, start.gradient, penalty)
    squares = max(-2 * (start.value + increase), 0)
    n_flat = np.count_nonzero((penalty.l1 == 0) & (matrix.diagonal() > 0))
    if weight - n_flat <= SPENT:
        return total, False, theta
    top = 2 * max(top, squares / (weight - n_flat), floor)
    for high, low, active, away, speed, curvature in segments(
        matrix, gradient, penalty, theta, top
    ):
        if high - low <= 1e-10 * high:  # coefficients that come or go together
            continue
        df, least = weight - len(active), max(squares - curvature * high**2, 0)
        if squares >= df * high or df <= SPENT:
            theta[:] = penalty.mean
            theta[active] += away
            # Just above the jump, where the coefficient that causes it is still inactive.
            return high * (1 + 1e-9), df > SPENT, theta
        room = max(df**2 - 4 * curvature * least, 0)
        variance = max(2 * least / (df + room**0.5), floor)
        if variance >= low:
            theta[:] = penalty.mean
            theta[active] += away + (high - variance) * speed
            return variance, True, theta
        squares = least + curvature * low**2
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
        squares, df = residuals_at(variance)
        if df <= SPENT and (count == 0 or (df > 0 and squares < variance * df)):
            return variance, False
        excess = log(max(squares / df, floor)) - place if df > 0 else inf
        if abs(excess) <= tol:
            return variance, True
        if place == above and excess < inf:  # a second visit, at which only rounding differs
            return variance, not exhausted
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
