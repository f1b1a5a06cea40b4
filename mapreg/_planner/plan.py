"""The plan of one fit.

A fit starts with its Hessian in one of three forms, and may fall back on a later, more exact one:

    PRODUCTS  conjugate gradients or quasi-Newton steps, which need only products with the Hessian
    MATRIX    a Cholesky factor or an active set, on the Hessian formed as a matrix
    ROOT      the same from a QR factor or an SVD of the rows, which keeps twice the digits

Each solve reports its `Inexactness`, and the plan says how much of it is worth the next form. A
quadratic likelihood has one more: its rows are summarised again, by QR, and the fit starts afresh.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache
from math import inf
from typing import Self

from mapreg._planner.costs import (
    BLOCK_COLUMNS,
    CHEAP,
    DENSE_ENTRY,
    GRAM_COLUMNS,
    LIKELIHOOD_ENTRY,
    MANY_COLUMNS,
    MAX_MATRIX_SIDE,
    MAX_PRODUCTS,
    MAX_SPECTRUM_SIDE,
    MULTIPLY_ADD,
    NEGLIGIBLE,
    TYPICAL_PRODUCTS,
    Form,
    Size,
    cholesky_cost,
    factor_cost,
    gram_cost,
    kernel_cost,
    pass_cost,
    product_cost,
    qr_cost,
    root_cost,
)
from mapreg._typing import Array


class HessianForm(IntEnum):
    """How the Hessian is held."""

    PRODUCTS = 0
    MATRIX = 1
    ROOT = 2


class Inexactness(IntEnum):
    """How far a solve distrusts its answer."""

    NONE = 0
    SLIGHT = 1  # it crept along a direction of low curvature, or found the matrix singular
    SERIOUS = 2  # the prior is too weak for products to see, or the matrix is ill-conditioned
    FAILED = 3  # the answer is known to fall short
    NEVER = 4  # as a threshold: nothing is worth that form


BUDGETS = {Inexactness.SLIGHT: 1e10, Inexactness.SERIOUS: 1.2e11, Inexactness.FAILED: 2.4e12}


@dataclass(frozen=True)
class Plan:
    """How one fit is computed."""

    form: Form  # in which the data is held: as rows, or as their moments
    hessian: HessianForm  # with which it starts
    max_products: int  # of an iterative solve, by when a factor would have been as cheap
    matrix_at: Inexactness  # the least that is worth each more exact form
    root_at: Inexactness
    qr_at: Inexactness
    working_set: int  # the columns in the first, or 0 for none
    sparse_gram: bool  # whether products may come from X'X, if that is sparse too
    merges_rows: bool  # whether to look for equal rows, and give each once with their weight
    subsample: int  # the rows whose fit is the start, or 0 for none
    keeps_hessian: bool  # whether it serves further steps while the scores hardly move
    block_life: int  # the products that a block preconditioner serves, or 0 for a diagonal one
    polish: bool  # whether to step on until the coefficients settle, and not only the loss
    rough: bool  # whether conjugate gradients may end on a plateau, as for a stream's chunk
    compiled: bool  # whether the first steps, or all, are `ActiveNewton`'s
    spectrum: bool  # whether all ridge fits come from one eigendecomposition
    tiny: bool  # whether even a QR factor costs nothing to speak of

    @classmethod
    @lru_cache(maxsize=256)
    def of(
        cls,
        size: Size,
        quadratic: bool,
        smooth: bool = True,
        flat: bool = False,
        n_active: int = 0,
        ridge: bool = False,
        rough: bool = False,
    ) -> Self:
        """Plan for this data and likelihood; the other arguments describe the prior.

        It is a `ridge` if it is smooth, and flat on only a few coefficients. A `rough` fit
        need not be near its mode in every direction.
        """
        size = size if smooth else size._replace(n_levels=0)  # an active set needs the whole matrix
        n_rows = size.n_rows
        n_columns = size.n_columns
        side = size.n_coefficients
        product, factor, root = product_cost(size), factor_cost(size), root_cost(size)
        renewal = factor
        if ridge and size.wide and size.form == "rows" and size.n_scores == 1 and size.factorable:
            renewal = cholesky_cost(n_rows)  # the kernel is made only once
            factor = kernel_cost(size) + renewal
        # A factor is exact and serves several steps, so it is chosen even if it costs more.
        direct = factor < max(TYPICAL_PRODUCTS * product * (1 if size.wide else 2), CHEAP / 2)
        if rough and ridge and size.wide:
            direct = factor < TYPICAL_PRODUCTS / 2 * product
        form = size.form or (_form(size, direct, smooth, flat) if quadratic else "rows")
        unformed = form == "rows" or (size.sparse and size.form == "gram")
        hessian_form = HessianForm.PRODUCTS if unformed and not direct else HessianForm.MATRIX
        # An active set needs the matrix itself, and several factors of it.
        solve = factor if smooth else factor + 5 * cholesky_cost(n_active)
        if not smooth and side > MAX_MATRIX_SIDE:
            solve = inf
        subsample = 0 if quadratic else _subsample(size, form)
        dear_gram = n_columns > MANY_COLUMNS / 4 and gram_cost(size) > CHEAP / 8 and not subsample
        narrows = not smooth and (n_columns > MANY_COLUMNS or dear_gram)
        narrows &= form == "rows" or (form == "qr" and size.wide)
        few_pairs = size.entries <= 32 * n_rows and not (size.by_levels and direct)
        # A step also passes over the rows for their likelihood, which tells on narrow data.
        step = renewal + (0 if quadratic else 4 * n_rows * size.n_scores * LIKELIHOOD_ENTRY)
        dear = form == "rows" and step > 5 * NEGLIGIBLE
        plain = direct and not (quadratic or size.wide or size.by_levels)
        return cls(
            form=form,
            hessian=HessianForm.ROOT if form == "qr" else hessian_form,
            max_products=int(min(solve / product, MAX_PRODUCTS * (1 if smooth else 3))) + 1,
            matrix_at=least_inexactness_worth(
                solve, solve <= max(BUDGETS[Inexactness.FAILED], MAX_PRODUCTS * product)
            ),
            root_at=_worth_a_root(root, Inexactness.FAILED),
            qr_at=_worth_a_qr(size, form) if quadratic else Inexactness.NEVER,
            working_set=_working_set(size) if narrows else 0,
            sparse_gram=quadratic and size.sparse and few_pairs and n_rows > 4 * n_columns,
            merges_rows=not quadratic and n_rows >= max(10_000, 20 * n_columns),
            subsample=subsample,
            keeps_hessian=dear,
            block_life=_block_life(size),
            polish=quadratic or step < 5 * NEGLIGIBLE,
            rough=rough,
            compiled=form == "rows" and (plain or not smooth),
            spectrum=quadratic
            and not size.by_levels
            and min(n_rows, n_columns) <= 2 * GRAM_COLUMNS,
            tiny=root <= NEGLIGIBLE,
        )

    @property
    def factorises(self) -> bool:
        """Whether Newton's equations are solved by a factor, and not by products alone."""
        return self.hessian is not HessianForm.PRODUCTS

    def above(self, hessian_form: HessianForm, inexactness: Inexactness) -> HessianForm | None:
        """The next form of the Hessian, if this inexactness is worth it."""
        if hessian_form is HessianForm.PRODUCTS and inexactness >= self.matrix_at:
            return max(self.hessian, HessianForm.MATRIX)
        return (
            HessianForm.ROOT
            if hessian_form is HessianForm.MATRIX and inexactness >= self.root_at
            else None
        )

    def for_statistics(self) -> Self:
        """The plan for a Hessian that is reported: with its root if that is cheap."""
        hessian_form = HessianForm.ROOT if self.root_at is Inexactness.SLIGHT else self.hessian
        return replace(self, hessian=hessian_form)

    def __str__(self) -> str:
        held = {
            "rows": "rows",
            "gram": "a Gram matrix",
            "qr": "a QR factor",
            "summaries": "summaries of blocks",
            "sum": "rows and a matrix",
        }
        savings = {
            f"a working set of {self.working_set} columns at first": self.working_set,
            f"a start from {self.subsample} rows": self.subsample,
            "compiled steps first": self.compiled,
            "a Hessian is reused while it changes little": self.keeps_hessian,
        }
        way = "factorising the Hessian" if self.factorises else "products with the Hessian"
        parts = [f"data as {held[self.form]}", f"Newton steps by {way}"]
        return "; ".join(parts + [saving for saving, used in savings.items() if used])


