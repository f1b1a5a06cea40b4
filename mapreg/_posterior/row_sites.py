"""Expectation propagation over the rows (Rasmussen and Williams 2006, section 3.6).

Each row's likelihood is replaced by a Gaussian in its scores or, under a softmax, in their
contrasts. The Laplace approximation is where these sites start.
"""

from functools import cache
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import helmert
from scipy.special import ndtri, softmax
from scipy.stats import qmc
from sklearn.utils import gen_batches

from mapreg._linalg.covariance import Covariance
from mapreg._linalg.factors import inverse_root
from mapreg._linalg.hessian import DenseHessian, Hessian
from mapreg._linalg.schur import LevelsGram
from mapreg._posterior.marginals import Marginals
from mapreg._posterior.prediction import BLOCK, design_blocks, score_roots
from mapreg._posterior.training import Training
from mapreg._typing import Array

MAX_ENTRIES = 2**25  # of the rows written out, and of the scores at all their nodes
MAX_CLASSES = 10  # beyond, the nodes are too few for a row's contrasts


def within_reach(part: Marginals, n_rows: float) -> bool:
    n_scores = part.shape[0]
    width = 1 if part.state.levels else part.fixed.size
    entries = n_rows * max(n_scores - 1, 1) * max(width, _count(n_scores - 1))
    return (
        entries <= MAX_ENTRIES
        and n_scores <= MAX_CLASSES
        and (part.layout.is_glm or part.layout.shift_invariant)
    )


def _count(n_dimensions: int) -> int:
    return 512 if n_dimensions < 2 else 2048


@cache
def _nodes(n_dimensions: int) -> tuple[Array, Array, Array]:
    """Sobol points, their log-weights and cubes, with a standard normal's first three moments.

    They spread further than it does, because a row's true marginal has one long tail.
    """
    count = _count(n_dimensions) // 2
    reach = 1 + n_dimensions**-0.5
    cube = qmc.Sobol(n_dimensions, scramble=False).random(count) + 0.25 / count
    nodes = reach * ndtri(np.concatenate([cube, 1 - cube]))
    log_weights = (reach**-2 - 1) * (nodes**2).sum(axis=1) / 2
    root = np.linalg.cholesky(nodes.T * softmax(log_weights) @ nodes)
    nodes = np.linalg.solve(root, nodes.T)
    cubes = np.einsum("an,bn,cn->nabc", nodes, nodes, nodes).reshape(2 * count, -1)
    return nodes, log_weights, cubes


