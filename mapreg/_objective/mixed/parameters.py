"""The rows' log-likelihood and its derivatives, given the random effects.

Beside the likelihood's own scores, the effects' scales and the logarithm of any dispersion or shape
count as further scores: free parameters of the layout, with a derivative for each row.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mapreg._likelihoods import Family, Response
from mapreg._likelihoods.curvature import row_matrices
from mapreg._objective.mixed.panel import Design, GroupedRows
from mapreg._terms.layout import Layout
from mapreg._typing import Array

NUDGE = 1e-3  # of a central difference, whose first and second derivatives then keep seven digits


class Parameters(NamedTuple):
    """One value of theta, taken apart."""

    design: Design
    layout: Layout
    coefficients: Array  # of [1, X - shift], by score
    scales: Array
    likelihood: Family
    nudged: tuple[Family, ...]  # with its log-variance lower and higher, if that is free
    unit: float  # of the scores

    def loadings(self, rows: GroupedRows) -> Array:
        """By term and row: what a unit of v adds to its score."""
        found = np.zeros(rows.places.shape)
        for scale, loading, term, _ in self.design.links:
            found[term] += self.scales[scale] * rows.loadings[loading]
        return found

    def scores(self, rows: GroupedRows, values: Array) -> Array:
        """By score, row and node, given each term's `values` of v by row and node."""
        fixed = np.asarray(rows.fixed @ self.coefficients.T).T + rows.offsets
        scores = np.repeat(fixed[:, :, None], values.shape[2], axis=2)
        for k, loading, value in zip(self.design.scores, self.loadings(rows), values, strict=True):
            scores[k] += loading[:, None] * value
        return scores

    def by_scale(self, rows: GroupedRows, values: Array, slopes: Array) -> Array:
        """The chain rule: derivatives in each scale, from `slopes` in the scores."""
        found = np.zeros((len(self.scales), *slopes.shape[1:]))
        for scale, loading, term, k in self.design.links:
            found[scale] += rows.loadings[loading, :, None] * values[term] * slopes[k]
        return found

    def derivatives(
        self, rows: GroupedRows, values: Array, of_scales: bool = True
    ) -> tuple[Array, Array]:
        """The log-densities by row and node, and their gradient in the layout's scores."""
        scores = self.scores(rows, values)
        densities, slopes = log_densities(self.likelihood, rows.response, scores)
        parts = [slopes, self.by_scale(rows, values, slopes)] if of_scales else [slopes]
        if self.nudged:
            lower, higher = (log_densities(each, rows.response, scores)[0] for each in self.nudged)
            parts.append(_finite((higher - lower)[None] / (2 * NUDGE)))
        return densities, np.concatenate(parts) if len(parts) > 1 else slopes

    def information(self, rows: GroupedRows, values: Array, mass: Array, observed: bool) -> Array:
        """Minus the Hessian in all the layout's scores, by row, summed over nodes with a `mass`."""
        scores = self.scores(rows, values)
        n_scores = len(scores)
        of_scores: Callable[..., Array] = self._observed if observed else curvatures
        # First in the scores and any log-variance, which are the `direct` ones.
        direct = [*range(n_scores), *[-1] * bool(self.nudged)]
        by_node = np.empty((len(direct), len(direct), *scores.shape[1:]))
        by_node[:n_scores, :n_scores] = of_scores(self.likelihood, rows.response, scores)
        if self.nudged:
            middle = log_densities(self.likelihood, rows.response, scores)[0]
            lower, higher = (log_densities(each, rows.response, scores) for each in self.nudged)
            by_node[-1, :n_scores] = by_node[:n_scores, -1] = (lower[1] - higher[1]) / (2 * NUDGE)
            by_node[-1, -1] = (2 * middle - lower[0] - higher[0]) / NUDGE**2
        by_node = _finite(by_node) * mass
        found = np.zeros((self.layout.n_scores, self.layout.n_scores, len(mass)))
        found[np.ix_(direct, direct)] = by_node.sum(axis=3)
        for term, k in enumerate(self.design.scores):
            once = by_node[k] * values[term]
            pairs = zip(self.design.scores, values, strict=True)
            twice = [np.einsum("iq,iq->i", once[other], value) for other, value in pairs]
            for scale, loading, *_ in (link for link in self.design.links if link.term == term):
                row = found[n_scores + scale]
                row[direct] += rows.loadings[loading] * once.sum(axis=2)
                for other in self.design.links:
                    both = rows.loadings[loading] * rows.loadings[other.loading]
                    row[n_scores + other.scale] += both * twice[other.term]
        scales = slice(n_scores, n_scores + len(self.scales))
        found[direct, scales] = found[scales, direct].swapaxes(0, 1)
        return found

    def between(self, rows: GroupedRows, entries: Array, size: int) -> Array:
        """The information between a v of this `size` and theta, from the rows' `information`."""
        scores = self.design.scores
        loadings = self.loadings(rows)
        starts = np.arange(0, loadings.size + 1, len(loadings))
        shape = size, len(rows.response)

        def members(k: int) -> sparse.csc_array:
            values = loadings * entries[scores, k]
            return sparse.csc_array((values.T.ravel(), rows.places.T.ravel(), starts), shape)

        return rows.level_sums(self.layout, members)

    def pearson(self, rows: GroupedRows, scores: Array, mass: Array) -> Array:
        """Two sums over rows and nodes with this `mass`, whose ratio estimates a dispersion.

        A squared residual and its expectation are each divided by variance + dispersion. By the
        variance alone, as in Pearson's statistic, a node with a tiny mean would outweigh the rest.
        """
        response = rows.response.repeated(scores.shape[2])
        terms = self.likelihood.pearson_terms(response.y, scores.reshape(1, -1))
        assert terms is not None
        residuals, variances, _ = terms
        precisions = 1.0 if response.precisions is None else response.precisions
        weights = (rows.response.mass[:, None] * mass).ravel()
        weights /= variances + (self.likelihood.parameter.dispersion or 1.0) / precisions
        return np.asarray(_finite(weights * [residuals**2, variances / precisions]).sum(axis=1))

    def _observed(self, likelihood: Family, response: Response, scores: Array) -> Array:
        """The observed information, which a family's own need not be."""
        if likelihood.self_concordant or likelihood.observed:
            return curvatures(likelihood, response, scores)
        steps = NUDGE * self.unit * np.eye(len(scores))[:, :, None, None]
        falls = [
            log_densities(likelihood, response, scores - step)[1]
            - log_densities(likelihood, response, scores + step)[1]
            for step in steps
        ]
        return np.asarray(np.array(falls) / (2 * NUDGE * self.unit))


