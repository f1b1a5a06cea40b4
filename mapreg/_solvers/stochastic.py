"""Steps on shuffled mini-batches. One `Step` is an epoch.

A batch estimates only how the gradient has changed since the epoch began (Johnson and Zhang's
variance reduction). So the noise dies away near the optimum, the step need not, and coefficients
that belong on a kink stay there exactly.
"""

from collections.abc import Iterator
from itertools import count, islice

import numpy as np
from sklearn.utils import check_random_state

from mapreg._linalg import cost
from mapreg._linalg.factors import inverse_root
from mapreg._objective.batches import Batches, split
from mapreg._objective.log_likelihood import LogLikelihood, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._solvers.driver import Result, Settings, Status, Step, ascend
from mapreg._solvers.gradient import Judge
from mapreg._solvers.proximal_newton import promised, proximal_newton
from mapreg._typing import Array

MAX_EPOCHS, MAX_BATCHES = 200, 50_000  # by default, whichever allows more
PATIENCE = 5  # epochs without a better fit to the held-out rows
PROBES = 8  # batches on which the step that would diverge is measured


def stochastic_ascent(objective: LogPosterior, point: Point, settings: Settings) -> Result:
    """Climb to the optimum or, if rows are held out, to where those are fitted best."""
    random, climbed, validation = settings.random_state, objective, None
    if not isinstance(random, np.random.Generator):
        random = check_random_state(random)
    if settings.validation_fraction is not None:
        training, validation = split(objective.term, settings.validation_fraction, random)
        climbed, point = LogPosterior(training, objective.prior), training.at(point.theta)
    batches = Batches(climbed.term, settings.batch_size, random)
    steps = _epochs(climbed, point, batches, settings.learning_rate, settings.tol)
    limit = settings.max_iter or max(MAX_EPOCHS, MAX_BATCHES // batches.count)
    if validation is None:
        return ascend(objective, steps, settings.tol, limit, settings.report)
    watch = _Watch(objective, validation)
    result = ascend(objective, watch.over(steps), settings.tol, limit, settings.report)
    cut = len(result.history) == limit and limit - watch.best_epoch < PATIENCE
    status = Status.OUT_OF_ITERATIONS if cut else Status.STOPPED_EARLY
    return Result(watch.best, status, result.history[: watch.best_epoch], True)


class _Watch:
    """Passes steps on, valued on all the rows, until the held-out ones stop gaining."""

    best: Point
    best_epoch = 0

    def __init__(self, objective: LogPosterior, validation: LogLikelihood) -> None:
        self.objective, self.validation = objective, validation

    def over(self, steps: Iterator[Step]) -> Iterator[Step]:
        highest = -np.inf
        for epoch, step in enumerate(steps, start=1):
            point = self.objective.term.at(step.point.theta)
            held_out = self.validation.at(point.theta).value
            if held_out > highest * (1 - 1e-6):  # a gain too small to matter ends the fit too
                highest, self.best, self.best_epoch = held_out, point, epoch
            yield Step(point, self.objective.value(point))
            if epoch - self.best_epoch >= PATIENCE:
                return


def _epochs(
    objective: LogPosterior, point: Point, batches: Batches, rate: float | None, tol: float
) -> Iterator[Step]:
    """An epoch that loses ground is undone and cuts the step; one that gains restores a little."""
    term, prior = objective
    judge, value, share = Judge(objective, tol), objective.value(point), 1.0
    for epoch in count():
        # Hessian that varies does so mostly in the first epochs.
        if epoch == 0 or (epoch.bit_count() == 1 and not objective.quadratic):
            units = _units(objective, point.theta, batches)
            full = units * (rate or _diverging_rate(objective, point.theta, batches, units) / 4)
        theta, lengths = point.theta, share * full
        with np.errstate(over="ignore", invalid="ignore"):
            for batch in batches:
                gradient = point.gradient + batch.gradient_change(point.theta, theta)
                gradient += prior.gradient(theta)
                theta = prior.proximal(theta + lengths * gradient, lengths)
            trial = term.at(theta) if np.isfinite(theta).all() else None
            gain = -np.inf if trial is None else objective.value(trial) - value
        if trial is not None and gain > 0:
            point, value, share = trial, objective.value(trial), min(1.1 * share, 1)
        else:
            share /= 2 if gain > -term.null_loss else 10
        left, reach = judge.left(epoch, point, value, gain if np.isfinite(gain) else np.inf), 0.0
        if left <= tol * objective.loss_scale(value):
            if term.curvature(point).factor_seconds < cost.NEGLIGIBLE:  # then finish exactly
                yield from proximal_newton(objective, point, tol)
                return
            reach = term.line(point, promised(objective, point, value, tol).target).reach
        yield Step(point, value, left, reach)


def _units(objective: LogPosterior, theta: Array, batches: Batches) -> Array:
    """Each coefficient's inverse curvature in the batch where that is greatest.

    The mean would do for a dense column, but a rare one overshoots in the batch that holds it.
    """
    diagonal = np.zeros_like(theta)
    for batch in batches:
        np.maximum(diagonal, batch.diagonal(theta), out=diagonal)
    units = inverse_root(diagonal + objective.prior.curvature(theta)) ** 2
    # With no curvature there is no gradient either: any step takes it to its kink.
    units[(units == 0) & (objective.prior.l1 > 0)] = 1e30
    return units


def _diverging_rate(objective: LogPosterior, theta: Array, batches: Batches, units: Array) -> float:
    """Two over the largest scaled curvature of a few batches, by power iteration."""
    scale, ridge, largest = np.sqrt(units), objective.prior.curvature(theta), 1.0
    nudge = 1e-5 * (objective.term.null_loss or 1.0) ** 0.5  # far inside the quadratic's range
    for batch in islice(batches, PROBES):
        vector = batches.random.standard_normal(len(theta))
        for _ in range(10):
            move = scale * vector * nudge / (np.linalg.norm(vector) or 1)
            vector = scale * (ridge * move - batch.gradient_change(theta, theta + move)) / nudge
        largest = max(largest, float(np.linalg.norm(vector)))
    return 2 / largest
