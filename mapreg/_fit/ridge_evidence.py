"""The evidence of a linear regression whose priors have one scale between them (MacKay 1992).

Along a spectrum it costs next to nothing, so the whole range is scanned for the highest peak.
Columns in unlike units often give it several.
"""

from collections.abc import Callable
from functools import partial
from math import log, pi
from typing import NamedTuple, TypeAlias

import numpy as np

from mapreg._fit.mode import Regression
from mapreg._fit.spectrum import Spectrum
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.quadratic import GramLogLikelihood, QRLogLikelihood
from mapreg._planner.costs import MANY_COLUMNS
from mapreg._planner.plan import Inexactness
from mapreg._priors.penalty import Penalty
from mapreg._typing import Array

# Noise variances, as shares of the variance of y.
LEAST = 1e-14  # the least that a Gram matrix can tell from zero
FAINT = 1e-6  # below this, a Gram matrix leaves it too few digits
SPENT = 1e-4  # degrees of freedom left, below which the residuals say nothing
REMOTE = 1e8  # an alpha this far beyond every eigenvalue fits as zero or infinity would
ZOOM = np.linspace(0, 1, 129)

Curve: TypeAlias = Callable[[Array], Array]


class Peak(NamedTuple):
    scale: float  # the factor on the priors' scales
    variance: float
    noise_known: bool
    log_evidence: float
    information: Array = np.empty((0, 0))  # in the log-variances that were free: prior, noise


class Coordinates(NamedTuple):
    """All that the evidence needs of a spectrum."""

    values: Array  # the positive eigenvalues
    squares: Array  # the target's squared coordinate along each eigenvector
    rest: float  # the target's sum of squares outside their span
    n_flat: int
    flat_log_determinant: float


def least_noise(log_likelihood: LogLikelihood) -> float:
    """The least share of y's variance that the data, as it is held, can tell from none."""
    if not isinstance(log_likelihood, QRLogLikelihood):
        return LEAST
    share = log_likelihood.unexplained / (2 * log_likelihood.null.loss or 1)
    return min(LEAST, LEAST**0.5 * share) if share > 100 * LEAST**2 else LEAST


def _coordinates(log_likelihood: LogLikelihood, penalty: Penalty) -> Coordinates:
    first = int(log_likelihood.origin.intercept)
    if (
        type(log_likelihood) is GramLogLikelihood
        and penalty.precision[first:].all()
        and not penalty.bounded
    ):
        # The usual case needs only the eigenvectors of the Gram matrix, if it is well conditioned.
        point = log_likelihood.at(penalty.mean)
        spread = penalty.precision[first:] ** -0.5
        matrix = log_likelihood.gram.matrix
        if len(matrix) < MANY_COLUMNS and not matrix[:first, first:].any():
            values, axes = np.linalg.eigh(matrix[first:, first:] * spread * spread[:, None])
            if values.min(initial=np.inf) > 1e-6 * values.max(initial=0):
                squares = (point.gradient[first:] * spread @ axes) ** 2 / values
                rest = max(-2 * point.value - squares.sum(), 0)
                return Coordinates(values, squares, rest, first, log(matrix[0, 0]) * first)
    spectrum = Spectrum.of([log_likelihood], penalty)
    seen = spectrum.values > 0
    squares = spectrum.along[0] ** 2
    flat = spectrum.flat_factor
    rest = float(spectrum.rest[0] + squares[~seen].sum())
    return Coordinates(
        spectrum.values[seen], squares[seen], rest, flat.rank, flat.log_determinant()
    )


