"""Natural steps: maximise a local quadratic model plus the prior, then search along the way."""

from collections.abc import Generator, Iterator

import numpy as np

from mapreg._linalg import cost
from mapreg._linalg.hessian import DenseHessian, Hessian
from mapreg._objective.log_likelihood import Line, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._solvers.driver import TRUSTED_REACH, Status, Step, ascend
from mapreg._solvers.subproblem.base import Direction, Subproblem
from mapreg._solvers.subproblem.ladder import propose
from mapreg._typing import Array

MAX_ITER = 500
PATIENCE = 3  # steps in a row that settle whether the ascent is stuck, or has no end
FUTILE = 1e-9  # a gain, as a share of the null loss, for which no finite optimum moves a score far


def proximal_newton(
    objective: LogPosterior, point: Point, tol: float, cold: bool = False
) -> Iterator[Step]:
    term, prior = objective
    if cold:
        point = yield from _steps_from_a_sample(objective, point, tol)
    value, last_size, futile, idle = objective.value(point), np.inf, 0, 0
    can_recede = not term.quadratic and _loose(objective)[:, term.origin.intercept :].any()
    while True:
        model = Subproblem(objective, point, term.curvature(point))
        proposal = propose(model, value, tol)
        line = term.line(point, proposal.target)
        found = _search(objective, line, value, proposal.gain, prior.smooth and not can_recede)
        small = tol * objective.loss_scale(value)
        unmet = max(proposal.gain, proposal.left) > small
        idle = idle + 1 if unmet and found and found[1] - value <= small / 100 else 0
        if found is None or idle >= PATIENCE:
            left = max(proposal.left, proposal.gain / 100)
            yield Step(point, value, left, line.reach, precise=proposal.precise)
            return
        # Newton's error is second order in the change of curvature along the step.
        error = model.curvature.error + (1 if prior.curved else min(line.reach / 2, 1))
        left = max(proposal.left, proposal.gain * error**2) if error < np.inf else error
        if objective.quadratic and proposal.error < 1e-9:  # a second step would change nothing
            left = size = 0.0
        else:
            size = _unsettled(model, proposal.target)
        settled = size <= tol**0.5 or (size > 0.95 * last_size and not prior.curved)
        receding = (
            can_recede and line.reach > TRUSTED_REACH and _recedes(objective, point, proposal)
        )
        futile = futile + 1 if receding else 0
        (point, value), last_size, reach = found, size, line.reach
        del line, model, found  # each holds vectors as long as X
        yield Step(point, value, left, reach, settled, proposal.precise, futile >= PATIENCE)


def promised(objective: LogPosterior, point: Point, value: float, tol: float) -> Direction:
    """What a natural step from here would gain."""
    return propose(Subproblem(objective, point, objective.term.curvature(point)), value, tol)


def _loose(objective: LogPosterior) -> Array:
    """The coefficients that the prior lets go to infinity, with a row for each score."""
    term, prior = objective
    return np.reshape(prior.flat & (np.isinf(prior.lower) | np.isinf(prior.upper)), term.shape)


def _recedes(objective: LogPosterior, point: Point, proposal: Direction) -> bool:
    """Whether a long step gains nothing, and only loose coefficients make it long.

    A weak prior lets scores move far too, but not for ever.
    """
    if proposal.gain >= FUTILE * objective.term.null_loss:
        return False
    held = np.where(_loose(objective).ravel(), point.theta, proposal.target)
    return objective.term.line(point, held).reach < TRUSTED_REACH / 3


def _unsettled(model: Subproblem, target: Array) -> float:
    """The step's relative size, or zero if a further one would be dear.

    Under a weak prior a coefficient can be far out while the gain is already nothing.
    """
    curvature = model.curvature
    cheap = model.objective.quadratic or curvature.factor_seconds < 5 * cost.NEGLIGIBLE
    if not (curvature.explicit and cheap):
        return 0.0
    return model.length(target - model.centre) / (model.length(target) or np.inf)


def _search(
    objective: LogPosterior, line: Line, value: float, gain: float, may_lengthen: bool
) -> tuple[Point, float] | None:
    """Halve the step until it delivers some of its promise; lengthen it if it beats that."""
    rounding = 1e-14 * (objective.term.null_loss - value)
    length, point = 1.0, line.at(1.0)
    reached = objective.value(point)
    if objective.quadratic:
        return point, reached
    too_long, factor = 8.0, 1.6
    while not reached - value >= 1e-4 * length * gain - rounding:
        # A step that moves a score by thousands seldom needs only halving, so skip ahead.
        too_long, length, factor = length, min(length / 2, 100 / max(line.reach, 1)), 4
        if length * max(line.reach, 1) < 1e-10:
            return None
        point = line.at(length)
        reached = objective.value(point)
    beaten = may_lengthen and reached - value > 1.15 * gain + rounding
    while (beaten or length < 1) and (length := length * factor) < too_long:
        further = line.at(length)
        if not objective.value(further) > reached:
            break
        point, reached = further, objective.value(further)
    return point, reached


def _fit_of_a_sample(objective: LogPosterior, start: Array) -> tuple[Array, Hessian] | None:
    """The rough mode of a sample and its curvature there, which outlive the sample's rows."""
    sample = objective.term.sample()
    if sample is None:
        return None
    rough = LogPosterior(sample, objective.prior)
    result = ascend(rough, proximal_newton(rough, sample.at(start), 1e-3), 1e-3, 15)
    if result.status is not Status.CONVERGED:
        return None
    return result.point.theta, DenseHessian(sample.curvature(result.point).matrix)


def _steps_from_a_sample(
    objective: LogPosterior, point: Point, tol: float
) -> Generator[Step, None, Point]:
    """Fit a sample of the rows, then keep its curvature for as long as that makes fast progress.

    These steps claim nothing about what is left: the exact ones after them decide.
    """
    term, prior = objective
    found_in_sample = _fit_of_a_sample(objective, point.theta)
    if found_in_sample is None:
        return point
    theta, curvature = found_in_sample
    trial = term.at(theta)
    value, last_gain = objective.value(trial), np.inf
    if not value > objective.value(point):
        return point
    point = trial
    del trial
    term.well_conditioned = curvature.factor(prior.curvature(point.theta)).error < 1e-9
    while True:
        proposal = propose(Subproblem(objective, point, curvature), value, tol)
        if not 1e4 * tol * objective.loss_scale(value) < proposal.gain < last_gain / 5:
            return point
        found = _search(objective, term.line(point, proposal.target), value, proposal.gain, False)
        if found is None:
            return point
        (point, value), last_gain = found, proposal.gain
        yield Step(point, value)
