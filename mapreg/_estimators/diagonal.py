"""`store_posterior="diagonal"`: a stream whose chunks cost what their non-zeros cost."""

import pickle
from hashlib import sha256
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import NotFittedError

from mapreg._caching import cached_property
from mapreg._estimators.base import warn_of_dispersion
from mapreg._estimators.uncertainty import Uncertainty
from mapreg._fit.result import Fit
from mapreg._inputs.arrays import finite_features
from mapreg._inputs.blocks import MAX_COEFFICIENTS
from mapreg._inputs.encoding import training_features
from mapreg._inputs.frames import is_dask
from mapreg._inputs.weights import row_weights
from mapreg._objective.data import Census, Data
from mapreg._posterior.public import Posterior
from mapreg._priors.beliefs import Beliefs
from mapreg._priors.strength import Strength
from mapreg._snapshot import on_snapshot, snapshot
from mapreg._streams.diagonal import EVERY, DiagonalPast, Runs, is_given_gaussian
from mapreg._streams.filtering import (
    FIRST_ROWS,
    Chunk,
    FirstRows,
    Update,
    filtered,
    with_estimate,
)
from mapreg._streams.table import Table
from mapreg._typing import Array

DERIVED = "coef_", "posterior_"  # worked out when asked for, since each passes over every column
# What only a fit of all the rows at once can tell.
OF_WHOLE_FITS = "history_", "log_likelihood_", "log_posterior_", "prior_", "prior_scale_", "alpha_"


