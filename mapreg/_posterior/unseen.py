"""What the prior says of a level that training did not see."""

import numpy as np

from mapreg._posterior.tilted import Factors, Tilted
from mapreg._priors.base import Prior
from mapreg._priors.prior_blocks import PriorBlocks


def new_level(prior_blocks: PriorBlocks, column: int) -> tuple[float, float] | None:
    """The mean and the variance of its coefficient; None where the prior gives it none."""
    if column not in prior_blocks.whole_columns:
        return None
    block = prior_blocks.items[prior_blocks.whole_columns[column]]
    moments = block.prior._new_level_moments(_by_quadrature)
    if moments is None or block.grouping is None:
        return moments
    return moments[0], prior_blocks.level_covariance(block).item()


def _by_quadrature(prior: Prior, *parameters: float) -> tuple[float, float]:
    """The mean and the variance of one coefficient's prior, within its bounds."""
    mean, scale, lower, upper = np.array(parameters)[:, None]
    zero = np.zeros(1)
    factors = Factors(prior, zero, mean, scale, lower, upper)
    density = Tilted(factors, mean.clip(lower, upper), zero, zero, scale)
    centre = mean if lower == -upper == -np.inf else density.centre + density.offset
    return float(centre[0]), float(density.width[0] ** 2)
