"""The planner: from the size of a problem to the way in which it is computed.

Costs are read here and nowhere else. A plan may change the time of a fit, never its statistics.

Where only the run can tell, a fit climbs this ladder, and never comes down:

    PRODUCTS  conjugate gradients or quasi-Newton steps, which need only products with the Hessian
    MATRIX    a Cholesky factor or an active set, on the Hessian formed as a matrix
    ROOT      the same from a QR factor or an SVD of the rows, which keeps twice the digits

Each solve reports its `Doubt`, and the plan says what doubt is worth the next rung. A quadratic
likelihood has one rung more: its rows are summarised again, by QR, and the fit starts afresh.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, lru_cache
from math import inf
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np

from mapreg._typing import Array

# The cost model, in flops of a matrix product, of which the two cores that it was measured on
# do 4e10 a second. Only the ratios matter, and those vary little between machines.
MULTIPLY_ADD = 2
DENSE_ENTRY = 16  # of a matrix-vector product, which runs at the memory's speed
SPARSE_ENTRY = 52  # the same, through an index and on one thread
SPARSE_PAIR = 240  # two non-zeros of one row, in a sparse Gram matrix
LIKELIHOOD_ENTRY = 200  # a row's log-density and gradient, exponential included
CALL = 8e4  # numpy's own charge for any operation
HAND_OVER = 7e6  # the least work that pays for waking a thread

NEGLIGIBLE = 8e6  # less than checking the input takes
CHEAP = 8e8  # what a fit spends to be exact as a matter of course

MAX_MATRIX_SIDE = 10_000  # 800 MB, and a factor needs as much again
MAX_SPECTRUM_SIDE = 5000  # its eigenvectors take about twenty seconds
MAX_PRODUCTS = 3000  # in one solve
GRAM_COLUMNS = 1000  # up to which a Gram matrix is cheap enough to be worth its exactness
PATH_COLUMNS = 2500  # of the Hessian that a path keeps
BLOCK_COLUMNS = 300  # whose block a preconditioner inverts whole
MANY_COLUMNS = 200  # beyond which a working set saves more than it costs
SMALL_COPY = 2**22  # entries, too few for their memory to matter
TALL = 20_000  # rows, from which a fit keeps its memory under a quarter of a dense X's
FEW_DISTINCT = 0.2  # of the rows; a copy of more would take too much memory
TYPICAL_PRODUCTS = 12  # that conjugate gradients need for one solve on well-behaved data

# How the data is held: as rows, as the sufficient statistics of a quadratic likelihood (a Gram
# matrix or a QR factor), or as summaries that come with their Hessian already formed.
Form: TypeAlias = Literal["rows", "gram", "qr", "summaries"]


class Rung(IntEnum):
    """How the Hessian is held."""

    PRODUCTS = 0
    MATRIX = 1
    ROOT = 2


class Doubt(IntEnum):
    """How far a solve distrusts its answer."""

    NONE = 0
    SLIGHT = 1  # it crept along a direction of low curvature, or found the matrix singular
    SERIOUS = 2  # the prior is too weak for products to see, or the matrix is ill-conditioned
    FAILED = 3  # the answer is known to fall short
    NEVER = 4  # as a threshold: no doubt is worth that rung


BUDGETS = {Doubt.SLIGHT: 1e10, Doubt.SERIOUS: 1.2e11, Doubt.FAILED: 2.4e12}


class Size(NamedTuple):
    """All that the planner knows of the data. `form` is None until the plan has chosen it."""

    n_rows: int
    n_columns: int
    entries: int = 0  # that a product with the design matrix reads
    sparse: bool = False
    n_scores: int = 1
    form: Form | None = None

    @property
    def wide(self) -> bool:
        """Whether the rows are so few that they are cheaper to factor than the Hessian."""
        return 2 * self.n_rows < self.n_columns and self.form not in ("gram", "summaries")

    @property
    def factorable(self) -> bool:
        """Whether a factor of the Hessian fits in memory."""
        side = self.n_scores * self.n_columns
        height = self.n_scores * self.n_rows if self.wide else side
        return height * side <= MAX_MATRIX_SIDE**2 or self.form in ("gram", "qr")


@dataclass(frozen=True)
class Plan:
    """How one fit is computed."""

    form: Form
    hessian: Rung  # where on the ladder it starts
    max_products: int  # of an iterative solve, by when a factor would have been as cheap
    matrix_at: Doubt  # the least doubt that is worth each higher rung
    root_at: Doubt
    qr_at: Doubt
    working_set: int  # the columns in the first, or 0 for none
    sparse_gram: bool  # whether products may come from X'X, if that is sparse too
    merges_rows: bool  # whether to look for equal rows, and give each once with their weight
    subsample: int  # the rows whose fit is the start, or 0 for none
    single_precision: bool  # whether Newton steps may use a float32 Hessian
    keeps_hessian: bool  # whether it serves further steps while the scores hardly move
    factor_life: int  # the products that an old factor may precondition before it is renewed
    block_life: int  # the same for a block preconditioner, or 0 for a diagonal one
    polish: bool  # whether to step on until the coefficients settle, and not only the loss
    starts_on_path: bool  # whether a weak lasso starts from the end of its path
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
    ) -> Self:
        """Plan for this data and likelihood; the other arguments describe the prior.

        It is a `ridge` if it is smooth, and flat on only a few coefficients.
        """
        n_rows, n_columns, side = size.n_rows, size.n_columns, size.n_scores * size.n_columns
        product, factor, root = _product(size), _factor(size), _root(size)
        renewal = factor
        if ridge and size.wide and size.form == "rows" and size.n_scores == 1 and size.factorable:
            renewal = _cholesky(n_rows)  # the kernel is made only once
            factor = kernel_cost(size) + renewal
        # A factor is exact and serves several steps, so it is chosen even if it costs more.
        direct = factor < max(TYPICAL_PRODUCTS * product * (1 if size.wide else 2), CHEAP / 2)
        form = size.form or (_form(size, direct, smooth, flat) if quadratic else "rows")
        unformed = form == "rows" or (size.sparse and size.form == "gram")
        rung = Rung.PRODUCTS if unformed and not direct else Rung.MATRIX
        # An active set needs the matrix itself, and several factors of it.
        solve = factor if smooth else factor + 5 * _cholesky(n_active)
        if not smooth and side > MAX_MATRIX_SIDE:
            solve = inf
        subsample = 0 if quadratic else _subsample(size, form)
        dear_gram = n_columns > MANY_COLUMNS / 4 and _gram(size) > CHEAP / 8 and not subsample
        narrows = not smooth and (n_columns > MANY_COLUMNS or dear_gram)
        narrows &= form == "rows" or (form == "qr" and size.wide)
        few_pairs = size.entries <= 32 * n_rows
        if ridge and not quadratic and not size.sparse and copies_to_single_precision(size):
            product /= 3  # half the bytes, and they stay in the cache
        dear = form == "rows" and renewal > 5 * NEGLIGIBLE
        return cls(
            form=form,
            hessian=Rung.ROOT if form == "qr" else rung,
            max_products=int(min(solve / product, MAX_PRODUCTS * (1 if smooth else 3))) + 1,
            matrix_at=_worth(solve, solve <= max(BUDGETS[Doubt.FAILED], MAX_PRODUCTS * product)),
            root_at=_worth_a_root(root, Doubt.FAILED),
            qr_at=_worth_a_qr(size, form) if quadratic else Doubt.NEVER,
            working_set=_working_set(size) if narrows else 0,
            sparse_gram=quadratic and size.sparse and few_pairs and n_rows > 4 * n_columns,
            merges_rows=not quadratic and n_rows >= max(10_000, 20 * n_columns),
            subsample=subsample,
            single_precision=subsample > 0,
            keeps_hessian=dear,
            factor_life=int(min(2 * renewal / product, 1e9))
            if dear and renewal > 4 * _product(size)
            else 0,
            block_life=_block_life(size),
            polish=quadratic or renewal < 5 * NEGLIGIBLE,
            # With more rows a path has so many turns that it seldom beats Newton's method.
            starts_on_path=quadratic and narrows and n_rows <= min(600, n_columns),
            spectrum=quadratic and min(n_rows, n_columns) <= 2 * GRAM_COLUMNS,
            tiny=root <= NEGLIGIBLE,
        )

    def above(self, rung: Rung, doubt: Doubt) -> Rung | None:
        """The next rung of the ladder, if this doubt is worth it."""
        if rung is Rung.PRODUCTS and doubt >= self.matrix_at:
            return max(self.hessian, Rung.MATRIX)
        return Rung.ROOT if rung is Rung.MATRIX and doubt >= self.root_at else None

    @cached_property
    def in_double_precision(self) -> Self:
        return replace(self, single_precision=False)

    def for_statistics(self) -> Self:
        """The plan for a Hessian that is reported: in float64, with its root if that is cheap."""
        rung = Rung.ROOT if self.root_at is Doubt.SLIGHT else self.hessian
        return replace(self, hessian=rung, single_precision=False)

    def __str__(self) -> str:
        held = {"rows": "as rows", "gram": "as a Gram matrix", "qr": "as a QR factor"}
        savings = {
            f"a working set of {self.working_set} columns at first": self.working_set,
            f"a start from {self.subsample} rows": self.subsample,
            "Hessians that serve several steps": self.keeps_hessian,
        }
        way = "products with the Hessian" if self.hessian is Rung.PRODUCTS else "a factor"
        parts = [f"data {held.get(self.form, 'as summaries of blocks')}", f"steps by {way}"]
        return "; ".join(parts + [saving for saving, used in savings.items() if used])


def _form(size: Size, direct: bool, smooth: bool, flat: bool) -> Form:
    """The form in which a quadratic likelihood is quickest to fit."""
    # With no prior to steady it, only a factor can tell the rank.
    needs_rank = flat and smooth and _factor(size) < BUDGETS[Doubt.SERIOUS]
    quicker = smooth and direct and not size.wide
    if not (size.n_columns <= GRAM_COLUMNS + 1 or needs_rank or quicker):
        return "rows"
    return "qr" if size.wide or (flat and _root(size) < 10 * NEGLIGIBLE) else "gram"


def _worth(cost: float, possible: bool) -> Doubt:
    """The least doubt whose budget covers this cost."""
    covering = (doubt for doubt, budget in BUDGETS.items() if cost <= budget)
    return next(covering, Doubt.FAILED) if possible else Doubt.NEVER


def _worth_a_root(cost: float, if_dear: Doubt) -> Doubt:
    if cost <= CHEAP:
        return Doubt.SLIGHT
    return if_dear if cost <= BUDGETS[Doubt.FAILED] else Doubt.NEVER


def _worth_a_qr(size: Size, form: Form) -> Doubt:
    """It is made once, not at every step, so less doubt is enough."""
    if form not in ("rows", "gram"):
        return Doubt.NEVER
    doubt = _worth_a_root(_qr(size.n_rows, size.n_columns), Doubt.SERIOUS)
    return doubt if form == "gram" else max(doubt, Doubt.SERIOUS)


def _working_set(size: Size) -> int:
    """A size that is little beside a pass over X, and leaves rows to spare."""
    per_column = max(size.entries / size.n_columns, 32) if size.sparse else size.n_rows
    as_dear_as_the_rows = int(size.n_rows / per_column)
    most = 1 + min(size.n_rows, size.n_columns) // 3
    return min(max(MANY_COLUMNS, size.n_columns // 256, as_dear_as_the_rows), most)


def _subsample(size: Size, form: Form) -> int:
    """With 200 rows for each coefficient its Hessian is within about 15%; half as many pay too."""
    if form == "summaries":
        return size.n_rows // 16
    side, tenth = size.n_scores * size.n_columns, size.n_rows // 10
    enough = tenth >= max(100 * side, 4096) and side <= 1500
    return max(min(200 * side, tenth), 4096) if enough and _gram(size) >= 3 * _pass(size) else 0


def _block_life(size: Size) -> int:
    """A block preconditioner serves until the products that it sped have cost what it did."""
    if size.n_scores > 1:
        products = size.n_scores * (_gram(size) + 2 * _cholesky(size.n_columns)) / _product(size)
        return int(products) + 1 if products < 3 * TYPICAL_PRODUCTS else 0
    rows = preconditioner_rows(size.n_rows)
    entries = size.entries * rows // size.n_rows
    block = Size(rows, min(size.n_columns, BLOCK_COLUMNS), entries, size.sparse)
    return 0 if size.wide else int(_gram(block) / _product(size)) + 3


def preconditioner_rows(n_rows: int) -> int:
    """The rows from which a block preconditioner is estimated."""
    return min(n_rows, max(n_rows // 16, 20 * BLOCK_COLUMNS))


def most_threads(flops: float) -> int:
    """Waking them costs more with each, so their number grows as the root of the work."""
    return max(int((2 * flops / HAND_OVER) ** 0.5), 1)


def worth_any_threads(entries: float) -> bool:
    """With fewer entries in X, BLAS keeps to one thread by itself."""
    return entries > 8192


def worth_blas_threads(flops: float) -> bool:
    """Whether they gain more than their spinning afterwards will cost."""
    return flops > CHEAP


def pass_cost(size: Size, n_vectors: int = 1) -> float:
    """Of a product with this many vectors."""
    return _pass(size) * (3 + n_vectors) / 4


def gram_cost(size: Size) -> float:
    return _gram(size)


def kernel_cost(size: Size) -> float:
    return _gram(size._replace(n_rows=size.n_columns, n_columns=size.n_rows))


def dual_pays(size: Size, heaviness: Array) -> bool:
    """Whether a kernel needs no preconditioner, from each column's curvature over its prior's.

    A heavy column gives it an eigenvalue apart from the others, which costs a product or two.
    Beside the products with a dense X, long vectors cost nothing.
    """
    typical = heaviness.sum() / size.n_rows
    n_heavy = np.count_nonzero(heaviness > max(100, 10 * typical))
    return size.sparse and bool(n_heavy <= 3 * TYPICAL_PRODUCTS)


def most_entries_as_sparse(size: Size, quadratic: bool) -> int:
    """How few unusual entries make an array worth a sparse copy; 0 if none could."""
    by_gram = quadratic and size.n_columns <= GRAM_COLUMNS + 1
    if _gram(size) < CHEAP / 2 * (1 + by_gram) or 16 * size.n_rows < size.n_columns:
        return 0
    return size.n_rows * size.n_columns // (16 if by_gram else 10)


def quicker_as_dense(size: Size, quadratic: bool) -> bool:
    """Whether a sparse matrix is small, and would be made dense for each of its many Hessians."""
    entries = size.n_rows * size.n_columns
    return not quadratic and entries <= SMALL_COPY / 2 and 8 * size.entries >= entries


def copies_to_single_precision(size: Size) -> bool:
    return size.n_rows * size.n_columns <= SMALL_COPY and size.n_rows < TALL


def gathers_columns(size: Size, count: int) -> bool:
    """Whether so many columns of an array are worth a copy. Up to three are held at once."""
    if size.n_rows >= TALL:
        return 16 * count <= size.n_columns or size.n_rows * count <= SMALL_COPY / 16
    return 8 * count <= size.n_columns or size.n_rows * count <= SMALL_COPY


def keeps_scores(size: Size) -> bool:
    """Whether a fit may hold its seven arrays of scores, or must work them out for each use."""
    large = not size.sparse and size.n_rows >= TALL and size.entries > SMALL_COPY
    return not (large and size.n_scores > 1 and 7 * size.n_scores > size.n_columns / 5)


def path_columns(size: Size, quadratic: bool, n_active: int) -> int:
    """The coefficients that a path's working set should hold, or 0 if a matrix of them is too dear.

    A quadratic's Hessian never grows stale, so it looks further ahead.
    """
    side = size.n_scores * size.n_columns
    if size.form != "rows":
        return side
    ahead = (
        max(min(n_active, 300), 60, side // 50 * size.sparse) if quadratic else 12 + n_active // 4
    )
    count = min(n_active + ahead, side, PATH_COLUMNS)
    chosen = Size(size.n_rows, count, min(size.entries, size.n_rows * count), size.sparse)
    dear = not quadratic and _gram(chosen) + _cholesky(count) > 8 * TYPICAL_PRODUCTS * _pass(size)
    return 0 if count < min(1.1 * n_active, side) or (dear and count > 500) else count


def path_renews(size: Size, n_chosen: int) -> bool:
    """Whether a new Hessian at each mode of a path costs less than the two steps that it saves."""
    chosen = Size(size.n_rows, n_chosen, size.entries, size.sparse)
    return _gram(chosen) + _cholesky(n_chosen) < 2 * (_product(size) + 100 * CALL)


def gram_stays_sparse(size: Size, counts: Array) -> bool:
    """Whether X'X, from each column's count of entries, should have hardly more entries than X."""
    counts = np.sort(counts.astype(float))
    # Two columns are expected to meet in count * count / n_rows rows, which make one entry.
    rare = counts.searchsorted(size.n_rows / np.maximum(counts, 1))
    met = counts * np.append(0, counts.cumsum())[rare] / size.n_rows + (len(counts) - rare)
    return bool(met.sum() <= 3 * size.entries)


def gram_by_pairs(size: Size) -> bool:
    """Whether a sparse Gram matrix is quicker from pairs of non-zeros than from dense blocks."""
    return _gram_by_pairs(size) < _gram_by_blocks(size)


def gram_is_large(size: Size) -> bool:
    """Whether a Gram matrix is worth a shortcut: lazy centring, or subtracting a fold's."""
    return _gram(size) > 7 * NEGLIGIBLE


