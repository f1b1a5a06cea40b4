"""Every family on every route, against conditions worked out here from its variance or density."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, stats
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV

from mapreg import MAPRegression, MAPRegressionCV, predict_interval, priors
from mapreg.likelihoods import Gamma, NegativeBinomial, Poisson, StudentT, Tweedie
from mapreg.priors import Cauchy, Fixed, Flat, Gaussian, Laplace

FAMILIES = [
    Poisson(),
    Poisson(None),
    NegativeBinomial(),
    Gamma(),
    Tweedie(),
    Tweedie(0),
    Tweedie(3),
    StudentT(),
]
every_family = pytest.mark.parametrize("likelihood", FAMILIES, ids=repr)
PRIORS = {
    "flat": Flat(),
    "gaussian": Gaussian(0, 0.1),
    "laplace": Laplace(0, 0.03),
    "cauchy": Cauchy(0, 0.1),
    "bounded": Gaussian(lower=0),
    "evidence": Gaussian(scale="evidence"),
}


def draw(likelihood, n=240, p=5):
    """The last column is an offset."""
    rng = np.random.default_rng(n + p)
    X = rng.normal(size=(n, p)) / 2 + np.arange(p) % 2
    score = X[:, :3] @ [0.5, -0.4, 0.3] + X[:, -1] + 1
    mean, power = np.exp(score), getattr(likelihood, "power", 1)
    if isinstance(likelihood, StudentT):
        return X, score + rng.standard_t(4, n) / 3
    if power == 1:
        return X, rng.poisson(mean * (1 if likelihood == FAMILIES[0] else rng.gamma(3, 1 / 3, n)))
    return X, {
        0: mean + rng.normal(size=n),
        1.5: rng.gamma(rng.poisson(mean**0.5), mean**0.5),
        2: rng.gamma(3, mean / 3),
        3: rng.wald(mean, 10),
    }[power]


def raw(model):
    return np.r_[model.intercept_, model.coef_]


def slopes(likelihood, y, score, precision=1):
    """Those of the log-density, from the variance function or from scipy."""
    if isinstance(likelihood, StudentT):
        t = stats.t(likelihood.df, y, likelihood.scale / np.sqrt(precision))
        step = 1e-5 * likelihood.scale
        return (t.logpdf(score + step) - t.logpdf(score - step)) / (2 * step)
    mean = np.exp(score)
    if isinstance(likelihood, NegativeBinomial):
        return precision * (y - mean) / (1 + mean / likelihood.shape)
    return precision * (y - mean) * mean ** (1 - likelihood.power) / likelihood.dispersion


def best_parameter(likelihood, y, score, precision=1):
    """By maximum likelihood, with the log-likelihood there."""

    def total(log):
        if isinstance(likelihood, StudentT):
            return stats.t.logpdf(y, likelihood.df, score, np.exp(log) / np.sqrt(precision)).sum()
        share = 1 / (1 + np.exp(score - log))
        return stats.nbinom.logpmf(np.round(y * precision), np.exp(log) * precision, share).sum()

    best = optimize.minimize_scalar(lambda log: -total(log), (-1, 1))
    return np.exp(best.x), -best.fun


def on_route(model, route, X, y, weights=None):
    if route == "dask":
        da = pytest.importorskip("dask.array")
        with pytest.importorskip("dask").config.set(scheduler="synchronous"):
            return model.fit(da.from_array(X, (len(X) // 2, -1)), y, weights)
    if route == "stream":
        return model.partial_fit(X, y, weights)
    if route in ("gradient", "sgd"):
        model.set_params(solver=route, random_state=0)
    return model.fit(sparse.csr_array(X) if route == "sparse" else X, y, weights)


@every_family
@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("route", ["dense", "sparse", "gradient", "sgd", "stream", "dask"])
def test_every_prior_and_route_reaches_the_mode(likelihood, prior, route):
    if route == "dask" and prior == "evidence":  # which takes hundreds of passes
        likelihood = clone(MAPRegression(likelihood).fit(*draw(likelihood)).likelihood_)
    (X, y), model = draw(likelihood), MAPRegression(likelihood, {-1: Fixed(1), "*": PRIORS[prior]})
    model = pickle.loads(pickle.dumps(on_route(model, route, X, y)))
    score, fitted, coef = X @ model.coef_ + model.intercept_, model.likelihood_, model.coef_[:-1]
    gradient, applied = slopes(fitted, y, score), model.prior_["*"]
    pull = gradient @ X[:, :-1] + applied.gradient(coef / applied.scale) / applied.scale
    held, limit = (coef == 0), applied.kink / applied.scale
    assert_allclose(pull[~held], limit * np.sign(coef[~held]), atol=2e-3)
    assert ((pull if applied.lower == 0 else abs(pull))[held] <= limit).all()
    assert gradient.sum() == pytest.approx(0, abs=2e-3)
    assert model.log_likelihood_ == pytest.approx(fitted.log_density(y, score).sum())

    if isinstance(fitted, NegativeBinomial | StudentT):
        found = getattr(fitted, "shape", None) or fitted.scale
        if likelihood.get_params() != fitted.get_params():
            assert found == pytest.approx(best_parameter(fitted, y, score)[0], rel=1e-4)
    elif likelihood.dispersion is None:
        pearson = ((y - np.exp(score)) ** 2 / np.exp(score) ** fitted.power).sum()
        spent = len(y) - pearson / fitted.dispersion
        assert spent == pytest.approx(5) if prior == "flat" else 0.99 < spent < 5.01

    table = model.summary()
    assert (model.coef_[-1], table.std_error[-1], table.lower[-1], table.upper[-1]) == (1, 0, 1, 1)
    assert (table.lower < table.upper)[:-1].all()


@every_family
def test_errors_evidence_and_profiles_follow_from_the_information(likelihood):
    X, y = draw(likelihood, p=8)
    model = MAPRegression(likelihood, prior_scale="evidence").fit(X, y)
    fitted, Z = model.likelihood_, np.c_[np.ones(len(y)), X]

    def laplace(scale):
        given = MAPRegression(fitted, prior_scale=scale).fit(X, y)
        matrix = Z.T * fitted.information(y, Z @ raw(given)) @ Z + np.diag([0] + [scale**-2] * 8)
        return given.log_posterior_ - np.linalg.slogdet(matrix / (2 * np.pi))[1] / 2, matrix

    best = optimize.minimize_scalar(lambda scale: -laplace(scale)[0], bounds=(0.1, 2))
    assert model.prior_scale_ == pytest.approx(best.x, rel=1e-3)
    assert model.log_evidence_ == pytest.approx(-best.fun, abs=1e-4)
    errors = np.diag(np.linalg.inv(laplace(model.prior_scale_)[1])) ** 0.5
    assert_allclose(model.summary().std_error, errors, rtol=1e-4)

    flat = MAPRegression(likelihood, "flat").fit(X[:, :2], y)
    table, plain = flat.summary(X[:, :2], y, method="profile"), flat.summary()
    quantile = ((plain.upper - plain.estimate) / plain.std_error)[0]
    for end in table.lower[1], table.upper[1]:
        held = MAPRegression(flat.likelihood_, {0: Fixed(end), 1: Flat()}).fit(X[:, :2], y)
        assert 2 * (flat.log_likelihood_ - held.log_likelihood_) == pytest.approx(quantile**2, 1e-3)


@pytest.mark.filterwarnings("ignore:The best score is at the edge")
@every_family
@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
def test_cross_validation_agrees_with_a_grid_search(likelihood, prior):
    (X, y), scales = draw(likelihood, p=12), [0.02, 0.1, 0.5]
    plain = MAPRegression(likelihood, {-1: Fixed(1), "*": prior})
    judge = clone(plain).set_params(prior_scale=scales[1]).fit(X, y).likelihood_

    def held_out(model, X, y):
        return -judge.deviance(y, X @ model.coef_ + model.intercept_).mean()

    search = GridSearchCV(plain, {"prior_scale": scales}, scoring=held_out, cv=3).fit(X, y)
    path = MAPRegressionCV(likelihood, plain.prior, prior_scales=scales, cv=3).fit(X, y)
    assert_allclose(path.cv_scores_.mean(axis=0), search.cv_results_["mean_test_score"], rtol=1e-3)
    assert_allclose(path.predict(X), search.predict(X), rtol=1e-4)
    automatic = MAPRegressionCV(likelihood, plain.prior, prior_scales=10).fit(X, y)
    assert automatic.cv_method_ == "approximate leave-one-out"
    assert automatic.best_index_ > 0


@every_family
@pytest.mark.parametrize("weight_type", ["frequency", "precision"])
@pytest.mark.parametrize("first", [1, 400])
def test_a_stream_ends_near_the_batch_fit(likelihood, weight_type, first):
    (X, y), weights = draw(likelihood, n=2000), np.arange(1, 2001) % 3
    stream = MAPRegression(likelihood, weight_type=weight_type)
    batch = clone(stream).fit(X, y, weights)
    with pytest.MonkeyPatch.context() as patch:  # one row leaves no degrees of freedom
        patch.setattr("mapreg._estimators.advice.warn", print)
        stream.partial_fit(X[:first], y[:first], weights[:first])
    for rows in np.array_split(np.arange(first, 2000), 5):
        stream = pickle.loads(pickle.dumps(stream.partial_fit(X[rows], y[rows], weights[rows])))
    table = batch.summary()
    assert (abs(raw(stream) - table.estimate) < 0.5 * table.std_error).all()
    assert_allclose(stream.summary().std_error, table.std_error, rtol=0.05)
    assert stream.log_likelihood_ == pytest.approx(batch.log_likelihood_, abs=10)


@every_family
def test_a_frequency_weight_counts_copies(likelihood):
    (X, y), weights = draw(likelihood), np.arange(240) % 3
    weighted = MAPRegression(likelihood, weight_type="frequency")
    weighted.fit(np.where(weights[:, None], X, 1e4), y, weights)
    copies = MAPRegression(likelihood).fit(X.repeat(weights, axis=0), y.repeat(weights))
    assert_allclose(weighted.summary().upper, copies.summary().upper, rtol=1e-5)
    assert weighted.log_likelihood_ == pytest.approx(copies.log_likelihood_)


@every_family
@pytest.mark.parametrize("route", ["dense", "dask"])
def test_a_precision_weight_divides_the_variance(likelihood, route):
    (X, y), weights = draw(likelihood), np.arange(240) % 4
    model = on_route(
        MAPRegression(likelihood, "flat", weight_type="precision"), route, X, y, weights
    )
    X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
    score, fitted = X @ model.coef_ + model.intercept_, model.likelihood_
    assert_allclose(slopes(fitted, y, score, weights) @ X, 0, atol=2e-3)
    if isinstance(fitted, NegativeBinomial | StudentT):
        found = getattr(fitted, "shape", None) or fitted.scale, model.log_likelihood_
        assert_allclose(found, best_parameter(fitted, y, score, weights), rtol=1e-5)
    elif likelihood.dispersion is None:
        pearson = weights @ ((y - np.exp(score)) ** 2 / np.exp(score) ** fitted.power)
        assert fitted.dispersion == pytest.approx(pearson / (180 - 6))


@every_family
@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_units_of_y_change_only_the_intercept(likelihood, unit, intercept):
    X, y = draw(likelihood)
    if isinstance(likelihood, NegativeBinomial):  # whose shape is not free of units
        likelihood = Poisson()
    expected = MAPRegression(likelihood, "flat").fit(X, y).predict(X)
    X = X * 1e4 + 1e6 if intercept else np.c_[np.ones(len(X)), X]
    model = MAPRegression(likelihood, "flat", fit_intercept=intercept).fit(X, y * unit)
    assert_allclose(model.predict(X) / unit, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("likelihood", FAMILIES[:5], ids=repr)
@pytest.mark.parametrize("n", [300, 60_000])
@pytest.mark.parametrize("top", [1e6, 1e10])
def test_a_group_of_small_values_beside_huge_ones_gets_its_mean(likelihood, n, top):
    rng = np.random.default_rng(0)
    group = rng.choice(30, n, p=np.r_[0.02, 0.02, np.full(28, 0.96 / 28)])
    y = 1.0 + rng.poisson(
        np.r_[1, 3, np.geomspace(top / 100, top, 28)][group] * rng.gamma(5, 0.2, n)
    )
    X = np.c_[np.eye(30)[group][:, 1:]]
    means = np.bincount(group, y) / np.bincount(group)
    assert_allclose(MAPRegression(likelihood, "flat").fit(X, y).predict(X), means[group], rtol=1e-3)


@pytest.mark.parametrize("likelihood", [*FAMILIES[:3], Tweedie()], ids=repr)
@pytest.mark.parametrize("where", ["level", "reference", "everywhere"])
def test_zeros_that_leave_no_mode_warn(likelihood, where):
    X, y = draw(likelihood)
    zero = np.arange(len(y)) < (len(y) if where == "everywhere" else 20)
    X[:, 3] = zero ^ (where == "reference")
    with pytest.warns(ConvergenceWarning, match="no optimum exists"):
        assert not MAPRegression(likelihood, "flat").fit(X, y * ~zero).converged_


@every_family
def test_a_constant_y_is_fitted(likelihood):
    X, model = draw(likelihood)[0], MAPRegression(likelihood, "flat")
    if isinstance(likelihood, StudentT):
        with pytest.warns(ConvergenceWarning, match="scale collapsed"):
            model.fit(X, np.full(240, 3))
    else:
        model.fit(X, np.full(240, 3))
    assert_allclose(model.predict(X), 3)
    assert [model.score(X, np.full(240, y)) for y in (3, 3.001)] == [1, 0]


@pytest.mark.parametrize("likelihood", [Poisson(None), Tweedie()], ids=repr)
def test_a_dispersion_that_separated_zeros_drive_to_nothing_warns(likelihood):
    X = draw(likelihood, n=40)[0]
    y = 3.0 * (X[:, 0] == X[:, 0].max())
    with pytest.warns(ConvergenceWarning, match="collapsed"):
        MAPRegression(likelihood, prior_scale=10).fit(X, y)
    assert MAPRegression(clone(likelihood).set_params(dispersion=1)).fit(X, y).converged_


def test_a_tiny_y_does_not_hide_the_dispersion():
    X, y = draw(Tweedie(3))
    y[0] = 1e-25
    model = MAPRegression(Tweedie(3), prior_scale=1e3).fit(X, y)
    pearson = ((y - model.predict(X)) ** 2 / model.predict(X) ** 3).sum()
    assert model.likelihood_.dispersion == pytest.approx(pearson / (240 - 6), rel=1e-4)


@pytest.mark.parametrize("likelihood", ["normal", "student_t"])
@pytest.mark.parametrize("scale", [None, "evidence", "cv"])
def test_inverse_variances_as_weights_follow_the_units_of_y(likelihood, scale):
    X, y = draw(StudentT())
    model = MAPRegression(likelihood, prior_scale=scale, weight_type="precision")
    if scale == "cv":
        model = MAPRegressionCV(likelihood, prior_scales=12, weight_type="precision")
    plain, large = (clone(model).fit(X, y * unit, unit**-2.0).coef_ / unit for unit in (1, 1e7))
    assert_allclose(large, plain, atol=1e-4)


@pytest.mark.parametrize("likelihood", [Gamma(), Tweedie(0)], ids=repr)
def test_few_rows_give_the_intervals_of_students_t(likelihood):
    X, y = np.arange(4.0)[:, None], 1e4 + np.array([0.1, -0.1, 0.6, 0.1])
    found, normal = (MAPRegression(own, "flat").fit(X, y) for own in (likelihood, "normal"))
    assert_allclose(*(predict_interval(m, [[1.5]], 0.999) for m in (found, normal)), atol=0.05)


@pytest.mark.parametrize("likelihood", [Gamma(), Tweedie(), NegativeBinomial()], ids=repr)
@pytest.mark.parametrize("way", [1, -1])
def test_a_stream_that_is_sorted_by_y_is_exact_while_it_has_room_and_then_warns(
    likelihood, way, monkeypatch
):
    (X, y), stream = draw(likelihood, n=2000), MAPRegression(likelihood, prior_scale=0.5)
    chunks = np.split(np.argsort(way * y), 5)
    for rows in chunks:
        stream.partial_fit(X[rows], y[rows])
    assert_allclose(stream.coef_, clone(stream).fit(X, y).coef_, atol=1e-5)
    monkeypatch.setattr("mapreg._streams.kept_rows.MAX_BYTES", 0)
    stream = clone(stream)
    with pytest.warns(UserWarning, match="disagrees with the earlier"):
        [stream.partial_fit(X[rows], y[rows]) for rows in chunks]


def test_a_subclass_with_a_method_of_its_own_needs_its_parameter():
    class Steered(Gamma):
        def curvature(self, y, score):
            return super().curvature(y, score) + 0.1

    X, y = draw(Gamma())
    found, expected = (MAPRegression(kind(0.3)).fit(X, y).summary() for kind in (Steered, Gamma))
    assert_allclose(found.upper, expected.upper, atol=1e-4)
    with pytest.warns(UserWarning, match="dispersion is not estimated"):
        MAPRegression(Steered()).fit(X, y)


def test_the_shape_is_infinite_without_overdispersion():
    X = draw(Poisson())[0]
    y = np.random.default_rng(0).binomial(10, stats.logistic.cdf(X[:, 0]))
    model, poisson = (MAPRegression(name).fit(X, y) for name in ("negative_binomial", "poisson"))
    assert model.likelihood_.shape == np.inf
    assert_allclose(predict_interval(model, X), predict_interval(poisson, X))
    assert model.log_posterior_ == pytest.approx(poisson.log_posterior_)


@pytest.mark.parametrize("scale", [None, 1 / 3])
def test_students_t_ignores_gross_outliers_beside_a_strong_signal(scale):
    X, y = draw(StudentT())
    y += 1e4 * X[:, 0]
    clean = MAPRegression(StudentT(scale=scale), "flat").fit(X[10:], y[10:]).summary()
    y[:10] = 1e12
    found = raw(MAPRegression(StudentT(scale=scale), "flat").fit(X, y))
    assert (abs(found - clean.estimate) < clean.std_error).all()


@every_family
def test_a_posterior_serves_as_the_next_prior(likelihood):
    X, y = draw(likelihood, n=2000)
    first = MAPRegression(likelihood).fit(X[:1000], y[:1000]).posterior_
    both = MAPRegression(likelihood).fit(X, y).summary()
    later = MAPRegression(likelihood, first).fit(X[1000:], y[1000:])
    assert (abs(raw(later) - both.estimate) < 0.5 * both.std_error).all()
    few = MAPRegression(likelihood, first).fit(X[1000:1002], y[1000:1002])
    assert_allclose(few.summary().std_error, np.diag(first.covariance) ** 0.5, rtol=0.02)


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        (Poisson(), "support of Poisson: row 1 holds -1"),
        (Gamma(), "support of Gamma: row 0 holds 0"),
        (Tweedie(2.5), "support of Tweedie: row 0 holds 0"),
        (Tweedie(0.5), "power must be 0, or"),
        (Gamma(0), "dispersion must be"),
        (Poisson(np.inf), "dispersion must be"),
        (NegativeBinomial("ml"), "shape must be"),
        (StudentT(df=0), "df must be"),
        (priors.StudentT(4), r"is a prior.*mapreg\.likelihoods\.StudentT"),
    ],
    ids=repr,
)
def test_bad_input_is_named(likelihood, message):
    with pytest.raises(ValueError, match=message):
        MAPRegression(likelihood).fit(np.eye(3), [0, -1, 2])


def test_a_likelihood_given_as_a_prior_is_named():
    with pytest.raises(ValueError, match=r"is a likelihood.*mapreg\.priors\.StudentT"):
        MAPRegression(prior=StudentT()).fit(np.eye(3), [0, -1, 2])


def test_a_stream_refuses_a_parameter_that_its_earlier_rows_cannot_follow():
    X, y = draw(NegativeBinomial())
    for before, after in [(NegativeBinomial(2), NegativeBinomial(3)), (Poisson(), Poisson(None))]:
        stream = MAPRegression(before).partial_fit(X, y)
        with pytest.raises(ValueError, match="likelihood has changed"):
            stream.set_params(likelihood=after).partial_fit(X, y)


@pytest.mark.parametrize("shape", [np.inf, 2.0])
@pytest.mark.parametrize("weight_type", [None, "frequency", "precision"])
def test_sums_over_the_frequencies_of_counts_are_those_over_their_rows(shape, weight_type):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(900, 2)), rng.integers(3, size=900) if weight_type else None
    y, each = rng.poisson(np.exp(X[:, 0] / 2)), np.ones(900) if weights is None else weights
    likelihood = Poisson() if shape == np.inf else NegativeBinomial(shape)
    model = MAPRegression(likelihood, weight_type=weight_type or "frequency").fit(X, y, weights)

    def log_likelihood(mean):
        """A precision weight makes y the mean of so many counts."""
        k, copies = (each.clip(1), each > 0) if weight_type == "precision" else (1, each)
        if shape == np.inf:
            return copies @ stats.poisson.logpmf(k * y, k * mean)
        return copies @ stats.nbinom.logpmf(k * y, k * shape, shape / (shape + mean))

    fitted, null, perfect = map(log_likelihood, (model.predict(X), each @ y / each.sum(), y))
    assert model.log_likelihood_ == pytest.approx(fitted, rel=1e-10)
    explained = model.summary().statistics["deviance_explained"]
    assert explained == pytest.approx((fitted - null) / (perfect - null), rel=1e-9)
