"""`partial_fit`, and what a model keeps in order to offer it."""

from contextlib import suppress
from threading import RLock
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from mapreg._estimators.base import LinearModel, changed
from mapreg._inference.fit import Fit
from mapreg._inference.posterior.public import Posterior
from mapreg._inference.streams.past import Past
from mapreg._inputs.alerts import warn
from mapreg._inputs.blocks import MAX_COEFFICIENTS, require_few
from mapreg._inputs.frames import column_labels, order_of_targets
from mapreg._inputs.parameters import fraction
from mapreg._inputs.weights import NoWeightError
from mapreg._solvers import Settings

CARRIED = "feature_names_in_", "_targets_", "_levels_"
TOLERABLE = 0.5  # posterior standard deviations between a stream and the batch fit
LOCKS: WeakKeyDictionary[Any, RLock] = WeakKeyDictionary()  # apart, since a lock cannot be saved


class Stream(LinearModel):
    """A model that takes further rows."""

    forgetting: float
    store_posterior: Any
    _stream_: dict[str, Any]  # plain data, which is replaced and never changed

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        """Calls take turns, and a later chunk without weight changes nothing."""
        with LOCKS.setdefault(self, RLock()):
            state = self._state()
            with suppress(*[NoWeightError] if state else []):
                self._update(state, X, y, sample_weight, classes)
        return self

    def _update(
        self, state: dict[str, Any], X: Any, y: Any, sample_weight: Any, classes: Any
    ) -> None:
        settings, forgetting = self._settings(), fraction(self.forgetting, "forgetting", one=True)
        if settings.solver == "sgd":  # past rows cannot be dealt out again
            settings = Settings(tol=settings.tol, verbose=settings.verbose)
        known, labels = vars(self).get("_targets_"), column_labels(y)
        if known and labels and order_of_targets(labels, known) != list(range(len(labels))):
            y = y[known]
        with self._draft(y) as draft:
            draft.__dict__.update(
                (name, vars(self)[name]) for name in CARRIED if name in vars(self)
            )
            draft._declare(state, classes)
            blocks, survey = draft._blocks(X, y, sample_weight, first=not state, streaming=True)
            likelihood, y_ndim = draft._likelihood(), state.get("y_ndim", blocks.y_ndim)
            require_few(draft._columns.width, likelihood._n_scores)
            informed = isinstance(self._prior(), Posterior)  # so that the intercept has a prior
            before = Past.from_state(state).times(forgetting)
            if state and (width := draft._columns.width) > self._columns.width:
                places = {name: place for place, name in enumerate(draft._columns.coef_names)}
                before = before.widened(
                    np.array([places[own] for own in self._columns.coef_names]), width
                )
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

    def _state(self) -> dict[str, Any]:
        """That of the stream so far, if it can go on; empty before the first rows."""
        state: dict[str, Any] = vars(self).get("_stream_", {})
        if not state and hasattr(self, "coef_"):
            require_few(self._columns.width)
            raise ValueError(
                "partial_fit cannot continue from this fit, because its posterior was not stored "
                "whole (store_posterior='auto' does so for up to 1,000 coefficients). Fit with "
                "store_posterior=True, or give the first rows to partial_fit too."
            )
        if state and state["intercept"] != self.fit_intercept:
            raise ValueError(changed("fit_intercept"))
        if state and bool(state.get("census")) != (vars(self).get("weight_type") == "precision"):
            raise ValueError(changed("weight_type"))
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
        each pair of columns, whatever the number of rows, and is limited to 5,000 columns.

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
