"""Tests of whole terms and comparisons of models, against refits and dense algebra."""

import numpy as np
import pytest
from formulas.trial import pd, trial
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit, logsumexp, softmax
from sklearn.base import clone

from mapreg import (
    MAPLinearRegression,
    MAPLogisticRegression,
    MAPRegression,
    MLELinearRegression,
    compare,
)
from mapreg.likelihoods import Poisson
from mapreg.priors import Fixed, Flat, Gaussian, Laplace


def fitted(model, formulas, table, **options):
    return {text: clone(model).set_params(formula=text).fit(table, **options) for text in formulas}


@pytest.mark.parametrize(
    "prior", ["flat", Gaussian(0, 300), {"dose[L]": Fixed(0), "*": Gaussian(0, 300)}]
)
@pytest.mark.parametrize(
    ("whole", "term"),
    [
        ("dose + week", "dose"),
        ("0 + dose + clinic", "dose"),
        ("dose * clinic + week", "dose:clinic"),
        ("dose / clinic", "dose:clinic"),
        ("dose * week", "dose:week"),
        ("dose + dose:week", "dose:week"),
    ],
)
def test_a_term_has_the_f_of_dropping_it_under_any_weak_prior(whole, term, prior):
    table = trial().query("dose != 'H' or clinic != 'p'")
    large, small = fitted(
        MLELinearRegression(), [f"y ~ {whole}", f"y ~ {whole} - {term}"], table
    ).values()
    (rss, df), (more_rss, more_df) = (
        (((table["y"] - model.predict(table)) ** 2).sum(), model.summary().df[-1])
        for model in (large, small)
    )
    ratio = (more_rss - rss) / (more_df - df) / (rss / df)
    found = MAPLinearRegression(prior, formula=f"y ~ {whole}").fit(table).summary().terms
    assert_allclose(found[term], [ratio, more_df - df, stats.f.sf(ratio, more_df - df, df)], 2e-3)
    assert ("dose" in found) == (term == "dose")


@pytest.mark.parametrize("target", ["cured", "grade"])
def test_a_profile_test_is_the_likelihood_ratio(target):
    table = trial()
    formulas = [f"{target} ~ week", f"{target} ~ week + dose"]
    models = fitted(MAPLogisticRegression("flat"), formulas, table)
    small, large = models.values()
    statistic, df, p_value = large.summary(table, method="profile").terms["dose"]
    assert statistic == pytest.approx(2 * (large.log_likelihood_ - small.log_likelihood_), rel=1e-4)
    assert df == 2 * (len(large.classes_) - 1)
    assert p_value == pytest.approx(compare(models, table).p_value[1], rel=1e-4)


def test_a_clustered_test_uses_the_sandwich():
    table = trial()
    model = MLELinearRegression(formula="y ~ dose").fit(table)
    X = np.column_stack([np.ones(360), table["dose"] == "L", table["dose"] == "M"])
    influence = (X * (table["y"] - model.predict(table)).to_numpy()[:, None]) @ np.linalg.inv(
        X.T @ X
    )
    sums = pd.DataFrame(influence[:, 1:]).groupby(table["patient"]).sum().to_numpy()
    ratio = (
        model.coef_[1:] @ np.linalg.solve(sums.T @ sums * 30 / 29 * 359 / 357, model.coef_[1:]) / 2
    )
    found = model.summary(table, method="sandwich", groups=table["patient"]).terms["dose"]
    assert_allclose(found, [ratio, 2, stats.f.sf(ratio, 2, 29)])
    assert np.isnan(model.summary(table, method="sandwich", groups=table["arm"]).terms["dose"][2])


def test_a_level_that_the_prior_keeps_has_no_p_value_and_text_stays_text():
    table = trial().rename(columns={"dose": "<b>"})
    model = MAPLinearRegression(formula="y ~ `<b>` * week + age").fit(table)
    summary = model.summary()
    tested = [name for name, p in zip(summary.names, summary.p_value, strict=True) if p > 0]
    assert tested == ["intercept", "age"]
    assert summary.terms["age"][2] == summary.p_value[summary.names.index("age")]
    for shown in summary, compare({"<b>": model}, table):
        assert "<b>" in str(shown)
        assert "<b>" not in shown._repr_html_()


@pytest.mark.parametrize("weighted", [False, True])
def test_a_linear_mixed_model_is_compared_at_its_maximum_likelihood(weighted):
    table = trial(10, 8)
    weights = table["time"].to_numpy() if weighted else None
    X = np.column_stack([np.ones(80), table["week"], table["age"]])
    same = np.equal.outer(*[table["patient"].to_numpy()] * 2)

    def loss(p):
        roots = X[:, :2] @ [[p[3], 0], [p[4], p[5]]]
        V = roots @ roots.T * same + p[6] ** 2 * np.diag(1 / weights if weighted else np.ones(80))
        return -stats.multivariate_normal.logpdf(table["y"], X @ p[:3], V)

    models = fitted(
        MLELinearRegression(), ["y ~ week + age + (week | patient)"], table, sample_weight=weights
    )
    found = compare(models, table, sample_weight=weights)
    assert found.log_likelihood[0] == pytest.approx(
        -optimize.minimize(loss, np.ones(7)).fun, abs=1e-5
    )
    assert found.df[0] == 7