def _form(size: Size, direct: bool, smooth: bool, flat: bool) -> Form:
    """The form in which a quadratic likelihood is quickest to fit."""
    if size.by_levels:
        return "rows"
    # With no prior to steady it, only a factor can tell the rank.
    needs_rank = flat and smooth and factor_cost(size) < BUDGETS[Inexactness.SERIOUS]
    quicker = smooth and direct and not size.wide
    if not (size.n_columns <= GRAM_COLUMNS + 1 or needs_rank or quicker):
        return "rows"
    if size.wide and not smooth:
        return "rows"
    return "qr" if size.wide or (flat and root_cost(size) < 10 * NEGLIGIBLE) else "gram"


def least_inexactness_worth(cost: float, possible: bool) -> Inexactness:
    """The least inexactness whose budget covers this cost."""
    covering = (inexactness for inexactness, budget in BUDGETS.items() if cost <= budget)
    return next(covering, Inexactness.FAILED) if possible else Inexactness.NEVER


def _worth_a_root(cost: float, if_dear: Inexactness) -> Inexactness:
    if cost <= CHEAP:
        return Inexactness.SLIGHT
    return if_dear if cost <= BUDGETS[Inexactness.FAILED] else Inexactness.NEVER


def _worth_a_qr(size: Size, form: Form) -> Inexactness:
    """The least inexactness that is worth a QR factor of the rows, which serves every step."""
    if form not in ("rows", "gram"):
        return Inexactness.NEVER
    inexactness = _worth_a_root(qr_cost(size.n_rows, size.n_columns), Inexactness.SERIOUS)
    return inexactness if form == "gram" else max(inexactness, Inexactness.SERIOUS)