class RidgeEvidence:
    """The evidence under alpha times `penalty`, from the eigenvalues d and the squares s.

    log-evidence = -(count * log(2 pi variance) + misfit / variance + sum(log(1 + d / alpha))) / 2,
    up to a constant, where misfit = rest + sum(s / (1 + d / alpha)). The `total` variance of y
    stands in for a noise that the data cannot tell.
    """

    def __init__(
        self, log_likelihood: LogLikelihood, penalty: Penalty, weight: float, total: float
    ) -> None:
        found = _coordinates(log_likelihood, penalty)
        self.values, self.squares, self.rest, n_flat, self.flat_log_determinant = found
        self.total = total
        self.count = weight - n_flat
        self.least = least_noise(log_likelihood)
        self.ends = (self.values.min(), self.values.max()) if len(self.values) else (1.0, 1.0)

    def _variance(self, left: Array, given: Array | float | None) -> Array | float:
        """The `given` noise variance, or else the best for each row of 1 / (1 + d / alpha)."""
        if given is not None:
            return given
        misfit = self.rest + left @ self.squares
        return np.asarray(np.maximum(misfit / self.count, self.least * self.total))

    def _values(self, alphas: Array, given: Array | float | None) -> Array:
        """The log-evidence at each alpha."""
        ratios = self.values / alphas[:, None]
        left = 1 / (1 + ratios)
        misfit, variance = self.rest + left @ self.squares, self._variance(left, given)
        volume = np.log1p(ratios).sum(axis=1) + self.flat_log_determinant
        return np.asarray(
            -(self.count * np.log(2 * pi * variance) + misfit / variance + volume) / 2
        )

    def _left(self, alphas: Array) -> Array:
        """For each alpha, the share of each coordinate that its fit leaves."""
        return np.asarray(1 / (1 + self.values / alphas[:, None]))

    def _unspent(self, alpha: float) -> float:
        """The residual degrees of freedom: count - sum(d / (d + alpha))."""
        return self.count - float((self.values / (self.values + alpha)).sum())

    def over_scale(self, variance: float | None) -> Peak:
        """The best scale at this noise variance, or the best of both if it is None."""
        hidden = variance is None and self.count <= SPENT
        given = self.total if hidden else variance
        reach = 1 / REMOTE if self.count <= len(self.values) + SPENT else self.least
        if given is not None:
            reach = min(given / (self.total + self.squares.sum()), 1) / REMOTE

        def slopes(alphas: Array) -> Array:
            left = self._left(alphas)
            kept = self.values / alphas[:, None] * left
            pulls = (kept * left) @ self.squares / self._variance(left, given)
            return np.asarray(kept.sum(axis=1) - pulls)

        values = partial(self._values, given=given)
        alpha = _highest(values, slopes, self.ends[0] * reach, self.ends[1] * REMOTE)
        value = float(values(np.array([alpha]))[0])
        found = float(np.ravel(self._variance(self._left(np.array([alpha])), given))[0])
        known = not hidden and (variance is not None or self._unspent(alpha) > SPENT)
        free = 1 + (given is None)
        information = self._information(alpha, found)[:free, :free]
        return Peak((found / alpha) ** 0.5, found, known, value, information)

    def _information(self, alpha: float, variance: float) -> Array:
        shares = np.array([self.values, np.full_like(self.values, alpha)]) / (self.values + alpha)
        squares = self.squares * shares[1] / variance
        information = shares * (2 * squares - 1) @ shares.T + np.diag(shares @ (1 - squares))
        information[1, 1] += self.rest / variance
        return np.asarray(information / 2)

    def over_noise(self) -> Peak:
        """The best noise variance, with the priors as they are."""

        def values(variances: Array) -> Array:
            return self._values(variances, variances)

        def slopes(variances: Array) -> Array:
            left = self._left(variances)
            unspent = self.count - len(self.values) + left @ np.ones(len(self.values))
            return np.asarray((self.rest + left**2 @ self.squares) / variances - unspent)

        variance = self.total
        known = self._unspent(self.total) > SPENT
        if known:
            low = self.total * self.least
            if self.count <= len(self.values) + SPENT:
                low = min(max(low, self.ends[0] / REMOTE), self.total)
            most = (self.rest + self.squares.sum()) / self._unspent(self.total)
            variance = _highest(values, slopes, low, 2 * max(most, self.total))
            known = self._unspent(variance) > SPENT
        return Peak(1.0, variance, known, float(values(np.array([variance]))[0]))


def ridge_peak(
    regression: Regression, penalty: Penalty, find: Callable[[RidgeEvidence], Peak]
) -> tuple[Peak, Regression]:
    """A peak of the evidence; from a QR factor, if its noise is too faint for a Gram matrix."""
    data = regression.data
    total = regression.data.total_variance(regression.target)
    peak = find(RidgeEvidence(regression.log_likelihood, penalty, data.count, total))
    sharper = (
        peak.variance < FAINT * total and data.moments and regression.by_qr(Inexactness.SERIOUS)
    )
    return ridge_peak(sharper, penalty, find) if sharper else (peak, regression)


def _highest(values_at: Curve, slopes_at: Curve, low: float, high: float) -> float:
    """Where a curve is highest. Only its slopes in the logarithm locate that to many digits."""
    count = int(3 * log(high) - 3 * log(low)) + 1
    places = log(low) + (log(high) - log(low)) / count * np.arange(count + 1)
    rising = np.concatenate([[True], slopes_at(np.exp(places)) > 0, [False]])
    peaks = (rising[:-1] > rising[1:]).nonzero()[0]  # each lies before that place
    after = peaks[0]
    if len(peaks) > 1:
        values = values_at(np.exp(places))
        heights = np.maximum(values[np.maximum(peaks - 1, 0)], values[np.minimum(peaks, count)])
        after = peaks[heights.argmax()]
    if after in (0, len(places)):
        return high if after else low
    for _ in range(2):
        places = places[after - 1] + (places[after] - places[after - 1]) * ZOOM
        slopes = slopes_at(np.exp(places))
        after = max(int((slopes <= 0).argmax()), 1)
    rise, fall = slopes[after - 1], slopes[after]
    share = rise / (rise - fall) if rise > 0 >= fall else 0.0
    return float(np.exp(places[after - 1] + share * (places[after] - places[after - 1])))
