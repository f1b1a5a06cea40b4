"""A quadratic log-likelihood from its sufficient statistics, which need no rows."""

import numpy as np

from mapreg._likelihoods import Family
from mapreg._linalg.hessian import DenseHessian, Hessian
from mapreg._linalg.sparse_gram import SparseGram
from mapreg._objective.log_likelihood import LogLikelihood, NullModel, Point
from mapreg._objective.origin import Origin
from mapreg._planner.costs import Size
from mapreg._planner.plan import Plan
from mapreg._typing import Array


class GramLogLikelihood(LogLikelihood):
    """-null_loss + slope @ theta - theta @ gram @ theta / 2."""

    def __init__(
        self,
        likelihood: Family,
        gram: Hessian,
        slope: Array,
        null_loss: float,
        origin: Origin,
    ) -> None:
        width = len(slope)
        size = Size(width, width, form="gram")
        if isinstance(gram, SparseGram):
            size = Size(width, width, gram.raw.nnz, sparse=True, form="gram")
        elif gram.has_root:
            size = Size(len(gram.root()), width, form="qr")
        super().__init__(likelihood, size, origin)
        self.gram = gram
        self.slope = slope
        self._null = NullModel(np.zeros(1), null_loss)

    @property
    def null(self) -> NullModel:
        return self._null

    def at(self, theta: Array) -> Point:
        gradient = self.slope - self.gram.times(theta)
        value = float((self.slope + gradient) @ theta) / 2 - self.null.loss
        return Point(theta, min(value, 0.0), lambda: gradient)

    def hessian(self, point: Point, plan: Plan, unidentified: Array | None = None) -> Hessian:
        return self.gram

    def information(self, point: Point, unidentified: Array | None = None) -> Hessian:
        return self.gram

    def of_columns(self, columns: Array) -> LogLikelihood:
        parts = self.gram.restricted(columns), self.slope[columns], self.null.loss
        return GramLogLikelihood(self.likelihood, *parts, self.origin.of_columns(columns))


class QRLogLikelihood(GramLogLikelihood):
    """-(norm(target - root @ theta)**2 + unexplained) / 2, which keeps twice the digits."""

    def __init__(
        self,
        likelihood: Family,
        gram: DenseHessian,
        target: Array,
        unexplained: float,
        origin: Origin,
    ) -> None:
        self.root = gram.root()
        self.target = target
        self.unexplained = unexplained
        null_loss = (float(target @ target) + unexplained) / 2
        super().__init__(likelihood, gram, target @ self.root, null_loss, origin)

    def at(self, theta: Array) -> Point:
        residual = self.target - self.root @ theta
        value = -(float(residual @ residual) + self.unexplained) / 2
        return Point(theta, value, lambda: residual @ self.root)

    def restricted(self, point: Point, columns: Array) -> tuple[LogLikelihood, Point]:
        held = point.theta.copy()
        held[columns] = 0
        gram = DenseHessian(root=self.root.take(columns, axis=1))
        target = self.target - self.root @ held
        origin = self.origin.of_columns(columns)
        part = QRLogLikelihood(self.likelihood, gram, target, self.unexplained, origin)
        return part, part.at(point.theta[columns])
