"""One grouping in one score, by adaptive Gauss-Hermite quadrature (Pinheiro and Bates 1995).

The gradient is the posterior mean of the gradient given v. Minus the Hessian is the posterior mean
of the information given v, less the posterior variance of that gradient (Louis 1982). For a group
of much information those two all but cancel. So v is measured from a centre that follows theta,
by slopes that take the group's own part out of both.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import roots_hermitenorm

from mapreg._objective.mixed.modes import conditional_modes
from mapreg._objective.mixed.panel import GroupedRows, Panel, Sums
from mapreg._objective.mixed.parameters import Parameters
from mapreg._typing import Array

MOST_DIMENSIONS = 3  # effects of a level, past which a grid of nodes is too large
FEWEST_NODES = {1: 5, 2: 5, 3: 3}  # along each axis, by the number of effects
MOST_NODES = {1: 200, 2: 47, 3: 13}
CORNER = (
    42.0  # the squared distance past which the corners of a grid, which weigh 1e-9, are left out
)
MODE_TOL = 0.1  # nodes need only be near the mode


class Rule(NamedTuple):
    """A panel's nodes, by entry of v, and their posterior probabilities, by level."""

    n_nodes: int  # along each axis
    nodes: Array
    mass: Array
    centres: Array
    prior_shares: Array  # of each entry's precision
    slopes: Array  # minus the derivatives of each centre in theta


class Integral(NamedTuple):
    value: float
    gradient: Array
    information: Array
    rule: Rule
    error: float  # summed over the levels


