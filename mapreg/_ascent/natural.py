"""Natural steps: maximise a local quadratic model plus the prior, then search along the way."""

from collections.abc import Generator, Iterator

import numpy as np

from mapreg._ascent.loop import TRUSTED_REACH, Status, Step, ascend
from mapreg._ascent.model import Model, Proposal
from mapreg._ascent.proposals import propose
from mapreg._linalg import cost
from mapreg._linalg.curvature import Curvature
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.term import Line, Point
from mapreg._typing import Array

MAX_ITER = 500
FUTILE = 1e-9  # a gain, as a share of the null loss, for which no finite optimum moves a score far


def natural_steps(
    objective: LogPosterior, point: Point, tol: float, cold: bool = False
) -> Iterator[Step]:
    term, prior = objective
    if cold:
        point = yield from _steps_from_a_sample(objective, point, tol)
    value, last_size, futile = objective.value(point), np.inf, 0
    can_recede = bool(prior.flat.reshape(term.shape)[:, term.origin.intercept :].any())
    while True:
        curvature = term.curvature(point)
        proposal = propose(Model(objective, point, curvature), value, tol)
        line = term.line(point, proposal.target)
        found = _search(objective, line, value, proposal.gain, prior.smooth and not can_recede)
        if found is None:
            yield Step(point, value, proposal.gain * 1e-2, line.reach, precise=proposal.precise)
            return
        # Newton's error is second order in the change of curvature along the step.
        error = 1 if prior.curved else min(line.reach / 2 + curvature.error, 1) ** 2
        left = max(proposal.left, proposal.gain * error)
        size = _relative_size(curvature, point.theta, proposal.target, objective.quadratic)
        settled = size <= tol**0.5 or (size > 0.95 * last_size and not prior.curved)
        receding = line.reach > TRUSTED_REACH and proposal.gain < FUTILE * term.null_loss
        futile = futile + 1 if can_recede and receding else 0
        (point, value), last_size, reach = found, size, line.reach
        del line, curvature, found  # each holds vectors as long as X
        yield Step(point, value, left, reach, settled, proposal.precise, futile >= 3)


def promised(objective: LogPosterior, point: Point, value: float, tol: float) -> Proposal:
    """What a natural step from here would gain."""
    return propose(Model(objective, point, objective.term.curvature(point)), value, tol)


def _relative_size(curvature: Curvature, theta: Array, target: Array, quadratic: bool) -> float:
    """The step against the coefficients, in each column's units; zero if a further one is dear.

    Under a weak prior a coefficient can be far out while the gain is already nothing.
    """
    if not curvature.explicit or not (quadratic or curvature.factor_seconds < 5 * cost.NEGLIGIBLE):
        return 0.0
    units = curvature.rough_diagonal
    whole = float(units @ target**2)
    return (float(units @ (target - theta) ** 2) / whole) ** 0.5 if whole else 0.0


def _search(
    objective: LogPosterior, line: Line, value: float, gain: float, may_lengthen: bool
) -> tuple[Point, float] | None:
    """Halve the step until it delivers some of its promise; double it if it beats that."""
    rounding = 1e-14 * (objective.term.null_loss - value)
    length, point = 1.0, line.at(1.0)
    reached = objective.value(point)
    if objective.quadratic:
        return point, reached
    while not reached - value >= 1e-4 * length * gain - rounding:
        # No score needs to move by hundreds at once, so skip the halvings down to there.
        length = min(length / 2, 100 / max(line.reach, 1))
        if length * max(line.reach, 1) < 1e-10:
            return None
        point = line.at(length)
        reached = objective.value(point)
    while may_lengthen and 1 <= length < 8 and reached - value > 1.15 * gain + rounding:
        length *= 1.6
        further = line.at(length)
        if not objective.value(further) > reached:
            break
        point, reached = further, objective.value(further)
    return point, reached


def _steps_from_a_sample(
    objective: LogPosterior, point: Point, tol: float
) -> Generator[Step, None, Point]:
    """Fit a sample of the rows, then keep its curvature for as long as that makes fast progress.

    These steps claim nothing about what is left: the exact ones after them decide.
    """
    term, prior = objective
    sample = term.sample()
    if sample is None:
        return point
    rough = LogPosterior(sample, prior)
    first = ascend(rough, natural_steps(rough, sample.at(point.theta), 1e-4), 1e-4, 15)
    if first.status is not Status.CONVERGED:
        return point
    curvature, trial = sample.curvature(first.point), term.at(first.point.theta)
    value, last_gain = objective.value(trial), np.inf
    if not value > objective.value(point):
        return point
    point = trial
    del trial
    while True:
        proposal = propose(Model(objective, point, curvature), value, tol)
        if not 1e4 * tol * objective.yardstick(value) < proposal.gain < last_gain / 5:
            return point
        found = _search(objective, term.line(point, proposal.target), value, proposal.gain, False)
        if found is None:
            return point
        (point, value), last_gain = found, proposal.gain
        yield Step(point, value)
