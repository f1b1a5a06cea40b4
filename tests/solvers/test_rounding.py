"""Columns and rows whose digits are easily lost."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import labelled, problem, reference_logistic, target_for
from scipy import sparse
from scipy.optimize import LinearConstraint, brentq, minimize
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from mapreg import MAPLinearRegression, MAPLogisticRegression, MLELinearRegression
from mapreg._solvers.subproblem import Direction
from mapreg.priors import Gaussian, GaussianLaplace

parts = np.random.default_rng(1).random((90, 5))
ROUNDED = [
    (parts / parts.sum(axis=1, keepdims=True)).sum(axis=1),
    np.r_[np.full(89, 0.3), 0.1 + 0.2],
]


@pytest.mark.parametrize("model", [MAPLogisticRegression("flat")])
@pytest.mark.parametrize("shape", [(100, 2), (5000, 20)])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("offset", [100, 1e4, 1e9])
def test_a_shifted_copy_of_a_column_changes_no_prediction(model, shape, n_classes, offset):
    X, y = labelled(*shape, n_classes)
    redundant = np.column_stack([X, X[:, 0] + offset])
    found = model.fit(redundant, y).predict_proba(redundant)
    assert_allclose(found, reference_logistic().fit(X, y).predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("model", [MAPLogisticRegression("flat")])
@pytest.mark.parametrize("shape", [(80, 3), (500, 6)])
@pytest.mark.parametrize("n_light", [20])
@pytest.mark.parametrize("weight", [1e-8, 1e-18, 1e-40])
def test_a_column_seen_only_on_light_rows_gets_its_coefficient(model, shape, n_light, weight):
    """The heavy rows decide the other coefficients, and the light rows then decide the last."""
    X, y = labelled(*shape)
    light = np.arange(len(y)) < n_light
    X[~light, -1] = 0
    offsets = reference_logistic().fit(X[~light, :-1], y[~light]).decision_function(X[light, :-1])
    column = X[light, -1]
    expected = brentq(lambda b: column @ (y[light] - expit(offsets + b * column)), -50, 50)
    model.fit(X, y, sample_weight=np.where(light, weight, 1))
    assert model.coef_[0, -1] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("column", ROUNDED, ids=["total", "one odd row"])
@pytest.mark.parametrize("route", ["dense", "sparse", "chunks"])
@pytest.mark.parametrize("prior", ["flat", Gaussian(autoscale=True)], ids=repr)
@pytest.mark.parametrize("estimator", [MAPLinearRegression, MAPLogisticRegression])
def test_a_column_that_varies_only_by_rounding_is_constant(estimator, prior, route, column):
    X, y = labelled(90, 3)

    def coefficients(X):
        model = estimator(prior)
        if route != "chunks":
            return model.fit(X if route == "dense" else sparse.csr_array(X), y).coef_.ravel()
        for rows in np.split(np.arange(90), 2):
            model.partial_fit(X[rows], y[rows], **target_for(model, y)[1])
        return model.coef_.ravel()

    assert_allclose(coefficients(np.c_[X, column]), np.append(coefficients(X), 0), atol=1e-6)


@pytest.mark.parametrize("fill", [1e15, -1e30, 9.96921e36])
@pytest.mark.parametrize("row", [0, 150])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("prior", ["gaussian", "laplace", "flat"])
def test_a_fill_value_leaves_a_logistic_fit_at_its_optimum(prior, layout, row, fill):
    """A row that agrees with the rest changes nothing; one that does not holds its column at 0."""
    X, y = problem(300, 3)
    filled = layout(np.insert(X, row, [fill, 0, 0], axis=0))
    agreeing, disagreeing = (
        MAPLogisticRegression(prior).fit(filled, np.insert(y > 0, row, label)).coef_[0]
        for label in (fill > 0, fill < 0)
    )
    assert_allclose(agreeing, MAPLogisticRegression(prior).fit(X, y > 0).coef_[0], rtol=1e-4)
    without = MAPLogisticRegression(prior).fit(X[:, 1:], y > 0).coef_[0]
    assert_allclose(disagreeing, np.append(0, without), atol=1e-5)


@pytest.mark.parametrize("unit", [1e-300, 1e-170, 1e170])
@pytest.mark.parametrize("rare", [False, True])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("model", [MLELinearRegression(), MAPLogisticRegression("flat")], ids=repr)
def test_a_column_that_cannot_be_squared_is_named(model, layout, rare, unit):
    X, y = problem(2000, 3)
    X[:, 1] *= unit * np.isin(np.arange(2000), [3, 5, 7, 9] if rare else np.arange(2000))
    with pytest.raises(ValueError, match=r"to square in column 1\. Rescale"):
        model.fit(layout(X), target_for(model, y)[0])


def check_profile_of_a_table(counts, lower, upper):
    """`counts` has a row for each value of one yes/no column, and a column for each class."""
    counts = np.array(counts)
    X = np.repeat([0.0, 1.0], counts.sum(axis=1))[:, None]
    y = np.repeat(np.tile(np.arange(counts.shape[1]), 2), counts.ravel())
    with warnings.catch_warnings(action="ignore"):
        table = MAPLogisticRegression("flat").fit(X, y).summary(X, y, method="profile")
    assert list(table.lower) == pytest.approx(lower, abs=5e-3)
    assert list(table.upper) == pytest.approx(upper, abs=5e-3)


@pytest.mark.parametrize("shape", [(20, 60), (20, 30), (10, 1200)])
@pytest.mark.parametrize("alpha", [1e-14, 1e-30])
def test_a_faint_ridge_on_wide_raw_columns_gives_the_least_norm(shape, alpha):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=shape) * np.logspace(0, 6, shape[1]), rng.normal(size=shape[0])
    expected = np.linalg.pinv(X[1:] - X[0]) @ (y[1:] - y[0])
    found = MAPLinearRegression(alpha=alpha).fit(X, y).coef_
    assert_allclose(found, expected, atol=1e-8 * abs(expected).max())


@pytest.mark.parametrize("seed", range(3))
def test_a_lasso_without_an_intercept_on_huge_means(seed):
    """In the limit the coefficients sum to zero, and a vanishing part of them is the intercept."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(15, 40))
    y = X[:, 0] + rng.normal(size=15)
    parts = np.hstack([X, -X]) - np.r_[X.mean(axis=0), -X.mean(axis=0)]

    def loss(b):
        residual = y - y.mean() - parts @ b
        return residual @ residual / 30e-4 + b.sum(), 1 - residual @ parts / 15e-4

    total = LinearConstraint(np.repeat([1, -1], 40), 0, 0)
    options = {"bounds": [(0, None)] * 80, "constraints": total, "options": {"maxiter": 2000}}
    expected = minimize(loss, np.zeros(80), jac=True, tol=1e-12, **options).fun
    coef = MAPLinearRegression("laplace", alpha=1e-4, fit_intercept=False).fit(X + 1e6, y).coef_
    found = np.mean((y - (X + 1e6) @ coef) ** 2) / 2e-4 + abs(coef).sum()
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_faint_lasso_uses_what_parts_near_copies(seed):
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(800, 100)) * (rng.random((800, 100)) < 0.1)
    y = Z[:, :10].sum(axis=1) + rng.logistic(size=800) > 0
    X = (np.c_[Z, 2.54 * Z] * 1e6).astype("f").astype(float)
    apart = np.c_[X[:, :100] / 1e6, X[:, 100:] - 2.54 * X[:, :100]]
    expected = LogisticRegression(C=1e10, solver="newton-cholesky", tol=1e-10).fit(apart, y)
    model = MAPLogisticRegression("laplace", prior_scale=1e5).fit(X, y)
    assert_allclose(model.predict_proba(X), expected.predict_proba(apart), atol=1e-3)


