"""What a fit needs from blocks of rows, and what a logistic stream keeps of those it has seen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from mapreg._inference.logistic import likelihood_for
from mapreg._inference.mode import Mode
from mapreg._matrix import design_matrix
from mapreg._objective.blocks import Blocks, BlocksLogLikelihood, Summary
from mapreg._objective.expansion import Expansion, SumLogLikelihood, SumPoint
from mapreg._objective.log_likelihood import LogLikelihood, Origin
from mapreg._objective.moments import Moments
from mapreg._objective.skew import Skew
from mapreg._objective.spread import Spread
from mapreg._solvers import Status
from mapreg._typing import Array

IMAGINED = 0.5  # rows of a class not yet seen, which keep its intercept finite (Jeffreys's count)


def moments_of(blocks: Blocks, intercept: bool) -> tuple[Moments, int]:
    """One pass, which also finds the number of y's dimensions."""
    return blocks.reduce(partial(_block_moments, intercept), _merge_moments)


def _block_moments(intercept: bool, X: Any, y: Array, weights: Array | None) -> tuple[Moments, int]:
    design = design_matrix(X, weights, intercept)
    return Moments.lasting(design, y.reshape(len(y), -1), weights), y.ndim


def _merge_moments(one: tuple[Moments, int], other: tuple[Moments, int]) -> tuple[Moments, int]:
    return one[0].merged(other[0]), one[1]


@dataclass(frozen=True)
class Survey:
    """The sorted labels that some rows have, the weight of each, and the columns' spread."""

    classes: Array
    mass: Array
    spread: Spread

    @classmethod
    def of(cls, X: Any, y: Array, weights: Array | None) -> Self:
        classes, labels = np.unique(y, return_inverse=True)
        return cls(classes, np.bincount(labels, weights), Spread.of(X, weights))

    def merged(self, other: Self) -> Self:
        classes, labels = np.unique(np.append(self.classes, other.classes), return_inverse=True)
        mass = np.bincount(labels, np.append(self.mass, other.mass))
        return type(self)(classes, mass, self.spread.merged(other.spread))


def blocks_term(blocks: Blocks, mass: Array, mean: Array, intercept: bool) -> BlocksLogLikelihood:
    return BlocksLogLikelihood(
        blocks, likelihood_for(len(mass)), Origin(intercept, mean * intercept), mass
    )


