"""Where each column of X has its coefficients: one, or one for each level of a category."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mapreg._caching import cached_property
from mapreg._typing import Array

MISSING = "missing"  # the label of the level None, which stands for any missing value


@dataclass(frozen=True)
class Columns:
    """X has `count` columns, perhaps with `names`. `levels` holds the categories', by position."""

    count: int
    names: Array | None = None
    levels: dict[int, list[Any]] = field(default_factory=dict)

    @property
    def width(self) -> int:
        """The number of coefficients."""
        return self.count + sum(len(levels) - 1 for levels in self.levels.values())

    @cached_property
    def inputs(self) -> Array:
        """The column of each coefficient."""
        sizes = np.ones(self.count, dtype=int)
        sizes[list(self.levels)] = [len(levels) for levels in self.levels.values()]
        return np.repeat(np.arange(self.count), sizes)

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
        names: list[str] = []
        for column in range(self.count):
            name = self.name(column)
            names += [f"{name}[{label(level)}]" for level in self.levels.get(column, ())] or [name]
        return np.array(names, dtype=object)

    def places_of(self, earlier: "Columns") -> Array:
        """Where the coefficients of columns with fewer levels are among these."""
        places = {name: place for place, name in enumerate(self.coef_names)}
        return np.array([places[name] for name in earlier.coef_names])

    @property
    def known_names(self) -> Array | None:
        """The coefficients' names, or None if X has neither column names nor categories."""
        return self.coef_names if self.levels else self.names


def label(level: Any) -> str:
    """A code is written alike whether it is held as an integer or a float."""
    if level is None:
        return MISSING
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)


def listing(names: Any) -> str:
    """The first few names, quoted."""
    names = [name.item() if isinstance(name, np.generic) else name for name in names]
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(map(repr, names[:8])) + more