def test_a_faint_positive_ridge_on_wide_sparse_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 1500)) * (rng.random((40, 1500)) < 0.3)
    y = X[:, :20].sum(axis=1)
    coef = MAPLinearRegression(alpha=1e-7, positive=True).fit(sparse.csr_array(X), y).coef_
    rows = X[1:] - X[0]  # the least norm that interpolates is X' times a dual, cut at zero
    dual = np.linalg.lstsq(rows[:, coef > 0].T, coef[coef > 0], rcond=None)[0]
    assert_allclose(coef, (dual @ rows).clip(0), atol=1e-5)
    assert_allclose(rows @ coef, y[1:] - y[0], atol=1e-5)


def test_a_multinomial_profile_is_unbounded_where_the_likelihood_never_falls():
    """The empty cell lets one class's slope fall for ever, which lifts both other contrasts."""
    check_profile_of_a_table(
        [[6, 5, 7], [4, 3, 0]],
        lower=[-0.696, -0.165, -0.931, -0.343, -0.504, -np.inf],
        upper=[0.645, np.inf, 0.478, np.inf, 0.786, -0.335],
    )


def test_a_profile_is_unbounded_along_a_plane_that_separates():
    X, _ = problem(15, 3)
    with pytest.warns(ConvergenceWarning):
        model = MAPLogisticRegression("flat").fit(X, X @ [2, -1, 0] > 0)
    table = model.summary(X, X @ [2, -1, 0] > 0, method="profile")
    assert (table.upper[1], table.lower[2]) == (np.inf, -np.inf)


@pytest.mark.parametrize("estimator", [MAPLinearRegression, MAPLogisticRegression])
def test_the_check_of_optimality_catches_a_solver_that_stops_short(estimator, monkeypatch):
    def idle(subproblem, start):
        return Direction(subproblem.centre, 0.0, 0.0)

    def idle_kernel(model, point, *options):
        model.adopt(None, SimpleNamespace(exact=True, least_pivot=1))
        return Direction(point.theta, 0.0, 0.0)

    weak = {"alpha": 0.01} if estimator is MAPLinearRegression else {}
    monkeypatch.setattr("mapreg._solvers.subproblem.fallback.by_active_set", idle)
    monkeypatch.setattr("mapreg._solvers.kept_model.KeptModel.direction", idle_kernel)
    with pytest.warns(ConvergenceWarning, match="short of the optimum"):
        model = estimator(GaussianLaplace(), **weak).fit(*labelled(100, 3))
    assert not model.converged_
