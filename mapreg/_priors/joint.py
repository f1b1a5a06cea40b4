"""Priors over several coefficients: those that their key matches, in column order."""

from abc import abstractmethod
from collections.abc import Callable
from math import comb
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.linalg import solve_triangular
from scipy.special import gammaln

from mapreg._linalg.block_diagonal import within_levels
from mapreg._linalg.hessian import Coupling
from mapreg._priors.base import BlockPenalty, NewLevel, Prior
from mapreg._priors.checks import Coverage, has_labels
from mapreg._priors.families import Gaussian, Laplace
from mapreg._priors.groups import Groups
from mapreg._typing import Array


class Joint(Prior):
    """A prior over several coefficients. It has one scale for all, and takes no bounds."""

    lower, upper, autoscale = None, None, False

    def _check(self) -> None:
        if np.ndim(self.scale):  # type: ignore[arg-type]
            raise ValueError(f"{type(self).__name__} takes one scale for all; got {self.scale!r}.")


class GroupLaplace(Joint, Laplace):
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

    mean = 0.0

    def __init__(self, scale: float | None = None, groups: ArrayLike | None = None) -> None:
        self.scale = scale
        self.groups = groups

    def _covering(self, covered: Coverage) -> Self:
        """The prior, with its groups numbered from zero."""
        inputs = covered.inputs
        groups = covered.by_label(self.groups, "groups") if has_labels(self.groups) else self.groups
        labels = inputs if groups is None else np.asarray(groups, dtype=object)
        if labels.shape != inputs.shape:
            raise covered.error(
                f"has groups of shape {labels.shape}, but covers {len(inputs)} "
                "coefficients. Give a label for each; a category has one for each level."
            )
        if any(label is None or str(label) in ("nan", "<NA>") for label in labels.tolist()):
            raise covered.error("has a missing label in groups.")
        numbers: dict[Any, int] = {}
        codes = [numbers.setdefault(label, len(numbers)) for label in labels.tolist()]
        return super()._covering(covered)._with(groups=np.array(codes, dtype=int))

    def _block_penalty(self, scale: Any, kept: Array, n_scores: int, centred: bool) -> BlockPenalty:
        if scale == np.inf:
            return BlockPenalty()
        _, labels, sizes = np.unique(np.asarray(self.groups)[kept], False, True, True)
        return BlockPenalty(groups=Groups(labels, np.sqrt(sizes) / scale))

    def _log_peak(self, scale: Any, kept: Array, n_scores: int) -> float:
        """In d dimensions, exp(-norm(x) / r) integrates to d! times the volume of the r-ball."""
        if scale == np.inf:
            return 0.0
        sizes = np.unique(np.asarray(self.groups)[kept], return_counts=True)[1]
        d = sizes * n_scores
        log_volume = d / 2 * np.log(np.pi * scale**2 / sizes) - gammaln(d / 2 + 1)
        return float(-(log_volume + gammaln(d + 1)).sum() / n_scores)

    def _new_level_moments(self, integrate: Callable[..., NewLevel]) -> NewLevel:
        """A new level is taken for a member of the largest group."""
        size = np.bincount(np.asarray(self.groups)).max()
        scale = np.float64(self.scale)  # type: ignore[arg-type]
        return None if scale == np.inf else (0.0, float(scale**2 * (size + 1) / size))


