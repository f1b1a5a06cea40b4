"""When a thread, a copy, another layout or a path's working set pays."""

from typing import Literal

import numpy as np

from mapreg._planner.costs import (
    BLOCK_COLUMNS,
    CALL,
    CHEAP,
    DENSE_ENTRY,
    GRAM_COLUMNS,
    HAND_OVER,
    LIKELIHOOD_ENTRY,
    MANY_COLUMNS,
    NEGLIGIBLE,
    SPARSE_ENTRY,
    SPARSE_PAIR,
    TYPICAL_PRODUCTS,
    Size,
    cholesky_cost,
    factor_cost,
    gram_cost,
    gram_cost_by_blocks,
    gram_cost_by_pairs,
    hessian_cost,
    pass_cost,
    qr_cost,
)
from mapreg._typing import Array

WORKING_COLUMNS = 2500  # of the dense Hessian that a working set keeps
EXACT_COLUMNS = 700  # active ones, up to which a sparse fit ends on a dense matrix
LIFE = 4  # measured: BFGS makes a slow step worth more than the cost model can see
SMALL_COPY = 2**22  # entries, too few for their memory to matter
TALL = 20_000  # rows, from which a fit keeps its memory under a quarter of a dense X's
NARROW = 24  # columns, too few to fill BLAS's kernels
WEAK = 1e-4  # the prior's curvature over the data's, below which products miss the prior
FEW_DISTINCT = 0.2  # of the rows; a copy of more would take too much memory


def most_threads(flops: float) -> int:
    """The threads that this work is worth: sqrt(2 * flops / HAND_OVER), and at least one."""
    return max(int((2 * flops / HAND_OVER) ** 0.5), 1)


def worth_any_threads(entries: float) -> bool:
    """Whether X is large enough for BLAS to use more than one thread."""
    return entries > 8192


def worth_blas_threads(flops: float) -> bool:
    """Whether BLAS's threads gain more than their spinning afterwards will cost."""
    return flops > CHEAP


def kernel_is_even(size: Size, heaviness: Array) -> bool:
    """Whether a kernel needs no preconditioner, from each column's curvature over its prior's.

    A heavy column gives it an eigenvalue apart from the others, which costs a product or two.
    """
    typical = heaviness.sum() / size.n_rows
    return bool(np.count_nonzero(heaviness > max(100, 10 * typical)) <= 3 * TYPICAL_PRODUCTS)


def refines_kernel(size: Size) -> bool:
    """Whether further steps on an ill-conditioned kernel cost far less than an SVD of the rows."""
    return qr_cost(size.n_rows, size.n_columns) > 10 * CHEAP


def leaves_out_by_levels(size: Size, n_alphas: int) -> bool:
    """Whether a factor for each alpha, which eliminates the levels, costs less than a spectrum."""
    if not size.by_levels:
        return False
    others = size.n_columns - size.n_levels
    met = min(size.entries / size.n_levels, others)  # the columns that each level meets
    leverages = size.n_rows * met * (others * SPARSE_ENTRY + SPARSE_PAIR) + 30 * pass_cost(size)
    return n_alphas * (factor_cost(size) + leverages) < 30 * cholesky_cost(size.n_columns)


def prior_is_weak(diagonal: Array, ridge: Array) -> bool:
    """Whether most of the prior's `ridge` is too small for products to see beside the data's."""
    return bool(2 * np.count_nonzero(ridge < WEAK * diagonal) > len(ridge))


def most_entries_as_sparse(size: Size, quadratic: bool) -> int:
    """How few unusual entries make an array worth a sparse copy; 0 if none could."""
    few = size.n_columns <= GRAM_COLUMNS + 1
    entries = size.n_rows * size.n_columns
    if few and size.n_rows < TALL and size.n_columns <= size.n_rows:  # whose memory is no matter
        return entries // 6 if gram_cost(size) > 6 * NEGLIGIBLE else 0
    if gram_cost(size) < CHEAP / 2 * (1 + quadratic * few) or 16 * size.n_rows < size.n_columns:
        return 0
    return entries // (16 if quadratic and few else 10)


