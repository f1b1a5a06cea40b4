"""A model's mean, and its slopes, summed over rows with some inputs changed; and their gradients.

The gradients are in the raw coefficients, for the delta method. A change touches only some columns
of the design, so all the changes share one product with the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

from mapreg._caching import cached_property
from mapreg._terms.terms import Unseen
from mapreg._typing import Array

NUDGE = 1e-3  # of a central difference in a score, whose second derivative then keeps seven digits
BATCH = 64  # changes that share a product with the design
LEAST_STEP = 1e-7  # near zero, as a share of the usual one
JUMP = 0.02  # of a design's column, as a share of its range
CANCELLED = 1e-13  # a difference of sums that is only rounding

Change = Mapping[int, Any]  # by the position of an input, its value for every row or for each


class Slope(NamedTuple):
    """The derivative in an input, by a central difference of at most `step`."""

    position: int
    step: float
    side: float = 1.0  # of zero, on which the input has its values
    ranges: Array | None = None  # of the design's columns, if they may jump

    def ends(self, x: Array) -> tuple[Array, Array]:
        """They do not cross zero, where a logarithm or a root may end."""
        size = abs(x)
        least = LEAST_STEP * self.step
        steps = np.minimum(np.maximum(1e-3 * size, np.minimum(least, size / 2)), self.step)
        if size.all():
            return x - steps, x + steps
        at_zero = self.side * least * (size == 0)
        return x - steps + at_zero.clip(max=0), x + steps + at_zero.clip(0)

    def jumps(self, rise: Any) -> Array:
        """The rows in which a `rise` of the design over one step is too large for a slope."""
        if self.ranges is None:
            return np.zeros(rise.shape[0], dtype=bool)
        return np.asarray(abs(rise) @ (1 / self.ranges) > JUMP)


class Design(NamedTuple):
    """The columns at `places` of a design, and the new levels in the whole of it."""

    places: Array
    matrix: Any
    unseen: list[Unseen]


class Rows(Protocol):
    """Some rows of X."""

    @property
    def design(self) -> Design: ...

    def numbers(self, position: int) -> Array: ...

    def changed(self, change: Change) -> tuple[Design, Any]:
        """The columns that change, and what they were."""


class Predictor(NamedTuple):
    """How a fitted model turns a design into means."""

    coefficients: Array  # a row for each score, led by its intercept
    mean: Callable[[Array, Array | None], Array] | None  # of scores and variances; None if the same
    unit: float  # of the scores
    # What new levels add to the scores, and any variance over which the mean is averaged.
    new_levels: Callable[[list[Unseen], int], tuple[Array, Array | None]]


class Total(NamedTuple):
    """By output: a sum over rows, and its gradients by score."""

    weight: float
    value: Array
    gradient: Array
    in_new_levels: Mapping[tuple[int, Any], Array]  # by their column and level

    def plus(self, other: "Total", sign: float = 1.0) -> "Total":
        gradient = self.gradient + sign * other.gradient
        gradient[abs(gradient) < CANCELLED * abs(self.gradient)] = 0
        in_new_levels = dict(self.in_new_levels)
        for key, part in other.in_new_levels.items():
            in_new_levels[key] = in_new_levels.get(key, 0) + sign * part
        weight = self.weight + other.weight
        return Total(weight, self.value + sign * other.value, gradient, in_new_levels)

    @property
    def average(self) -> "Total":
        weight = self.weight or np.nan
        in_new_levels = {key: part / weight for key, part in self.in_new_levels.items()}
        return Total(1.0, self.value / weight, self.gradient / (self.weight or 1), in_new_levels)


class Means:
    """By output and row at some scores, with derivatives that have an axis for each score."""

    def __init__(self, predictor: Predictor, scores: Array, unseen: list[Unseen]) -> None:
        self.mean, self.nudge = predictor.mean, NUDGE * predictor.unit
        self.scores, self.variances = scores, None
        if unseen:
            shifts, self.variances = predictor.new_levels(unseen, scores.shape[1])
            self.scores = scores + shifts
        self.steps = self.nudge * np.eye(len(scores))[:, :, None]
        self.value = self._at(0.0)

    def _at(self, move: Array | float) -> Array:
        scores = self.scores + move
        return scores if self.mean is None else np.atleast_2d(self.mean(scores, self.variances))

    @cached_property
    def _sides(self) -> Array:
        return np.array([[self._at(way * step) for step in self.steps] for way in (1, -1)])

    @cached_property
    def first(self) -> Array:
        if self.mean is None:
            return np.eye(len(self.scores))[:, :, None].repeat(self.scores.shape[1], axis=2)
        return np.asarray((self._sides[0] - self._sides[1]).swapaxes(0, 1) / (2 * self.nudge))

    @cached_property
    def second(self) -> Array:
        count = len(self.scores)
        bends = np.zeros((count, count, *self.value.shape))
        if self.mean is not None:
            bends[np.diag_indices(count)] = self._sides.sum(axis=0) - 2 * self.value
            for k, other in combinations(range(count), 2):
                both = self.steps[k] + self.steps[other]
                bend = self._at(both) + self._at(-both) - 2 * self.value
                bends[k, other] = bends[other, k] = (bend - bends[k, k] - bends[other, other]) / 2
        return np.moveaxis(bends, 2, 0) / self.nudge**2


class _Part(NamedTuple):
    """A total but for its product of `slopes`, by output, score and row, with the design."""

    total: Total
    slopes: Array


def totals(
    predictor: Predictor, rows: Rows, weights: Array, requests: Sequence[Change | Slope]
) -> list[Total]:
    """The weighted sum of the mean under each change, or of each slope."""
    design = rows.design.matrix
    intercepts, coefficients = predictor.coefficients[:, :1], predictor.coefficients[:, 1:]
    scores = intercepts + _times(design, coefficients.T).T
    here = Means(predictor, scores, rows.design.unseen)

    def under(change: Change, weights: Array) -> _Part:
        (places, after, unseen), before = rows.changed(change)
        moved = scores + _times(after - before, coefficients[:, places].T).T
        means = Means(predictor, moved, unseen)
        slopes = means.first * weights
        total = _total(weights, means.value, slopes, places, after - before, design.shape[1])
        return _Part(total._replace(in_new_levels=_in_new_levels(unseen, slopes)), slopes)

    def slope(request: Slope) -> _Part:
        x = rows.numbers(request.position)
        lower, upper = request.ends(x)
        counted = weights * ~np.isnan(
            x
        )  # a missing value, which an earlier step fills in, has none
        rates = np.nan_to_num(1 / (upper - lower))
        if rows.design.unseen:  # whose variances move too
            low, high = (under({request.position: end}, counted * rates) for end in (lower, upper))
            total = high.total.plus(low.total, -1)._replace(weight=float(counted.sum()))
            return _Part(total, high.slopes - low.slopes)
        below, above = (rows.changed({request.position: end})[0] for end in (lower, upper))
        rise = above.matrix - below.matrix
        counted = counted * ~request.jumps(rise)
        moves = _times(rise, coefficients[:, above.places].T).T * rates
        values = np.einsum("oki,ki->oi", here.first, moves)
        direct = here.first * (counted * rates)
        total = _total(counted, values, direct, above.places, rise, design.shape[1])
        return _Part(total, np.einsum("okli,li->oki", here.second, moves * counted))

    found = []
    for batch in gen_batches(len(requests), BATCH):
        parts = [slope(r) if isinstance(r, Slope) else under(r, weights) for r in requests[batch]]
        slopes = np.array([part.slopes for part in parts])
        products = _times(design.T, slopes.reshape(-1, len(weights)).T).T
        for part, product in zip(parts, products.reshape(*slopes.shape[:3], -1), strict=True):
            part.total.gradient[:, :, 0] = part.slopes.sum(axis=2)
            part.total.gradient[:, :, 1:] += product
            found.append(part.total)
    return found


def _total(
    weights: Array, values: Array, slopes: Array, places: Array, change: Any, width: int
) -> Total:
    """With the part of the gradient that comes from a `change` of the columns at `places`."""
    gradient = np.zeros((*slopes.shape[:2], 1 + width))
    product = _times(change.T, slopes.reshape(-1, len(weights)).T).T
    gradient[:, :, 1 + places] = product.reshape(*slopes.shape[:2], -1)
    return Total(float(weights.sum()), values @ weights, gradient, {})


def _in_new_levels(unseen: list[Unseen], slopes: Array) -> dict[tuple[int, Any], Array]:
    found: dict[tuple[int, Any], Array] = {}
    for new in unseen:
        rows = np.flatnonzero(new.rows)
        shape = len(new.levels), len(new.places)
        members = sparse.csr_array((new.loadings[rows], (new.places[rows], rows)), shape)
        sums = (members @ slopes.reshape(-1, shape[1]).T).reshape(-1, *slopes.shape[:2])
        found |= {(new.column, level): each for level, each in zip(new.levels, sums, strict=True)}
    return found


def _times(matrix: Any, values: Array) -> Array:
    """Numpy's product with one column is far slower than a multiplication."""
    is_column = isinstance(matrix, np.ndarray) and matrix.shape[1] == 1
    return np.asarray(matrix * values if is_column else matrix @ values)
