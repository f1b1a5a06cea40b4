"""Fits along a grid of strengths, from the strongest prior to the weakest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mapreg._caching import cached_property
from mapreg._fit.mode import Regression
from mapreg._fit.parameter import search_range
from mapreg._fit.pipeline import fit_regression, with_totals
from mapreg._fit.spectrum import Spectrum
from mapreg._likelihoods import Family, Response
from mapreg._linalg.factors import NonFiniteError
from mapreg._matrix import scores, without_tails
from mapreg._objective.data import Data, PrecisionSums, Rows
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.moments import Moments
from mapreg._planner.costs import Form
from mapreg._planner.plan import Inexactness
from mapreg._planner.shortcuts import folds_side_by_side, gram_is_large
from mapreg._priors.penalty import Penalty
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._priors.strength import Strength
from mapreg._progress import Meter
from mapreg._solvers import Settings, Status
from mapreg._solvers.path import MAX_STEPS, PathFollower
from mapreg._tuning.grids import useful_factors
from mapreg._typing import Array


class Path(NamedTuple):
    """Modes along a grid. `raw` and `ridge` are shaped (grid, score or target, coefficient)."""

    raw: Array
    ridge: Array  # the penalty's Hessian at each mode; infinite where a coefficient is inactive
    statuses: list[Status]  # of the points that needed a full ascent; the others converged
    n_iter: Array  # at each point, of the target that took most
    likelihoods: Sequence[Family] = ()  # at each mode, if the loss has a parameter to estimate


@dataclass(frozen=True)
class Problem:
    """Data and priors: all but the strength. A grid holds alphas if `by_alpha`, and else scales."""

    data: Data
    stated: PriorBlocks
    settings: Settings
    by_alpha: bool
    keeps_ridge: bool = True  # whether its path has a `ridge`, which only leave-one-out needs
    label: str = "all rows"  # for `verbose`
    held_out: Moments | None = None  # a fold's test rows, if its data came by subtraction
    judge: Family | None = None  # whose deviance scores every fit, if they differ in theirs
    follows: ClassVar[bool] = True  # whether a `PathFollower` may stand in for the full ascent
    fold_needs: ClassVar[str] = (
        "a fold's training rows need some weight and every class, and its test rows need "
        "some weight and a score that is defined"
    )

    @property
    def rows(self) -> Rows:
        assert self.data.rows is not None
        return self.data.rows

    @cached_property
    def prior_blocks(self) -> PriorBlocks:
        stated = with_totals(self.stated, self.data)
        if not stated.autoscaled:
            return stated
        assert self.data.column_spread is not None
        return stated.with_variance(self.data.column_spread.variance)

    @property
    def suits_threads(self) -> bool:
        """Whether its folds are to run side by side. A user's own code is not trusted to."""
        first = self.data.log_likelihoods[0]
        known = (first.quadratic or first.self_concordant) and not self.settings.verbose
        plain = not any(block.learned for block in self.stated.items) and self.settings.newton
        return known and plain and folds_side_by_side(first.size)

    @property
    def guides_folds(self) -> bool:
        """Whether its path gives the folds their starts, or the likelihood that judges them."""
        return self.stated.smooth or self.data.likelihood.parameter.joint

    def strength(self, value: float) -> Strength:
        return Strength(alpha=float(value)) if self.by_alpha else Strength(float(value))

    def penalty_at_one(self, dispersion: float) -> Penalty:
        """The penalty at a grid value of one. A prior whose scale is to be learned is flat here."""
        items = [
            block._replace(prior=block.prior._with(scale=np.inf)) if block.learned else block
            for block in self.prior_blocks.items
        ]
        stated = replace(self.prior_blocks, items=items)
        first = self.data.log_likelihoods[0]
        prior_blocks = self.strength(1).applied(stated, dispersion, self.data.weight)
        return prior_blocks.penalty(first.layout).times(dispersion)

    @cached_property
    def unit(self) -> Penalty | None:
        """The penalty at an alpha of one, if the objective is a quadratic plus alpha times it."""
        linear = self.by_alpha and self.data.likelihood.quadratic
        if not linear or self.strength(1).dispersion_matters(self.prior_blocks):
            return None
        return penalty if (penalty := self.penalty_at_one(1.0)).separable else None

    @property
    def is_ridge(self) -> bool:
        return self.unit is not None and self.unit.smooth

    @property
    def _by_spectrum(self) -> bool:
        return self.is_ridge and self.data.log_likelihoods[0].plan.spectrum

    @cached_property
    def spectrum(self) -> Spectrum:
        assert self.unit is not None
        spectrum = Spectrum.of(self.data.log_likelihoods, self.unit)
        uneven = spectrum.values.min(initial=np.inf) < 1e-9 * spectrum.values.max(initial=0)
        if uneven and self.data.qr_at is Inexactness.SLIGHT:
            return Spectrum.of(self.data.by_qr.log_likelihoods, self.unit)
        return spectrum

    def grid(self, count: int, depth: float | None = None) -> Array:
        """`count` strengths, from one that all but ignores X to one that all but has no prior."""
        likelihood = self.data.likelihood
        spans = []
        if likelihood.parameter.variance is None and not likelihood.quadratic:
            data = self.data.under(likelihood.with_variance(search_range(self.data)[0]))
            return replace(self, data=data).grid(count, depth)
        for target, log_likelihood in enumerate(self.data.log_likelihoods):
            total = self.data.total_variance(target)
            dispersion = total if log_likelihood.quadratic else self._noise(total)
            # A precise fit needs a far weaker ridge than a noisy likelihood can tell from none.
            reach = 1e-7 if self.by_alpha else 1e-2 * dispersion / (log_likelihood.null.loss or 1)
            unit = self.penalty_at_one(dispersion if self.by_alpha else self._noise(dispersion))
            spans.append(
                useful_factors(log_likelihood, unit, self.stated, self.data.count, depth, reach)
            )
        most, least = np.max(spans), np.min(spans)
        if self._by_spectrum:  # columns that are alike leave some eigenvalues far below the rest
            values = self.spectrum.values
            least = min(least, values.min(where=values > 1e-14 * most, initial=np.inf) / 100)
        if self.by_alpha:
            return np.geomspace(most, least, count)
        power = -1 if any(b.tuned and b.prior.kink for b in self.stated.items) else -0.5
        return np.geomspace(float(most**power), float(least**power), count)

    def _noise(self, total: float) -> float:
        return self.data.likelihood.parameter.dispersion or total

    def path(self, grid: Array, guide: Path | None = None) -> Path:
        """The mode at each strength. `guide`, the path of similar rows, only supplies starts."""
        if self._by_spectrum:
            return self.ridge_path(grid)
        targets = range(len(self.data.log_likelihoods))
        if len(targets) == 1:
            return self._path(0, grid, guide)
        paths = [self._path(target, grid, guide) for target in targets]
        return Path(
            np.hstack([path.raw for path in paths]),
            np.hstack([path.ridge for path in paths]),
            [status for path in paths for status in path.statuses],
            np.max([path.n_iter for path in paths], axis=0),
        )

    def ridge_path(self, grid: Array) -> Path:
        assert self.unit is not None
        thetas = self.spectrum.fits(grid) + self.unit.mean
        origins = enumerate(self.spectrum.origins)
        raw = np.stack([origin.to_raw(thetas[:, k]) for k, origin in origins], axis=1)
        ridge = np.broadcast_to(grid[:, None, None] * self.unit.precision, raw.shape)
        return Path(raw, ridge, [], np.ones(len(grid), dtype=int))

    def _path(self, target: int, grid: Array, guide: Path | None) -> Path:
        regression = Regression(self.data, target, replace(self.settings, verbose=False))
        follower: PathFollower | None = None
        raws: list[Array] = []
        filled: list[Family] = []
        ridges, statuses, n_iter = [], [], []
        n_scores = regression.log_likelihood.layout.n_scores
        guess = None if guide is None else guide.raw[:, target * n_scores : (target + 1) * n_scores]
        meter = Meter(self.settings.verbose, f"{self.label}, point", len(grid))
        for value in grid:
            penalty = self._followed(value)
            if follower and penalty and (found := follower.advance(penalty)):
                theta, n_steps = found
                objective = LogPosterior(follower.whole, penalty)
                raws.append(objective.to_raw(theta))
                status = Status.CONVERGED
            else:
                # From a guess, a mixture may end at another local mode than a plain fit does.
                is_cold = self.data.likelihood.mixture and self.prior_blocks.smooth
                start = None if is_cold else _next_start(raws, guess, self.prior_blocks)
                estimate = filled[-1].parameter.variance if filled else None
                fit = fit_regression(
                    regression, self.prior_blocks, self.strength(value), start, estimate
                )
                objective = fit.mode.objective
                result = fit.mode.result
                if fit.chosen.estimated:
                    filled.append(fit.likelihood)
                else:
                    regression = fit.mode.regression
                theta = result.point.theta
                n_steps = len(result.history)
                status = fit.status
                raws.append(fit.mode.raw)
                statuses.append(status)
                if penalty and status is Status.CONVERGED:
                    if not follower or follower.whole is not objective.log_likelihood:
                        follower = PathFollower(objective.log_likelihood, self.settings.tol)
                    follower.restart(result.point)
                else:
                    follower = None
            n_iter.append(n_steps)
            if self.keeps_ridge:
                penalty = objective.penalty
                ridge = np.where(penalty.inactive(theta), np.inf, penalty.hessian(theta))
                ridges.append(objective.log_likelihood.layout.table(ridge, fill=np.inf))
            if meter.shown:
                meter(f"{'alpha' if self.by_alpha else 'scale'} {value:.3g}, {status.value}")
        return Path(
            np.array(raws),
            np.array(ridges).reshape(-1, *raws[0].shape),
            statuses,
            np.array(n_iter),
            filled if self.data.likelihood.parameter.joint else (),
        )

    def _followed(self, value: float) -> Penalty | None:
        """The penalty at a point of the grid, if it is known beforehand and suits a follower."""
        if not (self.follows and 0 < value < np.inf) or self._first_followed is None:
            return None
        if not self._is_proportional:
            return self.penalty(value)
        return self._first_followed.times(value if self.by_alpha else 1 / value)

    @cached_property
    def _is_proportional(self) -> bool:
        """Whether the penalty at each point of the grid is a multiple of the first."""
        tuned = all(block.tuned for block in self.prior_blocks.items)
        return tuned and self._first_followed is not None and self._first_followed.only_l1

    @cached_property
    def _first_followed(self) -> Penalty | None:
        strength = self.strength(1)
        limit = self.settings.max_iter or MAX_STEPS
        likelihood = self.data.likelihood
        if (
            strength.needs_evidence(self.prior_blocks)
            or self.prior_blocks.smooth
            or limit < MAX_STEPS
            or likelihood.mixture  # its steps need a line search
        ):
            return None
        if likelihood.parameter.variance is None and (
            likelihood.parameter.joint or strength.dispersion_matters(self.prior_blocks)
        ):
            return None
        return None if (penalty := self.penalty(1)).curved or not penalty.separable else penalty

    def penalty(self, value: float) -> Penalty:
        """The log-prior times the dispersion at a point of the grid, if no fit must choose it."""
        dispersion = self.data.likelihood.parameter.dispersion or 1.0
        first = self.data.log_likelihoods[0]
        prior_blocks = self.strength(value).applied(self.prior_blocks, dispersion, self.data.weight)
        return prior_blocks.penalty(first.layout).times(dispersion)

    def fold(self, train: Array, test: Array, label: str = "a fold") -> "Problem | None":
        """The problem of the training rows; None if they have no weight, or lack a class."""
        weights = self.rows.weights
        likelihood = self.data.likelihood
        if weights is not None and not weights[train].any():
            return None
        fold = replace(self, keeps_ridge=False, label=label)
        if (parts := self._by_subtraction(train, test)) is not None:
            kept = None if weights is None else weights[train]
            precision_sums = self.data.precision_sums and PrecisionSums.of(None, train, kept)
            rest, held_out = parts
            subtracted = Data(
                rest.log_likelihoods(likelihood),
                rest.weight,
                moments=rest,
                qr_at=self.data.qr_at,
                precision_sums=precision_sums,
                make_qr=lambda: self.data_of(train, "qr"),
            )
            return replace(fold, data=subtracted, held_out=held_out)
        data = self.data_of(train)
        return replace(fold, data=data) if data.log_likelihoods[0].null.exists else None

    def can_score(self, test: Array) -> bool:
        """Whether these held-out rows have any weight."""
        return self.rows.weights is None or bool(self.rows.weights[test].any())

    def data_of(self, rows: Array, form: Form | None = None) -> Data:
        likelihood = self.data.likelihood
        intercept = self.rows.design.intercept
        return Data.of(
            likelihood, *self.take(rows), intercept, smooth=self.stated.smooth, form=form
        )

    def _by_subtraction(self, train: Array, test: Array) -> tuple[Moments, Moments] | None:
        """The moments of all the rows less the test rows', and theirs, if that is accurate."""
        whole = self.data.moments
        _, y, weights, design = self.rows
        if whole is None or whole.rooted or not gram_is_large(design.size):
            return None
        once = (np.bincount(np.append(train, test), minlength=design.n_rows) == 1).all()
        if not once or len(test) > len(train) or (self.stated.autoscaled and not design.intercept):
            return None
        weights = None if weights is None else weights[test]
        if weights is not None and not 0 < weights.sum() < 0.9 * whole.weight:
            return None
        try:
            part = Moments.of(design.with_rows(test), y[test], weights)
        except NonFiniteError:  # all the rows could be squared, so these hold only a column's tails
            return None

        def constant(columns: Array) -> bool:
            values = self._by_row[:, columns][train]
            return not (values.max(axis=0) != values.min(axis=0)).sum()

        rest = whole.without(part, constant)
        return None if rest is None else (rest, part)

    def take(self, rows: Array) -> tuple[Any, Array, Array | None]:
        """X, y and the weights of some of the rows."""
        _, y, weights, _ = self.rows
        return self._by_row[rows], y[rows], None if weights is None else weights[rows]

    @cached_property
    def _by_row(self) -> Any:
        X = self.rows.X
        return without_tails(X if isinstance(X, np.ndarray) else X.tocsr())

    def scores(self, X: Any, raw: Array) -> Array:
        """The scores of these rows under part of a path."""
        first = int(self.rows.design.intercept)
        score = scores(X, raw[:, :, first:].reshape(-1, X.shape[1])).reshape(*raw.shape[:2], -1)
        return np.asarray(score + raw[:, :, :1]) if first else score

    def responses(self, rows: Array | slice) -> list[Response]:
        weights = None if self.rows.weights is None else self.rows.weights[rows]
        return [self.data.likelihood.bind(y, weights) for y in self.rows.y[rows].T]

    def judged(self, path: Path) -> "Problem":
        """Deviances under different shapes cannot be compared, so take the middle fit's."""
        if not path.likelihoods:
            return self
        return replace(self, judge=path.likelihoods[len(path.likelihoods) // 2])

    def deviances(self, score: Array, rows: Array | slice) -> Array:
        """The deviance by grid point and row, from scores shaped (grid, score or target, row)."""
        likelihood = self.judge or self.data.likelihood
        targets = self.responses(rows)
        by_target = score.reshape(len(score), len(targets), likelihood.n_scores, -1)
        total = np.zeros((len(score), score.shape[2]))
        for point, each in zip(total, by_target, strict=True):
            for response, target_score in zip(targets, each, strict=True):
                point += likelihood.held_out_loss(response, target_score)
        total /= len(targets)
        return total


def _next_start(raws: list[Array], guide: Array | None, prior_blocks: PriorBlocks) -> Array | None:
    """The last mode. A smooth path is extrapolated, or else its distance from the guide's is."""
    if not prior_blocks.smooth:
        return raws[-1] if raws else None
    if guide is None:
        return _extrapolated(raws) if raws else None
    gaps = [raw - guide[k] for k, raw in list(enumerate(raws))[-3:]]
    return np.asarray(guide[len(raws)] + (_extrapolated(gaps) if gaps else 0))


def _extrapolated(series: list[Array]) -> Array:
    """A guess at the next term: the last change again, less whatever it has been fading by."""
    if len(series) < 3:
        return series[-1]
    earlier, last = series[-2] - series[-3], series[-1] - series[-2]
    pace = np.clip((last[:, 1:] * earlier[:, 1:]).sum() / ((earlier[:, 1:] ** 2).sum() or 1), 0, 1)
    return np.asarray(series[-1] + pace * last)
