"""What the families with a dispersion or a shape share. Each is defined by its deviance."""

from abc import abstractmethod
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np

from mapreg._likelihoods.curvature import Curvature, Diagonal
from mapreg._likelihoods.density import BuiltIn
from mapreg._likelihoods.family import Parameter, Support
from mapreg._likelihoods.numerics import tally_by_magnitude
from mapreg._likelihoods.quantiles import FURTHEST, Search, smooth_quantiles
from mapreg._likelihoods.response import Response
from mapreg._typing import Array

UNDERFLOW = -700  # a score whose inverse exponential is still finite
LINEAR = 500  # a score past which a loss that does not explode is a line, though exp would fail
LEAST_SPREAD = 0.1  # in the score's units; a y that varies less has too little loss to judge by
COLLAPSED = 1e-14  # a dispersion, over the null model's, that stands for zero
INFLATED = 10  # Pearson's statistic, over the null model's plus the deviance, that is too much
HEAVIEST = 1e6  # the loss against which a fit is judged, over the curvature of its lightest row


class DevianceFamily(BuiltIn):
    """A log-density of the form `peak(y) - loss(y, score) / dispersion` (Jørgensen 1997).

    The loss is half the unit deviance. The pipeline climbs it at unit dispersion, and multiplies
    the log-prior by the dispersion instead.
    """

    @abstractmethod
    def _loss(self, y: Array, score: Array) -> tuple[Array, Array]:
        """The loss, and minus its derivative in the score."""

    @abstractmethod
    def _curvature(self, y: Array, score: Array) -> Array:
        """The loss's second derivative, or a positive stand-in."""

    @abstractmethod
    def _expected_information(self, score: Array) -> Array:
        """The mean over y of the loss's second derivative in the score."""

    @abstractmethod
    def _peak(self, y: Array, precision: Any) -> Array:
        """The log-density of a perfect fit, for a row whose variance is divided by `precision`."""

    @abstractmethod
    def _estimating_terms(self, y: Array, score: Array, precision: Any) -> Array:
        """Each row's part in the numerator and the denominator of `estimating_sums`."""

    @abstractmethod
    def _smooth_cdf(self, y: Array, score: Array) -> Array:
        """The distribution function; for counts, a smooth curve through its steps' corners."""

    @property
    @abstractmethod
    def _divisor(self) -> float:
        """The dispersion, or 1 until that is estimated."""

    def log_density(self, y: Array, score: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self._peak(y, 1.0) - self._loss(y, score)[0] / self._divisor)

    def gradient(self, y: Array, score: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self._loss(y, score)[1] / self._divisor)

    def curvature(self, y: Array, score: Array) -> Array:
        return np.asarray(self._curvature(y, score) / self._divisor)

    def information(self, y: Array, score: Array) -> Array:
        """Return the observed information if the density is log-concave, else the expected."""
        information = (
            self._curvature(y, score) if self._log_concave else self._expected_information(score)
        )
        return np.asarray(information / self._divisor)

    def deviance(self, y: Array, score: Array) -> Array:
        """Return the unit deviance. As is usual, it is not divided by the dispersion."""
        with np.errstate(all="ignore"):
            losses = self._loss(y, score)[0]
        return np.where(np.isfinite(losses), 2 * losses.clip(0), np.inf)

    def cdf(self, y: Array, score: Array) -> Array:
        with np.errstate(all="ignore"):
            return self._smooth_cdf(np.floor(y) if self.support == "counts" else y, score)

    nonpositive = True
    normalised = False
    _log_concave = False

    def row_terms(self, response: Response, scores: Array) -> tuple[Array, Array]:
        losses, slopes = self._for_rows(response)._loss(response.y, scores[0])
        return -losses, slopes[None]

    def row_curvature(self, response: Response, scores: Array) -> Curvature:
        with np.errstate(all="ignore"):
            return Diagonal(self._for_rows(response)._curvature(response.y, scores[0])[None])

    def row_information(self, response: Response, scores: Array) -> Curvature:
        if self.self_concordant:
            return self.row_curvature(response, scores)
        with np.errstate(all="ignore"):
            return Diagonal(self._expected_information(scores[0])[None])

    def held_out_loss(self, response: Response, scores: Array) -> Array:
        return DevianceFamily.deviance(self._for_rows(response), response.y, scores[0])

    def _for_rows(self, response: Response) -> Self:
        return self

    def null_loss(self, y: Array, weights: Array, scores: Array) -> tuple[float, float]:
        """Without an intercept, the loss at a score of zero says more of y's units than of y."""
        loss = super().null_loss(y, weights, scores)[0]
        if not np.isfinite(best := self.start(y, weights)[0]):
            return loss, np.inf
        score = np.full(len(y), best)
        least = (LEAST_SPREAD * self.score_unit(y, score)) ** 2 * self._expected_information(score)
        loss = min(loss, super().null_loss(y, weights, score[None])[0])
        return max(loss, float(weights @ least)), np.inf

    def row_peaks(self, response: Response) -> Array:
        return self._weighted(lambda precision: self._peak(response.y, precision), response)

    def estimating_sums(self, response: Response, scores: Array) -> Array:
        response, scores = response.counted(scores)
        terms = self._weighted(partial(self._estimating_terms, response.y, scores[0]), response)
        return np.asarray(terms.sum(axis=1))

    def _weighted(self, terms: Callable[[Any], Array], response: Response) -> Array:
        """A precision enters its row's terms, and any other weight multiplies them."""
        weights = response.weights
        with np.errstate(all="ignore"):
            if weights is None or self.precision_weights:
                return terms(1.0 if weights is None else weights)
            return np.asarray(terms(1.0) * weights)

    def _interval(self, score: Array, std: Array, quantile: float, dispersion: float) -> Array:
        # Student's t for the dispersion is taken as a further normal tail, as far as that has
        # digits, and beyond as a greater dispersion.
        joint = self.parameter.joint
        identity = self.link == "identity"
        inflation = 1.0 if joint else max(quantile / FURTHEST, 1)
        family = self if joint else self.with_variance(dispersion * inflation**2)
        std = std * inflation
        with np.errstate(all="ignore"):
            most = np.fmax(*(family._expected_information(score + way * std) for way in (-2, 2)))
            spread = np.sqrt(family._divisor / most).clip(max=np.inf if identity else 1)
            uncertainty = std if identity else np.nan_to_num(std * self.mean(score), posinf=0)
            search = Search(self.mean(score), np.hypot(uncertainty, family._divisor**0.5), False)
            if self.positive:
                search = Search(score, np.hypot(std, spread), True)
            ends = smooth_quantiles(family._smooth_cdf, score, std, spread, quantile, search)
        return np.ceil(ends) if self.support == "counts" else ends


