"""Mixed models against the integral on a fine grid, and against Laplace's in dense algebra."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit, log_softmax, logsumexp
from sklearn.exceptions import ConvergenceWarning

from mapreg import MAPLogisticRegression, MAPRegression
from mapreg.likelihoods import Likelihood, Poisson, StudentT
from mapreg.priors import Fixed, Flat, Gaussian, Laplace

RANDOM = Gaussian(scale="evidence")
GRID = np.linspace(-7, 7, 141)


class Probit(Likelihood):
    def log_density(self, y, score):
        return stats.norm.logcdf((2 * y - 1) * score)

    def gradient(self, y, score):
        return (2 * y - 1) * np.exp(stats.norm.logpdf(score) - self.log_density(y, score))

    def curvature(self, y, score):
        return np.ones_like(score)  # only a bound

    def mean(self, score):
        return stats.norm.cdf(score)


# The likelihood, its distribution at a score and a parameter, and that parameter's name.
FAMILIES = {
    "binary": ("binomial", lambda s, _: stats.bernoulli(expit(s)), None),
    "own": (Probit(), lambda s, _: stats.bernoulli(stats.norm.cdf(s).clip(1e-15, 1 - 1e-15)), None),
    "poisson": ("poisson", lambda s, _: stats.poisson(np.exp(s)), None),
    "negative binomial": (
        "negative_binomial",
        lambda s, shape: stats.nbinom(shape, shape / (shape + np.exp(s))),
        "shape",
    ),
    "gamma": ("gamma", lambda s, phi: stats.gamma(1 / phi, scale=phi * np.exp(s)), "dispersion"),
    "student": (StudentT(5), lambda s, scale: stats.t(5, s, scale), "scale"),
}


@cache
def panel(name, n_groups=120, size=3, scale=1.3):
    """Columns x and z, and the group."""
    rng = np.random.default_rng(0)
    group = rng.permutation(np.arange(n_groups * size) % n_groups)
    X = np.column_stack([rng.normal(size=len(group)), rng.normal(size=n_groups)[group], group])
    score = X[:, :2] @ [0.7, -0.4] - 0.3 + scale * rng.normal(size=n_groups)[group]
    return X, FAMILIES[name][1](score, 1.5).rvs(random_state=1).astype(float)


def by_group(name, b, X, y, weights=1.0):
    """Each group's log-likelihood at the intercept, slopes, scale and any log-parameter in b."""
    scores = (b[0] + X[:, :2] @ b[1:3])[:, None] + b[3] * GRID
    law = FAMILIES[name][1](scores, np.exp(b[-1]))
    rows = (law.logpmf if hasattr(law.dist, "pmf") else law.logpdf)(y[:, None])
    sums = np.zeros((int(X[:, 2].max()) + 1, len(GRID)))
    np.add.at(sums, X[:, 2].astype(int), rows * np.reshape(weights, (-1, 1)))
    return logsumexp(sums + stats.norm.logpdf(GRID), axis=1) + np.log(GRID[1] - GRID[0])


def differences(function, at, step=1e-3):
    moves = step * np.eye(len(at))
    return np.array([function(at + move) - function(at - move) for move in moves]) / (2 * step)


def newton_step_and_errors(function, at):
    covariance = np.linalg.inv(-differences(lambda b: differences(function, b), at))
    return covariance @ differences(function, at), np.sqrt(covariance.diagonal())


def fitted(name, X, y, weights=None, priors=(), **options):
    prior = {2: RANDOM, "*": Flat()} | dict(priors)
    model = MAPRegression(FAMILIES[name][0], prior, categorical_features=[2], **options)
    return model.fit(X, y, weights)


def parameters(name, model):
    parameter = FAMILIES[name][2]
    free = [np.log(getattr(model.likelihood_, parameter))] if parameter else []
    return np.r_[model.intercept_, model.coef_[:2], model.prior_[2].scale, free]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("weighted", [False, True])
