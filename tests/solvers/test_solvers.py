"""The first-order solver, the textbook update, warm starts, and fits that fall short."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from mapreg import MAPLinearRegression, MAPLogisticRegression, MLELinearRegression

rng = np.random.default_rng(0)
X = rng.standard_normal((50, 4)) + np.array([0, 1, 0, -1])
y = X @ [1.5, -1, 0, 0.1] + 1 + rng.standard_normal(50)
LABELS = (y + rng.logistic(size=50) > 0).astype(int)
THREE = np.digitize(y + rng.logistic(size=50), [-1, 1])


def naive_ascent(target, mean, noise, prior, scale, rate, n_steps):
    intercept, coef = 0.0, np.zeros(4)
    for _ in range(n_steps):
        residual = (target - mean(X @ coef + intercept)) / noise**2
        intercept += rate * residual.sum()
        coef = coef + rate * (residual @ X - (prior == "gaussian") * coef / scale**2)
        if prior == "laplace":
            coef = np.sign(coef) * np.maximum(abs(coef) - rate / scale, 0)
    return np.append(intercept, coef)


@pytest.mark.parametrize("prior", ["flat", "gaussian", "laplace"])
@pytest.mark.parametrize("n_steps", [1, 2, 7])
def test_a_learning_rate_gives_the_textbook_update(prior, n_steps):
    options = {"prior_scale": 0.3, "solver": "gradient", "learning_rate": 0.01, "max_iter": n_steps}
    for model, target, mean, noise in [
        (MAPLinearRegression(prior, noise_scale=2, **options), y, lambda score: score, 2),
        (MAPLogisticRegression(prior, **options), LABELS, expit, 1),
    ]:
        with pytest.warns(ConvergenceWarning, match="max_iter"):
            model.fit(X, target)
        expected = naive_ascent(target, mean, noise, prior, 0.3, 0.01, n_steps)
        assert_allclose(np.append(model.intercept_, model.coef_), expected, rtol=1e-11)
        assert model.n_iter_ == n_steps
        assert not model.converged_


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (MLELinearRegression(), y),
        (MAPLinearRegression("laplace", prior_scale=1, noise_scale=0.1), y),
        (MAPLogisticRegression(), LABELS),
        (MAPLogisticRegression(), THREE),
    ],
)
def test_a_rate_that_diverges_names_one_that_works(model, target):
    textbook = clone(model).set_params(solver="gradient", learning_rate=5.0)
    with pytest.raises(ValueError, match="diverged") as error:
        textbook.fit(X, target)
    rate = float(re.search(r"Use learning_rate=(\S+)", str(error.value))[1])
    textbook.set_params(learning_rate=rate).fit(X, target)
    assert_allclose(textbook.coef_, clone(model).fit(X, target).coef_, atol=1e-3)


@pytest.mark.parametrize("prior", ["flat", "gaussian", "laplace"])
@pytest.mark.parametrize("positive", [False, True])
def test_both_solvers_reach_one_optimum_in_raw_units(prior, positive):
    raw = X * [1e4, 1, 1e-2, 30] + [1e6, 0, 0, 2000]
    for model, target in [
        (MAPLinearRegression(prior, alpha=0.1, positive=positive), y),
        (MAPLogisticRegression(prior, positive=positive), LABELS),
    ]:
        natural = clone(model).fit(raw, target)
        assert_allclose(model.set_params(solver="gradient").fit(raw, target).coef_, natural.coef_)


@pytest.mark.parametrize("solver", ["natural", "gradient"])
def test_running_out_of_iterations_warns(solver):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = MAPLogisticRegression(solver=solver, max_iter=2).fit(X, LABELS)
    assert not model.converged_


@pytest.mark.parametrize("solver", ["natural", "gradient"])
@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
def test_a_warm_start_saves_steps_and_changes_nothing(solver, prior):
    model = MAPLogisticRegression(prior, solver=solver, warm_start=True)
    cold = clone(model).fit(X, LABELS)
    assert model.fit(X, LABELS).fit(X, LABELS).n_iter_ < cold.n_iter_
    assert_allclose(model.fit(-X, LABELS).fit(X, LABELS).coef_, cold.coef_, atol=1e-8)
    assert_array_equal(model.fit(X[:, :2], THREE).fit(X, LABELS).coef_, cold.coef_)


@pytest.mark.parametrize("prior", ["flat", "gaussian", "laplace"])
@pytest.mark.parametrize("target", [LABELS, THREE], ids=["binary", "multinomial"])
def test_a_warm_start_from_other_units_costs_little(prior, target):
    model = MAPLogisticRegression(prior, prior_scale=100, warm_start=True, max_iter=30)
    cold = clone(model).fit(1e3 * X, target)
    assert_allclose(model.fit(-X, target).fit(1e3 * X, target).coef_, cold.coef_, atol=1e-10)


def test_a_warm_start_still_gives_the_least_norm():
    twins = X[:, [0, 0, 1, 2]]
    warm = MLELinearRegression(warm_start=True).fit(X, y).fit(twins, y)
    assert_allclose(warm.coef_, np.linalg.pinv(twins - twins.mean(axis=0)) @ y)


def test_verbose_prints_each_iteration(capsys):
    model = MAPLogisticRegression(verbose=1).fit(X, LABELS)
    assert capsys.readouterr().out.count("log-posterior") == model.n_iter_
