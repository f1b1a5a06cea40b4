"""Symmetric and triangular matrices in half the space, for saving."""

from typing import Any

import numpy as np

from mapreg._typing import Array

LARGE = 2**10  # entries


def packed(value: Any, done: dict[int, Any]) -> Any:
    """Plain data with its large matrices as tagged dicts. `done` keeps shared ones shared."""
    if type(value) is dict:
        return {name: packed(part, done) for name, part in value.items()}
    if type(value) is list:
        return [packed(part, done) for part in value]
    if not (isinstance(value, np.ndarray) and value.ndim == 2 and value.size >= LARGE):
        return value
    if id(value) not in done:
        upper = ~np.tri(len(value), value.shape[1], -1, dtype=bool)
        mirrored = bool(value[~upper].any())
        halves = not mirrored or _is_symmetric(value)
        done[id(value)] = {"_upper": [value[upper], value.shape, mirrored]} if halves else value
    return done[id(value)]


def unpacked(value: Any, done: dict[int, Any]) -> Any:
    if type(value) is list:
        return [unpacked(part, done) for part in value]
    if type(value) is not dict:
        return value
    if "_upper" not in value:
        return {name: unpacked(part, done) for name, part in value.items()}
    if id(value) not in done:
        entries, (n_rows, n_columns), mirrored = value["_upper"]
        done[id(value)] = matrix = np.zeros((n_rows, n_columns))
        upper = ~np.tri(n_rows, n_columns, -1, dtype=bool)
        matrix[upper] = entries
        if mirrored:
            matrix.T[upper] = entries
    return done[id(value)]


def _is_symmetric(matrix: Array) -> bool:
    """To rounding."""
    if matrix.shape[0] != matrix.shape[1]:
        return False
    units = np.sqrt(abs(matrix.diagonal()))
    return bool((abs(matrix - matrix.T) <= 1e-13 * np.outer(units, units)).all())


def less_block(matrix: Array, other: Array) -> Any:
    """A tagged dict of the rest, if `other` is its leading block, or is but for a first border."""
    for start in 0, 1:
        n_rows, n_columns = (block := other[start:, start:]).shape
        if block.size and np.array_equal(matrix[:n_rows, :n_columns], block):
            return {"_borders": [start, matrix[:n_rows, n_columns:], matrix[n_rows:]]}
    return matrix


def with_block(borders: list[Any], other: Array) -> Array:
    start, right, below = borders
    if not (start or right.size or below.size):
        return other
    return np.block([[other[start:, start:], right], [below]])
