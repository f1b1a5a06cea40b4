"""The standard distributions behind the links of shares, ordered classes and log times."""

from collections.abc import Callable
from math import pi
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.special import erfcx, exprel, logit, ndtri

from mapreg._typing import Array

FAR = 300.0  # whose exponential can still be squared


class LogTerms(NamedTuple):
    """A logarithm, its derivative, and minus its second derivative."""

    value: Array
    slope: Array
    curvature: Array


Function: TypeAlias = Callable[[Array], LogTerms]


class Law(NamedTuple):
    """The logarithms of F(z) and of 1 - F(z), each of which keeps its digits in the tails."""

    below: Function
    above: Function
    quantile: Callable[[Array], Array]
    pace: float  # how fast the log-curvature moves in z, where a tail holds about 1e-12


def _mirrored(function: Function) -> Function:
    def mirror(z: Array) -> LogTerms:
        value, slope, curvature = function(-z)
        return LogTerms(value, -slope, curvature)

    return mirror


def _logistic_below(z: Array) -> LogTerms:
    odds = np.exp(-abs(z))
    likelier = 1 / (1 + odds)
    value = np.minimum(z, 0) - np.log1p(odds)
    return LogTerms(value, np.maximum(odds, z < 0) * likelier, odds * likelier**2)


def _normal_below(z: Array) -> LogTerms:
    scaled_tail = erfcx(abs(z) / 2**0.5) / 2
    kernel = np.exp(-(z**2) / 2)
    tail = scaled_tail * kernel
    value = np.where(z < 0, np.log(scaled_tail) - z**2 / 2, np.log1p(-tail))
    slope = np.where(z < 0, 1 / scaled_tail, kernel / (1 - tail)) / (2 * pi) ** 0.5
    return LogTerms(value, slope, np.where(z < -1e4, 1, slope * (slope + z)))


def _gumbel_below(z: Array) -> LogTerms:
    hazard = np.exp(z.clip(-FAR, FAR))
    rare = np.log(-np.expm1(-hazard)) + np.minimum(z + FAR, 0)
    value = np.where(z < 0, rare, np.log1p(-np.exp(-np.maximum(hazard, 1))))
    slope = 1 / exprel(hazard)
    return LogTerms(value, slope, slope * np.maximum(slope + hazard - 1, hazard / 2))


def _gumbel_above(z: Array) -> LogTerms:
    hazard = np.exp(np.minimum(z, FAR))
    return LogTerms(-hazard, -hazard, hazard)


LOGISTIC = Law(_logistic_below, _mirrored(_logistic_below), logit, 1)
NORMAL = Law(_normal_below, _mirrored(_normal_below), ndtri, 8)
GUMBEL = Law(_gumbel_below, _gumbel_above, lambda p: np.log(-np.log1p(-p)), 30)
LINKS = {"logit": LOGISTIC, "probit": NORMAL, "cloglog": GUMBEL}


def law_of(link: Any) -> Law:
    if not (isinstance(link, str) and link in LINKS):
        raise ValueError(f"link must be one of {', '.join(map(repr, LINKS))}; got {link!r}.")
    return LINKS[link]
