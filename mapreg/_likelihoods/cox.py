"""Cox's (1972) partial likelihood, with Efron's (1977) rule for ties.

At an event time, d tied events have the risk E, and the other rows at risk have O. Efron's
denominators are O + E * k / d for k from 1 to d. Their product is a rising factorial, so whole
weights cost nothing, however large. Every sum over a risk set is a running sum over the times.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy import sparse

from mapreg._caching import cached_property
from mapreg._likelihoods.curvature import Operator
from mapreg._likelihoods.family import ReadRows
from mapreg._likelihoods.numerics import rising, rising_squares
from mapreg._likelihoods.response import Response
from mapreg._likelihoods.survival import Survival
from mapreg._terms.layout import Predictor
from mapreg._typing import Array

SPAN = 200.0  # of the scores whose exponentials are summed in one unit
LEAST = 1e-100  # the events' risk, over the others', under which it makes no difference


@dataclass(frozen=True, eq=False)
class RiskSets(Response):
    """Each event time has two cells: its events, and the rows censored from then to the next."""

    @cached_property
    def events(self) -> Array:
        """The weight of each row's event."""
        return np.asarray(self.mass * self.y["event"])

    @cached_property
    def times(self) -> Array:
        return np.unique(self.y["time"][self.events > 0])

    @cached_property
    def is_idle(self) -> Array:
        """Which rows are in no risk set."""
        return np.asarray((self.y["time"] < self.times.min(initial=np.inf)) | (self.mass == 0))

    @cached_property
    def cells(self) -> Array:
        places = self.times.searchsorted(self.y["time"], "right") - 1
        return np.where(self.is_idle, 0, 2 * places + (self.events == 0))

    @cached_property
    def n_events(self) -> Array:
        """The rows that have an event at each time."""
        return np.bincount(self.cells, self.events > 0, 2 * len(self.times))[::2]

    @cached_property
    def ties(self) -> tuple[Array, Array]:
        """The tied events at each time, and their mean weight. Whole weights are copies."""
        total = np.bincount(self.cells, self.events, 2 * len(self.times))[::2]
        if not (self.events % 1).any():
            return total, np.ones(len(total))
        return self.n_events, total / self.n_events


