"""Choose the steps, and climb."""

from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._solvers.driver import Result, Settings, ascend
from mapreg._solvers.gradient import accelerated_steps, textbook_steps
from mapreg._solvers.least_norm import least_norm_start
from mapreg._solvers.proximal_newton import MAX_ITER, proximal_newton
from mapreg._solvers.stochastic import stochastic_ascent
from mapreg._solvers.working_set import working_set_steps
from mapreg._typing import Array

SOLVERS = "auto", "natural", "gradient", "sgd"
FIRST_ORDER_MAX_ITER = 20_000


def maximise(objective: LogPosterior, start: Array | None, settings: Settings) -> Result:
    """Climb from `start`, or from the solver's own choice if that is None."""
    term, prior = objective
    tol, limit = settings.tol, FIRST_ORDER_MAX_ITER
    if settings.learning_rate is not None and settings.solver != "sgd":
        steps = textbook_steps(objective, start, settings.learning_rate, tol)
        return ascend(objective, steps, tol, settings.max_iter or limit, settings.report)
    if not prior.concave and settings.validation_fraction is None:
        gaussian = LogPosterior(term, prior.concave_stand_in())
        start = maximise(gaussian, start, Settings(tol=tol)).point.theta
    if settings.solver != "sgd":
        start = least_norm_start(objective, start, tol)
    point, cold = _first_point(objective, start)
    if settings.solver == "sgd":
        return stochastic_ascent(objective, point, settings)
    if settings.solver == "gradient":
        steps = accelerated_steps(objective, point, tol)
    elif term.narrows and not prior.smooth:
        steps, limit = working_set_steps(objective, point, tol), MAX_ITER
    else:
        steps, limit = proximal_newton(objective, point, tol, cold=cold), MAX_ITER
    del point  # it holds vectors as long as X
    return ascend(objective, steps, tol, settings.max_iter or limit, settings.report)


def _first_point(objective: LogPosterior, start: Array | None) -> tuple[Point, bool]:
    """Where to begin, and whether that is a cold start.

    Coefficients from other data, or a prior's means on raw columns, can saturate the scores, from
    where every step is a short one. Then the best fit that ignores X is the better start.
    """
    term, prior = objective
    point = term.at(prior.clip(term.start() + prior.mean if start is None else start))
    guessed = start is not None or prior.off_centre
    if guessed and not term.quadratic and not point.value >= -2 * term.null_loss:
        plain = term.at(prior.clip(term.start()))
        if not objective.value(point) > objective.value(plain):
            return plain, True
    return point, start is None
