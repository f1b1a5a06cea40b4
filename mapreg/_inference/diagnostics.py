"""Figures that scikit-learn reports beside a linear fit, found without a pass over the rows."""

import numpy as np

from mapreg._inference.linear_data import LinearData
from mapreg._inference.mode import Mode
from mapreg._typing import Array


def duality_gap(mode: Mode) -> float:
    """A bound on the gain that is left, under one elastic net for all columns, at unit noise.

    The dual point is the residual, shrunk until it is feasible. With no penalty there is no dual,
    and the squared gradient stands in, as it does in scikit-learn.
    """
    (term, prior), point = mode.objective, mode.point
    slopes = slice(term.origin.intercept, None)
    rate, precision, coef = prior.l1[-1], prior.precision[-1], point.theta[slopes]
    gradient = mode.objective.gradient(point)[slopes]
    pull = np.maximum(gradient, 0) if prior.bounded else abs(gradient)
    if rate == 0:
        unmet = np.where(coef == 0, pull, gradient)
        return float(unmet @ unmet / (2 * precision or 1))
    shrinkage = rate / max(pull.max(), rate)
    loss = precision * (coef @ coef) / 2 - point.value
    gap = (1 - shrinkage) ** 2 * loss + rate * abs(coef).sum() - shrinkage * (coef @ gradient)
    return max(float(gap), 0.0)


def singular_values(data: LinearData, mode: Mode) -> Array:
    """Those of the centred, weighted X, from the root of a curvature that is a matrix."""
    term = mode.objective.term
    root = term.curvature(mode.point).root()[:, term.origin.intercept :]
    values = np.zeros(root.shape[1] if data.design is None else min(data.design.X.shape))
    found = np.linalg.svd(root, compute_uv=False)[: len(values)]
    values[: len(found)] = found
    return values