class Diagonal(Uncertainty):
    """A model that can keep one variance for each coefficient."""

    _diagonal_: dict[str, Any]
    _stream_: dict[str, Any]
    verbose: int
    _posterior_options = (*Uncertainty._posterior_options, "diagonal")

    @cached_property
    def coef_(self) -> Array:
        """The coefficients at the mode."""
        if "_diagonal_" not in vars(self):  # any other fit's coefficients hide this method
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet.")
        return snapshot(self)._coef()

    @cached_property
    @on_snapshot
    def posterior_(self) -> Posterior:
        """The distribution of the coefficients."""
        if "_diagonal_" not in vars(self):
            return super().posterior_
        state = self._diagonal_
        pairs = zip(self._pasts(), state["estimates"], strict=True)
        return self._labelled([past.record(state["intercept"], *own) for past, own in pairs])

    @on_snapshot
    def __getstate__(self) -> dict[str, Any]:
        """Keep only the columns that the stream has seen, and none of its rows."""
        state = super().__getstate__()
        if "_diagonal_" not in state:
            return state
        pasts = [own | {"terms": _seen(own["terms"])} for own in self._diagonal_["pasts"]]
        state["_diagonal_"] = self._diagonal_ | {"pasts": pasts}
        state["_diagonal_"].pop("first_rows", None)
        state.pop("posterior_", None)
        if "coef_" in state and np.array_equal(self.coef_, self._coef()):  # or a user has set it
            del state["coef_"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_diagonal_" in state:
            pasts = [own | {"terms": Table.of(*own["terms"])} for own in self._diagonal_["pasts"]]
            self._diagonal_ = self._diagonal_ | {"pasts": pasts}

    def _pasts(self) -> list[DiagonalPast]:
        return [*map(DiagonalPast.from_state, vars(self).get("_diagonal_", {}).get("pasts", ()))]

    def _mode(self, places: Array | slice) -> Array:
        return np.concatenate([past.at(places)[0] for past in self._pasts()])

    def _coef(self) -> Array:
        return self._shaped(self._mode(EVERY)[:, int(self._diagonal_["intercept"]) :])

    def _shaped(self, coef: Array) -> Array:
        return np.ascontiguousarray(coef if self._diagonal_["coef_ndim"] == 2 else coef[0])

    def _factors_of_scores(self, X: Any) -> tuple[Any, Array]:
        if "coef_" in vars(self) or not sparse.issparse(X):
            return super()._factors_of_scores(X)
        places, X, _ = Chunk.of(X, False)
        return X, self._shaped(self._mode(places + self._diagonal_["intercept"]))

    def _keeps_posterior(self, n_targets: int, data: Data | None = None) -> bool:
        if self.store_posterior != "diagonal":
            return super()._keeps_posterior(n_targets, data)
        self._require_gaussian(self._stated_beliefs(), self._strengths(n_targets))
        return False

    def _require_gaussian(self, stated: Beliefs, strengths: list[Strength]) -> None:
        if not all(is_given_gaussian(stated, own) for own in strengths):
            raise ValueError(
                "A diagonal posterior serves Gaussian priors of a given, finite scale, without "
                "bounds or autoscale, and Fixed ones. It is kept if store_posterior='diagonal', "
                f"and by partial_fit, whose full posterior is limited to {MAX_COEFFICIENTS:,} "
                "coefficients. Use such a prior, or call fit with store_posterior='auto'."
            )

    def _publish(self, fits: list[Fit], stated: Beliefs) -> None:
        super()._publish(fits, stated)
        if self.store_posterior == "diagonal":
            data, ndim = fits[0].mode.regression.data, self.coef_.ndim
            runs = (Runs.of(stated, fit.strength, self.fit_intercept) for fit in fits)
            pasts = list(map(DiagonalPast.of_fit, fits, runs))
            self._keep_diagonal(pasts, None, data.weight / data.count, ndim)
            y_ndim = 2 if ndim == 2 or np.ndim(self.intercept_) else 1
            self._start_stream(y_ndim)

    def _start_stream(self, y_ndim: int) -> None:
        self._stream_ = {"intercept": self.fit_intercept, "y_ndim": y_ndim}

    def _keep_diagonal(
        self, pasts: list[DiagonalPast], key: str | None, row_weight: float, coef_ndim: int
    ) -> None:
        likelihood = self._likelihood()
        counted = likelihood._estimate is None and not likelihood._joint
        self._diagonal_ = {
            "pasts": [past.state() for past in pasts],
            "estimates": [
                [with_estimate(likelihood, own.sums)._estimate, own.sums[1] if counted else np.inf]
                for own in pasts
            ],
            "intercept": self.fit_intercept,
            "key": key,  # of the priors, which are laid over the columns again only if it changes
            "row_weight": row_weight,  # of the first rows, whose noise a default scale follows
            "coef_ndim": coef_ndim,
        }
        for name in DERIVED:
            self.__dict__.pop(name, None)

    def _add_rows(
        self, before: "Diagonal", X: Any, y: Any, sample_weight: Any, forgetting: float
    ) -> None:
        """Make this draft the model `before` it with one more chunk."""
        if is_dask(X):
            raise ValueError(
                "partial_fit with a diagonal posterior needs each chunk in memory. Pass the blocks "
                "or partitions of a Dask collection one at a time, each computed."
            )
        state, pasts = vars(before).get("_diagonal_", {}), before._pasts()
        X = training_features(self, X, not state, sample_weight)
        weights = row_weights(sample_weight, X.shape[0])
        y, weights = self._targets(y, X.shape[0], weights, reset=False)
        y_ndim, y = before._stream_["y_ndim"] if state else y.ndim, y.reshape(len(y), -1)
        if pasts and y.shape[1] != len(pasts):
            raise ValueError(f"y has {y.shape[1]} targets, but the earlier rows had {len(pasts)}.")
        as_copies = self._read_weights(self._weighting_of(y, weights), before, forgetting)
        likelihood, columns, first = self._likelihood(), self._columns, int(self.fit_intercept)
        size, kept = (
            first + columns.width,
            state.get("first_rows") and FirstRows(*state["first_rows"]),
        )
        if pasts and size > pasts[0].terms.size:
            places = columns.places_of(before._columns)
            kept = kept and kept._replace(columns=places[kept.columns])
            pasts = [
                own.widened(np.append(np.arange(first), first + places), size) for own in pasts
            ]
        pasts = [past.times(forgetting) for past in pasts]
        if as_copies:
            n_rows, total = as_copies.n_rows, as_copies.total
            pasts = [past.as_precisions(n_rows, total, likelihood._joint) for past in pasts]
            state = state | {"row_weight": total / n_rows}
        n_kept = len(kept.y) if kept else 0
        if kept:
            X, y, weights = kept._replace(weights=kept.weights * forgetting).before(X, y, weights)
            pasts = [past.emptied() for past in pasts]
        weight = len(y) if weights is None else weights.sum()
        count = Census.of(X, y, weights).n_rows if likelihood._precision_weights else weight
        row_weight = state.get("row_weight", weight / count)
        strengths = [own._replace(precision=row_weight) for own in self._strengths(y.shape[1])]
        key = sha256(pickle.dumps([self._prior(), strengths, self.positive, size])).hexdigest()
        if key != state.get("key"):
            pasts = self._under_priors(pasts, strengths, size)
        with finite_features(columns, X):
            chunk, verbose = Chunk.of(X, self.fit_intercept), bool(self.verbose)
            updates = [
                filtered(past, likelihood, chunk, own, weights, count, verbose)
                for past, own in zip(pasts, y.T, strict=True)
            ]
        self._publish_updates(updates, strengths, y_ndim)
        dominant = updates[0].dominant
        dominant = dominant and dominant._replace(position=dominant.position - n_kept)
        in_chunk = dominant if dominant and dominant.position >= 0 else None
        warn_of_dispersion(updates[0].inflated, in_chunk)
        pasts = [update.past.with_terms(chunk.places, update.terms) for update in updates]
        self._keep_diagonal(pasts, key, row_weight, self.coef_.ndim)
        if likelihood._estimate is None and (kept or not state) and len(y) < FIRST_ROWS:
            self._diagonal_["first_rows"] = list(FirstRows.of(X, y, weights))
        self._start_stream(y_ndim)

    def _publish_updates(
        self, updates: list[Update], strengths: list[Strength], y_ndim: int
    ) -> None:
        """All but `coef_`, which is left with its shape and no columns."""
        likelihood, (pasts, _, results, *_) = (
            self._likelihood(),
            zip(*updates, strict=True),
        )
        for name in OF_WHOLE_FITS:
            self.__dict__.pop(name, None)
        modes = (own.point.theta.reshape(likelihood._n_scores, -1) for own in results)
        raw = np.concatenate([own[:, : int(self.fit_intercept)] for own in modes])
        if likelihood._n_scores > 1:
            raw -= raw.mean(axis=0)
        self._publish_coefficients(raw, max(len(own.history) for own in results), y_ndim)
        self.converged_ = self._converged([own.status for own in results])
        self._publish_likelihoods([with_estimate(likelihood, past.sums) for past in pasts])
        if self._columns.levels:
            stated, pairs = self._stated_beliefs(), zip(strengths, pasts, strict=True)
            self._unseen_ = self._unseen([s.applied(stated, p.dispersion, 1.0) for s, p in pairs])

    def _under_priors(
        self, pasts: list[DiagonalPast], strengths: list[Strength], size: int
    ) -> list[DiagonalPast]:
        stated, n_scores = self._stated_beliefs(), self._likelihood()._n_scores
        stated.require_effect(n_scores)
        self._require_gaussian(stated, strengths)
        runs = [Runs.of(stated, own, self.fit_intercept) for own in strengths]
        if not pasts:
            return [DiagonalPast.empty(size, n_scores, own) for own in runs]
        return [past.under(own) for past, own in zip(pasts, runs, strict=True)]


def _seen(terms: Table) -> list[Any]:
    places, rows = terms.entries()
    informed = rows[:, :-1].any(axis=1)
    return [terms.size, places[informed], rows[informed]]
