"""The estimators that fit at one strength, and hold a stream for `partial_fit` to go on."""

import os
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from threading import RLock
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.exceptions import NotFittedError

from mapreg._caching import cached_property
from mapreg._estimators import updates
from mapreg._estimators.advice import warn_if_prior_dominates
from mapreg._estimators.attributes import DEFERRED, has_intercept, last_coefficients, publish
from mapreg._estimators.base import MAPEstimator
from mapreg._estimators.outcomes import Outcome
from mapreg._estimators.parameters import common_settings, with_solver
from mapreg._estimators.posteriors import labelled_posterior
from mapreg._estimators.prediction import targets_of
from mapreg._estimators.setup import Setup
from mapreg._estimators.training import fitting, unchecked_overflow
from mapreg._inputs.alerts import changed
from mapreg._inputs.blocks import MAX_COEFFICIENTS
from mapreg._inputs.frames import is_dask, with_targets_in_order
from mapreg._inputs.parameters import fraction
from mapreg._inputs.weights import NoWeightError
from mapreg._posterior.public import Posterior
from mapreg._snapshot import on_snapshot, snapshot
from mapreg._solvers import Settings
from mapreg._streams import filtering
from mapreg._streams.diagonal import DiagonalStream
from mapreg._streams.full import FullStream
from mapreg._streams.saving import opened_stream, saved_stream, summed_old_rows
from mapreg._streams.stream import Stream
from mapreg._threads import blas_held
from mapreg._typing import Array

# What only a fit of all the rows at once can tell, and a diagonal stream lacks.
OF_WHOLE_FITS = "history_", "log_likelihood_", "log_posterior_", "prior_", "prior_scale_", "alpha_"
# Each model's lock. A lock cannot be saved, so it is not an attribute. A fork may copy one that is
# held, so each process has its own.
LOCKS: dict[int, WeakKeyDictionary[Any, RLock]] = {}


