"""The rows that a model was fitted on, as a user hands them back."""

from typing import Any

import numpy as np

from mapreg._caching import cached_property
from mapreg._likelihoods.curvature import Diagonal, row_matrices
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
        self.X = X
        self.log_likelihood = log_likelihood
        self.likelihood = log_likelihood.likelihood
        self.response = log_likelihood.response
        self.weights = self.response.mass
        score = log_likelihood.scores(log_likelihood.origin.from_raw(state.raw))
        self.score = np.array(score)
        self.score[: self.likelihood.n_linear, self.weights == 0] = 0  # or they may overflow

    @cached_property
    def slopes(self) -> Array:
        """Of shape (n_rows, n_scores)."""
        return self.likelihood.value_and_gradient(self.response, self.score)[1].T

    def information(self, rows: slice) -> Array:
        """Of shape (n_rows, n_scores, n_scores). Of rows that are tied together, their own part."""
        if not self.likelihood.sum_over_rows:
            diagonal = self.likelihood.row_information(self.response, self.score).diagonal
            return Diagonal(diagonal[:, rows]).matrices()
        matrices = row_matrices(
            self.likelihood.row_information(self.response[rows], self.score[:, rows])
        )
        return np.asarray(matrices * self.weights[rows, None, None])
