"""The group lasso's part of a penalty."""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from mapreg._linalg.hessian import Coupling
from mapreg._typing import Array


class Groups(NamedTuple):
    """Minus the sum over groups of `weights` times the norm of their coefficients.

    Every coefficient has a label. Those in no group have the label 0, whose weight is 0.
    """

    labels: Array
    weights: Array

    def sums(self, values: Array) -> Array:
        return np.bincount(self.labels, values, len(self.weights))

    def norms(self, theta: Array) -> Array:
        return np.sqrt(self.sums(theta**2))

    def inactive(self, theta: Array) -> Array:
        """The members of the groups that are at zero."""
        return np.asarray(((self.sums(theta != 0) == 0) & (self.weights > 0))[self.labels])

    def growth(self, start: Array, end: Array) -> float:
        """Weights @ (norms(end) - norms(start)), computed without cancellation."""
        both = self.norms(start) + self.norms(end)
        squares = self.sums((end - start) * (end + start))
        return float(self.weights @ (squares / np.where(both > 0, both, 1)))

    def stiffness(self, theta: Array) -> Array:
        """Each group's weight over its norm, by member. The gradient is minus this times theta."""
        norms = self.norms(theta)
        return np.asarray((self.weights / np.where(norms > 0, norms, np.inf))[self.labels])

    def radial(self, theta: Array) -> Array:
        """R = theta * sqrt(stiffness) / norm. A group's curvature is diag(stiffness) - r r'."""
        squares = self.sums(theta**2)[self.labels]
        rates = self.stiffness(theta) / np.where(squares > 0, squares, 1)
        return np.asarray(theta * np.sqrt(rates))

    def coupling(self, theta: Array) -> Coupling:
        """The Hessian's part off the stiffness: -outer(radial, radial) within each group."""
        places = np.flatnonzero(radial := self.radial(theta))
        places = places[self.labels[places].argsort(kind="stable")]
        starts = np.flatnonzero(np.diff(self.labels[places], prepend=-1, append=-2))
        rows = sparse.csr_array((radial[places], places, starts), (len(starts) - 1, len(theta)))
        return Coupling(rows, -np.ones(len(starts) - 1))

    def shrunk(self, values: Array, step: Array | float) -> Array:
        """The proximal map: each group's norm becomes max(norm - step * weight, 0)."""
        norms = self.norms(values)[self.labels]
        cut = step * self.weights[self.labels] / np.where(norms > 0, norms, 1)
        return np.asarray(values * np.maximum(1 - cut, 0))

    def least(self, steps: Array) -> Array:
        """Each group's least positive step, for all its members."""
        least = np.full(len(self.weights), np.inf)
        np.minimum.at(least, self.labels, np.where(steps > 0, steps, np.inf))
        least[least == np.inf] = 1e30  # with no curvature there is no gradient: it goes to zero
        return np.where(self.weights[self.labels] > 0, least[self.labels], steps)

    def restricted(self, index: Array) -> Self:
        return self._replace(labels=self.labels[index])
