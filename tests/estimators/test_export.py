"""Exported models predict as the originals do, in scikit-learn and in ONNX, without mapreg."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from families import Waiting
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import BaggingRegressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import mapreg
from mapreg import (
    MAPLinearRegression,
    MAPLogisticRegression,
    MAPRegression,
    linear_model,
    to_sklearn,
)
from mapreg.likelihoods import Tweedie
from mapreg.priors import Flat, Gaussian

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 3))
Y = X @ [1, -0.5, 0.2] + RNG.normal(size=120)
COUNTS, THIRDS = RNG.poisson(np.exp(Y / 2)), np.array(["a", "b", "c"])[np.digitize(Y, [-0.5, 0.5])]
MODELS = [
    (mapreg.MLELinearRegression(), Y),
    (MAPLinearRegression("laplace", alpha=0.1), np.c_[Y, -Y]),
    (MAPLinearRegression(store_posterior="diagonal", fit_intercept=False), Y),
    (mapreg.MAPLinearRegressionCV(), Y),
    (MAPLogisticRegression(), Y > 0),
    (MAPLogisticRegression(), THIRDS),
    (mapreg.MAPRegressionCV("poisson", prior_scales=[0.01, 0.3, 100]), COUNTS),
    (MAPRegression("negative_binomial"), COUNTS),
    (MAPRegression("student_t"), Y),
    (MAPRegression("gamma"), np.exp(Y)),
    (MAPRegression(Tweedie(1.3)), COUNTS),
    (MAPRegression("binomial"), COUNTS / COUNTS.max()),
    (MAPRegression(Waiting()), np.exp(Y)),
    (linear_model.LassoCV(), Y),
    (linear_model.PoissonRegressor(), COUNTS),
    (linear_model.TweedieRegressor(), Y),
    (linear_model.LogisticRegressionCV(Cs=2, cv=2), THIRDS),
    (linear_model.RidgeClassifier(), THIRDS),
    (linear_model.RidgeClassifierCV(), Y > 0),
    (GridSearchCV(make_pipeline(StandardScaler(), MAPLogisticRegression()), {}, cv=2), THIRDS),
]


def method_of(model):
    names = "predict_proba", "decision_function", "predict"
    return next(name for name in names if hasattr(model, name))


@pytest.fixture(scope="module")
def fitted():
    return [clone(model).fit(X, y) for model, y in MODELS]


@pytest.mark.parametrize("k", range(len(MODELS)))
def test_predictions_are_the_same(fitted, k):
    model = fitted[k]
    saved, method = pickle.dumps(to_sklearn(model)), method_of(model)
    assert b"mapreg" not in saved
    assert_allclose(getattr(pickle.loads(saved), method)(X), getattr(model, method)(X), rtol=1e-11)
    if method != "predict":
        assert_array_equal(pickle.loads(saved).predict(X), model.predict(X))


def test_they_load_where_mapreg_cannot_be_imported(fitted):
    code = "import pickle, sys; sys.modules['mapreg'] = None\n"
    code += "print(len([m.predict([[0, 0, 0]]) for m in pickle.load(sys.stdin.buffer)]))"
    saved = pickle.dumps([to_sklearn(model) for model in fitted])
    run = subprocess.run([sys.executable, "-c", code], input=saved, capture_output=True, check=True)
    assert int(run.stdout) == len(fitted)


def in_onnx(model, inputs):
    to_onnx, runtime = pytest.importorskip("skl2onnx").to_onnx, pytest.importorskip("onnxruntime")
    options = {"zipmap": False} if hasattr(model, "classes_") else None
    graph = to_onnx(to_sklearn(model), inputs[:1], options=options).SerializeToString()
    feed = {name: inputs[[name]].to_numpy() for name in inputs} if hasattr(inputs, "iloc") else None
    return runtime.InferenceSession(graph).run(None, feed or {"X": inputs})


@pytest.mark.parametrize("k", range(len(MODELS)))
def test_they_run_in_onnx(fitted, k):
    model, found = fitted[k], in_onnx(fitted[k], X.astype(np.float32))
    if (method := method_of(model)) != "predict":
        assert_array_equal(found[0], model.predict(X))
    if method != "decision_function":
        expected = getattr(model, method)(X)
        assert_allclose(found[-1].reshape(expected.shape), expected, rtol=1e-4, atol=1e-5)


CODES = np.c_[RNG.choice([7, 3, 5], 120), X[:, 0], RNG.integers(4, size=120)]


@pytest.mark.parametrize("y", [Y, np.c_[Y, 1 - Y], THIRDS, Y > 0])
@pytest.mark.parametrize("layout", ["array", "text", "pandas", "polars"])
def test_categories_and_their_new_levels(layout, y):
    def table(codes):
        if layout == "array":
            return codes
        text = [f"v{code:g}" for code in codes[:, 2]]
        columns = {"g": codes[:, 0].astype(int), "x": codes[:, 1], "h": text}
        if layout == "text":
            return np.array(list(zip(*columns.values(), strict=True)), dtype=object)
        return pytest.importorskip(layout).DataFrame(columns)

    kind = MAPLinearRegression if y.dtype == float else MAPLogisticRegression
    model = kind({0: Gaussian(0.5, 1), 2: Flat(), 1: Flat()}, categorical_features=[0, 2])
    plain, method = to_sklearn(model.fit(table(CODES), y)), method_of(model)
    new = table(np.vstack([CODES, [4, 1, 0]]))
    assert_allclose(getattr(plain, method)(new), getattr(model, method)(new), atol=1e-12)
    for own in model, plain:  # a flat prior says nothing of a new level
        with pytest.raises(ValueError, match="9"):
            own.predict(table(np.array([[3, 0, 9.0]])))


def test_text_columns_run_in_onnx():
    frame = pytest.importorskip("pandas").DataFrame({"g": THIRDS[::-1], "x": X[:, 0].astype("f")})
    frame = frame.astype({"g": object})
    model = MAPRegression("poisson", handle_unknown="ignore").fit(frame, COUNTS)
    frame.loc[0, "g"] = "new"
    assert_allclose(in_onnx(model, frame)[0].ravel(), model.predict(frame), rtol=1e-4)


def test_sparse_rows_and_a_step_that_holds_a_lambda():
    model = make_pipeline(FunctionTransformer(lambda rows: 2 * rows), MAPLinearRegression())
    rows = sparse.csr_array(X)
    assert_allclose(to_sklearn(model.fit(rows, Y)).predict(rows), model.predict(rows))


def test_wrappers_of_a_target_and_of_a_selection():
    logged = TransformedTargetRegressor(MAPLinearRegression(), func=np.log, inverse_func=np.exp)
    selection = SelectFromModel(MAPLinearRegression("laplace", alpha=0.02))
    model = make_pipeline(selection, "passthrough", logged).fit(X, np.exp(Y))
    plain = to_sklearn(model)
    assert b"mapreg" not in pickle.dumps(plain)
    assert_allclose(plain.predict(X), model.predict(X))


def test_a_service_that_wants_frames_from_its_transformers():
    frame = pytest.importorskip("pandas").DataFrame({"g": THIRDS, "x": X[:, 0]})
    with config_context(transform_output="pandas"):
        model = MAPLinearRegression().fit(frame, Y)
        assert_allclose(to_sklearn(model).predict(frame), model.predict(frame))


def test_what_has_no_equivalent_says_so():
    class Squared(Waiting):
        def mean(self, score):
            return score**2

    bagged = BaggingRegressor(MAPLinearRegression(), 2).fit(X, Y)
    for model in MAPRegression(Squared()).fit(X, np.exp(Y)), bagged, mapreg.PeerGrading():
        with pytest.raises(ValueError, match="no equivalent in scikit-learn"):
            to_sklearn(model)
    with pytest.raises(NotFittedError):
        to_sklearn(MAPLinearRegression())
    with pytest.raises(ValueError, match="refit=True"):
        to_sklearn(GridSearchCV(MAPLinearRegression(), {}, refit=False).fit(X, Y))


@pytest.mark.parametrize(
    "part",
    [
        linear_model.LogisticRegressionCV(Cs=[1.0], l1_ratios=[1]),
        MAPRegression("binomial", "laplace"),
    ],
    ids=["cross-validated", "shares"],
)
def test_a_selector_keeps_its_columns(part):
    selector = SelectFromModel(part).fit(X, 1 * (np.median(COUNTS) < COUNTS))
    assert_array_equal(to_sklearn(selector).transform(X), selector.transform(X))


def test_a_tuned_threshold_is_kept():
    model = TunedThresholdClassifierCV(MAPLogisticRegression(), cv=2).fit(X, COUNTS > 2)
    assert (model.predict(X) != model.estimator_.predict(X)).any()
    assert_array_equal(to_sklearn(model).predict(X), model.predict(X))


@pytest.mark.parametrize("kind", [linear_model.RidgeClassifier, linear_model.RidgeClassifierCV])
def test_sparse_labels_are_predicted_as_sparse(kind):
    labels = sparse.csr_matrix(X[:, :3] > 0)
    model, dense = kind().fit(X, labels), kind().fit(X, labels.toarray())
    for each in model, to_sklearn(model):
        assert_array_equal(each.predict(X).toarray(), dense.predict(X))
    assert model.score(X, labels) == dense.score(X, labels.toarray())
