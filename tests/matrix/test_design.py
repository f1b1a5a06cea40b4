"""Each layout's products against those of the matrix written out in full."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from mapreg import MAPLinearRegression, MAPLogisticRegression
from mapreg._matrix import DenseMatrix, design_matrix
from mapreg._matrix.coded import with_codes


def with_repeats(X):
    """CSR in which every entry is stored as two halves."""
    X = sparse.csr_array(X)
    parts = X.data.repeat(2) / 2, X.indices.repeat(2), 2 * X.indptr
    return sparse.csr_array(parts, shape=X.shape)


LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "csr": sparse.csr_array,
    "csc": sparse.csc_array,
    "repeats": with_repeats,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("n_offset", [0, 2, 20])
@pytest.mark.parametrize("weighted", [False, True])
def test_products_keep_their_digits(layout, n_offset, weighted):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((3000, 60)) * (rng.random((3000, 60)) < 0.03)
    X[:, 1 : 2 * n_offset : 2] = 1e9 + rng.standard_normal((3000, n_offset))
    weights, extra = rng.random(3000) if weighted else None, rng.standard_normal((3000, 2))
    design = design_matrix(LAYOUTS[layout](X), weights, True)
    full = np.column_stack([np.ones(3000), X - design.shift])
    each = np.ones(3000) if weights is None else weights
    theta, bordered = rng.standard_normal((2, 61)), np.column_stack([full, extra])
    gram = bordered.T * each @ bordered
    # A shift of 1e9 is itself rounded to 1e-7, which is a constant that the ones absorb.
    close = {"atol": 1e-3 if n_offset and layout in ("csr", "csc", "repeats") else 1e-9}
    assert_allclose(design.times(theta), theta @ full.T, **close)
    assert_allclose(design.transpose_times(extra.T), extra.T @ full, **close)
    assert_allclose(design.gram(weights, extra), gram, **close)
    assert_allclose(design.gram_times(weights, theta), theta @ gram[:61, :61], **close)
    root = design.root(weights, extra)
    assert_allclose(root.T @ root, gram, **close)
    centred = full[:, 1:] - each @ full[:, 1:] / each.sum()
    assert_allclose(design.variances(weights), each @ centred**2 / each.sum(), rtol=1e-9)


@pytest.mark.parametrize("by_tables", [False, True])
def test_a_table_of_categories_has_one_gram_matrix(by_tables, monkeypatch):
    monkeypatch.setattr("mapreg._matrix.coded.gram_by_tables", lambda *_: by_tables)
    monkeypatch.setattr("mapreg._matrix.coded.SMALL_COPY", 800 if by_tables else 2**22)
    rng = np.random.default_rng(0)
    places = rng.integers([0, 1, 21], [1, 21, 26], (500, 3), np.int32)
    X = with_codes(places, rng.normal(2, 1, (500, 3)) ** [1, 0, 1], 26)
    weights = rng.random(500)
    design = design_matrix(X, weights, True)
    full = np.column_stack([np.ones(500), X.toarray() - design.shift])
    assert_allclose(design.gram(weights), full.T * weights @ full, atol=1e-9)
    assert_allclose(design.sparse_gram(weights).matrix, full.T * weights @ full, atol=1e-9)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 6, 16, 23])
@pytest.mark.parametrize("intercept", [False, True])
def test_narrow_gram_matrices(width, intercept):
    rng = np.random.default_rng(0)
    X, weights = 1 + rng.standard_normal((9000, width)), rng.random(9000)
    design = design_matrix(X, None, intercept)
    full = np.column_stack([np.ones((9000, int(intercept))), X - design.shift])
    assert_allclose(gram := design.gram(weights), full.T * weights @ full, atol=1e-9)
    assert np.array_equal(gram, gram.T)


@pytest.mark.parametrize("layout", ["rows", "columns", "strided", "csr", "csc"])
@pytest.mark.parametrize("n_chosen", [5, 300, 590])
def test_products_of_chosen_columns(layout, n_chosen):
    rng = np.random.default_rng(0)
    X, weights = rng.standard_normal((4000, 600)), rng.random(4000)
    chosen = np.sort(rng.choice(600, n_chosen, replace=False))
    X[:, chosen[-2]] += 1e4
    design = design_matrix(LAYOUTS[layout](X), weights, True).with_columns(np.r_[0, chosen + 1])
    full = np.column_stack([np.ones(4000), X[:, chosen] - design.shift])
    theta = rng.standard_normal((1, n_chosen + 1))
    assert_allclose(design.times(theta), theta @ full.T, atol=1e-9)
    assert_allclose(design.transpose_times(weights[None])[0], weights @ full, atol=1e-6)
    assert_allclose(design.gram_times(weights, theta), theta @ full.T * weights @ full, atol=1e-5)


@pytest.mark.parametrize("n_rare", [8, 50])
def test_standardised_rare_dummies_are_not_taken_for_offsets(n_rare):
    X = np.random.default_rng(0).normal(size=(20_000, 50))
    X[:, -n_rare:] = np.eye(20_000, n_rare)
    assert design_matrix((X - X.mean(axis=0)) / X.std(axis=0), None, True).direct


@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
def test_a_tall_linear_fit_makes_one_pass(prior, monkeypatch):
    rng = np.random.default_rng(0)
    X, passes = rng.standard_normal((5000, 40)), []
    for name in "gram", "root", "times", "transpose_times", "squares":
        method = getattr(DenseMatrix, name)
        counted = lambda *given, name=name, method=method: passes.append(name) or method(*given)  # noqa: E731
        monkeypatch.setattr(DenseMatrix, name, counted)
    MAPLinearRegression(prior, prior_scale=0.1).fit(X, X[:, 0] + rng.standard_normal(5000))
    assert passes == ["gram"]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("estimator", [MAPLinearRegression, MAPLogisticRegression])
def test_tall_data_is_not_copied(estimator, order):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((150_000, 80), dtype=np.float32).copy(order)
    y = X[:, 0] + rng.standard_normal(len(X)) > 0
    tracemalloc.start()
    try:
        estimator().fit(X, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes / 4
