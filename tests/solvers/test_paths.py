"""Modes that share their work along a path, and the factor that passes between them."""

import numpy as np
import pytest
from families import Waiting
from numpy.testing import assert_allclose
from scipy import sparse

from mapreg import (
    MAPLinearRegression,
    MAPLinearRegressionCV,
    MAPLogisticRegression,
    MAPLogisticRegressionCV,
    MAPRegression,
    MAPRegressionCV,
)
from mapreg.likelihoods import Normal
from mapreg.priors import GaussianLaplace, Laplace

pytestmark = pytest.mark.filterwarnings("ignore:The best score")

PRIORS = [Laplace(), Laplace(0.05), Laplace(lower=0), GaussianLaplace(0.5)]


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("likelihood", ["normal", "binomial", "categorical", "own"])
@pytest.mark.parametrize(
    ("shape", "layout"), [((150, 20), np.asarray), ((60, 230), sparse.csr_array)]
)
def test_each_mode_of_a_path_is_that_of_a_fit_on_its_own(shape, layout, likelihood, prior):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=shape) + rng.normal(size=(shape[0], 1))) * (rng.random(shape) < 0.6)
    score = X[:, :4] @ [0.6, -0.6, 0.4, 0.2]
    ranks = (score + rng.logistic(size=len(X))).argsort().argsort()
    if likelihood in ("normal", "own"):
        family = Normal(1) if likelihood == "normal" else Waiting()
        y = (
            score + rng.normal(size=len(X))
            if likelihood == "normal"
            else rng.exponential(np.exp(score))
        )
        path, alone = MAPRegressionCV(family, prior), MAPRegression(family, prior)
    else:
        y = ranks * (2 if likelihood == "binomial" else 3) // len(X)
        path, alone = MAPLogisticRegressionCV(prior), MAPLogisticRegression(prior)
    path.set_params(prior_scales=np.geomspace(0.02, 1, 16), cv=2).fit(layout(X), y)
    for scale, coef in list(zip(path.prior_scales_, path.coef_path_, strict=True))[3::4]:
        alone.set_params(prior_scale=scale, tol=1e-14).fit(X, y)
        assert_allclose(coef, alone.coef_, atol=1e-4)


def test_repeated_columns_add_up_to_the_fit_without_them():
    rng = np.random.default_rng(0)
    X = 1.0 * (rng.normal(size=(60, 5)) @ rng.normal(size=(5, 90)) + rng.normal(size=(60, 90)) > 1)
    y, copies = X[:, :6].sum(axis=1) + rng.normal(size=60), np.r_[:90, rng.integers(90, size=300)]
    plain = MAPLinearRegression("laplace", alpha=1e-3).fit(X, y)
    alone = MAPLinearRegression("laplace", alpha=1e-3).fit(X[:, copies], y)
    path = MAPLinearRegressionCV("laplace", alphas=np.geomspace(1, 1e-3, 20), cv=2)
    for coef in alone.coef_, path.fit(X[:, copies], y).coef_path_[-1]:
        assert np.count_nonzero(coef) < len(X)
        assert_allclose(np.bincount(copies, coef), plain.coef_, atol=1e-7)


def test_a_loose_tolerance_takes_fewer_steps_and_is_still_met():
    rng = np.random.default_rng(0)
    y = rng.integers(12, size=1500)
    X = rng.normal(size=(12, 100))[y] + rng.normal(size=(1500, 100))
    unconstrained, tight = (MAPLogisticRegression(tol=tol).fit(X, y) for tol in (1e-2, 1e-10))
    loss = (tight.coef_**2).sum() / 2 - tight.log_likelihood_
    assert unconstrained.n_iter_ < tight.n_iter_
    assert tight.log_posterior_ - unconstrained.log_posterior_ < 1e-2 * loss
