"""Choose a start and a solver, and climb."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mapreg._likelihoods.density import refuse_start
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.plan import Inexactness, Plan
from mapreg._progress import say
from mapreg._solvers.active_newton import ActiveNewton
from mapreg._solvers.cold_start import from_a_subsample
from mapreg._solvers.convergence import ROUGHEST
from mapreg._solvers.driver import MAX_ITER, Result, Settings, Step, ascend
from mapreg._solvers.gradient import accelerated_steps, textbook_steps
from mapreg._solvers.proximal_newton import proximal_newton
from mapreg._solvers.stochastic import stochastic_ascent
from mapreg._solvers.working_set import working_set_steps
from mapreg._typing import Array

SOLVERS = "auto", "natural", "gradient", "sgd"
FIRST_ORDER_MAX_ITER = 20_000
FEW_STEPS = 36  # fewer had better all be Newton's


def maximise(objective: LogPosterior, start: Array | None, settings: Settings) -> Result:
    """Climb from `start`, or from the solver's own choice if that is None."""
    log_likelihood, penalty = objective
    tol = settings.tol
    limit = settings.max_iter or FIRST_ORDER_MAX_ITER
    if settings.learning_rate is not None and settings.solver != "sgd":
        steps = textbook_steps(objective, start, settings.learning_rate, tol)
        return ascend(objective, steps, tol, limit, settings.verbose)
    if not penalty.concave and settings.validation_fraction is None:
        gaussian = LogPosterior(log_likelihood, penalty.concave_stand_in())
        start = maximise(gaussian, start, Settings(tol=tol)).point.theta
    if start is None and settings.validation_fraction is None:
        start = _graduated_start(objective)
    if settings.solver != "sgd":
        start = _least_norm_start(objective, start, tol)
    point, cold = _first_point(objective, start)
    plan = objective.plan(point.theta, settings.rough)
    few_steps = limit < FEW_STEPS or (tol >= ROUGHEST and penalty.smooth)
    if plan.compiled and (few_steps or not _is_tame(objective)):
        plan = replace(plan, compiled=False)
    if settings.verbose:
        say(f"plan: {plan}")
    if settings.solver == "sgd":
        return stochastic_ascent(objective, point, settings)
    if settings.solver == "gradient":
        steps = accelerated_steps(objective, point, tol)
    else:
        steps = _newton_steps(objective, point, plan, tol, cold)
    del point  # it holds vectors as long as X
    limit = (settings.max_iter or MAX_ITER) if settings.newton else limit
    return ascend(objective, steps, tol, limit, settings.verbose)


def _newton_steps(
    objective: LogPosterior, point: Point, plan: Plan, tol: float, cold: bool
) -> Iterator[Step]:
    """The compiled steps, and then the careful ones unless those have reached a verdict."""
    hessian = None
    if cold and plan.subsample and not plan.working_set:
        point, hessian = from_a_subsample(objective, point, plan.subsample)
    if plan.compiled:
        newton = ActiveNewton(objective.log_likelihood, tol)
        if hessian:
            newton.start_with(objective.penalty, hessian)
        for step in newton.steps(objective.penalty, point, point.gradient):
            point = step.point
            yield step
            del step
        del newton
        plan = objective.plan(point.theta, plan.rough)
    steps = (working_set_steps if plan.working_set else proximal_newton)(
        objective, point, plan, tol
    )
    del point  # it holds vectors as long as X
    yield from steps


def _is_tame(objective: LogPosterior) -> bool:
    """Whether it has one mode, which shows in its value, and a penalty that the kernels know."""
    log_likelihood, penalty = objective
    concave = penalty.concave and not log_likelihood.likelihood.redescending
    return concave and (penalty.separable or penalty.smooth) and log_likelihood.light_spread is None


def _first_point(objective: LogPosterior, start: Array | None) -> tuple[Point, bool]:
    """Where to begin, and whether that is a cold start.

    Coefficients from other data, or a prior's means on raw columns, can saturate the scores, from
    where every step is a short one. Then the null model is the better start.
    """
    log_likelihood, penalty = objective
    null = log_likelihood.start()
    cold = start is None
    point = log_likelihood.at(penalty.clip(null + penalty.mean if start is None else start))
    if log_likelihood.quadratic:
        return point, cold
    sane = log_likelihood.nonpositive and -point.value <= 2 * log_likelihood.null.loss
    if (penalty.off_centre or not cold) and not sane:
        plain = log_likelihood.at(penalty.clip(null))
        if np.isfinite(plain.value) and not objective.value(point) > objective.value(plain):
            point = plain
            cold = True
    if not np.isfinite(point.value):
        log_likelihood.require_finite_scores(point)
        refuse_start(log_likelihood.likelihood)
    return point, cold


def _graduated_start(objective: LogPosterior) -> Array | None:
    """The mode at a wider scale, if most rows are far in a tail (Blake and Zisserman 1987)."""
    log_likelihood, likelihood = objective.log_likelihood, objective.log_likelihood.likelihood
    variance = likelihood.parameter.variance
    if not (likelihood.redescending and variance and log_likelihood.nonpositive):
        return None
    point = log_likelihood.at(objective.penalty.clip(log_likelihood.start()))
    squares, weight = log_likelihood.over_rows(likelihood.estimating_sums, point)
    if not squares > 2 * variance * weight:
        return None
    wider = log_likelihood.under(likelihood.with_variance(16 * variance))
    return maximise(LogPosterior(wider, objective.penalty), None, Settings(tol=1e-5)).point.theta


def _least_norm_start(objective: LogPosterior, start: Array | None, tol: float) -> Array | None:
    """If a flat, bounded prior leaves the optimum open, the fit under a faint Gaussian one.

    That has no part along the directions that the data cannot see, and later steps add none.
    Without bounds a factor finds the least norm by itself.
    """
    log_likelihood, penalty = objective
    if not (log_likelihood.quadratic and not penalty.smooth and penalty.flat.all()):
        return start
    if log_likelihood.plan.matrix_at > Inexactness.SLIGHT:
        return start
    point = log_likelihood.at(penalty.clip(log_likelihood.start()))
    hessian = log_likelihood.information(point)
    diagonal = hessian.diagonal
    if hessian.factor(penalty.precision).rank == np.count_nonzero(diagonal):
        return start
    # Above rounding, and too little to change which bounds hold.
    precision = np.full(len(diagonal), 1e-7 * diagonal[diagonal > 0].min())
    precision[: log_likelihood.origin.intercept] = 0
    faint = LogPosterior(log_likelihood, replace(penalty, precision=precision))
    steps = proximal_newton(faint, point, faint.plan(point.theta), tol)
    return ascend(faint, steps, tol).point.theta
