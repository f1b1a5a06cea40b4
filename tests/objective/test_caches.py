"""Filling a cache first changes no figure."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from mapreg import MAPLinearRegression, MLELinearRegression
from mapreg._fit.degrees_of_freedom import effective_df
from mapreg._fit.mode import Mode
from mapreg._likelihoods import Poisson, Response
from mapreg._linalg.hessian import DenseHessian
from mapreg._matrix import design_matrix
from mapreg._objective.expansion import Expansion, SumHessian
from mapreg._objective.hessians.rows import RowsHessian
from mapreg._objective.log_likelihood import Origin
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._planner.plan import HessianForm, Inexactness, Plan
from mapreg._terms.layout import Layout


@pytest.fixture(scope="module")
def table():
    """Sparse rows that the planner fits by products, though a factor would be affordable."""
    rng = np.random.default_rng(0)
    X = sparse.csr_array(rng.normal(size=(3000, 1200)) * (rng.random((3000, 1200)) < 0.01))
    assert not Plan.of(design_matrix(X, None, True).size, quadratic=True).factorises
    return X, X @ rng.normal(size=1200) + rng.normal(size=3000)


def test_a_factor_at_hand_does_not_change_the_degrees_of_freedom(table):
    hessian = RowsHessian(design_matrix(table[0], None, True), None)
    ridge = np.r_[0, np.full(1200, 30.0)]
    before = effective_df(hessian, ridge, 3000, unexplained=0.5, needed=False)
    exact = hessian.factor(ridge).degrees_of_freedom()
    after = effective_df(hessian, ridge, 3000, unexplained=0.5, needed=False)
    assert after == pytest.approx(before, rel=1e-10)
    assert before != pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("options", [{"alpha": 1e-4}, {"prior_scale": "evidence"}])
def test_a_weak_or_a_learned_prior_has_exact_degrees_of_freedom(table, options, monkeypatch):
    monkeypatch.setattr("mapreg._fit.mode.effective_df", None)  # the only way to an estimate
    MAPLinearRegression(**options, store_posterior=False).fit(*table)


@pytest.mark.parametrize(
    ("matrix_at", "expected"), [(Inexactness.SERIOUS, 5), (Inexactness.NEVER, None)]
)
@pytest.mark.parametrize("filled", [False, True])
def test_a_matrix_at_hand_does_not_change_the_rank(matrix_at, expected, filled, monkeypatch):
    planned, rank = Plan.of, Mode.rank.fget
    changes = {
        "form": "rows",
        "hessian": HessianForm.PRODUCTS,
        "matrix_at": matrix_at,
        "max_products": 99,
    }

    def rank_after_the_matrix(mode):
        assert mode.information.matrix.shape == (6, 6)
        return rank(mode)

    monkeypatch.setattr(Plan, "of", lambda *a, **k: replace(planned(*a, **k), **changes))
    if filled:
        monkeypatch.setattr(Mode, "rank", property(rank_after_the_matrix))
    X = np.random.default_rng(0).normal(size=(200, 6))
    model = MLELinearRegression(tol=1e-4, store_posterior=False)  # which products alone can meet
    assert model.fit(X[:, 1:], X[:, 0]).rank_ == expected


def test_a_gram_matrix_does_not_change_the_columns_moments():
    X = 3 + np.random.default_rng(0).normal(size=(10_000, 40))
    design = design_matrix(X, None, True)
    before = design.column_moments(None)
    design.gram(None)
    assert_array_equal(design.column_moments(None), before)


def test_a_point_is_as_good_after_its_gradient_is_read():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(50, 3)), rng.poisson(2, 50) * 1.0
    rows = RowsLogLikelihood(Poisson(), design_matrix(X, None, True), Response(y))
    theta = np.array([0.5, 0.1, 0, 0])
    point = rows.of_columns(np.arange(2)).at(theta[:2])
    before = rows.extended(point, theta).gradient
    assert_allclose(point.gradient, before[:2])
    assert_array_equal(rows.extended(point, theta).gradient, before)


def test_the_matrix_of_a_sum_does_not_change_its_blur():
    origin, zeros = Origin(Layout(True, 2), np.array([1e6, 0])), np.zeros(3)
    known = Expansion(origin, zeros, 0.0, zeros, np.eye(3))
    fresh, filled = (SumHessian(DenseHessian(np.eye(3)), known, None) for _ in range(2))
    assert_array_equal(filled.matrix, 2 * np.eye(3))
    assert_array_equal(fresh.column_rounding, filled.column_rounding)
