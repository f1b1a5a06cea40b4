"""A log-likelihood plus half the log-determinant of its expected information (Firth 1993)."""

from contextlib import suppress

import numpy as np
from scipy.linalg import cholesky, lapack, solve_triangular

from mapreg._caching import cached_property
from mapreg._linalg.factors import inverse_root
from mapreg._linalg.hessian import DenseHessian, Hessian
from mapreg._objective.log_likelihood import Line, LogLikelihood, NullModel, Point
from mapreg._objective.rows import RowsLogLikelihood, RowsPoint
from mapreg._planner.costs import require_memory
from mapreg._planner.plan import Plan
from mapreg._typing import Array

COLLINEAR = 1e-11  # the share of a column's sum of squares that the others leave, if it is none
NUDGE = 1e-4  # of a central difference in a score


class JeffreysPoint(Point):
    def __init__(self, owner: "WithJeffreys", inner: RowsPoint) -> None:
        self.owner = owner
        self.inner = inner
        self.theta = inner.theta
        self.value = -np.inf
        self.weights, self.slopes = owner.row_information(inner.score[0])
        with suppress(np.linalg.LinAlgError):  # which only a wild trial step brings about
            if np.isfinite(inner.value) and self.weights.max() < 1e100:
                self.root = cholesky(owner.design.gram(self.weights), lower=True)
                self.value = inner.value + float(np.log(self.root.diagonal()).sum())

    @cached_property
    def variances(self) -> Array:
        """Those of the rows' scores. Times a row's information, each is its leverage."""
        blocks = self.owner.design.blocks(None)
        whitened = (solve_triangular(self.root, block.T, lower=True) for _, block in blocks)
        return np.concatenate([np.einsum("ji,ji->i", each, each) for each in whitened])

    @cached_property
    def gradient(self) -> Array:
        pulls = self.owner.rows.design.transpose_times((self.variances * self.slopes / 2)[None])
        return np.asarray(self.inner.gradient + pulls[0])


class WithJeffreys(LogLikelihood):
    """The determinant is over the coefficients that are not `fixed`, and do not repeat others."""

    has_mode = True  # Kosmidis and Firth (2021)

    def __init__(self, rows: LogLikelihood, fixed: Array) -> None:
        assert isinstance(rows, RowsLogLikelihood)
        super().__init__(rows.likelihood, rows.size._replace(form="summaries"), rows.origin)
        self.self_concordant = self.nonpositive = False
        self.rows = rows
        require_memory("Jeffreys' prior", len(fixed), "Use a Gaussian prior.")
        gram = rows.design.gram(rows.weights)
        if first := int(rows.design.intercept):
            gram[1:, 1:] -= np.outer(gram[0, 1:], gram[0, 1:]) / gram[0, 0]
        units = (inverse_root(gram.diagonal().clip(0)) * ~fixed)[first:]
        scaled = gram[first:, first:] * units * units[:, None]
        _, order, rank, _ = lapack.dpstrf(scaled, tol=COLLINEAR) if len(units) else (0, units, 0, 0)
        kept = np.append(np.arange(first), np.sort(order[:rank]).astype(int) - 1 + first)
        self.design = rows.design.with_columns(kept)

    def row_information(self, score: Array) -> Array:
        """Each row's weighted expected information, and the slope of that in its score."""
        mass = self.rows.response.mass
        with np.errstate(all="ignore"):
            return np.where(mass, self.likelihood.expected_information(score), 0) * mass

    @property
    def null(self) -> NullModel:
        """There is a mode even where y is all zeros."""
        return self.rows.null._replace(exists=True)

    def at(self, theta: Array) -> JeffreysPoint:
        return JeffreysPoint(self, self.rows.scored(self.rows.at(theta)))

    def line(self, point: Point, target: Array) -> Line:
        assert isinstance(point, JeffreysPoint)
        line = self.rows.line(point.inner, target)
        return line._replace(
            at=lambda length: JeffreysPoint(self, self.rows.scored(line.at(length)))
        )

    def hessian(self, point: Point, plan: Plan, unidentified: Array | None = None) -> Hessian:
        """With the leverages held. What they would add is convex, so a step is never too long."""
        assert isinstance(point, JeffreysPoint)
        rows, score = self.rows, point.inner.score
        below, above = (self.row_information(score[0] + way * NUDGE)[1] for way in (-1, 1))
        squares = point.slopes * (point.slopes / np.where(point.weights, point.weights, 1))
        bends = (squares - (above - below) / (2 * NUDGE)) * point.variances / 2
        curvature = self.likelihood.row_curvature(rows.response, score).diagonal[0]
        mass = rows.response.mass
        return DenseHessian(rows.design.gram((np.where(mass, curvature, 0) * mass + bends).clip(0)))

    def information_matrix(self, point: Point) -> Array:
        """The expected information, as in brglm2."""
        assert isinstance(point, JeffreysPoint)
        return self.rows.design.gram(point.weights)
