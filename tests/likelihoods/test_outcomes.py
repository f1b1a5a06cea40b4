"""Links, shares, excess zeros, ratings and times on every route, against their definitions."""

import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from outcomes import (
    KINDS,
    SUMS,
    build,
    differences,
    estimates,
    information,
    log_densities,
    log_likelihood,
    outcome,
    predictions,
    rows,
    split,
)
from scipy import sparse, special, stats
from sklearn.base import clone, is_classifier
from sklearn.model_selection import KFold

from mapreg import compare, marginal_effects, predict_interval, prior_scale_grid, to_sklearn
from mapreg._wrappers.residuals import means_and_residuals
from mapreg.priors import Cauchy, Fixed, Flat, Gaussian, GroupLaplace, Laplace, RandomWalk

every_kind = pytest.mark.parametrize("kind", KINDS)
every_sum = pytest.mark.parametrize("kind", SUMS)
FOLDS = KFold(3, shuffle=True, random_state=0)


def places(model, *columns):
    """For each predictor that has these columns, their rows in a summary."""
    names = [name.removeprefix("zero: ") for name in model.posterior_.names]
    return np.flatnonzero(np.isin(names, columns)).reshape(-1, len(columns))


@every_kind
def test_the_fit_is_the_maximum_and_its_errors_allow_for_every_parameter(kind):
    X, y, weights = rows(kind)
    model = build(kind).fit(X, y, weights)
    table = model.summary()

    def plain(b):
        return log_likelihood(kind, b, X, y, weights)

    assert model.log_likelihood_ == pytest.approx(plain(table.estimate), rel=1e-10)
    assert_allclose(differences(plain, table.estimate) * table.std_error, 0, atol=1e-4)
    covariance = np.linalg.inv(information(plain, table.estimate))
    assert_allclose(table.std_error, np.sqrt(covariance.diagonal()), rtol=1e-4)
    assert table.statistics["aic"] == pytest.approx(2 * (len(covariance) - model.log_likelihood_))
    assert model.coef_.shape == (4,)
    assert_allclose(model.coef_, table.estimate[places(model, "x0", "x1", "x2", "x3")[0]])


@every_kind
@pytest.mark.parametrize("route", ["sparse", "gradient", "sgd", "far", "warm", "float32"])
def test_every_route_reaches_it(kind, route):
    X, y, weights = rows(kind)
    expected = build(kind, "gaussian").fit(X, y, weights)
    model = clone(expected).set_params(random_state=0, warm_start=route == "warm")
    if route in ("gradient", "sgd"):
        model.set_params(solver=route)
    if (kind, route) == ("survival cox", "sgd"):
        with pytest.raises(ValueError, match="Cox is not a sum over rows"):
            model.fit(X, y)
        return
    if route == "warm":
        model.fit(X[:200], y[:200])
    X_as = {"sparse": sparse.csc_array(X), "far": X + 1e6, "float32": X.astype("f")}.get(route, X)
    model.fit(X_as, y, weights)
    assert_allclose(predictions(model, X_as), predictions(expected, X), rtol=1e-3, atol=1e-5)
    slopes = places(model, "x0", "x1")
    assert_allclose(model.summary().std_error[slopes], expected.summary().std_error[slopes], 1e-3)


@every_kind
@pytest.mark.parametrize(
    ("prior", "log_prior"),
    [
        (Cauchy(scale=0.1), lambda b: stats.cauchy.logpdf(b, scale=0.1).sum()),
        (RandomWalk(scale=0.1), lambda b: stats.norm.logpdf(np.diff(b), scale=0.1).sum()),
        (GroupLaplace(groups=[0, 0], scale=0.1), lambda b: -np.linalg.norm(b) * 2**0.5 / 0.1),
    ],
    ids=["cauchy", "walk", "group"],
)
def test_a_prior_covers_its_columns_alone(kind, prior, log_prior):
    X, y, weights = rows(kind)
    model = build(kind, {range(1, 4, 2): prior, "*": Flat()}).fit(X, y, weights)
    covered = places(model, "x1", "x3")

    def log_posterior(b):
        return log_likelihood(kind, b, X, y, weights) + log_prior(b[covered])

    assert_allclose(differences(log_posterior, estimates(model)), 0, atol=0.02)
    assert np.isfinite(model.summary().std_error).all()


