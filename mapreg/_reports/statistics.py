"""The header of a summary: how well the model fits, and what that costs."""

import numpy as np

from mapreg._fit.degrees_of_freedom import exact_df
from mapreg._likelihoods import Family, Gamma, Normal, Tweedie
from mapreg._posterior.marginals import Marginals
from mapreg._typing import Array


def spent_df(part: Marginals) -> float:
    """The trace of the hat matrix, over the coefficients that are active at the mode."""
    goodness = part.state.goodness
    if "effective_df" in goodness:
        return float(goodness["effective_df"])
    penalty = part.penalty.times(part.state.dispersion)
    theta = part.state.theta
    active = np.flatnonzero(~penalty.inactive(theta))
    ridge, coupling = penalty.whole_hessian(theta)
    if not (ridge[active].any() or coupling):
        return float(len(active) - part.unidentified.sum())
    hessian = part.information if len(active) == len(theta) else part.information.restricted(active)
    spent = exact_df(hessian, ridge[active], coupling and coupling.restricted(active))
    return float(spent - part.unidentified.sum())


def partial_df(part: Marginals, places: Array) -> float:
    """These coefficients' number, less the trace of their priors' precision times covariance."""
    places = places[~part.fixed[places]]
    covariance, precision = part.anchored.covariance, part.penalty.precision[places]
    shrinkage = precision @ covariance.widths[places] ** 2 if precision.any() else 0.0
    if coupling := part.penalty.coupling:
        rows = np.flatnonzero(abs(coupling.rows[:, places]).sum(axis=1))
        shrinkage += coupling.weights[rows] @ covariance.widths_of(coupling.rows[rows]) ** 2
    return max(float(len(places) - shrinkage), 0.0)


def statistics_of(part: Marginals, likelihood: Family) -> dict[str, float]:
    """The statistics that are defined. A model saved in format 1 or 2 has only `effective_df`."""
    if not (goodness := part.state.goodness):
        return {"effective_df": spent_df(part)}
    dispersion = part.state.dispersion
    spent = spent_df(part)
    count = goodness["n_rows"]
    value = goodness["log_likelihood"]
    deviance = goodness.get("deviance", np.nan)
    null = goodness.get("null_deviance", np.nan)
    if goodness["estimated"] and _is_in_rs_glm(likelihood) and deviance > 0:
        value += _gain(likelihood, count, deviance, dispersion)
    if averaged := "averaged_rows" in goodness:  # the weights are trials or exposures, not copies
        count = goodness["averaged_rows"]
        value += goodness["log_combinations"]
    quasi = dispersion != 1 or (goodness["estimated"] and not likelihood.parameter.joint)
    if likelihood.support == "counts" and (averaged or quasi):
        value = np.nan  # neither rates nor a quasi-likelihood have a density of counts
    found = {
        "n_rows": int(count) if count.is_integer() else count,
        "effective_df": spent,
        "log_likelihood": value,
        "deviance": deviance,
        "deviance_explained": 1 - deviance / null if null > 0 else np.nan,
        "dispersion": dispersion
        if likelihood.parameter.name in ("scale", "dispersion")
        else np.nan,
        "aic": 2 * (spent + goodness["estimated"] - value),
    }
    return {name: number for name, number in found.items() if not np.isnan(number)}


def _is_in_rs_glm(likelihood: Family) -> bool:
    """Whether it is normal, gamma or inverse Gaussian, whose dispersion `_gain` can change."""
    if type(likelihood) is Tweedie:
        return likelihood.power in (0, 2, 3)
    return type(likelihood) in (Normal, Gamma)


def _gain(likelihood: Family, count: float, deviance: float, dispersion: float) -> float:
    """What the log-likelihood gains at a dispersion of deviance / count, where R takes it."""
    perfect = np.full(1, float(likelihood.link == "identity"))  # the score whose mean is 1
    before, after = (
        count * likelihood.with_variance(phi).log_density(np.ones(1), perfect)[0]
        - deviance / (2 * phi)
        for phi in (dispersion, deviance / count)
    )
    return float(after - before)