def test_one_grouping_column_gives_the_exact_integrals_peak(name, weighted):
    X, y = panel(name)
    weights = np.arange(len(y)) % 3 * 1.0 if weighted else np.ones(len(y))
    model = fitted(name, X, y, weights, weight_type="frequency")
    found = parameters(name, model)
    step, errors = newton_step_and_errors(lambda b: by_group(name, b, X, y, weights).sum(), found)
    assert_allclose(step / errors, 0, atol=0.03)
    assert_allclose(model.summary().std_error[:3], errors[:3], rtol=0.01)


def test_the_levels_are_their_conditional_modes():
    X, y = panel("binary")
    model = fitted("binary", X, y)
    sums = np.bincount(X[:, 2].astype(int), y - model.predict(X))
    assert_allclose(model.coef_[2:] / model.prior_[2].scale ** 2, sums, atol=1e-7)


@pytest.mark.parametrize("name", ["binary", "gamma"])
@pytest.mark.parametrize(
    ("prior", "log_prior"),
    [
        (Gaussian(1, 0.2), stats.norm(1, 0.2).logpdf),
        (Laplace(scale=0.2), stats.laplace(0, 0.2).logpdf),
        (Laplace(scale=0.01), None),
        (Flat(lower=0.1), None),
        (Fixed(0.5), None),
    ],
    ids=["gaussian", "laplace", "at zero", "bounded", "offset"],
)
def test_other_priors_act_on_the_integrated_likelihood(name, prior, log_prior):
    X, y = panel(name)
    model = fitted(name, X, y, priors={1: prior})
    found = parameters(name, model)
    free = np.arange(len(found)) != (-1 if log_prior else 2)

    def log_posterior(values):
        b = found.copy()
        b[free] = values
        return by_group(name, b, X, y).sum() + (log_prior(b[2]) if log_prior else 0)

    step, errors = newton_step_and_errors(log_posterior, found[free])
    assert_allclose(step / errors, 0, atol=0.03)
    assert log_prior or found[2] == (prior.lower or prior.mean)
    assert model.summary().std_error[1] == pytest.approx(errors[1], rel=0.05)


def test_another_scale_is_learned_from_the_integrated_likelihood():
    X, y = panel("binary")
    learned = fitted("binary", X, y, priors={"*": Gaussian()}, prior_scale="evidence")
    scales = learned.prior_scale_ * np.array([0.8, 1, 1.25])
    given = [fitted("binary", X, y, priors={"*": Gaussian(scale=each)}) for each in scales]
    below, at, above = (model.log_evidence_ for model in given)
    assert at > max(below, above)
    assert_allclose(learned.coef_, given[1].coef_, atol=2e-3)


def test_a_prior_that_follows_the_scale_of_y_follows_its_estimate():
    X, y = panel("student")
    model, wide = (fitted("student", X, y * unit, priors={"*": Gaussian()}) for unit in (1, 1e6))
    assert model.prior_scale_ == pytest.approx(model.likelihood_.scale)
    assert_allclose(wide.coef_ / 1e6, model.coef_, atol=2e-3)


def test_raw_columns_and_a_mean_for_the_levels_change_only_the_intercept():
    X, y = panel("poisson")
    plain = fitted("poisson", X, y)
    moved = fitted(
        "poisson", X * [1e-4, 1e3, 1] + [0, 1e9, 0], y, priors={2: Gaussian(5, "evidence")}
    )
    assert_allclose(moved.coef_[:2] * [1e-4, 1e3], plain.coef_[:2], atol=1e-3)
    assert_allclose(moved.coef_[2:] - 5, plain.coef_[2:], atol=1e-3)
    errors = moved.summary().std_error[1:3] * [1e-4, 1e3]
    assert_allclose(errors, plain.summary().std_error[1:3], rtol=1e-3)


@pytest.mark.parametrize("name", ["binary", "negative binomial"])
def test_groups_that_do_not_differ_give_the_plain_fit(name):
    X, y = panel(name, 20, 3, 0.0)
    X = np.column_stack([np.tile(X[:, :2], (10, 1)), np.arange(10).repeat(len(y))])
    model = fitted(name, X, np.tile(y, 10))
    plain = MAPRegression(FAMILIES[name][0], "flat").fit(X[:, :2], np.tile(y, 10))
    assert model.converged_
    assert model.prior_[2].scale < 1e-6
    assert_allclose(model.coef_[:2], plain.coef_, atol=1e-4)
    assert_allclose(model.summary().std_error[:3], plain.summary().std_error, rtol=0.05)


