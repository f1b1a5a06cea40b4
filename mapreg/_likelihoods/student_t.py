"""The likelihood of robust linear regression."""

from copy import copy
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy.special import betaln, stdtr

from mapreg._likelihoods.deviance import COLLAPSED, DevianceFamily
from mapreg._likelihoods.family import Parameter
from mapreg._likelihoods.response import Response
from mapreg._typing import Array

LEAST_CURVATURE = 0.1  # of a row's weight in reweighted least squares, which is a bound on it


class StudentT(DevianceFamily):
    """Targets with heavy tails about the score, so that outliers count for little.

    The density is not log-concave. A fit narrows the scale step by step from that of y, and ends
    at a local mode. Standard errors use the expected information (Lange, Little and Taylor 1989).

    Parameters
    ----------
    df : float, default=4
        Degrees of freedom; fewer give heavier tails.
    scale : float, optional
        The scale of the noise. By default a fit estimates it by maximum likelihood, jointly with
        the coefficients; until then the methods here take it for 1.
    """

    _parameter = "scale"
    _precisions: Array | float = 1.0  # of the rows at hand
    link = "identity"
    redescending = True

    def __init__(self, df: float = 4, scale: float | None = None) -> None:
        self.df = df
        self.scale = scale

    def mean(self, score: Array) -> Array:
        return score

    def _check(self) -> None:
        super()._check()
        df: Any = self.df
        if isinstance(df, bool) or not (isinstance(df, Real) and 0 < float(df) < np.inf):
            raise ValueError(f"StudentT's df must be a positive, finite number; got {df!r}.")

    @property
    def _divisor(self) -> float:
        return float(self.scale or 1.0) ** 2

    @property
    def parameter(self) -> Parameter:
        variance = None if self.scale is None else self._divisor
        return Parameter(self._parameter, variance, variance, joint=True)

    def with_variance(self, variance: float) -> Self:
        filled = copy(self)
        filled.scale = float(variance) ** 0.5
        return filled

    def search_range(self, y: Array, weights: Array, count: float) -> tuple[float, float]:
        """Down from the median squared deviation, which outliers do not move."""
        variance = 4 * _median_square(y, weights) * weights.sum() / count
        return variance, COLLAPSED * variance

    def null_loss(self, y: Array, weights: Array, scores: Array) -> tuple[float, float]:
        """A tally has lost its rows' precisions, so under those a normal loss stands in."""
        if self.precision_weights:
            return _median_square(y, weights) * weights.sum() / 2, np.inf
        return super().null_loss(y, weights, scores)

    def _for_rows(self, response: Response) -> Self:
        """A precision narrows its row's density, which no factor on the log-density does."""
        if response.precisions is None:
            return self
        narrowed = copy(self)
        narrowed._precisions = np.where(response.precisions > 0, response.precisions, 1)
        return narrowed

    def _residuals(self, y: Array, score: Array) -> tuple[Array, Any]:
        """Each residual, and the squared residual at which its row's curvature turns negative."""
        return y - score, self.df * self._divisor / self._precisions

    def _loss(self, y: Array, score: Array) -> tuple[Array, Array]:
        residual, turn = self._residuals(y, score)
        gain = 1 + 1 / self.df
        ratio = residual**2 / turn
        return gain * turn / 2 * np.log1p(ratio), gain * residual / (1 + ratio)

    def _curvature(self, y: Array, score: Array) -> Array:
        residual, turn = self._residuals(y, score)
        weight = 1 / (1 + residual**2 / turn)
        return np.asarray((1 + 1 / self.df) * weight * np.maximum(2 * weight - 1, LEAST_CURVATURE))

    def _expected_information(self, score: Array) -> Array:
        return np.full(len(score), (self.df + 1) / (self.df + 3))

    def _peak(self, y: Array, precision: Any) -> Array:
        peak = -np.log(self.df * self._divisor / precision) / 2 - betaln(0.5, self.df / 2)
        return np.broadcast_to(peak, y.shape)

    def _estimating_terms(self, y: Array, score: Array, precision: Any) -> Array:
        """A reweighted mean square: the quickened EM step of Kent, Tyler and Vardi (1994)."""
        squares = precision * (y - score) ** 2
        weight = (self.df + 1) / (self.df + squares / self._divisor)
        return np.array([weight * squares, weight])

    def _smooth_cdf(self, y: Array, score: Array) -> Array:
        return np.asarray(stdtr(self.df, (y - score) / self._divisor**0.5))

    def score_unit(self, y: Array, score: Array) -> float:
        return float(self._divisor**0.5)

    def start(self, y: Array, weights: Array) -> Array:
        return np.array([_median(y, weights)])

    def _baseline_score(self, y: Array, weights: Array) -> float:
        return float(np.average(y, weights=weights))


def _median_square(y: Array, weights: Array) -> float:
    """The median squared deviation from the median, among those that are not zero."""
    squares = (y - _median(y, weights)) ** 2
    return _median(squares[squares > 0], weights[squares > 0]) if squares.any() else 1.0


def _median(values: Array, weights: Array) -> float:
    order = np.argsort(values)
    mass = weights[order].cumsum()
    return float(values[order[mass.searchsorted(mass[-1] / 2)]])
