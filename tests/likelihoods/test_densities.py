"""Each family's own formulas, against scipy's distributions, differences and integrals."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from sklearn.metrics import mean_tweedie_deviance

from mapreg import MAPRegression, predict_interval
from mapreg._likelihoods import Response
from mapreg.likelihoods import Gamma, NegativeBinomial, Poisson, StudentT, Tweedie


class Compound:
    """A Poisson number of gamma amounts, summed term by term."""

    def __init__(self, mean, power, dispersion):
        self.count = np.arange(1, 400)[:, None]
        self.rate = mean ** (2 - power) / (dispersion * (2 - power))
        shape, scale = (2 - power) / (power - 1), dispersion * (power - 1) * mean ** (power - 1)
        self.total = stats.gamma(self.count * shape, scale=scale)

    def logpdf(self, y):
        terms = stats.poisson.logpmf(self.count, self.rate) + self.total.logpdf(y + (y == 0))
        return np.where(y == 0, -self.rate, special.logsumexp(terms, axis=0))

    def cdf(self, y):
        terms = stats.poisson.pmf(self.count, self.rate) * self.total.cdf(y)
        return np.exp(-self.rate) + terms.sum(axis=0)


PEERS = [
    (Poisson(), stats.poisson),
    (Tweedie(1, 1), stats.poisson),
    (NegativeBinomial(np.inf), stats.poisson),
    (NegativeBinomial(0.3), lambda mean: stats.nbinom(0.3, 0.3 / (0.3 + mean))),
    (NegativeBinomial(5000), lambda mean: stats.nbinom(5000, 5000 / (5000 + mean))),
    (Gamma(4), lambda mean: stats.gamma(1 / 4, scale=4 * mean)),
    (Tweedie(2, 0.01), lambda mean: stats.gamma(100, scale=mean / 100)),
    (Tweedie(0, 4), lambda mean: stats.norm(mean, 2)),
    (Tweedie(1.05, 2), lambda mean: Compound(mean, 1.05, 2)),
    (Tweedie(1.5, 0.1), lambda mean: Compound(mean, 1.5, 0.1)),
    (Tweedie(1.9, 3), lambda mean: Compound(mean, 1.9, 3)),
    (Tweedie(3, 0.2), lambda mean: stats.invgauss(0.2 * mean, scale=5)),
    (StudentT(3, 2), lambda mean: stats.t(3, np.log(mean), 2)),
]
with_peers = pytest.mark.parametrize(("likelihood", "peer"), PEERS, ids=[repr(p[0]) for p in PEERS])


def points(likelihood, n):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 40, n) * (1.0 if likelihood.support == "counts" else rng.uniform(size=n))
    return np.where(likelihood.in_support(y), y, 0.01), rng.uniform(-1, 4, n)


@with_peers
@pytest.mark.parametrize("n", [20, 3000])  # many Tweedie rows share a spline
def test_densities_and_distribution_functions(likelihood, peer, n):
    y, score = points(likelihood, n)
    found = likelihood.log_density(y, score)[:60], likelihood.cdf(y, score)[:60]
    y, known = y[:60], peer(np.exp(score[:60]))
    assert_allclose(
        found[0], (known.logpmf if likelihood.support == "counts" else known.logpdf)(y), 1e-9, 1e-7
    )
    assert_allclose(found[1], known.cdf(y), atol=1e-7)


@pytest.mark.parametrize(("power", "dispersion"), [(2.01, 0.5), (2.5, 2), (2.5, 1e-4), (6, 0.3)])
def test_a_tweedie_density_above_two_has_its_moments(power, dispersion):
    logs = np.linspace(-14, 6, 20001) * min(10 * dispersion**0.5, 1)
    y, likelihood = np.exp(logs), Tweedie(power, dispersion)
    density = np.exp(likelihood.log_density(y, 0 * y)) * y
    moments = [integrate.trapezoid(density * (y - 1) ** k, logs) for k in range(3)]
    assert_allclose(moments, [1, 0, dispersion], atol=1e-6)
    below = integrate.cumulative_trapezoid(density, logs, initial=0)[::500]
    assert_allclose(likelihood.cdf(y[::500], 0 * below), below, atol=1e-5)


@with_peers
def test_derivatives(likelihood, peer):
    (y, score), step = points(likelihood, 50), 1e-5
    values, slopes = (
        (method(y, score + step) - method(y, score - step)) / (2 * step)
        for method in (likelihood.log_density, likelihood.gradient)
    )
    assert_allclose(likelihood.gradient(y, score), values, 1e-6, 1e-6)
    assert (likelihood.curvature(y, score) >= np.maximum(-slopes, 0) * (1 - 1e-6)).all()
    if likelihood.self_concordant:
        assert_allclose(likelihood.information(y, score), -slopes, 1e-6)


@pytest.mark.parametrize("power", [0, 1, 1.001, 1.5, 1.999, 2, 3])
def test_deviances_are_scikit_learns(power):
    y, score = points(Tweedie(power), 50)
    expected = mean_tweedie_deviance(y, np.exp(score), power=power)
    assert Tweedie(power, 7).deviance(y, score).mean() == pytest.approx(expected, rel=1e-9)


@with_peers
@pytest.mark.parametrize("n_rows", [8, 400])
def test_an_interval_is_the_quantile_of_the_mixture(likelihood, peer, n_rows):
    y, X = points(likelihood, n_rows)[0], np.linspace(-1, 1, n_rows)[:, None]
    model, Z = MAPRegression(likelihood).fit(X, y + 1), np.array([[1, 0.0], [1, 3]])
    std = np.einsum("ij,jk,ik->i", Z, model.posterior_.covariance, Z) ** 0.5
    nodes = np.linspace(-6, 6, 601)
    shares = stats.norm.pdf(nodes) / stats.norm.pdf(nodes).sum()
    ends = np.transpose(predict_interval(model, Z[:, 1:], 0.9))
    for score, inexactness, both in zip(
        Z @ np.r_[model.intercept_, model.coef_], std, ends, strict=True
    ):
        known = peer(np.exp(score + inexactness * nodes))
        for end, tail in zip(both, (0.05, 0.95), strict=True):
            reached = known.cdf(end) @ shares
            if likelihood.support == "counts":
                assert known.cdf(end - 1) @ shares < tail <= reached
            else:
                assert reached >= tail if end == 0 else reached == pytest.approx(tail, abs=1e-6)


def test_quasi_poisson_predicts_by_the_negative_binomial_of_its_variance():
    mean = np.array([0.5, 3, 40])
    expected = stats.nbinom(mean / 2, 1 / 3).cdf(mean)
    assert_allclose(Poisson(3).cdf(mean, np.log(mean)), expected)


@pytest.mark.parametrize("y", [0, 1, 1e3, 1e9, 1e15])
@pytest.mark.parametrize("gap", [-30, -1, -1e-5, 1e-7, 1e-3, 40])
def test_the_poisson_deviance_cancels_no_more_than_the_mean_has_lost(y, gap):
    score = np.log([y or 1]) + gap
    with localcontext(prec=60):
        count, mean = Decimal(y), Decimal(np.exp(score)[0])
        exact = 2 * ((count * (count / mean).ln() if y else 0) - count + mean)
    found = Poisson().deviance(np.array([y], float), score)
    assert_allclose(found, float(exact), rtol=2e-15 / min(abs(gap), 1))


def test_poisson_densities_where_the_mean_leaves_the_range_of_floats():
    y, score = np.array([0.0, 3, 0, 3]), np.array([-800.0, -800, 800, 800])
    found = Poisson().log_density(y, score)
    assert_allclose(found, [0, -2400 - np.log(6), -np.inf, -np.inf], rtol=1e-14)


@with_peers
def test_a_y_of_few_bits_loses_none(likelihood, peer):
    score = np.log([180.0])
    small, usual = (likelihood.deviance(np.array([200], kind), score) for kind in (np.uint8, float))
    assert_allclose(small, usual, rtol=1e-12)


def exact_deviance(likelihood, y, mean):
    if isinstance(likelihood, NegativeBinomial):
        total = y + (shape := Decimal(likelihood.shape))
        return 2 * (y * (y / mean).ln() - total * (total / (mean + shape)).ln())
    low, high = 1 - Decimal(likelihood.power), 2 - Decimal(likelihood.power)
    if not (low and high):
        return 2 * ((y / mean).ln() * (y if high else -1) + (mean - y if high else y / mean - 1))
    return 2 * (y**high / (low * high) - y * mean**low / low + mean**high / high)


@pytest.mark.parametrize("score", [-1e5, -1500, -720, -501, -499, 499, 501, 720, 1500, 1e5])
@pytest.mark.parametrize(
    "likelihood", [Poisson(), NegativeBinomial(3), Gamma(), *map(Tweedie, (1.2, 1.9, 3))], ids=repr
)
def test_a_deviance_is_right_wherever_it_is_a_float(likelihood, score):
    with localcontext(prec=60):
        exact = float(exact_deviance(likelihood, Decimal(2), Decimal(score).exp()))
    assert_allclose(likelihood.deviance(np.array([2.0]), np.array([score], float)), exact, 1e-12)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("level", "stray"), [(0, 0), (-3, 0), (25, 0), (0, -800)])
def test_the_poisson_total_keeps_its_digits(level, stray, weighted):
    rng = np.random.default_rng(0)
    score, weights = level + rng.normal(size=300), rng.uniform(size=300) ** weighted
    score[0] += stray  # where a mean vanishes
    y = rng.poisson(means := np.exp(score)) * 1.0
    with localcontext(prec=60):
        rows = zip(*(map(Decimal, own) for own in (y, means, weights)), strict=True)
        exact = sum(w * (k - mean - (k * (k / mean).ln() if k else 0)) for k, mean, w in rows)
    total, slopes = Poisson().value_and_gradient(
        Response(y, weights if weighted else None), score[None]
    )
    assert_allclose(total, float(exact), rtol=1e-10)
    assert_allclose(slopes[0], (y - means) * weights, rtol=1e-6)
