"""First-order steps. The curvature only judges when they have arrived."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from mapreg._linalg.factors import inverse_root
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._solvers.driver import Step
from mapreg._solvers.proximal_newton import promised, proximal_newton
from mapreg._typing import Array


class Judge:
    """Asks what a natural step would gain, rarely, and only once the steps gain little."""

    def __init__(self, objective: LogPosterior, tol: float) -> None:
        self.objective, self.tol, self.next_look = objective, tol, 0

    def left(self, iteration: int, point: Point, value: float, gain: float) -> float:
        if iteration < self.next_look or abs(gain) > self.tol * self.objective.loss_scale(value):
            return np.inf
        self.next_look = iteration + 1 + iteration // 10
        proposal = promised(self.objective, point, value, self.tol)
        return proposal.gain + proposal.left


def accelerated_steps(objective: LogPosterior, point: Point, tol: float) -> Iterator[Step]:
    """Proximal gradient steps with momentum, in units where each column has like curvature.

    The step grows a little each time and halves when it overshoots. Once only `tol` is left, a
    natural step removes that too, and shows whether the optimum is finite.
    """
    term, prior = objective
    units = inverse_root(term.curvature(point).diagonal + prior.curvature(point.theta)) ** 2
    units[units == 0] = 1e30  # such a coefficient has no gradient: any step takes it to its kink
    judge, value = Judge(objective, tol), objective.value(point)
    ahead, length, age = point, 1.0, 0
    for iteration in count():
        gradient = objective.gradient(ahead)
        floor = _smooth_value(objective, ahead) - 1e-14 * (term.null_loss - value)
        while True:
            lengths = length * units
            trial = term.at(prior.proximal(ahead.theta + lengths * gradient, lengths))
            move = trial.theta - ahead.theta
            expected = gradient @ move - move @ (move / lengths) / 2
            if _smooth_value(objective, trial) >= floor + expected or length < 1e-20:
                break
            length /= 2
        gain, previous = objective.value(trial) - value, point.theta
        if gain >= 0 or age == 0:
            point, value, age, length = trial, objective.value(trial), age + 1, 1.05 * length
            ahead = term.at(point.theta + (age - 1) / (age + 2) * (point.theta - previous))
        else:
            ahead, age = point, 0
        if judge.left(iteration, point, value, gain) <= 100 * tol * objective.loss_scale(value):
            yield from proximal_newton(objective, point, tol)
            return
        yield Step(point, value)


def _smooth_value(objective: LogPosterior, point: Point) -> float:
    prior = objective.prior
    return objective.value(point) + float(prior.l1 @ abs(point.theta - prior.mean))


def textbook_steps(
    objective: LogPosterior, start: Array | None, rate: float, tol: float
) -> Iterator[Step]:
    """`theta += rate * gradient` on the raw columns, then the proximal step."""
    term, prior = objective
    origin, rate_given = term.origin, rate
    rate /= prior.strength  # the objective is the log-posterior times this
    raw = np.zeros_like(prior.mean) if start is None else origin.to_raw(start).ravel()
    point, judge = term.at(origin.from_raw(raw)), Judge(objective, tol)
    value = objective.value(point)
    first = objective.value(term.at(origin.from_raw(prior.clip(raw))))
    for iteration in count():
        gradient = origin.raw_gradient(objective.gradient(point)).ravel()
        raw = prior.proximal(raw + rate * gradient, rate)
        with np.errstate(over="ignore", invalid="ignore"):
            point = term.at(origin.from_raw(raw))
            before, value = value, objective.value(point)
        # A rate that is stable never loses ground, so twice the first loss is past doubt.
        if not value >= 2 * first - 1e-12 * term.null_loss:
            raise ValueError(
                f"learning_rate={rate_given:g} is too large: the log-posterior diverged at "
                f"iteration {iteration + 1}. Use learning_rate={_safe_rate(objective):.2g} or "
                "less, standardise the columns, or leave learning_rate=None."
            )
        left = judge.left(iteration, point, value, value - before)
        reach = 0.0
        if left <= tol * objective.loss_scale(value):
            reach = term.line(point, promised(objective, point, value, tol).target).reach
        yield Step(point, value, left, reach)


def _safe_rate(objective: LogPosterior) -> float:
    """The inverse of the largest raw curvature at zero, by power iteration.

    That is half the rate at which steps diverge, which leaves room for curvature to grow.
    """
    term, prior = objective
    origin = term.origin._replace(level=0.0)
    curvature = term.curvature(term.at(np.zeros_like(prior.mean)))
    ridge = prior.curvature(prior.mean)
    vector = np.random.default_rng(0).standard_normal(len(ridge))
    for _ in range(30):
        vector /= np.linalg.norm(vector)
        product = origin.raw_gradient(curvature.times(origin.from_raw(vector))).ravel()
        vector = product + ridge * vector
    return prior.strength / float(np.linalg.norm(vector))
