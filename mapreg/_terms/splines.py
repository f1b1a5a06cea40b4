"""Cubic B-splines on equally spaced knots: the basis of a P-spline (Eilers and Marx 1996)."""

import numpy as np

from mapreg._typing import Array

# Row p holds the coefficients of t**p in the four pieces that are not zero on an interval.
PIECES = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


def cubic_basis(x: Array, size: int, low: float, high: float) -> Array:
    """`size` functions, by row of x. Outside the knots each goes on along its tangent."""
    n_intervals = size - 3
    position = (x - low) / (high - low) * n_intervals
    inside = position.clip(0, n_intervals)
    interval = np.minimum(inside.astype(np.intp), n_intervals - 1)
    t, beyond = inside - interval, position - inside
    powers = np.column_stack(
        [np.ones(len(t)), t + beyond, t * (t + 2 * beyond), t * t * (t + 3 * beyond)]
    )
    basis = np.zeros((len(x), size))
    np.put_along_axis(basis, interval[:, None] + np.arange(4), powers @ PIECES, axis=1)
    return basis
