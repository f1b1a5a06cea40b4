"""The columns and the header of a summary, against closed forms, refits and sampling."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from mcmc import metropolis
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special, stats
from sklearn.base import clone

from mapreg import (
    MAPLinearRegression,
    MAPLogisticRegression,
    MAPRegression,
    MLELinearRegression,
    Summary,
    predict_interval,
)
from mapreg.priors import Fixed, Flat, Gaussian, Laplace, RandomWalk

RNG = np.random.default_rng(0)
X = RNG.normal([0, 3, 0], size=(120, 3))
DESIGN, GROUPS = np.c_[np.ones(120), X], np.arange(120) // 5
SCORE = 0.5 * X[:, 0] - 0.2 * X[:, 2]
Y = SCORE + RNG.normal(size=120)
THREE = np.digitize(Y, [-0.5, 0.5])
TARGETS = {
    "normal": Y,
    "student_t": Y,
    "binomial": 1.0 * (Y > 0),
    "poisson": RNG.poisson(np.exp(SCORE)),
    "negative_binomial": RNG.poisson(np.exp(Y)),
    "gamma": np.exp(Y),
    "tweedie": np.exp(Y).round(),
}
LEARNED = Gaussian(scale="evidence")
family = pytest.mark.parametrize(("name", "y"), TARGETS.items(), ids=TARGETS)


@family
def test_sandwich_errors_follow_from_the_likelihoods_own_derivatives(name, y):
    model = MAPRegression(name, "flat").fit(X, y)
    score = DESIGN @ np.r_[model.intercept_, model.coef_]
    slope, weight = model.likelihood_.gradient(y, score), model.likelihood_.information(y, score)
    bread = np.linalg.inv(DESIGN.T * weight @ DESIGN)
    influence = DESIGN @ bread * slope[:, None]
    leverage = (DESIGN @ bread * DESIGN).sum(axis=1) * weight
    expected = np.linalg.norm(influence / (1 - leverage[:, None]), axis=0)
    assert_allclose(model.summary(X, y, method="sandwich").std_error, expected, rtol=1e-4)
    factor = 24 / 23 * (119 / 116 if name == "normal" else 1)
    expected = np.linalg.norm(influence.reshape(24, 5, 4).sum(axis=1), axis=0) * factor**0.5
    table = model.summary(sparse.csr_array(X), y, method="sandwich", groups=GROUPS.astype(str))
    assert_allclose(table.std_error, expected, rtol=1e-4)
    assert_allclose(table.p_value, 2 * stats.t.sf(abs(table.estimate) / expected, 23), rtol=1e-2)


def test_hc3_of_three_classes_is_near_the_jackknife():
    model = MAPLogisticRegression("flat").fit(X, THREE)
    refits = [clone(model).fit(np.delete(X, i, 0), np.delete(THREE, i)) for i in range(120)]
    moves = np.array([own.coef_[1] - own.coef_[0] for own in refits]) - np.diff(model.coef_.T).T[0]
    table = model.summary(X, THREE, method="sandwich", reference=0)
    assert_allclose(table.std_error[1:4], np.linalg.norm(moves, axis=0), rtol=0.03)


@pytest.mark.parametrize("groups", [None, GROUPS])
@pytest.mark.parametrize("name", ["normal", "poisson", "binomial"])
def test_a_frequency_weight_is_copies_of_its_row(name, groups):
    y, weights = TARGETS[name], np.arange(120) % 3
    rows = np.repeat(np.arange(120), weights)
    weighted = MAPRegression(name, prior_scale=0.5, weight_type="frequency").fit(X, y, weights)
    found = weighted.summary(X, y, method="sandwich", sample_weight=weights, groups=groups)
    repeated = MAPRegression(name, prior_scale=0.5).fit(X[rows], y[rows])
    groups = None if groups is None else groups[rows]
    expected = repeated.summary(X[rows], y[rows], method="sandwich", groups=groups)
    assert_allclose(found.upper, expected.upper, rtol=1e-5)
    assert found.statistics == pytest.approx(expected.statistics, rel=1e-5)


@pytest.mark.parametrize("prior", ["flat", Gaussian(0, 0.01), Laplace(0, 0.01), RandomWalk(0.01)])
def test_the_sandwich_of_true_shares_is_near_the_posterior(prior):
    rng, trials = np.random.default_rng(0), np.full(2000, 30)
    rows = rng.normal(size=(2000, 3))
    shares = rng.binomial(trials, special.expit(0.01 * rows[:, 0])) / trials
    model = MAPRegression("binomial", prior).fit(rows, shares, trials)
    table = model.summary(rows, shares, method="sandwich", sample_weight=trials)
    assert_allclose(table.std_error, model.summary().std_error, rtol=0.05)


@pytest.mark.parametrize("offset", [False, True])
@family
def test_the_header_compares_with_the_intercept_and_the_fixed_columns(name, y, offset):
    model = MAPRegression(name, {0: Fixed(1) if offset else Flat(), "*": Flat()}).fit(X, y)
    own, found = model.likelihood_, model.summary().statistics
    deviance = own.deviance(y, model.intercept_ + X @ model.coef_).sum()
    null = optimize.minimize_scalar(lambda b: own.deviance(y, b + offset * X[:, 0]).sum()).fun
    assert_allclose(
        [found["deviance"], found["deviance_explained"]], [deviance, 1 - deviance / null], 1e-5
    )
    assert (found["n_rows"], found["effective_df"]) == (120, 4 - offset)
    count = 4 - offset + (name not in ("binomial", "poisson"))
    assert found["aic"] == pytest.approx(2 * count - 2 * found["log_likelihood"])
    if name == "gamma":
        shape = 120 / deviance
        expected = stats.gamma.logpdf(y, shape, scale=model.predict(X) / shape).sum()
        assert found["log_likelihood"] == pytest.approx(expected)


def test_the_effective_df_is_the_trace_of_the_hat_matrix():
    model = MAPLogisticRegression(prior_scale=0.2).fit(X, Y > 0)
    gram = DESIGN.T * model.predict_proba(X).prod(axis=1) @ DESIGN
    expected = np.linalg.solve(gram + np.diag([0, 25, 25, 25]), gram).trace()
    assert model.summary().statistics["effective_df"] == pytest.approx(expected, rel=1e-3)
    assert MAPLogisticRegression("flat").fit(X, THREE).summary().statistics["effective_df"] == 8
    quasi = MAPRegression("poisson").set_params(likelihood__dispersion=None)
    assert "aic" not in quasi.fit(X, TARGETS["poisson"]).summary().statistics


def test_a_contrast_is_a_coefficient_of_other_columns():
    contrasts = {"gap": {"x0": 1, "x2": -1}}
    other = np.c_[X[:, :2], X[:, 0] + X[:, 2]]
    for method in "auto", "profile", "sandwich":
        found = MAPLogisticRegression("flat").fit(X, Y > 0)
        found = found.summary(X, Y > 0, method=method, contrasts=contrasts)
        expected = (
            MAPLogisticRegression("flat").fit(other, Y > 0).summary(other, Y > 0, method=method)
        )
        for column in "estimate", "std_error", "lower", "upper", "p_value":
            assert_allclose(getattr(found, column), getattr(expected, column)[1], rtol=1e-3)


def test_a_contrast_of_one_coefficient_keeps_its_skew_and_its_bound():
    model = MAPLinearRegression({1: Gaussian(0, 1, lower=0), 0: Fixed(1), 2: Laplace(0, 0.05)}).fit(
        X, Y
    )
    own = model.summary()
    table = model.summary(contrasts={"a": {"x1": -2}, "b": {"x2": 1, "x0": 1}, "c": {"x2": -1}})
    assert_allclose(table.lower, [-2 * own.upper[2], own.lower[3] + 1, -own.upper[3]])
    assert list(np.isnan(own.p_value)) == [False, True, True, False]
    assert_allclose(table.p_value[[0, 2]], [np.nan, own.p_value[3]])


@pytest.mark.parametrize("method", ["auto", "profile"])
@pytest.mark.parametrize("prior", ["flat", "laplace"])
def test_an_interval_ends_at_zero_when_its_level_is_one_less_p(prior, method):
    model = MAPLinearRegression(prior, prior_scale=None if prior == "flat" else 0.1).fit(X, Y)
    level = 1 - model.summary(X, Y, method=method).p_value[3]
    assert model.summary(X, Y, method=method, level=level).upper[3] == pytest.approx(0, abs=1e-5)


def test_a_reference_class_is_subtracted_from_the_others():
    model = MAPLogisticRegression().fit(X, np.array(["a", "b", "c"])[THREE])
    table, weights = model.summary(reference="b"), np.kron([[1, -1, 0], [0, -1, 1]], np.eye(4))
    assert table.names[::4] == ["a: intercept", "c: intercept"]
    assert_allclose(table.estimate, weights @ model.summary().estimate)
    assert_allclose(table.std_error**2, np.diag(weights @ model.posterior_.covariance @ weights.T))
    two = MAPLogisticRegression().fit(X, Y > 0)
    flipped = two.summary(reference=True, exponentiate=True)
    assert_allclose(flipped.lower, 1 / two.summary(exponentiate=True).upper)
    assert "odds are of 'False' against 'True'" in str(flipped)


@pytest.mark.parametrize("n_groups", [6, 1200])
@pytest.mark.parametrize("slope", [Flat(), Gaussian(0, 1e4)])
def test_a_between_group_effect_has_the_groups_degrees_of_freedom(n_groups, slope):
    rng, groups = np.random.default_rng(0), np.arange(4 * n_groups) // 4
    rows = np.c_[groups % 2, np.tile([-1, 1], 2 * n_groups), groups]
    y = 3 * rng.normal(size=n_groups)[groups] + rng.normal(size=len(groups))
    model = MAPLinearRegression({2: LEARNED, "*": slope}, categorical_features=[2]).fit(rows, y)
    table, means = model.summary(), y.reshape(-1, 4).mean(axis=1)
    assert_allclose(table.df[1:3], [n_groups - 2, 3 * n_groups - 1], rtol=2e-3)
    assert_allclose(table.p_value[1], stats.ttest_ind(means[::2], means[1::2]).pvalue, rtol=1e-3)


@pytest.mark.parametrize(
    ("prior", "n_classes", "steps"),
    [
        (Gaussian(0, 3), 2, 2000),
        (Gaussian(0, 3), 3, 2000),
        (Laplace(0, 2), 2, 12_000),  # exact samples put its gap at 0.17, near the limit
        (Laplace(0, 2), 3, 2000),
    ],
)
def test_a_wide_logistic_fit_given_its_rows_is_near_sampling(prior, n_classes, steps):
    rng, width = np.random.default_rng(1), 18 // n_classes
    rows, y = rng.normal(size=(9, width)), np.arange(9) % n_classes
    rows[:, 0] += y
    model = MAPLogisticRegression(prior, fit_intercept=False).fit(rows, y)
    density = (stats.norm if isinstance(prior, Gaussian) else stats.laplace)(0, prior.scale)

    def log_density(draws):
        score = draws.reshape(len(draws), -1, width) @ rows.T
        score = np.concatenate([0 * score, score], axis=1) if n_classes == 2 else score
        own = special.log_softmax(score, axis=1)[:, y, np.arange(9)]
        return own.sum(axis=1) + density.logpdf(draws).sum(axis=1)

    draws = metropolis(log_density, model.coef_.ravel(), steps)
    rough, table = model.summary(level=0.9), model.summary(rows, y, level=0.9)
    gaps = [
        abs([own.lower, own.upper] - np.quantile(draws, [0.05, 0.95], 0)) for own in (rough, table)
    ]
    assert (gaps[1] / draws.std(axis=0)).max() < 0.2 < (gaps[0] / draws.std(axis=0)).max()
    assert "summary(X, y)" in rough.notes[0]
    assert not table.notes
    for other in (rows, np.roll(y, 1)), (rows[:, 1:], y):
        assert str(model.summary(*other, level=0.9)) == str(rough)


@pytest.mark.parametrize("prior", ["gaussian", "laplace", {0: Flat(), 1: Fixed(1)}, RandomWalk()])
def test_sample_space_equals_the_whole_matrix(prior):
    rows = np.random.default_rng(0).normal(size=(12, 40)) * np.r_[1, 1, 1e5, np.ones(37)]
    model = MAPLinearRegression(prior, alpha=0.5).fit(rows, Y[:12])
    whole = pickle.loads(pickle.dumps(model))
    (state,) = whole.posterior_._states
    whole.posterior_._states = [replace(state, root=None, matrix=state.root.T @ state.root)]
    assert model.posterior_._parts[0].hessian.wide
    assert_allclose(model.summary().upper, whole.summary().upper, rtol=1e-4, atol=1e-9)
    assert_allclose(predict_interval(model, rows + 1), predict_interval(whole, rows + 1), 1e-4)
    assert_allclose(model.posterior_.covariance, whole.posterior_.covariance, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "sandwich", "groups": GROUPS[1:]}, "one label for each of the 120"),
        ({"method": "sandwich", "groups": 0 * GROUPS}, "two clusters"),
        ({"method": "sandwich", "groups": np.where(GROUPS, GROUPS, np.nan)}, "missing value"),
        ({"method": "sandwich", "sample_weight": 2}, "exactly the X, y"),
        ({"groups": GROUPS}, "method='sandwich'"),
        ({"contrasts": {"a": {"y0: x7": 1}}}, "names 'y0: x7'"),
        ({"contrasts": {"a": {"y0: x0": np.nan}}}, "finite"),
        ({"contrasts": {"a": {"y0: x0": 1, "y1: x0": -1}}}, "within one target"),
        ({"contrasts": {"y0: x0": 1}}, "must be like"),
        ({"reference": 0}, "has none"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        MLELinearRegression().fit(X, np.c_[Y, -Y]).summary(X, np.c_[Y, -Y], **options)


def test_a_table_of_the_first_release_still_prints():
    numbers = dict.fromkeys(["estimate", "std_error", "lower", "upper"], np.ones(1))
    words = {"method": "by hand", "odds_ratios": True, "classes": ["no", "yes"]}
    opened = object.__new__(Summary)
    opened.__setstate__({"names": ["a"], "level": 0.9, **numbers, **words})
    assert str(opened).split()[:5] == ["estimate", "std_error", "lower", "upper", "a"]
    assert "Odds ratios with 90% intervals" in str(opened)
    assert opened.notes == []
