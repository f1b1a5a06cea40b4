"""A likelihood written outside the package gets the whole pipeline, and named errors."""

import pickle

import numpy as np
import pytest
from families import Counts, Robust, Waiting
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import GammaRegressor, PoissonRegressor
from sklearn.model_selection import GridSearchCV

from mapreg import MAPRegression, MAPRegressionCV, predict_interval
from mapreg.likelihoods import Binomial, Likelihood, Normal
from mapreg.priors import Gaussian

FAMILIES = [Waiting(), Counts(), Robust(), Binomial(), Normal(1.5)]
every_family = pytest.mark.parametrize("likelihood", FAMILIES, ids=repr)


def draw(likelihood, n=300, p=4):
    rng = np.random.default_rng(n + p)
    X = rng.normal(size=(n, p)) + np.arange(p) % 2
    score = X[:, :3] @ [0.5, -0.4, 0.3]
    y = {
        Waiting: rng.exponential(np.exp(score - 4)),
        Counts: rng.poisson(np.exp(score)),
        Robust: score + rng.standard_t(4, n),
        Binomial: rng.binomial(5, special.expit(score)) / 5,
        Normal: score + 1.5 * rng.normal(size=n),
    }[type(likelihood)]
    return X, y


def raw(model):
    return np.r_[model.intercept_, model.coef_]


def hessian(likelihood, model, X, y):
    """From second differences of the log-density alone, plus the Gaussian prior's."""
    Z, step = np.c_[np.ones(len(y)), X], 1e-3
    values = [likelihood.log_density(y, Z @ raw(model) + way * step) for way in (-1, 0, 1)]
    information = -np.diff(values, 2, axis=0)[0] / step**2
    return Z.T * information @ Z + np.diag([0, *[model.prior_scale_**-2] * X.shape[1]])


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
@pytest.mark.parametrize("intercept", [True, False])
def test_waits_in_any_unit_match_scikit_learns_gamma(unit, intercept):
    X, y = draw(Waiting())
    expected = GammaRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(X, y).predict(X)
    X = X if intercept else np.c_[np.ones(len(X)), X]
    model = MAPRegression(Waiting(), "flat", fit_intercept=intercept).fit(X, y * unit)
    assert_allclose(model.predict(X), expected * unit, rtol=1e-6)


@pytest.mark.parametrize("size", [1, 1e6])
def test_counts_match_scikit_learns_poisson(size):
    X, y = draw(Counts())
    weights = np.arange(len(y)) % 3
    alpha = 1 / (size * weights.sum() * 0.1**2)
    peer = PoissonRegressor(alpha=alpha, solver="newton-cholesky", tol=1e-12).fit(X, y, weights)
    model = MAPRegression(Counts(), prior_scale=0.1).fit(X, y * size, weights)
    assert_allclose(model.predict(X), peer.predict(X) * size, rtol=1e-6)
    assert model.score(X, y * size, weights) == pytest.approx(peer.score(X, y, weights))


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_score_may_have_any_units(unit):
    X, y = draw(Robust())
    expected = MAPRegression(Robust(), "flat").fit(X, y + 100).summary()
    found = MAPRegression(Robust(unit), "flat").fit(X, (y + 100) * unit).summary()
    assert_allclose(found.estimate / unit, expected.estimate, atol=1e-4)
    assert_allclose(found.std_error / unit, expected.std_error, rtol=1e-4)


@pytest.mark.parametrize("constant", [-1e9, 50, 1e9])
@pytest.mark.parametrize("solver", ["auto", "gradient", "sgd"])
@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
def test_a_constant_in_the_log_density_changes_nothing(constant, solver, prior):
    class Shifted(Waiting):
        def log_density(self, y, score):
            return super().log_density(y, score) + constant

    X, y = draw(Waiting())
    expected = MAPRegression(Waiting(), prior).fit(X, y)
    found = MAPRegression(Shifted(), prior, solver=solver, random_state=0).fit(X, y)
    assert_allclose(raw(found), raw(expected), atol=1e-6)
    assert found.log_likelihood_ == pytest.approx(expected.log_likelihood_ + len(y) * constant)


