"""The fit of the intercept and the offsets alone, against which a model is measured."""

from functools import partial

import numpy as np

from mapreg._fit.mode import Mode
from mapreg._likelihoods import Family, Response
from mapreg._typing import Array

TOL = 1e-8  # of the null model's loss, at which its intercept is found


def null_misfit(mode: Mode) -> float:
    """The misfit of the intercept and the fixed columns alone, as in R's null deviance."""
    log_likelihood = mode.regression.log_likelihood
    penalty = mode.objective.penalty
    likelihood = log_likelihood.likelihood
    offsets = np.where(penalty.fixed, penalty.mean, 0)
    if likelihood.shift_invariant or (
        not offsets.any() and (log_likelihood.quadratic or likelihood.link == "logit")
    ):
        return 2 * log_likelihood.null.loss
    if not log_likelihood.layout.is_glm:  # whose intercepts are left at their start
        return -2 * log_likelihood.at(log_likelihood.start() + offsets).value
    point = log_likelihood.at(log_likelihood.start() + offsets) if offsets.any() else None
    if log_likelihood.quadratic and point:
        gain = (
            point.gradient[0] ** 2 / mode.regression.data.weight * log_likelihood.origin.intercept
        )
        return float(-2 * point.value - gain)
    shift = 0.0 if point else float(log_likelihood.null.score[0])

    def sums(shift: float) -> Array:
        return log_likelihood.over_rows(partial(_shifted, likelihood, shift), point)

    value, slope, curvature = sums(shift)
    length = 1.0
    for _ in range(100 * log_likelihood.origin.intercept):
        step = length * slope / curvature if curvature > 0 else 0.0
        if not step * slope > TOL * log_likelihood.null.loss:
            return float(-2 * value - step * slope)
        if (trial := sums(shift + step))[0] > value:
            value, slope, curvature = trial
            shift = shift + step
            length = 1.0
        else:
            length /= 4
    return float(-2 * value)


def _shifted(likelihood: Family, shift: float, response: Response, scores: Array) -> Array:
    """The log-likelihood and its derivatives, with `shift` added to each score."""
    response, scores = response.counted(scores + shift)
    value, slopes = likelihood.value_and_gradient(response, scores)
    curvature = likelihood.row_curvature(response, scores).diagonal[0]
    return np.array([value, slopes.sum(), curvature @ response.mass])
