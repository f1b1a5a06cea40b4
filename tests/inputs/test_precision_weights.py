"""Precision weights in a linear model, against least squares on rescaled rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import problem
from scipy import stats
from sklearn.base import clone

from mapreg import MAPLinearRegression, MAPLinearRegressionCV, MLELinearRegression

X, y = problem(60, 4)
WEIGHTS = np.random.default_rng(0).uniform(0.001, 0.1, 60) * (np.arange(60) % 6 > 0)
ROOTS = np.sqrt(WEIGHTS[WEIGHTS > 0])


@pytest.mark.parametrize(
    "model",
    [
        MLELinearRegression(),
        MAPLinearRegression(alpha=0.3),
        MAPLinearRegression(prior_scale=0.5),
        MAPLinearRegression(prior_scale="evidence"),
        MAPLinearRegression("laplace", prior_scale=0.2),
    ],
    ids=repr,
)
@pytest.mark.parametrize("route", ["fit", "stream", "fit and stream"])
def test_they_equal_rescaled_rows(model, route):
    model = clone(model).set_params(fit_intercept=False)
    expected = clone(model).fit(X[WEIGHTS > 0] * ROOTS[:, None], y[WEIGHTS > 0] * ROOTS)
    model.set_params(weight_type="precision")
    if route == "fit":
        model.fit(X, y, WEIGHTS)
    else:
        (model.partial_fit if route == "stream" else model.fit)(X[:30], y[:30], WEIGHTS[:30])
        model.partial_fit(X[30:], y[30:], WEIGHTS[30:])
    assert_allclose(model.summary().upper, expected.summary().upper, rtol=1e-6)
    errors = model.noise_scale_ / ROOTS
    density = stats.norm.logpdf((y - model.predict(X))[WEIGHTS > 0], scale=errors)
    assert model.log_likelihood_ == pytest.approx(density.sum())
    if hasattr(model, "log_evidence_"):
        assert model.log_evidence_ == pytest.approx(expected.log_evidence_ + np.log(ROOTS).sum())


def test_cross_validation_counts_the_rows():
    model = MAPLinearRegressionCV(weight_type="precision").fit(X, y, WEIGHTS)
    plain = MAPLinearRegression(alpha=model.alpha_, weight_type="precision").fit(X, y, WEIGHTS)
    assert model.noise_scale_ == pytest.approx(plain.noise_scale_)


def test_a_bad_or_changed_type_is_refused():
    with pytest.raises(ValueError, match="weight_type must be one of"):
        MLELinearRegression(weight_type="analytic").fit(X, y)
    for before, after in ("frequency", "precision"), ("precision", "frequency"):
        model = MLELinearRegression(weight_type=before).fit(X, y)
        with pytest.raises(ValueError, match="weight_type has changed"):
            model.set_params(weight_type=after).partial_fit(X, y)
