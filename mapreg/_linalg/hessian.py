"""The negative Hessian of a log-likelihood, held as a matrix or applied as an operator."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mapreg._linalg import cost
from mapreg._linalg.factors import Cholesky, Factor, PivotedCholesky, inverse_root, root_of
from mapreg._linalg.root_factor import RootFactor
from mapreg._typing import Array

USABLE = 1e-13  # the least reciprocal condition at which a Cholesky step still points uphill


@dataclass
class Preconditioner:
    """An approximate inverse, which also serves the curvatures at the next few points.

    It is rebuilt once the products that it has guided have cost about what it did.
    """

    apply: Callable[[Array], Array]
    credit: float = 0.0  # seconds


class Hessian(ABC):
    """A symmetric positive semi-definite operator that can also be made a matrix, at a price."""

    explicit = True  # whether steps use its factor, rather than its products
    error = 0.0  # relative, when one from a nearby point is standing in
    product_seconds: float
    factor_seconds: float
    root_seconds = np.inf
    root_budget = cost.CHEAP
    refit_is_cheap = False  # whether its owner would rather start again from a root than doubt it
    inherited: Preconditioner | None = None
    guide: Preconditioner | None = None  # the last that was made or used here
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

    def root(self) -> Array:
        """A matrix whose Gram matrix is this one; taken from the data if `root_seconds` says so."""
        return root_of(self.matrix)

    @property
    def factored(self) -> bool:
        """Whether the work that makes it dear has been done."""
        return self._factored is not None or "matrix" in vars(self)

    @property
    def wide(self) -> bool:
        """Whether the root has so few rows that it is cheaper to factor than the matrix."""
        return False

    def preconditioner(self, ridge: Array) -> Preconditioner:
        inverse = inverse_root(self.diagonal + ridge) ** 2
        return Preconditioner(lambda vector: vector * inverse)

    def entangled(self, mask: Array) -> bool:
        """Whether some of these coefficients' columns are nearly combinations of the others."""
        return False

    def restricted(self, index: Array) -> "Hessian":
        """The curvature of these sorted coefficients, with the others held."""
        root = self.root()[:, index] if self.root_seconds <= self.root_budget else None
        return DenseHessian(None if self.wide else self.matrix[np.ix_(index, index)], root)

    def factor(self, ridge: Array) -> Factor:
        """The cheapest factor that is accurate, kept for as long as the ridge is the same."""
        if self._factored is None or not np.array_equal(self._factored[0], ridge):
            factor = self._factor(ridge)
            self._factored, self.inherited = (ridge, factor), None
            dear = self.factor_seconds > max(4 * self.product_seconds, 5 * cost.NEGLIGIBLE)
            self.guide = (
                Preconditioner(factor.solve, 2 * self.factor_seconds)
                if dear and factor.precise
                else None
            )
        return self._factored[1]

    def _factor(self, ridge: Array) -> Factor:
        if self.wide:
            return RootFactor(self.root(), ridge)
        has_root = self.root_seconds <= self.root_budget
        with suppress(np.linalg.LinAlgError):
            factor = Cholesky(self.matrix, ridge)
            if factor.precise or (not has_root and factor.reciprocal_condition >= USABLE):
                return factor
        if not has_root:
            return PivotedCholesky(self.matrix, ridge)
        careful = RootFactor(self.root(), ridge)
        careful.precise = False
        return careful

    def turn_to_root(self) -> bool:
        """Go back to the data, because the matrix has lost something; False if that cannot help."""
        if not self.root_budget < self.root_seconds <= cost.LAST_RESORT:
            return False
        self.root_budget, self._factored = cost.LAST_RESORT, None
        return True


class DenseHessian(Hessian):
    """A curvature given as a matrix, as a root of one, or as both."""

    def __init__(self, matrix: Array | None = None, root: Array | None = None) -> None:
        self._matrix, self._root = matrix, root
        size = np.shape(root if matrix is None else matrix)[1]  # type: ignore[arg-type]
        self.product_seconds = size**2 * cost.DENSE_ENTRY + cost.CALL
        self.factor_seconds = cost.cholesky(size)
        self.root_seconds = np.inf if root is None else 0.0

    @cached_property
    def matrix(self) -> Array:
        matrix: Array = self.root().T @ self.root() if self._matrix is None else self._matrix
        return matrix

    @cached_property
    def diagonal(self) -> Array:
        diagonal: Array
        if self._matrix is None:
            diagonal = np.einsum("ij,ij->j", self.root(), self.root())
        else:
            diagonal = self._matrix.diagonal().copy()
        return diagonal

    @property
    def wide(self) -> bool:
        return self._root is not None and 2 * len(self._root) < self._root.shape[1]

    def times(self, vector: Array) -> Array:
        return super().times(vector) if self._root is None else (self._root @ vector) @ self._root

    def root(self) -> Array:
        return super().root() if self._root is None else self._root
