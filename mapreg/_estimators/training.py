"""From a `Spec` and the user's X, y and weights to a fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mapreg._estimators.advice import converged, warn_of_dispersion
from mapreg._estimators.attributes import Attributes
from mapreg._estimators.outcomes import Outcome
from mapreg._estimators.posteriors import keeps_posterior
from mapreg._estimators.setup import Setup, Spec
from mapreg._fit.dominant_row import dominant_row
from mapreg._fit.model import Model, fit
from mapreg._fit.result import Fit
from mapreg._inputs.arrays import finite_features, require_in_memory, require_targets
from mapreg._inputs.blocks import MAX_FILE_COEFFICIENTS, CheckedBlocks, by_blocks, require_few
from mapreg._inputs.encoding import first_features
from mapreg._inputs.frames import is_dask
from mapreg._inputs.groupings import LevelCounts, vet_groupings
from mapreg._inputs.weights import row_weights
from mapreg._objective.data import Data
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._streams.passes import FirstPass
from mapreg._streams.past import RowSummary
from mapreg._threads import blas_held
from mapreg._typing import Array


class Fitted(NamedTuple):
    """The fit of each target, and what they were fitted under."""

    setup: Setup
    model: Model
    fits: list[Fit]
    y_ndim: int
    blocks: CheckedBlocks | None = None  # the rows, if the fits saw only their summaries
    past: RowSummary | None = None  # what a stream needs beside the fits, to go on from them

    def attributes(self) -> Attributes:
        """The attributes of every estimator. This warns if an ascent fell short."""
        raw = np.concatenate([each.mode.raw for each in self.fits])
        n_iter = max(len(each.mode.result.history) for each in self.fits)
        reached = converged([each.status for each in self.fits], self.setup)
        return self.setup.attributes(raw, n_iter, self.y_ndim) | {"converged_": reached}

    def without_rows(self) -> "Fitted | None":
        """The same from its sums, if its statistics need no more and a model may keep them."""
        setup, model, fits = self.setup, self.model, self.fits
        data = fits[-1].mode.regression.data
        # Prediction reads what a fit learns of its levels, and an earlier posterior may change.
        plain = not (
            setup.columns.levels or model.earlier or fits[0].chosen.log_evidence is not None
        )
        if not (plain and data.moments and model.intercept and keeps_posterior(setup, len(fits))):
            return None
        # Nor may it refer to the estimator, whose parameters may change.
        stated = model.stated
        spec = replace(setup.spec, strengths=lambda _: [])
        kept = replace(model, match_priors=lambda: stated)
        return self._replace(
            setup=replace(setup, spec=spec), model=kept, fits=[fit.without_rows() for fit in fits]
        )

    def warn_of_dispersion(self, warned_before: bool = False) -> None:
        first = self.fits[0]
        warn_of_dispersion(first.inflated and not warned_before, dominant_row(first, self.blocks))


def unchecked_overflow() -> np.errstate:
    """Silence numpy during a fit, which checks its products instead."""
    return np.errstate(invalid="ignore", over="ignore")


@contextmanager
def fitting(spec: Spec, X: Any, y: Any, sample_weight: Any, last: Array | None) -> Iterator[Fitted]:
    """Fit, perhaps from the `last` coefficients.

    What the caller then works out from the fit runs under the fit's own threads and checks.
    """
    coding = spec.coding
    listed = bool(coding and (coding.formula or not isinstance(coding.categorical_features, str)))
    with unchecked_overflow():
        in_blocks = by_blocks(X, spec.settings.solver, listed) and spec.outcome.reads_blocks
        if in_blocks and (fitted := _fit_blocks(spec, X, y, sample_weight, last)):
            yield fitted
            return
        setup, X, y, weights = read_rows(spec, X, y, sample_weight)
        model = setup.model(y.size // len(y))
        likelihood = model.likelihood
        stated = model.stated
        keeps_posterior(setup, len(model.strengths))
        vet_rows_groupings(setup, stated, X, y, weights)
        with (
            blas_held(X.shape[0] * X.shape[1] * likelihood.n_scores),
            finite_features(setup.columns, X),
        ):
            flat = stated.flat or model.strengths[0].alpha == 0
            data = Data.of(
                likelihood,
                X,
                y,
                weights,
                spec.intercept,
                smooth=stated.smooth,
                flat=flat,
                form="rows" if spec.settings.solver == "sgd" else None,
            )
            past = RowSummary(spread=data.column_spread if stated.autoscaled else None)
            fits = fit(model, data, warm_start(last, setup, model))
            yield Fitted(setup, model, fits, y.ndim, past=past)


def _fit_blocks(
    spec: Spec, X: Any, y: Any, sample_weight: Any, last: Array | None
) -> Fitted | None:
    """Fit from summaries of X's blocks; None for a file that the model must see as a whole."""
    setup, rows = read_columns(spec, X, y, None)
    if not is_dask(X) and setup.stated().jeffreys:
        return None
    setup, blocks, first_pass = read_blocks(setup, X if is_dask(X) else rows, y, sample_weight)
    n_scores = setup.likelihood.n_linear
    few = n_scores * setup.columns.width <= MAX_FILE_COEFFICIENTS
    if not (blocks.lazy or (few and setup.likelihood.sum_over_rows)):
        return None
    require_few(setup.columns.width, n_scores)
    setup = setup.weighted(setup.weighting_of(blocks, sample_weight))
    model = setup.model(blocks.n_targets)
    level_counts = partial(blocks.reduce, LevelCounts.of, LevelCounts.plus)
    vet_groupings(model.stated, setup.columns, model.likelihood, blocks.n_rows, level_counts)
    data, past = RowSummary().joined(
        model.likelihood, blocks, model.intercept, setup.precision_sums, first_pass
    )
    fits = fit(model, data, warm_start(last, setup, model))
    return Fitted(setup, model, fits, blocks.y_ndim, blocks, past)


