"""Each kind of fault that linear solvers are known for, on inputs beyond the hard cases."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import Problem
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from mapreg import MAPLinearRegression, MAPLogisticRegression, MLELinearRegression
from mapreg.priors import Flat, Gaussian, GaussianLaplace

each_layout = pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
each_solver = pytest.mark.parametrize("solver", ["natural", "gradient"])


def draw(seed, n_rows, n_columns, n_classes=0):
    """Normal columns with short mantissas, so that sums of them are exact, and a target."""
    rng = np.random.default_rng(seed)
    X = np.round(rng.standard_normal((n_rows, n_columns)) * 2**16) / 2**16
    signal = X[:, :2] @ rng.standard_normal((2, max(n_classes, 1)))
    if n_classes:
        return X, (signal + rng.gumbel(size=signal.shape)).argmax(axis=1)
    return X, signal[:, 0] + 2 + rng.standard_normal(n_rows) / 2


def with_timestamps(X):
    """The first two columns become the start and the end of a visit, in Unix seconds."""
    start = np.round(1.7e9 + 1e7 * X[:, 0])
    return np.column_stack([start, start + np.round(60 * X[:, 1]), X[:, 2:]])


def by_duration(X):
    """The same span without the near-duplicate."""
    return np.column_stack([X[:, 0], X[:, 1] - X[:, 0], X[:, 2:]])


# Rank and the least norm


@each_layout
def test_copies_in_mixed_units_share_by_least_norm(layout):
    X, y = draw(0, 50, 3)
    units = np.array([2.0**20, 2.0**-20, 1])
    copies = np.column_stack([X * units, X * units * 4 + 8, np.full(50, 0.1)])
    for model, target in (MLELinearRegression(), y), (MAPLogisticRegression("flat"), y > 2):
        coef = np.ravel(model.fit(X, target).coef_) / units
        expected = np.concatenate([coef / 17, coef * 4 / 17, [0]])
        assert_allclose(np.ravel(model.fit(layout(copies), target).coef_), expected, rtol=1e-7)
    assert MLELinearRegression().fit(layout(copies), y).rank_ == 3


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        *product([np.asarray, sparse.csr_array], [(10, 30), (60, 1500)]),
        (sparse.csr_array, (1010, 2100)),
    ],
)
def test_wide_least_squares_has_the_least_norm(layout, shape):
    X, y = draw(1, *shape)
    X[:, 3:] *= np.random.default_rng(1).random((shape[0], shape[1] - 3)) < 20 / shape[1]
    expected = np.linalg.solve(X @ X.T, y) @ X
    model = MLELinearRegression(fit_intercept=False).fit(layout(X), y)
    assert_allclose(model.coef_, expected, atol=1e-4 * abs(expected).max())


# Near-duplicate timestamps


@each_layout
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_near_duplicate_timestamps_keep_their_rank(layout, n_classes):
    X, y = draw(2, 200, 3, n_classes)
    X = with_timestamps(X)
    model = MAPLogisticRegression("flat") if n_classes else MLELinearRegression()
    expected = model.fit(by_duration(X), y).coef_[..., 1:]
    assert_allclose(model.fit(layout(X), y).coef_[..., 1:], expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("l1_ratio", [0.5, 1])
@pytest.mark.parametrize("intercept", [True, False])
def test_near_duplicate_timestamps_under_a_kink(seed, n_classes, l1_ratio, intercept):
    X, y = draw(seed, 40, 5, n_classes)
    X, options = with_timestamps(X), {"prior": GaussianLaplace(l1_ratio, scale=1)}
    kind = MAPLogisticRegression if n_classes else MAPLinearRegression
    options.update({} if n_classes else {"noise_scale": 1}, fit_intercept=intercept)
    model = kind(**options).fit(X, y)
    # Lengthening the visits is all but invisible along each timestamp's own axis.
    problem = Problem(X, y, logistic=n_classes > 0, intercept=intercept)
    coef = np.atleast_2d(model.coef_)
    pull = problem.residuals(problem.scores(model)).T @ (X[:, 1] - X[:, 0])
    resistance = (1 - l1_ratio) * (coef[:, 1] - coef[:, 0])
    assert (abs(pull - resistance) <= 2 * l1_ratio + 1e-2).all()


# A loss that is flat near its optimum


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("scale", [10, 1e4])
@pytest.mark.parametrize("seed", range(3))
def test_multinomial_coefficients_sum_to_zero_in_any_units(seed, scale, intercept):
    X, y = draw(seed, 60, 4, n_classes=4)
    X = (X + np.array([0, 1e4, 0, 0])) * 2.0 ** np.array([20, 10, 0, -10])
    coef = MAPLogisticRegression(prior_scale=scale, fit_intercept=intercept).fit(X, y).coef_
    assert_allclose(coef.sum(axis=0) / abs(coef).max(axis=0), 0, atol=1e-6)


@pytest.mark.parametrize("intercept", [True, False])
def test_ridge_on_many_correlated_columns(intercept):
    noise, y = draw(3, 3000, 1100)
    X = noise[:, :1] + noise / 100
    centred = X - X.mean(axis=0) * intercept
    expected = np.linalg.solve(centred.T @ centred + np.eye(1100), y @ centred)
    coef = MAPLinearRegression(fit_intercept=intercept).fit(X, y).coef_
    assert_allclose(coef, expected, atol=1e-4 * abs(expected).max())


# Separation


def separated(kind):
    X, y = draw(4, 200, 3, n_classes=3 if "class" in kind else 2)
    if kind == "complete":
        y = X[:, 0] + X[:, 1] > 0
    elif kind == "a rare dummy":
        X[:, 2] = np.arange(200) == y.argmax()
    elif kind == "ties on the plane":
        X[:, 2] = np.round(X[:, 2])
        y = np.where(X[:, 2] == 0, y, X[:, 2] > 0)
    elif kind == "one class apart":
        X[:, 2] = abs(X[:, 2]) * np.where(y == 2, 1, -1)
    elif kind == "a dummy that one class lacks":
        X[:, 2] = (X[:, 2] > 0) & (y != 1)
    return X * [1e6, 1, 1e-4], y


@each_layout
@pytest.mark.parametrize(
    "kind",
    [
        "complete",
        "a rare dummy",
        "ties on the plane",
        "one class apart",
        "a dummy that one class lacks",
    ],
)
def test_separation_is_reported(layout, kind):
    X, y = separated(kind)
    with pytest.warns(ConvergenceWarning, match="classes are separated.*prior"):
        model = MAPLogisticRegression("flat").fit(layout(X), y)
    assert not model.converged_
    assert np.isfinite(model.coef_).all()


def test_separation_matters_only_along_what_is_flat_and_unbounded():
    X, y = separated("a rare dummy")
    assert MAPLogisticRegression({"*": Flat(), 2: Gaussian(scale=1e5)}).fit(X, y).converged_
    assert MAPLogisticRegression(Flat(upper=1e5)).fit(X, y).coef_[0, 2] == 1e5
    with pytest.warns(ConvergenceWarning, match="classes are separated"):
        MAPLogisticRegression({2: Flat(lower=0)}).fit(X, y)


def test_bounded_coefficients_are_never_called_separated():
    X, y = draw(4, 12, 20, n_classes=2)
    model = MAPLogisticRegression({0: Flat(lower=-1, upper=1)}, prior_scale=1e6)
    assert model.fit(X, y).converged_


def test_a_weak_prior_beside_a_flat_one_is_not_separation():
    X, y = separated("complete")
    assert MAPLogisticRegression({2: Flat()}, prior_scale=1e7).fit(X, y).converged_


@pytest.mark.parametrize("overlap", [1e-2, 1e-6])
def test_classes_that_barely_overlap_are_not_separated(overlap):
    x = np.concatenate([np.linspace(-1, -0.1, 50), [overlap, -overlap], np.linspace(0.1, 1, 50)])
    problem = Problem(x[:, None], np.arange(102) // 51, logistic=True)
    assert problem.violation(MAPLogisticRegression("flat").fit(problem.X, problem.y)) < 1e-9


def test_rows_of_no_weight_cannot_undo_separation():
    X, y = separated("complete")
    y[0] = ~y[0]
    with pytest.warns(ConvergenceWarning, match="classes are separated"):
        MAPLogisticRegression("flat").fit(X, y, np.arange(200) > 0)


# Weights and precision


@each_layout
@each_solver
def test_a_wild_row_of_no_weight_changes_nothing(layout, solver):
    X, y = draw(5, 50, 3)
    wild, weights = np.vstack([np.full(3, 1e12), X]), np.arange(51) > 0
    for model, target, first in [
        (MAPLinearRegression("laplace", alpha=0.01, solver=solver), y, -1e12),
        (MAPLogisticRegression(solver=solver), y > 2, True),
    ]:
        expected = model.fit(X, target).coef_
        assert_allclose(model.fit(layout(wild), np.append(first, target), weights).coef_, expected)


@each_layout
def test_float32_is_accumulated_in_float64(layout):
    X, y = draw(6, 50_000, 3)
    single = (X + 1000).astype(np.float32)
    for model, target in (MAPLinearRegression(), y), (MAPLogisticRegression(), y > 2):
        expected = model.fit(single.astype(float) - 1000, target).coef_
        assert_allclose(model.fit(layout(single), target).coef_, expected, atol=1e-9)


# Sizes that take the matrix-free and working-set routes


@pytest.mark.parametrize(
    ("shape", "density"), [((150, 1500), 1), ((1200, 1050), 0.004), ((400, 3000), 0.01)], ids=str
)
@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
def test_many_columns_in_raw_units(shape, density, n_classes, prior):
    X, y = draw(7, *shape, n_classes)
    rng = np.random.default_rng(7)
    X[:, 3:] *= rng.random((shape[0], shape[1] - 3)) < density
    X[:, :3] = X[:, :3] * [2e4, 300, 10] + [6e4, 1500, 45]
    weights, penalty = rng.integers(0, 3, shape[0]), (0, 4) if prior == "gaussian" else (2, 0)
    X = X if density == 1 else sparse.csr_array(X)
    model = MAPLinearRegression(noise_scale=1) if n_classes == 0 else MAPLogisticRegression()
    model.set_params(prior=prior, prior_scale=0.5).fit(X, y, weights)
    assert Problem(X, y, weights, *penalty, n_classes > 0).violation(model) < 1e-4


@each_layout
@pytest.mark.parametrize("alpha", [1e-3, 1e-6])
def test_a_wide_lasso_that_all_but_interpolates(layout, alpha):
    X, y = draw(3, 60, 900)
    model = MAPLinearRegression("laplace", alpha=alpha).fit(layout(X), y)
    assert np.count_nonzero(model.coef_) < 60
    slopes = X.T @ (y - model.predict(X)) / (60 * alpha)
    free = model.coef_ != 0
    assert_allclose(slopes[free], np.sign(model.coef_[free]), atol=1e-5)
    assert abs(slopes[~free]).max() <= 1


def one_hot(levels):
    return sparse.csr_array((np.ones(len(levels)), (np.arange(len(levels)), levels)))


@pytest.mark.parametrize("alpha", [1e-6, 1])
def test_ridge_on_many_levels(alpha):
    rng = np.random.default_rng(0)
    levels = rng.zipf(1.3, 30_000) % 3000
    y, counts = rng.standard_normal(30_000) + levels % 3, np.bincount(levels)
    totals = np.bincount(levels, y)
    intercept = (totals / (counts + alpha)).sum() / (counts / (counts + alpha)).sum()
    model = MAPLinearRegression(alpha=alpha).fit(one_hot(levels), y)
    assert_allclose(model.coef_, (totals - counts * intercept) / (counts + alpha), atol=1e-4)


def test_separation_among_many_levels():
    rng = np.random.default_rng(0)
    X, y = one_hot(rng.integers(1500, size=30_000)), rng.random(30_000) < 0.2
    with pytest.warns(ConvergenceWarning, match="classes are separated"):
        MAPLogisticRegression("flat").fit(X, y)


@pytest.mark.parametrize("shape", [(200, 2000), (600, 3000)])
@pytest.mark.parametrize("tol", [1e-4, 2e-3])
def test_a_loose_tolerance_does_not_stop_on_a_plateau(shape, tol):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(shape[0], 5)) @ rng.normal(size=(5, shape[1]))
    X += 0.05 * rng.normal(size=shape)
    X, y = X - X.mean(axis=0), X[:, 0] / X[:, 0].std() + 0.3 * rng.normal(size=len(X))
    y -= y.mean()
    least = y @ np.linalg.solve(X @ X.T + np.eye(len(X)), y)
    model = MAPLinearRegression(prior_scale=1, noise_scale=1, tol=tol, store_posterior=False)
    w = model.fit(X, y).coef_
    assert np.sum((y - model.predict(X)) ** 2) + w @ w - least < 10 * tol * (y @ y)
