"""Every plan, forced on small problems, gives the optimum and the same statistics."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from families import Waiting
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special
from sklearn.base import clone

from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPRegression
from mapreg._planner.costs import Size
from mapreg._planner.plan import HessianForm, Inexactness, Plan
from mapreg.priors import Flat, Gaussian, GaussianLaplace, Laplace, StudentT

BY_PRODUCTS = {
    "hessian": HessianForm.PRODUCTS,
    "matrix_at": Inexactness.NEVER,
    "max_products": 9000,
}
BY_SECANTS = {"compiled": True, "keeps_hessian": True}
PLANS = {
    "products": BY_PRODUCTS | {"block_life": 0, "polish": False},
    "block preconditioner": BY_PRODUCTS | {"block_life": 20},
    "matrix": {"hessian": HessianForm.MATRIX, "root_at": Inexactness.NEVER},
    "root": {"hessian": HessianForm.ROOT},
    "whole ladder": {
        "hessian": HessianForm.PRODUCTS,
        "max_products": 1,
        "root_at": Inexactness.NONE,
    },
    "refit by qr": {"form": "gram", "qr_at": Inexactness.NONE},
    "kept hessian": {"keeps_hessian": True, "polish": False},
    "working set": {"working_set": 2},
    "working set by products": BY_PRODUCTS | {"working_set": 2},
    "subsample": {"subsample": 60} | BY_SECANTS,
    "secant steps": BY_SECANTS,
    "compiled": {"compiled": True},
    "gram": {"form": "gram"},
    "qr": {"form": "qr"},
}
# Each prior, and the same as an L1 weight, a precision, a weight on Student's t and a lower bound.
PRIORS = {
    "flat": (Flat(), (0, 0, 0, None)),
    "gaussian": (Gaussian(scale=0.5), (0, 4, 0, None)),
    "laplace": (Laplace(scale=2), (0.5, 0, 0, None)),
    "elastic net": (GaussianLaplace(0.5, scale=0.5), (1, 2, 0, None)),
    "bounded": (Gaussian(scale=0.5, lower=0), (0, 4, 0, 0)),
    "student": (StudentT(30, scale=0.5), (0, 0, 1, None)),
}
LAYOUTS = {"dense": np.asarray, "csr": sparse.csr_array, "csc": sparse.csc_array}
SHAPES = {"tall": (150, 6), "wide": (12, 30)}
LIKELIHOODS = "normal", "binomial", "categorical", "own"


def applies(plan, likelihood, prior, shape):
    quadratic, smooth = likelihood == "normal", prior in ("flat", "gaussian", "student")
    if shape == "wide" and (prior == "flat" or plan == "subsample"):
        return False
    if plan in ("gram", "qr", "refit by qr"):
        return quadratic
    return not (smooth and "working set" in plan) and not (quadratic and plan == "subsample")


@cache
def data(likelihood, shape):
    rng, (n, p) = np.random.default_rng(3), SHAPES[shape]
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.7) * rng.uniform(0.5, 2, p)
    X[:, 1] += 3
    score = X[:, [0, 2, 3]] @ [0.8, -0.6, 0.3]
    ranks = (score + rng.logistic(size=n)).argsort().argsort()
    y = {
        "normal": 3 * score + rng.normal(size=n),
        "binomial": ranks * 2 // n,
        "categorical": ranks * 3 // n,
        "own": rng.exponential(np.exp(score - 4)),
    }[likelihood]
    return X, y, rng.integers(1, 3, n).astype(float)


def estimator(likelihood, prior):
    if likelihood == "normal":
        return MAPLinearRegression(prior, noise_scale=1)
    return MAPRegression(Waiting(), prior) if likelihood == "own" else MAPLogisticRegression(prior)


def loss_and_slope(likelihood, y, score):
    if likelihood == "categorical":
        logs, own = special.log_softmax(score, axis=1), np.eye(3)[y]
        return -(logs * own).sum(axis=1), np.exp(logs) - own
    score = score[:, 0]
    loss, slope = {
        "normal": ((score - y) ** 2 / 2, score - y),
        "binomial": (np.logaddexp(0, score) - y * score, special.expit(score) - y),
        "own": (score + y * np.exp(-score), 1 - y * np.exp(-score)),
    }[likelihood]
    return loss, slope[:, None]


@cache
def optimum(likelihood, prior, shape):
    """By scipy's L-BFGS-B, on the positive and the negative parts of the coefficients."""
    (X, y, weights), (l1, l2, student, lower) = data(likelihood, shape), PRIORS[prior][1]
    k, p, X = 3 if likelihood == "categorical" else 1, X.shape[1], X - X.mean(axis=0)

    def objective(parts):
        level, plus, minus = parts[:k], *parts[k:].reshape(2, k, p)
        w = plus - minus
        loss, slope = loss_and_slope(likelihood, y, X @ w.T + level)
        value = weights @ loss + l1 * (plus + minus).sum() + l2 * (w**2).sum() / 2
        value += student * 15.5 * np.log1p(w**2 / 7.5).sum()
        pull = (slope.T * weights) @ X + l2 * w + student * 31 * w / (7.5 + w**2)
        return value, np.r_[weights @ slope, (l1 + pull).ravel(), (l1 - pull).ravel()]

    bounds = [(None, None)] * k + [(0, None)] * (k * p) + [(0, lower)] * (k * p)
    parts, options = np.zeros(len(bounds)), {"ftol": 0, "gtol": 1e-10, "maxcor": 50}
    for _ in range(3):
        parts = optimize.minimize(objective, parts, jac=True, bounds=bounds, options=options).x
    coef = np.subtract(*parts[k:].reshape(2, k, p))
    return coef - coef.mean(axis=0) if k > 1 and prior == "flat" else coef


