"""What a stream keeps when it has one mean and one variance for each coefficient."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mapreg._fit.result import Fit
from mapreg._objective.origin import Origin
from mapreg._posterior.state import AppliedPrior, LevelsMatrix, PosteriorState
from mapreg._priors.families import Fixed, Gaussian
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._priors.strength import Strength
from mapreg._streams.table import Table
from mapreg._terms.layout import Layout
from mapreg._typing import Array

Places = Array | slice  # in rising order; a slice runs to the end
Pair = tuple[Array, Array]
EVERY = slice(None)


class PriorRuns(NamedTuple):
    """Gaussian priors over theta, with one entry for each run of equal ones."""

    starts: Array
    mean: Array
    absolute: Array  # the precision of a prior whose scale is given; infinite if it is Fixed
    relative: Array  # that of one whose scale follows the dispersion, in its units

    @classmethod
    def of(cls, stated: PriorBlocks, strength: Strength, intercept: bool) -> Self:
        """From the blocks, since a `Penalty` would hold five numbers for every column."""
        applied = strength.applied(stated, 1.0, 1.0)
        relative = strength.is_relative(stated)
        runs = [np.zeros((4, int(intercept)))]  # the intercept's, which is flat
        for given, block in zip(stated.items, applied.items, strict=True):
            columns = block.columns
            scale = block.values("scale")
            precision = np.inf if block.known else 1 / scale / scale
            parts = (0.0, precision) if relative and given.tuned else (precision, 0.0)
            values = block.values("mean"), *parts
            is_start = np.zeros(len(columns), dtype=bool)
            is_start[:1] = True
            if not stated.lone:
                is_start[1:] = np.diff(columns) != 1
            for array in filter(np.ndim, values):
                is_start[1:] |= array[1:] != array[:-1]
            picked = (np.broadcast_to(value, len(columns))[is_start] for value in values)
            runs.append(np.vstack([columns[is_start] + intercept, *picked]))
        table = np.hstack(runs)
        starts, *rest = table[:, table[0].argsort()]
        return cls(starts.astype(np.intp), *rest)


@dataclass(frozen=True)
class DiagonalSummary:
    """The rows' part of one target's posterior, at unit dispersion. The priors join it when read.

    `terms` has a column for each coefficient: the information about each score, each score's pull
    away from the prior's mean, and the `age` at which those were written. The age is the sum of
    the logs of every `forgetting` so far, so that forgetting need not touch them all.
    """

    terms: Table
    priors: PriorRuns
    dispersion: float = 1.0
    sums: tuple[float, float] = (0.0, 0.0)  # whose ratio estimates the likelihood's parameter
    age: float = 0.0

    @classmethod
    def empty(cls, size: int, n_scores: int, priors: PriorRuns) -> Self:
        return cls(Table(2 * n_scores + 1, size), priors)

    @classmethod
    def of_fit(cls, fit: Fit, priors: PriorRuns) -> Self:
        mode = fit.mode
        dispersion, df, known = fit.dispersion
        weight = mode.estimating_sums[1] if fit.likelihood.parameter.joint else max(df * known, 0.5)
        sums = (
            ((fit.likelihood.parameter.variance or 0) * weight, weight)
            if fit.estimated
            else (0.0, 0.0)
        )
        n_scores, size = mode.raw.shape
        past = replace(cls.empty(size, n_scores, priors), dispersion=dispersion, sums=sums)
        information = mode.regression.log_likelihood.origin.raw_diagonal(mode.information)
        terms = past.terms_of(past.prior(EVERY), mode.raw, information)
        return past.with_terms(np.arange(size), terms)

    def with_terms(self, places: Array, terms: Array) -> Self:
        return replace(self, terms=self.terms.updated(places, terms))

    def emptied(self) -> Self:
        return self.empty(self.terms.size, self.terms.height // 2, self.priors)

    def times(self, factor: float) -> Self:
        """The past with every row's weight multiplied by `factor`."""
        sums = self.sums[0] * factor, self.sums[1] * factor
        return replace(self, sums=sums, age=self.age + float(np.log(factor)))

    def as_precisions(self, n_rows: float, weight: float, joint: bool) -> Self:
        """The past of the same rows, if the weights that counted as copies were precisions."""
        numerator, count = self.sums
        count = count * n_rows / weight if joint else max(count - weight + n_rows, n_rows / 100)
        return replace(self, sums=(numerator, count)) if numerator else self

    def widened(self, places: Array, size: int) -> Self:
        seen, rows = self.terms.entries()
        return replace(self, terms=Table.of(size, places[seen], rows))

    def under(self, priors: PriorRuns) -> Self:
        """The past under other priors: pull += information * (old mean - new mean)."""
        other = replace(self, priors=priors)
        n_scores = self.terms.height // 2
        seen, rows = self.terms.entries()
        move = self.prior(seen)[0] - other.prior(seen)[0]
        rows[:, n_scores:-1] += rows[:, :n_scores] * move[:, None]
        return replace(other, terms=Table.of(self.terms.size, seen, rows))

    def prior(self, places: Places) -> Pair:
        """The means, and the precisions at unit dispersion."""
        starts, mean, absolute, relative = self.priors
        edges = np.concatenate([starts, [self.terms.size]])
        if isinstance(places, slice):
            edges = (edges - (places.start or 0)).clip(0)
        else:
            edges = places.searchsorted(edges)
        counts = edges[1:] - edges[:-1]
        return mean.repeat(counts), (absolute * self.dispersion + relative).repeat(counts)

    def at(self, places: Places, prior: Pair | None = None) -> Pair:
        """The mode, mean + pull / (information + precision), and the information; by score."""
        terms = self.terms.take(places)
        mean, precision = prior or self.prior(places)
        kept = terms[:-1] * np.exp(self.age - terms[-1]) if self.age else terms[:-1]
        information, pull = kept.reshape(2, len(kept) // 2, kept.shape[1])
        return mean + pull / np.maximum(information + precision, 1e-300), information.copy()

    def terms_of(self, prior: Pair, mode: Array, information: Array) -> Array:
        """The `terms` from which `at` would give these, at places with this `prior`."""
        mean, precision = prior
        pull = (mode - mean) * (information + np.where(precision == np.inf, 0, precision))
        return np.concatenate([information, pull, np.full((1, len(mean)), self.age)])

    def posterior_state(
        self, intercept: bool, parameter: float | None, df: float
    ) -> PosteriorState:
        """The posterior, whose diagonal information is stored as that of a category's levels."""
        raw, information = self.at(EVERY)
        if intercept and len(raw) > 1:
            raw[:, 0] -= raw[:, 0].mean()
        mean, precision = self.prior(slice(int(intercept), None))
        free = np.flatnonzero(precision < np.inf)
        scale = np.sqrt(self.dispersion / precision[free])
        priors = [AppliedPrior(Gaussian(mean=mean[free], scale=scale), free, np.arange(len(free)))]
        if len(fixed := np.flatnonzero(precision == np.inf)):
            priors.append(AppliedPrior(Fixed(mean[fixed]), fixed, np.arange(len(fixed))))
        layout = Layout(intercept, len(mean), len(raw), shift_invariant=len(raw) > 1)
        places = np.arange(raw.size + 1, dtype=np.int32)
        return PosteriorState(
            origin=Origin(layout, np.zeros(len(mean))),
            raw=raw,
            theta=raw.ravel(),
            levels=LevelsMatrix(information.ravel(), places[:-1], places, 0, raw.size),
            diagonal=True,
            priors=priors,
            flaw="no_df" if df < 1 else None,
            dispersion=self.dispersion,
            parameter=parameter,
            df=df,
        )
