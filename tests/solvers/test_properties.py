"""What holds for every input, on problems that Hypothesis draws."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import Problem
from scipy import sparse

from mapreg import MAPLinearRegression, MAPLogisticRegression, MLELinearRegression


@st.composite
def problems(draw):
    """A problem with one optimum, and a function that makes its estimator."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_rows, n_columns = draw(st.integers(6, 40)), draw(st.integers(1, 12))
    n_classes, l1 = draw(st.sampled_from([0, 2, 3])), draw(st.booleans())
    strength, positive = 10 ** draw(st.floats(-2, 1)), draw(st.booleans())
    X = rng.standard_normal((n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < 0.8)
    y = X @ rng.standard_normal(n_columns) + rng.standard_normal(n_rows)
    X *= 10 ** rng.uniform(-2, 2, n_columns)
    weights = rng.integers(0, 4, n_rows)
    weights[:3] = 1
    if n_classes:
        y = np.argsort(y) % n_classes
        y[:n_classes] = range(n_classes)
    intercept, penalty = draw(st.booleans()), (strength, 0) if l1 else (0, strength)
    problem = Problem(X, y, weights, *penalty, n_classes > 0, intercept, 0 if positive else -np.inf)

    def estimator(**options):
        options.update(fit_intercept=intercept, positive=positive)
        options.update(prior="laplace" if l1 else "gaussian")
        options.update(prior_scale=strength ** (-1 if l1 else -0.5))
        if n_classes:
            return MAPLogisticRegression(**options)
        return MAPLinearRegression(noise_scale=1, **options)

    return problem, estimator


def assert_same_fit(problem, first, second):
    predict = "predict_proba" if problem.logistic else "predict"
    seen = problem.X[problem.weights > 0]
    assert_allclose(getattr(first, predict)(seen), getattr(second, predict)(seen), atol=1e-6)


@given(problems())
def test_the_optimality_conditions_hold(drawn):
    problem, estimator = drawn
    assert problem.violation(estimator().fit(problem.X, problem.y, problem.weights)) < 1e-6


@settings(max_examples=20)
@given(problems())
def test_they_hold_for_the_first_order_solver(drawn):
    problem, estimator = drawn
    model = estimator(solver="gradient").fit(problem.X, problem.y, problem.weights)
    assert problem.violation(model) < 1e-6


@settings(max_examples=50)
@given(problems(), st.sampled_from([sparse.csr_array, sparse.csc_matrix]))
def test_sparse_equals_dense(drawn, layout):
    problem, estimator = drawn
    fits = [estimator().fit(X, problem.y, problem.weights) for X in (problem.X, layout(problem.X))]
    assert_same_fit(problem, *fits)


@settings(max_examples=50)
@given(problems())
def test_a_weight_equals_repeated_rows(drawn):
    problem, estimator = drawn
    X, y, counts = problem.X, problem.y, problem.weights
    weighted = estimator().fit(X, y, counts)
    repeated = estimator().fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_same_fit(problem, weighted, repeated)
    assert_allclose(weighted.log_posterior_, repeated.log_posterior_, rtol=1e-8)


@settings(max_examples=50)
@given(
    seed=st.integers(0, 2**32),
    powers=st.lists(st.integers(-60, 60), min_size=3, max_size=3),
    shifts=st.lists(st.integers(-(10**9), 10**9), min_size=3, max_size=3),
    layout=st.sampled_from([np.asarray, sparse.csr_array]),
)
def test_new_units_move_an_mle_as_the_algebra_says(seed, powers, shifts, layout):
    rng = np.random.default_rng(seed)
    X, factors = np.round(rng.standard_normal((80, 3)) * 1024) / 1024, 2.0 ** np.array(powers)
    y = X @ [0.5, -0.5, 0.3] + rng.logistic(size=80)
    moved = layout((X + shifts) * factors)  # exact, as the factors are powers of two
    for model, target in (MLELinearRegression(), y), (MAPLogisticRegression("flat"), y > 0):
        coef, intercept = model.fit(X, target).coef_, model.intercept_
        model.fit(moved, target)
        assert_allclose(model.coef_ * factors, coef, atol=1e-8)
        slack = 1e-8 * (1 + np.abs(shifts).sum())
        assert_allclose(model.intercept_, intercept - coef @ shifts, atol=slack)


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(-30, 30), st.sampled_from(["gaussian", "laplace"]))
def test_the_units_of_y_do_not_matter(seed, power, prior):
    rng, factor = np.random.default_rng(seed), 10.0**power
    X = rng.standard_normal((40, 5))
    y = X[:, 0] + rng.standard_normal(40)
    plain = MAPLinearRegression(prior, prior_scale=0.3).fit(X, y)
    scaled = MAPLinearRegression(prior, prior_scale=0.3 * factor).fit(X, y * factor)
    assert_allclose(scaled.coef_ / factor, plain.coef_, atol=1e-7)
    assert_allclose(scaled.noise_scale_ / factor, plain.noise_scale_, rtol=1e-7)
