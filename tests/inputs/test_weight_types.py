"""What `weight_type="auto"` makes of the weights."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binom, invgauss
from sklearn import linear_model
from sklearn.base import clone

from mapreg import (
    MAPLinearRegression,
    MAPLinearRegressionCV,
    MAPRegression,
    MAPRegressionCV,
    MLELinearRegression,
    predict_interval,
)
from mapreg._wrappers.residuals import means_and_residuals
from mapreg.likelihoods import Poisson, Tweedie

pytestmark = pytest.mark.filterwarnings("ignore:The best score is at the edge")
rng = np.random.default_rng(0)
X = rng.normal(size=(400, 2))
y = 1.0 + rng.poisson(np.exp(2 + X[:, 0] / 2) * rng.gamma(3, 1 / 3, 400))
WHOLE, FRACTIONAL = rng.integers(1, 6, 400), rng.uniform(0.5, 5, 400)
ESTIMATING = [
    MLELinearRegression(),
    MAPLinearRegression(prior_scale=1),
    MAPLinearRegression(store_posterior="diagonal"),
    MAPLinearRegressionCV(alphas=4),
    MAPRegression("gamma"),
    MAPRegression("student_t"),
    MAPRegression(Poisson(dispersion=None)),
    MAPRegressionCV("tweedie", prior_scales=3),
]


def test_fractional_weights_give_the_errors_of_weighted_least_squares():
    design = np.c_[np.ones(400), X] * np.sqrt(FRACTIONAL)[:, None]
    squares = np.linalg.lstsq(design, y * np.sqrt(FRACTIONAL), rcond=None)[1]
    expected = np.sqrt(squares / 397 * np.linalg.inv(design.T @ design).diagonal())
    assert_allclose(MLELinearRegression().fit(X, y, FRACTIONAL).summary().std_error, expected)


@pytest.mark.parametrize("model", ESTIMATING, ids=repr)
def test_fractional_weights_are_precisions_and_whole_ones_ask(model):
    stated = clone(model).set_params(weight_type="precision").fit(X, y, FRACTIONAL)
    assert_allclose(clone(model).fit(X, y, FRACTIONAL).summary().upper, stated.summary().upper)
    copies = clone(model).set_params(weight_type="frequency").fit(X, y, WHOLE)
    found = pickle.loads(pickle.dumps(clone(model).fit(X, y, WHOLE)))
    assert_allclose(found.predict(X), copies.predict(X))
    assert_allclose(found.posterior_.mean, copies.posterior_.mean)
    for call in (
        found.summary,
        found.posterior_.sample,
        lambda: predict_interval(found, X),
        lambda: means_and_residuals(found, X, y, WHOLE, None, 0),
        lambda: found.posterior_.variance,
        lambda: MAPLinearRegression(found.posterior_).fit(X, y),
    ):
        with pytest.raises(ValueError, match=r"weight_type='frequency'.*weight_type='precision'"):
            call()


@pytest.mark.parametrize(("rates", "expected"), [(False, "frequency"), (True, "precision")])
def test_a_negative_binomials_weights_are_copies_if_y_is_whole(rates, expected):
    target = y / FRACTIONAL if rates else y
    found, stated = (
        MAPRegression("negative_binomial", weight_type=kind).fit(X, target, FRACTIONAL)
        for kind in ("auto", expected)
    )
    assert_allclose(found.summary().upper, stated.summary().upper)


def test_alpha_is_scikit_learns_under_precision_weights():
    found = MAPLinearRegression("laplace", alpha=0.3).fit(X, y, FRACTIONAL)
    assert_allclose(found.coef_, linear_model.Lasso(0.3, tol=1e-12).fit(X, y, FRACTIONAL).coef_)


@pytest.mark.parametrize("fractional", [0, 3])
@pytest.mark.parametrize(
    ("model", "tol"),
    [
        (MLELinearRegression(), 1e-9),
        (MAPRegression("gamma"), 1e-3),
        (MAPLinearRegression(store_posterior="diagonal"), 1e-3),
    ],
    ids=["linear", "gamma", "diagonal"],
)
def test_a_stream_decides_on_all_its_rows(model, tol, fractional):
    weights, stream = WHOLE + 0.5 * (np.arange(400) // 100 == fractional), clone(model)
    stated = clone(model).set_params(weight_type="precision")
    for rows in np.arange(400).reshape(4, -1):
        stream.partial_fit(X[rows], y[rows], weights[rows])
        stated.partial_fit(X[rows], y[rows], weights[rows])
    assert_allclose(stream.summary().std_error, stated.summary().std_error, rtol=tol)


def test_blocks_decide_on_all_their_rows():
    lazy = pytest.importorskip("dask.array").from_array(X, (100, 2))
    weights = WHOLE + 0.5 * (np.arange(400) == 399)
    expected = MLELinearRegression(weight_type="precision").fit(X, y, weights).summary().std_error
    assert_allclose(MLELinearRegression().fit(lazy, y, weights).summary().std_error, expected)


@pytest.mark.parametrize("weight_type", ["auto", "frequency", "precision"])
def test_a_binomials_weights_are_always_trials(weight_type):
    successes = np.random.default_rng(1).binomial(WHOLE, 0.4)
    model = MAPRegression("binomial", "flat", weight_type=weight_type)
    found = model.fit(X, successes / WHOLE, WHOLE).summary().statistics["aic"]
    assert found == pytest.approx(6 - 2 * binom.logpmf(successes, WHOLE, model.predict(X)).sum())


def test_the_inverse_gaussian_aic_takes_the_dispersion_at_its_peak():
    model = MAPRegression(Tweedie(3), "flat").fit(X, y)
    mean = model.predict(X)
    dispersion = np.mean((y - mean) ** 2 / (y * mean**2))
    expected = invgauss.logpdf(y, mean * dispersion, scale=1 / dispersion).sum()
    assert model.summary().statistics["aic"] == pytest.approx(8 - 2 * expected)
