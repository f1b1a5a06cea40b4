"""The stored posterior, against closed forms and long Markov chains."""

import copy
import pickle

import joblib
import numpy as np
import pytest
from families import Logistic
from mcmc import metropolis
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from mapreg import MAPLinearRegression, MAPLogisticRegression, MLELinearRegression
from mapreg.priors import Cauchy, Flat, Gaussian, GaussianLaplace, Laplace, StudentT

RNG = np.random.default_rng(1)
X = RNG.normal(size=(25, 1)) + RNG.normal(size=(25, 4)) + 1
Y = 1 + X @ [1.5, 0, -0.5, 0.3] + RNG.normal(size=25)
DESIGN = np.column_stack([np.ones(25), X])


def within(w, lower, upper):
    return np.where((lower <= w) & (w <= upper), 0, -np.inf)


def assert_matches(model, draws, tolerance, freedom=np.inf):
    """Means, deviations and interval ends agree to this many posterior standard deviations."""
    table, spread = model.summary(level=0.9), draws.std(axis=0)
    assert_allclose((model.posterior_.mean - draws.mean(axis=0)) / spread, 0, atol=tolerance)
    # A standard error is the scale of Student's t, whose deviation is larger.
    assert_allclose(table.std_error / np.sqrt(1 - 2 / freedom) / spread, 1, atol=tolerance)
    ends = np.quantile(draws, [0.05, 0.95], axis=0)
    assert_allclose((ends - [table.lower, table.upper]) / spread, 0, atol=2 * tolerance)


@pytest.mark.parametrize("n_rows", [25, 2])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_a_gaussian_posterior_is_exact(n_rows, layout):
    model = MAPLinearRegression(Gaussian(0.3, 0.5), noise_scale=2)
    posterior = model.fit(layout(X[:n_rows]), Y[:n_rows]).posterior_
    rows = DESIGN[:n_rows]
    assert_allclose(
        np.linalg.inv(rows.T @ rows / 4 + np.diag([0, 4, 4, 4, 4])), posterior.covariance
    )
    assert_array_equal(posterior.mean, np.r_[model.intercept_, model.coef_])
    assert posterior.names == ["intercept", "x0", "x1", "x2", "x3"]
    draws = posterior.sample(40_000, random_state=0)
    assert_allclose(np.cov(draws.T), posterior.covariance, atol=0.03 * posterior.covariance.max())


