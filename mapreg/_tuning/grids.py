"""The range of strengths that an automatic grid covers."""

from dataclasses import replace

import numpy as np

from mapreg._fit.evidence_surface import centred_diagonal
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._priors.penalty import Penalty
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._solvers import Settings, maximise
from mapreg._typing import Array


def useful_factors(
    log_likelihood: LogLikelihood,
    unit: Penalty,
    stated: PriorBlocks,
    weight: float,
    depth: float | None,
    reach: float,
) -> Array:
    """The greatest and least factors on the tuned part of `unit` that are worth trying.

    An L1 weight's greatest zeroes every coefficient, and its least is `depth` times that (Friedman,
    Hastie and Tibshirani 2010). A smooth prior's least is `reach` times the curvature of the column
    that has least.
    """
    layout = log_likelihood.layout
    tuned = stated.tuned_mask(layout)
    tuned_beliefs = [block for block in stated.items if block.tuned]
    point = log_likelihood.at(unit.clip(log_likelihood.start() + unit.mean))
    diagonal = centred_diagonal(log_likelihood, log_likelihood.hessian(point, log_likelihood.plan))
    ends = []
    labels, weights = unit.groups or (np.zeros(len(tuned), dtype=int), np.zeros(1))
    l1 = unit.l1 + weights[labels]
    if (sparse := tuned & (l1 > 0)).any():
        if len(tuned_beliefs) < len(stated.items) or not log_likelihood.likelihood.self_concordant:
            bounds = np.where(tuned, point.theta, [unit.lower, unit.upper])
            others = LogPosterior(log_likelihood, replace(unit, lower=bounds[0], upper=bounds[1]))
            point = maximise(others, point.theta, Settings()).point
        slopes = replace(unit, l1=0 * l1, groups=None).subgradient(point.theta, point.gradient)
        pulls = np.where(labels > 0, np.sqrt(np.bincount(labels, slopes**2))[labels], abs(slopes))
        top = float((pulls[sparse] / l1[sparse]).max())
        wide = weight < np.count_nonzero(sparse) / layout.n_scores
        ends += [top, top * (depth or (1e-2 if wide else 1e-4))]
        if not (depth or wide):  # so that a column in small units gets its turn
            most = np.sqrt(2 * log_likelihood.null.loss * diagonal[sparse]) / l1[sparse]
            ends.append(1e-3 * most.min(where=most > 1e-12 * most.max(), initial=top))
    curvature = unit.hessian_bound(unit.mean)
    if (smooth := tuned & ~sparse & (curvature > 0)).any():
        ratios = diagonal[smooth] / curvature[smooth]
        slack = max([1, *(b.prior._condition_number(len(b.columns)) for b in tuned_beliefs)])
        seen = ratios[ratios > 1e-24 * ratios.max()]
        ends += [100 * slack * seen.sum(), reach * seen.min()] if len(seen) else []
    ends = [end for end in ends if end > 0] or [1.0, 1e-2]
    return np.array([max(ends), min(ends)])
