"""The likelihood of counts with more zeros than their law allows (Lambert 1992)."""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from typing import Any, Literal, Self

import numpy as np
from scipy.special import expit, logit, ndtr

from mapreg._likelihoods.counts import (
    NegativeBinomial,
    Poisson,
    count_cdf,
    count_peak,
    negative_binomial_loss,
    tabulated,
)
from mapreg._likelihoods.family import Family, ReadRows
from mapreg._likelihoods.laws import FAR, LOGISTIC
from mapreg._likelihoods.numerics import rising, rising_squares, tally_by_magnitude
from mapreg._likelihoods.quantiles import quantile_by_bisection
from mapreg._likelihoods.shaped import Shaped
from mapreg._terms.columns import Columns
from mapreg._terms.layout import Predictor
from mapreg._typing import Array

# Without extra zeros, or without overdispersion, the maximum is at infinity. So beyond a score of
# EDGE each row pulls back by PULL, which ends the ascent where the limit is met to eight digits.
EDGE, PULL = 12.0, 1e-8
MISSING = 0.9  # of the information that is lost with the zeros' sources; all would leave no floor
COUNTS = "poisson", "negative_binomial"


class ZeroInflated(Shaped):
    """Counts whose mean is ``exp(score)``, of which some are replaced by zeros.

    A model's `coef_` is that of the counts, and `predict` gives the mean of y. The log-odds of an
    extra zero has rows of its own in `summary`, such as "zero: intercept".

    Parameters
    ----------
    count : {"poisson", "negative_binomial"}, default="poisson"
        The law of the counts.
    columns : list of names or positions, "all" or None, default=None
        The columns of X, or a formula's terms, that enter the log-odds beside its intercept. They
        have the same priors there, with the same scales. "all" leaves out offsets and random
        effects.
    shape : float, optional
        The negative binomial's. By default a fit estimates it, jointly with the coefficients.
    """

    support = "counts"
    nonpositive = mixture = case_weights = True
    if_unbounded = (
        "The chance of an extra zero may be at its boundary, 0 or 1, in some rows. Then give "
        "ZeroInflated fewer columns."
    )
    _by_precision = 1, 0, 1

    def __init__(
        self,
        count: Literal["poisson", "negative_binomial"] = "poisson",
        columns: Sequence[str | int] | Literal["all"] | None = None,
        shape: float | None = None,
    ) -> None:
        self.count = count
        self.columns = columns
        self.shape = shape

    @property
    def _parameter(self) -> str | None:  # type: ignore[override]
        return None if self.count == "poisson" else "shape"

    @property
    def _has_all(self) -> bool:
        return isinstance(self.columns, str) and self.columns == "all"

    def _check(self) -> None:
        if not (isinstance(self.count, str) and self.count in COUNTS):
            raise ValueError(f"ZeroInflated's count must be one of {COUNTS}; got {self.count!r}.")
        if not (self._has_all or self.columns is None or np.ndim(self.columns) == 1):
            raise ValueError(
                f"ZeroInflated's columns must be None, 'all' or a list; got {self.columns!r}."
            )
        if self.shape is not None and self.count == "poisson":
            raise ValueError("ZeroInflated's shape needs count='negative_binomial'.")
        super()._check()

    @property
    def _linear(self) -> list[Predictor]:
        if self._has_all:
            return [Predictor(), Predictor("zero")]
        listed = [] if self.columns is None else list(self.columns)
        return [Predictor(), Predictor("zero" if listed else "zero: intercept", listed)]

    def over(self, columns: Columns, apart: Callable[[], Collection[int]] = tuple) -> Self:
        told = self
        if self._has_all and ((left_out := apart()) or not columns.count):
            told = copy(self)
            told.columns = [columns.name(j) for j in range(columns.count) if j not in left_out]
        return super(ZeroInflated, told).over(columns)

    def estimates(self, intercepts: Array, read: ReadRows) -> dict[str, Any]:
        return super().estimates(intercepts, read) | {"columns": copy(self.columns)}

    def notes(self, typical: Array, spreads: Array) -> list[str]:
        is_poisson = self.free_parameter and typical[-1] > EDGE + max(typical[0], 0)
        found = {
            "The chance of an extra zero is at its boundary, 0, so the errors of the zero part "
            "mean little. The counts alone may serve.": typical[1] + spreads[1] < -EDGE,
            "The shape is at its boundary, where the counts are Poisson's, so its own error means "
            "nothing.": is_poisson,
        }
        return [note for note, holds in found.items() if holds]

    def contains(self, other: Family) -> bool:
        """Which columns each has is left to their layouts."""
        if not isinstance(other, ZeroInflated):
            return False
        return bool(self.free_parameter) or (self.count, self.shape) == (other.count, other.shape)

    def require_support(self, y: Array) -> None:
        if y.min() < 0:
            raise ValueError(
                f"y is outside the support of ZeroInflated: row {y.argmin()} holds {y.min():g}."
            )

    def tally(self, y: Array, weights: Array | None) -> tuple[Array, Array]:
        return tally_by_magnitude(y, weights)

    def strata(self, y: Array) -> Array:
        return (y > 0).view(np.uint8)

    def histogram(self, y: Array, weights: Array) -> Array:
        return Poisson().histogram(y, weights)

    def _start(self, y: Array, weights: Array) -> Array:
        """With the zeros that Poisson counts would not give, but well inside the boundary."""
        mean = np.average(y, weights=weights)
        zeros = weights[y == 0].sum() / weights.sum()
        extra = min(max(zeros - np.exp(-mean / (1 - zeros or 1)), zeros / 4, 0.01), 0.9999)
        return np.array([np.log(mean / (1 - extra)), logit(extra), 0.0])

    def _terms(self, y: Array, scores: Array) -> tuple[Array, Array]:
        count, slopes, _ = _counts(y, scores, False)
        plain = LOGISTIC.below(-scores[1])
        zeros = np.flatnonzero(y == 0)
        source = LOGISTIC.below(count[zeros] - scores[1, zeros])  # that a zero is a count
        values, by_odds = count + plain.value, -plain.slope
        values[zeros] = plain.value[zeros] + np.logaddexp(count[zeros], scores[1, zeros])
        by_odds[zeros] += source.slope
        slopes[:, zeros] *= np.exp(source.value)
        slopes = np.array([slopes[0], by_odds, *slopes[1:]])
        for k, way, rows, edge in _edges(scores):
            values[rows] += PULL * edge.value
            slopes[k, rows] += PULL * way * edge.slope
        return values, slopes

    def _information(self, y: Array, scores: Array, observed: bool) -> Array:
        """That of counts whose source is known, less what is lost with it (Louis 1982)."""
        zeros = np.flatnonzero(y == 0)
        count, slopes, complete = _counts(y, scores, True)
        source = LOGISTIC.below(count[zeros] - scores[1, zeros])
        complete[:, :, zeros] *= np.exp(source.value)
        entries = np.zeros((len(scores), len(scores), len(y)))
        entries[::2, ::2] = complete
        plain = LOGISTIC.below(-scores[1])
        entries[1, 1] = plain.curvature
        gaps = np.insert(slopes[:, zeros], 1, -1, axis=0)
        entries[:, :, zeros] -= gaps[:, None] * (gaps * source.curvature)
        if not observed:  # the expected information, but for the shape
            shape = np.exp(scores[2]) if len(scores) > 2 else np.inf
            of_count = 1 / (np.exp(-np.minimum(scores[0], FAR)) + 1 / shape)
            missing = MISSING * plain.slope * expit(_counts(0 * y, scores, False)[0] - scores[1])
            entries = abs(entries) * np.eye(len(scores))[:, :, None]
            entries[0, 0] = (np.exp(plain.value) - missing * of_count) * of_count
            entries[0, 1] = entries[1, 0] = -missing * of_count
            entries[1, 1] = plain.curvature - missing
        for k, _, rows, edge in _edges(scores):
            entries[k, k, rows] += PULL * edge.curvature
        return entries

    def _best(self, y: Array, scores: Array) -> Array:
        best = np.array(scores)
        best[:2] = np.log(np.where(y > 0, y, 1)), np.where(y > 0, -2 * EDGE, 2 * EDGE)
        return best

    def _jump(self, y: Array, scores: Array) -> tuple[Array, Array]:
        shape = np.exp(scores[2]) if len(scores) > 2 else None
        extra, y = expit(scores[1]), y.round()
        with np.errstate(all="ignore"):
            below, at = (count_cdf(each, np.exp(scores[0]), shape) for each in (y - 1, y))
        return extra * (y > 0) + (1 - extra) * below, extra + (1 - extra) * at

    def expected_value(self, scores: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(np.exp(scores[0] - np.logaddexp(0, scores[1])))

    def interval(self, scores: Array, roots: Array, quantile: float, dispersion: float) -> Array:
        """The chance of an extra zero is taken at the mode, as it may be at its boundary."""
        counts = NegativeBinomial(self.shape) if self._parameter else Poisson()
        extra, std = expit(scores[1]), np.linalg.norm(roots[0], axis=1)
        ends = np.zeros((2, len(extra), 1))
        for end, tail in zip(ends, ndtr([-quantile, quantile]), strict=True):
            rows = extra < tail
            score, rest = scores[0, rows], (tail - extra[rows]) / (1 - extra[rows])
            if rows.any():
                centre = counts.mean(score)
                end[rows, 0] = quantile_by_bisection(counts.cdf, score, std[rows], centre, rest)
        return ends.clip(0)


def _edges(scores: Array) -> Any:
    """For the log-odds and any log-shape: the way back, the rows that feel it, and its terms."""
    for k, way in [(1, 1), (2, -1)][: len(scores) - 1]:
        rows = np.flatnonzero(way * scores[k] < -EDGE / 3)
        yield k, way, rows, LOGISTIC.below(way * scores[k, rows] + EDGE)


def _counts(y: Array, scores: Array, with_information: bool) -> tuple[Array, Array, Any]:
    """The counts' own log-density, gradient and information, in their score and any log-shape."""
    score = np.minimum(scores[0], FAR)
    if len(scores) == 2:
        loss, slope = Poisson()._loss(y, score.clip(-FAR))
        values = count_peak(y, None) - loss + y * np.minimum(score + FAR, 0)
        return values, slope[None], np.exp(score)[None, None] if with_information else None
    shape = np.exp(scores[2] if np.ptp(scores[2]) else scores[2, 0])
    loss, slope = negative_binomial_loss(y, score, shape)
    first = tabulated(lambda y, shape: rising(shape, y)[1], y, shape)
    mean = np.exp(score)
    share = mean / (mean + shape)
    by_shape = shape * (first - np.log1p(mean / shape)) - slope
    values, slopes = count_peak(y, shape) - loss, np.array([slope, by_shape])
    if not with_information:
        return values, slopes, None
    second = tabulated(lambda y, shape: rising_squares(shape, y), y, shape)
    rest, cross = shape / (mean + shape), -slope * share
    of_shape = shape * (shape * second - share) - slope * rest - by_shape
    return values, slopes, np.array([[(y + shape) * share * rest, cross], [cross, of_shape]])