def test_counts_without_overdispersion_have_an_infinite_shape():
    X, y = panel("binary")
    model = fitted("negative binomial", X, y + 2)
    assert model.likelihood_.shape == np.inf
    assert_allclose(model.coef_, fitted("poisson", X, y + 2).coef_, atol=1e-3)


def test_a_separated_fixed_column_is_reported():
    X, y = panel("binary")
    with pytest.warns(ConvergenceWarning, match="separated"):
        fitted("binary", np.column_stack([X[:, 0], y * (X[:, 1] > 1), X[:, 2]]), y)


@pytest.mark.parametrize("name", ["binary", "gamma"])
def test_clustered_errors_are_the_sandwich_of_the_integrated_scores(name):
    X, y = panel(name)
    model = fitted(name, X, y)
    found = parameters(name, model)
    clusters = np.arange(120) // 2

    def by_cluster(b):
        return np.bincount(clusters, by_group(name, b, X, y))

    scores = differences(by_cluster, found)
    bread = np.linalg.inv(differences(lambda b: differences(by_cluster, b).sum(axis=1), found))
    expected = np.sqrt(np.diag(bread @ scores @ scores.T @ bread) * 60 / 59)
    table = model.summary(X, y, method="sandwich", groups=clusters[X[:, 2].astype(int)])
    assert_allclose(table.std_error[:3], expected[:3], rtol=0.02)


def test_a_profile_is_that_of_the_integrated_likelihood():
    X, y = panel("binary")
    model = fitted("binary", X, y)
    found = parameters("binary", model)
    table = model.summary(X, y, method="profile")
    for end in table.lower[1], table.upper[1]:
        rest = optimize.minimize(
            lambda b, end=end: -by_group("binary", np.insert(b, 1, end), X, y).sum(),
            np.delete(found, 1),
        )
        drop = by_group("binary", found, X, y).sum() + rest.fun
        assert 2 * drop == pytest.approx(stats.chi2(1).ppf(0.95), abs=0.03)
    assert_allclose(table.lower[3:], model.summary().lower[3:])


def laplaces_approximation(log_density, fixed, Z):
    """With scores `fixed` + Z @ v, shaped (n_scores, n_rows), for a standard normal v."""
    n_scores = len(fixed)
    steps = 1e-3 * np.eye(n_scores)[:, :, None]

    def gradient(scores):
        return np.array([log_density(scores + h) - log_density(scores - h) for h in steps]) / 2e-3

    v = np.zeros(Z.shape[2])
    for _ in range(12):
        scores = fixed + Z @ v
        W = np.array([gradient(scores - h) - gradient(scores + h) for h in steps]) / 2e-3
        precision = np.eye(len(v)) + np.tensordot(Z, np.einsum("kli,lij->kij", W, Z), ([0, 1],) * 2)
        v += np.linalg.solve(precision, np.tensordot(gradient(scores), Z, 2) - v)
    return log_density(scores).sum() - v @ v / 2 - np.linalg.slogdet(precision)[1] / 2


@cache
def crossed():
    rng = np.random.default_rng(3)
    codes = np.array([rng.integers(0, size, 240) for size in (5, 24, 8)])
    x = rng.normal(size=240)
    score = 0.5 * x + sum(0.8 * rng.normal(size=24)[each] for each in codes)
    return np.column_stack([x, *codes]), score, [np.eye(c.max() + 1)[c] for c in codes]


