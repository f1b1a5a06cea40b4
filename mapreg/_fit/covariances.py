"""The covariance of correlated random effects, as an unknown of the evidence.

Its parameters are the entries of a Cholesky factor in a `LevelBasis`, relative to the noise.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import solve_triangular

from mapreg._fit.result import COVARIANCE_NUDGE, LearnedCovariance
from mapreg._inputs.alerts import warn
from mapreg._linalg.block_diagonal import within_levels
from mapreg._linalg.factors import Factor, inverse_root
from mapreg._linalg.hessian import Coupling, Hessian
from mapreg._linalg.level_basis import LevelBasis, factor_from
from mapreg._objective.origin import Origin
from mapreg._priors.prior_blocks import PriorBlock
from mapreg._typing import Array

SINGULAR = 1e-3  # a variance, over the sampling variance of a level's effect, that is as good as 0


class Derivatives(NamedTuple):
    """What each parameter does to the covariance V, as E = W dV W', where W V W' = I.

    z is W times the effects, and H the hat matrix of z.
    """

    moves: Array  # E z
    pulls: Array  # W' E z, laid over theta
    dfs: Array  # trace(E H)
    slopes: Array  # twice the evidence's gradient in F F'
    bends: Array  # the part of the evidence's Hessian that comes from V's second derivatives


class UnknownCovariance(NamedTuple):
    block: int  # the place of its prior
    places: Array  # in theta, with a row for each effect
    basis: LevelBasis

    @classmethod
    def of(cls, number: int, block: PriorBlock, origin: Origin, hessian: Hessian) -> Self:
        """Its basis whitens the information about the effects of an average level."""
        layout = origin.layout
        places = np.array([layout.places(effect) for effect in block.by_effect])
        n_levels = block.by_effect.shape[1]
        moves = np.zeros((len(places), layout.size))
        # By turns up and down, since Cox's likelihood cannot see all the levels move together.
        np.put_along_axis(moves, places[:, :n_levels], (-1) ** np.arange(n_levels), axis=1)
        moves = np.array([origin._replace(level=0.0).from_raw(origin.table(m)) for m in moves])
        basis = LevelBasis.of(moves @ np.transpose([*map(hessian.times, moves)]) / n_levels)
        warn_if_collinear(basis, block)
        return cls(number, places, basis)

    @property
    def size(self) -> int:
        return len(self.places) * (len(self.places) + 1) // 2

    def start(self, gradient: Array, variance: float) -> Array:
        """From what each level would explain on its own, beyond what chance does."""
        excess = np.mean((self.basis.whitening.T @ gradient[self.places]) ** 2, axis=1) / variance
        return np.diag(np.maximum(excess - 1, 0.5) ** 0.5)[np.tril_indices(len(excess))]

    def turned(self, entries: Array, slopes: Array) -> tuple[Self, Array]:
        """The basis turned to the covariance's axes, widest first, and the entries in that.

        F has no gradient along an axis that it lacks, so any that the evidence wants is added.
        """
        factor = factor_from(entries)
        rates, wanted = np.linalg.eigh(slopes)
        covariance = factor @ factor.T + wanted * rates.clip(0) @ wanted.T / self.places.shape[1]
        variances, axes = np.linalg.eigh(covariance)
        basis = self.basis._replace(whitening=self.basis.whitening @ axes[:, ::-1])
        diagonal = np.diag(np.sqrt(variances[::-1].clip(0)))
        return self._replace(basis=basis), diagonal[np.tril_indices(len(factor))]

    def root(self, entries: Array) -> Array:
        return self.basis.root(self.basis.floored(factor_from(entries)))

    def coupling(self, entries: Array, size: int) -> Coupling:
        root = self.root(entries)
        rows = within_levels(_inverse(root / root.diagonal()), self.places, size)
        return Coupling(rows, np.repeat(root.diagonal() ** -2.0, self.places.shape[1]))

    def derivatives(
        self, entries: Array, theta: Array, factor: Factor, variance: float
    ) -> Derivatives:
        whitener = _inverse(self.root(entries))
        z = whitener @ theta[self.places]
        rows, columns = np.tril_indices(len(z))
        # The sum over the levels of z's posterior covariance, from variances of sums of pairs.
        pairs = whitener[rows] + whitener[columns]
        variances = factor.variances_of(within_levels(pairs, self.places, len(theta)))
        sums = factor_from(variances.reshape(len(pairs), -1).sum(axis=1))
        own_parts = sums.diagonal() / 4
        lower = np.tril(sums - own_parts - own_parts[:, None], -1) / 2
        hat = z.shape[1] * np.eye(len(z)) - lower - lower.T - np.diag(own_parts)

        axes = whitener @ self.basis.whitening
        halves = axes.T[rows, :, None] * (axes @ factor_from(entries)).T[columns, None]
        changes = halves + halves.swapaxes(1, 2)
        moves = changes @ z
        pulls = np.zeros((len(moves), len(theta)))
        pulls[:, self.places] = whitener.T @ moves
        slopes = axes.T @ (z @ z.T / variance - hat) @ axes
        bends = slopes[np.ix_(rows, rows)] * (columns == columns[:, None])
        return Derivatives(
            moves.reshape(len(moves), -1), pulls, np.tensordot(changes, hat), slopes, bends
        )


def warn_if_collinear(basis: LevelBasis, block: PriorBlock) -> None:
    if basis.is_collinear:
        warn(
            f"The effects of ({block.key}) multiply columns that are collinear in these rows, or "
            "nearly, so part of their covariance cannot be estimated, and is taken to be zero. "
            "Drop a slope on a constant, and centre one on a column with a huge mean, as in "
            "I(x - 1000000)."
        )


def learned_covariance(
    block: int,
    entries: Array,
    information: Array,
    root_at: Callable[[Array], Array],
    sampling_variance: float = 1.0,
) -> tuple[LearnedCovariance, Array]:
    """What a summary needs of these parameters, and the units that it measures them in.

    `information` has a diagonal entry for each.
    """
    largest = max(abs(entries).max(), sampling_variance**0.5) / 10  # or F F' would bend within it
    units = np.where(information > largest**-2, inverse_root(information), largest)
    nudged = [root_at(entries + step) for step in np.diag(COVARIANCE_NUDGE * units)]
    return LearnedCovariance(
        block, np.array(nudged), is_singular(entries, sampling_variance)
    ), units


def is_singular(entries: Array, sampling_variance: float) -> bool:
    least = np.linalg.svd(factor_from(entries), compute_uv=False)[-1]
    return bool(least**2 < SINGULAR * sampling_variance)


def _inverse(lower: Array) -> Any:
    return solve_triangular(lower, np.eye(len(lower)), lower=True, check_finite=False)
