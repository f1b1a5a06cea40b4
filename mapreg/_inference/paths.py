"""Fits along a grid of strengths, from the strongest prior to the weakest."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from mapreg._ascent import Settings, Status, maximise
from mapreg._ascent.homotopy import is_straight
from mapreg._ascent.loop import TOL
from mapreg._design import Design, scores
from mapreg._inference.evidence import needs_evidence
from mapreg._inference.evidence_surface import information
from mapreg._inference.lasso_path import lasso_path
from mapreg._inference.linear import Strength, TargetFit, fit_linear, noise_matters
from mapreg._inference.linear_data import SMALL, LinearData
from mapreg._inference.logistic import fit_logistic, logistic_term
from mapreg._inference.spectrum import Spectrum, spectrum_side
from mapreg._likelihoods import Likelihood, Normal
from mapreg._linalg import cost
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.moments import Moments
from mapreg._objective.term import Term
from mapreg._priors.beliefs import Beliefs
from mapreg._priors.log_prior import LogPrior
from mapreg._typing import Array

# A large fold is fitted only to be scored, and this leaves its score about four digits.
FOLD_TOL = 2e-6


class Path(NamedTuple):
    """Both arrays have the shape (grid, scores or targets, coefficients)."""

    raw: Array
    ridge: Array  # the prior's curvature at each mode; infinite where a coefficient is pinned
    statuses: list[Status]


class Problem(ABC):
    """Rows, their likelihood and their priors: all but the strength."""

    design: Design
    terms: list[Term]
    likelihood: Likelihood

    def __init__(
        self, X: Any, y: Array, weights: Array | None, beliefs: Beliefs, settings: Settings
    ) -> None:
        self.X, self.y, self.weights, self.stated = X, y, weights, beliefs
        self.settings, self.report = replace(settings, report=None), settings.report

    @cached_property
    def beliefs(self) -> Beliefs:
        if not self.stated.autoscaled:
            return self.stated
        return self.stated.with_variance(self.design.variances(self.weights))

    @abstractmethod
    def path(self, grid: Array, guide: Path | None = None) -> Path:
        """`guide` is the path of similar rows, which only helps the climbs to start."""

    @abstractmethod
    def fold(self, train: Array, test: Array) -> Self | None:
        """The problem of the training rows; None if they cannot be fitted."""

    @abstractmethod
    def grid(self, count: int, depth: float | None = None) -> Array:
        """A grid that runs from a fit which ignores X to one which all but ignores the prior."""

    @abstractmethod
    def losses(self, score: Array, rows: Array | slice) -> Array:
        """The loss of each row at each point of a grid, from scores shaped (grid, score, row)."""

    def held_out_losses(self, raw: Array) -> Array | None:
        """A fold's mean loss on its test rows along a path, if it is known without those rows."""
        return None

    def rows(self, rows: Array) -> tuple[Any, Array, Array | None]:
        X = self.X if isinstance(self.X, np.ndarray) else self._by_row
        return X[rows], self.y[rows], None if self.weights is None else self.weights[rows]

    @cached_property
    def _by_row(self) -> Any:
        return self.X.tocsr()

    def scores(self, X: Any, raw: Array) -> Array:
        """The scores of these rows under part of a path."""
        first = int(self.design.intercept)
        score = scores(X, raw[:, :, first:].reshape(-1, X.shape[1])).reshape(*raw.shape[:2], -1)
        return np.asarray(score + raw[:, :, :1]) if first else score

    def _span(self, unit: LogPrior, term: Term, depth: float | None, reach: float) -> Array:
        """The greatest and least factors on `unit` that are worth trying.

        A kink's greatest holds every coefficient, and its least is `depth` times that. A smooth
        prior's least is `reach` times the curvature of the column that has least.
        """
        runs = np.zeros(term.shape, dtype=bool)
        for belief in self.stated.items:
            runs[:, belief.columns + term.origin.intercept] = belief.tuned
        tuned = runs.ravel()
        point = term.at(unit.clip(term.start() + unit.mean))
        diagonal = information(term, term.curvature(point))
        ends, kinked = [], tuned & (unit.kink > 0)
        if kinked.any():
            if not runs[:, term.origin.intercept :].all():
                bounds = np.where(tuned, point.theta, [unit.lower, unit.upper])
                others = LogPosterior(term, replace(unit, lower=bounds[0], upper=bounds[1]))
                point = maximise(others, point.theta, Settings()).point
            pulls = replace(unit, kink=0 * unit.kink).slope(point.theta, point.gradient)
            top = float((abs(pulls[kinked]) / unit.kink[kinked]).max())
            weight = self.design.n_rows if self.weights is None else self.weights.sum()
            wide = weight < np.count_nonzero(kinked) / term.shape[0]
            ends += [top, top * (depth or (1e-2 if wide else 1e-4))]
            if not (depth or wide):  # so that a column in small units gets its turn
                most = np.sqrt(2 * term.null_loss * diagonal[kinked]) / unit.kink[kinked]
                ends.append(1e-3 * most.min(where=most > 1e-12 * most.max(), initial=top))
        if (smooth := tuned & ~kinked).any():
            ratios = diagonal[smooth] / unit.curvature(unit.mean)[smooth]
            seen = ratios[ratios > 1e-24 * ratios.max()]
            ends += [100 * seen.sum(), reach * seen.min()] if len(seen) else []
        ends = [end for end in ends if end > 0] or [1.0, 1e-2]
        return np.array([max(ends), min(ends)])


