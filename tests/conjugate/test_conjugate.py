import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize, minimize_scalar
from scipy.special import softmax

from mapreg.conjugate import Beta, Dirichlet, Gamma, InverseGamma, Normal

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")

DATA = np.array([2.1, 0.4, 3.3, 1.7, 0.9])
TRIES = np.array([3, 1, 7, 2])
# Each: the posterior, log of likelihood times prior straight from scipy, and where to look.
UPDATES = {
    "binomial": (
        Beta(3, 8).update(successes=58, failures=42),
        lambda p: stats.binom.logpmf(58, 100, p) + stats.beta.logpdf(p, 3, 8),
        (1e-9, 1 - 1e-9),
    ),
    "geometric": (
        Beta(2, 2).update(successes=4, failures=TRIES.sum() - 4),
        lambda p: stats.geom.logpmf(TRIES[:, None], p).sum(0) + stats.beta.logpdf(p, 2, 2),
        (1e-9, 1 - 1e-9),
    ),
    "negative binomial": (
        Beta(0.5, 4).update(successes=5, failures=9),
        lambda p: stats.nbinom.logpmf(9, 5, p) + stats.beta.logpdf(p, 0.5, 4),
        (1e-9, 1 - 1e-9),
    ),
    "poisson": (
        Gamma(10, 5).update(events=11, exposure=2),
        lambda r: stats.poisson.logpmf(11, 2 * r) + stats.gamma.logpdf(r, 10, scale=0.2),
        (1e-9, 15),
    ),
    "exponential": (
        Gamma(2, 4).update(events=5, exposure=DATA.sum()),
        lambda r: (
            stats.expon.logpdf(DATA[:, None], scale=1 / r).sum(0)
            + stats.gamma.logpdf(r, 2, scale=0.25)
        ),
        (1e-9, 5),
    ),
    "mean": (
        Normal(-1, 0.7).update(total=DATA.sum(), count=5, noise_scale=1.5),
        lambda m: stats.norm.logpdf(DATA[:, None], m, 1.5).sum(0) + stats.norm.logpdf(m, -1, 0.7),
        (-6, 6),
    ),
    "variance": (
        InverseGamma(6, 2).update(sum_of_squares=np.sum((DATA - 1) ** 2), count=5),
        lambda v: (
            stats.norm.logpdf(DATA[:, None], 1, np.sqrt(v)).sum(0)
            + stats.invgamma.logpdf(v, 6, scale=2)
        ),
        (1e-3, 30),
    ),
}
EXAMPLES = [Beta([2, 3], 4), Gamma(2, 3), Dirichlet([2, 3]), Normal(0, [1, 2]), InverseGamma(3, 1)]


def test_textbook_figures():
    assert_allclose(
        Beta([3, 7], [8, 4]).update(successes=58, failures=42).mode, [60 / 109, 64 / 109]
    )
    rate = Gamma(shape=10, rate=5).update(events=11, exposure=2)
    assert rate == Gamma(21, 7)
    assert (rate.mode, rate.mean) == (20 / 7, 3)
    counts = np.array([3, 2, 0, 3, 1, 3])
    assert_allclose(Dirichlet(2).update(counts).mode * 18, [4, 3, 1, 4, 2, 4])
    assert_allclose(Dirichlet(np.ones(6)).update(counts).mode, counts / 12)


@pytest.mark.parametrize("name", UPDATES)
def test_mode_maximises_likelihood_times_prior(name):
    posterior, log_joint, bounds = UPDATES[name]
    found = minimize_scalar(lambda x: -log_joint(x).sum(), bounds=bounds, options={"xatol": 1e-10})
    assert_allclose(posterior.mode, found.x, rtol=1e-6)


@pytest.mark.parametrize("name", UPDATES)
def test_mean_and_interval_match_quadrature(name):
    posterior, log_joint, bounds = UPDATES[name]
    x = np.linspace(*bounds, 50_001)
    mass = softmax(log_joint(x))
    assert_allclose(posterior.mean, mass @ x, rtol=1e-6)
    ends = np.interp([0.1, 0.9], np.cumsum(mass) - mass / 2, x)
    assert_allclose(posterior.interval(0.8), ends, atol=1e-5)


def test_dirichlet_mode_maximises_likelihood_times_prior():
    prior, counts = [2, 0.5, 4], [3, 6, 0]

    def loss(z):
        p = softmax([*z, 0])
        return -stats.multinomial.logpmf(counts, 9, p) - stats.dirichlet.logpdf(p, prior)

    found = softmax([*minimize(loss, [0, 0]).x, 0])
    assert_allclose(Dirichlet(prior).update(counts).mode, found, atol=1e-5)


