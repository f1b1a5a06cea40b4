"""Memory maps and Dask collections give the in-memory answer without being loaded."""

import os
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from mapreg import MAPLinearRegression, MAPLogisticRegression, MLELinearRegression
from mapreg.priors import Cauchy, Gaussian

pd = pytest.importorskip("pandas")
dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")

MODELS = [
    (MLELinearRegression(), None),
    (MAPLinearRegression("laplace", prior_scale=0.02), None),
    (MAPLinearRegression(prior_scale="evidence"), None),
    (MAPLinearRegression(Gaussian(0, 0.1, autoscale=True), positive=True), None),
    (MAPLogisticRegression(), [0]),
    (MAPLogisticRegression("laplace", prior_scale=0.1, class_weight="balanced"), [1]),
    (MAPLogisticRegression(Cauchy(scale=0.1, autoscale=True)), [0]),
    (MAPLogisticRegression(prior_scale="evidence"), [0]),
    (MAPLogisticRegression(), [-1, 1]),
    (MAPLogisticRegression("flat"), [-1, 1]),
]


def data(cuts=None, n=900):
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(n, 4))
    y = Z @ [1, -1, 0.5, 0] + rng.normal(size=n)
    y = y if cuts is None else np.array(["low", "mid", "top"])[np.digitize(y, cuts)]
    return Z * [1, 10, 1, 1] + [0, 0, 1e5, 0], y, rng


def assert_agree(found, expected):
    (assert_allclose if expected.dtype == float else assert_array_equal)(found, expected)


def assert_same(model, expected):
    assert model.converged_
    assert_allclose(model.coef_, expected.coef_, rtol=1e-7, atol=1e-9)
    assert_allclose(model.intercept_, expected.intercept_, rtol=1e-7)
    assert_allclose(model.log_posterior_, expected.log_posterior_, rtol=1e-8)
    own, other = (each.posterior_.covariance.diagonal() for each in (model, expected))
    assert_allclose(own, other, rtol=1e-5)


@pytest.mark.parametrize(("model", "cuts"), MODELS, ids=repr)
def test_uneven_and_unlike_chunks_give_the_in_memory_fit(model, cuts):
    X, y, rng = data(cuts)
    order = np.argsort(y)  # so that some blocks hold one class
    X, y, weights = X[order], y[order], rng.uniform(size=900) * (np.arange(900) % 450 > 100)
    fitted = clone(model).fit(
        da.from_array(X, ((1, 99, 0, 500, 300), 3)), da.from_array(y, 250), weights
    )
    assert_same(fitted, clone(model).fit(X, y, weights))


@pytest.mark.parametrize(("model", "cuts"), [MODELS[1], MODELS[4], MODELS[8]], ids=repr)
def test_frames_of_unknown_length_keep_their_names_and_predict_lazily(model, cuts):
    X, y, _ = data(cuts)
    table = pd.DataFrame(X, columns=list("abcd")).assign(y=y).astype({"d": "Float64"})
    table["kept"] = table.index >= 200
    lazy = dd.from_pandas(table, npartitions=5)
    lazy, table = lazy[lazy["kept"]], table[table["kept"]]
    fitted = clone(model).fit(lazy[list("abcd")], lazy["y"].repartition(npartitions=2))
    assert_same(fitted, clone(model).fit(table[list("abcd")], table["y"]))
    assert list(fitted.feature_names_in_) == list("abcd")
    for name in "predict", "predict_proba", "predict_log_proba", "decision_function":
        if method := getattr(fitted, name, None):
            found, expected = method(lazy[list("abcd")]), method(table[list("abcd")])
            assert isinstance(found, da.Array)
            assert (found.ndim, found.dtype) == (expected.ndim, expected.dtype)
            assert_agree(found.compute(), expected)
    score = fitted.score(table[list("abcd")], table["y"])
    assert_allclose(fitted.score(lazy[list("abcd")], lazy["y"]), score)
    with pytest.raises(ValueError, match="same order"):
        fitted.predict(lazy[list("badc")])


def counted(X, y, reads):
    """X and y from one source, which notes each time that a block is read."""

    def read(block):
        reads.append(len(block))
        return block

    whole = da.from_array(np.column_stack([X, y]), (300, -1)).map_blocks(read, meta=X[:0])
    return whole[:, :-1], whole[:, -1]


def test_passes_are_few_and_predictions_take_none():
    X, y, _ = data()
    reads = []
    lazy_X, lazy_y = counted(X, y, reads)
    model = MAPLinearRegression("laplace", prior_scale=0.1).fit(lazy_X, lazy_y)
    assert sum(reads) == 900
    promised, expected = model.predict(lazy_X), model.predict(X)
    _, deviation = model.predict(lazy_X, return_std=True)
    assert sum(reads) == 900
    assert_allclose(deviation.compute(), model.predict(X, return_std=True)[1])
    reads.clear()
    model.fit(lazy_X[lazy_y > 0], lazy_y[lazy_y > 0])
    assert sum(reads) == 2 * 900
    assert_allclose(promised.compute(), expected)
    reads.clear()
    model = MAPLogisticRegression().fit(lazy_X, lazy_y > 0)
    assert sum(reads) <= 900 * (2 + 2 * model.n_iter_[0])  # a step may try a second length