@pytest.mark.parametrize("name", ["binary", "gamma"])
def test_three_crossed_columns_give_the_peak_of_laplaces_approximation(name):
    X, score, dummies = crossed()
    likelihood, law, parameter = FAMILIES[name]
    y = law(score, 0.5).rvs(random_state=0).astype(float)
    prior = {0: Flat(), 1: RANDOM, 2: RANDOM, 3: RANDOM}
    model = MAPRegression(likelihood, prior, categorical_features=[1, 2, 3]).fit(X, y)
    free = [np.log(model.likelihood_.dispersion)] if parameter else []
    found = np.r_[
        model.intercept_, model.coef_[0], [model.prior_[j].scale for j in (1, 2, 3)], free
    ]

    def log_likelihood(b):
        def log_density(scores):
            if parameter:
                return stats.gamma.logpdf(y, np.exp(-b[-1]), scale=np.exp(b[-1] + scores[0]))
            return y * scores[0] - np.logaddexp(0, scores[0])

        Z = np.hstack([scale * each for scale, each in zip(b[2:5], dummies, strict=True)])
        return laplaces_approximation(log_density, (b[0] + b[1] * X[:, 0])[None], Z[None])

    step, errors = newton_step_and_errors(log_likelihood, found)
    assert_allclose(step / errors, 0, atol=0.02)
    assert_allclose(model.summary().std_error[:2], errors[:2], rtol=0.01)


def test_three_classes_give_the_peak_of_laplaces_approximation():
    X, score, dummies = crossed()
    y = (np.outer(score, [1, 0, -1]) + np.random.default_rng(0).gumbel(size=(240, 3))).argmax(
        axis=1
    )
    model = MAPLogisticRegression({0: Flat(), 1: RANDOM}, categorical_features=[1])
    model.fit(X[:, [0, 2]], y)
    raw = np.column_stack([model.intercept_, model.coef_[:, 0]])
    found = np.r_[(raw[1:] - raw[0]).ravel(), model.prior_[1].scale]

    def log_likelihood(b):
        fixed = np.r_[0, 0, b[:4]].reshape(3, 2) @ [np.ones(240), X[:, 0]]
        Z = np.kron(np.eye(3), b[4] * dummies[1]).reshape(3, 240, -1)
        return laplaces_approximation(lambda s: log_softmax(s, axis=0)[y, np.arange(240)], fixed, Z)

    step, errors = newton_step_and_errors(log_likelihood, found)
    assert_allclose(step / errors, 0, atol=0.02)
    table = model.summary(reference=0)
    assert_allclose(table.std_error.reshape(2, -1)[:, :2].ravel(), errors[:4], rtol=0.01)


@pytest.mark.parametrize("groups", [["g"], ["g", "h"]])
@pytest.mark.parametrize("name", ["binary", "negative binomial"])
def test_dask_gives_the_same_fit(name, groups):
    pd, dd = pytest.importorskip("pandas"), pytest.importorskip("dask.dataframe")
    X, y = panel(name)
    frame = pd.DataFrame({"x": X[:, 0] + 1e4, "g": X[:, 2].astype(int), "h": (X[:, 1] > 0.3) * 1})
    frame = frame.astype({"g": "category", "h": "category"})
    prior = dict.fromkeys(groups, RANDOM) | {"*": Flat()}
    lazy = dd.from_pandas(frame.assign(y=y), npartitions=3)
    expected = MAPRegression(FAMILIES[name][0], prior).fit(frame, y).summary()
    found = MAPRegression(FAMILIES[name][0], prior).fit(lazy[list(frame)], lazy["y"]).summary()
    assert_allclose(found.estimate[1:], expected.estimate[1:], atol=1e-4)
    assert_allclose(found.std_error, expected.std_error, rtol=1e-3)


@pytest.mark.parametrize("columns", [[2], [2, 3]], ids=["quadrature", "laplace"])
def test_quasi_poisson_finds_its_dispersion_in_pairs(columns):
    rng = np.random.default_rng(0)
    X = panel("poisson", 1000, 2)[0]
    mean = np.exp(0.5 * X[:, 0] + rng.normal(size=1000)[X[:, 2].astype(int)])
    X = np.column_stack([X, np.arange(len(X)) % 7])
    prior = dict.fromkeys(columns, RANDOM) | {"*": Flat()}
    model = MAPRegression(Poisson(None), prior, categorical_features=columns)
    model.fit(X, 2 * rng.poisson(mean / 2))
    assert model.likelihood_.dispersion == pytest.approx(2, rel=0.15)
    assert model.prior_[2].scale == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize(
    ("size", "columns", "rough"), [(2, [2], 0), (2, [2, 3], 1), (20, [2, 3], 0)]
)
def test_a_note_says_where_laplaces_approximation_is_rough(size, columns, rough):
    X, y = panel("binary", 300, size, 2.0)
    model = MAPLogisticRegression(dict.fromkeys(columns, RANDOM), categorical_features=columns)
    notes = model.fit(np.column_stack([X, np.arange(len(y)) % 7]), y).summary().notes
    assert sum("Laplace's approximation" in note for note in notes) == rough


