"""Whether a random effect's groups are small enough to bias a stream's joint mode."""

from collections.abc import Iterator

import numpy as np

from mapreg._fit.result import Fit

# In standard errors. On 64 binary and count panels, against adaptive quadrature, no coefficient was
# this far off where the estimate below was under it. For counts the estimate was the bias itself,
# and for binary rows mostly one to three times that.
TOLERABLE_BIAS = 0.3


def biased_groupings(fit: Fit) -> Iterator[int]:
    """The input columns whose levels are in so much doubt that the mode is far from the mean.

    Under a log link, a level whose posterior variance is v has its mode v / 2 above its mean, and
    under a logit link at most that. The intercept takes on the weighted mean of those errors. Each
    level weighs 1 / (scale**2 + 1 / information), and the weights sum to the intercept's precision.
    """
    likelihood = fit.likelihood
    if likelihood.quadratic or not fit.prior_blocks.random_effects:
        return
    log_likelihood = fit.mode.regression.log_likelihood
    origin = log_likelihood.origin
    by_column = origin.raw_diagonal(fit.mode.information)[:, int(origin.intercept) :]
    y, mass = log_likelihood.tally
    null_score = np.nan_to_num(likelihood.start(y, mass)[0], posinf=0, neginf=0)
    unit = np.mean(likelihood.score_unit(y, np.full(len(y), null_score)))
    for block in fit.prior_blocks.items:
        if block.grouping is None:
            continue
        information = by_column[:, block.columns] / fit.dispersion.value
        prior_variance = fit.prior_blocks.scales(block) ** 2
        shrinkage = 1 / (1 + information * prior_variance)
        weights = information * shrinkage
        errors = prior_variance * shrinkage / (2 * unit)
        if ((weights * errors).sum(axis=1) > TOLERABLE_BIAS * weights.sum(axis=1) ** 0.5).any():
            yield block.grouping
