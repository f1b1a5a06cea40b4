"""A check of the KKT conditions after the ascent, which trusts nothing that the solver worked out.

Each coefficient is asked what a Newton step of its own would gain. The ascent can be misled where
a few saturated rows, such as those with a fill value, hold nearly all of a column's curvature. Then
the step that ignores them is tried, and the ascent resumes from there.
"""

import numpy as np

from mapreg._linalg.factors import EPS, NonFiniteError, reciprocal
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._solvers.driver import Result, Settings, Status
from mapreg._solvers.maximise import maximise
from mapreg._solvers.subproblem.base import SLACK
from mapreg._typing import Array

MAX_RESUMED = 20
VANISHED = 1e-130  # a gradient so small that its column's squares must have underflowed
UNSETTLED = 1e-2  # a change of score, on rows too light to show in the loss, that is too much


def verified(objective: LogPosterior, result: Result, settings: Settings) -> Result:
    """The result, or a better one; its status is STALLED if it fails the check twice."""
    checked = _checked(objective, result, settings)
    refuted = result.status is Status.CONVERGED and checked.status is Status.STALLED
    if not (refuted and settings.newton):
        return checked
    # A factor kept from earlier steps can hide a direction whose curvature has faded since.
    later = maximise(objective, checked.point.theta, settings)
    if later.status is not Status.CONVERGED:
        return checked
    return _checked(objective, later._replace(history=checked.history + later.history), settings)


def _checked(objective: LogPosterior, result: Result, settings: Settings) -> Result:
    log_likelihood, penalty = objective
    if log_likelihood.likelihood.positive and not log_likelihood.null.exists:  # y is all zeros
        return result._replace(status=Status.UNBOUNDED)
    # Conjugate gradients on a quadratic stop on this very gradient, so it is not found again.
    if objective.quadratic and penalty.smooth and not objective.plan(penalty.mean).factorises:
        return result
    for _ in range(MAX_RESUMED):
        if result.status not in (Status.CONVERGED, Status.UNBOUNDED):
            return result
        point = result.point
        scale = objective.loss_scale(result.history[-1])
        hessian = result.hessian or log_likelihood.hessian(point, log_likelihood.plan)
        slack = max(SLACK * settings.tol, 1e-8) * scale
        light = log_likelihood.light_spread
        rough = hessian.rough_diagonal
        # Huge coefficients that cancel leave the scores too few digits for any check.
        if (
            result.status is Status.CONVERGED
            and EPS**2 * (rough @ point.theta**2) > 1e-10 * log_likelihood.null.loss > 0
        ):
            return result._replace(status=Status.STALLED)
        unseen = (rough + penalty.precision == 0) & (abs(objective.gradient(point)) > penalty.l1)
        if light is None and not unseen.any() and _steps(objective, point, rough)[1].max() <= slack:
            return result
        diagonal = hessian.diagonal
        if (start := _past_saturated_rows(objective, point, diagonal, slack)) is None:
            break
        later = maximise(objective, start, settings)
        result = later._replace(history=result.history + later.history)
    steps, increases = _steps(objective, point, diagonal)
    vanished = (diagonal == 0) & penalty.flat & (point.gradient != 0)
    if (abs(point.gradient[vanished]) < VANISHED).any() and result.status is Status.CONVERGED:
        raise NonFiniteError("X holds numbers too small to square.")
    rounding = (100 * EPS) ** 2 * (diagonal @ point.theta**2)
    short = increases.max() > slack + rounding
    if light is not None and settings.tol <= UNSETTLED**4:
        short |= (log_likelihood.layout.table(abs(steps)) * light).max() > UNSETTLED
    failed = short and result.status is Status.CONVERGED
    return result._replace(status=Status.STALLED) if failed else result


def _steps(objective: LogPosterior, point: Point, diagonal: Array) -> tuple[Array, Array]:
    """Each coefficient's own proximal Newton step, and the increase that it promises."""
    penalty = objective.penalty
    theta = point.theta
    curvature = diagonal + penalty.hessian_bound(theta)
    gradient = objective.gradient(point)
    lengths = penalty.even(reciprocal(curvature))
    steps = penalty.proximal(theta + lengths * gradient, lengths) - theta
    return steps, steps**2 * curvature / 2


def _past_saturated_rows(
    objective: LogPosterior, point: Point, diagonal: Array, slack: float
) -> Array | None:
    """A better theta, if one coefficient's step on the other rows alone finds one."""
    log_likelihood, penalty = objective
    if (rest := log_likelihood.unsaturated(point)) is None:
        return None
    here = rest.at(point.theta)
    unsaturated = rest.hessian(here, rest.plan).diagonal
    steps, increases = _steps(LogPosterior(rest, penalty), here, unsaturated)
    misled = np.flatnonzero((unsaturated < 1e-3 * diagonal) & (increases > slack))
    for place in misled[np.argsort(-increases[misled])][:MAX_RESUMED]:
        theta = point.theta.copy()
        theta[place] += steps[place] / 2
        if objective.value(log_likelihood.at(theta)) > objective.value(point) + slack / 4:
            return theta
    return None