def stream_keeps_qr(size: Size) -> bool:
    """Whether rows that will not be seen again are worth a QR factor, if they need one."""
    return _qr(size.n_rows, size.n_columns) <= max(BUDGETS[Doubt.SLIGHT], 20 * _gram(size))


def spectrum_by_svd(size: Size) -> Doubt:
    """The least doubt of a kernel's eigenvalues that is worth singular values instead."""
    cost = _qr(size.n_rows, size.n_columns)
    return Doubt.NONE if cost <= 10 * NEGLIGIBLE else _worth(cost, cost <= BUDGETS[Doubt.SERIOUS])


def leave_one_out_pays(size: Size, from_rows: bool, active_columns: Array) -> bool:
    """Whether one Newton step for each row costs less than five folds, along a whole path."""
    columns, n_scores = active_columns.astype(float), size.n_scores
    if columns.max() * n_scores > MAX_SPECTRUM_SIDE:
        return False
    leverages = size.n_rows * columns * (columns * MULTIPLY_ADD + 10 * DENSE_ENTRY) * n_scores**2
    steps = leverages + [3 * _cholesky(count * n_scores) for count in columns]
    refits = steps.clip(max=50 * _pass(size) * n_scores).sum()
    if not from_rows:
        refits = len(steps) * (_pass(size) / 10 + 2 * NEGLIGIBLE)
    return bool(steps.sum() <= max(5 * refits, BUDGETS[Doubt.SLIGHT]))


