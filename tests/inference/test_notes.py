"""Each note appears when it should, names its columns, and goes away under its own cure."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPRegression
from mapreg.likelihoods import NegativeBinomial, Poisson
from mapreg.priors import Flat, Gaussian, Laplace, MultivariateGaussian, RandomWalk, StudentT

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 3))
Y = X @ [1, -1, 0.5] + RNG.normal(size=100)
LEARNED = Gaussian(scale="evidence")


def notes(model, X=X, y=Y, **options):
    return " ".join(model.fit(X, y, **options).summary().notes)


def test_one_scale_on_unlike_units():
    raw = X * [1000, 1, 500]
    found = notes(MAPLinearRegression(prior_scale="evidence"), raw, Y + 0.9 * X[:, 1])
    assert "decides 'x1', whose" in found
    assert "autoscale" in notes(MAPLinearRegression("laplace", alpha=20), raw)
    assert not notes(MAPLinearRegression(Gaussian(autoscale=True), prior_scale="evidence"), raw)


def test_rare_dummies_are_not_in_other_units():
    codes = np.minimum(np.random.default_rng(0).geometric(0.5, 3000), 11)
    y = np.sin(codes) / 2 + np.random.default_rng(1).normal(size=3000)
    assert not notes(MAPLinearRegression(LEARNED), np.eye(12)[codes], y)


@pytest.mark.parametrize(
    "prior",
    [
        Gaussian(2, 0.2),
        Laplace(2, 0.05),
        Gaussian(0, 1, lower=0),
        Flat(lower=0),
        MultivariateGaussian([2], [[0.04]]),
    ],
)
def test_a_prior_in_conflict(prior):
    assert "prior of 'x1'." in notes(MAPLinearRegression({1: prior, "*": Flat()}))
    assert not notes(MAPLinearRegression({1: StudentT(3, 2, 0.2), "*": Flat()}))


def test_an_earlier_posterior_in_conflict():
    earlier = MAPLinearRegression().fit(X, Y).posterior_
    assert "prior of 'x1'." in notes(MAPLinearRegression(earlier), X, Y + 2 * X[:, 1])
    assert not notes(MAPLinearRegression(earlier))


def test_overdispersed_counts_and_shares():
    counts = np.random.default_rng(0).poisson(np.exp(1 + Y / 2 + np.sin(np.arange(100))))
    model = MAPRegression("poisson")
    assert "overdispersed" in notes(model, X, counts)
    assert not model.summary(X, counts, method="sandwich").notes
    for cure in "negative_binomial", Poisson(dispersion=None):
        assert not notes(MAPRegression(cure), X, counts)
    shares = (50 * expit(Y)).round() / 50
    assert "overdispersed" in notes(MAPRegression("binomial"), X, shares, sample_weight=50)


def test_a_conflict_that_only_a_combination_shows():
    close = MultivariateGaussian([0, 0, 0], 0.01 * (0.9 + 0.1 * np.eye(3)))
    for prior in close, RandomWalk(0.01):
        assert "joint prior of 'x0', 'x1'" in notes(MAPLinearRegression(prior), X, Y - X[:, 2] / 2)
    assert not notes(MAPLinearRegression(RandomWalk(2)))
    twins = np.c_[X[:, 0], X[:, 0] + X[:, 1] / 20]
    noise = Y - X @ [1, -1, 0.5]
    earlier = MAPLinearRegression("flat").fit(twins, noise).posterior_
    assert "conflicts" in notes(MAPLinearRegression(earlier), X[:, :2], X[:, :2].sum(1) + noise)


def test_overdispersed_rates_lead_to_a_cure_that_works():
    rng = np.random.default_rng(0)
    exposure = rng.uniform(50, 150, 100)
    rates = rng.negative_binomial(exposure * np.exp(0.3 * X[:, 0]) / 30, 0.25) / exposure
    for likelihood in "poisson", Poisson(dispersion=None), "negative_binomial":
        model = MAPRegression(likelihood, weight_type="frequency")
        assert "weight_type='precision'" in notes(model, X, rates, sample_weight=exposure)
        assert model.summary().statistics["n_rows"] == 100
    model = MAPRegression(Poisson(dispersion=None), weight_type="precision")
    assert not notes(model, X, rates, sample_weight=exposure)


def test_a_given_shape_that_is_too_large():
    counts = np.random.default_rng(0).negative_binomial(1, 1 / (1 + np.exp(2 + X[:, 0] / 3)))
    assert "overdispersed" in notes(MAPRegression(NegativeBinomial(50)), X, counts)
    assert not notes(MAPRegression(NegativeBinomial(1)), X, counts)


def test_the_header_of_shares_is_that_of_their_counts():
    counts = np.random.default_rng(0).binomial(12, expit(X[:, 0]))
    model = MAPRegression("binomial", "flat").fit(X, counts / 12, sample_weight=12)
    found = model.summary().statistics["log_likelihood"]
    assert found == pytest.approx(stats.binom.logpmf(counts, 12, model.predict(X)).sum())


def test_class_weights_call_for_the_sandwich():
    model = MAPLogisticRegression(class_weight="balanced")
    assert "class_weight" in notes(model, X, Y > 2)
    assert not model.summary(X, Y > 2, method="sandwich").notes


def test_a_rare_column_that_nearly_separates():
    rng = np.random.default_rng(0)
    rows = np.c_[rng.normal(size=2000), np.arange(2000) < 10]
    y = (rng.logistic(rows[:, 0]) > 0) | (rows[:, 1] > 0)
    model = MAPLogisticRegression(prior_scale=10)
    assert "intervals of 'x1' are rough" in notes(model, rows, y)
    grid, others = np.linspace(-10, 50, 6001), model.decision_function(rows[:10] * [1, 0])
    density = expit(others + grid[:, None]).prod(axis=1) * stats.norm.pdf(grid, 0, 10)
    ends = np.interp([0.025, 0.975], density.cumsum() / density.sum(), grid)
    table = model.summary(rows, y)
    assert not table.notes
    np.testing.assert_allclose([table.lower[2], table.upper[2]], ends, atol=table.std_error[2] / 2)


@pytest.mark.parametrize(
    ("scale", "n_rows", "events"), [(2.5, 40, 8), (5, 40, 8), (5, 200, 10), (10, 200, 10)]
)
def test_an_arm_without_events_is_near_its_exact_posterior(scale, n_rows, events):
    rows, y = np.repeat([[0.0], [1]], n_rows, axis=0), np.arange(2 * n_rows) < events
    level, effects = np.linspace(-7, 2, 200)[:, None], np.linspace(-50, 10, 3001)
    logs = events * level - n_rows * (np.logaddexp(0, level) + np.logaddexp(0, level + effects))
    mass = np.exp(logs - logs.max()).sum(axis=0) * stats.norm.pdf(effects, 0, scale)
    mass /= mass.sum()
    table = MAPLogisticRegression(prior_scale=scale).fit(rows, y).summary(rows, y)
    assert 1 / 4 < table.p_value[1] / (2 * mass[effects > 0].sum()) < 4
    assert table.std_error[1] > np.sqrt(mass @ (effects - mass @ effects) ** 2) / 2


def test_clusters_with_an_effect_of_their_own():
    rng, groups = np.random.default_rng(0), np.arange(1200) // 2
    rows = np.c_[groups % 2, groups]
    y = rng.normal(0, 0.7, 600)[groups] + rng.normal(size=1200)
    model = MAPLinearRegression({0: Flat(), 1: LEARNED}, categorical_features=[1]).fit(rows, y)
    table, means = model.summary(rows, y, method="sandwich", groups=groups), y.reshape(300, 2, 2)
    exact = np.sqrt(means.mean(axis=2).var(axis=0, ddof=1).sum() / 300)  # Welch's, of the means
    assert table.std_error[1] == pytest.approx(exact, rel=0.005)
    np.testing.assert_allclose(table.std_error[2:], model.summary().std_error[2:], rtol=0.01)
    model = MAPLinearRegression("flat", categorical_features=[0]).fit(rows[:60, 1:], y[:60])
    table = model.summary(rows[:60, 1:], y[:60], method="sandwich", groups=groups[:60])
    assert "errors of 'x0' are too small" in table.notes[0]


def test_fractional_weights_are_sampling_weights_to_the_sandwich():
    weights = np.random.default_rng(0).lognormal(size=100)
    model = MAPLinearRegression("flat", fit_intercept=False).fit(X, Y, weights)
    bread = np.linalg.inv(X.T * weights @ X)
    left = 1 - weights * np.einsum("ij,jk,ik->i", X, bread, X)
    influence = X @ bread * (weights * (Y - model.predict(X)) / left)[:, None]
    table = model.summary(X, Y, method="sandwich", sample_weight=weights)
    np.testing.assert_allclose(table.std_error, np.linalg.norm(influence, axis=0))


def test_a_learned_scale_at_zero_or_beyond_telling():
    rows = np.c_[np.arange(100) % 4, np.arange(100) // 4 % 5, np.arange(100) % 2]
    y = Y - np.bincount(rows[:, 0], Y)[rows[:, 0]] / 25
    for others in Flat(), LEARNED:
        model = MAPLinearRegression({0: LEARNED, 1: others}, categorical_features=[0, 1])
        assert "for 'x0' is at zero" in notes(model, rows[:, :2], y + rows[:, 1])
    assert not notes(model.set_params(prior="gaussian", prior_scale=1), rows[:, :2], y)
    model = MAPLinearRegression({0: Flat(), 1: LEARNED}, categorical_features=[0, 1])
    assert "for 'x1' is arbitrary" in notes(model, rows[:, ::2])


def test_a_fit_that_stopped_short():
    with pytest.warns(ConvergenceWarning):
        assert "did not reach" in notes(MAPLogisticRegression(max_iter=1), X, Y > 0)


@pytest.mark.parametrize("prior", [Gaussian(0, 0.5), Laplace(0, 0.3), Flat()])
@pytest.mark.parametrize("name", ["normal", "poisson", "binomial"])
def test_true_models_seldom_have_notes(name, prior):
    rng, count = np.random.default_rng(0), 0
    for _ in range(40):
        score = X @ (rng.laplace(0, 0.3, 3) if prior.kink else rng.normal(0, 0.5, 3))
        draws = {"normal": rng.normal(score), "poisson": rng.poisson(np.exp(score))}
        count += bool(
            notes(MAPRegression(name, prior), X, draws.get(name, rng.logistic(score) > 0))
        )
    assert count < 4


def test_markup_in_a_note_or_a_label_stays_text():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=["a", "<i>b</i>", "c"])
    model = MAPLinearRegression({1: Gaussian(2, 0.2), "*": Flat()}).fit(frame, Y)
    page = model.summary(contrasts={"<u>": {"a": 1}})._repr_html_()
    assert "&lt;i&gt;b" in page
    assert "<i>" not in page
    assert "<u>" not in page
