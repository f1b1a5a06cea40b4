"""The one path from a target's data and priors to its fit, whatever the likelihood."""

from dataclasses import replace

import numpy as np

from mapreg._fit.mixed.effects import integrates
from mapreg._fit.mixed.fit import fit_mixed
from mapreg._fit.mode import Regression
from mapreg._fit.parameter import (
    ParameterSearch,
    choose_scales,
    learns_scales,
    mode_under,
    search_range,
)
from mapreg._fit.result import Fit
from mapreg._objective.data import Data
from mapreg._objective.origin import CONSTANT
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._priors.strength import Strength
from mapreg._typing import Array


def fit_regression(
    regression: Regression,
    stated: PriorBlocks,
    strength: Strength,
    start: Array | None = None,
    guess: float | None = None,
) -> Fit:
    """Choose what the mode depends on, then find it.

    The raw coefficients may `start` from a neighbour's, and a family's parameter from its `guess`.
    """
    data = regression.data
    likelihood = data.likelihood
    strength = strength._replace(mean_weight=data.weight / data.count)
    informed = regression.earlier is not None
    needs_dispersion = informed or likelihood.parameter.joint or strength.dispersion_matters(stated)
    by_evidence = likelihood.quadratic and learns_scales(regression, stated, strength)
    unknown = likelihood.parameter.variance is None
    if unknown and not likelihood.is_quasi and integrates(regression, stated):
        chosen = fit_mixed(regression, stated, strength, search_range(data))
    elif unknown and needs_dispersion and not by_evidence:
        chosen = ParameterSearch(regression, stated, strength, start).estimate(guess)
    else:
        chosen = choose_scales(regression, stated, strength)
    return Fit(mode_under(chosen, strength, start), chosen, strength, needs_dispersion)


def with_totals(stated: PriorBlocks, data: Data) -> PriorBlocks:
    """Tell each random walk whether its columns sum to a constant, which the intercept absorbs."""
    log_likelihood = data.log_likelihoods[0]
    totals = dict(stated.totals)  # a smooth is known to be centred
    walks = [k for k, b in enumerate(stated.items) if b.prior._n_flat_directions(len(b.columns))]
    walks = [k for k in walks if k not in totals]
    if not (walks and log_likelihood.origin.intercept):
        return stated
    hessian = log_likelihood.hessian(log_likelihood.at(log_likelihood.start()), log_likelihood.plan)
    layout = log_likelihood.layout
    origin = log_likelihood.origin._replace(level=0.0)
    for number in walks:
        columns = stated.items[number].columns
        if not len(places := layout.places(columns)[: len(columns)]):
            continue
        # In the first score that has the columns, regress their sum on the ones.
        summed = np.zeros(layout.size)
        summed[places] = 1
        intercept = np.zeros(layout.shape)
        intercept[layout.table(summed).any(axis=1), 0] = 1
        ones = origin.from_raw(intercept)
        product = hessian.times(summed)
        mean = ones @ product / (ones @ hessian.times(ones) or np.inf)
        if summed @ product - mean * (ones @ product) <= CONSTANT * (hessian.diagonal @ summed):
            totals[number] = float(origin.shift[columns].sum() + mean)
    return replace(stated, totals=totals)
