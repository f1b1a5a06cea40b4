"""What each way of computing costs, from the size of the data."""

from math import inf
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np

from mapreg._terms.layout import Layout

# The cost model, in flops of a matrix product, of which the two cores that it was measured on
# do 4e10 a second. Only the ratios matter, and those vary little between machines.
MULTIPLY_ADD = 2
DENSE_ENTRY = 16  # of a matrix-vector product, which runs at the memory's speed
SPARSE_ENTRY = 30  # the same, through an index and on one thread
SPARSE_PAIR = 240  # two non-zeros of one row, in a sparse Gram matrix
DENSE_PAIR = 20  # the same in a dense one, which needs only half of them
LIKELIHOOD_ENTRY = 200  # a row's log-density and gradient, exponential included
CALL = 8e4  # numpy's own charge for any operation
HAND_OVER = 7e6  # the least work that pays for waking a thread

NEGLIGIBLE = 8e6  # less than checking the input takes
CHEAP = 8e8  # what a fit spends to be exact as a matter of course

MAX_MATRIX_SIDE = 10_000  # 800 MB, and a factor needs as much again
MAX_TIED_ENTRIES = 25_000_000  # a joint prior's coefficients, times those that are held densely
MAX_FIXED = 2000  # coefficients beside random effects, for those to be integrated out
COPIES = 9  # of the dense Hessian, that the evidence or a summary holds at its peak
MAX_SPECTRUM_SIDE = 5000  # its eigenvectors take about twenty seconds
MAX_PRODUCTS = 3000  # in one solve
GRAM_COLUMNS = 1000  # up to which a Gram matrix is cheap enough to be worth its exactness
BLOCK_COLUMNS = 300  # whose block a preconditioner inverts whole
MANY_COLUMNS = 200  # beyond which a working set saves more than it costs
TYPICAL_PRODUCTS = 12  # that conjugate gradients need for one solve on well-behaved data

# How the data is held: as rows, as the sufficient statistics of a quadratic likelihood (a Gram
# matrix or a QR factor), as summaries that come with their Hessian already formed, or as the sum
# of rows in memory and the matrix of earlier ones.
Form: TypeAlias = Literal["rows", "gram", "qr", "summaries", "sum"]


class Size(NamedTuple):
    """All that the planner knows of the data. `form` is None until the plan has chosen it."""

    n_rows: int
    n_columns: int
    entries: int = 0  # that a product with the design matrix reads
    sparse: bool = False
    n_scores: int = 1
    form: Form | None = None
    n_levels: int = 0  # of the largest category, if a factor is to eliminate them first
    n_tied: int = 0  # the coefficients that a joint prior couples
    n_absent: int = 0  # of the n_scores * n_columns coefficients
    general: bool = False  # whether the Hessian is neither X'WX nor a softmax's, and has no root

    @property
    def n_coefficients(self) -> int:
        return self.n_scores * self.n_columns - self.n_absent

    def under(self, layout: Layout, sum_over_rows: bool) -> Self:
        """The size of these rows for a likelihood with this layout."""
        n_absent = layout.n_scores * self.n_columns - layout.size
        general = not (sum_over_rows and (layout.is_glm or layout.shift_invariant))
        n_levels = 0 if general else self.n_levels
        return self._replace(
            n_scores=layout.n_scores, n_absent=n_absent, general=general, n_levels=n_levels
        )

    @property
    def wide(self) -> bool:
        """Whether the rows are so few that they are cheaper to factor than the Hessian."""
        few = 2 * self.n_rows < self.n_columns and not (self.by_levels or self.general)
        return few and self.form not in ("gram", "summaries", "sum")

    @property
    def by_levels(self) -> bool:
        """Whether a factor eliminates the largest category, and holds only the other columns."""
        return self.n_levels > 0 and self.n_scores == 1 and self.form in (None, "rows")

    @property
    def factorable(self) -> bool:
        """Whether a factor of the Hessian fits in memory."""
        side = self.n_coefficients - self.by_levels * self.n_levels
        height = self.n_scores * self.n_rows if self.wide else side
        too_tied = self.form in (None, "rows") and self.n_tied * side > MAX_TIED_ENTRIES
        return (height * side <= MAX_MATRIX_SIDE**2 and not too_tied) or self.form in ("gram", "qr")


