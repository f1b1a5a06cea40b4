"""A Gram matrix with a large diagonal block, as the levels of one category give it.

Eliminating that block leaves its Schur complement, which is only as large as the other columns
(Henderson 1950). Slopes make it block diagonal, and a prior may make it banded. Nothing here has
the square of the levels.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from mapreg._caching import cached_property
from mapreg._linalg.anchors import AnchoredFactor, Anchors
from mapreg._linalg.banded import HELD, BandedFactor, is_banded
from mapreg._linalg.block_diagonal import MAX_BLOCK, BlockDiagonalFactor, blocks_of
from mapreg._linalg.factors import (
    EPS,
    Cholesky,
    DiagonalFactor,
    Factor,
    PivotedCholesky,
    overlaps_of,
    runs_of,
)
from mapreg._linalg.hessian import CoupledHessian, Coupling, DenseHessian, Hessian
from mapreg._linalg.partitioned import PartitionedFactor
from mapreg._linalg.sparse_gram import SparseGram
from mapreg._planner.costs import MAX_TIED_ENTRIES, require_few_tied
from mapreg._threads import blas_released, count_threads, even_spans, side_by_side
from mapreg._typing import Array

ABSORBED = 1e-12  # the share of a column that the levels leave, under which it is rounding
FEWER_TIES = "Merge levels, or use Gaussian priors in place of some walks or groups."

BlockFactor: TypeAlias = DiagonalFactor | BandedFactor | BlockDiagonalFactor


class LevelsGram(SparseGram):
    """The Gram matrix `raw`, after `shift` times the first column is taken from each column.

    The block of the `levels` in `raw` is diagonal, or has a small block for each level.
    """

    def __init__(self, raw: Any, shift: Array, levels: slice) -> None:
        sums = raw[[0]].toarray()[0]
        centring = np.array([shift, sums - sums[0] / 2 * shift])
        super().__init__(raw, centring, centring[::-1].copy())
        self.shift = shift
        self.levels = levels
        self.others = np.r_[: levels.start, levels.stop : len(shift)]

    @cached_property
    def parts(self) -> tuple[Any, Any, Array]:
        """The levels' block, their border with the other columns, and the others' corner."""
        beside = self.raw[:, self.others]
        block = self.raw[self.levels, self.levels]
        return block, beside[self.levels], beside[self.others].toarray()

    @cached_property
    def is_diagonal(self) -> bool:
        entries = self.parts[0].tocoo()
        return not entries.data[entries.row != entries.col].any()

    def block_factor(self, coupling: Coupling | None) -> Callable[[Array], BlockFactor] | None:
        """What factors the levels' block with the coupling and a ridge; None if that is dense."""
        block = self.parts[0]
        among = coupling and coupling.within(self.levels)
        if among is not None and len(among.weights):
            if self.is_diagonal and is_banded(*among):
                return lambda ridge: BandedFactor(block.diagonal(), ridge, *among)
            if np.diff(among.rows.indptr).max() > MAX_BLOCK:
                return None
            block = block + among.rows.T @ (sparse.diags_array(among.weights) @ among.rows)
        elif self.is_diagonal:
            return partial(DiagonalFactor, block.diagonal())
        labels = blocks_of(block)
        return None if labels is None else partial(BlockDiagonalFactor, block, labels=labels)

    @property
    def by_levels(self) -> "LevelsGram":
        return self

    def plus(self, coupling: Coupling | None) -> Hessian:
        if coupling is None:
            return self
        if (block_factor := self.block_factor(coupling)) is None:
            require_few_tied(
                "A factor of the Hessian", len(self.shift), len(self.shift), FEWER_TIES
            )
            return CoupledHessian(self, coupling)
        if len(coupling.tied) * len(self.others) > MAX_TIED_ENTRIES:
            require_few_tied(
                "A factor of the Hessian", coupling.n_spread, len(self.others), FEWER_TIES
            )
        return CoupledLevels(self, coupling, block_factor)

    def restricted(self, index: Array) -> "LevelsGram":
        """The Gram matrix of these columns. If there is a shift, they must include the first."""
        levels = slice(*index.searchsorted([self.levels.start, self.levels.stop]).tolist())
        return LevelsGram(self.raw[index][:, index], self.shift[index], levels)

    def _factor(self, ridge: Array) -> Factor:
        return levels_factor(self, ridge, None)


