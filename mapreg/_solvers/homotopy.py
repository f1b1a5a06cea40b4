"""Follow the maximum of a quadratic as its L1 weights fall (Osborne, Presnell and Turlach 2000).

It moves in straight lines, and turns where a coefficient enters the active set or leaves it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mapreg._linalg.factors import Cholesky
from mapreg._priors.penalty import Penalty
from mapreg._typing import Array

INDEPENDENT = 1e-11  # the least share of a column's curvature that the active ones must leave
TINY = 1e-200  # stands in for a gap that has closed


class Segment(NamedTuple):
    """At strengths from `high` down to `low`, theta - mean is `away + (high - strength) * speed`.

    Only the `active` coefficients are given.
    """

    high: float
    low: float
    active: Array
    away: Array
    speed: Array
    curvature: float  # speed @ Hessian @ speed


def is_piecewise_linear(penalty: Penalty) -> bool:
    """Whether the prior has only L1 terms, and no bounds but at their zeros."""
    if not (penalty.only_l1 and penalty.has_l1):
        return False
    if not penalty.bounded:
        return True
    zeros = np.where(penalty.l1 > 0, penalty.mean, np.nan)
    ends = np.array([penalty.lower, penalty.upper])
    return bool((np.isinf(ends) | (ends == zeros)).all())


class _ActiveFactor:
    """The active coefficients, with a square `root` whose Gram matrix inverts their Hessian."""

    def __init__(self, matrix: Array, first: Array) -> None:
        size = len(matrix)
        self.matrix = matrix
        self.count = len(first)
        self.order = np.zeros(size, dtype=np.intp)
        self.rows = np.empty((size, size))
        self.root = np.zeros((size, size))
        self.order[: self.count] = first
        self.rows[: self.count] = matrix[first]
        if self.count:
            factor = Cholesky(matrix[first][:, first], np.zeros(self.count))
            self.root[: self.count, : self.count] = factor.inverse_root.T

    def solve(self, vector: Array) -> Array:
        root = self.root[: self.count, : self.count]
        return np.asarray((root @ vector) @ root)

    def add(self, new: int) -> bool:
        """Add a coefficient. Returns False, adding nothing, if the active columns span its own."""
        count = self.count
        diagonal = self.matrix[new, new]
        root = self.root[:count, :count]
        half = root @ self.rows[:count, new]
        left = diagonal - half @ half
        if not left > INDEPENDENT * diagonal:
            return False
        self.root[:count, count] = 0
        self.root[count, :count] = half @ root / -(left**0.5)
        self.root[count, count] = left**-0.5
        self.order[count] = new
        self.rows[count] = self.matrix[new]
        self.count = count + 1
        return True

    def drop(self, place: int) -> None:
        """Reflect the root so that only its last row holds this coefficient, and cut that off."""
        root = self.root[: self.count, : self.count]
        last = self.count - 1
        mirror = root[:, place].copy()
        mirror[last] += np.copysign((mirror @ mirror) ** 0.5, mirror[last])
        root -= mirror[:, None] * (mirror @ root * (2 / (mirror @ mirror)))
        root[:, place] = root[:, last]
        self.order[place] = self.order[last]
        self.rows[place] = self.rows[last]
        self.count = last


def segments(
    matrix: Array, gradient: Array, penalty: Penalty, theta: Array, strength: float
) -> Iterator[Segment]:
    """The path down from `theta`, the maximum under `strength` times the L1 weights.

    `gradient` is the quadratic's there. The path ends at zero, or sooner if its columns are too
    alike to follow it; so whoever needs a true maximum must check the point that it gives.
    """
    l1 = penalty.l1
    away = theta - penalty.mean
    gradient = gradient.copy()
    try:
        chosen = _ActiveFactor(
            matrix, np.flatnonzero((away != 0) | (l1 == 0) & (matrix.diagonal() > 0))
        )
    except np.linalg.LinAlgError:
        return
    pull = np.sign(away) * l1
    active = chosen.order[: chosen.count]
    correction = chosen.solve(gradient[active] - strength * pull[active])  # if theta was only near
    away[active] += correction
    gradient -= correction @ chosen.rows[: chosen.count]
    # A coefficient enters when its gradient over its L1 weight meets the strength.
    allowed = np.array([penalty.upper > penalty.mean, penalty.lower < penalty.mean]) & (l1 > 0)
    sides = allowed * [[1.0], [-1.0]] / np.where(l1 > 0, l1, 1)
    watched = sides * (pull == 0)
    for _ in range(100 + 20 * len(l1)):
        active = chosen.order[: chosen.count].copy()
        here = away[active]
        active_pull = pull[active]
        speed = chosen.solve(active_pull)
        change = speed @ chosen.rows[: len(active)]
        # Each rate is one over the fall in strength at which that event would come.
        entries = (1 - 1e-11 - watched * change) / np.maximum(strength - watched * gradient, TINY)
        exits = -speed * active_pull / np.maximum(here * active_pull, TINY)
        side, new = divmod(int(entries.argmax()), len(l1))
        place = int(exits.argmax()) if len(active) else 0
        entry = float(entries[side, new])
        exit = float(exits[place]) if len(active) else 0.0
        rate = max(entry, exit)
        length = 1 / rate if rate * strength > 1 else strength
        yield Segment(strength, strength - length, active, here, speed, float(speed @ active_pull))
        if length == strength:
            return
        strength -= length
        away[active] = here + length * speed
        gradient -= length * change
        if exit >= entry:
            away[active[place]] = pull[active[place]] = 0
            chosen.drop(place)
            watched = sides * (pull == 0)
        else:
            watched[:, new] = 0
            if chosen.add(new):
                pull[new] = -l1[new] if side else l1[new]


def path_start(
    matrix: Array, gradient: Array, penalty: Penalty
) -> tuple[Array, Array, float, float]:
    """Where the path starts, from the gradient at the prior's mean.

    Returns theta, its gradient, its increase over the mean, and the least strength that holds it.
    """
    flat = np.flatnonzero(penalty.l1 == 0)
    theta = penalty.mean.copy()
    step = gradient[flat]
    if step.any():
        step = Cholesky(matrix[flat][:, flat], np.zeros(len(flat)), 1e-14).solve(step)
    theta[flat] += step
    increase = float(step @ gradient[flat]) / 2
    gradient = gradient - step @ matrix[flat]
    return (
        theta,
        gradient,
        increase,
        float((abs(gradient) / np.where(penalty.l1, penalty.l1, np.inf)).max()),
    )