@every_family
@pytest.mark.parametrize("route", ["memory", "dask", "one chunk"])
def test_errors_come_from_the_information_on_every_route(likelihood, route):
    (X, y), model = draw(likelihood), MAPRegression(likelihood, prior_scale=0.5)
    if route == "dask":
        da = pytest.importorskip("dask.array")
        model.fit(da.from_array(X, (70, 4)), da.from_array(y, 70))
    else:
        (model.fit if route == "memory" else model.partial_fit)(X, y)
    model = pickle.loads(pickle.dumps(model))
    score = X @ model.coef_ + model.intercept_
    assert_allclose(likelihood.gradient(y, score) @ X, model.coef_ / 0.25, atol=2e-3)
    assert model.log_likelihood_ == pytest.approx(likelihood.log_density(y, score).sum())
    errors = np.diag(np.linalg.inv(hessian(likelihood, model, X, y))) ** 0.5
    assert_allclose(model.summary().std_error, errors, rtol=1e-5)


def test_an_expected_information_is_used_if_it_is_written():
    class Expected(Robust):
        def information(self, y, score):
            return np.full(len(y), 5 / 7)

    X, y = draw(Robust())
    Z = np.c_[np.ones(len(y)), X]
    errors = MAPRegression(Expected(), "flat").fit(X, y).summary().std_error
    assert_allclose(errors, np.diag(np.linalg.inv(Z.T @ Z * 5 / 7)) ** 0.5)


@every_family
def test_the_evidence_is_laplaces_and_is_maximised(likelihood):
    X, y = draw(likelihood, p=12)

    def evidence(scale):
        model = MAPRegression(likelihood, prior_scale=scale).fit(X, y)
        volume = np.linalg.slogdet(hessian(likelihood, model, X, y) / (2 * np.pi))[1]
        return model.log_posterior_ - volume / 2

    best = optimize.minimize_scalar(lambda scale: -evidence(scale), bounds=(0.02, 2))
    model = MAPRegression(likelihood, prior_scale="evidence").fit(X, y)
    assert model.prior_scale_ == pytest.approx(best.x, rel=2e-3)
    assert model.log_evidence_ == pytest.approx(-best.fun, abs=1e-4)


@every_family
def test_a_profile_ends_where_the_log_posterior_has_dropped(likelihood):
    X, y = draw(likelihood, n=60, p=3)
    model = MAPRegression(likelihood, "flat").fit(X, y)
    table = model.summary(X, y, method="profile")
    for end in table.lower[1], table.upper[1]:
        held = MAPRegression(likelihood, {0: Gaussian(lower=end, upper=end), "*": "flat"}).fit(X, y)
        drop = model.log_likelihood_ - held.log_likelihood_
        assert 2 * drop == pytest.approx(stats.chi2.isf(0.05, 1), rel=1e-3)


@pytest.mark.filterwarnings("ignore:The best score is at the edge")
@pytest.mark.parametrize("likelihood", [*FAMILIES, Normal()], ids=repr)
@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
def test_cross_validation_agrees_with_a_grid_search(likelihood, prior):
    (X, y), scales = draw(likelihood, p=12), [0.01, 0.05, 0.25, 1.25]

    def held_out(model, X, y):
        score = X @ model.coef_ + model.intercept_
        if type(likelihood).deviance is Likelihood.deviance:
            return 2 * likelihood.log_density(y, score).mean()
        return -likelihood.deviance(y, score).mean()

    search = GridSearchCV(
        MAPRegression(likelihood, prior), {"prior_scale": scales}, scoring=held_out
    )
    expected = search.set_params(cv=3).fit(X, y).cv_results_["mean_test_score"]
    path = MAPRegressionCV(likelihood, prior, prior_scales=scales, cv=3).fit(X, y)
    assert_allclose(path.cv_scores_.mean(axis=0), expected, rtol=1e-5)
    assert_allclose(path.predict(X), search.predict(X), rtol=1e-3, atol=1e-4)
    automatic = MAPRegressionCV(likelihood, prior).fit(X, y)
    assert 0 < automatic.best_index_ < len(automatic.prior_scales_) - 1


