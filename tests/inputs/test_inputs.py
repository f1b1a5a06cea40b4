"""Every ordinary array gives the float64 array's fit, and is left as it was."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

from mapreg import MAPLinearRegression, MAPLogisticRegression, MLELinearRegression

rng = np.random.default_rng(0)
X = rng.integers(0, 120, (60, 4)) * (rng.random((60, 4)) < 0.6) * 1.0
y = (X @ [1, -1, 0, 0.5] + rng.logistic(0, 40, 60) > 0) * 1.0
WEIGHTS = rng.integers(1, 4, 60) * 1.0
MODELS = [MLELinearRegression(), MAPLinearRegression("laplace", alpha=0.1), MAPLogisticRegression()]
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def long_indices(matrix):
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


def read_only_parts(matrix):
    for part in matrix.data, matrix.indices, matrix.indptr:
        part.flags.writeable = False
    return matrix


def each_entry_in_halves(X):
    whole = sparse.csr_array(X)
    parts = whole.data.repeat(2) / 2, whole.indices.repeat(2), 2 * whole.indptr
    return sparse.csr_array(parts, X.shape)


FORMS = {
    "list": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only,
    "masked": np.ma.masked_invalid,
    **{
        dtype: lambda X, dtype=dtype: X.astype(dtype)
        for dtype in ["float16", "float32", "longdouble", ">f8", "int8", "uint64", "object"]
    },
    **{
        name: getattr(sparse, name)
        for layout in ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"]
        for name in (f"{layout}_array", f"{layout}_matrix")
    },
    "csr, 64-bit": lambda X: long_indices(sparse.csr_array(X)),
    "csc, 64-bit": lambda X: long_indices(sparse.csc_array(X)),
    "csr, int8": lambda X: sparse.csr_array(X.astype(np.int8)),
    "csc, float32": lambda X: sparse.csc_array(X.astype(np.float32)),
    "csr, read-only": lambda X: read_only_parts(sparse.csr_array(X)),
    "csr, repeated entries": each_entry_in_halves,
}


@each_model
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_x(model, form):
    data, expected = FORMS[form](X), clone(model).fit(X, y, WEIGHTS)
    parts = [data.data, data.indices] if hasattr(data, "indices") else [data]
    before = pickle.dumps(parts)
    fitted = clone(model).fit(data, read_only(y), read_only(WEIGHTS))
    assert_allclose(fitted.coef_, expected.coef_, rtol=1e-9)
    assert_allclose(fitted.predict(data), expected.predict(X), rtol=1e-9)
    assert pickle.dumps(parts) == before


@each_model
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_booleans(model, layout):
    expected = clone(model).set_params(fit_intercept=False).fit((X > 0) * 1.0, y)
    assert_allclose(clone(expected).fit(layout(X > 0), y > 0).coef_, expected.coef_)


@each_model
@pytest.mark.parametrize("form", ["list", "float32", "int8", "object"])
def test_forms_of_y_and_the_weights(model, form):
    fitted = clone(model).fit(X, FORMS[form](y), FORMS[form](WEIGHTS))
    assert_allclose(fitted.coef_, clone(model).fit(X, y, WEIGHTS).coef_)


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["no", "yes"]),
        np.array(["no", "yes"], dtype=object),
        np.array([-7, 10**12]),
        np.array([False, True]),
        np.array([-1.0, 1.0]),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_any_class_labels(classes):
    model = MAPLogisticRegression().fit(X, classes[y.astype(int)])
    assert_array_equal(model.classes_, classes)
    expected = MAPLogisticRegression().fit(X, y).predict(X).astype(int)
    assert_array_equal(model.predict(X), classes[expected])


def test_more_classes_than_a_byte_holds():
    labels = np.arange(600) % 300
    model = MAPLogisticRegression().fit(sparse.csr_array(np.eye(3)[labels % 3]), labels)
    assert_array_equal(model.predict(np.eye(3)) % 3, range(3))


@pytest.mark.parametrize("prior", ["flat", "gaussian", "laplace"])
def test_one_row_and_one_column(prior):
    model = MAPLinearRegression(prior, alpha=1e-12)
    assert_allclose(model.fit([[1, 2]], [5]).predict([[7, 7]]), 5)
    assert_allclose(model.fit([[1], [3]], [5, 9]).predict([[7]]), 17)
    assert_allclose(model.set_params(fit_intercept=False).fit([[2]], [5]).coef_, 2.5)


@each_model
def test_sparse_input_is_never_made_dense(model):
    rng, n_rows, n_columns = np.random.default_rng(0), 40_000, 12_000  # 3.8 GB if dense
    columns = rng.integers(n_columns, size=n_rows)
    X = sparse.csr_array((np.ones(n_rows), (np.arange(n_rows), columns)))
    tracemalloc.start()
    try:
        clone(model).fit(X, rng.integers(2, size=n_rows)).predict(X)
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@each_model
def test_a_fitted_model_does_not_keep_the_rows(model):
    sizes = [
        len(pickle.dumps(clone(model).fit(np.tile(X, (k, 1)), np.tile(y, k)))) for k in (1, 99)
    ]
    assert sizes[1] < sizes[0] + 200
