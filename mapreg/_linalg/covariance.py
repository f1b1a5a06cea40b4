"""A posterior's covariance: the noise's variance times the inverse of a factor.

A fit corrects an inexact solve at its next step, and a standard error has no next step. So these
factors turn to QR sooner than `Hessian.factor` does. An infinite ridge gives a variance of zero.
"""

from contextlib import suppress
from typing import Any, Self

import numpy as np

from mapreg._caching import cached_property
from mapreg._linalg.anchors import AnchoredFactor, Anchors
from mapreg._linalg.banded import HELD
from mapreg._linalg.factors import (
    Cholesky,
    DenseFactor,
    DiagonalFactor,
    Factor,
    qr_factor,
    reciprocal,
)
from mapreg._linalg.hessian import DenseHessian, Hessian
from mapreg._linalg.partitioned import PartitionedFactor
from mapreg._linalg.schur import CoupledLevels, LevelsGram, levels_factor
from mapreg._linalg.woodbury import SpectralWoodbury
from mapreg._planner.costs import MAX_MATRIX_SIDE
from mapreg._typing import Array

LOOSE = 1e6  # times the median of curvature / ridge, beyond which Woodbury's difference cancels
TEN_DIGITS = 1e-6  # the least reciprocal condition at which Cholesky keeps them


class Covariance:
    """The covariance matrix `root @ root.T`, where root = deviation * the factor's inverse root."""

    def __init__(self, factor: Factor, deviation: float) -> None:
        self.factor = factor
        self.deviation = deviation

    @classmethod
    def of(cls, hessian: Hessian, ridge: Array, variance: float) -> Self:
        """`variance * inverse(hessian + diag(ridge))`."""
        return cls(_factor(hessian, ridge), variance**0.5)

    @property
    def root(self) -> Array:
        if (count := self.factor.n_normals) > MAX_MATRIX_SIDE + 1:
            raise ValueError(
                f"A whole covariance matrix is limited to {MAX_MATRIX_SIDE:,} coefficients, and "
                f"this model has {count:,}. Use summary, predict_interval or posterior_.sample."
            )
        return self.factor.inverse_root * self.deviation

    @cached_property
    def widths(self) -> Array:
        """The standard deviations."""
        return np.sqrt(self.factor.variances()) * self.deviation

    def widths_of(self, rows: Any) -> Array:
        """The standard deviation of each sparse row's product with the coefficients."""
        return np.sqrt(self.factor.variances_of(rows)) * self.deviation

    def of_rows(self, rows: Any) -> Array:
        """The covariance matrix of those products."""
        return self.factor.covariance_of(rows) * self.deviation**2

    def whitened(self, rows: Array, start: int = 0) -> Array:
        """`rows @ root`, for rows that cover the coefficients from `start` on."""
        stop = start + rows.shape[1]
        if isinstance(self.factor, DenseFactor):  # which saves the products with the padding
            return np.asarray(rows @ self.factor.inverse_root[start:stop] * self.deviation)
        padded = np.pad(rows, [(0, 0), (start, len(self.factor.ridge) - stop)])
        return self.factor.whitened(padded) * self.deviation

    def draws(self, normal: Array) -> Array:
        """`normal @ root.T`."""
        return self.factor.draws(normal) * self.deviation

    def times(self, rows: Array) -> Array:
        return self.draws(self.whitened(np.atleast_2d(rows))).reshape(rows.shape)

    def centred(self, moves: Array, means: Array) -> Self:
        """The covariance of theta - (means @ theta) @ moves, for a few rows of each."""
        return type(self)(_centred(self.factor, moves, means), self.deviation)


def _centred(factor: Factor, moves: Array, means: Array) -> Factor:
    return AnchoredFactor(factor, Anchors(moves, means, np.full(len(moves), np.inf)), factor.ridge)


def _factor(hessian: Hessian, ridge: Array) -> Factor:
    if isinstance(hessian, LevelsGram):
        return levels_factor(hessian, ridge, None, _dense_factor)
    if isinstance(hessian, CoupledLevels):
        if not (found := hessian.anchor(np.minimum(ridge, HELD))):
            return levels_factor(hessian.data, ridge, hessian.coupling, _dense_factor)
        # The intercept is held, and then takes the walk's level, which every report has at zero.
        anchor, coupling = found
        rest = levels_factor(hessian.data, np.append(np.inf, ridge[1:]), coupling, _dense_factor)
        return _centred(rest, anchor.moves, anchor.means)
    if hessian.wide and reciprocal(ridge).any():
        return _wide_factor(hessian, ridge)
    return _dense_factor(hessian, ridge)


def _wide_factor(hessian: Hessian, ridge: Array) -> Factor:
    """Woodbury's identity, with a Schur complement for the columns of a flat or `LOOSE` prior."""
    root = hessian.root()
    firm = reciprocal(ridge) > 0
    ratios = hessian.diagonal * reciprocal(ridge)
    firm &= ratios <= LOOSE * max(np.median(ratios[firm]), 1)
    others = np.flatnonzero(~firm & (ridge < np.inf))
    block = SpectralWoodbury(root[:, firm] * ridge[firm] ** -0.5, ridge[firm])
    whitened = block.kernel.whitened(root[:, others].T @ block.turn)
    loadings = (whitened @ block.explained * block.spread).T
    complement = _dense_factor(DenseHessian(root=whitened.T), ridge[others])
    return PartitionedFactor(ridge, np.flatnonzero(firm), others, block, loadings, complement)


def _dense_factor(hessian: Hessian, ridge: Array) -> Factor:
    free = np.flatnonzero(ridge < np.inf)
    if not len(free):
        return _Embedded(DiagonalFactor(ridge[free], ridge[free]), free, ridge)
    if len(free) < len(ridge):
        return _Embedded(_dense_factor(hessian.restricted(free), ridge[free]), free, ridge)
    with suppress(np.linalg.LinAlgError):
        factor = Cholesky(hessian.matrix, ridge)
        if factor.reciprocal_condition > TEN_DIGITS:
            return factor
    return qr_factor(hessian.root(), ridge)


class _Embedded(DenseFactor):
    """A factor of the `free` coefficients, among others that are held at zero."""

    def __init__(self, part: Factor, free: Array, ridge: Array) -> None:
        self.part = part
        self.ridge = ridge
        self.rank = part.rank
        self.inverse_root = np.zeros((len(ridge), part.n_normals))
        self.inverse_root[free] = part.inverse_root

    def log_determinant(self) -> float:
        return self.part.log_determinant()
