"""Randomised quantile residuals (Dunn and Smyth 1996)."""

import numpy as np
from scipy.special import ndtri

from mapreg._likelihoods import Family, Response
from mapreg._typing import Array

LEAST = 2.0**-53  # a tail that a probability near one can hold


def quantile_residuals(
    likelihood: Family, y: Array, score: Array, precisions: Array, uniform: Array
) -> Array:
    """Each row is the mean of as many observations as its precision."""
    below, at = likelihood.cdf_jump(Response(y, precisions), score[None])
    return np.asarray(ndtri((below + uniform * (at - below)).clip(LEAST, 1 - LEAST)))