class LogLink(DevianceFamily):
    """A family whose mean is exp(score)."""

    link = "log"
    support: Support = "positive"
    self_concordant = _log_concave = True

    def mean(self, score: Array) -> Array:
        return np.asarray(np.exp(score))

    def in_support(self, y: Array) -> Array:
        return np.asarray(y >= 0)

    def tally(self, y: Array, weights: Array | None) -> tuple[Array, Array]:
        return tally_by_magnitude(y, weights)

    def strata(self, y: Array) -> Array:
        return (y > 0).view(np.uint8)

    def histogram(self, y: Array, weights: Array) -> Array:
        """Zero, and then the powers of four, which start again after 32."""
        return np.bincount(np.where(y > 0, 1 + np.frexp(y)[1] // 2 % 32, 0), weights, 33)

    def start(self, y: Array, weights: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.log([max(np.average(y, weights=weights), 0)])

    def damped_curvature(self, response: Response, scores: Array) -> Curvature:
        """max(curvature, abs(slope) / distance), where distance is about that to the row's peak.

        So no row asks to be moved past its peak.
        """
        with np.errstate(all="ignore"):
            curvature = self._curvature(response.y, scores[0])
            slope = abs(self._loss(response.y, scores[0])[1])
            distance = np.log1p(slope / curvature).clip(1, -UNDERFLOW)
        return Diagonal(np.fmax(curvature, slope / distance)[None])

    def null_loss(self, y: Array, weights: Array, scores: Array) -> tuple[float, float]:
        """Counts in the millions must not hide from the stopping rule a group of small ones."""
        loss = super().null_loss(y, weights, scores)[0]
        seen = (y > 0) & (weights > 0)
        rows = self._expected_information(np.log(y[seen])) * np.minimum(weights[seen], 1)
        return loss, max(HEAVIEST * rows.min(initial=np.inf), 1e-10 * loss)


class PowerVariance(LogLink):
    """A family whose variance is `dispersion * mean**power`."""

    power: float
    dispersion: float | None
    _parameter = "dispersion"

    @property
    def _divisor(self) -> float:
        return self.dispersion or 1.0

    @property
    def parameter(self) -> Parameter:
        return Parameter(self._parameter, self.dispersion, self.dispersion)

    def with_variance(self, variance: float) -> Self:
        filled = copy(self)
        filled.dispersion = float(variance)
        return filled

    def _expected_information(self, score: Array) -> Array:
        return np.asarray(np.exp((2 - self.power) * score))

    def search_range(self, y: Array, weights: Array, count: float) -> tuple[float, float]:
        """The null model's dispersion, from which the search goes down, and a floor under it."""
        score = np.full(len(y), np.nan_to_num(self.start(y, weights)[0], neginf=0))
        least = LEAST_SPREAD**2 * self._expected_information(score)
        dispersion = weights @ np.maximum(self.squared_residuals(y, score), least) / count
        return dispersion, COLLAPSED * dispersion

    def is_inflated(self, y: Array, weights: Array, count: float, misfit: float) -> bool:
        """Only a y far above its mean adds much more to Pearson's statistic than to the deviance.

        Rare events do that too, but by Jensen's inequality they add as much to the null model's.
        Past a power of 2 the tails are too heavy for a sample to show it.
        """
        allowed = self.search_range(y, weights, count)[0] + misfit / count
        return self._log_concave and self._divisor > INFLATED * allowed

    def pearson_terms(self, y: Array, scores: Array) -> tuple[Array, Array, float]:
        mean = self.mean(scores[0])
        return y - mean, mean**self.power, 0.0

    def squared_residuals(self, y: Array, score: Array) -> Array:
        """Those of Pearson, whose mean is the dispersion."""
        residuals = over_mean(y, self.power / 2 * score) - np.exp((1 - self.power / 2) * score)
        return np.asarray(residuals**2)

    def _estimating_terms(self, y: Array, score: Array, precision: Any) -> Array:
        """The denominator is the residual degrees of freedom, which only the fit knows."""
        return np.array([precision * self.squared_residuals(y, score), np.zeros(len(y))])


def over_mean(y: Array, score: Array) -> Array:
    """Y / exp(score), which is zero for a y of zero however low the score."""
    return np.asarray(y * np.exp(-np.maximum(score, UNDERFLOW)))
