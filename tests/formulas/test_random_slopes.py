"""Random slopes, against dense algebra and against the integral on a fine grid."""

import numpy as np
import pytest
from formulas.trial import pd, trial
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit, logsumexp, softmax

import mapreg
from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPRegression, MLELinearRegression

GRID = np.linspace(-5.5, 5.5, 29)
NODES = np.array(np.meshgrid(GRID, GRID)).reshape(2, -1)
LOG_MASS = np.log(softmax(-(NODES**2).sum(axis=0) / 2))


def hessian_of(function, at, step=1e-3):
    steps = step * np.eye(len(at))
    corners = [(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)]
    return np.array(
        [
            [sum(c * function(at + a * s + b * t) for a, b, c in corners) for s in steps]
            for t in steps
        ]
    ) / (4 * step**2)


def lower(entries):
    return np.array([[entries[0], 0], [entries[1], entries[2]]])


@pytest.mark.parametrize("crossed", [False, True])
def test_a_linear_model_has_the_restricted_maximum_and_satterthwaites_df(crossed):
    table = trial(12, 8)
    X, y = np.column_stack([np.ones(96), table["week"]]), table["y"].to_numpy()
    same = {name: np.equal.outer(*[table[name].to_numpy()] * 2) for name in ("patient", "clinic")}

    def solve(p):
        V = X @ lower(p) @ lower(p).T @ X.T * same["patient"] + p[3] ** 2 * np.eye(96)
        V += p[-1] ** 2 * same["clinic"] * crossed
        covariance = np.linalg.inv(X.T @ np.linalg.solve(V, X))
        coef = covariance @ X.T @ np.linalg.solve(V, y)
        volume = np.linalg.slogdet(V)[1] - np.linalg.slogdet(covariance)[1]
        return (volume + y @ np.linalg.solve(V, y - X @ coef)) / 2, coef, covariance.diagonal()

    best = optimize.minimize(lambda p: solve(p)[0], [1, 0, 1, 1, 1][: 4 + crossed], tol=1e-7).x
    _, coef, variances = solve(best)
    slopes = optimize.approx_fprime(best, lambda p: solve(p)[2])
    doubts = np.diag(slopes @ np.linalg.solve(hessian_of(lambda p: solve(p)[0], best), slopes.T))
    formula = "y ~ week + (week | patient)" + " + (1 | clinic)" * crossed
    model = MLELinearRegression(formula=formula).fit(table)
    summary = model.summary()
    assert_allclose(model.random_covariance_["patient"], lower(best) @ lower(best).T, atol=1e-4)
    assert_allclose(summary.estimate[:2], coef, rtol=1e-4)
    assert_allclose(summary.std_error[:2] ** 2, variances, rtol=1e-4)
    assert_allclose(summary.df[:2], 2 * variances**2 / doubts, rtol=0.02)


@pytest.mark.parametrize(
    ("likelihood", "target", "law"),
    [
        ("binomial", "cured", lambda y, s: stats.bernoulli.logpmf(y, expit(s))),
        ("poisson", "visits", lambda y, s: stats.poisson.logpmf(y, np.exp(s))),
    ],
)
def test_small_groups_have_the_maximum_of_the_exact_integral(likelihood, target, law):
    table = trial(80, 4)
    X, y = np.column_stack([np.ones(320), table["week"]]), table[[target]].to_numpy()
    members = 1.0 * (np.arange(80)[:, None] == table["patient"].to_numpy())

    def loss(p):
        logs = law(y, X @ (p[:2, None] + lower(p[2:]) @ NODES)).clip(-1e4)
        return -logsumexp(members @ logs + LOG_MASS, axis=1).sum()

    formula = f"{target} ~ week + (week | patient)"
    model = MAPRegression(likelihood, "flat", formula=formula).fit(table)
    factor = np.linalg.cholesky(model.random_covariance_["patient"])
    found = np.r_[model.intercept_, model.coef_[0], factor[np.tril_indices(2)]]
    covariance = np.linalg.inv(hessian_of(loss, found))
    errors = np.sqrt(covariance.diagonal())
    assert_allclose(covariance @ optimize.approx_fprime(found, loss) / errors, 0, atol=0.02)
    assert_allclose(model.summary().std_error[:2], errors[:2], rtol=0.01)


