"""Each shortcut that only large data takes gives the fit that the plain rows give."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone

from mapreg import MAPLinearRegression, MAPLinearRegressionCV, MAPLogisticRegression, MAPRegression
from mapreg._likelihoods import Binomial, Normal, Poisson, Response
from mapreg._matrix import design_matrix, quickest_layout
from mapreg._objective.data import Data
from mapreg._objective.hessians.rows import SparseGramHessian
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._planner.shortcuts import SMALL_COPY


def one_hot(rng, n_rows, levels):
    return np.hstack([np.eye(count)[rng.integers(count, size=n_rows)] for count in levels])


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array, sparse.csc_array])
def test_equal_rows_count_as_their_weight(layout):
    rng = np.random.default_rng(0)
    X, weights = one_hot(rng, 12_000, [3, 4]), rng.integers(3, size=12_000) * 1.0
    X[0, 0] += 1e-15  # a row that only its last digits set apart
    y = 1 * (X @ rng.normal(size=7) + rng.logistic(size=len(X)) > 0)
    distinct, places = np.unique(np.column_stack([X, y]), axis=0, return_inverse=True)
    kept = Data.of(Binomial(), layout(X), y, weights, True).log_likelihoods[0].size.n_rows
    assert len(distinct) <= kept < len(X) / 5
    model = MAPLogisticRegression().fit(layout(X), y, weights)
    plain = clone(model).fit(
        distinct[:, :-1], distinct[:, -1], np.bincount(places.ravel(), weights)
    )
    assert_allclose(model.coef_, plain.coef_, atol=1e-8)
    assert_allclose(model.summary().std_error, plain.summary().std_error, rtol=1e-6)


@pytest.mark.parametrize("layout", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("weight", [None, 1e-3])
def test_a_subsample_has_every_row_of_a_rare_column(layout, weight):
    rng, counts = np.random.default_rng(0), np.array([3, 20, 60, 20_000, 30_000])
    X = np.column_stack([np.eye(5).repeat(counts, axis=0) * 7, rng.normal(size=counts.sum())])
    y, weights = rng.poisson(2, len(X)) * 1.0, weight and np.full(len(X), weight)
    design = design_matrix(layout(X), weights, True)
    few = RowsLogLikelihood(Poisson(), design, Response(y, weights)).subsample(4000)
    present = few.design.X[:, :5].toarray() != 0
    assert 3500 < len(present) < 4500
    assert present.sum(axis=0)[:3].tolist() == counts[:3].tolist()
    assert_allclose(few.weights @ present / (weight or 1), counts, rtol=0.08)


@pytest.mark.parametrize("max_iter", [None, 6])
@pytest.mark.parametrize("twin", [False, True])
def test_a_tall_fit_by_secant_steps_has_the_mode_and_the_errors_of_irls(max_iter, twin):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 16)) * 10.0 ** rng.integers(-3, 4, 16)
    y = rng.poisson(np.exp(1 + X / X.std(axis=0) @ rng.normal(0, 0.1, 16)))
    Z, theta = np.column_stack([np.ones(len(X)), X]), np.r_[1.0, np.zeros(16)]
    for _ in range(10):
        mean = np.exp(Z @ theta)
        theta += (covariance := np.linalg.inv(Z.T * mean @ Z)) @ Z.T @ (y - mean)
    model = MAPRegression("poisson", "flat", max_iter=max_iter)
    model.fit(np.column_stack([X, X[:, 0]]) if twin else X, y)
    assert model.converged_
    if twin:  # the least norm shares the coefficient evenly
        assert_allclose(model.coef_[[0, -1]], theta[1] / 2, rtol=1e-5)
    else:
        errors = np.sqrt(covariance.diagonal())
        assert abs((np.r_[model.intercept_, model.coef_] - theta) / errors).max() < 1e-3
        assert_allclose(model.summary().std_error, errors, rtol=1e-3)


@pytest.mark.parametrize("intercept", [False, True])
def test_standardised_dummies_are_sparse_plus_a_shift(intercept):
    rng = np.random.default_rng(0)
    X = one_hot(rng, 3000, [200, 300]) * rng.uniform(1, 9, 500) - intercept * rng.random(500)
    design = quickest_layout(design_matrix(X, None, intercept), None, quadratic=False)
    assert design.size.sparse
    full = np.column_stack([np.ones((3000, int(intercept))), X - design.shift])
    theta = rng.normal(size=(2, design.n_columns))
    assert_allclose(design.times(theta), theta @ full.T, atol=1e-10)
    assert_allclose(design.gram(None), full.T @ full, atol=1e-9)


@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
def test_a_sparse_gram_matrix_meets_the_kkt_conditions(prior):
    rng = np.random.default_rng(0)
    codes = rng.integers(600, size=(8000, 2)) + np.array([0, 600])
    X = sparse.csr_array((np.ones(16_000), codes.ravel(), 2 * np.arange(8001)), shape=(8000, 1200))
    y, weights = X @ rng.normal(size=1200) + rng.normal(size=8000), rng.random(8000)
    rows = Data.of(Normal(), X, y, weights, True, smooth=False).log_likelihoods[0]
    assert isinstance(rows.hessian(rows.at(rows.start()), rows.plan), SparseGramHessian)
    model = MAPLinearRegression(prior, prior_scale=0.5, noise_scale=1).fit(X, y, weights)
    pull, coef = X.T @ (weights * (y - model.predict(X))), model.coef_
    held = 4 * coef if prior == "gaussian" else np.where(coef, 2 * np.sign(coef), pull.clip(-2, 2))
    assert_allclose(pull, held, atol=1e-3)


def peak_share(model, X, y):
    tracemalloc.start()
    try:
        model.fit(X, y)
        return tracemalloc.get_traced_memory()[1] / X.nbytes
    finally:
        tracemalloc.stop()


def test_several_classes_take_under_half_the_memory_of_a_tall_x():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_000, 60))
    assert X.size > SMALL_COPY
    y = (X[:, :4] + rng.gumbel(size=(len(X), 4))).argmax(axis=1)
    assert peak_share(MAPLogisticRegression(), X, y) < 0.5


@pytest.mark.filterwarnings("ignore:The best score")
def test_leave_one_out_holds_few_copies_of_a_square_x():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1100, 1100)), rng.normal(size=1100)
    assert peak_share(MAPLinearRegressionCV(), X, y) < 4