@dataclass(frozen=True)
class Past:
    """The rows that a logistic stream has seen.

    They are kept as their log-likelihood's `expansion` at the mode. But until every class has
    come there is no finite mode, and an expansion far out would forget them. Meanwhile they
    are `waiting`, as each class's moments.
    """

    expansion: Expansion | None
    waiting: dict[int, Moments]
    spread: Spread | None
    skew: Skew | None = None

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(
            state["expansion"] and Expansion.from_state(state["expansion"]),
            {label: Moments(**moments) for label, moments in state["waiting"]},
            state["spread"] and Spread(*state["spread"]),
            state["skew"] and Skew(Origin(*state["skew"][0]), state["skew"][1]),
        )

    def state(self) -> dict[str, Any]:
        """The same as plain data, for a model to keep."""
        return {
            "expansion": self.expansion and self.expansion.state(),
            "waiting": [[label, dict(vars(moments))] for label, moments in self.waiting.items()],
            "spread": self.spread and list(self.spread),
            "skew": self.skew and [list(self.skew.origin), self.skew.cube],
        }

    def times(self, factor: float) -> Self:
        """The same with every row's weight multiplied by `factor`."""
        return type(self)(
            self.expansion and self.expansion.times(factor),
            {label: moments.times(factor) for label, moments in self.waiting.items()},
            self.spread and self.spread._replace(weight=self.spread.weight * factor),
            self.skew and self.skew._replace(cube=self.skew.cube * factor),
        )

    def joined(
        self, blocks: Blocks, mass: Array, spread: Spread, intercept: bool, informed: bool
    ) -> tuple[LogLikelihood, Self]:
        """The term of the past and these labelled rows, and what of them all must still wait.

        `informed` says that the intercepts have a proper prior.
        """
        mean = spread.mean
        spread = spread if self.spread is None else self.spread.merged(spread)
        if self.expansion is not None:
            rows_term = blocks_term(blocks, mass, mean, intercept)
            term = SumLogLikelihood(rows_term, self.expansion.without_anchors())
            return term, replace(self, spread=self.spread and spread)
        mass, waiting = mass.astype(float), {}
        for label, moments in self.waiting.items():
            mass[label] += moments.weight
        stand_ins = [_stand_ins(moments, label) for label, moments in self.waiting.items()]
        if not (mass.all() or informed):
            waiting = _merge_classes(self.waiting, blocks.reduce(_class_moments, _merge_classes))
            unseen = np.flatnonzero(mass == 0)
            centre = np.tile(spread.mean, (len(unseen), 1))
            stand_ins.append((centre, unseen, np.full(len(unseen), IMAGINED)))
        mass[mass == 0] = IMAGINED
        rows = _Extended(blocks, stand_ins)
        return blocks_term(rows, mass, spread.mean, intercept), type(self)(None, waiting, spread)

    def with_fit(self, term: LogLikelihood, mode: Mode) -> Self:
        """Expand the log-likelihood `term` at its fit's mode, unless the rows are to wait."""
        if self.waiting:
            return self
        point, prior = mode.point, mode.objective.prior
        if mode.objective.term is not term:  # it was joined by an earlier posterior
            assert isinstance(point, SumPoint)
            point = point.inner
            gradient = point.gradient
        elif prior.smooth and mode.status is Status.CONVERGED:
            gradient = -prior.gradient(point.theta)  # which saves a pass over the rows
        else:
            gradient = point.gradient
        matrix = term.curvature(point, exact=True).matrix
        expansion = Expansion(term.origin, point.theta, point.value, gradient, matrix)
        return replace(self, expansion=expansion)

    def with_skew(self, term: LogLikelihood) -> Self:
        """After `with_fit`: bring the earlier rows' part up to date, and add the new rows' skew."""
        rows, expansion = term.inner if isinstance(term, SumLogLikelihood) else term, self.expansion
        if expansion is None or not isinstance(rows, BlocksLogLikelihood):
            return self
        skew = Skew.of(rows, expansion.theta)
        if skew and self.skew and isinstance(term, SumLogLikelihood):
            correction = self.skew.correction(term.known, expansion.theta)
            if correction is not None:
                expansion, skew = expansion.plus(correction), skew.plus(self.skew)
        return replace(self, expansion=expansion, skew=skew)


class _Extended(Blocks):
    """Blocks, and a few more that are in memory."""

    def __init__(self, blocks: Blocks, more: list[tuple[Array, Array, Array]]) -> None:
        self.blocks, self.more, self.n_rows = blocks, more, blocks.n_rows

    def reduce(
        self,
        summarise: Callable[[Any, Array, Array | None], Summary],
        merge: Callable[[Summary, Summary], Summary],
    ) -> Summary:
        first = self.blocks.reduce(summarise, merge)
        return reduce(merge, (summarise(*block) for block in self.more), first)


def _class_moments(X: Any, labels: Array, weights: Array | None) -> dict[int, Moments]:
    weights = np.ones(len(labels)) if weights is None else weights
    moments = {}
    for label in np.unique(labels[weights > 0]):
        rows = np.flatnonzero(labels == label)
        design = design_matrix(X[rows], weights[rows], True)
        moments[int(label)] = Moments.lasting(design, np.empty((len(rows), 0)), weights[rows])
    return moments


def _merge_classes(one: dict[int, Moments], other: dict[int, Moments]) -> dict[int, Moments]:
    return one | other | {label: one[label].merged(other[label]) for label in one.keys() & other}


def _stand_ins(moments: Moments, label: int) -> tuple[Array, Array, Array]:
    """A few weighted rows with these moments, turned so that any score of theirs is near normal."""
    root = moments.root()
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((len(root) + 32, len(root))))[0]
    away = turn @ root * np.sqrt(len(turn) / moments.weight)
    X = moments.mean + np.concatenate([away, -away])
    return X, np.full(len(X), label), np.full(len(X), moments.weight / len(X))
