"""Block elimination: a factor of a matrix from those of one block and of its Schur complement."""

from typing import Any

import numpy as np

from mapreg._caching import cached_property
from mapreg._linalg.factors import Factor, runs_of
from mapreg._typing import Array


class PartitionedFactor(Factor):
    """A factor of [[A, B], [B.T, C]], whose blocks are the `eliminated` and the `others`.

    `block` factors A, `loadings` is inverse(A) @ B, and `complement` factors C - B.T @ loadings.
    The loadings may be dense, sparse or an `Operator`. A coefficient in neither block is held at 0.
    """

    def __init__(
        self,
        ridge: Array,
        eliminated: Array | slice,
        others: Array,
        block: Factor,
        loadings: Any,
        complement: Factor,
    ) -> None:
        self.ridge = ridge
        self.eliminated = eliminated
        self.others = others
        self.block = block
        self.loadings = loadings
        self.complement = complement
        self.rank = block.rank + complement.rank
        self.precise = block.precise and complement.precise
        self.truncated = complement.truncated
        self.error = max(block.error, complement.error)

    @property
    def n_normals(self) -> int:
        return self.block.n_normals + self.complement.n_normals

    def _reduced(self, rows: Any) -> Any:
        """Forward elimination: the right-hand sides of the Schur complement's equations."""
        return rows[:, self.others] - rows[:, self.eliminated] @ self.loadings

    def _substituted(self, conditional: Array, others: Array) -> Array:
        """Back substitution: whole rows, from the block's values when the others are zero."""
        rows = np.zeros((len(others), len(self.ridge)))
        rows[:, self.eliminated] = conditional - others @ self.loadings.T
        rows[:, self.others] = others
        return rows

    def solve(self, vector: Array) -> Array:
        others = self.complement.solve(self._reduced(vector[None])[0])
        return self._substituted(self.block.solve(vector[self.eliminated]), others[None]).ravel()

    def whitened(self, rows: Array) -> Array:
        conditional = self.block.whitened(rows[:, self.eliminated])
        return np.hstack([conditional, self.complement.whitened(self._reduced(rows))])

    def draws(self, normal: Array) -> Array:
        first, second = np.hsplit(normal, [self.block.n_normals])
        return self._substituted(self.block.draws(first), self.complement.draws(second))

    def log_determinant(self) -> float:
        return self.block.log_determinant() + self.complement.log_determinant()

    def variances_of(self, rows: Any) -> Array:
        variances = self.block.variances_of(rows[:, self.eliminated])
        for run in runs_of(len(variances), len(self.others)):
            variances[run] += self.complement.variances_of(self._reduced(rows[run]))
        return variances

    @cached_property
    def _added_shrinkage(self) -> Array:
        """`ridge * diag(loadings @ inverse(complement) @ loadings.T)`, for the eliminated block."""
        ridge = self.block.ridge
        return ridge * self.complement.variances_of(self.loadings) if ridge.any() else ridge

    def shrinkage(self) -> Array:
        shares = np.zeros(len(self.ridge))
        shares[self.eliminated] = self.block.shrinkage() + self._added_shrinkage
        shares[self.others] = self.complement.shrinkage()
        return shares

    def degrees_of_freedom(self) -> float:
        apart = self.block.degrees_of_freedom() + self.complement.degrees_of_freedom()
        return apart - float(self._added_shrinkage.sum())