def quicker_as_dense(size: Size, quadratic: bool) -> bool:
    """Whether a sparse matrix is small, and is narrow or would be made dense for each Hessian."""
    narrow = size.n_columns <= NARROW and size.n_rows * size.n_columns <= SMALL_COPY / 16
    by_blocks = size.n_rows * size.n_columns <= SMALL_COPY / 2 and not gram_by_pairs(size)
    return not quadratic and (narrow or by_blocks)


def writes_out(size: Size) -> bool:
    """Whether a design is so small that a copy of it saves time, and its memory is no matter."""
    return size.n_rows * size.n_columns <= SMALL_COPY / (8 if size.n_columns <= NARROW else 16)


def gathers_columns(size: Size, count: int) -> bool:
    """Whether so many columns of an array are worth a copy. Up to three are held at once."""
    if size.n_rows >= TALL:
        return 16 * count <= size.n_columns or size.n_rows * count <= SMALL_COPY / 16
    return 8 * count <= size.n_columns or size.n_rows * count <= SMALL_COPY


def gathers_for_one_pass(size: Size, count: int) -> bool:
    """Whether a copy of so many columns is quicker even than one pass over all the others."""
    return 5 * count <= size.n_columns and gathers_columns(size, count)


def working_coefficients(
    size: Size, quadratic: bool, n_active: int, on_path: bool, descends: bool
) -> tuple[int, float]:
    """How many coefficients a working set may hold, or 0 if their Hessian is too dear.

    Also the least violation of the KKT conditions, as a share of its L1 weight, that earns a place.
    A quadratic's Hessian never grows stale, so along a path it looks further ahead.
    """
    side, least = size.n_coefficients, -0.5 if on_path else -0.15
    formed = size.form != "rows" and not size.sparse
    if formed or hessian_cost(size) + cholesky_cost(side) < NEGLIGIBLE:
        return side, least
    if descends:
        return min(n_active + max(MANY_COLUMNS, side // 256, 2 * n_active), side), least
    if on_path:
        ahead = max(60, min(n_active, 300)) if quadratic else 24 + n_active // 2
    else:
        ahead = max(60 if quadratic else 24, n_active)
    if not size.sparse and size.entries > SMALL_COPY:
        if n_active > BLOCK_COLUMNS and not on_path:
            return 0, least  # products with so many columns cost less than their matrix
        # Each round of growth costs a pass over all the columns.
        ahead = max(ahead, min(int(1.5 * size.n_columns**0.5), size.n_rows // 3))
    count = min(n_active + ahead, side, WORKING_COLUMNS)
    if count < min(1.1 * n_active, side):
        return 0, least
    if quadratic or may_descend(size):
        return count, least
    passes = (gram_cost(Size(size.n_rows, count)) + cholesky_cost(count)) / pass_cost(size)
    most = MANY_COLUMNS if size.sparse and not on_path else 500
    return (0 if count > most and passes > 8 * TYPICAL_PRODUCTS else count), least


def may_descend(size: Size) -> bool:
    """Whether coordinate descent can work on the data as sparse as it is."""
    return size.sparse and size.n_scores == 1 and not size.general


def ends_exactly(n_active: int, on_path: bool, creeping: bool) -> bool:
    """Whether a factor of so many coefficients is worth more than further descent."""
    return n_active <= (WORKING_COLUMNS / 1.1 if creeping else EXACT_COLUMNS / (1 + on_path))


def _chosen(size: Size, n_chosen: int) -> Size:
    """The size of a design with a column for each of so many coefficients."""
    if size.n_scores == 1 and not size.general:
        return size
    return Size(size.n_rows, n_chosen, size.n_rows * n_chosen)


def hessian_life(size: Size, n_chosen: int) -> int:
    """The slow steps that cost what a new Hessian of these coefficients does; 0 if under one."""
    renewal = gram_cost(_chosen(size, n_chosen)) / (1 + rounds_hessian(size, n_chosen))
    step = 2 * pass_cost(size, size.n_scores) + size.n_rows * size.n_scores * LIKELIHOOD_ENTRY
    return int(
        (renewal + cholesky_cost(n_chosen))
        / (step + 2 * n_chosen**2 * DENSE_ENTRY + 40 * CALL)
        * LIFE
    )


def rounds_hessian(size: Size, n_chosen: int) -> bool:
    """Whether a Hessian that only steers is worth forming in single precision."""
    return (
        not size.sparse
        and n_chosen > 2 * NARROW
        and gram_cost(_chosen(size, n_chosen)) > NEGLIGIBLE / 2
    )


def summarises_for_one_fit(size: Size) -> bool:
    """Whether rows are so short that their sparse Gram matrix costs only a few passes."""
    return size.sparse and size.entries <= 8 * size.n_rows


def searches_matrix(side: int, entries: float, pairs: float = 0) -> bool:
    """Whether an exact search on a dense matrix beats descent on so many sparse entries.

    Forming the matrix takes these `pairs` of them.
    """
    return side <= 1.5 * MANY_COLUMNS or (side <= 1200 and pairs / 2 + 6 * side**2 <= 30 * entries)


def descent_form(size: Size, pairs: float) -> Literal["gram", "columns"] | None:
    """On what descent runs for sparse rows with these pairs of entries; None for a dense matrix."""
    if searches_matrix(size.n_columns, size.entries, pairs):
        return None
    fits = min(pairs, size.n_columns**2) <= max(2 * size.entries, SMALL_COPY)
    return "gram" if fits and pairs <= 8 * size.entries else "columns"


def folds_side_by_side(size: Size) -> bool:
    """Whether each fold of this data is worth a thread.

    Shorter steps would queue for the interpreter. Larger data has threads for each pass, and no
    room for several folds' copies.
    """
    step = pass_cost(size) + size.n_rows * size.n_scores * LIKELIHOOD_ENTRY
    if size.form != "rows":
        return size.n_columns > 2 * MANY_COLUMNS
    return step > 0.6 * NEGLIGIBLE and size.entries <= 2 * SMALL_COPY


def gram_stays_sparse(size: Size, counts: Array) -> bool:
    """Whether X'X, from each column's count of entries, should have hardly more entries than X."""
    counts = np.sort(counts.astype(float))
    # Two columns are expected to meet in count * count / n_rows rows, which make one entry.
    rare = counts.searchsorted(size.n_rows / np.maximum(counts, 1))
    met = counts * np.append(0, counts.cumsum())[rare] / size.n_rows + (len(counts) - rare)
    return bool(met.sum() <= 3 * size.entries)


def gram_by_pairs(size: Size) -> bool:
    """Whether a sparse Gram matrix is quicker from pairs of non-zeros than from dense blocks."""
    return gram_cost_by_pairs(size) < gram_cost_by_blocks(size)


def hessian_by_pairs(size: Size) -> bool:
    """Whether a sparse Gram matrix for each pair of scores beats the rows written out."""
    return size.n_levels > 0 or (size.sparse and 2 * gram_cost(size) < gram_cost_by_blocks(size))


def gram_by_tables(size: Size, n_factors: int) -> bool:
    """Whether a table has so many numeric columns that their block is best left to BLAS."""
    numbers = Size(size.n_rows, size.entries // size.n_rows - n_factors + 1)
    borders = n_factors * numbers.n_rows * numbers.n_columns * DENSE_ENTRY
    tables = (n_factors + 1) ** 2 / 2 * (4 * size.n_rows * SPARSE_ENTRY + 40 * CALL)
    return gram_cost_by_blocks(numbers) + borders + tables < gram_cost(size)


def gram_is_large(size: Size) -> bool:
    """Whether a Gram matrix is so dear that a fold's is better found by subtraction."""
    return gram_cost(size) > 7 * NEGLIGIBLE
