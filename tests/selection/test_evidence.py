"""The evidence, against the marginal likelihood written out and maximised by brute force."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special
from sklearn.datasets import load_diabetes, load_iris
from sklearn.utils.estimator_checks import check_sample_weight_equivalence_on_dense_data

from mapreg import MAPLinearRegression, MAPLogisticRegression
from mapreg.priors import Cauchy, Flat, Gaussian

OWN = Gaussian(scale="evidence")


def linear_data(n=60, p=8, noise=1.0, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p)) + 1
    coef = rng.standard_normal(p) * np.where(np.arange(p) < p // 2, 2, 0.5)
    return X, 3 + X @ coef + noise * rng.standard_normal(n)


def reml(X, y, scales, noise):
    """The density of y with the coefficients integrated out; an infinite scale is flat."""
    scales = np.broadcast_to(scales, X.shape[1])
    flat = np.isinf(scales)
    F, Z = np.c_[np.ones(len(y)), X[:, flat]], X[:, ~flat] * scales[~flat]
    V = noise**2 * np.eye(len(y)) + Z @ Z.T
    information = F.T @ np.linalg.solve(V, F)
    residual = y - F @ np.linalg.solve(information, F.T @ np.linalg.solve(V, y))
    volume = np.linalg.slogdet(V)[1] + np.linalg.slogdet(information)[1]
    count = len(y) - F.shape[1]
    return -(count * np.log(2 * np.pi) + volume + residual @ np.linalg.solve(V, residual)) / 2


def assert_peak(model, evidence, found):
    """The model's evidence is the function's value at `found`, and no search beats it."""
    assert_allclose(model.log_evidence_, evidence(*found), rtol=1e-8)
    best = optimize.minimize(
        lambda logs: -evidence(*np.exp(logs)),
        np.log(found) + 0.3,
        method="Nelder-Mead",
        options={"xatol": 1e-6, "fatol": 1e-11},
    )
    assert_allclose(found, np.exp(best.x), rtol=1e-4)


@pytest.mark.parametrize("shape", [(60, 8, 1.0), (40, 50, 8.0), (30, 1100, 60.0)])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_one_scale_at_a_given_noise(shape, layout):
    X, y = linear_data(*shape)
    noise = shape[2] / 2
    model = MAPLinearRegression(prior_scale="evidence", noise_scale=noise).fit(layout(X), y)
    assert_peak(model, lambda scale: reml(X, y, scale, noise), [model.prior_scale_])


def test_one_scale_and_the_noise():
    X, y = linear_data()
    model = MAPLinearRegression(prior_scale="evidence").fit(X, y)
    assert_peak(model, lambda *found: reml(X, y, *found), [model.prior_scale_, model.noise_scale_])
    assert_allclose(model.coef_, MAPLinearRegression(alpha=model.alpha_).fit(X, y).coef_)


def test_balanced_groups_give_the_analysis_of_variance():
    rng = np.random.default_rng(0)
    y = 3 * rng.standard_normal((7, 1)) + rng.standard_normal((7, 5))
    model = MAPLinearRegression(prior_scale="evidence").fit(np.eye(7).repeat(5, 0), y.ravel())
    within = y.var(axis=1, ddof=1).mean()
    assert_allclose(model.noise_scale_**2, within, rtol=1e-10)
    assert_allclose(model.prior_scale_**2, y.mean(axis=1).var(ddof=1) - within / 5, rtol=1e-10)


def test_a_scale_for_each_entry_beside_stated_flat_and_relative_ones():
    X, y = linear_data(p=12)
    prior = {range(4): OWN, range(6, 10): OWN, 4: Flat(), 5: Gaussian(1, 0.5)}
    model = MAPLinearRegression(prior, alpha=4).fit(X, y)

    def evidence(first, second, noise):
        scales = [first] * 4 + [np.inf, 0.5] + [second] * 4 + [noise / 2] * 2
        return reml(X, y - X[:, 5], scales, noise)

    scales = [model.prior_[key].scale for key in (range(4), range(6, 10))]
    assert_peak(model, evidence, [*scales, model.noise_scale_])


def test_two_scales_on_wide_data():
    X, y = linear_data(40, 100)
    y += X[:, 50:].sum(axis=1)
    model = MAPLinearRegression({range(50): OWN}, prior_scale="evidence", noise_scale=1).fit(X, y)
    found = [model.prior_[range(50)].scale, model.prior_scale_]
    assert_peak(model, lambda *scales: reml(X, y, np.repeat(scales, 50), 1), found)


def test_a_coefficient_on_its_bound_is_held_there():
    X, y = linear_data()
    prior = {0: Gaussian(-5, 1, upper=-4)}
    model = MAPLinearRegression(prior, prior_scale="evidence").fit(X, y - 3 * X[:, 0])
    held = MAPLinearRegression(prior_scale="evidence").fit(X[:, 1:], y + X[:, 0])
    assert_allclose(model.coef_, [-4, *held.coef_], rtol=1e-6)


@pytest.mark.parametrize("prior", ["gaussian", {range(4): OWN}])
@pytest.mark.parametrize("unit", [1e-30, 1e12])
def test_the_units_of_y_do_not_matter(prior, unit):
    X, y = linear_data()
    model = MAPLinearRegression(prior, prior_scale="evidence")
    assert_allclose(model.fit(X, y * unit).coef_ / unit, model.fit(X, y).coef_, rtol=1e-9)


@pytest.mark.parametrize("kind", [MAPLinearRegression, MAPLogisticRegression])
@pytest.mark.parametrize("prior", ["gaussian", {range(4): OWN}])
def test_a_weight_counts_as_copies(kind, prior):
    X, y = linear_data(noise=3)
    y = y if kind is MAPLinearRegression else y > np.median(y)
    counts = np.random.default_rng(1).integers(0, 4, len(y))
    weighted = kind(prior, prior_scale="evidence").fit(X, y, counts)
    copied = kind(prior, prior_scale="evidence").fit(X.repeat(counts, 0), y.repeat(counts))
    assert_allclose(weighted.coef_, copied.coef_, rtol=1e-7, atol=1e-9)
    assert_allclose(weighted.log_evidence_, copied.log_evidence_, rtol=1e-9)


def test_the_highest_of_several_peaks_is_found():
    X, y = load_diabetes(return_X_y=True)
    X, y = X[:80] * np.geomspace(1e-2, 1e3, 10), y[:80]
    model = MAPLinearRegression(prior_scale="evidence", noise_scale=55).fit(X, y)
    assert model.log_evidence_ >= max(reml(X, y, s, 55) for s in np.geomspace(1e-3, 1e3, 60))


@pytest.mark.parametrize("prior", ["gaussian", {range(4): OWN}])
def test_a_maximum_at_either_end(prior):
    X, y = linear_data(noise=0)
    model = MAPLinearRegression(prior, prior_scale="evidence")
    assert_allclose(model.fit(X, y).predict(X), y, atol=1e-7)
    unrelated = np.linalg.qr(np.c_[np.ones(len(y)), X], mode="complete")[0][:, -1]
    assert_allclose(model.fit(X, unrelated + 1e-3 * y).coef_, 0, atol=1e-8)
    assert_allclose(model.noise_scale_, np.std(unrelated + 1e-3 * y, ddof=1), rtol=1e-6)
    assert_allclose(model.fit(X, np.full(len(y), 2.0)).predict(X), 2)
    assert_allclose(model.fit(np.ones_like(X), y).predict(X), y.mean())


def laplace_evidence(X, y, scales):
    """With the scores of several classes summing to zero, and Newton's method written out."""
    n_classes = y.max() + 1
    mixing = np.array([[0.0], [1.0]])
    if n_classes > 2:
        mixing = np.linalg.svd(np.eye(n_classes) - 1 / n_classes)[0][:, :-1]
    rows = np.einsum("kc,ij->ikcj", mixing, np.c_[np.ones(len(y)), X]).reshape(
        len(y), n_classes, -1
    )
    ridge = np.tile(np.r_[0, np.broadcast_to(scales, X.shape[1]) ** -2.0], mixing.shape[1])
    theta = np.zeros(len(ridge))
    for _ in range(15):
        chance = special.softmax(rows @ theta, axis=1)
        centred = rows - np.einsum("ik,ikj->ij", chance, rows)[:, None]
        hessian = np.einsum("ikj,ikl->jl", centred * chance[:, :, None], centred) + np.diag(ridge)
        theta += np.linalg.solve(hessian, centred[np.arange(len(y)), y].sum(0) - ridge * theta)
    value = np.log(chance[np.arange(len(y)), y]).sum() - ridge @ theta**2 / 2
    volume = np.log(ridge[ridge > 0]).sum() - np.linalg.slogdet(hessian)[1]
    return value + (volume + mixing.shape[1] * np.log(2 * np.pi)) / 2


