"""Effective degrees of freedom: the trace of the hat matrix.

Whether it is exact depends on the problem, never on what a fit happens to have computed. Where a
factor is too dear it is Hutchinson's (1990) estimate: how much of a target of seeded random signs
the same fit explains. Signs are drawn until the standard error is `ERROR` of the residual degrees
of freedom, and each fit runs until a bound on its own error is below that too.
"""

from functools import partial
from itertools import islice

import numpy as np

from mapreg._linalg.conjugate_gradients import conjugate_gradients
from mapreg._linalg.factors import reciprocal
from mapreg._linalg.hessian import Coupling, Hessian, Preconditioner
from mapreg._linalg.schur import LevelsGram
from mapreg._objective.hessians.rows import RowsHessian
from mapreg._planner.costs import MAX_PRODUCTS
from mapreg._planner.plan import Inexactness, Plan
from mapreg._typing import Array

ERROR = 0.02  # of the noise's variance, and so 1% of its scale
SEED = 0x5EED_516E5  # not one that simulated rows may share, since the signs would follow them


def exact_df(hessian: Hessian, ridge: Array, coupling: Coupling | None) -> float:
    """trace(inverse(hessian + coupling + diag(ridge)) @ hessian), from a factor.

    A group lasso's curvature is a coupling too (Vaiter et al. 2017).
    """
    factor = hessian.plus(coupling).factor(ridge)
    coupled = 0.0 if coupling is None else coupling.shrinkage(factor).sum()
    return max(float(factor.rank - factor.shrinkage().sum() - coupled), 0.0)


def coupled_df(
    hessian: Hessian, active: Array, ridge: Array, coupling: Coupling, weight: float
) -> float:
    """The degrees of freedom of the `active` coefficients under a joint or a group prior.

    `ridge` has an entry for each active coefficient.
    """
    whole = len(active) == coupling.rows.shape[1]
    coupling = coupling.restricted(active)
    if not isinstance(hessian, RowsHessian):
        return exact_df(hessian if whole else hessian.restricted(active), ridge, coupling)
    size = hessian.design.size._replace(
        n_columns=len(active), form="rows", n_levels=0, n_tied=len(coupling.tied)
    )
    if isinstance(gram := hessian.by_levels, LevelsGram):
        gram = gram if whole else gram.restricted(active)
        eliminated = size._replace(
            n_levels=len(active) - len(gram.others), n_tied=coupling.n_spread
        )
        if gram.block_factor(coupling) and _is_cheap(Plan.of(eliminated, quadratic=True)):
            return exact_df(gram, ridge, coupling)
    hessian = hessian if whole else hessian.restricted(active)
    plan = Plan.of(size, quadratic=True)
    if isinstance(hessian, RowsHessian) and not _is_cheap(plan):
        found = _Probes(hessian, ridge, weight, plan, coupling).mean(unexplained=1.0)
        if found is not None:
            return found
    return exact_df(hessian, ridge, coupling)


def _is_cheap(plan: Plan) -> bool:
    return plan.factorises or plan.matrix_at is Inexactness.SLIGHT


def effective_df(
    hessian: Hessian, ridge: Array, weight: float, unexplained: float, needed: bool
) -> float:
    """trace(inverse(hessian + diag(ridge)) @ hessian), which is exact if a factor is cheap.

    The rows have this total `weight`, and their fit left the share `unexplained` of y's variance.
    A dearer factor is used if the result is `needed` to find the coefficients.
    """
    if isinstance(hessian, RowsHessian):
        plan = Plan.of(hessian.design.size._replace(form="rows"), quadratic=True)
        wanted = needed or hessian.design.size.by_levels
        exact = _is_cheap(plan) if wanted else plan.factorises
        estimate = None if exact else _Probes(hessian, ridge, weight, plan).mean(unexplained)
        if estimate is not None:
            return estimate
    return hessian.factor(ridge).degrees_of_freedom()


