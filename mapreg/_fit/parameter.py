"""A family's dispersion, shape or scale: the value that agrees with the fit which it produces.

A dispersion is Pearson's statistic over the residual degrees of freedom. A shape or a scale
maximises the likelihood at the mode. Either is a ratio of two sums over the rows.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mapreg._fit.dispersion import FEW_ROWS, consistent_variance
from mapreg._fit.mode import Regression
from mapreg._fit.result import Fit
from mapreg._objective.data import Data
from mapreg._solvers import Settings, Status
from mapreg._typing import Array


def search_range(data: Data) -> tuple[float, float]:
    """Where the search starts, and its floor."""
    first, floor = data.likelihood._search_range(*data.log_likelihoods[0].tally, data.count)
    if data.sums is not None and data.sums.numerator > 0:  # a small chunk says little
        first = data.sums.numerator / (data.sums.denominator or data.count)
    return max(first, floor), floor


def estimate_parameter(
    fit_given: Callable[[Regression, Array | None], Fit],
    regression: Regression,
    start: Array | None,
    guess: float | None,
    searches: bool,
) -> Fit:
    """`fit_given` fits from a start, under a likelihood whose parameter is filled in.

    If it `searches` for the priors' scales too, they follow the parameter.
    """
    data, settings, earlier = regression.data, regression.settings, regression.earlier
    likelihood, (first, floor), found = data.likelihood, search_range(data), None

    def fit_at(estimate: float, own: Settings) -> Fit:
        warm = found is not None and own.newton and found.status is not Status.UNBOUNDED
        filled = regression._replace(data=data.under(likelihood._filled(estimate)), settings=own)
        return fit_given(filled, found.mode.raw if found and warm else start)

    def sums_at(estimate: float) -> tuple[float, float]:
        nonlocal found
        found = fit_at(estimate, settings if settings.newton else Settings())
        numerator, denominator = found.mode.estimating_sums
        if likelihood._joint:
            return numerator / denominator if denominator > 0 else 0.0, 1.0
        return numerator, found.mode.residual_df()

    if earlier is not None and data.count < FEW_ROWS:
        fit = fit_at(earlier.estimate, settings)
        return replace(fit, chosen=fit.chosen._replace(df=earlier.df, estimated=True))
    # A search, or a fit that is not polished, leaves too much noise for the finer tolerance.
    tol = 1e-8 if regression.log_likelihood.plan.polish and not searches else 1e-5
    estimate, known = consistent_variance(sums_at, max(guess or first, floor), floor, tol)
    assert found is not None
    df = np.inf if likelihood._joint else found.mode.residual_df()
    (values, mass), vanished = regression.log_likelihood.tally, estimate < 2 * floor
    # Where zeros, spare columns or heavy tails let rows be fitted exactly, nothing is left to tell.
    exact = likelihood._redescending or data.wide or mass[values == 0].any()
    collapsed = vanished and exact and likelihood._dispersion is None
    if vanished and likelihood._joint and not collapsed:
        found = fit_at(0.0, settings)
    elif not settings.newton:
        found = fit_at(estimate, settings)
    status = Status.COLLAPSED if collapsed else found.chosen.status
    known |= likelihood._joint
    chosen = found.chosen._replace(known=known, df=df, status=status, estimated=True)
    return replace(found, chosen=chosen)
