"""A likelihood as the pipeline uses it: the whole of the interface between the two."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from copy import copy
from numbers import Real
from typing import Any, Literal, NamedTuple, NoReturn, Self, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator

from mapreg._likelihoods.curvature import Curvature
from mapreg._likelihoods.numerics import tally
from mapreg._likelihoods.response import Response
from mapreg._saving.saved import Saved
from mapreg._terms.columns import Columns
from mapreg._terms.layout import Layout, Predictor
from mapreg._typing import Array

Support: TypeAlias = Literal[
    "real", "positive", "counts", "shares", "fractions"
]  # shares have trials
ReadRows: TypeAlias = Callable[[], tuple[Response, Array]]  # the training rows, and their scores


class Parameter(NamedTuple):
    """A family's dispersion, shape or scale, which is sought as a variance."""

    name: str | None = None
    variance: float | None = 1.0  # None until it is estimated
    dispersion: float | None = 1.0  # what divides the log-likelihood: the variance, or 1
    joint: bool = False  # whether the loss depends on it, so that it is found with the coefficients


class Family(Saved, BaseEstimator, ABC):
    """The log-likelihood of a `Response`, as a function of its scores. It never sees X.

    Scores are the linear predictors, shaped (n_scores, n_rows). A family must write
    `row_terms`, `row_curvature`, `start` and `expected_value`; or, if it is not a sum over rows,
    `value_and_gradient` in place of the first. All else has a default.
    """

    # What it declares.

    sum_over_rows = True  # if not, its rows are never chunked, merged or sampled
    quadratic = False  # minus half a squared residual, so that moments can stand for the rows
    shift_invariant = False  # only differences between a row's scores matter, as in a softmax
    # `row_curvature` is exact, and its logarithm moves no faster than the score (Bach 2010).
    self_concordant = False
    nonpositive = False  # minus the value is a loss, which is zero for a perfect fit
    normalised = True  # if not, the value leaves out `peak_sum`
    has_constant = True  # its log-density is known to integrate to one
    redescending = False  # a row's pull fades with distance, which makes local modes
    observed = False  # `row_information` is exactly minus the Hessian, even where that is negative
    mixture = False  # it has local modes, and `row_curvature` steers only what is not factorised
    link: Literal["identity", "log", "logit", "probit", "cloglog"] | None = None
    support: Support = "real"
    fields: np.dtype[Any] | None = None  # of y, if it is a structured array
    case_weights = False  # by default even fractional weights are copies, as they are in R
    owner: str | None = None  # the estimator that it needs, if that is not `MAPRegression`
    quantity: str | None = None  # what `expected_value` is, if not the mean of y
    if_unbounded = ""  # what may have happened, if the log-likelihood rises for ever
    precision_weights = False  # a weight divides its row's variance, and does not count copies
    _columns: Columns | None = None
    _parameter: str | None = None  # the argument that a fit estimates if it is None

    def _check(self) -> None:
        """Refuse bad values of its arguments."""
        name = self._parameter
        value = None if name is None else getattr(self, name)
        number = isinstance(value, Real) and not isinstance(value, bool)
        if value is not None and not (number and value > 0 and self.parameter.variance != np.inf):
            raise ValueError(
                f"{type(self).__name__}'s {name} must be None or a positive number; got {value!r}."
            )

    @property
    def predictors(self) -> Sequence[Predictor]:
        """The scores, and the columns that enter each."""
        return (Predictor(),)

    @property
    def n_scores(self) -> int:
        return len(self.predictors)

    @property
    def n_linear(self) -> int:
        """The scores that have columns, and are not free parameters."""
        return sum(each.columns is None or len(each.columns) > 0 for each in self.predictors)

    @property
    def positive(self) -> bool:
        """Whether y is an amount or a count, which has no upper limit and cannot be negative."""
        return self.support in ("positive", "counts")

    def layout(self, intercept: bool, n_features: int) -> Layout:
        predictors = [each.encoded(self._columns) for each in self.predictors]
        return Layout.of(predictors, intercept, n_features, self.shift_invariant)

    def over(self, columns: Columns, apart: Callable[[], Collection[int]] = tuple) -> Self:
        """A copy that knows the input's columns, if it lists any.

        Offsets and random effects are `apart`: they enter only the first score, unless listed.
        """
        if not any(each.columns for each in self.predictors):
            return self
        told = copy(self)
        told._columns = columns
        return told

    # What it makes of y.

    def weighted_by(self, weight_type: str) -> Self:
        """A copy that knows what a weight means. For shares it is always trials."""
        if weight_type != "precision" or self.support == "shares":
            return self
        told = copy(self)
        told.precision_weights = True
        return told

    def bind(self, y: Array, weights: Array | None) -> Response:
        """The rows as the methods below take them. A subclass may prepare more, as by sorting."""
        return Response(y, weights, weights if self.precision_weights else None)

    def require_support(self, y: Array) -> None:
        """Refuse a y that is not possible."""

    def averages(self, y: Array) -> bool:
        """Whether a row is the mean of as many observations as its weight, or copies of one."""
        if self.precision_weights:
            return True
        return self.support in ("counts", "shares") and bool((y != np.floor(y)).any())

    def tally(self, y: Array, weights: Array | None) -> tuple[Array, Array]:
        """A few values of y, with weights, that stand for these rows when X is ignored."""
        if (
            self.fields is not None or not self.sum_over_rows
        ):  # merging neighbours could lose rare events
            return y, Response(y, weights).mass
        return tally(y, weights)

    def strata(self, y: Array) -> Array:
        """A small whole number for each row. A sample of rows takes some with each."""
        return np.zeros(len(y), dtype=np.uint8)

    def histogram(self, y: Array, weights: Array) -> Array:
        """The weight of a tally in fixed ranges of y, by which chunks of a stream are compared."""
        return np.bincount(self.strata(y), weights)

    # The ascent.

    def row_terms(self, response: Response, scores: Array) -> tuple[Array, Array]:
        """Each row's log-density and its gradient, at a weight of one, in new arrays."""
        self._lacks("log-density for each row. Cross-validation then needs a scoring")

    def value_and_gradient(self, response: Response, scores: Array) -> tuple[float, Array]:
        """The weighted log-likelihood and its gradient; minus infinity if it is out of range."""
        weights = response.weights
        with np.errstate(all="ignore"):  # a trial step may overflow, and is then shortened
            values, slopes = self.row_terms(response, scores)
            if weights is not None:
                values *= weights
                slopes *= weights
            total = float(values.sum())
            if weights is not None and np.isnan(total):  # a row without weight may overflow freely
                total = float(values[weights > 0].sum())
                slopes = np.where(weights > 0, slopes, 0)
        return total if np.isfinite(total) else -np.inf, slopes

    @abstractmethod
    def row_curvature(self, response: Response, scores: Array) -> Curvature:
        """Minus the Hessian at weights of one, or a positive semi-definite stand-in."""

    def row_information(self, response: Response, scores: Array) -> Curvature:
        """The observed or expected information at weights of one, from which errors come.

        A family whose `row_curvature` is neither of those must write this too.
        """
        return self.row_curvature(response, scores)

    def damped_curvature(self, response: Response, scores: Array) -> Curvature:
        """A curvature that keeps a step short where far-out scores have lost theirs."""
        return self.row_curvature(response, scores)

    def pace(self, scores: Array) -> Array | float | None:
        """For each score, about the most that a unit moves a log-curvature; None if not known."""
        return 1.0 if self.self_concordant else None

    def expected_information(self, score: Array) -> tuple[Array, Array]:
        """For Jeffreys' prior: a row's at a weight of one, and the slope of that in the score."""
        raise ValueError(
            "Jeffreys' prior serves two classes, Binomial, and Poisson with a dispersion of 1. "
            "Use a weak Gaussian prior, such as prior_scale=2.5."
        )

    def score_unit(self, y: Array, score: Array) -> Array | float:
        """A change of score over which the curvature may change by about itself."""
        return 1.0

    @abstractmethod
    def start(self, y: Array, weights: Array) -> Array:
        """Scores to start from, the same for every row, given a `tally` of y.

        They need only be near the best. They are infinite if no scores are best.
        """

    def null_loss(self, y: Array, weights: Array, scores: Array) -> tuple[float, float]:
        """The `loss` and `ceiling` of the `NullModel` that gives a tally these scores."""
        if self.nonpositive:
            return -self.value_and_gradient(Response(y, weights), scores)[0], np.inf
        return float(weights.sum()), np.inf

    # A dispersion, shape or scale, which a search around the ascent estimates.

    @property
    def parameter(self) -> Parameter:
        return Parameter()

    @property
    def is_quasi(self) -> bool:
        """Whether its dispersion has no true likelihood, as that of counts has not."""
        return self.support == "counts" and not self.parameter.joint

    def contains(self, other: "Family") -> bool:
        """Whether it is the other family, or can become it by a parameter that it estimates."""
        name = self.estimated_parameter
        ours, theirs = (each.get_params() | {name: None} for each in (self, other))
        return type(self) is type(other) and repr(ours) == repr(theirs)

    def with_variance(self, variance: float) -> Self:
        """A copy whose parameter has this value."""
        return self

    def search_range(self, y: Array, weights: Array, count: float) -> tuple[float, float]:
        """From a tally of `count` rows: where to start on the variance, and its floor."""
        raise NotImplementedError

    def estimating_sums(self, response: Response, scores: Array) -> Array:
        """Two sums over rows, whose ratio is a better variance than the present one."""
        raise NotImplementedError

    def row_peaks(self, response: Response) -> Array:
        """Each row's weighted log-density at a perfect fit, if the value leaves it out."""
        raise NotImplementedError

    def peak_sum(self, response: Response, scores: Array) -> Array:
        return np.asarray(self.row_peaks(response.counted(scores)[0]).sum())

    def is_inflated(self, y: Array, weights: Array, count: float, misfit: float) -> bool:
        """Whether the variance is far more than a tally of y and the fit's `misfit` allow."""
        return False

    # A shape or scale that is a score, and whatever else a fit finds beside its coefficients.

    @property
    def free_parameter(self) -> str | None:
        """The argument whose logarithm is the last score, if one is."""
        return None

    @property
    def estimated_parameter(self) -> str | None:
        """The argument that a fit is to estimate, in either way."""
        return self.parameter.name if self.parameter.variance is None else self.free_parameter

    def estimates(self, intercepts: Array, read: ReadRows) -> dict[str, Any]:
        """The attributes that a fit gives its `likelihood_`."""
        return {}

    def is_collapsed(self, intercepts: Array) -> bool:
        """Whether the free parameter has run off, as it does where rows are fitted exactly."""
        return False

    def notes(self, typical: Array, spreads: Array) -> list[str]:
        """What a summary should say of a typical row's scores, given bounds on their spread."""
        return []

    def with_scores(self, count: int) -> Self:
        """A `likelihood_` as it was fitted, with so many scores."""
        return self

    # The predictive law.

    @abstractmethod
    def expected_value(self, scores: Array) -> Array:
        """What `predict` gives for each row."""

    def interval(self, scores: Array, roots: Array, quantile: float, dispersion: float) -> Array:
        """The ends for a new y, past which lie the normal tails of `quantile`.

        The scores are normal, and `roots`, shaped (n_scores, n_rows, rank), are roots of their
        covariances. The result is shaped (2, n_rows, n_outputs).
        """
        self._lacks("prediction intervals")

    def mean_interval(self, scores: Array, roots: Array, quantile: float) -> Array:
        """As `interval`, for the `expected_value`.

        Each end is its value where the scores have moved in the direction that changes it most.
        With one score that is exact, and with several it is the delta method.
        """
        widths = np.linalg.norm(roots, axis=2)
        reach = quantile * widths
        if len(scores) > 1:
            nudges = 1e-3 * widths * np.eye(len(scores))[:, :, None]
            rises = [
                self.expected_value(scores + n) - self.expected_value(scores - n) for n in nudges
            ]
            axis = np.einsum("ki,kir->ir", np.divide(rises, widths.clip(1e-300)), roots)
            axis /= np.linalg.norm(axis, axis=1, keepdims=True).clip(1e-300)
            reach = quantile * np.einsum("kir,ir->ki", roots, axis)
        with np.errstate(over="ignore"):
            ends = [self.expected_value(scores - reach), self.expected_value(scores + reach)]
        return np.sort(ends, axis=0)[:, :, None]

    def cdf_jump(self, response: Response, scores: Array) -> tuple[Array, Array]:
        """The distribution function just below each y, and at it."""
        self._lacks("quantile residuals")

    def held_out_loss(self, response: Response, scores: Array) -> Array:
        """Each row's deviance or, for want of one, what differs from it by a constant."""
        with np.errstate(all="ignore"):
            losses = -2 * self.row_terms(response, scores)[0]
        return np.where(np.isnan(losses), np.inf, losses)

    def deviance_explained(self, response: Response, scores: Array) -> float:
        """One less the deviance over that of a constant score."""
        self._lacks("deviance, so give a search a scoring")

    def deviance_sum(self, response: Response, scores: Array) -> Array:
        """The weighted deviance; NaN if there is none."""
        return np.array(np.nan)

    def n_observations(self, response: Response) -> float | None:
        """What BIC counts, if that is not the rows."""
        return None

    def pearson_terms(self, y: Array, scores: Array) -> tuple[Array, Array, float] | None:
        """To test for overdispersion: residuals, variances, and the kurtosis beyond Poisson's."""
        return None

    def _lacks(self, what: str) -> NoReturn:
        raise ValueError(f"{type(self).__name__} has no {what}.")
