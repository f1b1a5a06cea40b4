"""A model's log-likelihood and its count of parameters, as R's logLik gives them."""

from dataclasses import replace
from typing import Any

import numpy as np

from mapreg._fit.mode import Regression, find_mode
from mapreg._fit.model import Model, fit
from mapreg._likelihoods import Family, Normal
from mapreg._objective.data import Data
from mapreg._posterior.integrated import IntegratedMode
from mapreg._posterior.marginals import Marginals
from mapreg._posterior.training import Training
from mapreg._priors.families import Fixed
from mapreg._priors.strength import Strength
from mapreg._reports.mixed import level_mask
from mapreg._reports.statistics import partial_df, statistics_of
from mapreg._solvers import Settings
from mapreg._typing import Array

MAX_ROUNDS = 100
SETTLED = 1e-7  # a rise of the log-likelihood that is not worth a further round


def log_likelihood_and_df(
    part: Marginals, likelihood: Family, training: Training, y: Array
) -> tuple[float, float]:
    """Any random effects are integrated out. It is NaN if the likelihood has no density."""
    statistics = statistics_of(part, likelihood)
    goodness = part.state.goodness
    value = statistics.get("log_likelihood", np.nan)
    blocks = [part.prior_blocks.items[k] for k in part.prior_blocks.random_effects]
    if not blocks:
        return value, statistics["effective_df"] + goodness["estimated"]
    n_scales = sum(len(block.by_effect) * (len(block.by_effect) + 1) // 2 for block in blocks)
    is_active = ~(level_mask(part) | part.penalty.inactive(part.state.theta))
    df = partial_df(part, np.flatnonzero(is_active)) - part.unidentified.sum()
    if likelihood.quadratic:
        value = _refitted(part, likelihood, training.X, y, training.response.weights)
    elif not likelihood.sum_over_rows:
        value += _over_levels(part)
    elif not part.state.integrated:
        value = np.nan
    elif not np.isnan(value):
        integrated, point, *_ = IntegratedMode.of(part, training.X, training.log_likelihood)
        value = point.value + goodness.get("log_combinations", 0.0)
        value += 0 if integrated.variances else integrated.peak(likelihood)
    return value, float(df + n_scales + goodness["estimated"])


def _over_levels(part: Marginals) -> float:
    """What integrating the levels out adds, by Laplace's approximation."""
    priors, layout = part.prior_blocks, part.layout
    priors = replace(priors, items=[priors.items[k] for k in priors.random_effects], totals={})
    penalty, places = priors.penalty(layout), np.flatnonzero(level_mask(part))
    hessian = part.information.plus(penalty.coupling).restricted(places)
    volume = (
        len(places) * np.log(2 * np.pi)
        - hessian.factor(penalty.precision[places]).log_determinant()
    )
    return float(penalty.value(part.state.theta) + priors.normaliser(layout) + volume / 2)


def _refitted(
    part: Marginals, likelihood: Family, X: Any, y: Array, weights: Array | None
) -> float:
    """The maximum for a linear mixed model, by turns (Goldstein 1986).

    With the fixed part taken from y, the evidence is the likelihood itself, and gives the scales.
    Those give the fixed part, by generalised least squares.
    """
    priors, layout = part.prior_blocks, part.layout
    random = priors.random_effects
    known = [
        block._replace(prior=block.prior._with(scale="evidence") if k in random else Fixed(0))
        for k, block in enumerate(priors.items)
    ]
    noise = None if part.state.goodness["estimated"] else part.state.dispersion**0.5
    likelihood = Normal(noise).weighted_by("precision" if likelihood.precision_weights else "")
    model = Model(
        likelihood,
        False,
        lambda: replace(priors, items=known, totals={}),
        [Strength(1.0)],
        Settings(),
    )
    whole = Regression(
        Data.of(likelihood, X, y, weights, layout.intercept, flat=True), 0, Settings()
    )
    raw, value = part.state.raw[0], -np.inf
    for _ in range(MAX_ROUNDS):
        fixed = np.where(level_mask(part), 0, raw)
        rest = y - fixed[: layout.intercept].sum() - X @ fixed[layout.intercept :]
        (found,) = fit(model, Data.of(likelihood, X, rest, weights, False))
        rise, value = found.log_evidence - value, found.log_evidence  # type: ignore[operator, assignment]
        if rise < SETTLED:
            break
        items = [
            found.prior_blocks.items[k] if k in random else b for k, b in enumerate(priors.items)
        ]
        raw = find_mode(whole, replace(priors, items=items), found.dispersion.value).raw[0]
    return float(value)