@pytest.mark.parametrize(
    ("prior", "log_density", "tolerance"),
    [
        (Laplace(0, 0.2), lambda w: -abs(w) / 0.2, 0.04),
        (Gaussian(0, 1, lower=0), lambda w: within(w, 0, np.inf) - w**2 / 2, 0.04),
        (Flat(lower=-0.2, upper=1), lambda w: within(w, -0.2, 1), 0.04),
        (Laplace(0.2, 0.3, upper=1), lambda w: within(w, -np.inf, 1) - abs(w - 0.2) / 0.3, 0.04),
        (GaussianLaplace(0.5, 0, 0.3), lambda w: -abs(w) / 0.6 - w**2 / 0.36, 0.04),
        (Logistic(0, 0.1), lambda w: -2 * np.log(np.cosh(w / 0.2)), 0.04),
        (StudentT(3, 0, 0.3), lambda w: -2 * np.log1p(w**2 / 0.27), 0.08),
        (Cauchy(0, 0.2), lambda w: -np.log1p(w**2 / 0.04), 0.08),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_linear_posterior_matches_mcmc(prior, log_density, tolerance):
    def log_posterior(theta):
        return -((Y - theta @ DESIGN.T) ** 2).sum(axis=1) / 2 + log_density(theta[:, 1:]).sum(
            axis=1
        )

    model = MAPLinearRegression(prior, noise_scale=1).fit(X, Y)
    assert_matches(model, metropolis(log_posterior, np.full(5, 0.1)), tolerance)


def test_a_lasso_with_unknown_noise_matches_mcmc():
    def log_posterior(theta):
        theta, log_noise = theta[:, :-1], theta[:, -1]
        squares = ((Y - theta @ DESIGN.T) ** 2).sum(axis=1) / np.exp(2 * log_noise)
        return -squares / 2 - 25 * log_noise - abs(theta[:, 1:]).sum(axis=1) / 0.5

    model = MAPLinearRegression(Laplace(0, 0.5)).fit(X, Y)
    assert_matches(model, metropolis(log_posterior, np.zeros(6))[:, :-1], 0.08, freedom=20)


def test_a_logistic_posterior_with_mixed_priors_matches_mcmc():
    rng = np.random.default_rng(0)
    rows = np.column_stack([np.ones(300), rng.normal(size=(300, 3))])
    y = rng.random(300) < special.expit(rows @ [0.2, 0.05, -0.1, 0.6])
    signed = rows.T * (2 * y - 1)

    def log_posterior(theta):
        prior = -abs(theta[:, 1]) / 0.1 + within(theta[:, 2], 0, np.inf) - theta[:, 3] ** 2 / 2
        return prior - np.log1p(np.exp(-theta @ signed)).sum(axis=1)

    model = MAPLogisticRegression({0: Laplace(0, 0.1), 1: Flat(lower=0)}).fit(rows[:, 1:], y)
    assert_matches(model, metropolis(log_posterior, np.zeros(4), 600, 150), 0.12)


@pytest.mark.parametrize("value", [2.0, -1.0, -30.0])
def test_one_bounded_coefficient_is_a_truncated_normal(value):
    model = MAPLinearRegression(Flat(lower=0), noise_scale=1, fit_intercept=False)
    table, exact = model.fit([[1]], [value]).summary(), stats.truncnorm(-value, np.inf, value)
    assert_allclose(
        [model.posterior_.mean[0], table.std_error[0]], [exact.mean(), exact.std()], 1e-6
    )
    assert_allclose([table.lower[0], table.upper[0]], exact.interval(0.95), atol=2e-3 * exact.std())
    assert stats.kstest(model.posterior_.sample(5000, 0)[:, 0], exact.cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("family", "exact"), [(Laplace, stats.laplace), (Cauchy, stats.cauchy), (Gaussian, stats.norm)]
)
def test_a_column_of_zeros_keeps_its_prior(family, exact):
    model = MAPLinearRegression(family(1, 2), noise_scale=1).fit(np.c_[X, np.zeros(25)], Y)
    table = model.summary(level=0.9)
    assert_allclose([table.lower[-1], table.upper[-1]], exact.interval(0.9, 1, 2), rtol=1e-3)


def test_a_fixed_coefficient_is_an_offset():
    table = MAPLinearRegression({0: Flat(lower=2, upper=2), "*": "flat"}).fit(X, Y).summary()
    offset = MLELinearRegression().fit(X[:, 1:], Y - 2 * X[:, 0]).summary()
    assert (table.lower[1], table.upper[1], table.std_error[1]) == (2, 2, 0)
    assert_allclose(np.delete(table.upper, 1), offset.upper)


@pytest.mark.parametrize("prior", ["flat", "gaussian"])
def test_a_softmax_reports_contrasts_that_sum_to_zero(prior):
    rng = np.random.default_rng(0)
    rows, y = np.c_[np.ones(90), rng.normal(5, 1, (90, 2))], rng.choice(["a", "b", "c"], 90)
    model = MAPLogisticRegression(prior).fit(rows[:, 1:], y)
    shares = model.predict_proba(rows[:, 1:])
    pairs = zip(shares, rows, strict=True)
    hessian = sum(np.kron(np.diag(p) - np.outer(p, p), np.outer(x, x)) for p, x in pairs)
    hessian += np.diag([0, 1, 1] * 3) * (prior == "gaussian")
    assert_allclose(model.posterior_.covariance, np.linalg.pinv(hessian, 1e-12), atol=1e-6)
    assert model.posterior_.names[2:4] == ["a: x1", "b: intercept"]


@pytest.mark.parametrize("prior", ["flat", "gaussian", "laplace"])
def test_large_means_cost_no_digits(prior):
    near = (X + 1e9) - 1e9
    fits = [MAPLinearRegression(prior, alpha=0.1).fit(rows, Y) for rows in (near, near + 1e9)]
    assert_allclose(fits[0].summary().upper[1:], fits[1].summary().upper[1:], rtol=1e-6)
    stds = fits[0].predict(near, return_std=True)[1], fits[1].predict(near + 1e9, True)[1]
    assert_allclose(*stds, rtol=1e-6)


@pytest.mark.parametrize("prior", ["flat", "gaussian", "laplace"])
def test_a_weight_counts_as_copies(prior):
    counts, model = (
        np.arange(25) % 3,
        MAPLinearRegression(prior, alpha=0.1, weight_type="frequency"),
    )
    copies = model.fit(X.repeat(counts, axis=0), Y.repeat(counts)).summary()
    assert_allclose(model.fit(X, Y, counts).summary().lower, copies.lower, rtol=1e-6)


def test_targets_are_independent_blocks():
    model = MAPLinearRegression("laplace", alpha=0.1)
    alone = model.fit(X, Y**2).posterior_
    both = model.fit(X, np.c_[Y, Y**2]).posterior_
    assert both.names[4:6] == ["y0: x3", "y1: intercept"]
    assert_allclose(both.covariance[5:], np.c_[np.zeros((5, 5)), alone.covariance], rtol=1e-6)
    assert both.sample(3, np.random.default_rng(0)).shape == (3, 10)


def test_asking_changes_no_copy_or_hash():
    model = MAPLinearRegression("laplace", alpha=0.1).fit(X, Y)
    before, mean = joblib.hash(model), model.posterior_.mean
    assert joblib.hash(model) == before
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_array_equal(twin.posterior_.mean, mean)
    skops = pytest.importorskip("skops.io")
    data = skops.dumps(model)
    types = skops.get_untrusted_types(data=data)
    assert not [name for name in types if "._" in name]
    assert_array_equal(skops.loads(data, trusted=types).posterior_.mean, mean)


def test_a_posterior_that_was_not_stored_says_so():
    with pytest.raises(NotFittedError):
        MAPLinearRegression().summary()
    wide = np.random.default_rng(0).normal(size=(25, 1001))
    assert hasattr(MAPLinearRegression().fit(wide[:, 1:], Y), "posterior_")
    assert hasattr(MAPLinearRegression(store_posterior=True).fit(wide, Y), "posterior_")
    refitted = MAPLinearRegression().fit(X, Y).set_params(store_posterior=False).fit(X, Y)
    for model in MAPLinearRegression().fit(wide, Y), refitted:
        with pytest.raises(AttributeError, match="store_posterior=True"):
            _ = model.posterior_
        with pytest.raises(ValueError, match="store_posterior=True"):
            model.summary()


@pytest.mark.parametrize("make", [MAPLinearRegression, MAPLogisticRegression])
def test_too_large_a_posterior_is_refused(make):
    with pytest.raises(ValueError, match="limited to 10,000 coefficients"):
        make(store_posterior=True).fit(sparse.eye_array(25, 10_001, format="csr"), Y > 2)


def test_a_posterior_that_does_not_exist_says_why():
    with pytest.raises(ValueError, match=r"collinear .*: 'x0', 'x2', 'x4'\. Drop"):
        MLELinearRegression().fit(np.c_[X, X[:, 0] - X[:, 2]], Y).summary()
    with pytest.raises(ValueError, match="collinear"):
        MAPLogisticRegression("flat").fit(np.c_[X[:, 1], np.ones(25)], Y > 2).summary()
    with pytest.raises(ValueError, match="noise_scale"):
        MLELinearRegression().fit(X[:5], Y[:5]).predict(X, return_std=True)
    with pytest.warns(ConvergenceWarning):
        separated = MAPLogisticRegression("flat").fit(X, X[:, 0] > 1)
    with pytest.raises(ValueError, match="separated"):
        separated.summary()


def test_two_modes_give_a_warning():
    model = MAPLinearRegression(Cauchy(0, 0.05), noise_scale=0.3).fit(X[:, [0, 0]], Y)
    with pytest.warns(ConvergenceWarning, match="several modes"):
        assert np.isfinite(model.summary().upper).all()


def test_a_wide_classifiers_posterior_is_the_curvature_and_not_the_rows():
    rows = np.random.default_rng(0).normal(size=(10, 60))
    model = MAPLogisticRegression(fit_intercept=False).fit(rows, np.arange(10) % 2)
    hessian = rows.T * model.predict_proba(rows).prod(axis=1) @ rows + np.eye(60)
    assert_allclose(model.posterior_.covariance, np.linalg.inv(hessian), atol=1e-8)
    kept = model.posterior_._states[0].root
    assert abs(np.corrcoef(kept, rows)[:10, 10:]).max() < 0.99
