"""The terms of a model, and where each column of X has its coefficients."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from mapreg._caching import cached_property
from mapreg._terms.formula.definitions import Definition, Formula
from mapreg._terms.terms import Category, Numbers, Smooth, Term
from mapreg._typing import Array


@dataclass(frozen=True)
class Columns:
    """X has `count` columns, perhaps with `names`. `levels` holds the categories', by position.

    Under a `formula` the columns are its terms, as in R's model frame, and their names its labels.
    """

    count: int
    names: Array | None = None
    levels: dict[int, list[Any]] = field(default_factory=dict)
    formula: Formula | None = None

    @classmethod
    def of(cls, formula: Formula, levels: dict[int, list[Any]]) -> Self:
        names = np.array([term.name for term in formula.terms], dtype=object)
        return cls(len(names), names, levels, formula)

    @property
    def encodes(self) -> bool:
        """Whether the design is made from X, and is not X itself."""
        return bool(self.levels) or self.formula is not None

    def definition(self, column: int) -> Definition:
        if self.formula:
            return self.formula.terms[column]
        name = self.name(column)
        if column in self.levels:
            return Definition(pieces=(name, ""), categories=(name,))
        return Definition(pieces=(name,), numbers=(name,))

    @property
    def crossed_levels(self) -> dict[str, list[Any]]:
        """By name, those of each category that is crossed with another, or has a random slope."""
        return self.formula.levels if self.formula else {}

    def grouping(self, column: int) -> int:
        """The first column that has the same categories as this one."""
        if self.formula is None:
            return column
        categories = self.definition(column).categories
        return min(j for j in self.levels if self.definition(j).categories == categories)

    def with_role(self, *roles: str) -> list[int]:
        """A formula's "offset", "smooth" or "random" terms."""
        terms = self.formula.terms if self.formula else []
        return [j for j, term in enumerate(terms) if term.role in roles]

    @cached_property
    def terms(self) -> list[Term]:
        """In the order of their coefficients: categories, smooths, and runs of numbers between."""
        terms: list[Term] = []
        start = 0
        for column in sorted([*self.levels, *self.with_role("smooth")]):
            terms += [Numbers(range(start, column)), self._several(column)]
            start = column + 1
        terms.append(Numbers(range(start, self.count)))
        return [term for term in terms if term.width]

    def _several(self, column: int) -> Term:
        if column in self.levels:
            return self.category(column)
        definition = self.definition(column)
        return Smooth(column, definition.size, definition.span, definition.centre)

    def category(self, column: int) -> Category:
        definition = self.definition(column)
        return Category(column, self.levels[column], definition.pieces, bool(definition.steps))

    @cached_property
    def width(self) -> int:
        """The number of coefficients."""
        return sum(term.width for term in self.terms)

    @cached_property
    def inputs(self) -> Array:
        """The column of each coefficient."""
        return np.concatenate([np.arange(0), *(term.inputs for term in self.terms)])

    def coefficients(self, columns: Any) -> Array:
        """The places of these columns' coefficients, in the same order."""
        if self.width == self.count:
            return np.asarray(columns, dtype=int)
        ends = (self.inputs.searchsorted(columns, side) for side in ("left", "right"))
        return np.concatenate([np.arange(0), *map(np.arange, *ends)])

    def name(self, column: int) -> str:
        return f"x{column}" if self.names is None else str(self.names[column])

    @cached_property
    def coef_names(self) -> Array:
        names = [name for term in self.terms for name in term.coef_names(self.name)]
        return np.array(names, dtype=object)

    def places_of(self, earlier: "Columns") -> Array:
        """Where the coefficients of columns with fewer levels are among these."""
        places = {name: place for place, name in enumerate(self.coef_names)}
        return np.array([places[name] for name in earlier.coef_names])

    @property
    def known_names(self) -> Array | None:
        """The coefficients' names, or None if X has neither column names nor categories."""
        return self.coef_names if self.encodes else self.names


def listing(names: Any) -> str:
    """The first few names, quoted."""
    names = [name.item() if isinstance(name, np.generic) else name for name in names]
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(map(repr, names[:8])) + more
