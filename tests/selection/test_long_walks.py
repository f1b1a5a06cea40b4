"""Thousands of levels: walks, group priors, collinear columns, and advice about size."""

import tracemalloc
from decimal import Decimal, localcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone

from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPRegression, predict_interval
from mapreg._planner.plan import Plan
from mapreg.priors import Flat, Gaussian, GroupLaplace, Laplace, RandomWalk


def days(n_levels, n_rows, seen=1.0):
    """Ordered levels, of which only the first share is `seen`, beside a number."""
    pd = pytest.importorskip("pandas")
    rng = np.random.default_rng(0)
    codes, x = rng.integers(int(seen * n_levels), size=n_rows), rng.normal(size=n_rows)
    X = pd.DataFrame({"day": pd.Categorical(codes, range(n_levels), ordered=True), "x": x})
    return X, np.sin(9 * codes / n_levels) + x / 2 + rng.normal(size=n_rows), codes


def smoothed(codes, y, n_levels, step, signs):
    """Whittaker's smoother, by Gaussian elimination with sixty digits."""
    with localcontext(prec=60):
        band, weight = len(signs), Decimal(step) ** -2
        upper = [[Decimal(int(n))] + [0] * (band - 1) for n in np.bincount(codes, None, n_levels)]
        sums = [Decimal(total) for total in np.bincount(codes, y, n_levels)] + [0] * band
        pairs = [(i, j) for i in range(band) for j in range(i, band)]
        for row in range(n_levels - band + 1):
            for i, j in pairs:
                upper[row + i][j - i] += weight * signs[i] * signs[j]
        for row, entries in enumerate(upper):
            for i, j in pairs[band:]:
                if row + j < n_levels:
                    upper[row + i][j - i] -= entries[i] * entries[j] / entries[0]
            for i in range(1, band):
                sums[row + i] -= entries[i] * sums[row] / entries[0]
        for row in reversed(range(n_levels)):
            later = sum(upper[row][i] * sums[row + i] for i in range(1, band))
            sums[row] = (sums[row] - later) / upper[row][0]
    return np.array(sums[:n_levels], dtype=float)


@pytest.mark.parametrize(
    ("order", "step", "seen"),
    [(1, 0.05, 1), (1, 1e4, 1), (1, 1e-9, 0.6), (2, 1e-2, 0.6), (2, 1e-9, 1), (2, 1e-6, 0.1)],
)
def test_a_long_walk_is_the_whittaker_smoother(order, step, seen):
    X, y, codes = days(12_000, 20_000, seen)
    model = MAPLinearRegression(RandomWalk(step, order), noise_scale=1).fit(X[["day"]], y)
    expected = smoothed(codes, y, 12_000, step, [1, -1] if order == 1 else [1, -2, 1])
    assert_allclose(model.intercept_ + model.coef_, expected, rtol=1e-5, atol=1e-6)
    assert abs(model.coef_.mean()) < 1e-6


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("likelihood", "prior"),
    [
        ("normal", RandomWalk(0.1)),
        ("normal", RandomWalk(1e-4, 2)),
        ("normal", RandomWalk("evidence", 2)),
        ("poisson", GroupLaplace(2.0)),
        ("poisson", RandomWalk("evidence")),
    ],
)
def test_the_band_equals_the_whole_matrix(monkeypatch, likelihood, prior, intercept):
    X, y, _ = days(150, 600, seen=0.9)
    y = y if likelihood == "normal" else np.floor(np.exp(y / 2))
    model = MAPRegression(likelihood, {"day": prior, "x": Flat()}, fit_intercept=intercept)
    whole = clone(model).fit(X, y)
    monkeypatch.setattr("mapreg._matrix.coded.GRAM_COLUMNS", 100)
    banded = model.fit(X, y)
    assert banded.posterior_._states[0].levels
    assert_allclose(banded.coef_, whole.coef_, atol=1e-5)
    assert getattr(banded, "log_evidence_", 0) == pytest.approx(getattr(whole, "log_evidence_", 0))
    found, expected = banded.summary(), whole.summary()
    assert_allclose(found.std_error, expected.std_error, rtol=1e-4)
    spent = found.statistics["effective_df"], expected.statistics["effective_df"]
    assert_allclose(*spent, rtol=1e-4)
    assert_allclose(banded.posterior_.covariance, whole.posterior_.covariance, 1e-3, 1e-6)
    assert_allclose(predict_interval(banded, X), predict_interval(whole, X), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize("other", [Flat(), Laplace(0, 0.1)])
def test_products_find_a_stiff_walk_and_its_noise(monkeypatch, n_classes, other):
    X, y, _ = days(200, 3000, seen=0.8)
    y = np.digitize(y, [-0.5, 0.5]) if n_classes else y
    estimator = MAPLogisticRegression if n_classes else MAPLinearRegression
    model = estimator({"day": RandomWalk(1e-3, 2), "x": other}, store_posterior=False)
    expected = clone(model).fit(X, y)
    monkeypatch.setattr("mapreg._planner.costs.MAX_TIED_ENTRIES", 0)
    monkeypatch.setattr("mapreg._matrix.coded.GRAM_COLUMNS", 100)
    monkeypatch.setattr(Plan, "of", classmethod(Plan.of.__wrapped__))  # no plan from the cache
    assert_allclose(model.fit(X, y).coef_, expected.coef_, atol=2e-3)
    if not n_classes:
        assert model.noise_scale_ == pytest.approx(expected.noise_scale_, rel=2e-3)


@pytest.mark.parametrize("prior", [RandomWalk(0.01), GroupLaplace(1.0)])
def test_a_summary_holds_nothing_for_each_pair_of_levels(prior):
    X, y, _ = days(12_000, 30_000)
    tracemalloc.start()
    try:
        model = MAPLinearRegression({"day": prior, "x": Flat()}).fit(X, y)
        errors, peak = model.summary().std_error, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12_000**2
    assert model.noise_scale_ == pytest.approx(1, abs=0.03)
    assert_allclose(model.posterior_.sample(100, 0).std(axis=0).mean(), errors.mean(), rtol=0.05)


def test_two_long_walks_have_a_mode_and_refuse_the_rest():
    X, y, codes = days(6000, 30_000)
    X["hour"] = X["day"].to_numpy()[::-1]
    X["hour"] = X["hour"].astype(X["day"].dtype)
    model = MAPLinearRegression({"day": RandomWalk(0.01), "hour": RandomWalk(0.01), "x": Flat()})
    assert model.fit(X, y).noise_scale_ == pytest.approx(1, abs=0.02)
    assert np.std(model.coef_[codes] - np.sin(9 * codes / 6000)) < 0.1
    with pytest.raises(ValueError, match=r"25,000,000.*12,000 by 6,002 coefficients"):
        model.summary()
    with pytest.raises(ValueError, match=r"evidence is limited to 25,000,000"):
        model.set_params(prior=RandomWalk("evidence")).fit(X, y)


def test_the_evidence_is_refused_at_once_without_the_memory(monkeypatch):
    monkeypatch.setattr("mapreg._planner.costs.COPIES", 10**11)
    X = np.arange(3000.0)[:, None] % 400
    model = MAPLogisticRegression(Gaussian(scale="evidence"), categorical_features=[0])
    with pytest.raises(ValueError, match=r"1,203 coefficients together"):
        model.fit(X, np.arange(3000) % 3)


def firms(seed):
    rng = np.random.default_rng(seed)
    firm, year = np.repeat(np.arange(1200), 5), rng.integers(9, size=6000)
    return rng, firm, year, rng.normal(size=6000), rng.lognormal(size=1200)[firm]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["absorbed", "crossed", "nested", "sum", "far"])
