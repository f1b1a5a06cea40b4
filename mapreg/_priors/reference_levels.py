"""The coefficients that only repeat earlier ones, and that no prior would tell from them."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from mapreg._terms.columns import Columns
from mapreg._terms.references import reference_cells
from mapreg._typing import Array


class Freedom(NamedTuple):
    """What each coefficient's prior leaves free."""

    flat: Array
    known: Array  # as under `Fixed`
    degrees: Array  # of a polynomial across its term: 1 for a constant, 2 for a straight line


def reference_places(columns: Columns, intercept: bool, freedom: Freedom) -> Array:
    """The places of those that R's treatment coding drops, if their priors are flat.

    A level that a prior fixes is its category's reference.
    """
    flat, known, degrees = freedom
    spans = {j: columns.coefficients([j]) for j in [*columns.levels, *columns.with_role("smooth")]}
    # By the numbers that they multiply: the categories whose every function is free so far, and
    # those under other priors, which a term that contains them must not undo.
    free: dict[frozenset[str], set[tuple[str, ...]]] = defaultdict(set)
    shrunk: dict[frozenset[str], set[tuple[str, ...]]] = defaultdict(set)
    if intercept:
        free[frozenset()].add(())
    references = []
    straight = set()  # the numbers whose line a smooth holds already
    for j, span in spans.items():
        term = columns.definition(j)
        if term.size and flat[span].all():  # its columns sum to zero
            references.append(span[0])
        if term.size and (flat[span].all() or degrees[span].min() > 1):
            straight.add(term.numbers)
        if (term.numbers in straight and term.size) or (term.categories and degrees[span].all()):
            free[frozenset(term.numbers)].add(())
    first_levels = {name: levels[0] for name, levels in columns.crossed_levels.items()}
    for j in range(columns.count) if columns.formula else spans:
        term = columns.definition(j)
        span = spans[j] if j in spans else columns.coefficients([j])
        if term.role != "fixed" or (not term.categories and term.numbers in straight):
            references += [span[0]] * (term.role == "fixed" and not known[span[0]])
            continue
        cells = columns.levels.get(j, [()])
        firsts = dict(first_levels)
        if len(term.categories) == 1:
            firsts[term.group] = firsts.get(term.group, cells[0])
            if known[span].any():
                firsts[term.group] = cells[known[span].argmax()]
                first_levels |= {} if term.numbers else firsts
            cells = list(zip(cells))
        numbers = frozenset(term.numbers)
        if flat[span].any():
            inner = {each for each in shrunk[numbers] if set(each) <= set(term.categories)}
            dropped = span[reference_cells(term.categories, cells, free[numbers] | inner, firsts)]
            references += list(dropped[flat[dropped]])
        is_free = flat[span].any() and (flat | known)[span].all()
        (free if is_free else shrunk)[numbers].add(term.categories)
    return np.array(references, dtype=int)
