"""Rows with their fixed columns and their levels, of which only sums are ever asked."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from operator import add
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from mapreg._caching import cached_property
from mapreg._likelihoods import Family, Response
from mapreg._linalg.level_basis import LevelBasis, factor_from
from mapreg._objective.blocks import Blocks
from mapreg._terms.layout import Layout
from mapreg._typing import Array

Sums: TypeAlias = tuple[Any, ...]
FILLED = 1 / 8  # the share of its entries from which the fixed columns are held as an array


class Effect(NamedTuple):
    """One grouping's levels. Its arrays have a row for each of a level's effects."""

    columns: Array  # of the encoded X
    mean: Array  # of each level's prior
    unit: Array  # each level's prior deviation at a scale of one
    scores: Array  # those that it enters, each with coefficients of its own
    bases: list[LevelBasis]  # for each run of effects that are correlated

    @property
    def width(self) -> int:
        """The length of one level's v."""
        return len(self.columns) * len(self.scores)

    @property
    def size(self) -> int:
        return self.columns.size * len(self.scores)

    @property
    def whitening(self) -> Array:
        return np.asarray(block_diag(*(basis.whitening for basis in self.bases)))

    @property
    def entries(self) -> tuple[Array, ...]:
        """The row and the column of each scale in F."""
        return np.nonzero(block_diag(*(np.tri(len(basis.whitening)) for basis in self.bases)))

    def read(self, X: Any) -> tuple[Array, Array]:
        """Each row's level, and by effect the value that its coefficient multiplies."""
        part = X[:, self.columns.ravel()]
        rows = np.repeat(np.arange(X.shape[0]), np.diff(part.indptr))
        effects, levels = np.divmod(part.indices, self.columns.shape[1])
        codes = np.zeros(X.shape[0], dtype=np.intp)
        codes[rows] = levels
        values = np.zeros((len(self.columns), X.shape[0]))
        values[effects, rows] = part.data
        return codes, values


class Link(NamedTuple):
    """scores[score] += scales[scale] * loadings[loading] * v[places[term]]."""

    scale: int
    loading: int
    term: int
    score: int


