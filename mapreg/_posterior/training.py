"""The rows that a model was fitted on, as a user hands them back."""

from typing import Any

import numpy as np

from mapreg._caching import cached_property
from mapreg._likelihoods import RowHessians
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._posterior.state import PosteriorState
from mapreg._typing import Array


def reproduces(state: PosteriorState, log_likelihood: LogLikelihood) -> bool:
    """Whether these rows have the likelihood that the fit ended with."""
    squares = -2 * log_likelihood.at(log_likelihood.origin.from_raw(state.raw)).value
    allowed = 1e-6 * log_likelihood.null.loss + 1e-12 * abs(state.misfit)
    return bool(abs(squares - state.misfit) <= allowed)


class Training:
    """Each row's weighted derivatives in its scores, at the mode and at unit dispersion."""

    def __init__(self, state: PosteriorState, X: Any, log_likelihood: LogLikelihood) -> None:
        assert isinstance(log_likelihood, RowsLogLikelihood)
        self.X, self.y, self.likelihood = X, log_likelihood.y, log_likelihood.likelihood
        self.weights = (
            np.ones(len(self.y)) if log_likelihood.weights is None else log_likelihood.weights
        )
        score = log_likelihood.scores(log_likelihood.origin.from_raw(state.raw))
        self.score = np.where(self.weights > 0, score, 0)  # a row without weight may overflow

    @cached_property
    def slopes(self) -> Array:
        """Of shape (n_rows, n_scores)."""
        return self.likelihood._total(self.y, self.score, self.weights)[1].T

    def information(self, rows: slice) -> Array:
        """Of shape (n_rows, n_scores, n_scores)."""
        own = self.likelihood._row_information(self.y[rows], self.score[:, rows])
        return np.asarray(_matrices(own) * self.weights[rows, None, None])


def _matrices(hessians: RowHessians) -> Array:
    diagonal, coupling = hessians
    if coupling is None:
        return np.asarray(diagonal.T[:, :, None])
    matrices, each = -coupling.T[:, :, None] * coupling.T[:, None], np.arange(len(diagonal))
    matrices[:, each, each] = diagonal.T
    return np.asarray(matrices)
