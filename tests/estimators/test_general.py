"""MAPRegression and its CV class, under the package's own likelihoods."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV

from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPRegression, predict_interval
from mapreg.likelihoods import Binomial, Normal
from mapreg.priors import Cauchy, Gaussian, Laplace

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 4))
y = X @ [1.0, -0.5, 0.0, 0.2] + 2 * rng.normal(size=120)
TRIALS = rng.integers(1, 6, 120)
SUCCESSES = rng.binomial(TRIALS, stats.logistic.cdf(X[:, 0]))


@pytest.mark.parametrize("noise", [None, 1.5])
@pytest.mark.parametrize(("prior", "scale"), [("laplace", 0.3), ("gaussian", "evidence")])
def test_a_normal_likelihood_is_linear_regression(prior, scale, noise):
    ours = MAPRegression(Normal(noise), prior, prior_scale=scale).fit(X, y)
    linear = MAPLinearRegression(prior, prior_scale=scale, noise_scale=noise).fit(X, y)
    assert ours.likelihood_.scale == pytest.approx(linear.noise_scale_)
    assert ours.likelihood.scale == noise
    assert_allclose(predict_interval(ours, X), predict_interval(linear, X))
    assert ours.score(X, y, TRIALS) == pytest.approx(
        r2_score(y, linear.predict(X), sample_weight=TRIALS)
    )


@pytest.mark.parametrize("prior", [Gaussian(), Laplace(), Cauchy()], ids=repr)
def test_the_default_scale_is_the_noises_and_follows_the_units_of_y(prior):
    plain, large = (MAPRegression(prior=prior).fit(X, y * unit) for unit in (1, 1e6))
    assert plain.prior_scale_ == pytest.approx(plain.likelihood_.scale)
    assert_allclose(large.coef_, plain.coef_ * 1e6, rtol=1e-6)
    stated = MAPLinearRegression(
        prior, prior_scale=plain.prior_scale_, noise_scale=plain.prior_scale_
    )
    assert_allclose(plain.coef_, stated.fit(X, y).coef_, atol=1e-6)


@pytest.mark.parametrize("prior", ["flat", "gaussian", "laplace"])
def test_shares_with_their_trials_equal_a_row_for_each_trial(prior):
    shares = MAPRegression("binomial", prior).fit(X, SUCCESSES / TRIALS, TRIALS)
    labels = np.concatenate([np.arange(n) < k for n, k in zip(TRIALS, SUCCESSES, strict=True)])
    rows = MAPLogisticRegression(prior).fit(np.repeat(X, TRIALS, axis=0), labels)
    assert_allclose(shares.predict(X), rows.predict_proba(X)[:, 1])
    assert shares.log_posterior_ == pytest.approx(rows.log_posterior_)
    assert_allclose(predict_interval(shares, X), predict_interval(rows, X), rtol=1e-6)
    ratios = [model.summary(exponentiate=True).upper for model in (shares, rows)]
    assert_allclose(*ratios, rtol=1e-6)


def test_a_likelihoods_parameter_can_be_searched_from_its_name():
    grid = {"likelihood__scale": [2.0, 200.0]}
    search = GridSearchCV(MAPRegression("normal", prior_scale=1), grid).fit(X, y)
    assert search.best_estimator_.likelihood_.scale == 2


@pytest.mark.parametrize(
    ("likelihood", "target", "message"),
    [
        ("cauchy", y, "likelihood must be one of"),
        (Binomial, y, r"write Binomial\(\)"),
        (Cauchy(), y, "is a prior"),
        (Normal(0), y, "scale must be"),
        ("binomial", np.r_[np.zeros(119), 1.5], "support of Binomial: row 119 holds 1.5"),
        ("normal", np.c_[y, y], "1d array"),
    ],
)
def test_bad_input_is_named(likelihood, target, message):
    with pytest.raises(ValueError, match=message):
        MAPRegression(likelihood).fit(X, target)