def vet_rows_groupings(
    setup: Setup, stated: PriorBlocks, X: Any, y: Array, weights: Array | None
) -> None:
    if stated.random_effects:
        level_counts = LevelCounts.of(X, y, weights)
        vet_groupings(
            stated, setup.columns, setup.likelihood, level_counts.n_rows, lambda: level_counts
        )


def read_columns(spec: Spec, X: Any, y: Any, sample_weight: Any) -> tuple[Setup, Any]:
    """The setup that X's columns give, and X as numbers; one row of them for a Dask collection."""
    X, columns, frame_library = first_features(X, spec.owner, spec.coding, sample_weight)
    return Setup(spec, columns, spec.outcome.seeing(y), spec.outcome.labels_of(y), frame_library), X


def read_rows(spec: Spec, X: Any, y: Any, sample_weight: Any) -> tuple[Setup, Any, Array, Any]:
    """The setup that rows in memory give, and their X, y and weights, checked."""
    require_in_memory(X)
    setup, X = read_columns(spec, X, y, sample_weight)
    outcome, y, weights = read_targets(setup, y, X.shape[0], sample_weight)
    setup = replace(setup, outcome=outcome)
    return setup.weighted(setup.weighting_of(y, weights)), X, y, weights


def read_targets(
    setup: Setup, y: Any, n_rows: int, sample_weight: Any
) -> tuple[Outcome, Array, Array | None]:
    weights = row_weights(sample_weight, n_rows)
    require_targets(y, setup.spec.owner)
    return setup.outcome.read(y, n_rows, weights)


def read_blocks(
    setup: Setup, X: Any, y: Any, weights: Any
) -> tuple[Setup, CheckedBlocks, FirstPass | None]:
    """Numbers or a Dask collection as blocks, and their `FirstPass` if checking them took one."""
    require_targets(y, setup.spec.owner)
    require_few(setup.columns.width)
    if setup.stated().jeffreys:  # any bad prior is refused before a long pass, not after
        raise ValueError(
            "partial_fit and Dask take the rows a few at a time, but Jeffreys' prior is not a sum "
            "over rows. Use fit, on rows in memory."
        )
    reader = setup.outcome.reader(setup.columns)
    blocks = CheckedBlocks(reader, X, y, weights, setup.spec.settings.verbose)
    outcome, blocks, first_pass = setup.outcome.first_pass(blocks)
    return replace(setup, outcome=outcome), blocks, first_pass


def warm_start(last: Array | None, setup: Setup, model: Model) -> Array | None:
    """The raw coefficients to start from, if the `last` fit's have this model's shape."""
    n_scores = len(model.strengths) * model.likelihood.n_scores
    if last is None or last.shape != (n_scores, 1 + setup.columns.width):
        return None
    return last if model.intercept else last[:, 1:].copy()