@pytest.mark.filterwarnings("ignore:The best score is at the edge")
@every_family
def test_one_step_is_near_leaving_each_row_out(likelihood):
    X, y = draw(likelihood, n=80)
    model = MAPRegressionCV(likelihood, prior_scales=[0.3])
    refitted = clone(model).set_params(cv=80).fit(X, y).best_score_
    assert model.fit(X, y).cv_method_ == "approximate leave-one-out"
    assert model.best_score_ == pytest.approx(refitted, abs=0.01)


@every_family
def test_a_stream_ends_near_the_batch_fit(likelihood):
    X, y = draw(likelihood, n=3000)
    batch, stream = MAPRegression(likelihood).fit(X, y).summary(), MAPRegression(likelihood)
    for rows in np.split(np.arange(3000), 6):
        stream = pickle.loads(pickle.dumps(stream.partial_fit(X[rows], y[rows])))
    assert (abs(raw(stream) - batch.estimate) < 0.1 * batch.std_error).all()
    assert_allclose(stream.summary().std_error, batch.std_error, rtol=0.01)


@pytest.mark.filterwarnings("ignore:The values of y are separated")
@pytest.mark.parametrize("likelihood", [Counts(), Binomial()], ids=repr)
def test_a_stream_keeps_first_rows_that_are_all_zero(likelihood):
    X, y = draw(likelihood, n=3000)
    first = np.flatnonzero(y == 0)[:100]
    stream = MAPRegression(likelihood).partial_fit(X[first], y[first])
    stream.partial_fit(np.delete(X, first, 0), np.delete(y, first))
    batch = MAPRegression(likelihood).fit(X, y).summary()
    assert (abs(raw(stream) - batch.estimate) < 0.1 * batch.std_error).all()


def test_a_stream_refuses_another_likelihood():
    X, y = draw(Robust())
    stream = MAPRegression(Robust()).partial_fit(X, y)
    with pytest.raises(ValueError, match="likelihood has changed"):
        stream.set_params(likelihood__scale=2).partial_fit(X, y)


@pytest.mark.parametrize("likelihood", [Counts(), Binomial()], ids=repr)
@pytest.mark.parametrize("everywhere", [True, False])
def test_zeros_that_leave_no_mode_warn(likelihood, everywhere):
    X, y = draw(likelihood)
    X[:, 3] = np.arange(len(y)) < 20
    with pytest.warns(ConvergenceWarning, match="no optimum exists"):
        model = MAPRegression(likelihood, "flat").fit(X, y * (1 - X[:, 3]) * (not everywhere))
    assert not model.converged_


def test_an_interval_is_the_quantile_of_the_mixture():
    X, y = draw(Counts(), n=15)
    model, Z = MAPRegression(Counts()).fit(X, y + 20), np.c_[np.ones(15), X]
    std = np.einsum("ij,jk,ik->i", Z, model.posterior_.covariance, Z) ** 0.5
    means = np.exp(Z @ raw(model) + np.outer(stats.norm.ppf((np.arange(2000) + 0.5) / 2000), std))
    cdf = np.array([stats.poisson.cdf(count, means).mean(axis=0) for count in range(60)])
    ends = [(cdf >= tail).argmax(axis=0) for tail in (0.05, 0.95)]
    assert_array_equal(predict_interval(model, X, 0.9), ends)


def test_what_needs_an_optional_method_names_it():
    X, y = draw(Waiting())
    model = MAPRegression(Waiting()).fit(X, y)
    with pytest.raises(NotImplementedError, match=r"Waiting\.deviance"):
        model.score(X, y)
    with pytest.raises(NotImplementedError, match=r"Waiting\.cdf"):
        predict_interval(model, X)