def _pass(size: Size) -> float:
    if size.sparse:
        return (size.entries + size.n_rows) * SPARSE_ENTRY + 10 * CALL
    return size.entries * DENSE_ENTRY + 3 * CALL


def _product(size: Size) -> float:
    """Of the Hessian with a vector."""
    if size.form in (None, "rows"):
        return _pass(size) * (1.5 + size.n_scores / 2) + 20 * CALL
    if size.sparse:
        return size.entries * SPARSE_ENTRY + 30 * CALL
    side = size.n_scores * size.n_columns
    return side * (2 * size.n_rows if size.wide else side) * DENSE_ENTRY + CALL


def _factor(size: Size) -> float:
    """Of the Hessian, from the data as it is held."""
    height, side = size.n_scores * size.n_rows, size.n_scores * size.n_columns
    if not size.factorable:
        return inf
    if size.wide:
        return _root(size) + height**2 * side / 2 * MULTIPLY_ADD
    return (0 if size.form in ("gram", "qr") else _gram(size) * size.n_scores**2) + _cholesky(side)


def _root(size: Size) -> float:
    height, side = size.n_scores * size.n_rows, size.n_scores * size.n_columns
    if size.form not in (None, "rows"):
        return 0 if size.form == "qr" else inf
    return 10 * size.n_scores * height * side * DENSE_ENTRY if size.wide else _qr(height, side)


def _gram(size: Size) -> float:
    return min(_gram_by_pairs(size) if size.sparse else inf, _gram_by_blocks(size))


def _gram_by_blocks(size: Size) -> float:
    copying = (10 if size.sparse else 5) * DENSE_ENTRY
    return size.n_rows * size.n_columns * (size.n_columns / 2 * MULTIPLY_ADD + copying)


def _gram_by_pairs(size: Size) -> float:
    pairs = size.entries**2 / size.n_rows * SPARSE_PAIR
    return pairs + 10 * _pass(size) + 10 * size.n_columns**2 * DENSE_ENTRY


def _cholesky(side: float) -> float:
    """It runs at about half of a product's speed."""
    return side**3 / 3 * MULTIPLY_ADD + 6 * side**2 * DENSE_ENTRY + 10 * CALL


def _qr(n_rows: int, n_columns: int) -> float:
    """It runs at about a fifth of a product's speed."""
    if min(n_rows, n_columns) > MAX_MATRIX_SIDE:
        return inf
    return 5 * n_rows * n_columns * (min(n_rows, n_columns) * MULTIPLY_ADD + DENSE_ENTRY)
