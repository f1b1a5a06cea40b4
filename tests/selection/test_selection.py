"""The cross-validated estimators, against refitting and against scikit-learn."""

import pickle

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model as theirs
from sklearn.datasets import load_iris
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneOut,
    PredefinedSplit,
    TimeSeriesSplit,
    cross_val_predict,
)
from sklearn.utils.estimator_checks import parametrize_with_checks
from test_evidence import linear_data

from mapreg import (
    MAPLinearRegression,
    MAPLinearRegressionCV,
    MAPLogisticRegression,
    MAPLogisticRegressionCV,
)
from mapreg.linear_model import ElasticNetCV, LassoCV, RidgeCV
from mapreg.priors import Cauchy, Flat, Gaussian, GaussianLaplace, Laplace

pytestmark = pytest.mark.filterwarnings("ignore:The best score is at the edge")

ALPHAS, SCALES = [3.0, 0.3, 0.03], [0.1, 0.5, 2.0]
PRIORS = [
    "gaussian",
    "laplace",
    GaussianLaplace(0.7),
    Cauchy(),
    Laplace(lower=0),
    Gaussian(0.5, upper=1),
    Laplace(mean=0.2, autoscale=True),
    {0: Flat(), 1: Gaussian(1, 0.3), "*": "laplace"},
    {0: Flat(), "*": Gaussian(0.3, autoscale=True)},
    {range(3): Gaussian(scale="evidence")},
]


def labelled(n=120, p=8):
    X, y = linear_data(n, p, noise=4)
    return X, np.where(y > np.median(y), "yes", "no")


def weights_for(y):
    return np.random.default_rng(2).integers(0, 4, len(y)).astype(float)


def refitted_scores(model, name, grid, X, y, cv, scoring, weights=None):
    """The scores of separate fits, by fold."""
    weights, scorer = np.ones(len(y)) if weights is None else weights, get_scorer(scoring)
    return [
        [
            scorer(
                model.set_params(**{name: value}).fit(X[train], y[train], weights[train]),
                *(X[test], y[test]),
                sample_weight=weights[test],
            )
            for value in grid
        ]
        for train, test in cv.split(X, y)
    ]