@every_kind
@pytest.mark.parametrize("p", [4, 210], ids=["narrow", "working set"])
def test_a_lasso_meets_the_kkt_conditions(kind, p):
    X, y, _ = rows(kind, 300, p)
    model = build(kind, Laplace(scale=1 / 20)).fit(X, y)
    found, slopes = estimates(model), places(model, *model.coef_names_).ravel()
    gradient = differences(lambda b: log_likelihood(kind, b, X, y), found)
    zero = slopes[found[slopes] == 0]
    assert 0 < len(zero) < len(slopes)
    assert (abs(gradient[zero]) <= 20).all()
    gradient[slopes] -= 20 * np.sign(found[slopes])
    assert_allclose(np.delete(gradient, zero), 0, atol=0.02)


@every_kind
def test_thousands_of_sparse_columns_need_only_products(kind):
    rng = np.random.default_rng(0)
    X = sparse.random(3000, 2500, 0.002, "csr", random_state=0)
    y = outcome(kind, X @ rng.normal(0, 0.4, 2500), rng)
    model = build(kind, Gaussian(scale=0.4), zero_columns=None).fit(X, y)
    rest = model._others_[:, 0] if hasattr(model, "_others_") else []
    lead = [model.intercept_] * (not kind.startswith(("ordinal", "survival cox")))
    found = np.r_[lead, model.coef_, rest]
    for move in rng.normal(size=(3, len(found))) / 50:

        def along(t, move=move):
            b = found + t * move
            coef = b[len(lead) :][:2500]
            return log_likelihood(kind, b, X, y) - coef @ coef / (2 * 0.4**2)

        assert abs(differences(along, np.zeros(1), 1e-4)) < 5e-3


@every_kind
def test_the_evidence_is_at_its_peak(kind):
    X, y, _ = rows(kind)
    learned = build(kind, "gaussian", prior_scale="evidence").fit(X, y)

    def laplaces_approximation(scale):
        model = build(kind, Gaussian(scale=scale)).fit(X, y)
        mode, slopes = estimates(model), places(model, *model.coef_names_)
        value = log_likelihood(kind, mode, X, y) + stats.norm.logpdf(mode[slopes], 0, scale).sum()
        assert model.log_posterior_ == pytest.approx(value)
        return value + np.linalg.slogdet(2 * np.pi * model.posterior_.covariance)[1] / 2

    below, at, above = map(laplaces_approximation, learned.prior_scale_ * np.array([0.95, 1, 1.05]))
    assert learned.log_evidence_ == pytest.approx(at, abs=1e-4)
    assert at > max(below, above)


@every_kind
def test_a_formula_equals_its_columns_written_out(kind):
    X, y, _ = rows(kind)
    level = np.digitize(X[:, 3], [-0.2, 0.5])
    table = np.column_stack([X[:, :3], level])
    model = build(kind, formula="x0 * C(x3) + x1 + offset(x2 / 10)").fit(table, y)
    dummies = np.eye(3)[level, 1:]
    written = np.column_stack([X[:, :2], dummies, dummies * X[:, :1], X[:, 2] / 10])
    expected = build(kind, {6: Fixed(1), "*": Flat()}).fit(written, y)
    assert model.log_likelihood_ == pytest.approx(expected.log_likelihood_)
    assert_allclose(predictions(model, table), predictions(expected, written), rtol=1e-4, atol=1e-7)
    errors = (each.summary().std_error[places(each, "x1")] for each in (model, expected))
    assert_allclose(*errors, rtol=1e-4)
    assert not any(name.startswith("zero: offset") for name in model.summary().names)


