"""From a model's data and priors to its integrated likelihood."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from operator import add
from typing import Any

import numpy as np

from mapreg._fit.covariances import warn_if_collinear
from mapreg._fit.mode import Regression
from mapreg._linalg.level_basis import LevelBasis, lower_root
from mapreg._objective.blocks import Blocks, BlocksLogLikelihood
from mapreg._objective.data import Data
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.mixed.integrated import ByLaplace, ByQuadrature, Integrated
from mapreg._objective.mixed.panel import Design, Effect, GroupedRows, Panel
from mapreg._objective.mixed.quadrature import MOST_DIMENSIONS
from mapreg._planner.costs import MAX_FIXED, MAX_MATRIX_SIDE, require_memory
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._typing import Array

ENTRIES = 2**24  # of the rows' Hessians that are held at once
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
    """It, and the place among the `priors` of each of its bases. Their scales are filled in."""
    (joint,) = data.log_likelihoods
    layout = joint.layout
    at_one = priors.with_scales(dict.fromkeys(priors.random_effects, 1.0))
    present = layout.mask
    alike = defaultdict(list)  # priors whose effects have the same levels and the same scores
    for k in priors.random_effects:
        block = at_one.items[k]
        scores = np.flatnonzero(present[:, block.columns + layout.intercept].all(axis=1))
        if len(scores):
            levels = block.kept[: block.by_effect.shape[1]]
            alike[block.grouping, levels.tobytes(), tuple(scores.tolist())].append(k)
    effects = [(_effect(data, at_one, blocks, key[2]), blocks) for key, blocks in alike.items()]
    effects.sort(key=lambda pair: -pair[0].size)
    ordered = [effect for effect, _ in effects]
    members = [k for _, blocks in effects for k in blocks]
    _require_few_levels(sum(effect.size for effect in ordered[1:]))
    levels = np.concatenate([effect.columns.ravel() for effect in ordered])
    fixed = np.delete(np.arange(layout.n_features), levels)
    design = Design(joint.likelihood, ordered, fixed, joint.origin.shift[fixed])
    source: list[GroupedRows] | Blocks
    if data.rows is None:
        assert isinstance(joint, BlocksLogLikelihood)
        source = joint.blocks
    else:
        source = [design.rows(data.rows.X, data.rows.y[:, 0], data.rows.weights)]
    panel = Panel(design, ordered[0].columns.shape[1], source)
    unidentified = LogPosterior(joint, at_one.penalty(layout)).unidentified
    if len(ordered) == len(ordered[0].scores) == 1 and ordered[0].width <= MOST_DIMENSIONS:
        return ByQuadrature(joint, panel, variances, unidentified), members
    n_scores = layout.n_scores + len(design.is_diagonal)
    return ByLaplace(joint, panel.in_runs(ENTRIES // n_scores**2), variances, unidentified), members


def _effect(data: Data, at_one: PriorBlocks, members: list[int], scores: Sequence[int]) -> Effect:
    """One grouping's effects, in bases that give what they multiply a mean square of one."""
    blocks = [at_one.items[k] for k in members]
    columns = np.vstack([block.by_effect for block in blocks])
    means = [np.broadcast_to(block.values("mean"), block.columns.shape) for block in blocks]
    mean = np.concatenate(means).reshape(columns.shape)
    unit = np.concatenate([at_one.scales(block) for block in blocks]).reshape(columns.shape)
    effect = Effect(columns, mean, unit, np.array(scores), [])
    if data.rows is None:
        (joint,) = data.log_likelihoods
        assert isinstance(joint, BlocksLogLikelihood)
        sums = joint.blocks.reduce(partial(_products, effect), add)
    else:
        sums = _products(effect, data.rows.X, data.rows.y, data.rows.weights)
    edges = np.cumsum([0, *(len(block.by_effect) for block in blocks)])
    for block, (start, stop) in zip(blocks, pairwise(edges), strict=True):
        effect.bases.append(LevelBasis.of(sums[start:stop, start:stop] / sums[-1, -1]))
        warn_if_collinear(effect.bases[-1], block)
    return effect


def _products(effect: Effect, X: Any, y: Array, weights: Array | None) -> Array:
    """The weighted sums of products of what the effects multiply, and last of a column of ones."""
    units = np.zeros((len(effect.columns), X.shape[1]))
    np.put_along_axis(units, effect.columns, effect.unit, axis=1)
    values = np.array([*(X @ unit for unit in units), np.ones(len(y))])
    return np.asarray(values @ (values if weights is None else values * weights).T)


def scales_under(integrated: Integrated, priors: PriorBlocks, members: list[int]) -> Array:
    """The scales of the integrated likelihood that stand for these `priors`."""
    bases = [basis for effect in integrated.panel.design.effects for basis in effect.bases]
    found = []
    for k, basis in zip(members, bases, strict=True):
        prior = priors.items[k].prior
        root = prior._level_root()
        root = np.full((1, 1), prior.scale) if root is None else root
        found.append(lower_root(np.linalg.solve(basis.whitening, root))[np.tril_indices(len(root))])
    return np.concatenate(found)


def _require_few_levels(n_dense: int) -> None:
    if n_dense > MAX_MATRIX_SIDE:
        raise ValueError(
            f"A mixed model is limited to {MAX_MATRIX_SIDE:,} random coefficients beside those of "
            f"its largest grouping column. This one has {n_dense:,}. {FEWER_LEVELS}"
        )
    require_memory("A mixed model", n_dense, FEWER_LEVELS)
