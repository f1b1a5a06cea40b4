"""Fits along a grid of strengths, from the strongest prior to the weakest."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from mapreg._inference.evidence_surface import information
from mapreg._likelihoods import Likelihood
from mapreg._matrix import DesignMatrix, scores
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._priors.beliefs import Beliefs
from mapreg._priors.penalty import Penalty
from mapreg._solvers import Settings, Status, maximise
from mapreg._typing import Array


class Path(NamedTuple):
    """Both arrays have the shape (grid, scores or targets, coefficients)."""

    raw: Array
    ridge: Array  # the prior's curvature at each mode; infinite where a coefficient is inactive
    statuses: list[Status]


class Problem(ABC):
    """Rows, their likelihood and their priors: all but the strength."""

    design: DesignMatrix
    terms: list[LogLikelihood]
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

    def _span(self, unit: Penalty, term: LogLikelihood, depth: float | None, reach: float) -> Array:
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
        ends, has_l1 = [], tuned & (unit.l1 > 0)
        if has_l1.any():
            if not runs[:, term.origin.intercept :].all():
                bounds = np.where(tuned, point.theta, [unit.lower, unit.upper])
                others = LogPosterior(term, replace(unit, lower=bounds[0], upper=bounds[1]))
                point = maximise(others, point.theta, Settings()).point
            pulls = replace(unit, l1=0 * unit.l1).slope(point.theta, point.gradient)
            top = float((abs(pulls[has_l1]) / unit.l1[has_l1]).max())
            weight = self.design.n_rows if self.weights is None else self.weights.sum()
            wide = weight < np.count_nonzero(has_l1) / term.shape[0]
            ends += [top, top * (depth or (1e-2 if wide else 1e-4))]
            if not (depth or wide):  # so that a column in small units gets its turn
                most = np.sqrt(2 * term.null_loss * diagonal[has_l1]) / unit.l1[has_l1]
                ends.append(1e-3 * most.min(where=most > 1e-12 * most.max(), initial=top))
        if (smooth := tuned & ~has_l1).any():
            ratios = diagonal[smooth] / unit.curvature(unit.mean)[smooth]
            seen = ratios[ratios > 1e-24 * ratios.max()]
            ends += [100 * seen.sum(), reach * seen.min()] if len(seen) else []
        ends = [end for end in ends if end > 0] or [1.0, 1e-2]
        return np.array([max(ends), min(ends)])


def ridge_of(prior: Penalty, theta: Array) -> Array:
    return np.where(prior.inactive(theta), np.inf, prior.curvature(theta))


def with_stand_ins(beliefs: Beliefs) -> Beliefs:
    """The beliefs with a flat prior for each scale that is yet to be learned."""
    items = [
        belief._replace(prior=belief.prior._with(scale=np.inf)) if belief.learned else belief
        for belief in beliefs.items
    ]
    return replace(beliefs, items=items)
