"""Interactions, smooths and offsets, against designs that are built by hand."""

from itertools import product

import numpy as np
import pytest
from formulas.trial import pd, trial
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from sklearn.preprocessing import SplineTransformer

import mapreg
from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPRegression, MLELinearRegression
from mapreg.priors import Fixed, Flat, Gaussian, Laplace, RandomWalk


def indicators(table, names, terms):
    """Every cell's column, from the coefficients' names alone."""
    columns = []
    for name in names:
        column = np.ones(len(table))
        for piece in name.split(":"):
            variable, _, level = piece.rstrip("]").partition("[")
            column *= table[variable].astype(str) == level if level else table[variable]
        columns.append(column)
    return np.column_stack([np.ones((len(table), int("0 +" not in terms))), *columns])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "terms",
    [
        "arm * dose * clinic",
        "dose:clinic",
        "0 + dose:clinic",
        "dose / clinic / arm",
        "arm:dose + arm:clinic",
        "0 + arm + dose * week",
        "week:dose + week:clinic",
    ],
)
def test_references_leave_exactly_the_rank_of_the_design_whichever_cells_are_empty(terms, seed):
    table = trial()
    cells = list(product("HLM", "pqrstuv"))
    empty = [cells[k] for k in np.random.default_rng(seed).choice(len(cells), 2 * seed, False)]
    table = table[[cell not in empty for cell in zip(table["dose"], table["clinic"], strict=True)]]
    model = MLELinearRegression(formula=f"y ~ {terms}").fit(table)
    design = indicators(table, model.coef_names_, terms)
    assert np.count_nonzero(model.summary().std_error) == np.linalg.matrix_rank(design)
    assert_allclose(
        model.predict(table), design @ np.linalg.lstsq(design, table["y"], rcond=None)[0], atol=1e-8
    )


def test_a_formula_of_plain_columns_is_the_model_without_one():
    table = trial()
    X = table[["week", "arm", "age"]]
    plain = MAPRegression("poisson", "laplace").fit(X, table["visits"])
    model = MAPRegression("poisson", "laplace", formula="visits ~ week + arm + age").fit(table)
    assert list(model.coef_names_) == list(plain.coef_names_)
    assert_allclose(model.coef_, plain.coef_, atol=1e-12)
    importances = dict(zip(model.feature_names_in_, model.feature_importances_, strict=True))
    assert_allclose([importances[name] for name in X], plain.feature_importances_, atol=1e-12)
    assert importances["cost"] == 0


@pytest.mark.parametrize(
    ("model", "mean"),
    [
        (MLELinearRegression(formula="y ~ 1"), lambda table: table["y"].mean()),
        (MAPLinearRegression(prior_scale=1, formula="y ~ 1"), lambda table: table["y"].mean()),
        (MAPRegression("gamma", formula="cost ~ 1"), lambda table: table["cost"].mean()),
        (MAPRegression("binomial", formula="cured ~ 1"), lambda table: table["cured"].mean()),
    ],
)
def test_an_intercept_alone_is_the_mean(model, mean):
    table = trial(1000, 12)
    lower, upper = mapreg.predict_interval(model.fit(table), table[:1], kind="mean")
    assert lower < model.predict(table[:1]) < upper
    assert_allclose(model.predict(table[:1]), mean(table))


def test_a_smooth_is_the_p_spline_that_maximises_the_restricted_likelihood():
    table, k = trial(), 12
    model = MLELinearRegression(formula=f"y ~ s(age, k={k})").fit(table)
    splines = SplineTransformer(k - 2, extrapolation="linear").fit(table[["age"]])
    basis, y = splines.transform(table[["age"]]), table["y"].to_numpy()
    differences = np.diff(np.eye(k), 2, axis=0)

    def solve(log_ratio):
        matrix = basis.T @ basis + np.exp(log_ratio) * differences.T @ differences
        coef = np.linalg.solve(matrix, basis.T @ y)
        deviance = (len(y) - 2) * np.log(y @ (y - basis @ coef)) - (k - 2) * log_ratio
        return deviance + np.linalg.slogdet(matrix)[1], coef, np.linalg.inv(matrix)

    _, coef, inverse = solve(minimize_scalar(lambda at: solve(at)[0], (0, 2), tol=1e-10).x)
    new = pd.DataFrame({"age": [-3, 1.5, 2.5, 9]})
    rows = splines.transform(new)
    assert_allclose(model.predict(new), rows @ coef, rtol=1e-5)
    summary = model.summary()
    spent = np.trace(inverse @ basis.T @ basis)
    assert summary.smooth_terms[0]["effective_df"] == pytest.approx(spent - 1, rel=1e-4)
    assert_allclose(summary.df, len(y) - spent, rtol=1e-4)
    assert model.intercept_ == pytest.approx(y.mean())
    assert "s(age)[0]" not in str(summary)
    lower, upper = mapreg.predict_interval(model, new, kind="mean")
    errors = model.noise_scale_ * np.sqrt(np.diag(rows @ inverse @ rows.T))
    assert_allclose((upper - lower) / 2 / errors, 1.9667, rtol=1e-3)


