"""What a summary says of how well a model fits. It is found while the rows are at hand."""

from functools import partial

import numpy as np
from scipy.special import betaln

from mapreg._fit.result import Fit
from mapreg._likelihoods import Likelihood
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
    if labels or log_likelihood.quadratic or not likelihood._normalised:
        found["deviance"] = mode.misfit
    elif whole and type(likelihood).deviance is not Likelihood.deviance:
        found["deviance"] = float(
            log_likelihood.over_rows(partial(_deviance, likelihood), mode.data_point)
        )
    if whole and "deviance" in found and log_likelihood.null.exists:
        found["null_deviance"] = found["deviance"] - mode.misfit + fit.null_misfit
    discrete = whole and not labels and (likelihood._logit_link or likelihood._counts)
    rows = mode.regression.data.rows
    weighted = rows is None or rows.weights is not None
    if discrete and weighted and not likelihood._precision_weights:
        sums = log_likelihood.over_rows(partial(_averaged, likelihood), mode.data_point)
        if sums[0]:
            found |= zip(["averaged_rows", "log_combinations"], sums[1:], strict=True)
    if discrete and not fit.estimated:
        sums = log_likelihood.over_rows(partial(_pearson, likelihood), mode.data_point)
        found |= zip(
            ["pearson", "pearson_mean", "pearson_variance", "pearson_rows"], sums, strict=True
        )
    return {name: float(value) for name, value in found.items()}


def _deviance(likelihood: Likelihood, y: Array, score: Array, weights: Array | None) -> Array:
    deviances = likelihood._call("deviance", y, score)
    return np.asarray(
        deviances.sum() if weights is None else weights @ np.where(weights, deviances, 0)
    )


def _averaged(likelihood: Likelihood, y: Array, score: Array, weights: Array | None) -> Array:
    """Whether the rows are shares or rates, their number, and their binomial coefficients."""
    if weights is None:
        return np.array([0, len(y), 0])
    ways = 0.0
    if likelihood._logit_link:
        ways = -(np.log1p(weights) + betaln(weights * y + 1, weights * (1 - y) + 1)).sum()
    return np.array([likelihood._averages(y), np.count_nonzero(weights), ways])


def _pearson(likelihood: Likelihood, y: Array, score: Array, weights: Array | None) -> Array:
    """Pearson's statistic of counts, its mean and variance if the model holds, and its rows.

    A variance under one counts as one, or a single rare event would decide the sum.
    """
    averages = weights is not None and likelihood._averages(y)
    if likelihood._logit_link and not averages:  # zeros and ones cannot show it
        return np.zeros(4)
    if weights is not None:
        y, score, weights = (values[weights > 0] for values in (y, score, weights))
    mean = likelihood.mean(score)
    precision: Array | float = 1 / (likelihood._dispersion or 1.0)
    if averages and weights is not None:
        precision = precision * weights
        weights = None
    residual = y - mean
    variance = mean
    kurtosis = 0.0
    if likelihood._logit_link:
        variance = mean * (1 - mean)
    elif likelihood._joint:  # a negative binomial
        excess = likelihood._estimate or 0.0
        residual, variance = (values / (1 + excess * mean) for values in (residual, mean))
        kurtosis = 6 * excess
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
