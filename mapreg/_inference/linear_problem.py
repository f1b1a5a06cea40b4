"""A linear model along a grid of alphas, on all rows or on a fold."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mapreg._inference.evidence import needs_evidence
from mapreg._inference.lasso_path import lasso_path
from mapreg._inference.linear import Strength, TargetFit, fit_linear, noise_matters
from mapreg._inference.linear_data import SMALL, LinearData
from mapreg._inference.paths import Path, Problem, ridge_of, with_stand_ins
from mapreg._inference.spectrum import Spectrum, spectrum_side
from mapreg._likelihoods import Normal
from mapreg._linalg import cost
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.moments import Moments
from mapreg._priors.beliefs import Beliefs
from mapreg._priors.penalty import Penalty
from mapreg._solvers import Settings, Status
from mapreg._solvers.homotopy import is_straight
from mapreg._typing import Array


class LinearProblem(Problem):
    """Its grid is of alphas, and its `y` has a column for each target."""

    likelihood = Normal()
    held_out: Moments | None = None

    def __init__(
        self,
        X: Any,
        y: Array,
        weights: Array | None,
        beliefs: Beliefs,
        settings: Settings,
        intercept: bool,
        noise_scale: float | None,
    ) -> None:
        super().__init__(X, y, weights, beliefs, settings)
        self.noise_scale = noise_scale
        self.data = LinearData.of(X, y, weights, intercept, False, beliefs.smooth)
        assert self.data.design is not None
        self.design = self.data.design

    @property
    def terms(self) -> list[LogLikelihood]:  # type: ignore[override]
        return self.data.terms

    def with_beliefs(self, beliefs: Beliefs) -> Self:
        """The same rows, and whatever has been worked out from them, under other priors."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), stated=beliefs)
        for name in "beliefs", "unit", "spectrum":
            vars(other).pop(name, None)
        return other

    def strength(self, alpha: float) -> Strength:
        return Strength(None, float(alpha), self.noise_scale)

    def _prior(self, variance: float) -> Penalty:
        """The prior at an alpha of one, times this noise variance."""
        beliefs = with_stand_ins(self.beliefs).at_alpha(1.0, variance, self.data.weight)
        return beliefs.log_prior(self.design.intercept).times(variance)

    @cached_property
    def unit(self) -> Penalty | None:
        """The prior at an alpha of one, if it is proportional to alpha and blind to the noise."""
        if needs_evidence(self.beliefs, None) or noise_matters(self.beliefs, self.strength(1)):
            return None
        return self._prior(1.0)

    @property
    def is_ridge(self) -> bool:
        return self.unit is not None and self.unit.smooth

    @property
    def _is_small_ridge(self) -> bool:
        return self.is_ridge and spectrum_side(self.data) <= 2 * SMALL

    @cached_property
    def spectrum(self) -> Spectrum:
        assert self.unit is not None
        spectrum = Spectrum.of(self.terms, self.unit)
        uneven = spectrum.values.min(initial=np.inf) < 1e-9 * spectrum.values.max(initial=0)
        if uneven and self.data.moments and self.data.sharpen(cost.AFFORDABLE / 5):
            return Spectrum.of(self.terms, self.unit)
        return spectrum

    def grid(self, count: int, depth: float | None = None) -> Array:
        spans = []
        for target, term in enumerate(self.terms):
            variance = TargetFit(self.data, target, self.settings, None).total_variance
            spans.append(self._span(self._prior(variance), term, depth, 1e-7))
        least = np.min(spans)
        if self._is_small_ridge:
            values = self.spectrum.values  # columns that are alike leave some far below the rest
            least = min(
                least, values.min(where=values > 1e-14 * np.max(spans), initial=np.inf) / 100
            )
        return np.geomspace(np.max(spans), least, count)

    def path(self, grid: Array, guide: Path | None = None) -> Path:
        if self._is_small_ridge:
            return self.ridge_path(grid)
        paths = [self._target_path(target, grid) for target in range(len(self.terms))]
        raws, ridges, statuses = zip(*paths, strict=True)
        return Path(np.stack(raws, 1), np.stack(ridges, 1), [s for each in statuses for s in each])

    def ridge_path(self, grid: Array) -> Path:
        assert self.unit is not None
        thetas = self.spectrum.fits(grid) + self.unit.mean
        raw = np.stack([term.origin.to_raw(thetas[:, k]) for k, term in enumerate(self.terms)], 1)
        return Path(raw, np.broadcast_to(grid[:, None, None] * self.unit.precision, raw.shape), [])

    def _target_path(self, target: int, grid: Array) -> tuple[Array, Array, list[Status]]:
        unit, term = self.unit, self.terms[target]
        if unit is not None and is_straight(unit):
            settings = replace(self.settings, report=self.report)
            thetas, statuses = lasso_path(term, unit, grid, settings)
            return term.origin.to_raw(thetas), np.where(unit.inactive(thetas), np.inf, 0), statuses
        fit, raws, ridges, statuses = TargetFit(self.data, target, self.settings, None), [], [], []
        for alpha in grid:
            if unit is None:
                strength = self.strength(alpha)
                mode = fit_linear(self.data, target, self.beliefs, strength, self.settings, fit.raw)
                fit.raw, objective, point, status = (
                    mode.raw[0],
                    mode.objective,
                    mode.point,
                    mode.status,
                )
            else:
                fit.climb(self.beliefs.at_alpha(alpha, 1.0, self.data.weight), 1.0)
                objective, point, status = fit.objective, fit.result.point, fit.result.status
            raws.append(fit.raw)
            ridges.append(ridge_of(objective.prior, point.theta))
            statuses.append(status)
            if self.report:
                self.report(len(raws), objective.value(point))
        return np.array(raws), np.array(ridges), statuses

    def fold(self, train: Array, test: Array) -> Self | None:
        if self.weights is not None and not self.weights[train].any():
            return None
        if (parts := self._by_subtraction(train, test)) is not None:
            fold = self.with_beliefs(self.stated)
            fold.data, fold.held_out, fold.report = LinearData(parts[0]), parts[1], None
            if self.stated.autoscaled:
                fold.beliefs = self.stated.with_variance(fold.data.variances())
            return fold
        X, y, weights = self.rows(train)
        return type(self)(
            X, y, weights, self.stated, self.settings, self.design.intercept, self.noise_scale
        )

    def _by_subtraction(self, train: Array, test: Array) -> tuple[Moments, Moments] | None:
        """The moments of all the rows less the test rows', and theirs, if that is accurate."""
        whole, design = self.data.moments, self.design
        if whole is None or whole.rooted or design.gram_seconds < 5 * cost.NEGLIGIBLE:
            return None
        once = (np.bincount(np.append(train, test), minlength=design.n_rows) == 1).all()
        if not once or len(test) > len(train) or (self.stated.autoscaled and not design.intercept):
            return None
        weights = None if self.weights is None else self.weights[test]
        if weights is not None and not 0 < weights.sum() < 0.9 * whole.weight:
            return None
        part = Moments.of(design.with_rows(test), self.y[test], weights)
        weight = whole.weight - part.weight
        gap = (part.shift - whole.shift) + (part.offset - whole.offset)
        between = np.outer(gap, gap * (part.weight * whole.weight / weight))
        products = whole.products - part.products - between
        # A column that varies almost only in the test rows has lost its digits.
        if (products.diagonal() < 1e-3 * whole.products.diagonal()).any():
            return None
        offset = whole.offset - gap * (part.weight / weight)
        return replace(whole, weight=weight, offset=offset, products=products), part

    def held_out_losses(self, raw: Array) -> Array | None:
        if self.held_out is None:
            return None
        moments, first, total = self.held_out, int(self.design.intercept), np.zeros(len(raw))
        for target, each in enumerate(raw.swapaxes(0, 1)):
            mix = np.zeros((len(raw), len(moments.products)))  # of the columns, less the target
            mix[:, : moments.n_features], mix[:, moments.n_features + target] = each[:, first:], -1
            squares = np.einsum("gj,gj->g", mix @ moments.products, mix)
            if (squares < 1e-6 * (mix**2 @ moments.squares())).any():  # too few digits are left
                return None
            total += squares / moments.weight + (mix @ moments.mean + each[:, 0] * first) ** 2
        return np.asarray(total / raw.shape[1])

    def losses(self, score: Array, rows: Array | slice) -> Array:
        residuals = score - self.y[rows].T
        return np.asarray(np.einsum("gki,gki->gi", residuals, residuals) / residuals.shape[1])