def test_logistic_scales():
    X, y = linear_data(150, noise=3)
    y = (y > np.median(y)).astype(int)
    model = MAPLogisticRegression(prior_scale="evidence").fit(X, y)
    assert_peak(model, lambda scale: laplace_evidence(X, y, scale), [model.prior_scale_])
    model = MAPLogisticRegression({range(4): OWN}, prior_scale="evidence").fit(X, y)
    found = [model.prior_[range(4)].scale, model.prior_scale_]
    assert_peak(model, lambda *scales: laplace_evidence(X, y, np.repeat(scales, 4)), found)


def test_multinomial_scale():
    X, y = load_iris(return_X_y=True)
    model = MAPLogisticRegression(prior_scale="evidence").fit(X[:, :2], y)
    assert_peak(model, lambda scale: laplace_evidence(X[:, :2], y, scale), [model.prior_scale_])


def test_separated_and_unrelated_classes():
    X = np.linspace(-1, 1, 20)[:, None]
    model = MAPLogisticRegression(prior_scale="evidence")
    assert model.fit(X, X[:, 0] > 0).score(X, X[:, 0] > 0) == 1
    assert np.isfinite([model.prior_scale_, model.log_evidence_]).all()
    assert_allclose(model.fit(X, np.arange(20) % 2).predict_proba(X), 0.5, atol=1e-6)