@cache
def planned_errors(likelihood, prior, shape):
    return estimator(likelihood, PRIORS[prior][0]).fit(*data(likelihood, shape)).summary().std_error


def force(monkeypatch, changes):
    """Overrule the planner wherever it has the rows to plan for. Return the plans that it made."""
    planned, made = Plan.of, []

    def forced(size, quadratic, smooth=True, *prior, **named):
        plan = planned(size, quadratic, smooth, *prior, **named)
        if size.form in (None, "rows"):
            plan = replace(plan, **{"form": "rows", "compiled": False} | changes)
            plan = replace(
                plan, form=size.form or plan.form, working_set=plan.working_set * (not smooth)
            )
            made.append(plan)
        return plan

    monkeypatch.setattr(Plan, "of", forced)
    return made


CASES = [
    (plan, likelihood, prior, shape)
    for plan in PLANS
    for likelihood in LIKELIHOODS
    for prior in PRIORS
    for shape in SHAPES
    if applies(plan, likelihood, prior, shape)
]


@pytest.mark.parametrize(("plan", "likelihood", "prior", "shape"), CASES)
def test_every_plan_reaches_the_optimum(plan, likelihood, prior, shape, monkeypatch):
    (X, y, weights), expected = data(likelihood, shape), optimum(likelihood, prior, shape)
    gaussian = prior in ("flat", "gaussian")
    errors = planned_errors(likelihood, prior, shape) if gaussian else None
    made = force(monkeypatch, PLANS[plan])
    for layout in LAYOUTS.values():
        model = estimator(likelihood, PRIORS[prior][0]).fit(layout(X), y, weights)
        assert made
        assert model.converged_
        assert_allclose(np.atleast_2d(model.coef_), expected, atol=2e-4)
        if gaussian:
            assert_allclose(model.summary().std_error, errors, rtol=1e-3)


def rescaled(model, X, y, weights, rng):
    units = 10.0 ** rng.integers(-8, 9, X.shape[1])
    return model.fit(X * units, y, weights).coef_ * units


def shifted(model, X, y, weights, rng):
    return model.fit(X + 10.0 ** rng.integers(0, 7, X.shape[1]), y, weights).coef_


def permuted(model, X, y, weights, rng):
    rows, columns = map(rng.permutation, X.shape)
    return model.fit(X[rows][:, columns], y[rows], weights[rows]).coef_[..., columns.argsort()]


def repeated(model, X, y, weights, rng):
    return model.fit(*(np.repeat(each, weights.astype(int), axis=0) for each in (X, y))).coef_


def as_a_chunk(model, X, y, weights, rng):
    classes = {"classes": np.unique(y)} if hasattr(model, "predict_proba") else {}
    return model.partial_fit(sparse.csr_array(X), y, sample_weight=weights, **classes).coef_


def on_dask(model, X, y, weights, rng):
    da = pytest.importorskip("dask.array")
    with pytest.importorskip("dask").config.set(scheduler="synchronous"):
        return model.fit(da.from_array(X, (80, -1)), y, weights).coef_


@pytest.mark.parametrize("change", [rescaled, shifted, permuted, repeated, as_a_chunk, on_dask])
@pytest.mark.parametrize(
    ("plan", "likelihood", "prior"),
    [case[:3] for case in CASES if case[2:] in [("gaussian", "tall"), ("laplace", "tall")]],
)
def test_the_form_of_the_data_changes_no_fit(plan, likelihood, prior, change, monkeypatch):
    rows, family = data(likelihood, "tall"), type(PRIORS[prior][0])
    model = estimator(likelihood, family(scale=0.5, autoscale=True))
    expected = clone(model).fit(*rows).coef_
    force(monkeypatch, PLANS[plan])
    assert_allclose(change(model, *rows, np.random.default_rng(0)), expected, atol=2e-4)


