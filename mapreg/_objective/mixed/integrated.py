"""The integrated log-likelihood as a function of theta, which any solver and prior can take."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from math import exp, log
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from mapreg._caching import cached_property
from mapreg._likelihoods import Family
from mapreg._linalg.factors import inverse_root
from mapreg._linalg.hessian import DenseHessian, Hessian, bfgs_updated, semidefinite
from mapreg._linalg.level_basis import factor_from
from mapreg._objective.expansion import anchored
from mapreg._objective.log_likelihood import Line, LogLikelihood, NullModel, Point, between
from mapreg._objective.mixed import laplace, quadrature
from mapreg._objective.mixed.laplace import Laplace
from mapreg._objective.mixed.modes import conditional_modes, rescaled
from mapreg._objective.mixed.panel import GroupedRows, Panel
from mapreg._objective.mixed.parameters import NUDGE, Parameters
from mapreg._objective.origin import Origin
from mapreg._planner.costs import Size
from mapreg._planner.plan import Plan
from mapreg._terms.layout import Layout
from mapreg._typing import Array

LOSS = 1e3  # of which `tol` is a share: by default, a step of 0.0005 standard errors is the last
FIRST_SCALE = 0.8  # in the score's units
LARGEST_SCALE = 10  # in the score's units, past which Laplace's approximation has broken down
LOG_STRIDE = 2.0  # the longest step in a log-variance
N_SECANTS = 4  # the earlier steps that correct a stand-in for the Hessian
MOST_SECANT_STEPS = 15  # after which the stand-in has failed, and the Hessian is worth its cost
ACCURACY = 0.005  # of the quadrature, in standard errors
ROUGH = 0.3  # the error that the most nodes may leave
LEVEL_ACCURACY = 1e-4  # of each level's moments, however few the levels
PROBE = 1e-3  # the step of a forward difference of the gradient, in standard errors
NODE_ENTRIES = 2**17  # rows times coefficients that are taken through the nodes at once


class IntegratedPoint(Point):
    """It keeps the `integral` that gave it, from which the next point's modes start."""

    def __init__(
        self, theta: Array, value: float, gradient: Callable[[], Array], integral: Any
    ) -> None:
        super().__init__(theta, value, gradient)
        self.integral = integral
        self.earlier: list[tuple[Array, Array]] = []  # theta and the gradient, on the way here
        self.n_steps = 0


