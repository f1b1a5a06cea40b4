"""Several groupings or scores, by Laplace's approximation over the levels (Kristensen et al. 2016).

    log p(y) = log p(y | v) - v @ v / 2 - log det(I + Z' W Z) / 2      at the conditional modes v

Z holds the scales, and W the rows' curvatures. The determinant depends on theta directly, through
W, and through the modes. One more solve gives that last part for all of theta at once.
"""

from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy.special import roots_hermitenorm

from mapreg._caching import cached_property
from mapreg._objective.mixed.modes import Modes, rescaled
from mapreg._objective.mixed.panel import GroupedRows, Panel, Sums
from mapreg._objective.mixed.parameters import NUDGE, Parameters, curvatures, log_densities
from mapreg._typing import Array

MODE_TOL = 1e-12


class Laplace:
    """The approximation at one value of theta."""

    def __init__(self, panel: Panel, at: Parameters, modes: Modes) -> None:
        self.panel = panel
        self.at = at
        self.modes = modes
        self.value = modes.value + (modes.gradient @ modes.step - modes.factor.log_determinant) / 2

    @cached_property
    def _direct(self) -> tuple[Array, Array]:
        """The gradient with v held, and the solve that carries the gradient in v over to theta."""
        gradient, pulls = self.panel.sum(partial(_direct_sums, self.at, self.modes))
        return gradient, self.modes.factor.solve(pulls - self.modes.v)

    @cached_property
    def gradient(self) -> Array:
        direct, adjoint = self._direct
        (indirect,) = self.panel.sum(partial(_indirect_sums, self.at, self.modes.v, adjoint))
        return np.asarray(direct + indirect)

    def row_gradients(self, rows: GroupedRows) -> Array:
        """Each row's part of the gradient, in all the layout's scores."""
        indirect = _indirect(self.at, self.modes.v, self._direct[1], rows)
        return np.asarray(_direct(self.at, self.modes, rows) + indirect)

    @cached_property
    def joint_information(self) -> tuple[Array, Array, Array]:
        """Given v: the information in theta, that between v and theta, and the latter solved."""
        of_theta, between = self.panel.sum(partial(_information_sums, self.at, self.modes.v))
        return of_theta, between, self.modes.factor.solve(between)

    def pearson(self) -> Array:
        """The posterior mean of `Parameters.pearson`. The solve moves v to its own mean."""
        means = self.modes.v + self._direct[1]
        return np.asarray(self.panel.sum(partial(_pearson_sums, self.at, self.modes, means))[0])

    def average_information(self) -> Array:
        """The Schur complement, which for the scales is as in Gilmour et al. (1995)."""
        of_theta, between, solved = self.joint_information
        return np.asarray(of_theta - between.T @ solved)

    def predicted_modes(self, change: Array, scales: Array) -> Array:
        """After a `change` of theta that leads to these `scales`.

        It is exact to first order, unless effects are correlated.
        """
        v, factor = self.modes.v, self.modes.factor
        ratios = self.at.design.ratios(self.at.scales, scales, self.panel.n_levels)
        linear = v + factor.solve(v * (ratios - 1)) - self.joint_information[2] @ change
        shares = 1 / (1 + factor.diagonal)
        bend = rescaled(v, shares, ratios) - v * (1 + (ratios - 1) * (2 * shares - 1))
        return np.asarray(np.nan_to_num(linear + bend, posinf=0, neginf=0))


def _score_covariance(at: Parameters, modes: Modes, rows: GroupedRows) -> tuple[Array, Array]:
    """Each row's Z C Z', for the covariance C of v; and half its derivative in each scale."""
    design = at.design
    n_scores = len(at.coefficients)
    loadings = at.loadings(rows)
    by_scale = np.zeros((len(at.scales), n_scores, n_scores, len(rows.response)))
    for pair in combinations_with_replacement(range(len(loadings)), 2):
        entries = modes.factor.covariances(*rows.places[list(pair)])
        for one, other in {pair, pair[::-1]}:
            for scale, loading, _, k in (link for link in design.links if link.term == one):
                by_scale[scale, k, design.scores[other]] += (
                    entries * rows.loadings[loading] * loadings[other]
                )
    return np.tensordot(at.scales, by_scale, 1), by_scale


