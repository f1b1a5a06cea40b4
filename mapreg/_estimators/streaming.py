"""`partial_fit`, and what a model keeps in order to offer it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from mapreg._estimators.base import LinearModel
from mapreg._estimators.classifier import Classifier
from mapreg._estimators.regressor import Regressor
from mapreg._inference.linear_data import LinearData
from mapreg._inference.mode import Mode
from mapreg._inference.posterior import Posterior
from mapreg._inference.streams import Past, Survey, moments_of
from mapreg._inputs.arrays import class_labels
from mapreg._inputs.blocks import MAX_COEFFICIENTS, CheckedBlocks, require_few
from mapreg._inputs.frames import listing
from mapreg._inputs.parameters import fraction
from mapreg._inputs.weights import require_every_class
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.moments import Moments
from mapreg._objective.spread import Spread
from mapreg._solvers import Settings

CARRIED = "n_features_in_", "feature_names_in_", "classes_"


class Stream(LinearModel):
    """What regressions and classifiers share."""

    forgetting: float
    _stream_: dict[str, Any]  # plain data, which is replaced and never changed

    @contextmanager
    def _continued(self) -> Iterator[tuple[Self, dict[str, Any] | None]]:
        """A draft that knows the columns and classes so far, and the state of the stream."""
        state = vars(self).get("_stream_")
        if state is None and hasattr(self, "coef_"):
            require_few(self.n_features_in_)
            raise ValueError(
                "partial_fit cannot continue from this fit, because its posterior was not stored "
                "(store_posterior='auto' keeps it for up to 1,000 coefficients). Fit with "
                "store_posterior=True, or give the first rows to partial_fit too."
            )
        if state is not None and state["intercept"] != self.fit_intercept:
            raise ValueError(_changed("fit_intercept"))
        with self._draft() as draft:
            draft.__dict__.update((key, own) for key, own in vars(self).items() if key in CARRIED)
            yield draft, state

    def _stream_settings(self, settings: Settings) -> tuple[Settings, float]:
        """The ascent's settings and the factor on the past. Past rows cannot be dealt out again."""
        if settings.solver == "sgd":
            settings = Settings(tol=settings.tol, report=settings.report)
        return settings, fraction(self.forgetting, "forgetting", one=True)

    def _may_continue(self, n_scores: int = 1) -> bool:
        return "posterior_" in vars(self) and n_scores * self.n_features_in_ <= MAX_COEFFICIENTS


def _changed(parameter: str) -> str:
    return (
        f"{parameter} has changed since the earlier rows were fitted, and they cannot be read "
        "again. Change it back, or start afresh with fit or a clone."
    )


class LinearStream(Stream, Regressor):
    """A regression that keeps the moments of its rows."""

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add rows to those seen so far. The result is that of `fit` on them all.

        It follows `fit` if that stored its posterior. The model keeps a number for each pair
        of columns, whatever the number of rows, and is limited to 5,000 columns.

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
        settings, forgetting = self._stream_settings(self._settings())
        with self._continued() as (draft, state):
            blocks = CheckedBlocks(draft, X, y, sample_weight, reset=state is None)
            moments, y_ndim = moments_of(blocks, self.fit_intercept)
            if state is not None:
                past, y_ndim = Moments(**state["moments"]), state["y_ndim"]
                if past.n_targets != moments.n_targets:
                    raise ValueError(
                        f"y has {moments.n_targets} targets, but the earlier rows had "
                        f"{past.n_targets}."
                    )
                moments = past.times(forgetting).merged(moments)
            draft._fit_moments(moments, y_ndim, settings, self)
            draft._keep(moments, y_ndim)
        return self

    def _remember(self, data: LinearData, y_ndim: int) -> None:
        if not self._may_continue():
            return
        if data.moments is not None:
            self._keep(data.moments, y_ndim)
        elif data.design is not None:
            self._keep(Moments.of(data.design, data.y, data.weights), y_ndim)

    def _keep(self, moments: Moments, y_ndim: int) -> None:
        state = {"moments": dict(vars(moments)), "y_ndim": y_ndim}
        self._stream_ = state | {"intercept": moments.intercept}


class LogisticStream(Stream, Classifier):
    """A classifier that keeps its log-likelihood as a quadratic."""

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Add rows to those seen so far. The result is near that of `fit` on them all.

        Earlier rows count through the gradient and curvature that their log-likelihood had at
        the time. It follows `fit` if that stored its posterior, and is limited to 5,000
        coefficients.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            One row or more, with the columns seen so far.
        y : array of shape (n_samples,)
            The labels, which may all be the same.
        classes : array of shape (n_classes,), optional
            Every label that the stream will hold. The first call needs it.
        sample_weight : array of shape (n_samples,), optional
            A weight counts as that many copies of its row.

        Returns
        -------
        self
            The updated model. If the rows are refused or the update is interrupted, the model is
            left as it was.
        """
        settings, forgetting = self._stream_settings(self._settings())
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs the size of every class, which a stream does not "
                "know yet. Give a dict, for example from sklearn.utils.compute_class_weight."
            )
        with self._continued() as (draft, state):
            draft._declare(classes)
            blocks = CheckedBlocks(draft, X, y, sample_weight, reset=state is None)
            require_few(draft.n_features_in_, draft._n_scores)
            survey = draft._placed(blocks.reduce(Survey.of, Survey.merged))
            blocks, survey = draft._weighted(blocks, survey)
            past = Past(None, {}, None) if state is None else Past.from_state(state)
            informed = isinstance(self._prior(), Posterior)
            term, past = past.times(forgetting).joined(
                blocks, survey.mass, survey.spread, self.fit_intercept, informed
            )
            beliefs = draft._stated_beliefs()
            if beliefs.autoscaled:
                if past.spread is None:
                    raise ValueError(_changed("The prior's autoscale"))
                beliefs = beliefs.with_variance(past.spread.variance)
            mode = draft._fit_term(term, beliefs, settings, None)
            draft._keep(past.with_fit(term, mode).with_skew(term))
        return self

    def _declare(self, classes: Any) -> None:
        """Record the stream's classes, or check them against those recorded."""
        if classes is None:
            if not hasattr(self, "classes_"):
                raise ValueError(
                    "classes must be passed on the first call to partial_fit: every label that "
                    "the stream will hold."
                )
            return
        labels = classes if hasattr(classes, "shape") else np.array(list(classes))
        found = class_labels(self, labels, len(labels))[0]
        require_every_class(found, np.ones(len(found)))
        if found.tolist() != self.__dict__.setdefault("classes_", found).tolist():
            raise ValueError(
                f"classes={found.tolist()} is not the same as on the last call to partial_fit or "
                f"fit, which had {self.classes_.tolist()}."
            )

    def _placed(self, survey: Survey) -> Survey:
        """A chunk's survey, with a weight for each of the stream's classes."""
        places = {label: place for place, label in enumerate(self.classes_.tolist())}
        found = survey.classes.tolist()
        if unknown := [label for label in found if label not in places]:
            raise ValueError(
                f"y holds {listing(unknown)}, but the classes are {listing(self.classes_)}. Give "
                "every label as classes in the first call to partial_fit."
            )
        mass = np.bincount([places[label] for label in found], survey.mass, len(places))
        return replace(survey, classes=self.classes_, mass=mass)

    def _remember(self, term: LogLikelihood, mode: Mode, spread: Spread | None) -> None:
        if self._may_continue(term.shape[0]):
            self._keep(Past(None, {}, spread).with_fit(term, mode))

    def _keep(self, past: Past) -> None:
        self._stream_ = past.state() | {"intercept": self.fit_intercept}
