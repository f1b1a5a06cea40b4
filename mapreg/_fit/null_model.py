"""The fit of the intercept and the offsets alone, against which a model is measured."""

from functools import partial

import numpy as np

from mapreg._fit.mode import Mode
from mapreg._likelihoods import Likelihood
from mapreg._typing import Array

TOL = 1e-8  # of the null model's loss, at which its intercept is found


def null_misfit(mode: Mode) -> float:
    """That of the intercept and the fixed columns alone, as in R's null deviance."""
    own, penalty = mode.regression.log_likelihood, mode.objective.penalty
    likelihood, offsets = own.likelihood, np.where(penalty.fixed, penalty.mean, 0)
    if own.shape[0] > 1 or (not offsets.any() and (own.quadratic or likelihood._logit_link)):
        return 2 * own.null.loss
    point = own.at(own.start() + offsets) if offsets.any() else None
    if own.quadratic and point:
        gain = point.gradient[0] ** 2 / mode.regression.data.weight * own.origin.intercept
        return float(-2 * point.value - gain)
    shift = 0.0 if point else float(own.null.score[0])

    def sums(shift: float) -> Array:
        return own.over_rows(partial(_shifted, likelihood, shift), point)

    (value, slope, curvature), length = sums(shift), 1.0
    for _ in range(100 * own.origin.intercept):
        step = length * slope / curvature if curvature > 0 else 0.0
        if not step * slope > TOL * own.null.loss:
            return float(-2 * value - step * slope)
        if (trial := sums(shift + step))[0] > value:
            (value, slope, curvature), shift, length = trial, shift + step, 1.0
        else:
            length /= 4
    return float(-2 * value)


def _shifted(
    likelihood: Likelihood, shift: float, y: Array, score: Array, weights: Array | None
) -> Array:
    """The log-likelihood and its derivatives, with `shift` added to each score."""
    scores = score[None] + shift
    value, slopes = likelihood._total(y, scores, weights)
    curvature = likelihood._row_hessians(y, scores).diagonal[0]
    curvature = curvature if weights is None else np.where(weights, curvature, 0) * weights
    return np.array([value, slopes.sum(), curvature.sum()])
