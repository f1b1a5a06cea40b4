"""Bad input gets a ValueError that names the cause, and leaves the model as it was."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from mapreg import MAPLinearRegression, MAPLogisticRegression, MLELinearRegression, linear_model

rng = np.random.default_rng(0)
X, y = rng.standard_normal((3000, 3)), np.arange(3000) % 2
ONES = np.ones(3000)
MODELS = [
    MLELinearRegression(),
    MAPLinearRegression("laplace"),
    MAPLinearRegression(solver="gradient"),
    MAPLogisticRegression(),
    MAPLogisticRegression("laplace", prior_scale=1e-4),
    linear_model.Ridge(),
]


def spoiled(array, value):
    array = array.astype(float)
    array[(1234, 2)[: array.ndim]] = value
    return array


FAULTS = {
    "NaN": ((spoiled(X, np.nan), y), "NaN in column 2"),
    "infinity": ((spoiled(X, -np.inf), y), "infinity in column 2"),
    "sparse NaN": ((sparse.csr_array(spoiled(X, np.nan)), y), "NaN in column 2"),
    "NaN of no weight": ((spoiled(X, np.nan), y, spoiled(ONES, 0)), "NaN in column 2"),
    "masked": ((np.ma.masked_equal(spoiled(X, 9), 9), y), "NaN in column 2"),
    "huge": ((spoiled(X, 1e200), y), "too large.* column 2"),
    "text": ((np.full(X.shape, "a"), y), "string"),
    "dates": ((np.zeros(X.shape, "datetime64[D]"), y), "dates"),
    "complex": ((X + 1j, y), "Complex"),
    "no rows": ((X[:0], y[:0]), "0 sample"),
    "no columns": ((X[:, :0], y), "0 feature"),
    "one dimension": ((X[:, 0], y), "Reshape"),
    "no y": ((X, None), "requires y"),
    "NaN in y": ((X, spoiled(y, np.nan)), "y contains NaN.*row 1234"),
    "infinity in y": ((X, spoiled(y, np.inf)), "y contains infinity"),
    "short y": ((X, y[1:]), "3000 rows and y has 2999"),
    "short weights": ((X, y, ONES[1:]), "sample_weight has 2999"),
    "negative weight": ((X, y, spoiled(ONES, -1)), "negative in row 1234"),
    "NaN weight": ((X, y, spoiled(ONES, np.nan)), "sample_weight contains NaN"),
    "zero weights": ((X, y, 0 * ONES), "weight is zero"),
}


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("fault", FAULTS)
def test_bad_data(model, fault):
    (data, message), fresh = FAULTS[fault], clone(model)
    fitted = clone(model).fit(X[:50, :2], y[:50])
    before = pickle.dumps(fitted)
    for each in fresh, fitted:
        with pytest.raises(ValueError, match=message):
            each.fit(*data)
    assert pickle.dumps(fitted) == before
    with pytest.raises(NotFittedError):
        fresh.predict(X)


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("fault", ["NaN", "infinity", "sparse NaN", "text"])
def test_bad_rows_to_predict(model, fault):
    data, message = FAULTS[fault]
    with pytest.raises(ValueError, match=message):
        clone(model).fit(X, y).predict(data[0])


@pytest.mark.parametrize(
    ("labels", "weights", "message"),
    [
        (np.full(3000, "a"), None, "one class, 'a'"),
        (X[:, 0], None, "continuous"),
        (np.where(y, "a", None), None, "missing"),
    ],
)
def test_bad_labels(labels, weights, message):
    with pytest.raises(ValueError, match=message):
        MAPLogisticRegression().fit(X, labels, weights)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (MAPLinearRegression("normal"), "'gaussian', 'laplace', 'flat'"),
        (MAPLinearRegression(prior_scale=0), "prior_scale must be a positive"),
        (MAPLinearRegression(prior_scale=np.nan), "prior_scale must be a positive"),
        (MAPLinearRegression(prior_scale="auto"), "'evidence'"),
        (MAPLinearRegression(noise_scale=-1), "noise_scale must be a positive"),
        (MAPLinearRegression(alpha=-1), "alpha must be"),
        (MAPLinearRegression(alpha=1, prior_scale=1), "alpha and prior_scale"),
        (MLELinearRegression(solver="newton"), "'auto', 'natural', 'gradient'"),
        (MLELinearRegression(learning_rate=0.1), "solver='gradient'"),
        (MLELinearRegression(solver="gradient", learning_rate=0), "learning_rate must be"),
        (MLELinearRegression(max_iter=0), "max_iter"),
        (MLELinearRegression(tol=-1), "tol"),
        (MLELinearRegression(fit_intercept="yes"), "True, False"),
        (MLELinearRegression(store_posterior="always"), "'auto', True, False"),
        (MAPLogisticRegression(prior_scale=-1), "prior_scale must be a positive"),
        (MAPLogisticRegression(class_weight="even"), "'balanced'"),
        (MAPLogisticRegression(class_weight={0: -1}), "not negative"),
    ],
    ids=lambda value: repr(value) if hasattr(value, "fit") else "",
)
def test_bad_parameters(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
    assert not hasattr(model, "n_features_in_")


def test_a_warning_raised_as_an_error_leaves_no_half_fitted_model():
    model = MAPLogisticRegression(max_iter=1)
    with pytest.raises(ConvergenceWarning):  # the suite's filters make it one
        model.fit(X, X[:, 0] > 0)
    assert vars(model) == vars(clone(model))