class Integrated(LogLikelihood):
    """Theta has the fixed coefficients, the effects' scales, and then any free log-variance.

    The value is that of the log-likelihood itself, and is not multiplied by a dispersion.
    """

    def __init__(
        self,
        joint: LogLikelihood,
        panel: Panel,
        variances: tuple[float, float] | None,
        unidentified: Array | None,
    ) -> None:
        """`joint` is the log-likelihood given the effects, at a first value of any parameter.

        If that is to be estimated, `variances` has the first value and a floor.
        """
        design = panel.design
        self.joint = joint
        self.panel = panel
        self.variances = variances
        self.columns = np.append(
            np.arange(joint.layout.intercept), design.fixed + joint.layout.intercept
        )
        self.fixed_origin = Origin(joint.layout.of_columns(self.columns), design.shift)
        self.unidentified = None if unidentified is None else unidentified[self.columns]
        layout = _with_parameters(
            self.fixed_origin.layout, len(design.is_diagonal) + bool(variances)
        )
        size = Size(joint.size.n_rows, layout.shape[1], form="summaries").under(layout, True)
        super().__init__(joint.likelihood, size, Origin(layout, np.zeros(len(design.fixed))))
        self.quadratic = self.self_concordant = self.nonpositive = False
        self.n_fixed = self.fixed_origin.layout.size
        self.scales = slice(self.n_fixed, self.n_fixed + len(design.is_diagonal))
        self.unit = self._unit(joint.likelihood)

    def _unit(self, likelihood: Family) -> float:
        """A change of score over which a row's density changes much."""
        values, _ = self.joint.tally
        score = np.full(len(values), self.joint.null.score[0])
        return float(np.median(likelihood.score_unit(values, score)))

    @property
    def null(self) -> NullModel:
        design = self.panel.design
        counts = [len(effect.columns) for effect in design.effects for _ in effect.entries[0]]
        scales = FIRST_SCALE * self.unit * design.is_diagonal / np.sqrt(counts)
        free = [log(self.variances[0])] if self.variances else []
        return NullModel(np.concatenate([self.joint.null.score, scales, free]), LOSS)

    def parameters(self, theta: Array) -> Parameters:
        likelihood = self.joint.likelihood
        nudged: tuple[Family, ...] = ()
        unit = self.unit
        if self.variances:
            variance = max(exp(min(theta[-1], 500)), self.variances[1])
            nudged = tuple(likelihood.with_variance(variance * exp(way * NUDGE)) for way in (-1, 1))
            likelihood = likelihood.with_variance(variance)
            unit = self._unit(likelihood)
        table = self.layout.table(theta)[: likelihood.n_scores]
        design = self.panel.design
        return Parameters(design, self.layout, table, theta[self.scales], likelihood, nudged, unit)

    def peak(self, likelihood: Family) -> float:
        """What the rows' values leave out."""
        return 0.0 if likelihood.normalised else float(self.joint.over_rows(likelihood.peak_sum))

    def is_at_floor(self, theta: Array) -> bool:
        return bool(self.variances and theta[-1] <= log(self.variances[1]))

    def at(self, theta: Array, near: IntegratedPoint | None = None) -> IntegratedPoint:
        at = self.parameters(theta)
        with np.errstate(all="ignore"):
            found = self._integral(theta, at, near)
        if found is None:
            return _impossible(theta)
        value, of_rows, integral = found
        lower, higher = map(self.peak, at.nudged) if at.nudged else (0.0, 0.0)

        def gradient() -> Array:
            total = of_rows().copy()
            total[-1] += (higher - lower) / (2 * NUDGE)
            total[-1] *= not self.is_at_floor(theta)
            return total

        point = IntegratedPoint(theta, value + (lower + higher) / 2, gradient, integral)
        if near is not None:
            point.earlier = [*near.earlier, (near.theta, near.gradient)][-N_SECANTS:]
            point.n_steps = near.n_steps + 1
        return point

    @abstractmethod
    def _integral(
        self, theta: Array, at: Parameters, near: IntegratedPoint | None
    ) -> tuple[float, Callable[[], Array], Any] | None:
        """The value and the gradient without the peak, and what the point keeps."""

    @abstractmethod
    def _curvature(self, point: IntegratedPoint) -> Array:
        """Minus the Hessian without the peak, or a stand-in."""

    @abstractmethod
    def modes(self, point: IntegratedPoint) -> Array:
        """The conditional modes, roughly."""

    @abstractmethod
    def row_gradients(self, point: IntegratedPoint) -> list[tuple[GroupedRows, Array]]:
        """Rows in memory, with their parts of the gradient in the layout's scores."""

    @abstractmethod
    def pearson(self, point: IntegratedPoint) -> Array:
        """Two sums whose ratio is a dispersion, which the levels' modes would understate."""

    @abstractmethod
    def is_accurate(self, point: IntegratedPoint) -> bool:
        """False if the scales are too large for this method."""

    def line(self, point: Point, target: Array) -> Line:
        assert isinstance(point, IntegratedPoint)
        move = abs(target - point.theta)
        # A quadratic says little of a scale or a log-variance that moves far.
        trusted = np.full(len(move), np.inf)
        trusted[self.scales] = np.maximum(
            abs(point.theta[self.scales]), 1 / self._reach[self.scales]
        )
        trusted[self.scales.stop :] = LOG_STRIDE

        def at(length: float) -> Point:
            theta = between(point.theta, target, length)
            return _impossible(theta) if (length * move > trusted).any() else self.at(theta, point)

        return Line(at, float(move @ self._reach))

    @cached_property
    def _reach(self) -> Array:
        """The most that a unit of each coefficient moves a score, in the score's units."""

        def largest(rows: GroupedRows) -> tuple[Array]:
            entries = abs(rows.fixed).max(axis=0)
            return (entries if isinstance(entries, np.ndarray) else entries.toarray().ravel(),)

        reach = self.layout.by_column(self.panel.sum(largest, np.maximum)[0]) / self.unit
        reach[self.scales.stop :] = 0
        return reach

    def bends(self, point: IntegratedPoint) -> Array:
        """The scales' curvature that the average information leaves out."""
        scales, slopes = point.theta[self.scales], point.gradient[self.scales]
        spans = self.panel.design.spans
        return np.asarray(block_diag(*(_bend(scales[span], slopes[span]) for span in spans)))

    def _signed_curvature(self, point: IntegratedPoint) -> Array:
        with np.errstate(all="ignore"):
            matrix = self._curvature(point).copy()
        at = self.parameters(point.theta)
        if self.is_at_floor(point.theta):
            matrix[-1] = matrix[:, -1] = np.arange(len(matrix)) == len(matrix) - 1
        elif at.nudged:
            matrix[-1, -1] += (
                2 * self.peak(at.likelihood) - sum(map(self.peak, at.nudged))
            ) / NUDGE**2
        return matrix

    def hessian(self, point: Point, plan: Plan, unidentified: Array | None = None) -> Hessian:
        """Far from the mode a negative eigenvalue is reversed, which keeps the step uphill."""
        assert isinstance(point, IntegratedPoint)
        matrix = self._corrected(semidefinite(self._signed_curvature(point), reverse=True), point)
        fixed = slice(self.n_fixed)
        if self.unidentified is not None and self.n_fixed:
            block = anchored(matrix[fixed, fixed], self.fixed_origin, self.unidentified)
            matrix[fixed, fixed] = block.matrix
        return DenseHessian(matrix)

    def _corrected(self, matrix: Array, point: IntegratedPoint) -> Array:
        return matrix

    def information_matrix(self, point: Point) -> Array:
        assert isinstance(point, IntegratedPoint)
        return self._signed_curvature(point)


