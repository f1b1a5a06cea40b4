"""The likelihoods whose variance is a power of their mean."""

from numbers import Real
from typing import Any

import numpy as np
from scipy.special import ndtr

from mapreg._likelihoods import tweedie_series
from mapreg._likelihoods.counts import Poisson
from mapreg._likelihoods.deviance import PowerVariance, over_mean
from mapreg._likelihoods.family import Support
from mapreg._likelihoods.gamma import Gamma
from mapreg._typing import Array

LEAST_CURVATURE = 0.25  # of the expected, where the loss is not convex


class Tweedie(PowerVariance):
    """Amounts whose mean is ``exp(score)``, with a variance of ``dispersion * mean**power``.

    Parameters
    ----------
    power : float, default=1.5
        Between 1 and 2, y is a Poisson number of gamma amounts, and so may be exactly zero. 1 is
        quasi-Poisson, 2 is `Gamma`, 3 is the inverse Gaussian, and 0 is normal. At 0 and above 2
        the density is not log-concave, and the mode is local.
    dispersion : float, optional
        By default a fit estimates it by Pearson's statistic; until then the methods here take it
        for 1.
    """

    def __init__(self, power: float = 1.5, dispersion: float | None = None) -> None:
        self.power = power
        self.dispersion = dispersion

    def in_support(self, y: Array) -> Array:
        return np.asarray(y > 0 if self.power >= 2 else y >= (0 if self.power else -np.inf))

    def _check(self) -> None:
        super()._check()
        power: Any = self.power
        number = isinstance(power, Real) and not isinstance(power, bool)
        if not (number and (power == 0 or 1 <= power < np.inf)):
            raise ValueError(
                f"Tweedie's power must be 0, or a number of at least 1; got {power!r}. No "
                "distribution has a power between 0 and 1."
            )

    @property
    def self_concordant(self) -> bool:  # type: ignore[override]
        return 1 <= self.power <= 2

    _log_concave = self_concordant

    @property
    def support(self) -> Support:  # type: ignore[override]
        return "real" if self.power == 0 else "counts" if self.power == 1 else "positive"

    @property
    def _limit(self) -> PowerVariance | None:
        """The family at a power where the general formulas divide by zero."""
        return (
            {1: Poisson, 2: Gamma}[int(self.power)](self.dispersion)
            if self.power in (1, 2)
            else None
        )

    def _loss(self, y: Array, score: Array) -> tuple[Array, Array]:
        if limit := self._limit:
            return limit._loss(y, score)
        if self.power == 0:
            mean = np.exp(score)
            return (y - mean) ** 2 / 2, (y - mean) * mean
        # In powers of mean / y, which overflow only where the loss does.
        high = 2 - self.power
        low = 1 - self.power
        seen = y > 0
        logs = np.log(y + ~seen, dtype=float)
        excess = np.where(seen, score - logs, 0)
        size = np.exp(high * np.where(seen, logs, score))  # of the mean, where y is zero
        rise, fall = np.expm1(high * excess) + ~seen, np.expm1(low * excess)
        return size * (rise / high - fall / low), size * (fall - rise)

    def _curvature(self, y: Array, score: Array) -> Array:
        power = self.power
        expected = self._expected_information(score)
        observed: Array = (power - 1) * over_mean(y, (power - 1) * score) + (2 - power) * expected
        return observed if self._log_concave else np.fmax(observed, LEAST_CURVATURE * expected)

    def _peak(self, y: Array, precision: Any) -> Array:
        if limit := self._limit:
            return limit._peak(y, precision)
        dispersion = np.broadcast_to(self._divisor / precision, y.shape)
        if self.power == 0:
            return np.asarray(-np.log(2 * np.pi * dispersion) / 2)
        peak = np.zeros(len(y))
        logs = np.log(y[y > 0])
        variation = np.log(dispersion[y > 0]) + (self.power - 2) * logs
        peak[y > 0] = tweedie_series.log_density_at_mean(variation, self.power) - logs
        return peak

    def _smooth_cdf(self, y: Array, score: Array) -> Array:
        if limit := self._limit:
            return limit._smooth_cdf(y, score)
        if self.power == 0:
            return np.asarray(ndtr((y - np.exp(score)) / self._divisor**0.5))
        variation = np.log(self._divisor) + (self.power - 2) * score
        ratio = over_mean(np.maximum(y, 0), score)
        return np.where(y < 0, 0, tweedie_series.cdf(ratio, variation, self.power))
