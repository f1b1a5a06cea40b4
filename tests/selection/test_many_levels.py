"""Eliminating a large category's levels gives what the whole matrix of its dummies does."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import Ridge

from mapreg import (
    MAPLinearRegression,
    MAPLinearRegressionCV,
    MAPLogisticRegression,
    MAPRegression,
    predict_interval,
)
from mapreg.priors import Fixed, Flat, Gaussian, GroupLaplace, Laplace, RandomWalk

rng, N = np.random.default_rng(0), 1200
SIZES = 6, 1, 150, 1, 20
X = np.column_stack([rng.permutation(N) % size for size in SIZES]).astype(float)
X[:, 1], X[:, 3] = rng.normal(size=N) + 1e4, rng.normal(size=N)
PARTS = [
    np.eye(size)[own.astype(int)] if size > 1 else own for size, own in zip(SIZES, X.T, strict=True)
]
DUMMIES, EDGES = np.column_stack(PARTS), np.cumsum([0, *SIZES])
SCORE = (DUMMIES - DUMMIES.mean(axis=0)) @ rng.normal(size=EDGES[-1]) / 2
LEARNED = Gaussian(scale="evidence")
TARGETS = {
    "normal": SCORE + rng.normal(size=N),
    "binomial": rng.binomial(4, 1 / (1 + np.exp(-SCORE))) / 4,
    "gamma": rng.gamma(3, np.exp(SCORE)),
}
PRIORS = {
    "crossed": [Flat(), Flat(), LEARNED, Fixed(0.5), LEARNED],
    "walk": [LEARNED, Gaussian(0, 1), LEARNED, Flat(), RandomWalk("evidence", 2)],
    "shared": [Gaussian(), Flat(), Gaussian(1), Flat(), Gaussian()],
    "laplace": [Gaussian(0, 1), Flat(lower=0), Laplace(0, 0.4), Flat(), Laplace(0, 0.1)],
}


@pytest.fixture(autouse=True)
def _with_few_columns(monkeypatch):
    monkeypatch.setattr("mapreg._matrix.coded.GRAM_COLUMNS", 100)


@pytest.mark.parametrize("likelihood", TARGETS)
@pytest.mark.parametrize("name", PRIORS)
@pytest.mark.parametrize("intercept", [True, False])
def test_it_equals_the_whole_matrix(likelihood, name, intercept, monkeypatch):
    y, weights, priors = TARGETS[likelihood], np.arange(N) % 3 + 0.5, PRIORS[name]
    model = MAPRegression(likelihood, prior_scale="evidence" if name == "shared" else 1)
    shift = np.array([0, 1e4 * (not intercept), 0, 0, 0])
    dummies = DUMMIES - np.repeat(shift, SIZES)
    by_range = {range(*EDGES[j : j + 2]): prior for j, prior in enumerate(priors)}
    if name == "crossed" and intercept:
        by_range[0] = Fixed(0)
    expected = clone(model).set_params(prior=by_range, fit_intercept=intercept)
    found = clone(expected).set_params(
        prior=dict(enumerate(priors)), categorical_features=[0, 2, 4]
    )
    found = pickle.loads(pickle.dumps(found.fit(X - shift, y, weights)))
    if likelihood != "normal" and LEARNED in priors:  # dummies would be no random effect
        monkeypatch.undo()
        expected, dummies = clone(found), X - shift
    assert not expected.fit(dummies, y, weights).posterior_._states[0].levels
    assert name == "laplace" or found.posterior_._states[0].levels
    assert_allclose(found.coef_, expected.coef_, atol=2e-4)
    assert getattr(found, "log_evidence_", 0) == pytest.approx(
        getattr(expected, "log_evidence_", 0)
    )
    assert_allclose(found.summary().std_error, expected.summary().std_error, rtol=1e-3)
    assert_allclose(found.posterior_.covariance, expected.posterior_.covariance, 5e-3, 1e-3)
    ends = predict_interval(found, (X - shift)[:9]), predict_interval(expected, dummies[:9])
    assert_allclose(*ends, rtol=2e-3, atol=1e-3)
    draws = found.posterior_.sample(2000, 0)
    assert_allclose(draws.std(axis=0), found.summary().std_error, rtol=0.12, atol=1e-12)


def test_flat_levels_absorb_a_column_that_is_constant_within_them():
    wider = np.column_stack([X, np.sin(X[:, 2])])
    model = MAPLinearRegression("flat", categorical_features=[0, 2, 4])
    expected = clone(model).fit(X, TARGETS["normal"])
    assert_allclose(
        model.fit(wider, TARGETS["normal"]).predict(wider), expected.predict(X), atol=1e-6
    )
    assert model.noise_scale_ == pytest.approx(expected.noise_scale_)
    with pytest.raises(ValueError, match="collinear"):
        model.summary()


def test_past_the_limit_the_evidence_is_refused_at_once():
    codes = np.column_stack([np.arange(40_000) % 12_000, np.arange(40_000) // 3])
    model = MAPLogisticRegression(prior_scale="evidence", categorical_features=[0, 1])
    with pytest.raises(ValueError, match=r"limited to 10,000.*has 12,001"):
        model.fit(codes, codes[:, 0] % 2)


def test_a_sparse_table_with_categories_fits_too():
    model = MAPLinearRegression(categorical_features=[0, 2, 4])
    found = clone(model).fit(sparse.csr_array(X), TARGETS["normal"])
    assert_allclose(found.coef_, model.fit(X, TARGETS["normal"]).coef_, atol=1e-5)


@pytest.mark.filterwarnings("ignore:The best score")
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("columns", [[0], [0, 1, 2, 3]])
def test_leaving_one_out_by_levels_is_refitting(columns, intercept, monkeypatch):
    monkeypatch.setattr("mapreg._matrix.coded.GRAM_COLUMNS", 3)
    monkeypatch.setattr(
        "mapreg._tuning.leave_one_out.leaves_out_by_levels", lambda size, _: size.by_levels
    )
    monkeypatch.delattr("mapreg._tuning.leave_one_out._in_column_space")
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.arange(60) % 12), rng.integers(3, size=60)
    table = np.column_stack([codes[0], 1e3 + rng.normal(size=60), codes[1], rng.normal(size=60)])
    y, weights = rng.normal(size=(60, 2)) + table[:, [0]] / 4, rng.random(60) * (np.arange(60) > 0)
    parts = [np.eye(12)[codes[0]], table[:, [1]], np.eye(3)[codes[1]], table[:, [3]]]
    dummies, alphas = np.hstack([parts[j] for j in columns]), [30, 1, 0.01]
    model = MAPLinearRegressionCV(
        alphas=alphas, categorical_features=columns[::2], fit_intercept=intercept
    )
    model.fit(table[:, columns], y, weights)
    for alpha, score in zip(alphas, model.cv_scores_[0], strict=True):
        peer, errors = Ridge(alpha, fit_intercept=intercept, solver="svd"), []
        for row in range(60):
            peer.fit(dummies, y, weights * (np.arange(60) != row))
            errors.append(np.mean((y[row] - peer.predict(dummies[[row]])) ** 2))
        assert -score == pytest.approx(np.average(errors, weights=weights), rel=1e-7)


def test_a_group_prior_may_drop_the_largest_category():
    rng = np.random.default_rng(1)
    table = np.column_stack([np.arange(3300) % 4, rng.normal(size=3300), np.arange(3300) // 3])
    y = np.sin(table[:, 0]) + table[:, 1] + rng.normal(size=3300)
    prior = {0: GroupLaplace(scale=1), 1: Gaussian(scale=5)}
    without = MAPLinearRegression(prior, categorical_features=[0]).fit(table[:, :2], y)
    model = MAPLinearRegression(prior | {2: GroupLaplace(scale=1e-3)}, categorical_features=[0, 2])
    assert_allclose(model.fit(table, y).predict(table), without.predict(table[:, :2]), atol=1e-4)
    assert model.noise_scale_ == pytest.approx(without.noise_scale_, rel=1e-4)
