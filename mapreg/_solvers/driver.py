"""The one loop and the one stopping rule. A solver is a generator of steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from mapreg._linalg.hessian import Hessian
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.plan import Inexactness
from mapreg._progress import Meter
from mapreg._threads import heed_failures

TOL = 1e-10
MAX_ITER = 500  # Newton steps
TRUSTED_CHANGE = 0.3  # a score that moves further takes the quadratic model out of its depth


class Status(Enum):
    CONVERGED = "converged"
    OUT_OF_ITERATIONS = "out of iterations"
    STALLED = "stalled"  # the quadratic model promises an increase that no step delivers
    UNBOUNDED = "unbounded"  # the log-posterior rises for ever, by less and less
    COLLAPSED = "collapsed"  # the likelihood rises for ever as its scale shrinks
    ROUGH_INTEGRAL = "rough integral"  # the most nodes still leave a random effect's in doubt
    STOPPED_EARLY = "stopped early"  # on purpose, where held-out rows were fitted best


@dataclass(frozen=True)
class Settings:
    solver: str = "auto"
    learning_rate: float | None = None
    max_iter: int | None = None
    tol: float = TOL
    random_state: Any = None
    verbose: bool = False
    batch_size: int | None = None
    validation_fraction: float | None = None  # the share of rows held out, if stopping early
    rough: bool = False  # whether a few products will do, because later rows mend what they miss

    @property
    def newton(self) -> bool:
        return self.solver in ("auto", "natural")


class Step(NamedTuple):
    """Where a solver has got to, and how much it thinks is left."""

    point: Point
    value: float
    left: float = np.inf  # the increase still to be had; infinite if the solver cannot tell
    score_change: float = 0.0  # the largest in this step
    settled: bool = True  # False while another cheap step would still change the coefficients
    inexactness: Inexactness = Inexactness.NONE  # that no form of the Hessian removed
    unbounded: bool = False
    hessian: Hessian | None = None  # the last that was used, if it is as good as one made here
    overshot: bool = False  # whether the next Hessian had better be damped


class Result(NamedTuple):
    point: Point
    status: Status
    history: list[float]
    inexactness: Inexactness = Inexactness.NONE
    hessian: Hessian | None = None
    overshot: bool = False


def ascend(
    objective: LogPosterior,
    steps: Iterator[Step],
    tol: float,
    max_iter: int = MAX_ITER,
    verbose: bool = False,
) -> Result:
    """Take steps until the increase that is left is under `tol` times the loss.

    Neither number changes when a column or y is rescaled. A solver that can do no more ends
    its sequence of steps.
    """
    history: list[float] = []
    meter = Meter(verbose, "iteration")
    for step in islice(steps, max_iter):
        heed_failures()
        history.append(step.value)
        # STALLED stands only if the solver yields nothing more.
        status = Status.OUT_OF_ITERATIONS if len(history) == max_iter else Status.STALLED
        scale = objective.loss_scale(step.value)
        settled = step.settled or len(history) == max_iter
        if step.unbounded:
            status = Status.UNBOUNDED
        elif step.left <= tol * scale and settled and step.score_change <= TRUSTED_CHANGE:
            status = Status.CONVERGED
        if verbose:
            meter(_described(step, scale, tol, status), last=status is not Status.STALLED)
        if status is not Status.STALLED:
            break
    return Result(step.point, status, history, step.inexactness, step.hessian, step.overshot)


def _described(step: Step, scale: float, tol: float, status: Status) -> str:
    """Until the last step, the status is that of an ascent which goes no further."""
    line = f"unnormalised log-posterior {step.value:.12g}"
    if step.left < np.inf and scale > 0:
        line += f", relative gap {abs(step.left) / scale:.1e} (tol {tol:.0e})"
    return line if status is Status.STALLED else f"{line}, {status.value}"
