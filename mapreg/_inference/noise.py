"""The noise variance that agrees with the fit which it produces."""

from collections.abc import Callable
from math import exp, inf, log

LEAST = 1e-14  # of the variance of y; a Gram matrix resolves no less
SPENT = 1e-4  # degrees of freedom left, below which the residuals say nothing


def consistent_variance(
    residuals_at: Callable[[float], tuple[float, float]], total: float, tol: float
) -> tuple[float, bool]:
    """Solve variance = RSS / (degrees of freedom left), downwards from y's `total` variance.

    `residuals_at` fits at a variance and returns those two; its last call is at the answer.
    The flag is False if the data cannot tell. Under a Laplace prior the right side jumps as
    coefficients come and go, and the answer may be the place of a jump.
    """
    floor, below, above = log(total * LEAST), -inf, inf
    place, last = log(total), None
    exhausted = False  # whether the fit at `below` had no freedom left
    for count in range(100):
        squares, freedom = residuals_at(exp(place))
        if freedom <= SPENT and (count == 0 or (freedom > 0 and squares < exp(place) * freedom)):
            return exp(place), False
        excess = log(max(squares / freedom, total * LEAST)) - place if freedom > 0 else inf
        if abs(excess) <= tol or (place <= floor and excess < 0):
            return exp(place), True
        if excess > 0:
            below, exhausted = place, excess == inf
        else:
            above = place
        if above - below <= tol and excess < 0:
            return exp(place), not exhausted
        step = excess
        if last is not None and max(excess, last[1]) < inf and place != last[0]:
            # The secant's slope is between -1 and 0 wherever plain iteration would converge.
            slope = (excess - last[1]) / (place - last[0])
            step = excess / -min(slope, -abs(excess) / max(2 * abs(place - last[0]), abs(excess)))
        last, place = (place, excess), max(place + min(step, 5), floor)
        if above - below <= tol:
            place = above
        elif above - below < inf and (not below < place < above or (count > 8 and count % 2)):
            place = (below + above) / 2
    return exp(last[0] if last else place), False
