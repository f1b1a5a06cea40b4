"""A mixed model's integrated likelihood again, from its state and its training rows."""

from typing import Any, NamedTuple, Self

import numpy as np

from mapreg._fit.mixed.effects import integrated_likelihood, scales_under
from mapreg._objective.data import Data, Rows
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.mixed.integrated import Integrated, IntegratedPoint
from mapreg._objective.mixed.parameters import NUDGE
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._posterior.marginals import Marginals
from mapreg._priors.penalty import Penalty
from mapreg._typing import Array

FLOOR = 1e-6  # of a dispersion or a shape, as a share of its estimate


class IntegratedMode(NamedTuple):
    log_likelihood: Integrated
    point: IntegratedPoint
    penalty: Penalty
    places: Array  # of the fixed coefficients among them all

    @classmethod
    def of(cls, part: Marginals, X: Any, joint: LogLikelihood) -> Self:
        assert isinstance(joint, RowsLogLikelihood)
        rows = Rows(X, joint.y[:, None], joint.weights, joint.design)
        priors = part.prior_blocks
        variance = part.state.parameter
        is_free = part.state.goodness["estimated"] and not joint.likelihood.is_quasi
        variances = (variance, FLOOR * variance) if is_free and variance else None
        integrated, members = integrated_likelihood(Data([joint], 0.0, rows), priors, variances)
        fixed = integrated.fixed_origin.from_raw(part.state.raw[:, integrated.columns])
        scales = scales_under(integrated, priors, members)
        free = [np.log(variances[0])] if variances else []
        point = integrated.at(np.concatenate([fixed, scales, free]))
        penalty = priors.of_columns(integrated.panel.design.fixed).penalty(integrated.layout)
        table = part.layout.table(np.arange(part.layout.size))[:, integrated.columns]
        return cls(integrated, point, penalty, integrated.fixed_origin.layout.flat(table))

    def row_gradients(self, n_rows: int) -> Array:
        """Each row's part of the gradient: in the scores, and then in the other parameters."""
        found = np.zeros((n_rows, self.log_likelihood.layout.n_scores))
        for rows, gradients in self.log_likelihood.row_gradients(self.point):
            found[rows.positions] = gradients.T
            if nudged := self.log_likelihood.parameters(self.point.theta).nudged:
                lower, higher = (each.row_peaks(rows.response) for each in nudged)
                found[rows.positions, -1] += (higher - lower) / (2 * NUDGE)
        return found

    def scale_moves(self, raw_moves: Array) -> Array:
        """How the other parameters follow each of these moves of all the raw coefficients."""
        integrated = self.log_likelihood
        origin = integrated.fixed_origin
        moves = origin.from_raw(origin.table(raw_moves[:, self.places]))
        information = integrated.information_matrix(self.point)[integrated.n_fixed :]
        of_fixed, of_scales = np.split(information, [integrated.n_fixed], axis=1)
        pulls = moves.reshape(len(raw_moves), -1) @ of_fixed.T
        return np.asarray(-pulls @ np.linalg.pinv(of_scales))
