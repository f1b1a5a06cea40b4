"""Columns that look different in some of the rows, at sizes that take the shortcuts unforced."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit
from sklearn import linear_model as theirs
from sklearn.model_selection import KFold
from sklearn.preprocessing import scale

from mapreg import MAPLinearRegressionCV, MAPLogisticRegression
from mapreg import linear_model as ours
from mapreg._matrix import design_matrix
from mapreg._matrix.coded import with_codes
from mapreg._objective.moments import Moments

pytestmark = pytest.mark.filterwarnings("ignore:The best score")


def ridge_errors(X, y, alpha, weights=None):
    """The mean squared error of each of three folds, by scikit-learn's SVD."""
    weights, errors = np.ones(len(y)) if weights is None else weights, []
    for train, test in KFold(3).split(X):
        model = theirs.Ridge(alpha, solver="svd").fit(X[train], y[train], weights[train])
        errors.append(np.average((y[test] - model.predict(X[test])) ** 2, weights=weights[test]))
    return errors


def found_errors(X, y, alpha, weights=None):
    return -MAPLinearRegressionCV(alphas=[alpha], cv=3).fit(X, y, weights).cv_scores_[:, 0]


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize("weighted", [False, True])
def test_standardised_flags_that_a_fold_never_sets(layout, weighted):
    rng = np.random.default_rng(0)
    X = scale(np.c_[rng.normal(size=(2400, 20)), rng.random((2400, 250)) < 0.002])
    X = X.astype(np.float32).astype(float) if layout is np.float32 else X
    y, weights = X[:, 0] + rng.normal(size=2400), rng.random(2400) if weighted else None
    expected = ridge_errors(X, y, 1, weights)
    assert_allclose(found_errors(layout(X), y, 1, weights), expected, rtol=1e-9)


def as_codes(X):
    places = np.tile(np.arange(X.shape[1], dtype=np.int32), (len(X), 1))
    return with_codes(places, X.copy(), X.shape[1])


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array, sparse.csc_array, as_codes])
@pytest.mark.parametrize("spread", [0, 1e-9])
def test_a_gram_matrix_keeps_a_column_that_stays_at_its_shift(layout, spread):
    rng = np.random.default_rng(0)
    X, extra = rng.normal(2, size=(4000, 100)), rng.normal(size=(4000, 1))
    weights = rng.random(4000) * (np.arange(4000) < 2000)
    for _ in range(40):  # the shift follows these rows, by half as far each time
        shift = design_matrix(layout(X), None, True).shift
        X[:2000, :2] = shift[:2] + spread * rng.normal(size=(2000, 2))
    design = design_matrix(layout(X), None, True)
    full = np.column_stack([np.ones(4000), X - design.shift, extra])
    expected = full.T * weights @ full
    lengths = np.sqrt(expected.diagonal())
    assert (abs(design.gram(weights, extra) - expected) <= 1e-12 * np.outer(lengths, lengths)).all()


def test_subtraction_keeps_a_column_that_is_all_but_constant_in_the_test_rows():
    X = np.random.default_rng(0).normal(size=(90, 3))
    X[:30, 0] = 3 + 1e-7 * X[:30, 1]
    design, y = design_matrix(X[:, :2], None, True), X[:, 2:]
    part = Moments.of(design.with_rows(np.arange(30)), y[:30], None)
    rest = Moments.of(design, y, None).without(part, lambda columns: False)
    assert_allclose(rest.products, 59 * np.cov(X[30:].T), atol=1e-11)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_the_tails_of_radial_basis_functions_are_no_underflow(layout):
    X = np.exp(-8 * (np.linspace(0, 400, 300)[:, None] - np.linspace(0, 400, 40)) ** 2)
    y = X.sum(axis=1) + np.random.default_rng(0).normal(size=300)
    assert_allclose(ours.Ridge().fit(layout(X), y).coef_, theirs.Ridge().fit(X, y).coef_, 0, 1e-12)
    assert_allclose(found_errors(layout(X), y, 1), ridge_errors(X, y, 1), rtol=1e-9)


@pytest.mark.parametrize("layout", [sparse.csr_array, sparse.csc_array])
def test_zeros_in_weightless_rows_cost_a_huge_mean_no_digits(layout):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(700, 4)), 1.0 * (np.arange(700) % 7 > 0)
    X[:, 0] = (1e9 + X[:, 0]) * weights
    design, kept = design_matrix(layout(X), weights, True), X[weights > 0]
    assert_allclose(design.column_moments(weights)[1], kept.var(axis=0), rtol=1e-10)
    scores = design.times(np.array([[0, 0.3, 0, 0, 0]]))[0, weights > 0]
    assert_allclose(scores - scores[0], 0.3 * (kept[:, 0] - kept[0, 0]), atol=1e-12)


def test_a_tall_warm_start_on_near_twins_has_the_errors_of_irls():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(45_000, 4))
    y = X[:, 0] - X[:, 1] + rng.logistic(size=len(X)) > 0
    X[:, 1] = X[:, 0] + 1e-4 * X[:, 1]
    Z, theta = np.column_stack([np.ones(len(X)), X]), np.zeros(5)
    ridge = np.diag([0, *[1e-12] * 4])
    for _ in range(10):
        mean = expit(Z @ theta)
        covariance = np.linalg.inv(Z.T * (mean * (1 - mean)) @ Z + ridge)
        theta += covariance @ (Z.T @ (y - mean) - ridge @ theta)
    model = MAPLogisticRegression(prior_scale=1, warm_start=True).fit(X, y)
    model.set_params(prior_scale=1e6).fit(X, y)
    assert_allclose(model.coef_[0, :2], theta[1:3], rtol=1e-6)
    assert_allclose(model.summary().std_error, np.sqrt(covariance.diagonal()), rtol=1e-3)
