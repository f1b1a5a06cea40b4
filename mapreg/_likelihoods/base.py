"""What a likelihood provides: four methods of its own, and what the pipeline makes of them."""

from abc import ABC, abstractmethod
from copy import copy
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtr
from sklearn.base import BaseEstimator

from mapreg._likelihoods.numerics import sign_change, tally
from mapreg._likelihoods.quantiles import quantile_by_bisection
from mapreg._saving.saved import Saved
from mapreg._typing import Array

STEP = 1e-5  # of a central difference, whose truncation and rounding are then both near 1e-11


class RowHessians(NamedTuple):
    """Minus the Hessian of each row's log-density in its scores.

    With one score that is `diagonal` alone. Under a softmax, entry (k, k) is `diagonal[k]`, and
    entry (k, l) is `-coupling[k] * coupling[l]`.
    """

    diagonal: Array
    coupling: Array | None = None


class Likelihood(Saved, BaseEstimator, ABC):
    """Base class of the likelihoods: the density of y, given the score ``intercept + x @ coef``.

    A subclass writes `log_density`, `gradient`, `curvature` and `mean`. It then works with every
    prior, solver and layout of X, and gets `summary`, the evidence, cross-validation,
    `partial_fit` and Dask. `information`, `deviance`, `cdf` and `in_support` are optional.

    Every method takes 1-D float arrays with an entry for each row, and returns one. A subclass
    with parameters stores each argument of ``__init__`` under its own name, as any scikit-learn
    estimator does, so that searches can set ``likelihood__name``.
    """

    @abstractmethod
    def log_density(self, y: Array, score: Array) -> Array:
        """Return the log-density of y. Its values may be positive, and lack any constant."""

    @abstractmethod
    def gradient(self, y: Array, score: Array) -> Array:
        """Return the derivative of the log-density in the score."""

    @abstractmethod
    def curvature(self, y: Array, score: Array) -> Array:
        """Return minus the second derivative, or a positive stand-in. It only steers the ascent."""

    @abstractmethod
    def mean(self, score: Array) -> Array:
        """Return the mean of y, which is what `predict` gives."""

    def information(self, y: Array, score: Array) -> Array:
        """Return the observed or expected information, for standard errors and the evidence.

        By default it is the observed one, from central differences of `gradient`.
        """
        step = STEP * self._score_unit(y, score)
        below, above = score - step, score + step
        fall = self._call("gradient", y, below) - self._call("gradient", y, above)
        return np.asarray(fall / (above - below))

    def deviance(self, y: Array, score: Array) -> Array:
        """Return twice what the log-density lacks of its peak over the score. `score` needs it."""
        raise NotImplementedError(
            f"score needs the deviance. Write {type(self).__name__}.deviance(y, score), or use a "
            "metric of the predictions, such as scoring='neg_mean_squared_error'."
        )

    def cdf(self, y: Array, score: Array) -> Array:
        """Return the probability of a value at or below y, for `predict_interval`'s quantiles."""
        raise NotImplementedError(
            "predict_interval and plot.residuals need the quantiles of y, which come from the "
            f"distribution function. Write {type(self).__name__}.cdf(y, score)."
        )

    def in_support(self, y: Array) -> Array:
        """Return whether each y is possible. By default every finite number is."""
        return np.ones(len(y), dtype=bool)

    # The pipeline sees what follows, with scores of shape (n_scores, n_rows). The package's own
    # families override these with shortcuts.

    _n_scores = 1
    _quadratic = False  # minus half a squared residual, over a dispersion
    _nonpositive = False  # whether minus the log-density is a loss, which is zero for a perfect fit
    # Whether `curvature` is exact, and its logarithm moves no faster than the score (Bach 2010).
    _self_concordant = False
    _normalised = True  # False if `_total` leaves out a part that depends on y: `_peak_sum`
    _redescending = False  # whether a row's pull fades with distance, which makes local modes
    _identity_link = False  # whether the score has y's units, and a scale to measure it by
    _logit_link = False  # whether each gradient is a difference of probabilities
    _positive = False  # whether y cannot be negative
    _counts = False  # whether y is a count, or a rate
    _parameter: str | None = None  # the one that a fit estimates if it is None
    _joint = False  # whether the loss depends on it, so that it is found with the coefficients
    _precision_weights = False  # whether a weight divides its row's variance, or counts copies

    def __init_subclass__(cls, **options: Any) -> None:
        """Keep a subclass that rewrites the density from inheriting its parent's shortcuts."""
        super().__init_subclass__(**options)
        if vars(cls).keys() & {"log_density", "gradient", "curvature", "information"}:
            for name, default in vars(Likelihood).items():
                if name[0] == "_" and name[1] != "_" and name not in {*vars(cls), "_abc_impl"}:
                    setattr(cls, name, default)
        # Nor does a built-in family's information, deviance or cdf fit another density.
        if "log_density" in vars(cls):
            for name in {"information", "deviance", "cdf"} - vars(cls).keys():
                if getattr(cls, name).__module__.startswith("mapreg."):
                    setattr(cls, name, vars(Likelihood)[name])

    def _check(self) -> None:
        """Refuse bad values of the family's own parameters."""
        value = None if self._parameter is None else getattr(self, self._parameter)
        number = isinstance(value, Real) and not isinstance(value, bool)
        if value is not None and not (number and value > 0 and self._estimate != np.inf):
            raise ValueError(
                f"{type(self).__name__}'s {self._parameter} must be None or a positive number; "
                f"got {value!r}."
            )

    def _weighted_by(self, weight_type: str) -> Self:
        """A copy that knows what a weight means. Under a logit link it is always trials."""
        if weight_type != "precision" or self._logit_link:
            return self
        told = copy(self)
        told._precision_weights = True
        return told

    def _averages(self, y: Array) -> bool:
        """Whether a row is the mean of as many observations as its weight, or copies of one."""
        if self._precision_weights:
            return True
        return (self._counts or self._logit_link) and bool((y != np.floor(y)).any())

    def _observed(self, y: Array, weights: Array | None) -> Array:
        """Y as the methods below take it, with whatever else must travel with each row."""
        return y

    @property
    def _dispersion(self) -> float | None:
        """What divides the log-density, or None if that is to be estimated."""
        return 1.0

    @property
    def _estimate(self) -> float | None:
        """`_parameter` as a variance, which is how it is sought; None until it is known."""
        return 1.0

    def _filled(self, estimate: float) -> Self:
        return self

    def _search_range(self, y: Array, weights: Array, count: float) -> tuple[float, float]:
        """From a tally of `count` rows: where to start on the `_estimate`, and its floor."""
        raise NotImplementedError

    def _is_inflated(self, y: Array, weights: Array, count: float, misfit: float) -> bool:
        """Whether the `_estimate` is far more than a tally of y and the fit's `misfit` allow."""
        return False

    def _estimating_sums(self, y: Array, score: Array, weights: Array | None) -> Array:
        """Two sums over rows, whose ratio is a better `_estimate` than the present one."""
        raise NotImplementedError

    def _peak_sum(self, y: Array, score: Array, weights: Array | None) -> Array:
        raise NotImplementedError

    def _log_normaliser(self, dispersion: float) -> float:
        """What `_total` leaves out of every row's log-density alike."""
        return 0.0

    def _total(self, y: Array, score: Array, weights: Array | None) -> tuple[float, Array]:
        """The weighted log-likelihood and its gradient; NaN if either is out of range."""
        values, slopes = self._call("log_density", y, score[0]), self._call("gradient", y, score[0])
        if weights is not None:  # a row without weight may overflow freely
            values, slopes = np.where(weights > 0, [values, slopes], 0) * weights
        total = float(values.sum())
        return total if total < np.inf and np.isfinite(slopes).all() else np.nan, slopes[None]

    def _row_hessians(self, y: Array, score: Array) -> RowHessians:
        return RowHessians(self._call("curvature", y, score[0])[None])

    def _damped_hessians(self, y: Array, score: Array) -> RowHessians:
        """Row Hessians that keep a step short where far-out scores have lost their curvature."""
        if not self._logit_link:
            return self._row_hessians(y, score)
        # With the scores drawn back in, which is near the bound of Jaakkola and Jordan (2000).
        shrink = 2 / np.maximum(abs(score).max(axis=0), 2)
        diagonal, coupling = self._row_hessians(y, score * shrink)
        return RowHessians(diagonal * shrink, None if coupling is None else coupling * shrink**0.5)

    def _row_information(self, y: Array, score: Array) -> RowHessians:
        if self._self_concordant:
            return self._row_hessians(y, score)
        return RowHessians(self._call("information", y, score[0])[None])

    def _score_unit(self, y: Array, score: Array) -> Array | float:
        """A change of score over which the curvature may change by about itself."""
        if self._self_concordant:
            return 1.0
        curvature = self._call("curvature", y, score)
        typical = np.mean(curvature[np.isfinite(curvature)].tolist() or 0.0)
        unit = np.minimum(typical**-0.5 if typical > 0 else np.inf, 1 + abs(score) + abs(y))
        return np.asarray(np.maximum(unit, 1e-7 * abs(score)))

    def _held_out_loss(self, y: Array, score: Array) -> Array:
        """Each row's deviance or, for want of one, what differs from it by a constant."""
        if type(self).deviance is Likelihood.deviance:
            return -2 * self._call("log_density", y, score[0])
        deviances = self._call("deviance", y, score[0])
        # An overflow is a score of minus infinity, but NaN anywhere else is a fault.
        if (
            faulty := np.isnan(deviances) & np.isfinite(self._call("log_density", y, score[0]))
        ).any():
            raise ValueError(
                f"{type(self).__name__}.deviance returned nan at y={y[faulty][0]:g} and "
                f"score={score[0][faulty][0]:g}. It must be finite wherever y is possible."
            )
        return np.where(np.isnan(deviances), np.inf, deviances)

    def _tally(self, y: Array, weights: Array | None) -> tuple[Array, Array]:
        """A few values of y, with weights, that stand for these rows when X is ignored."""
        return tally(y, weights)

    def _strata(self, y: Array) -> Array:
        """A small whole number for each row. A sample of rows takes some with each."""
        return np.zeros(len(y), dtype=np.uint8)

    def _bands(self, y: Array, weights: Array) -> Array:
        """The weight of a tally in fixed ranges of y, by which chunks of a stream are compared."""
        return np.bincount(self._strata(y), weights)

    def _constant_score(self, y: Array, weights: Array) -> Array:
        """The best scores if every row must have the same; infinite if there are none."""

        def at(score: float) -> tuple[float, Array]:
            return self._total(y, np.full((1, len(y)), score), weights)

        # Under an identity link, the gradient at zero may say nothing.
        start = max(0.0, float(np.median(y)), key=lambda s: np.nan_to_num(at(s)[0], nan=-np.inf))
        return np.array([sign_change(lambda score: float(at(score)[1].sum()), start)])

    def _baseline_score(self, y: Array, weights: Array) -> float:
        """The score of the model that explains none of the deviance."""
        return float(self._constant_score(y, weights)[0])

    def _loss_scales(self, y: Array, weights: Array, loss: float) -> tuple[float, float]:
        """`NullModel`'s loss and ceiling, from a tally and its `loss` at the first scores."""
        return loss, np.inf

    def _interval(self, score: Array, std: Array, quantile: float, dispersion: float) -> Array:
        """The ends for a new y, where the score is normal and each tail lies past `quantile`."""

        def cdf(y: Array, scores: Array) -> Array:
            return self._call("cdf", y, scores)

        centre = self._call("mean", score)
        ends = (cdf(np.full(len(score), way * 1e100), score) for way in (-1, 1))
        if (next(ends) > 0.5).any() or (next(ends) < 0.5).any():
            raise ValueError(f"{type(self).__name__}.cdf must rise from 0 to 1 as y grows.")
        tails = ndtr([-quantile, quantile])
        return np.array([quantile_by_bisection(cdf, score, std, centre, tail) for tail in tails])

    def _call(self, method: str, *arrays: Array) -> Array:
        """Call a public method on copies of the arrays, and check the shape that it returns."""
        with np.errstate(all="ignore"):  # a trial step may overflow, and is then shortened
            copies = (array if array.dtype.names else array.astype(float) for array in arrays)
            values = np.asarray(getattr(self, method)(*copies))
        if values.shape != arrays[0].shape or values.dtype.kind not in "fiub":
            raise ValueError(
                f"{type(self).__name__}.{method} must return a number for each row: an array of "
                f"shape {arrays[0].shape}. It returned {values.dtype} of shape {values.shape}."
            )
        return values.astype(float, copy=False)
