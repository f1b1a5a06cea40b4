"""Leave-one-out and the evidence where sizes differ by many orders."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import problem
from scipy import sparse

from mapreg import MAPLinearRegression, MAPLinearRegressionCV, linear_model
from mapreg.priors import Gaussian

pytestmark = pytest.mark.filterwarnings("ignore:The best score is at the edge")


def ridge_by_least_squares(X, y, alpha):
    ones = np.column_stack([np.ones(len(X)), X])
    rows = np.vstack([ones, alpha**0.5 * np.eye(ones.shape[1])[1:]])
    norms = np.linalg.norm(rows, axis=0)
    return np.linalg.lstsq(rows / norms, np.append(y, np.zeros(X.shape[1])), rcond=None)[0] / norms


@pytest.mark.parametrize("estimator", [linear_model.RidgeCV, MAPLinearRegressionCV])
@pytest.mark.parametrize("shape", [(40, 3), (15, 25)])
@pytest.mark.parametrize("huge", [1e5, 1e9, 1e13])
def test_leave_one_out_equals_refitting_beside_a_huge_entry(estimator, shape, huge):
    """Scores that are given as leave-one-out must be those of a refit without each row."""
    rng, alphas = np.random.default_rng(0), [100, 10, 1, 0.1]
    X = rng.normal(size=shape)
    y = X[:, 1] + rng.normal(size=len(X))
    X[0, 0] = huge

    def miss(row, alpha):
        fit = ridge_by_least_squares(np.delete(X, row, 0), np.delete(y, row), alpha)
        return y[row] - fit[0] - X[row] @ fit[1:]

    errors = np.array([np.mean([miss(row, a) ** 2 for row in range(len(y))]) for a in alphas])
    model = estimator(alphas=alphas).fit(X, y)
    assert -model.best_score_ == pytest.approx(errors.min(), rel=1e-3)
    assert model.alpha_ == alphas[errors.argmin()]
    if hasattr(model, "cv_scores_"):
        assert -model.cv_scores_.mean(axis=0) == pytest.approx(errors, rel=1e-3)


@pytest.mark.parametrize("n_groups", [8])
@pytest.mark.parametrize("size", [5])
@pytest.mark.parametrize("ratio", [1e5, 1e8, 1e11])
def test_the_evidence_finds_a_scale_far_above_the_noise(n_groups, size, ratio):
    """In a balanced layout the maximum of the evidence is the analysis of variance's estimate."""
    rng = np.random.default_rng(0)
    table = ratio * rng.normal(size=(n_groups, 1)) + rng.normal(size=(n_groups, size))
    noise = table.var(axis=1, ddof=1).mean()
    between = table.mean(axis=1).var(ddof=1) - noise / size
    X = np.repeat(np.eye(n_groups), size, axis=0)
    model = MAPLinearRegression(prior_scale="evidence").fit(X, table.ravel())
    found = [model.prior_scale_, model.noise_scale_]
    assert_allclose(found, np.sqrt([between, noise]), rtol=1e-2)


@pytest.mark.parametrize("shape", [(8, 5)])
@pytest.mark.parametrize("scales", [(1e7, 3), (3, 1e8), (1e9, 1e4)])
def test_the_evidence_finds_a_small_scale_beside_a_huge_one(shape, scales):
    rng, (m, n) = np.random.default_rng(0), shape
    table = scales[0] * rng.normal(size=(m, 1)) + scales[1] * rng.normal(size=n)
    table += rng.normal(size=shape)
    rows, columns = table.mean(axis=1), table.mean(axis=0)
    noise = ((table - rows[:, None] - columns + table.mean()) ** 2).sum() / (m - 1) / (n - 1)
    expected = [rows.var(ddof=1) - noise / n, columns.var(ddof=1) - noise / m, noise]
    X = np.hstack([np.repeat(np.eye(m), n, axis=0), np.tile(np.eye(n), (m, 1))])
    keys = range(m), range(m, m + n)
    model = MAPLinearRegression({key: Gaussian(scale="evidence") for key in keys})
    model.fit(X, table.ravel())
    found = [*(model.prior_[key].scale for key in keys), model.noise_scale_]
    assert_allclose(found, np.sqrt(expected), rtol=1e-2)


@pytest.mark.parametrize("unit", [1e9, 1e14])
def test_the_evidence_beside_a_column_in_huge_units(unit):
    """Once a column is huge, making it larger only shifts the evidence by a constant."""
    X, y = problem(200, 8)
    found, expected = (
        MAPLinearRegression(prior_scale="evidence").fit(X * [*[1] * 7, each], y)
        for each in (unit, 1e4)
    )
    assert_allclose(
        [found.prior_scale_, found.noise_scale_],
        [expected.prior_scale_, expected.noise_scale_],
        rtol=0.01,
    )


def test_repeated_sparse_entries_count_as_their_sum_in_the_noise():
    """Word counts built a token at a time, as in scipy's own example, have such entries."""
    rng = np.random.default_rng(1)
    tokens = np.repeat(rng.integers(3000, size=(2500, 6)), 4, axis=1)
    repeated = sparse.csr_array(
        (np.ones(tokens.size), tokens.ravel(), np.arange(2501) * 24), shape=(2500, 3000)
    )
    summed = repeated.copy()
    summed.sum_duplicates()
    target = summed @ rng.normal(size=3000) / 4 + rng.normal(size=2500)
    found, expected = (MAPLinearRegression(alpha=16).fit(A, target) for A in (repeated, summed))
    assert found.noise_scale_ == pytest.approx(expected.noise_scale_, rel=0.01)
