"""Randomised quantile residuals (Dunn and Smyth 1996)."""

import numpy as np
from scipy.special import ndtri

from mapreg._likelihoods import Family, Response
from mapreg._typing import Array

LEAST = 2.0**-53  # the gap between 1 and the largest float below it


def quantile_residuals(
    likelihood: Family, y: Array, scores: Array, precisions: Array, uniform: Array
) -> Array:
    """Phi^-1(F(y-) + uniform * (F(y) - F(y-))), where F is the row's distribution function.

    Each row is the mean of as many observations as its precision.
    """
    below, at = likelihood.cdf_jump(Response(y, precisions), scores)
    return np.asarray(ndtri((below + uniform * (at - below)).clip(LEAST, 1 - LEAST)))
