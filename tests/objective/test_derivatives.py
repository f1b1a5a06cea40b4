"""Gradients and curvatures against finite differences, and values against scipy's densities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special, stats

from mapreg._likelihoods import Binomial, Categorical, Normal, Response
from mapreg._matrix import design_matrix
from mapreg._objective.moments import Moments
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._terms.columns import Columns
from mapreg._terms.layout import Layout
from mapreg.priors import Cauchy, Flat, Gaussian, GaussianLaplace, Laplace, StudentT

rng = np.random.default_rng(0)
X = rng.standard_normal((30, 4)) * (rng.random((30, 4)) < 0.7) + [0, 0, 0, 50]
WEIGHTS = rng.integers(0, 4, 30).astype(float)
TARGETS = {
    "normal": (Normal(), rng.standard_normal(30)),
    "bernoulli": (Binomial(), np.arange(30) % 2),
    "categorical": (Categorical(3), np.arange(30) % 3),
}


def differences(function, at, step=1e-6):
    moves = step * np.eye(len(at))
    return np.array([function(at + move) - function(at - move) for move in moves]) / (2 * step)


def check_derivatives(log_likelihood):
    theta = np.random.default_rng(1).normal(0, 0.03, log_likelihood.layout.size)
    point = log_likelihood.at(theta)
    gradient = differences(lambda at: log_likelihood.at(at).value, theta)
    hessian = -differences(lambda at: log_likelihood.at(at).gradient, theta)
    curvature, close = log_likelihood.information(point), {"rtol": 1e-6, "atol": 1e-5}
    assert_allclose(point.gradient, gradient, **close)
    assert_allclose(curvature.times(theta), hessian @ theta, **close)  # before a matrix exists
    assert_allclose(curvature.diagonal, hessian.diagonal(), **close)
    assert_allclose(curvature.matrix, hessian, **close)
    assert_allclose(curvature.root().T @ curvature.root(), hessian, **close)


@pytest.mark.parametrize("likelihood", TARGETS)
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("intercept", [True, False])
def test_rows(likelihood, layout, weights, intercept):
    likelihood, y = TARGETS[likelihood]
    check_derivatives(
        RowsLogLikelihood(
            likelihood, design_matrix(layout(X), weights, intercept), Response(y, weights)
        )
    )


@pytest.mark.parametrize("rooted", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
def test_moments(rooted, intercept):
    y = TARGETS["normal"][1]
    (log_likelihood,) = Moments.of(
        design_matrix(X, WEIGHTS, intercept), y[:, None], WEIGHTS, rooted
    ).log_likelihoods(Normal())
    check_derivatives(log_likelihood)
    raw = np.linspace(-1, 1, 4 + intercept)
    residual = y - X @ raw[-4:] - raw[0] * intercept
    assert log_likelihood.at(log_likelihood.origin.from_raw(raw)).value == pytest.approx(
        -WEIGHTS @ residual**2 / 2
    )


def test_likelihoods_keep_their_digits_at_extreme_scores():
    score, ones = np.array([[-700.0, -40, 0, 40, 700]]), np.ones(5, int)
    pair = np.vstack([0 * score, score])
    for likelihood, scores in (Binomial(), score), (Categorical(2), pair):
        value, gradient = (
            -likelihood.held_out_loss(Response(ones), scores) / 2,
            likelihood.value_and_gradient(Response(ones), scores)[1],
        )
        assert_allclose(value, special.log_expit(score[0]))
        assert_allclose(gradient[-1], special.expit(-score[0]))
        assert_allclose(
            likelihood.row_curvature(Response(ones), scores).diagonal[-1],
            stats.logistic.pdf(score[0]),
        )


@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (Gaussian(), stats.norm),
        (Laplace(), stats.laplace),
        (Cauchy(), stats.cauchy),
        (StudentT(3), stats.t(3)),
    ],
    ids=["gaussian", "laplace", "cauchy", "student"],
)
def test_prior_densities(prior, density):
    z = np.linspace(-5, 5, 11)
    assert_allclose(prior.log_density(z), density.logpdf(z))


@pytest.mark.parametrize(
    "prior",
    [Gaussian(1), Laplace(1), GaussianLaplace(0.3, 1), Cauchy(1), StudentT(3, 1), Flat()],
    ids=repr,
)
def test_priors(prior):
    penalty = PriorBlocks.of(prior, Columns(3)).at_scale(2.0).penalty(Layout(True, 3))
    theta = np.array([5.0, 0.2, 1.3, 2.1])  # near the mean, where even heavy tails are concave
    kinks = penalty.l1 * np.sign(theta - penalty.mean)
    hessian = -differences(penalty.gradient, theta)
    gradient = differences(penalty.value, theta)
    assert_allclose(penalty.gradient(theta) - kinks, gradient, atol=1e-8)
    assert_allclose(np.diag(penalty.hessian(theta)), hessian, atol=1e-8)
    assert gradient[0] == 0  # the intercept's prior is flat


@pytest.mark.parametrize("n_rows", [7, 513, 5001])
@pytest.mark.parametrize("margin", [0, 60])
def test_the_bernoulli_total_keeps_its_digits(n_rows, margin):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, n_rows)
    margins = margin + rng.standard_normal(n_rows)
    total, _ = Binomial().value_and_gradient(Response(y), ((2 * y - 1) * margins)[None])
    assert_allclose(total, special.log_expit(margins).sum(), rtol=1e-13)
