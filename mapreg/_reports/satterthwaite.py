"""Degrees of freedom where scales are learned (Satterthwaite 1946; Giesbrecht and Burns 1985).

A variance v that is itself estimated has 2 * v**2 / var(v) of them. The delta method gives var(v)
from the curvature of the log-evidence, as in lmerTest (Kuznetsova, Brockhoff and Christensen 2017).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.special import stdtridf, stdtrit

from mapreg._fit.result import COVARIANCE_NUDGE
from mapreg._linalg.covariance import Covariance
from mapreg._linalg.factors import reciprocal
from mapreg._posterior.marginals import Marginals
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._typing import Array

NUDGE = 1e-5  # of a log-variance, in a forward difference
MOST_BIAS = 0.8  # of a variance, beyond which hardly any groups are left to tell it
MANY = 1e4  # degrees of freedom, at which Student's t is the normal
ENDLESS = 1e8  # degrees of freedom, beyond which their digits are only rounding
LEAST_INFORMATION = 1e-3  # about a log-variance; one at zero has none, and moves no other row


def satterthwaite_df(
    part: Marginals, axes: Any, widths: Array, added: Callable[[PriorBlocks], Any] = lambda _: 0.0
) -> Array:
    """The degrees of freedom, at least 1, of combinations `axes` with deviations `widths`.

    The priors may have `added` further variances.
    """
    assert part.state.learned is not None
    members, relative, information, spent, covariances = part.state.learned
    nudges = [(_wider(part, sharing), 1.0, NUDGE) for sharing in members]
    for each in covariances or []:
        nudges += [({each.block: root}, 1.0, COVARIANCE_NUDGE) for root in each.nudged]
    if len(information) == len(nudges) and part.df < np.inf:  # Pearson's dispersion
        information = block_diag(information, part.df / 2)
    if len(information) > len(nudges):
        nudges.append((_wider(part, relative), np.exp(NUDGE), NUDGE))
    variances = widths**2 + added(part.prior_blocks)
    rises = []
    for scales, noise, step in nudges:
        priors = part.prior_blocks.with_scales(scales)
        nudged = _nudged(part, priors, noise).widths_of(axes) ** 2 + added(priors)
        rises.append((nudged - variances) / step)
    slopes = np.array(rises) * reciprocal(variances)
    values, vectors = np.linalg.eigh(information)
    solved = vectors @ (vectors.T @ slopes / np.maximum(values, LEAST_INFORMATION)[:, None])
    with np.errstate(divide="ignore"):
        df = 2 / np.einsum("kj,kj->j", slopes, solved)
    if spent is not None:
        df = _for_maximum_likelihood(df, spent @ solved[: len(spent)] / 2)
    return np.where(df < ENDLESS, np.maximum(df, 1), np.inf)


def _for_maximum_likelihood(df: Array, bias: Array) -> Array:
    """The df that give a 95% interval its width under REML, where the variance is too small.

    `bias` is the share that it lacks. For g balanced groups and k coefficients between them, df is
    g and the bias k / g, while REML has a variance g / (g - k) times as large, with g - k df.
    """
    kept = 1 - bias.clip(0, MOST_BIAS)
    few = df < MANY
    quantile = stdtrit(np.maximum(df * kept, 1)[few], 0.975) / np.sqrt(kept[few])
    matched = df.copy()
    matched[few] = stdtridf(0.975, quantile)
    return matched


def _wider(part: Marginals, members: list[int]) -> dict[int, Any]:
    return {k: part.prior_blocks.items[k].values("scale") * np.exp(NUDGE / 2) for k in members}


def _nudged(part: Marginals, priors: PriorBlocks, noise: float) -> Covariance:
    """The covariance under these priors, and the dispersion times `noise`."""
    solution = part.solution
    penalty = priors.penalty(part.layout)
    precision = solution.precision + (penalty.precision - part.penalty.precision)
    variance = solution.variance * noise
    hessian = solution.information.plus(penalty.coupling and penalty.coupling.scaled(variance))
    return part.centred(Covariance.of(hessian, precision.clip(0) * variance, variance))
