"""The range of prior scales that is worth a search."""

from functools import cache

import numpy as np

from mapreg._fit.mode import Regression
from mapreg._fit.pipeline import fit_regression
from mapreg._fit.smothering import Signal, signal
from mapreg._priors.strength import Strength
from mapreg._tuning.paths import Problem

STRONG, MODERATE = 0.3, 0.88  # shares of the deviance that could be explained
FOLDS = 1.5  # all the rows / a fold's rows: the same scale shrinks a fold's fit that much more
FLAT = 0.002  # the share of the deviance explained that a tenfold scale still adds
PRECISION = 1.02  # the ratio to which a scale is found


def scale_range(problem: Problem) -> tuple[float, float]:
    """From a prior that is strong but smothers no target, to one that is all but flat for each."""
    ranges = [_range_of(problem, target) for target in range(len(problem.data.log_likelihoods))]
    return float(np.max(ranges, axis=0)[0]), float(np.max(ranges))


def _range_of(problem: Problem, target: int) -> tuple[float, float]:
    regression = Regression(problem.data, target, problem.settings)
    stated = problem.prior_blocks

    @cache
    def at(scale: float) -> Signal:
        return signal(fit_regression(regression, stated, Strength(float(scale))), stated)

    def share(scale: float) -> float:
        return at(scale).explained / at(scale).attainable if at(scale).attainable > 0 else 0.0

    strongest, weakest = problem.grid(2)
    strongest /= 10  # the grid took the noise for all of y's variance, and other priors lessen it
    start = max(share(strongest), 0)  # what the other priors explain

    def least_scale(part: float) -> float:
        """The least scale whose share is start + part * (1 - start), by bisection."""
        low, high = strongest, weakest
        while high > PRECISION * low:
            middle = np.sqrt(low) * np.sqrt(high)
            enough = share(middle) >= start + part * (1 - start)
            low, high = (low, middle) if enough else (middle, high)
        return float(high)

    has_l1 = any(block.tuned and block.prior.kink for block in stated.items)
    strong, moderate = least_scale(STRONG), least_scale(MODERATE)
    first = strong * FOLDS ** (1 if has_l1 else 0.5)
    # Where the fit leaps, as it does when the noise falls with it, there is no moderate prior.
    if moderate > strong:
        first = min(first, moderate / PRECISION)
    first = max(first, strong)
    last = max(weakest, 10 * first)
    for _ in range(6):  # nearly collinear columns need a weaker prior than each would alone
        if not at(10 * last).explained - at(last).explained > FLAT * abs(at(last).explained):
            break
        last *= 10
    return first, last
