"""The one path from a target's data and priors to its fit, whatever the likelihood."""

from dataclasses import replace

import numpy as np

from mapreg._fit.dispersion import solve_for_dispersion
from mapreg._fit.evidence import maximise_evidence
from mapreg._fit.mode import Regression, find_mode
from mapreg._fit.parameter import estimate_parameter
from mapreg._fit.result import Fit, Hyperparameters
from mapreg._objective.data import Data
from mapreg._objective.log_likelihood import CONSTANT
from mapreg._priors.beliefs import Beliefs
from mapreg._priors.joint import RandomWalk
from mapreg._priors.strength import Strength
from mapreg._typing import Array


def fit_regression(
    regression: Regression,
    stated: Beliefs,
    strength: Strength,
    start: Array | None = None,
    guess: float | None = None,
) -> Fit:
    """Choose what the mode depends on, then find it.

    The raw coefficients may `start` from a neighbour's, and a family's parameter from its `guess`.
    """
    likelihood, informed = regression.data.likelihood, regression.earlier is not None
    given, searches = likelihood._dispersion, strength.needs_evidence(stated) and not informed
    strength = strength._replace(precision=regression.data.weight / regression.data.count)
    matters = informed or likelihood._joint or strength.dispersion_matters(stated)
    if likelihood._estimate is None and matters and not likelihood._quadratic:

        def fit_given(filled: Regression, near: Array | None) -> Fit:
            return fit_regression(filled, stated, strength, near)

        return estimate_parameter(fit_given, regression, start, guess, searches)
    if searches:
        chosen = maximise_evidence(regression, stated, strength)
    elif given is None and matters:
        chosen = solve_for_dispersion(regression, stated, strength, start)
    else:
        chosen = Hyperparameters(regression, stated, given or 1.0)
    beliefs = strength.applied(chosen.beliefs, chosen.dispersion, regression.data.weight)
    if chosen.start is not None and regression.settings.newton:
        start = chosen.start
    mode = find_mode(chosen.regression, beliefs, chosen.dispersion, start)
    return Fit(mode, chosen, strength, matters)


def with_totals(stated: Beliefs, data: Data) -> Beliefs:
    """Tell each random walk whether its columns sum to a constant, which the intercept absorbs."""
    own, totals = data.log_likelihoods[0], {}
    walks = [k for k, belief in enumerate(stated.items) if isinstance(belief.prior, RandomWalk)]
    if not (walks and own.origin.intercept):
        return stated
    hessian = own.hessian(own.at(own.start()), own.plan)
    for number in walks:
        columns, ones = stated.items[number].columns, np.zeros(own.shape).ravel()
        ones[1 + columns] = 1
        product = hessian.times(ones)
        mean = product[0] / hessian.diagonal[0]
        if len(columns) and product @ ones - mean * product[0] <= CONSTANT * (
            hessian.diagonal @ ones
        ):
            totals[number] = float(own.origin.shift[columns].sum() + mean)
    return replace(stated, totals=totals)
