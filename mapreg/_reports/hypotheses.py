"""What it means for a term to have no effect: contrasts of its coefficients that are all zero.

They leave out whatever the term shares with another, such as the common level of a category, which
the intercept has too. So the hypothesis is the same under any prior and any reference level.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import helmert, null_space

from mapreg._posterior.marginals import Marginals
from mapreg._reports.mixed import level_mask
from mapreg._terms.columns import Columns
from mapreg._typing import Array

MAX_COEFFICIENTS = 1000  # of a term that is tested
MAX_ENTRIES = 2**25  # its contrasts times all the coefficients


class Hypothesis(NamedTuple):
    label: str
    places: Array  # of the term's coefficients in theta
    contrasts: Array | None  # orthonormal rows over those; None if there are too many
    is_smooth: bool = False

    def weights(self, size: int) -> Any:
        """The contrasts, over all of theta."""
        assert self.contrasts is not None
        entries = sparse.coo_array(self.contrasts)
        shape = len(self.contrasts), size
        return sparse.csr_array((entries.data, (entries.row, self.places[entries.col])), shape)


class Structure:
    """How a model's terms overlap. Offsets and random effects take no part."""

    def __init__(self, part: Marginals, columns: Columns) -> None:
        self.part = part
        self.columns = columns
        layout = part.layout
        is_tested = layout.in_any_score(~(part.fixed | level_mask(part)))
        self.tested: list[int] = np.unique(columns.inputs[is_tested]).tolist()
        # By the numbers that they multiply, each term with its categories.
        self.by_numbers: dict[frozenset[str], dict[int, set[str]]] = defaultdict(dict)
        if layout.intercept:
            self.by_numbers[frozenset()][-1] = set()
        for j in self.tested if columns.formula else columns.levels.keys() & self.tested:
            term = columns.definition(j)
            self.by_numbers[frozenset(term.numbers)][j] = set(term.categories)
            if term.size:
                self.by_numbers[frozenset()][j] = set()
        self.margins = cache(self._margins)

    def _margins(self, j: int) -> set[tuple[int, ...]]:
        """Each set of its categories, by their places, that it shares with another term."""
        term = self.columns.definition(j)
        others = self.by_numbers[frozenset(() if term.size else term.numbers)]
        found = {
            tuple(k for k, name in enumerate(term.categories) if name in categories)
            for other, categories in others.items()
            if other != j and not (term.categories and set(term.categories) <= categories)
        }
        return found if term.categories or term.size else set()

    def outermost(self) -> list[int]:
        """The terms that no other contains."""
        if self.columns.formula is None:
            return self.tested
        terms = {j: self.columns.definition(j) for j in self.tested}
        marked = {j: {*t.categories, *((name,) for name in t.numbers)} for j, t in terms.items()}
        holders = defaultdict(set)
        for j in (j for j in terms if not terms[j].size):
            for variable in marked[j]:
                holders[variable].add(j)
        return [
            j
            for j, term in terms.items()
            if term.size or set.intersection(*(holders[each] for each in marked[j])) == {j}
        ]

    def hypotheses(self) -> Iterator[Hypothesis]:
        """Under a softmax a term is tested across the classes, and otherwise in each score."""
        layout = self.part.layout
        table = layout.table(np.arange(layout.size), -1)[:, layout.intercept :]
        for j in self.outermost():
            name = self.columns.name(j)
            is_smooth = bool(self.columns.formula and self.columns.definition(j).size)
            by_score = table[:, self.columns.coefficients([j])]
            width = by_score.shape[1]
            too_many = by_score.size > MAX_COEFFICIENTS or by_score.size * layout.size > MAX_ENTRIES
            contrasts = None if width > 1 and too_many else self._contrasts(j, width)
            if contrasts is not None and not len(contrasts):
                continue
            if layout.shift_invariant:
                across = None if contrasts is None else np.kron(helmert(len(table)), contrasts)
                yield Hypothesis(name, by_score.ravel(), across, is_smooth)
                continue
            for score, places in zip(layout.names or [""] * len(table), by_score, strict=True):
                if places[0] >= 0:
                    yield Hypothesis(
                        f"{score}: {name}" if score else name, places, contrasts, is_smooth
                    )

    def _contrasts(self, j: int, width: int) -> Array:
        if width == 1 and j not in self.columns.levels:
            return np.ones((1, 1))
        if (margins := self.margins(j)) == {()}:
            return np.asarray(helmert(width))
        n_categories = len(self.columns.definition(j).categories)
        cells = self.columns.levels.get(j, []) if n_categories > 1 else []
        indicators = [np.zeros((0, width))]
        for margin in margins:
            codes: dict[Any, int] = {}
            found = [codes.setdefault(tuple(cell[k] for k in margin), len(codes)) for cell in cells]
            indicators.append(np.eye(len(codes))[found].T)
        return np.asarray(null_space(np.vstack(indicators)).T) if margins else np.eye(width)

    def undetermined(self) -> Array:
        """The coefficients that the data determines only in sums with others.

        They are the levels of a term that keeps them all beside a margin, and any slope that is
        such a margin. Their own p-values would say more of the prior than of the data.
        """
        columns, layout = self.columns, self.part.layout
        has_reference = layout.in_any_score(self.part.fixed)
        found = np.zeros(columns.count, dtype=bool)
        found[columns.with_role("smooth")] = True
        for j in columns.levels:
            if self.margins(j) and not has_reference[columns.coefficients([j])].any():
                found[j] = True
                others = self.by_numbers[frozenset(columns.definition(j).numbers)]
                found[
                    [k for k, each in others.items() if k >= 0 and not each and j in self.tested]
                ] = True
        return np.flatnonzero(found[columns.inputs])
