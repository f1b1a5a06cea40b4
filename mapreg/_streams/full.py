"""A stream that keeps the correlations of its coefficients."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from mapreg._fit.model import Model, fit
from mapreg._fit.result import Fit
from mapreg._inputs.alerts import warn
from mapreg._inputs.weight_type import Weighting
from mapreg._likelihoods import Family
from mapreg._objective.blocks import Blocks
from mapreg._objective.data import PrecisionSums
from mapreg._streams.kept_rows import KeptRows, enough_rows
from mapreg._streams.passes import Extended, FirstPass, stacked
from mapreg._streams.past import RowSummary
from mapreg._streams.stream import UNSETTLED_BY, Stream
from mapreg._typing import Array

TOLERABLE = 0.5  # posterior standard deviations between a stream and the batch fit
SAFE = 4  # the settledness until which rows are kept, if there is room
LEAST_PRECISION = 0.25  # of a score; over two of its units, a row's curvature changes severalfold
DISAGREES = (
    "This chunk disagrees with the earlier ones, as when rows are sorted by y or by time. Earlier "
    "rows are kept only near their own mode, so the fit may be some standard deviations from that "
    "of fit on all the rows. Shuffle their order, or set forgetting if the source drifts."
)


class Chunk(NamedTuple):
    """New rows, and what is already known of them."""

    blocks: Blocks
    first_pass: FirstPass | None = None
    precision_sums: PrecisionSums | None = (
        None  # under precision weights, that of these and all earlier rows
    )
    start: Array | None = None  # raw coefficients for a least-squares fit to start from


class Step(NamedTuple):
    fits: list[Fit]
    past: RowSummary
    error: float  # roughly how many standard deviations the order of the rows has put it off


@dataclass(frozen=True, kw_only=True, eq=False)
class FullStream(Stream):
    past: RowSummary = field(default_factory=RowSummary)
    kept: KeptRows | None = None  # while it is young
    unsettled: bool = False  # whether the past alone may leave it a standard deviation off
    inflated: bool = False  # whether its last fit's dispersion was too large; it warns once
    small_groups: tuple[int, ...] = ()  # the grouping columns of which it has warned
    rows_lost_by: Literal["saving", "size"] | None = None  # while it was unsettled

    def times(self, factor: float) -> Self:
        past = self.past.with_matrix()
        kept = self.kept or (KeptRows(past) if self.unsettled else None)
        return replace(self, past=past.times(factor), kept=kept and kept.times(factor))

    def widened(self, places: Array, width: int) -> Self:
        kept = self.kept and self.kept.widened(places, width)
        return replace(self, past=self.past.widened(places, width), kept=kept)

    def as_precisions(self, weighting: Weighting, likelihood: Family) -> Self:
        mean_weight = weighting.total / weighting.n_rows
        joint = likelihood.parameter.joint
        if (
            joint
            and likelihood.parameter.variance is None
            and not (self.kept and self.kept.before.is_empty)
        ):
            warn(
                "These weights are not whole, so all the stream's weights are precisions. The "
                "earlier rows were fitted as copies, so the shape or scale is only rough. Set "
                "weight_type='precision' from the start."
            )
        if (kept := self.kept) is not None:
            kept = replace(kept, before=kept.before.as_precisions(mean_weight, joint), n_refitted=0)
        return replace(self, past=self.past.as_precisions(mean_weight, joint), kept=kept)

    def without_rows(self) -> Self:
        if self.kept is None:
            return self
        return replace(self, kept=None, rows_lost_by="saving" if self.unsettled else None)

    @property
    def can_refit(self) -> bool:
        if self.kept is None or not self.kept.before.is_empty:
            return False
        return self.kept.n_rows < enough_rows(self.kept.blocks[0][0].shape[1] + self.intercept)

    @property
    def estimates_parameter(self) -> bool:
        return self.past.sums is None or not np.isnan(self.past.sums.numerator)

    def updated(self, model: Model, chunk: Chunk, forgets: bool) -> tuple[Self, list[Fit]]:
        """Fit the chunk beside the past or, when a young stream is due for it, beside its rows.

        If the stream `forgets`, there is no fit of all the rows for it to be near.
        """
        if self.rows_lost_by:
            warn(UNSETTLED_BY[self.rows_lost_by])
        kept = self.kept
        blocks = chunk.blocks
        n_columns = model.stated.n_features + self.intercept
        has_room = kept is not None and kept.has_room_for(blocks)
        refits = kept is not None and (not has_room or kept.is_refit_due(blocks, n_columns))
        if not refits:
            step = _fit_beside(self.past, model, chunk)
            found_mode = bool(self.past.waiting and not step.past.waiting)
            unlike = step.past.is_unlike(self.past, blocks.n_rows)
            refits = step.error > TOLERABLE or found_mode or unlike
        if kept is not None and refits:
            if kept.blocks:
                all_rows = Extended(blocks, [stacked(*kept.blocks)])
                chunk = chunk._replace(blocks=all_rows, first_pass=None)
            step = _fit_beside(kept.before, model, chunk)
        if step.error > TOLERABLE and not forgets:
            warn(DISAGREES)
        stream = replace(self, past=step.past, kept=None, unsettled=False, rows_lost_by=None)
        stream = replace(stream, inflated=step.fits[0].inflated)
        if kept is None:
            return stream, step.fits
        grown = kept.plus(blocks, refits) if has_room else None
        if grown and not refits:  # only a refit gives the best sums to end on
            return replace(stream, kept=grown, unsettled=self.unsettled), step.fits
        n_rows = kept.n_rows + blocks.n_rows
        if forgets:
            settledness = np.inf
            is_few = grown and grown.n_rows < enough_rows(n_columns)
        else:
            settledness = self._settledness(step, grown or kept, n_rows, blocks.n_rows)
            is_few = grown and grown.are_few(n_columns)
        if grown and (is_few or settledness < SAFE):
            stream = replace(stream, kept=grown, unsettled=settledness < 1)
        elif settledness < 1 and self.past.is_empty:  # so far the fit is exact
            stream = replace(stream, rows_lost_by="size")
        elif settledness < 1:
            warn(UNSETTLED_BY["size"])
        return stream, step.fits

    def _settledness(self, step: Step, kept: KeptRows, n_rows: int, n_new_rows: int) -> float:
        """The rows' information, over the least at which their expansion can stand for them."""
        if step.past.is_unlike(self.past, n_new_rows):
            return 0.0
        last = step.fits[-1]
        mean_weight = (step.past.weight - kept.before.weight) / n_rows
        overall = step.past.settledness(last.likelihood, last.dispersion.value, mean_weight)
        if not (overall and kept.blocks):
            return overall
        return min(overall, _weakest_column(step, kept.ranges(), mean_weight))


