"""Marginal effects and means, against differences of `predict` and a numerical delta method."""

import pickle
from copy import copy

import numpy as np
import pytest
from formulas.trial import pd, trial
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    KBinsDiscretizer,
    OneHotEncoder,
    PolynomialFeatures,
    QuantileTransformer,
    StandardScaler,
)

from mapreg import (
    MAPLinearRegression,
    MAPLogisticRegression,
    MAPRegression,
    MLELinearRegression,
    marginal_effects,
    marginal_means,
)
from mapreg.priors import Fixed, Flat, Gaussian, Laplace

TERMS = "dose * week + s(age, k=5) + log(time):arm"
INPUTS = ["week", "age", "time", "dose", "arm"]


def encoder(*others):
    return make_column_transformer(
        (OneHotEncoder(), ["dose", "arm"]), *others, remainder="passthrough"
    )


MODELS = {
    "linear": (MLELinearRegression(formula=TERMS), "y"),
    "plain": (MAPRegression("gamma", fit_intercept=False), "cost"),
    "binary": (MAPLogisticRegression(formula=TERMS), "cured"),
    "classes": (MAPLogisticRegression(formula=TERMS), "grade"),
    "counts": (MAPRegression("negative_binomial", formula=f"{TERMS} + offset(time)"), "visits"),
    "pipeline": (
        make_pipeline(encoder((PolynomialFeatures(), ["week", "age"])), MAPLogisticRegression()),
        "grade",
    ),
}


def average(model, X, weights=None):
    means = model.predict_proba(X) if is_classifier(model) else model.predict(X)[:, None]
    return np.average(means[:, int(means.shape[1] == 2) :], axis=0, weights=weights)


def by_delta_method(model, function):
    """A function of the model, and its errors from moving each coefficient in turn."""
    final = model[-1] if hasattr(model, "steps") else model
    coef, intercept, first = final.coef_, final.intercept_, int(final.fit_intercept)
    slopes = []
    for step in 1e-4 * np.eye(len(final.posterior_.names)):
        table, values = step.reshape(len(np.atleast_2d(coef)), -1), []
        for sign in 1, -1:
            final.coef_ = coef + sign * table[:, first:].reshape(coef.shape)
            final.intercept_ = intercept + sign * first * table[:, 0].reshape(np.shape(intercept))
            values.append(function(model))
        slopes.append((values[0] - values[1]) / 2e-4)
    final.coef_, final.intercept_ = coef, intercept
    slopes = np.transpose(slopes)
    return function(model), np.sqrt(np.diag(slopes @ final.posterior_.covariance @ slopes.T))


@pytest.mark.parametrize("name", MODELS)
def test_effects_and_means_are_those_of_predictions(name):
    table = trial(10, 12)
    X, weights = table[INPUTS], np.arange(120) % 4
    model = clone(MODELS[name][0]).fit(X, table[MODELS[name][1]])

    def quantities(model):
        def at(**values):
            return average(model, X.assign(**values), weights)

        slopes = [(at(**{c: X[c] + 1e-3}) - at(**{c: X[c] - 1e-3})) / 2e-3 for c in ("age", "time")]
        return np.r_[np.ravel([*slopes, at(arm="B") - at(arm="A")], "F"), at(week=1, dose="M")]

    effects = marginal_effects(model, X, ["age", "time", "arm"], sample_weight=weights)
    means = marginal_means(model, X, {"week": 1, "dose": "M"}, sample_weight=weights)
    found = [np.r_[effects.estimate, means.estimate], np.r_[effects.std_error, means.std_error]]
    assert_allclose(found, by_delta_method(model, quantities), rtol=1e-3, atol=1e-6)
    assert means.names[-1] == "w: " * (MODELS[name][1] == "grade") + "week[1]:dose[M]"
    assert str(pickle.loads(pickle.dumps(effects))) == str(effects)


