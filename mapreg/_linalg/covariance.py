"""The inverse of a Hessian plus diag(ridge), held by a root. An infinite ridge gives zeros."""

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

from mapreg._caching import cached_property
from mapreg._linalg.banded import HELD
from mapreg._linalg.factors import ENTRIES, EPS, Cholesky, invert_upper, reciprocal, triangle
from mapreg._linalg.hessian import Coupling, DenseHessian, Hessian
from mapreg._linalg.schur import CoupledLevels, LevelsGram, eliminated
from mapreg._planner.costs import MAX_MATRIX_SIDE
from mapreg._typing import Array

LOOSE = 1e6  # a prior this much weaker than most would cost the others their digits


class Covariance:
    """The covariance matrix `root @ root.T`."""

    def __init__(self, root: Array) -> None:
        self.root = root
        self.rank = root.shape[1]

    @staticmethod
    def of(hessian: Hessian, ridge: Array, variance: float) -> "Covariance":
        """`variance * inverse(hessian + diag(ridge))`, in the form that suits the Hessian."""
        if isinstance(hessian, LevelsGram):
            return LevelsCovariance(hessian, ridge, variance, None)
        if isinstance(hessian, CoupledLevels):
            if not (anchor := hessian.anchor(np.minimum(ridge, HELD))):
                return LevelsCovariance(hessian.data, ridge, variance, hessian.coupling)
            # A walk's level is left at zero, as every report has it.
            held = np.append(np.inf, ridge[1:])
            coupling = hessian.coupling.without(anchor.numbers)
            rest = LevelsCovariance(hessian.data, held, variance, coupling)
            return rest.centred(anchor.moves, anchor.means)
        if hessian.wide and ((ridge > 0) & (ridge < np.inf)).any():
            return WideCovariance(hessian, ridge, variance)
        return Covariance(_root(hessian, ridge) * variance**0.5)

    @cached_property
    def widths(self) -> Array:
        """The standard deviations."""
        return _norms(self.root)

    def widths_of(self, rows: Any) -> Array:
        """The standard deviation of each sparse row's product with the coefficients."""
        runs = gen_batches(rows.shape[0], ENTRIES // (self.rank + 1) + 1)
        return np.concatenate([_norms(rows[run] @ self.root) for run in runs])

    def whitened(self, rows: Array, start: int = 0) -> Array:
        """The root times these rows, which cover the coefficients from `start` on."""
        return np.asarray(rows @ self.root[start : start + rows.shape[-1]])

    def draws(self, normal: Array) -> Array:
        """Each row of standard normal numbers as a draw about zero."""
        return np.asarray(normal @ self.root.T)

    def times(self, rows: Array) -> Array:
        return self.draws(self.whitened(np.atleast_2d(rows))).reshape(rows.shape)

    def centred(self, moves: Array, means: Array) -> "Covariance":
        """The covariance of theta - (means @ theta) @ moves, for a few rows of each."""
        return Covariance(self.root - moves.T @ (means @ self.root))


class Partitioned(Covariance, ABC):
    """`many` coefficients, whose covariance given the `others` is simple, and a root of those.

    `loadings` is minus the regression of the many on the others.
    """

    def __init__(self, size: int, many: Any, others: Array, loadings: Any, inner: Array) -> None:
        self.size, self.many, self.others = size, many, others
        self.loadings = loadings
        self.inner = inner
        self.count = loadings.shape[0]
        self.rank = self.count + inner.shape[1]

    @abstractmethod
    def _conditional_variances(self, rows: Any) -> Array:
        """`widths_of` squared, for the many given the others."""

    @abstractmethod
    def _conditional_whitened(self, rows: Array) -> Array: ...

    @abstractmethod
    def _conditional_draws(self, normal: Array) -> Array: ...

    @cached_property
    def root(self) -> Array:  # type: ignore[override]
        if self.rank > MAX_MATRIX_SIDE + 1:
            raise ValueError(
                f"A whole covariance matrix is limited to {MAX_MATRIX_SIDE:,} coefficients, and "
                f"this model has {self.rank:,}. Use summary, predict_interval or posterior_.sample."
            )
        return self.draws(np.eye(self.rank)).T

    @cached_property
    def widths(self) -> Array:
        return self.widths_of(sparse.eye_array(self.size, format="csr"))

    def widths_of(self, rows: Any) -> Array:
        many = rows[:, self.many]
        others = sparse.csr_array(rows[:, self.others])
        variances = self._conditional_variances(many)
        for run in gen_batches(rows.shape[0], ENTRIES // (len(self.others) + 1)):
            variances[run] += _norms((others[run] - many[run] @ self.loadings) @ self.inner) ** 2
        return np.asarray(np.sqrt(variances))

    def whitened(self, rows: Array, start: int = 0) -> Array:
        rows = np.pad(rows, [(0, 0), (start, self.size - start - rows.shape[1])])
        many = rows[:, self.many]
        shared = (rows[:, self.others] - many @ self.loadings) @ self.inner
        return np.hstack([self._conditional_whitened(many), shared])

    def draws(self, normal: Array) -> Array:
        draws = np.zeros((len(normal), self.size))
        draws[:, self.others] = others = normal[:, self.count :] @ self.inner.T
        draws[:, self.many] = (
            self._conditional_draws(normal[:, : self.count]) - others @ self.loadings.T
        )
        return draws

    def centred(self, moves: Array, means: Array) -> Covariance:
        return _Centred(self, moves, means)


class _Centred(Covariance):
    """`Covariance.centred`, without a number for each pair of coefficients."""

    def __init__(self, whole: Partitioned, moves: Array, means: Array) -> None:
        self.whole = whole
        self.moves = moves
        self.means = means
        self.rank = whole.rank
        self.mean_roots = whole.whitened(means)
        self.across = whole.draws(self.mean_roots)  # each mean's covariance with theta

    @cached_property
    def root(self) -> Array:  # type: ignore[override]
        return Covariance.centred(self.whole, self.moves, self.means).root

    @cached_property
    def widths(self) -> Array:
        return self.widths_of(sparse.eye_array(self.whole.size, format="csr"))

    def widths_of(self, rows: Any) -> Array:
        moved = rows @ self.moves.T
        change = moved @ (self.across @ self.means.T) - 2 * (rows @ self.across.T)
        variances = self.whole.widths_of(rows) ** 2 + (moved * change).sum(axis=1)
        return np.asarray(np.sqrt(variances.clip(0)))

    def centred(self, moves: Array, means: Array) -> Covariance:
        """Centre the whole afresh, so `moves` must include those that this was centred on."""
        return self.whole.centred(moves, means)

    def whitened(self, rows: Array, start: int = 0) -> Array:
        moved = rows @ self.moves[:, start : start + rows.shape[1]].T
        return np.asarray(self.whole.whitened(rows, start) - moved @ self.mean_roots)

    def draws(self, normal: Array) -> Array:
        return np.asarray(self.whole.draws(normal) - normal @ self.mean_roots.T @ self.moves)


class LevelsCovariance(Partitioned):
    """Given the other coefficients, one category's levels have a banded precision. No shift."""

    def __init__(
        self, gram: LevelsGram, ridge: Array, variance: float, coupling: Coupling | None
    ) -> None:
        self.block, loadings, complement = eliminated(gram, ridge, coupling)
        inner = _root(complement, ridge[gram.others]) * variance**0.5
        super().__init__(len(ridge), gram.levels, gram.others, loadings, inner)
        self.noise = variance**0.5

    def _conditional_variances(self, rows: Any) -> Array:
        return np.asarray(self.block.variances_of(rows) * self.noise**2)

    def _conditional_whitened(self, rows: Array) -> Array:
        return np.asarray(self.block.whitened(rows) * self.noise)

    def _conditional_draws(self, normal: Array) -> Array:
        return np.asarray(self.block.draws(normal) * self.noise)


class WideCovariance(Partitioned):
    """The priors' covariance, less what a few rows explain (Woodbury 1950)."""

    def __init__(self, hessian: Hessian, ridge: Array, variance: float) -> None:
        root = hessian.root()
        held = (ridge > 0) & (ridge < np.inf)
        ratios = hessian.diagonal * reciprocal(ridge)
        held &= ratios <= LOOSE * max(np.median(ratios[held]), 1)
        others = np.flatnonzero(~held & (ridge < np.inf))
        spread = ridge[held] ** -0.5
        scaled = root[:, held] * spread
        _, singular, turn = np.linalg.svd(triangle(scaled.T))
        self.gains = np.hypot(1, np.pad(singular, (0, len(turn) - len(singular))))
        self.explained = turn @ scaled / self.gains[:, None]
        rest = turn @ root[:, others] / self.gains[:, None]
        inner = _root(DenseHessian(None, rest), ridge[others]) * variance**0.5
        loadings = spread[:, None] * (self.explained.T @ rest)
        super().__init__(len(ridge), np.flatnonzero(held), others, loadings, inner)
        self.spread = spread * variance**0.5

    def _conditional_variances(self, rows: Any) -> Array:
        rows = rows @ sparse.diags_array(self.spread)
        prior = rows.power(2) @ np.ones(self.count)
        return np.asarray(np.maximum(prior - _norms(rows @ self.explained.T) ** 2, EPS * prior))

    def _shrunk(self, rows: Array) -> Array:
        """Times the symmetric root of the covariance, in the priors' units."""
        along = rows @ self.explained.T * (self.gains / (1 + self.gains))
        return np.asarray(rows - along @ self.explained)

    def _conditional_whitened(self, rows: Array) -> Array:
        return self._shrunk(rows * self.spread)

    def _conditional_draws(self, normal: Array) -> Array:
        return np.asarray(self._shrunk(normal) * self.spread)


def _norms(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows)))


def _root(hessian: Hessian, ridge: Array) -> Array:
    free = np.flatnonzero(ridge < np.inf)
    if not 0 < len(free) == len(ridge):
        root = np.zeros((len(ridge), len(free)))
        if len(free):
            root[free] = _root(hessian.restricted(free), ridge[free])
        return root
    with suppress(np.linalg.LinAlgError):
        factor = Cholesky(hessian.matrix, ridge)
        if factor.reciprocal_condition > 1e-6:
            return factor.inverse_root
    scale = (hessian.diagonal + ridge) ** -0.5
    stacked = np.vstack([hessian.root(), np.diag(np.sqrt(ridge))]) * scale
    return np.asarray(invert_upper(triangle(stacked)) * scale[:, None])
