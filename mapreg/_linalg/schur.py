"""A Gram matrix with a large diagonal block, as the levels of one category give it.

Eliminating that block leaves its Schur complement, which is only as large as the other columns
(Henderson 1950). Nothing here has the square of the levels in it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from mapreg._caching import cached_property
from mapreg._linalg.factors import Factor, overlaps_of, reciprocal
from mapreg._linalg.hessian import Coupling, DenseHessian, Hessian
from mapreg._threads import count_threads, even_spans, side_by_side
from mapreg._typing import Array

ENTRIES = 2**22  # of a dense run of levels by other columns
ABSORBED = 1e-12  # the share of a column that the levels leave, under which it is rounding


class LevelsGram(Hessian):
    """The sparse `raw` matrix, after `shift` times the first column is taken from each."""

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
        if coupling is None or coupling.rows[:, self.levels].nnz:
            return super().plus(coupling)
        return LevelsGram(self.raw + coupling.matrix, self.shift, self.levels)

    def restricted(self, index: Array) -> "LevelsGram":
        """With a shift, the first column must be among them."""
        levels = slice(*index.searchsorted([self.levels.start, self.levels.stop]).tolist())
        return LevelsGram(self.raw[index][:, index], self.shift[index], levels)

    def _factor(self, ridge: Array) -> Factor:
        return SchurFactor(self, ridge) if len(self.others) else _Diagonal(self.diagonal, ridge)


class _Diagonal(Factor):
    precise = True

    def __init__(self, diagonal: Array, ridge: Array) -> None:
        self.ridge, self.variances = ridge, reciprocal(diagonal + ridge)
        self.rank = int(np.count_nonzero(self.variances))

    def solve(self, vector: Array) -> Array:
        return np.asarray(vector * self.variances)

    def inverse(self) -> Array:
        return np.diag(self.variances)

    def shrinkage(self) -> Array:
        return np.asarray(self.ridge * self.variances)

    def log_determinant(self) -> float:
        return -float(np.log(self.variances[self.variances > 0]).sum())

    def overlaps(self, ridge: Array, groups: Array) -> Array:
        return np.asarray(groups * (1 - self.shrinkage()) ** 2 @ groups.T)


def eliminated(gram: LevelsGram, ridge: Array) -> tuple[_Diagonal, Any, DenseHessian]:
    """The levels' own factor, their regression on the other columns, and the Schur complement."""
    diagonal, border, corner = gram.parts
    own = _Diagonal(diagonal, ridge[gram.levels])
    loadings = sparse.diags_array(own.variances) @ border
    complement = corner - (border.T @ loadings).toarray()
    absorbed = complement.diagonal() <= ABSORBED * corner.diagonal()
    complement[absorbed] = complement[:, absorbed] = 0
    return own, sparse.csr_array(loadings), DenseHessian(complement)


class SchurFactor(Factor):
    def __init__(self, gram: LevelsGram, ridge: Array) -> None:
        self.shift, self.levels, self.others = gram.shift, gram.levels, gram.others
        self.own, self.loadings, complement = eliminated(gram, ridge)
        self.ridge, self.inner = ridge, complement.factor(ridge[gram.others])
        self.rank = self.own.rank + self.inner.rank
        self.precise, self.truncated = self.inner.precise, self.inner.truncated

    def solve(self, vector: Array) -> Array:
        vector, solution = vector + vector[0] * self.shift, np.empty_like(vector)
        others = self.inner.solve(vector[self.others] - vector[self.levels] @ self.loadings)
        solution[self.others] = others
        solution[self.levels] = self.own.solve(vector[self.levels]) - self.loadings @ others
        solution[0] += self.shift @ solution
        return np.asarray(solution)

    def inverse(self) -> Array:
        return np.array([self.solve(unit) for unit in np.eye(len(self.ridge))])

    def log_determinant(self) -> float:
        return self.own.log_determinant() + self.inner.log_determinant()

    @cached_property
    def _inner_inverse(self) -> Array:
        return self.inner.inverse()

    @cached_property
    def _first_run(self) -> tuple[slice, Any, Array]:
        return self._run(slice(0, ENTRIES // len(self.others) + 1))

    def _run(self, run: slice) -> tuple[slice, Any, Array]:
        part = sparse.csr_array(
            sparse.diags_array(np.sqrt(self.own.ridge[run])) @ self.loadings[run]
        )
        return run, part, sparse_product(part, self._inner_inverse)

    def _runs(self) -> Iterator[tuple[slice, Any, Array]]:
        """Some levels' loadings, in their priors' units, and those times the others' covariance."""
        yield self._first_run
        length = self._first_run[0].stop
        for start in range(length, len(self.own.ridge), length):
            yield self._run(slice(start, start + length))

    @cached_property
    def _shared(self) -> Array:
        """The part of each level's shrinkage that comes from doubt about the other coefficients."""
        return np.concatenate([row_products(part, dense) for _, part, dense in self._runs()])

    def shrinkage(self) -> Array:
        shares = np.empty(len(self.ridge))
        shares[self.others] = self.ridge[self.others] * self._inner_inverse.diagonal()
        shares[self.levels] = self.own.shrinkage() + self._shared
        return shares

    def overlaps(self, ridge: Array, groups: Array) -> Array:
        own, others, kept = groups[:, self.levels], groups[:, self.others], 1 - self.own.shrinkage()
        total = own * (kept * (kept - 2 * self._shared)) @ own.T
        total += overlaps_of(self._inner_inverse.copy(), ridge[self.others], others)
        present, halves = np.flatnonzero(own.any(axis=1)), 0
        for run, part, dense in self._runs():
            rows = (sparse.diags_array(group) @ part for group in own[present, run])
            halves += np.array([sparse_product(each.T.tocsr(), dense) for each in rows])
            across = own[:, run] @ np.square(dense) @ (others * ridge[self.others]).T
            total += across + across.T
        if len(present):
            total[np.ix_(present, present)] += np.einsum("gij,hji->gh", halves, halves)
        return np.asarray(total)


def sparse_product(rows: Any, dense: Array) -> Array:
    """A CSR matrix times an array, on all the cores."""
    spans = even_spans(rows.shape[0], count_threads(rows.nnz * dense.shape[1]))
    return np.concatenate(side_by_side(lambda span: rows[span] @ dense, spans))


def row_products(rows: Any, dense: Array) -> Array:
    """Each row of a CSR matrix times the same row of an array."""
    lines = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))
    return np.bincount(lines, rows.data * dense[lines, rows.indices], rows.shape[0])
