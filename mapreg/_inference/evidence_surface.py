"""The log-evidence of Gaussian priors in groups, with its gradient and curvature.

It is exact for a quadratic term, and Laplace's approximation for any other.
"""

from dataclasses import replace
from math import exp, log, pi
from typing import NamedTuple

import numpy as np

from mapreg._linalg.factors import Factor, inverse_root
from mapreg._linalg.hessian import Hessian
from mapreg._objective.log_likelihood import LogLikelihood, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._priors.penalty import Penalty
from mapreg._solvers import Settings, maximise
from mapreg._typing import Array

# The determinant is not stationary at the mode, so the mode must be found to many digits.
TIGHT = Settings(tol=1e-18, max_iter=60)
NUDGE = 1e-4  # of a central difference, whose error is then about 1e-9


def information(term: LogLikelihood, curvature: Hessian) -> Array:
    """The curvature's diagonal about the columns' exact means, whatever the rows' shift."""
    if not isinstance(term, RowsLogLikelihood) or not term.origin.intercept:
        return curvature.diagonal
    weights = np.ones(term.design.n_rows) if term.weights is None else term.weights
    squares = term.design.squares(weights[None] / weights.sum())[0]
    shares = np.append(1, term.design.variances(term.weights)) * inverse_root(squares) ** 2
    return np.asarray(curvature.diagonal * np.tile(shares, term.shape[0]))


class Site(NamedTuple):
    """The mode at one `place`: each group's log-variance, then the noise's."""

    place: Array
    value: float
    point: Point
    ridge: Array
    curvature: Hessian
    factor: Factor


class EvidenceSurface:
    """`groups` marks each group's coefficients, whose variances in `unit` are to be multiplied.

    A Gaussian coefficient in no group keeps its variance relative to the noise's. `weight` is
    the rows' total, and zero if the likelihood has no noise.
    """

    def __init__(self, term: LogLikelihood, unit: Penalty, groups: Array, weight: float) -> None:
        self.term, self.unit, self.groups, self.weight = term, unit, groups, weight
        self.held = unit.precision > 0
        self.centre = term.at(term.start() + unit.mean)
        self.first_curvature = term.curvature(self.centre)
        self.first_curvature.explicit |= term.quadratic
        self.theta: Array | None = None

    def ridge(self, place: Array) -> Array:
        return np.asarray(self.unit.precision * np.exp((place[-1] - place[:-1]) @ self.groups))

    def rough(self, place: Array, count: float) -> tuple[float, float]:
        """The log-evidence of the term's first quadratic model, up to a constant.

        If the noise has a `count` of degrees of freedom, every variance is first moved by the
        best common amount, which is returned too.
        """
        ridge, gradient, variance = self.ridge(place), self.centre.gradient, exp(place[-1])
        factor = self.first_curvature.factor(ridge)
        misfit = -(2 * self.centre.value + float(gradient @ factor.solve(gradient))) / variance
        move = log(max(misfit / count, 1e-6)) if count else 0.0
        volume = float(np.log(ridge[self.held]).sum()) - factor.log_determinant()
        return (volume - misfit / exp(move) - count * move) / 2, move

    def at(self, place: Array) -> Site:
        term, ridge, variance = self.term, self.ridge(place), exp(place[-1])
        objective = LogPosterior(term, replace(self.unit, precision=ridge))
        if term.quadratic:
            step = self.first_curvature.factor(ridge).solve(self.centre.gradient)
            self.theta = self.centre.theta + step
        else:
            self.theta = maximise(objective, self.theta, TIGHT).point.theta
        point = term.at(self.theta)
        curvature = term.curvature(point, exact=True)
        factor = curvature.factor(ridge)
        log_determinant, rank = self._volume(factor)
        n_flat = rank - np.count_nonzero(self.held)
        value = np.log(ridge[self.held]).sum() - log_determinant
        value += (n_flat - self.weight) * log(2 * pi * variance)
        value = value / 2 + objective.value(point) / variance
        return Site(place, float(value), point, ridge, curvature, factor)

    def _volume(self, factor: Factor) -> tuple[float, int]:
        """The log-determinant and the rank, less what was lent to a softmax's common shifts."""
        log_determinant, (n_scores, _) = factor.log_determinant(), self.term.shape
        columns = np.flatnonzero([] if self.term.unanchored is None else self.term.unanchored)
        for column in columns:
            shift = np.zeros(self.term.shape)
            shift[:, column] = n_scores**-0.5
            lent = float(shift.ravel() @ factor.solve(shift.ravel()))
            log_determinant += log(lent) if lent > 0 else 0
        return log_determinant, factor.rank - len(columns)

    def derivatives(self, site: Site) -> tuple[Array, Array]:
        """The gradient, and the Hessian but for what it owes to a curvature that varies."""
        place, _, point, ridge, _, factor = site
        away, variance = point.theta - self.unit.mean, exp(place[-1])
        pulls = self.groups * (ridge * away)
        drifts = np.array([factor.solve(pull) for pull in pulls]).reshape(pulls.shape)
        sizes = pulls @ away / variance
        freedoms = self.groups @ (1 - factor.shrinkage())
        gradient = (sizes - freedoms) / 2
        hessian = self._overlaps(site, freedoms) / 2 + pulls @ drifts.T / variance
        hessian -= np.diag(sizes + freedoms) / 2
        if not self.term.quadratic:
            gradient -= [self._volume_slope(site, drift) / 2 for drift in drifts]
        # So far each variance is relative to the noise's.
        misfit = (float(ridge @ away**2) - 2 * point.value) / variance
        count = self.weight - factor.rank + np.count_nonzero(self.held)
        gradient = np.append(gradient, (misfit - count) / 2)
        hessian = np.block([[hessian, -sizes[:, None] / 2], [-sizes / 2, -misfit / 2]])
        chain = np.eye(len(place))
        chain[:-1, -1] = -1
        return gradient @ chain, chain.T @ hessian @ chain

    def _overlaps(self, site: Site, freedoms: Array) -> Array:
        """The sum of squares of each block of the hat matrix, in units of the priors' scales."""
        if site.curvature.wide:  # its inverse would be far larger than the data
            slopes = []
            for group in self.groups:
                nudged = site.curvature.factor(site.ridge * np.exp(-1e-5 * group))
                slopes.append((self.groups @ (1 - nudged.shrinkage()) - freedoms) / 1e-5)
            return np.asarray(np.diag(freedoms) - (np.array(slopes) + np.transpose(slopes)) / 2)
        hat, roots = site.factor.inverse(), np.sqrt(site.ridge)
        hat *= roots
        hat *= roots[:, None]
        hat.flat[:: len(hat) + 1] -= 1
        return np.asarray(self.groups @ np.square(hat, out=hat) @ self.groups.T)

    def _volume_slope(self, site: Site, drift: Array) -> float:
        """How the log-determinant changes as the mode moves by `drift`."""
        reach = self.term.line(site.point, site.point.theta + drift).reach or 1.0
        nudge, volumes = NUDGE / reach, []
        for sign in 1, -1:
            point = self.term.at(site.point.theta + sign * nudge * drift)
            factor = self.term.curvature(point, exact=True).factor(site.ridge)
            volumes.append(self._volume(factor)[0])
        return (volumes[0] - volumes[1]) / (2 * nudge)
