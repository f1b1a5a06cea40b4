"""Quantile residuals are standard normal under the true model, and not under a wrong one."""

import numpy as np
import pytest
from families import Counts, Waiting
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

from mapreg import MAPLogisticRegression, MAPRegression, MLELinearRegression, plot

Figure = pytest.importorskip("matplotlib.figure").Figure

RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(2000, 1)), RNG.choice([1, 4, 20], 2000)
SCORE = X[:, 0] / 2
MEAN = np.exp(SCORE)
DRAWS = {
    "normal": lambda w: RNG.normal(SCORE, 3 / w**0.5),
    "student_t": lambda w: SCORE + RNG.standard_t(4, 2000) / w**0.5,
    "binomial": lambda w: RNG.binomial(w, expit(SCORE)) / w,
    "poisson": lambda w: RNG.poisson(MEAN * w) / w,
    "negative_binomial": lambda w: RNG.negative_binomial(2 * w, 2 / (2 + MEAN)) / w,
    "gamma": lambda w: RNG.gamma(2 * w, MEAN / 2 / w),
    "tweedie": lambda w: RNG.gamma(RNG.poisson(2 * w * MEAN**0.5), MEAN**0.5 / 2 / w),
}
TARGETS = {(name, w is WEIGHTS): draw(w) for name, draw in DRAWS.items() for w in (1, WEIGHTS)}


def residuals(model, y, **options):
    left, right = plot.residuals(model, X, y, ax=Figure().subplots(1, 2), **options)
    assert_allclose(right.lines[0].get_ydata(), np.sort(left.lines[0].get_ydata()))
    return left.lines[0].get_ydata()


@pytest.mark.parametrize(("name", "weighted"), TARGETS)
def test_they_are_normal_under_the_true_model(name, weighted):
    y, weights = TARGETS[name, weighted], WEIGHTS if weighted else None
    model = MAPRegression(name, weight_type="precision").fit(X, y, weights)
    found = residuals(model, y, sample_weight=weights)
    assert stats.kstest(found, "norm").pvalue > 0.01
    assert found[WEIGHTS == 20].std() == pytest.approx(1, abs=0.1)


def test_they_show_overdispersion():
    y = TARGETS["negative_binomial", False]
    assert stats.kstest(residuals(MAPRegression(Counts()).fit(X, y), y), "norm").pvalue < 1e-4


def test_targets_and_labels():
    y = np.c_[TARGETS["normal", False], TARGETS["gamma", False]]
    model = MLELinearRegression().fit(X, y)
    expected = (y - model.predict(X))[:, 0] / model.noise_scale_[0]
    assert_allclose(residuals(model, y, output=0), expected, atol=1e-9)
    labels = np.where(TARGETS["binomial", False], "yes", "no")
    assert (
        stats.kstest(residuals(MAPLogisticRegression().fit(X, labels), labels), "norm").pvalue
        > 0.01
    )
    with pytest.raises(NotImplementedError, match=r"Waiting\.cdf"):
        residuals(MAPRegression(Waiting()).fit(X, y[:, 1]), y[:, 1])
    with pytest.raises(ValueError, match="no quantiles"):
        residuals(MAPLogisticRegression().fit(X, WEIGHTS), WEIGHTS)