class ByQuadrature(Integrated):
    @cached_property
    def panels(self) -> list[Panel]:
        more_nodes = 4 ** (len(self.panel.design.scores) - 1)
        return self.panel.split(
            int(np.clip(NODE_ENTRIES // self.layout.size, 256, 4096)) // more_nodes
        )

    @cached_property
    def value_error(self) -> float:  # type: ignore[override]
        return float(ROUGH / 10 * self.panel.n_levels**0.5)

    def _integral(
        self, theta: Array, at: Parameters, near: IntegratedPoint | None
    ) -> tuple[float, Callable[[], Array], Any] | None:
        # The levels' errors add up in step, and their noise only as its root.
        tol = min(ACCURACY / self.panel.n_levels**0.5, LEVEL_ACCURACY)
        value, gradient, information, error = 0.0, np.zeros(len(theta)), np.zeros(1), 0.0
        rules = []
        for k, panel in enumerate(self.panels):
            start, n_nodes = np.zeros(panel.size), quadrature.FEWEST_NODES[len(at.design.scores)]
            if near is not None:
                start, n_nodes = self._from(near, k, theta), near.integral[0][k].n_nodes
            if (part := quadrature.integrate(panel, at, start, n_nodes, tol)) is None:
                return None
            value += part.value
            gradient += part.gradient
            information = information + part.information
            error += part.error
            rules.append(part.rule)
        return value, lambda: gradient, (rules, information, error)

    def _from(self, near: IntegratedPoint, k: int, theta: Array) -> Array:
        """Where panel k's modes should be at theta."""
        rule = near.integral[0][k]
        change = theta - near.theta
        design = self.panel.design
        change[self.scales] *= ~design.is_alone
        ratio = design.ratios(near.theta[self.scales], theta[self.scales], len(rule.mass))
        return rescaled(rule.centres - rule.slopes @ change, rule.prior_shares, ratio)

    def _curvature(self, point: IntegratedPoint) -> Array:
        return np.asarray(point.integral[1])

    def is_accurate(self, point: IntegratedPoint) -> bool:
        return bool(point.integral[2] < ROUGH * self.panel.n_levels**0.5)

    def pearson(self, point: IntegratedPoint) -> Array:
        at = self.parameters(point.theta)
        pairs = zip(self.panels, point.integral[0], strict=True)
        return np.asarray(
            sum(panel.sum(partial(quadrature.pearson, at, rule))[0] for panel, rule in pairs)
        )

    def modes(self, point: IntegratedPoint) -> Array:
        return np.concatenate([rule.centres for rule in point.integral[0]])

    def row_gradients(self, point: IntegratedPoint) -> list[tuple[GroupedRows, Array]]:
        at = self.parameters(point.theta)
        return [
            (rows, quadrature.row_gradients(at, rule, rows))
            for panel, rule in zip(self.panels, point.integral[0], strict=True)
            for rows in panel.in_memory
        ]


class ByLaplace(Integrated):
    @property
    def value_error(self) -> float:  # type: ignore[override]
        """Where a family's information is not the observed, the gradient is a little off."""
        return 1e-9 if self.likelihood.self_concordant or self.likelihood.observed else 0.01

    def _integral(
        self, theta: Array, at: Parameters, near: IntegratedPoint | None
    ) -> tuple[float, Callable[[], Array], Any] | None:
        start = np.zeros(self.panel.size)
        if near is not None:
            start = near.integral.predicted_modes(theta - near.theta, at.scales)
        if (modes := conditional_modes(self.panel, at, start, laplace.MODE_TOL)) is None:
            return None
        integral = Laplace(self.panel, at, modes)
        return integral.value, lambda: integral.gradient, integral

    def _curvature(self, point: IntegratedPoint) -> Array:
        """The determinant doubles the scales' curvature, to which that of F F' itself is added."""
        matrix = point.integral.average_information()
        matrix[self.scales, self.scales] += matrix[self.scales, self.scales] + self.bends(point)
        return np.asarray(matrix)

    def _corrected(self, matrix: Array, point: IntegratedPoint) -> Array:
        if point.n_steps >= MOST_SECANT_STEPS:
            return semidefinite(self.information_matrix(point), reverse=True)
        for before, after in pairwise([*point.earlier, (point.theta, point.gradient)]):
            matrix = bfgs_updated(matrix, after[0] - before[0], before[1] - after[1])
        return semidefinite(matrix)

    def information_matrix(self, point: Point) -> Array:
        """By differences of the exact gradient, along directions that the stand-in whitens."""
        assert isinstance(point, IntegratedPoint)
        rough = self._signed_curvature(point)
        units = inverse_root(abs(rough.diagonal()))
        sizes, axes = np.linalg.eigh(rough * units * units[:, None])
        seen = abs(sizes) > 1e-12
        directions = units[:, None] * axes[:, seen] / np.sqrt(abs(sizes[seen]))
        reaches = abs(directions.T) @ self._reach + abs(directions[-1]) * bool(self.variances)
        falls = []
        for direction, step in zip(directions.T, PROBE / np.maximum(reaches, 1), strict=True):
            moved = self.at(point.theta + step * direction, point)
            falls.append((point.gradient - moved.gradient) @ directions / step)
        whitened = np.reshape(falls, (len(falls), len(falls)))
        back = np.sqrt(abs(rough.diagonal()))[:, None] * axes[:, seen] * np.sqrt(abs(sizes[seen]))
        return np.asarray(back @ (whitened + whitened.T) / 2 @ back.T)

    def modes(self, point: IntegratedPoint) -> Array:
        return np.asarray(point.integral.modes.v)

    def is_accurate(self, point: IntegratedPoint) -> bool:
        return bool((abs(point.theta * self._reach)[self.scales] < LARGEST_SCALE).all())

    def pearson(self, point: IntegratedPoint) -> Array:
        return np.asarray(point.integral.pearson())

    def row_gradients(self, point: IntegratedPoint) -> list[tuple[GroupedRows, Array]]:
        return [(rows, point.integral.row_gradients(rows)) for rows in self.panel.in_memory]


def _bend(entries: Array, gradient: Array) -> Array:
    """The curvature in F's entries that is due to F F', which is all that is left where F is small.

    For a gradient G in F F', that in F is 2 G F, and each column of F has the Hessian 2 G.
    """
    factor = factor_from(entries)
    inverse = np.linalg.pinv(factor, rcond=1e-12)
    lower = np.tril(factor.T @ factor_from(gradient))
    falls = semidefinite(-inverse.T @ (lower + np.tril(lower, -1).T) @ inverse)
    rows, columns = np.tril_indices(len(factor))
    return np.asarray(falls[np.ix_(rows, rows)] * (columns == columns[:, None]))


def _impossible(theta: Array) -> IntegratedPoint:
    return IntegratedPoint(theta, -np.inf, lambda: np.zeros(len(theta)), None)


def _with_parameters(fixed: Layout, n_parameters: int) -> Layout:
    """The layout with free parameters after it. It has a column of ones, used or not."""
    present = np.zeros((fixed.n_scores + n_parameters, 1 + fixed.n_features), dtype=bool)
    present[: fixed.n_scores, int(not fixed.intercept) :] = (
        True if fixed.present is None else fixed.present
    )
    present[fixed.n_scores :, 0] = True
    return Layout(True, fixed.n_features, len(present), present, n_softmax=fixed.n_shared)
