"""Priors for Gaussian measurements: their mean, and their variance."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from mapreg.conjugate._base import Distribution, Value, unwrap
from mapreg.conjugate._checks import broadcast, finite, non_negative, positive, require
from mapreg.conjugate._labels import by_label


class Normal(Distribution):
    """A belief about the mean of Gaussian measurements whose noise is known.

    Parameters
    ----------
    mean : float or array-like
        The centre of the belief.
    scale : float or array-like
        Its standard deviation; positive.

    Examples
    --------
    >>> Normal(0, 1).update(total=8, count=3, noise_scale=1).mode
    2.0
    """

    mean: Value
    scale: Value

    @by_label
    def __init__(self, mean: ArrayLike, scale: ArrayLike) -> None:
        super().__init__(mean=finite("mean", mean), scale=positive("scale", scale))

    @by_label
    def update(self, *, total: ArrayLike, count: ArrayLike, noise_scale: ArrayLike) -> Self:
        """Return the posterior after some measurements.

        Parameters
        ----------
        total : float or array-like
            The sum of the measurements. Each entry of an array is a separate group.
        count : float or array-like
            How many there are.
        noise_scale : float or array-like
            The standard deviation of one measurement.

        Returns
        -------
        Normal
            The posterior.
        """
        mean, total, count, noise_scale = broadcast(
            prior=self.mean,
            total=finite("total", total),
            count=non_negative("count", count),
            noise_scale=positive("noise_scale", noise_scale),
        )
        require((count > 0) | (total == 0), "There is a total but count is zero{at}.")
        # Only the ratio of the scales is squared, so that no choice of units overflows.
        prior_count = (noise_scale / self.scale) ** 2
        weight = prior_count + count
        return type(self)((prior_count * mean + total) / weight, noise_scale / np.sqrt(weight))

    @property
    def mode(self) -> Value:
        """The MAP estimate, which equals the mean."""
        return self.mean

    def to_scipy(self) -> Any:
        """Return the same distribution as a frozen `scipy.stats.norm`."""
        return stats.norm(self.mean, self.scale)


class InverseGamma(Distribution):
    """A belief about the variance of Gaussian measurements whose mean is known.

    Parameters
    ----------
    shape, scale : float or array-like
        Positive. The density is proportional to ``v**(-shape - 1) * exp(-scale / v)``.

    Examples
    --------
    >>> InverseGamma(shape=2, scale=3).update(sum_of_squares=10, count=4)
    InverseGamma(shape=4.0, scale=8.0)
    """

    shape: Value
    scale: Value

    @by_label
    def __init__(self, shape: ArrayLike, scale: ArrayLike) -> None:
        super().__init__(shape=positive("shape", shape), scale=positive("scale", scale))

    @by_label
    def update(self, *, sum_of_squares: ArrayLike, count: ArrayLike) -> Self:
        """Return the posterior after some measurements.

        Parameters
        ----------
        sum_of_squares : float or array-like
            The sum of the squared distances of the measurements from their known mean. Each
            entry of an array is a separate group.
        count : float or array-like
            How many measurements there are.

        Returns
        -------
        InverseGamma
            The posterior.
        """
        shape, squares, count = broadcast(
            prior=self.shape,
            sum_of_squares=non_negative("sum_of_squares", sum_of_squares),
            count=non_negative("count", count),
        )
        require((count > 0) | (squares == 0), "There is a sum_of_squares but count is zero{at}.")
        return type(self)(shape + count / 2, self.scale + squares / 2)

    @property
    def mode(self) -> Value:
        """The MAP estimate, ``scale / (shape + 1)``."""
        return self.scale / (self.shape + 1)

    @property
    def mean(self) -> Value:
        """The expected value, ``scale / (shape - 1)``; infinite unless the shape is above 1."""
        with np.errstate(divide="ignore"):
            return unwrap(self.scale / np.maximum(self.shape - 1, 0))

    def to_scipy(self) -> Any:
        """Return the same distribution as a frozen `scipy.stats.invgamma`."""
        return stats.invgamma(self.shape, scale=self.scale)
