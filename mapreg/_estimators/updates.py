"""Start a stream from a fit, and add a chunk of the user's rows to one."""

import pickle
from dataclasses import replace
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from mapreg._estimators.advice import converged, warn_of_dispersion, warn_of_small_groups
from mapreg._estimators.attributes import Attributes
from mapreg._estimators.posteriors import new_level_priors
from mapreg._estimators.setup import Setup, Spec
from mapreg._estimators.training import Fitted, read_blocks, read_columns, read_targets, warm_start
from mapreg._inputs.alerts import changed, warn
from mapreg._inputs.arrays import finite_features
from mapreg._inputs.blocks import MAX_COEFFICIENTS, require_few
from mapreg._inputs.encoding import further_features
from mapreg._inputs.frames import is_dask
from mapreg._inputs.weight_type import Weighting
from mapreg._likelihoods import Family
from mapreg._streams import filtering
from mapreg._streams.diagonal import DiagonalStream
from mapreg._streams.full import Chunk, FullStream
from mapreg._streams.kept_rows import KeptRows
from mapreg._streams.past import RowSummary
from mapreg._streams.small_groups import biased_groupings
from mapreg._streams.stream import Stream
from mapreg._typing import Array


class SoFar(NamedTuple):
    """The stream that a chunk joins, and what its rows were fitted under."""

    stream: Stream
    setup: Setup


def with_stream(fitted: Fitted, attributes: Attributes) -> Attributes:
    """The `attributes` of a fit, with the stream that goes on from it if one can."""
    setup, model, fits, y_ndim, _, past = fitted
    choice = setup.spec.store_posterior
    if choice == "diagonal":
        found = dict(attributes)
        found["_stream_"] = DiagonalStream.of_fits(fits, model, y_ndim, found.pop("coef_").ndim)
        return found
    last = fits[-1]
    size = model.likelihood.n_linear * setup.columns.width
    by_levels = last.mode.regression.log_likelihood.size.by_levels
    too_large = size > MAX_COEFFICIENTS or (by_levels and choice == "auto")
    if (
        past is None
        or too_large
        or "posterior_" not in attributes
        or not model.likelihood.sum_over_rows
    ):
        return attributes
    stream = FullStream(
        intercept=model.intercept,
        y_ndim=y_ndim,
        past=past.after(last),
        unsettled=not model.likelihood.quadratic,  # the next chunk finds out
    )
    return attributes | {"_stream_": stream}


def read_chunk(
    spec: Spec, so_far: SoFar | None, X: Any, y: Any, sample_weight: Any
) -> tuple[Setup, Any]:
    """The setup with any levels that X brings, and X as numbers or as its Dask collection."""
    weights = None if is_dask(X) else sample_weight
    if so_far is None:
        setup, rows = read_columns(spec, X, y, weights)
    else:
        before = so_far.setup
        rows, columns, _ = further_features(X, spec.owner, before.columns, spec.coding, weights)
        target_labels = before.target_labels or spec.outcome.labels_of(y)
        setup = Setup(spec, columns, spec.outcome, target_labels, before.frame_library)
    return setup, X if is_dask(X) else rows


def is_diagonal(setup: Setup, so_far: SoFar | None, lazy: bool) -> bool:
    """Whether the stream is diagonal, or starts as one because it is too wide to be full."""
    choice = setup.spec.store_posterior
    stated = isinstance(so_far.stream, DiagonalStream) if so_far else choice == "diagonal"
    if stated and lazy:
        raise ValueError(
            "partial_fit with a diagonal posterior needs each chunk in memory. Pass the blocks "
            "or partitions of a Dask collection one at a time, each computed."
        )
    if stated or so_far or lazy or choice != "auto":
        return stated
    return setup.columns.width * setup.likelihood.n_linear > MAX_COEFFICIENTS


