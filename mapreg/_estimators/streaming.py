"""`partial_fit`, and what a model keeps in order to offer it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import RLock
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from mapreg._estimators.base import changed
from mapreg._estimators.diagonal import Diagonal, Writes, write
from mapreg._inference.fit import Fit
from mapreg._inference.packing import less_block, packed, unpacked, with_block
from mapreg._inference.posterior.public import Posterior
from mapreg._inference.streams.past import Past
from mapreg._inputs.alerts import warn
from mapreg._inputs.blocks import MAX_COEFFICIENTS, TooWideError, require_few
from mapreg._inputs.frames import column_labels, is_dask, order_of_targets
from mapreg._inputs.parameters import fraction
from mapreg._inputs.weights import NoWeightError
from mapreg._solvers import Settings
from mapreg._typing import Array

CARRIED = "feature_names_in_", "_targets_", "_levels_"
MATRICES = ("moments", "products"), ("expansion", "matrix")  # where a state has its large one
TOLERABLE = 0.5  # posterior standard deviations between a stream and the batch fit
LOCKS: WeakKeyDictionary[Any, RLock] = WeakKeyDictionary()  # apart, since a lock cannot be saved


class Stream(Diagonal):
    """A model that takes further rows."""

    forgetting: float
    _stream_: dict[str, Any]  # plain data, which is replaced and never changed

    def __getstate__(self) -> dict[str, Any]:
        """Keep half of the stream's matrix, or none of what the posterior holds too."""
        state = super().__getstate__()
        if "_stream_" in state:
            stream = dict(self._stream_)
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

    def _posterior_matrix(self) -> Array:
        record = self.posterior_._records[0]
        return next((record[k] for k in ("root", "matrix") if record[k] is not None), np.eye(0))

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        """Calls take turns, and a later chunk without weight changes nothing."""
        with LOCKS.setdefault(self, RLock()):
            state = self._state()
            fraction(self.forgetting, "forgetting", one=True)
            known, labels = vars(self).get("_targets_"), column_labels(y)
            if known and labels and order_of_targets(labels, known) != list(range(len(labels))):
                y = y[known]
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
        forgetting, before = float(self.forgetting), self.__dict__
        undo: Writes = []
        try:
            with self._next_draft(state, y, classes) as draft:
                writes = draft._add_rows(self, X, y, sample_weight, forgetting)
                if not state and self.store_posterior == "auto":
                    warn(
                        f"Past {MAX_COEFFICIENTS:,} coefficients partial_fit keeps a diagonal "
                        "posterior, an approximation that ignores their correlations. Set "
                        "store_posterior='diagonal' to accept that without this warning."
                    )
                undo = [(terms, places, terms.take(places)) for terms, places, _ in writes]
                write(writes)
        except BaseException:  # an interrupt too
            write(undo)
            self.__dict__ = before
            raise

    def _update(
        self, state: dict[str, Any], X: Any, y: Any, sample_weight: Any, classes: Any
    ) -> Self:
        settings, forgetting = self._settings(), float(self.forgetting)
        if settings.solver == "sgd":  # past rows cannot be dealt out again
            settings = Settings(tol=settings.tol, verbose=settings.verbose)
        with self._next_draft(state, y, classes) as draft:
            blocks, survey = draft._blocks(X, y, sample_weight, first=not state, streaming=True)
            likelihood, y_ndim = draft._likelihood(), state.get("y_ndim", blocks.y_ndim)
            require_few(draft._columns.width, likelihood._n_scores)
            informed = isinstance(self._prior(), Posterior)  # so that the intercept has a prior
            before = Past.from_state(state).times(forgetting)
            if state and (width := draft._columns.width) > self._columns.width:
                before = before.widened(draft._columns.places_of(self._columns), width)
            data, past = before.joined(likelihood, blocks, self.fit_intercept, survey, not informed)
            strengths = draft._strengths(len(data.log_likelihoods))
            start = draft._warm_start(data) if data.moments else None  # an expansion has its own
            fit = draft._fit_data(data, draft._stated_beliefs(), strengths, settings, start, y_ndim)
            past, error = past.updated(fit, before, blocks.n_rows)
            if error > TOLERABLE and forgetting == 1:
                warn(
                    "This chunk disagrees with the earlier ones, as when rows are sorted by y or "
                    "by time. Earlier rows are kept only near their own mode, so the fit may be "
                    "some standard deviations from that of fit on all the rows. Shuffle their "
                    "order, or set forgetting if the source drifts."
                )
            draft._keep(past, y_ndim)
        return self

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
        if state and bool(state.get("census")) != (vars(self).get("weight_type") == "precision"):
            raise ValueError(changed("weight_type"))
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
            A weight counts as that many copies of its row.

        Returns
        -------
        self
            The updated model. If the rows are refused or the update is interrupted, the model is
            left as it was.
        """
        return self._partial_fit(X, y, sample_weight)
