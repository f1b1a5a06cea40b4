"""Pick the shortest of many optima under bounds, as a factor does by itself without them."""

from dataclasses import replace

import numpy as np

from mapreg._linalg import cost
from mapreg._objective.log_posterior import LogPosterior
from mapreg._solvers.driver import ascend
from mapreg._solvers.proximal_newton import MAX_ITER, proximal_newton
from mapreg._typing import Array

FAINT = 1e-7  # of the least curvature: above rounding, and too little to change which bounds hold


def least_norm_start(objective: LogPosterior, start: Array | None, tol: float) -> Array | None:
    """If a flat, bounded prior leaves the optimum open, the fit under a faint Gaussian one.

    That has no part along the directions that the data cannot see, and later steps add none.
    """
    term, prior = objective
    if not (term.quadratic and not prior.has_l1 and prior.bounded and prior.flat.all()):
        return start
    point = term.at(prior.clip(term.start()))
    curvature = term.curvature(point)
    if curvature.factor_seconds > cost.AFFORDABLE:
        return start
    diagonal = curvature.diagonal
    if curvature.factor(prior.precision).rank == np.count_nonzero(diagonal):
        return start
    precision = np.full(len(diagonal), FAINT * diagonal[diagonal > 0].min())
    precision[: term.origin.intercept] = 0
    faint = LogPosterior(term, replace(prior, precision=precision))
    return ascend(faint, proximal_newton(faint, point, tol), tol, MAX_ITER).point.theta
