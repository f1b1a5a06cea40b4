"""mapreg.linear_model against the classes of scikit-learn that it replaces."""

import inspect
import pickle
import warnings

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model as theirs
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from mapreg import linear_model as ours

REGRESSORS = ["LinearRegression", "Ridge", "Lasso", "ElasticNet"]
NAMES = [*REGRESSORS, "LogisticRegression"]
RELEASE = tuple(map(int, sklearn.__version__.split(".")[:2]))
as_in_1_9 = pytest.mark.skipif(RELEASE != (1, 9), reason="scikit-learn 1.9 is the pattern")
TIGHT = {"tol": 1e-13, "max_iter": 100_000}

rng = np.random.default_rng(0)
X = rng.standard_normal((60, 5)) * (rng.random((60, 5)) < 0.8)
Y = X @ rng.standard_normal((5, 3)) + 1 + rng.standard_normal((60, 3))
WEIGHTS = rng.uniform(0, 2, 60)
LABELS = {2: np.where(Y[:, 0] > 1, "high", "low"), 3: Y.argmax(axis=1)}


def defaults(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def form(value):
    return type(value), np.shape(value), getattr(value, "dtype", None)


@as_in_1_9
@pytest.mark.parametrize("name", NAMES)
def test_signatures(name):
    our, their = getattr(ours, name), getattr(theirs, name)
    later = ["alpha"] if name == "LogisticRegression" else []  # from 1.10
    assert [each for each in defaults(our) if each[0] not in later] == defaults(their)
    public = {member for member in dir(their) if member[0] != "_"} - {"set_callbacks"}
    assert {member for member in dir(our) if member[0] != "_"} - {
        "positive",
        "warm_start",
    } == public
    for method in public & {"fit", "predict", "score", "predict_proba", "set_fit_request"}:
        assert defaults(getattr(our, method)) == defaults(getattr(their, method))


@pytest.mark.parametrize("name", REGRESSORS)
@pytest.mark.parametrize("y", [Y[:, 0], Y[:, :1], Y], ids=["vector", "column", "three"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_regressors_have_the_same_shapes_and_dtypes(name, y, dtype, fit_intercept):
    data = (4 * X).astype(dtype)
    our = getattr(ours, name)(fit_intercept=fit_intercept).fit(data, y)
    their = getattr(theirs, name)(fit_intercept=fit_intercept).fit(data, y)
    for attribute in [key for key in vars(their) if key[-1] == "_"]:
        if getattr(their, attribute) is not None:  # Ridge's n_iter_
            assert form(getattr(our, attribute)) == form(getattr(their, attribute)), attribute
    assert form(our.predict(data)) == form(their.predict(data))
    assert form(our.predict(X)) == form(their.predict(X))


@as_in_1_9  # without an intercept, 1.6 gives float64 scores for float32 input
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_classifier_has_the_same_shapes_and_dtypes(n_classes, dtype, fit_intercept):
    data, options = X.astype(dtype), {"fit_intercept": fit_intercept, "solver": "newton-cg"}
    our = ours.LogisticRegression(**options).fit(data, LABELS[n_classes])
    their = theirs.LogisticRegression(**options).fit(data, LABELS[n_classes])
    for attribute in "coef_", "intercept_", "n_iter_", "classes_":
        assert form(getattr(our, attribute)) == form(getattr(their, attribute)), attribute
    for method in "predict", "decision_function", "predict_proba", "predict_log_proba":
        assert form(getattr(our, method)(data)) == form(getattr(their, method)(data)), method


@pytest.mark.parametrize(
    ("name", "options", "tight"),
    [
        ("LinearRegression", {}, {}),
        ("LinearRegression", {"positive": True}, {}),
        ("Ridge", {"alpha": 7.0}, {}),
        ("Ridge", {"alpha": np.array([0.0, 3.0, 300.0])}, {}),
        ("Lasso", {"alpha": 0.2}, TIGHT),
        ("Lasso", {"alpha": 0.05, "positive": True}, TIGHT),
        ("ElasticNet", {"alpha": 0.3, "l1_ratio": 0.7}, TIGHT),
        ("ElasticNet", {"alpha": 30.0, "l1_ratio": 0.001}, TIGHT),
    ],
)
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_regressors_agree(name, options, tight, layout, weights, fit_intercept):
    our = getattr(ours, name)(fit_intercept=fit_intercept, **options).fit(layout(X), Y, weights)
    their = getattr(theirs, name)(fit_intercept=fit_intercept, **options, **tight)
    their.fit(X, Y, weights)
    assert_allclose(our.coef_, their.coef_, rtol=1e-9, atol=1e-11)
    assert_allclose(our.intercept_, their.intercept_, rtol=1e-9)
    assert_array_equal(our.coef_ == 0, their.coef_ == 0)


def test_positive_ridge_is_non_negative_least_squares_on_added_rows():
    rows, y = np.vstack([X, 3 * np.eye(5)]), np.append(Y[:, 0], np.zeros(5))
    their = theirs.LinearRegression(positive=True, fit_intercept=False).fit(rows, y)
    our = ours.Ridge(9, positive=True, fit_intercept=False).fit(X, Y[:, 0])
    assert_allclose(our.coef_, their.coef_, atol=1e-12)


def test_the_ends_of_the_elastic_net():
    assert_allclose(ours.Lasso(0).fit(X, Y).coef_, theirs.LinearRegression().fit(X, Y).coef_)
    ridge = theirs.Ridge(0.5 * len(X)).fit(X, Y)
    assert_allclose(ours.ElasticNet(0.5, l1_ratio=0).fit(X, Y).coef_, ridge.coef_)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0.0, 0.4, 1.0])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_the_classifier_agrees(n_classes, l1_ratio, class_weight):
    options = {"C": 0.3, "l1_ratio": l1_ratio, "class_weight": class_weight}
    our = ours.LogisticRegression(**options).fit(X, LABELS[n_classes])
    their = theirs.LogisticRegression(
        "elasticnet", solver="saga", random_state=0, **options, **TIGHT
    )
    their.fit(X, LABELS[n_classes])
    assert_allclose(our.coef_, their.coef_, atol=1e-7)
    assert_allclose(our.predict_proba(X), their.predict_proba(X), atol=1e-7)
    assert_array_equal(our.coef_ == 0, their.coef_ == 0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"penalty": "l1", "solver": "liblinear"}, {"l1_ratio": 1}),
        ({"penalty": "l2", "l1_ratio": None}, {}),
        ({"penalty": "elasticnet", "l1_ratio": 0.3}, {"l1_ratio": 0.3}),
        ({"penalty": None}, {"C": np.inf}),
    ],
)
def test_penalty_is_the_older_spelling(old, new):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fits = [ours.LogisticRegression(**options).fit(X, LABELS[2]) for options in (old, new)]
    assert_array_equal(fits[0].coef_, fits[1].coef_)


