"""An earlier fit's posterior as the prior: a Gaussian with a full covariance.

It joins the log-likelihood, so the ascent and the next posterior see flat priors and nothing new.
"""

from dataclasses import replace
from math import log, pi
from typing import NamedTuple, Self

import numpy as np

from mapreg._linalg.hessian import DenseHessian
from mapreg._objective.expansion import Expansion
from mapreg._objective.origin import Origin
from mapreg._typing import Array


class PosteriorPrior(NamedTuple):
    """The log-density less its peak, and that fit's dispersion with its degrees of freedom."""

    density: Expansion
    dispersion: float
    df: float
    estimate: float  # its likelihood's parameter, as a variance

    def reordered(self, order: Array) -> Self:
        """The prior with its columns put in this order."""
        origin = self.density.origin
        mean = self.density.theta
        matrix = self.density.matrix
        columns = np.append(np.arange(origin.intercept), order + origin.intercept)
        places = origin.layout.table(np.arange(len(mean)))[:, columns]
        origin = origin.of_columns(columns)
        index = origin.layout.flat(places)
        return self._replace(density=gaussian(origin, mean[index], matrix[np.ix_(index, index)]))

    def with_more(self, means: Array, precisions: Array) -> Self:
        """The prior with more columns at the end, each under N(mean, 1 / precision)."""
        count = len(self.density.origin.shift)
        wider = self.density.widened(np.arange(count), count + len(means))
        theta = wider.origin.table(wider.theta)
        diagonal = wider.origin.table(0 * wider.theta)
        theta[:, theta.shape[1] - len(means) :] = means
        diagonal[:, theta.shape[1] - len(means) :] = precisions
        matrix = wider.matrix + np.diag(wider.origin.layout.flat(diagonal))
        return self._replace(
            density=gaussian(wider.origin, wider.origin.layout.flat(theta), matrix)
        )

    def of_contrasts(self) -> Self:
        """Integrate out the shift common to all classes, on which no rows can bear."""
        matrix = self.density.matrix
        if not self.density.origin.layout.shift_invariant:
            return self
        shape = self.density.origin.layout.shape
        pull = matrix.reshape(-1, *shape).sum(axis=1)
        firmness = pull.reshape(*shape, -1).sum(axis=0).diagonal()
        held = firmness > 1e-13 * matrix.diagonal().reshape(shape).sum(axis=0)
        matrix = matrix - pull[:, held] / firmness[held] @ pull[:, held].T
        return self._replace(density=replace(self.density, matrix=matrix).without_anchors())

    def normaliser(self) -> float:
        """The log-density at the mean, leaving out the directions in which it is flat."""
        factor = DenseHessian(self.density.matrix).factor(np.zeros(len(self.density.theta)))
        return (factor.log_determinant() - factor.rank * log(2 * pi)) / 2


def gaussian(origin: Origin, mean: Array, precision: Array) -> Expansion:
    return Expansion(origin, mean, 0.0, np.zeros(len(mean)), precision)
