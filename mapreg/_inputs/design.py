"""Set the terms' columns side by side, in a sparse matrix with a column for each coefficient."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from mapreg._inputs.arrays import matrix
from mapreg._inputs.factors import Factor, factor_of
from mapreg._inputs.frames import as_frame, frame_values, is_frame
from mapreg._inputs.model_frame import ModelFrame
from mapreg._matrix.coded import with_codes
from mapreg._terms.columns import Columns
from mapreg._terms.expressions import columns_in
from mapreg._terms.formula.definitions import Formula
from mapreg._terms.terms import Entries, Table, Unseen
from mapreg._typing import Array


class InputTable:
    """X as terms read it. Its numeric columns are checked together, so an error names them all."""

    def __init__(self, X: Any, columns: Columns, factors: dict[int, Factor]) -> None:
        self.X = X
        self.n_rows = X.shape[0]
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
    """The design, and the levels that it lacks. Any `factors` of X's columns are used up."""
    X = as_frame(X) if is_frame(X) else X
    if not X.shape[0]:
        raise ValueError("X has no rows.")
    if columns.formula:
        frame = ModelFrame.of(X, columns.formula)
        design, unseen = design_of(frame, columns)
        return design, [*unseen, *_new_to_slopes(frame, columns.formula)]
    table = InputTable(X, columns, factors or {})
    if len(table.numeric) and sparse.issparse(table.values):
        return _sparse_design(table, columns, table.n_rows)
    return design_of(table, columns)


def design_of(table: Table, columns: Columns) -> tuple[Any, list[Unseen]]:
    """Its memory is an index and a value for each row of a term, however many levels that has."""
    n_rows = table.n_rows
    _require_room(n_rows, columns)
    if not columns.levels:
        parts = [term.entries(table).values for term in columns.terms]
        return parts[0] if len(parts) == 1 else np.hstack([np.empty((n_rows, 0)), *parts]), []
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


def _new_to_slopes(frame: ModelFrame, formula: Formula) -> Iterator[Unseen]:
    """The new levels of a category that has a random slope, and no term of its own to find them."""
    slopes = {
        n: j for j, term in enumerate(formula.terms) for n in columns_in(term.steps, "indicator")
    }
    for name in slopes.keys() - {name for term in formula.terms for name in term.categories}:
        factor = frame.inputs.factor(name)
        is_new = [value not in formula.levels[name] for value in factor.values] & (
            factor.counts > 0
        )
        if is_new.any():
            places = np.where(is_new, is_new.cumsum() - 1, -1)[factor.codes]
            levels = [factor.values[code] for code in np.flatnonzero(is_new)]
            yield Unseen(slopes[name], levels, places, np.zeros(len(places)), name)


def _require_room(n_rows: int, columns: Columns) -> None:
    """Refuse a formula whose design cannot be held. Reserving it touches no page."""
    n_entries = sum(term.n_entries for term in columns.terms) if columns.formula else 0
    try:
        np.empty((2, n_rows, n_entries))
    except MemoryError:
        raise ValueError(
            f"The formula gives {n_entries:,} numbers for each of {n_rows:,} rows, which needs "
            f"about {16e-9 * n_rows * n_entries:,.1f} GB, which this process cannot have. "
            "Use fewer terms, or give the rows to partial_fit in chunks."
        ) from None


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