def integrate(
    panel: Panel, at: Parameters, start: Array, n_nodes: int, tol: float
) -> Integral | None:
    """Find the modes from `start`, and add nodes until the mean error of a level is under `tol`."""
    if (modes := conditional_modes(panel, at, start, MODE_TOL)) is None:
        return None
    width = modes.factor.width
    identity = np.eye(width)
    centres = modes.v + modes.step
    roots = np.linalg.cholesky(modes.factor.inverses)
    log_volumes = np.log(roots.diagonal(axis1=1, axis2=2)).sum(axis=1, keepdims=True)
    (factor,) = at.design.factors(at.scales)
    while True:
        standard, log_weights = _hermite(n_nodes, width)
        by_level = centres.reshape(-1, width, 1) + roots @ standard
        nodes = by_level.reshape(len(centres), -1)
        values, pulls, gradients = panel.sum(partial(_at_nodes, at, nodes))
        logs = values - (by_level**2).sum(axis=1) / 2 + log_weights + log_volumes
        peaks = logs.max(axis=1, keepdims=True)
        mass = np.exp(logs - peaks)
        totals = mass.sum(axis=1, keepdims=True)
        mass /= totals
        in_v = np.einsum("ij,igq->gjq", factor, pulls) - by_level
        # For an exact integral, E[h'] = 0 and E[h' z'] = -I, where h is the log-integrand in z.
        in_z = np.einsum("gjk,gjq->gkq", roots, in_v * mass[:, None])
        moments = (in_z.reshape(nodes.shape) @ standard.T).reshape(roots.shape) + identity
        error = float(abs(in_z.sum(axis=2)).sum() + abs(moments).sum()) / width
        if not error > tol * len(mass) or n_nodes == MOST_NODES[width]:
            break
        n_nodes = min(n_nodes * 3 // 2 + 1, MOST_NODES[width])
    if not np.isfinite(value := float((peaks + np.log(totals)).sum())):
        return None

    of_theta, between, of_v = panel.sum(partial(_mean_information, at, nodes, mass))
    first_scale = between.shape[1] - len(at.scales) - bool(at.nudged)
    for scale, loading, term, _ in at.design.links:  # a scale multiplies v
        between[term::width, first_scale + scale] -= (mass * pulls[loading]).sum(axis=1)
    shares = _prior_shares(of_v)
    slopes = shares @ between.reshape(len(mass), width, -1)
    gradients -= in_v.swapaxes(1, 2) @ slopes
    means = np.einsum("gq,gqj->gj", mass, gradients)
    gradients -= means[:, None]
    spread = (gradients * np.sqrt(mass)[:, :, None]).reshape(mass.size, -1)
    held = ((identity + of_v) @ slopes).reshape(between.shape)
    slopes = slopes.reshape(between.shape)
    information = of_theta - slopes.T @ (2 * between - held) - spread.T @ spread
    rule = Rule(n_nodes, nodes, mass, centres, shares.diagonal(axis1=1, axis2=2).ravel(), slopes)
    return Integral(value, means.sum(axis=0), information, rule, error)


def _prior_shares(information: Array) -> Array:
    """inverse(I + information) for each level, with any negative part of that left out."""
    if information.shape[1] == 1:
        return np.asarray(1 / (1 + information.clip(0)))
    values, vectors = np.linalg.eigh(information)
    return np.asarray(vectors / (1 + values.clip(0))[:, None] @ vectors.swapaxes(1, 2))


def _levels(rows: GroupedRows) -> Array:
    return np.asarray(rows.places[0] // len(rows.places))


def row_gradients(at: Parameters, rule: Rule, rows: GroupedRows) -> Array:
    """Each row's part of the gradient, in all the layout's scores."""
    slopes = at.derivatives(rows, rule.nodes[rows.places])[1]
    mass = rule.mass[_levels(rows)] * rows.response.mass[:, None]
    return np.asarray(np.einsum("kiq,iq->ki", slopes, mass))


def pearson(at: Parameters, rule: Rule, rows: GroupedRows) -> Sums:
    """The posterior mean of `Parameters.pearson`."""
    return (at.pearson(rows, at.scores(rows, rule.nodes[rows.places]), rule.mass[_levels(rows)]),)


@cache
def _hermite(n_nodes: int, width: int) -> tuple[Array, Array]:
    """A grid of nodes z, and the logarithms of weights for the integral of f(z) dz / sqrt(2 pi)."""
    points, weights = roots_hermitenorm(n_nodes)
    index = np.indices([n_nodes] * width).reshape(width, -1)
    log_weights = np.log(weights / weights.sum())[index].sum(axis=0)
    radii = (points[index] ** 2).sum(axis=0)
    kept = radii <= max(points[-1] ** 2, CORNER) * (1 + 1e-9)
    return points[index[:, kept]], log_weights[kept] + radii[kept] / 2


def _at_nodes(at: Parameters, nodes: Array, rows: GroupedRows) -> Sums:
    """By level and node: the log-likelihood, and its gradients in each effect and in theta."""
    values, slopes = at.derivatives(rows, nodes[rows.places], of_scales=False)
    weights = rows.response.mass
    by_level = nodes.reshape(-1, len(rows.places), nodes.shape[1])
    n_levels, _, n_nodes = by_level.shape
    levels = _levels(rows)
    each_row = np.arange(len(levels) + 1)

    def summed(loading: Array | float, by_node: Array) -> Array:
        members = sparse.csc_array((weights * loading, levels, each_row), (n_levels, len(levels)))
        return np.asarray(members @ by_node)

    cells = (levels[:, None] * n_nodes + np.arange(n_nodes)).ravel()
    n_scores = len(at.coefficients)
    parts = []
    for slope, columns in zip(slopes[:n_scores], rows.columns(at.layout), strict=False):
        entries = (slope * weights[:, None]).ravel(), cells, each_row * n_nodes
        part = sparse.csc_array(entries, (n_levels * n_nodes, len(levels))) @ columns
        parts.append(
            (part.toarray() if sparse.issparse(part) else part).reshape(n_levels, n_nodes, -1)
        )
    pulls = np.array([summed(loading, slopes[at.design.scores[0]]) for loading in rows.loadings])
    free = [pulls[loading] * by_level[:, term] for _, loading, term, _ in at.design.links]
    free += [summed(1.0, slope) for slope in slopes[n_scores:]]
    return summed(1.0, values), pulls, np.concatenate([*parts, np.stack(free, axis=2)], axis=2)


def _mean_information(at: Parameters, nodes: Array, mass: Array, rows: GroupedRows) -> Sums:
    """The rows' posterior mean information: in theta, between each v and theta, and in each v."""
    levels = _levels(rows)
    weights = mass[levels] * rows.response.mass[:, None]
    entries = at.information(rows, nodes[rows.places], weights, observed=True)
    score = at.design.scores[0]
    loadings = at.loadings(rows)
    products = (loadings[:, None] * loadings * entries[score, score]).reshape(-1, len(levels))
    of_v = np.transpose([np.bincount(levels, each, len(mass)) for each in products])
    between = at.between(rows, entries, len(nodes))
    return rows.gram(at.layout, entries), between, of_v.reshape(len(mass), len(loadings), -1)