@pytest.mark.parametrize("options", [{"penalty": None, "C": 5}, {"penalty": "l2", "l1_ratio": 1}])
def test_penalty_says_what_it_overrides(options):
    with pytest.warns(UserWarning, match="overrides"):
        ours.LogisticRegression(**options).fit(X, LABELS[2])


@pytest.mark.parametrize("shape", [(60, 5), (4, 5), (3000, 40)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_rank_and_singular_values(shape, fit_intercept):
    rng = np.random.default_rng(1)
    data, weights = rng.standard_normal(shape) + 3, rng.uniform(1, 2, shape[0])
    data[:, 0] = data[:, 1]
    centred = data - np.average(data, axis=0, weights=weights) * fit_intercept
    model = ours.LinearRegression(fit_intercept=fit_intercept).fit(data, data[:, 2], weights)
    expected = np.linalg.svd(centred * np.sqrt(weights)[:, None], compute_uv=False)
    assert_allclose(model.singular_, expected, atol=1e-10)
    assert model.rank_ == np.count_nonzero(expected > 1e-10)


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("positive", [False, True])
def test_the_duality_gap_vanishes_at_the_optimum(l1_ratio, positive):
    model = ours.ElasticNet(0.1, l1_ratio=l1_ratio, positive=positive).fit(X, Y, WEIGHTS)
    assert ((model.dual_gap_ >= 0) & (model.dual_gap_ < 1e-13)).all()


def test_the_duality_gap_of_an_unfinished_fit_is_primal_less_dual():
    rng = np.random.default_rng(2)
    data, y, alpha = rng.standard_normal((300, 3000)), rng.standard_normal(300), 0.02
    with pytest.warns(ConvergenceWarning):
        model = ours.Lasso(alpha, max_iter=1).fit(data, y)
    residual = y - model.predict(data)
    dual_point = residual * min(1, alpha * 300 / abs(residual @ data).max())
    primal = residual @ residual / 600 + alpha * abs(model.coef_).sum()
    dual = (2 * dual_point @ y - dual_point @ dual_point) / 600
    assert not model.converged_
    assert model.dual_gap_ == pytest.approx(primal - dual, rel=1e-9)


@pytest.mark.parametrize("options", [{}, {"l1_ratio": 1, "eps": 0.1}, {"alphas": [0.1, 2, 0.5]}])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csc_array])
def test_the_path_agrees(options, layout):
    alphas, coefs, gaps, counts = ours.Lasso.path(layout(X), Y[:, 0], return_n_iter=True, **options)
    expected = theirs.Lasso.path(X, Y[:, 0], **options, **TIGHT)
    assert_allclose(alphas, expected[0])
    assert_allclose(coefs, expected[1], atol=1e-10)
    assert_allclose(gaps, expected[2], atol=1e-10)
    assert len(counts) == len(alphas)


