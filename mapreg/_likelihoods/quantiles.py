"""Quantiles of a new y, whose distribution is averaged over a normal posterior of its score."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import ndtr, ndtri, roots_hermitenorm

from mapreg._likelihoods.numerics import in_batches
from mapreg._typing import Array

Cdf: TypeAlias = Callable[[Array, Array], Array]

FURTHEST = 7.0  # standard deviations; a probability nearer to one has too few digits
SLIGHT = 0.15  # a score's deviation, over y's own spread, that four nodes integrate to nine digits
MOST_NODES = 1024


class Search(NamedTuple):
    """Roughly where each y lies and how far it strays; or its logarithm does, if `positive`."""

    centre: Array
    width: Array
    positive: bool


def quantile_by_bisection(
    cdf: Cdf, score: Array, std: Array, centre: Array, tail: Array | float
) -> Array:
    """The least y whose probability reaches `tail`, averaged over a normal score.

    It bisects the floats themselves, in their order as integers. So it needs no bracket, and lands
    exactly on the jumps of a discrete y. A NaN is taken for the end of the support that is on its
    side of `centre`.
    """
    nodes = np.linspace(-5, 5, 65)
    weights = np.exp(-(nodes**2) / 2)
    scores = (score[:, None] + np.outer(std, nodes)).ravel()
    weights = weights / weights.sum()
    top = np.float64(np.inf).view(np.int64)
    low = np.full(len(score), -top)
    high = np.full(len(score), top)

    def value(rank: Array) -> Array:
        return np.asarray(np.sign(rank) * abs(rank).view(float))

    for _ in range(64):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        y = value(middle)
        shares = cdf(np.repeat(y, len(nodes)), scores).reshape(len(y), -1)
        reached = np.where(np.isnan(shares), (y > centre)[:, None], shares).clip(0, 1) @ weights
        low, high = np.where(reached >= tail, [low, middle], [middle, high])
    return value(high)


def smooth_quantiles(
    cdf: Cdf, score: Array, std: Array, spread: Array, quantile: float, search: Search
) -> Array:
    """Both ends, in a hundredth of the evaluations, if `cdf` is smooth but for a jump at zero.

    `spread` is y's own, in the score's units.
    """
    quantile = min(quantile, FURTHEST)
    ends = np.empty((2, len(score)))
    inexactness = np.nan_to_num(std / spread)
    # The trapezoid rule needs a node for each standard deviation of its integrand.
    needed = (2 * (quantile + 4) * np.hypot(1, inexactness)).clip(max=MOST_NODES)
    counts = np.where(inexactness < SLIGHT, 4, 2 ** np.ceil(np.log2(needed))).astype(int)
    for count in np.unique(counts):
        nodes, weights = roots_hermitenorm(4)
        if count > 4:
            nodes = np.linspace(-quantile - 4, quantile + 4, count)
            weights = np.exp(-(nodes**2) / 2)
        rows = counts == count
        weights = weights / weights.sum()
        arrays = [array[rows] for array in (score, std, search.centre, search.width)]
        for end, depth in zip(ends, (-quantile, quantile), strict=True):
            solve = partial(_smooth_quantile, cdf, nodes, weights, depth, search.positive)
            end[rows] = in_batches(solve, *arrays, size=2**17 // count)
    return ends


def _smooth_quantile(
    cdf: Cdf,
    nodes: Array,
    weights: Array,
    depth: float,
    positive: bool,
    score: Array,
    std: Array,
    centre: Array,
    width: Array,
) -> Array:
    scores = score[:, None] + np.outer(std, nodes)

    def excess(place: Array, rows: Array) -> Array:
        """In standard deviations, in which it is nearly straight."""
        y = np.repeat(np.exp(place) if positive else place, len(nodes))
        shares = np.nan_to_num(cdf(y, scores[rows].ravel()), nan=1).reshape(len(rows), -1)
        return np.asarray(ndtri((shares @ weights).clip(ndtr(-30), ndtr(8))) - depth)

    rows = np.arange(len(score))
    places = np.full(len(score), -np.inf)
    if positive:
        rows = rows[excess(places, rows) < 0]
    places[rows] = _rising_root(excess, rows, (centre + depth * width)[rows], width[rows])
    return np.exp(places) if positive else places


def _rising_root(
    function: Callable[[Array, Array], Array], rows: Array, place: Array, width: Array
) -> Array:
    """Each row's root of a rising function, by secants within a bracket.

    The function rises by about 1 over `width`.
    """
    roots = place.copy()
    live = np.arange(len(rows))
    low, high = np.full((2, len(rows)), [[-np.inf], [np.inf]])
    step = width
    last = None
    for count in range(300):
        if not len(live):
            break
        value = function(place, rows[live])
        low, high = np.where(value < 0, [place, high], [low, place])
        slope = 1 / width if last is None else (value - last) / step
        step = -value / np.fmax(slope, abs(value / step) / 4 + 1e-300)
        settled = abs(step) <= 1e-9 * width[live] + 1e-15 * abs(place)
        astray = ~((low < place + step) & (place + step < high)) | (count > 8 and count % 2 == 1)
        step = np.where(astray & ~settled & (high - low < np.inf), (low + high) / 2 - place, step)
        roots[live] = place = place + step
        going = ~settled & (high - low > 1e-9 * width[live])
        live, place, step, last, low, high = (
            v[going] for v in (live, place, step, value, low, high)
        )
    return roots
