"""scikit-learn's own checks, on every plain estimator, prior and solver."""

import numpy as np
import pytest
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from mapreg import (
    MAPLinearRegression,
    MAPLogisticRegression,
    MAPOrdinalRegression,
    MAPOrdinalRegressionCV,
    MAPRegression,
    MAPRegressionCV,
    MAPSurvivalRegression,
    MAPSurvivalRegressionCV,
    MLELinearRegression,
    linear_model,
)
from mapreg.likelihoods import Binomial, Poisson, ZeroInflated
from mapreg.priors import Cauchy, Flat, Gaussian, GaussianLaplace, Laplace, StudentT

PRIORS = ["laplace", GaussianLaplace(), StudentT(4), Cauchy(), {0: Laplace(upper=1)}]
DEFAULTS = [
    MLELinearRegression(),
    MAPLinearRegression(),
    MAPLogisticRegression(),
    MAPRegression(),
    linear_model.LinearRegression(),
    linear_model.Ridge(),
    linear_model.Lasso(),
    linear_model.ElasticNet(),
    linear_model.LogisticRegression(),
    linear_model.LogisticRegressionCV(Cs=[0.1, 10], cv=2),
    linear_model.RidgeClassifier(),
    linear_model.RidgeClassifierCV(),
    linear_model.PoissonRegressor(),
    linear_model.GammaRegressor(),
    linear_model.TweedieRegressor(),
]
VARIANTS = [
    *[MAPLinearRegression(prior, alpha=0.01) for prior in PRIORS],
    *[MAPLogisticRegression(prior) for prior in PRIORS],
    MAPLinearRegression(Flat()),
    MAPLinearRegression(prior_scale=10.0),
    MAPLinearRegression(Gaussian(autoscale=True)),
    MAPLinearRegression(positive=True),
    MLELinearRegression(positive=True),
    MLELinearRegression(solver="gradient"),
    MAPLinearRegression(solver="gradient"),
    MAPLinearRegression("laplace", alpha=0.01, solver="gradient"),
    MAPLogisticRegression(solver="gradient"),
]


def expected_failures(estimator):
    if getattr(estimator, "prior_scale", None) is not None and hasattr(estimator, "alpha"):
        return {"check_regressors_train": "It sets alpha, which clashes with prior_scale."}
    return {}


@parametrize_with_checks(DEFAULTS + VARIANTS, expected_failed_checks=expected_failures)
def test_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:The classes are separated")  # in most of the checks' data
@parametrize_with_checks([MAPLogisticRegression("flat")])
def test_checks_without_a_prior(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:The best score is at the edge", "ignore:The noise cannot")
@parametrize_with_checks([MAPRegressionCV(), MAPRegression(prior="laplace")])
def test_checks_with_a_noise_that_matters(estimator, check):
    check(estimator)


class Shares(MAPRegression):
    """Squashes the checks' y into the range of a binomial likelihood."""

    def fit(self, X, y, sample_weight=None):
        return super().fit(X, squashed(y), sample_weight)

    def partial_fit(self, X, y, sample_weight=None):
        return super().partial_fit(X, squashed(y), sample_weight)

    def score(self, X, y, sample_weight=None):
        return super().score(X, squashed(y), sample_weight)


def squashed(y):
    """What is not a finite number is left for the model to refuse."""
    if y is None or np.asarray(y).dtype.kind not in "fiO":
        return y
    values = np.asarray(y).astype(float)
    return np.where(np.isfinite(values), np.arctan(values) / np.pi + 0.5, values)


FAMILIES = ["student_t", "poisson", Poisson(None), "negative_binomial", "gamma", "tweedie"]
FAMILIES += [ZeroInflated()]
SHARES = ["binomial", Binomial("cloglog"), "beta"]


@pytest.mark.filterwarnings("ignore:The likelihood's scale collapsed", "ignore:The noise cannot")
@parametrize_with_checks([*map(MAPRegression, FAMILIES), *map(Shares, SHARES)])
def test_checks_of_each_family(estimator, check):
    check(estimator)


class Timed:
    """Takes the checks' y for the times of events, once it is squashed."""

    def fit(self, X, y, sample_weight=None):
        return super().fit(X, as_times(y), sample_weight=sample_weight)

    def score(self, X, y, sample_weight=None):
        return super().score(X, as_times(y), sample_weight)


class Times(Timed, MAPSurvivalRegression):
    pass


class TimesStream(Times):
    def partial_fit(self, X, y, sample_weight=None):
        return super().partial_fit(X, as_times(y), sample_weight)


class TimesCV(Timed, MAPSurvivalRegressionCV):
    pass


def as_times(y):
    if y is None:
        return y
    times = squashed(np.asarray(y).ravel())
    return np.rec.fromarrays([np.ones(len(times), bool), times])


@pytest.mark.filterwarnings("ignore:The best score is at the edge", "ignore:The classes are text")
@pytest.mark.filterwarnings("ignore:The likelihood's scale collapsed")
@parametrize_with_checks(
    [
        MAPOrdinalRegression(),
        MAPOrdinalRegressionCV(prior_scales=[0.1, 1]),
        Times(),
        TimesStream("weibull"),
        TimesCV(prior_scales=[0.1, 1]),
    ]
)
def test_checks_of_ratings_and_times(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", DEFAULTS, ids=repr)
def test_column_names(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)