def test_dirichlet_mean_and_intervals_match_draws():
    shares = Dirichlet([2, 5, 9])
    draws = shares.to_scipy().rvs(100_000, random_state=0)
    assert_allclose(shares.mean, draws.mean(axis=0), atol=2e-3)
    assert_allclose(shares.interval(0.9), np.quantile(draws, [0.05, 0.95], axis=0), atol=3e-3)


def test_modes_on_the_boundary():
    assert_allclose(Beta([0.5, 3, 1, 0.5, 1], [3, 0.5, 2, 1, 0.5]).mode, [0, 1, 0, 0, 1])
    assert Gamma(0.5, 2).mode == 0
    assert_allclose(Dirichlet([0.5, 2, 4]).mode, [0, 0.25, 0.75])
    assert InverseGamma(1, 2).mean == np.inf


@pytest.mark.parametrize("flat", [Beta(1, 1), Beta(0.5, 0.2), Dirichlet([1, 1, 0.5])])
def test_mode_that_is_not_unique(flat):
    with pytest.raises(ValueError, match="not unique"):
        _ = flat.mode


def test_groups_broadcast():
    posterior = Beta([[2], [5]], 3).update(successes=[0, 1, 9], failures=4)
    assert posterior.mode.shape == posterior.interval()[0].shape == (2, 3)
    assert posterior.mode[1, 2] == Beta(14, 7).mode
    assert_allclose(Dirichlet(2).update([[1, 3], [0, 0]]).mode, [[1 / 3, 2 / 3], [0.5, 0.5]])
    assert type(Beta(2, 2).mode) is float


@pytest.mark.parametrize("column", [pd.Series([1, 2], dtype="Int64"), pl.Series([1, 2])])
def test_columns_of_frames(column):
    assert Beta(1, 1).update(successes=column, failures=0) == Beta([2, 3], 1)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_normal_in_any_units(unit):
    posterior = Normal(0, unit).update(total=8 * unit, count=3, noise_scale=unit)
    assert_allclose([posterior.mean, posterior.scale], [2 * unit, unit / 2])


@pytest.mark.parametrize("distribution", EXAMPLES)
def test_copies_are_equal_and_immutable(distribution):
    data = pickle.dumps(distribution)
    assert b"mapreg.conjugate" in data
    assert b"mapreg.conjugate._" not in data
    for twin in (distribution, pickle.loads(data), copy.deepcopy(distribution)):
        assert twin == distribution
        assert hash(twin) == hash(distribution)
        for name, value in vars(twin).items():
            assert isinstance(value, float) or not value.flags.writeable
            with pytest.raises(AttributeError, match="immutable"):
                setattr(twin, name, 1)


def test_parameters_are_copied():
    a = np.array([2.0, 3.0])
    prior = Beta(a, 1)
    a[0] = 9
    assert prior.a[0] == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Beta(0, 1), "a must be positive"),
        (lambda: Gamma(1, [1, -1]), "rate must be positive.* at index 1"),
        (lambda: Normal(np.nan, 1), "mean is missing"),
        (lambda: Beta("many", 1), "a must hold real numbers"),
        (lambda: Beta([2, 1], 1).mode, "not unique at index 1"),
        (lambda: Beta(1, 1).update(successes=-1, failures=3), "successes must be zero or more"),
        (lambda: Beta(1, 1).update(successes=[1, pd.NA], failures=3), "successes.*missing"),
        (lambda: Beta(1, 1).update(successes=[1, 2], failures=[1, 2, 3]), r"failures \(3,\)"),
        (lambda: Beta(1, 1).interval(95), "between 0 and 1"),
        (lambda: Gamma(1, 1).update(events=[0, 2], exposure=0), "no exposure at index 1"),
        (lambda: Gamma(1, 1).update(events=1, exposure=np.timedelta64(3, "D")), "timedelta"),
        (lambda: Dirichlet(2).mode, "number of categories"),
        (lambda: Dirichlet(2).update(3), "two or more categories"),
        (lambda: Dirichlet([[1, 2], [3, 4]]).to_scipy(), "one group"),
        (lambda: Normal(0, 1).update(total=3, count=0, noise_scale=1), "count is zero"),
        (lambda: InverseGamma(1, 1).update(sum_of_squares=3, count=0), "count is zero"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
