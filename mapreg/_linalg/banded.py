"""A factor of a diagonal plus a prior's coupling, in time and memory linear in its size.

A random walk's rows are short, and give a band (Rue 2001). The few long ones, such as the row that
anchors a walk's level or that of a group, are an update of low rank (Woodbury 1950).
"""

from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from mapreg._caching import cached_property
from mapreg._linalg.factors import EPS, Factor, inverse_root, rank_tolerance, row_squares, runs_of
from mapreg._typing import Array

MAX_BAND = 8  # a row whose first and last entries lie further apart counts as long
MAX_LONG_ROWS = 100
RUN = 32  # the columns that one call to LAPACK works through
MAX_CONDITION = 1e6  # beyond which Cholesky loses digits that the evidence's differences need
HELD = 1e100  # the pivot of a direction that nothing decides, which keeps it at zero


def is_banded(rows: Any, weights: Array) -> bool:
    """Whether the long rows are few, and the band does without them."""
    short = _is_short(rows, weights)
    needed = rows[~short & (weights > 0)]
    covered = np.isin(needed.indices, rows[short].indices).all()
    return bool(covered and np.count_nonzero(~short) <= MAX_LONG_ROWS)


class BandedFactor(Factor):
    """A factor of diag(diagonal + ridge) + rows' diag(weights) rows.

    Scaled to a unit diagonal, that is L (I + axes diag(gains) axes') L', with L banded.
    """

    def __init__(self, diagonal: Array, ridge: Array, rows: Any, weights: Array) -> None:
        self.ridge = ridge
        short = _is_short(rows, weights)
        self.n_tied = np.count_nonzero(np.bincount(rows.indices))
        root = sparse.diags_array(np.sqrt(weights[short])) @ rows[short]
        self.scale = inverse_root(diagonal + ridge + root.power(2).sum(axis=0))
        alone = np.ones(len(ridge))
        np.multiply(np.sqrt(diagonal + ridge), self.scale, out=alone, where=self.scale > 0)
        parts = [root @ sparse.diags_array(self.scale), sparse.diags_array(alone)]
        self.lower = _lower_band(sparse.csr_array(sparse.vstack(parts)))
        self.kept = (abs(self.lower[0]) > rank_tolerance(0)) & (self.scale > 0)
        self.lower[0, ~self.kept] = HELD
        self.rank = int(np.count_nonzero(self.kept))
        self.long = rows[~short].toarray()
        self.weights = weights[~short]
        halves = self._forward(self.long)
        self.solved_long = self._backward(halves)
        self.axes, spans = np.linalg.qr(halves.T)
        gains, turn = np.linalg.eigh(spans * self.weights @ spans.T)
        self.axes = self.axes @ turn
        self.gains = gains.clip(EPS - 1)

    def _forward(self, rows: Array) -> Array:
        return _solved(self.lower, rows * self.scale, "N")

    def _backward(self, rows: Array) -> Array:
        return np.asarray(_solved(self.lower, rows, "T") * self.scale)

    def _shrunk(self, rows: Array) -> Array:
        along = rows @ self.axes * (1 - (1 + self.gains) ** -0.5)
        return np.asarray(rows - along @ self.axes.T)

    def whitened(self, rows: Array) -> Array:
        return self._shrunk(self._forward(rows))

    def draws(self, normal: Array) -> Array:
        return self._backward(self._shrunk(normal))

    def solve(self, vector: Array) -> Array:
        """The inverse times a vector, or times each row of a matrix.

        The part along the long rows is solved apart: if they are stiff it dwarfs the rest, which
        its rounding in the banded solve would swamp.
        """
        rows = np.atleast_2d(vector)
        along = rows @ self.solved_long.T / (self.long * self.solved_long).sum(axis=1).clip(1e-300)
        solved = self._backward(self._forward(rows - along @ self.long))
        lacking = along - solved @ self.long.T * self.weights
        solved += lacking @ self._capacitance_inverse @ self.solved_long
        return solved.reshape(vector.shape)

    @cached_property
    def _capacitance_inverse(self) -> Array:
        capacitance = np.eye(len(self.long)) + self.solved_long @ self.long.T * self.weights
        return np.linalg.inv(capacitance)

    def regression(self, border: Any) -> Any:
        """The inverse times a sparse matrix. It is dense, unless most levels are not coupled."""
        columns = sparse.csr_array(border.T)
        runs = runs_of(*border.T.shape)
        solved = (self.solve(columns[run].toarray()) for run in runs)
        if runs and 2 * self.n_tied < len(self.ridge):
            return sparse.csr_array(sparse.vstack(list(map(sparse.csr_array, solved))).T)
        loadings = np.empty(border.shape)
        for run, part in zip(runs, solved, strict=True):
            loadings[:, run] = part.T
        return loadings

    def log_determinant(self) -> float:
        pivots = abs(self.lower[0, self.kept]) / self.scale[self.kept]
        return float(2 * np.log(pivots).sum() + np.log1p(self.gains).sum())

    def variances_of(self, rows: Any) -> Array:
        rows = sparse.csr_array(rows)
        band = len(self.lower) - 1
        first, last = _ends(rows)
        near = np.flatnonzero(last - first <= band)
        far = np.flatnonzero(last - first > band)
        variances = np.empty(len(first))
        local = rows[near]
        # Each row reads the root of the run in which it starts.
        places = local.indices + np.repeat(first[near] // RUN * band, np.diff(local.indptr))
        entries = local.data * self.scale[local.indices], places, local.indptr
        roots = sparse.csr_array(entries, (len(near), len(self._roots))) @ self._roots
        explained = (local @ self._backward(self.axes.T).T) ** 2 @ (self.gains / (1 + self.gains))
        variances[near] = np.maximum(row_squares(roots) - explained, 0)
        variances[far] = super().variances_of(rows[far])
        return variances

    @cached_property
    def _roots(self) -> Array:
        """Stacked roots of the band's inverse, each over a run and the columns that it reaches.

        This is the recursion of Takahashi, Fagan and Chin (1973) on roots, since the differences
        of a stiff walk would cancel the digits of the inverse itself.
        """
        band = len(self.lower) - 1
        size = len(self.ridge)
        roots = np.tile(np.eye(RUN + band), (-(-size // RUN), 1, 1))
        runs, places = np.divmod(np.arange(size), RUN)
        for offset, entries in enumerate(self.lower):
            roots[runs, places, places + offset] = entries
        later = np.zeros((band, band))
        triangular = np.tri(band)
        for root in roots[::-1]:
            root[:] = lapack.dtrtri(root)[0]
            root[:, RUN:] = root[:, RUN:] @ later
            later = lapack.dgeqrf(root[:band].T)[0][:band].T * triangular
        return roots.reshape(-1, RUN + band)


def _ends(rows: Any) -> tuple[Array, Array]:
    """The first and the last column of each sparse row; zeros for an empty one."""
    filled = np.diff(rows.indptr) > 0
    ends = np.zeros((2, rows.shape[0]), dtype=int)
    for end, extreme in zip(ends, (np.minimum, np.maximum), strict=True):
        end[filled] = extreme.reduceat(rows.indices, rows.indptr[:-1][filled])
    return ends[0], ends[1]


def _is_short(rows: Any, weights: Array) -> Array:
    """A row of negative weight has no root, so it counts as long."""
    first, last = _ends(rows)
    return np.asarray((last - first <= MAX_BAND) & (weights >= 0))


def _solved(lower: Array, rows: Array, transpose: str) -> Array:
    if not len(rows):  # which LAPACK's wrapper cannot take
        return rows
    return np.asarray(lapack.dtbtrs(lower, rows.T, uplo="L", trans=transpose)[0].T)


def _lower_band(root: Any) -> Array:
    """The Cholesky factor of root' root, which has a unit diagonal, in LAPACK's banded form."""
    first, last = _ends(root)
    size = root.shape[1]
    band = max(int((last - first).max()), 1)
    gram = root.T @ root
    bands = [np.pad(gram.diagonal(k), (0, min(k, size))) for k in range(band + 1)]
    lower, failed = lapack.dpbtrf(np.array(bands), lower=True)
    # A walk's weakest directions are smooth, so a constant finds the norm of the inverse.
    if not failed and abs(lapack.dpbtrs(lower, np.ones(size), lower=True)[0]).max() < MAX_CONDITION:
        return np.asarray(lower)
    order = first.argsort(kind="stable")
    return _lower_band_by_qr(root[order], first[order] // RUN, band)


def _lower_band_by_qr(root: Any, runs: Array, band: int) -> Array:
    """The banded Cholesky factor of root' root, by QR of `root` (George and Heath 1980).

    That keeps twice the digits. The rows are sorted, and `runs` has each one's first column // RUN.
    """
    size = root.shape[1]
    width = RUN + band
    entries = sparse.coo_array(root)
    count = -(-size // RUN)
    rows = np.zeros((len(runs), width))
    spare = np.zeros((RUN, width))
    rows[entries.row, entries.col - RUN * runs[entries.row]] = entries.data
    starts = [*runs.searchsorted(np.arange(count)), len(rows)]
    uppers = np.empty((count, RUN, width))
    carried = np.zeros((band, width))
    triangular = np.tri(band).T
    for upper, (start, stop) in zip(uppers, pairwise(starts), strict=True):
        stacked = np.concatenate([carried, rows[start:stop], spare[stop - start :]])
        packed = lapack.dgeqrf(stacked)[0]
        upper[:] = packed[:RUN]
        carried[:, :band] = packed[RUN:width, RUN:] * triangular
    return np.asfortranarray([uppers.diagonal(k, 1, 2).ravel()[:size] for k in range(band + 1)])
