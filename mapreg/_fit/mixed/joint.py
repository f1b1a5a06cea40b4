"""From the mode of the integrated likelihood back to all the coefficients, levels included."""

from copy import copy
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mapreg._linalg.block_diagonal import block_diagonal
from mapreg._linalg.factors import inverse_root
from mapreg._linalg.hessian import Hessian
from mapreg._linalg.schur import LevelsGram
from mapreg._objective.expansion import anchored
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.mixed import laplace
from mapreg._objective.mixed.integrated import Integrated, IntegratedPoint
from mapreg._objective.mixed.modes import conditional_modes
from mapreg._objective.origin import Origin
from mapreg._typing import Array

NULL = 1e-10  # an eigenvalue of a correlation matrix that is only rounding


class Joint(NamedTuple):
    """All the coefficients, and the linear mixed model that their rows' curvatures define."""

    point: Point
    information: Hessian  # times the dispersion, as the point's value is
    slopes: Array  # of v in the fixed coefficients, up to their sign
    of_scales: Array  # their average information


def with_levels(
    integrated: Integrated,
    point: IntegratedPoint,
    theta: Array,
    profiled: Array,
    objective: LogPosterior,
    dispersion: float,
) -> Joint:
    """Add the conditional modes to the fixed coefficients in theta.

    The information is the joint one, with the fixed coefficients stretched so that eliminating the
    levels leaves the `profiled` information of the integrated likelihood. It stays semi-definite.
    """
    joint, penalty = objective
    layout = joint.layout
    design = integrated.panel.design
    at = integrated.parameters(theta)
    modes = conditional_modes(integrated.panel, at, integrated.modes(point), laplace.MODE_TOL)
    assert modes is not None
    of_theta, between, solved = laplace.Laplace(integrated.panel, at, modes).joint_information
    fixed = slice(integrated.n_fixed)
    schur = of_theta - between.T @ solved
    stretch = _stretch(schur[fixed, fixed], profiled)
    border = sparse.csr_array(between[:, fixed] @ stretch)
    corner = sparse.csr_array(stretch.T @ of_theta[fixed, fixed] @ stretch)
    matrix = sparse.block_array([[corner, border.T], [border, modes.factor.without_identity()]])

    # From (fixed, v) to the coefficients, in theta's order.
    table = layout.table(np.arange(layout.size), fill=-1)
    places = [integrated.fixed_origin.layout.flat(table[:, integrated.columns])]
    maps, inverses = [sparse.eye_array(integrated.n_fixed)], [sparse.eye_array(integrated.n_fixed)]
    for effect, factor in zip(design.effects, design.factors(at.scales), strict=True):
        places.append(table[effect.scores][:, effect.columns + layout.intercept].T.ravel())
        block = np.kron(effect.whitening @ factor, np.eye(len(effect.scores)))
        units = np.repeat(effect.unit.T, len(effect.scores), axis=1)[:, :, None]
        maps.append(block_diagonal(units * block))
        inverses.append(block_diagonal(np.linalg.inv(block).T / units))
    index = np.concatenate(places)
    order = index.argsort()
    levels = index[integrated.n_fixed :]
    coefficients = (sparse.block_diag(maps, "csr") @ np.append(theta[fixed], modes.v))[order]
    coefficients[levels] += penalty.mean[levels]
    spread = sparse.csr_array(sparse.block_diag(inverses, "csr"))[order]
    gradient = spread @ np.append(point.gradient[fixed], modes.v) * dispersion
    matrix = sparse.csr_array(spread @ matrix @ spread.T * dispersion)

    gap = joint.origin.shift.copy()
    gap[design.fixed] = 0
    move = Origin(layout, -gap)  # to the joint origin, which may shift the levels' columns too
    found = copy(joint.at(move.moved(coefficients)))
    found.gradient = move.raw_gradient(gradient)
    information: Hessian
    if joint.size.by_levels:
        shift = np.append(np.zeros(int(layout.intercept)), gap)
        information = LevelsGram(matrix, shift, _longest_run(np.sort(places[1])))
    else:
        dense = move.raw_gradient(np.ascontiguousarray(move.raw_gradient(matrix.toarray()).T))
        information = anchored(dense, joint.origin, objective.unidentified)
    of_scales = 2 * schur[integrated.scales, integrated.scales]
    of_scales += integrated.bends(point) * ~design.is_alone
    return Joint(found, information, solved[:, fixed], of_scales)


def _stretch(before: Array, after: Array) -> Array:
    """The M nearest to the identity for which M' before M = after, where `before` is not null."""
    units = inverse_root(before.diagonal().clip(0))
    sizes, axes = np.linalg.eigh(before * units * units[:, None])
    whitening = units[:, None] * axes[:, sizes > NULL] / np.sqrt(sizes[sizes > NULL])
    ratios, turn = np.linalg.eigh(whitening.T @ after @ whitening)
    directions = whitening @ turn
    change = directions * (np.sqrt(ratios.clip(0)) - 1) @ directions.T @ before
    return np.asarray(np.eye(len(before)) + change)


def _longest_run(places: Array) -> slice:
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    longest = max(runs, key=len)
    return slice(int(longest[0]), int(longest[-1]) + 1)
