"""Newton's equations in the space of a few rows, from a design that is not written out.

With A the weighted design and D the prior's variances, the kernel I + A D A' has a row for each
row of X, and no eigenvalue below one. It is either factored or solved by conjugate gradients.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Self

import numpy as np

from mapreg._linalg.conjugate_gradients import Iterate, conjugate_gradients
from mapreg._linalg.factors import EPS, WELL_CONDITIONED, Cholesky, reciprocal
from mapreg._linalg.operator import Operator
from mapreg._linalg.partitioned import PartitionedFactor
from mapreg._linalg.woodbury import Woodbury
from mapreg._matrix import DesignMatrix
from mapreg._planner.shortcuts import refines_kernel
from mapreg._typing import Array

HEAVY = 1e8  # a column's curvature over its prior's, which would cost the kernel half its digits
REFINABLE = 1e3  # times the usual condition, at which each step still gains three digits


class KernelFactor(PartitionedFactor):
    """Woodbury's identity, with a Schur complement for the `heavy` columns and the first."""

    def __init__(
        self, design: DesignMatrix, weights: Array | None, ridge: Array, heavy: Array
    ) -> None:
        light = np.flatnonzero(~heavy)
        others = np.flatnonzero(heavy)
        roots = np.ones(design.n_rows) if weights is None else np.sqrt(weights)
        variances = reciprocal(ridge) * ~heavy
        gram = design.kernel(variances)
        gram *= roots
        gram *= roots[:, None]
        rows = _scaled_design(design, roots, light, np.sqrt(variances[light]))
        block = Woodbury.by_cholesky(rows, ridge[light], gram)
        only_ones = design.intercept and len(others) == 1
        columns = roots[:, None] if only_ones else design.with_columns(others).written_out(weights)
        self.duals = np.array([block.kernel.solve(column) for column in columns.T])
        complement = Cholesky(self.duals @ columns, ridge[others])
        loadings = (self.duals @ rows * block.spread).T
        super().__init__(ridge, light, others, block, loadings, complement)

    @classmethod
    def of(
        cls, design: DesignMatrix, weights: Array | None, ridge: Array, diagonal: Array
    ) -> Self | None:
        """None if it would lose digits. The Hessian's `diagonal` may be rough."""
        # Where the alternative is a dear SVD, Newton's later steps may win back more digits.
        may_refine = refines_kernel(design.size)
        for limit in (HEAVY, REFINABLE * HEAVY)[: 1 + may_refine]:
            heavy = (diagonal > limit * ridge) | (ridge == 0)
            heavy[0] = True
            if np.count_nonzero(heavy) <= 1 + design.n_rows // 4:
                break
        else:
            return None
        with suppress(np.linalg.LinAlgError):
            factor = cls(design, weights, ridge, heavy)
            if may_refine and factor.complement.precise:
                factor.precise = factor.block.error < 10 * EPS * REFINABLE / WELL_CONDITIONED
            return factor if factor.precise else None
        return None

    def degrees_of_freedom(self) -> float:
        """Both terms come from the kernel's factor, so its rounding cancels near interpolation."""
        of_heavy = self.complement.variances_of(self.duals.T).sum()
        return self.block.degrees_of_freedom() + float(of_heavy)


def _scaled_design(design: DesignMatrix, roots: Array, columns: Array, spread: Array) -> Operator:
    """diag(roots) @ design[:, columns] @ diag(spread)."""

    def forward(values: Array) -> Array:
        products = design.transpose_times(np.atleast_2d(values * roots)).take(columns, axis=1)
        return np.reshape(products * spread, (*values.shape[:-1], -1))

    def backward(vector: Array) -> Array:
        theta = np.bincount(columns, vector * spread, design.n_columns)
        return np.asarray(design.times(theta[None])[0] * roots)

    return Operator(forward, backward)


class Kernel:
    """The kernel as an operator, with the intercept projected out. No other column is flat."""

    def __init__(self, design: DesignMatrix, weights: Array | None, ridge: Array) -> None:
        self.roots = np.ones(design.n_rows) if weights is None else np.sqrt(weights)
        self.level = self.roots / np.linalg.norm(self.roots) * design.intercept
        self.variances = reciprocal(ridge)
        self.covariance = design.kernel_product(self.variances)

    def centred(self, vector: Array) -> Array:
        return np.asarray(vector - self.level * (self.level @ vector))

    def solutions(self, vector: Array) -> Iterator[Iterate]:
        """Conjugate gradients, whose error is never longer than their residual."""

        def times(dual: Array) -> Array:
            return dual + self.centred(self.covariance(dual * self.roots) * self.roots)

        return conjugate_gradients(times, self.centred, self.centred(vector))
