"""Where an array's columns lie and how far they spread, mostly from a few of its rows."""

import numpy as np

from mapreg._matrix.base import (
    CACHED_ENTRIES,
    FAR,
    SQUARABLE,
    WILD,
    largest_entries,
    require_squarable,
    rounding_of,
    spread_places,
    spread_rows,
)
from mapreg._matrix.gather import summary
from mapreg._planner.costs import Size
from mapreg._planner.shortcuts import gathers_for_one_pass
from mapreg._typing import Array


def centre_of(
    X: Array, weights: Array | None, intercept: bool
) -> tuple[Array, Array, Array | None]:
    """A shift near enough to the mean to keep every digit, the spread, and `_constant`'s mask."""
    n_rows, n_columns = X.shape
    count = min(n_rows, max(16, min(256, n_rows // 16, CACHED_ENTRIES // max(n_columns, 1))))
    if weights is None:
        rows = spread_rows(n_rows, count)
    else:
        totals = np.cumsum(weights)  # from just past zero, where a row of any weight lies
        rows = np.searchsorted(totals, (spread_places(count) + 1e-3) % 1 * totals[-1], side="right")
    sample = np.ascontiguousarray(X[rows], float)
    shift, spread, largest, smallest = summary(sample, intercept)
    shift = shift.copy()  # a model keeps it
    most, least = largest.max(initial=0), smallest.min(initial=np.inf)
    if not 1 / SQUARABLE < least <= most < SQUARABLE:
        only_tails = ((largest > 0) & (largest <= 1 / SQUARABLE)).any()  # may be all that was seen
        require_squarable(largest_entries(X) if only_tails else largest)
    if most > WILD**1.5 * least:
        # A column that is mostly zero has only the other columns to be compared with.
        smallest = summary(sample[:: max(count // 8, 1)].copy(), False)[3]
        smallest[smallest >= largest] = smallest.min()
        if (uneven := largest > WILD**1.5 * smallest).any():
            sample[:, uneven] = _without_wild_entries(sample[:, uneven])
            shift, spread, *_ = summary(sample, intercept)
    if not np.count_nonzero(spread <= rounding_of(shift, X.dtype)):
        return shift, spread, None
    # A standardised dummy that the sample missed looks like a constant, far from zero.
    unseen = (spread == 0) & (shift != 0)
    n_unseen = int(np.count_nonzero(unseen))
    if X.dtype == float and count < n_rows and n_unseen > n_columns // 20:
        read = unseen if gathers_for_one_pass(Size(n_rows, n_columns), n_unseen) else slice(None)
        spread[unseen] = _spread_about(X[:, read], shift[read], weights)[unseen[read]]
    constant = _constant(X, shift, (spread <= rounding_of(shift, X.dtype)) & (shift != 0))
    spread = spread if constant is None else spread * ~constant
    return shift, spread, constant


def _spread_about(X: Array, shift: Array, weights: Array | None) -> Array:
    """Each column's spread about `shift`, or zero where the shift is too large to tell it."""
    if weights is None:
        weights = np.ones(len(X))
        squares = np.einsum("ij,ij->j", X, X)
    else:
        squares = np.einsum("i,ij,ij->j", weights, X, X)
    variance = (squares - 2 * shift * (weights @ X)) / weights.sum() + shift**2
    return np.sqrt(np.where((variance > (shift / FAR) ** 2) & (variance < np.inf), variance, 0))


def _without_wild_entries(sample: Array) -> Array:
    """The sample with the median in place of each entry that is far beyond a typical one."""
    median = _median(sample)
    away = abs(sample - median)
    return np.where(away > WILD * _median(away), median, sample)


def _median(sample: Array) -> Array:
    ranked = np.sort(sample, axis=0)  # for so few rows, several times as quick as numpy's own
    return np.asarray((ranked[len(sample) // 2] + ranked[(len(sample) - 1) // 2]) / 2)


def _constant(X: Array, shift: Array, suspects: Array) -> Array | None:
    """A mask of the suspected columns that vary only by rounding; None if there are none."""
    if not suspects.any():
        return None
    columns = np.flatnonzero(suspects)
    furthest = np.zeros(len(shift))
    start = 0
    while len(columns) and start < len(X):
        rows = slice(start, start := start + CACHED_ENTRIES // len(columns) + 1)
        away = abs(X[rows, columns] - shift[columns]).max(axis=0)
        furthest[columns] = np.maximum(furthest[columns], away)
        columns = columns[away <= rounding_of(shift[columns], X.dtype)]
    columns = columns[furthest[columns] > 0]
    return np.isin(np.arange(len(shift)), columns) if len(columns) else None
