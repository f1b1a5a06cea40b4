"""The Hessian of minus a log-likelihood, held as a matrix or applied as an operator."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from mapreg._caching import cached_property
from mapreg._linalg.anchors import Anchors
from mapreg._linalg.banded import BandedFactor, is_banded
from mapreg._linalg.block_diagonal import MAX_BLOCK
from mapreg._linalg.descent import SparseDescent
from mapreg._linalg.faces import FaceSearch
from mapreg._linalg.factors import (
    Cholesky,
    Factor,
    PivotedCholesky,
    inverse_root,
    reciprocal,
    root_of,
)
from mapreg._linalg.root_factor import root_factor
from mapreg._threads import blas_released
from mapreg._typing import Array

USABLE = 1e-13  # the least reciprocal condition at which a Cholesky step still points uphill
UNSEEN = 1e-9  # the share of a product that rounding may leave along a null direction

Search: TypeAlias = FaceSearch | SparseDescent


class Preconditioner(NamedTuple):
    """An approximate inverse. It serves later Hessians too, for `life` more products."""

    apply: Callable[[Array], Array]
    life: int = 0


class Coupling(NamedTuple):
    """A prior's curvature beyond its diagonal: `weights` times the outer products of `rows`."""

    rows: Any  # sparse
    weights: Array

    @property
    def tied(self) -> Array:
        """The coefficients that it covers."""
        return np.flatnonzero(np.bincount(self.rows.indices))

    @property
    def n_spread(self) -> int:
        """The number of those, but for any that it ties only to a few others."""
        is_short = np.diff(self.rows.indptr) <= MAX_BLOCK
        short = abs(self.rows[is_short])
        labels = connected_components(short.T @ short, directed=False)[1]
        spread = np.bincount(labels)[labels] > MAX_BLOCK
        spread[self.rows[~is_short].indices] = True
        return int(np.count_nonzero(spread))

    def times(self, vector: Array) -> Array:
        return np.asarray(self.weights * (self.rows @ vector) @ self.rows)

    def scaled(self, factor: float) -> Self:
        return self._replace(weights=self.weights * factor)

    def restricted(self, index: Array) -> Self:
        return self._replace(rows=self.rows[:, index])

    def within(self, index: Array | slice) -> Self:
        """The coupling of these coefficients alone, without the rows that touch none of them."""
        rows = self.rows[:, index]
        filled = np.diff(rows.indptr) > 0
        return self._replace(rows=rows[filled], weights=self.weights[filled])

    def without(self, numbers: Array) -> Self:
        kept = np.delete(np.arange(len(self.weights)), numbers)
        return self._replace(rows=self.rows[kept], weights=self.weights[kept])

    def solved(self, factor: Factor) -> Array:
        """The factor's inverse times each row."""
        solutions = [factor.solve(row) for row in self.rows.toarray()]
        return np.reshape(solutions, self.rows.shape)

    def shrinkage(self, factor: Factor) -> Array:
        """The share of each row's product with the coefficients that the prior decides."""
        return np.asarray(self.weights * factor.variances_of(self.rows))


def joined(parts: list[Coupling]) -> Coupling | None:
    if len(parts) < 2:
        return parts[0] if parts else None
    rows, weights = zip(*parts, strict=True)
    return Coupling(sparse.vstack(rows, format="csr"), np.concatenate(weights))


