"""The family that a `Likelihood`'s public methods define."""

from typing import Any, NoReturn

import numpy as np
from scipy.special import ndtr

from mapreg._likelihoods.base import METHODS, Likelihood, called, score_unit
from mapreg._likelihoods.checks import require_finite_rows, require_sound
from mapreg._likelihoods.curvature import Curvature, Diagonal
from mapreg._likelihoods.family import Family
from mapreg._likelihoods.numerics import sign_change
from mapreg._likelihoods.quantiles import quantile_by_bisection
from mapreg._likelihoods.response import Response
from mapreg._typing import Array


class DensityFamily(Family):
    """A family with one score, whose predictive law comes from the methods of its `_density`."""

    @property
    def _density(self) -> Likelihood:
        raise NotImplementedError

    def require_support(self, y: Array) -> None:
        if not (possible := called(self._density, "in_support", y)).all():
            row = possible.argmin()
            hint = ""
            if self.support == "shares" and y[row] > 1:
                hint = " For k successes in n trials, give y=k / n and sample_weight=n."
            elif self.support == "fractions":
                hint = " It needs shares strictly between 0 and 1; 'binomial' takes those too."
            raise ValueError(
                f"y is outside the support of {name_of(self)}: row {row} holds {y[row]:g}." + hint
            )

    def expected_value(self, scores: Array) -> Array:
        """It may overflow, but it may not be NaN."""
        means = called(self._density, "mean", scores[0])
        finite = np.where(np.isinf(means), 0, means)
        require_finite_rows(self._density, "mean", finite, None, scores[0])
        return means

    def interval(self, scores: Array, roots: Array, quantile: float, dispersion: float) -> Array:
        std = np.linalg.norm(roots[0], axis=1)
        return self._interval(scores[0], std, quantile, dispersion)[:, :, None]

    def _interval(self, score: Array, std: Array, quantile: float, dispersion: float) -> Array:
        def cdf(y: Array, scores: Array) -> Array:
            return called(self._density, "cdf", y, scores)

        centre = called(self._density, "mean", score)
        ends = (cdf(np.full(len(score), way * 1e100), score) for way in (-1, 1))
        if (next(ends) > 0.5).any() or (next(ends) < 0.5).any():
            raise ValueError(f"{name_of(self)}.cdf must rise from 0 to 1 as y grows.")
        tails = ndtr([-quantile, quantile])
        return np.array([quantile_by_bisection(cdf, score, std, centre, tail) for tail in tails])

    def cdf_jump(self, response: Response, scores: Array) -> tuple[Array, Array]:
        """Each row is the mean of as many observations as its weight."""
        y, score, precisions = response.y.astype(float), scores[0], response.mass
        if self.support == "counts":  # whose total is what has a distribution
            y = (y * precisions).round()
            score = score + np.log(precisions)
            precisions = precisions if self.parameter.joint else np.ones(len(y))
        below_y = y - np.maximum(4 * np.spacing(abs(y)), 1e-12 * (y == 0))  # clear of rounding
        below, at = np.empty((2, len(y)))
        # A family holds one dispersion, so precisions that agree to 0.1% are taken together.
        logs, codes = np.unique(np.log(precisions).round(3), return_inverse=True)
        members = np.split(np.argsort(codes), np.bincount(codes).cumsum()[:-1])
        for log, rows in zip(logs, members, strict=True):
            variance = (self.parameter.variance or 0) / np.exp(log)
            density = (self.with_variance(variance) if log else self)._density
            below[rows] = called(density, "cdf", below_y[rows], score[rows])
            at[rows] = called(density, "cdf", y[rows], score[rows])
        return below, at

    def deviance_explained(self, response: Response, scores: Array) -> float:
        response, scores = response.counted(scores)
        y, weights = response.y, response.mass
        density = self._for_rows(response)._density
        deviances = called(density, "deviance", y, scores[0])
        finite = np.where(np.isinf(deviances), 0, deviances)
        require_finite_rows(density, "deviance", finite, y, scores[0])
        if y.min() == y.max():  # nothing to explain, so only a perfect fit scores, as for R²
            return float(np.allclose(self.expected_value(scores), y, rtol=1e-12, atol=0))
        null = called(density, "deviance", y, np.full(len(y), self._baseline_score(y, weights)))
        return float(1 - (weights @ deviances) / (weights @ null))

    def deviance_sum(self, response: Response, scores: Array) -> Array:
        if type(self._density).deviance is Likelihood.deviance:
            return np.array(np.nan)
        response, scores = response.counted(scores)
        return np.asarray(response.mass @ called(self._density, "deviance", response.y, scores[0]))

    def _baseline_score(self, y: Array, weights: Array) -> float:
        """The score of the model that explains none of the deviance."""
        return float(self.start(y, weights)[0])

    def _for_rows(self, response: Response) -> "DensityFamily":
        """The family whose methods allow for these rows' precisions."""
        return self


class BuiltIn(DensityFamily, Likelihood):
    """One of the package's likelihoods, which is its own family and so can take shortcuts."""

    @property
    def _density(self) -> Likelihood:
        return self


