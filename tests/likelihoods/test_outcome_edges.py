"""What is peculiar to ratings, times, shares and excess zeros: their input and their boundaries."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from outcomes import (
    KINDS,
    build,
    differences,
    efron,
    estimates,
    log_likelihood,
    outcome,
    predictions,
    rows,
    timed,
)
from scipy import special, stats
from sklearn.exceptions import ConvergenceWarning

from mapreg import MAPOrdinalRegression, MAPRegression, MAPSurvivalRegression, compare, to_sklearn
from mapreg.likelihoods import Weibull, ZeroInflated

COX = "survival cox"
RATINGS = np.array(["low", "mid", "high", "top"])


@pytest.mark.parametrize("kind", KINDS)
def test_rows_without_weight_change_nothing(kind):
    X, y, _ = rows(kind)
    kept = y != 1 if kind.startswith("ordinal") else np.arange(len(y)) % 4 > 0  # a whole class
    wild = np.where(kept[:, None], X, 1e6)
    model, expected = build(kind).fit(wild, y, 1.0 * kept), build(kind).fit(X[kept], y[kept])
    found = model.summary(wild, y, sample_weight=1.0 * kept, method="sandwich")
    table = expected.summary(X[kept], y[kept], method="sandwich")
    assert found.names == table.names
    assert_allclose([found.estimate, found.std_error], [table.estimate, table.std_error], atol=1e-5)


def test_the_order_is_the_dtypes_and_the_probabilities_are_sorted():
    pd = pytest.importorskip("pandas")
    X, y, _ = rows("ordinal logit")
    labels = pd.Categorical(RATINGS[y], ["unused", *RATINGS], ordered=True)
    model, numbered = (MAPOrdinalRegression().fit(X, each) for each in (labels, y))
    assert list(model.order_) == list(RATINGS)
    assert list(model.classes_) == sorted(RATINGS)
    assert model.summary().names[-1] == "threshold[high|top]"
    assert_allclose(model.predict_proba(X), numbered.predict_proba(X)[:, RATINGS.argsort()])
    with pytest.warns(UserWarning, match="text without an order, so they were sorted"):
        assert list(MAPOrdinalRegression().fit(X, RATINGS[y]).order_) == sorted(RATINGS)


def test_a_stream_takes_its_order_from_classes_and_may_lack_one():
    X, y, _ = rows("ordinal logit")
    X, labels = X[y != 1], RATINGS[y[y != 1]]
    stream = MAPOrdinalRegression().partial_fit(X, labels, classes=list(RATINGS))
    assert list(stream.order_) == list(RATINGS)
    assert_allclose(stream.coef_, MAPOrdinalRegression().fit(X, y[y != 1]).coef_, atol=0.01)
    assert stream.predict_proba(X)[:, stream.classes_ == "mid"].max() < 0.01


def test_two_ordered_classes_export_as_a_logistic_regression():
    X, y, _ = rows("ordinal logit")
    model = MAPOrdinalRegression().fit(X, y > 1)
    assert_allclose(to_sklearn(model).predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    ("kind", "column", "cause"),
    [
        ("ordinal logit", lambda y: y == 3, "separat"),
        ("binomial cloglog", lambda y: y, "separat"),
        (COX, lambda y: ~y["event"], "monotone"),
        (COX, lambda y: y["time"], "monotone"),
        ("survival weibull", lambda y: ~y["event"], "no events"),
        ("survival lognormal", lambda y: np.log(y["time"]), "collapsed"),
        ("beta", special.logit, "collapsed"),
    ],
)
def test_a_likelihood_without_a_maximum_says_why(kind, column, cause):
    X, y, _ = rows(kind)
    with pytest.warns(ConvergenceWarning, match=cause):
        model = build(kind).fit(np.column_stack([X, column(y)]), y)
    assert not model.converged_


@pytest.mark.parametrize("count", ["poisson", "negative_binomial"])
def test_without_extra_zeros_the_fit_is_that_of_the_counts(count):
    X = rows("beta")[0]
    y = np.random.default_rng(0).binomial(6, special.expit(X[:, 0] - 1))  # with too few zeros
    model, counts = (MAPRegression(each, "flat").fit(X, y) for each in (ZeroInflated(count), count))
    assert model.log_likelihood_ == pytest.approx(counts.log_likelihood_, abs=1e-3)
    assert_allclose(model.predict(X), counts.predict(X), rtol=1e-4)
    assert_allclose(model.summary().std_error[:5], counts.summary().std_error, rtol=1e-3)
    assert "extra zero is at its boundary" in str(model.summary())


def test_a_steep_zero_part_is_not_at_its_boundary_but_a_step_has_no_mode():
    rng = np.random.default_rng(0)
    X = rng.exponential(2, (1000, 1)) * (rng.random((1000, 1)) < 0.5)
    counts, model = rng.poisson(6, 1000), MAPRegression(ZeroInflated(columns="all"), "flat")
    model.fit(X, counts * (rng.logistic(size=1000) > 3 - 20 * X[:, 0]))
    assert "boundary" not in str(model.summary())
    with pytest.warns(ConvergenceWarning, match="extra zero may be at its boundary"):
        model.fit(X, y := counts * (X[:, 0] > 1))
    with pytest.raises(ValueError, match="no profile"):
        model.summary(X, y, method="profile")


def test_a_random_effect_enters_the_zero_part_only_if_it_is_listed():
    X, y, _ = rows("inflated poisson")
    X = np.column_stack([X[:, 1], np.arange(len(y)) % 10])
    model = build("inflated poisson", formula="x0 + (1 | x1)").fit(X, y)
    names = [name for name in model.summary().names if name.startswith("zero: ")]
    assert names == ["zero: intercept", "zero: x0"]


def test_a_row_that_moves_the_fit_far_is_left_out_in_earnest():
    X, y, _ = rows(kind := "survival weibull", 40)
    y = y.copy()
    y[0] = True, 3000
    held_out = 0.0
    for test in np.arange(40).reshape(-1, 1):
        b = estimates(build(kind).fit(np.delete(X, test, 0), np.delete(y, test)))
        held_out += log_likelihood(kind, b, X[test], y[test])
    assert compare({"": build(kind).fit(X, y)}, X, y).loo == pytest.approx(held_out, abs=2)


def test_the_evidence_peaks_where_the_rows_alone_have_a_negative_curvature():
    rng = np.random.default_rng(0)
    X = np.eye(25).repeat(2, axis=0)
    y = outcome("survival weibull", X @ rng.normal(0, 0.6, 25), rng)
    model = build("survival weibull", "gaussian", prior_scale="evidence").fit(X, y)

    def evidence(scale):
        fit = build("survival weibull", "gaussian", prior_scale=scale).fit(X, y)
        return fit.log_posterior_ + np.linalg.slogdet(fit.posterior_.covariance)[1] / 2

    below, at, above = map(evidence, model.prior_scale_ * np.array([0.998, 1, 1.002]))
    assert at > max(below, above)


@pytest.mark.parametrize("n_levels", [3, 4, 5])
def test_a_level_without_events_is_named_beside_a_frailty(n_levels):
    X, y, _ = rows(COX, 100)
    level = np.where(~y["event"] & (X[:, 0] > 0), 0, 1 + np.arange(100) % (n_levels - 1))
    with pytest.warns(ConvergenceWarning, match="monotone"):
        build(COX, formula="C(x0) + (1 | x1)").fit(np.c_[level, np.arange(100) // 10], y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(4))
def test_coxs_random_slopes_have_modest_variances_in_small_groups(seed):
    rng = np.random.default_rng(seed)
    group, x = np.arange(120) % 12, rng.integers(2, size=120)
    y = outcome(COX, rng.normal(0, 0.7, 12)[group] + x / 2, rng)
    model = build(COX, formula="x0 + (x0 | x1)").fit(np.column_stack([x, group]), y)
    assert 0.01 < model.random_covariance_["x1"].trace() < 5


def test_an_exponentiated_summary_gives_the_scale_itself():
    model = build("survival weibull").fit(*rows("survival weibull")[:2])
    table = model.summary(exponentiate=True)
    assert (table.names[-1], table.estimate[-1]) == (
        "scale",
        pytest.approx(model.likelihood_.scale),
    )


@pytest.mark.parametrize("kind", ["beta", "survival lognormal"])
def test_a_precision_weight_scales_a_rows_spread(kind):
    X, y, weights = rows(kind)
    model = build(kind, weight_type="precision").fit(X, y, weights)

    def plain(b):
        score = b[0] + X @ b[1:5]
        if kind == "beta":
            shapes = weights * np.exp(b[5]) * special.expit([score, -score])
            return stats.beta.logpdf(y, *shapes).sum()
        law = stats.lognorm(np.exp(b[5]) / weights**0.5, scale=np.exp(score))
        return np.where(y["event"], law.logpdf(y["time"]), law.logsf(y["time"])).sum()

    assert model.log_likelihood_ == pytest.approx(plain(estimates(model)))
    assert_allclose(differences(plain, estimates(model)), 0, atol=0.01)


def test_a_weibull_of_scale_one_is_a_poisson_count_of_events():
    X, y, _ = rows("survival weibull")
    model = MAPSurvivalRegression(Weibull(scale=1), "flat").fit(X, y)
    rates = MAPRegression("poisson", "flat").fit(X, y["event"] / y["time"], y["time"])
    assert_allclose(estimates(model), -estimates(rates), atol=1e-5)


def test_coxs_baseline_is_efrons():
    X, y, _ = rows(COX)
    model = build(COX).fit(X, y)
    risk, times, hazard = np.exp(X @ model.coef_), np.unique(y["time"]), []
    for time in times:
        tied = risk[y["event"] & (y["time"] == time)]
        gone = np.linspace(0, tied.sum(), len(tied), endpoint=False)
        hazard.append((1 / (risk[y["time"] >= time].sum() - gone)).sum())
    assert_allclose(model.predict_survival(X, times), np.exp(-np.outer(risk, np.cumsum(hazard))))
    assert (model.predict_survival(X, 0) == 1).all()


def test_fractional_weights_share_their_mean_among_tied_events():
    X, y, weights = rows(COX)
    weights = weights / 2.5
    model = MAPSurvivalRegression(prior="flat").fit(X, y, weights)

    def plain(b):
        risk, total = weights * np.exp(X @ b), (weights * y["event"]) @ X @ b
        for time in np.unique(y["time"][y["event"]]):
            tied = y["event"] & (y["time"] == time)
            gone = np.linspace(0, risk[tied].sum(), tied.sum(), endpoint=False)
            total -= weights[tied].mean() * np.log(risk[y["time"] >= time].sum() - gone).sum()
        return total

    assert model.log_likelihood_ == pytest.approx(plain(model.coef_))
    assert_allclose(differences(plain, model.coef_), 0, atol=1e-3)


@pytest.mark.parametrize("wild", [1e6, 1e9])
def test_a_wild_entry_that_agrees_with_cox_changes_nothing(wild):
    X, y, _ = rows(COX)
    first = np.append(y, timed([True], [0.0]))
    model = build(COX).fit(np.vstack([X, [wild, 0, 0, 0]]), first)
    assert_allclose(model.coef_, build(COX).fit(X, y).coef_, atol=1e-4)
    assert np.isfinite(predictions(model, X)).all()


def test_coxs_rows_are_never_split_and_take_linear_memory():
    rng = np.random.default_rng(0)
    X = 1.0 * (rng.random((200_000, 3)) < 0.4)  # so few distinct rows that others' would be merged
    y = timed(rng.random(len(X)) < 0.7, rng.exponential(np.exp(-X[:, 0])))
    tracemalloc.start()
    model = build(COX).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80 * 8 * len(X)
    assert model.log_likelihood_ == pytest.approx(efron(X @ model.coef_, y), rel=1e-10)
    gradient = differences(lambda b: log_likelihood(COX, b, X, y), model.coef_)
    assert_allclose(gradient * model.summary().std_error, 0, atol=1e-3)


def test_the_concordance_counts_every_pair():
    X, y, weights = rows(COX)
    X = X.round()  # for equal risks
    model = build(COX).fit(X, y)
    time, event, risk = y["time"], y["event"], model.predict(X)
    outlived = (time[:, None] < time) | ((time[:, None] == time) & ~event)
    pairs = np.outer(weights * event, weights) * outlived
    right = (np.sign(risk[:, None] - risk) + 1) / 2
    assert model.score(X, y, weights) == pytest.approx((pairs * right).sum() / pairs.sum())


def test_a_saved_cox_model_holds_no_censored_time():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(50, 2)), timed(rng.random(50) < 0.5, rng.exponential(size=50))
    saved = pickle.dumps(build(COX).fit(X, y))
    assert not any(each.tobytes() in saved for each in np.append(X, y["time"][~y["event"]]))


@pytest.mark.parametrize(
    ("kind", "y", "message"),
    [
        (COX, timed([True, False], [-1.0, 2.0]), "negative|-1"),
        ("survival weibull", timed([True, False], [0.0, 2.0]), "row 0"),
        (COX, timed([1, 0], [1.0, 2.0]), "boolean"),
        (COX, timed([False, False], [1.0, 2.0]), "no events"),
        (COX, timed([True, False], [1.0, np.nan]), "NaN"),
        (COX, [1.0, 2.0], "two fields"),
        ("ordinal logit", [1, 1], "class"),
        ("beta", [0.5, 1.0], "row 1"),
        ("inflated poisson", [1, -1], "row 1"),
    ],
)
def test_a_bad_y_is_named(kind, y, message):
    with pytest.raises(ValueError, match=message):
        build(kind, "gaussian").fit([[0.0], [1.0]], y)


@pytest.mark.parametrize(
    ("model", "method", "message"),
    [
        (build(COX), "partial_fit", "not a sum over rows"),
        (build(COX, "gaussian", store_posterior="diagonal"), "fit", "not a sum over rows"),
        (build("survival weibull", "gaussian", store_posterior="diagonal"), "fit", "one linear"),
        (build("survival weibull", fit_intercept=False), "fit", r"nothing of 'log\(scale\)'"),
        (MAPRegression("cox"), "fit", "MAPSurvivalRegression"),
    ],
)
def test_a_refusal_says_why(model, method, message):
    X = rows(COX)[0]
    with pytest.raises(ValueError, match=message):
        getattr(model, method)(X, outcome(COX, X[:, 0], np.random.default_rng(0)))