class CoupledLevels(CoupledHessian):
    """A `LevelsGram` plus a coupling that leaves the levels' block quick to factor."""

    data: LevelsGram

    def __init__(
        self, data: LevelsGram, coupling: Coupling, block_factor: Callable[[Array], BlockFactor]
    ) -> None:
        super().__init__(data, coupling)
        self.block_factor = block_factor

    @property
    def by_levels(self) -> "CoupledLevels":
        return self

    def anchor(self, ridge: Array) -> tuple[Anchors, Coupling] | None:
        """The anchor of a walk over the levels, and the coupling without it.

        None if there is no such walk, or no intercept.
        """
        if not self.data.is_diagonal:
            return None
        numbers, anchors = self.anchors(ridge)
        covered = anchors.means[:, self.data.levels].sum(axis=1) * (0 in self.data.others)
        if not covered.any():
            return None
        chosen = [covered.argmax()]
        return Anchors(*(each[chosen] for each in anchors)), self.coupling.without(numbers[chosen])

    def _factor(self, ridge: Array) -> Factor:
        if anchor := self.anchor(ridge):
            return _WalkFactor(self.data, ridge, *anchor)
        return levels_factor(self.data, ridge, self.coupling, block_factor=self.block_factor)


class _Complement(DenseHessian):
    """A Schur complement C - B.T @ inverse(A) @ B, whose diagonal has the `rounding` of C's."""

    def __init__(self, matrix: Array, rounding: Array) -> None:
        absorbed = matrix.diagonal() <= rounding
        matrix[absorbed] = matrix[:, absorbed] = 0
        super().__init__(matrix)
        self.rounding = np.where(absorbed, 0, rounding)

    def _factor(self, ridge: Array) -> Factor:
        with suppress(np.linalg.LinAlgError):
            factor = Cholesky(self.matrix, ridge)
            if factor.reciprocal_condition > (self.rounding * factor.scale**2).max(initial=EPS):
                return factor
        with blas_released(len(ridge) ** 3 / 3):
            return PivotedCholesky(self.matrix, ridge, self.rounding)


def levels_factor(
    gram: LevelsGram,
    ridge: Array,
    coupling: Coupling | None,
    factor_of: Callable[[Hessian, Array], Factor] = Hessian.factor,
    block_factor: Callable[[Array], BlockFactor] | None = None,
) -> Factor:
    """A factor that eliminates the levels, and gives their Schur complement to `factor_of`."""
    _, border, corner = gram.parts
    block_factor = block_factor or gram.block_factor(coupling)
    assert block_factor is not None
    block = block_factor(ridge[gram.levels])
    if not len(gram.others):
        return block
    # The relative rounding of a sum over L levels can grow to L * eps / 4.
    rounding = max(ABSORBED, EPS * border.shape[0] / 4) * corner.diagonal()
    if coupling is not None:
        beside = sparse.diags_array(coupling.weights) @ coupling.rows[:, gram.others]
        border = border + coupling.rows[:, gram.levels].T @ beside
        corner = corner + (coupling.rows[:, gram.others].T @ beside).toarray()
    loadings = block.regression(border)
    matrix = np.asarray(corner - border.T @ loadings)
    complement = factor_of(_Complement(matrix, rounding), ridge[gram.others])
    factor = _LevelsFactor(ridge, gram.levels, gram.others, block, loadings, complement)
    factor.shift = gram.shift
    factor.has_overlaps = isinstance(block, DiagonalFactor)
    return factor


