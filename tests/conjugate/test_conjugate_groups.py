import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize

from mapreg.conjugate import Beta, Gamma

# Efron and Morris (1975), as in the R package pscl: hits in the first 45 at-bats of 1970, and the
# batting average over the rest of that season, in thousandths.
HITS = np.array([18, 17, 16, 15, 14, 14, 13, 12, 11, 11, 10, 10, 10, 10, 10, 9, 8, 7])
REST = [346, 298, 276, 222, 273, 270, 263, 210, 269, 230, 264, 256, 303, 264, 226, 285, 316, 200]


def maximise(log_likelihood, start):
    found = minimize(
        lambda z: -log_likelihood(*np.exp(z)).sum(),
        np.log(start),
        method="Nelder-Mead",
        options={"xatol": 1e-7},
    )
    return np.exp(found.x)


def test_batters():
    posterior = Beta.from_groups(HITS, 45 - HITS).update(successes=HITS, failures=45 - HITS)
    errors = np.array([HITS / 45, posterior.mode]) - np.divide(REST, 1000)
    assert np.sqrt(np.mean(errors**2, axis=1)).round(3).tolist() == [0.065, 0.036]


@pytest.mark.parametrize(("a", "b", "most"), [(3, 30, 80), (0.3, 0.4, 20), (2000, 9000, 10**5)])
def test_beta_maximises_the_marginal_likelihood(a, b, most):
    rng = np.random.default_rng(0)
    trials = rng.integers(0, most, 200)
    wins = rng.binomial(trials, rng.beta(a, b, 200))
    prior = Beta.from_groups(wins, trials - wins)
    best = maximise(lambda a, b: stats.betabinom.logpmf(wins, trials, a, b), [a, b])
    assert_allclose([prior.a, prior.b], best, rtol=1e-3)


@pytest.mark.parametrize(("shape", "rate"), [(2, 3), (0.1, 0.01), (3000, 1)])
def test_gamma_maximises_the_marginal_likelihood(shape, rate):
    rng = np.random.default_rng(0)
    exposure = rng.lognormal(1, 1, 200)
    events = rng.poisson(rng.gamma(shape, 1 / rate, 200) * exposure)
    prior = Gamma.from_groups(events, exposure)
    best = maximise(lambda s, r: stats.nbinom.logpmf(events, s, r / (r + exposure)), [shape, rate])
    assert_allclose([prior.shape, prior.rate], best, rtol=1e-3)
    rescaled = Gamma.from_groups([*events, 0], [*exposure * 1e12, 0])
    assert_allclose([rescaled.shape, rescaled.rate / 1e12], [prior.shape, prior.rate], rtol=1e-4)


@pytest.mark.parametrize("size", [1, 1e9])
def test_no_excess_spread_gives_the_pooled_data_as_prior(size):
    beta = Beta.from_groups(np.full(50, 30 * size), 70 * size)
    assert_allclose([beta.a, beta.b], [1500 * size, 3500 * size], rtol=1e-6)
    gamma = Gamma.from_groups(np.array([2, 4, 6]) * size, [1, 2, 3])
    assert_allclose([gamma.shape, gamma.rate], [12 * size, 6])


def test_groups_that_cannot_show_spread():
    assert Beta.from_groups(0, [4, 6]) == Beta(0.5, 10.5)
    assert Gamma.from_groups(0, [4, 6]) == Gamma(0.5, 10)
    one_trial_each = Beta.from_groups([1, 0, 0, 1, 0], [0, 1, 1, 0, 1])
    assert_allclose([one_trial_each.a, one_trial_each.b], [2, 3])
    assert_allclose(Beta.from_groups(3, 9).mean, 0.25)


def test_all_or_nothing_groups_keep_their_own_rates():
    wins, losses = [9, 0, 7, 0], [0, 8, 0, 5]
    posterior = Beta.from_groups(wins, losses).update(successes=wins, failures=losses)
    assert_allclose(posterior.mean, [1, 0, 1, 0], atol=1e-5)


@pytest.mark.parametrize("family", [Beta, Gamma])
@pytest.mark.parametrize("nothing", [[], [0, 0]])
def test_no_data(family, nothing):
    with pytest.raises(ValueError, match="nothing to learn"):
        family.from_groups(nothing, nothing)
