"""Follow the maximum of a quadratic as the kinks of its prior weaken.

It moves in straight lines, and turns where a coefficient leaves its kink or returns to it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mapreg._linalg.factors import Cholesky
from mapreg._priors.penalty import Penalty
from mapreg._typing import Array

INDEPENDENT = 1e-11  # the least share of a column's curvature that the free ones must leave
TINY = 1e-200  # stands in for a gap that has closed


class Segment(NamedTuple):
    """At strengths from `high` down to `low`, theta - mean is `away + (high - strength) * speed`.

    Only the `free` coefficients are given.
    """

    high: float
    low: float
    free: Array
    away: Array
    speed: Array
    bend: float  # speed @ curvature @ speed


def is_straight(prior: Penalty) -> bool:
    """Whether the prior has only kinks, and no bounds but on them."""
    if prior.curved or prior.precision.any() or not prior.has_l1:
        return False
    if not prior.bounded:
        return True
    on_kink = np.where(prior.l1 > 0, prior.mean, np.nan)
    ends = np.array([prior.lower, prior.upper])
    return bool((np.isinf(ends) | (ends == on_kink)).all())


class _FreeSet:
    """The free coefficients, with a square `root` whose Gram matrix inverts their curvature."""

    def __init__(self, matrix: Array, first: Array) -> None:
        size = len(matrix)
        self.matrix, self.count = matrix, len(first)
        self.order = np.zeros(size, dtype=np.intp)
        self.rows, self.root = np.empty((size, size)), np.zeros((size, size))
        self.order[: self.count], self.rows[: self.count] = first, matrix[first]
        if self.count:
            factor = Cholesky(matrix[first][:, first], np.zeros(self.count))
            self.root[: self.count, : self.count] = factor.inverse_root.T

    def solve(self, vector: Array) -> Array:
        root = self.root[: self.count, : self.count]
        return np.asarray((root @ vector) @ root)

    def add(self, new: int) -> bool:
        """False if the column depends on the free ones, and so is not needed."""
        count, own = self.count, self.matrix[new, new]
        root = self.root[:count, :count]
        half = root @ self.rows[:count, new]
        left = own - half @ half
        if not left > INDEPENDENT * own:
            return False
        self.root[:count, count] = 0
        self.root[count, :count], self.root[count, count] = half @ root / -(left**0.5), left**-0.5
        self.order[count], self.rows[count], self.count = new, self.matrix[new], count + 1
        return True

    def drop(self, place: int) -> None:
        """Reflect the root so that only its last row holds this coefficient, and cut that off."""
        root, last = self.root[: self.count, : self.count], self.count - 1
        mirror = root[:, place].copy()
        mirror[last] += np.copysign((mirror @ mirror) ** 0.5, mirror[last])
        root -= mirror[:, None] * (mirror @ root * (2 / (mirror @ mirror)))
        root[:, place], self.order[place] = root[:, last], self.order[last]
        self.rows[place], self.count = self.rows[last], last


def segments(
    matrix: Array, gradient: Array, prior: Penalty, theta: Array, strength: float
) -> Iterator[Segment]:
    """The path down from `theta`, the maximum under `strength` times the prior's kinks.

    `gradient` is the quadratic's there. The path ends at zero, or sooner if its columns are too
    alike to follow it; so whoever needs a true maximum must check the point that it gives.
    """
    kink, away, gradient = prior.l1, theta - prior.mean, gradient.copy()
    try:
        chosen = _FreeSet(
            matrix, np.flatnonzero((away != 0) | (kink == 0) & (matrix.diagonal() > 0))
        )
    except np.linalg.LinAlgError:
        return
    pull, free = np.sign(away) * kink, chosen.order[: chosen.count]
    correction = chosen.solve(gradient[free] - strength * pull[free])  # if theta was only near
    away[free] += correction
    gradient -= correction @ chosen.rows[: chosen.count]
    # A inactive coefficient comes free when its gradient over its kink meets the strength.
    allowed = np.array([prior.upper > prior.mean, prior.lower < prior.mean]) & (kink > 0)
    sides = allowed * [[1.0], [-1.0]] / np.where(kink > 0, kink, 1)
    watched = sides * (pull == 0)
    for _ in range(100 + 20 * len(kink)):
        free = chosen.order[: chosen.count].copy()
        here, own = away[free], pull[free]
        speed = chosen.solve(own)
        change = speed @ chosen.rows[: len(free)]
        # Each rate is one over the fall in strength at which that event would come.
        entries = (1 - 1e-11 - watched * change) / np.maximum(strength - watched * gradient, TINY)
        exits = -speed * own / np.maximum(here * own, TINY)
        side, new = divmod(int(entries.argmax()), len(kink))
        place = int(exits.argmax()) if len(free) else 0
        entry, exit = float(entries[side, new]), float(exits[place]) if len(free) else 0.0
        rate = max(entry, exit)
        length = 1 / rate if rate * strength > 1 else strength
        yield Segment(strength, strength - length, free, here, speed, float(speed @ own))
        if length == strength:
            return
        strength -= length
        away[free] = here + length * speed
        gradient -= length * change
        if exit >= entry:
            away[free[place]] = pull[free[place]] = 0
            chosen.drop(place)
            watched = sides * (pull == 0)
        else:
            watched[:, new] = 0
            if chosen.add(new):
                pull[new] = -kink[new] if side else kink[new]


def summit(matrix: Array, gradient: Array, prior: Penalty) -> tuple[Array, Array, float, float]:
    """Where the path starts, from the gradient at the prior's mean.

    Returns theta, the gradient there, the gain over the mean, and the least strength that holds it.
    """
    flat, theta = np.flatnonzero(prior.l1 == 0), prior.mean.copy()
    step = gradient[flat]
    if step.any():
        step = Cholesky(matrix[flat][:, flat], np.zeros(len(flat)), 1e-14).solve(step)
    theta[flat] += step
    gain, gradient = float(step @ gradient[flat]) / 2, gradient - step @ matrix[flat]
    return (
        theta,
        gradient,
        gain,
        float((abs(gradient) / np.where(prior.l1, prior.l1, np.inf)).max()),
    )
