"""The one path from a target's data and priors to its fit, whatever the likelihood."""

from mapreg._inference.fit import Fit, Hyperparameters
from mapreg._inference.mode import Regression, find_mode
from mapreg._priors.beliefs import Beliefs
from mapreg._priors.strength import Strength
from mapreg._selection.dispersion import solve_for_dispersion
from mapreg._selection.evidence import maximise_evidence
from mapreg._typing import Array


def fit_regression(
    regression: Regression, stated: Beliefs, strength: Strength, start: Array | None = None
) -> Fit:
    """Choose what the mode depends on, then find it, from the raw `start` if that is given."""
    given, informed = regression.data.likelihood._dispersion, regression.earlier is not None
    matters = informed or strength.dispersion_matters(stated)
    if strength.needs_evidence(stated) and not informed:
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
