"""A stream ends where one fit on all its rows does, and a bad chunk costs it nothing."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

from mapreg import MAPLinearRegression, MAPLogisticRegression, MLELinearRegression
from mapreg.priors import Cauchy, Flat, Gaussian, GaussianLaplace, Laplace

pytestmark = pytest.mark.filterwarnings("ignore:The noise cannot be estimated")

LINEAR = [
    MLELinearRegression(),
    MLELinearRegression(fit_intercept=False),
    MAPLinearRegression(),
    MAPLinearRegression(positive=True),
    MAPLinearRegression("laplace", alpha=0.1),
    MAPLinearRegression("laplace", prior_scale=0.02),
    MAPLinearRegression(prior_scale=0.1),
    MAPLinearRegression(prior_scale="evidence"),
    MAPLinearRegression(GaussianLaplace(), alpha=0.1),
    MAPLinearRegression(Cauchy(scale=0.1)),
    MAPLinearRegression({0: Flat(), 1: Laplace(1, 0.1), "*": Gaussian(0, 0.2, autoscale=True)}),
]


def regression(n=300, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 6)) * [1, 1, 10, 0.1, 1, 1]
    y = X @ [1, -1, 0.1, 2, 0, 0.05] + rng.normal(size=n) + 3
    return X, y, rng


def labelled(n=4000, n_classes=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 4))
    odds = special.softmax(X @ rng.normal(size=(4, n_classes)) / 2, axis=1)
    return X * [1, 10, 0.5, 1] + [0, 5, 0, 1e4], (rng.random((n, 1)) > odds.cumsum(1)).sum(1)


def stream(model, X, y, chunks, weights=None, **named):
    model = clone(model)
    for rows in chunks:
        own = None if weights is None else weights[rows]
        model.partial_fit(X[rows], y[rows], sample_weight=own, **named)
    return model


def raw(model):
    return np.column_stack([np.ravel(model.intercept_), np.atleast_2d(model.coef_)]).ravel()


def deviations(model, batch):
    return abs(raw(model) - raw(batch)) / np.sqrt(batch.posterior_.covariance.diagonal())


@pytest.mark.filterwarnings("ignore:The ascent stalled")  # as fit does, on two rows with no noise
@pytest.mark.parametrize("model", LINEAR, ids=repr)
@pytest.mark.parametrize("weighted", [False, True])
def test_any_chunks_in_any_order_give_the_batch_fit(model, weighted):
    X, y, rng = regression()
    X[:, 4] += 1e7 * model.fit_intercept
    weights = rng.uniform(0.1, 3, len(y)) if weighted else None
    chunks = np.split(rng.permutation(len(y)), [1, 2, 5, 40, 41, 250])
    streamed, batch = stream(model, X, y, chunks, weights), clone(model).fit(X, y, weights)
    assert streamed.converged_
    assert_allclose(streamed.coef_, batch.coef_, rtol=1e-8, atol=1e-10)
    assert_array_equal(streamed.coef_ == 0, batch.coef_ == 0)
    assert_allclose(streamed.predict(X), batch.predict(X), atol=1e-8)
    for name in "noise_scale_", "prior_scale_", "log_posterior_":
        assert_allclose(getattr(streamed, name), getattr(batch, name), rtol=1e-8)


def test_row_by_row_with_several_targets_is_ridge():
    X, y, _ = regression(60)
    y = np.column_stack([y, X[:, 0] ** 2])
    streamed = stream(MAPLinearRegression(alpha=[1, 5]), X, y, np.arange(60)[:, None])
    ridge = Ridge(alpha=np.array([1.0, 5.0])).fit(X, y)
    assert_allclose(raw(streamed), raw(ridge), rtol=1e-10)


def test_ill_conditioned_columns_keep_their_digits():
    x = np.linspace(0, 1, 40_000)
    X = x[:, None] ** np.arange(1, 10)
    chunks = np.array_split(np.arange(len(x)), 4)
    assert_allclose(stream(MLELinearRegression(), X, X.sum(axis=1), chunks).coef_, 1, rtol=1e-7)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_collinear_columns_end_at_the_least_norm(layout):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.eye(4)[rng.integers(4, size=900)], np.full(900, 0.1)])
    y = X[:, 0] + rng.normal(size=900)
    streamed = stream(MLELinearRegression(), layout(X), y, np.split(np.arange(900), 300))
    least = np.linalg.lstsq(X[:, :4] - X[:, :4].mean(axis=0), y - y.mean(), rcond=1e-10)[0]
    assert_allclose(streamed.coef_, [*least, 0], atol=1e-10)
    assert streamed.rank_ == 3


def test_intervals_match_the_batch():
    X, y, _ = regression()
    model = MAPLinearRegression(prior_scale=0.5)
    streamed = stream(model, X, y, np.split(np.arange(300), 3))
    assert_allclose(streamed.posterior_.covariance, model.fit(X, y).posterior_.covariance, 1e-7)


def test_forgetting_weighs_each_chunk_by_its_age():
    X, y, _ = regression()
    streamed = stream(MAPLinearRegression(forgetting=0.5), X, y, np.split(np.arange(300), 3))
    assert_allclose(raw(streamed), raw(Ridge().fit(X, y, np.repeat([0.25, 0.5, 1], 100))))


def test_a_logistic_stream_carries_a_discounted_second_order_expansion():
    X, y = labelled(600)
    X[:, 3] -= 1e4
    model, A = MAPLogisticRegression("laplace", forgetting=0.3), np.column_stack([np.ones(600), X])
    first = raw(model.partial_fit(X[:300], y[:300], classes=[0, 1]))
    last = raw(model.partial_fit(X[300:], y[300:]))
    chance = special.expit(np.append(A[:300] @ first, A[300:] @ last))
    values, slopes = np.log(np.where(y, chance, 1 - chance)), y - chance
    move, bend = A[:300] @ (last - first), (chance * (1 - chance))[:300]
    values[:300] = 0.3 * (values[:300] + slopes[:300] * move - bend * move**2 / 2)
    slopes[:300] = 0.3 * (slopes[:300] - bend * move)
    assert_allclose(model.log_likelihood_, values.sum())
    assert_allclose((slopes @ A)[last != 0], np.append(0, np.sign(last[1:]))[last != 0], atol=1e-6)


@pytest.mark.parametrize("solver", ["auto", "sgd"])
def test_it_follows_fit_and_a_pickle_and_does_not_grow(solver):
    X, y, _ = regression(3000)
    model = MAPLinearRegression(solver=solver, random_state=0).fit(X[:100], y[:100])
    model = pickle.loads(pickle.dumps(model)).partial_fit(X[100:200], y[100:200])
    size = len(pickle.dumps(model))
    assert len(pickle.dumps(model.partial_fit(X[200:], y[200:]))) <= size + 16
    assert_allclose(raw(model), raw(Ridge().fit(X, y)), rtol=1e-10)
    assert_allclose(raw(model.fit(X[:50], y[:50])), raw(Ridge().fit(X[:50], y[:50])), atol=1e-3)


@pytest.mark.parametrize("make", [MAPLinearRegression, MAPLogisticRegression])
def test_limits_are_explained(make):
    X, y = labelled(50)
    named = {"classes": [0, 1]} if make is MAPLogisticRegression else {}
    with pytest.raises(ValueError, match="store_posterior=True"):
        make(store_posterior=False).fit(X, y).partial_fit(X, y)
    make(store_posterior=False).partial_fit(X, y, **named).partial_fit(X, y)
    with pytest.raises(ValueError, match="limited to 5,000 columns"):
        make(store_posterior=True).partial_fit(sparse.csr_array((50, 5001)), y, **named)
    with pytest.raises(ValueError, match="fit_intercept has changed"):
        make().fit(X, y).set_params(fit_intercept=False).partial_fit(X, y)
    with pytest.raises(ValueError, match="forgetting must be above 0 and at most 1"):
        make(forgetting=0).partial_fit(X, y, **named)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        MAPLogisticRegression(),
        MAPLogisticRegression("flat"),
        MAPLogisticRegression(Laplace(scale=0.1)),
        MAPLogisticRegression(Gaussian(scale=0.05, autoscale=True), class_weight={0: 2}),
        MAPLogisticRegression(prior_scale="evidence"),
    ],
    ids=repr,
)
def test_a_logistic_stream_ends_near_the_batch_fit(model, n_classes):
    X, y = labelled(n_classes=n_classes)
    batch, chunks = clone(model).fit(X, y), np.split(np.arange(4000), 5)
    streamed = stream(model, X, y, chunks, classes=range(n_classes))
    assert deviations(streamed, batch).max() < 0.5
    continued = pickle.loads(pickle.dumps(clone(model).fit(X[:800], y[:800])))
    for rows in chunks[1:]:
        continued.partial_fit(X[rows], y[rows])
    assert deviations(continued, batch).max() < 0.5


def test_the_curvature_follows_the_mode_in_a_drifting_stream():
    """With a fixed curvature this ends 2.4 deviations away."""
    rng = np.random.default_rng(0)
    X, season = rng.normal(size=(120_000, 2)), np.repeat(np.linspace(-0.4, 0.4, 12), 10_000)
    y = rng.random(120_000) < special.expit(X @ [1, -0.5] - 1.5 + season)
    X[:, 1] += 1e6 + season
    batch, chunks = MAPLogisticRegression().fit(X, y), np.split(np.arange(120_000), 12)
    assert deviations(stream(batch, X, y, chunks, classes=[0, 1]), batch).max() < 0.5


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_a_chunk_of_one_class_is_not_lost(place, layout):
    X, y = labelled()
    alone = np.flatnonzero(y == 0)[:300]
    chunks = np.array_split(np.setdiff1d(np.arange(4000), alone), 3)
    chunks[place:place] = alone[:1], alone[1:]
    streamed = stream(MAPLogisticRegression(), layout(X), y, chunks, classes=[0, 1])
    assert deviations(streamed, MAPLogisticRegression().fit(X, y)).max() < 0.5


def test_classes_may_come_one_after_another():
    X, y = load_iris(return_X_y=True)
    y = np.array(["c", "a", "b"])[y]
    model = MAPLogisticRegression().partial_fit(X[:50], y[:50], classes=["a", "b", "c"])
    assert (model.predict(X) == "c").all()
    model.partial_fit(X[50:100], y[50:100]).partial_fit(X[100:], y[100:])
    assert deviations(model, MAPLogisticRegression().fit(X, y)).max() < 0.5


def test_a_stream_recovers_from_a_separated_start():
    X, y = labelled()
    model = MAPLogisticRegression("flat")
    first = [np.flatnonzero(y == label)[0] for label in (0, 1)]
    with pytest.warns(ConvergenceWarning, match="separated"):
        model.partial_fit(X[first], y[first], classes=[0, 1])
    assert deviations(model.partial_fit(X, y), clone(model).fit(X, y)).max() < 0.1


def test_classes_are_checked():
    X, y = labelled(50)
    with pytest.raises(ValueError, match="classes must be passed"):
        MAPLogisticRegression().partial_fit(X, y)
    with pytest.raises(ValueError, match="not the same"):
        MAPLogisticRegression().fit(X, y).partial_fit(X, y, classes=[0, 1, 2])
    with pytest.raises(ValueError, match="balanced"):
        MAPLogisticRegression(class_weight="balanced").partial_fit(X, y, classes=[0, 1])


@pytest.mark.parametrize("make", [MAPLinearRegression, MAPLogisticRegression])
def test_a_refused_or_interrupted_chunk_changes_nothing(make, monkeypatch):
    X, y = labelled(600)
    X = pytest.importorskip("pandas").DataFrame(X, columns=list("abcd"))
    model = make(forgetting=0.9).fit(X, y)
    before, holed = pickle.dumps(model), X.copy()
    holed.loc[599, "c"] = np.nan
    classifies = make is MAPLogisticRegression
    for chunk, message in [
        ((holed, y), "NaN in column 'c'"),
        ((X, np.where(y, np.nan, 0)), "y contains NaN"),
        ((X[list("abc")], y), "feature names"),
        ((X[list("badc")], y), "same order"),
        ((X, y[1:]), "inconsistent"),
        ((X, y + 1), "y holds 2") if classifies else ((X, np.c_[y, y]), "2 targets"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*chunk)
        assert pickle.dumps(model) == before

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("builtins.print", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(verbose=1).partial_fit(X, y)
    assert pickle.dumps(model.set_params(verbose=0)) == before


def test_a_refused_first_chunk_leaves_the_model_unfitted():
    model = MAPLogisticRegression()
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit([[np.nan], [1]], [0, 1], classes=[0, 1])
    assert not [name for name in vars(model) if name.endswith("_")]