class _LevelsFactor(PartitionedFactor):
    """The blocks are those of the raw matrix, whose intercept is theta[0] - shift @ theta."""

    shift: Array

    def _substituted(self, conditional: Array, others: Array) -> Array:
        rows = super()._substituted(conditional, others)
        rows[:, 0] += rows @ self.shift
        return rows

    def solve(self, vector: Array) -> Array:
        return super().solve(vector + vector[0] * self.shift)

    def whitened(self, rows: Array) -> Array:
        return super().whitened(rows + rows[:, :1] * self.shift)

    def variances_of(self, rows: Any) -> Array:
        return super().variances_of(rows + rows[:, :1] @ sparse.csr_array(self.shift[None]))

    @cached_property
    def _covariance(self) -> Array:
        """The inverse of the Schur complement."""
        return self.complement.inverse()

    def _run(self, run: slice) -> tuple[slice, Any, Array]:
        roots = sparse.diags_array(np.sqrt(self.block.ridge[run]))
        part = sparse.csr_array(roots @ self.loadings[run])
        return run, part, sparse_product(part, self._covariance)

    @cached_property
    def _first_run(self) -> tuple[slice, Any, Array]:
        """It is empty if a sparse prior has dropped every level."""
        return self._run(next(iter(runs_of(*self.loadings.shape)), slice(0)))

    def _runs(self) -> Iterator[tuple[slice, Any, Array]]:
        """Runs of levels, each with Z = sqrt(ridge) * loadings and Z @ inverse(complement)."""
        yield self._first_run
        yield from map(self._run, runs_of(*self.loadings.shape)[1:])

    @cached_property
    def _added_shrinkage(self) -> Array:
        return np.concatenate([row_products(part, dense) for _, part, dense in self._runs()])

    def overlaps(self, ridge: Array, groups: Array) -> Array:
        assert isinstance(self.block, DiagonalFactor)
        levels = groups[:, self.eliminated]
        others = groups[:, self.others]
        kept = 1 - self.block.shrinkage()
        total = levels * (kept * (kept - 2 * self._added_shrinkage)) @ levels.T
        total += overlaps_of(self._covariance.copy(), ridge[self.others], others)
        present = np.flatnonzero(levels.any(axis=1))
        halves = 0
        for run, part, dense in self._runs():
            rows = (sparse.diags_array(group) @ part for group in levels[present, run])
            halves += np.array([sparse_product(each.T.tocsr(), dense) for each in rows])
            across = levels[:, run] @ np.square(dense) @ (others * ridge[self.others]).T
            total += across + across.T
        if len(present):
            total[np.ix_(present, present)] += np.einsum("gij,hji->gh", halves, halves)
        return np.asarray(total)


class _WalkFactor(AnchoredFactor):
    """The intercept is held while the rest is factored, and the walk's level takes its place."""

    def __init__(self, gram: LevelsGram, ridge: Array, anchor: Anchors, coupling: Coupling) -> None:
        rest = levels_factor(gram, np.append(HELD, ridge[1:]), coupling)
        super().__init__(rest, anchor, ridge)
        self.jacobian = gram.shift @ anchor.moves[0] - anchor.moves[0, 0]

    def shrinkage(self) -> Array:
        return np.append(0, self.rest.shrinkage()[1:])

    def log_determinant(self) -> float:
        return super().log_determinant() - float(np.log(self.jacobian**2 * HELD))


def uncentred_variances(factor: Factor, rows: Any) -> Array:
    """A `levels_factor`'s `variances_of` rows of the raw matrix's columns, which stay sparse."""
    if isinstance(factor, _LevelsFactor):
        return PartitionedFactor.variances_of(factor, rows)
    return factor.variances_of(rows)


def sparse_product(rows: Any, dense: Array) -> Array:
    """A CSR matrix times an array, on all the cores."""
    spans = even_spans(rows.shape[0], count_threads(rows.nnz * dense.shape[1]))
    return np.concatenate(side_by_side(lambda span: rows[span] @ dense, spans))


def row_products(rows: Any, dense: Array) -> Array:
    """Each row of a CSR matrix times the same row of an array."""
    lines = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))
    return np.bincount(lines, rows.data * dense[lines, rows.indices], rows.shape[0])
