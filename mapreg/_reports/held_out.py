"""Each row's log-density under the fit without it, by one Newton step (Rad and Maleki 2020).

The few rows that move the fit too far for one step are left out in earnest.
"""

from math import pi

import numpy as np

from mapreg._fit.goodness import log_combinations
from mapreg._likelihoods import Family, Response
from mapreg._linalg.covariance import Covariance
from mapreg._objective.mixed.parameters import log_densities
from mapreg._posterior.marginals import Marginals
from mapreg._posterior.prediction import design_blocks, score_roots
from mapreg._posterior.training import Training
from mapreg._solvers import Settings, Status, maximise
from mapreg._typing import Array

INTERPOLATED = 1e-8  # 1 - leverage, under which a row decides its own fit
# The squared distance that the fit moves without a row, in standard errors.
DOUBTFUL = 1.0  # from which it is worth a refit
WILD = 25.0  # from which one step means nothing
MOST_REFITS, REFITTED_ROWS = 50, 2**22  # the second is summed over the refits


def held_out_log_densities(part: Marginals, training: Training, y: Array, copies: Array) -> Array:
    """That of one of each row's `copies`; NaN where no other row tells of its fit.

    The scales and any dispersion are held, and so are the coefficients at a bound or a kink.
    """
    dispersion, theta = part.state.dispersion, part.state.theta
    ridge, coupling = part.penalty.whole_hessian(theta)
    hessian = part.information.plus(coupling and coupling.scaled(dispersion))
    ridge = np.where(part.penalty.inactive(theta), np.inf, ridge * dispersion)
    covariance = Covariance.of(hessian, ridge, 1.0)
    copies = np.where(training.weights > 0, copies, 1)
    scores = training.score + training.log_likelihood.origin.level
    unit = np.eye(part.shape[0])
    distances = np.zeros(len(copies))
    for rows, block in design_blocks(part, training.X):
        roots = score_roots(covariance, block, part.layout).transpose(1, 0, 2)
        spread = roots @ roots.transpose(0, 2, 1) / copies[rows, None, None]
        left = unit - spread @ training.information(rows)
        alone = abs(np.linalg.det(left)) < INTERPOLATED
        left[alone] = unit
        steps = np.linalg.solve(left, spread @ training.slopes[rows, :, None])[:, :, 0]
        scores[:, rows] -= np.where(alone[:, None], np.nan, steps).T
        moved = abs((steps * training.slopes[rows]).sum(axis=1)) / copies[rows] / dispersion
        distances[rows] = np.where(np.linalg.det(left) > 0, moved, np.inf) * ~alone
    if not training.likelihood.quadratic:
        scores[:, distances > WILD] = np.nan
        count = 0 if part.state.integrated else min(MOST_REFITS, REFITTED_ROWS // len(copies))
        for row in np.argsort(-distances)[: min(count, np.count_nonzero(distances > DOUBTFUL))]:
            scores[:, row] = _refitted_scores(part, training, row, copies[row])
    response = training.likelihood.bind(y, training.response.weights)
    found = _weighted_log_densities(
        training.likelihood, response, np.nan_to_num(scores), dispersion
    )
    found[np.isnan(scores).any(axis=0) | np.isinf(found)] = np.nan
    return np.where(training.weights > 0, found / copies, 0)


def _refitted_scores(part: Marginals, training: Training, row: int, copies: float) -> Array:
    """A row's scores at the mode without one of its copies; NaN if the others have no mode."""
    whole, weights = training.log_likelihood, training.weights.copy()
    weights[row] *= max(1 - 1 / copies, 0)
    objective = part.objective(whole.reweighted(weights))
    with np.errstate(all="ignore"):
        found = maximise(objective, whole.origin.from_raw(part.state.raw), Settings())
    scores = whole.scores(found.point.theta)[:, row]
    return np.where(found.status is Status.CONVERGED, scores, np.nan)


def _weighted_log_densities(
    likelihood: Family, response: Response, scores: Array, dispersion: float
) -> Array:
    weights = response.mass
    with np.errstate(all="ignore"):
        if likelihood.quadratic:
            peaks = (
                -np.log(2 * pi * dispersion / (weights if likelihood.precision_weights else 1)) / 2
            )
            squares = weights * (response.y - scores[0]) ** 2 / dispersion
            return np.asarray(
                peaks * (1 if likelihood.precision_weights else weights) - squares / 2
            )
        values = weights * log_densities(likelihood, response, scores[:, :, None])[0][:, 0]
        values += 0 if likelihood.normalised else likelihood.row_peaks(response)
    if response.weights is not None and likelihood.averages(response.y):
        values += log_combinations(likelihood, response.y, weights)
    return np.asarray(values)
