"""A diagonal posterior: exact where columns share no rows, and near the batch fit if sparse."""

import pickle
import tracemalloc

import numpy as np
import pytest
from families import Counts
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPRegression, predict_interval
from mapreg._likelihoods import family_of
from mapreg.priors import Fixed, Gaussian

RNG, N, WIDTH = np.random.default_rng(0), 3000, 300
CODES = np.arange(3) * 100 + np.minimum(RNG.zipf(1.3, (N, 3)), 100) - 1
X = sparse.csr_array((np.ones(3 * N), CODES.ravel(), np.arange(0, 3 * N + 1, 3)), (N, WIDTH))
TRUTH = RNG.normal(0, 0.4, WIDTH)
SCORE = X @ TRUTH + 1
MEAN = np.exp(SCORE)
TARGETS = {
    "normal": RNG.normal(SCORE, 0.5),
    "student_t": SCORE + RNG.standard_t(4, N) / 2,
    "poisson": RNG.poisson(MEAN),
    "negative_binomial": RNG.negative_binomial(3, 3 / (3 + MEAN)),
    "gamma": RNG.gamma(4, MEAN / 4),
    "tweedie": RNG.gamma(RNG.poisson(2 * MEAN**0.5), MEAN**0.5 / 2),
    "binomial": 1.0 * (RNG.logistic(SCORE) > 0),
}
Y = TARGETS["normal"]


def streamed(model, X, y, length=200, start=0, **options):
    for k in range(start, len(y), length):
        model.partial_fit(X[k : k + length], y[k : k + length], **options)
    return model


def linear(prior="gaussian", **options):
    return MAPLinearRegression(prior, **{"store_posterior": "diagonal"} | options)


@pytest.mark.parametrize("name", [*TARGETS, "own"])
@pytest.mark.parametrize("after_fit", [False, True])
def test_every_family_comes_near_the_batch_fit(name, after_fit):
    likelihood, y = (Counts(), TARGETS["poisson"]) if name == "own" else (name, TARGETS[name])
    batch = MAPRegression(likelihood, prior_scale=0.4).fit(X, y)
    model = clone(batch).set_params(store_posterior="diagonal")
    if after_fit:
        exact = clone(batch).fit(X[:1000], y[:1000])
        assert_allclose(model.fit(X[:1000], y[:1000]).coef_, exact.coef_, atol=1e-10)
    streamed(model, X, y, start=1000 * after_fit)
    errors = [np.linalg.norm(X @ own.coef_ + own.intercept_ - SCORE) for own in (model, batch)]
    assert errors[0] < 1.1 * errors[1]
    assert model.score(X, y) > batch.score(X, y) - 0.015
    noise = (
        family_of(model.likelihood_).parameter.variance
        / family_of(batch.likelihood_).parameter.variance
    )
    assert 0.75 < noise < 1.25
    # It ignores that each block of columns sums to the intercept's, so it is a little narrow.
    ratio = np.median(model.posterior_.variance / batch.posterior_.variance)
    assert 0.8 < ratio < 1.05 * max(noise, 1)
    ours, theirs = (np.ptp(predict_interval(own, X[:300]), axis=0) for own in (model, batch))
    assert np.mean(ours) == pytest.approx(np.mean(theirs), rel=0.15)


@pytest.mark.parametrize(("name", "unit"), [("normal", 1e-6), ("student_t", 100)])
def test_first_rows_one_at_a_time(name, unit):
    y = np.append(0, TARGETS[name][1:250] + 50) * unit
    y[0] += (name == "normal") * y[1]
    model = streamed(MAPRegression(name, store_posterior="diagonal"), X, y, 1)
    batch = MAPRegression(name).fit(X[:250], y)
    assert 0.7 < model.likelihood_.scale / batch.likelihood_.scale < 1.5
    assert model.intercept_ == pytest.approx(batch.intercept_, rel=0.01)


def test_one_huge_count_does_not_hide_from_the_shape():
    y = TARGETS["poisson"].copy()
    y[1000] = 100_000
    model = streamed(MAPRegression("negative_binomial", store_posterior="diagonal"), X, y)
    assert np.median(abs(np.log(model.predict(X) / MEAN))) < 0.5
    assert model.likelihood_.shape < 10


