"""The estimated noise, against fits at a given noise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes
from sklearn.linear_model import lars_path
from sklearn.utils.estimator_checks import check_sample_weight_equivalence_on_dense_data
from test_evidence import linear_data, reml

from mapreg import MAPLinearRegression
from mapreg.priors import Gaussian, GaussianLaplace, Laplace, StudentT


@pytest.mark.parametrize("shape", [(60, 8, 1.0), (30, 50, 9.0), (30, 1100, 60.0)])
@pytest.mark.parametrize("scale", [0.01, 0.5])
def test_under_a_gaussian_prior_it_maximises_the_evidence(shape, scale):
    X, y = linear_data(*shape)
    noise = MAPLinearRegression(prior_scale=scale).fit(X, y).noise_scale_
    rivals = noise * np.r_[np.geomspace(1e-2, 1e2, 20), 0.9999, 1.0001]
    assert reml(X, y, scale, noise) > max(reml(X, y, scale, rival) for rival in rivals)


@pytest.mark.parametrize("scale", np.geomspace(1, 1e4, 25))
def test_under_a_laplace_prior_it_is_the_first_crossing_from_above(scale):
    X, y = load_diabetes(return_X_y=True)
    X, y = X[:40] - X[:40].mean(axis=0), y[:40] - y[:40].mean()
    model = MAPLinearRegression("laplace", prior_scale=scale).fit(X, y)
    knots, _, path = lars_path(X, y, method="lasso")
    variances = model.noise_scale_**2 * np.r_[1 - 1e-6, np.geomspace(1 + 1e-6, 10, 2000)]
    coefs = np.array([np.interp(-variances / (scale * 40), -knots, row) for row in path])
    freedom = 39 - (abs(coefs) > 1e-9).sum(axis=0)
    excess = ((y[:, None] - X @ coefs) ** 2).sum(axis=0) / freedom - variances
    assert excess[0] > 0 > excess[1:].max()
    assert_allclose(model.coef_, coefs[:, 1], atol=1e-2)


@pytest.mark.filterwarnings("ignore:prior_scale", "ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("solver", ["auto", "sgd"])
@pytest.mark.parametrize("seed", range(12))
def test_of_several_crossings_it_is_the_first_however_the_data_is_held(seed, solver):
    """Secant steps can pass over the first. SGD keeps the rows, and "auto" a summary of them."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(24, 20))
    y = X @ rng.normal(size=20) + 0.1 * rng.normal(size=24)
    X, y = X - X.mean(axis=0), y - y.mean()
    model = MAPLinearRegression("laplace", prior_scale=0.5, solver=solver, max_iter=50).fit(X, y)
    knots, _, path = lars_path(X, y, method="lasso")
    variances = model.noise_scale_**2 * np.r_[1 - 1e-6, np.geomspace(1 + 1e-6, 1e5, 20_000)]
    coefs = np.array([np.interp(-variances / (0.5 * 24), -knots, row) for row in path])
    freedom = 23 - (abs(coefs) > 1e-12).sum(axis=0)
    excess = ((y[:, None] - X @ coefs) ** 2).sum(axis=0) / freedom - variances
    assert excess[0] > 0 > excess[1:].max()


@pytest.mark.parametrize(
    "prior",
    [
        GaussianLaplace(),
        StudentT(4),
        Gaussian(lower=0),
        Laplace(lower=0),
        Laplace(mean=1),
        {0: "flat", "*": "laplace"},
        {0: Gaussian(1, 2), "*": "laplace"},
    ],
)
def test_it_agrees_with_its_own_fit(prior):
    X, y = linear_data()
    model = MAPLinearRegression(prior, prior_scale=1.0).fit(X, y)
    given = MAPLinearRegression(prior, prior_scale=1.0, noise_scale=model.noise_scale_).fit(X, y)
    assert_allclose(model.coef_, given.coef_, atol=1e-7)
    freedom = len(y) - ((y - model.predict(X)) ** 2).sum() / model.noise_scale_**2
    free = 1 + np.count_nonzero(model.coef_)
    assert free - 1 < freedom < free + 1e-6


@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
@pytest.mark.parametrize("noise", [1e-3, 1e-5])
def test_a_faint_noise_keeps_its_digits(prior, noise):
    X, y = linear_data(noise=noise)
    squares = np.linalg.lstsq(np.c_[np.ones(60), X], y, rcond=None)[1][0]
    model = MAPLinearRegression(prior, prior_scale=100.0).fit(X, y)
    assert_allclose(model.noise_scale_**2, squares / 51, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:The noise cannot be estimated")
@pytest.mark.parametrize("prior", ["gaussian", "laplace", GaussianLaplace()])
@pytest.mark.parametrize("scale", [0.1, 1.0, 10.0])
def test_a_weight_counts_as_copies_on_wide_data(prior, scale):
    model = MAPLinearRegression(prior, prior_scale=scale)
    check_sample_weight_equivalence_on_dense_data("MAPLinearRegression", model)


@pytest.mark.parametrize("prior", ["gaussian", "laplace", GaussianLaplace()])
@pytest.mark.parametrize("scale", [1.0, "evidence"])
def test_weights_that_sum_to_one_hide_it(prior, scale):
    X, y = linear_data()
    model = MAPLinearRegression(prior if scale == 1 else "gaussian", prior_scale=scale)
    model.set_params(weight_type="frequency")
    with pytest.warns(UserWarning, match="noise_scale"):
        model.fit(X, y, np.full(60, 1 / 60))
    assert np.isfinite(model.coef_).all()