@every_kind
def test_a_smooth_finds_a_curve(kind):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (1000, 1))
    model = build(kind, formula="s(x0, k=8)", zero_columns=None)
    model.fit(x, outcome(kind, np.cos(2 * x[:, 0]), rng))
    score = model._scores(x).reshape(1000, -1)[:, 0]
    assert np.corrcoef(score, np.cos(2 * x[:, 0]))[0, 1] > 0.97
    assert model.summary().terms["s(x0)"][2] < 1e-10


def grouped(kind, n_groups=60, size=6):
    rng = np.random.default_rng(1)
    group, x = np.arange(n_groups).repeat(size), rng.normal(size=n_groups * size)
    y = outcome(kind, 0.5 * x + rng.normal(0, 0.7, n_groups)[group], rng)
    return np.column_stack([x, group]), y


@every_sum
def test_a_random_intercept_is_integrated_out(kind):
    X, y = grouped(kind)
    model = build(kind, formula="x0 + (1 | x1)", zero_columns=None).fit(X, y)
    table = model.summary()
    fixed = [j for j, name in enumerate(table.names) if "|x1" not in name]
    found = np.append(table.estimate[fixed], model.random_covariance_["x1"] ** 0.5)
    grid = np.linspace(-6, 6, 97)

    def integrated(b):
        score, rest = split(kind, b[:-1], X[:, :1])
        with np.errstate(all="ignore"):
            by_row = log_densities(kind, score + b[-1] * grid[:, None], rest, X, y)
        sums = by_row.reshape(len(grid), 60, -1).sum(axis=2)
        return special.logsumexp(sums.T + stats.norm.logpdf(grid) + np.log(1 / 8), axis=1).sum()

    covariance = np.linalg.inv(information(integrated, found))
    errors = np.sqrt(covariance.diagonal())
    assert_allclose(covariance @ differences(integrated, found) / errors, 0, atol=0.02)
    assert_allclose(table.std_error[fixed], errors[:-1], rtol=0.01)
    assert compare({"": model}, X, y).log_likelihood == pytest.approx(integrated(found), abs=0.01)


@every_kind
def test_a_new_level_is_averaged_over_its_prior(kind):
    X, y = grouped(kind)
    model = build(kind, formula="x0 + (1 | x1)", zero_columns=None).fit(X, y)
    nodes, weights = special.roots_hermitenorm(40)
    moves = nodes * model.random_covariance_["x1"].item() ** 0.5 / model.coef_[0]
    found = predictions(model, [[0.3, -1]])[0]
    at_nodes = predictions(
        model.set_params(handle_unknown="ignore"), np.c_[0.3 + moves, -np.ones(40)]
    )
    assert_allclose(found, weights @ at_nodes / weights.sum(), rtol=2e-3)


@every_kind
def test_crossed_effects_and_slopes_recover_their_scales(kind):
    rng = np.random.default_rng(0)
    one, other, x = rng.integers(40, size=1200), rng.integers(25, size=1200), rng.normal(size=1200)
    effects = rng.normal(0, 0.5, (3, 40))
    y = outcome(kind, effects[0, one] + (0.5 + effects[1, one]) * x + effects[2, other], rng)
    model = build(kind, formula="x0 + (x0 | x1) + (1 | x2)", zero_columns=None)
    found = model.fit(np.column_stack([x, one, other]), y).random_covariance_
    scales = np.sqrt([*found["x1"].diagonal(), found["x2"].item()])
    assert_allclose(scales, [*effects[:2].std(axis=1), effects[2, :25].std()], atol=0.15)


