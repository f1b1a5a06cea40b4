"""Summaries of y, a search that needs no link, and Stirling's series."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma, gammaln
from sklearn.utils import gen_batches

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


def small_counts(y: Array) -> Array | None:
    """Y as integers, if it holds whole numbers of which there must be far fewer than rows."""
    if not 0 <= y.min(initial=0) <= y.max(initial=0) < len(y) / 4:
        return None
    counts = y.astype(np.intp)
    return counts if (counts == y).all() else None


def tally_by_magnitude(y: Array, weights: Array | None) -> tuple[Array, Array]:
    """The mean and the weight of the values that share a sign and a power of two. It needs no sort.

    If none is positive, a 1 without weight stands for those that are yet to be seen.
    """
    y = np.ascontiguousarray(y, dtype=float)
    places = (y.view(np.uint64) >> np.uint64(52)).view(np.int64)
    mass = np.bincount(places, weights).astype(float)
    values = np.bincount(places, y if weights is None else y * weights)[mass > 0] / mass[mass > 0]
    if (values > 0).any():
        return values, mass[mass > 0]
    return np.append(values, 1), np.append(mass[mass > 0], 0)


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


def stirling_error(x: Any) -> Array:
    """What log(x!) has beyond Stirling's formula. In it, densities cancel nothing (Loader 2000)."""
    x = np.array(x, dtype=float, ndmin=1)
    square = x**-2.0
    error: Array = (1 / 12 - (1 / 360 - (1 / 1260 - square / 1680) * square) * square) / x
    small = x < 16
    x = x[small]
    error[small] = gammaln(x + 1) - (x + 0.5) * np.log(x) + x - np.log(2 * np.pi) / 2
    return error


def digamma_excess(y: Array, shape: Any) -> Array:
    """digamma(y + shape) - digamma(shape), less the difference of their logarithms."""
    series = y / (shape * (y + shape)) * (1 / 2 + (1 / shape + 1 / (y + shape)) / 12)
    direct = digamma(y + shape) - digamma(shape) - np.log1p(y / shape)
    return np.asarray(np.where(shape > 1e3, series, direct))


def trigamma_excess(x: Any) -> Array:
    """trigamma(x) - 1 / x, by six steps of its recurrence and then its asymptotic series."""
    square = (inverse := 1 / (x + 6)) ** 2
    series = 1 / 6 - (1 / 30 - (1 / 42 - (1 / 30 - 5 / 66 * square) * square) * square) * square
    steps = sum(1 / ((x + k) ** 2 * (x + k + 1)) for k in range(6))
    return np.asarray(square * (1 / 2 + series * inverse) + steps)


def rising(x: Any, count: Array) -> Array:
    """The sums over k < count of log(1 + k / x) and of 1 / (x + k).

    They keep their digits however large x is. Through the gamma function, count may be a fraction.
    """
    sums = np.zeros((2, len(count)))
    sums[1] = count / x
    if (rest := (count != 0) & (count != 1)).any():
        x, count = x[rest] if np.ndim(x) else x, count[rest]
        end, growth = x + count, np.log1p(count / x)
        sums[0, rest] = (end - 0.5) * growth - count + stirling_error(end) - stirling_error(x)
        sums[1, rest] = growth + digamma_excess(count, x)
    return sums


def rising_squares(x: Any, count: Array) -> Array:
    """As `rising`, the sum of 1 / (x + k)**2."""
    sums: Array = count / x / x
    if (rest := (count != 0) & (count != 1)).any():
        x, count = x[rest] if np.ndim(x) else x, count[rest]
        at_start, at_end = trigamma_excess(np.array(np.broadcast_arrays(x, x + count)))
        sums[rest] = count / (x * (x + count)) + at_start - at_end
    return sums


def in_batches(function: Callable[..., Array], *arrays: Array, size: int = 2048) -> Array:
    """A function that takes many numbers for each row, on a few rows at a time."""
    runs = gen_batches(len(arrays[0]), size) if len(arrays[0]) else []
    return np.concatenate([[], *(function(*(array[run] for array in arrays)) for run in runs)])
