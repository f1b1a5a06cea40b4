"""Figures that scikit-learn reports beside a linear fit, found without a pass over the rows."""

import numpy as np

from mapreg._fit.mode import Mode
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._typing import Array


def duality_gap(objective: LogPosterior, point: Point, weight: float) -> float:
    """A bound on the increase that is left, under one elastic net for all columns, over `weight`.

    The dual point is the residual, shrunk until it is feasible. With no penalty there is no dual,
    and the squared gradient stands in, as it does in scikit-learn.
    """
    log_likelihood, penalty = objective
    slopes = slice(log_likelihood.origin.intercept, None)
    rate = penalty.l1[-1]
    precision = penalty.precision[-1]
    coef = point.theta[slopes]
    gradient = objective.gradient(point)[slopes]
    pull = np.maximum(gradient, 0) if penalty.bounded else abs(gradient)
    if rate == 0:
        unmet = np.where(coef == 0, pull, gradient)
        return float(unmet @ unmet / (2 * precision or 1)) / weight
    shrinkage = rate / max(pull.max(), rate)
    loss = precision * (coef @ coef) / 2 - point.value
    gap = (1 - shrinkage) ** 2 * loss + rate * abs(coef).sum() - shrinkage * (coef @ gradient)
    return max(float(gap), 0.0) / weight


def singular_values(mode: Mode) -> Array:
    """The singular values of the centred, weighted X, from a root of X'WX."""
    rows = mode.regression.data.rows
    root = mode.information.root()[:, mode.objective.log_likelihood.origin.intercept :]
    values = np.zeros(root.shape[1] if rows is None else min(rows.X.shape))
    found = np.linalg.svd(root, compute_uv=False)[: len(values)]
    values[: len(found)] = found
    return values
