"""Log-likelihoods that are quadratics, and so need no data."""

from mapreg._linalg.curvature import Curvature, MatrixCurvature
from mapreg._objective.term import Origin, Point, Term
from mapreg._typing import Array


class QuadraticTerm(Term):
    """-null_loss + slope @ theta - theta @ curvature @ theta / 2."""

    quadratic = True

    def __init__(
        self, curvature: MatrixCurvature, slope: Array, null_loss: float, origin: Origin
    ) -> None:
        self._curvature, self.slope, self.null_loss = curvature, slope, null_loss
        self.origin, self.shape = origin, (1, len(slope))

    def at(self, theta: Array) -> Point:
        gradient = self.slope - self._curvature.times(theta)
        value = float((self.slope + gradient) @ theta) / 2 - self.null_loss
        return Point(theta, min(value, 0.0), lambda: gradient)

    def curvature(self, point: Point, exact: bool = False) -> Curvature:
        return self._curvature


class LeastSquaresTerm(QuadraticTerm):
    """-(norm(target - root @ theta)**2 + unexplained) / 2, which keeps twice the digits."""

    def __init__(
        self, curvature: MatrixCurvature, target: Array, unexplained: float, origin: Origin
    ) -> None:
        self.root, self.target, self.unexplained = curvature.root(), target, unexplained
        null_loss = (float(target @ target) + unexplained) / 2
        super().__init__(curvature, target @ self.root, null_loss, origin)

    def at(self, theta: Array) -> Point:
        residual = self.target - self.root @ theta
        value = -(float(residual @ residual) + self.unexplained) / 2
        return Point(theta, value, lambda: residual @ self.root)
