"""A stream with one mean and one variance for each coefficient. A chunk costs its non-zeros."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from mapreg._fit.model import Model
from mapreg._fit.result import Fit
from mapreg._inputs.alerts import warn
from mapreg._inputs.blocks import MAX_COEFFICIENTS
from mapreg._inputs.weight_type import Weighting
from mapreg._likelihoods import Family
from mapreg._likelihoods.density import require_sum_over_rows
from mapreg._objective.data import PrecisionSums
from mapreg._posterior.state import PosteriorState
from mapreg._priors.prior_blocks import PriorBlock, PriorBlocks
from mapreg._priors.strength import Strength
from mapreg._streams.diagonal_past import DiagonalSummary, Places, PriorRuns
from mapreg._streams.filtering import (
    FIRST_ROWS,
    FirstRows,
    SparseChunk,
    Update,
    filtered,
    with_estimate,
)
from mapreg._streams.stream import UNSETTLED_BY, Stream
from mapreg._typing import Array

ROWS_PER_COLUMN = 20  # from which the first rows' sums serve about as well as they do


class Estimate(NamedTuple):
    """A target's dispersion, shape or scale as a variance, and its degrees of freedom."""

    parameter: float | None
    df: float


@dataclass(frozen=True, kw_only=True, eq=False)
class DiagonalStream(Stream):
    pasts: list[DiagonalSummary] = field(default_factory=list)  # for each target
    estimates: list[Estimate] = field(default_factory=list)
    row_weight: float | None = None  # of the first rows, whose noise a default scale follows
    coef_ndim: int = 1
    first_rows: FirstRows | None = None
    lost_rows: bool = False  # whether it was saved while its first rows were too few to sum
    priors_key: str | None = None  # a digest of the priors, which are laid out when it changes

    @classmethod
    def of_fits(cls, fits: list[Fit], model: Model, y_ndim: int, coef_ndim: int) -> Self:
        data = fits[0].mode.regression.data
        priors = (PriorRuns.of(model.stated, fit.strength, model.intercept) for fit in fits)
        pasts = list(map(DiagonalSummary.of_fit, fits, priors))
        return cls(
            intercept=model.intercept,
            y_ndim=y_ndim,
            pasts=pasts,
            estimates=_estimates(pasts, model.likelihood),
            row_weight=data.weight / data.count,
            coef_ndim=coef_ndim,
        )

    def times(self, factor: float) -> Self:
        rows = self.first_rows
        rows = rows and rows._replace(weights=rows.weights * factor)
        return replace(self, pasts=[past.times(factor) for past in self.pasts], first_rows=rows)

    def widened(self, places: Array, width: int) -> Self:
        first = int(self.intercept)
        in_theta = np.append(np.arange(first), first + places)
        pasts = [past.widened(in_theta, first + width) for past in self.pasts]
        rows = self.first_rows and self.first_rows._replace(columns=places[self.first_rows.columns])
        return replace(self, pasts=pasts, first_rows=rows)

    def as_precisions(self, weighting: Weighting, likelihood: Family) -> Self:
        n_rows = weighting.n_rows
        total = weighting.total
        pasts = [
            past.as_precisions(n_rows, total, likelihood.parameter.joint) for past in self.pasts
        ]
        return replace(self, pasts=pasts, row_weight=total / n_rows)

    def without_rows(self) -> Self:
        rows = self.first_rows
        too_few = bool(rows and len(rows.y) < ROWS_PER_COLUMN * len(np.unique(rows.columns)))
        return replace(self, first_rows=None, lost_rows=self.lost_rows or too_few, priors_key=None)

    def updated(
        self, model: Model, priors_key: str, X: Any, y: Array, weights: Array | None
    ) -> tuple[Self, list[Update]]:
        """Add rows in memory. y has a column for each target."""
        likelihood = model.likelihood
        pasts = self.pasts
        if pasts and y.shape[1] != len(pasts):
            raise ValueError(f"y has {y.shape[1]} targets, but the earlier rows had {len(pasts)}.")
        if self.lost_rows:
            warn(UNSETTLED_BY["saving"])
        n_earlier = len(self.first_rows.y) if self.first_rows else 0
        if self.first_rows:
            X, y, weights = self.first_rows.before(X, y, weights)
            pasts = [past.emptied() for past in pasts]
        weight = len(y) if weights is None else weights.sum()
        count = PrecisionSums.of(X, y, weights).n_rows if likelihood.precision_weights else weight
        row_weight = self.row_weight or weight / count
        priors_key = f"{priors_key} {row_weight}"
        if priors_key != self.priors_key:
            pasts = _under_priors(pasts, model, row_weight)
        chunk = SparseChunk.of(X, self.intercept)
        updates = [
            filtered(past, likelihood, chunk, target, weights, count, model.settings.verbose)
            for past, target in zip(pasts, y.T, strict=True)
        ]
        pasts = [update.past.with_terms(chunk.places, update.terms) for update in updates]
        is_young = likelihood.parameter.variance is None and (n_earlier or not self.pasts)
        stream = replace(
            self,
            pasts=pasts,
            estimates=_estimates(pasts, likelihood),
            row_weight=row_weight,
            first_rows=FirstRows.of(X, y, weights) if is_young and len(y) < FIRST_ROWS else None,
            lost_rows=False,
            priors_key=priors_key,
        )
        return stream, [update.without_first_rows(n_earlier) for update in updates]

    def coefficients(self, places: Places) -> Array:
        """The mode at these places of theta, shaped as `coef_` is."""
        mode = np.concatenate([past.at(places)[0] for past in self.pasts])
        return np.ascontiguousarray(mode if self.coef_ndim == 2 else mode[0])

    def posterior_states(self) -> list[PosteriorState]:
        pairs = zip(self.pasts, self.estimates, strict=True)
        return [past.posterior_state(self.intercept, *estimate) for past, estimate in pairs]


