"""Firth's correction, against its definition and its closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from outcomes import LAWS, differences, estimates
from scipy import sparse, stats

from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPRegression
from mapreg.likelihoods import Binomial
from mapreg.priors import Fixed, Jeffreys

RNG = np.random.default_rng(0)
X = RNG.normal(2, 1, (30, 3))
SEPARATED = X[:, 0] > 2.3
WEIGHTS = RNG.integers(1, 4, 30)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("link", [*LAWS, "log"])
def test_the_fit_is_the_mode_under_the_root_of_the_information(link, layout):
    model = MAPRegression(
        "poisson" if link == "log" else Binomial(link), {2: Fixed(0.1), "*": Jeffreys()}
    )
    found = estimates(model.fit(layout(X), SEPARATED, WEIGHTS))[:3]
    design = np.column_stack([np.ones(30), X[:, :2]])

    def parts(b):
        score = design @ b + 0.1 * X[:, 2]
        if link == "log":
            values, curvature = stats.poisson.logpmf(SEPARATED, np.exp(score)), np.exp(score)
        else:
            below, above = LAWS[link].logcdf(score), LAWS[link].logsf(score)
            values = np.where(SEPARATED, below, above)
            curvature = np.exp(2 * LAWS[link].logpdf(score) - below - above)
        return WEIGHTS @ values, np.linalg.slogdet(design.T * WEIGHTS * curvature @ design)[1] / 2

    assert model.converged_
    assert model.log_likelihood_ == pytest.approx(parts(found)[0])
    assert_allclose(differences(lambda b: sum(parts(b)), found), 0, atol=1e-3)


@pytest.mark.parametrize("link", LAWS)
def test_separated_rows_have_a_mode_however_far_their_scores_are(link):
    x = np.random.default_rng(0).normal(size=(1000, 1))
    model = MAPRegression(Binomial(link), Jeffreys()).fit(x, x[:, 0] > 0.5)
    assert model.converged_
    assert np.isfinite(model.summary().std_error).all()


def test_a_table_of_two_by_two_gains_a_half_in_each_cell():
    model = MAPLogisticRegression(Jeffreys()).fit([[0], [0], [1]], [0, 1, 0], [7, 3, 12])
    odds = np.array([3.5 / 7.5, 0.5 / 12.5])
    assert_allclose(estimates(model), np.log([odds[0], odds[1] / odds[0]]), rtol=1e-5)


def test_the_fit_does_not_depend_on_the_columns_units():
    moved = X * [1e-4, 1, 1e5] + [0, 1e6, 0]
    near, far = (MAPLogisticRegression(Jeffreys()).fit(each, SEPARATED) for each in (X, moved))
    assert_allclose(far.predict_proba(moved), near.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "method", "message"),
    [
        (MAPRegression("binomial", Jeffreys()), "partial_fit", "not a sum over rows"),
        (MAPLogisticRegression(Jeffreys(), solver="sgd"), "fit", "not a sum over rows"),
        (MAPLogisticRegression({0: Jeffreys()}), "fit", "over all the coefficients"),
        (MAPLinearRegression(Jeffreys()), "fit", "serves two classes"),
    ],
)
def test_a_refusal_says_why(model, method, message):
    with pytest.raises(ValueError, match=message):
        getattr(model, method)(X, SEPARATED)
