"""The header of a summary: how well the model fits, and what that costs."""

import numpy as np

from mapreg._fit.degrees_of_freedom import exact_df
from mapreg._likelihoods import Family, Gamma, Normal, Tweedie
from mapreg._posterior.marginals import Marginals


def spent_df(part: Marginals) -> float:
    """The trace of the hat matrix, over the coefficients that are active at the mode."""
    goodness = part.state.goodness
    if "effective_df" in goodness:
        return float(goodness["effective_df"])
    penalty, theta = part.penalty.times(part.state.dispersion), part.state.theta
    active = np.flatnonzero(~penalty.inactive(theta))
    ridge, coupling = penalty.whole_hessian(theta)
    if not (ridge[active].any() or coupling):
        return float(len(active) - part.unanchored.sum())
    hessian = part.information if len(active) == len(theta) else part.information.restricted(active)
    spent = exact_df(hessian, ridge[active], coupling and coupling.restricted(active))
    return float(spent - part.unanchored.sum())


def statistics_of(part: Marginals, likelihood: Family) -> dict[str, float]:
    """Those that exist. A model saved in format 1 or 2 has only `effective_df`."""
    goodness, dispersion = part.state.goodness, part.state.dispersion
    if not goodness:
        return {"effective_df": spent_df(part)}
    count, spent, value = goodness["n_rows"], spent_df(part), goodness["log_likelihood"]
    deviance, null = goodness.get("deviance", np.nan), goodness.get("null_deviance", np.nan)
    if goodness["estimated"] and _is_in_rs_glm(likelihood) and deviance > 0:
        value += _gain(likelihood, count, deviance, dispersion)
    if "averaged_rows" in goodness:  # the weights are trials or exposures, and not copies
        count, value = goodness["averaged_rows"], value + goodness["log_combinations"]
        value = (
            np.nan if likelihood.support == "counts" else value
        )  # that of rates is not that of counts
    if likelihood.support == "counts" and (
        dispersion != 1 or (goodness["estimated"] and not likelihood.parameter.joint)
    ):
        value = np.nan  # a quasi-likelihood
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
    return {name: own for name, own in found.items() if not np.isnan(own)}


def _is_in_rs_glm(likelihood: Family) -> bool:
    """Whether it is normal, gamma or inverse Gaussian, whose dispersion `_gain` can change."""
    if type(likelihood) is Tweedie:
        return likelihood.power in (0, 2, 3)
    return type(likelihood) in (Normal, Gamma)


def _gain(likelihood: Family, count: float, deviance: float, dispersion: float) -> float:
    """What the log-likelihood gains at a dispersion of deviance / count, where R takes it."""
    one, perfect = np.ones(1), np.full(1, float(likelihood.link == "identity"))
    before, after = (
        count * likelihood.with_variance(own).log_density(one, perfect)[0] - deviance / (2 * own)
        for own in (dispersion, deviance / count)
    )
    return float(after - before)
