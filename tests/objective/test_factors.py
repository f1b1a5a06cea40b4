"""Every kind of factor, against the inverse of its matrix written out in full."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from mapreg._likelihoods.curvature import Softmax
from mapreg._linalg.covariance import Covariance
from mapreg._linalg.hessian import Coupling, DenseHessian
from mapreg._linalg.root_factor import root_factor
from mapreg._linalg.schur import LevelsGram
from mapreg._linalg.woodbury import SpectralWoodbury
from mapreg._matrix import design_matrix
from mapreg._objective.hessians.rows import RowsHessian
from mapreg._objective.hessians.softmax import SoftmaxHessian

N_LEVELS = 12


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def ridge_of(size, n_flat=1):
    return np.r_[np.zeros(n_flat), np.linspace(0.5, 2, size - n_flat)]


def of_hessian(hessian, ridge):
    return hessian.factor(ridge), hessian.matrix, ridge


def of_root(root, ridge, factor_of=root_factor):
    return factor_of(root, ridge), root.T @ root, ridge


def levels(shifted=True):
    """An intercept, two numbers and one category."""
    X = np.column_stack([np.ones(60), normal(60, 2), np.eye(N_LEVELS)[np.arange(60) % N_LEVELS]])
    shift = np.r_[0, X[:, 1:].mean(axis=0)] * shifted
    return LevelsGram(sparse.csr_array(X.T @ X), shift, slice(3, 3 + N_LEVELS))


def walk():
    """Steps between the levels, and the row that anchors their mean."""
    rows = np.vstack([np.diff(np.eye(N_LEVELS), axis=0), np.full(N_LEVELS, 1 / N_LEVELS)])
    return Coupling(sparse.csr_array(np.pad(rows, [(0, 0), (3, 0)])), np.full(N_LEVELS, 3.0))


def softmax(n_rows, n_columns):
    shares = np.random.default_rng(1).dirichlet(np.ones(3), n_rows).T
    design = design_matrix(normal(n_rows, n_columns), None, True)
    hessian = SoftmaxHessian(design, Softmax(shares * (1 - shares), shares), None, False)
    return of_hessian(hessian, np.tile(ridge_of(n_columns + 1, 0), 3))


def spectral(root, ridge):
    return SpectralWoodbury(root * ridge**-0.5, ridge)


COPIED = normal(20, 4)[:, [0, 1, 2, 3, 0]]
FACTORS = {
    "cholesky": lambda: of_hessian(DenseHessian(root=normal(20, 6)), ridge_of(6)),
    "pivoted": lambda: of_hessian(DenseHessian(COPIED.T @ COPIED), np.zeros(5)),
    "pseudo-inverse": lambda: of_root(COPIED, np.zeros(5)),
    "qr": lambda: of_root(normal(20, 6), ridge_of(6, 2)),
    "woodbury": lambda: of_root(normal(6, 20), ridge_of(20, 2)),
    "spectral": lambda: of_root(normal(6, 20), ridge_of(20, 0), spectral),
    "kernel": lambda: of_hessian(
        RowsHessian(design_matrix(normal(12, 40), None, True), None), ridge_of(41, 3)
    ),
    "softmax": lambda: softmax(30, 4),
    "wide softmax": lambda: softmax(5, 20),
    "levels": lambda: of_hessian(levels(), ridge_of(15)),
    "banded levels": lambda: of_hessian(levels().plus(walk()), ridge_of(15)),
    "anchored walk": lambda: of_hessian(levels().plus(walk()), np.r_[0, 1, 1, np.zeros(12)]),
}


@pytest.mark.parametrize("kind", FACTORS)
def test_a_factor_serves_both_fits_and_reports(kind):
    factor, matrix, ridge = FACTORS[kind]()
    inverse = np.linalg.pinv(matrix + np.diag(ridge), 1e-12)
    rows = normal(4, len(ridge))
    gradient = (matrix + np.diag(ridge)) @ rows[0]
    assert_allclose(factor.solve(gradient), inverse @ gradient, atol=1e-11)
    assert_allclose(factor.inverse(), inverse, atol=1e-11)
    assert_allclose(factor.draws(factor.whitened(rows)), rows @ inverse, atol=1e-11)
    assert factor.whitened(rows).shape == (4, factor.n_normals)
    assert_allclose(factor.variances(), inverse.diagonal(), atol=1e-11)
    assert_allclose(factor.variances_of(sparse.csr_array(rows)), np.diag(rows @ inverse @ rows.T))
    assert_allclose(factor.shrinkage(), ridge * inverse.diagonal(), atol=1e-11)
    assert factor.degrees_of_freedom() == pytest.approx(np.vdot(inverse, matrix))
    if factor.rank == len(ridge):
        assert factor.log_determinant() == pytest.approx(-np.linalg.slogdet(inverse)[1])


@pytest.mark.parametrize(
    "hessian",
    [DenseHessian(root=normal(30, 15)), DenseHessian(root=normal(6, 15)), levels(shifted=False)],
    ids=["tall", "wide", "levels"],
)
def test_an_infinite_ridge_has_no_variance(hessian):
    ridge = ridge_of(15)
    ridge[[2, 7]] = np.inf
    free = np.ix_(ridge < np.inf, ridge < np.inf)
    expected = np.zeros((15, 15))
    expected[free] = 4 * np.linalg.inv((hessian.matrix + np.diag(ridge))[free])
    covariance = Covariance.of(hessian, ridge, 4.0)
    assert_allclose(covariance.root @ covariance.root.T, expected, atol=1e-11)
    assert_allclose(covariance.widths**2, expected.diagonal(), atol=1e-11)


def test_a_weak_prior_on_wide_data_leaves_each_row_a_leverage_of_one():
    root = normal(12, 40)
    covariance = Covariance.of(DenseHessian(root=root), np.r_[0, np.full(39, 1e-12)], 1.0)
    assert_allclose(np.square(covariance.whitened(root)).sum(axis=1), 1, rtol=1e-6)
    assert_allclose(covariance.widths_of(sparse.csr_array(root)), 1, rtol=1e-6)
