"""One code for a missing value among many rows, which puts a score beyond the range of exp."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special
from sklearn.exceptions import ConvergenceWarning

from mapreg import MAPLogisticRegression, MAPRegression, predict_interval
from mapreg.likelihoods import Binomial, Gamma, NegativeBinomial, Poisson, Tweedie
from mapreg.priors import Gaussian

pytestmark = pytest.mark.filterwarnings("error")


def counts(n_rows, code, count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 2))
    y = rng.poisson(rng.gamma(2, np.exp(0.3 * X[:, 0]) / 2)).astype(float)
    X[7, 0], y[7] = code, count
    return X, y


def negative_binomial(y, score, shape):
    ways = special.gammaln(y + shape) - special.gammaln(shape)
    return (
        ways + y * score + shape * np.log(shape) - (y + shape) * np.logaddexp(score, np.log(shape))
    )


@pytest.mark.parametrize(
    ("likelihood", "code", "log_density"),
    [
        (Poisson(), -9999, lambda y, score, _: y * score - np.exp(score)),
        (Gamma(), 9999, lambda y, score, _: -y * np.exp(-score) - score),
        (NegativeBinomial(), -9999, negative_binomial),
        (NegativeBinomial(), 9999, negative_binomial),
    ],
)
def test_a_mode_is_reached_where_one_mean_is_no_float(likelihood, code, log_density):
    X, y = counts(150_000, code, 2)
    y += 0.1 * isinstance(likelihood, Gamma)
    model = MAPRegression(likelihood, "flat").fit(X, y)
    assert abs(X[7] @ model.coef_) > 800

    def loss(theta):
        return -log_density(y, theta[0] + X @ theta[1:3], np.exp(theta[3])).mean()

    shape = np.log(getattr(model.likelihood_, "shape", 1))
    found = np.r_[model.intercept_, model.coef_, shape]
    assert_allclose(found, optimize.minimize(loss, found, jac="3-point", tol=1e-8).x, atol=1e-4)


def test_a_dispersion_that_overflows_gives_no_intervals():
    with pytest.warns(UserWarning, match="far more than the spread of y"):
        model = MAPRegression(Poisson(None), "flat").fit(*counts(150_000, -9999, 2))
    with pytest.raises(ValueError, match="Pearson's statistic overflows"):
        model.summary()


@pytest.mark.parametrize(
    ("options", "n_chunks"),
    [
        ({}, 0),
        ({"prior": "flat"}, 0),
        ({"prior_scale": "evidence"}, 0),
        ({"store_posterior": "diagonal"}, 10),
        ({}, 10),
    ],
)
def test_a_wild_entry_that_inflates_the_dispersion_warns_once(options, n_chunks):
    def fit(code):
        model = MAPRegression(Poisson(None), **options)
        X, y = (np.roll(own, 4000, axis=0) for own in counts(5000, code, 1))
        for rows in np.split(np.arange(len(y)), n_chunks or 1):
            (model.partial_fit if n_chunks else model.fit)(X[rows], y[rows])
        return model.likelihood_.dispersion

    assert fit(0) == pytest.approx(1.5, abs=0.1)
    with pytest.warns(UserWarning, match="far more than the spread of y") as caught:
        assert fit(-100) > 15
    assert len(caught) == 1


@pytest.mark.parametrize("store_posterior", ["auto", "diagonal"])
@pytest.mark.parametrize("level", [20, 400])
def test_a_stream_whose_level_shifts_is_not_told_of_a_wild_entry(level, store_posterior):
    warnings.filterwarnings("ignore", "This chunk disagrees")
    rng = np.random.default_rng(0)
    model = MAPRegression(Poisson(None), store_posterior=store_posterior)
    for mean in 100, 100, 100, 100, level:
        model.partial_fit(rng.normal(size=(200, 2)), rng.poisson(mean, 200))
    assert model.likelihood_.dispersion > 10


@pytest.mark.parametrize("likelihood", [Poisson(), Tweedie(1.5, 1), Binomial()], ids=repr)
@pytest.mark.parametrize("code", [-1e10, -1e12])
def test_a_zero_that_a_wild_entry_explains_is_no_separation(likelihood, code):
    X, y = counts(40_000, code, 0)
    y = y.clip(max=1) if isinstance(likelihood, Binomial) else y
    without = MAPRegression(likelihood, "flat").fit(np.delete(X, 7, 0), np.delete(y, 7))
    assert_allclose(MAPRegression(likelihood, "flat").fit(X, y).coef_, without.coef_, atol=1e-5)


@pytest.mark.parametrize("likelihood", ["poisson", "binomial"])
def test_a_wild_entry_that_holds_a_slope_at_zero_is_no_separation(likelihood):
    X, y = counts(40_000, 1e12, 0)
    model = MAPRegression(likelihood, "flat").fit(X, y.clip(max=1))
    assert model.converged_
    assert -30 < 1e12 * model.coef_[0] < -15  # where the row's pull is that of all the others


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("rate", [0.3, 1e-3])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_a_level_of_one_zero_among_many_rows_is_separation(n_classes, rate, layout):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=100_000), np.arange(100_000) == 7])
    y = (rng.random(len(X)) < rate) * rng.integers(1, max(n_classes, 2), len(X)) * (X[:, 1] == 0)
    model = MAPLogisticRegression("flat") if n_classes else MAPRegression("poisson", "flat")
    with pytest.warns(ConvergenceWarning, match="separated"):
        model.fit(layout(X), y)


@pytest.mark.parametrize("likelihood", [Poisson(), Poisson(None), Tweedie(0)], ids=repr)
def test_an_interval_far_out_is_that_of_the_mean(likelihood):
    model = MAPRegression(likelihood, "flat").fit(*counts(2000, 0, 2))
    row = np.array([1, 200, 0])
    std = (row @ model.posterior_.covariance @ row) ** 0.5
    expected = model.intercept_ + 200 * model.coef_[0] + np.array([-1.96, 1.96]) * std
    lower, upper = predict_interval(model, [[200, 0], [99999, 0]])
    assert_allclose(np.log([lower[0], upper[0]]), expected, atol=0.1)
    assert lower[1] == upper[1] == np.inf


@pytest.mark.parametrize("power", [1.1, 1.5])
def test_a_prior_mean_that_starts_a_score_far_out_changes_nothing_else(power):
    X, y = counts(100, -3000, 2)
    near, far = (MAPRegression(Tweedie(power, 1), Gaussian(mean, 1e3)) for mean in (0, 0.5))
    assert_allclose(far.fit(X, y).coef_, near.fit(X, y).coef_, atol=1e-6)


@pytest.mark.parametrize("method", ["profile", "sandwich"])
def test_a_summary_names_a_missing_value(method):
    X, y = counts(100, 0, 2)
    model = MAPRegression("poisson").fit(X, y)
    X[7, 1] = np.nan
    with pytest.raises(ValueError, match="NaN in column 1"):
        model.summary(X, y, method=method)
