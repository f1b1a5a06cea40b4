"""A young stream keeps its rows but never saves them, and any stream can be read meanwhile."""

import copy
import pickle
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.base import clone, is_classifier

from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPRegression, predict_interval
from mapreg._streams import kept_rows
from mapreg._streams.table import Table
from mapreg.likelihoods import Poisson

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
rng = np.random.default_rng(0)
X = rng.normal(size=(8000, 45))
SCORE = X @ rng.normal(0, 0.2, 45)
RARE = 1 * (rng.random(8000) < expit(SCORE - 4))
COUNTS = 1 + rng.poisson(np.exp(1 + SCORE / 4))


def streamed(model, X, y, n_chunks):
    options = {"classes": [0, 1]} if is_classifier(model) else {}
    for rows in np.array_split(np.arange(len(y)), n_chunks):
        model.partial_fit(X[rows], y[rows], **options)
    return model


@pytest.mark.parametrize(
    ("model", "y", "layout"),
    [
        (MAPLogisticRegression(), RARE, np.asarray),
        (MAPLogisticRegression(), 1 * (SCORE + rng.logistic(size=8000) / 8 > 0), np.asarray),
        (MAPRegression("poisson"), RARE, sparse.csr_array),
        (MAPLogisticRegression(), 1 * (X[:, 0] + X[:, 9] > 0), lambda X: np.exp(2 * X[:, :6])),
    ],
    ids=["rare", "nearly separated", "rare counts", "long tails"],
)
def test_a_shuffled_stream_ends_within_a_deviation_of_the_batch_fit(model, y, layout):
    batch, stream = (
        clone(model).fit(layout(X), y).summary(),
        streamed(clone(model), layout(X), y, 30),
    )
    assert (abs(stream.summary().estimate - batch.estimate) < batch.std_error).all()


def test_a_stream_lets_its_rows_go_once_every_column_has_settled(monkeypatch):
    monkeypatch.setattr(kept_rows, "FEW_BYTES", 0)
    rows, y = X[:2000], COUNTS[:2000]
    assert not streamed(MAPRegression("poisson"), rows, y, 8)._stream_.kept
    rare_events = np.c_[rows[:, :3], np.arange(2000) % 500 == 0], 1 * (y > 4)
    assert streamed(MAPLogisticRegression(prior_scale=5), *rare_events, 8)._stream_.kept


def test_a_young_diagonal_stream_warns_when_it_goes_on_from_a_saved_copy():
    model = MAPLinearRegression(store_posterior="diagonal").partial_fit(X[:60], SCORE[:60])
    with pytest.warns(UserWarning, match="saved copy"):
        pickle.loads(pickle.dumps(model)).partial_fit(X[60:99], SCORE[60:99])


def test_a_stream_that_outgrows_its_room_warns(monkeypatch):
    monkeypatch.setattr(kept_rows, "MAX_BYTES", X[:1000].nbytes)
    with pytest.warns(UserWarning, match="say too little.* MB") as caught:
        model = streamed(MAPLogisticRegression(), X[:3000], RARE[:3000], 10)
    assert len(caught) == 1
    assert not model._stream_.kept


@pytest.mark.parametrize(
    "model",
    [
        MAPLogisticRegression(),
        MAPRegression("gamma"),
        MAPLinearRegression(store_posterior="diagonal"),
    ],
    ids=repr,
)
def test_a_saved_stream_holds_no_rows(model):
    rows, y = X[:120, :5].copy(), COUNTS[:120] > 3 if is_classifier(model) else COUNTS[:120]
    saved = pickle.dumps(streamed(model, rows, y, 3))
    assert sum(entry.tobytes() in saved for entry in rows.ravel()) < 5
    assert_array_equal(pickle.loads(saved).predict(rows), model.predict(rows))


def test_a_young_copy_warns_if_it_was_saved_but_not_if_it_stayed_in_memory():
    model = streamed(MAPLogisticRegression(), X[:500], RARE[:500], 2)
    with pytest.warns(UserWarning, match="saved copy"):
        pickle.loads(pickle.dumps(model)).partial_fit(X[500:999], RARE[500:999])
    twin = copy.deepcopy(model).partial_fit(X[500:999], RARE[500:999])
    assert_allclose(twin.coef_, MAPLogisticRegression().fit(X[:999], RARE[:999]).coef_, atol=1e-6)


@pytest.mark.parametrize("route", ["fit", "merged", "dask", "stream", "diagonal"])
def test_the_row_that_makes_most_of_a_dispersion_is_named(route):
    n_rows = 12_000 if route == "merged" else 900
    rows, y = np.resize(X[:30, :1], (n_rows, 1)), np.resize(COUNTS[:30], n_rows)
    y[737], weights = 1500, 1.0 * ((np.arange(n_rows) < 300) | (np.arange(n_rows) >= 600))
    model = MAPRegression(Poisson(dispersion=None))
    fit = model.fit
    if route == "dask":
        rows = pytest.importorskip("dask.array").from_array(rows, (300, 1))
    if route in ("stream", "diagonal"):
        model.set_params(store_posterior="diagonal" if route == "diagonal" else "auto")
        fit = model.partial_fit(rows[:50], y[:50]).partial_fit
    with pytest.warns(UserWarning, match="dispersion.*position 737 "):
        fit(rows, y, weights)


@pytest.mark.parametrize("likelihood", ["poisson", Poisson(dispersion=None), "negative_binomial"])
@pytest.mark.parametrize("far", [100, 999])
def test_an_interval_for_counts_far_out_holds_its_centre(likelihood, far):
    y = rng.poisson(np.exp(1 + X[:200, 0] / 2) * rng.gamma(2, 0.5, 200))
    model = MAPRegression(likelihood, "flat").fit(X[:200, :1], y)
    (lower,), (upper,) = np.log(predict_interval(model, [[far]], 0.9))
    table = model.summary(level=0.9, contrasts={"score": {"intercept": 1, "x0": far}})
    assert_allclose([lower, upper], [table.lower[0], table.upper[0]], rtol=0.02)


def test_a_table_is_unchanged_by_its_updates():
    tables, expected = [Table(2, 30)], [np.zeros((2, 30))]
    for random in map(np.random.default_rng, range(40)):
        start = -1 if random.random() < 0.8 else random.integers(len(tables))
        places, columns = random.choice(30, 4, replace=False), random.normal(size=(2, 4))
        tables.append(tables[start].updated(places, columns))
        expected.append(expected[start].copy())
        expected[-1][:, places] = columns
    assert_array_equal([table.take(slice(None)) for table in tables], expected)


@pytest.mark.parametrize("store_posterior", ["auto", "diagonal"])
def test_a_prediction_during_an_update_is_from_before_it_or_after(store_posterior):
    rows = np.c_[np.maximum(np.arange(120) // 2, 9), X[:120, 0]]  # each chunk brings a level
    model = MAPLinearRegression(categorical_features=[0], store_posterior=store_posterior)
    model.partial_fit(rows[:20], SCORE[:20])
    states, found, done = [model.predict(rows[:1])[0]], [], threading.Event()

    def serve():
        while not done.is_set():
            found.append(np.nan)  # which stays if the prediction fails
            found[-1] = model.predict(rows[:1])[0]

    server, interval = threading.Thread(target=serve), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    server.start()
    try:
        for chunk in np.arange(20, 120).reshape(-1, 2):
            states.append(model.partial_fit(rows[chunk], SCORE[chunk]).predict(rows[:1])[0])
    finally:
        done.set()
        server.join()
        sys.setswitchinterval(interval)
    assert set(found) <= set(states)