def require_plain_scores(likelihood: Family) -> None:
    require_sum_over_rows(likelihood, "A diagonal posterior", "Use store_posterior='auto'.")
    if likelihood.n_scores > 1 and not likelihood.shift_invariant:
        raise ValueError(
            "A diagonal posterior needs one linear predictor, or a softmax. It cannot hold "
            "thresholds, a zero part, or a scale or precision that is estimated with the "
            "coefficients. Use store_posterior='auto', which partial_fit limits to "
            f"{MAX_COEFFICIENTS:,} coefficients."
        )


def require_given_gaussians(stated: PriorBlocks, strengths: list[Strength]) -> None:
    """Every prior must be Fixed, or Gaussian with a finite scale and nothing to be found."""
    prior_blocks = (b for strength in strengths for b in strength.applied(stated, 1.0, 1.0).items)
    is_learned = any(strength.needs_evidence(stated) for strength in strengths)
    if is_learned or not all(map(_is_given_gaussian, prior_blocks)):
        raise ValueError(
            "A diagonal posterior serves Gaussian priors of a given, finite scale, without "
            "bounds or autoscale, and Fixed ones. It is kept if store_posterior='diagonal', "
            f"and by partial_fit, whose full posterior is limited to {MAX_COEFFICIENTS:,} "
            "coefficients. Use such a prior, or call fit with store_posterior='auto'."
        )


def _is_given_gaussian(block: PriorBlock) -> bool:
    scale = block.prior._normal_scale(block.values("scale"))
    is_normal = scale is not None and np.isfinite(scale).all()
    return bool(is_normal and block.smooth and not block.prior.autoscale)


def _under_priors(
    pasts: list[DiagonalSummary], model: Model, row_weight: float
) -> list[DiagonalSummary]:
    stated = model.stated
    n_scores = model.likelihood.n_scores
    strengths = [strength._replace(mean_weight=row_weight) for strength in model.strengths]
    require_plain_scores(model.likelihood)
    stated.require_effect(model.likelihood.shift_invariant)
    require_given_gaussians(stated, strengths)
    priors = [PriorRuns.of(stated, strength, model.intercept) for strength in strengths]
    if not pasts:
        size = stated.n_features + model.intercept
        return [DiagonalSummary.empty(size, n_scores, runs) for runs in priors]
    return [past.under(runs) for past, runs in zip(pasts, priors, strict=True)]


def _estimates(pasts: list[DiagonalSummary], likelihood: Family) -> list[Estimate]:
    has_df = likelihood.parameter.variance is None and not likelihood.parameter.joint
    return [
        Estimate(
            with_estimate(likelihood, past.sums).parameter.variance,
            past.sums[1] if has_df else np.inf,
        )
        for past in pasts
    ]
