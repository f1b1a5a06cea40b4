"""Checks on parameters and data, whose errors name the first bad entry."""

import numpy as np
from numpy.typing import ArrayLike

from mapreg._typing import Array


def require(holds: Array | np.bool_, problem: str) -> None:
    """Raise a ValueError unless `holds` everywhere; `problem` has ``{at}`` for the place."""
    if not np.all(holds):
        index = np.argwhere(~np.atleast_1d(holds))[0]
        at = f" at index {', '.join(map(str, index))}" if np.ndim(holds) else ""
        raise ValueError(problem.format(at=at))


def finite(name: str, value: ArrayLike) -> Array:
    """Return `value` as a new array of finite floats."""
    try:
        given = np.asarray(value)
        if given.dtype.kind in "cmM":  # numpy would cast these, and lose a part or the unit
            raise TypeError(f"got dtype {given.dtype}")
        array = given.astype(np.float64)
        if np.ma.is_masked(value):
            array[np.ma.asarray(value).mask] = np.nan
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold real numbers, none missing: {error}") from error
    require(np.isfinite(array), name + " is missing or infinite{at}.")
    return array


def positive(name: str, value: ArrayLike) -> Array:
    """Return `value` as a new array of positive floats."""
    array = finite(name, value)
    require(array > 0, name + " must be positive, but is zero or negative{at}.")
    return array


def non_negative(name: str, value: ArrayLike) -> Array:
    """Return `value` as a new array of floats that are zero or more."""
    array = finite(name, value)
    require(array >= 0, name + " must be zero or more, but is negative{at}.")
    return array


def broadcast(**arrays: ArrayLike) -> list[Array]:
    """Return read-only views of the arrays in their common shape."""
    try:
        shape = np.broadcast_shapes(*map(np.shape, arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {np.shape(array)}" for name, array in arrays.items())
        raise ValueError(f"These shapes do not broadcast together: {shapes}.") from None
    return [np.broadcast_to(array, shape) for array in arrays.values()]
