"""One formula with every kind of term, through each estimator, input and use."""

import pickle

import numpy as np
import pytest
from formulas.trial import pd, trial
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score

import mapreg
from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPRegression, MLELinearRegression
from mapreg.priors import Cauchy, Gaussian, GroupLaplace

pytestmark = pytest.mark.filterwarnings("error")

TERMS = "arm * week + dose:arm + s(age, k=6) + (week | patient)"
MODELS = {
    "linear": MLELinearRegression(formula=f"y ~ {TERMS} + offset(log(time))"),
    "lasso": MAPLinearRegression("laplace", alpha=0.01, formula=f"y ~ {TERMS}"),
    "evidence": MAPLinearRegression(prior_scale="evidence", formula=f"y ~ {TERMS}"),
    "gradient": MAPLinearRegression(solver="gradient", formula=f"y ~ {TERMS}"),
    "binary": MAPLogisticRegression(Cauchy(), formula=f"cured ~ {TERMS}"),
    "classes": MAPLogisticRegression(formula=f"grade ~ {TERMS}"),
    "counts": MAPRegression("poisson", GroupLaplace(), formula=f"visits ~ {TERMS}"),
    "shape": MAPRegression("negative_binomial", "flat", formula=f"visits ~ {TERMS}"),
    "costs": MAPRegression("gamma", Gaussian(lower=0), formula=f"cost ~ {TERMS} + (1 | clinic)"),
    "heavy": MAPRegression("student_t", formula=f"y ~ {TERMS}"),
}


def table_of(model):
    summary = model.summary()
    return np.array([summary.estimate, summary.std_error])


@pytest.mark.parametrize("name", MODELS)
def test_whole_weights_are_copies_and_a_saved_model_is_the_same(name):
    table = trial()
    weights = np.arange(len(table)) % 3
    weights[[table["age"].argmin(), table["age"].argmax()]] = 0
    model = clone(MODELS[name])
    model.set_params(**{"weight_type": "frequency"} if hasattr(model, "weight_type") else {})
    copies = table_of(clone(model).fit(table.loc[table.index.repeat(weights)]))
    saved = pickle.dumps(model.fit(table, sample_weight=weights))
    assert b"mapreg._" not in saved
    opened = pickle.loads(saved)
    assert_allclose(table_of(opened), copies, atol=2e-3)
    new = table[:5].assign(patient=[0, 1, 2, 98, 99], age=5.0)
    assert_allclose(*(mapreg.predict_interval(each, new, kind="mean") for each in (opened, model)))


@pytest.mark.parametrize("name", ["linear", "binary"])
@pytest.mark.parametrize("library", ["polars", "pyarrow", "dask.dataframe"])
def test_every_kind_of_frame_gives_the_same_fit(name, library):
    module, table = pytest.importorskip(library), trial(12, 15)
    if library == "dask.dataframe":
        frame = module.from_pandas(table.sort_values("arm").reset_index(drop=True), npartitions=2)
    else:
        frame = (module.DataFrame if library == "polars" else module.table)(table.to_dict("list"))
    model, peer = clone(MODELS[name]).fit(frame), clone(MODELS[name]).fit(table)
    assert list(model.coef_names_) == list(peer.coef_names_)
    assert_allclose(table_of(model), table_of(peer), atol=1e-3)
    assert model.score(frame) == pytest.approx(peer.score(table), abs=1e-4)
    assert_allclose(
        np.sort(np.asarray(model.predict(frame))), np.sort(peer.predict(table)), atol=1e-3
    )


@pytest.mark.parametrize("lazy", [False, True])
def test_an_array_gives_the_fit_of_a_frame(lazy):
    table = trial()
    X = table[["week", "patient", "age"]].to_numpy()
    X = pytest.importorskip("dask.array").from_array(X, (100, 2)) if lazy else X
    model = MLELinearRegression(formula="log(x2) * x0 + (x0 | x1)").fit(X, table["y"].to_numpy())
    peer = MLELinearRegression(formula="y ~ log(age) * week + (week | patient)").fit(table)
    assert_allclose(model.predict(X), peer.predict(table), atol=1e-6)
    with pytest.raises(ValueError, match="expecting 3"):
        model.predict(X[:, :2])


def test_a_linear_stream_is_the_fit_of_all_its_rows():
    table = trial()
    ends = table.index.isin([table["age"].argmin(), table["age"].argmax()])
    is_first = ends | ((table["patient"] < 10) & (table["dose"] != "H"))
    model = clone(MODELS["linear"]).partial_fit(table[is_first])
    model = pickle.loads(pickle.dumps(model)).partial_fit(table[~is_first])
    batch = clone(model).fit(table)  # whose smooth is centred on other rows
    assert_allclose(table_of(model)[:, 1:], table_of(batch)[:, 1:], atol=1e-5)
    assert_allclose(*(mapreg.predict_interval(each, table) for each in (model, batch)), atol=1e-5)
    with pytest.raises(ValueError, match="formula has changed"):
        model.set_params(formula="y ~ week").partial_fit(table)