def test_sparse_coefficients():
    our, their = ours.Lasso(0.3).fit(X, Y[:, 0]), theirs.Lasso(0.3).fit(X, Y[:, 0])
    assert type(our.sparse_coef_) is type(their.sparse_coef_)
    assert_array_equal(our.sparse_coef_.toarray(), our.coef_[None])
    assert not hasattr(ours.Lasso(), "sparse_coef_")


def test_coefficients_set_by_hand():
    model = ours.LinearRegression()
    model.coef_, model.intercept_ = np.arange(5), 0.5
    assert_allclose(model.predict(X.astype(np.float32)), X @ range(5) + 0.5, atol=1e-5)


def test_sparsify_and_densify():
    model = ours.LogisticRegression(C=0.1, l1_ratio=1, warm_start=True)
    with pytest.raises(NotFittedError):
        model.sparsify()
    coef, before = model.fit(X, LABELS[3]).coef_, model.predict_proba(X)
    assert model.sparsify().sparsify().coef_.nnz == np.count_nonzero(coef) < coef.size
    assert_allclose(model.predict_proba(sparse.csr_array(X)), before)
    assert_array_equal(model.densify().coef_, coef)
    assert_allclose(model.sparsify().fit(X, LABELS[3]).coef_, coef, atol=1e-8)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LinearRegression", {"copy_X": False, "n_jobs": 2, "tol": 0.5}),
        ("Ridge", {"solver": "sag", "random_state": 1, "tol": 0.5, "max_iter": 1}),
        ("Lasso", {"precompute": X.T @ X, "selection": "random", "copy_X": False, "tol": 0.5}),
        ("LogisticRegression", {"solver": "liblinear", "dual": True, "intercept_scaling": 9}),
    ],
)
def test_the_choice_of_algorithm_has_no_effect(name, options):
    plain, chosen = getattr(ours, name)(), getattr(ours, name)(**options)
    assert_array_equal(chosen.fit(X, LABELS[3]).coef_, plain.fit(X, LABELS[3]).coef_)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ours.Ridge(solver="qr"), "solver must be one of 'auto', 'svd'"),
        (ours.Ridge(-1), "alpha"),
        (ours.Ridge([1, 2]), "2 values"),
        (ours.Lasso(selection="greedy"), "'cyclic', 'random'"),
        (ours.Lasso(tol=-1), "tol"),
        (ours.Lasso(np.ones(2)), "alpha"),
        (ours.ElasticNet(l1_ratio=1.5), "between 0 and 1"),
        (ours.LogisticRegression(C=0), "C must be"),
        (ours.LogisticRegression("l3"), "'l1', 'l2'"),
        (ours.LogisticRegression("elasticnet", l1_ratio=None), "needs an l1_ratio"),
    ],
)
def test_bad_parameters(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, LABELS[3])


@pytest.mark.parametrize("name", NAMES)
def test_pickles_name_only_the_public_path(name):
    model = getattr(ours, name)().fit(X, LABELS[3])
    saved = pickle.dumps(model)
    assert saved.count(b"mapreg") == saved.count(b"mapreg.linear_model\x94") == 1
    assert_array_equal(pickle.loads(saved).predict(X), model.predict(X))
