"""Labels are matched or refused, and masks and pairings of rows are kept."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import labelled, reference_logistic
from sklearn.base import clone
from sklearn.linear_model import Ridge

from mapreg import (
    MAPLinearRegression,
    MAPLogisticRegression,
    MAPRegression,
    MLELinearRegression,
    conjugate,
)
from mapreg.priors import Gaussian

pd = pytest.importorskip("pandas")
rng = np.random.default_rng(0)
X = rng.normal(size=(120, 3))
y = X @ [1.0, -2.0, 0.5] + 0.3 * rng.normal(size=120)
labels = (y + rng.normal(size=120) > 0).astype(int)
COLUMNS = ["a", "b", "c"]
FRAME = pd.DataFrame(X, columns=COLUMNS)
MASK = np.arange(120) % 12 == 5


@pytest.mark.parametrize(
    "estimate",
    [
        lambda a, b: conjugate.Beta(a, b),
        lambda a, b: conjugate.Beta.from_groups(a, b),
        lambda a, b: conjugate.Gamma(1, 1).update(events=a, exposure=b),
        lambda a, b: pickle.loads(pickle.dumps(conjugate.Beta(a, 1))).update(
            successes=0, failures=b
        ),
        lambda a, b: conjugate.Dirichlet(a).update(b),
    ],
)
def test_conjugate_arguments_are_matched_by_label(estimate):
    first, second = pd.Series({"e": 1, "n": 30, "w": 9}), pd.Series({"w": 1, "e": 99, "n": 70})
    expected = estimate([1, 30, 9], [99, 70, 1])
    assert estimate(first, second) == expected
    assert estimate(first, pd.Series([99, 70, 1])) == expected
    with pytest.raises(ValueError, match="'x' is not in all"):
        estimate(first, second.rename({"w": "x"}))


@pytest.mark.parametrize("parameter", ["mean", "scale", "lower"])
def test_a_priors_series_is_matched_by_label_or_refused(parameter):
    def coefficients(X, values):
        return MAPLinearRegression(Gaussian(**{"scale": 0.01, parameter: values})).fit(X, y).coef_

    named, expected = pd.Series({"c": 3.0, "a": 1.0, "b": 2.0}), coefficients(X, [1.0, 2.0, 3.0])
    assert_allclose(coefficients(FRAME, named), expected)
    assert_allclose(coefficients(FRAME, pd.Series([1.0, 2.0, 3.0])), expected)
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        coefficients(FRAME, named.rename({"b": "d"}))
    with pytest.raises(ValueError, match="no column names"):
        coefficients(X, named)


@pytest.mark.parametrize("names", [["sales", "returns"], [0, 1]])
def test_targets_are_matched_by_label_in_a_stream_and_in_a_posterior(names):
    Y = pd.DataFrame(np.c_[y, -3 * y], columns=names)
    expected, later = Ridge(alpha=1).fit(X, Y).coef_, Y[60:][names[::-1]]
    model = MAPLinearRegression(alpha=1, noise_scale=1).fit(X[:60], Y[:60])
    informed = MAPLinearRegression(model.posterior_, noise_scale=1).fit(X[60:], later)
    assert_allclose(informed.coef_, expected[::-1])
    assert_allclose(model.partial_fit(X[60:], later).coef_, expected)
    if names != [0, 1]:
        with pytest.raises(ValueError, match="targets 'returns', 'costs'"):
            model.partial_fit(X[60:], later.rename(columns={"sales": "costs"}))


def test_score_pairs_each_row_with_its_target_after_a_dask_shuffle():
    """A shuffle orders the rows of a partition anew each time that it is computed."""
    dask, dd = pytest.importorskip("dask"), pytest.importorskip("dask.dataframe")
    model = MAPLinearRegression().fit(FRAME, y)
    table = FRAME.assign(y=y, key=np.arange(120) * 7 % 30)
    with dask.config.set(scheduler="synchronous"):
        for _ in range(3):
            rows = dd.from_pandas(table, npartitions=6).set_index("key", shuffle_method="disk")
            assert model.score(rows[COLUMNS], rows["y"]) == pytest.approx(model.score(FRAME, y))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("method", ["fit", "score"])
@pytest.mark.parametrize("estimator", [MAPLinearRegression, MAPLogisticRegression, MAPRegression])
def test_masked_targets_are_refused(estimator, method, lazy):
    rows = pytest.importorskip("dask.array").from_array(X, (40, 3)) if lazy else X
    with pytest.raises(ValueError, match="y contains NaN"):
        getattr(estimator().fit(X, labels), method)(rows, np.ma.array(labels, mask=MASK))


def check_sparse_column_with_na(call, subtype):
    values = pd.arrays.SparseArray([1, 0, np.nan, 1, 0, 1], dtype=pd.SparseDtype(subtype, pd.NA))
    with pytest.raises(ValueError, match=r"(NaN|missing).*visits"):
        call(pd.DataFrame({"visits": values, "age": [3.0, 1, 4, 1, 5, 9]}))


def test_a_sparse_column_filled_with_na_is_refused_by_name():
    check_sparse_column_with_na(lambda X: MLELinearRegression().fit(X, np.arange(6)), float)


@pytest.mark.parametrize("model", [MLELinearRegression(), MAPLogisticRegression()])
@pytest.mark.parametrize("argument", ["y", "sample_weight"])
@pytest.mark.parametrize("subtype", [float, int])
def test_a_sparse_series_serves(model, argument, subtype):
    X, y = labelled(40, 2)
    given = {"y": y, "sample_weight": np.arange(40) % 3}
    expected = clone(model).fit(X, **given).coef_
    given[argument] = pd.Series(given[argument]).astype(pd.SparseDtype(subtype, 0))
    assert_allclose(model.fit(X, **given).coef_, expected, rtol=1e-8)


@pytest.mark.parametrize("model", [MAPLogisticRegression()])
@pytest.mark.parametrize("weights", [{"0": 1, "1": 5}, {"10": 1, "2": 5, "3": 2}])
def test_class_weight_takes_text_labels_made_of_digits(model, weights):
    """The keys of `weights` are the labels, in sorted order."""
    X, codes = labelled(90, 3, len(weights))
    by_row = np.array(list(weights.values()))[codes]
    expected = reference_logistic(C=1).fit(X, codes, sample_weight=by_row).predict_proba(X)
    model.set_params(class_weight=weights).fit(X, np.array(list(weights))[codes])
    assert_allclose(model.predict_proba(X), expected, atol=1e-5)
