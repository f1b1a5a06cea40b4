"""A logistic model along a grid of prior scales, on all rows or on a fold."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from mapreg._inference.logistic import fit_logistic, logistic_term
from mapreg._inference.paths import Path, Problem, ridge_of, with_stand_ins
from mapreg._linalg import cost
from mapreg._priors.beliefs import Beliefs
from mapreg._solvers import Settings
from mapreg._solvers.driver import TOL
from mapreg._typing import Array

# A large fold is fitted only to be scored, and this leaves its score about four digits.
FOLD_TOL = 2e-6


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
        beliefs = with_stand_ins(self.beliefs).at_scale(1.0)
        unit = beliefs.log_prior(self.design.intercept, self.term.shape[0])
        ends = self._span(unit, self.term, depth, 1e-2 / self.term.null_loss)
        has_l1 = any(belief.tuned and belief.prior.kink for belief in self.stated.items)
        first, last = ends ** (-1 if has_l1 else -0.5)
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
            ridges.append(ridge_of(mode.objective.prior, mode.point.theta))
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