class RowSites:
    """exp(slope @ d - d @ precision @ d / 2) at unit dispersion, for a change d from the mode."""

    def __init__(self, part: Marginals, training: Training) -> None:
        self.part = part
        self.training = training
        n_scores = part.shape[0]
        blocks = [block for _, block in design_blocks(part, training.X)]
        by_levels = sparse.issparse(blocks[0])
        self.design = sparse.vstack(blocks, format="csr") if by_levels else np.vstack(blocks)
        self.contrasts = helmert(n_scores) if n_scores > 1 else np.ones((1, 1))
        self.slope = training.slopes @ self.contrasts.T
        self.precision = self.contrasts @ training.information(slice(None)) @ self.contrasts.T

    def quadratic(self) -> tuple[Array, Hessian]:
        gradient = ((self.slope @ self.contrasts).T @ self.design).ravel()
        if sparse.issparse(self.design):
            gram = self.design.T @ sparse.diags_array(self.precision.ravel()) @ self.design
            assert self.part.state.levels is not None
            levels = slice(self.part.state.levels.start, self.part.state.levels.stop)
            return gradient, LevelsGram(sparse.csr_array(gram), 0 * gradient, levels)
        values, vectors = np.linalg.eigh(self.precision)
        roots = (vectors * np.sqrt(values.clip(0))[:, None]).transpose(0, 2, 1) @ self.contrasts
        root = (roots[..., None] * self.design[:, None, None]).reshape(-1, len(gradient))
        # A shift common to all classes has no curvature under a flat prior, so it is lent some.
        sizes = np.linalg.norm(root, axis=0).reshape(self.part.shape).mean(axis=0)
        columns = np.flatnonzero(self.part.unidentified)
        anchors = (np.arange(len(sizes)) == columns[:, None]) * sizes
        root = np.vstack([root, np.tile(anchors, self.part.shape[0])])
        return gradient, DenseHessian(None, root)

    def tilt(self, step: Array, covariance: Covariance) -> float:
        self.change = np.empty_like(self.slope), np.empty_like(self.precision)
        self.third = np.empty((*self.precision.shape, len(self.contrasts)))
        self.whitening = np.empty_like(self.precision)
        moves = self.design @ (self.contrasts @ step.reshape(self.part.shape)).T
        width = max(_count(len(self.contrasts)), 0 if sparse.issparse(self.design) else len(step))
        runs = gen_batches(len(moves), BLOCK // (width * self.part.shape[0]) + 1)
        return max(self._tilt(rows, moves[rows], covariance) for rows in runs)

    def _tilt(self, rows: slice, mean: Array, covariance: Covariance) -> float:
        """Match the moments of each row's marginal, with its likelihood in place of its site."""
        precision, dispersion = self.precision[rows], self.part.state.dispersion
        roots = score_roots(covariance, self.design[rows], self.part.layout)
        roots = self.contrasts @ roots.transpose(1, 0, 2)
        values, vectors = np.linalg.eigh(roots @ roots.transpose(0, 2, 1))
        widths = np.sqrt(values.clip(1e-16))[:, None]
        root = vectors * widths
        inverse = (vectors / widths).transpose(0, 2, 1)
        nodes, log_weights, cubes = _nodes(len(self.contrasts))
        away = mean[:, :, None] + root @ nodes
        site = (away * (self.slope[rows, :, None] - precision @ away / 2)).sum(axis=1)
        mass = softmax(log_weights + (self._log_likelihood(rows, away) - site) / dispersion, axis=1)
        offset = (mass @ nodes.T)[:, :, None]
        spread = (nodes * mass[:, None]) @ nodes.T - offset * offset.transpose(0, 2, 1)
        self.third[rows] = (mass @ cubes).reshape(self.third[rows].shape)
        self.whitening[rows] = inverse
        # All this is in the marginal's own units. A sweep may at most divide a width by ten.
        unit = np.eye(len(nodes))
        old = root.transpose(0, 2, 1) @ precision @ root / dispersion
        values, vectors = np.linalg.eigh(spread)
        new = old + vectors / values.clip(0.01)[:, None] @ vectors.transpose(0, 2, 1) - unit
        values, vectors = np.linalg.eigh(new)
        change = vectors * values.clip(0)[:, None] @ vectors.transpose(0, 2, 1) - old
        outward = inverse.transpose(0, 2, 1) * dispersion
        self.change[1][rows] = firmer = outward @ change @ inverse
        pull = outward @ (unit + change) @ offset + firmer @ mean[:, :, None]
        self.change[0][rows] = pull[:, :, 0]
        return float(max(abs(offset).max(), abs(change).max() / 2))

    def _log_likelihood(self, rows: slice, away: Array) -> Array:
        training = self.training
        count = away.shape[2]
        score = training.score[:, rows, None] + (self.contrasts.T @ away).transpose(1, 0, 2)
        weights = training.weights[rows, None]
        response = training.response[np.arange(rows.start, rows.stop).repeat(count)]
        losses = training.likelihood.held_out_loss(response, score.reshape(len(score), -1))
        return np.asarray(-weights * losses.reshape(-1, count).clip(max=1e100) / 2)

    def skewness(self, axes: Any, covariance: Covariance) -> Array:
        """The skewness of axes @ theta, to first order (Opper, Paquet and Winther 2013).

        It is the sum over rows of their skewness times their correlation with it, cubed.
        """
        total = np.zeros(axes.shape[0])
        units = inverse_root(covariance.widths_of(axes) ** 2)
        if sparse.issparse(self.design):  # it would take a number for each row and each level
            return total
        size = len(self.contrasts) ** 2 * max(axes.shape)
        for rows in gen_batches(len(self.design), BLOCK // size + 1):
            roots = (self.whitening[rows] @ self.contrasts)[..., None] * self.design[
                rows, None, None
            ]
            across = axes @ covariance.times(roots.reshape(-1, axes.shape[1])).T
            correlations = across.T.reshape(*roots.shape[:2], -1) * units
            once = self.third[rows] @ correlations[:, None]
            total += np.einsum("iabm,iam,ibm->m", once, correlations, correlations)
        return total

    def move(self, share: float) -> None:
        self.slope = self.slope + share * self.change[0]
        self.precision = self.precision + share * self.change[1]
