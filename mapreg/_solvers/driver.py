"""The one loop and the one stopping rule."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior

TOL = 1e-10
TRUSTED_REACH = 0.3  # a score that moves further takes the quadratic model out of its depth


class Status(Enum):
    CONVERGED = "converged"
    OUT_OF_ITERATIONS = "out of iterations"
    STALLED = "stalled"  # the model promises a gain that no step delivers
    UNBOUNDED = "unbounded"  # the log-posterior rises for ever, by less and less
    STOPPED_EARLY = "stopped early"  # on purpose, where held-out rows were fitted best


@dataclass(frozen=True)
class Settings:
    solver: str = "auto"
    learning_rate: float | None = None
    max_iter: int | None = None
    tol: float = TOL
    random_state: Any = None
    report: Callable[[int, float], None] | None = None  # gets each iteration and its value
    batch_size: int | None = None
    validation_fraction: float | None = None  # the share of rows held out, if stopping early


class Step(NamedTuple):
    """Where a solver has got to, and how much it thinks is left."""

    point: Point
    value: float
    left: float = np.inf  # the gain still to be had; infinite if the solver cannot tell
    reach: float = 0.0  # the furthest that the step moved a score
    settled: bool = True  # False while another cheap step would still change the coefficients
    precise: bool = True  # False if the curvature was too ill-conditioned to trust a Gram matrix
    unbounded: bool = False


class Result(NamedTuple):
    point: Point
    status: Status
    history: list[float]
    precise: bool


def ascend(
    objective: LogPosterior,
    steps: Iterator[Step],
    tol: float,
    max_iter: int,
    report: Callable[[int, float], None] | None = None,
) -> Result:
    """Take steps until the gain that is left is under `tol` times the loss.

    Neither number changes when a column or y is rescaled. A solver that can do no more ends
    its sequence of steps.
    """
    history: list[float] = []
    for step in islice(steps, max_iter):
        history.append(step.value)
        if report:
            report(len(history), step.value)
        if step.unbounded:
            return Result(step.point, Status.UNBOUNDED, history, step.precise)
        small = step.left <= tol * objective.loss_scale(step.value)
        if small and step.reach <= TRUSTED_REACH and (step.settled or len(history) == max_iter):
            return Result(step.point, Status.CONVERGED, history, step.precise)
    status = Status.OUT_OF_ITERATIONS if len(history) == max_iter else Status.STALLED
    return Result(step.point, status, history, step.precise)
