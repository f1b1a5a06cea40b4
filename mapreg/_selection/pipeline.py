"""The one path from a target's data and priors to its fit, whatever the likelihood."""

from mapreg._inference.fit import Fit, Hyperparameters
from mapreg._inference.mode import Regression, find_mode
from mapreg._priors.beliefs import Beliefs
from mapreg._priors.strength import Strength
from mapreg._selection.dispersion import solve_for_dispersion
from mapreg._selection.evidence import maximise_evidence
from mapreg._selection.parameter import estimate_parameter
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
