"""From the scales of an integrated likelihood to the random effects' priors, and their doubt."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from mapreg._fit.covariances import is_singular, learned_covariance
from mapreg._fit.mixed.joint import Joint
from mapreg._fit.result import Learned
from mapreg._linalg.level_basis import LevelBasis, factor_from
from mapreg._objective.mixed.integrated import Integrated, IntegratedPoint
from mapreg._objective.mixed.modes import conditional_modes
from mapreg._typing import Array

ZERO = 1e-8  # stands for a scale of zero, in the score's units


class Block(NamedTuple):
    """The scales of one prior."""

    number: int  # its place among the priors
    span: slice
    basis: LevelBasis
    found: Array  # the entries of its F, as the fit left them
    sampling_variance: float  # of an average level's effects, if they are correlated

    @property
    def is_alone(self) -> bool:
        return len(self.found) == 1

    def factor(self, entries: Array) -> Array:
        """F, which has an inverse."""
        factor = factor_from(entries)
        return factor if self.is_alone else self.basis.floored(factor, self.sampling_variance)

    def root(self, entries: Array) -> Array:
        return self.basis.root(self.factor(entries))

    @property
    def scale(self) -> Array | float:
        """What its prior takes."""
        return self.root(self.found).item() if self.is_alone else self.root(self.found)


def settled(
    integrated: Integrated, point: IntegratedPoint, information: Array, members: list[int]
) -> tuple[Array, list[Block]]:
    """Theta, in which every F has an inverse; and the scales by prior.

    A lone scale that is within a hundredth of its error of zero becomes `ZERO`.
    """
    design = integrated.panel.design
    theta = point.theta.copy()
    scales = theta[integrated.scales]
    squares = scales**2 * information.diagonal()[integrated.scales]
    is_zero = (squares < 1e-4) & (abs(scales) < 0.01 * integrated.unit)
    scales[is_zero & design.is_alone] = ZERO * integrated.unit
    variances = [1.0] * len(design.effects)
    if not design.is_alone.all():
        variances = _sampling_variances(integrated, point)
    pairs = zip(design.effects, variances, strict=True)
    bases = [(basis, variance) for effect, variance in pairs for basis in effect.bases]
    blocks = [
        Block(number, span, basis, scales[span].copy(), variance)
        for number, span, (basis, variance) in zip(members, design.spans, bases, strict=True)
    ]
    for block in blocks:
        factor = block.factor(block.found)
        scales[block.span] = factor[np.tril_indices(len(factor))]
    return theta, blocks


def _sampling_variances(integrated: Integrated, point: IntegratedPoint) -> list[float]:
    """For each grouping, the sum of F's squares over the information that v has at those."""
    design = integrated.panel.design
    at = integrated.parameters(point.theta)
    modes = conditional_modes(integrated.panel, at, integrated.modes(point), tol=1.0)
    assert modes is not None
    parts = np.split(modes.factor.diagonal, design.starts[1:-1])
    pairs = zip(design.factors(at.scales), parts, strict=True)
    return [
        np.square(factor).sum() / len(factor) / part.mean() if part.any() else integrated.unit**2
        for factor, part in pairs
    ]


def learned_with(
    integrated: Integrated,
    theta: Array,
    blocks: list[Block],
    joint: Joint,
    covariance: Array,
    of_fixed: Learned,
) -> Learned:
    """The random effects' scales, and those `of_fixed` coefficients, which have a `covariance`.

    REML would add trace(E' S) to the gradient in a scale, where E is inverse(F) dF, and S is the
    covariance that the fixed coefficients give v, summed over the levels.
    """
    design = integrated.panel.design
    scales = theta[integrated.scales]
    slopes = np.split(joint.slopes, design.starts[1:-1])
    gains = []
    for effect, factor, part in zip(design.effects, design.factors(scales), slopes, strict=True):
        shape = effect.columns.shape[1], len(factor), -1
        sums = np.einsum("gip,gjp->ij", (part @ covariance).reshape(shape), part.reshape(shape))
        gains.append(np.linalg.solve(factor.T, sums)[effect.entries])
    units = scales / 2  # of a log-variance
    covariances = []
    for block in (block for block in blocks if not block.is_alone):
        found, units[block.span] = learned_covariance(
            block.number,
            scales[block.span],
            joint.of_scales.diagonal()[block.span],
            lambda entries, block=block: block.basis.root(factor_from(entries)),  # type: ignore[misc]
            block.sampling_variance,
        )
        covariances.append(
            found._replace(singular=is_singular(block.found, block.sampling_variance))
        )
    information = block_diag(joint.of_scales * units * units[:, None], of_fixed.information)
    spent = np.append(2 * np.concatenate(gains) * units, np.zeros(len(of_fixed.members)))
    is_last = np.append(~design.is_alone, np.zeros(len(of_fixed.members), dtype=bool))
    order = np.argsort(is_last, kind="stable")
    sharing = [[block.number] for block in blocks if block.is_alone] + of_fixed.members
    return Learned(
        sharing, [], information[np.ix_(order, order)], spent[order], covariances or None
    )