@parametrize_with_checks(
    [
        MAPLinearRegressionCV(alphas=5),
        MAPLinearRegressionCV("laplace", alphas=5),
        MAPLogisticRegressionCV(prior_scales=[0.5, 2]),
        RidgeCV(),
        LassoCV(alphas=5, cv=3),
        ElasticNetCV(alphas=3, cv=3),
    ]
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("prior", PRIORS)
def test_linear_folds_equal_separate_fits(prior):
    (X, y), cv = linear_data(), KFold(3)
    weights, plain = weights_for(y), MAPLinearRegression(prior, weight_type="frequency")
    model = MAPLinearRegressionCV(prior, alphas=ALPHAS, cv=cv, weight_type="frequency").fit(
        X, y, weights
    )
    scores = refitted_scores(plain, "alpha", ALPHAS, X, y, cv, "neg_mean_squared_error", weights)
    assert_allclose(model.cv_scores_, scores, rtol=1e-5)
    plain.set_params(alpha=ALPHAS[np.mean(scores, axis=0).argmax()]).fit(X, y, weights)
    assert_allclose(model.coef_path_[model.best_index_], plain.coef_, atol=1e-5)
    for name in "coef_", "alpha_", "prior_scale_", "noise_scale_", "log_posterior_":
        assert_allclose(getattr(model, name), getattr(plain, name), atol=1e-5)
    assert_allclose(model.summary().upper, plain.summary().upper, atol=1e-4)


@pytest.mark.parametrize("prior", PRIORS)
def test_logistic_folds_equal_separate_fits(prior):
    (X, y), cv = labelled(), KFold(3)
    weights, plain = weights_for(y), MAPLogisticRegression(prior)
    model = MAPLogisticRegressionCV(prior, prior_scales=SCALES, cv=cv).fit(X, y, weights)
    scores = refitted_scores(plain, "prior_scale", SCALES, X, y, cv, "neg_log_loss", weights)
    assert_allclose(model.cv_scores_, scores, rtol=1e-4)
    plain.set_params(prior_scale=model.prior_scale_).fit(X, y, weights)
    assert_allclose(model.coef_, plain.coef_, atol=1e-4)


@pytest.mark.parametrize("prior", PRIORS)
def test_automatic_grids_reach_from_the_prior_to_the_data(prior):
    X, y = labelled()
    y = y == "yes"
    linear = MAPLinearRegressionCV(prior, alphas=2).fit(X, y)
    beyond = MAPLinearRegressionCV(prior, alphas=linear.alphas_ * [100, 0.01]).fit(X, y)
    assert_allclose(linear.coef_path_, beyond.coef_path_, atol=0.02)
    logistic = MAPLogisticRegressionCV(prior, prior_scales=2).fit(X, y)
    beyond = MAPLogisticRegressionCV(prior, prior_scales=logistic.prior_scales_ * [0.1, 10])
    assert_allclose(logistic.coef_path_, beyond.fit(X, y).coef_path_, atol=0.02)


@pytest.mark.parametrize("prior", ["gaussian", "laplace", GaussianLaplace(autoscale=True)])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csc_array])
def test_folds_by_subtraction(prior, layout):
    (X, y), cv = linear_data(6000, 80, noise=30), KFold(3)
    X[:, 0] += 1e6
    X[1:, 1] = 0  # constant without the first fold
    weights, grid = weights_for(y) + 1, [1.0, 0.1]
    model = MAPLinearRegressionCV(prior, alphas=grid, cv=cv).fit(layout(X), y, weights)
    plain, scoring = MAPLinearRegression(prior), "neg_mean_squared_error"
    scores = refitted_scores(plain, "alpha", grid, X, y, cv, scoring, weights)
    assert_allclose(model.cv_scores_, scores, rtol=1e-8)


@pytest.mark.parametrize("shape", [(40, 8), (25, 25), (20, 60), (12, 1100)])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("intercept", [True, False])
def test_ridge_leaves_one_out_exactly(shape, layout, intercept):
    X, y = linear_data(*shape)
    prior, weights, grid = {0: Flat(), "*": Gaussian(0.2)}, weights_for(y), [30, 1e-2]
    model = MAPLinearRegressionCV(prior, alphas=grid, fit_intercept=intercept)
    model.fit(layout(X), y, weights)
    for alpha, score in zip(grid, model.cv_scores_[0], strict=True):
        plain = MAPLinearRegression(prior, alpha=alpha, fit_intercept=intercept)
        plain.set_params(store_posterior=False)
        held = cross_val_predict(plain, X, y, cv=LeaveOneOut(), params={"sample_weight": weights})
        assert_allclose(-score, np.average((y - held) ** 2, weights=weights), rtol=1e-6)
    assert model.cv_method_ == "leave-one-out"


@pytest.mark.parametrize("prior", ["laplace", GaussianLaplace(), Gaussian(lower=0)])
def test_one_step_is_near_refitting_for_linear_models(prior):
    X, y = linear_data(80)
    model = MAPLinearRegressionCV(prior, alphas=[0.5, 0.01]).fit(X, y)
    exact = MAPLinearRegressionCV(prior, alphas=[0.5, 0.01], cv=LeaveOneOut()).fit(X, y)
    assert model.cv_method_ == "approximate leave-one-out"
    assert_allclose(model.cv_scores_[0], exact.cv_scores_.mean(axis=0), rtol=0.02)


@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_one_step_is_near_refitting_for_logistic_models(prior, n_classes):
    X, y = linear_data(100, 4, noise=3)
    y = np.argsort(np.argsort(y)) * n_classes // 100
    model = MAPLogisticRegressionCV(prior, prior_scales=[0.3, 3]).fit(X, y)
    exact = MAPLogisticRegressionCV(prior, prior_scales=[0.3, 3], cv=LeaveOneOut()).fit(X, y)
    assert model.cv_method_ == "approximate leave-one-out"
    assert_allclose(model.cv_scores_[0], exact.cv_scores_.mean(axis=0), rtol=0.02)