def test_crossed_slopes_have_the_maximum_of_laplaces_approximation():
    table = trial(12, 15)
    X, y = np.column_stack([np.ones(180), table["week"]]), table["visits"].to_numpy()
    patients, clinics = (pd.get_dummies(table[name]).to_numpy() for name in ("patient", "clinic"))

    def loss(p):
        slopes = (X @ lower(p[2:]))[:, :, None] * patients[:, None]
        Z = np.hstack([slopes.reshape(180, -1), p[5] * clinics])
        v = np.zeros(Z.shape[1])
        for _ in range(12):
            mean = np.exp(X @ p[:2] + Z @ v)
            precision = Z.T * mean @ Z + np.eye(len(v))
            v += np.linalg.solve(precision, Z.T @ (y - mean) - v)
        return (v @ v + np.linalg.slogdet(precision)[1]) / 2 - stats.poisson.logpmf(y, mean).sum()

    best = optimize.minimize(loss, [0.5, 0, 0.5, 0, 0.3, 0.3]).x
    formula = "visits ~ week + (week | patient) + (1 | clinic)"
    model = MAPRegression("poisson", "flat", formula=formula).fit(table)
    assert_allclose([model.intercept_, model.coef_[0]], best[:2], atol=1e-3)
    assert_allclose(
        model.random_covariance_["patient"], lower(best[2:]) @ lower(best[2:]).T, atol=1e-3
    )


