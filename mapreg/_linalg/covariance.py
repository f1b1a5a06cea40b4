"""The inverse of a Hessian plus diag(ridge), held by a root. An infinite ridge gives zeros."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

from mapreg._linalg.factors import Cholesky, invert_upper, triangle
from mapreg._linalg.hessian import Hessian
from mapreg._linalg.schur import ENTRIES, LevelsGram, eliminated
from mapreg._planner.costs import MAX_MATRIX_SIDE
from mapreg._typing import Array


class Covariance:
    """`root @ root.T`."""

    def __init__(self, root: Array) -> None:
        self.root, self.rank = root, root.shape[1]

    @staticmethod
    def of(hessian: Hessian, ridge: Array, variance: float) -> "Covariance":
        """That inverse, times the noise's `variance`."""
        if isinstance(hessian, LevelsGram):
            return LevelsCovariance(hessian, ridge, variance)
        return Covariance(_root(hessian, ridge) * variance**0.5)

    @cached_property
    def widths(self) -> Array:
        """The standard deviations."""
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", self.root, self.root)))

    def times(self, vector: Array) -> Array:
        return np.asarray(self.root @ (vector @ self.root))

    def draws(self, normal: Array) -> Array:
        """Each row of standard normal numbers as a draw about zero."""
        return np.asarray(normal @ self.root.T)


class LevelsCovariance(Covariance):
    """Given the other coefficients, the levels of one category are independent. It has no shift."""

    def __init__(self, gram: LevelsGram, ridge: Array, variance: float) -> None:
        own, self.loadings, complement = eliminated(gram, ridge)
        self.levels, self.others = gram.levels, gram.others
        self.own = np.sqrt(own.variances * variance)
        self.inner = _root(complement, ridge[gram.others]) * variance**0.5
        self.rank = len(self.own) + self.inner.shape[1]

    @cached_property
    def root(self) -> Array:  # type: ignore[override]
        if self.rank > MAX_MATRIX_SIDE:
            raise ValueError(
                f"A whole covariance matrix is limited to {MAX_MATRIX_SIDE:,} coefficients, and "
                f"this model has {self.rank:,}. Use summary, predict_interval or posterior_.sample."
            )
        return self.draws(np.eye(self.rank)).T

    @cached_property
    def widths(self) -> Array:
        return self.widths_of(sparse.eye_array(len(self.own) + len(self.others), format="csr"))

    def widths_of(self, rows: Any) -> Array:
        """The standard deviation of each sparse row's product with the coefficients."""
        own = rows[:, self.levels]
        variances = own.power(2) @ self.own**2
        others = sparse.csr_array(rows[:, self.others])
        for run in gen_batches(rows.shape[0], ENTRIES // (len(self.others) + 1)):
            part = (others[run] - own[run] @ self.loadings) @ self.inner
            variances[run] += np.einsum("ij,ij->i", part, part)
        return np.asarray(np.sqrt(variances))

    def times(self, vector: Array) -> Array:
        own = vector[self.levels]
        half = (vector[self.others] - own @ self.loadings) @ self.inner
        return np.asarray(self.draws(np.append(own * self.own, half)[None])[0])

    def draws(self, normal: Array) -> Array:
        draws, count = np.empty((len(normal), len(self.own) + len(self.others))), len(self.own)
        draws[:, self.others] = others = normal[:, count:] @ self.inner.T
        draws[:, self.levels] = normal[:, :count] * self.own - others @ self.loadings.T
        return draws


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
