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
        not offsets.any() and (log_likelihood.quadratic or likelihood.support == "shares")
    ):
        return 2 * log_likelihood.null.loss
    point = log_likelihood.at(log_likelihood.start() + offsets) if offsets.any() else None
    if log_likelihood.quadratic and point:
        gain = (
            point.gradient[0] ** 2 / mode.regression.data.weight * log_likelihood.origin.intercept
        )
        return float(-2 * point.value - gain)
    layout = log_likelihood.layout
    free = layout.mask[:, : layout.intercept].any(axis=1)
    shift = log_likelihood.null.score * (point is None)

    def sums(shift: Array) -> tuple[float, Array, Array]:
        found = log_likelihood.over_rows(partial(_shifted, likelihood, shift), point)
        return found[0, 0], found[1, free], found[2:][free][:, free]

    value, slopes, curvature = sums(shift)
    length = 1.0
    for _ in range(100 * (free.any() and np.isfinite(curvature).all())):
        step = np.zeros(layout.n_scores)
        step[free] = length * np.linalg.lstsq(curvature, slopes, rcond=None)[0]
        if not (gain := step[free] @ slopes) > TOL * log_likelihood.null.loss:
            return float(-2 * value - gain)
        if (trial := sums(shift + step))[0] > value and np.isfinite(trial[2]).all():
            value, slopes, curvature = trial
            shift = shift + step
            length = 1.0
        else:
            length /= 4
    return float(-2 * value)


def _shifted(likelihood: Family, shift: Array, response: Response, scores: Array) -> Array:
    """With `shift` added to the scores: rows of the log-likelihood, its gradient and curvature."""
    response, scores = response.counted(scores + shift[:, None])
    value, slopes = likelihood.value_and_gradient(response, scores)
    curvature = likelihood.row_curvature(response, scores)
    moves = (np.repeat(unit[:, None], len(response), axis=1) for unit in np.eye(len(shift)))
    bends = [curvature.times(move) @ response.mass for move in moves]
    return np.array([np.full(len(shift), value), slopes.sum(axis=1), *bends])