@pytest.mark.parametrize("kind", [MAPLinearRegression, MAPLogisticRegression])
@pytest.mark.parametrize("prior", ["laplace", "flat", Cauchy(), Gaussian(lower=0), {0: "laplace"}])
def test_other_priors_are_sent_to_cross_validation(kind, prior):
    X, y = linear_data()
    with pytest.raises(ValueError, match=kind.__name__ + "CV"):
        kind(prior, prior_scale="evidence").fit(X, y > 3)


@pytest.mark.parametrize("kind", [MAPLinearRegression, MAPLogisticRegression])
def test_a_weight_counts_as_copies_on_wide_data(kind):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The noise cannot be estimated")
        check_sample_weight_equivalence_on_dense_data(kind.__name__, kind(prior_scale="evidence"))


def test_several_scales_find_the_peak_that_one_does_among_unlike_units():
    X, y = linear_data()
    X *= np.geomspace(1e-4, 1e8, 8)
    one = MAPLinearRegression(prior_scale="evidence").fit(X, y)
    two = MAPLinearRegression({0: OWN}, prior_scale="evidence").fit(X, y)
    assert two.log_evidence_ > one.log_evidence_ - 1e-6


def test_too_large_a_problem_is_refused():
    with pytest.raises(ValueError, match="10,000 coefficients"):
        MAPLinearRegression(prior_scale="evidence").fit(sparse.eye_array(30_000), np.arange(30_000))