class Hessian(ABC):
    """A symmetric positive semi-definite operator. It never changes, but remembers its work."""

    n_scores = 1  # the number of linear predictors, if it is known to be a softmax's
    has_root = False  # whether a factor may go back to the rows where the matrix has lost digits
    wide = False  # whether the root has so few rows that it is cheaper to factor than the matrix
    column_rounding: Array = np.zeros(
        1
    )  # the rounding of each stored column, as a share of its spread
    _factored: tuple[Array, Factor] | None = None

    @property
    @abstractmethod
    def matrix(self) -> Array: ...

    @cached_property
    def diagonal(self) -> Array:
        return self.matrix.diagonal().copy()

    @cached_property
    def rough_diagonal(self) -> Array:
        """The diagonal, as well as it is known without a pass over the data."""
        return self.diagonal

    def times(self, vector: Array) -> Array:
        product: Array = self.matrix @ vector
        return product

    def times_with(self, ridge: Array, vector: Array) -> Array:
        """The product with this plus diag(ridge)."""
        product = self.times(vector)
        product += ridge * vector
        return product

    def root(self) -> Array:
        """A matrix whose Gram matrix is this one."""
        return root_of(self.matrix)

    @property
    def by_levels(self) -> "Hessian | None":
        """The Hessian in a form that can eliminate one category's many levels, or None."""
        return None

    @property
    def of_data(self) -> "Hessian":
        """The Hessian without any prior's coupling."""
        return self

    def plus(self, coupling: Coupling | None) -> "Hessian":
        return self if coupling is None else CoupledHessian(self, coupling)

    def with_root(self) -> Self:
        """A copy whose factor may go back to the rows, where the matrix has lost digits."""
        twin = copy(self)
        twin.has_root = True
        twin._factored = self._factored if self.wide else None
        return twin

    @property
    def formed(self) -> bool:
        """Whether the matrix or a factor is at hand. It may steer a solver, never a statistic."""
        return self._factored is not None or "matrix" in vars(self)

    def preconditioner(self, ridge: Array, block_life: int = 0) -> Preconditioner:
        inverse = reciprocal(self.diagonal + ridge)
        return Preconditioner(lambda vector: vector * inverse)

    def search(self, may_descend: bool) -> Search:
        """What finds the maximum of this quadratic beside L1 terms and bounds."""
        return FaceSearch(self.matrix)

    def rough_search(self) -> FaceSearch | None:
        """A search on the matrix in single precision, if that is quicker to form."""
        return None

    def collinear(self, mask: Array) -> bool:
        """Whether some of these coefficients' columns are nearly combinations of the others."""
        return False

    def restricted(self, index: Array) -> "Hessian":
        """The Hessian of these sorted coefficients, with the others held."""
        root = self.root()[:, index] if self.has_root or self.wide else None
        return DenseHessian(None if self.wide else self.matrix[np.ix_(index, index)], root)

    def factor(self, ridge: Array) -> Factor:
        """The cheapest accurate factor of this plus diag(ridge). The last one is remembered."""
        if self._factored is None or not _equal_to_rounding(self._factored[0], ridge):
            self._factored = ridge, self._factor(ridge)
        return self._factored[1]

    def _factor(self, ridge: Array) -> Factor:
        if self.wide:
            return self._root_factor(ridge)
        with suppress(np.linalg.LinAlgError):
            factor = Cholesky(self.matrix, ridge, column_rounding=self.column_rounding.max())
            if factor.precise or (not self.has_root and factor.reciprocal_condition >= USABLE):
                return factor
        if self.has_root:
            return self._root_factor(ridge, precise=False)
        with blas_released(len(ridge) ** 3 / 3):
            return PivotedCholesky(self.matrix, ridge)

    def _root_factor(self, ridge: Array, precise: bool = True) -> Factor:
        root = self.root()
        with blas_released(root.size * min(root.shape)):
            return root_factor(root, ridge, precise)


class DenseHessian(Hessian):
    """A Hessian given as a matrix, as a root of one, or as both."""

    def __init__(
        self,
        matrix: Array | None = None,
        root: Array | None = None,
        column_rounding: Array = Hessian.column_rounding,
    ) -> None:
        self.column_rounding = column_rounding
        self._matrix = matrix
        self._root = root
        self.has_root = root is not None
        self.wide = root is not None and 2 * len(root) < root.shape[1]

    @cached_property
    def matrix(self) -> Array:
        matrix: Array = self.root().T @ self.root() if self._matrix is None else self._matrix
        return matrix

    @cached_property
    def diagonal(self) -> Array:
        if self._matrix is None:
            return np.asarray(np.einsum("ij,ij->j", self.root(), self.root()))
        return self._matrix.diagonal().copy()

    def times(self, vector: Array) -> Array:
        return super().times(vector) if self._root is None else (self._root @ vector) @ self._root

    def root(self) -> Array:
        return super().root() if self._root is None else self._root


