"""The searches that spare a likelihood from knowing its link or its quantiles."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq

from mapreg._typing import Array


def tally(y: Array, weights: Array | None, most: int = 256) -> tuple[Array, Array]:
    """The distinct values that have weight, and theirs; neighbours merge if there are too many."""
    values, places = np.unique(y, return_inverse=True)
    mass = np.bincount(places, weights).astype(float)
    values, mass = values[mass > 0], mass[mass > 0]
    if len(values) <= most:
        return values, mass
    # The ends stay apart: they are often special, as zero is, or outweigh the rest.
    edges = np.r_[0, np.linspace(1, len(values) - 1, most - 1).astype(int), len(values)]
    return values[(edges[:-1] + edges[1:] - 1) // 2], np.add.reduceat(mass, edges[:-1])


def sign_change(slope: Callable[[float], float], start: float) -> float:
    """Where a slope first turns, going uphill from `start`; infinite if it never does."""
    way = np.sign(np.nan_to_num(slope(start)))
    if not way:
        return start

    def ahead(score: float) -> float:
        """Bounded, and negative where the function is out of its range."""
        return float(np.arctan(np.nan_to_num(way * slope(score), nan=-1.0)))

    near = start
    for power in range(100):
        far = start + way * 2.0**power
        if ahead(far) < 0:
            # A slope that fades to nothing and then overflows has not turned.
            if ahead(near) == 0 and np.isnan(slope(far)):
                break
            return float(brentq(ahead, near, far, xtol=1e-300, rtol=1e-12, disp=False))
        near = far
    return float(way * np.inf)


def mixture_quantile(
    cdf: Callable[[Array, Array], Array], score: Array, std: Array, centre: Array, tail: float
) -> Array:
    """The least y whose probability reaches `tail`, averaged over a normal score.

    It bisects the floats themselves, in their order as integers. So it needs no bracket, and lands
    exactly on the jumps of a discrete y. A NaN is taken for the end of the support that is on its
    side of `centre`.
    """
    nodes = np.linspace(-5, 5, 65)
    weights = np.exp(-(nodes**2) / 2)
    scores, weights = (score[:, None] + np.outer(std, nodes)).ravel(), weights / weights.sum()
    top = np.float64(np.inf).view(np.int64)
    low, high = np.full(len(score), -top), np.full(len(score), top)

    def value(rank: Array) -> Array:
        return np.asarray(np.sign(rank) * abs(rank).view(float))

    for _ in range(64):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        y = value(middle)
        shares = cdf(np.repeat(y, len(nodes)), scores).reshape(len(y), -1)
        reached = np.where(np.isnan(shares), (y > centre)[:, None], shares).clip(0, 1) @ weights
        low, high = np.where(reached >= tail, [low, middle], [middle, high])
    return value(high)
