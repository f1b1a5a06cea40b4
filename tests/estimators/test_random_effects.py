"""What a user sees of a mixed model's predictions, attributes and warnings."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from sklearn.metrics import d2_tweedie_score, get_scorer, mean_poisson_deviance
from sklearn.model_selection import GroupKFold

from mapreg import (
    MAPLinearRegression,
    MAPLogisticRegressionCV,
    MAPRegression,
    MAPRegressionCV,
    to_sklearn,
)
from mapreg.likelihoods import Gamma
from mapreg.priors import Gaussian

pd = pytest.importorskip("pandas")
from panels import DRAWS, PRIOR, mixed, panel  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SAVED = Path(__file__).parents[1] / "data" / "saved"
MEANS = dict.fromkeys(DRAWS, np.exp) | dict.fromkeys(["normal", "student_t"], np.positive)
MEANS |= dict.fromkeys(["binomial", "two classes"], special.expit)
MEANS["three classes"] = lambda scores: special.softmax(scores, axis=-1)


def prediction(model, X):
    if not hasattr(model, "predict_proba"):
        return model.predict(X)
    found = model.predict_proba(X)
    return found[:, 1] if found.shape[1] == 2 else found


def integral(mean, scores, scale):
    if scores.ndim == 1:
        return integrate.quad_vec(lambda z: mean(scores + scale * z) * stats.norm.pdf(z), -15, 15)[
            0
        ]
    z, weights = special.roots_hermitenorm(40)
    shifts = np.stack(np.meshgrid(z, z, z), axis=-1).reshape(-1, 3)
    weights = np.prod(np.meshgrid(weights, weights, weights), axis=0).ravel()
    return weights @ mean(scores[:, None] + scale * shifts) / weights.sum()


def fixed_scores(model, X):
    slope = np.atleast_2d(model.coef_)[:, 0]
    return np.squeeze(model.intercept_ + X[["x"]].to_numpy() * slope)


@pytest.mark.parametrize("kind", DRAWS)
def test_a_new_level_is_averaged_or_ignored_by_a_model_and_its_export(kind):
    X, y = panel(kind)
    model, new = mixed(kind).fit(X, y), X[:5].assign(g="stranger")
    scale, scores = model.prior_["g"].scale, fixed_scores(model, new)
    assert_allclose(model.random_covariance_["g"], [[scale**2]])
    expected = integral(MEANS[kind], scores, scale)
    found = prediction(pickle.loads(pickle.dumps(model)), pd.concat([new, X[:5]]))
    assert_allclose(found, np.concatenate([expected, prediction(model, X[:5])]), rtol=1e-4)
    if kind.endswith("classes"):
        odds, chances = model.decision_function(new), model.predict_proba(new)
        assert_allclose(MEANS[kind](odds), expected, rtol=1e-4)
        assert_allclose(model.predict_log_proba(new), np.log(chances))
        assert_allclose(model.predict(new), chances.argmax(axis=1))
    if kind == "binomial" or kind.endswith("classes"):
        with pytest.raises(ValueError, match="stranger"):
            to_sklearn(model).predict(new)
    else:
        with pytest.warns(UserWarning, match="unknown categories"):
            assert_allclose(to_sklearn(model).predict(new), expected)
    assert_allclose(prediction(to_sklearn(model), X), prediction(model, X))
    model.set_params(handle_unknown="ignore")
    for each in model, to_sklearn(model):
        assert_allclose(prediction(each, new), MEANS[kind](scores))


def test_only_the_new_columns_of_a_row_are_averaged():
    X, y = panel("poisson")
    X["h"] = np.where(y > 1, "a", np.resize(list("abcde"), len(y)))
    model = mixed("poisson", PRIOR | {"h": Gaussian(scale="evidence")}).fit(X, y)
    new = X[:4].assign(g=["g0", "new", "g0", "new"], h=["a", "a", "new", "new"])
    g, h = (model.random_covariance_[name].item() for name in "gh")
    averaged = model.predict(new)
    plain = model.set_params(handle_unknown="ignore").predict(new)
    assert_allclose(averaged, plain * np.exp(np.array([0, g, h, g + h]) / 2))


@pytest.mark.parametrize("kind", ["poisson", "own"])
def test_the_score_is_that_of_the_averaged_means_on_dask_too(kind):
    X, y = panel(kind)
    model, new = mixed(kind).fit(X, y), X.assign(g=X["g"].where(X["x"] > 0, "stranger"))
    expected = d2_tweedie_score(y, model.predict(new), power=1)
    assert model.score(new, y) == pytest.approx(expected)
    lazy = pytest.importorskip("dask.dataframe").from_pandas(new, 3)
    assert model.score(lazy, y) == pytest.approx(expected)
    assert_allclose(model.predict(lazy).compute(), model.predict(new))


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize(
    ("kind", "scoring"),
    [
        ("poisson", None),
        ("poisson", "neg_mean_absolute_error"),
        ("two classes", None),
        ("two classes", "neg_brier_score"),
        ("three classes", None),
    ],
)
def test_folds_score_new_levels_as_a_refitted_model_does(kind, scoring, as_array):
    X, y = panel(kind, 12)
    splits = list(GroupKFold(2).split(X, y, X["g"]))
    X = X.to_numpy() if as_array else X
    options = {"prior": {1: Gaussian(scale="evidence")}, "categorical_features": [1]}
    search = MAPRegressionCV(kind) if kind == "poisson" else MAPLogisticRegressionCV()
    search.set_params(prior_scales=[0.1, 2], cv=splits, scoring=scoring, **options)
    with pytest.warns(UserWarning, match="edge of the grid"):
        search.fit(X, y)
    for (train, test), scores in zip(splits, search.cv_scores_, strict=True):
        for scale, found in zip(search.prior_scales_, scores, strict=True):
            model = mixed(kind, prior_scale=scale, **options).fit(X.take(train, 0), y[train])
            if kind == "poisson" and scoring is None:
                expected = -mean_poisson_deviance(y[test], model.predict(X.take(test, 0)))
            else:
                expected = get_scorer(scoring or "neg_log_loss")(model, X.take(test, 0), y[test])
            assert found == pytest.approx(expected, rel=1e-4)
    assert search.random_covariance_["x1" if as_array else "g"].shape == (1, 1)


def test_a_level_of_one_row_is_held_out_by_folds_which_can_average_over_it():
    X, y = panel("poisson")
    search = MAPRegressionCV("poisson", {"g": Gaussian(scale="evidence")}, prior_scales=[1.0])
    assert search.fit(X, y).cv_method_ == "approximate leave-one-out"
    X.loc[0, "g"] = "alone"
    assert search.fit(X, y).cv_method_ == "five folds"


def test_random_covariance_without_a_posterior_a_random_effect_or_a_single_target():
    X, y = panel("normal")
    expected = mixed("normal").fit(X, y).random_covariance_["g"]
    model = mixed("normal", store_posterior=False).fit(X, np.c_[y, 2 * y])
    assert_allclose(model.random_covariance_["g"], [expected, 4 * expected], rtol=1e-4)
    assert model.set_params(prior="gaussian", prior_scale="evidence").fit(X, y)
    assert model.random_covariance_ == {}
    assert not hasattr(MAPLinearRegression(), "random_covariance_")


def test_an_autoscaled_random_effect_is_reported_in_the_units_of_its_levels():
    X, y = panel("normal")
    model = mixed("normal", PRIOR | {"g": Gaussian(scale="evidence", autoscale=True)}).fit(X, y)
    plain, new = mixed("normal").fit(X, y), X[:2].assign(g="stranger")
    assert_allclose(model.random_covariance_["g"], plain.random_covariance_["g"], rtol=1e-4)
    assert_allclose(model.predict(new, True), plain.predict(new, True), rtol=1e-4)


def test_saved_models_know_their_random_effects():
    model, X, *_ = pickle.loads((SAVED / "format-3" / "mixed.pickle").read_bytes())
    scale = model.prior_[0].scale
    expected = integral(special.expit, model.intercept_ + model.coef_[0, -1] * X[:, 1], scale)
    for each in model, pickle.loads(pickle.dumps(model)):
        assert_allclose(each.random_covariance_["x0"], [[scale**2]])
        assert_allclose(prediction(each, X * [0, 1] + [99, 0]), expected, rtol=1e-5)
        assert "x0[" not in str(each.summary())
    oldest = pickle.loads((SAVED / "format-1" / "linear_evidence.pickle").read_bytes())[0]
    assert oldest.random_covariance_ == {}


def warnings_of(call, *arguments, about="grouping column", **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        call(*arguments, **options)
    return [str(each.message) for each in caught if about in str(each.message)]


@pytest.mark.parametrize("kind", DRAWS)
def test_a_grouping_column_of_one_level_is_named(kind):
    (message,) = warnings_of(mixed(kind).fit, *panel(kind, 1, 60))
    assert "'g' has only one level" in message


@pytest.mark.parametrize("kind", DRAWS)
def test_a_level_for_every_row_is_named_unless_the_model_is_sound(kind):
    found = warnings_of(mixed(kind).fit, *panel(kind, 40, 1), about="'g'")
    assert len(found) == (kind not in ("poisson", "own"))
    assert all("a level for every row" in message for message in found)


def test_a_level_for_every_row_beside_trials_or_a_given_dispersion():
    X, y = panel("gamma", 40, 1)
    shares = np.random.default_rng(0).binomial(9, y / (1 + y)) / 9
    mixed("binomial").fit(X, shares, sample_weight=np.full(40, 9))
    MAPRegression(Gamma(dispersion=0.5), PRIOR).fit(X, y)
    mixed("normal", noise_scale=0.5).fit(X, np.log(y))


def test_a_level_for_every_row_on_dask_and_under_cross_validation():
    X, y = panel("two classes", 40, 1)
    search = MAPLogisticRegressionCV({"g": Gaussian(scale="evidence")}, prior_scales=[1.0], cv=2)
    assert len(warnings_of(search.fit, X, y)) == 1
    lazy = pytest.importorskip("dask.dataframe").from_pandas(X, 3)
    assert len(warnings_of(mixed("two classes").fit, lazy, y)) == 1


@pytest.mark.parametrize("kind", DRAWS)
def test_a_stream_warns_once_of_small_groups_and_not_of_large_ones(kind):
    options = {"classes": range(2 + (kind == "three classes"))} if "classes" in kind else {}
    about = "small enough to bias"
    assert not warnings_of(mixed(kind).partial_fit, *panel(kind, 6, 200), about=about, **options)
    X, y = panel(kind, 80, 3)
    model = mixed(kind)
    found = warnings_of(model.partial_fit, X, y, about=about, **options)
    assert len(found) == (kind != "normal")
    assert all("'g'" in message and "use fit" in message for message in found)
    assert not warnings_of(pickle.loads(pickle.dumps(model)).partial_fit, X[:9], y[:9], about=about)
    new = X[:3].assign(g="stranger")
    expected = integral(MEANS[kind], fixed_scores(model, new), model.prior_["g"].scale)
    assert_allclose(prediction(model, new), expected, rtol=1e-4)
