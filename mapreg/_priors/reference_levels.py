"""The coefficients that only repeat earlier ones, and that no prior would tell from them."""

from collections import defaultdict

import numpy as np

from mapreg._terms.columns import Columns
from mapreg._terms.references import reference_cells
from mapreg._typing import Array


def reference_places(columns: Columns, intercept: bool, flat: Array, degrees: Array) -> Array:
    """The places of the references, given each coefficient's prior.

    That may be `flat`, or leave free a polynomial across its term, with so many `degrees` of
    freedom: a constant, and for a smooth a straight line too.
    """
    several = sorted([*columns.levels, *columns.with_role("smooth")])
    spans = {j: columns.coefficients([j]) for j in several}
    # By the numbers that they multiply, the categories whose every function is free so far.
    free: dict[frozenset[str], set[tuple[str, ...]]] = defaultdict(set)
    if intercept:
        free[frozenset()].add(())
    references = []
    for j, span in spans.items():
        term = columns.definition(j)
        is_flat = flat[span].all()
        if term.size and is_flat and free[frozenset()]:
            references.append(span[0])
        elif term.size and not (is_flat or intercept) and degrees[span].all() and free[frozenset()]:
            raise ValueError(
                f"Without an intercept, nothing tells the level of {term.name} from that of an "
                "earlier term. Keep the intercept."
            )
        if term.size and (is_flat or degrees[span].min() > 1):
            free[frozenset(term.numbers)].add(())
        if (term.size and is_flat) or (degrees[span].all() and not is_flat):
            free[frozenset(() if term.size else term.numbers)].add(())
    first_levels = (
        {name: each[0] for name, each in columns.formula.levels.items()} if columns.formula else {}
    )
    for j in range(columns.count) if columns.formula else several:
        term = columns.definition(j)
        span = spans[j] if j in spans else columns.coefficients([j])
        if term.size or not flat[span].all():
            continue
        levels = columns.levels.get(j, [()])
        cells = levels if len(term.categories) != 1 else list(zip(levels))
        earlier = free[frozenset(term.numbers)]
        references += list(span[reference_cells(term.categories, cells, earlier, first_levels)])
        earlier.add(term.categories)
    return np.array(references, dtype=int)