def test_five_folds_take_over_where_one_step_breaks_down():
    X, y = linear_data(30, 24, noise=0.1)
    model = MAPLinearRegressionCV("laplace").fit(X, y)
    assert (model.cv_method_, model.cv_scores_.shape) == ("five folds", (5, 100))
    assert_array_equal(model.cv_scores_, model.fit(X, y).cv_scores_)


def test_a_scorer_sees_all_the_rows_left_out():
    X, y = labelled(60)
    model = MAPLogisticRegressionCV(prior_scales=[0.3], scoring="roc_auc", rule="1se").fit(X, y)
    plain = MAPLogisticRegression(prior_scale=0.3)
    held = cross_val_predict(plain, X, y, cv=LeaveOneOut(), method="decision_function")
    assert_allclose(model.best_score_, roc_auc_score(y, held), atol=0.005)
    assert 0 < model.cv_std_errors_[0] < 0.2


@pytest.mark.parametrize("cv", [4, TimeSeriesSplit(3), PredefinedSplit(np.arange(120) // 90 - 1)])
def test_splitters_and_scorers_as_in_a_grid_search(cv):
    X, y = labelled()
    model = MAPLogisticRegressionCV(prior_scales=SCALES, cv=cv, scoring="accuracy", n_jobs=2)
    search = GridSearchCV(MAPLogisticRegression(), {"prior_scale": SCALES}, cv=cv).fit(X, y)
    assert_allclose(model.fit(X, y).cv_scores_.mean(axis=0), search.cv_results_["mean_test_score"])
    assert model.prior_scale_ == search.best_params_["prior_scale"]


def test_groups_and_weights_are_routed():
    X, y = linear_data()
    groups, weights = np.arange(60) % 7, weights_for(y)
    splits = list(GroupKFold(3).split(X, y, groups))
    expected = MAPLinearRegressionCV(alphas=3, cv=splits).fit(X, y, weights).cv_scores_
    model = MAPLinearRegressionCV(alphas=3, cv=GroupKFold(3))
    assert_allclose(model.fit(X, y, weights, groups=groups).cv_scores_, expected)
    with sklearn.config_context(enable_metadata_routing=True):
        assert_allclose(model.fit(X, y, weights, groups=groups).cv_scores_, expected)
        scorer = get_scorer("neg_mean_squared_error").set_score_request(sample_weight=True)
        model.set_params(scoring=scorer).fit(X, y, weights, groups=groups)
        assert_allclose(model.cv_scores_, expected)
    with pytest.raises(ValueError, match="ignore groups"):
        MAPLinearRegressionCV().fit(X, y, groups=groups)


def test_the_one_standard_error_rule():
    X, y = linear_data(noise=3)
    model = MAPLinearRegressionCV("laplace", cv=5, rule="1se").fit(X, y)
    means, errors = model.cv_scores_.mean(axis=0), model.cv_scores_.std(axis=0, ddof=1) / 5**0.5
    assert model.alpha_ == model.alphas_[means >= means.max() - errors[means.argmax()]].max()
    assert model.best_index_ < means.argmax()


@pytest.mark.parametrize(("alphas", "end"), [([1e3, 1e4], "weakest"), ([1e-3, 1e-4], "strongest")])
def test_a_winner_at_the_edge_warns(alphas, end):
    with pytest.warns(UserWarning, match=f"edge of the grid, under its {end}"):
        MAPLinearRegressionCV(alphas=alphas).fit(*linear_data(noise=3))


def test_a_fold_without_a_class_is_left_out():
    X, y = load_iris(return_X_y=True)
    with pytest.warns(UserWarning, match="1 of 2 folds"):
        model = MAPLogisticRegressionCV(
            prior_scales=3, cv=PredefinedSplit(np.where(y == 0, 0, np.arange(150) % 3 - 1))
        ).fit(X, y)
    assert np.isnan(model.cv_scores_[0]).all()
    with pytest.raises(ValueError, match="every class"):
        MAPLogisticRegressionCV(cv=KFold(3)).fit(X, y)


@pytest.mark.parametrize(
    "params",
    [
        {"alphas": []},
        {"alphas": [-1]},
        {"alphas": 0},
        {"alphas": 0.5},
        {"rule": "se"},
        {"scoring": ["r2"]},
        {"prior": "flat"},
    ],
)
def test_bad_parameters_are_named(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        MAPLinearRegressionCV(**params).fit(*linear_data())


def test_a_fitted_model_keeps_nothing_of_the_rows():
    model = MAPLinearRegressionCV().fit(*linear_data(20_000))
    assert len(pickle.dumps(model)) < 20_000


def awkward_columns():
    rng = np.random.default_rng(0)
    dummies = np.eye(6)[rng.integers(0, 6, 40)]
    X = np.c_[dummies, dummies[:, :2], np.ones(40), rng.integers(0, 2, (40, 50))]
    return X, X[:, :12].sum(axis=1) + rng.integers(0, 3, 40)


@pytest.mark.parametrize("data", [awkward_columns(), linear_data(40, 1300)])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("positive", [False, True])
def test_every_point_of_a_lasso_path_is_optimal(data, layout, positive):
    X, y = data
    model = MAPLinearRegressionCV("laplace", alphas=30, cv=2, positive=positive).fit(layout(X), y)
    coefs, alphas = model.coef_path_, model.alphas_[:, None]
    pulls = (y - coefs @ X.T - model.intercept_path_[:, None]) @ X / len(y) / alphas
    assert (pulls if positive else abs(pulls)).max() < 1 + 1e-6
    assert_allclose(pulls[coefs != 0], np.sign(coefs[coefs != 0]), atol=1e-6)
    assert not coefs[0].any()
    assert coefs[1].any()


@pytest.mark.parametrize(
    ("kind", "params", "n_targets"),
    [
        (RidgeCV, {"store_cv_results": True}, 1),
        (RidgeCV, {"store_cv_results": True, "alpha_per_target": True}, 2),
        (RidgeCV, {"store_cv_results": True, "scoring": "neg_mean_absolute_error"}, 2),
        (RidgeCV, {"scoring": "r2", "alpha_per_target": True, "fit_intercept": False}, 2),
        (RidgeCV, {"cv": 3, "alphas": [5, 0, 50]}, 2),
        (LassoCV, {"alphas": 20}, 1),
        (LassoCV, {"alphas": 10, "positive": True, "fit_intercept": False, "eps": 0.1}, 1),
        (ElasticNetCV, {"alphas": 10, "l1_ratio": [0.2, 1], "cv": 3}, 1),
        (ElasticNetCV, {"alphas": [0.1, 1], "l1_ratio": [0.05, 0.5]}, 1),
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_drop_ins_give_scikit_learns_results(kind, params, n_targets, weighted):
    X, y = linear_data(noise=3)
    y = y if n_targets == 1 else np.c_[y, X[:, 0] + 0.1 * np.sin(y)]
    weights = weights_for(y) + 1 if weighted else None
    if weighted and "cv" in params and kind is RidgeCV and sklearn.__version__.startswith("1.6."):
        weights = None  # its grid search did not yet weigh the scores
    tight = {} if kind is RidgeCV else {"tol": 1e-12, "max_iter": 100_000}
    if isinstance(params.get("alphas"), int) and sklearn.__version__.startswith("1.6."):
        tight |= {"alphas": None, "n_alphas": params["alphas"]}
    expected = getattr(theirs, kind.__name__)(**params | tight).fit(X, y, weights)
    model = kind(**params).fit(X, y, weights)
    for name, value in vars(expected).items():
        if name.endswith("_") and name != "n_iter_":
            assert np.shape(getattr(model, name)) == np.shape(value), name
            assert_allclose(getattr(model, name), value, rtol=1e-6, atol=1e-8, err_msg=name)
