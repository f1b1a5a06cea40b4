"""Preconditioned conjugate gradients (Hestenes and Stiefel 1952)."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mapreg._typing import Array

ROUNDING = 1e-28  # a squared residual, as a share of the first, that is only rounding


class Iterate(NamedTuple):
    """One iterate of conjugate gradients. The next overwrites its arrays."""

    step: Array
    increase: float  # of the quadratic, since the start
    share: float  # the squared residual, as a share of the first
    residual: Array


def conjugate_gradients(
    times: Callable[[Array], Array], precondition: Callable[[Array], Array], gradient: Array
) -> Iterator[Iterate]:
    """Maximise a concave quadratic from products alone. The caller decides when to stop."""
    step = np.zeros_like(gradient)
    residual = gradient.copy()
    increase = 0.0
    direction = precondition(residual).copy()
    first = size = float(residual @ direction)
    while size > ROUNDING * first:
        product = times(direction)
        curvature = float(direction @ product)
        if curvature <= 0:
            return
        length = size / curvature
        step += length * direction
        product *= length
        residual -= product
        scaled = precondition(residual)
        increase += length * size / 2
        previous = size
        size = max(float(residual @ scaled), 0.0)
        yield Iterate(step, increase, size / first, residual)
        direction *= size / previous
        direction += scaled
