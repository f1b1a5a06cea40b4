"""How the information of a log-likelihood with one score changes with the coefficients.

With it, the expansion of rows that are gone can follow the mode as later rows move it.
"""

from dataclasses import replace
from functools import partial
from operator import add
from typing import Any, NamedTuple

import numpy as np

from mapreg._likelihoods import Family
from mapreg._linalg.factors import inverse_root
from mapreg._matrix import design_matrix
from mapreg._objective.blocks import BlocksLogLikelihood
from mapreg._objective.expansion import Expansion
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.origin import Origin
from mapreg._typing import Array

MAX_COLUMNS = 40  # it costs a Gram matrix for each, which here is what the chunk's fit does
TRUSTED = 0.9  # a relative change of curvature; from 1, none might be left
NUDGE = 1e-4  # in the score's units, for a central difference that is good to eight digits


class Skew(NamedTuple):
    """The derivative of the information, in the coordinates of `origin`."""

    origin: Origin
    cube: Array

    @classmethod
    def of(cls, rows: LogLikelihood, theta: Array) -> "Skew | None":
        """The skew at theta, in one pass; None where the cube would be too large, or overflows."""
        if not rows.layout.is_glm or len(rows.origin.shift) > MAX_COLUMNS:
            return None
        assert isinstance(rows, BlocksLogLikelihood)  # as a chunk of so few columns is
        summarise = partial(_block_cube, rows.likelihood, rows.origin, theta)
        cube: Array = rows.blocks.reduce(summarise, add)
        return cls(rows.origin, cube) if np.isfinite(cube).all() else None

    def about(self, origin: Origin) -> "Skew":
        move = Origin(origin.layout, self.origin.shift - origin.shift)
        cube = self.cube
        for _ in range(3):
            cube = move.raw_gradient(cube).transpose(1, 2, 0)
        return Skew(origin, cube)

    def plus(self, other: "Skew") -> "Skew":
        return Skew(self.origin, self.cube + other.about(self.origin).cube)

    def correction(self, old: Expansion, theta: Array) -> Expansion | None:
        """What the quadratic `old` misses at `theta`; None if that is too far to extrapolate."""
        move = theta - old.theta
        change = self.about(old.origin).cube @ move
        scale = inverse_root(old.matrix.diagonal())
        sizes, axes = np.linalg.eigh(old.matrix * scale * scale[:, None])
        units = scale[:, None] * axes * inverse_root(np.where(sizes > 1e-10, sizes, 0))
        relative = units.T @ change @ units
        if not (np.isfinite(relative).all() and np.linalg.norm(relative, 2) <= TRUSTED):
            return None
        gradient = -change @ move / 2
        value = float(gradient @ move) / 3
        return replace(old, theta=theta, value=value, gradient=gradient, matrix=change)


def _block_cube(
    likelihood: Family,
    origin: Origin,
    theta: Array,
    X: Any,
    y: Array,
    weights: Array | None,
) -> Array:
    design = design_matrix(X, weights, origin.intercept)
    block_origin = Origin(origin.layout, design.shift)
    score = design.times(block_origin.table(block_origin.from_raw(origin.to_raw(theta))))
    nudge = NUDGE * likelihood.score_unit(y, score[0])
    response = likelihood.bind(y, weights)
    above, below = (
        likelihood.row_information(response, score + way * nudge).diagonal[0] for way in (1, -1)
    )
    slope = (above - below) / (2 * nudge)
    slope = slope if weights is None else np.where(weights, slope, 0) * weights
    cube = np.zeros((design.n_columns,) * 3)
    for run, block in design.blocks(None):
        for column, values in enumerate(block.T * slope[run]):
            cube[column] += (block.T * values) @ block
    return Skew(block_origin, cube).about(origin).cube