@pytest.mark.parametrize("plan", ["products", "matrix", "gram", "qr"])
@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
@pytest.mark.parametrize("scale", [0.3, "evidence"])
def test_no_plan_changes_the_noise_or_a_learned_scale(plan, prior, scale, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 30)) + rng.normal(size=(400, 1))
    y = X[:, :5].sum(axis=1) + 2 * rng.normal(size=400)
    model = MAPLinearRegression(prior if scale == 0.3 else "gaussian", prior_scale=scale)
    expected = model.fit(X, y).noise_scale_, model.prior_scale_
    force(monkeypatch, PLANS[plan] | {"spectrum": False})
    found = model.fit(X, y).noise_scale_, model.prior_scale_
    assert_allclose(found, expected, rtol=0.01 if plan == "products" else 1e-5)


@pytest.mark.parametrize("layout", ["dense", "csr"])
@pytest.mark.parametrize("alpha", [0.01, 10, 1000])
@pytest.mark.parametrize(
    ("shape", "n_factors", "n_twins"),
    [((300, 900), 10, 0), ((300, 900), 150, 0), ((300, 900), 0, 30), ((900, 300), 10, 0)],
)
def test_the_noise_from_products_alone_is_within_its_stated_error(
    shape, n_factors, n_twins, alpha, layout, monkeypatch
):
    """Columns that are mostly a few factors, or rows that come twice with different targets."""
    rng, (n, p) = np.random.default_rng(0), shape
    X = rng.normal(size=(n, n_factors)) @ rng.normal(size=(n_factors, p))
    X += rng.normal(size=shape) * (0.01 if n_factors else 1)
    X[:n_twins] = X[n_twins : 2 * n_twins]
    y = X[:, 0] + rng.normal(size=n)
    force(monkeypatch, BY_PRODUCTS | {"qr_at": Inexactness.NEVER})
    model = MAPLinearRegression(alpha=alpha, store_posterior=False).fit(LAYOUTS[layout](X), y)
    squares = np.linalg.svd(X - X.mean(axis=0), compute_uv=False) ** 2
    left = n - 1 - (squares / (squares + alpha)).sum()
    expected = (np.square(y - model.predict(X)).sum() / left) ** 0.5
    assert model.noise_scale_ == pytest.approx(expected, rel=0.03)  # three standard errors


def test_the_ladder_is_climbed_only_where_the_doubt_is_worth_it():
    small, huge = (
        Plan.of(Size(n, p, 20 * n, sparse=True, form="rows"), quadratic=False)
        for n, p in [(20_000, 1500), (10**6, 10**5)]
    )
    assert small.hessian is huge.hessian is HessianForm.PRODUCTS
    assert [
        small.above(HessianForm.PRODUCTS, inexactness)
        for inexactness in (Inexactness.NONE, Inexactness.FAILED)
    ] == [
        None,
        HessianForm.MATRIX,
    ]
    assert [
        small.above(HessianForm.MATRIX, inexactness)
        for inexactness in (Inexactness.SLIGHT, Inexactness.FAILED)
    ] == [
        None,
        HessianForm.ROOT,
    ]
    assert huge.above(HessianForm.PRODUCTS, Inexactness.FAILED) is None


@pytest.mark.parametrize(("likelihood", "form"), [("normal", "a Gram matrix"), ("own", "rows")])
def test_verbose_prints_the_plan(likelihood, form, capsys):
    estimator(likelihood, "gaussian").set_params(verbose=1).fit(*data(likelihood, "tall"))
    assert capsys.readouterr().out.startswith(f"plan: data as {form}; Newton steps by factorising")


@pytest.mark.parametrize("prior", ["gaussian", "laplace", "flat"])
@pytest.mark.parametrize("name", ["binomial", "student_t", "negative_binomial", "classes"])
def test_a_stream_by_products_is_the_stream_by_matrices(name, prior, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(3, 1, (2700, 45))
    y = rng.negative_binomial(3, 3 / (3 + np.exp(X[:, 0] / 3)))
    options = {"classes": [0, 1, 2]} if name == "classes" else {}
    y = y % 3 if options else y > 2 if name == "binomial" else y
    models = []
    for columns in 1000, 42:
        monkeypatch.setattr("mapreg._planner.plan.GRAM_COLUMNS", columns)
        model = MAPLogisticRegression(prior) if options else MAPRegression(name, prior)
        for rows in np.split(np.arange(2700), 3):
            model.partial_fit(X[rows], y[rows], **options)
        models.append(model)
    Plan.of.cache_clear()
    errors = [model.summary().std_error for model in models]
    assert_allclose(*errors, rtol=5e-3)
    assert_allclose(models[0].coef_, models[1].coef_, atol=1e-2 * errors[0].min())
