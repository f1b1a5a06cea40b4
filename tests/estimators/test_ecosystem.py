"""Inside scikit-learn's tools and those around it, mapreg gives what scikit-learn's models do."""

import pickle

import joblib
import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model as theirs
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.datasets import load_diabetes
from sklearn.ensemble import BaggingRegressor, StackingClassifier, StackingRegressor
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.inspection import partial_dependence
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, scale

from mapreg import MAPLinearRegression, MAPLogisticRegression, MLELinearRegression, linear_model
from mapreg.priors import Flat, Gaussian, Laplace

X, y = load_diabetes(return_X_y=True)
X, LABELS = scale(X), np.digitize(y, [100, 200])
WEIGHTS = np.random.default_rng(0).uniform(0.1, 3, len(y))
LASSO = theirs.Lasso(2, tol=1e-13, max_iter=100_000)
LOGISTIC = theirs.LogisticRegression(solver="newton-cg", tol=1e-10)
REGRESSORS = [
    (MLELinearRegression(), theirs.LinearRegression()),
    (MAPLinearRegression(alpha=30), theirs.Ridge(30)),
    (MAPLinearRegression("laplace", alpha=2), LASSO),
    (linear_model.Lasso(2), LASSO),
]
CLASSIFIERS = [(MAPLogisticRegression(), LOGISTIC), (linear_model.LogisticRegression(), LOGISTIC)]


def each(pairs):
    return pytest.mark.parametrize("pair", pairs, ids=lambda pair: repr(pair[0]))


def fitted(model):
    return clone(model).fit(X, LABELS if is_classifier(model) else y)


def output(model, rows=X):
    return model.predict_proba(rows) if is_classifier(model) else model.predict(rows)


@each(REGRESSORS)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: TransformedTargetRegressor(model, func=np.sqrt, inverse_func=np.square),
        lambda model: StackingRegressor([("a", model), ("b", theirs.Ridge(1e3))], model, cv=3),
        lambda model: BaggingRegressor(model, n_estimators=3, random_state=0),
        lambda model: RFE(model, n_features_to_select=3),
    ],
    ids=["transformed target", "stacking", "bagging", "RFE"],
)
def test_wrapped_regressors(pair, wrap):
    assert_allclose(*(output(fitted(wrap(model))) for model in pair), rtol=1e-7)


@each(CLASSIFIERS)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: CalibratedClassifierCV(model, cv=3),
        lambda model: StackingClassifier([("a", model)], model, cv=3),
        lambda model: RFE(model, n_features_to_select=7),
        OneVsRestClassifier,
    ],
    ids=["calibration", "stacking", "RFE", "one against the rest"],
)
def test_wrapped_classifiers(pair, wrap):
    assert_allclose(*(output(fitted(wrap(model))) for model in pair), atol=1e-6)


@pytest.mark.parametrize("sparse_threshold", [0, 1], ids=["dense", "sparse"])
def test_a_pipeline_with_a_column_transformer(sparse_threshold):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"bmi": X[:, 2], "clinic": [f"c{row % 9}" for row in range(len(y))]})
    columns = make_column_transformer(
        (StandardScaler(), ["bmi"]),
        (OneHotEncoder(), ["clinic"]),
        sparse_threshold=sparse_threshold,
    )
    ours = make_pipeline(columns, MAPLinearRegression(alpha=30)).fit(frame, y)
    ridge = make_pipeline(columns, theirs.Ridge(30, tol=1e-12)).fit(frame, y)
    assert_allclose(ours.predict(frame), ridge.predict(frame))


def test_column_names_reach_the_priors_through_a_pipeline():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"bmi": X[:, 2], "clinic": np.arange(len(y)) % 9})
    columns = make_column_transformer(
        (OneHotEncoder(sparse_output=False), ["clinic"]), remainder="passthrough"
    )
    model = MAPLinearRegression({"*bmi": Flat(), "*clinic*": Laplace()}, alpha=1e3)
    make_pipeline(columns, model).set_output(transform="pandas").fit(frame, y)
    assert_allclose(model.coef_, [0] * 9 + [np.polyfit(frame.bmi, y, 1)[0]])