def test_groups_that_are_all_alike_within_warn():
    X, _ = panel("binary", 60, 6)
    with pytest.warns(ConvergenceWarning, match="cannot be integrated out accurately|separated"):
        fitted("binary", X, X[:, 2] % 2)


def test_too_many_other_coefficients_leave_the_joint_mode_with_a_warning(monkeypatch):
    monkeypatch.setattr("mapreg._fit.mixed.effects.MAX_FIXED", 2)
    with pytest.warns(UserWarning, match="joint mode.*limited to 2 other"):
        fitted("binary", *panel("binary"))


def test_a_few_large_groups_get_the_interval_of_a_t_test_on_their_means():
    rng = np.random.default_rng(0)
    group = np.arange(6).repeat(200)
    y = rng.poisson(np.exp(5 + rng.normal(size=6)[group]))
    model = MAPRegression("poisson", {0: Flat(), 1: RANDOM}, categorical_features=[1])
    table = model.fit(np.column_stack([group % 2, group]), y).summary()
    means = np.log(np.bincount(group, y))
    expected = stats.ttest_ind(means[1::2], means[::2]).confidence_interval()
    assert_allclose([table.lower[1], table.upper[1]], expected, atol=0.005)


def test_a_hundred_binary_pairs_have_nearly_normal_intervals():
    df = fitted("binary", *panel("binary", 100, 2, 2.5)).summary().df[2]
    assert stats.t.ppf(0.975, df) < 1.05 * stats.norm.ppf(0.975)


def test_a_small_table_has_the_exact_integrals_errors_and_a_stream_can_follow():
    X, y = panel("binary", 35, 2, 2.0)
    model = fitted("binary", X, y)
    found = parameters("binary", model)
    errors = newton_step_and_errors(lambda b: by_group("binary", b, X, y).sum(), found)[1]
    assert_allclose(model.summary().std_error[:3], errors[:3], rtol=0.01)
    with pytest.warns(UserWarning, match="bias this stream"):
        model.partial_fit(X[:3], y[:3])
    assert model.prior_[2].scale == pytest.approx(found[3], rel=0.3)


@pytest.mark.parametrize(("name", "factor"), [("poisson", 1e9), ("student", 1e3)])
def test_groups_that_are_all_but_known_give_the_errors_of_their_means(name, factor):
    rng = np.random.default_rng(0)
    X = panel(name, 30, 10)[0]
    effects = rng.normal(size=30)
    score = effects[X[:, 2].astype(int)]
    y = (
        rng.poisson(factor * np.exp(score))
        if name == "poisson"
        else factor * score + rng.standard_t(5, 300)
    )
    model = fitted(name, X, y, priors={1: Fixed(0)})
    unit = 1 if name == "poisson" else factor
    assert model.prior_[2].scale == pytest.approx(unit * effects.std(), rel=1e-3)
    assert model.summary().std_error[0] == pytest.approx(unit * effects.std() / 30**0.5, rel=1e-3)


@pytest.mark.parametrize(("likelihood", "unit"), [("poisson", 1), (Poisson(None), 2)], ids=repr)
def test_crossed_counts_that_span_many_magnitudes(likelihood, unit):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(0, size, 3000) for size in (300, 4, 30)])
    effects = 3 * rng.normal(size=300)
    mean = np.exp(2 + effects[X[:, 0]] + 0.7 * rng.normal(size=30)[X[:, 2]])
    model = MAPRegression(
        likelihood, dict.fromkeys(range(3), RANDOM), categorical_features=[0, 1, 2]
    )
    model.fit(X, unit * rng.poisson(mean / unit))
    assert model.prior_[0].scale == pytest.approx(effects.std(), rel=0.05)
    assert model.likelihood_.dispersion == pytest.approx(unit, rel=0.1)
