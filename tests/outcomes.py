"""Models of shares, counts, ratings and times, with their log-likelihoods by definition.

Parameters are in the order of a summary's rows.
"""

from functools import cache

import numpy as np
from scipy import special, stats

import mapreg
from mapreg.likelihoods import Binomial, ZeroInflated

LAWS = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}
KINDS = [
    *("binomial probit", "binomial cloglog", "beta", "inflated poisson"),
    *("inflated negative_binomial", "ordinal logit", "ordinal probit", "ordinal cloglog"),
    *("survival weibull", "survival lognormal", "survival cox"),
]
SUMS = KINDS[:-1]  # over rows
THRESHOLDS = np.array([-0.8, 0.2, 1.0])


def build(kind, prior="flat", suffix="", zero_columns="all", **options):
    family, _, variant = kind.partition(" ")
    if family == "ordinal":
        return getattr(mapreg, f"MAPOrdinalRegression{suffix}")(prior, link=variant, **options)
    options = {"weight_type": "frequency"} | options
    if family == "survival":
        return getattr(mapreg, f"MAPSurvivalRegression{suffix}")(variant, prior, **options)
    if family != "beta":
        family = Binomial(variant) if family == "binomial" else ZeroInflated(variant, zero_columns)
    return getattr(mapreg, f"MAPRegression{suffix}")(family, prior, **options)


def timed(event, time):
    return np.rec.fromarrays([event, time], names=["event", "time"]).view(np.ndarray)


def outcome(kind, score, rng, zero_score=-0.5):
    family, _, variant = kind.partition(" ")
    n = len(score)
    if family == "binomial":
        return 1.0 * (LAWS[variant].rvs(size=n, random_state=rng) < score)
    if family == "beta":
        return rng.beta(*12 * special.expit([score, -score])).clip(1e-9, 1 - 1e-9)
    if family == "inflated":
        mean = np.exp(score + 1.3) * (1 if variant == "poisson" else rng.gamma(3, 1 / 3, n))
        return 1.0 * rng.poisson(mean) * (rng.logistic(size=n) > zero_score)
    if family == "ordinal":
        return np.digitize(score + LAWS[variant].rvs(size=n, random_state=rng), THRESHOLDS)
    noise = rng.normal(size=n) if variant == "lognormal" else np.log(rng.exponential(size=n))
    time = np.exp(noise - score if variant == "cox" else score + 0.7 * noise)
    end = rng.exponential(3, n)
    return timed(time < end, np.ceil(50 * np.minimum(time, end)) / 50)  # with many ties


@cache
def rows(kind, n=500, p=4):
    """X, y and whole weights."""
    rng = np.random.default_rng(0)
    X = rng.normal(0.3, 1, (n, p)) * (rng.random((n, p)) < 0.7)
    y = outcome(kind, X[:, :3] @ [0.5, -0.4, 0.02], rng, 0.6 * X[:, 1] - 0.8)
    return X, y, rng.integers(1, 4, n).astype(float)


def split(kind, b, X):
    """The linear predictor, and the other parameters."""
    first = int(not kind.startswith(("ordinal", "survival cox")))
    stop = first + X.shape[1]
    return b[:first].sum() + X @ b[first:stop], b[stop:]


def log_densities(kind, score, rest, X, y):
    family, _, variant = kind.partition(" ")
    if family == "binomial":
        return np.where(y, LAWS[variant].logcdf(score), LAWS[variant].logsf(score))
    if family == "beta":
        return stats.beta.logpdf(y, *np.exp(rest[0]) * special.expit([score, -score]))
    if family == "inflated":
        mean, shape = np.exp(score), np.exp(rest[-1])
        if variant == "poisson":
            count = stats.poisson.pmf(y, mean)
        else:
            count, rest = stats.nbinom.pmf(y, shape, shape / (shape + mean)), rest[:-1]
        extra = special.expit(rest[0] + X[:, : len(rest) - 1] @ rest[1:])
        return np.log(extra * (y == 0) + (1 - extra) * count + 1e-300)
    if family == "ordinal":
        cuts, cdf = np.r_[-np.inf, rest, np.inf], LAWS[variant].cdf
        return np.log(cdf(cuts[y + 1] - score) - cdf(cuts[y] - score) + 1e-300)
    z = (np.log(y["time"]) - score) / np.exp(rest[0])
    law = stats.gumbel_l if variant == "weibull" else stats.norm
    return np.where(y["event"], law.logpdf(z) - rest[0] - np.log(y["time"]), law.logsf(z))


def efron(score, y):
    """The k-th of d tied events finds k / d of their risk gone."""
    risk, event, at = np.exp(score), y["event"], np.unique(y["time"], return_inverse=True)[1]
    at_risk = np.bincount(at, risk)[::-1].cumsum()[::-1]
    mean_tied = np.bincount(at, risk * event) / np.bincount(at, event).clip(1)
    when = np.sort(at[event])
    k = np.arange(len(when)) - np.searchsorted(when, when)
    return np.log(risk[event] / (at_risk[when] - k * mean_tied[when])).sum()


def log_likelihood(kind, b, X, y, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    score, rest = split(kind, b, X)
    if kind == "survival cox":
        return efron(*(each.repeat(weights.astype(int)) for each in (score, y)))
    return weights @ log_densities(kind, score, rest, X, y)


def differences(function, at, step=1e-5):
    moves = step * np.eye(len(at))
    return np.array([function(at + move) - function(at - move) for move in moves]) / (2 * step)


def information(function, at, step=1e-3):
    return -differences(lambda b: differences(function, b, step), at, step)


def estimates(model):
    return model.posterior_._states[0].estimates


def predictions(model, X):
    if hasattr(model, "predict_survival"):
        return model.predict_survival(X, [0.5, 1.5])
    return getattr(model, "predict_proba", model.predict)(X)
