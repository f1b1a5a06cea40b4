"""A tall fit starts from the mode of a subsample of its rows (Erdogdu and Montanari 2015)."""

from mapreg._linalg.hessian import DenseHessian, Hessian
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._solvers.driver import Status, ascend
from mapreg._solvers.proximal_newton import proximal_newton

TOL = 1e-3


def from_a_subsample(
    objective: LogPosterior, point: Point, n_rows: int
) -> tuple[Point, Hessian | None]:
    """A subsample's mode and its Hessian there; or `point` and None, if that is no better."""
    if (few := objective.log_likelihood.subsample(n_rows)) is None:
        return point, None
    rough = LogPosterior(few, objective.penalty)
    plan = rough.plan(point.theta)
    result = ascend(rough, proximal_newton(rough, few.at(point.theta), plan, TOL), TOL, max_iter=15)
    if result.status is not Status.CONVERGED:
        return point, None
    theta, matrix = result.point.theta, rough.hessian(result.point, plan).of_data.matrix
    del few, rough, result  # so that its rows are gone before the scores of all are made
    trial = objective.log_likelihood.at(theta)
    if not objective.value(trial) > objective.value(point):
        return point, None
    return trial, DenseHessian(matrix).plus(objective.penalty.coupling)
