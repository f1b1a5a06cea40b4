"""One effect in one score, by adaptive Gauss-Hermite quadrature (Pinheiro and Bates 1995).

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

FEWEST_NODES, MOST_NODES = 5, 200
MODE_TOL = 0.1  # nodes need only be near the mode


class Rule(NamedTuple):
    """A panel's nodes, by level, and their posterior probabilities."""

    nodes: Array
    mass: Array
    centres: Array
    prior_shares: Array  # of each level's precision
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
    centres = modes.v + modes.step
    widths = np.sqrt(modes.factor.inverses[:, 0])
    while True:
        standard, log_weights = _hermite(n_nodes)
        nodes = centres[:, None] + widths * standard
        values, pulls, gradients = panel.sum(partial(_at_nodes, at, nodes))
        logs = values - nodes**2 / 2 + log_weights + np.log(widths)
        peaks = logs.max(axis=1, keepdims=True)
        mass = np.exp(logs - peaks)
        totals = mass.sum(axis=1, keepdims=True)
        mass /= totals
        in_v = at.scales[0] * pulls - nodes
        # For an exact integral, E[h'] = 0 and E[h' z] = -1, where h is the log-integrand in z.
        in_z = mass * in_v * widths
        error = float(np.sum(abs(in_z.sum(axis=1)) + abs(in_z @ standard + 1)))
        if not error > tol * len(nodes) or n_nodes == MOST_NODES:
            break
        n_nodes = min(n_nodes * 3 // 2 + 1, MOST_NODES)
    if not np.isfinite(value := float((peaks + np.log(totals)).sum())):
        return None

    of_theta, between, of_v = panel.sum(partial(_mean_information, at, nodes, mass))
    between[:, -1 - bool(at.nudged)] -= (mass * pulls).sum(axis=1)  # the scale multiplies v
    shares = 1 / (1 + of_v.clip(0))
    slopes = between * shares[:, None]
    gradients -= in_v[:, :, None] * slopes[:, None]
    means = np.einsum("gq,gqj->gj", mass, gradients)
    gradients -= means[:, None]
    spread = (gradients * np.sqrt(mass)[:, :, None]).reshape(mass.size, -1)
    information = of_theta - slopes.T @ (2 * between - slopes * (1 + of_v[:, None]))
    information -= spread.T @ spread
    rule = Rule(nodes, mass, centres, shares, slopes)
    return Integral(value, means.sum(axis=0), information, rule, error)


def row_gradients(at: Parameters, rule: Rule, rows: GroupedRows) -> Array:
    """Each row's part of the gradient, in all the layout's scores."""
    slopes = at.derivatives(rows, rule.nodes[rows.places])[1]
    mass = rule.mass[rows.places[0]] * rows.response.mass[:, None]
    return np.asarray(np.einsum("kiq,iq->ki", slopes, mass))


def pearson(at: Parameters, rule: Rule, rows: GroupedRows) -> Sums:
    """The posterior mean of `Parameters.pearson`."""
    return (at.pearson(rows, at.scores(rows, rule.nodes[rows.places]), rule.mass[rows.places[0]]),)


@cache
def _hermite(n_nodes: int) -> tuple[Array, Array]:
    """Nodes z, and the logarithms of weights for the integral of f(z) dz / sqrt(2 pi)."""
    nodes, weights = roots_hermitenorm(n_nodes)
    return nodes, np.log(weights / weights.sum()) + nodes**2 / 2


def _at_nodes(at: Parameters, nodes: Array, rows: GroupedRows) -> Sums:
    """By level and node: the log-likelihood, and its gradients in scale * v and in theta."""
    values, slopes = at.derivatives(rows, nodes[rows.places])
    weights = rows.response.mass[:, None]
    n_nodes = nodes.shape[1]
    cells = (rows.places[0][:, None] * n_nodes + np.arange(n_nodes)).ravel()
    starts = np.arange(0, len(cells) + 1, n_nodes)

    def members(k: int) -> sparse.csc_array:
        entries = (slopes[k] * weights).ravel()
        return sparse.csc_array((entries, cells, starts), (nodes.size, len(weights)))

    ((_, score),) = at.design.terms
    pulls = slopes[score] * (weights * rows.loadings.T)
    sums = (np.bincount(cells, each.ravel(), nodes.size) for each in (values * weights, pulls))
    gradients = rows.level_sums(at.layout, members).reshape(*nodes.shape, -1)
    return *(each.reshape(nodes.shape) for each in sums), gradients


def _mean_information(at: Parameters, nodes: Array, mass: Array, rows: GroupedRows) -> Sums:
    """The rows' posterior mean information: in theta, between each v and theta, and in each v."""
    weights = mass[rows.places[0]] * rows.response.mass[:, None]
    entries = at.information(rows, nodes[rows.places], weights, observed=True)
    ((_, score),) = at.design.terms
    of_v = (at.scales[0] * rows.loadings[0]) ** 2 * entries[score, score]
    between = at.between(rows, entries, len(nodes))
    return rows.gram(at.layout, entries), between, np.bincount(rows.places[0], of_v, len(nodes))
