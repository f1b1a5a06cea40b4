"""Yesterday's posterior is today's prior."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

from mapreg import MAPLinearRegression, MAPLogisticRegression

pd = pytest.importorskip("pandas")


def data(n=200, offset=0.0):
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(n, 3)) @ [[1, 0.8, 0], [0, 0.6, 0], [0, 0, 5]]
    Z[n // 2 :] += 0.5
    X = pd.DataFrame(Z + np.array([0, offset, 0]), columns=list("abc"))
    return X, Z @ [1, -1, 0.1] + rng.normal(size=n), rng


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("n_targets", [1, 2])
def test_two_stages_are_one_fit(intercept, n_targets):
    X, y, _ = data(offset=1e6 * intercept)
    y = y if n_targets == 1 else np.column_stack([y, y**2])
    common = {"noise_scale": 1.3, "fit_intercept": intercept}
    batch = MAPLinearRegression(prior_scale=0.3, **common).fit(X, y)
    old = clone(batch).fit(X[:100], y[:100])
    new = pickle.loads(pickle.dumps(clone(MAPLinearRegression(old.posterior_, **common))))
    new.fit(X[100:][list("cab")], y[100:])
    assert_allclose(new.coef_[..., [1, 2, 0]], batch.coef_, rtol=1e-9)
    assert_allclose(new.intercept_, batch.intercept_, rtol=1e-9)
    order = [new.posterior_.names.index(name) for name in batch.posterior_.names]
    assert_allclose(new.posterior_.covariance[order][:, order], batch.posterior_.covariance, 1e-8)
    streamed = clone(new).partial_fit(X[100:150], y[100:150]).partial_fit(X[150:], y[150:])
    assert_allclose(streamed.coef_, batch.coef_, rtol=1e-9)


@pytest.mark.parametrize("solver", ["auto", "gradient", "sgd"])
def test_the_noise_is_that_of_the_new_rows(solver):
    X, y, rng = data()
    prior = MAPLinearRegression().fit(X[:100], y[:100]).posterior_
    X, y = X[100:], y[100:] + 3 * rng.normal(size=100)
    model = MAPLinearRegression(prior, solver=solver, random_state=0).fit(X, y)
    A, variance = np.column_stack([np.ones(100), X]), model.noise_scale_**2
    precision = np.linalg.inv(prior.covariance)
    covariance = np.linalg.inv(precision + A.T @ A / variance)
    mean = covariance @ (precision @ prior.mean + A.T @ y / variance)
    assert_allclose([model.intercept_, *model.coef_], mean, atol=1e-4 if solver == "sgd" else 1e-9)
    spent = np.trace(A @ covariance @ A.T) / variance
    assert_allclose(variance, ((y - A @ mean) ** 2).sum() / (100 - spent))
    likelihood = stats.norm.logpdf(y, A @ mean, variance**0.5).sum()
    density = stats.multivariate_normal.logpdf(mean, prior.mean, prior.covariance)
    assert_allclose(model.log_posterior_, likelihood + density)
    assert model.prior_ is prior


def test_a_few_rows_keep_the_old_noise():
    X, y, _ = data()
    old = MAPLinearRegression().fit(X[:199], y[:199])
    new = MAPLinearRegression(old.posterior_).fit(X[199:], y[199:])
    assert_allclose(new.noise_scale_, old.noise_scale_)
    assert_allclose(new.coef_, MAPLinearRegression().fit(X, y).coef_)


def test_bounds_and_cross_validation():
    X, y, _ = data()
    model = MAPLinearRegression(MAPLinearRegression("laplace", alpha=0.01).fit(X, y).posterior_)
    assert cross_val_score(model, X, y).min() > 0
    assert model.set_params(positive=True).fit(X, y).coef_[1] == 0
    assert (model.posterior_.mean[1:] > 0).all()


def test_a_logistic_mode_balances_the_rows_against_the_full_covariance():
    X, y, _ = data()
    prior = MAPLogisticRegression().fit(X[:100], y[:100] > 0).posterior_
    model = MAPLogisticRegression(prior).fit(X[100:], y[100:] > 0)
    A, theta = np.column_stack([np.ones(100), X[100:]]), np.append(model.intercept_, model.coef_)
    pull = np.linalg.solve(prior.covariance, theta - prior.mean)
    assert_allclose(A.T @ ((y[100:] > 0) - special.expit(A @ theta)), pull, atol=1e-7)
    MAPLogisticRegression(prior).partial_fit(X[:1], [True], classes=[False, True])


def test_several_classes_agree_with_a_stream():
    X, y, _ = data(600)
    y = np.digitize(y, [-0.5, 0.5])
    old = MAPLogisticRegression(prior_scale=0.3).fit(X[:300], y[:300])
    new = MAPLogisticRegression(old.posterior_).fit(X[300:], y[300:])
    assert_allclose(new.coef_, old.partial_fit(X[300:], y[300:]).coef_, atol=1e-7)
    assert_allclose(new.intercept_, old.intercept_, atol=1e-7)


def test_a_posterior_of_something_else_is_refused():
    X, y, _ = data()
    prior = MAPLinearRegression().fit(X, y).posterior_
    labels = np.where(y > 0, "up", "down")
    for model, *arguments, message in [
        (MAPLinearRegression(prior), X.rename(columns={"b": "z"}), y, "X lacks 'b' and it lacks"),
        (MAPLinearRegression(prior), X.to_numpy()[:, :2], y, "3 columns, but X has 2"),
        (MAPLinearRegression(prior), X, np.c_[y, y], "2 numeric targets"),
        (MAPLinearRegression(prior, fit_intercept=False), X, y, "fit_intercept=True"),
        (MAPLogisticRegression(prior), X, labels, "1 numeric target"),
        (MAPLogisticRegression(MAPLogisticRegression().fit(X, labels).posterior_), X, y > 0, "up"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(*arguments)
    with pytest.warns(UserWarning, match="X has no names"):
        MAPLinearRegression(prior).fit(X.to_numpy(), y)
