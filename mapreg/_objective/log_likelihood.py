"""The log-likelihood as a function of the coefficients, wherever the data is kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mapreg._linalg.hessian import Hessian
from mapreg._typing import Array

MANY = 200  # columns, beyond which a working set saves more than it costs


class Origin(NamedTuple):
    """Where a term measures from: its score is `level + theta[0] + (x - shift) @ theta[1:]`.

    Measuring from the middle of the data keeps large means out of every product.
    """

    intercept: bool
    shift: Array
    level: float = 0.0

    def runs(self, theta: Array) -> Array:
        """A copy of `theta` with one row for each score."""
        return np.array(theta, dtype=float).reshape(-1, len(self.shift) + self.intercept)

    def to_raw(self, theta: Array) -> Array:
        """The same model in terms of the user's own X and y, one row for each score."""
        raw = self.runs(theta)
        if self.intercept:
            raw[:, 0] += self.level - raw[:, 1:] @ self.shift
        return raw

    def from_raw(self, raw: Array) -> Array:
        theta = self.runs(raw)
        if self.intercept:
            theta[:, 0] += theta[:, 1:] @ self.shift - self.level
        return theta.ravel()

    def raw_gradient(self, gradient: Array) -> Array:
        raw = self.runs(gradient)
        if self.intercept:
            raw[:, 1:] += raw[:, :1] * self.shift
        return raw


class Point:
    """A term's value at `theta`. The gradient costs a pass, so it waits until it is needed."""

    def __init__(self, theta: Array, value: float, gradient: Callable[[], Array]) -> None:
        self.theta, self.value, self._gradient = theta, value, gradient

    @cached_property
    def gradient(self) -> Array:
        return self._gradient()


class Line(NamedTuple):
    """The points from one `theta` (length 0) towards a target (length 1).

    `reach` is the furthest that any score moves on the way, if that changes the curvature.
    """

    at: Callable[[float], Point]
    reach: float


class LogLikelihood(ABC):
    """A concave log-likelihood that is at most zero.

    `theta` is flat: `shape[0]` runs, one for each score, of `shape[1]` coefficients, each led by
    the intercept if there is one.
    """

    shape: tuple[int, int]
    origin: Origin
    quadratic: bool
    null_loss: float  # minus the value at `start`: the loss_scale of rounding
    # Under a softmax, the columns whose coefficients could all move together, prior and all.
    unanchored: Array | None = None
    well_conditioned = False  # if a sample shows that, a coarser curvature serves as well
    n_rows: int  # of a term that narrows
    narrows = False  # whether `narrowed` saves work
    idle_columns = 0  # how many a narrowed term can hold before they cost as much as its rows do

    def start(self) -> Array:
        """The best fit that ignores X."""
        return np.zeros(self.shape[0] * self.shape[1])

    @abstractmethod
    def at(self, theta: Array) -> Point: ...

    @abstractmethod
    def curvature(self, point: Point, exact: bool = False) -> Hessian:
        """The curvature here; unless `exact`, a dear one from nearby may stand in for it."""

    def line(self, point: Point, target: Array) -> Line:
        return Line(lambda length: self.at(between(point.theta, target, length)), 0.0)

    def narrowed(self, point: Point, columns: Array) -> tuple["LogLikelihood", Point]:
        """The term of these columns alone with the others held, and `point` in it."""
        raise NotImplementedError

    def widened(self, narrow: Point, theta: Array) -> Point:
        """The point at `theta`, which a narrowed term has just evaluated."""
        return self.at(theta)

    def sample(self) -> "LogLikelihood | None":
        """A stand-in made of a few rows, if fitting it first would save time."""
        return None


def between(start: Array, target: Array, length: float) -> Array:
    """A point on the line, which at length 1 is on the target's kinks and bounds exactly."""
    return target if length == 1 else start + length * (target - start)
