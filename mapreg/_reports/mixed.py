"""What a summary says of a mixed model: its random terms, its priors and its parameter."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mapreg._likelihoods import Family
from mapreg._linalg.factors import reciprocal
from mapreg._posterior.marginals import Marginals
from mapreg._posterior.unseen import level_variance
from mapreg._priors.base import Prior
from mapreg._terms.columns import Columns, listing
from mapreg._typing import Array

CONDITIONAL = "log_likelihood", "aic"  # on the levels, so they cannot compare mixed models
# A level's conditional variance times the prior's share in it. Below this, on simulated binary and
# count panels, Laplace's approximation was seldom 0.3 standard errors off.
ROUGH = 1 / 3


def level_mask(part: Marginals) -> Array:
    """Which coefficients are the levels of random effects."""
    mask = np.zeros(part.layout.size, dtype=bool)
    for k in part.prior_blocks.random_effects:
        mask[part.layout.places(part.prior_blocks.items[k].columns)] = True
    return mask


def random_terms(
    part: Marginals, columns: Columns, prefix: str, weights: Any
) -> Iterator[dict[str, Any]]:
    """One target's `Summary.random_terms`. `weights` give the rows; None if they are contrasts."""
    for block in part.prior_blocks.items:
        if block.grouping is None:
            continue
        places = part.layout.places(block.columns)
        rows = np.zeros(0) if weights is None else abs(weights[:, places]).sum(axis=1)
        yield {
            "group": prefix + columns.name(block.grouping),
            "effects": ["intercept"],
            "covariance": np.array([[level_variance(part.prior_blocks, block)]]),
            "n_levels": len(block.columns),
            "rows": np.flatnonzero(rows),
        }


def rough_integrals(part: Marginals, columns: Columns, likelihood: Family) -> Iterator[str]:
    """Where Laplace's approximation took the place of quadrature, and the levels say little."""
    blocks = [part.prior_blocks.items[k] for k in part.prior_blocks.random_effects]
    n_terms = np.count_nonzero(level_mask(part)) / max(sum(len(b.columns) for b in blocks), 1)
    if not (part.state.integrated and likelihood.self_concordant and len(blocks) * n_terms > 1):
        return
    precision = part.penalty.precision
    variances = reciprocal(part.information.diagonal / part.state.dispersion + precision)
    places = {block.grouping: part.layout.places(block.columns) for block in blocks}
    rough = [j for j, at in places.items() if np.mean((variances**2 * precision)[at]) > ROUGH]
    if names := [columns.name(j) for j in rough if j is not None]:
        yield (
            f"The rows say little of each level of {listing(names)}, and with several random "
            "effects or classes the fit uses Laplace's approximation, as lme4 does. Its scale may "
            "be off by a quarter or more, and the coefficients by a standard error. One grouping "
            "column, with two classes or a numeric y, is integrated exactly."
        )


def prior_names(part: Marginals, columns: Columns, prefix: str) -> Iterator[str]:
    """Each prior as it was applied, with what it covers."""
    covered: dict[str, list[str]] = {}
    for block in part.prior_blocks.items:
        if not len(block.columns):
            continue
        inputs = np.unique(columns.inputs[block.columns])
        by_level = block.known or len(block.columns) == 1
        names = columns.coef_names[block.columns] if by_level else map(columns.name, inputs)
        covered.setdefault(_described(block.prior), []).extend(prefix + name for name in names)
    return (f"{prior} on {listing(names)}" for prior, names in covered.items())


def _described(prior: Prior) -> str:
    """Its class, and in brief the arguments that are set."""
    arguments = []
    for name, value in prior.get_params(deep=False).items():
        if np.ndim(value):
            arguments.append(f"{name}=[...]")
        elif not (value is None or value is False or (name == "mean" and value == 0)):
            arguments.append(
                f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
            )
    return f"{type(prior).__name__}({', '.join(arguments)})"


def mixed_statistics(
    statistics: dict[str, float], part: Marginals, likelihood: Family
) -> dict[str, float]:
    """Without the conditional ones, and with the likelihood's parameter under its own name."""
    found = {name: value for name, value in statistics.items() if name not in CONDITIONAL}
    name, _, _, joint = likelihood.parameter
    if joint:  # it is no dispersion
        found.pop("dispersion", None)
    if name and part.state.parameter is not None:
        found[name] = float(getattr(likelihood.with_variance(part.state.parameter), name))
    return found
