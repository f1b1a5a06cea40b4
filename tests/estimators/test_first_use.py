"""A linear fit leaves its statistics for their first use, and nothing in between changes them."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import problem
from sklearn.base import BaseEstimator
from sklearn.metrics import r2_score

from mapreg import MAPLinearRegression, MAPRegression, MLELinearRegression
from mapreg.likelihoods import Gamma
from mapreg.priors import Gaussian


def ridge_by_hand(X, y, alpha):
    """The noise's scale and the slopes' standard errors."""
    X, y = X - X.mean(axis=0), y - y.mean()
    inverse = np.linalg.inv(X.T @ X + alpha * np.eye(X.shape[1]))
    residuals = y - X @ inverse @ X.T @ y
    noise = (residuals @ residuals / (len(y) - 1 - np.trace(inverse @ X.T @ X))) ** 0.5
    return noise, noise * inverse.diagonal() ** 0.5


@pytest.mark.parametrize(
    "handle", [lambda m: m, copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_later_changes_to_the_rows_or_the_parameters_do_not_show(handle):
    X, y = problem(300, 5)
    noise, errors = ridge_by_hand(X, y, 30)
    model = MAPLinearRegression(Gaussian(), alpha=30).fit(X, y)
    assert "noise_scale_" not in vars(model)
    X[:] = y[:] = 0
    model = handle(model.set_params(alpha=1, prior__mean=5))
    assert model.noise_scale_ == pytest.approx(noise)
    assert (model.alpha_, model.prior_.mean) == (30, 0)
    assert_allclose(np.diag(model.posterior_.covariance)[-5:] ** 0.5, errors, rtol=0.01)


@pytest.mark.parametrize("model", [MAPLinearRegression("laplace"), MLELinearRegression()], ids=repr)
def test_what_waits_holds_neither_the_rows_nor_the_model(model):
    X, y = problem(300, 5)
    model, rows = copy.copy(model).fit(X, y), [weakref.ref(X), weakref.ref(y)]
    del X, y
    gc.collect()
    assert "_deferred_" in vars(model)
    assert [row() for row in rows] == [None, None]
    gc.disable()
    try:
        model = weakref.ref(model)
        assert model() is None
    finally:
        gc.enable()


def test_a_new_fit_replaces_what_was_read_and_what_was_not():
    (X, y), model = problem(300, 5), MAPLinearRegression()
    assert not hasattr(model, "noise_scale_")
    for rows in slice(100), slice(200), slice(150):
        noise = ridge_by_hand(X[rows], y[rows], 1)[0]
        assert model.fit(X[rows], y[rows]).noise_scale_ == pytest.approx(noise)
    model.fit(X[:100], y[:100]).partial_fit(X[100:], y[100:])
    assert model.noise_scale_ == pytest.approx(ridge_by_hand(X, y, 1)[0])
    assert {"history_", "noise_scale_"} <= set(dir(model.fit(X, y)))
    assert not hasattr(model.fit(X, y), "rank_")
    assert not hasattr(model.fit(X, y).set_params(store_posterior=False).fit(X, y), "posterior_")


@pytest.mark.parametrize("deep", [False, True])
def test_the_parameters_are_those_that_scikit_learn_finds(deep):
    for model in MAPLinearRegression(), MAPRegression(Gamma(), Gaussian(1)):
        assert list(model.get_params(deep).items()) == list(
            BaseEstimator.get_params(model, deep).items()
        )


def test_the_score_is_scikit_learns():
    X, y = problem(50, 3)
    model = MAPLinearRegression().fit(X, y)
    for target in y, y[::-1], 0 * y, y.round().astype(int), y[:, None]:
        assert model.score(X, target) == pytest.approx(
            r2_score(target, model.predict(X)), rel=1e-12
        )
    with pytest.raises(ValueError, match="NaN"):
        model.score(X, np.where(y > 0, y, np.nan))
