"""The terms of a model, and where each column of X has its coefficients."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mapreg._caching import cached_property
from mapreg._terms.terms import Category, Numbers, Term
from mapreg._typing import Array


@dataclass(frozen=True)
class Columns:
    """X has `count` columns, perhaps with `names`. `levels` holds the categories', by position."""

    count: int
    names: Array | None = None
    levels: dict[int, list[Any]] = field(default_factory=dict)

    @cached_property
    def terms(self) -> list[Term]:
        """In the order of their coefficients: each category, and the runs of numbers between."""
        terms: list[Term] = []
        start = 0
        for column in sorted(self.levels):
            terms += [Numbers(range(start, column)), self.category(column)]
            start = column + 1
        terms.append(Numbers(range(start, self.count)))
        return [term for term in terms if term.width]

    def category(self, column: int) -> Category:
        return Category(column, self.levels[column])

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
        if not self.levels:
            return np.asarray(columns)
        ends = (self.inputs.searchsorted(columns, side) for side in ("left", "right"))
        return np.concatenate([np.arange(*pair) for pair in zip(*ends, strict=True)])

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
        return self.coef_names if self.levels else self.names


def listing(names: Any) -> str:
    """The first few names, quoted."""
    names = [name.item() if isinstance(name, np.generic) else name for name in names]
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(map(repr, names[:8])) + more
