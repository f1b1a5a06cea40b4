"""Wide problems, solved in the space of their rows, against the matrix written out in full."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from mapreg import MAPLinearRegression
from mapreg._matrix import design_matrix
from mapreg._objective.hessians.sample_space import KernelFactor
from mapreg._solvers.subproblem import iterative
from mapreg.priors import Gaussian

LAYOUTS = {"dense": np.asarray, "csr": sparse.csr_array, "csc": sparse.csc_array}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("even", [False, True])
def test_the_kernel_factor_is_the_hessians(even, intercept, layout):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(40, 120)) * (rng.random((40, 120)) < 0.08), rng.random(40)
    X[:, 5], X[:, 9], weights[3] = 2 + rng.normal(size=40), 0, 0
    design, ridge = design_matrix(LAYOUTS[layout](X), weights, intercept), np.ones(120 + intercept)
    if not even:
        ridge *= rng.uniform(0.1, 10, len(ridge))
        ridge[5 + intercept] = 0
    ridge[:intercept] = 0
    full = np.column_stack([np.ones((40, int(intercept))), X - design.shift])
    gram = full.T * weights @ full
    factor = KernelFactor.of(design, weights, ridge, gram.diagonal())
    inverse, vector = np.linalg.inv(gram + np.diag(ridge)), rng.normal(size=len(ridge))
    assert_allclose(factor.solve(vector), inverse @ vector, atol=1e-11)
    assert_allclose(factor.inverse(), inverse, atol=1e-11)
    assert_allclose(factor.shrinkage(), ridge * inverse.diagonal(), atol=1e-11)
    assert factor.degrees_of_freedom() == pytest.approx(np.vdot(inverse, gram))
    assert factor.log_determinant() == pytest.approx(-np.linalg.slogdet(inverse)[1])


def closed_form(X, y, weights, alpha, intercept=True):
    means = [intercept * np.average(each, 0, weights) for each in (X, y)]
    rows, targets = (X - means[0]) * weights[:, None] ** 0.5, (y - means[1]) * weights**0.5
    if alpha > 1:
        return np.linalg.solve(rows @ rows.T + alpha * np.eye(len(y)), targets) @ rows
    left, singular, right = np.linalg.svd(rows, full_matrices=False)
    return targets @ left * (singular / (singular**2 + alpha)) @ right


def test_a_weak_ridge_on_dummies_beside_raw_numbers():
    rng = np.random.default_rng(0)
    dummies, numbers = rng.random((150, 1500)) < 0.01, rng.normal(size=(150, 6))
    X, y = np.hstack([dummies, numbers * np.logspace(0, 5, 6)]), rng.normal(size=150)
    model = MAPLinearRegression(alpha=1e-6).fit(sparse.csr_array(X), y)
    assert_allclose(model.coef_, closed_form(X, y, np.ones(150), 1e-6), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("intercept", [False, True])
def test_the_dual_of_a_ridge_on_rare_words(intercept, layout, monkeypatch):
    rng, solved, solve = np.random.default_rng(0), [], iterative.by_dual_products
    monkeypatch.setattr(
        iterative, "by_dual_products", lambda own: solved.append(solve(own)) or solved[-1]
    )
    X = 0.4 * (rng.random((900, 4000)) < 0.2 / np.arange(1, 4001) ** 0.7)
    y, weights = 5 + X[:, :30].sum(axis=1) + rng.normal(size=900), rng.integers(3, size=900) / 2
    model = MAPLinearRegression(
        Gaussian(0.1), alpha=2, fit_intercept=intercept, weight_type="frequency"
    )
    model.fit(LAYOUTS[layout](X), y, weights)
    assert [found is not None for found in solved] == [True]
    expected = 0.1 + closed_form(X, y - 0.1 * X.sum(axis=1), weights, 2, intercept)
    assert np.linalg.norm(model.coef_ - expected) < 1e-5 * np.linalg.norm(expected)
    squares = weights @ (y - model.predict(X)) ** 2 / model.noise_scale_**2
    normaliser = weights.sum() * np.log(2 * np.pi * model.noise_scale_**2)
    assert model.log_likelihood_ == pytest.approx(-(squares + normaliser) / 2, rel=1e-8)


@pytest.mark.parametrize("alpha", [1e-3, 1e-5])
def test_a_kernel_in_mixed_units_is_refined_to_what_an_svd_gives(alpha, monkeypatch):
    monkeypatch.setattr("mapreg._objective.hessians.sample_space.refines_kernel", lambda _: True)
    monkeypatch.setattr("mapreg._planner.plan.GRAM_COLUMNS", 10)
    monkeypatch.delattr("mapreg._linalg.hessian.root_factor")
    rng = np.random.default_rng(0)
    X = rng.random((150, 1100)) * (rng.random((150, 1100)) < 0.04) * 10 ** rng.uniform(-2, 3, 1100)
    y = rng.normal(size=150)
    model = MAPLinearRegression(alpha=alpha).fit(sparse.csr_array(X), y)
    left, values, right = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    along, values = (y @ left)[:-1], values[:-1]  # the last direction is that of the ones
    expected = along * values / (values**2 + alpha) @ right[:-1]
    assert_allclose(model.coef_, expected, atol=1e-7 * abs(expected).max())
    kept = alpha / (values**2 + alpha)
    noise = (np.square(along * kept).sum() / kept.sum()) ** 0.5
    noise = noise if kept.sum() > 1e-9 * len(y) else np.nan  # too little freedom to tell it
    assert model.noise_scale_ == pytest.approx(noise, rel=1e-3, nan_ok=True)
