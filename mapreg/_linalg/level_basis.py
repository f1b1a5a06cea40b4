"""Coordinates in which a level's effects are alike and unrelated, whatever their columns' units.

A covariance is sought there as F F', with F lower triangular. So a correlation of one, or a
variance of zero, is an ordinary point (Bates et al. 2015).
"""

from typing import NamedTuple, Self

import numpy as np

from mapreg._linalg.factors import EPS, inverse_root, triangle
from mapreg._typing import Array

COLLINEAR = 1e-11  # an eigenvalue of the effects' correlation matrix that rounding would swamp
UNSEEN = 1e-3  # the scale of a direction that the rows do not show
LEAST_FLOOR = 1e-6


class LevelBasis(NamedTuple):
    """Effects are `whitening` times the coordinates.

    A singular covariance has no precision matrix, so each coordinate's variance is raised by
    `floor` times its sampling variance. That is as little as the columns' condition allows.
    """

    whitening: Array
    floor: float
    seen: Array  # the whitening, without any direction that the rows do not show
    is_collinear: bool

    @classmethod
    def of(cls, moments: Array) -> Self:
        """In which these second moments of the effects' columns become the identity."""
        units = inverse_root(moments.diagonal())
        units[units == 0] = 1
        values, vectors = np.linalg.eigh(moments * units * units[:, None])
        seen = values > COLLINEAR
        stretches = np.where(seen, inverse_root(values), UNSEEN)
        floor = max(30 * (EPS / values[seen].min(initial=1)) ** 0.5, LEAST_FLOOR)
        whitening = units[:, None] * (vectors * stretches @ vectors.T)
        shown = units[:, None] * (vectors * (stretches * seen) @ vectors.T)
        return cls(whitening, min(floor, 0.01), shown, not seen.all())

    def floored(self, factor: Array, sampling_variance: float = 1.0) -> Array:
        """The Cholesky factor of `factor @ factor.T` plus the floor."""
        least = (self.floor * sampling_variance) ** 0.5
        return lower_root(np.hstack([factor, least * np.eye(len(factor))]))

    def root(self, factor: Array) -> Array:
        """The Cholesky factor of the effects' own covariance."""
        return lower_root(self.whitening @ factor)


def lower_root(root: Array) -> Array:
    """The Cholesky factor of `root @ root.T`, by QR, which keeps the digits of a narrow axis."""
    lower = triangle(np.asfortranarray(root.T)).T
    return np.asarray(lower * np.where(lower.diagonal() < 0, -1, 1))


def factor_from(entries: Array) -> Array:
    """The lower triangular matrix with these entries, row after row."""
    size = int((2 * len(entries)) ** 0.5)
    factor = np.zeros((size, size))
    factor[np.tril_indices(size)] = entries
    return factor
