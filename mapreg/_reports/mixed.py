"""What a summary says of a mixed model: its random terms, its priors and its parameter."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mapreg._likelihoods import Family
from mapreg._linalg.factors import reciprocal
from mapreg._objective.mixed.quadrature import MOST_DIMENSIONS
from mapreg._posterior.marginals import Marginals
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
        terms = [columns.definition(j) for j in columns.inputs[block.by_effect[:, 0]]]
        yield {
            "group": prefix + terms[0].group,
            "effects": [term.effect for term in terms],
            "covariance": part.prior_blocks.level_covariance(block),
            "n_levels": block.by_effect.shape[1],
            "rows": rows_of(part, block.columns, weights),
        }


def rows_of(part: Marginals, coefficients: Array, weights: Any) -> Array:
    """The rows of a table that show these coefficients; none if `weights` is None."""
    places = part.layout.places(coefficients)
    return np.flatnonzero([] if weights is None else abs(weights[:, places]).sum(axis=1))


def rough_integrals(part: Marginals, columns: Columns, likelihood: Family) -> Iterator[str]:
    """Where Laplace's approximation took the place of quadrature, and the levels say little."""
    blocks = [part.prior_blocks.items[k] for k in part.prior_blocks.random_effects]
    n_terms = sum(len(part.layout.places(block.by_effect[:, 0])) for block in blocks)
    is_exact = len({block.grouping for block in blocks}) == 1 and n_terms <= MOST_DIMENSIONS
    is_exact &= n_terms == sum(len(block.by_effect) for block in blocks)
    has_units = likelihood.self_concordant or likelihood.support in ("counts", "shares")
    if is_exact or not (part.state.integrated and has_units):
        return
    precision = part.penalty.precision.copy()
    for block in blocks:  # of each effect on its own, which is exact for a lone intercept
        variances = part.prior_blocks.level_covariance(block).diagonal()
        for effect, variance in zip(block.by_effect, variances, strict=True):
            precision[part.layout.places(effect)] = 1 / variance
    variances = reciprocal(part.information.diagonal / part.state.dispersion + precision)
    places = {block.grouping: part.layout.places(block.by_effect[0]) for block in blocks[::-1]}
    rough = [j for j, at in places.items() if np.mean((variances**2 * precision)[at]) > ROUGH]
    if names := [columns.definition(j).group for j in rough[::-1] if j is not None]:
        yield (
            f"The rows say little of each level of {listing(names)}, and with several random "
            "effects or classes the fit uses Laplace's approximation, as lme4 does. Its scale may "
            "be off by a quarter or more, and the coefficients by a standard error. One grouping "
            f"column with up to {MOST_DIMENSIONS} effects, and two classes or a numeric y, is "
            "integrated exactly."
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
    if free := likelihood.free_parameter:
        found[free] = float(getattr(likelihood, free))
    if name and part.state.parameter is not None:
        found[name] = float(getattr(likelihood.with_variance(part.state.parameter), name))
    return found