@pytest.mark.parametrize("kind", ["polars", "pyarrow", "array", "sparse", "scaled", "wrapped"])
def test_every_kind_of_input_gives_the_same_effects(kind):
    table = trial(100, 200)  # more rows than are worked on at once
    X, y = table[["week", "age"]].assign(b=1.0 * (table["arm"] == "B")), table["cured"]
    X = X.assign(**{f"z{k}": np.roll(X["week"], k) for k in range(1, 60)})
    model = MAPLogisticRegression("flat")
    expected = marginal_effects(clone(model).fit(X, y), X, [0, 1, 2], by=2)
    if kind in ("polars", "pyarrow"):
        module = pytest.importorskip(kind)
        X = (module.DataFrame if kind == "polars" else module.table)(
            {c: X[c].to_numpy() for c in X}
        )
    elif kind in ("array", "sparse"):
        X = X.to_numpy() if kind == "array" else sparse.csc_array(X.to_numpy())
    else:
        model = make_pipeline(*[SimpleImputer()] * (kind == "wrapped"), StandardScaler(), model)
    found = marginal_effects(model.fit(X, y), X, [0, 1, 2], by=2)
    assert expected.names[:2] == ["week | b[0]", "week | b[1]"]
    assert_allclose(found.to_frame(), expected.to_frame(), rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_effects_follow_the_units_of_a_column_whatever_its_origin(scale):
    table = trial()
    model = MAPLogisticRegression("flat", formula="cured ~ log(cost) + week * arm")
    expected = marginal_effects(model.fit(table), table, ["cost", "week"]).to_frame()
    table = table.assign(cost=scale * table["cost"], week=scale * (table["week"] + 1e4))
    found = marginal_effects(model.fit(table), table, ["cost", "week"]).to_frame()
    assert_allclose(found * scale, expected, rtol=1e-4)


def test_under_a_lasso_a_linear_effect_is_its_coefficients_row():
    table = trial()
    X = table[["week", "age", "time"]]
    model = MAPLinearRegression({"time": Laplace(lower=0), "*": Laplace()}, alpha=0.05).fit(
        X, table["y"]
    )
    expected = model.summary().to_frame(full=True)[1:]
    assert_allclose(marginal_effects(model, X).to_frame(full=True), expected, rtol=1e-6)


def test_a_mixed_models_effect_is_for_all_groups_unless_it_is_by_group():
    table = trial()
    table["week"] = table.groupby("patient").cumcount() / 4  # balanced, and so exact
    table["arm"] = np.where(table["patient"] < 10, "A", "B")
    model = MLELinearRegression(formula="y ~ arm * week + (week | patient)").fit(table)
    slopes = {"A": {"week": 1}, "B": {"week": 1, "arm[B]:week": 1}}
    expected = model.summary(contrasts=slopes).to_frame(full=True)
    assert_allclose(marginal_effects(model, table, "week", by="arm").to_frame(True), expected, 0.01)
    model = MLELinearRegression(formula="y ~ week + (week | patient)").fit(table)
    assert marginal_effects(model, table).names == ["week"]
    one = model.summary(contrasts={"slope": {"week": 1, "week|patient[3]": 1}}).to_frame()
    by_patient = marginal_effects(model, table, by="patient").to_frame()
    assert_allclose(by_patient.loc[["week | patient[3]"]], one, rtol=1e-5)


def test_the_effect_for_new_patients_is_that_of_their_averaged_predictions():
    table = trial()
    model = MAPRegression("poisson", formula="visits ~ week + (week | patient)").fit(table)
    new = table[:20].assign(patient=-1)
    rises = [average(model, new.assign(week=new["week"] + step)) for step in (1e-4, -1e-4)]
    assert_allclose(marginal_effects(model, new).estimate, (rises[0] - rises[1]) / 2e-4, 1e-5)


@pytest.mark.filterwarnings("ignore:The interaction")
def test_an_empty_cell_adds_its_priors_doubt_or_is_refused():
    table = trial().query("arm == 'A' or dose != 'M'")
    model = MAPLinearRegression(Gaussian(0, 2), formula="y ~ arm * dose").fit(table)
    known = model.summary(contrasts={"sum": {"intercept": 1, "arm[B]": 1, "dose[M]": 1}})
    found = marginal_means(model, table, {"arm": "B", "dose": "M"})
    assert_allclose(found.std_error, np.hypot(known.std_error, 2))
    with pytest.raises(ValueError, match=r"\('B', 'M'\)"):
        marginal_effects(model.set_params(prior="flat").fit(table), table)


def test_a_pipelines_codes_are_levels_and_its_offsets_and_dropped_columns_get_no_row():
    table = trial()
    X = table[["week", "patient", "time", "cost", "age"]].assign(patient=table["patient"] % 3)
    X.loc[:50, "week"] = np.nan
    steps = make_column_transformer(
        (SimpleImputer(), ["week"]),
        ("passthrough", ["time"]),
        (OneHotEncoder(drop="first", sparse_output=False), ["patient"]),
        (KBinsDiscretizer(3, encode="onehot-dense", strategy="uniform"), ["age"]),
    )
    model = make_pipeline(steps, MAPLinearRegression({1: Fixed(), 0: Flat()})).fit(X, table["y"])
    found = marginal_effects(model, X)
    assert found.names == ["week", "patient[1]", "patient[2]"]
    assert_allclose(found.estimate, model[-1].coef_[[0, 2, 3]])
    assert "'age' has no slope" in found.notes[0]
    for column, message in ("age", "no slope"), ("cost", "does not use"):
        with pytest.raises(ValueError, match=message):
            marginal_effects(model, X, column)


def test_several_targets_each_have_their_effects():
    table = trial()
    X = table[["week", "age"]]
    model = MLELinearRegression().fit(X, table[["y", "cost"]])
    expected = model.summary().to_frame().drop(["y0: intercept", "y1: intercept"])
    pd.testing.assert_frame_equal(marginal_effects(model, X).to_frame(), expected)


def test_bad_input_is_named():
    table = trial()
    model = MAPLogisticRegression(formula="cured ~ arm + week").fit(table)
    without = copy(model).set_params(store_posterior=False).fit(table)
    for call, message in [
        (lambda: marginal_effects(model, table, "wek"), "Did you mean 'week'"),
        (lambda: marginal_effects(model, table, by="age"), "'age' has 360 different"),
        (lambda: marginal_effects(model, table, method="profile"), "method must be"),
        (lambda: marginal_effects(model, table[:50], method="sandwich"), "exactly the X"),
        (lambda: marginal_effects(without, table), "store_posterior"),
        (lambda: marginal_means(model, table, {"arm": ["C"]}), "no level 'C'"),
        (lambda: marginal_means(model, table, {"week": [np.nan]}), "finite numbers"),
        (lambda: marginal_means(model, table, "week"), "Say which"),
        (lambda: marginal_means(model, table, {"week": range(20_000)}), "limited to 10,000"),
        (lambda: marginal_means(model, table, []), "one column or more"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_plot_draws_the_means_with_a_legend_outside():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    from mapreg import plot

    table = trial().replace({"arm": {"A": "_a", "B": "$b$"}})
    model = MAPLogisticRegression(formula="grade ~ arm * week").fit(table)
    ax = plot.effects(model, table, "week", by="arm", level=0.8, ax=pyplot.subplots()[1])
    ax.figure.canvas.draw()
    texts = [text.get_text() for text in ax.get_legend().get_texts()]
    assert texts == [f"{grade}, {arm}" for grade in "uvw" for arm in ("$b$", "_a")]
    assert ax.get_legend().get_window_extent().x0 >= ax.get_window_extent().x1
    x, height = ax.lines[3].get_xydata()[7]
    assert height == pytest.approx(average(model, table.assign(arm="_a", week=x))[1])
    counts = table["arm"].value_counts()
    ticks = plot.effects(model, table, "arm").get_xticklabels()
    assert ticks[0].get_text() == f"$b$\nn = {counts['$b$']}"
    pyplot.close("all")


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_a_slope_at_zero_is_exact_or_refused(in_pipeline):
    table = trial()
    X = pd.DataFrame({"income": 1e5 * table["cost"] * (table["arm"] == "A")})

    def fitted(name):
        if not in_pipeline:
            return MLELinearRegression(formula=f"{name}(income)").fit(X, table["y"])
        return make_pipeline(FunctionTransformer(getattr(np, name)), MLELinearRegression()).fit(
            X, table["y"]
        )

    coef = np.polyfit(np.log1p(X["income"]), table["y"], 1)[0]
    assert_allclose(marginal_effects(fitted("log1p"), X).estimate, np.mean(coef / (1 + X)), 1e-4)
    with pytest.raises(ValueError, match="infinite slope"):
        marginal_effects(fitted("sqrt"), X)


def test_steps_that_work_in_place_or_jump_at_their_ends_are_seen_through():
    table = trial()
    X = table[["week", "age"]].to_numpy(copy=True)
    model = make_pipeline(StandardScaler(copy=False), PCA(), MLELinearRegression())
    found = marginal_effects(model.fit(X.copy(), table["y"]), X)
    assert_allclose(X, table[["week", "age"]])
    assert_allclose(found.estimate, MLELinearRegression().fit(X, table["y"]).coef_, 1e-6)
    normal = QuantileTransformer(n_quantiles=20, output_distribution="normal")
    model = make_pipeline(normal, MLELinearRegression()).fit(X, table["y"])
    assert marginal_effects(model, X, 0).estimate == pytest.approx(found.estimate[0], rel=0.5)


def test_a_pipeline_is_probed_for_steps_beside_a_slope_and_for_rare_uses():
    table = trial(100, 50)
    X = table[["week", "age"]].assign(rare=1.0 * table.index.isin([1, 3, 6]))
    steps = FunctionTransformer(lambda X: np.c_[X["age"], X["age"] > 2, X["rare"] * X["week"]])
    model = make_pipeline(steps, MLELinearRegression()).fit(X, table["y"])
    found = marginal_effects(model, X, by="rare")
    assert "'age' has no slope" in found.notes[0]
    assert_allclose(found.estimate[:2], [0, model[-1].coef_[2]])


def test_a_columns_kind_and_levels_are_those_of_the_fit():
    table = trial()
    X = table[["dose", "arm", "visits"]]
    for model in make_pipeline(encoder(), MAPLinearRegression()), MAPLinearRegression():
        expected = marginal_effects(model.fit(X, table["y"]), X).to_frame()
        found = marginal_effects(model, X.query("dose == 'M' and visits == 0")).to_frame()
        pd.testing.assert_frame_equal(found, expected, rtol=1e-3)
