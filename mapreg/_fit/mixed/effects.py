"""From a model's data and priors to its integrated likelihood."""

import numpy as np

from mapreg._fit.mode import Regression
from mapreg._objective.blocks import Blocks, BlocksLogLikelihood
from mapreg._objective.data import Data
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.mixed.integrated import ByLaplace, ByQuadrature, Integrated
from mapreg._objective.mixed.panel import Design, Effect, GroupedRows, Panel
from mapreg._planner.costs import MAX_FIXED, MAX_MATRIX_SIDE, require_memory
from mapreg._priors.prior_blocks import PriorBlocks

FEWER_LEVELS = "Use fewer grouping columns or levels."


def integrates(regression: Regression, stated: PriorBlocks) -> bool:
    """Whether the fit has random effects to integrate out, and can. Else it is the joint mode."""
    log_likelihood = regression.log_likelihood
    if not (stated.random_effects and regression.revisits) or log_likelihood.quadratic:
        return False
    return not obstacle(log_likelihood, stated) and log_likelihood.null.exists


def obstacle(log_likelihood: LogLikelihood, stated: PriorBlocks) -> str | None:
    """Why these random effects cannot be integrated out, if they cannot."""
    layout = log_likelihood.layout
    n_levels = sum(len(layout.places(stated.items[k].columns)) for k in stated.random_effects)
    if not n_levels:
        return "no predictor has their columns"
    if not log_likelihood.likelihood.sum_over_rows:
        return "the log-likelihood is not a sum over rows"
    if layout.size - n_levels > MAX_FIXED:
        return (
            f"that is limited to {MAX_FIXED:,} other coefficients, and this model has "
            f"{layout.size - n_levels:,}. Make any other large category a random effect too"
        )
    return None


def integrated_likelihood(
    data: Data, priors: PriorBlocks, variances: tuple[float, float] | None = None
) -> tuple[Integrated, list[int]]:
    """It, and the places of its effects among the `priors`, whose scales are filled in."""
    (joint,) = data.log_likelihoods
    layout = joint.layout
    at_one = priors.with_scales(dict.fromkeys(priors.random_effects, 1.0))
    present = layout.table(np.ones(layout.size))
    effects = {}
    for k in priors.random_effects:
        block = at_one.items[k]
        scores = np.flatnonzero(present[:, block.columns + layout.intercept].all(axis=1))
        mean = np.broadcast_to(block.values("mean"), block.columns.shape)
        effects[k] = Effect(block.columns, mean, at_one.scales(block), scores)
    members = sorted((k for k in effects if effects[k].size), key=lambda k: -effects[k].size)
    ordered = [effects[k] for k in members]
    _require_few_levels(sum(effect.size for effect in ordered[1:]))
    levels = np.concatenate([effect.columns for effect in ordered])
    fixed = np.delete(np.arange(layout.n_features), levels)
    design = Design(joint.likelihood, ordered, fixed, joint.origin.shift[fixed])
    source: list[GroupedRows] | Blocks
    if data.rows is None:
        assert isinstance(joint, BlocksLogLikelihood)
        source = joint.blocks
    else:
        source = [design.rows(data.rows.X, data.rows.y[:, 0], data.rows.weights)]
    panel = Panel(design, len(ordered[0].columns), source)
    unidentified = LogPosterior(joint, at_one.penalty(layout)).unidentified
    kind = ByQuadrature if len(design.terms) == 1 else ByLaplace
    return kind(joint, panel, variances, unidentified), members


def _require_few_levels(n_dense: int) -> None:
    if n_dense > MAX_MATRIX_SIDE:
        raise ValueError(
            f"A mixed model is limited to {MAX_MATRIX_SIDE:,} random coefficients beside those of "
            f"its largest grouping column. This one has {n_dense:,}. {FEWER_LEVELS}"
        )
    require_memory("A mixed model", n_dense, FEWER_LEVELS)
