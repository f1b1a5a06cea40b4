"""A family over several coefficients needs one class, and no change to the package."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, sparse, stats

from mapreg import MAPLinearRegression, MAPRegression
from mapreg._priors.joint import JointGaussian
from mapreg.likelihoods import Normal

pd = pytest.importorskip("pandas")

NOISE = 0.7


class Autoregressive(JointGaussian):
    """A stationary AR(1) sequence: coefficients j and k have the correlation rho**|j - k|."""

    mean = 0.0

    def __init__(self, rho, scale=None):
        self.rho = rho
        self.scale = scale

    def _check(self):
        if not abs(self.rho) < 1:
            raise ValueError(f"rho must be between -1 and 1; got {self.rho!r}.")

    def _combinations(self, kept):
        innovations = sparse.eye_array(len(kept)) - self.rho * sparse.eye_array(len(kept), k=-1)
        return innovations, np.append(1, np.full(len(kept) - 1, (1 - self.rho**2) ** 0.5))


class Exchangeable(JointGaussian):
    """Independent normals about a common mean, which has a flat prior."""

    mean = 0.0

    def __init__(self, scale=None):
        self.scale = scale

    def _combinations(self, kept):
        return sparse.csr_array(linalg.helmert(len(kept))), np.ones(len(kept) - 1)

    def _flat_directions(self, size):
        return np.full((1, size), size**-0.5)


def regression(prior, **options):
    return MAPRegression(Normal(scale=NOISE), prior, **options)


@pytest.fixture
def lags():
    """X, y, and the prior's correlation matrix."""
    random = np.random.default_rng(0)
    X = random.normal(size=(40, 7))
    y = X @ np.sin(np.arange(7) / 2) + NOISE * random.normal(size=40)
    return X, y, linalg.toeplitz(0.8 ** np.arange(7))


def test_its_posterior_is_the_closed_form(lags):
    X, y, correlation = lags
    model = regression(Autoregressive(0.8), prior_scale=0.5, fit_intercept=False).fit(X, y)
    covariance = linalg.inv(X.T @ X / NOISE**2 + linalg.inv(0.25 * correlation))
    assert_allclose(model.coef_, covariance @ X.T @ y / NOISE**2, rtol=1e-9)
    assert_allclose(model.posterior_.covariance, covariance, rtol=1e-9, atol=1e-14)
    assert_allclose(model.summary().std_error, covariance.diagonal() ** 0.5, rtol=1e-9)


def test_the_evidence_learns_its_scale(lags):
    X, y, correlation = lags

    def minus_log_evidence(scale):
        covariance = scale**2 * X @ correlation @ X.T + NOISE**2 * np.eye(len(y))
        return -stats.multivariate_normal(cov=covariance).logpdf(y)

    best = optimize.minimize_scalar(minus_log_evidence, bounds=(0.01, 10), options={"xatol": 1e-9})
    model = regression(Autoregressive(0.8), prior_scale="evidence", fit_intercept=False).fit(X, y)
    assert_allclose(model.prior_scale_, best.x, rtol=1e-5)
    assert_allclose(model.log_evidence_, -best.fun, rtol=1e-9)


def test_it_checks_its_own_arguments(lags):
    with pytest.raises(ValueError, match="rho must be between"):
        MAPLinearRegression(Autoregressive(1.5)).fit(*lags[:2])


def test_levels_under_a_free_common_mean_sum_to_zero_beside_an_intercept():
    random = np.random.default_rng(1)
    codes = random.integers(5, size=60)
    y = 3 + codes / 2 + NOISE * random.normal(size=60)
    frame = pd.DataFrame({"g": pd.Categorical(codes)})
    model = regression({"g": Exchangeable(0.3)}).fit(frame, y)
    X = np.eye(5)[codes]
    means = linalg.solve(X.T @ X / NOISE**2 + (np.eye(5) - 1 / 5) / 0.3**2, X.T @ y / NOISE**2)
    assert_allclose(model.intercept_, means.mean(), rtol=1e-9)
    assert_allclose(model.coef_, means - means.mean(), rtol=1e-8)
