"""Priors over several coefficients, against closed forms and the conditions of a mode."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import labelled, problem
from scipy import linalg, optimize, sparse, special, stats
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from mapreg import (
    MAPLinearRegression,
    MAPLinearRegressionCV,
    MAPLogisticRegression,
    MAPRegression,
    MAPRegressionCV,
)
from mapreg.likelihoods import Gamma, Normal, Poisson, StudentT
from mapreg.priors import Fixed, Flat, GroupLaplace, Laplace, MultivariateGaussian, RandomWalk

LABELS = np.array(list("abcabcaad"))
DOUBT, BELIEF = linalg.toeplitz([0.02, 0.012, 0.005]), np.array([0.1, -0.2, 0.0])
MIXED = {
    range(9): GroupLaplace(0.06, LABELS),
    range(9, 14): RandomWalk(0.03, order=2),
    range(14, 17): MultivariateGaussian(BELIEF, DOUBT),
    17: Laplace(0, 0.01),
    18: Fixed(0.1),
}
SECOND = np.diff(np.eye(5), 2, axis=0)


def assert_group_conditions(pull, coef, labels, scale, tol):
    """`pull` is the gradient of all that is smooth. Both have a row for each class."""
    for label in np.unique(labels):
        own, w = pull[:, labels == label], coef[:, labels == label]
        limit = np.count_nonzero(labels == label) ** 0.5 / scale
        if w.any():
            assert_allclose(own, limit * w / np.linalg.norm(w), atol=tol * limit)
        else:
            assert np.linalg.norm(own) <= limit * (1 + tol)


def assert_mode(pull, coef):
    assert_group_conditions(pull[:, :9], coef[:, :9], LABELS, 0.06, 1e-3)
    assert_allclose(pull[:, 9:14], coef[:, 9:14] @ SECOND.T @ SECOND / 0.03**2, atol=0.01)
    assert_allclose(pull[:, 14:17], (coef[:, 14:17] - BELIEF) @ np.linalg.inv(DOUBT), atol=0.01)
    assert 0 < np.count_nonzero(coef[0, :9]) < 9


@pytest.mark.parametrize("likelihood", [Normal(), Poisson(), Gamma(), StudentT()], ids=repr)
@pytest.mark.parametrize("route", ["dense", "sparse", "gradient", "sgd", "stream"])
def test_they_mix_under_every_likelihood_and_solver(likelihood, route):
    X, y = problem(300, 19)
    X[:, 8] /= 100  # so that its group stays out
    y = np.exp(y / 4) if likelihood.positive else y
    model = MAPRegression(likelihood, MIXED, random_state=0)
    model.set_params(solver=route if route in ("gradient", "sgd") else "auto")
    (model.partial_fit if route == "stream" else model.fit)(
        sparse.csr_array(X) if route == "sparse" else X, y
    )
    slopes = model.likelihood_.gradient(y, X @ model.coef_ + model.intercept_)
    assert_mode((slopes @ X)[None], model.coef_[None])
    table = model.summary()
    assert (table.lower < table.upper)[:-1].all()


def test_they_span_the_classes():
    X, y = labelled(300, 17, n_classes=3)
    X[:, [2, 5]] /= 5
    model = MAPLogisticRegression(dict(list(MIXED.items())[:3])).fit(X, y)
    assert_mode((np.eye(3)[y] - model.predict_proba(X)).T @ X, model.coef_)
    assert np.isfinite(model.summary().std_error).all()


@pytest.mark.parametrize("seed", range(24))
def test_the_group_lasso_on_awkward_columns(seed):
    rng = np.random.default_rng(seed)
    n, p = rng.choice([20, 200]), rng.choice([12, 90, 2400] if seed < 6 else [12, 90])
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1)) * rng.choice([0, 10])
    X[:, 1], X[:, -1] = X[:, 0], 5
    y = X[:, :6] @ rng.normal(size=6) + rng.normal(size=n)
    X *= 10 ** rng.uniform(-2, 2, p) if seed % 2 else 1
    labels = rng.integers(p // rng.choice([1, 3, 6]), size=p)
    alpha = abs((y - y.mean()) @ X).max() / n * rng.choice([0.3, 0.01, 1e-4])
    model = MAPLinearRegression(GroupLaplace(groups=labels), alpha=alpha).fit(X, y)
    pull = (y - model.predict(X)) @ X / n
    assert_group_conditions(pull[None], model.coef_[None], labels, 1 / alpha, 1e-4)


@pytest.mark.parametrize("positive", [False, True])
def test_groups_of_one_are_the_lasso(positive):
    X, y = problem(60, 12)
    found, expected = (
        MAPLinearRegression(prior, alpha=0.2, positive=positive).fit(X, y)
        for prior in (GroupLaplace(), Laplace())
    )
    assert_allclose(found.coef_, expected.coef_, atol=1e-8)
    assert found.log_posterior_ == pytest.approx(expected.log_posterior_)
    assert_allclose(found.summary().std_error, expected.summary().std_error, rtol=0.25)


@pytest.mark.parametrize("prior", [GroupLaplace(groups=LABELS), RandomWalk(order=2)], ids=repr)
def test_the_degrees_of_freedom_are_the_divergence_of_the_fit(prior):
    X, y = problem(25, 9)
    model = MAPLinearRegression(prior, alpha=0.2).fit(X, y)
    moved = (clone(model).fit(X, y + 1e-5 * unit).predict(X) @ unit for unit in np.eye(25))
    df = (sum(moved) - model.predict(X).sum()) / 1e-5
    assert model.noise_scale_**2 == pytest.approx(
        ((y - model.predict(X)) ** 2).sum() / (25 - df), 1e-3
    )


def test_a_group_without_data_has_its_priors_variance():
    X, y = problem(50, 7)
    X[:, 3:] = 0
    model = MAPLinearRegression({range(3, 7): GroupLaplace(2, [0] * 4)}).fit(X, y)
    radius = stats.gamma(4, scale=2 / 4**0.5)
    assert_allclose(model.summary().std_error[4:] ** 2, radius.moment(2) / 4, rtol=1e-3)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("likelihood", [Normal(0.5), Poisson()], ids=repr)
def test_a_walk_over_levels_sums_to_zero_and_learns_its_scale(order, likelihood):
    rng = np.random.default_rng(0)
    codes = np.arange(240) % 12
    y = rng.poisson(np.exp(1 + np.sin(codes / 2)))
    model = MAPRegression(likelihood, RandomWalk("evidence", order), categorical_features=[0])
    model.fit(codes[:, None], y)
    basis, differences = linalg.helmert(12).T, np.diff(np.eye(12), order, axis=0)
    Z, D = np.c_[np.ones(240), basis[codes]], np.c_[np.zeros(12 - order), differences @ basis]

    def laplace(scale):
        w = np.r_[1.0, np.zeros(11)]
        for _ in range(30):
            matrix = Z.T * likelihood.curvature(y, Z @ w) @ Z + D.T @ D / scale**2
            w += np.linalg.solve(matrix, likelihood.gradient(y, Z @ w) @ Z - D.T @ D @ w / scale**2)
        value = likelihood.log_density(y, Z @ w).sum() + stats.norm.logpdf(D @ w, 0, scale).sum()
        return value - np.linalg.slogdet(matrix)[1] / 2, w, np.linalg.inv(matrix)

    best = optimize.minimize_scalar(lambda scale: -laplace(scale)[0], bounds=(0.02, 5))
    assert model.prior_scale_ == pytest.approx(best.x, rel=1e-3)
    (_, w, covariance), lift = laplace(model.prior_scale_), linalg.block_diag(1, basis)
    assert_allclose(np.r_[model.intercept_, model.coef_], lift @ w, atol=1e-6)
    assert_allclose(model.posterior_.covariance, lift @ covariance @ lift.T, atol=1e-6)


def test_a_multivariate_gaussian_has_its_density_and_its_profile():
    X, y = problem(40, 3)
    model = MAPLinearRegression(MultivariateGaussian(BELIEF, DOUBT), noise_scale=2).fit(X, y)
    prior = stats.multivariate_normal(BELIEF, DOUBT).logpdf(model.coef_)
    assert model.log_posterior_ - model.log_likelihood_ == pytest.approx(prior)
    assert_allclose(model.summary(X, y, method="profile").upper, model.summary().upper, rtol=1e-5)
    held = MAPLinearRegression({range(3): model.prior, 1: Flat()}, noise_scale=2).fit(X, y)
    prior = stats.multivariate_normal(BELIEF[::2], DOUBT[::2, ::2]).logpdf(held.coef_[::2])
    assert held.log_posterior_ - held.log_likelihood_ == pytest.approx(prior)


def test_labels_match_a_covariance_to_the_columns():
    pd = pytest.importorskip("pandas")
    (X, y), names = problem(40, 3), ["c", "a", "b"]
    prior = MultivariateGaussian(pd.Series(BELIEF, names), pd.DataFrame(DOUBT, names, names))
    found = MAPLinearRegression(prior).fit(pd.DataFrame(X, columns=names)[sorted(names)], y)
    expected = MAPLinearRegression(MultivariateGaussian(BELIEF, DOUBT)).fit(X, y)
    assert_allclose(found.coef_, expected.coef_[[1, 2, 0]])


@pytest.mark.filterwarnings("ignore:The best score is at the edge")
@pytest.mark.parametrize("prior", [GroupLaplace(groups=LABELS), RandomWalk()], ids=repr)
@pytest.mark.parametrize("linear", [True, False])
def test_paths_agree_with_a_grid_search(prior, linear):
    X, y = problem(90, 9)
    path = MAPLinearRegressionCV(prior, alphas=8, cv=3)
    plain, name, scoring = MAPLinearRegression(prior), "alpha", "neg_mean_squared_error"
    if not linear:
        path = MAPRegressionCV("poisson", prior, prior_scales=8, cv=3)
        plain, name, scoring = (
            MAPRegression("poisson", prior),
            "prior_scale",
            "neg_mean_poisson_deviance",
        )
        y = special.expit(y) * 9
    grid = {name: getattr(path.fit(X, y), f"{name}s_")}
    search = GridSearchCV(plain, grid, scoring=scoring, cv=3).fit(X, y)
    assert_allclose(path.cv_scores_.mean(axis=0), search.cv_results_["mean_test_score"], rtol=1e-5)
    assert np.ptp(path.coef_path_[0]) < 0.01 * np.ptp(path.coef_path_[-1])
    assert path.set_params(cv=None).fit(X, y).cv_method_ == "five folds"


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (GroupLaplace(groups=[0, 1]), r"groups of shape \(2,\), but covers 3"),
        (GroupLaplace(groups=[0, None, 1]), "missing label in groups"),
        (GroupLaplace([1, 2, 3]), "one scale for all"),
        (GroupLaplace("evidence"), "needs a Gaussian"),
        (RandomWalk(order=0), "order must be"),
        (MultivariateGaussian(0, np.ones((3, 3))), "covariance that is not symmetric and positive"),
        (MultivariateGaussian(0, np.triu(DOUBT)), "covariance that is not symmetric and positive"),
        (MultivariateGaussian(0, np.eye(2)), r"covariance of shape \(2, 2\)"),
        (MultivariateGaussian([0, 0], DOUBT), r"mean of shape \(2,\)"),
    ],
)
def test_bad_arguments_are_named(prior, message):
    with pytest.raises(ValueError, match=message):
        MAPLinearRegression(prior).fit(*problem(20, 3))
