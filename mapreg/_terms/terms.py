"""The terms of a linear predictor. A term never sees y."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from mapreg._terms.splines import cubic_basis
from mapreg._typing import Array

MISSING = "missing"  # the label of the level None, which stands for any missing value


class Table(Protocol):
    """The rows of X, whatever holds them. Under a formula, it has a column for each term."""

    n_rows: int

    def numbers(self, columns: range) -> Any:
        """These numeric columns, as an array or a sparse matrix."""

    def codes(self, column: int) -> tuple[Array, list[Any]]:
        """Each row's place among the column's distinct values, and those values."""


class Unseen(NamedTuple):
    """The levels of one column that have no coefficient."""

    column: int
    levels: list[Any]
    places: Array  # for each row, its level's place among these, or -1
    loadings: Array  # for each row, what such a level's coefficient would multiply, or 0
    slope_on: str | None = None  # the column of X, if they are new to a random slope on it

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


@dataclass(frozen=True)
class Category(Term):
    """Each row has a 1 at its level, or a number if it is a `slope`; nothing if that level is new.

    A level of several categories is a tuple. The `pieces` of a name go around its parts.
    """

    column: int
    levels: list[Any]
    pieces: tuple[str, ...]
    slope: bool = False

    @property
    def width(self) -> int:
        return len(self.levels)

    @property
    def n_entries(self) -> int:
        return 1

    @property
    def inputs(self) -> Array:
        return np.full(self.width, self.column)

    def coef_names(self, column_name: Callable[[int], str]) -> list[str]:
        cells = self.levels if len(self.pieces) > 2 else zip(self.levels)
        return level_names(self.pieces, cells)

    def entries(self, table: Table) -> Entries:
        codes, values = table.codes(self.column)
        place_of = {level: place for place, level in enumerate(self.levels)}
        places = np.array([place_of.get(value, -1) for value in values], dtype=np.int32)[codes]
        is_new = places < 0
        column = range(self.column, self.column + 1)
        numbers = table.numbers(column) if self.slope else np.ones((1, 1))
        if not is_new.any():
            return Entries(places[:, None], numbers)
        new_codes, among_new = np.unique(codes[is_new], return_inverse=True)
        by_row = np.full(len(codes), -1)
        by_row[is_new] = among_new
        levels = [values[code] for code in new_codes]
        unseen = Unseen(self.column, levels, by_row, is_new * numbers[:, 0])
        return Entries(places.clip(0)[:, None], ~is_new[:, None] * numbers, unseen)

    def new_level(self, coef: Array, from_prior: Array | None) -> Array:
        """A new level's mean and variance, as two rows with an entry for each row of `coef`.

        They are its prior's if that gives any, or else those of the known levels' `coef`.
        """
        if from_prior is not None:
            return from_prior.T
        return np.array([coef.mean(axis=1), coef.var(axis=1)])


@dataclass(frozen=True)
class Smooth(Term):
    """A cubic spline in one number, with `size` coefficients and knots across a `span`.

    Each function is less its `centre`, so the training rows' mean is the intercept's, as in mgcv.
    """

    column: int
    size: int
    span: tuple[float, ...]
    centre: tuple[float, ...]

    @property
    def width(self) -> int:
        return self.size

    @property
    def n_entries(self) -> int:
        return self.size

    @property
    def inputs(self) -> Array:
        return np.full(self.size, self.column)

    def coef_names(self, column_name: Callable[[int], str]) -> list[str]:
        return [f"{column_name(self.column)}[{k}]" for k in range(self.size)]

    def entries(self, table: Table) -> Entries:
        x = table.numbers(range(self.column, self.column + 1))[:, 0]
        basis = cubic_basis(x, self.size, *self.span)
        basis -= self.centre
        return Entries(np.arange(self.size)[None], basis)


def level_names(pieces: Sequence[str], cells: Iterable[tuple[Any, ...]]) -> list[str]:
    """For each cell, the pieces with one of its levels in brackets between each two."""
    template = "[%s]".join(piece.replace("%", "%%") for piece in pieces)
    return [template % tuple(map(label, cell)) for cell in cells]


def label(level: Any) -> str:
    """A code is written alike whether it is held as an integer or a float."""
    if level is None:
        return MISSING
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)
