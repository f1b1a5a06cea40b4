"""Standard errors that hold when the likelihood's variance or independence does not.

With S the posterior covariance, they come from S @ (M + P) @ S. M is the covariance of the rows'
gradients, or of the clusters' (Liang and Zeger 1986). P is the priors' precision: zero if they are
flat, which leaves the classical sandwich. If the model holds, the whole is near S.
"""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

from mapreg._caching import cached_property
from mapreg._posterior.marginals import Marginals
from mapreg._posterior.prediction import design_blocks, score_roots
from mapreg._posterior.training import Training
from mapreg._reports.statistics import spent_df
from mapreg._typing import Array

MAX_ROWS = 10_000  # of a table, since each takes a product with X
ENTRIES = 2**23  # held at once
INTERPOLATED = 1e-8  # what is left of a leverage of one


class Sandwich:
    """`groups` numbers each row's cluster, and `copies` counts the observations that it repeats."""

    def __init__(
        self, part: Marginals, training: Training, groups: Array | None, copies: Array
    ) -> None:
        self.part, self.training, self.groups = part, training, groups
        self.copies = np.where(training.weights > 0, copies, 1)
        self.n_groups = 0 if groups is None else len(np.unique(groups[training.weights > 0]))
        if groups is not None and self.n_groups < 2:
            raise ValueError("Clustered errors need two clusters or more, but groups has one.")

    @property
    def method(self) -> str:
        if self.groups is not None:
            return (
                f"sandwich errors for {self.n_groups:,} clusters, and Student's t with "
                f"{self.n_groups - 1:,} degrees of freedom"
            )
        return "HC3 sandwich errors"

    @cached_property
    def _gradients(self) -> Array:
        """Each row's, with the correction for a small sample."""
        part, training, dispersion = self.part, self.training, self.part.solution.variance
        if self.groups is not None:
            factor = self.n_groups / (self.n_groups - 1)
            if training.likelihood.quadratic:
                count = self.copies[training.weights > 0].sum()
                factor *= (count - 1) / max(count - self._spent_df, 1)
            return np.asarray(training.slopes * factor**0.5 / dispersion)
        gradients, unit = training.slopes / dispersion, np.eye(part.shape[0])
        # As they would be if one copy were left out of the fit (MacKinnon and White 1985).
        for rows, block in design_blocks(part, training.X):
            roots = score_roots(part.solution.covariance, block, part.layout).transpose(1, 0, 2)
            information = training.information(rows) / dispersion
            copies = self.copies[rows, None, None]
            left = unit - information / copies @ (roots @ roots.transpose(0, 2, 1))
            # A row that decides its own fit has no residual, so the model's variance stands in.
            alone = left.diagonal(axis1=1, axis2=2).min(axis=1) < INTERPOLATED
            left[alone] = unit
            own = np.linalg.solve(left, gradients[rows, :, None] / np.sqrt(copies))[:, :, 0]
            gradients[rows] = np.where(alone[:, None], np.sqrt(abs(information[:, :1, 0])), own)
        return np.asarray(gradients)

    @cached_property
    def homes(self) -> Array:
        """For each column that is zero outside one cluster, that cluster; otherwise -1."""
        X, groups = self.training.X, self.groups
        if groups is None:
            return np.full(X.shape[1], -1)
        least, most = np.full(X.shape[1], len(groups)), np.full(X.shape[1], -1)
        X = X.tocsr() if sparse.issparse(X) else X
        for run in gen_batches(len(groups), ENTRIES * len(groups) // max(X.size, 1) + 1):
            rows, columns = X[run].nonzero()
            counted = self.training.weights[run][rows] > 0
            for extreme, found in (np.minimum, least), (np.maximum, most):
                extreme.at(found, columns[counted], groups[run][rows[counted]])
        return np.where(least == most, most, -1)

    @cached_property
    def _own_effects(self) -> Array:
        """The columns that are their cluster's only one, as a random intercept's levels are."""
        part, homes = self.part, self.homes
        alone = (homes >= 0) & (np.bincount(homes + 1)[homes + 1] == 1)
        if not (part.layout.is_glm and part.penalty.separable):
            return np.arange(0)
        return np.flatnonzero(alone & ~part.fixed[part.origin.intercept :])

    @cached_property
    def _own_precisions(self) -> Array:
        """Theirs from the rows, and from the priors."""
        part, places = self.part, self._own_effects + self.part.origin.intercept
        information = part.origin.raw_diagonal(part.information)[0] / part.solution.variance
        return np.array([information[places], part.solution.precision[places]])

    @property
    def _spent_df(self) -> float:
        """A random intercept's do not count, since the marginal score does not lack them."""
        rows, prior = self._own_precisions
        return max(spent_df(self.part) - float((rows / (rows + prior))[prior > 0].sum()), 1)

    def _profiled(self, axes: Array, moves: Array) -> Array | float:
        """Take the clusters' own effects out of the `moves`, and return their own variance.

        They are fitted to their cluster's residuals, so the score that is left is the marginal one.
        """
        part, first = self.part, int(self.part.origin.intercept)
        if not len(columns := self._own_effects):
            return 0.0
        places, shift = columns + first, part.origin.shift[columns] * first
        moves[:, 0] -= moves[:, places] @ shift
        moves[:, places] = 0
        raw = axes[:, places] + axes[:, :1] * shift
        return np.asarray(raw**2 @ (1 / self._own_precisions.sum(axis=0)))

    def errors(self, axes: Any) -> Array:
        """Those of these sparse combinations of theta."""
        if axes.shape[0] > MAX_ROWS + 1:
            raise ValueError(
                f"method='sandwich' is limited to {MAX_ROWS:,} rows of the table, and this one has "
                f"{axes.shape[0]:,}. Ask for those that matter, as contrasts."
            )
        width = max(axes.shape[1], self.n_groups, 2**14 if self.part.state.levels else 0)
        runs = gen_batches(axes.shape[0], ENTRIES // width + 1)
        return np.concatenate([np.sqrt(self._variances(axes[run].toarray())) for run in runs])

    def _variances(self, axes: Array) -> Array:
        part, groups, coupling = self.part, self.groups, self.part.penalty.coupling
        moves = part.solution.covariance.times(axes)
        variances = self._profiled(axes, moves)
        variances += moves**2 @ np.where(part.fixed, 0, part.solution.precision)
        if coupling:
            variances += coupling.weights @ (coupling.rows @ moves.T) ** 2
        sums = np.zeros((0 if groups is None else groups.max() + 1, len(axes)))
        by_score = part.layout.table(moves).reshape(len(axes), *part.shape).transpose(1, 2, 0)
        for rows, block in design_blocks(part, self.training.X):
            pairs = zip(self._gradients[rows].T, by_score, strict=True)
            influence = np.asarray(sum(own[:, None] * (block @ move) for own, move in pairs))
            if groups is None:
                variances += np.einsum("ij,ij->j", influence, influence)
                continue
            present, codes = np.unique(groups[rows], return_inverse=True)
            members = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
            sums[present] += members @ influence
        return np.asarray(variances + np.einsum("ij,ij->j", sums, sums))
