"""`partial_fit`: check a chunk, hand it to the model's stream, and publish the result."""

import os
import pickle
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from hashlib import sha256
from threading import RLock
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.exceptions import NotFittedError

from mapreg._caching import cached_property
from mapreg._estimators.advice import warn_of_dispersion
from mapreg._estimators.uncertainty import Uncertainty
from mapreg._fit.dominant_row import dominant_row
from mapreg._fit.model import Model
from mapreg._fit.result import Fit
from mapreg._inputs.alerts import changed, warn
from mapreg._inputs.arrays import finite_features
from mapreg._inputs.blocks import MAX_COEFFICIENTS, require_few
from mapreg._inputs.encoding import training_features
from mapreg._inputs.frames import is_dask, with_targets_in_order
from mapreg._inputs.parameters import fraction
from mapreg._inputs.weight_type import Weighting
from mapreg._inputs.weights import NoWeightError, row_weights
from mapreg._objective.data import Data
from mapreg._posterior.public import Posterior
from mapreg._snapshot import on_snapshot
from mapreg._solvers import Settings
from mapreg._streams import filtering
from mapreg._streams.diagonal import DiagonalStream, require_given_gaussians
from mapreg._streams.full import Chunk, FullStream
from mapreg._streams.kept_rows import KeptRows
from mapreg._streams.past import Past
from mapreg._streams.saving import opened_stream, saved_stream, summed_old_rows
from mapreg._streams.stream import Stream
from mapreg._typing import Array

CARRIED = "feature_names_in_", "_targets_", "_levels_", "_frame_library_"
# What only a fit of all the rows at once can tell, and a diagonal stream lacks.
OF_WHOLE_FITS = "history_", "log_likelihood_", "log_posterior_", "prior_", "prior_scale_", "alpha_"
# Apart from the models, since a lock cannot be saved; by process, since a fork may copy one held.
LOCKS: dict[int, WeakKeyDictionary[Any, RLock]] = {}