def _weakest_column(step: Step, ranges: Array, mean_weight: float) -> float:
    """The least precision of the score across one column's range, over `LEAST_PRECISION`.

    A rare flag or a column with a long tail can be in doubt when all the others are not.
    """
    last = step.fits[-1]
    expansion = step.past.expansion
    assert expansion is not None
    if not last.likelihood.self_concordant:  # the score's units are not known
        return np.inf
    penalty = last.mode.objective.penalty
    dispersion = last.dispersion.value
    prior = penalty.hessian_bound(penalty.mean) + penalty.l1**2 / dispersion
    prior[penalty.fixed] = np.inf
    precision = expansion.origin.table(expansion.matrix.diagonal() / max(mean_weight, 1) + prior)
    precision = precision[:, int(expansion.origin.intercept) :].min(axis=0) / dispersion
    varies = ranges > 0
    return float((precision[varies] / ranges[varies] ** 2).min(initial=np.inf) / LEAST_PRECISION)


def _fit_beside(before: RowSummary, model: Model, chunk: Chunk) -> Step:
    may_wait = model.earlier is None  # or else the intercept has a prior, and so a mode
    data, past = before.joined(
        model.likelihood,
        chunk.blocks,
        model.intercept,
        chunk.precision_sums,
        chunk.first_pass,
        may_wait,
    )
    start = chunk.start if data.moments else None  # an expansion has its own
    fits = fit(model, data, start, revisits=False)
    return Step(fits, *past.updated(fits[-1], before, chunk.blocks.n_rows))