@pytest.mark.filterwarnings("ignore:The groups of")
def test_a_stream_of_counts_ends_near_the_fit():
    table = trial(15, 150)
    model = MAPRegression("poisson", formula="visits ~ week + s(age, k=6) + (week | patient)")
    for start in range(0, len(table), 750):
        model.partial_fit(table[start : start + 750])
    batch = clone(model).fit(table)
    assert_allclose(
        model.random_covariance_["patient"], batch.random_covariance_["patient"], atol=0.03
    )
    lower, upper = mapreg.predict_interval(batch, table, level=0.68, kind="mean")
    assert ((lower < model.predict(table)) & (model.predict(table) < upper)).all()


def test_a_stream_tells_of_rows_that_its_first_did_not_foresee():
    table = trial()
    model = MLELinearRegression(formula="y ~ s(age, k=5)").partial_fit(table.query("age < 2"))
    with pytest.warns(UserWarning, match=r"knots of s\(age\) from 1"):
        model.partial_fit(table.query("age >= 2"))
    model = MLELinearRegression(formula="y ~ (dose | patient)").partial_fit(
        table.query("dose != 'M'")
    )
    with pytest.raises(ValueError, match="lacked 'M'"):
        model.partial_fit(table)


@pytest.mark.parametrize("scoring", [None, "neg_mean_poisson_deviance"])
def test_folds_of_new_patients_score_as_refitted_models_do(scoring):
    table, formula = trial(15, 12), "visits ~ arm * week + (week | patient)"
    splits = list(GroupKFold(3).split(table, groups=table["patient"]))
    model = mapreg.MAPRegressionCV("poisson", prior_scales=[0.3], cv=splits, scoring=scoring)
    model.set_params(formula=formula).fit(table)
    peer = MAPRegression("poisson", prior_scale=0.3, formula=formula)
    expected = cross_val_score(
        peer, table, table["visits"], cv=splits, scoring="neg_mean_poisson_deviance"
    )
    assert_allclose(model.cv_scores_[:, 0], expected, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:The best score is at the edge")
@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
@pytest.mark.parametrize("cv", [None, KFold(3)])
def test_a_cv_class_ends_with_the_fit_at_its_choice(prior, cv):
    table, formula = trial(12, 10), f"y ~ {TERMS}"
    model = mapreg.MAPLinearRegressionCV(prior, alphas=4, cv=cv, formula=formula).fit(table)
    peer = MAPLinearRegression(prior, alpha=model.alpha_, formula=formula).fit(table)
    assert_allclose(model.predict(table), peer.predict(table), atol=1e-4)


def test_a_search_needs_no_y():
    table = trial(12, 10)
    model = MAPLinearRegression(formula="y ~ arm * week + (1 | patient)")
    grid = {"prior_scale": mapreg.prior_scale_grid(model, table, n=3)}
    scores = [GridSearchCV(model, grid, cv=2).fit(table, y).best_score_ for y in (None, table["y"])]
    assert scores[0] == scores[1]


@pytest.mark.parametrize("name", ["linear", "shape"])
def test_profiles_and_plots_work(name):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    from mapreg import plot

    table = trial(12, 15)
    model = clone(MODELS[name]).fit(table)
    rows = {"week": {"week": 1}}
    plain, profile = (model.summary(table, contrasts=rows, method=m) for m in ("auto", "profile"))
    assert profile.lower == pytest.approx(plain.lower, abs=0.5 * plain.std_error[0])
    shown = [text.get_text() for text in plot.coefficients(model).get_yticklabels()]
    assert "arm[B]:week" in shown
    assert not any("|" in text or "(" in text for text in shown)
    plot.residuals(model, table)
    pyplot.close("all")


@pytest.mark.parametrize("as_array", [False, True])
def test_an_export_predicts_the_same_or_names_the_term(as_array):
    table = trial()
    terms = "week + log(time) + s(age, k=6) + offset(week) + exp(cost) + (1 | patient)"
    X = table[["week", "cost", "time", "age", "patient"]].astype({"cost": np.int8})
    new = X.assign(age=3 * X["age"] - 4)
    if as_array:
        X, new = X.to_numpy(), new.to_numpy()
        for j, name in enumerate(["week", "cost", "time", "age", "patient"]):
            terms = terms.replace(name, f"x{j}")
    model = MAPRegression("poisson", formula=terms).fit(X, table["visits"])
    assert_allclose(mapreg.to_sklearn(model).predict(new), model.predict(new), rtol=1e-9)
    for term in "arm:week", "I(week**2)", "0 + week|patient":
        model = MAPLinearRegression(formula=f"y ~ ({term})").fit(table)
        with pytest.raises(ValueError, match="The term") as caught:
            mapreg.to_sklearn(model)
        assert term.removeprefix("0 + ") in str(caught.value)


def test_several_targets_each_learn_their_covariance():
    table, formula = trial(), "week + (week | patient)"
    Y = pd.DataFrame({"a": table["y"], "b": np.log(table["cost"])})
    model = MLELinearRegression(formula=formula).fit(table, Y)
    alone = MLELinearRegression(formula=formula).fit(table, Y["b"])
    new = table[:3].assign(patient=-1)
    assert_allclose(
        model.random_covariance_["patient"][1], alone.random_covariance_["patient"], 1e-5
    )
    assert_allclose(model.predict(new, True)[1][:, 1], alone.predict(new, True)[1], rtol=1e-5)