FAULTS = {
    "nan": lambda values, score: values * np.nan,
    "scalar": lambda values, score: values.sum(),
    "column": lambda values, score: values[:, None],
    "none": lambda values, score: None,
    "nan on the way": lambda values, score: np.where(score > -3.5, np.nan, values),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("method", ["log_density", "gradient", "curvature", "information", "mean"])
@pytest.mark.parametrize("solver", ["auto", "gradient", "sgd"])
def test_a_faulty_method_is_an_error_that_names_the_likelihood(fault, method, solver):
    def faulty(self, *arrays):
        return FAULTS[fault](getattr(Waiting(), method)(*arrays), arrays[-1])

    (X, y), broken = draw(Waiting()), type("Broken", (Waiting,), {method: faulty})()
    with pytest.raises(ValueError, match="Broken"):
        MAPRegression(broken, solver=solver, random_state=0).fit(X, y).predict(X)


@pytest.mark.parametrize(
    ("method", "factor", "message"),
    [("gradient", -1, "derivative"), ("gradient", 2, "derivative"), ("curvature", -1, "stand-in")],
)
def test_a_wrong_sign_or_factor_is_caught(method, factor, message):
    def wrong(self, y, score):
        return factor * getattr(Waiting(), method)(y, score)

    with pytest.raises(ValueError, match=f"Broken.{method}.*{message}"):
        MAPRegression(type("Broken", (Waiting,), {method: wrong})()).fit(*draw(Waiting()))


def test_a_subclass_of_a_family_is_fitted_by_its_own_density():
    class Probit(Binomial):
        def log_density(self, y, score):
            return y * special.log_ndtr(score) + (1 - y) * special.log_ndtr(-score)

        def gradient(self, y, score):
            ratios = np.exp(stats.norm.logpdf(score) - special.log_ndtr([score, -score]))
            return y * ratios[0] - (1 - y) * ratios[1]

        def curvature(self, y, score):
            return np.ones(len(y))

        def mean(self, score):
            return special.ndtr(score)

    X, y = draw(Binomial())
    best = optimize.minimize(lambda w: -Probit().log_density(y, w[0] + X @ w[1:]).sum(), [0.0] * 5)
    model = MAPRegression(Probit(), "flat").fit(X, y)
    assert_allclose(raw(model), best.x, atol=1e-4)
    assert not model.summary(exponentiate=True).odds_ratios
    with pytest.raises(NotImplementedError, match=r"Probit\.deviance"):
        model.score(X, y)


class Huber(Robust):
    """With its exact curvature, which is zero in the tails."""

    def log_density(self, y, score):
        return -special.huber(1.345, y - score)

    def gradient(self, y, score):
        return (y - score).clip(-1.345, 1.345)

    def curvature(self, y, score):
        return abs(y - score) <= 1.345


@pytest.mark.parametrize("unit", [1, 1e3, 1e5])
def test_a_curvature_that_is_mostly_zero_still_reaches_the_mode(unit):
    X, y = draw(Robust())
    model = MAPRegression(Huber(), "flat").fit(X, y * unit)
    slopes = Huber().gradient(y * unit, model.predict(X))
    assert_allclose(slopes @ np.c_[np.ones(len(X)), X], 0, atol=1e-3)


def test_a_loss_given_for_the_log_density_is_caught():
    class Loss(Waiting):
        def log_density(self, y, score):
            return -super().log_density(y, score)

        def gradient(self, y, score):
            return -super().gradient(y, score)

    with pytest.raises(ValueError, match="minus a loss"):
        MAPRegression(Loss()).fit(*draw(Waiting()))


def test_faults_in_the_optional_methods_are_named():
    class Careless(Counts):
        def deviance(self, y, score):
            return 2 * (y * np.log(y / np.exp(score)) - y + np.exp(score))

        def cdf(self, y, score):
            return stats.poisson.sf(y, np.exp(score))

    X, y = draw(Counts())
    with pytest.raises(ValueError, match=r"Careless\.deviance returned nan at y=0"):
        MAPRegressionCV(Careless()).fit(X, y)
    with pytest.raises(ValueError, match=r"Careless\.cdf must rise"):
        predict_interval(MAPRegression(Careless()).fit(X, y), X)