def update_full(
    setup: Setup,
    so_far: SoFar | None,
    forgetting: float,
    X: Any,
    y: Any,
    sample_weight: Any,
    last: Array | None,
) -> tuple[FullStream, Fitted, bool]:
    """The stream with this chunk, its fit, and whether its dispersion was inflated before."""
    require_few(setup.columns.width, setup.likelihood.n_linear)
    setup, blocks, first_pass = read_blocks(setup, X, y, sample_weight)
    weighting = setup.weighting_of(blocks, sample_weight)
    setup, stream = _carried_over(setup, so_far, forgetting, weighting)
    if stream is None:
        kept = None if setup.likelihood.quadratic else KeptRows(RowSummary())
        stream = FullStream(intercept=setup.spec.intercept, y_ndim=blocks.y_ndim, kept=kept)
    model = setup.model(blocks.n_targets)
    chunk = Chunk(blocks, first_pass, setup.precision_sums, warm_start(last, setup, model))
    after, fits = stream.updated(model, chunk, forgetting != 1)
    if biased := [j for j in biased_groupings(fits[0]) if j not in after.small_groups]:
        warn_of_small_groups([setup.columns.definition(j).group for j in biased])
        after = replace(after, small_groups=(*after.small_groups, *biased))
    return after, Fitted(setup, model, fits, stream.y_ndim, blocks), stream.inflated


def update_diagonal(
    setup: Setup, so_far: SoFar | None, forgetting: float, X: Any, y: Any, sample_weight: Any
) -> tuple[Attributes, list[Family]]:
    """The attributes with this chunk, and each target's likelihood with its estimate.

    `coef_` and `posterior_` pass over every column, so they wait until they are read.
    """
    spec = setup.spec
    _, y, weights = read_targets(setup, y, X.shape[0], sample_weight)
    setup, before = _carried_over(setup, so_far, forgetting, setup.weighting_of(y, weights))
    before = before or DiagonalStream(intercept=spec.intercept, y_ndim=y.ndim)
    y = y.reshape(len(y), -1)
    model = setup.model(y.shape[1])
    likelihood = model.likelihood
    priors = spec.prior, model.strengths, spec.positive, setup.columns.width
    digest = sha256(pickle.dumps(priors)).hexdigest()
    with finite_features(setup.columns, X):
        stream, updates = before.updated(model, digest, X, y, weights)

    results = [update.result for update in updates]
    modes = [result.point.theta.reshape(likelihood.n_scores, -1) for result in results]
    intercepts = np.concatenate(modes)[:, : int(spec.intercept)]
    if likelihood.shift_invariant:
        intercepts -= intercepts.mean(axis=0)
    n_iter = max(len(result.history) for result in results)
    found = setup.attributes(intercepts, n_iter, stream.y_ndim)
    found["_stream_"] = replace(stream, coef_ndim=found.pop("coef_").ndim)
    found["converged_"] = converged([result.status for result in results], setup)
    warn_of_dispersion(updates[0].inflated, updates[0].dominant)
    if setup.columns.levels:
        strengths = [each._replace(mean_weight=stream.row_weight or 1) for each in model.strengths]
        pairs = zip(strengths, stream.pasts, strict=True)
        prior_blocks = [
            strength.applied(model.stated, past.dispersion, 1.0) for strength, past in pairs
        ]
        found["_unseen_"] = new_level_priors(setup, prior_blocks)
    if not before.pasts and spec.store_posterior == "auto":
        warn(
            f"Past {MAX_COEFFICIENTS:,} coefficients partial_fit keeps a diagonal "
            "posterior, an approximation that ignores their correlations. Set "
            "store_posterior='diagonal' to accept that without this warning."
        )
    return found, [filtering.with_estimate(likelihood, past.sums) for past in stream.pasts]


def _carried_over(
    setup: Setup, so_far: SoFar | None, forgetting: float, weighting: Weighting | None
) -> tuple[Setup, Any]:
    """Decide the type of all the weights, and bring the stream to it and to the new columns."""
    if so_far is None:
        return setup.weighted(weighting), None
    stream, before = so_far
    earlier = None
    if weighting is not None:
        if before.weighting is None:
            raise ValueError(changed("weight_type"))
        earlier = before.weighting.times(forgetting)
        weighting = weighting.plus(earlier)
    setup = setup.weighted(weighting)
    was_precision = before.weight_type == "precision"
    if was_precision and setup.weight_type != "precision":
        raise ValueError(changed("weight_type"))
    stream = stream.times(forgetting)
    if (width := setup.columns.width) > before.columns.width:
        stream = stream.widened(setup.columns.places_of(before.columns), width)
    if earlier and earlier.repeated and setup.likelihood.precision_weights and not was_precision:
        stream = stream.as_precisions(earlier, setup.likelihood)
    return setup, stream
