"""What the parameters and fitted attributes mean, against scikit-learn and closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_wine
from sklearn.linear_model import ElasticNet, Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale

from mapreg import MAPLinearRegression, MAPLogisticRegression, MLELinearRegression
from mapreg.priors import GaussianLaplace

X, y = load_diabetes(return_X_y=True)
WINE, CULTIVAR = scale(load_wine().data[:, :6]), load_wine().target
TIGHT = {"tol": 1e-14, "max_iter": 100_000}
WEIGHTS = np.random.default_rng(0).uniform(0, 3, len(y))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (MLELinearRegression(), LinearRegression()),
        (MAPLinearRegression("flat"), LinearRegression()),
        (MLELinearRegression(positive=True), LinearRegression(positive=True)),
        (MAPLinearRegression(), Ridge()),
        (MAPLinearRegression(alpha=0.1, fit_intercept=False), Ridge(0.1, fit_intercept=False)),
        (MAPLinearRegression("laplace", alpha=0.1), Lasso(0.1, **TIGHT)),
        (MAPLinearRegression("laplace", positive=True), Lasso(positive=True, **TIGHT)),
        (MAPLinearRegression(GaussianLaplace(), alpha=0.01), ElasticNet(0.01, **TIGHT)),
        (MAPLinearRegression(prior_scale=200, noise_scale=50), Ridge(50**2 / 200**2)),
        (
            MAPLinearRegression("laplace", prior_scale=30, noise_scale=50),
            Lasso(50**2 / (30 * WEIGHTS.sum()), **TIGHT),
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_linear_fits_agree_with_scikit_learn(ours, theirs):
    ours, theirs = clone(ours).fit(X, y, WEIGHTS), clone(theirs).fit(X, y, WEIGHTS)
    assert_allclose(ours.coef_, theirs.coef_, rtol=1e-9)
    assert_allclose(ours.predict(X), theirs.predict(X), rtol=1e-9)
    assert ours.score(X, y) == pytest.approx(theirs.score(X, y))


@pytest.mark.parametrize("labels", [CULTIVAR == 1, CULTIVAR], ids=["binary", "multinomial"])
@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 3, 1: 0.5}], ids=str)
def test_logistic_fits_agree_with_scikit_learn(labels, class_weight):
    ours = MAPLogisticRegression(prior_scale=2, class_weight=class_weight).fit(WINE, labels)
    theirs = LogisticRegression(C=4, class_weight=class_weight, solver="newton-cg", tol=1e-10)
    theirs.fit(WINE, labels)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-7)
    assert_array_equal(ours.predict(WINE), theirs.predict(WINE))
    for method in "decision_function", "predict_proba", "predict_log_proba":
        assert_allclose(getattr(ours, method)(WINE), getattr(theirs, method)(WINE), atol=1e-6)


def test_balanced_class_weights_count_sample_weights():
    counts = np.arange(len(CULTIVAR)) % 3 + 2 * (CULTIVAR == 0)
    model = MAPLogisticRegression(class_weight="balanced")
    repeated = clone(model).fit(WINE.repeat(counts, axis=0), CULTIVAR.repeat(counts))
    assert_allclose(model.fit(WINE, CULTIVAR, counts).coef_, repeated.coef_, atol=1e-8)


def test_the_noise_of_least_squares_is_the_unbiased_one():
    model = MLELinearRegression().fit(X, y)
    assert model.noise_scale_**2 == pytest.approx(((y - model.predict(X)) ** 2).sum() / (442 - 11))


def test_the_noise_under_a_gaussian_prior_agrees_with_its_own_fit():
    model = MAPLinearRegression(prior_scale=100).fit(X, y)
    squares = np.linalg.svd(X - X.mean(axis=0), compute_uv=False) ** 2
    freedom = 1 + (squares / (squares + model.alpha_)).sum()
    variance = ((y - model.predict(X)) ** 2).sum() / (442 - freedom)
    assert model.noise_scale_**2 == pytest.approx(variance)
    assert model.alpha_ == pytest.approx(variance / 100**2)
    assert_allclose(model.coef_, Ridge(model.alpha_).fit(X, y).coef_)


@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
def test_the_two_spellings_of_strength_translate(prior):
    by_alpha = MAPLinearRegression(prior, alpha=0.2).fit(X, y)
    by_scale = MAPLinearRegression(prior, prior_scale=by_alpha.prior_scale_).fit(X, y)
    assert by_scale.alpha_ == pytest.approx(0.2)
    assert_allclose(by_scale.coef_, by_alpha.coef_, rtol=1e-6)


def test_the_noise_does_not_collapse_on_wide_data():
    rng = np.random.default_rng(0)
    wide = rng.standard_normal((100, 200))
    target = wide @ rng.normal(0, 0.1, 200) + 2 * rng.standard_normal(100)
    assert 1.5 < MAPLinearRegression(prior_scale=0.1).fit(wide, target).noise_scale_ < 2.5


def test_a_noise_that_cannot_be_estimated_warns_only_if_the_fit_needs_it(recwarn):
    shares = np.full(442, 1 / 442)
    MLELinearRegression().fit(X[:5], y[:5])
    MAPLinearRegression(alpha=1, weight_type="frequency").fit(X, y, shares)
    assert not recwarn
    with pytest.warns(UserWarning, match="noise_scale"):
        model = MAPLinearRegression(prior_scale=1, weight_type="frequency").fit(X, y, shares)
    assert np.isfinite(model.coef_).all()


@pytest.mark.parametrize(
    ("prior", "density"), [("gaussian", stats.norm), ("laplace", stats.laplace)]
)
def test_the_reported_densities(prior, density):
    linear = MAPLinearRegression(prior, prior_scale=100).fit(X, y)
    logistic = MAPLogisticRegression(prior, prior_scale=2).fit(WINE, CULTIVAR)
    for model, likelihood in [
        (linear, stats.norm.logpdf(y, linear.predict(X), linear.noise_scale_).sum()),
        (logistic, -log_loss(CULTIVAR, logistic.predict_proba(WINE), normalize=False)),
    ]:
        log_prior = density.logpdf(model.coef_, scale=model.prior_scale).sum()
        assert model.log_likelihood_ == pytest.approx(likelihood)
        assert model.log_posterior_ == pytest.approx(likelihood + log_prior)
        assert model.history_[-1] == model.log_posterior_
        assert len(model.history_) == model.n_iter_
        assert (np.diff(model.history_) > -1e-9).all()


@pytest.mark.parametrize("options", [{"alpha": 0.1}, {"prior_scale": 100}], ids=str)
@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
def test_several_targets_are_fitted_each_on_its_own(prior, options):
    targets, model = np.column_stack([y, 1e3 * np.log(y)]), MAPLinearRegression(prior, **options)
    together = clone(model).fit(X, targets)
    for k, target in enumerate(targets.T):
        assert_allclose(together.predict(X)[:, k], model.fit(X, target).predict(X))
        assert together.noise_scale_[k] == pytest.approx(model.noise_scale_)