@pytest.mark.parametrize("n_patients", [30, 600])  # whose levels are, or are not, eliminated
@pytest.mark.parametrize(("likelihood", "target"), [("normal", "y"), ("poisson", "visits")])
def test_the_units_and_origin_of_a_slope_change_no_prediction(likelihood, target, n_patients):
    table = trial(n_patients, 5)
    new = pd.concat([table[:4], table[:4].assign(patient=-1)])
    found = []
    for slope in "week", "I(2000 + week)", "I(1.7e9 + 1e6 * week)", "I(1e-8 * week)":
        formula = f"{target} ~ {slope} + ({slope} | patient)"
        model = MAPRegression(likelihood, "flat", formula=formula).fit(table)
        found.append([model.predict(new), *mapreg.predict_interval(model, new, kind="mean")])
    assert_allclose(found[1:], [found[0]] * 3, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("terms", ["(week | patient)", "(week || patient)", "C(patient) * week"])
def test_eliminating_the_levels_blocks_changes_nothing(terms):
    """A stream of one chunk holds the whole Gram matrix."""
    table = trial(520, 4)
    model = MAPLinearRegression(formula=f"y ~ arm + {terms.replace(' * ', ' + C(patient):')}")
    summary = model.fit(table).summary()
    assert model.posterior_._states[0].levels is not None
    dense = MAPLinearRegression(formula=model.formula, store_posterior=True).partial_fit(table)
    assert dense.posterior_._states[0].levels is None
    assert_allclose(summary.estimate, dense.summary().estimate, atol=1e-5)
    assert_allclose(summary.std_error, dense.summary().std_error, rtol=1e-4)


@pytest.mark.parametrize(("likelihood", "target"), [("normal", "y"), ("binomial", "cured")])
def test_a_slope_on_a_category_is_the_same_model_in_either_coding(likelihood, target):
    table = trial(25, 30)
    treatment, cells = (
        MAPRegression(likelihood, "flat", formula=f"{target} ~ arm + ({left} | patient)").fit(table)
        for left in ("arm", "0 + arm")
    )
    assert "arm[B]|patient[0]" in treatment.coef_names_
    turn = np.array([[1, 0], [1, 1]])
    expected = turn @ treatment.random_covariance_["patient"] @ turn.T
    assert_allclose(cells.random_covariance_["patient"], expected, atol=3e-3)
    assert "intercept, arm[B]" in str(treatment.summary())


@pytest.mark.parametrize(("likelihood", "target"), [("normal", "y"), ("poisson", "visits")])
def test_a_slope_that_does_not_vary_gives_the_model_without_it_and_a_note(likelihood, target):
    table = trial()
    table = pd.concat([table.assign(side=-1.0), table.assign(side=1.0)])
    model, peer = (
        MAPRegression(likelihood, "flat", formula=f"{target} ~ week + ({left} | patient)").fit(
            table
        )
        for left in ("side", "1")
    )
    assert any("singular" in note for note in model.summary().notes)
    for column in "estimate", "std_error", "df":
        found, expected = (getattr(each.summary(), column)[0] for each in (model, peer))
        assert found == pytest.approx(expected, rel=0.02 if column == "df" else 1e-3)


def test_a_slope_on_a_constant_is_warned_of():
    with pytest.warns(UserWarning, match="collinear in these rows"):
        MLELinearRegression(formula="y ~ (one | patient)").fit(trial().assign(one=3.0))


@pytest.mark.parametrize("target", ["cured", "grade"])
def test_a_new_levels_probabilities_are_averaged_over_its_slope_too(target):
    model = MAPLogisticRegression(formula=f"{target} ~ week + (week | patient)").fit(trial())
    new = pd.DataFrame({"week": np.linspace(-4, 4, 3000), "patient": -1})
    found = model.predict_proba(new)[::500]
    z = np.column_stack([np.ones(6), new["week"][::500]])
    scales = np.sqrt(np.diag(z @ model.random_covariance_["patient"] @ z.T))
    scores = model.set_params(handle_unknown="ignore").decision_function(new[::500]).reshape(6, -1)
    points, mass = np.polynomial.hermite_e.hermegauss(40)
    count = scores.shape[1]
    index = np.indices([40] * count).reshape(count, -1)
    moved = scores[:, :, None] + scales[:, None, None] * points[index]
    shares = softmax(moved if count > 1 else np.hstack([0 * moved, moved]), axis=1)
    assert_allclose(found, shares @ (mass / mass.sum())[index].prod(axis=0), rtol=2e-3)


def test_the_learned_prior_can_be_given():
    table, formula = trial(), "y ~ week + s(age) + (week | patient)"
    model = MAPLinearRegression("flat", formula=formula).fit(table)
    assert list(model.prior_) == ["*", "s(age)", "1+week|patient"]
    again = MAPLinearRegression(model.prior_, noise_scale=model.noise_scale_, formula=formula)
    assert_allclose(again.fit(table).coef_, model.coef_, atol=1e-7)


def test_clustered_errors_are_those_of_the_marginal_model():
    table = trial(40, 6)
    model = MLELinearRegression(formula="y ~ week + (week | patient)").fit(table)
    X = np.column_stack([np.ones(240), table["week"]])
    same = np.equal.outer(*[table["patient"].to_numpy()] * 2)
    V = X @ model.random_covariance_["patient"] @ X.T * same + model.noise_scale_**2 * np.eye(240)
    weighted = np.linalg.solve(V, X)
    influence = weighted @ np.linalg.inv(X.T @ weighted)
    influence *= (table["y"].to_numpy() - X @ [model.intercept_, model.coef_[0]])[:, None]
    expected = np.sqrt(np.diag(influence.T @ same @ influence) * 40 / 39 * 239 / 238)
    summary = model.summary(table, method="sandwich", groups=table["patient"])
    assert_allclose(summary.std_error[:2], expected, rtol=3e-3)
    assert_allclose(summary.std_error[2:], model.summary().std_error[2:], rtol=0.1)


def test_a_new_level_of_a_category_with_only_a_random_slope_is_refused():
    table = trial()
    model = MLELinearRegression(formula="y ~ (arm | patient)").fit(table)
    with pytest.raises(ValueError, match="'arm' holds 'C'"):
        model.predict(table.assign(arm="C"))
    ignored = model.set_params(handle_unknown="ignore").predict(table.assign(arm="C"))
    assert_allclose(ignored, model.predict(table.assign(arm="A")))
