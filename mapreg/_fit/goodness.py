"""What a summary says of how well a model fits. It is found while the rows are at hand."""

from functools import partial

import numpy as np
from scipy.special import betaln

from mapreg._fit.result import Fit
from mapreg._likelihoods import Family, Response
from mapreg._objective.expansion import SumLogLikelihood
from mapreg._typing import Array


def goodness_of_fit(fit: Fit, labels: bool) -> dict[str, float]:
    """The deviances and Pearson's sums, by name. A stream, whose rows are gone, has fewer."""
    mode = fit.mode
    likelihood = fit.mode.regression.data.likelihood
    log_likelihood = mode.regression.log_likelihood
    count = mode.regression.data.count
    found = {"n_rows": count, "log_likelihood": fit.log_likelihood, "estimated": fit.estimated}
    if mode.regression.earlier is not None:
        found["effective_df"] = count - mode.residual_df()
    whole = not isinstance(log_likelihood, SumLogLikelihood)
    if labels or log_likelihood.quadratic or not likelihood.normalised:
        found["deviance"] = mode.misfit
    elif whole:
        deviance = float(log_likelihood.over_rows(likelihood.deviance_sum, mode.data_point))
        found |= {} if np.isnan(deviance) else {"deviance": deviance}
    if whole and "deviance" in found and log_likelihood.null.exists:
        found["null_deviance"] = found["deviance"] - mode.misfit + fit.null_misfit
    discrete = whole and not labels and likelihood.support in ("counts", "shares")
    rows = mode.regression.data.rows
    weighted = rows is None or rows.weights is not None
    if discrete and weighted and not likelihood.precision_weights:
        sums = log_likelihood.over_rows(partial(_averaged, likelihood), mode.data_point)
        if sums[0]:
            found |= zip(["averaged_rows", "log_combinations"], sums[1:], strict=True)
    if discrete and not fit.estimated:
        sums = log_likelihood.over_rows(partial(_pearson, likelihood), mode.data_point)
        found |= zip(
            ["pearson", "pearson_mean", "pearson_variance", "pearson_rows"], sums, strict=True
        )
    return {name: float(value) for name, value in found.items()}


def _averaged(likelihood: Family, response: Response, scores: Array) -> Array:
    """Whether the rows are shares or rates, their number, and their binomial coefficients."""
    y, weights = response.y, response.weights
    if weights is None:
        return np.array([0, len(y), 0])
    ways = log_combinations(likelihood, y, weights).sum()
    return np.array([likelihood.averages(y), np.count_nonzero(weights), ways])


def log_combinations(likelihood: Family, y: Array, weights: Array) -> Array:
    """The logarithm of each row's binomial coefficient, if y holds shares of trials."""
    if likelihood.support != "shares":
        return np.zeros(len(y))
    return np.asarray(-np.log1p(weights) - betaln(weights * y + 1, weights * (1 - y) + 1))


def _pearson(likelihood: Family, response: Response, scores: Array) -> Array:
    """Pearson's statistic of counts, its mean and variance if the model holds, and its rows.

    A variance under one counts as one, or a single rare event would decide the sum.
    """
    averages = response.weights is not None and likelihood.averages(response.y)
    if likelihood.support == "shares" and not averages:  # zeros and ones cannot show it
        return np.zeros(4)
    response, scores = response.counted(scores)
    y, weights = response.y, response.weights
    precision: Array | float = 1 / (likelihood.parameter.dispersion or 1.0)
    if averages:
        precision = precision * response.mass
        weights = None
    if (terms := likelihood.pearson_terms(y, scores)) is None:
        return np.zeros(4)
    residual, variance, kurtosis = terms
    unit = 1 / np.maximum(variance := variance * precision, 1)
    expected = variance * unit
    residual *= precision
    pairs = (
        (residual, residual * unit),
        (unit, variance),
        (expected, (2 + kurtosis) * expected + unit),
    )
    if weights is None:
        return np.array([*(one @ other for one, other in pairs), len(y)])
    return np.array([*(weights * one @ other for one, other in pairs), weights.sum()])
