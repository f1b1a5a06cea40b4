"""What one pass over blocks of rows finds, and how two blocks' findings merge."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from mapreg._matrix import design_matrix
from mapreg._objective.blocks import Blocks, Search, Summary
from mapreg._objective.moments import Moments
from mapreg._objective.spread import Spread
from mapreg._typing import Array

Tally: TypeAlias = Callable[[Array, Array | None], tuple[Array, Array]]
Block: TypeAlias = tuple[Any, Array, Array]  # X, y and the weights
Summarise: TypeAlias = Callable[[Any, Array, Array | None], Summary]
Merge: TypeAlias = Callable[[Summary, Summary], Summary]
Sums: TypeAlias = tuple[Moments, Spread | None]


class FirstPass(NamedTuple):
    """What a first pass finds: a tally of y, and the columns' spread."""

    values: Array
    mass: Array
    spread: Spread
    centre: Array  # a typical row, which one wild entry does not move as it does the mean

    @classmethod
    def of(cls, blocks: Blocks, tally: Tally) -> "FirstPass":
        found: FirstPass = blocks.reduce(
            partial(_first_pass, tally), partial(_merge_first_passes, tally)
        )
        return found


def _first_pass(tally: Tally, X: Any, y: Array, weights: Array | None) -> FirstPass:
    design = design_matrix(X, weights, True)
    spread = Spread.of(X, weights)
    spread.require_tame(design.rough_variance())
    return FirstPass(*tally(y, weights), spread, design.shift)


def _merge_first_passes(tally: Tally, one: FirstPass, other: FirstPass) -> FirstPass:
    merged = tally(np.append(one.values, other.values), np.append(one.mass, other.mass))
    heavier = one if one.spread.weight >= other.spread.weight else other
    return FirstPass(*merged, one.spread.merged(other.spread), heavier.centre)


def stacked(*blocks: Block) -> Block:
    X, y, weights = zip(*blocks, strict=True)
    if any(map(sparse.issparse, X)):
        rows = sparse.vstack([sparse.csr_array(each) for each in X], format="csr")
    else:
        rows = np.concatenate(X)
    return rows, np.concatenate(y), np.concatenate(weights)


def moments_of(intercept: bool, X: Any, y: Array, weights: Array | None) -> Sums:
    """Without an intercept the moments are about zero, so the spread is kept beside them."""
    moments = Moments.lasting(design_matrix(X, weights, intercept), y.reshape(len(y), -1), weights)
    return moments, None if intercept else Spread.of(X, weights)


def merge_moments(one: Sums, other: Sums) -> Sums:
    if one[0].n_targets != other[0].n_targets:
        raise ValueError(
            f"y has {other[0].n_targets} targets, but the earlier rows had {one[0].n_targets}."
        )
    return one[0].merged(other[0]), one[1] and other[1] and one[1].merged(other[1])


class InMemory(Blocks):
    """One block."""

    def __init__(self, X: Any, y: Array, weights: Array) -> None:
        self.block = X, y, weights
        self.n_rows = len(y)

    def reduce(self, summarise: Summarise[Summary], merge: Merge[Summary]) -> Summary:
        return summarise(*self.block)

    def largest(self, search: Search) -> tuple[float, int]:
        return search(*self.block)


class Extended(Blocks):
    """Blocks, and a few more that are in memory."""

    def __init__(self, blocks: Blocks, more: list[Block]) -> None:
        self.blocks = blocks
        self.more = more
        self.n_rows = blocks.n_rows + sum(len(y) for _, y, _ in more)

    def reduce(self, summarise: Summarise[Summary], merge: Merge[Summary]) -> Summary:
        first = self.blocks.reduce(summarise, merge)
        return reduce(merge, (summarise(*block) for block in self.more), first)

    def whole(self) -> Block | None:
        if (block := self.blocks.whole()) is None:
            return None
        X, y, weights = block
        return stacked((X, y, np.ones(len(y)) if weights is None else weights), *self.more)


def by_value(X: Any, y: Array, weights: Array | None) -> dict[float, Moments]:
    """The moments of X among the rows of each value of y."""
    weights = np.ones(len(y)) if weights is None else weights
    moments = {}
    for value in np.unique(y[weights > 0]):
        rows = np.flatnonzero(y == value)
        design = design_matrix(X[rows], weights[rows], True)
        moments[value.item()] = Moments.lasting(design, np.empty((len(rows), 0)), weights[rows])
    return moments


def merge_by_value(one: dict[float, Moments], other: dict[float, Moments]) -> dict[float, Moments]:
    return one | other | {value: one[value].merged(other[value]) for value in one.keys() & other}


def stand_ins(moments: Moments, y: float) -> tuple[Array, Array, Array]:
    """A few weighted rows with these moments, rotated at random so that X @ w is near normal."""
    root = moments.root()
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((len(root) + 32, len(root))))[0]
    away = turn @ root * np.sqrt(len(turn) / moments.weight)
    X = moments.mean + np.concatenate([away, -away])
    return X, np.full(len(X), y), np.full(len(X), moments.weight / len(X))
