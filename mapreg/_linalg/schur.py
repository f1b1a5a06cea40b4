"""A Gram matrix with a large diagonal block, as the levels of one category give it.

Eliminating that block leaves its Schur complement, which is only as large as the other columns
(Henderson 1950). A prior may make the block banded. Nothing here has the square of the levels.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from mapreg._caching import cached_property
from mapreg._linalg.banded import HELD, BandedFactor, is_banded, runs_of
from mapreg._linalg.factors import (
    ENTRIES,
    EPS,
    Cholesky,
    Factor,
    PivotedCholesky,
    overlaps_of,
    reciprocal,
)
from mapreg._linalg.hessian import Anchors, CoupledHessian, Coupling, DenseHessian, Hessian
from mapreg._planner.costs import require_few_tied
from mapreg._threads import blas_released, count_threads, even_spans, side_by_side
from mapreg._typing import Array

ABSORBED = 1e-12  # the share of a column that the levels leave, under which it is rounding
FEWER_TIES = "Merge levels, or use Gaussian priors in place of some walks or groups."


class LevelsGram(Hessian):
    """The sparse `raw` matrix, after `shift` times the first column is taken from each."""

    coupling: Coupling | None = None

    def __init__(self, raw: Any, shift: Array, levels: slice) -> None:
        self.raw, self.shift, self.levels = raw, shift, levels
        self.others = np.r_[: levels.start, levels.stop : len(shift)]

    @cached_property
    def _centre(self) -> Array:
        first = self.raw[[0]].toarray()[0]
        return np.asarray(first - first[0] / 2 * self.shift)

    @cached_property
    def matrix(self) -> Array:
        half = np.outer(self.shift, self._centre)
        return np.asarray(self.raw.toarray() - half - half.T)

    @cached_property
    def diagonal(self) -> Array:
        return np.asarray(self.raw.diagonal() - 2 * self.shift * self._centre)

    def times(self, vector: Array) -> Array:
        product = self.raw @ vector - self._centre * (self.shift @ vector)
        return np.asarray(product - self.shift * (self._centre @ vector))

    @cached_property
    def parts(self) -> tuple[Array, Any, Array]:
        """The levels' diagonal, their border with the other columns, and the others' corner."""
        beside = self.raw[:, self.others]
        return self.raw.diagonal()[self.levels], beside[self.levels], beside[self.others].toarray()

    @property
    def by_levels(self) -> "LevelsGram":
        return self

    def plus(self, coupling: Coupling | None) -> Hessian:
        if coupling is None:
            return self
        banded = is_banded(*coupling.within(self.levels))
        side = len(self.shift)
        counts = (len(coupling.tied), len(self.others)) if banded else (side, side)
        require_few_tied("A factor of the Hessian", *counts, FEWER_TIES)
        return (CoupledLevels if banded else CoupledHessian)(self, coupling)

    def restricted(self, index: Array) -> "LevelsGram":
        """The Gram matrix of these columns. If there is a shift, they must include the first."""
        levels = slice(*index.searchsorted([self.levels.start, self.levels.stop]).tolist())
        return LevelsGram(self.raw[index][:, index], self.shift[index], levels)

    def _factor(self, ridge: Array) -> Factor:
        return _factor(self, ridge, None)


class CoupledLevels(CoupledHessian):
    """A `LevelsGram` plus a coupling that is banded among the levels."""

    data: LevelsGram

    @property
    def by_levels(self) -> "CoupledLevels":
        return self

    def anchor(self, ridge: Array) -> Anchors | None:
        """The anchor of a walk over the levels; None without one, or without an intercept."""
        anchors = self.anchors(ridge)
        covered = anchors.means[:, self.data.levels].sum(axis=1) * (0 in self.data.others)
        if not covered.any():
            return None
        return Anchors(*(each[[covered.argmax()]] for each in anchors))

    def _factor(self, ridge: Array) -> Factor:
        if anchor := self.anchor(ridge):
            return _AnchoredFactor(self, ridge, anchor)
        return _factor(self.data, ridge, self.coupling)


def _factor(gram: LevelsGram, ridge: Array, coupling: Coupling | None) -> Factor:
    if len(gram.others):
        return SchurFactor(gram, ridge, coupling)
    return _levels_factor(gram, ridge, coupling)


class _Diagonal(Factor):
    precise = True

    def __init__(self, diagonal: Array, ridge: Array) -> None:
        self.ridge = ridge
        self.variances = reciprocal(diagonal + ridge)
        self.rank = int(np.count_nonzero(self.variances))

    def solve(self, vector: Array) -> Array:
        return np.asarray(vector * self.variances)

    def whitened(self, rows: Array) -> Array:
        return np.asarray(rows * np.sqrt(self.variances))

    draws = whitened

    def regression(self, border: Any) -> Any:
        return sparse.csr_array(sparse.diags_array(self.variances) @ border)

    def variances_of(self, rows: Any) -> Array:
        return np.asarray(rows.power(2) @ self.variances)

    def inverse(self) -> Array:
        return np.diag(self.variances)

    def shrinkage(self) -> Array:
        return np.asarray(self.ridge * self.variances)

    def log_determinant(self) -> float:
        return -float(np.log(self.variances[self.variances > 0]).sum())

    def overlaps(self, ridge: Array, groups: Array) -> Array:
        return np.asarray(groups * (1 - self.shrinkage()) ** 2 @ groups.T)


class _Complement(DenseHessian):
    """A difference, whose diagonal has the `rounding` of the larger numbers that it came from."""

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


def _levels_factor(
    gram: LevelsGram, ridge: Array, coupling: Coupling | None
) -> _Diagonal | BandedFactor:
    diagonal = gram.parts[0]
    among = coupling and coupling.within(gram.levels)
    if among is None or not len(among.weights):
        return _Diagonal(diagonal, ridge[gram.levels])
    return BandedFactor(diagonal, ridge[gram.levels], *among)


def eliminated(
    gram: LevelsGram, ridge: Array, coupling: Coupling | None
) -> tuple[_Diagonal | BandedFactor, Any, DenseHessian]:
    """The levels' own factor, their regression on the other columns, and the Schur complement."""
    _, border, corner = gram.parts
    block = _levels_factor(gram, ridge, coupling)
    # A sum over the levels can lose a share of a digit to each of them.
    rounding = max(ABSORBED, EPS * len(block.ridge) / 4) * corner.diagonal()
    if coupling is not None:
        beside = sparse.diags_array(coupling.weights) @ coupling.rows[:, gram.others]
        border = border + coupling.rows[:, gram.levels].T @ beside
        corner = corner + (coupling.rows[:, gram.others].T @ beside).toarray()
    loadings = block.regression(border)
    return block, loadings, _Complement(np.asarray(corner - border.T @ loadings), rounding)


