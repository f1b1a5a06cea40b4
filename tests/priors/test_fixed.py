"""A fixed coefficient is an offset: the fit equals that of y less its column."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import labelled, problem
from scipy import sparse

from mapreg import (
    MAPLinearRegression,
    MAPLinearRegressionCV,
    MAPLogisticRegression,
    MAPRegression,
    predict_interval,
)
from mapreg.priors import Fixed, Flat, Gaussian, Laplace

MODELS = [
    MAPLinearRegression("flat"),
    MAPLinearRegression(alpha=0),
    MAPLinearRegression(alpha=30),
    MAPLinearRegression(prior_scale=0.3),
    MAPLinearRegression(prior_scale="evidence"),
    MAPLinearRegression(Gaussian(autoscale=True), positive=True),
    MAPLinearRegression("laplace", alpha=0.2),
    MAPLinearRegression("laplace", prior_scale=0.1),
    MAPLinearRegression(solver="gradient"),
    MAPLinearRegression(solver="sgd", random_state=0),
    MAPLinearRegressionCV(alphas=[1, 10, 100, 1e4]),
    MAPLinearRegressionCV("laplace", alphas=[0.01, 0.1, 0.3, 3], cv=3),
    MAPRegression("student_t"),
]


@pytest.mark.filterwarnings("ignore:The best score is at the edge")
@pytest.mark.parametrize("plain", MODELS, ids=repr)
@pytest.mark.parametrize("value", [-2.5, 0])
def test_it_equals_taking_the_column_from_y(plain, value):
    X, y = problem(80, 7)
    X[:, -1] += 3 + X[:, 0]
    shifted, prior = y + value * X[:, -1], {-1: Fixed(value), "*": plain.prior}
    model = type(plain)(**plain.get_params(deep=False) | {"prior": prior}).fit(X, shifted)
    plain.fit(X[:, :-1], y)
    assert model.coef_[-1] == value
    assert_allclose(model.coef_[:-1], plain.coef_, atol=1e-6)
    assert_allclose(model.summary().lower[:-1], plain.summary().lower, atol=1e-5)
    ends = np.array(predict_interval(model, X)) - value * X[:, -1]
    assert_allclose(ends, predict_interval(plain, X[:, :-1]), atol=1e-5)
    for name in "log_posterior_", "log_evidence_", "noise_scale_", "rank_", "cv_scores_":
        assert_allclose(getattr(model, name, 0), getattr(plain, name, 0), rtol=1e-6)


@pytest.mark.parametrize("shape", [(30, 200), (3000, 1500), (300, 6000)], ids=str)
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_it_holds_on_wide_and_on_large_data(shape, layout):
    X, y = problem(*shape)
    X *= abs(X) > 2
    X[:, -1] = np.linspace(1, 2, len(X))
    model = MAPLinearRegression({-1: Fixed(2)}, alpha=5).fit(layout(X), y + 2 * X[:, -1])
    plain = MAPLinearRegression(alpha=5).fit(X[:, :-1], y)
    assert_allclose(model.coef_, np.append(plain.coef_, 2), atol=1e-4)
    assert model.noise_scale_ == pytest.approx(plain.noise_scale_, rel=0.03)


def test_a_logistic_offset_meets_the_conditions_of_a_mode():
    X, y = labelled(200, 3)
    model = MAPLogisticRegression({range(2): Fixed([1, -0.5]), 2: Flat()}).fit(X, y)
    assert model.coef_[0, :2].tolist() == [1, -0.5]
    assert (y - model.predict_proba(X)[:, 1]) @ X[:, 2] == pytest.approx(0, abs=1e-6)


def test_what_has_no_meaning_is_refused():
    X, y = labelled(60, 3, n_classes=3)
    with pytest.raises(ValueError, match="three classes or more"):
        MAPLogisticRegression({0: Fixed(1)}).fit(X, y)
    with pytest.raises(ValueError, match="finite value"):
        MAPLinearRegression({0: Fixed(np.nan), 1: Laplace()}).fit(X, y)
    with pytest.raises(ValueError, match="logarithm of the exposure"):
        MAPRegression("poisson", {0: Fixed(1)}).fit(X * 1e4, y)
