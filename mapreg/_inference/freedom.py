"""Effective degrees of freedom: how many parameters the data, not the prior, decided."""

from itertools import islice

import numpy as np

from mapreg._linalg import cost
from mapreg._linalg.conjugate_gradients import conjugate_gradients
from mapreg._linalg.hessian import Hessian
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.rows_hessian import RowsHessian
from mapreg._typing import Array


def degrees_of_freedom(objective: LogPosterior, point: Point, needed: bool) -> float:
    """The trace of the hat matrix of the coefficients that are not inactive.

    It is exact whenever the curvature is a matrix. Beyond that size it is estimated: by a second,
    seeded fit if the first `needed` it, and from the columns' variances if not.
    """
    term, prior = objective
    ridge = prior.curvature(point.theta)
    if prior.smooth:
        curvature = term.curvature(point)
    else:
        free = (~prior.inactive(point.theta)).nonzero()[0]
        ridge = ridge[free]
        if not np.count_nonzero(ridge):
            return len(free)
        curvature = term.curvature(point).restricted(free)
    cheap = curvature.factor_seconds < (cost.AFFORDABLE if needed else cost.CHEAP)
    if cheap or curvature.explicit or not isinstance(curvature, RowsHessian):
        return curvature.factor(ridge).degrees_of_freedom()
    if needed:
        return _by_fitting_noise(curvature, ridge)
    return _if_independent(curvature, ridge, curvature.design.n_rows)


def _by_fitting_noise(curvature: RowsHessian, ridge: Array) -> float:
    """Hutchinson's estimate: how much of a target of random signs the same fit explains."""
    n_rows = curvature.design.n_rows
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (1, n_rows))
    if curvature.weights is not None:
        signs *= np.sqrt(curvature.weights)
    iterates = conjugate_gradients(
        lambda vector: curvature.times(vector) + ridge * vector,
        curvature.preconditioner(ridge).apply,
        curvature.design.transpose_times(signs)[0],
    )
    explained = 0.0
    for _, gain, _ in islice(iterates, 500):
        explained += 2 * gain
        if gain < 1e-7 * (n_rows - explained):
            break
    return explained


def _if_independent(curvature: Hessian, ridge: Array, n_rows: int) -> float:
    """The trace that independent columns of these variances would have (Marchenko and Pastur).

    Each column is judged against the share of the rows that the others leave unexplained.
    """
    diagonal = curvature.rough_diagonal
    flat = np.count_nonzero(diagonal[ridge == 0])
    if flat >= n_rows:
        return n_rows
    strength = diagonal[ridge > 0] / ridge[ridge > 0]
    share = 0.0  # Newton's method rises to the root of this concave equation
    for _ in range(50):
        held = 1 / (1 + share * strength)
        excess = n_rows * (1 - share) - flat - (len(held) - held.sum())
        share += excess / (n_rows + np.einsum("j,j,j->", strength, held, held))
        if excess < 1e-3 * n_rows * share:
            break
    return n_rows * (1 - share)
