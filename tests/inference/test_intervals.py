"""Summaries, profiles and prediction intervals."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special, stats
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mapreg import (
    MAPLinearRegression,
    MAPLogisticRegression,
    MLELinearRegression,
    predict_interval,
)
from mapreg.priors import Gaussian, Laplace

RNG = np.random.default_rng(2)
X = RNG.normal(2, 1, size=(30, 2))
Y = X @ [1, -0.2] + RNG.normal(size=30)
LABELS, THREE = Y > 1.5, np.digitize(Y, [1, 2])
DESIGN = np.column_stack([np.ones(30), X])
DROP = stats.chi2.ppf(0.95, 1) / 2


def test_the_mles_intervals_are_the_classical_ones():
    estimate, squares, *_ = np.linalg.lstsq(DESIGN, Y, rcond=None)
    covariance = squares / 27 * np.linalg.inv(DESIGN.T @ DESIGN)
    model, error = MLELinearRegression().fit(X, Y), np.sqrt(covariance.diagonal())
    for method in "auto", "profile":
        table = model.summary(X, Y, level=0.8, method=method)
        assert_allclose([table.estimate, table.std_error], [estimate, error])
        assert_allclose(
            [table.lower, table.upper], stats.t.interval(0.8, 27, estimate, error), 1e-5
        )
    std = np.sqrt(squares / 27 + ((DESIGN @ covariance) * DESIGN).sum(axis=1))
    for rows in X, sparse.csc_array(X), X.tolist():
        assert_allclose(model.predict(rows, return_std=True), [DESIGN @ estimate, std])
        assert_allclose(
            predict_interval(model, rows), stats.t.interval(0.95, 27, DESIGN @ estimate, std)
        )


@pytest.mark.parametrize("n_columns", [8, 200])
def test_a_ridge_has_satterthwaites_degrees_of_freedom(n_columns):
    rows = np.random.default_rng(0).normal(size=(30, n_columns))
    table, rows = MAPLinearRegression(alpha=5).fit(rows, Y).summary(), rows - rows.mean(axis=0)
    rest = np.linalg.inv(np.eye(30) + rows @ rows.T / 5) - 1 / 30
    reach = stats.t.ppf(0.975, rest.trace() ** 2 / (rest @ rest).trace())
    assert_allclose(table.upper, table.estimate + reach * table.std_error)


def test_a_lassos_intervals_cover_with_the_noise_estimated():
    rng, coefficients, targets = np.random.default_rng(0), [], []
    for _ in range(250):
        coef, rows = rng.laplace(size=6), rng.normal(size=(55, 6))
        y = rows @ coef + 2 * rng.normal(size=55)
        model = MAPLinearRegression(Laplace(0, 1)).fit(rows[:15], y[:15])
        table, (lower, upper) = model.summary(level=0.9), predict_interval(model, rows[15:], 0.9)
        coefficients.append((table.lower[1:] < coef) & (coef < table.upper[1:]))
        targets.append((lower < y[15:]) & (y[15:] < upper))
    assert_allclose([np.mean(coefficients), np.mean(targets)], 0.9, atol=0.025)


def profile_drop(loss, start, j, value, bounds):
    """How far the best loss rises when parameter j is held at this value."""
    held = [(value, value) if k == j else own for k, own in enumerate(bounds)]
    options = {"method": "SLSQP", "tol": 1e-13}
    best, fit = (optimize.minimize(loss, start, bounds=b, **options) for b in (bounds, held))
    return fit.fun - best.fun


@pytest.mark.parametrize(
    ("prior", "penalty", "least"),
    [
        (Gaussian(0, 2.5), lambda w: w @ w / 12.5, None),
        (Laplace(0, 1, lower=0), np.sum, 0),
    ],
)
def test_a_profile_ends_where_the_log_posterior_has_dropped(prior, penalty, least):
    y, weights = X[:, 0] > 2, 1 + np.arange(30) % 2

    def loss(theta):
        return penalty(theta[1:]) - weights * (1 + y) @ special.log_expit(
            (2 * y - 1) * (DESIGN @ theta)
        )

    model = MAPLogisticRegression(prior, class_weight={False: 1, True: 2}).fit(X, y, weights)
    table = model.summary(X, y, method="profile", sample_weight=weights)
    bounds = [(None, None), (least, None), (least, None)]
    for j in range(3):
        for end in table.lower[j], table.upper[j]:
            drop = profile_drop(loss, table.estimate, j, end, bounds)
            assert drop < DROP if end == least else drop == pytest.approx(DROP, abs=1e-4)


def test_a_softmaxs_profile_is_of_its_contrasts():
    def loss(theta):
        runs = theta.reshape(2, 3)
        score = DESIGN @ np.vstack([runs, -runs.sum(axis=0)]).T
        return -special.log_softmax(score, axis=1)[np.arange(30), THREE].sum()

    table = MAPLogisticRegression("flat").fit(X, THREE).summary(X, THREE, method="profile")
    for j in 0, 4:
        drop = profile_drop(loss, table.estimate[:6], j, table.upper[j], [(None, None)] * 6)
        assert drop == pytest.approx(DROP, abs=1e-4)


def test_a_separated_profile_is_one_sided():
    x, y = np.repeat([[0], [1]], [20, 5], axis=0), np.r_[np.arange(20) % 2, np.ones(5)]
    with pytest.warns(ConvergenceWarning):
        table = MAPLogisticRegression("flat").fit(x, y).summary(x, y, method="profile")

    def loss(intercept):
        return -special.log_expit((2 * y - 1) * (intercept + table.lower[1] * x[:, 0])).sum()

    assert optimize.minimize_scalar(loss).fun == pytest.approx(20 * np.log(2) + DROP, abs=1e-4)
    assert table.upper[1] == np.inf
    assert np.isfinite(table.upper[0])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((), {"method": "profile"}, "training data"),
        ((X[1:], LABELS[1:]), {"method": "profile"}, "exactly the X, y and sample_weight"),
        ((X, THREE), {"method": "profile"}, "classes"),
        ((X * np.nan, LABELS), {"method": "profile"}, "NaN"),
        ((), {"method": "wald"}, "'auto', 'profile'"),
        ((), {"level": 95}, "between 0 and 1"),
        ((), {"level": np.nan}, "between 0 and 1"),
    ],
)
def test_a_bad_request_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        MAPLogisticRegression().fit(X, LABELS).summary(*data, **options)


def test_odds_ratios_are_exponentials():
    model = MAPLogisticRegression().fit(X, LABELS)
    table, ratios = model.summary(), model.summary(exponentiate=True)
    assert_allclose([ratios.estimate, ratios.lower], np.exp([table.estimate, table.lower]))
    assert "Odds ratios" in str(ratios)
    assert not MLELinearRegression().fit(X, Y).summary(exponentiate=True).odds_ratios


def test_the_table_names_its_method_and_keeps_names_as_text(monkeypatch):
    names = ["<b>a&b</b>", "two\nlines"]
    frame = pytest.importorskip("pandas").DataFrame(X, columns=names)
    model = MAPLogisticRegression("laplace").fit(frame, LABELS)
    table = model.summary()
    assert "expectation propagation" in str(table)
    assert len(str(table).partition("std_error")[2].splitlines()) == 5
    assert "profile" in model.summary(frame, LABELS, method="profile")._repr_html_()
    assert "<th>&lt;b&gt;a&amp;b&lt;/b&gt;</th>" in table._repr_html_()
    assert list(table.to_frame().index) == ["intercept", *names]
    assert list(table.to_frame()) == ["estimate", "std_error", "lower", "upper"]
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="needs pandas"):
        table.to_frame()


def test_a_probability_is_bounded_on_the_log_odds():
    model = MAPLogisticRegression().fit(X, LABELS)
    std = np.sqrt(((DESIGN @ model.posterior_.covariance) * DESIGN).sum(axis=1))
    expected = special.expit(stats.norm.interval(0.9, model.decision_function(X), std))
    assert_allclose(predict_interval(model, X, 0.9), expected)


def test_each_classs_probability_is_bounded_as_the_draws_are():
    model = MAPLogisticRegression().fit(X, THREE, sample_weight=30)
    runs = model.posterior_.sample(20_000, 0).reshape(-1, 3, 3)
    shares = special.softmax(DESIGN @ runs.transpose(0, 2, 1), axis=2)
    assert_allclose(
        predict_interval(model, X, 0.9), np.quantile(shares, [0.05, 0.95], 0), atol=5e-3
    )


@pytest.mark.parametrize("y", [Y, Y[:, None], np.c_[Y, -Y]], ids=np.shape)
@pytest.mark.parametrize("make", [MLELinearRegression, MAPLinearRegression])
def test_intervals_have_the_shape_of_predictions(make, y):
    model = make().fit(X, y)
    (mean, std), (lower, upper) = model.predict(X, return_std=True), predict_interval(model, X)
    assert mean.shape == std.shape == lower.shape
    assert_allclose((lower + upper) / 2, mean)


def test_intervals_pass_through_wrappers():
    inner = make_pipeline("passthrough", MAPLinearRegression())
    search = GridSearchCV(make_pipeline(StandardScaler(), inner), {}, cv=2)
    scaled = StandardScaler().fit_transform(X)
    expected = predict_interval(MAPLinearRegression().fit(scaled, Y), scaled)
    for unfitted in search, inner:
        with pytest.raises(NotFittedError):
            predict_interval(unfitted, X)
    assert_array_equal(predict_interval(FrozenEstimator(search.fit(X, Y)), X), expected)
    with pytest.raises(ValueError, match="NaN"):
        predict_interval(search, X * [1, np.nan])
    with pytest.raises(ValueError, match="refit=True"):
        predict_interval(search.set_params(refit=False).fit(X, Y), X)
    with pytest.raises(ValueError, match="Ridge has no posterior"):
        predict_interval(Ridge().fit(X, Y), X)


def test_a_classifiers_table_says_whose_odds_it_gives():
    X = np.arange(8.0)[:, None]
    model = MAPLogisticRegression().fit(X, ["low", "low", "normal", "low"] + ["normal"] * 4)
    assert "of 'normal' against 'low'" in repr(model.summary(exponentiate=True))
    with pytest.raises(ValueError, match=r"level=0\.9"):
        model.summary(0.9)
