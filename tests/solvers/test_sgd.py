"""Mini-batches reach the optimum without tuning, or say that they did not."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, Ridge

from mapreg import MAPLinearRegression, MAPLogisticRegression, MLELinearRegression
from mapreg.priors import Cauchy


def raw_columns(n=2000):
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(n, 6))
    Z[:, 1] += Z[:, 0]
    y = Z @ [1, -1, 0.5, 0, 0, 0.2] + rng.normal(size=n)
    X = np.column_stack([Z * [1e3, 1, 1e-2, 1, 1, 50] + [1e6, 0, 0, 0, 7, 0], np.ones(n)])
    return X, y, rng


def sgd(model, **changes):
    return clone(model).set_params(**{"solver": "sgd", "random_state": 0} | changes)


@pytest.mark.parametrize(
    ("model", "cuts"),
    [
        (MLELinearRegression(), None),
        (MAPLinearRegression(positive=True), None),
        (MAPLinearRegression("laplace", prior_scale=0.01), None),
        (MAPLinearRegression(prior_scale="evidence"), None),
        (MAPLinearRegression(Cauchy(scale=0.1)), None),
        (MAPLogisticRegression(), [0]),
        (MAPLogisticRegression("laplace", prior_scale=0.05), [2]),
        (MAPLogisticRegression(prior_scale=0.1), [-1, 1]),
    ],
    ids=repr,
)
def test_it_finds_the_optimum_on_raw_columns(model, cuts):
    X, y, rng = raw_columns()
    y, weights = y if cuts is None else np.digitize(y, cuts), rng.integers(0, 4, len(y))
    if cuts and len(cuts) > 1:
        X = X[:, 1:5]  # a shift common to the classes feels only the prior, which is slow
    fitted, exact = sgd(model).fit(X, y, weights), clone(model).fit(X, y, weights)
    assert fitted.converged_
    assert_allclose(fitted.log_posterior_, exact.log_posterior_, rtol=1e-8)
    assert_array_equal(fitted.coef_[..., :6] == 0, exact.coef_[..., :6] == 0)
    assert (np.diff(fitted.history_) >= 0).all()


def test_it_agrees_with_lasso_and_with_ridge_on_rare_sparse_columns():
    X, y, rng = raw_columns()
    fitted = sgd(MAPLinearRegression("laplace", alpha=0.1)).fit(X, y)
    assert_allclose(fitted.predict(X), Lasso(0.1, tol=1e-12).fit(X, y).predict(X), atol=1e-3)
    X = np.eye(30)[np.minimum(rng.geometric(0.3, 2000), 29)]
    fitted = sgd(MAPLinearRegression(alpha=10), batch_size=100).fit(sparse.csr_array(X), y)
    assert_allclose(fitted.coef_, Ridge(10).fit(X, y).coef_, atol=1e-3)


def test_the_seed_the_rate_and_the_batch_size_decide_the_path():
    X, y, _ = raw_columns(500)
    model = MAPLinearRegression()
    first = sgd(model).fit(X, y)
    assert_array_equal(first.coef_, sgd(model).fit(X, y).coef_)
    for change in [
        {"random_state": np.random.default_rng(1)},
        {"learning_rate": 0.05},
        {"learning_rate": 1e4},
        {"batch_size": 2},
        {"batch_size": 10_000},
    ]:
        other = sgd(model, **change).fit(X, y)
        assert other.history_[0] != first.history_[0]
        assert_allclose(other.log_posterior_, first.log_posterior_, rtol=1e-8)


@pytest.mark.parametrize("change", [{"max_iter": 2}, {"learning_rate": 1e-13, "max_iter": 20}])
def test_it_does_not_claim_an_optimum_that_it_has_not_reached(change):
    X, y, _ = raw_columns(500)
    with pytest.warns(ConvergenceWarning):
        assert not sgd(MAPLinearRegression(), **change).fit(X, y).converged_
    with pytest.warns(ConvergenceWarning, match="separated"):
        sgd(MAPLogisticRegression("flat"), max_iter=50).fit(X, X[:, 1] > 0)


def test_early_stopping_shrinks_as_a_prior_does():
    rng = np.random.default_rng(0)
    X, truth = rng.normal(size=(200, 150)), rng.normal(size=150) / 8
    y = X @ truth + 1.5 * rng.normal(size=200)
    model = sgd(MLELinearRegression(), early_stopping=True, validation_fraction=0.25).fit(X, y)
    assert not model.converged_
    error = np.linalg.norm(model.coef_ - truth)
    assert error < np.linalg.norm(MLELinearRegression().fit(X, y).coef_ - truth) / 2
    assert len(model.history_) == model.n_iter_
    with pytest.warns(ConvergenceWarning):  # the kept epoch is the best, not the last
        cut = clone(model).set_params(max_iter=model.n_iter_).fit(X, y)
    assert_array_equal(cut.coef_, model.coef_)


def test_early_stopping_keeps_a_rare_class():
    X, y, _ = raw_columns(300)
    y = np.digitize(y, [0, y.max()])
    model = sgd(MAPLogisticRegression(), early_stopping=True).fit(X, y)
    assert np.isfinite(model.intercept_).all()
    assert model.score(X, y) > 0.65


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"early_stopping": True}, "early_stopping needs solver='sgd'"),
        ({"batch_size": 8}, "batch_size needs solver='sgd'"),
        ({"solver": "sgd", "batch_size": 0}, "batch_size must be"),
        ({"solver": "sgd", "validation_fraction": 1}, "validation_fraction must be"),
        ({"solver": "sgd", "early_stopping": True}, "no rows to hold out"),
    ],
)
def test_bad_parameters_are_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        MAPLogisticRegression(**parameters).fit([[0], [1]], [0, 1])