class Custom(DensityFamily):
    """A user's likelihood, of which nothing is known but its public methods."""

    has_constant = False

    def __init__(self, density: Likelihood) -> None:
        self.density = density

    @property
    def _density(self) -> Likelihood:
        return self.density

    def row_terms(self, response: Response, scores: Array) -> tuple[Array, Array]:
        values = called(self.density, "log_density", response.y, scores[0])
        return values, called(self.density, "gradient", response.y, scores[0])[None]

    def value_and_gradient(self, response: Response, scores: Array) -> tuple[float, Array]:
        """The value is NaN if it or the gradient is out of range."""
        weights = response.weights
        values, (slopes,) = self.row_terms(response, scores)
        if weights is not None:  # a row without weight may overflow freely
            values, slopes = np.where(weights > 0, [values, slopes], 0) * weights
        total = float(values.sum())
        return total if total < np.inf and np.isfinite(slopes).all() else np.nan, slopes[None]

    def row_curvature(self, response: Response, scores: Array) -> Curvature:
        return Diagonal(called(self.density, "curvature", response.y, scores[0])[None])

    def row_information(self, response: Response, scores: Array) -> Curvature:
        return Diagonal(called(self.density, "information", response.y, scores[0])[None])

    def score_unit(self, y: Array, score: Array) -> Array | float:
        return score_unit(self.density, y, score)

    def start(self, y: Array, weights: Array) -> Array:
        response = Response(y, weights)

        def at(score: float) -> tuple[float, Array]:
            return self.value_and_gradient(response, np.full((1, len(y)), score))

        # Under an identity link, the gradient at zero may say nothing.
        first = max(0.0, float(np.median(y)), key=lambda s: np.nan_to_num(at(s)[0], nan=-np.inf))
        return np.array([sign_change(lambda score: float(at(score)[1].sum()), first)])

    def null_loss(self, y: Array, weights: Array, scores: Array) -> tuple[float, float]:
        """An ascent starts at these scores, so the methods are tried at them."""
        require_sound(self.density, y, scores[0])
        return super().null_loss(y, weights, scores)

    def held_out_loss(self, response: Response, scores: Array) -> Array:
        y, score = response.y, scores[0]
        log_densities = called(self.density, "log_density", y, score)
        if type(self.density).deviance is Likelihood.deviance:
            return -2 * log_densities
        deviances = called(self.density, "deviance", y, score)
        # An overflow is a score of minus infinity, but NaN anywhere else is a fault.
        if (faulty := np.isnan(deviances) & np.isfinite(log_densities)).any():
            raise ValueError(
                f"{name_of(self)}.deviance returned nan at y={y[faulty][0]:g} and "
                f"score={score[faulty][0]:g}. It must be finite wherever y is possible."
            )
        return np.where(np.isnan(deviances), np.inf, deviances)


def family_of(likelihood: Any) -> Family:
    """A subclass that rewrites its parent's density loses that parent's shortcuts."""
    if not isinstance(likelihood, Likelihood):
        assert isinstance(likelihood, Family)
        return likelihood
    modules = (getattr(type(likelihood), method).__module__ for method in METHODS)
    if isinstance(likelihood, Family) and all(each.startswith("mapreg.") for each in modules):
        return likelihood
    return Custom(likelihood)


def name_of(family: Family) -> str:
    """That of the class which the user knows."""
    return type(family.density if isinstance(family, Custom) else family).__name__


def refuse_nan(likelihood: Family) -> NoReturn:
    if not isinstance(likelihood, Custom):
        raise ValueError(f"The log-likelihood of {name_of(likelihood)} is not finite at its start.")
    raise ValueError(
        f"{name_of(likelihood)}.log_density or its gradient returned NaN or infinity at "
        "scores that the fit has to pass. They must be finite for every score; if y has values "
        "that are not possible, write in_support to have them named."
    )


def refuse_start(likelihood: Family) -> None:
    """The log-likelihood is not finite where an ascent would start. The products check X itself."""
    if not likelihood.nonpositive:
        refuse_nan(likelihood)
    if likelihood.positive:
        raise ValueError(
            f"The mean of {name_of(likelihood)}, exp(score), overflows at the coefficients "
            "that the prior fixes or bounds. An offset must be the logarithm of the exposure."
        )


def require_finite_curvature(
    family: Family, method: str, diagonal: Array, y: Array, scores: Array
) -> None:
    if isinstance(family, Custom):
        require_finite_rows(family.density, method, diagonal[0], y, scores[0])
    elif not np.isfinite(diagonal).all():
        raise ValueError(
            f"The {method} of {name_of(family)} is not finite where the fit must pass."
        )


def require_sum_over_rows(family: Family, subject: str, advice: str) -> None:
    if not family.sum_over_rows:
        raise ValueError(
            f"{subject} takes the rows a few at a time, but the log-likelihood of "
            f"{name_of(family)} is not a sum over rows. {advice}"
        )