class StreamingEstimator(MAPEstimator):
    """A model of a given strength, which can take further rows."""

    warm_start: bool
    forgetting: float
    _stream_: Stream
    _may_defer = False  # whether its statistics read nothing but the fit

    def _settings(self) -> Settings:
        posteriors = "auto", True, False, "diagonal"
        return with_solver(common_settings(self, self._outcome().weight_type, posteriors), self)

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Find the coefficients that maximise the log-posterior.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            The columns, in any units. A `numpy.memmap` is read in blocks.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            The targets, or a classifier's labels. A linear regression takes several targets, and
            fits each on its own. By default, the column on the formula's left side.
        sample_weight : array of shape (n_samples,), optional
            Each row's copies or, as a regression's `weight_type` decides, its precision.

        Returns
        -------
        self
            The fitted model. If the fit fails, the model is left as it was.
        """
        spec = self._spec(self._settings())
        last = last_coefficients(snapshot(self)) if self.warm_start else None
        with fitting(spec, X, targets_of(self, X, y), sample_weight, last) as fitted:
            sums = fitted.without_rows() if self._may_defer else None
            attributes = self._mode_attributes(fitted) if sums else self._attributes(fitted)
            fitted.warn_of_dispersion()
            warn_if_prior_dominates(fitted.fits, fitted.model.stated)
            if sums:
                attributes["_deferred_"] = sums
            else:
                attributes = updates.with_stream(fitted, attributes)
        publish(self, attributes)
        return self

    def _settled(self) -> dict[str, Any]:
        """The attributes, with those that the fit left for their first use."""
        state: dict[str, Any] = self.__dict__
        if (sums := state.get("_deferred_")) is not None:
            with unchecked_overflow(), blas_held(sums.setup.columns.width**2):
                found = updates.with_stream(sums, self._statistics(sums))
            for name, value in found.items():
                state.setdefault(name, value)
            state.pop("_deferred_", None)
        return state

    if not TYPE_CHECKING:  # to which it would make every name an attribute

        def __getattr__(self, name: str) -> Any:
            if name in DEFERRED and name in (state := self._settled()):
                return state[name]
            return object.__getattribute__(self, name)

    def __dir__(self) -> Iterable[str]:
        self._settled()
        return list(super().__dir__())

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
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
            before = snapshot(self)
            stream = before._stream_so_far()
            settings = self._settings()
            if settings.solver == "sgd":  # which would have to shuffle the earlier rows too
                settings = Settings(tol=settings.tol, verbose=settings.verbose)
            forgetting = fraction(self.forgetting, "forgetting", one=True)
            y = with_targets_in_order(targets_of(self, X, y), vars(before).get("_targets_"))
            spec = self._spec(settings)
            spec = replace(spec, outcome=before._declared(spec.outcome, stream, classes))
            so_far = updates.SoFar(stream, Setup.recorded(spec, before)) if stream else None
            with suppress(*[NoWeightError] if stream else []), unchecked_overflow():
                setup, X = updates.read_chunk(spec, so_far, X, y, sample_weight)
                chunk = setup, so_far, forgetting, X, y, sample_weight
                if updates.is_diagonal(setup, so_far, is_dask(X)):
                    attributes, likelihoods = updates.update_diagonal(*chunk)
                    attributes |= self._estimate_attributes(likelihoods)
                else:
                    last = last_coefficients(before) if self.warm_start else None
                    stream, fitted, was_inflated = updates.update_full(*chunk, last)
                    attributes = self._attributes(fitted) | {"_stream_": stream}
                    fitted.warn_of_dispersion(was_inflated)
                publish(self, attributes, stale=OF_WHOLE_FITS)
        return self

    def _stream_so_far(self) -> Stream | None:
        """The stream, if it can go on under the present parameters."""
        stream: Stream | None = self._settled().get("_stream_")
        if stream is None and hasattr(self, "coef_"):
            raise ValueError(
                "partial_fit cannot continue from this fit, because its posterior was not stored "
                "whole (store_posterior='auto' does so for up to 1,000 coefficients). Fit with "
                f"store_posterior=True, which partial_fit can follow up to {MAX_COEFFICIENTS:,} "
                "coefficients, every level included, or give the first rows to partial_fit too. "
                "Past that, a MAP estimator with a Gaussian prior of a given scale can take "
                "store_posterior='diagonal'."
            )
        if stream and stream.intercept != has_intercept(self):
            raise ValueError(changed("fit_intercept"))
        is_stated = stream and self.store_posterior != "auto"
        if is_stated and isinstance(stream, DiagonalStream) != (self.store_posterior == "diagonal"):
            raise ValueError(changed("store_posterior"))
        return stream

    def _declared(self, outcome: Outcome, stream: Stream | None, classes: Any) -> Outcome:
        """The outcome with what a call says of the whole stream, checked against earlier calls."""
        return outcome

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
            return self._settled().get("posterior_") or super().posterior_
        states = self._diagonal.posterior_states()
        return labelled_posterior(self._setup(), states, vars(self).get("_unseen_", {}))

    def _operands(self, X: Any) -> tuple[Any, Array]:
        if self._diagonal is None or "coef_" in vars(self) or not sparse.issparse(X):
            return super()._operands(X)
        places, X, _ = filtering.SparseChunk.of(X, False)
        return X, self._diagonal.coefficients(places + self._diagonal.intercept)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy in memory keeps the rows that a saved one may not."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__ = deepcopy(dict(self._settled()), memo)
        return twin

    @on_snapshot
    def __getstate__(self) -> dict[str, Any]:
        self._settled()
        state = super().__getstate__()
        if stream := self._diagonal:  # what was worked out from it need not be saved
            state.pop("posterior_", None)
            mode = slice(int(stream.intercept), None)
            if "coef_" in state and np.array_equal(self.coef_, stream.coefficients(mode)):
                del state["coef_"]  # one that a user has changed is kept
        if "_stream_" in state:
            state["_stream_"] = saved_stream(self._stream_, state.get("posterior_"))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_stream_" in state:
            stream = opened_stream(vars(self)["_stream_"], state.get("posterior_"))
            if isinstance(stream, FullStream) and stream.kept:
                setup = self._setup()
                stream = summed_old_rows(stream, setup.model(1), setup.precision_sums)
            self._stream_ = stream