def _ridge_of(prior: LogPrior, theta: Array) -> Array:
    return np.where(prior.pinned(theta), np.inf, prior.curvature(theta))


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
    def terms(self) -> list[Term]:  # type: ignore[override]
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

    def _prior(self, variance: float) -> LogPrior:
        """The prior at an alpha of one, times this noise variance."""
        beliefs = _with_stand_ins(self.beliefs).at_alpha(1.0, variance, self.data.weight)
        return beliefs.log_prior(self.design.intercept).times(variance)

    @cached_property
    def unit(self) -> LogPrior | None:
        """The prior at an alpha of one, if it is proportional to alpha and blind to the noise."""
        if needs_evidence(self.beliefs, None) or noise_matters(self.beliefs, self.strength(1)):
            return None
        return self._prior(1.0)

    @property
    def is_ridge(self) -> bool:
        return self.unit is not None and self.unit.smooth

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
        if self.is_ridge and spectrum_side(self.data) <= 2 * SMALL:
            values = self.spectrum.values  # columns that are alike leave some far below the rest
            least = min(
                least, values.min(where=values > 1e-14 * np.max(spans), initial=np.inf) / 100
            )
        return np.geomspace(np.max(spans), least, count)

    def path(self, grid: Array, guide: Path | None = None) -> Path:
        unit = self.unit
        if unit is not None and unit.smooth and spectrum_side(self.data) <= 2 * SMALL:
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
            return term.origin.to_raw(thetas), np.where(unit.pinned(thetas), np.inf, 0), statuses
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
            ridges.append(_ridge_of(objective.prior, point.theta))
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


class LogisticProblem(Problem):
    """Its grid is of prior scales, and its `y` holds each row's place among the classes."""

    def __init__(
        self,
        X: Any,
        y: Array,
        weights: Array | None,
        beliefs: Beliefs,
        settings: Settings,
        intercept: bool,
        n_classes: int,
    ) -> None:
        super().__init__(X, y, weights, beliefs, settings)
        self.term, self.n_classes = logistic_term(X, y, n_classes, weights, intercept), n_classes
        self.design, self.likelihood = self.term.design, self.term.likelihood
        self.terms = [self.term]

    def grid(self, count: int, depth: float | None = None) -> Array:
        beliefs = _with_stand_ins(self.beliefs).at_scale(1.0)
        unit = beliefs.log_prior(self.design.intercept, self.term.shape[0])
        ends = self._span(unit, self.term, depth, 1e-2 / self.term.null_loss)
        kinked = any(belief.tuned and belief.prior.kink for belief in self.stated.items)
        first, last = ends ** (-1 if kinked else -0.5)
        return np.geomspace(float(first), float(last), count)

    def path(self, grid: Array, guide: Path | None = None) -> Path:
        raws: list[Array] = []
        ridges, statuses = [], []
        for k, scale in enumerate(grid):
            start = raws[-1] if raws else None
            if self.beliefs.smooth and guide is not None:
                gaps = [raw - guide.raw[j] for j, raw in enumerate(raws)]
                start = guide.raw[k] + (_next(gaps) if gaps else 0)
            elif self.beliefs.smooth and raws:
                start = _next(raws)
            mode = fit_logistic(self.term, self.beliefs, float(scale), self.settings, start)
            raws.append(mode.raw)
            ridges.append(_ridge_of(mode.objective.prior, mode.point.theta))
            statuses.append(mode.status)
            if self.report:
                self.report(len(raws), mode.objective.value(mode.point))
        return Path(np.array(raws), np.reshape(ridges, np.shape(raws)), statuses)

    def fold(self, train: Array, test: Array) -> Self | None:
        X, y, weights = self.rows(train)
        if not np.bincount(y, weights, self.n_classes).all():
            return None
        settings = self.settings
        if settings.tol >= TOL and self.design.gram_seconds > 5 * cost.NEGLIGIBLE:
            settings = replace(settings, tol=max(settings.tol, FOLD_TOL))
        rest = self.stated, settings, self.design.intercept, self.n_classes
        return type(self)(X, y, weights, *rest)

    def losses(self, score: Array, rows: Array | slice) -> Array:
        return -np.array([self.likelihood.evaluate(self.y[rows], each)[0] for each in score])


def _next(series: list[Array]) -> Array:
    """A guess at the next term: the last change again, less whatever it has been fading by."""
    if len(series) < 3:
        return series[-1]
    earlier, last = series[-2] - series[-3], series[-1] - series[-2]
    pace = np.clip((last[:, 1:] * earlier[:, 1:]).sum() / ((earlier[:, 1:] ** 2).sum() or 1), 0, 1)
    return np.asarray(series[-1] + pace * last)


def _with_stand_ins(beliefs: Beliefs) -> Beliefs:
    """The beliefs with a flat prior for each scale that is yet to be learned."""
    items = [
        belief._replace(prior=belief.prior._with(scale=np.inf)) if belief.learned else belief
        for belief in beliefs.items
    ]
    return replace(beliefs, items=items)