def test_a_column_beside_its_own_smooth_changes_nothing():
    table = trial()
    both, alone = (
        MLELinearRegression(formula=f"y ~ {terms}").fit(table)
        for terms in ("age + s(age)", "s(age)")
    )
    assert both.coef_[0] == 0
    assert_allclose(*(mapreg.predict_interval(model, table) for model in (both, alone)), atol=1e-5)


def test_the_band_of_a_mean_is_that_of_its_score():
    table = trial()
    model = MAPRegression("poisson", "flat", formula="visits ~ week + offset(log(time))").fit(table)
    rows = np.column_stack([np.ones(3), table["week"][:3], np.log(table["time"][:3])])
    errors = np.sqrt(np.diag(rows @ model.posterior_.covariance @ rows.T))
    expected = model.predict(table[:3]) * np.exp(np.outer([-1.959964, 1.959964], errors))
    assert_allclose(mapreg.predict_interval(model, table[:3], kind="mean"), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="kind must be"):
        mapreg.predict_interval(model, table, kind="confidence")


def test_a_new_combination_is_a_new_level():
    table = trial()
    new = table.query("arm == 'B' and dose == 'M'")
    table = table.drop(new.index)
    with pytest.raises(ValueError, match=r"interaction 'arm:dose' holds \('B', 'M'\)"):
        MLELinearRegression(formula="y ~ arm * dose").fit(table).predict(new)
    model = MAPLinearRegression(formula="y ~ arm * dose").fit(table)
    coef = dict(zip(model.coef_names_, model.coef_, strict=True))
    with pytest.warns(UserWarning, match="mean of its prior"):
        assert_allclose(model.predict(new), model.intercept_ + coef["arm[B]"] + coef["dose[M]"])
    with pytest.raises(ValueError, match="where training had"):
        model.set_params(formula="y ~ arm:dose").fit(table).predict(table.assign(arm="a"))


def test_a_key_may_be_spaced_or_ordered_otherwise_and_a_pattern_spares_special_terms():
    table, formula = trial(), "y ~ week + arm:week + I(age**2) + (0 + week | patient)"
    prior = {"arm : week": Laplace(0, 1e-9), "I(age ** 2)": Laplace(0, 1e-9), "w*": Flat()}
    model = MAPLinearRegression(prior, formula=formula).fit(table)
    names = model.coef_names_[model.coef_ == 0]
    assert list(names) == ["I(age**2)", "week:arm[A]", "week:arm[B]"]
    assert model.random_covariance_["patient"] > 0.1
    for key, message in [(0, "term's label"), ("week|patient[3]", "apart"), ("wek", "'week'")]:
        with pytest.raises(ValueError, match=message):
            MAPLinearRegression({key: Flat()}, formula=formula).fit(table)


def test_a_walk_over_an_ordered_category_keeps_its_declared_levels():
    table = trial().astype({"dose": pd.CategoricalDtype([*"LMxH"], ordered=True)})
    model = MAPLinearRegression({"dose": RandomWalk(1)}, formula="y ~ s(age, k=5) + dose").fit(
        table
    )
    assert list(model.coef_names_[5:]) == [f"dose[{level}]" for level in "LMxH"]
    assert model.coef_[7] == pytest.approx(model.coef_[[6, 8]].mean())


@pytest.mark.parametrize("prior", [Laplace(0, 0.02), Laplace(0, 1e3)])
def test_scales_are_learned_beside_a_prior_that_is_not_gaussian(prior):
    """A lasso that keeps none is the model without them, and a weak one is the flat one."""
    table = trial().assign(noise=np.random.default_rng(0).normal(size=360) / 10)
    formula = "y ~ week + s(age, k=8) + (week | patient)"
    model = MAPLinearRegression({"noise": prior, "*": Flat()}, formula=f"{formula} + noise")
    peer = MLELinearRegression(formula=formula + " + noise" * (prior.scale > 1)).fit(table)
    assert_allclose(model.fit(table).predict(table), peer.predict(table), atol=2e-3)
    assert not hasattr(model, "log_evidence_")


