"""Expectation propagation (Minka 2001): a Gaussian in place of each prior that is not one.

Each stand-in, or site, is tuned until the Gaussian posterior has the mean and variance that the
true prior would give that coefficient. Only the likelihood's Hessian is needed; but if the rows
are at hand, each may have a site too.
"""

import warnings
from typing import Any, NamedTuple, Protocol

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from mapreg._linalg.covariance import Covariance
from mapreg._linalg.factors import inverse_root, reciprocal
from mapreg._linalg.hessian import Coupling, Hessian
from mapreg._posterior.tilted import Factors, Tilted
from mapreg._priors.groups import Groups
from mapreg._typing import Array

TOL = 1e-4  # the mismatch of moments, in standard deviations, at which to stop
TOLERABLE = 0.05  # the mismatch above which running out of sweeps deserves a warning
MAX_SWEEPS = 200
SWEEP_SLACK = 10  # the posterior's move in a sweep of the rows' sites is divided by this


class LocalLikelihood(NamedTuple):
    """A log-likelihood to second order about `theta`, times the noise's `variance`.

    `squares` sums the squared residuals at `theta`. `weight` is infinite if the noise is known.
    """

    theta: Array
    gradient: Array
    hessian: Hessian
    variance: float
    squares: float
    weight: float


class Propagated(NamedTuple):
    """A Gaussian posterior, and the exact marginals' forms."""

    mean: Array
    covariance: Covariance
    precision: Array  # the diagonal that the priors add to the likelihood's
    variance: float
    df: float  # left to the noise
    marginals: list[Tilted]
    pull: Array  # the gradient, at the mean, of the priors or their sites
    information: Hessian  # the likelihood's, or its sites'


class Sites(Protocol):
    """A Gaussian site for each row, expanded about the same theta as the likelihood."""

    def quadratic(self) -> tuple[Array, Hessian]:
        """The gradient and the Hessian of the sum of the sites."""

    def tilt(self, step: Array, covariance: Covariance) -> float:
        """Find the sites that match this posterior's moments, and return the mismatch."""

    def move(self, share: float) -> None:
        """Move each site by this share of the change that `tilt` found."""

    def skewness(self, axes: Any, covariance: Covariance) -> Array:
        """The skewness of each row of axes @ theta, which Gaussian sites leave out."""


def propagate(
    likelihood: LocalLikelihood,
    precision: Array,
    coupling: Coupling | None,
    factors: list[Factors],
    groups: Groups | None,
    rows: Sites | None = None,
) -> Propagated:
    """Refine the sites of `factors`, from these precisions and a posterior centred on the mode.

    A noise that is not known moves with them, to the variance at which the evidence peaks.
    """
    theta, gradient, hessian, variance, squares, weight = likelihood
    precision = precision.copy()
    slope = -gradient / variance  # of the sites, at theta
    grouped = np.arange(0) if groups is None else np.flatnonzero(groups.labels)
    slope[grouped] = -precision[grouped] * theta[grouped]
    free = precision < np.inf
    damping = 0.7
    last = np.inf
    least = np.inf
    before = None  # the last sweep's means and widths
    for _ in range(MAX_SWEEPS):
        gradient, hessian = rows.quadratic() if rows else (gradient, hessian)
        whole = hessian.plus(coupling and coupling.scaled(variance))
        covariance = Covariance.of(whole, precision * variance, variance)
        step = covariance.times(gradient / variance + slope)
        width = covariance.widths
        df = weight - float((1 - precision[free] * width[free] ** 2).sum())
        marginals = []
        changes = []
        mismatch = rows.tilt(step, covariance) if rows else 0.0
        if rows and before is not None:
            # Small changes in the sites of many like rows can add up to a large move.
            moved = abs(np.array([step, width]) - before) * reciprocal(width)
            mismatch = max(mismatch, float(moved.max()) / damping / SWEEP_SLACK)
        before = np.array([step, width])
        for priors in factors:
            at = step[priors.places]
            sd = width[priors.places]
            site = precision[priors.places]
            cavity = np.maximum(sd**-2 - site, 0)
            lean = site * at - slope[priors.places]
            tilted = Tilted(priors, theta[priors.places] + at, lean, cavity, sd)
            wanted = np.maximum(tilted.width**-2 - cavity, _least_precision(tilted))
            pull = (cavity + wanted) * tilted.offset - lean + wanted * at
            errors = np.maximum(abs(tilted.offset) / sd, abs(wanted - site) * sd**2 / 2)
            mismatch = max(mismatch, float(errors.max()))
            marginals.append(tilted)
            changes.append((priors.places, wanted - site, pull - slope[priors.places]))
        if groups is not None:
            wanted, pull = group_sites(groups, theta + step, width)
            change = (wanted - precision)[grouped]
            sd = width[grouped]
            lacking = (pull + wanted * step - slope)[grouped]
            errors = np.maximum(abs(change) * sd**2, abs(lacking - change * step[grouped]) * sd)
            mismatch = max(mismatch, float(errors.max()))
            changes.append((grouped, change, lacking))
        ratio = 1.0
        if 1 <= df < np.inf:
            residual = squares - step @ (2 * gradient - hessian.times(step))
            # Without a floor, a perfect fit would shrink the noise's variance for ever.
            ratio = max(residual / df, likelihood.variance / 100) / variance
        mismatch = max(mismatch, abs(ratio - 1) / 2)
        if mismatch < least or least == np.inf:
            pulls = slope - np.where(free, precision, 0) * step
            best = Propagated(
                theta + step, covariance, precision.copy(), variance, df, marginals, pulls, hessian
            )
            least = mismatch
        if mismatch < TOL:
            break
        # All sites move at once, which overshoots where columns are alike.
        damping = max(damping * 0.5, 0.05) if mismatch > last else min(damping * 1.2, 1)
        last = mismatch
        variance = variance * ratio**damping
        for index, precision_change, slope_change in changes:
            precision[index] += damping * precision_change
            slope[index] += damping * slope_change
        if rows:
            rows.move(damping)
    if not least < TOLERABLE:
        warnings.warn(
            "Expectation propagation did not settle, so the posterior is only rough. It may have "
            "several modes: drop near-duplicate columns, or use a prior with lighter tails.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return best


def group_sites(groups: Groups, mean: Array, width: Array) -> tuple[Array, Array]:
    """The curvature and the slope of each group's norm, smoothed by the posterior's spread.

    The norm is taken at its root mean square (Girolami 2001). That understates the prior's own
    variance, which the factor here restores.
    """
    squares = groups.sums(mean**2) + groups.sums(width**2) * (
        1 + 1 / np.bincount(groups.labels, minlength=len(groups.weights)).clip(1)
    )
    inverse = inverse_root(squares)[groups.labels]
    stiffness = groups.weights[groups.labels] * inverse
    return stiffness * (1 - (mean * inverse) ** 2), -stiffness * mean


def _least_precision(tilted: Tilted) -> Array | float:
    """A heavy tail can ask for a negative precision, which would leave like columns adrift.

    It gets that of a Gaussian a few times as wide as the coefficient is far from the prior's mean.
    """
    priors = tilted.factors
    if priors.family.concave:
        return 0.0
    distance = np.hypot(tilted.centre + tilted.offset - priors.mean, tilted.width)
    return np.asarray(np.where(np.isinf(priors.scale), 0, 0.1 / distance**2))