def test_a_combination_of_flat_levels_is_called_collinear(kind, seed):
    rng, firm, year, x, size = firms(seed)
    columns = {"absorbed": size, "crossed": size + np.sin(year), "sum": 10 * size + x / 7}
    last = (columns | {"nested": firm % 7, "far": size + x + 1e7})[kind]
    categories = [0, 1, 3] if kind == "nested" else [0, 1]
    model = MAPRegression("poisson", "flat", categorical_features=categories)
    X, y = np.column_stack([firm, year, x, last]), rng.poisson(np.exp(3 + 0.3 * x))
    with pytest.raises(ValueError, match="collinear"):
        model.fit(X, y, rng.uniform(1, 2, 6000)).summary()


def test_a_nearly_absorbed_column_keeps_its_error():
    rng, firm, _, x, size = firms(0)
    column = size + 1e-4 * x
    model = MAPLinearRegression("flat", noise_scale=1, categorical_features=[0])
    model.fit(np.column_stack([firm, column]), rng.normal(size=6000))
    within = column - np.bincount(firm, column)[firm] / 5
    assert model.summary().std_error[-1] == pytest.approx(1 / np.linalg.norm(within), rel=1e-4)


def test_advice_to_store_the_posterior_states_its_limit():
    X, y = sparse.eye_array(60, 12_000, format="csr"), np.arange(60) % 2
    model = MAPLogisticRegression().fit(X, y)
    with pytest.raises(ValueError, match=r"store_posterior=True.*10,000"):
        model.summary()
    with pytest.raises(ValueError, match=r"store_posterior=True.*5,000.*'diagonal'"):
        model.partial_fit(X, y)
    model.set_params(store_posterior="diagonal").fit(X, y).partial_fit(X, y)


def test_three_classes_fit_a_walk_that_few_rows_see():
    X, y, _ = days(2000, 60)
    labels, model = np.digitize(y, [-0.5, 0.5]), MAPLogisticRegression(RandomWalk(0.01))
    pulls = np.eye(3)[labels] - model.fit(X[["day"]], labels).predict_proba(X[["day"]])
    by_day = np.zeros((2000, 3))
    np.add.at(by_day, X["day"].cat.codes, pulls)
    # At the mode, each step's prior balances the pull of all the rows before it.
    assert_allclose(np.diff(model.coef_).T / 0.01**2, -by_day.cumsum(axis=0)[:-1], atol=1e-3)