@every_kind
@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
def test_cross_validation_scores_the_held_out_rows(kind, prior):
    X, y, weights = rows(kind, 300)
    scales = [0.01, 0.3, 1e3]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of the grid's ends
        search = build(kind, prior, "CV", prior_scales=scales, cv=FOLDS).fit(X, y, weights)
        plain = build(kind, prior, prior_scale=0.3)
        expected = []
        for train, test in FOLDS.split(X):
            b = estimates(plain.fit(X[train], y[train], weights[train]))
            gain = log_likelihood(kind, b, X, y, weights)
            gain -= log_likelihood(kind, b, X[train], y[train], weights[train])
            expected.append(gain / weights[test].sum() * (1 if is_classifier(plain) else 2))
    assert_allclose(search.cv_scores_[:, 1], expected, rtol=1e-4)
    assert_allclose(search.coef_path_[1], plain.fit(X, y, weights).coef_, atol=1e-4)


@every_kind
@pytest.mark.filterwarnings("ignore:The best score is at the edge")
@pytest.mark.parametrize("formula", [None, "x0 + (1 | x1)"])
def test_a_scorer_is_shown_whole_models(kind, formula):
    X, y = grouped(kind, 24)

    def scoring(model, X, y):
        return (predictions(model, X) ** 2).mean()

    options = {"formula": formula, "zero_columns": None}
    search = build(kind, "gaussian", "CV", prior_scales=[0.5], cv=KFold(2), **options)
    assert np.isfinite(search.fit(X, y).cv_scores_).all()
    search.set_params(scoring=scoring).fit(X, y)
    plain = build(kind, "gaussian", prior_scale=0.5, **options).fit(X[72:], y[72:])
    if kind == "survival cox" and formula:  # whose folds leave a new level at its mean
        plain.set_params(handle_unknown="ignore")
    assert search.cv_scores_[0, 0] == pytest.approx(scoring(plain, X[:72], y[:72]), rel=2e-3)


@every_kind
def test_automatic_grids_hold_a_good_scale(kind):
    X, y, _ = rows(kind, 200, 12)
    search = build(kind, "gaussian", "CV", prior_scales=10).fit(X, y)
    grid = prior_scale_grid(build(kind, "gaussian"), X, y)
    assert 0.05 < search.prior_scale_ < 1
    assert grid[0] < search.prior_scale_ < grid[-1]
    with pytest.warns(UserWarning, match="is so small"):
        build(kind, "gaussian", prior_scale=1e-3).fit(*rows(kind)[:2])


@every_kind
def test_marginal_effects_are_slopes_of_the_predictions(kind):
    X, y, _ = rows(kind)
    model = build(kind).fit(X, y)
    predict = getattr(model, "predict_proba", model.predict)
    step = 1e-4 * np.eye(4)[1]
    slopes = np.ravel((predict(X + step) - predict(X - step)).mean(axis=0) / 2e-4)
    table = marginal_effects(model, X, [1])
    assert_allclose(table.estimate, slopes, rtol=1e-4, atol=1e-7)

    far = marginal_effects(build(kind).fit(X + 1e6, y), X + 1e6, [1])
    assert_allclose([far.estimate, far.std_error], [table.estimate, table.std_error], 1e-3, 1e-6)

    draws, likelihood = [], model._fitted_likelihood()
    for b in model.posterior_.sample(400, random_state=0):
        raw = model.posterior_._states[0].origin.layout.table(b)
        above, below = (raw[:, :1] + raw[:, 1:] @ (X + way * step).T for way in (1, -1))
        rise = likelihood.expected_value(above) - likelihood.expected_value(below)
        draws.append(rise.mean(axis=-1) / 2e-4)
    assert_allclose(table.std_error, np.ravel(np.std(draws, axis=0)), rtol=0.15)


