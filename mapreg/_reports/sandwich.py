"""Standard errors that hold when the likelihood's variance or independence does not.

With S the posterior covariance, they come from S @ (M + P) @ S. M is the covariance of the rows'
gradients, or of the clusters' (Liang and Zeger 1986). P is the priors' precision: zero if they are
flat, which leaves the classical sandwich. If the model holds, the whole is near S.

Random effects that lie within a cluster are integrated out of its gradient.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.utils import gen_batches

from mapreg._caching import cached_property
from mapreg._likelihoods.curvature import Operator
from mapreg._linalg.block_diagonal import BlockDiagonalFactor
from mapreg._linalg.factors import row_squares
from mapreg._posterior.integrated import IntegratedMode
from mapreg._posterior.marginals import Marginals
from mapreg._posterior.prediction import design_blocks, score_roots
from mapreg._posterior.training import Training
from mapreg._reports.held_out import INTERPOLATED
from mapreg._reports.statistics import spent_df
from mapreg._typing import Array

MAX_ROWS = 10_000  # of the summary's table, since each takes a product with X
ENTRIES = 2**23  # of a temporary array


class Sandwich:
    """`groups` numbers each row's cluster, and `copies` counts the observations that it repeats."""

    def __init__(
        self, part: Marginals, training: Training, groups: Array | None, copies: Array
    ) -> None:
        self.part = part
        self.training = training
        self.groups = groups
        self.copies = np.where(training.weights > 0, copies, 1)
        self.n_groups = 0 if groups is None else len(np.unique(groups[training.weights > 0]))
        if groups is not None and self.n_groups < 2:
            raise ValueError("Clustered errors need two clusters or more, but groups has one.")

    @property
    def method(self) -> str:
        if self.groups is None:
            return "HC3 " * self.training.likelihood.sum_over_rows + "sandwich errors"
        errors = f"sandwich errors for {self.n_groups:,} clusters"
        return f"{errors}, and Student's t with {self.n_groups - 1:,} degrees of freedom"

    @cached_property
    def _integrated(self) -> IntegratedMode | None:
        """Under a normal likelihood, the gradient at the levels' modes is the integrated one."""
        if self.groups is None or not self.part.state.integrated:
            return None
        return IntegratedMode.of(self.part, self.training.X, self.training.log_likelihood)

    @cached_property
    def _gradients(self) -> Array:
        """Each row's in its scores and any scales, corrected for a small sample: CR1, or HC3."""
        part = self.part
        training = self.training
        dispersion = part.solution.variance
        if self.groups is not None:
            factor = self.n_groups / (self.n_groups - 1)
            if self._integrated:
                return np.asarray(self._integrated.row_gradients(len(self.groups)) * factor**0.5)
            if training.likelihood.quadratic:
                count = self.copies[training.weights > 0].sum()
                factor *= (count - 1) / max(count - self._spent_df, 1)
            return np.asarray(training.slopes * factor**0.5 / dispersion)
        gradients = training.slopes / dispersion
        unit = np.eye(part.shape[0])
        # As they would be if one copy were left out of the fit (MacKinnon and White 1985).
        for rows, block in design_blocks(part, training.X):
            roots = score_roots(part.solution.covariance, block, part.layout).transpose(1, 0, 2)
            information = training.information(rows) / dispersion
            copies = self.copies[rows, None, None]
            left = unit - information / copies @ (roots @ roots.transpose(0, 2, 1))
            # A row that decides its own fit has no residual, so the model's variance stands in.
            alone = left.diagonal(axis1=1, axis2=2).min(axis=1) < INTERPOLATED
            left[alone] = unit
            hc3 = np.linalg.solve(left, gradients[rows, :, None] / np.sqrt(copies))[:, :, 0]
            gradients[rows] = np.where(alone[:, None], np.sqrt(abs(information[:, :1, 0])), hc3)
        return np.asarray(gradients)

    @cached_property
    def sole_clusters(self) -> Array:
        """For each column that is zero outside one cluster, that cluster; otherwise -1."""
        X = self.training.X
        if (groups := self.groups) is None:
            return np.full(X.shape[1], -1)
        least = np.full(X.shape[1], len(groups))
        most = np.full(X.shape[1], -1)
        X = X.tocsr() if sparse.issparse(X) else X
        for run in gen_batches(len(groups), ENTRIES * len(groups) // max(X.size, 1) + 1):
            rows, columns = X[run].nonzero()
            counted = self.training.weights[run][rows] > 0
            np.minimum.at(least, columns[counted], groups[run][rows[counted]])
            np.maximum.at(most, columns[counted], groups[run][rows[counted]])
        return np.where(least == most, most, -1)

    @cached_property
    def _cluster_effects(self) -> Array:
        """The places in theta of a cluster's random effects, or of its only column."""
        part = self.part
        codes = self.sole_clusters + 1
        chosen = (np.bincount(codes)[codes] == 1) & part.layout.is_glm & part.penalty.separable
        chosen &= codes > 0
        for k in part.prior_blocks.random_effects:
            effects = part.prior_blocks.items[k].by_effect
            is_zero = ~self._has_rows[effects]  # as a slope is, where its number is
            chosen[effects] = ((codes[effects] > 0) | is_zero).all(axis=0) & ~is_zero.all(axis=0)
        places = part.layout.places(np.flatnonzero(chosen))
        return np.asarray(places[~part.fixed[places]])

    @cached_property
    def _has_rows(self) -> Array:
        return np.ravel((self.training.X != 0).T @ self.training.weights) > 0

    @cached_property
    def _effects_prior(self) -> Any:
        """The precision that the priors give the cluster effects."""
        places, coupling = self._cluster_effects, self.part.penalty.coupling
        prior = sparse.diags_array(self.part.solution.precision[places])
        if coupling is None:
            return sparse.csr_array(prior)
        rows = coupling.rows[:, places]
        return prior + rows.T @ (sparse.diags_array(coupling.weights) @ rows)

    @cached_property
    def _effects_factor(self) -> BlockDiagonalFactor:
        """That of the precision of each level's effects, given all the other coefficients."""
        part, layout, places = self.part, self.part.layout, self._cluster_effects
        columns = layout.columns_of(places) - layout.intercept
        scores = layout.flat(np.indices(layout.shape)[0])[places]
        owners = np.arange(layout.n_features) + layout.n_features
        for block in (part.prior_blocks.items[k] for k in part.prior_blocks.random_effects):
            owners[block.columns] = block.grouping or 0
        X = sparse.csr_array(self.training.X[:, columns])
        weights = self.training.information(slice(None)).diagonal(axis1=1, axis2=2)
        weighted = X.copy()
        weighted.data = X.data * weights[X.tocoo().row, scores[X.indices]] / part.solution.variance
        gram = (X.T @ weighted).tocoo()
        keys = owners[columns] * layout.n_scores + scores
        gram.data *= keys[gram.row] == keys[gram.col]
        matrix = sparse.csr_array(gram + self._effects_prior)
        matrix.eliminate_zeros()
        labels = connected_components(matrix, directed=False)[1]
        return BlockDiagonalFactor(matrix, np.zeros(len(places)), labels)

    @property
    def _spent_df(self) -> float:
        """The fit's degrees of freedom, less those of random effects, which are integrated out."""
        if not len(self._cluster_effects):
            return max(spent_df(self.part), 1)
        prior, root = self._effects_prior, self._effects_factor.root
        of_effects = np.count_nonzero(prior.diagonal()) - (root * (prior @ root)).sum()
        return max(spent_df(self.part) - float(of_effects), 1)

    def _profiled(self, axes: Array, moves: Array) -> Array:
        """Take the cluster effects out of `moves`, in place; return a root of what they add.

        They are fitted to their cluster's residuals, so the score that is left is the marginal one.
        """
        if not len(places := self._cluster_effects):
            return np.zeros((0, len(axes)))
        origin = self.part.origin._replace(level=0.0)
        raw = origin.moved(moves).reshape(moves.shape)
        raw[:, places] = 0
        moves[:] = origin.from_raw(origin.table(raw)).reshape(moves.shape)
        weights = origin.raw_gradient(axes)[:, places]
        return self._effects_factor.whitened(weights).T

    def errors(self, axes: Any) -> Array:
        """The standard errors of these sparse combinations of theta."""
        if axes.shape[0] > MAX_ROWS + 1:
            raise ValueError(
                f"method='sandwich' is limited to {MAX_ROWS:,} rows of the table, and this one has "
                f"{axes.shape[0]:,}. Ask for those that matter, as contrasts."
            )
        width = max(axes.shape[1], self.n_groups, 2**14 if self.part.state.levels else 0)
        width = max(width, len(self.copies) * (not self.training.likelihood.sum_over_rows))
        runs = gen_batches(axes.shape[0], ENTRIES // width + 1)
        squares = (
            sum(row_squares(root.T) for root in self._roots(axes[run].toarray())) for run in runs
        )
        return np.concatenate([np.sqrt(each) for each in squares])

    def covariance(self, axes: Any) -> Array:
        """The covariance matrix of a few such combinations."""
        return np.asarray(sum(root.T @ root for root in self._roots(axes.toarray())))

    def _roots(self, axes: Array) -> Iterator[Array]:
        """Matrices R, whose R.T @ R sum to axes @ S @ (M + P) @ S @ axes.T."""
        part = self.part
        groups = self.groups
        moves = part.solution.covariance.times(axes)
        yield self._profiled(axes, moves)
        yield (moves * np.sqrt(np.where(part.fixed, 0, part.solution.precision).clip(0))).T
        if coupling := part.penalty.coupling:
            yield np.sqrt(coupling.weights)[:, None] * (coupling.rows @ moves.T)
        sums = np.zeros((0 if groups is None else groups.max() + 1, len(axes)))
        is_sum = self.training.likelihood.sum_over_rows
        for rows, influence in (self._influences if is_sum else self._tied_influences)(moves):
            if groups is None:
                yield influence
                continue
            present, codes = np.unique(groups[rows], return_inverse=True)
            members = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
            sums[present] += members @ influence
        yield sums

    def _influences(self, moves: Array) -> Iterator[tuple[slice, Array]]:
        """For runs of rows, each one's gradient along each of the moves."""
        part = self.part
        by_score = part.layout.table(moves).reshape(len(moves), *part.shape).transpose(1, 2, 0)
        of_scores, of_scales = np.split(self._gradients, [len(by_score)], axis=1)
        scale_moves = np.zeros((len(moves), 0))
        if self._integrated:
            raw_moves = part.origin.moved(moves).reshape(moves.shape)
            scale_moves = self._integrated.scale_moves(raw_moves)
        for rows, block in design_blocks(part, self.training.X):
            influence = of_scales[rows] @ scale_moves.T
            for slope, move in zip(of_scores[rows].T, by_score, strict=True):
                influence += slope[:, None] * (block @ move)
            yield rows, influence

    def _tied_influences(self, moves: Array) -> Iterator[tuple[slice, Array]]:
        """The same where the log-likelihood is not a sum over rows (Lin and Wei 1989)."""
        training = self.training
        operator = training.likelihood.row_information(training.response, training.score)
        assert isinstance(operator, Operator)
        changes = training.log_likelihood.design.times(self.part.layout.table(moves))
        shares = 1 / self.copies if self.groups is None else self.n_groups / (self.n_groups - 1)
        yield slice(None), (operator.influence(changes) * np.sqrt(shares)).T
