"""First-order steps. The Newton decrement only judges when they have arrived."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from mapreg._linalg.factors import reciprocal
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._solvers.driver import Step
from mapreg._solvers.line_search import line_search
from mapreg._solvers.proximal_newton import newton_direction, proximal_newton
from mapreg._solvers.subproblem import Direction
from mapreg._typing import Array


class Lookout:
    """Finds the Newton direction, rarely, and only once the steps gain little."""

    def __init__(self, objective: LogPosterior, tol: float) -> None:
        self.objective = objective
        self.tol = tol
        self.next_look = 0

    def arrived(
        self, iteration: int, point: Point, value: float, increase: float, slack: float = 1.0
    ) -> Direction | None:
        """The direction, if it leaves at most `slack` times the tolerance."""
        small = self.tol * self.objective.loss_scale(value)
        if iteration < self.next_look or not abs(increase) <= small + self.objective.rounding(
            value
        ):
            return None
        self.next_look = iteration + 1 + iteration // 10
        direction = newton_direction(self.objective, point, value, self.tol)
        if direction.decrement + direction.left <= slack * small:
            return direction
        log_likelihood = self.objective.log_likelihood
        if not log_likelihood.nonpositive:  # which raises if NaN is what holds them up
            line = log_likelihood.line(point, direction.target)
            line_search(self.objective, line, value, direction.decrement)
        return None


def last_steps(objective: LogPosterior, point: Point, tol: float) -> Iterator[Step]:
    """Newton steps remove the last of the tolerance, and show whether the optimum is finite."""
    return proximal_newton(objective, point, objective.plan(point.theta), tol)


def accelerated_steps(objective: LogPosterior, point: Point, tol: float) -> Iterator[Step]:
    """FISTA (Beck and Teboulle 2009), in units where each column has like curvature.

    The step grows a little each time and halves when it overshoots.
    """
    log_likelihood, penalty = objective
    hessian = log_likelihood.hessian(point, log_likelihood.plan)
    units = penalty.even(reciprocal(hessian.diagonal + penalty.hessian_bound(point.theta)))
    units[units == 0] = 1e30  # such a coefficient has no gradient: any step takes it to its mean
    lookout = Lookout(objective, tol)
    value = objective.value(point)
    ahead = point
    length = 1.0
    age = 0
    for iteration in count():
        gradient = objective.gradient(ahead)
        floor = _smooth_value(objective, ahead) - objective.rounding(value)
        while True:
            lengths = length * units
            trial = log_likelihood.at(penalty.proximal(ahead.theta + lengths * gradient, lengths))
            move = trial.theta - ahead.theta
            expected = gradient @ move - move @ (move / lengths) / 2
            if _smooth_value(objective, trial) >= floor + expected or length < 1e-20:
                break
            length /= 2
        increase = objective.value(trial) - value
        previous = point.theta
        if increase >= 0 or (age == 0 and np.isfinite(increase)):
            point = trial
            value = objective.value(trial)
            age = age + 1
            length = 1.05 * length
            ahead = log_likelihood.at(
                point.theta + (age - 1) / (age + 2) * (point.theta - previous)
            )
            if not np.isfinite(ahead.value):
                ahead = point
                age = 0
        else:
            ahead = point
            age = 0
        if lookout.arrived(iteration, point, value, np.nan_to_num(increase), slack=100):
            yield from last_steps(objective, point, tol)
            return
        yield Step(point, value)


def _smooth_value(objective: LogPosterior, point: Point) -> float:
    return objective.value(point) + objective.penalty.norms(point.theta)


def textbook_steps(
    objective: LogPosterior, start: Array | None, rate: float, tol: float
) -> Iterator[Step]:
    """`theta += rate * gradient` on the raw columns, then the proximal step."""
    log_likelihood, penalty = objective
    origin = log_likelihood.origin
    rate_given = rate
    rate /= penalty.strength  # the objective is the log-posterior times this
    raw = np.zeros_like(penalty.mean) if start is None else origin.moved(start)
    point = log_likelihood.at(origin.from_raw(origin.table(raw)))
    lookout = Lookout(objective, tol)
    value = objective.value(point)
    first = objective.value(log_likelihood.at(origin.from_raw(origin.table(penalty.clip(raw)))))
    for iteration in count():
        gradient = origin.raw_gradient(objective.gradient(point))
        raw = penalty.proximal(raw + rate * gradient, rate)
        with np.errstate(over="ignore", invalid="ignore"):
            point = log_likelihood.at(origin.from_raw(origin.table(raw)))
            before = value
            value = objective.value(point)
        # A rate that is stable never loses ground, so twice the first loss is past doubt.
        if not value >= first - log_likelihood.loss(first) - 100 * objective.rounding(first):
            raise ValueError(
                f"learning_rate={rate_given:g} is too large: the log-posterior diverged at "
                f"iteration {iteration + 1}. Use learning_rate={_safe_rate(objective):.2g} or "
                "less, standardise the columns, or leave learning_rate=None."
            )
        if direction := lookout.arrived(iteration, point, value, value - before):
            change = log_likelihood.line(point, direction.target).score_change
            yield Step(point, value, direction.decrement + direction.left, change)
        else:
            yield Step(point, value)


def _safe_rate(objective: LogPosterior) -> float:
    """The inverse of the largest raw curvature at zero, by power iteration.

    That is half the rate at which steps diverge, which leaves room for curvature to grow.
    """
    log_likelihood, penalty = objective
    origin = log_likelihood.origin._replace(level=0.0)
    hessian = log_likelihood.hessian(
        log_likelihood.at(np.zeros_like(penalty.mean)), log_likelihood.plan
    )
    ridge = penalty.hessian_bound(penalty.mean)
    vector = np.random.default_rng(0).standard_normal(len(ridge))
    for _ in range(30):
        vector /= np.linalg.norm(vector)
        product = origin.raw_gradient(hessian.times(origin.from_raw(vector))).ravel()
        vector = product + ridge * vector
    return penalty.strength / float(np.linalg.norm(vector))
