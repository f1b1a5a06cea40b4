"""Rows with their fixed columns and their levels, of which only sums are ever asked."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from scipy import sparse

from mapreg._caching import cached_property
from mapreg._likelihoods import Family, Response
from mapreg._objective.blocks import Blocks
from mapreg._terms.layout import Layout
from mapreg._typing import Array

Sums: TypeAlias = tuple[Any, ...]
FILLED = 1 / 8  # the share of its entries from which the fixed columns are held as an array


class Effect(NamedTuple):
    """One grouping column's levels."""

    columns: Array  # of the encoded X
    mean: Array  # of each level's prior
    unit: Array  # each level's prior deviation at a scale of one
    scores: Array  # those that it enters, each with coefficients of its own

    @property
    def size(self) -> int:
        return len(self.columns) * len(self.scores)


class GroupedRows(NamedTuple):
    """Some rows. A term is one effect in one score, and each row has one level of it."""

    fixed: Any  # [1, X - shift] for the other columns, dense or sparse
    places: Array  # by term and row: where v has the row's level
    loadings: Array  # by term and row: its effect at a scale and a v of one
    offsets: Array  # by score and row: the sum of its levels' means
    response: Response
    positions: Array  # among the rows that were given

    def take(self, rows: Array | slice, first_level: int = 0) -> Self:
        return type(self)(
            self.fixed[rows],
            self.places[:, rows] - first_level,
            self.loadings[:, rows],
            self.offsets[:, rows],
            self.response[rows],
            self.positions[rows],
        )

    def transpose_times(self, layout: Layout, values: Array) -> Array:
        """The gradient in theta, from one in each of the layout's scores."""
        return layout.flat(np.asarray(self.fixed.T @ values.T).T)

    def level_sums(self, layout: Layout, members: Callable[[int], Any]) -> Array:
        """members(k) @ the columns of score k, for each score, side by side as in theta."""
        parts = [members(k) @ columns for k, columns in enumerate(self._columns(layout))]
        return np.hstack([part.toarray() if sparse.issparse(part) else part for part in parts])

    def gram(self, layout: Layout, entries: Array) -> Array:
        """The Hessian in theta, from one in the scores that is shaped (n_scores, n_scores, n)."""
        columns = self._columns(layout)
        blocks: list[list[Any]] = [[None] * len(columns) for _ in columns]
        for k, other in zip(*np.triu_indices(len(columns)), strict=True):
            block = columns[k].T @ (columns[other] * entries[k, other][:, None])
            blocks[k][other] = block.toarray() if sparse.issparse(block) else block
            blocks[other][k] = blocks[k][other].T
        return np.block(blocks)

    def _columns(self, layout: Layout) -> list[Any]:
        assert layout.present is not None
        return [
            self.fixed if row.all() else self.fixed[:, row.nonzero()[0]] for row in layout.present
        ]


@dataclass(frozen=True)
class Design:
    """How the columns of X divide into fixed ones and effects, the largest of which comes first.

    v holds the effects in turn, and within each, a level's scores are side by side.
    """

    likelihood: Family
    effects: list[Effect]
    fixed: Array  # the other columns of X
    shift: Array  # of those

    @cached_property
    def terms(self) -> list[tuple[int, int]]:
        """The effect and the score of each."""
        return [(e, int(k)) for e, effect in enumerate(self.effects) for k in effect.scores]

    @cached_property
    def starts(self) -> Array:
        """Where each effect begins in v, and where the last ends."""
        return np.cumsum([0, *(effect.size for effect in self.effects)])

    def rows(self, X: Any, y: Array, weights: Array | None) -> GroupedRows:
        """Those that have weight. A row whose level has a prior of its own has no loading."""
        X = sparse.csr_array(X)
        response = self.likelihood.bind(y, weights)
        places, loadings = [], []
        offsets = np.zeros((self.likelihood.n_scores, len(y)))
        for effect, start in zip(self.effects, self.starts, strict=False):
            dummies = X[:, effect.columns]
            codes = (dummies @ np.arange(len(effect.columns))).astype(np.intp)
            n_scores = len(effect.scores)
            places += [start + codes * n_scores + j for j in range(n_scores)]
            loadings += [dummies @ effect.unit] * n_scores
            offsets[effect.scores] += dummies @ effect.mean
        fixed = self._centred(X[:, self.fixed])
        rows = GroupedRows(
            fixed, np.array(places), np.array(loadings), offsets, response, np.arange(len(y))
        )
        return rows if weights is None or weights.all() else rows.take(weights.nonzero()[0])

    def _centred(self, X: Any) -> Any:
        ones = np.ones((X.shape[0], 1))
        if X.nnz >= FILLED * X.shape[0] * X.shape[1]:
            return np.hstack([ones, X.toarray() - self.shift])
        shifts = sparse.csr_array(ones) @ sparse.csr_array(self.shift[None])
        return sparse.csr_array(sparse.hstack([sparse.csr_array(ones), X - shifts]))


class Panel(NamedTuple):
    """All the rows of some levels: in memory, or in blocks that are read afresh on each pass."""

    design: Design
    n_levels: int  # of the first effect
    source: list[GroupedRows] | Blocks

    @property
    def size(self) -> int:
        """The length of its v."""
        first, *others = self.design.effects
        return self.n_levels * len(first.scores) + sum(effect.size for effect in others)

    @property
    def in_memory(self) -> list[GroupedRows]:
        assert isinstance(self.source, list)
        return self.source

    def sum(self, work: Callable[[GroupedRows], Sums], merge: Callable[..., Any] = add) -> Sums:
        """One pass over the rows, which merges each part of the results."""
        merged = partial(_each, merge)
        if isinstance(self.source, list):
            return reduce(merged, map(work, self.source))
        return self.source.reduce(partial(_on_block, self.design, work), merged)

    def split(self, n_rows: int) -> list["Panel"]:
        """Panels of about this many rows each, for a design with one term."""
        if not isinstance(self.source, list):
            return [self]
        (rows,) = self.source
        order = np.argsort(rows.places[0], kind="stable")
        levels = rows.places[0, order]
        edges = np.unique([0, *levels[n_rows::n_rows], self.n_levels])
        ends = levels.searchsorted(edges)
        panels = []
        for first, last, start, stop in zip(edges, edges[1:], ends, ends[1:], strict=False):
            runs = np.array_split(order[start:stop], (stop - start) // (2 * n_rows) + 1)
            panels.append(Panel(self.design, last - first, [rows.take(run, first) for run in runs]))
        return panels


def _each(merge: Callable[..., Any], one: Sums, other: Sums) -> Sums:
    return tuple(map(merge, one, other))


def _on_block(design: Design, work: Callable[[GroupedRows], Sums], *block: Any) -> Sums:
    return work(design.rows(*block))