def test_coefficients_set_by_hand_are_saved():
    model = linear().fit(X, Y)
    model.coef_ = np.zeros(WIDTH)
    assert not np.ptp(pickle.loads(pickle.dumps(model)).predict(X))


def test_a_shape_recovers_from_tiny_first_chunks():
    model = MAPRegression("negative_binomial", prior_scale=0.4, store_posterior="diagonal")
    model.partial_fit(X[:4], [2, 2, 2, 2])
    assert 2 < streamed(model, X, TARGETS["negative_binomial"], 50).likelihood_.shape < 6


@pytest.mark.parametrize("forgetting", [1, 0.8])
def test_columns_that_share_no_rows_have_their_conjugate_posterior(forgetting):
    rows, prior = X[:, :100], Gaussian(np.linspace(-1, 1, 100), np.linspace(0.5, 2, 100))
    model = linear(prior, noise_scale=0.5, fit_intercept=False, forgetting=forgetting)
    streamed(model, rows, Y)
    weights = forgetting ** (14 - np.arange(N) // 200) / 0.25
    precision = prior.scale**-2 + weights @ rows
    assert_allclose(model.posterior_.variance, 1 / precision)
    mean = (prior.mean / prior.scale**2 + weights * Y @ rows) / precision
    assert_allclose(model.predict(rows), rows @ mean, atol=1e-6)  # which reads only its columns
    assert_allclose(model.coef_, mean, atol=1e-6)
    model.set_params(prior=Gaussian(3, 1), forgetting=1).partial_fit(0 * rows[:1], [0])
    assert_allclose(model.coef_, (3 + weights * Y @ rows) / (1 + weights @ rows), atol=1e-6)


def test_interleaved_priors_reach_their_own_columns():
    """The default scale is the noise's, and empty rows say nothing."""
    rows, scales = sparse.csr_array(np.eye(18, 6)), [1, 9, 1, 2]
    prior = {range(1, 5): Gaussian(2, scales), 2: Fixed(7), "*": Gaussian()}
    model = linear(prior, noise_scale=0.5, fit_intercept=False).partial_fit(rows, Y[:18])
    model.partial_fit(sparse.csr_array((2, 6)), Y[:2])
    mean, precision = np.array([0, 2, 7, 2, 2, 0]), np.array([4, 1, 1e15, 1, 0.25, 4])
    assert_allclose(model.coef_, (mean * precision + 4 * Y[:6]) / (precision + 4), atol=1e-6)
    assert_allclose(model.posterior_.variance, 1 / (precision + 4), atol=1e-12)


def test_one_row_gives_the_exact_marginals():
    row = np.array([[1.0, -2, 0, 3]])
    model = linear(prior_scale=2, noise_scale=1, fit_intercept=False).partial_fit(row, [5])
    covariance = np.linalg.inv(row.T @ row + np.eye(4) / 4)
    assert_allclose(model.posterior_.variance, covariance.diagonal())
    assert_allclose(model.coef_, covariance @ row[0] * 5)


def test_several_targets_offsets_and_weights():
    both = np.c_[Y, -2 * Y]
    model = streamed(linear({0: Fixed(1), "*": Gaussian()}), X, both)
    assert_allclose(model.coef_[:, 0], 1)
    assert model.predict(X).shape == predict_interval(model, X)[0].shape == both.shape
    one = streamed(linear({0: Fixed(1), "*": Gaussian()}), X, Y)
    assert_allclose([model.coef_[0]], [one.coef_])
    assert model.noise_scale_[0] == pytest.approx(one.noise_scale_)
    weighted = linear(noise_scale=1).partial_fit(X[:, :100], Y, sample_weight=4)
    narrower = linear(noise_scale=0.5, prior_scale=1).partial_fit(X[:, :100], Y)
    assert_allclose(weighted.coef_, narrower.coef_, atol=1e-3)


def test_three_classes_from_chunks_that_lack_some():
    labels = np.array(["a", "b", "c"])[np.digitize(Y, [0.7, 1.5])]
    batch = MAPLogisticRegression().fit(X, labels)
    model = MAPLogisticRegression(store_posterior="diagonal")
    model.partial_fit(X[:1], labels[:1], classes=["a", "b", "c"])
    chances = streamed(model, X, labels, start=1).predict_proba(X)
    assert abs(chances - batch.predict_proba(X)).mean() < 0.02
    lower, upper = predict_interval(model, X)
    assert ((lower < chances) & (chances < upper)).all()
    assert model.intercept_.sum() == pytest.approx(0, abs=1e-12)
    assert "diagonal" in model.summary().notes[0]


def test_new_levels_get_coefficients():
    options = {"categorical_features": [0, 1, 2], "prior_scale": 0.4}
    model = streamed(linear(**options), CODES, Y, 70)
    coded = streamed(linear(prior_scale=0.4), X, Y, 70)
    assert_allclose(model.predict(CODES), coded.predict(X), atol=0.02)
    assert np.ptp(predict_interval(model, [[-1, -1, -1]])) > 3.9 * (0.25 + 3 * 0.16) ** 0.5


def test_a_wide_stream_warns_once_and_saves_only_what_it_saw():
    wide = sparse.csr_array((X.data, X.indices * 3000, X.indptr), (N, 2**20))
    with pytest.warns(UserWarning, match="diagonal") as caught:
        model = streamed(MAPLinearRegression(), wide[:1000], Y[:1000])
    assert len(caught) == 1
    assert model.coef_.shape == (2**20,)
    saved = pickle.dumps(model)
    assert len(saved) < 20_000
    for own in model, pickle.loads(saved):
        streamed(own, wide, Y, start=1000)
        assert_allclose(own.coef_[::3000][:WIDTH], streamed(linear(), X, Y).coef_, atol=1e-3)


def test_a_column_that_no_row_holds_takes_little_memory():
    wide = sparse.csr_array((X.data, X.indices * 3000, X.indptr), (N, 2**20))
    model = MAPLogisticRegression(store_posterior="diagonal")
    tracemalloc.start()
    streamed(model, wide, np.arange(N) % 5, 1000, classes=range(5))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 5 * 2**20


def test_short_wide_chunks_come_near_their_conjugate_posterior():
    rng = np.random.default_rng(0)
    wide, y = (
        sparse.csr_array(sparse.random(400, 2000, 0.005, random_state=0)),
        rng.normal(size=400),
    )
    model = linear(prior_scale=1, noise_scale=1, fit_intercept=False).partial_fit(wide, y)
    exact = wide.T @ np.linalg.solve(np.eye(400) + (wide @ wide.T).toarray(), y)
    assert np.sqrt(np.mean((model.coef_ - exact) ** 2)) < 0.02  # the prior's deviation is 1


def test_a_refused_or_interrupted_chunk_loses_nothing(monkeypatch):
    model = streamed(linear(forgetting=0.9), X, Y, 1000)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match="NaN in column"):
        model.partial_fit(X[:2] * np.nan, Y[:2])
    with pytest.raises(ValueError, match="2 targets"):
        model.partial_fit(X[:2], np.eye(2))
    with pytest.raises(ValueError, match="features"):
        model.partial_fit(X[:2, :5], Y[:2])
    model.partial_fit(X[:2], Y[:2], sample_weight=0)

    def interrupted(*arguments):  # after the new terms have been written
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(type(model), "_estimate_attributes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(X, -Y)
    assert_array_equal(model.coef_, pickle.loads(before).coef_)
    assert model.noise_scale_ == pickle.loads(before).noise_scale_
    assert_array_equal(model.partial_fit(X, Y).coef_, pickle.loads(before).partial_fit(X, Y).coef_)
    with pytest.raises(ValueError, match="store_posterior has changed"):
        model.set_params(store_posterior=True).partial_fit(X, Y)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    "model",
    [
        linear("laplace"),
        linear("flat"),
        linear(prior_scale="evidence"),
        linear(positive=True),
        linear(Gaussian(autoscale=True)),
    ],
)
def test_other_priors_are_refused(model, method):
    with pytest.raises(ValueError, match="serves Gaussian priors"):
        getattr(clone(model), method)(X, Y)
