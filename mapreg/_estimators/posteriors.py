"""The attributes that tell of a fit's prior and posterior."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from mapreg._estimators.attributes import Attributes, by_target
from mapreg._estimators.random_effects import random_attributes
from mapreg._estimators.setup import Setup
from mapreg._fit.result import Fit
from mapreg._objective.data import Data
from mapreg._planner.costs import MAX_MATRIX_SIDE
from mapreg._posterior.public import Posterior
from mapreg._posterior.state import PosteriorState, state_of
from mapreg._posterior.unseen import new_level
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._streams.diagonal import require_given_gaussians, require_plain_scores
from mapreg._typing import Array

AUTO_LIMIT = 1000  # coefficients; their curvature takes 8 MB
NOT_STORED = (
    "This model has no posterior_, and so no intervals: store_posterior='auto' keeps it for up to "
    f"{AUTO_LIMIT:,} coefficients, and False never does. Fit again with store_posterior=True, "
    f"which is limited to {MAX_MATRIX_SIDE:,} coefficients, or 5,000 under a joint prior. Unless "
    "there are three classes or more, or X is sparse, the largest category's levels do not count."
)


def keeps_posterior(setup: Setup, n_targets: int, data: Data | None = None) -> bool:
    """Whether a fit of this size stores its whole posterior. It refuses one that cannot.

    Until the `data` is known, it takes the largest category's levels to be eliminated.
    """
    choice = setup.spec.store_posterior
    if choice == "diagonal":
        require_plain_scores(setup.likelihood)
        require_given_gaussians(setup.stated(), setup.spec.strengths(n_targets))
        return False
    columns = setup.columns
    layout = setup.likelihood.layout(setup.spec.intercept, columns.width)
    sizes = Counter[int]()  # by grouping, since all of a level's effects are eliminated together
    for j, levels in columns.levels.items():
        is_random = columns.definition(j).role == "random"
        sizes[-1 - columns.grouping(j) if is_random else j] += len(levels)
    by_levels = layout.is_glm and (data is None or data.log_likelihoods[0].size.by_levels)
    n_coefficients = n_targets * (layout.n_slopes - by_levels * max(sizes.values(), default=0))
    if choice == "auto":
        if by_levels and sizes:  # the other categories' block is stored sparsely too
            numbers = columns.width - sizes.total()
            return n_targets * numbers <= AUTO_LIMIT and n_coefficients < MAX_MATRIX_SIDE
        return n_coefficients <= AUTO_LIMIT
    if choice and n_coefficients > MAX_MATRIX_SIDE:
        raise ValueError(
            f"store_posterior=True is limited to {MAX_MATRIX_SIDE:,} coefficients, and "
            f"this model has {n_coefficients:,}: their covariance would take "
            f"{8e-9 * n_coefficients**2:,.1f} GB. Use store_posterior='auto', or fewer columns."
        )
    return bool(choice)


def posterior_attributes(setup: Setup, fits: list[Fit], stated: PriorBlocks) -> Attributes:
    """The log-densities, the prior as it was applied, and the posterior if that is kept."""
    histories = [fit.history for fit in fits]
    steps = np.arange(max(map(len, histories)))
    history = np.sum([values.take(steps, mode="clip") for values in histories], axis=0)
    priors = [fit.prior_blocks.stated() for fit in fits]
    leaders = leading_priors(fits, stated)
    found = {
        "history_": history,
        "log_posterior_": float(history[-1]),
        "log_likelihood_": sum(fit.log_likelihood for fit in fits),
        "prior_": priors if len(fits) > 1 else priors[0],
        "prior_scale_": by_target([np.nan if prior is None else prior.scale for prior in leaders]),
    }
    if fits[0].chosen.log_evidence is not None and not np.isnan(fits[0].chosen.log_evidence):
        found["log_evidence_"] = sum(fit.log_evidence or 0.0 for fit in fits)
    if isinstance(setup.spec.prior, Posterior):
        found["prior_"] = setup.spec.prior
    unseen = new_level_priors(setup, [fit.prior_blocks for fit in fits])
    if setup.columns.levels:
        found["_unseen_"] = unseen
        found |= random_attributes([fit.prior_blocks for fit in fits], setup.columns)
    if keeps_posterior(setup, len(fits), fits[0].mode.regression.data):
        states = [state_of(fit, setup.outcome.classes is not None) for fit in fits]
        found["posterior_"] = labelled_posterior(setup, states, unseen)
    return found


def leading_priors(fits: list[Fit], stated: PriorBlocks) -> list[Any]:
    """For each target, the prior whose scale stands for all, if there is one."""
    return [
        None if fit.mode.regression.earlier else fit.prior_blocks.leader(stated) for fit in fits
    ]


def new_level_priors(setup: Setup, prior_blocks: list[PriorBlocks]) -> dict[int, Array]:
    """By each category whose prior covers a new level, its mean and variance for each target."""
    columns = setup.columns
    prior = setup.spec.prior
    if isinstance(prior, Posterior):
        names = {j: columns.name(j) for j in columns.levels}
        return {j: prior._unseen[name] for j, name in names.items() if name in prior._unseen}
    found = {j: [new_level(applied, j) for applied in prior_blocks] for j in columns.levels}
    return {j: np.array(moments) for j, moments in found.items() if None not in moments}


def labelled_posterior(
    setup: Setup, states: list[PosteriorState], unseen: dict[int, Array]
) -> Posterior:
    columns = setup.columns
    if setup.weights_need_type:
        states = [replace(state, weights_need_type=True) for state in states]
    posterior = Posterior(states, columns.known_names, setup.outcome.classes)
    if columns.levels:
        posterior._levels = {columns.name(j): levels for j, levels in columns.levels.items()}
        posterior._unseen = {columns.name(j): moments for j, moments in unseen.items()}
    if smooths := columns.with_role("smooth"):
        posterior._knots = {t.name: [*t.span, *t.centre] for t in map(columns.definition, smooths)}
    if setup.target_labels:
        posterior._targets = setup.target_labels
    return posterior
