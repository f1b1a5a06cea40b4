"""Set the terms' columns side by side, in a sparse matrix with a column for each coefficient."""

from typing import Any

import numpy as np
from scipy import sparse

from mapreg._inputs.arrays import matrix
from mapreg._inputs.factors import Factor, factor_of
from mapreg._inputs.frames import as_frame, frame_values, is_frame
from mapreg._matrix.coded import with_codes
from mapreg._terms.columns import Columns
from mapreg._terms.terms import Entries, Unseen
from mapreg._typing import Array


class InputTable:
    """X as terms read it. Its numeric columns are checked together, so an error names them all."""

    def __init__(self, X: Any, columns: Columns, factors: dict[int, Factor]) -> None:
        self.X = X
        self.factors = factors
        self.numeric = np.delete(np.arange(columns.count), list(columns.levels))
        if len(self.numeric):
            chosen = X[:, self.numeric.tolist()]
            self.values = matrix(frame_values(chosen) if is_frame(X) else chosen)

    def numbers(self, columns: range) -> Any:
        start = self.numeric.searchsorted(columns.start)
        return self.values[:, start : start + len(columns)]

    def codes(self, column: int) -> tuple[Array, list[Any]]:
        factor = self.factors.pop(column, None) or factor_of(self.X, column)
        return factor.codes, factor.values


def encoded(
    X: Any, columns: Columns, factors: dict[int, Factor] | None = None
) -> tuple[Any, list[Unseen]]:
    """The design, and the levels that it lacks. Any `factors` of X's columns are used up.

    Its memory is an index and a value for each cell of X, however many levels there are.
    """
    X = as_frame(X) if is_frame(X) else X
    n_rows = X.shape[0]
    if not n_rows:
        raise ValueError("X has no rows.")
    table = InputTable(X, columns, factors or {})
    if len(table.numeric) and sparse.issparse(table.values):
        return _sparse_design(table, columns, n_rows)
    n_entries = sum(term.n_entries for term in columns.terms)
    places = np.empty((n_rows, n_entries), np.int32 if n_rows * n_entries < 2**31 else np.int64)
    values = np.empty(places.shape)
    unseen = []
    first_slot = first_place = 0
    for term in columns.terms:
        entries = term.entries(table)
        slots = slice(first_slot, first_slot + term.n_entries)
        places[:, slots] = first_place + entries.places
        values[:, slots] = entries.values
        unseen += [entries.unseen] if entries.unseen else []
        first_slot += term.n_entries
        first_place += term.width
    return with_codes(places, values, columns.width), unseen


def _sparse_design(table: InputTable, columns: Columns, n_rows: int) -> tuple[Any, list[Unseen]]:
    by_term = [term.entries(table) for term in columns.terms]
    pairs = zip(by_term, columns.terms, strict=True)
    design = sparse.hstack([_block(entries, n_rows, term.width) for entries, term in pairs], "csr")
    design.sum_duplicates()
    design.eliminate_zeros()
    return design, [entries.unseen for entries in by_term if entries.unseen]


def _block(entries: Entries, n_rows: int, width: int) -> Any:
    if sparse.issparse(entries.values):
        return sparse.csr_array(entries.values, dtype=float)
    shape = n_rows, entries.places.shape[1]
    values = np.broadcast_to(entries.values, shape).astype(float)
    return sparse.csr_array(with_codes(np.broadcast_to(entries.places, shape), values, width))