class _Probes:
    """Fits to random signs. Each gives what it explained, and a bound on the variance of that."""

    def __init__(
        self,
        hessian: RowsHessian,
        ridge: Array,
        weight: float,
        plan: Plan,
        coupling: Coupling | None = None,
    ) -> None:
        self.hessian = hessian
        self.design = hessian.design
        self.ridge = ridge
        self.weight = weight
        self.roots = np.sqrt(
            np.ones(self.design.n_rows) if hessian.weights is None else hessian.weights
        )
        self.plan = plan
        self.whole = hessian.plus(coupling)
        # With no factor to turn to, the best estimate so far must do.
        self.bounded = plan.matrix_at < Inexactness.NEVER
        self.products = plan.max_products if self.bounded else MAX_PRODUCTS

    def mean(self, unexplained: float) -> float | None:
        """None once a factor would have been as cheap."""
        design = self.design
        random = np.random.default_rng(SEED)
        found = []
        dual = self.whole is self.hessian and self.hessian.suits_kernel(self.ridge)
        preconditioner = (
            None if dual else self.whole.preconditioner(self.ridge, self.plan.block_life)
        )
        while self.products > 0:
            signs = np.sign(self.roots) * (2.0 * random.integers(2, size=design.n_rows) - 1)
            found.append(
                self._primal(signs, preconditioner)
                if preconditioner
                else self._dual(signs, unexplained)
            )
            df, variance = np.mean(found, axis=0)
            if self.products > 0 and variance / len(found) <= self._tolerance(df) ** 2:
                return float(df)
        return None if self.bounded else float(df)

    def _tolerance(self, df: float) -> float:
        return ERROR * abs(self.weight - df)

    def _primal(self, signs: Array, preconditioner: Preconditioner) -> tuple[float, float]:
        """`signs @ hat_matrix @ signs` and its variance, by conjugate gradients.

        The estimate rises with each iterate, and two bounds cap what it still lacks.
        """
        hessian = self.hessian
        ridge = self.ridge
        count = float(signs @ signs)
        # trace(hat_matrix) <= sum(h / (h + ridge)), where h is the Hessian's diagonal.
        shares = hessian.diagonal * reciprocal(hessian.diagonal + ridge)
        bounded = self.design.exact_squares and self.whole is hessian
        most = min(shares.sum() if bounded else len(ridge), count)
        # A flat coefficient has no prior to bound its residual, so a faint one stands in.
        faint = 1e8 * reciprocal(hessian.diagonal)
        variances = np.where(ridge > 0, reciprocal(ridge), faint)
        variances[: self.design.intercept] /= 1e8  # it is orthogonal to the others
        gradient = self.design.transpose_times((signs * self.roots)[None])[0]
        iterates = conjugate_gradients(
            partial(self.whole.times_with, ridge), preconditioner.apply, gradient
        )
        explained = 0.0
        for _, increase, share, residual in islice(iterates, self.products):
            explained = 2 * increase
            self.products -= 1
            unexplained = min(most - explained, float(variances @ residual**2))
            if share < ERROR and unexplained <= self._tolerance(explained) / 2:
                break
        self.products -= 1
        return explained, 2 * max(min(explained, count - explained), 0)

    def _dual(self, signs: Array, unexplained: float) -> tuple[float, float]:
        """`signs @ hat_matrix @ signs` and its variance, in the space of the rows.

        The kernel has no eigenvalue below one, so the residual bounds the error.
        """
        iterates = self.hessian.kernel(self.ridge).solutions(signs)
        count = float(signs @ signs)
        left = 0.0
        squares = 0.0
        last_share = 1.0
        for step, increase, share, residual in islice(iterates, self.products):
            foreseen = (2 * increase - left) * share / last_share
            last_share = share
            left = 2 * increase
            squares = float(step @ step)
            self.products -= 1
            tolerance = self._tolerance(count - left)
            # Near interpolation the bound is far too wide, unless a few rows repeat others. Then y
            # would be fitted less closely than these signs are, if the repeats differed in it.
            benign = share <= ERROR and foreseen <= tolerance and unexplained * count <= 2 * squares
            if benign or residual @ residual <= tolerance / 2:
                break
        self.products -= 1
        return count - left, 2 * max(squares - left**2 / count, 0)
