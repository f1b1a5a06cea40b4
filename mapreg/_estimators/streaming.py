"""`partial_fit`, and what a model keeps in order to offer it."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from threading import RLock
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from mapreg._estimators.base import changed
from mapreg._estimators.diagonal import Diagonal
from mapreg._fit.result import Fit
from mapreg._inputs.alerts import warn
from mapreg._inputs.blocks import MAX_COEFFICIENTS, TooWideError, require_few
from mapreg._inputs.frames import is_dask, with_targets_in_order
from mapreg._inputs.parameters import fraction
from mapreg._inputs.weight_type import Weighting
from mapreg._inputs.weights import NoWeightError
from mapreg._objective.blocks import Blocks
from mapreg._posterior.public import Posterior
from mapreg._saving.packing import less_block, packed, unpacked, with_block
from mapreg._snapshot import on_snapshot
from mapreg._solvers import Settings
from mapreg._streams.kept_rows import MAX_BYTES, KeptRows, enough_rows
from mapreg._streams.passes import Block, Extended, InMemory, Survey, stacked
from mapreg._streams.past import Past
from mapreg._terms.columns import Columns
from mapreg._typing import Array

CARRIED = "feature_names_in_", "_targets_", "_levels_", "_frame_library_"
MATRICES = ("moments", "products"), ("expansion", "matrix")  # where a state has its large one
SAFE = 2  # the settledness until which rows are kept, if there is room
TOLERABLE = 0.5  # posterior standard deviations between a stream and the batch fit
# Apart from the models, since a lock cannot be saved; by process, since a fork may copy one held.
LOCKS: dict[int, WeakKeyDictionary[Any, RLock]] = {}
DISAGREES = (
    "This chunk disagrees with the earlier ones, as when rows are sorted by y or by time. Earlier "
    "rows are kept only near their own mode, so the fit may be some standard deviations from that "
    "of fit on all the rows. Shuffle their order, or set forgetting if the source drifts."
)
UNSETTLED = (
    "The first rows of this stream say too little for so many coefficients, as when events are "
    "rare or the order is sorted, and {}. They now count only near their own mode, so the stream "
    "may end a standard deviation or more from the fit of all the rows. {}"
)
UNSETTLED_BY = {
    "saving": UNSETTLED.format(
        "a saved copy holds only their sums", "Save it later, or go on from the model in memory."
    ),
    "size": UNSETTLED.format(
        f"no more than {MAX_BYTES >> 20} MB of them are kept",
        "Start with a larger chunk, or use fit, which takes memory maps and Dask.",
    ),
}


class Stream(Diagonal):
    """A model that takes further rows."""

    forgetting: float
    _stream_: dict[str, Any]  # plain data, which is replaced and never changed

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy in memory keeps the rows that a saved one may not."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__ = deepcopy(dict(vars(self)), memo)
        return twin

    @on_snapshot
    def __getstate__(self) -> dict[str, Any]:
        """Keep no rows; and half of the stream's matrix, or none of what the posterior has too."""
        state = super().__getstate__()
        if "_stream_" in state:
            stream = dict(self._stream_)
            if stream.pop("kept", None) and stream["unsettled"]:
                stream["rows_lost_by"] = "saving"
            for part, name in MATRICES if "posterior_" in state else ():
                if own := stream.get(part):
                    stream[part] = own | {name: less_block(own[name], self._posterior_matrix())}
            state["_stream_"] = packed(stream, {})
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_stream_" in state:
            self._stream_ = unpacked(self._stream_, {})
            for part, name in MATRICES:
                if (own := self._stream_.get(part)) and isinstance(own[name], dict):
                    own[name] = with_block(own[name]["_borders"], self._posterior_matrix())
            if census := self._stream_.pop("census", None):  # up to format 3
                n_rows, log_weights = census
                self._weighting_ = Weighting(
                    n_rows, n_rows, log_weights, True, True, True
                )._asdict()
            if rows := self._stream_.pop("first_rows", None):
                self._sum_first_rows(InMemory(*rows))

    def _sum_first_rows(self, rows: InMemory) -> None:
        """A young stream of format 3 had only its rows. It needs their sums to be saved again."""
        draft, y_ndim = object.__new__(type(self)), self._stream_["y_ndim"]
        draft.__dict__ = dict(vars(self))
        with warnings.catch_warnings(action="ignore"):  # they were given at the time
            draft._add_chunk(y_ndim, rows, None, Past(), KeptRows(Past()))
        self._stream_ = draft._stream_

    def _posterior_matrix(self) -> Array:
        record = self.posterior_._records[0]
        return next((record[k] for k in ("root", "matrix") if record[k] is not None), np.eye(0))

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        """Calls take turns, and a later chunk without weight changes nothing."""
        with LOCKS.setdefault(os.getpid(), WeakKeyDictionary()).setdefault(self, RLock()):
            state = self._state()
            fraction(self.forgetting, "forgetting", one=True)
            y = with_targets_in_order(y, vars(self).get("_targets_"))
            with suppress(*[NoWeightError] if state else []):
                if not ("_diagonal_" in vars(self) or self.store_posterior == "diagonal"):
                    may_narrow = self.store_posterior == "auto" and not (state or is_dask(X))
                    with suppress(*[TooWideError] * may_narrow):
                        return self._update(state, X, y, sample_weight, classes)
                self._update_diagonal(state, X, y, sample_weight, classes)
        return self

    @contextmanager
    def _next_draft(self, state: dict[str, Any], y: Any, classes: Any) -> Iterator[Self]:
        with self._draft(y) as draft:
            draft.__dict__.update(
                (name, vars(self)[name]) for name in CARRIED if name in vars(self)
            )
            draft._declare(state, classes)
            yield draft

    def _update_diagonal(
        self, state: dict[str, Any], X: Any, y: Any, sample_weight: Any, classes: Any
    ) -> None:
        self._settings()
        with self._next_draft(state, y, classes) as draft:
            draft._add_rows(self, X, y, sample_weight, float(self.forgetting))
            if not state and self.store_posterior == "auto":
                warn(
                    f"Past {MAX_COEFFICIENTS:,} coefficients partial_fit keeps a diagonal "
                    "posterior, an approximation that ignores their correlations. Set "
                    "store_posterior='diagonal' to accept that without this warning."
                )

    def _update(
        self, state: dict[str, Any], X: Any, y: Any, sample_weight: Any, classes: Any
    ) -> Self:
        with self._next_draft(state, y, classes) as draft:
            chunk, survey = draft._blocks(X, y, sample_weight, first=not state, streaming=True)
            require_few(draft._columns.width, draft._likelihood()._n_scores)
            weighting = draft._weighting_of(chunk, sample_weight)
            as_copies = draft._read_weights(weighting, self, float(self.forgetting))
            before, kept = draft._past_before_chunk(state, self._columns, as_copies)
            if cause := state.get("rows_lost_by"):
                warn(UNSETTLED_BY[cause])
            draft._add_chunk(state.get("y_ndim", chunk.y_ndim), chunk, survey, before, kept)
        return self

    def _past_before_chunk(
        self, state: dict[str, Any], columns: Columns, as_copies: Weighting | None
    ) -> tuple[Past, KeptRows | None]:
        """The stream so far, in this draft's columns and type of weights; and its rows if young."""
        likelihood, forgetting = self._likelihood(), float(self.forgetting)
        past, kept = Past.from_state(state), None
        if state.get("kept"):
            kept = KeptRows.from_state(state["kept"]).times(forgetting)
        past = past.times(forgetting)
        if state and (width := self._columns.width) > columns.width:
            places = self._columns.places_of(columns)
            past, kept = past.widened(places, width), kept and kept.widened(places, width)
        if as_copies:
            mean_weight, joint = as_copies.total / as_copies.n_rows, likelihood._joint
            past = past.as_precisions(mean_weight, joint)
            if kept:
                before = kept.before.as_precisions(mean_weight, joint)
                kept = replace(kept, before=before, n_refitted=0)
            if joint and likelihood._estimate is None and not self._holds_all_rows(state):
                warn(
                    "These weights are not whole, so all the stream's weights are precisions. The "
                    "earlier rows were fitted as copies, so the shape or scale is only rough. Set "
                    "weight_type='precision' from the start."
                )
        starts_to_keep = state.get("unsettled") if state else not likelihood._quadratic
        return past, kept or (KeptRows(past) if starts_to_keep else None)

    @staticmethod
    def _holds_all_rows(state: dict[str, Any]) -> bool:
        before = state["kept"]["before"] if state.get("kept") else None
        return before is not None and not (before["expansion"] or before["waiting"])

    def _add_chunk(
        self,
        y_ndim: int,
        chunk: Blocks,
        survey: Survey | None,
        before: Past,
        kept: KeptRows | None,
    ) -> None:
        """Fit the chunk beside the past or, when a young stream is due for it, beside its rows."""
        n_columns = self._columns.width + self.fit_intercept
        has_room = kept is not None and kept.has_room_for(chunk)
        refits = kept is not None and (not has_room or kept.is_refit_due(chunk, n_columns))
        if not refits:
            fit, past, error = self._fit_beside(before, chunk, [], survey, y_ndim)
            found_mode = bool(before.waiting and not past.waiting)
            refits = error > TOLERABLE or found_mode or past.is_unlike(before, chunk.n_rows)
        if kept is not None and refits:
            rows = list(kept.blocks)
            fit, past, error = self._fit_beside(kept.before, chunk, rows, survey, y_ndim)
        if error > TOLERABLE and self.forgetting == 1:
            warn(DISAGREES)
        self._keep(past, y_ndim)
        if kept is None:
            return
        n_rows = kept.n_rows + chunk.n_rows
        mean_weight = (past.weight - kept.before.weight) / n_rows
        settledness = past.settledness(fit.likelihood, fit.dispersion.value, mean_weight)
        if past.is_unlike(before, chunk.n_rows):
            settledness = 0
        if self.forgetting != 1:  # there is no fit of all the rows to be near
            settledness = np.inf
        unsettled = settledness < 1
        if has_room and (settledness < SAFE or n_rows < enough_rows(n_columns) or not refits):
            self._stream_ |= {"kept": kept.plus(chunk, refits).state(), "unsettled": unsettled}
        elif unsettled and (kept.n_rows or kept.before.weight):
            warn(UNSETTLED_BY["size"])
        elif unsettled:  # so far the fit is exact
            self._stream_["rows_lost_by"] = "size"

    def _fit_beside(
        self,
        before: Past,
        chunk: Blocks,
        rows: list[Block],
        survey: Survey | None,
        y_ndim: int,
    ) -> tuple[Fit, Past, float]:
        """Fit and publish. Also return the new past, and how far the rows' order has put it off."""
        settings = self._settings()
        if settings.solver == "sgd":  # past rows cannot be dealt out again
            settings = Settings(tol=settings.tol, verbose=settings.verbose)
        blocks: Blocks = chunk
        if rows:
            blocks, survey = Extended(chunk, [stacked(*rows)]), None
        may_wait = not isinstance(self._prior(), Posterior)  # which gives the intercept a prior
        likelihood, intercept = self._likelihood(), self.fit_intercept
        data, past = before.joined(likelihood, blocks, intercept, self._census, survey, may_wait)
        strengths = self._strengths(len(data.log_likelihoods))
        start = self._warm_start(data) if data.moments else None  # an expansion has its own
        stated = self._stated_beliefs()
        fit = self._fit_data(
            data, stated, strengths, settings, start, y_ndim, chunk, checks_scale=False
        )
        return fit, *past.updated(fit, before, blocks.n_rows)

    def _state(self) -> dict[str, Any]:
        """That of the stream so far, if it can go on; empty before the first rows."""
        state: dict[str, Any] = vars(self).get("_stream_", {})
        if not state and hasattr(self, "coef_"):
            raise ValueError(
                "partial_fit cannot continue from this fit, because its posterior was not stored "
                "whole (store_posterior='auto' does so for up to 1,000 coefficients). Fit with "
                f"store_posterior=True, which partial_fit can follow up to {MAX_COEFFICIENTS:,} "
                "coefficients, every level included, or give the first rows to partial_fit too. "
                "Past that, a MAP estimator with a Gaussian prior of a given scale can take "
                "store_posterior='diagonal'."
            )
        if state and state["intercept"] != self.fit_intercept:
            raise ValueError(changed("fit_intercept"))
        kept = "_diagonal_" in vars(self)
        if (
            state
            and self.store_posterior != "auto"
            and kept != (self.store_posterior == "diagonal")
        ):
            raise ValueError(changed("store_posterior"))
        return state

    def _declare(self, state: dict[str, Any], classes: Any) -> None:
        """Record what the call says of the whole stream, or check it against what is recorded."""

    def _remember(self, past: Past, fit: Fit, y_ndim: int) -> None:
        size = len(fit.mode.raw) * self._columns.width
        many_levels = (
            fit.mode.regression.log_likelihood.size.by_levels and self.store_posterior == "auto"
        )
        if "posterior_" in vars(self) and size <= MAX_COEFFICIENTS and not many_levels:
            self._keep(past.after(fit), y_ndim)
            self._stream_["unsettled"] = not fit.likelihood._quadratic  # until a chunk asks

    def _keep(self, past: Past, y_ndim: int) -> None:
        self._stream_ = past.state() | {"intercept": self.fit_intercept, "y_ndim": y_ndim}


class RegressionStream(Stream):
    """A `Stream` with a regressor's signature."""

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