class GroupedRows(NamedTuple):
    """Some rows, each with one level of each grouping. A term is one entry of a level's v."""

    fixed: Any  # [1, X - shift] for the other columns, dense or sparse
    places: Array  # by term and row: where v has the row's level
    loadings: Array  # by effect and row: what it multiplies, in its `LevelBasis`
    offsets: Array  # by score and row: the sum of its levels' means
    response: Response
    positions: Array  # among the rows that were given

    def take(self, rows: Array | slice, first_place: int = 0) -> Self:
        return type(self)(
            self.fixed[rows],
            self.places[:, rows] - first_place,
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
        parts = [members(k) @ columns for k, columns in enumerate(self.columns(layout))]
        return np.hstack([part.toarray() if sparse.issparse(part) else part for part in parts])

    def gram(self, layout: Layout, entries: Array) -> Array:
        """The Hessian in theta, from one in the scores that is shaped (n_scores, n_scores, n)."""
        columns = self.columns(layout)
        blocks: list[list[Any]] = [[None] * len(columns) for _ in columns]
        for k, other in zip(*np.triu_indices(len(columns)), strict=True):
            block = columns[k].T @ (columns[other] * entries[k, other][:, None])
            blocks[k][other] = block.toarray() if sparse.issparse(block) else block
            blocks[other][k] = blocks[k][other].T
        return np.block(blocks)

    def columns(self, layout: Layout) -> list[Any]:
        """Those of each of the layout's scores."""
        assert layout.present is not None
        return [
            self.fixed if row.all() else self.fixed[:, row.nonzero()[0]] for row in layout.present
        ]


@dataclass(frozen=True)
class Design:
    """How the columns of X divide into fixed ones and effects, the largest of which comes first.

    v holds the groupings in turn. Within each, a level's effects and scores are side by side.
    """

    likelihood: Family
    effects: list[Effect]
    fixed: Array  # the other columns of X
    shift: Array  # of those

    @cached_property
    def scores(self) -> list[int]:
        """The score of each term."""
        return [int(k) for effect in self.effects for _ in effect.columns for k in effect.scores]

    @cached_property
    def links(self) -> list[Link]:
        links: list[Link] = []
        scale = loading = term = 0
        for effect in self.effects:
            for row, column in zip(*effect.entries, strict=True):
                first = term + column * len(effect.scores)
                links += [
                    Link(scale, loading + row, first + j, k) for j, k in enumerate(effect.scores)
                ]
                scale += 1
            loading += len(effect.columns)
            term += effect.width
        return links

    @cached_property
    def spans(self) -> list[slice]:
        """The scales of each basis in turn."""
        sizes = [len(basis.whitening) for effect in self.effects for basis in effect.bases]
        edges = np.cumsum([0, *(size * (size + 1) // 2 for size in sizes)]).tolist()
        return [slice(*pair) for pair in pairwise(edges)]

    @cached_property
    def is_diagonal(self) -> Array:
        """Which scales are on the diagonal of their F."""
        return np.concatenate([np.equal(*effect.entries) for effect in self.effects])

    @cached_property
    def is_alone(self) -> Array:
        """Which scales are those of an effect that is correlated with no other."""
        sizes = np.array([span.stop - span.start for span in self.spans])
        return np.repeat(sizes == 1, sizes)

    def factors(self, scales: Array) -> list[Array]:
        """Each grouping's F."""
        blocks = iter(factor_from(scales[span]) for span in self.spans)
        return [block_diag(*(next(blocks) for _ in effect.bases)) for effect in self.effects]

    def ratios(self, before: Array, after: Array, n_levels: int) -> Array:
        """For each entry of v, how many times as large its scale has become, if it `is_alone`.

        The first grouping has `n_levels`.
        """
        by_term = np.ones(len(self.scores))
        for scale, _, term, _ in self.links:
            by_term[term] = after[scale] / before[scale] if self.is_alone[scale] else 1
        return self.repeated(by_term, n_levels)

    def repeated(self, by_term: Array, n_levels: int) -> Array:
        """A value for each term, laid over v."""
        parts = np.split(
            by_term, np.cumsum([effect.width for effect in self.effects[:-1]], dtype=int)
        )
        counts = [n_levels, *(effect.columns.shape[1] for effect in self.effects[1:])]
        return np.concatenate([*map(np.tile, parts, counts)])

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
            codes, values = effect.read(X)
            places += [start + codes * effect.width + j for j in range(effect.width)]
            seen = block_diag(*(basis.seen for basis in effect.bases))
            loadings += list(seen.T @ (values * effect.unit[:, codes]))
            offsets[effect.scores] += (values * effect.mean[:, codes]).sum(axis=0)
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
    run_length: int = sys.maxsize  # the most rows of a block that are worked on at once

    @property
    def size(self) -> int:
        """The length of its v."""
        first, *others = self.design.effects
        return self.n_levels * first.width + sum(effect.size for effect in others)

    @property
    def in_memory(self) -> list[GroupedRows]:
        assert isinstance(self.source, list)
        return self.source

    def sum(self, work: Callable[[GroupedRows], Sums], merge: Callable[..., Any] = add) -> Sums:
        """One pass over the rows, which merges each part of the results."""
        merged = partial(_each, merge)
        if isinstance(self.source, list):
            return reduce(merged, map(work, self.source))
        return self.source.reduce(
            partial(_on_block, self.design, self.run_length, work, merged), merged
        )

    def in_runs(self, n_rows: int) -> Self:
        """With about this many rows worked on at once."""
        if not isinstance(self.source, list):
            return self._replace(run_length=n_rows)
        return self._replace(source=[run for rows in self.source for run in _runs(rows, n_rows)])

    def split(self, n_rows: int) -> list["Panel"]:
        """Panels of about this many rows each, for a design with one grouping."""
        if not isinstance(self.source, list):
            return [self.in_runs(16 * n_rows)]
        (rows,) = self.source
        width = self.design.effects[0].width
        order = np.argsort(rows.places[0], kind="stable")
        levels = rows.places[0, order] // width
        edges = np.unique([0, *levels[n_rows::n_rows], self.n_levels])
        ends = levels.searchsorted(edges)
        panels = []
        for first, last, start, stop in zip(edges, edges[1:], ends, ends[1:], strict=False):
            runs = _runs(rows.take(order[start:stop], first * width), 2 * n_rows)
            panels.append(Panel(self.design, last - first, runs))
        return panels


def _runs(rows: GroupedRows, n_rows: int) -> list[GroupedRows]:
    count = len(rows.response) // n_rows + 1
    edges = np.linspace(0, len(rows.response), count + 1).astype(int)
    return [rows.take(slice(*pair)) for pair in pairwise(edges)] if count > 1 else [rows]


def _each(merge: Callable[..., Any], one: Sums, other: Sums) -> Sums:
    return tuple(map(merge, one, other))


def _on_block(
    design: Design, n_rows: int, work: Callable[[GroupedRows], Sums], merge: Any, *block: Any
) -> Sums:
    return reduce(merge, map(work, _runs(design.rows(*block), n_rows)))
