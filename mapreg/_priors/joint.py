"""Priors over several coefficients: those that their key matches, in column order."""

from abc import abstractmethod
from math import comb
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.linalg import solve_triangular

from mapreg._priors.families import Gaussian, Laplace
from mapreg._typing import Array


class GroupLaplace(Laplace):
    """The group lasso (Yuan and Lin 2006): all of a group's coefficients are zero, or none is.

    Its log-density is minus the sum over groups of ``sqrt(size) * norm(coefficients) / scale``. A
    group's size counts its columns; with three classes or more its norm spans the classes.

    Parameters
    ----------
    scale : float, optional
        None takes the estimator's `prior_scale`, or its `alpha` as `Laplace` would.
    groups : array, optional
        A label for each coefficient that the prior covers. By default each column of X is a group,
        so a category's levels enter or leave together.
    """

    mean, lower, upper, autoscale = 0.0, None, None, False

    def __init__(self, scale: float | None = None, groups: ArrayLike | None = None) -> None:
        self.scale = scale
        self.groups = groups

    def _check(self) -> None:
        _require_one_scale(self)

    def _covering(self, subject: str, inputs: Array) -> Self:
        """The prior, with its groups numbered from zero."""
        labels = inputs if self.groups is None else np.asarray(self.groups, dtype=object)
        if labels.shape != inputs.shape:
            raise ValueError(
                f"{subject} has groups of shape {labels.shape}, but covers {len(inputs)} "
                "coefficients. Give a label for each; a category has one for each level."
            )
        if any(label is None or str(label) in ("nan", "<NA>") for label in labels.tolist()):
            raise ValueError(f"{subject} has a missing label in groups.")
        numbers: dict[Any, int] = {}
        codes = [numbers.setdefault(label, len(numbers)) for label in labels.tolist()]
        return self._with(groups=np.array(codes, dtype=int))


class JointGaussian(Gaussian):
    """Gaussian on some linear combinations of the coefficients, and flat on any others."""

    lower, upper, autoscale = None, None, False

    @abstractmethod
    def _combinations(self, kept: Array) -> tuple[Any, Array]:
        """Sparse rows that combine the `kept` coefficients independently, and their unit scales."""

    def _flat_directions(self, size: int) -> Array:
        """The directions with no prior, as orthonormal rows of which the first is constant."""
        return np.empty((0, size))


class RandomWalk(JointGaussian):
    """Neighbouring coefficients are alike: for lags, ordered levels and spline bases.

    It is Gaussian on their differences, and flat otherwise (Eilers and Marx 1996). Every level of
    an ordered dtype has a coefficient, seen or not. Where the columns sum to one beside an
    intercept, as a category's do, the coefficients sum to zero.

    Parameters
    ----------
    scale : float, "evidence" or None, default=None
        The standard deviation of a difference. None takes the estimator's `prior_scale`, or its
        `alpha` as `Gaussian` would.
    order : int, default=1
        That of the differences: 1 shrinks towards a constant, and 2 towards a straight line.
    """

    mean = 0.0

    def __init__(self, scale: float | Literal["evidence"] | None = None, order: int = 1) -> None:
        self.scale = scale
        self.order = order

    def _check(self) -> None:
        _require_one_scale(self)
        order: Any = self.order
        if isinstance(order, bool) or not isinstance(order, Integral) or order < 1:
            raise ValueError(f"RandomWalk's order must be 1, 2 or more; got {order!r}.")

    def _combinations(self, kept: Array) -> tuple[Any, Array]:
        count = max(len(kept) - self.order, 0)
        steps = range(self.order + 1)
        if not count:
            return sparse.csr_array((0, len(kept))), np.ones(0)
        signs = [(-1.0) ** step * comb(self.order, step) for step in steps]
        return sparse.diags_array(signs, offsets=steps, shape=(count, len(kept))), np.ones(count)

    def _flat_directions(self, size: int) -> Array:
        powers = np.polynomial.legendre.legvander(np.linspace(-1, 1, size), self.order - 1)
        return np.asarray(np.linalg.qr(powers)[0].T)


class MultivariateGaussian(JointGaussian):
    """A normal prior with correlations, such as the estimates of another study.

    Parameters
    ----------
    mean : float or array
        One for each coefficient that the prior covers.
    covariance : array of shape (n_coefficients, n_coefficients)
        Symmetric and positive definite. A data frame with labels is matched to the coefficients'
        names, as a series is for `mean`.
    """

    scale = 1.0

    def __init__(self, mean: ArrayLike, covariance: ArrayLike) -> None:
        self.mean = mean
        self.covariance = covariance

    def _covering(self, subject: str, inputs: Array) -> Self:
        try:
            matrix = np.array(self.covariance, dtype=float, ndmin=2)
        except (TypeError, ValueError):
            raise ValueError(
                f"{subject} has a covariance that is not a matrix of numbers."
            ) from None
        if matrix.shape != (len(inputs),) * 2:
            raise ValueError(
                f"{subject} has a covariance of shape {matrix.shape}, but covers {len(inputs)} "
                "coefficients. A category has one for each level."
            )
        if not _is_positive_definite(matrix):
            raise ValueError(
                f"{subject} has a covariance that is not symmetric and positive definite."
            )
        return self._with(covariance=matrix)

    def _combinations(self, kept: Array) -> tuple[Any, Array]:
        """Each coefficient less its regression on those before it."""
        lower = np.linalg.cholesky(np.asarray(self.covariance)[np.ix_(kept, kept)])
        rows = solve_triangular(lower / lower.diagonal(), np.eye(len(kept)), lower=True)
        return sparse.csr_array(rows), lower.diagonal()


def _require_one_scale(prior: Any) -> None:
    if np.ndim(prior.scale):
        raise ValueError(f"{type(prior).__name__} takes one scale for all; got {prior.scale!r}.")


def _is_positive_definite(matrix: Array) -> bool:
    if not (np.isfinite(matrix).all() and (matrix.diagonal() > 0).all()):
        return False
    units = np.sqrt(matrix.diagonal())
    correlations = matrix / units / units[:, None]
    symmetric = abs(correlations - correlations.T).max() < 1e-6
    return bool(symmetric and np.linalg.eigvalsh(correlations)[0] > 1e-15 * len(matrix))