def log_densities(likelihood: Family, response: Response, scores: Array) -> tuple[Array, Array]:
    """By row and node, at weights of one and without the family's peak; and their gradient."""
    n_scores, _, n_nodes = scores.shape
    values, slopes = likelihood.row_terms(response.repeated(n_nodes), scores.reshape(n_scores, -1))
    if not np.isfinite(values.sum() + slopes.sum()):  # a far node may overflow
        valid = np.isfinite(values) & np.isfinite(slopes).all(axis=0)
        values, slopes = np.where(valid, values, -np.inf), np.where(valid, slopes, 0)
    if (dispersion := likelihood.parameter.dispersion or 1.0) != 1:
        values, slopes = values / dispersion, slopes / dispersion
    return values.reshape(scores.shape[1:]), slopes.reshape(scores.shape)


def curvatures(
    likelihood: Family, response: Response, scores: Array, damped: bool = False
) -> Array:
    """The information, shaped (n_scores, n_scores, n_rows, n_nodes).

    It is positive semi-definite if it is `damped`, or if the family's is not the observed one.
    """
    n_scores, _, n_nodes = scores.shape
    response, flat = response.repeated(n_nodes), scores.reshape(n_scores, -1)
    is_exact = n_scores == 1 or likelihood.observed
    rule = likelihood.row_information if is_exact else likelihood.row_curvature
    curvature = (likelihood.damped_curvature if damped else rule)(response, flat)
    found = curvature.diagonal if n_scores == 1 else row_matrices(curvature).T
    found = found if n_scores > 1 or likelihood.observed else found.clip(0)
    return _finite(found / (likelihood.parameter.dispersion or 1.0)).reshape(-1, *scores.shape)


def _finite(values: Array) -> Array:
    """With zero for what has overflowed, at a node that then has no mass."""
    return values if np.isfinite(values.sum()) else np.where(np.isfinite(values), values, 0)
