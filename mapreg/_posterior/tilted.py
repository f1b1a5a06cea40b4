"""One coefficient's true prior times a Gaussian that stands for everything else."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from sklearn.utils import gen_batches

from mapreg._priors.base import Prior
from mapreg._typing import Array

_STEPS = np.array([0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 36])
EDGES = np.concatenate([-_STEPS[::-1], [0], _STEPS])  # panels' edges, in widths from a centre
TAILS = np.outer([-1, 1], 4.0 ** np.arange(3, 11)).ravel()  # panels' edges in a prior's tails
NODES, WEIGHTS = np.polynomial.legendre.leggauss(5)
FAINTEST = 1e-12  # a Gaussian factor a million scales wide keeps a Cauchy's variance finite
RUN = 256  # coefficients that are integrated at once, with some hundreds of nodes each
UNDERFLOW = -750.0  # a log-density, from the peak, whose exponential is zero
STARTS = np.arange(64) / 64  # of each panel's slices, in a table of quantiles


class Factors(NamedTuple):
    """The priors of some coefficients of one family. Each array has an entry for each."""

    family: Prior
    places: Array
    mean: Array
    scale: Array
    lower: Array
    upper: Array


class Tilted:
    """Densities prior(x) * exp(slope * d - precision * d**2 / 2), where d = x - centre.

    They are integrated by panels that crowd round the prior's peak, the Gaussian's, and the
    product's own, so any family works, with a kink, bounds or two modes. `width` is a first
    guess of the standard deviation.
    """

    def __init__(
        self, factors: Factors, centre: Array, slope: Array, precision: Array, width: Array
    ) -> None:
        self.factors = factors
        self.centre = centre
        self.slope = slope
        self.precision = np.maximum(
            precision, FAINTEST / np.minimum(factors.scale, 1e6 * width) ** 2
        )
        self.offset = np.zeros_like(centre)
        self.width = width
        for _ in range(20):
            self.edges = self._edges()
            offset, width = np.hstack([self._moments(run) for run in gen_batches(len(centre), RUN)])
            resolved = (abs(offset - self.offset) < 2 * width) & (
                abs(np.log(width / self.width)) < 1
            )
            self.offset = offset
            self.width = width
            if resolved.all():
                break

    def _log_density(self, away: Array, rows: slice) -> Array:
        """At distances from the centre, which have a row for each of these coefficients."""
        family, _, mean, scale, *_ = self.factors
        z = ((self.centre - mean)[rows, None] + away) / scale[rows, None]
        prior = family.log_density(z.ravel()).reshape(z.shape)
        with np.errstate(over="ignore"):  # to minus infinity, far out in the prior's tails
            gaussian = away * (self.slope[rows, None] - self.precision[rows, None] / 2 * away)
        return np.asarray(np.where(np.isinf(scale[rows, None]), 0, prior) + gaussian)

    def _edges(self) -> Array:
        _, _, mean, scale, lower, upper = self.factors
        ladders = [
            (self.offset, self.width, EDGES),
            (self.slope / self.precision, self.precision**-0.5, EDGES),
            (mean - self.centre, np.where(np.isinf(scale), 0, scale), np.append(EDGES, TAILS)),
        ]
        edges = np.hstack([at[:, None] + np.outer(width, steps) for at, width, steps in ladders])
        edges.sort(axis=1)
        return np.asarray(
            edges.clip((lower - self.centre)[:, None], (upper - self.centre)[:, None])
        )

    def _moments(self, rows: slice) -> tuple[Array, Array]:
        half = np.diff(self.edges[rows])[:, :, None] / 2
        away = (self.edges[rows, :-1, None] + half * (NODES + 1)).reshape(len(half), -1)
        mass = (half * WEIGHTS).reshape(away.shape)
        log_density = np.where(mass > 0, self._log_density(away, rows), -np.inf)
        mass *= np.exp(log_density - log_density.max(axis=1, keepdims=True))
        mass /= mass.sum(axis=1, keepdims=True)
        offset = (mass * away).sum(axis=1)
        width = np.sqrt((mass * (away - offset[:, None]) ** 2).sum(axis=1))
        # A peak that falls on one node is narrower than its panel, but by how much is unknown.
        heaviest = half[np.arange(len(half)), mass.argmax(axis=1) // len(NODES), 0]
        return offset, np.maximum(width, heaviest / 20)

    def table(self, j: int) -> tuple[Array, Array]:
        """Quantiles of a standard normal, and the same quantiles of one density."""
        edges = np.unique(self.edges[j])
        heights = self._log_density(edges[None], slice(j, j + 1))[0]
        seen = np.flatnonzero(~(heights < heights.max() + UNDERFLOW))
        edges = edges[max(seen[0] - 1, 0) : seen[-1] + 2]  # the panels beyond hold nothing
        cuts = np.append(edges[:-1, None] + np.outer(np.diff(edges), STARTS), edges[-1])
        log_density = self._log_density((cuts[1:] + cuts[:-1])[None] / 2, slice(j, j + 1))[0]
        mass = np.diff(cuts) * np.exp(log_density - log_density.max())
        mass /= mass.sum()
        # Each tail is summed from its own end, where it keeps its digits.
        below = np.append(0, mass.cumsum())
        above = np.append(mass[::-1].cumsum()[::-1], 0)
        depth = ndtri(np.minimum(below, above).clip(1e-300)) * np.where(below < above, 1, -1)
        return depth, (cuts + self.centre[j]).clip(self.factors.lower[j], self.factors.upper[j])

    def quantiles(self, normal: Array) -> Array:
        """The values that are as far into each density as `normal` is into a standard normal.

        `normal` has a column for each coefficient.
        """
        return np.transpose([np.interp(z, *self.table(j)) for j, z in enumerate(normal.T)])
