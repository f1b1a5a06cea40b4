"""Chunks that could spoil a stream."""

import pickle
import re
import threading
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import labelled, problem, target_for
from sklearn.base import clone, is_classifier
from sklearn.linear_model import Ridge

from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPRegression
from mapreg.priors import Gaussian


@pytest.mark.parametrize("shape", [(1000, 3), (300, 2)])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("n_chunks", [3, 10, 50])
def test_a_stream_sorted_by_class_ends_near_the_batch_fit_or_warns(shape, n_classes, n_chunks):
    """It must end near the batch fit or warn of the order; a shuffled stream must not warn."""
    X, y = labelled(*shape, n_classes)
    batch = MAPLogisticRegression().fit(X, y).summary()

    def stream(order):
        model = MAPLogisticRegression()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for rows in np.array_split(order, n_chunks):
                model.partial_fit(X[rows], y[rows], classes=range(n_classes))
        found = np.column_stack([model.intercept_, model.coef_]).ravel()
        warned = any(re.search("order|shuffl|sorted", str(each.message)) for each in caught)
        return abs((found - batch.estimate) / batch.std_error).max(), warned

    deviations, warned = stream(np.arange(len(y)))
    assert deviations < 1
    assert not warned
    deviations, warned = stream(np.argsort(y, kind="stable"))
    assert deviations < 2 or warned, f"{deviations:.1f} standard deviations off, with no warning"


@pytest.mark.parametrize("model", [MAPLinearRegression(forgetting=0.9), MAPLogisticRegression()])
@pytest.mark.parametrize("shape", [(90, 3)])
def test_a_chunk_without_weight_changes_nothing(model, shape):
    (X, y), model = labelled(*shape), clone(model)
    options = {"classes": [0, 1]} if is_classifier(model) else {}
    first, idle, last = np.array_split(np.arange(len(y)), 3)
    skipping = clone(model)
    for rows, weight in [(first, 1.0), (idle, 0.0), (last, 1.0)]:
        model.partial_fit(X[rows], y[rows], sample_weight=np.full(len(rows), weight), **options)
        if weight:
            skipping.partial_fit(X[rows], y[rows], **options)
    assert_allclose(model.coef_, skipping.coef_, atol=1e-6)
    assert_allclose(model.intercept_, skipping.intercept_, atol=1e-6)


@pytest.mark.parametrize("wild", [1e20, -1e120, 1e200])
def test_a_wild_entry_is_refused_by_column_and_loses_nothing(wild):
    X, y = labelled(200, 3)
    model = MAPLogisticRegression().partial_fit(X[:100], y[:100], classes=[0, 1])
    before, X[150, 1] = pickle.dumps(model), wild
    with pytest.raises(ValueError, match=r"column 1.*too large|too large.*column 1"):
        model.partial_fit(X[100:], y[100:])
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    "model",
    [
        kind(Gaussian(autoscale=True), prior_scale=0.05, fit_intercept=False)
        for kind in (MAPLinearRegression, MAPLogisticRegression)
    ],
)
@pytest.mark.parametrize("route", ["partial_fit", "dask"])
def test_autoscale_without_an_intercept_means_the_same_on_every_route(model, route):
    X, y = problem(600, 3)
    X, (y, options) = X * [1, 10, 0.1] + [5, -40, 3], target_for(model, y)
    found = clone(model)
    if route == "dask":
        da = pytest.importorskip("dask.array")
        found.fit(da.from_array(X, (200, 3)), da.from_array(y, 200))
    else:
        found.partial_fit(X, y, **options)
    assert_allclose(found.coef_, clone(model).fit(X, y).coef_, rtol=1e-4, atol=1e-8)


def test_overlapping_calls_take_turns():
    X, y = problem(120, 3)
    model = MAPLinearRegression().partial_fit(X[:40], y[:40])
    other = threading.Thread(target=model.partial_fit, args=(X[80:], y[80:]))

    class SlowRows:
        """Rows that take so long to read that the other call comes meanwhile."""

        def __array__(self, dtype=None, copy=None):
            if other.ident is None:
                other.start()
                other.join(0.3)
            return X[40:80].copy()

    model.partial_fit(SlowRows(), y[40:80])
    other.join()
    assert_allclose(model.coef_, Ridge().fit(X, y).coef_)


def test_the_tails_of_a_kernel_are_not_taken_for_a_fill_value():
    rng = np.random.default_rng(0)
    x = np.append(rng.uniform(size=398), [6, 7])
    X = np.exp(-((x[:, None] - [0, 1, 6.5]) ** 2))
    y = rng.poisson(np.exp(X.sum(axis=1)))
    stream, whole = MAPRegression("poisson").partial_fit(X, y), MAPRegression("poisson").fit(X, y)
    assert_allclose(stream.coef_, whole.coef_, atol=1e-5)
