"""What a stream keeps of the rows that it has seen."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
from scipy.special import chdtri, rel_entr

from mapreg._fit.result import Fit
from mapreg._likelihoods import Family
from mapreg._likelihoods.density import require_sum_over_rows
from mapreg._objective.blocks import Blocks, of_blocks
from mapreg._objective.data import Data, PrecisionSums, RunningSums
from mapreg._objective.expansion import Expansion, SumLogLikelihood
from mapreg._objective.log_likelihood import NullModel
from mapreg._objective.moments import Moments
from mapreg._objective.origin import Origin, scattered
from mapreg._objective.skew import MAX_COLUMNS, Skew
from mapreg._objective.spread import Spread
from mapreg._solvers import Status
from mapreg._solvers.driver import TRUSTED_CHANGE
from mapreg._streams import passes
from mapreg._streams.passes import Extended, FirstPass
from mapreg._typing import Array

IMAGINED = 0.5  # rows of a class not yet seen, which keep its intercept finite (Jeffreys's count)
CHANCE = 1e-6  # that a chunk of shuffled rows is taken to differ from those before it
EVENTS_PER_COEFFICIENT = 5  # with fewer, early modes are too far from the last


@dataclass(frozen=True)
class RowSummary:
    """The rows that a stream has seen.

    A quadratic likelihood keeps their `moments`, which lose nothing. Any other keeps its
    `expansion` at the mode (Opper 1998). But until y has varied enough, as when every class has
    come, there is no finite mode, and an expansion far out would forget the rows. Meanwhile they
    are `waiting`, as the moments of X for each value of y.

    A family that may have a dispersion or a shape to estimate keeps its running `sums`.
    """

    moments: Moments | None = None
    expansion: Expansion | None = None
    waiting: dict[float, Moments] = field(default_factory=dict)
    spread: Spread | None = None
    skew: Skew | None = None
    classes: Array | None = None  # the weight of each, to tell a chunk that is unlike the past
    sums: RunningSums | None = None

    @property
    def is_empty(self) -> bool:
        return self.moments is None and self.expansion is None and not self.waiting

    def with_matrix(self) -> Self:
        """With the expansion's matrix itself, if a wide root has stood for it."""
        if self.expansion is None or len(root := self.expansion.matrix) == root.shape[1]:
            return self
        return replace(self, expansion=replace(self.expansion, matrix=root.T @ root))

    @property
    def weight(self) -> float:
        """The rows' total weight, under a likelihood that is not quadratic."""
        return 0.0 if self.classes is None else float(self.classes.sum())

    def times(self, factor: float) -> Self:
        """The past with every row's weight multiplied by `factor`."""
        return type(self)(
            self.moments and self.moments.times(factor),
            self.expansion and self.expansion.times(factor),
            {value: moments.times(factor) for value, moments in self.waiting.items()},
            self.spread and self.spread._replace(weight=self.spread.weight * factor),
            self.skew and self.skew._replace(cube=self.skew.cube * factor),
            None if self.classes is None else self.classes * factor,
            self.sums and RunningSums(*(factor * total for total in self.sums)),
        )

    def widened(self, places: Array, width: int) -> Self:
        """The past with its columns at `places` among `width`. The others are new levels."""
        spread = skew = None
        if self.spread:
            spread = Spread(self.spread[0], *(scattered(a, places, width) for a in self.spread[1:]))
        if self.skew and width <= MAX_COLUMNS:
            skew = Skew(*self.skew.origin.widened(places, width, self.skew.cube))
        moments = self.moments and self.moments.widened(places, width)
        expansion = self.expansion and self.expansion.widened(places, width)
        waiting = {y: each.widened(places, width) for y, each in self.waiting.items()}
        return type(self)(moments, expansion, waiting, spread, skew, self.classes, self.sums)

    def as_precisions(self, mean_weight: float, joint: bool) -> Self:
        """The past of the same rows, if the weights that counted as copies were precisions.

        Only the running sums depend on that. They are converted as if the weights were all equal.
        """
        if self.sums is None:
            return self
        log_likelihood, numerator, denominator = self.sums
        denominator /= mean_weight if joint else 1
        return replace(self, sums=RunningSums(log_likelihood / mean_weight, numerator, denominator))

    def settledness(self, likelihood: Family, dispersion: float, mean_weight: float) -> float:
        """The rows' information, over the least with which later rows leave the expansion good.

        With k coefficients and an information I in a shift of all the scores, later rows of the
        same source move a score by about sqrt(k / I). In simulations the stream then ended up to
        k / sqrt(I) / 5 standard deviations off. Under a logit or log link, I is about the number
        of rare events.
        """
        if self.expansion is None or len(self.expansion.matrix) < len(self.expansion.theta):
            return 0.0  # it has no mode yet, or so few rows that a root stands for its matrix
        expansion = self.expansion.without_anchors()
        count = len(expansion.origin.shift) + 1
        information = self.weight  # the rows, where the score's units are not known
        if likelihood.self_concordant:
            information = _shift_information(expansion).min() / dispersion
        needed = count * max(EVENTS_PER_COEFFICIENT, count / 10)  # so that k / sqrt(I) / 5 < 2 / 3
        return float(information / max(mean_weight, 1) / needed)

    def joined(
        self,
        likelihood: Family,
        blocks: Blocks,
        intercept: bool,
        precision_sums: PrecisionSums | None,
        first_pass: FirstPass | None = None,
        may_wait: bool = False,
    ) -> tuple[Data, Self]:
        """The data of the past and these blocks, and the past as far as it can yet be updated.

        Under precision weights, the `precision_sums` is that of them all.
        """
        require_sum_over_rows(likelihood, "partial_fit, like Dask,", "Use fit, on rows in memory.")
        if likelihood.quadratic:
            sums = blocks.reduce(partial(passes.moments_of, intercept), passes.merge_moments)
            if self.moments is not None:
                sums = passes.merge_moments((self.moments, self.spread), sums)
            data = Data.of_moments(likelihood, sums[0], spread=sums[1])
            return replace(data, precision_sums=precision_sums, sums=self.sums), type(self)(
                sums[0], spread=sums[1]
            )
        values, mass, spread, centre = first_pass or FirstPass.of(blocks, likelihood.tally)
        spread = spread if self.spread is None else self.spread.merged(spread)
        origin = Origin(likelihood.layout(intercept, len(centre)), centre * intercept)
        classes = likelihood.histogram(*likelihood.tally(values, mass))
        classes = classes if self.classes is None else classes + self.classes
        if self.expansion is not None:
            if len(self.expansion.theta) != origin.layout.size:
                raise ValueError(
                    "A level has come late to a column that only some of the likelihood's "
                    "predictors have. Declare every level in its dtype from the first chunk on."
                )
            rows = of_blocks(likelihood, blocks, origin, (values, mass))
            rows = SumLogLikelihood(rows, self.expansion.without_anchors())
            past = replace(self, spread=self.spread and spread, classes=classes)
        else:
            more = [passes.stand_ins(moments, y) for y, moments in self.waiting.items()]
            for _, y, weights in more:
                values, mass = likelihood.tally(np.append(values, y), np.append(mass, weights))
            past = type(self)(spread=spread, classes=classes)
            if may_wait and not NullModel.of(likelihood, values, mass, True).exists:
                by_value = blocks.reduce(passes.by_value, passes.merge_by_value)
                past = replace(past, waiting=passes.merge_by_value(self.waiting, by_value))
                if len(unseen := values[mass == 0]):
                    X = np.tile(spread.mean, (len(unseen), 1))
                    more.append((X, unseen, np.full(len(unseen), IMAGINED)))
                mass = np.where(mass > 0, mass, IMAGINED)
            blocks = Extended(blocks, more) if more else blocks
            rows = of_blocks(likelihood, blocks, origin, (values, mass))
        return Data(
            [rows], spread.weight, spread=past.spread, precision_sums=precision_sums, sums=self.sums
        ), past

    def after(self, fit: Fit) -> Self:
        """The past with the rows of this fit in it."""
        mode = fit.mode
        data = mode.regression.data
        if self.waiting or self.moments is not None:
            return self
        if data.moments is not None:
            return replace(self, moments=data.moments)
        if data.likelihood.quadratic:
            assert data.rows is not None
            _, y, weights, design = data.rows
            return replace(self, moments=Moments.of(design, y, weights))
        log_likelihood = mode.regression.log_likelihood
        point = mode.data_point
        penalty = mode.objective.penalty
        alone = mode.point is point
        is_stationary = mode.result.status is Status.CONVERGED
        is_stationary &= alone and not (penalty.has_l1 or penalty.bounded)
        # There the rows' gradient is minus the prior's, which saves a pass over them.
        gradient = -penalty.gradient(point.theta) if is_stationary else point.gradient
        hessian = mode.information if alone else log_likelihood.information(point)
        # A wide root stands for the matrix until the next chunk, which may be never.
        matrix = mode.root if alone and hessian.wide else hessian.matrix
        assert matrix is not None
        expansion = Expansion(log_likelihood.origin, point.theta, point.value, gradient, matrix)
        classes = self.classes
        if classes is None and data.rows is not None:
            classes = data.likelihood.histogram(*log_likelihood.tally)
        sums = None
        if not data.likelihood.normalised:
            estimating = mode.estimating_sums if fit.estimated else (np.nan, np.nan)
            sums = RunningSums(*map(float, (fit.log_likelihood, *estimating)))
        return replace(self, expansion=expansion, classes=classes, sums=sums)

    def _row_weight(self, before: Self, n_rows: int) -> float:
        """The mean weight of the last `n_rows`, but at least 1."""
        return max((self.weight - before.weight) / n_rows, 1)

    def is_unlike(self, before: Self, n_rows: int) -> bool:
        """Whether the y of the last `n_rows` differs from that `before` them beyond chance."""
        if self.classes is None or before.classes is None:
            return False
        weight = self._row_weight(before, n_rows)
        return _differ(before.classes / weight, (self.classes - before.classes) / weight)

    def updated(self, fit: Fit, before: Self, n_rows: int) -> tuple[Self, float]:
        """`after` a chunk, with the earlier rows' expansion moved to the new mode by their skew.

        Also return roughly how many standard deviations the order of the rows has put the mode off.
        It is zero unless the chunk differs from the past `before` it by more than chance would.
        """
        past = self.after(fit)
        whole = fit.mode.regression.log_likelihood
        rows = whole.inner if isinstance(whole, SumLogLikelihood) else whole
        if (new := past.expansion) is None:
            return past, 0.0
        skew = Skew.of(rows, new.theta)
        unlike = self.is_unlike(before, n_rows)
        if not isinstance(whole, SumLogLikelihood):  # rows that waited are known only roughly
            return replace(past, skew=skew), np.inf if unlike else 0.0
        old = whole.known
        move = new.theta - old.theta
        fall = float(move @ old.matrix @ move)
        then, now = (max(_shift_information(each).mean(), 1e-300) for each in (old, new))
        dispersion = fit.dispersion.value
        unit = dispersion**0.5 if fit.likelihood.link == "identity" else 1.0  # of the score
        # The old expansion lacks a third-order term, whose gradient is about fall / 2.
        error = fall / 2 / (now * dispersion) ** 0.5 / unit
        change = (fall / then) ** 0.5 / unit  # the root mean square move of the old rows' scores
        if skew and self.skew and (correction := self.skew.correction(old, new.theta)):
            new = new.plus(correction)
            skew = skew.plus(self.skew)
            error *= min(change, 1)
        copies = 1 if fit.mode.regression.data.precision_sums else self._row_weight(before, n_rows)
        moved = fall > chdtri(len(move), CHANCE) * dispersion * copies
        # Under a log link, rows that are sorted by y do their harm in many small moves.
        if unlike and (change > TRUSTED_CHANGE or (moved and fit.likelihood.positive)):
            error = np.inf
        return replace(past, expansion=new, skew=skew), error if unlike or moved else 0.0


def _shift_information(expansion: Expansion) -> Array:
    """The information about each intercept. Without one, a third of the loss stands in."""
    if not expansion.origin.intercept:
        return np.array([abs(expansion.value) / 3])
    return expansion.origin.table(expansion.matrix.diagonal())[:, 0]


def _differ(one: Array, other: Array) -> bool:
    """Whether two tables of counts have different shares, by the likelihood-ratio test."""
    counts = np.array([one, other]).clip(0)
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    df = np.count_nonzero(expected[0]) - 1
    return bool(df > 0 and 2 * rel_entr(counts, expected).sum() > chdtri(df, CHANCE))
