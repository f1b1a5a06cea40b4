"""Maximise a concave quadratic from products alone."""

from collections.abc import Callable, Iterator

import numpy as np

from mapreg._typing import Array


def conjugate_gradients(
    times: Callable[[Array], Array], precondition: Callable[[Array], Array], gradient: Array
) -> Iterator[tuple[Array, float, float]]:
    """Yield each iterate, what it gained, and its squared residual as a share of the first.

    The caller decides when to stop. The sequence ends by itself when only rounding is left.
    """
    step, residual = np.zeros_like(gradient), gradient.copy()
    direction = precondition(residual)
    first = size = float(residual @ direction)
    while size > 1e-28 * first:
        product = times(direction)
        bend = float(direction @ product)
        if bend <= 0:
            return
        length = size / bend
        step += length * direction
        residual -= length * product
        scaled = precondition(residual)
        previous, size = size, max(float(residual @ scaled), 0.0)
        yield step, length * previous / 2, size / first
        direction = scaled + size / previous * direction
