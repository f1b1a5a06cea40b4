"""What a stream keeps of the rows that it has seen."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.special import chdtri, rel_entr

from mapreg._inference.fit import Fit
from mapreg._inference.streams.passes import (
    Extended,
    Survey,
    by_value,
    merge_by_value,
    merge_moments,
    moments_of,
    stacked,
    stand_ins,
    written_out,
)
from mapreg._likelihoods import Likelihood
from mapreg._objective.blocks import Blocks, of_blocks
from mapreg._objective.data import Census, Data, RunningSums
from mapreg._objective.expansion import Expansion, SumLogLikelihood
from mapreg._objective.log_likelihood import NullModel, Origin, scattered
from mapreg._objective.moments import Moments
from mapreg._objective.skew import MAX_COLUMNS, Skew
from mapreg._objective.spread import Spread
from mapreg._solvers import Status
from mapreg._solvers.driver import TRUSTED_CHANGE
from mapreg._typing import Array

IMAGINED = 0.5  # rows of a class not yet seen, which keep its intercept finite (Jeffreys's count)
CHANCE = 1e-6  # that a chunk of shuffled rows is taken to differ from those before it


@dataclass(frozen=True)
class Past:
    """The rows that a stream has seen.

    A quadratic likelihood keeps their `moments`, which lose nothing. Any other keeps its
    `expansion` at the mode (Opper 1998). But until y has varied enough, as when every class has
    come, there is no finite mode, and an expansion far out would forget the rows. Meanwhile they
    are `waiting`, as the moments of X for each value of y.

    A dispersion or a shape from too few rows would misweigh them for good. So a family that may
    have one keeps its `first_rows` as they are, and afterwards its running `sums`.
    """

    moments: Moments | None = None
    expansion: Expansion | None = None
    waiting: dict[float, Moments] = field(default_factory=dict)
    spread: Spread | None = None
    skew: Skew | None = None
    classes: Array | None = None  # the weight of each, to tell a chunk that is unlike the past
    census: Census | None = None
    first_rows: tuple[Array, Array, Array] | None = None
    sums: RunningSums | None = None

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        moments, expansion, spread, skew = map(
            state.get, ("moments", "expansion", "spread", "skew")
        )
        return cls(
            moments and Moments(**moments),
            expansion and Expansion.from_state(expansion),
            {value: Moments(**own) for value, own in state.get("waiting", ())},
            spread and Spread(*spread),
            skew and Skew(Origin(*skew[0]), skew[1]),
            state.get("classes"),
            Census(*state["census"]) if state.get("census") else None,
            state.get("first_rows"),
            RunningSums(*state["sums"]) if state.get("sums") else None,
        )

    def state(self) -> dict[str, Any]:
        """The same as plain data, for a model to keep."""
        return {
            "moments": self.moments and dict(vars(self.moments)),
            "expansion": self.expansion and self.expansion.state(),
            "waiting": [[value, dict(vars(moments))] for value, moments in self.waiting.items()],
            "spread": self.spread and list(self.spread),
            "skew": self.skew and [list(self.skew.origin), self.skew.cube],
            "classes": self.classes,
            "census": self.census and list(self.census),
            "first_rows": self.first_rows,
            "sums": self.sums and list(self.sums),
        }

    def times(self, factor: float) -> Self:
        """The same with every row's weight multiplied by `factor`."""
        return type(self)(
            self.moments and self.moments.times(factor),
            self.expansion and self.expansion.times(factor),
            {value: moments.times(factor) for value, moments in self.waiting.items()},
            self.spread and self.spread._replace(weight=self.spread.weight * factor),
            self.skew and self.skew._replace(cube=self.skew.cube * factor),
            None if self.classes is None else self.classes * factor,
            self.census and Census(*(factor * own for own in self.census)),
            self.first_rows and (*self.first_rows[:2], self.first_rows[2] * factor),
            self.sums and RunningSums(*(factor * own for own in self.sums)),
        )

    def widened(self, places: Array, width: int) -> Self:
        """The same among more columns, for the levels that these rows did not have."""
        spread, rows, skew = self.spread, self.first_rows, self.skew
        if rows is not None:
            X = np.zeros((len(rows[0]), width))
            X[:, places] = rows[0]
            rows = X, *rows[1:]
        return replace(
            self,
            moments=self.moments and self.moments.widened(places, width),
            expansion=self.expansion and self.expansion.widened(places, width),
            waiting={value: own.widened(places, width) for value, own in self.waiting.items()},
            spread=spread
            and Spread(spread.weight, *(scattered(own, places, width) for own in spread[1:])),
            skew=Skew(*skew.origin.widened(places, width, skew.cube))
            if skew and width <= MAX_COLUMNS
            else None,
            first_rows=rows,
        )

    def joined(
        self,
        likelihood: Likelihood,
        blocks: Blocks,
        intercept: bool,
        survey: Survey | None = None,
        may_wait: bool = False,
    ) -> tuple[Data, Self]:
        """The data of the past and these blocks, and the past as far as it can yet be updated."""
        if self.first_rows is not None:
            return type(self)().joined(
                likelihood, Extended(blocks, [self.first_rows]), intercept, None, may_wait
            )
        data, past = self._joined(likelihood, blocks, intercept, survey, may_wait)
        first = may_wait and self.spread is None and self.expansion is None
        n_columns = data.log_likelihoods[0].shape[1]
        if first and not likelihood._normalised and blocks.n_rows < enough_rows(n_columns):
            past = type(self)(first_rows=blocks.reduce(written_out, stacked))
        if likelihood._precision_weights:
            census = blocks.reduce(Census.of, Census.plus).plus(self.census or Census(0, 0))
            data, past = replace(data, census=census), replace(past, census=census)
        return replace(data, sums=self.sums), past

    def _joined(
        self,
        likelihood: Likelihood,
        blocks: Blocks,
        intercept: bool,
        survey: Survey | None,
        may_wait: bool,
    ) -> tuple[Data, Self]:
        if likelihood._quadratic:
            moments, spread = blocks.reduce(partial(moments_of, intercept), merge_moments)
            if self.moments is not None:
                moments, spread = merge_moments((self.moments, self.spread), (moments, spread))
            data = Data.of_moments(likelihood, moments, spread=spread)
            return data, type(self)(moments, spread=spread)
        values, mass, own, centre = survey or Survey.of(blocks, likelihood._tally)
        spread = own if self.spread is None else self.spread.merged(own)
        origin, classes = Origin(intercept, centre * intercept), _by_class(likelihood, values, mass)
        classes = classes if self.classes is None else classes + self.classes
        if self.expansion is not None:
            rows = of_blocks(likelihood, blocks, origin, (values, mass))
            rows = SumLogLikelihood(rows, self.expansion.without_anchors())
            past = replace(self, spread=self.spread and spread, classes=classes)
            return Data([rows], spread.weight, spread=past.spread), past
        more, waiting = [stand_ins(moments, y) for y, moments in self.waiting.items()], {}
        for _, y, weights in more:
            values, mass = likelihood._tally(np.append(values, y), np.append(mass, weights))
        if may_wait and not NullModel.of(likelihood, values, mass, True).exists:
            waiting = merge_by_value(self.waiting, blocks.reduce(by_value, merge_by_value))
            if len(unseen := values[mass == 0]):
                more.append(
                    (np.tile(spread.mean, (len(unseen), 1)), unseen, np.full(len(unseen), IMAGINED))
                )
        tally = values, mass
        if waiting:
            tally = values, np.where(mass > 0, mass, IMAGINED)
        rows = of_blocks(likelihood, Extended(blocks, more) if more else blocks, origin, tally)
        return Data([rows], spread.weight, spread=spread), type(self)(
            waiting=waiting, spread=spread, classes=classes
        )

    def after(self, fit: Fit) -> Self:
        """The past with the rows of this fit in it."""
        mode, data = fit.mode, fit.mode.regression.data
        if self.waiting or self.first_rows or self.moments is not None:
            return self
        if data.likelihood._quadratic:
            assert data.rows is not None
            _, y, weights, design = data.rows
            return replace(
                self, moments=data.moments or Moments.of(design, y, weights), census=data.census
            )
        log_likelihood, point = mode.regression.log_likelihood, mode.data_point
        penalty, alone = mode.objective.penalty, mode.regression.earlier is None
        if (
            alone
            and not (penalty.has_l1 or penalty.bounded)
            and mode.result.status is Status.CONVERGED
        ):
            gradient = -penalty.gradient(point.theta)  # which saves a pass over the rows
        else:
            gradient = point.gradient
        hessian = mode.information if alone else log_likelihood.information(point)
        # A wide root stands for the matrix until the state is read, which may be never.
        matrix = mode.root if alone and hessian.wide else hessian.matrix
        assert matrix is not None
        expansion = Expansion(log_likelihood.origin, point.theta, point.value, gradient, matrix)
        classes = self.classes
        if classes is None and data.rows is not None:
            classes = data.likelihood._bands(*log_likelihood.tally)
        sums = None
        if not data.likelihood._normalised:
            estimating = mode.estimating_sums if fit.estimated else (np.nan, np.nan)
            sums = RunningSums(*map(float, (fit.log_likelihood, *estimating)))
        return replace(self, expansion=expansion, classes=classes, census=data.census, sums=sums)

    def updated(self, fit: Fit, before: Self, n_rows: int) -> tuple[Self, float]:
        """`after` a chunk, with the earlier rows' expansion moved to the new mode by their skew.

        Also return roughly how many standard deviations the order of the rows has put the mode off.
        It is zero unless the chunk differs from the past `before` it by more than chance would.
        """
        past, whole = self.after(fit), fit.mode.regression.log_likelihood
        rows = whole.inner if isinstance(whole, SumLogLikelihood) else whole
        if (new := past.expansion) is None:
            return past, 0.0
        assert self.classes is not None
        added = self.classes - (0 if before.classes is None else before.classes)
        weight, skew = max(added.sum() / n_rows, 1), Skew.of(rows, new.theta)  # of a typical row
        unlike = before.classes is not None and _differ(before.classes / weight, added / weight)
        if not isinstance(whole, SumLogLikelihood):  # rows that waited are known only roughly
            return replace(past, skew=skew), np.inf if unlike else 0.0
        old, width = whole.known, whole.shape[1]
        move = new.theta - old.theta
        fall = float(move @ old.matrix @ move)
        # The information in a shift of all the scores, for which the loss is a rough stand-in.
        then, now = (
            max(
                own.matrix.diagonal()[::width].mean()
                if own.origin.intercept
                else abs(own.value) / 3,
                1e-300,
            )
            for own in (old, new)
        )
        # The old quadratic misses a gradient of about half its own fall.
        dispersion = fit.dispersion.value
        unit = dispersion**0.5 if fit.likelihood._identity_link else 1.0  # of the score
        error, change = fall / 2 / (now * dispersion) ** 0.5 / unit, (fall / then) ** 0.5 / unit
        if skew and self.skew and (correction := self.skew.correction(old, new.theta)):
            new, skew, error = new.plus(correction), skew.plus(self.skew), error * min(change, 1)
        moved = fall > chdtri(len(move), CHANCE) * dispersion * (1 if self.census else weight)
        # Under a log link, rows that are sorted by y do their harm in many small moves.
        if unlike and (change > TRUSTED_CHANGE or (moved and fit.likelihood._positive)):
            error = np.inf
        return replace(past, expansion=new, skew=skew), error if unlike or moved else 0.0


def enough_rows(n_columns: int) -> int:
    """From which to estimate a dispersion or a shape, without much more memory than a Hessian's."""
    return 100 + min(10 * n_columns, n_columns + 1000)


def _by_class(likelihood: Likelihood, y: Array, weights: Array | None) -> Array:
    return likelihood._bands(*likelihood._tally(y, weights))


def _differ(one: Array, other: Array) -> bool:
    """Whether two tables of counts have different shares, by the likelihood-ratio test."""
    counts = np.array([one, other]).clip(0)
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    df = np.count_nonzero(expected[0]) - 1
    return bool(df > 0 and 2 * rel_entr(counts, expected).sum() > chdtri(df, CHANCE))