class Hazards:
    """The risk sets at some scores. Each cell's risks are in units of exp(its `level`)."""

    def __init__(self, sets: RiskSets, score: Array) -> None:
        self.cells, self.events, self.ties = sets.cells, sets.events, sets.ties
        self.n_events = sets.n_events
        count, weight = sets.ties
        score = np.where(sets.is_idle, -np.inf, score)
        self.levels, self.edges = _levels(sets, score)
        score -= self.levels[sets.cells] if len(self.edges) > 2 else self.levels[0]
        self.risks = np.exp(score) if sets.weights is None else sets.weights * np.exp(score)
        tied, self.others = self._by_time(np.bincount(self.cells, self.risks, len(self.levels)))
        self.tied = np.maximum(tied, LEAST * self.others)
        self.unit = self.tied / count
        self.rest = self.others / self.unit
        logs, self.first = rising(self.rest + 1, count)
        denominators = weight @ (count * np.log(self.others + self.unit) + logs)
        self.value = float(self.events @ score.clip(-np.finfo(float).max) - denominators)
        # For a unit of risk: the events expected of the other rows, and of the tied ones.
        self.hazard = weight * self.first / self.unit
        self.tied_hazard = weight * (count - self.rest * self.first) / self.tied
        self.expected = self.risks * self._until_then(self.hazard, self.tied_hazard)

    @cached_property
    def bend(self) -> Array:
        """The second derivative of the denominators' logarithm in log(O), over O."""
        count, weight = self.ties
        second = rising_squares(self.rest + 1, count)
        return np.asarray(weight * (self.first - self.rest * second) / self.unit)

    @cached_property
    def spread(self) -> Array:
        """What multiplies the variance among the tied rows, for a unit of risk.

        A lone row has none, so any value serves. `tied_hazard` would only cancel, and lose digits.
        """
        alone = self.bend * self.others / self.tied
        return np.asarray(np.where(self.n_events > 1, self.tied_hazard, alone))

    @cached_property
    def diagonal(self) -> Array:
        """The information is this diagonal, less what the risk sets' means take."""
        return np.asarray(self.risks * self._until_then(self.hazard, self.spread))

    def _by_time(self, by_cell: Array) -> tuple[Array, Array]:
        """For each event time: the sum over its events, and over the other rows at risk."""
        edges = [len(by_cell) - edge for edge in self.edges[::-1]]
        return by_cell[::2], _running(by_cell[::-1], self.levels[::-1], edges)[-2::-2]

    def _until_then(self, of_others: Array, of_tied: Array) -> Array:
        """For each row, the sum over the event times at which it is at risk."""
        table = np.zeros(len(self.levels))
        table[1::2] = of_others
        table = _running(table, -self.levels, self.edges)
        table[::2] += of_tied
        return table.take(self.cells)

    def _means(self, by_cell: Array) -> tuple[Array, Array]:
        """From sums that are weighted by risk. The event times are along the last axis."""
        tied, others = self._by_time(by_cell)
        return tied.T / self.tied, others.T / np.where(self.others, self.others, 1)

    def times(self, change: Array) -> Array:
        """The information's product with one change of the scores."""
        tied, others = self._means(np.bincount(self.cells, self.risks * change, len(self.levels)))
        gap = self.bend * (others - tied)
        pulls = self.hazard * others - gap, self.spread * tied + gap * self.others / self.tied
        return np.asarray(self.diagonal * change - self.risks * self._until_then(*pulls))

    def influence(self, change: Array) -> Array:
        """Each row's score residual, along a change of the scores (Lin and Wei 1989)."""
        tied, others = self._means(np.bincount(self.cells, self.risks * change, len(self.levels)))
        means = tied + (others - tied) * self.hazard * self.others / np.multiply(*self.ties)
        return np.asarray(self.events * (change - means[self.cells // 2]) - self.times(change))

    def shared(self, blocks: Iterable[tuple[slice, Array]]) -> Array:
        """What the risk sets' means take from X' diag(diagonal) X."""
        sums: Any = 0
        for rows, block in blocks:
            entries = self.risks[rows], self.cells[rows], np.arange(len(block) + 1)
            sums = sums + sparse.csc_array(entries, (len(self.levels), len(block))) @ block
        tied, others = self._means(sums)
        gaps = others - tied
        within = others * (self.hazard * self.others) @ others.T
        within += tied * (self.spread * self.tied) @ tied.T
        return np.asarray(within - gaps * (self.bend * self.others) @ gaps.T)


class Cox(Survival):
    """Hazards that are ``exp(score)`` times one baseline, for `MAPSurvivalRegression`.

    Attributes
    ----------
    times_ : ndarray of shape (n_times,)
        Of a model's `likelihood_`, the distinct times of the training events.
    log_hazards_ : ndarray of shape (n_times,)
        The logarithm of the cumulative hazard up to each, at a score of zero.
    """

    sum_over_rows = False
    self_concordant = True
    predictors = (Predictor(intercept=False),)
    if_unbounded = (
        "The partial likelihood is monotone: some columns put the events in perfect order, as "
        "does a level that has no events."
    )
    _takes_zero = True
    times_: Array
    log_hazards_: Array

    def weighted_by(self, weight_type: str) -> Self:
        """There is no variance for a precision to divide."""
        return self

    def bind(self, y: Array, weights: Array | None) -> Response:
        return RiskSets(y, weights)

    def start(self, y: Array, weights: Array) -> Array:
        return np.array([0 if weights @ y["event"] else np.inf])

    def value_and_gradient(self, response: Response, scores: Array) -> tuple[float, Array]:
        if not np.isfinite(scores).all():
            return -np.inf, np.zeros_like(scores)
        hazards = _hazards(response, scores)
        return hazards.value, (hazards.events - hazards.expected)[None]

    def row_curvature(self, response: Response, scores: Array) -> Operator:
        hazards = _hazards(response, scores)
        times, influence = (
            partial(_each_change, each) for each in (hazards.times, hazards.influence)
        )
        return Operator(
            hazards.diagonal[None], times, influence, hazards.shared, len(hazards.levels)
        )

    def estimates(self, intercepts: Array, read: ReadRows) -> dict[str, Any]:
        """The baseline, as in R's survfit."""
        sets, scores = read()
        assert isinstance(sets, RiskSets)
        hazards = _hazards(sets, scores)
        steps = np.log(hazards.hazard) - hazards.levels[::2]
        return {"times_": sets.times, "log_hazards_": np.logaddexp.accumulate(steps)}

    def expected_value(self, scores: Array) -> Array:
        return np.asarray(scores[0])

    def _log_survival(self, score: Array, times: Array, side: Any = "right") -> Array:
        logs = np.append(-np.inf, self.log_hazards_)[self.times_.searchsorted(times, side)]
        with np.errstate(over="ignore"):
            return np.asarray(-np.exp(logs + score))

    def log_survival(self, scores: Array, times: Array) -> Array:
        return self._log_survival(scores[0], times[:, None])

    def telling_times(self, scores: Array, count: int) -> Array:
        places = np.linspace(0, len(self.times_) - 1, count - 1).round().astype(int)
        return np.unique(np.append(0, self.times_[places]))

    def n_observations(self, response: Response) -> float:
        """The events (Volinsky and Raftery 2000)."""
        return float(response.mass @ response.y["event"])

    def cdf_jump(self, response: Response, scores: Array) -> tuple[Array, Array]:
        y = response.y
        below, at = (
            -np.expm1(self._log_survival(scores[0], y["time"], side)) for side in ("left", "right")
        )
        return np.where(y["event"], below, at), np.where(y["event"], at, 1)

    def interval(self, scores: Array, roots: Array, quantile: float, dispersion: float) -> Array:
        self._lacks(
            "intervals for a new time, since its baseline says nothing past the last event. Use "
            "kind='mean' for the risk, predict_survival, or likelihood='weibull'"
        )


def _hazards(response: Response, scores: Array) -> Hazards:
    """The last are remembered, since a curvature is asked for where a value has been."""
    assert isinstance(response, RiskSets)
    last = vars(response).get("last")
    if last is None or last[0] is not scores:
        last = response.__dict__["last"] = scores, Hazards(response, scores[0])
    return last[1]


def _each_change(function: Callable[[Array], Array], changes: Array) -> Array:
    found = [function(change) for change in changes.reshape(-1, changes.shape[-1])]
    return np.reshape(found, changes.shape)


def _levels(sets: RiskSets, score: Array) -> tuple[Array, list[int]]:
    """For each cell, about the largest score at risk; and the edges of the runs that share one."""
    count = 2 * len(sets.times)
    top = score.max()
    if top - score.min(where=~sets.is_idle, initial=top) < SPAN:
        return np.full(count, top), [0, count]
    largest = np.full(count // 2, -np.inf)
    np.maximum.at(largest, sets.cells // 2, score)
    largest = np.maximum.accumulate(largest[::-1])[::-1].repeat(2)
    edges = [0, *np.flatnonzero(np.diff(largest // SPAN)) + 1, count]
    return largest[edges[:-1]].repeat(np.diff(edges)), edges


def _running(values: Array, levels: Array, edges: list[int]) -> Array:
    """For each j, the sum up to j of values * exp(levels - levels[j]). The levels never fall."""
    sums = np.empty(values.shape)
    for start, stop in pairwise(edges):
        values[start:stop].cumsum(axis=0, out=sums[start:stop])
        if start:
            sums[start:stop] += sums[start - 1] * np.exp(levels[start - 1] - levels[start])
    return sums
