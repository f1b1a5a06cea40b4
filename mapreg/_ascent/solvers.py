"""Choose the steps, and climb."""

from mapreg._ascent.gradient import accelerated_steps, textbook_steps
from mapreg._ascent.loop import Result, Settings, ascend
from mapreg._ascent.natural import MAX_ITER, natural_steps
from mapreg._ascent.stochastic import stochastic_ascent
from mapreg._ascent.working_set import working_set_steps
from mapreg._objective.log_posterior import LogPosterior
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
    point = None if start is None else term.at(prior.clip(start))
    # A start from other data can saturate the scores, from where every step is a short one.
    if point is None or not (term.quadratic or point.value >= -2 * term.null_loss):
        cold = term.at(prior.clip(term.start() + prior.mean))
        if point is None or not objective.value(point) > objective.value(cold):
            point, start = cold, None
        del cold
    if settings.solver == "sgd":
        return stochastic_ascent(objective, point, settings)
    if settings.solver == "gradient":
        steps = accelerated_steps(objective, point, tol)
    elif term.narrows and not prior.smooth:
        steps, limit = working_set_steps(objective, point, tol), MAX_ITER
    else:
        steps, limit = natural_steps(objective, point, tol, cold=start is None), MAX_ITER
    del point  # it holds vectors as long as X
    return ascend(objective, steps, tol, settings.max_iter or limit, settings.report)