@each([REGRESSORS[1], REGRESSORS[3], CLASSIFIERS[0]])
def test_parallel_searches_with_routed_weights(pair):
    def run(model):
        classifies = is_classifier(model)
        scorer = get_scorer("neg_log_loss" if classifies else "r2")
        options = {"scoring": scorer.set_score_request(sample_weight=True), "n_jobs": 2, "cv": 3}
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        pipeline = make_pipeline(scaler, clone(model).set_fit_request(sample_weight=True))
        grid = {f"{pipeline.steps[1][0]}__fit_intercept": [False, True]}
        target, params = LABELS if classifies else y, {"sample_weight": WEIGHTS}
        search = GridSearchCV(pipeline, grid, **options).fit(X, target, **params)
        folds = cross_validate(pipeline, X, target, params=params, **options)
        scores = search.cv_results_["mean_test_score"], folds["test_score"]
        return np.concatenate([*scores, output(search).ravel()])

    with sklearn.config_context(enable_metadata_routing=True):
        assert_allclose(run(pair[0]), run(pair[1]), atol=1e-6)


def test_a_search_reaches_into_a_prior():
    search = GridSearchCV(
        MAPLinearRegression(Gaussian(), noise_scale=50), {"prior__scale": [1, 10]}
    )
    ridge = GridSearchCV(theirs.Ridge(), {"alpha": [2500, 25]})
    assert_allclose(*(each.fit(X, y).cv_results_["mean_test_score"] for each in (search, ridge)))


@pytest.mark.parametrize(
    "model",
    [
        MAPLinearRegression("laplace", alpha=2),
        MAPLinearRegression(Laplace(), alpha=2),
        MAPLinearRegression({"*": Laplace()}, alpha=2),
        linear_model.Lasso(2),
    ],
    ids=repr,
)
def test_selection_keeps_what_it_keeps_for_lasso(model):
    expected = SelectFromModel(LASSO).fit(X, y).get_support()
    assert_array_equal(SelectFromModel(model).fit(X, y).get_support(), expected)


def test_selection_keeps_the_non_zeros_of_a_sparse_classifier():
    selector = SelectFromModel(MAPLogisticRegression("laplace", prior_scale=0.1)).fit(X, y > 140)
    assert_array_equal(selector.get_support(), selector.estimator_.coef_[0] != 0)


@each(REGRESSORS + CLASSIFIERS)
def test_partial_dependence(pair):
    curves = (partial_dependence(fitted(model), X, [2], grid_resolution=5) for model in pair)
    assert_allclose(*(curve["average"] for curve in curves), atol=1e-6)


@each(REGRESSORS + CLASSIFIERS)
def test_the_notebook_display(pair):
    model, name = pair[0], type(pair[0]).__name__
    assert "Not fitted" in model._repr_html_()
    for shown in fitted(model), fitted(make_pipeline(StandardScaler(), model)):
        assert name in shown._repr_mimebundle_()["text/html"]
        assert "Not fitted" not in shown._repr_html_()


@each(REGRESSORS + CLASSIFIERS)
def test_shap(pair):
    shap = pytest.importorskip("shap")
    ours, expected = (shap.LinearExplainer(fitted(model), X[:50])(X[:5]) for model in pair)
    assert_allclose(ours.values, expected.values, atol=1e-6)
    assert_allclose(ours.base_values, expected.base_values, atol=1e-6)
    assert isinstance(shap.Explainer(fitted(pair[0]), X[:50]), shap.LinearExplainer)


def by_pickle(model, path):
    return pickle.loads(pickle.dumps(model))


def by_joblib(model, path):
    joblib.dump(model, path)
    return joblib.load(path, mmap_mode="r")


def by_skops(model, path):
    io = pytest.importorskip("skops.io")
    io.dump(model, path)
    unknown = io.get_untrusted_types(file=path)
    assert all(name.startswith("mapreg.") and "._" not in name for name in unknown), unknown
    return io.load(path, trusted=unknown)


@pytest.mark.parametrize("save_and_load", [by_pickle, by_joblib, by_skops])
@pytest.mark.parametrize(
    "model",
    [
        *(pair[0] for pair in REGRESSORS + CLASSIFIERS),
        MAPLinearRegression({0: Flat(), "*": Laplace(upper=20)}, prior_scale=5),
        MAPLogisticRegression(Gaussian(scale=np.arange(1, 11))),
    ],
    ids=repr,
)
def test_saved_models_predict_the_same_and_fit_again(save_and_load, model, tmp_path):
    model = fitted(model)
    loaded = save_and_load(model, tmp_path / "model")
    assert_array_equal(output(loaded), output(model))
    assert_array_equal(output(fitted(loaded)), output(model))