@every_kind
def test_nested_models_are_compared_by_their_likelihoods(kind):
    X, y, _ = rows(kind, 150)
    small, large = (build(kind, formula=formula).fit(X, y) for formula in ("x0", "x0 + x1"))
    table = compare({"small": small, "large": large}, X, y)
    df = [len(each.posterior_.names) for each in (small, large)]
    gain = large.log_likelihood_ - small.log_likelihood_
    assert_allclose(table.df, df)
    assert table.p_value[1] == pytest.approx(stats.chi2.sf(2 * gain, df[1] - df[0]))
    if kind in SUMS:
        held_out = 0.0
        for test in np.arange(150).reshape(-1, 1):
            b = estimates(build(kind).fit(np.delete(X[:, :1], test, 0), np.delete(y, test)))
            held_out += log_likelihood(kind, b, X[test, :1], y[test])
        assert table.loo[0] == pytest.approx(held_out, abs=0.5)


@every_kind
def test_clustered_errors_are_the_sandwich(kind):
    X, y, _ = rows(kind, 200)
    if kind == "survival cox":  # without ties, a weight can be nudged
        y = y.copy()
        y["time"] += np.arange(200) * 1e-6
    model, groups = build(kind).fit(X, y), np.arange(200) % 25
    found = model.summary(X, y, method="sandwich", groups=groups).std_error

    def refitted(weights):
        return estimates(clone(model).set_params(tol=1e-16).fit(X, y, weights[groups]))

    influences = differences(refitted, np.ones(25), 1e-3)
    assert_allclose(found, np.sqrt((influences**2).sum(axis=0) * 25 / 24), rtol=1e-3)
    X, y, _ = rows(kind, 3000)  # the model is true, so the errors without clusters agree
    robust = model.fit(X, y).summary(X, y, method="sandwich").std_error
    assert_allclose(robust, model.summary().std_error, rtol=0.15)


@every_kind
def test_a_profile_ends_where_the_likelihood_has_dropped(kind):
    X, y, _ = rows(kind, 200)
    model = build(kind, zero_columns=None).fit(X, y)
    table = model.summary(X, y, method="profile", contrasts={"": {"x1": 1}})
    for end in table.lower[0], table.upper[0]:
        held = build(kind, {1: Fixed(end), "*": Flat()}, zero_columns=None).fit(X, y)
        assert model.log_likelihood_ - held.log_likelihood_ == pytest.approx(1.9207, abs=1e-3)


@every_kind
def test_residuals_are_normal_and_intervals_cover(kind):
    X, y, _ = rows(kind, 3000)
    model = build(kind).fit(X, y)
    residuals = means_and_residuals(model, X, y, None, None, 0)[2]
    assert abs(residuals.mean()) < 0.08
    assert abs(residuals.std() - 1) < 0.08
    lower, upper = predict_interval(model, X[:300], kind="mean")
    means = getattr(model, "predict_proba", model.predict)(X[:300])
    assert ((lower <= means) & (means <= upper) & (upper - lower < 0.6 * (1 + abs(means)))).all()
    if kind.startswith(("beta", "inflated")) or kind in SUMS[-2:]:
        lower, upper = predict_interval(model, X[:300], level=0.8)
        b = estimates(model)
        for end, tail in (lower, 0.1), (upper, 0.9):
            new = y[:300].copy() if y.dtype.names else end
            if y.dtype.names:
                new["event"], new["time"] = False, end
                reached = 1 - np.exp(log_densities(kind, *split(kind, b, X[:300]), X[:300], new))
            else:
                response = model._fitted_likelihood().bind(new, None)
                scores = model._scores(X[:300]).T
                below, reached = model._fitted_likelihood().cdf_jump(response, scores)
                assert (below < tail + 0.01).all()
            assert (reached > tail - 0.01).all()
            assert kind.startswith("inflated") or (reached < tail + 0.01).all()