def require_memory(subject: str, n_dense: int, advice: str) -> None:
    """Refuse now what would run out of memory minutes later. Reserving it touches no page."""
    try:
        np.empty((COPIES, n_dense, n_dense))
    except MemoryError:
        raise ValueError(
            f"{subject} factorises {n_dense:,} coefficients together, which needs about "
            f"{8e-9 * COPIES * n_dense**2:.1f} GB, and this process cannot have that much. The "
            f"limit is about {(2e9 / 8 / COPIES) ** 0.5 // 1000 * 1000:,.0f} coefficients in 2 GB, "
            f"and {MAX_MATRIX_SIDE:,} in any amount. {advice}"
        ) from None


def require_few_tied(subject: str, n_tied: int, n_dense: int, advice: str) -> None:
    if n_tied * n_dense > MAX_TIED_ENTRIES:
        raise ValueError(
            f"{subject} is limited to {MAX_TIED_ENTRIES:,} pairs of a coefficient under a joint or "
            "group prior and any coefficient. The levels of the largest category do not count "
            "among the latter, if there is one score and they have a RandomWalk or few groups. "
            f"This model has {n_tied:,} by {n_dense:,} coefficients. {advice}"
        )


def kernel_cost(size: Size) -> float:
    return gram_cost(size._replace(n_rows=size.n_columns, n_columns=size.n_rows))


def pass_cost(size: Size, n_vectors: int = 1) -> float:
    """The cost of the design's product with this many vectors."""
    one = size.entries * DENSE_ENTRY + 3 * CALL
    if size.sparse:
        one = (size.entries + size.n_rows) * SPARSE_ENTRY + 10 * CALL
    return one * (3 + n_vectors) / 4


def product_cost(size: Size) -> float:
    """The cost of the Hessian's product with a vector."""
    if size.form in (None, "rows"):
        return pass_cost(size) * (1.5 + size.n_scores / 2) + 20 * CALL
    if size.sparse:
        return size.entries * SPARSE_ENTRY + 30 * CALL
    side = size.n_coefficients
    return side * (2 * size.n_rows if size.wide else side) * DENSE_ENTRY + CALL


def factor_cost(size: Size) -> float:
    """The cost of forming and factorising the Hessian, from the data as it is held."""
    height, side = size.n_scores * size.n_rows, size.n_coefficients
    if not size.factorable:
        return inf
    if size.by_levels:
        others, per_row = size.n_columns - size.n_levels, size.entries / size.n_rows
        met = min(size.entries / size.n_levels, others)  # the columns that each level meets
        pairs = size.n_rows * per_row**2 / 4 + size.n_levels * met**2
        pairs += size.n_tied * others * per_row  # a walk spreads each column over all its levels
        return pairs * SPARSE_PAIR + 10 * pass_cost(size) + cholesky_cost(others)
    if size.wide:
        return root_cost(size) + height**2 * side / 2 * MULTIPLY_ADD
    return (0 if size.form in ("gram", "qr") else hessian_cost(size)) + cholesky_cost(side)


def hessian_cost(size: Size) -> float:
    """That of a Gram matrix for each pair of scores. A threshold's or a scale's is only a pass."""
    return gram_cost(size) * (size.n_coefficients / size.n_columns) ** 2


def root_cost(size: Size) -> float:
    height, side = size.n_scores * size.n_rows, size.n_coefficients
    if size.form not in (None, "rows"):
        return 0 if size.form == "qr" else inf
    if size.general or size.n_tied * side > MAX_TIED_ENTRIES:  # a prior's rows are written out too
        return inf
    height += size.n_tied * size.wide
    return 10 * size.n_scores * height * side * DENSE_ENTRY if size.wide else qr_cost(height, side)


def gram_cost(size: Size) -> float:
    return min(gram_cost_by_pairs(size) if size.sparse else inf, gram_cost_by_blocks(size))


def gram_cost_by_blocks(size: Size) -> float:
    copying = (10 if size.sparse else 5) * DENSE_ENTRY
    return size.n_rows * size.n_columns * (size.n_columns / 2 * MULTIPLY_ADD + copying)


def gram_cost_by_pairs(size: Size) -> float:
    pairs = size.entries**2 / size.n_rows * DENSE_PAIR
    return pairs + 2 * pass_cost(size) + 4 * size.n_columns**2 * DENSE_ENTRY


def cholesky_cost(side: float) -> float:
    """The cost of a Cholesky factor, which runs at about half of a product's speed."""
    return side**3 / 3 * MULTIPLY_ADD + 6 * side**2 * DENSE_ENTRY + 10 * CALL


def qr_cost(n_rows: int, n_columns: int) -> float:
    """The cost of a QR factor, which runs at about a fifth of a product's speed."""
    if min(n_rows, n_columns) > MAX_MATRIX_SIDE:
        return inf
    return 5 * n_rows * n_columns * (min(n_rows, n_columns) * MULTIPLY_ADD + DENSE_ENTRY)