def test_unusable_columns_are_named():
    table = trial().assign(day=pd.Timestamp("2020-01-01"), code="007")
    for terms, message in [
        ("log(arm)", "numbers in the column 'arm'"),
        ("day", "'day', which is a date"),
        ("code", "mostly numbers in the column 'code'"),
        ("s(cured)", r"s\(cured\) needs three different"),
        ("sqrt(week)", r"sqrt\(week\) is not finite in row \d+, where 'week' is -"),
        ("(1 | patient) + (week | patient)", "twice"),
        ("(C(patient) | clinic)", "limited to 20"),
        ("s(age) + s(age, k=5)", "two smooths"),
        ("(1 | " + " * ".join(table.columns[:7]) + ")", "100 groupings"),
    ]:
        with pytest.raises(ValueError, match=message):
            MLELinearRegression(formula=f"y ~ {terms}").fit(table)
    MAPLinearRegression(formula="y ~ C(code) + C(day) + week").fit(table)


def test_a_posterior_as_the_prior_keeps_the_knots():
    table = trial().sort_values("age")
    prior = {"s(age)": RandomWalk(0.3, order=2), "*": Gaussian(0, 1)}
    model = MAPLinearRegression(prior, noise_scale=1, formula="y ~ week + s(age, k=6)")
    ends = table.iloc[[0, -1, *range(1, 200)]]
    first = model.fit(ends).posterior_
    expected = model.fit(table).predict(table)
    model.set_params(prior=first).fit(table.drop(ends.index))
    assert_allclose(model.predict(table), expected, atol=1e-7)


def test_the_left_side_serves_a_classifier_and_is_left_out_of_a_dot():
    table = trial()[["grade", "week", "arm"]]
    model = MAPLogisticRegression(formula="grade ~ .").fit(table)
    assert model.score(table) == np.mean(
        model.predict(table.drop(columns="grade")) == table["grade"]
    )
    with pytest.raises(ValueError, match=r"no column 'grade'.* pass y"):
        model.fit(table.drop(columns="grade"))


@pytest.mark.parametrize(
    "terms", ["flag / week", "0 + flag", "flag:dose", "flag + flag:dose", "flag * dose"]
)
def test_a_boolean_gives_the_model_of_a_category(terms):
    table = trial().eval("flag = arm == 'B'")
    model, peer = (
        MLELinearRegression(formula=f"y ~ {text}").fit(table)
        for text in (terms, terms.replace("flag", "arm"))
    )
    assert_allclose(model.predict(table), peer.predict(table))
    assert ("flag" in model.coef_names_) == (terms == "flag * dose")


def test_a_fixed_level_is_the_reference_of_its_interactions_too():
    table, formula = trial(), "y ~ arm * dose * week"
    model = MAPLinearRegression({"dose[L]": Fixed(0), "*": Flat()}, formula=formula).fit(table)
    table["dose"] = pd.Categorical(table["dose"], [*"LHM"])
    expected = MLELinearRegression(formula=formula).fit(table).summary().to_frame()
    assert_allclose(model.summary().to_frame().loc[expected.index], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("key", "rest"), [("week", "arm + I(week * b)"), ("arm[B]", "arm:week + week")]
)
def test_no_flat_coefficient_undoes_a_prior_on_another(key, rest):
    table = trial().eval("b = 1 * (arm == 'B')")
    model = MAPLinearRegression({key: Gaussian(0, 1e-7), "*": Flat()}, formula="y ~ arm * week")
    peer = MLELinearRegression(formula=f"y ~ {rest}").fit(table)
    assert_allclose(model.fit(table).predict(table), peer.predict(table), atol=1e-6)


def test_straight_smooths_beside_many_groups_keep_the_posterior():
    table = trial(1100, 4)
    table["noise"], table["straight"] = (
        np.roll(table["age"], 1),
        table["y"] - 0.6 * np.sin(2 * table["age"]),
    )
    model = MLELinearRegression(formula="straight ~ s(age) + s(noise) + (1 | patient)").fit(table)
    assert model.posterior_._states[0].levels is not None
    assert min(term["effective_df"] for term in model.summary().smooth_terms) == pytest.approx(
        1, abs=0.01
    )


@pytest.mark.parametrize("intercept", ["", "0 + arm + "])
def test_smooths_with_more_coefficients_than_rows_stay_tame(intercept):
    table = trial()[:30].assign(few=np.arange(30) % 3)
    model = MLELinearRegression(formula=f"y ~ {intercept}s(few) + s(age) + s(week) + s(time)").fit(
        table
    )
    assert abs(model.coef_).max() < 20
    assert model.summary().std_error.max() < 20
