"""Equal rows as one row with their total weight, which is the same likelihood."""

from functools import lru_cache

import numpy as np

from mapreg._linalg.factors import inverse_root
from mapreg._matrix import DesignMatrix
from mapreg._matrix.base import spread_rows
from mapreg._planner.shortcuts import FEW_DISTINCT
from mapreg._typing import Array

SAMPLE = 4  # times the root of the rows; if they are worth merging, it holds 40 equal pairs
GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # of Knuth's multiplicative hash


def merged(
    design: DesignMatrix, y: Array, weights: Array | None
) -> tuple[DesignMatrix, Array, Array | None]:
    """The distinct rows and their weights if they are few, and otherwise the rows as they are."""
    most = FEW_DISTINCT * design.n_rows
    mix = _mixture(design.n_columns).copy()
    spread = design.rough_variance()
    mix[design.intercept :] *= np.where(spread > 0, inverse_root(spread), 1)

    def keys(part: DesignMatrix, targets: Array) -> Array:
        # A small array's own `times` would write it out, for this one product.
        return np.asarray(DesignMatrix.times(part, mix[None])[0] + targets)

    rows = spread_rows(design.n_rows, min(int(SAMPLE * design.n_rows**0.5), design.n_rows))
    if (expected := _richness(keys(design.with_rows(rows), y[rows]))) > most:
        return design, y, weights
    # Each row finds one with its key in a hash table, and stands for itself unless they are equal.
    every = np.arange(design.n_rows)
    bits = min(int(64 * expected), design.n_rows).bit_length()
    places = keys(design, y).view(np.uint64)
    places *= GOLDEN
    places >>= np.uint64(64 - bits)
    table = np.empty(2**bits, dtype=np.intp)
    table[places.view(np.int64)] = every
    twins = table[places.view(np.int64)]
    if np.count_nonzero(twins == every) > most:  # the sample misjudged them
        return design, y, weights
    np.copyto(twins, every, where=(y[twins] != y) | ~design.equal_rows(twins))
    rows = np.flatnonzero(twins == every)
    if len(rows) > most:
        return design, y, weights
    mass = np.bincount(twins, weights, design.n_rows)[rows].astype(float)
    return design.with_rows(rows), y[rows], mass


@lru_cache(maxsize=4)
def _mixture(count: int) -> Array:
    """Coefficients under which unequal rows have unequal scores."""
    return np.random.default_rng(0).uniform(1, 2, count)


def _richness(keys: Array) -> float:
    """How many distinct values there are, unseen ones included (Chao 1984)."""
    counts = np.unique(keys, return_counts=True)[1]
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    return float(len(counts) + once * (once - 1) / (2 * twice + 2))
