"""Fits whose prior is an earlier fit's posterior: a Gaussian with a full covariance.

It joins the data's term, so the ascent and the next posterior see flat priors and nothing new.
"""

from dataclasses import replace
from math import log, pi

import numpy as np

from mapreg._inference.linear import LinearMode
from mapreg._inference.linear_data import LinearData
from mapreg._inference.logistic import fit_logistic
from mapreg._inference.mode import Mode
from mapreg._inference.noise import LEAST, consistent_variance
from mapreg._inference.posterior import Posterior
from mapreg._linalg.hessian import DenseHessian
from mapreg._objective.expansion import Expansion, SumLogLikelihood, SumPoint
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._priors.beliefs import Beliefs
from mapreg._solvers import Result, Settings, maximise
from mapreg._typing import Array

FEW_ROWS = 10  # fewer say less about the noise than the earlier fit did


def log_densities(posterior: Posterior, order: Array) -> list[Expansion]:
    """For each target, the log-density less its peak, with the columns put in this order."""
    densities = []
    for origin, mean, precision in posterior._gaussians():
        places = origin.runs(np.arange(len(mean))).astype(int)
        places[:, origin.intercept :] = places[:, origin.intercept :][:, order]
        index, origin = places.ravel(), origin._replace(shift=origin.shift[order])
        matrix = precision[np.ix_(index, index)]
        densities.append(Expansion(origin, mean[index], 0.0, np.zeros(len(index)), matrix))
    return densities


def fit_linear_after(
    data: LinearData,
    target: int,
    beliefs: Beliefs,
    posterior: Posterior,
    density: Expansion,
    noise_scale: float | None,
    settings: Settings,
) -> LinearMode:
    """The prior keeps its own units, and the noise is that of the new rows."""
    term = data.terms[target]
    flat = beliefs.log_prior(term.origin.intercept)

    def climb(variance: float, settings: Settings) -> tuple[LogPosterior, Result]:
        objective = LogPosterior(
            SumLogLikelihood(term, density.times(variance)), flat.times(variance)
        )
        return objective, maximise(objective, None, settings)

    def residuals(objective: LogPosterior, result: Result) -> tuple[float, float]:
        """The sum of squares, and the weight less the trace of the new rows' hat matrix."""
        point = result.point
        assert isinstance(point, SumPoint)
        free = np.flatnonzero(~flat.inactive(point.theta))
        own, spent = term.curvature(point.inner).matrix[np.ix_(free, free)], 0.0
        if len(free):
            factor = objective.term.curvature(point).restricted(free).factor(np.zeros(len(free)))
            spent = float(np.vdot(factor.inverse(), own))
        return data.residual_squares(target, point.theta), data.weight - spent

    record, estimated = posterior._records[target], False
    variance, freedom = record["variance"], record["freedom"]
    if noise_scale is not None:
        variance, freedom = noise_scale**2, np.inf
    elif data.weight >= FEW_ROWS:
        # From above, as ever: the prior's mean alone leaves the most that the noise could be.
        total = -2 * term.at(density.about(term.origin).theta).value / data.weight or variance
        found, estimated = consistent_variance(
            lambda variance: residuals(*climb(variance, Settings())), total, LEAST * total, 1e-10
        )
        variance = found if estimated else variance
    objective, result = climb(variance, settings)
    squares, left = residuals(objective, result)
    level = -data.weight / 2 * log(2 * pi * variance)
    return LinearMode(
        raw=term.origin.to_raw(result.point.theta),
        status=result.status,
        history=np.array(result.history) / variance + level + _peak(density),
        log_likelihood=level - squares / (2 * variance),
        beliefs=beliefs,
        objective=objective,
        point=result.point,
        variance=variance,
        noise_known=True,
        noise_matters=True,
        # Under bounds the intervals would estimate the noise anew, taking the prior for rows.
        freedom_left=np.inf if flat.bounded else left if estimated else freedom,
        rank=None,
    )


def fit_logistic_after(
    term: LogLikelihood,
    beliefs: Beliefs,
    density: Expansion,
    settings: Settings,
    start: Array | None,
) -> Mode:
    if term.shape[0] > 1 and beliefs.smooth:
        density = _of_contrasts(density, term.shape)
    mode = fit_logistic(SumLogLikelihood(term, density), beliefs, np.inf, settings, start)
    assert isinstance(mode.point, SumPoint)
    return replace(
        mode, history=mode.history + _peak(density), log_likelihood=mode.point.inner.value
    )


def _of_contrasts(density: Expansion, shape: tuple[int, int]) -> Expansion:
    """Integrate out the shift common to all classes, on which no rows can bear."""
    pull = density.matrix.reshape(-1, *shape).sum(axis=1)
    firmness = pull.reshape(*shape, -1).sum(axis=0).diagonal()
    held = firmness > 1e-13 * density.matrix.diagonal().reshape(shape).sum(axis=0)
    matrix = density.matrix - pull[:, held] / firmness[held] @ pull[:, held].T
    return replace(density, matrix=matrix).without_anchors()


def _peak(density: Expansion) -> float:
    """The log-density at the mean, leaving out the directions in which it is flat."""
    factor = DenseHessian(density.matrix).factor(np.zeros(len(density.theta)))
    return (factor.log_determinant() - factor.rank * log(2 * pi)) / 2
