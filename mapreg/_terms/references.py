"""The levels and combinations that a flat prior must hold at zero, as R's treatment coding does.

A term's coefficients, one for each cell, repeat every margin that it shares with an earlier term.
The fewest cells that remove the repeats are its references. They are the cells with a first level
where those will do, and otherwise the last ones, which R would report as aliased.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

PRIME = 2**31 - 1  # the modulus of an exact elimination


def reference_cells(
    categories: Sequence[str],
    cells: Sequence[tuple[Any, ...]],
    earlier: Iterable[Sequence[str]],
    first_levels: Mapping[str, Any],
) -> list[int]:
    """The places of the references among a term's `cells`, which have a level of each category.

    `earlier` has the categories of each term before it that multiplies the same numbers.
    """
    shared = {frozenset(k for k, name in enumerate(categories) if name in each) for each in earlier}
    margins = [sorted(each) for each in shared if not any(each < other for other in shared)]
    if not margins or len(categories) in map(len, margins):
        return list(range(len(cells))) if margins else []
    every = frozenset(range(len(categories)))
    contrasted = [k for k in every if every - {k} in shared]
    firsts = [(k, first_levels[categories[k]]) for k in contrasted]
    if margins == [[]]:
        first = tuple(level for _, level in firsts)
        return [cells.index(first) if first in cells else 0 if firsts else len(cells) - 1]
    is_first = [any(cell[k] == level for k, level in firsts) for cell in cells]
    order = sorted(range(len(cells)), key=lambda place: (not is_first[place], -place))
    columns: dict[tuple[int, tuple[Any, ...]], int] = {}
    pivots: dict[int, dict[int, int]] = {}
    references = []
    for place in order:
        keys = ((m, tuple(cells[place][k] for k in margin)) for m, margin in enumerate(margins))
        row = {columns.setdefault(key, len(columns)): 1 for key in keys}
        if _is_independent(row, pivots):
            references.append(place)
    return sorted(references)


def _is_independent(row: dict[int, int], pivots: dict[int, dict[int, int]]) -> bool:
    """Eliminate the earlier rows from a sparse one, which joins them if anything is left."""
    while row and (last := max(row)) in pivots:
        factor = row[last]
        for column, entry in pivots[last].items():
            row[column] = (row.get(column, 0) - factor * entry) % PRIME
            if not row[column]:
                del row[column]
    if row:
        inverse = pow(row[last], -1, PRIME)
        pivots[last] = {column: entry * inverse % PRIME for column, entry in row.items()}
    return bool(row)
