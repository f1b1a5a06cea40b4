"""Log-likelihoods that are quadratics, and so need no data."""

from mapreg._linalg.hessian import DenseHessian, Hessian
from mapreg._objective.log_likelihood import MANY, LogLikelihood, Origin, Point
from mapreg._typing import Array


class GramLogLikelihood(LogLikelihood):
    """-null_loss + slope @ theta - theta @ curvature @ theta / 2."""

    quadratic = True

    def __init__(
        self, curvature: DenseHessian, slope: Array, null_loss: float, origin: Origin
    ) -> None:
        self.fixed_curvature, self.slope, self.null_loss = curvature, slope, null_loss
        self.origin, self.shape = origin, (1, len(slope))

    def at(self, theta: Array) -> Point:
        gradient = self.slope - self.fixed_curvature.times(theta)
        value = float((self.slope + gradient) @ theta) / 2 - self.null_loss
        return Point(theta, min(value, 0.0), lambda: gradient)

    def curvature(self, point: Point, exact: bool = False) -> Hessian:
        return self.fixed_curvature


class QRLogLikelihood(GramLogLikelihood):
    """-(norm(target - root @ theta)**2 + unexplained) / 2, which keeps twice the digits."""

    def __init__(
        self, curvature: DenseHessian, target: Array, unexplained: float, origin: Origin
    ) -> None:
        self.root, self.target, self.unexplained = curvature.root(), target, unexplained
        null_loss = (float(target @ target) + unexplained) / 2
        super().__init__(curvature, target @ self.root, null_loss, origin)
        self.n_rows, self.narrows = len(target), curvature.wide and self.shape[1] > MANY

    def at(self, theta: Array) -> Point:
        residual = self.target - self.root @ theta
        value = -(float(residual @ residual) + self.unexplained) / 2
        return Point(theta, value, lambda: residual @ self.root)

    def narrowed(self, point: Point, columns: Array) -> tuple[LogLikelihood, Point]:
        held = point.theta.copy()
        held[columns] = 0
        curvature = DenseHessian(root=self.root.take(columns, axis=1))
        target = self.target - self.root @ held
        term = QRLogLikelihood(curvature, target, self.unexplained, self.origin)
        return term, term.at(point.theta[columns])
