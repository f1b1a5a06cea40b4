"""The ridge classifiers, LogisticRegressionCV, the GLMs and the paths, against scikit-learn's."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn import linear_model as theirs
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import get_scorer, log_loss
from sklearn.model_selection import GroupKFold, LeaveOneOut, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from test_drop_in import LABELS, RELEASE, TIGHT, WEIGHTS, X, Y, as_in_1_9, defaults, form

from mapreg import linear_model as ours

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

GLMS = ["PoissonRegressor", "GammaRegressor", "TweedieRegressor"]
NAMES = ["RidgeClassifier", "RidgeClassifierCV", "LogisticRegressionCV", *GLMS]
AMOUNTS = np.exp(Y[:, 0] / 3)
TARGETS = LABELS | {"multilabel": (Y > 1).astype(int)}
NEWTON = {"solver": "newton-cholesky", "tol": 1e-12}
FOLDS = list(StratifiedKFold(3).split(X, LABELS[3]))


def target(name):
    return AMOUNTS if name in GLMS else LABELS[3]


def forms(model):
    """Those of the fitted attributes, and of the values of any that is a dict."""
    return {
        name: {key: form(own) for key, own in value.items()} if type(value) is dict else form(value)
        for name, value in vars(model).items()
        if name[0] != "_" == name[-1] and value is not None
    }


@as_in_1_9
@pytest.mark.parametrize("name", [*NAMES, "lasso_path", "enet_path"])
def test_signatures(name):
    assert defaults(getattr(ours, name)) == defaults(getattr(theirs, name))
    for method in "predict_proba", "decision_function", "sparsify", "set_score_request":
        assert hasattr(getattr(ours, name), method) == hasattr(getattr(theirs, name), method)


@as_in_1_9
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("name", "options", "y"),
    [
        *[(name, {}, AMOUNTS) for name in GLMS],
        *[
            (name, {"fit_intercept": intercept}, y)
            for name in ("RidgeClassifier", "RidgeClassifierCV")
            for intercept in (True, False)
            for y in TARGETS.values()
        ],
    ],
)
def test_shapes_and_dtypes(name, options, y, dtype):
    data = X.astype(dtype)
    our, their = (getattr(module, name)(**options).fit(data, y) for module in (ours, theirs))
    for attribute in forms(their).keys() - {"alpha_", "best_score_"}:
        assert forms(our)[attribute] == forms(their)[attribute], attribute
    assert form(our.predict(data)) == form(their.predict(data))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PoissonRegressor", {}),
        ("PoissonRegressor", {"alpha": 0}),
        ("GammaRegressor", {"alpha": 0.1, "fit_intercept": False}),
        *[("TweedieRegressor", {"power": power, "alpha": 0.2}) for power in (0, 1, 1.5, 2, 3)],
        ("TweedieRegressor", {"link": "log"}),
    ],
)
@pytest.mark.parametrize(("layout", "weights"), [(np.asarray, None), (sparse.csr_array, WEIGHTS)])
def test_the_glms_agree(name, options, layout, weights):
    our = getattr(ours, name)(**options).fit(layout(X), AMOUNTS, weights)
    solver = TIGHT if options.get("power") == 3 else NEWTON  # whose Hessian must be definite
    their = getattr(theirs, name)(**options, **solver).fit(X, AMOUNTS, weights)
    assert_allclose(our.coef_, their.coef_, atol=1e-5)
    assert_allclose(our.predict(X), their.predict(X), rtol=1e-4)
    their.coef_, their.intercept_ = our.coef_, our.intercept_
    assert our.score(X, AMOUNTS) == pytest.approx(their.score(X, AMOUNTS), rel=1e-9)


def test_a_glm_predicts_by_the_link_that_it_fitted():
    model = ours.TweedieRegressor(power=1.5).fit(X, AMOUNTS)
    assert_array_equal(model.predict(X), model.set_params(power=0).predict(X))


@pytest.mark.parametrize("y", TARGETS.values(), ids=map(str, TARGETS))
@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("name", ["RidgeClassifier", "RidgeClassifierCV"])
def test_the_ridge_classifiers_agree(name, y, class_weight):
    our = getattr(ours, name)(class_weight=class_weight).fit(sparse.csr_array(X), y, WEIGHTS)
    their = getattr(theirs, name)(class_weight=class_weight).fit(X, y, WEIGHTS)
    assert_allclose(our.decision_function(X), their.decision_function(X), atol=1e-10)
    assert_array_equal(our.classes_, their.classes_)
    assert_array_equal(our.predict(X), their.predict(X))
    assert our.score(X, y) == their.score(X, y)


@pytest.mark.parametrize("y", TARGETS.values(), ids=map(str, TARGETS))
@pytest.mark.parametrize(
    "options", [{"store_cv_results": True}, {"cv": 3}, {"cv": 3, "scoring": "f1_macro"}]
)
def test_ridge_classifier_cv_selects_the_same(y, options):
    our, their = (
        module.RidgeClassifierCV([300, 0.1, 10], **options).fit(X, y) for module in (ours, theirs)
    )
    assert our.alpha_ == their.alpha_
    assert our.best_score_ == pytest.approx(their.best_score_)
    assert_allclose(getattr(our, "cv_results_", 0), getattr(their, "cv_results_", 0), atol=1e-10)


def test_leave_one_out_scores_two_classes_by_their_labels():
    y = LABELS[2]
    left_out = cross_val_predict(theirs.RidgeClassifier(30), X, y, cv=LeaveOneOut())
    model = ours.RidgeClassifierCV([30], scoring="accuracy").fit(X, y)
    assert model.best_score_ == pytest.approx(np.mean(left_out == y))


@pytest.mark.parametrize("name", ["RidgeClassifier", "RidgeClassifierCV"])
def test_a_ridge_classifier_takes_one_class(name):
    model = getattr(ours, name)(fit_intercept=False).fit(X, ["only"] * len(X))
    assert set(model.predict(X)) == {"only"}


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0.0, 0.4, 1.0])
def test_each_fold_of_logistic_cv_is_a_plain_fit(n_classes, l1_ratio):
    y, Cs = LABELS[n_classes], [3.0, 0.3]
    factors = dict(zip(np.unique(y).tolist(), [2, 1, 0.5], strict=False))
    options = {"cv": FOLDS, "scoring": "neg_log_loss", "use_legacy_attributes": False}
    model = ours.LogisticRegressionCV(Cs=Cs, l1_ratios=[l1_ratio], class_weight=factors, **options)
    model.fit(sparse.csr_array(X), y, WEIGHTS)
    weights = WEIGHTS * [factors[label] for label in y]

    def plain(C, rows):
        penalty = {"penalty": "elasticnet"} if RELEASE < (1, 8) else {}
        options = {"solver": "saga", "random_state": 0, "tol": 1e-10, "max_iter": 100_000}
        their = theirs.LogisticRegression(C=C, l1_ratio=l1_ratio, **penalty, **options)
        return their.fit(X[rows], y[rows], weights[rows])

    train, test = FOLDS[1]
    for C, raw, score in zip(Cs, model.coefs_paths_[1, 0], model.scores_[1, 0], strict=True):
        their = plain(C, train)
        assert_allclose(raw, np.column_stack([their.coef_, their.intercept_]), atol=1e-5)
        loss = log_loss(y[test], their.predict_proba(X[test]), sample_weight=WEIGHTS[test])
        assert score == pytest.approx(-loss, abs=1e-5)
    assert Cs[model.scores_.mean(axis=0).argmax()] == model.C_
    assert_allclose(model.coef_, plain(model.C_, slice(None)).coef_, atol=1e-5)


@as_in_1_9
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"Cs": 4, "class_weight": "balanced", **NEWTON},
        {"Cs": [5, 0.1], "refit": False, "fit_intercept": False, "n_jobs": 1, **NEWTON},
        {"Cs": [0.2, 1], "l1_ratios": np.array([0.1, 0.5, 0.9]), "solver": "saga", **TIGHT},
    ],
)
def test_logistic_cv_has_the_same_attributes(n_classes, legacy, options):
    options = options | {"cv": 3, "use_legacy_attributes": legacy, "random_state": 0}
    our, their = (
        module.LogisticRegressionCV(**options).fit(X, LABELS[n_classes], WEIGHTS)
        for module in (ours, theirs)
    )
    for name, expected in forms(their).items():
        assert forms(our)[name] == expected, name
    assert_array_equal(our.l1_ratio_, their.l1_ratio_)
    for name in "C_", "Cs_", "coef_", "intercept_", "scores_", "coefs_paths_":
        found = [getattr(model, name) for model in (our, their)]
        found = [list(each.values()) if type(each) is dict else each for each in found]
        assert_allclose(*found, rtol=1e-4, atol=1e-5, err_msg=name)


def test_logistic_cv_warm_starts_along_the_path():
    model = ours.LogisticRegressionCV(Cs=[1, 1.001], cv=3).fit(X, LABELS[3])
    assert (model.n_iter_[..., 1] < model.n_iter_[..., 0]).all()


def test_a_fold_may_lack_a_class():
    y = np.where(np.arange(len(X)) == 0, "rare", LABELS[2])
    train, test = np.arange(20, 60), np.arange(20)
    model = ours.LogisticRegressionCV(Cs=[1], cv=[(train, test)]).fit(X, y)
    their = theirs.LogisticRegression(C=2, **NEWTON).fit(X[train], y[train])
    paths = model.coefs_paths_
    assert_allclose((paths["low"] - paths["high"])[0, :, :-1], their.coef_, atol=1e-5)
    assert model.scores_["rare"] == their.score(X[test], y[test])


def test_a_fold_whose_test_rows_have_no_weight_is_left_out():
    weights = np.ones(len(X))
    weights[FOLDS[0][1]] = 0
    with pytest.warns(UserWarning, match="1 of 3 folds"):
        model = ours.LogisticRegressionCV(Cs=3, cv=FOLDS).fit(X, LABELS[3], weights)
    rest = ours.LogisticRegressionCV(Cs=3, cv=FOLDS[1:]).fit(X, LABELS[3], weights)
    assert_allclose(model.coef_, rest.coef_)


def test_an_infinite_c_on_separated_classes_warns():
    with pytest.warns(ConvergenceWarning, match="Cs that are all finite"):
        ours.LogisticRegressionCV(Cs=[1, np.inf], cv=2).fit(X, X[:, 0] > 0.1)


def test_logistic_cv_routes_metadata_and_scores_by_its_scorer():
    y, groups = LABELS[2], np.arange(len(X)) % 3
    with config_context(enable_metadata_routing=True):
        scorer = get_scorer("neg_log_loss").set_score_request(sample_weight=True)
        model = ours.LogisticRegressionCV(Cs=2, cv=GroupKFold(3), scoring=scorer)
        score = model.fit(X, y, WEIGHTS, groups=groups).score(X, y, sample_weight=WEIGHTS)
        pipeline = make_pipeline(ours.LogisticRegressionCV(Cs=2, cv=2)).fit(X, y)
        assert pipeline.score(X, y) == np.mean(pipeline.predict(X) == y)
    assert score == pytest.approx(-log_loss(y, model.predict_proba(X), sample_weight=WEIGHTS))
    with pytest.raises(ValueError, match="only if metadata routing is on"):
        model.score(X, y, groups=groups)


@pytest.mark.parametrize("name", ["lasso_path", "enet_path"])
@pytest.mark.parametrize("options", [{"n_alphas": 7}, {"alphas": [0.1, 2], "positive": True}])
def test_the_path_functions_agree(name, options):
    found = getattr(ours, name)(X, Y[:, 0], **options)
    expected = getattr(theirs, name)(X, Y[:, 0], **options, **TIGHT)
    for our, their in zip(found, expected, strict=True):
        assert_allclose(our, their, atol=1e-10)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [(Y, {}, "one dimension"), (Y[:, 0], {"fit_intercept": True}, "Unexpected parameters")],
)
def test_what_a_path_refuses(y, options, message):
    with pytest.raises(ValueError, match=message):
        ours.lasso_path(X, y, **options)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ours.TweedieRegressor(power=1, link="identity"), "needs power=0"),
        (ours.TweedieRegressor(power=-1), "power must be 0, or"),
        (ours.TweedieRegressor(link="logit"), "link must be"),
        (ours.PoissonRegressor(alpha=-1), "alpha"),
        (ours.GammaRegressor(), "outside the support"),
        (ours.RidgeClassifier(class_weight="even"), "class_weight"),
        (ours.RidgeClassifierCV(cv=3, store_cv_results=True), "incompatible"),
        (ours.LogisticRegressionCV(Cs=[0]), "Each of Cs"),
        (ours.LogisticRegressionCV(Cs=1.0), "Cs must be a list"),
        (ours.LogisticRegressionCV(l1_ratios=[2]), "between 0 and 1"),
        (ours.LogisticRegressionCV(penalty="elasticnet"), "l1_ratios must be a list"),
    ],
)
def test_bad_parameters(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, LABELS[3])
    assert vars(model).keys() == vars(clone(model)).keys()


@pytest.mark.parametrize("name", ["RidgeClassifier", "RidgeClassifierCV", "LogisticRegressionCV"])
def test_those_that_need_x_in_memory_say_so(name):
    lazy = pytest.importorskip("dask.array").from_array(X)
    with pytest.raises(ValueError, match=r"X\.compute"):
        getattr(ours, name)().fit(lazy, LABELS[2])


@pytest.mark.parametrize("name", NAMES)
def test_pickles_name_only_public_paths(name):
    model = getattr(ours, name)().fit(X, target(name))
    saved = pickle.dumps(model)
    assert b"mapreg._" not in saved
    assert b"linear_model._" not in saved
    assert_array_equal(pickle.loads(saved).predict(X), model.predict(X))


def test_a_name_that_only_scikit_learn_offers():
    advice = r"HuberRegressor\. Take it from sklearn\.linear_model"
    with pytest.raises(AttributeError, match=advice):
        ours.HuberRegressor  # noqa: B018
    with pytest.raises(ImportError, match=advice):
        from mapreg.linear_model import HuberRegressor  # noqa: F401
    with pytest.raises(AttributeError, match=r"has no attribute 'Rigde'$"):
        ours.Rigde  # noqa: B018
    assert not hasattr(ours, "HuberRegressor")
