"""The compiled passes over X, against numpy on the matrix written out; and what they refuse."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPLogisticRegressionCV
from mapreg._linalg.lines import Lines, interleaved
from mapreg._matrix import gather, pairs
from mapreg._matrix.compressed import Compressed

ALL = slice(None)


def frozen(array):
    array.flags.writeable = False
    return array


def untidy(shape, layout, index_type, density=0.2):
    """A read-only matrix with empty lines, and entries that are repeated and out of order."""
    rng = np.random.default_rng(0)
    n_lines, width = shape if layout is sparse.csr_array else shape[::-1]
    lengths = rng.poisson(density * width, n_lines) * (rng.random(n_lines) < 0.8)
    X = layout(shape)
    X.indptr = frozen(np.append(0, lengths.cumsum()).astype(index_type))
    X.indices = frozen(rng.integers(width, size=lengths.sum()).astype(index_type))
    X.data = frozen(rng.normal(size=lengths.sum()))
    return X


@pytest.mark.parametrize("shape", [(1, 1), (7, 1), (1, 9), (50, 13), (13, 200)])
@pytest.mark.parametrize("layout", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_sparse_passes(shape, layout, index_type):
    X, rng = untidy(shape, layout, index_type), np.random.default_rng(1)
    full, found = X.toarray(), pickle.loads(pickle.dumps(Compressed.of(X)))
    weights = frozen(rng.random(shape[0]))
    for count in 1, 2, 4, 7:
        coefficients, values = (frozen(rng.normal(size=(count, side))) for side in shape[::-1])
        assert_allclose(found.times(coefficients), coefficients @ full.T, atol=1e-12)
        assert_allclose(found.transpose_times(values), values @ full, atol=1e-12)
    scores = weights * (full @ coefficients[0] + 2)
    product, mass = found.gram_times(weights, coefficients[0], 2)
    assert_allclose(np.append(product, mass), np.append(scores @ full, scores.sum()), atol=1e-11)
    squares = layout((X.data**2, X.indices, X.indptr), shape).toarray()
    assert_allclose(found.moments(weights), [weights @ full, weights @ squares], atol=1e-12)
    gram = full.T * weights @ full
    assert_allclose(
        Compressed(found.sparse_gram(weights), True).matrix().toarray(), gram, atol=1e-12
    )
    half, left, right = np.zeros(gram.shape), *rng.normal(size=(2, shape[1]))
    for span in slice(3), slice(3, None):
        pairs.add_half_gram(found.rows, weights, half, span)
    pairs.fold(half, left, right)
    assert_allclose(half, gram - np.outer(left, right) - np.outer(right, left), atol=1e-12)
    columns, rows = np.arange(shape[1])[::3].copy(), rng.integers(shape[0], size=5)
    assert_allclose(found.with_columns(columns).matrix().toarray(), full[:, columns])
    assert_allclose(found.with_rows(rows).matrix().toarray(), full[rows])


ORDERS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
}


@pytest.mark.parametrize("shape", [(1, 1), (700, 1), (1, 40), (600, 150)])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("picks", [False, True])
def test_dense_passes(shape, order, dtype, picks):
    rng = np.random.default_rng(0)
    X = frozen(ORDERS[order]((1e4 + rng.integers(3, size=shape) ** 2).astype(dtype)))
    chosen = np.arange(shape[1])[::2].copy() if picks else None
    shift = 1e4 + rng.normal(size=shape[1])[:: 1 + picks]
    weights, extra = frozen(rng.random(shape[0])), frozen(rng.normal(size=(shape[0], 2)))
    centred = X[:, :: 1 + picks].astype(float) - shift
    for layout in "CF":
        out = np.empty(centred.shape, order=layout)
        gather.gather(X, chosen, shift, weights, out)
        assert_allclose(out, centred * weights[:, None])
    full = np.column_stack([np.ones(len(X)), centred, extra])
    for precision, error in (np.float64, 1e-13), (np.float32, 1e-5):
        sums = np.zeros((full.shape[1],) * 2, precision)
        gather.add_gram(X, chosen, shift, weights, extra, sums)
        gather.mirror(sums := sums.astype(float))
        assert_allclose(sums, full.T * weights @ full, atol=error * sums.max())

    usual = np.full(shape[1], 1e4)
    data, indices, lengths = gather.unusual(X, usual, X.size)
    thin = sparse.csr_array((data, indices, np.append(0, lengths.cumsum())), shape)
    assert_array_equal(thin.toarray(), X - usual)
    assert not len(data) or gather.unusual(X, usual, len(data) - 1) is None
    others = np.where(rng.random(len(X)) < 0.5, np.arange(len(X)), 0)
    assert_array_equal(gather.compare(X, others, 0), (X[others] == X).all(axis=1))

    rows, vector = np.ascontiguousarray(centred), rng.normal(size=len(shift))
    scores = weights * (rows @ vector - 1)
    product, mass = gather.gram_times(rows, weights, vector, -1)
    assert_allclose(np.append(product, mass), np.append(scores @ rows, scores.sum()), atol=1e-8)
    expected = [rows.mean(axis=0), rows.std(axis=0), abs(rows).max(axis=0), abs(rows).min(axis=0)]
    assert_allclose(gather.summary(rows, True), expected, atol=1e-12)


def test_arrays_that_do_not_fit_together_are_refused():
    lines = Compressed.of(untidy((6, 4), sparse.csr_array, np.int32, 0.9)).lines
    X, four, five, out = np.ones((6, 4)), np.ones(4), np.ones(5), np.zeros((1, 6))
    places = np.array([0, 4])
    for call in [
        lambda: lines.along(five, out, ALL),
        lambda: lines.along(interleaved(np.ones((2, 4))), out, ALL),
        lambda: lines.across(five[None], ALL),
        lambda: lines.gram_times(five, four, 0, ALL),
        lambda: lines.moments(four, False, ALL),
        lambda: lines.taken(np.array([6])),
        lambda: lines.taken(np.array([-1])),
        lambda: lines.picked(places, 3),
        lambda: lines.picked(np.arange(4), 2),
        lambda: lines.compare(places, np.zeros(6, np.uint8), ALL),
        lambda: pairs.add_half_gram(lines, None, np.zeros((3, 3)), ALL),
        lambda: pairs.sparse_gram(lines, lines, None, ALL),
        lambda: pairs.fold(np.zeros((4, 4)), four, five),
        lambda: gather.gather(X, places, np.ones(2), None, np.ones((6, 2))),
        lambda: gather.gather(X, None, four, five, X.copy()),
        lambda: gather.add_gram(X, None, four, None, X, np.zeros((5, 5))),
        lambda: gather.add_gram(X, None, four, five, X[:, :0], np.zeros((5, 5))),
        lambda: gather.gram_times(X, None, five, 0),
        lambda: gather.compare(X, places, 5),
        lambda: gather.unusual(X, five, 9),
        lambda: gather.summary(X[:0], True),
        lambda: gather.mirror(X),
    ]:
        with pytest.raises(ValueError, match="do not fit together"):
            call()


def altered(values, place, value):
    values = values.astype(np.int64)
    values[place] = value
    return values


FAULTS = {
    "index past the end": ("indices", lambda indices: altered(indices, 3, 10**6)),
    "negative index": ("indices", lambda indices: altered(indices, 3, -1)),
    "index that wraps round": ("indices", lambda indices: altered(indices, 3, 2**32)),
    "indices of floats": ("indices", lambda indices: indices + 0.5),
    "too few indices": ("indices", lambda indices: indices[:5]),
    "too few values": ("data", lambda data: data[:5]),
    "falling indptr": ("indptr", lambda indptr: altered(indptr, 2, 10**6)),
    "negative indptr": ("indptr", lambda indptr: altered(indptr, 0, -5)),
    "short indptr": ("indptr", lambda indptr: indptr[:-1]),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("layout", [sparse.csr_array, sparse.csc_matrix, sparse.bsr_array])
@pytest.mark.parametrize("dtype", [float, int])
def test_a_corrupt_sparse_matrix_is_refused_wherever_it_enters(fault, layout, dtype):
    rng = np.random.default_rng(0)
    full, y = rng.integers(3, size=(31, 7)).astype(dtype), np.arange(31) % 2
    X, (name, change) = layout(full), FAULTS[fault]
    setattr(X, name, change(getattr(X, name)))
    fitted = MAPLinearRegression().fit(full, y)
    for call in [
        lambda: MAPLinearRegression("laplace").fit(X, y),
        lambda: MAPLinearRegression().partial_fit(X, y),
        lambda: MAPLogisticRegression(categorical_features=[0]).fit(X, y),
        lambda: MAPLinearRegression(formula="x0 + x1").fit(X, y),
        lambda: MAPLogisticRegressionCV().fit(X, y),
        lambda: fitted.predict(X),
        lambda: fitted.summary(X, y, method="sandwich"),
    ]:
        with pytest.raises(ValueError, match="corrupt"):
            call()


def test_coordinates_outside_a_matrix_are_refused():
    X = sparse.coo_array(np.eye(5))
    X.row[2] = 10**6
    with pytest.raises(ValueError, match="corrupt"):
        MAPLinearRegression().fit(X, np.arange(5))
    with pytest.raises(ValueError, match="corrupt"):
        Lines(np.ones(1), np.array([3]), np.array([0, 1]), 3)