@pytest.mark.parametrize(
    ("likelihood", "target", "law"),
    [
        ("binomial", "cured", lambda score, _: stats.bernoulli(expit(score))),
        ("poisson", "visits", lambda score, _: stats.poisson(np.exp(score))),
        (
            "gamma",
            "cost",
            lambda s, own: stats.gamma(1 / own.dispersion, 0, own.dispersion * np.exp(s)),
        ),
    ],
)
def test_other_mixed_models_have_their_integral_and_their_held_out_rows(likelihood, target, law):
    table = trial(8, 12)
    model = MAPRegression(likelihood, "flat", formula=f"{target} ~ week + (1 | patient)").fit(table)

    def log_density(y, score):
        distribution = law(score, model.likelihood_)
        return getattr(distribution, "logpdf" if target == "cost" else "logpmf")(y)

    grid, scale = np.linspace(-8, 8, 801), model.random_covariance_["patient"].item() ** 0.5
    fixed = model.intercept_ + model.coef_[0] * table[["week"]].to_numpy()
    logs = pd.DataFrame(log_density(table[[target]].to_numpy(), fixed + scale * grid))
    by_patient = logs.groupby(table["patient"]).sum() + np.log(softmax(-(grid**2) / 2))
    found = compare({"model": model}, table)
    assert found.log_likelihood[0] == pytest.approx(logsumexp(by_patient, axis=1).sum(), abs=2e-3)
    assert found.df[0] == 3 + (target == "cost")
    held = MAPRegression(model.likelihood_, model.prior_, formula=model.formula)
    refits = (held.fit(table.drop(index=j))._scores(table[j : j + 1])[0] for j in table.index)
    exact = log_density(table[target], np.fromiter(refits, float)).sum()
    optimism = log_density(table[target], model._scores(table)).sum() - exact
    assert found.loo[0] == pytest.approx(exact, abs=optimism / 10)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (MAPLinearRegression(Laplace(0, 0.1), weight_type="frequency"), "y"),
        (MAPLogisticRegression(), "grade"),
        (MAPRegression("negative_binomial", weight_type="frequency"), "visits"),
    ],
)
def test_whole_weights_compare_as_copies(model, target):
    table, formulas = trial(), [f"{target} ~ week + dose + age"]
    weights = np.arange(360) % 3
    copies = table.loc[table.index.repeat(weights)]
    expected = compare(fitted(model, formulas, copies), copies).to_frame()
    found = compare(
        fitted(model, formulas, table, sample_weight=weights), table, sample_weight=weights
    )
    assert_allclose(found.to_frame(), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("small", "large", "is_nested"),
    [
        ("1", "dose", True),
        ("0 + dose", "arm * dose", True),
        ("I(week + 2 * age)", "week + age", True),
        ("offset(log(time))", "log(time)", True),
        ("offset(log(time))", "week", False),
        ("age", "s(age)", True),
        ("week", "0 + week + age + time", False),
        ("week + (1 | patient)", "week + dose + (1 | clinic)", False),
        ("(week || patient)", "(week | patient)", True),
        ("(week | patient)", "dose + (week || patient)", False),
    ],
)
def test_only_a_nested_model_is_tested(small, large, is_nested):
    table = trial()
    models = fitted(
        MAPRegression("poisson", "flat"), [f"visits ~ {small}", f"visits ~ {large}"], table
    )
    assert np.isfinite(compare(models, table).p_value[1]) == is_nested


def test_likelihoods_and_priors_decide_whether_there_is_a_test():
    table = trial()
    models = {
        "poisson": MAPRegression("poisson", "flat", formula="visits ~ week"),
        "shape": MAPRegression("negative_binomial", "flat", formula="visits ~ week"),
        "normal": MLELinearRegression(formula="visits ~ week + age + time"),
        "bounded": MAPLinearRegression(
            Flat(lower=0), formula="visits ~ week + age + time + cost + y"
        ),
        "quasi": MAPRegression(Poisson(dispersion=None), "flat", formula="visits ~ week"),
    }
    found = compare({name: model.fit(table) for name, model in models.items()}, table)
    assert list(np.isfinite(found.p_value)) == [False, True, False, False, False]
    assert np.isnan([found.aic[-1], found.loo[-1]]).all()
    assert "'quasi' has no log-likelihood" in str(found)
    assert "not on one scale" in found.notes[0]


def test_models_of_other_rows_or_targets_are_named():
    table = trial()
    model = MLELinearRegression(formula="y ~ week")
    for other, message in [
        (clone(model).fit(table[1:]), "other rows"),
        (clone(model).fit(table, 2 * table["y"]), "other rows, targets"),
        (clone(model).set_params(store_posterior=False).fit(table), "store_posterior"),
    ]:
        with pytest.raises(ValueError, match=f"'other' cannot be compared.*{message}"):
            compare({"first": clone(model).fit(table), "other": other}, table)
    with pytest.raises(ValueError, match="dict of fitted models"):
        compare([model], table)


def test_models_without_formulas_take_their_own_columns():
    table = trial()
    models = {k: MLELinearRegression().fit(table[["week", "age"][:k]], table["y"]) for k in (1, 2)}
    expected = compare(fitted(MLELinearRegression(), ["y ~ week", "y ~ week + age"], table), table)
    assert_allclose(compare(models, table, table["y"]).to_frame(), expected.to_frame())
