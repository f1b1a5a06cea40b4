"""`prior_scale_grid`, and the warning of a scale that smothers the data."""

import re

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mapreg import (
    MAPLinearRegression,
    MAPLinearRegressionCV,
    MAPLogisticRegression,
    MAPRegression,
    MLELinearRegression,
    PriorWarning,
    prior_scale_grid,
)
from mapreg.priors import Fixed, Gaussian, GroupLaplace

pytestmark = pytest.mark.filterwarnings("error::mapreg.PriorWarning")
rng = np.random.default_rng(0)
X = rng.normal(size=(400, 4))
SCORE = X @ [0.6, -0.5, 0.3, 0]
y = 1e4 * (SCORE + rng.normal(size=400))
COUNTS = rng.poisson(np.exp(SCORE / 2 + X[:, 3]))
CASES = {
    "ridge": (MAPLinearRegression(), X, y),
    "lasso": (MAPLinearRegression("laplace"), sparse.csr_array(X), y),
    "group": (MAPLinearRegression(GroupLaplace()), X, y),
    "bounded": (MAPLinearRegression(positive=True), X, y),
    "autoscale": (MAPLinearRegression(Gaussian(autoscale=True)), X * [1e-3, 1, 1e3, 1] + 1e4, y),
    "collinear": (MAPLinearRegression(), X / 20 + X[:, 3:], y),
    "two classes": (MAPLogisticRegression(), X / 1e3, y > 0),
    "three classes": (MAPLogisticRegression("laplace"), 1e3 * X, np.digitize(y, [-5e3, 5e3])),
    "offset": (MAPRegression("poisson", {3: Fixed(1), "*": Gaussian()}), X, COUNTS),
    "gamma": (MAPRegression("gamma"), X, np.exp(y / 3e4)),
    "student": (MAPRegression("student_t"), X, y),
}


def share_explained(model, X, y, scale):
    """Of what a flat prior explains."""
    fits = (clone(model).set_params(prior_scale=each).fit(X, y) for each in (scale, np.inf))
    found, flat = (fit.summary().statistics["deviance_explained"] for fit in fits)
    return found / flat


@pytest.mark.parametrize("name", CASES)
def test_the_grid_runs_from_strong_to_flat_and_a_far_smaller_scale_warns(name):
    model, X, y = CASES[name]
    grid = prior_scale_grid(model, X, y, n=4)
    shares = [share_explained(model, X, y, scale) for scale in grid]
    assert (np.diff(grid) > 0).all()
    assert 0.2 < shares[0] < 0.9
    assert shares[-1] > 0.99
    with pytest.warns(PriorWarning) as caught:
        clone(model).set_params(prior_scale=grid[0] / 10).fit(X, y)
    named = float(re.search(r"about prior_scale=(\S+)\. ", str(caught[0].message))[1])
    assert share_explained(model, X, y, named) > 0.8


def test_a_search_over_a_pipelines_grid_is_quiet_and_near_least_squares():
    steps = make_pipeline(StandardScaler(), MAPLinearRegression("laplace"))
    grid = {"maplinearregression__prior_scale": prior_scale_grid(steps, X, y, n=6)}
    search = GridSearchCV(steps, grid, error_score="raise").fit(X, y)
    assert search.score(X, y) > 0.99 * MLELinearRegression().fit(X, y).score(X, y)


@pytest.mark.parametrize("shape", [(300, 5), (60, 40), (40, 200)])
@pytest.mark.parametrize("estimator", [MAPLinearRegression, MAPLogisticRegression])
def test_noise_is_no_signal(estimator, shape):
    for random in map(np.random.default_rng, range(5)):
        model = estimator(prior_scale=1e-3).fit(
            random.normal(size=shape), random.random(shape[0]) < 0.4
        )
        assert abs(model.coef_).max() < 1e-3


@pytest.mark.parametrize(
    ("model", "weighted"),
    [(MAPLinearRegression(), True), (MAPLogisticRegression(class_weight="balanced"), False)],
    ids=["whole weights", "balanced"],
)
def test_weights_do_not_make_a_signal_of_noise(model, weighted):
    for random in map(np.random.default_rng, range(10)):
        weights = random.integers(1, 50, 400) if weighted else None
        model.set_params(prior_scale=1e-4).fit(X, random.random(400) < 0.05, weights)
        assert abs(model.coef_).max() < 1e-2


def test_one_clear_column_among_many_is_a_signal():
    wide = np.c_[X[:100], np.random.default_rng(1).normal(size=(100, 500))]
    with pytest.warns(PriorWarning):
        MAPLinearRegression(prior_scale=1e-3).fit(wide, 3 * wide[:, 0] + y[:100] / 1e4)


@pytest.mark.parametrize(
    "model", [MLELinearRegression(), MAPLinearRegressionCV(), MAPLinearRegression("flat")]
)
def test_a_model_with_no_scale_to_tune_is_refused(model):
    with pytest.raises(ValueError, match="prior_scale"):
        prior_scale_grid(model, X, y)
