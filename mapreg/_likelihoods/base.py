"""The public base class: a density of y given one score, in four methods."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from mapreg._saving.saved import Saved
from mapreg._typing import Array

METHODS = "log_density", "gradient", "curvature", "information"  # those that a fit rests on
STEP = 1e-5  # of a central difference, whose truncation and rounding are then both near 1e-11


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
        step = STEP * score_unit(self, y, score)
        below, above = score - step, score + step
        fall = called(self, "gradient", y, below) - called(self, "gradient", y, above)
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

    def __init_subclass__(cls, **options: Any) -> None:
        """Keep a new density from inheriting a built-in one's information, deviance or cdf."""
        super().__init_subclass__(**options)
        if "log_density" in vars(cls):
            for name in {"information", "deviance", "cdf"} - vars(cls).keys():
                if getattr(cls, name).__module__.startswith("mapreg."):
                    setattr(cls, name, vars(Likelihood)[name])


def called(likelihood: Likelihood, method: str, *arrays: Array) -> Array:
    """Call a public method on copies of the arrays, and check the shape that it returns."""
    with np.errstate(all="ignore"):  # a trial step may overflow, and is then shortened
        values = np.asarray(getattr(likelihood, method)(*(each.astype(float) for each in arrays)))
    if values.shape != arrays[0].shape or values.dtype.kind not in "fiub":
        raise ValueError(
            f"{type(likelihood).__name__}.{method} must return a number for each row: an array of "
            f"shape {arrays[0].shape}. It returned {values.dtype} of shape {values.shape}."
        )
    return values.astype(float, copy=False)


def score_unit(likelihood: Likelihood, y: Array, score: Array) -> Array:
    """About 1 / sqrt(mean curvature): a change of score over which the density changes much."""
    curvature = called(likelihood, "curvature", y, score)
    typical = np.mean(curvature[np.isfinite(curvature)].tolist() or 0.0)
    unit = np.minimum(typical**-0.5 if typical > 0 else np.inf, 1 + abs(score) + abs(y))
    return np.asarray(np.maximum(unit, 1e-7 * abs(score)))