@pytest.mark.parametrize("weighted", [False, True])
def test_many_blocks_start_from_a_few_that_may_be_of_no_use(weighted):
    X, y, _ = data([0], n=3200)
    weights = (np.arange(3200) // 100 % 16 != 8) * 1.0 if weighted else None
    fitted = MAPLogisticRegression().fit(da.from_array(X, 100), y, weights)
    assert_same(fitted, MAPLogisticRegression().fit(X, y, weights))


def test_several_targets_sparse_blocks_and_streams():
    X, y, _ = data()
    Y = np.column_stack([y, y**2])
    lazy = da.from_array(X, 200).map_blocks(sparse.csr_matrix)
    assert_same(MLELinearRegression().fit(lazy, da.from_array(Y, (70, 1))), MODELS[0][0].fit(X, Y))
    for model, target in (MAPLinearRegression(), y), (MAPLogisticRegression(), y > 0):
        fitted = clone(model).fit(lazy[:500], target[:500]).partial_fit(lazy[500:], target[500:])
        assert_same(fitted, model.fit(X[:500], target[:500]).partial_fit(X[500:], target[500:]))


def test_faults_are_named():
    X, y, _ = data()
    lazy, holed = da.from_array(X, 300), X.copy()
    holed[700, 2] = np.nan
    for model, target in (MAPLinearRegression(), y), (MAPLogisticRegression(), y > 0):
        for *arguments, message in [
            (da.from_array(holed, 300), target, "NaN in column 2"),
            (lazy, holed[:, 2] * 0, "starts at row 600.*NaN, first in row 100"),
            (lazy, target[1:], "inconsistent"),
            (lazy, target, np.zeros(900), "weight is zero"),
            (lazy[:, 0], target, "Expected 2D"),
            (lazy[lazy[:, 0] > 99], target, "no rows"),
            (da.zeros((900, 5001)), target, "limited to 5,000"),
        ]:
            with pytest.raises(ValueError, match=message):
                model.fit(*arguments)
        with pytest.raises(ValueError, match="shuffles rows"):
            model.set_params(solver="sgd").fit(lazy, target)
    with pytest.warns(ConvergenceWarning, match="separated, wholly"):
        MAPLogisticRegression("flat").fit(lazy, X[:, 0] > 0)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # its health page
    with (
        distributed.LocalCluster(n_workers=2, processes=True, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def only_on_a_worker(X):
    def check(block):
        distributed.get_worker()
        return block

    return da.from_array(X, (150, -1)).map_blocks(check, meta=X[:0])


@pytest.mark.parametrize(("model", "cuts"), [MODELS[1], MODELS[5], MODELS[8]], ids=repr)
def test_a_cluster_gives_the_in_memory_fit(client, model, cuts):
    X, y, _ = data(cuts)
    with dask.config.set(scheduler=client):
        fitted = clone(model).fit(only_on_a_worker(X), da.from_array(y, 400))
        predicted = fitted.predict(only_on_a_worker(X)).compute()
    assert_same(fitted, clone(model).fit(X, y))
    assert_agree(predicted, fitted.predict(X))


def test_a_fit_survives_the_loss_of_a_worker(client, tmp_path):
    X, y, _ = data([0])
    log = tmp_path / "reads"
    log.touch()

    def read(block, block_id=None):
        if block_id[0] == 3:
            with log.open("a") as file:
                print(os.getpid(), file=file)
            if len(log.read_text().split()) == 4:  # in the middle of the ascent
                os._exit(1)
        return block

    lazy = da.from_array(X, (150, -1)).map_blocks(read, meta=X[:0])
    with dask.config.set(scheduler=client):
        fitted = MAPLogisticRegression().fit(lazy, y)
    readers = log.read_text().split()
    assert len(readers) > 4
    assert readers[3] not in readers[4:]
    assert_same(fitted, MAPLogisticRegression().fit(X, y))


def test_a_memory_map_is_read_in_blocks(tmp_path):
    X, y, _ = data(n=1_100_000)
    X.tofile(tmp_path / "X")
    mapped = np.memmap(tmp_path / "X", float, "r", shape=X.shape)
    for model, target in (MAPLinearRegression(), y), (MAPLogisticRegression(), y > 0):
        tracemalloc.start()
        fitted = clone(model).fit(mapped, target)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < y.nbytes  # not even one number for each row
        assert_allclose(fitted.coef_, model.fit(X, target).coef_, atol=1e-6)