class Streaming(Uncertainty):
    """A model that holds a stream, and so takes further rows."""

    forgetting: float
    _stream_: Stream
    _posterior_options = (*Uncertainty._posterior_options, "diagonal")

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add rows to those seen so far.

        Under a normal likelihood the result is that of `fit` on them all, and under others it is
        near that. It follows `fit` if that stored its posterior. The model keeps a number for
        each pair of columns, whatever the number of rows. Past 5,000 columns it keeps a
        diagonal posterior instead; see `store_posterior`.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            One row or more, with the columns seen so far.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        sample_weight : array of shape (n_samples,), optional
            Copies or precisions, as `weight_type` decides from all the rows so far.

        Returns
        -------
        self
            The updated model. If the rows are refused or the update is interrupted, the model is
            left as it was.
        """
        return self._partial_fit(X, y, sample_weight)

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        """Calls take turns, and a later chunk without weight changes nothing."""
        with LOCKS.setdefault(os.getpid(), WeakKeyDictionary()).setdefault(self, RLock()):
            stream, settings = self._stream_so_far(), self._settings()
            if settings.solver == "sgd":  # past rows cannot be dealt out again
                settings = Settings(tol=settings.tol, verbose=settings.verbose)
            fraction(self.forgetting, "forgetting", one=True)
            y = with_targets_in_order(y, vars(self).get("_targets_"))
            with suppress(*[NoWeightError] if stream else []), self._draft(y) as draft:
                draft.__dict__ |= {name: vars(self)[name] for name in CARRIED if name in vars(self)}
                draft._declare(stream, classes)
                rows = training_features(
                    draft, X, not stream, None if is_dask(X) else sample_weight
                )
                if draft._is_diagonal(stream, is_dask(X)):
                    draft._update_diagonal(self, settings, rows, y, sample_weight)
                else:
                    draft._update_full(self, settings, X, rows, y, sample_weight)
        return self

    def _stream_so_far(self) -> Stream | None:
        """The stream, if it can go on under the present parameters."""
        stream: Stream | None = vars(self).get("_stream_")
        if stream is None and hasattr(self, "coef_"):
            raise ValueError(
                "partial_fit cannot continue from this fit, because its posterior was not stored "
                "whole (store_posterior='auto' does so for up to 1,000 coefficients). Fit with "
                f"store_posterior=True, which partial_fit can follow up to {MAX_COEFFICIENTS:,} "
                "coefficients, every level included, or give the first rows to partial_fit too. "
                "Past that, a MAP estimator with a Gaussian prior of a given scale can take "
                "store_posterior='diagonal'."
            )
        if stream and stream.intercept != self.fit_intercept:
            raise ValueError(changed("fit_intercept"))
        is_stated = stream and self.store_posterior != "auto"
        if is_stated and isinstance(stream, DiagonalStream) != (self.store_posterior == "diagonal"):
            raise ValueError(changed("store_posterior"))
        return stream

    def _declare(self, stream: Stream | None, classes: Any) -> None:
        """Record what the call says of the whole stream, or check it against what is recorded."""

    def _is_diagonal(self, stream: Stream | None, lazy: bool) -> bool:
        """Whether the stream is diagonal, or starts as one because it is too wide to be full."""
        stated = isinstance(stream, DiagonalStream) or self.store_posterior == "diagonal"
        if stated and lazy:
            raise ValueError(
                "partial_fit with a diagonal posterior needs each chunk in memory. Pass the blocks "
                "or partitions of a Dask collection one at a time, each computed."
            )
        if stated or stream or lazy or self.store_posterior != "auto":
            return stated
        return self._columns.width * self._likelihood().n_scores > MAX_COEFFICIENTS

    def _carried_over(self, before: Self, weighting: Weighting | None) -> Any:
        """The stream of the model `before` this draft, in the draft's columns and weights."""
        as_copies = self._read_weights(weighting, before, float(self.forgetting))
        if "_stream_" not in vars(before):
            return None
        stream = before._stream_.times(float(self.forgetting))
        if (width := self._columns.width) > before._columns.width:
            stream = stream.widened(self._columns.places_of(before._columns), width)
        return stream.as_precisions(as_copies, self._likelihood()) if as_copies else stream

    def _update_full(
        self, before: Self, settings: Settings, X: Any, rows: Any, y: Any, sample_weight: Any
    ) -> None:
        """`rows` is X as numbers or, if X is lazy, one row that stands for it."""
        require_few(self._columns.width, self._likelihood().n_scores)
        blocks, survey = self._blocks(X, rows, y, sample_weight, streaming=True)
        stream = self._carried_over(before, self._weighting_of(blocks, sample_weight))
        if stream is None:
            kept = None if self._likelihood().quadratic else KeptRows(Past())
            stream = FullStream(intercept=self.fit_intercept, y_ndim=blocks.y_ndim, kept=kept)
        model = self._model(blocks.n_targets, settings)
        chunk = Chunk(blocks, survey, self._census, self._warm_start(model))
        self._stream_, fits = stream.updated(model, chunk, self.forgetting != 1)
        self._publish_fits(fits, model, stream.y_ndim)
        warn_of_dispersion(fits[0].inflated and not stream.inflated, dominant_row(fits[0], blocks))

    def _update_diagonal(
        self, before: Self, settings: Settings, X: Any, y: Any, sample_weight: Any
    ) -> None:
        y, weights = self._targets(y, X.shape[0], row_weights(sample_weight, X.shape[0]), False)
        stream = self._carried_over(before, self._weighting_of(y, weights))
        stream = stream or DiagonalStream(intercept=self.fit_intercept, y_ndim=y.ndim)
        y = y.reshape(len(y), -1)
        model = self._model(y.shape[1], settings)
        priors = self._prior(), model.strengths, self.positive, self._columns.width
        with finite_features(self._columns, X):
            after, updates = stream.updated(
                model, sha256(pickle.dumps(priors)).hexdigest(), X, y, weights
            )
        self._publish_updates(updates, model, after)
        if not stream.pasts and self.store_posterior == "auto":
            warn(
                f"Past {MAX_COEFFICIENTS:,} coefficients partial_fit keeps a diagonal "
                "posterior, an approximation that ignores their correlations. Set "
                "store_posterior='diagonal' to accept that without this warning."
            )

    def _publish_updates(
        self, updates: list[filtering.Update], model: Model, stream: DiagonalStream
    ) -> None:
        """`coef_` and `posterior_` pass over every column, so they wait until they are read."""
        likelihood, results = model.likelihood, [update.result for update in updates]
        modes = [result.point.theta.reshape(likelihood.n_scores, -1) for result in results]
        intercepts = np.concatenate(modes)[:, : int(self.fit_intercept)]
        if likelihood.shift_invariant:
            intercepts -= intercepts.mean(axis=0)
        n_iter = max(len(result.history) for result in results)
        self._publish_coefficients(intercepts, n_iter, stream.y_ndim)
        self._stream_ = replace(stream, coef_ndim=self.coef_.ndim)
        for name in "coef_", *OF_WHOLE_FITS:
            self.__dict__.pop(name, None)
        self.converged_ = self._converged([result.status for result in results])
        warn_of_dispersion(updates[0].inflated, updates[0].dominant)
        self._publish_likelihoods(
            [filtering.with_estimate(likelihood, past.sums) for past in stream.pasts]
        )
        if self._columns.levels:
            strengths = [
                each._replace(precision=stream.row_weight or 1) for each in model.strengths
            ]
            pairs = zip(strengths, stream.pasts, strict=True)
            self._unseen_ = self._unseen(
                [strength.applied(model.stated, past.dispersion, 1.0) for strength, past in pairs]
            )

    def _keeps_posterior(self, n_targets: int, data: Data | None = None) -> bool:
        if self.store_posterior != "diagonal":
            return super()._keeps_posterior(n_targets, data)
        require_given_gaussians(self._stated_beliefs(), self._strengths(n_targets))
        return False

    def _start_stream(self, past: Past, fits: list[Fit], model: Model, y_ndim: int) -> None:
        last = fits[-1]
        if not model.likelihood.sum_over_rows:
            return
        if self.store_posterior == "diagonal":
            self._stream_ = DiagonalStream.of_fits(fits, model, y_ndim, self.coef_.ndim)
            del self.coef_
            return
        size = len(last.mode.raw) * self._columns.width
        by_levels = last.mode.regression.log_likelihood.size.by_levels
        too_large = size > MAX_COEFFICIENTS or (by_levels and self.store_posterior == "auto")
        if "posterior_" in vars(self) and not too_large:
            self._stream_ = FullStream(
                intercept=model.intercept,
                y_ndim=y_ndim,
                past=past.after(last),
                unsettled=not model.likelihood.quadratic,  # the next chunk finds out
            )

    @property
    def _diagonal(self) -> DiagonalStream | None:
        stream = vars(self).get("_stream_")
        return stream if isinstance(stream, DiagonalStream) else None

    @cached_property
    def coef_(self) -> Array:
        """The coefficients at the mode."""
        if (stream := self._diagonal) is None:  # any other fit's coefficients hide this method
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet.")
        return stream.coefficients(slice(int(stream.intercept), None))

    @cached_property
    @on_snapshot
    def posterior_(self) -> Posterior:
        """The distribution of the coefficients."""
        if self._diagonal is None:
            return super().posterior_
        return self._labelled(self._diagonal.posterior_states())

    def _factors_of_scores(self, X: Any) -> tuple[Any, Array]:
        if self._diagonal is None or "coef_" in vars(self) or not sparse.issparse(X):
            return super()._factors_of_scores(X)
        places, X, _ = filtering.Chunk.of(X, False)
        return X, self._diagonal.coefficients(places + self._diagonal.intercept)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy in memory keeps the rows that a saved one may not."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__ = deepcopy(dict(vars(self)), memo)
        return twin

    @on_snapshot
    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if stream := self._diagonal:  # what was worked out from it need not be saved
            state.pop("posterior_", None)
            mode = slice(int(stream.intercept), None)
            if "coef_" in state and np.array_equal(self.coef_, stream.coefficients(mode)):
                del state["coef_"]  # or else a user has set it
        if "_stream_" in state:
            state["_stream_"] = saved_stream(self._stream_, state.get("posterior_"))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_stream_" in state:
            stream = opened_stream(vars(self)["_stream_"], state.get("posterior_"))
            if isinstance(stream, FullStream) and stream.kept:
                stream = summed_old_rows(stream, self._model(1, Settings()), self._census)
            self._stream_ = stream
