"""Numeric columns, which enter the predictor as they are."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mapreg._terms.term import Entries, Table, Term
from mapreg._typing import Array


@dataclass(frozen=True)
class Numbers(Term):
    """A run of adjacent columns. However long it is, it is one term."""

    columns: range

    @property
    def width(self) -> int:
        return len(self.columns)

    @property
    def n_entries(self) -> int:
        return self.width

    @property
    def inputs(self) -> Array:
        return np.arange(self.columns.start, self.columns.stop)

    def coef_names(self, column_name: Callable[[int], str]) -> list[str]:
        return [column_name(column) for column in self.columns]

    def entries(self, table: Table) -> Entries:
        return Entries(np.arange(self.width)[None], table.numbers(self.columns))