def _direct(at: Parameters, modes: Modes, rows: GroupedRows) -> Array:
    """By score and row, the derivatives of the log-likelihood and the determinant with v held."""
    values = modes.v[rows.places, None]
    scores = at.scores(rows, values)
    found = at.derivatives(rows, values)[1][..., 0]
    curvature = curvatures(at.likelihood, rows.response, scores)[..., 0]
    covariance, by_scale = _score_covariance(at, modes, rows)
    found[len(scores) : len(scores) + len(by_scale)] -= np.einsum(
        "ekli,kli->ei", by_scale, curvature
    )

    def trace(likelihood: Any, moved: Array) -> Array:
        nudged = curvatures(likelihood, rows.response, moved)[..., 0]
        return np.asarray(np.einsum("kli,kli->i", covariance, nudged))

    step = NUDGE * at.unit
    moves = step * np.eye(len(scores))[:, :, None, None]
    rises = [trace(at.likelihood, scores + m) - trace(at.likelihood, scores - m) for m in moves]
    by_score = np.array(rises)[..., None] / (4 * step)
    through_curvature = np.concatenate([by_score, at.by_scale(rows, values, by_score)])
    found[: len(through_curvature)] -= through_curvature[..., 0]
    if at.nudged:
        found[-1] -= (trace(at.nudged[1], scores) - trace(at.nudged[0], scores)) / (4 * NUDGE)
    return np.asarray(found * rows.response.mass)


def _direct_sums(at: Parameters, modes: Modes, rows: GroupedRows) -> Sums:
    found = _direct(at, modes, rows)
    pulls = at.loadings(rows) * found[at.design.scores]
    in_v = np.bincount(rows.places.ravel(), pulls.ravel(), len(modes.v))
    return rows.transpose_times(at.layout, found), in_v


def _indirect(at: Parameters, v: Array, adjoint: Array, rows: GroupedRows) -> Array:
    """By score and row, the derivatives of `adjoint` @ the log-likelihood's gradient in v."""
    values, moves = v[rows.places, None], adjoint[rows.places, None]
    scores = at.scores(rows, values)
    change = at.scores(rows, values + moves) - scores
    slopes = log_densities(at.likelihood, rows.response, scores)[1]
    falls = -np.einsum("kliq,liq->kiq", curvatures(at.likelihood, rows.response, scores), change)
    parts = [falls, at.by_scale(rows, values, falls) + at.by_scale(rows, moves, slopes)]
    if at.nudged:
        lower, higher = (log_densities(each, rows.response, scores)[1] for each in at.nudged)
        parts.append((change * (higher - lower)).sum(axis=0, keepdims=True) / (2 * NUDGE))
    return np.asarray(np.concatenate(parts)[..., 0] * rows.response.mass)


def _indirect_sums(at: Parameters, v: Array, adjoint: Array, rows: GroupedRows) -> Sums:
    return (rows.transpose_times(at.layout, _indirect(at, v, adjoint, rows)),)


def _information_sums(at: Parameters, v: Array, rows: GroupedRows) -> Sums:
    entries = at.information(rows, v[rows.places, None], rows.response.mass[:, None], False)
    return rows.gram(at.layout, entries), at.between(rows, entries, len(v))


def _pearson_sums(at: Parameters, modes: Modes, means: Array, rows: GroupedRows) -> Sums:
    nodes, mass = roots_hermitenorm(5)
    deviations = np.sqrt(_score_covariance(at, modes, rows)[0][0, 0].clip(0))
    scores = at.scores(rows, means[rows.places, None]) + deviations[:, None] * nodes
    return (at.pearson(rows, scores, mass / mass.sum()),)