class SchurFactor(Factor):
    def __init__(self, gram: LevelsGram, ridge: Array, coupling: Coupling | None) -> None:
        self.shift, self.levels, self.others = gram.shift, gram.levels, gram.others
        self.levels_factor, self.loadings, complement = eliminated(gram, ridge, coupling)
        self.ridge = ridge
        self.inner = complement.factor(ridge[gram.others])
        self.rank = self.levels_factor.rank + self.inner.rank
        self.precise, self.truncated = self.inner.precise, self.inner.truncated

    def solve(self, vector: Array) -> Array:
        vector = vector + vector[0] * self.shift
        solution = np.empty_like(vector)
        others = self.inner.solve(vector[self.others] - vector[self.levels] @ self.loadings)
        solution[self.others] = others
        solution[self.levels] = (
            self.levels_factor.solve(vector[self.levels]) - self.loadings @ others
        )
        solution[0] += self.shift @ solution
        return np.asarray(solution)

    def inverse(self) -> Array:
        return np.array([self.solve(unit) for unit in np.eye(len(self.ridge))])

    def log_determinant(self) -> float:
        return self.levels_factor.log_determinant() + self.inner.log_determinant()

    def variances_of(self, rows: Any) -> Array:
        """diag(rows @ inverse @ rows.T). If there is a shift, the first column must be zero."""
        levels, others = rows[:, self.levels], rows[:, self.others]
        variances = self.levels_factor.variances_of(levels)
        for run in runs_of(len(variances), len(self.others)):
            left = others[run] - levels[run] @ self.loadings
            variances[run] += (left * (left @ self._inner_inverse)).sum(axis=1)
        return variances

    @cached_property
    def _inner_inverse(self) -> Array:
        return self.inner.inverse()

    @cached_property
    def _first_run(self) -> tuple[slice, Any, Array]:
        return self._run(slice(0, ENTRIES // len(self.others) + 1))

    def _run(self, run: slice) -> tuple[slice, Any, Array]:
        part = sparse.csr_array(
            sparse.diags_array(np.sqrt(self.levels_factor.ridge[run])) @ self.loadings[run]
        )
        return run, part, sparse_product(part, self._inner_inverse)

    def _runs(self) -> Iterator[tuple[slice, Any, Array]]:
        """Some levels' loadings, in their priors' units, and those times the others' covariance."""
        yield self._first_run
        length = self._first_run[0].stop
        for start in range(length, len(self.levels_factor.ridge), length):
            yield self._run(slice(start, start + length))

    @cached_property
    def _shared(self) -> Array:
        """The part of each level's shrinkage that comes from doubt about the other coefficients."""
        return np.concatenate([row_products(part, dense) for _, part, dense in self._runs()])

    def shrinkage(self) -> Array:
        shares = np.empty(len(self.ridge))
        shares[self.others] = self.ridge[self.others] * self._inner_inverse.diagonal()
        shares[self.levels] = self.levels_factor.shrinkage() + self._shared
        return shares

    def overlaps(self, ridge: Array, groups: Array) -> Array:
        assert isinstance(self.levels_factor, _Diagonal)
        levels = groups[:, self.levels]
        others = groups[:, self.others]
        kept = 1 - self.levels_factor.shrinkage()
        total = levels * (kept * (kept - 2 * self._shared)) @ levels.T
        total += overlaps_of(self._inner_inverse.copy(), ridge[self.others], others)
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


class _AnchoredFactor(Factor):
    """The intercept is held while the rest is factored, and the walk's level takes its place."""

    def __init__(self, hessian: CoupledLevels, ridge: Array, anchor: Anchors) -> None:
        self.anchor = anchor
        coupling = hessian.coupling.without(anchor.numbers)
        self.rest = SchurFactor(hessian.data, np.append(HELD, ridge[1:]), coupling)
        self.rank, self.precise = self.rest.rank, self.rest.precise
        self.truncated = self.rest.truncated

    def solve(self, vector: Array) -> Array:
        return self.anchor.solve(self.rest.solve, vector)

    def inverse(self) -> Array:
        return np.array([self.solve(unit) for unit in np.eye(len(self.rest.ridge))])

    def shrinkage(self) -> Array:
        return np.append(0, self.rest.shrinkage()[1:])

    def variances_of(self, rows: Any) -> Array:
        variances = self.rest.variances_of(rows)
        moved = rows @ self.anchor.moves[0] != 0
        variances[moved] = super().variances_of(rows[moved])
        return variances

    def log_determinant(self) -> float:
        (move,), (precision,) = self.anchor.moves, self.anchor.precisions
        total = self.rest.shift @ move - move[0]
        return self.rest.log_determinant() + float(np.log(precision / total**2 / HELD))


def sparse_product(rows: Any, dense: Array) -> Array:
    """A CSR matrix times an array, on all the cores."""
    spans = even_spans(rows.shape[0], count_threads(rows.nnz * dense.shape[1]))
    return np.concatenate(side_by_side(lambda span: rows[span] @ dense, spans))


def row_products(rows: Any, dense: Array) -> Array:
    """Each row of a CSR matrix times the same row of an array."""
    lines = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))
    return np.bincount(lines, rows.data * dense[lines, rows.indices], rows.shape[0])
