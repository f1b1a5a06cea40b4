"""Steps on shuffled mini-batches. One `Step` is an epoch.

A batch estimates only how the gradient has changed since the epoch began (Johnson and Zhang 2013;
Xiao and Zhang 2014). So the noise dies away near the optimum, the step need not, and coefficients
that belong at zero stay there exactly.
"""

from collections.abc import Iterator
from itertools import count, islice

import numpy as np
from sklearn.utils import check_random_state

from mapreg._linalg.factors import reciprocal
from mapreg._objective.batches import Batches, split
from mapreg._objective.log_likelihood import LogLikelihood, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._solvers.driver import Result, Settings, Status, Step, ascend
from mapreg._solvers.gradient import Lookout, last_steps
from mapreg._typing import Array

MAX_EPOCHS, MAX_BATCHES = 200, 50_000  # by default, whichever allows more
PATIENCE = 5  # epochs without a better fit to the held-out rows
PROBES = 8  # batches on which the step that would diverge is measured


def stochastic_ascent(objective: LogPosterior, point: Point, settings: Settings) -> Result:
    """Climb to the optimum or, if rows are held out, to where those are fitted best."""
    random = settings.random_state
    climbed = objective
    validation = None
    if not isinstance(random, np.random.Generator):
        random = check_random_state(random)
    if settings.validation_fraction is not None:
        training, validation = split(objective.log_likelihood, settings.validation_fraction, random)
        climbed = LogPosterior(training, objective.penalty)
        point = training.at(point.theta)
    batches = Batches(climbed.log_likelihood, settings.batch_size, random)
    steps = _epochs(climbed, point, batches, settings.learning_rate, settings.tol)
    limit = settings.max_iter or max(MAX_EPOCHS, MAX_BATCHES // batches.count)
    if validation is None:
        return ascend(objective, steps, settings.tol, limit, settings.verbose)
    stopping = _EarlyStopping(objective, validation)
    result = ascend(objective, stopping.over(steps), settings.tol, limit, settings.verbose)
    cut = len(result.history) == limit and limit - stopping.best_epoch < PATIENCE
    status = Status.OUT_OF_ITERATIONS if cut else Status.STOPPED_EARLY
    return Result(stopping.best, status, result.history[: stopping.best_epoch])


class _EarlyStopping:
    """Passes steps on, valued on all the rows, until the held-out ones stop gaining."""

    best: Point
    best_epoch = 0

    def __init__(self, objective: LogPosterior, validation: LogLikelihood) -> None:
        self.objective, self.validation = objective, validation

    def over(self, steps: Iterator[Step]) -> Iterator[Step]:
        highest = -np.inf
        for epoch, step in enumerate(steps, start=1):
            point = self.objective.log_likelihood.at(step.point.theta)
            held_out = self.validation.at(point.theta).value
            # An increase too small to matter ends the fit too.
            if held_out > highest + 1e-6 * self.validation.loss(held_out):
                highest, self.best, self.best_epoch = held_out, point, epoch
            yield Step(point, self.objective.value(point))
            if epoch - self.best_epoch >= PATIENCE:
                return


def _epochs(
    objective: LogPosterior, point: Point, batches: Batches, rate: float | None, tol: float
) -> Iterator[Step]:
    """An epoch that loses ground is undone and cuts the step; one that gains restores a little."""
    log_likelihood, penalty = objective
    lookout = Lookout(objective, tol)
    value = objective.value(point)
    share = 1.0
    for epoch in count():
        # Hessian that varies does so mostly in the first epochs.
        if epoch == 0 or (epoch.bit_count() == 1 and not objective.quadratic):
            units = _units(objective, point.theta, batches)
            full = units * (rate or _diverging_rate(objective, point.theta, batches, units) / 4)
        theta = point.theta
        lengths = share * full
        with np.errstate(over="ignore", invalid="ignore"):
            for batch in batches:
                gradient = point.gradient + batch.gradient_change(point.theta, theta)
                gradient += penalty.gradient(theta)
                theta = penalty.proximal(theta + lengths * gradient, lengths)
            trial = log_likelihood.at(theta) if np.isfinite(theta).all() else None
            increase = -np.inf if trial is None else objective.value(trial) - value
        if trial is not None and increase > -objective.rounding(value):
            point = trial
            value = objective.value(trial)
            share = min(1.1 * share, 1)
        else:
            share /= 2 if increase > -log_likelihood.null.loss else 10
        if lookout.arrived(epoch, point, value, np.nan_to_num(increase, neginf=np.inf)):
            yield from last_steps(objective, point, tol)
            return
        yield Step(point, value)


def _units(objective: LogPosterior, theta: Array, batches: Batches) -> Array:
    """Each coefficient's inverse curvature in the batch where that is greatest.

    The mean would do for a dense column, but a rare one overshoots in the batch that holds it.
    """
    diagonal = np.zeros_like(theta)
    for batch in batches:
        np.maximum(diagonal, batch.diagonal(theta), out=diagonal)
    units = reciprocal(diagonal + objective.penalty.hessian_bound(theta))
    # With no curvature there is no gradient either: any step takes it to its mean.
    units[(units == 0) & (objective.penalty.l1 > 0)] = 1e30
    return objective.penalty.even(units)


def _diverging_rate(objective: LogPosterior, theta: Array, batches: Batches, units: Array) -> float:
    """Two over the largest scaled curvature of a few batches, by power iteration."""
    scale = np.sqrt(units)
    ridge = objective.penalty.hessian_bound(theta)
    largest = 1.0
    nudge = (
        1e-5 * (objective.log_likelihood.null.loss or 1.0) ** 0.5
    )  # far inside the quadratic's range
    for batch in islice(batches, PROBES):
        vector = batches.random.standard_normal(len(theta))
        for _ in range(10):
            move = scale * vector * nudge / (np.linalg.norm(vector) or 1)
            vector = scale * (ridge * move - batch.gradient_change(theta, theta + move)) / nudge
        largest = max(largest, float(np.linalg.norm(vector)))
    return 2 / largest