class CoupledHessian(Hessian):
    """The data's Hessian plus a prior's coupling."""

    def __init__(self, data: Hessian, coupling: Coupling) -> None:
        self.data = data
        self.coupling = coupling
        self.column_rounding = data.column_rounding
        rooted = bool((coupling.weights >= 0).all())
        self.has_root = data.has_root and rooted
        self.wide = data.wide and rooted

    @property
    def of_data(self) -> Hessian:
        return self.data

    @cached_property
    def matrix(self) -> Array:
        rows, weights = self.coupling
        matrix = rows.T @ (sparse.diags_array(weights) @ rows).toarray()
        matrix += self.data.matrix
        return np.asarray(matrix)

    @cached_property
    def diagonal(self) -> Array:
        return np.asarray(self.data.diagonal + self.coupling.weights @ self.coupling.rows.power(2))

    def times(self, vector: Array) -> Array:
        return np.asarray(self.data.times(vector) + self.coupling.times(vector))

    def root(self) -> Array:
        rows, weights = self.coupling
        return np.vstack([self.data.root(), rows.toarray() * np.sqrt(weights)[:, None]])

    def restricted(self, index: Array) -> Hessian:
        return self.data.restricted(index).plus(self.coupling.restricted(index))

    def anchors(self, ridge: Array) -> tuple[Array, Anchors]:
        """The coupling's rows that each fix a walk's level: their numbers, and their anchors.

        Such a row is constant. Raising its coefficients together, and lowering the intercept to
        match, changes neither the scores nor any other term of the prior.
        """
        rows, weights = self.coupling
        width = len(ridge) // self.data.n_scores
        sums = rows @ np.ones(len(ridge))
        sizes = np.diff(rows.indptr)
        constant = np.isclose(sums**2, sizes * rows.power(2).sum(axis=1), UNSEEN, 0)
        numbers = []
        moves = np.empty((0, len(ridge)))
        for number in np.flatnonzero(constant & (sizes > 1) & (weights > 0)):
            move = 1.0 * (rows[[number]].toarray()[0] != 0)
            first = move.argmax() // width * width
            diagonal = self.data.diagonal
            rounding = UNSEEN * np.sqrt(diagonal * (diagonal @ move))
            move[first] -= self.data.times(move)[first] / (diagonal[first] or np.inf)
            unseen = (abs(self.data.times(move)) <= rounding).all()
            if (
                unseen
                and np.count_nonzero(abs(rows @ move) > UNSEEN) == 1
                and not ridge @ abs(move)
            ):
                numbers.append(number)
                moves = np.vstack([moves, move])
        chosen = np.array(numbers, dtype=int)
        means = rows[chosen].toarray() / sums[chosen, None]
        return chosen, Anchors(moves, means, weights[chosen] * sums[chosen] ** 2)

    def preconditioner(self, ridge: Array, block_life: int = 0) -> Preconditioner:
        """Invert the coupling plus the data's diagonal: a stiff walk is far from diagonal."""
        if not is_banded(*self.coupling):
            return super().preconditioner(ridge)
        numbers, anchors = self.anchors(ridge)
        n_scores = self.data.n_scores
        banded = BandedFactor(self.data.diagonal, ridge, *self.coupling.without(numbers))

        def common(vector: Array) -> Array:
            return np.tile(vector.reshape(n_scores, -1).mean(axis=0), n_scores)

        def precondition(vector: Array) -> Array:
            # Only the prior holds what all scores share, so no contrast may leak into that.
            shared, apart = banded.solve(np.array([common(vector), vector - common(vector)]))
            return np.asarray(apart + common(shared - apart))

        return Preconditioner(
            partial(anchors.solve, precondition if n_scores > 1 else banded.solve)
        )

    def _factor(self, ridge: Array) -> Factor:
        whole = (levels := self.data.by_levels) and levels.plus(self.coupling).by_levels
        return whole.factor(ridge) if whole else super()._factor(ridge)


def semidefinite(matrix: Array, reverse: bool = False) -> Array:
    """The matrix with any negative eigenvalues, in its columns' units, zeroed or reversed."""
    with suppress(np.linalg.LinAlgError):
        if (matrix.diagonal() >= 0).all():
            Cholesky(matrix, np.zeros(len(matrix)), damping=USABLE * len(matrix))
            return matrix
    units = np.sqrt(abs(matrix.diagonal()))
    scale = inverse_root(units**2)
    values, vectors = np.linalg.eigh(matrix * scale * scale[:, None])
    root = vectors * np.sqrt(abs(values) if reverse else values.clip(0)) * units[:, None]
    return np.asarray(root @ root.T)


def bfgs_updated(matrix: Array, step: Array, fall: Array) -> Array:
    """The BFGS update, after which matrix @ step = fall (Nocedal and Wright 2006, eq. 6.19)."""
    expected = matrix @ step
    seen, modelled = fall @ step, expected @ step
    if not (seen > 0 and modelled > 0):  # where the likelihood is not concave
        return matrix
    gained, lost = fall / seen**0.5, expected / modelled**0.5
    return np.asarray(matrix + gained[:, None] * gained - lost[:, None] * lost)


def _equal_to_rounding(one: Array, other: Array) -> bool:
    """A ridge that comes back by way of its scales differs only in its last bits."""
    differ = one != other
    return bool((abs(one[differ] - other[differ]) < 1e-14 * other[differ]).all())
