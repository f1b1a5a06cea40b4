"""What every term of a linear predictor offers. A term never sees y."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from mapreg._typing import Array


class Table(Protocol):
    """The rows of X, whatever holds them."""

    def numbers(self, columns: range) -> Any:
        """These numeric columns, as an array or a sparse matrix."""

    def codes(self, column: int) -> tuple[Array, list[Any]]:
        """Each row's place among the column's distinct values, and those values."""


class Unseen(NamedTuple):
    """The levels of one column that have no coefficient."""

    column: int
    levels: list[Any]
    places: Array  # for each row, its level's place among these, or -1

    @property
    def rows(self) -> Array:
        return np.asarray(self.places >= 0)


class Entries(NamedTuple):
    """A term's columns of the design: row i has `values[i, k]` in the column `places[i, k]`.

    Places count from the term's first coefficient. Either array may have one row for all.
    """

    places: Array
    values: Any  # a sparse matrix if X is one, and then `places` has one row
    unseen: Unseen | None = None


class Term(ABC):
    """Adjacent coefficients, and how their columns are made from those of X."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of coefficients."""

    @property
    @abstractmethod
    def n_entries(self) -> int:
        """The number of its columns in which one row can be non-zero."""

    @property
    @abstractmethod
    def inputs(self) -> Array:
        """The column of X that each coefficient belongs to."""

    @abstractmethod
    def coef_names(self, column_name: Callable[[int], str]) -> list[str]:
        """The name of each coefficient."""

    @abstractmethod
    def entries(self, table: Table) -> Entries:
        """Its columns for these rows."""