def _working_set(size: Size) -> int:
    """The columns of a first working set: cheap beside a pass over X, and fewer than the rows."""
    per_column = max(size.entries / size.n_columns, 32) if size.sparse else size.n_rows
    as_dear_as_the_rows = int(size.n_rows / per_column)
    most = 1 + min(size.n_rows, size.n_columns) // 3
    return min(max(MANY_COLUMNS, size.n_columns // 256, as_dear_as_the_rows), most)


def _subsample(size: Size, form: Form) -> int:
    """The rows of a subsample to start from, or 0 for none.

    With 200 rows for each coefficient its Hessian is within about 15%; half as many pay too.
    """
    if form == "summaries":
        return size.n_rows // 16
    side = size.n_coefficients
    tenth = size.n_rows // 10
    enough = tenth >= max(100 * side, 4096) and side <= 1500
    return (
        max(min(200 * side, tenth), 4096)
        if enough and gram_cost(size) >= 3 * pass_cost(size)
        else 0
    )


def _block_life(size: Size) -> int:
    """A block preconditioner serves until the products that it sped have cost what it did."""
    if size.n_scores > 1:
        products = (
            size.n_scores
            * (gram_cost(size) + 2 * cholesky_cost(size.n_columns))
            / product_cost(size)
        )
        return int(products) + 1 if products < 3 * TYPICAL_PRODUCTS else 0
    rows = preconditioner_rows(size.n_rows)
    entries = size.entries * rows // size.n_rows
    block = Size(rows, min(size.n_columns, BLOCK_COLUMNS), entries, size.sparse)
    return 0 if size.wide else int(gram_cost(block) / product_cost(size)) + 3


def preconditioner_rows(n_rows: int) -> int:
    """The rows from which a block preconditioner is estimated."""
    return min(n_rows, max(n_rows // 16, 20 * BLOCK_COLUMNS))


def sums_by_products(n_coefficients: int) -> bool:
    """Whether rows in memory are to join an earlier Hessian as products, and not as a matrix."""
    return n_coefficients > GRAM_COLUMNS


def stream_keeps_qr(size: Size) -> bool:
    """Whether rows that will not be seen again are worth a QR factor, if they need one."""
    return qr_cost(size.n_rows, size.n_columns) <= max(
        BUDGETS[Inexactness.SLIGHT], 20 * gram_cost(size)
    )


def spectrum_by_svd(size: Size) -> Inexactness:
    """The least inexactness of a kernel's eigenvalues that is worth singular values instead."""
    cost = qr_cost(size.n_rows, size.n_columns)
    return (
        Inexactness.NONE
        if cost <= 10 * NEGLIGIBLE
        else least_inexactness_worth(cost, cost <= BUDGETS[Inexactness.SERIOUS])
    )


def leave_one_out_pays(size: Size, from_rows: bool, active_columns: Array) -> bool:
    """Whether one Newton step for each row costs less than five folds, along a whole path."""
    columns = active_columns.astype(float)
    n_scores = size.n_scores
    if columns.max() * n_scores > MAX_SPECTRUM_SIDE:
        return False
    leverages = size.n_rows * columns * (columns * MULTIPLY_ADD + 10 * DENSE_ENTRY) * n_scores**2
    steps = leverages + [3 * cholesky_cost(count * n_scores) for count in columns]
    refits = steps.clip(max=50 * pass_cost(size) * n_scores).sum()
    if not from_rows:
        refits = len(steps) * (pass_cost(size) / 10 + 2 * NEGLIGIBLE)
    return bool(steps.sum() <= max(5 * refits, BUDGETS[Inexactness.SLIGHT]))