class JointGaussian(Joint, Gaussian):
    """Gaussian on some linear combinations of the coefficients, and flat on any others.

    A subclass gives `_combinations`, and `_flat_directions` if there are any.
    """

    @abstractmethod
    def _combinations(self, kept: Array) -> tuple[Any, Array]:
        """Sparse rows that combine the `kept` coefficients independently, and their unit scales."""

    def _flat_directions(self, size: int) -> Array:
        """The directions with no prior, as orthonormal rows of which the first is constant."""
        return np.empty((0, size))

    def _block_penalty(self, scale: Any, kept: Array, n_scores: int, centred: bool) -> BlockPenalty:
        """A flat direction that no data can see gets a unit-scale row too, which puts it at 0."""
        if not len(kept) or scale == np.inf:
            return BlockPenalty()
        combinations, scales = self._combinations(kept)
        flat = self._flat_directions(len(kept))
        n_absorbed = int(centred)  # the constant direction, by the intercept
        one_score = sparse.vstack([combinations, sparse.csr_array(flat[:n_absorbed])])
        parts = [sparse.kron(sparse.eye_array(n_scores), one_score)]
        if n_scores > 1:  # a softmax ignores what all classes share
            parts.append(sparse.csr_array(np.tile(flat[n_absorbed:], n_scores)))
        rows = sparse.coo_array(sparse.vstack(parts))
        scales = np.tile(np.append(scales, np.ones(n_absorbed)), n_scores)
        scales = np.pad(scales, (0, rows.shape[0] - len(scales)), constant_values=1)
        coupling = Coupling(rows, (scales * scale) ** -2.0)
        return BlockPenalty(coupling=coupling if len(scales) else None)

    def _log_peak(self, scale: Any, kept: Array, n_scores: int) -> float:
        return super()._log_peak(scale * self._combinations(kept)[1], kept, n_scores)

    def _separable_scale(self, scale: Any) -> Any:
        return scale + np.inf

    def _joint_variances(self, kept: Array) -> Array:
        """Infinite, as under a flat direction, unless the subclass knows them."""
        return np.full(len(kept), np.inf)

    def _n_flat_directions(self, size: int) -> int:
        return len(self._flat_directions(size))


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
    _orders_levels = True

    def __init__(self, scale: float | Literal["evidence"] | None = None, order: int = 1) -> None:
        self.scale = scale
        self.order = order

    def _check(self) -> None:
        super()._check()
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

    def _condition_number(self, size: int) -> float:
        return (size / 2) ** (2 * self.order - 1)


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
    _takes_scale = False

    def __init__(self, mean: ArrayLike, covariance: ArrayLike) -> None:
        self.mean = mean
        self.covariance = covariance

    def _covering(self, covered: Coverage) -> Self:
        size = len(covered.inputs)
        covariance = self.covariance
        for _axis in range(2 if has_labels(covariance) else 0):
            covariance = covered.by_label(covariance, "covariance").T
        try:
            matrix = np.array(covariance, dtype=float, ndmin=2)
        except (TypeError, ValueError):
            raise covered.error("has a covariance that is not a matrix of numbers.") from None
        if matrix.shape != (size, size):
            raise covered.error(
                f"has a covariance of shape {matrix.shape}, but covers {size} "
                "coefficients. A category has one for each level."
            )
        if not _is_positive_definite(matrix):
            raise covered.error("has a covariance that is not symmetric and positive definite.")
        return super()._covering(covered)._with(covariance=matrix)

    def _combinations(self, kept: Array) -> tuple[Any, Array]:
        lower = np.linalg.cholesky(np.asarray(self.covariance)[np.ix_(kept, kept)])
        return sparse.csr_array(_innovations(lower)), lower.diagonal()

    def _joint_variances(self, kept: Array) -> Array:
        return np.diagonal(self.covariance)[kept]


class CorrelatedEffects(JointGaussian):
    """A level's k random effects are jointly normal, and independent of other levels' effects.

    A formula's ``(x | g)`` learns this prior, and `prior_` shows it under the key ``"1+x|g"``. It
    covers each effect's levels in turn.

    Parameters
    ----------
    cholesky : array of shape (k, k)
        The lower Cholesky factor of one level's covariance, with a positive diagonal.
    """

    mean, scale = 0.0, 1.0
    _takes_scale = False

    def __init__(self, cholesky: ArrayLike) -> None:
        self.cholesky = cholesky

    def _covering(self, covered: Coverage) -> Self:
        lower = np.array(self.cholesky, dtype=float, ndmin=2)
        sizes = np.unique(covered.inputs, return_counts=True)[1]
        if lower.shape != (len(sizes),) * 2 or np.ptp(sizes):
            raise covered.error(
                f"has a cholesky of shape {lower.shape}, and needs a row and a column for each of "
                f"its {len(sizes)} terms, which must have the same levels."
            )
        if not (np.isfinite(lower).all() and lower.diagonal().min() > 0) or np.triu(lower, 1).any():
            raise covered.error("needs a lower triangular cholesky with a positive diagonal.")
        return self._with(cholesky=lower)

    def _level_root(self) -> Array:
        return np.asarray(np.multiply(self.cholesky, self.scale))

    def _with_scale(self, scale: Any) -> Self:
        """The scale is a number that multiplies the factor, or a factor that replaces it."""
        return self._with(scale=1.0, cholesky=scale) if np.ndim(scale) else self._with(scale=scale)

    def _combinations(self, kept: Array) -> tuple[Any, Array]:
        lower = np.asarray(self.cholesky)
        places = np.arange(len(kept)).reshape(len(lower), -1)
        return within_levels(_innovations(lower), places, len(kept)), lower.diagonal().repeat(
            places.shape[1]
        )

    def _block_penalty(self, scale: Any, kept: Array, n_scores: int, centred: bool) -> BlockPenalty:
        if scale == np.inf:
            return BlockPenalty()
        rows, scales = self._combinations(kept)
        return BlockPenalty(coupling=Coupling(rows, (scales * scale) ** -2.0))

    def _joint_variances(self, kept: Array) -> Array:
        variances = np.square(self._level_root()).sum(axis=1)
        return np.repeat(variances, len(kept) // len(variances))


def _innovations(lower: Array) -> Array:
    """Rows that give each coefficient less its regression on those before it."""
    return np.asarray(solve_triangular(lower / lower.diagonal(), np.eye(len(lower)), lower=True))


def _is_positive_definite(matrix: Array) -> bool:
    if not (np.isfinite(matrix).all() and (matrix.diagonal() > 0).all()):
        return False
    units = np.sqrt(matrix.diagonal())
    correlations = matrix / units / units[:, None]
    symmetric = abs(correlations - correlations.T).max() < 1e-6
    return bool(symmetric and np.linalg.eigvalsh(correlations)[0] > 1e-15 * len(matrix))
