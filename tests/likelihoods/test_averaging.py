"""Means averaged over a normal term in the scores, against scipy's quadrature and plain grids."""

import tracemalloc

import numpy as np
import pytest
from families import Waiting
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from mapreg._likelihoods import Binomial, Categorical, Poisson, family_of
from mapreg._likelihoods.averaging import averaged_log_odds, averaged_mean, matching_scores

SCALES = [1e-6, 0.3, 1.0, 3.0, 10.0]
SCORES = np.array([[-60.0, -12.0, -3.0, 0.0, 0.4, 5.0]])


class Falling(Waiting):
    """A mean that falls with the score, and faster than a logistic one."""

    def mean(self, score):
        return -np.expm1(-np.exp(-score))


def by_quad(mean, score, scale):
    def integrand(z):
        return mean(np.array([score + scale * z]))[0] * stats.norm.pdf(z)

    return integrate.quad(integrand, -25, 25, points=np.arange(-20, 21, 4), epsabs=0, limit=200)[0]


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("likelihood", [Binomial(), Poisson(), Falling()], ids=repr)
def test_a_mean_and_its_matching_score(likelihood, scale):
    family, variances = family_of(likelihood), np.full(SCORES.shape, scale**2)
    with np.errstate(over="ignore"):
        expected = [by_quad(likelihood.mean, score, scale) for score in SCORES[0]]
    assert_allclose(averaged_mean(family, SCORES, variances), expected, rtol=1e-5)
    matching = matching_scores(family, SCORES, variances)
    assert_allclose(family.expected_value(matching), expected, rtol=1e-5)


@pytest.mark.parametrize("scale", SCALES)
def test_log_odds_too_long_for_a_probability(scale):
    scores = np.array([[-5000.0, -300.0, 300.0, 5000.0]])
    found = averaged_log_odds(Binomial(), scores, np.full(scores.shape, scale**2))
    assert_allclose(found, scores - np.sign(scores) * scale**2 / 2, rtol=0, atol=1e-6)


@pytest.mark.parametrize("scale", SCALES)
def test_a_softmax_against_a_grid_over_its_two_differences(scale):
    scores = np.array([[0, 0, 0], [1, -2, 0.5], [3, -25, 0], [0, -900, -140]]).T
    z = np.linspace(-25, 25, 801)
    a, b = np.meshgrid(z, z)
    shifts = scale * np.array([0 * a, 2**0.5 * a, 0.5**0.5 * a + 1.5**0.5 * b])
    log_weights = special.log_softmax(-(a**2 + b**2) / 2)
    found = averaged_log_odds(Categorical(3), scores, np.full(scores.shape, scale**2))
    for row, log_odds in zip(scores.T, found.T, strict=True):
        logs = special.log_softmax(row[:, None, None] + shifts, axis=0)
        expected = special.logsumexp(logs + log_weights, axis=(1, 2))
        assert_allclose(special.log_softmax(log_odds), expected, rtol=0, atol=1e-4)


def test_a_grid_over_several_scores_agrees_with_the_softmax_integral():
    scores, variances = np.array([[1.0, 0], [-2, 3], [0, 0]]), np.array([[0.64, 0]] * 3)
    expected = special.softmax(averaged_log_odds(Categorical(3), scores, variances), axis=0)
    assert_allclose(averaged_mean(Categorical(3), scores, variances), expected, rtol=1e-5)


@pytest.mark.parametrize("family", [Binomial(), Categorical(4)], ids=repr)
def test_memory_does_not_grow_with_rows_times_nodes(family):
    scores = np.random.default_rng(0).normal(size=(family.n_scores, 20_000))
    tracemalloc.start()
    averaged_log_odds(family, scores, np.full(scores.shape, 100.0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6