@every_kind
def test_a_saved_model_opens_whole_and_an_export_agrees(kind):
    X, y = grouped(kind, 5, 60)
    model = build(kind, "gaussian", zero_columns=None, categorical_features=[1]).fit(X, y)
    saved = pickle.dumps(model)
    opened = pickle.loads(saved)
    assert str(opened.summary()) == str(model.summary())
    assert_allclose(predictions(opened, X), predictions(model, X))
    assert not any(entry.tobytes() in saved for entry in X[:, 0])
    assert b"mapreg._" not in saved
    if kind.startswith(("binomial", "ordinal")):
        with pytest.raises(ValueError, match="no equivalent"):
            to_sklearn(model)
    else:
        assert_allclose(to_sklearn(model).predict(X), model.predict(X))


@every_sum
def test_a_sum_over_rows_may_be_split(kind):
    X, y, _ = rows(kind, 10_000)
    table = build(kind, "gaussian").fit(X, y).summary()
    stream = build(kind, "gaussian")
    options = {"classes": range(4)} if is_classifier(stream) else {}
    for run in np.array_split(np.arange(len(y)), 4):
        stream = pickle.loads(pickle.dumps(stream.partial_fit(X[run], y[run], **options)))
    first = build(kind, "gaussian").fit(X[:5000], y[:5000])
    second = build(kind, first.posterior_).fit(X[5000:], y[5000:])
    for model in stream, second, first.partial_fit(X[5000:], y[5000:]):
        assert (abs(estimates(model) - table.estimate) < 0.5 * table.std_error).all()
        assert_allclose(model.summary().std_error, table.std_error, rtol=0.05)


@every_sum
def test_a_stream_may_start_with_a_few_rows(kind):
    X, y, _ = rows(kind, 400)
    stream = build(kind, "gaussian")
    options = {"classes": range(4)} if is_classifier(stream) else {}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # few rows have no mode
        for run in np.split(np.arange(400), [2, 3, 10, 40]):
            stream.partial_fit(X[run], y[run], **options)
    expected = build(kind, "gaussian").fit(X, y)
    assert stream.converged_
    assert_allclose(estimates(stream), estimates(expected), atol=1e-3)


@every_sum
def test_dask_gives_the_same_fit(kind):
    da = pytest.importorskip("dask.array")
    X, y, weights = rows(kind)
    lazy_X = da.from_array(X + 100, (200, -1))
    lazy = build(kind).fit(lazy_X, da.from_array(y, 200), weights)
    model = build(kind).fit(X + 100, y, weights)
    assert_allclose(predictions(lazy, lazy_X).compute(), predictions(model, X + 100), 1e-3, 1e-6)
    assert_allclose(lazy.summary().std_error, model.summary().std_error, rtol=1e-3)
    assert lazy.score(lazy_X, y) == pytest.approx(model.score(X + 100, y), abs=1e-4)


@every_kind
@pytest.mark.filterwarnings("ignore:The best score")
def test_every_plot_serves_it(kind):
    plt = pytest.importorskip("matplotlib.pyplot")
    from mapreg import plot

    X, y, _ = rows(kind, 200)
    model = build(kind, "gaussian", "CV", prior_scales=[0.01, 0.3, 1e3], cv=2)
    model.fit(X, y)
    shown = [
        text.get_text() for text in plot.coefficients(model, standardize=True).get_yticklabels()
    ]
    assert {name.removeprefix("zero: ") for name in shown} == {"x0", "x1", "x2", "x3"}
    assert len(plot.residuals(model, X, y)[0].lines[0].get_xdata()) == 200
    assert len(plot.path(model).lines) > 4
    x, curve = plot.effects(model, X, 0).lines[0].get_data()
    changed = X.copy()
    if hasattr(model, "predict_survival"):
        changed[:, 0] = np.quantile(X[:, 0], 0.1).round(1)
        assert_allclose(curve, model.predict_survival(changed, x).mean(axis=0), atol=0.01)
    else:
        changed[:, 0] = x[0]
        assert curve[0] == pytest.approx(np.ravel(predictions(model, changed).mean(axis=0))[0])
    plt.close("all")
