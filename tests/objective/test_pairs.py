"""Shortcuts forced two at a time, on small awkward tables, give what the plain route gives."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.model_selection import KFold

from mapreg import MAPLinearRegressionCV, MAPLogisticRegressionCV, MAPRegressionCV
from mapreg._planner.plan import HessianForm, Inexactness, Plan
from mapreg.priors import GaussianLaplace

N_ROWS = 120
FOLD = N_ROWS // 3


def always(*_):
    return True


def never(*_):
    return False


def few_more_columns(size, quadratic, n_active, *ways):
    return n_active + 2 if size.form == "rows" else size.n_columns, -1.0


# Each shortcut's rule in the module that asks it, and the answers that forbid and force it.
RULES = {
    "subtraction": ("_tuning.paths.gram_is_large", never, always),
    "single precision": ("_solvers.kept_model.rounds_hessian", never, always),
    "descent on columns": ("_matrix.sparse.descent_form", lambda *_: None, lambda *_: "columns"),
    "thinned": ("_matrix.layouts.most_entries_as_sparse", lambda *_: 0, lambda *_: 10**9),
    "thickened": ("_matrix.layouts.quicker_as_dense", never, always),
    "written out": ("_matrix.dense.writes_out", never, always),
    "gathered": ("_matrix.dense.gathers_columns", never, always),
    "gathered once": ("_matrix.centring.gathers_for_one_pass", never, always),
    "by pairs": ("_matrix.sparse.gram_by_pairs", never, always),
    "threads": ("_matrix.dense.count_threads", lambda _: 1, lambda _: 2),
    "path renews": ("_solvers.kept_model.hessian_life", lambda *_: 3, lambda *_: 0),
    "path columns": (
        "_solvers.kept_model.working_coefficients",
        lambda *_: (0, 0.0),
        few_more_columns,
    ),
    "eigenvalues": (
        "_fit.spectrum.spectrum_by_svd",
        lambda _: Inexactness.NONE,
        lambda _: Inexactness.SLIGHT,
    ),
}
BY_PRODUCTS = {"form": "rows", "hessian": HessianForm.PRODUCTS, "max_products": 200}
PLANS = {
    "rows": {"form": "rows"},
    "spectrum": {"spectrum": True},
    "products": BY_PRODUCTS,
    "sparse gram": BY_PRODUCTS | {"sparse_gram": True},
    "working set": {"form": "rows", "working_set": 2},
    "merged rows": {"merges_rows": True},
    "subsample": {"subsample": 50},
    "secant steps": {"compiled": True, "keeps_hessian": True},
    "kept hessian": {"form": "rows", "keeps_hessian": True},
}
QUADRATIC_ONLY = {"subtraction", "spectrum", "eigenvalues", "sparse gram", "rows"}
NEVER_QUADRATIC = {"single precision", "merged rows", "subsample", "secant steps", "path renews"}
SMOOTH_ONLY = {"spectrum", "eigenvalues"}
L1_ONLY = {"descent on columns", "path columns", "path renews", "working set"}
SPARSE_ONLY = {"descent on columns", "by pairs", "sparse gram"}
DENSE_ONLY = {"single precision", "written out", "gathered", "gathered once", "threads"}


@contextmanager
def forcing(*names):
    """Take these shortcuts wherever they can be taken, and no others."""
    planned = Plan.of

    def plan_of(size, quadratic, smooth=True, *prior, **named):
        changes = {"spectrum": False, "sparse_gram": False, "compiled": False}
        for name in set(names) - (NEVER_QUADRATIC if quadratic else QUADRATIC_ONLY):
            changes |= PLANS.get(name, {})
        if size.form not in (None, "rows"):
            changes = {"spectrum": changes["spectrum"]}
        if smooth:
            changes["working_set"] = 0
        return replace(planned(size, quadratic, smooth, *prior, **named), **changes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Plan, "of", plan_of)
        patch.setattr("mapreg._objective.equal_rows.FEW_DISTINCT", 2)
        for name, (rule, forbidding, forced) in RULES.items():
            patch.setattr(f"mapreg.{rule}", forced if name in names else forbidding)
        yield


def rare_flags(X, weights, rng):
    """Standardised, and each constant in some fold's test rows or in its training rows."""
    X[:, 2:] = 0
    for column in X.T[2:]:
        column[rng.choice(N_ROWS, rng.integers(1, 4), replace=False)] = 1
    X[:] = (X - X.mean(axis=0)) / X.std(axis=0)


def at_the_mean(X, weights, rng):
    """As where the mean was imputed for a whole fold."""
    X[:, 2:5] += 2
    X[:FOLD, 2] = X[FOLD:, 2].mean()
    X[FOLD:, 3] = X[:FOLD, 3].mean()
    X[:FOLD, 4] = X[FOLD:, 4].mean() + 1e-9 * X[:FOLD, 4]


def all_but_constant(X, weights, rng):
    X[:FOLD, 2] = 3 + 1e-7 * X[:FOLD, 2]
    X[FOLD:, 3] = 3 + 1e-7 * X[FOLD:, 3]
    X[:, 4] = 0.1
    X[:, 5] = 0


def huge_means(X, weights, rng):
    X[:, 2] += 1e6
    X[:, 3] = 1e5 + (np.arange(N_ROWS) < 3)
    X[:, 4] = np.arange(N_ROWS) / 40 + 25


def weightless_exceptions(X, weights, rng):
    """Columns that are constant, or far from zero, but for rows without weight."""
    weights[::7] = 0
    X[:, 2] = 0.7 * (weights > 0)
    X[:, 3] = (1e6 + X[:, 3]) * (weights > 0)
    X[:, 4] = 0.3 * (weights == 0)


def vanishing_tails(X, weights, rng):
    """Radial basis functions, whose values in the far folds are too small to square."""
    X[:, 2] = np.exp(-np.minimum(np.arange(N_ROWS) ** 2 / 4, 400))
    X[:, 3] = X[::-1, 2]
    X[:, 4] = np.where(np.arange(N_ROWS) == 61, 1, 1e-170)


def twins_in_training(X, weights, rng):
    X[FOLD:, 3] = X[FOLD:, 2]
    X[:, 4:7] = np.eye(3)[np.arange(N_ROWS) // FOLD]
    X[1::2] = X[::2]


TABLES = [
    rare_flags,
    at_the_mean,
    all_but_constant,
    huge_means,
    weightless_exceptions,
    vanishing_tails,
    twins_in_training,
]
LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "csr": sparse.csr_array,
    "csc": sparse.csc_array,
}
MODELS = {
    "ridge": (MAPLinearRegressionCV, {"alphas": [10, 1e-3]}),
    "lasso": (MAPLinearRegressionCV, {"prior": "laplace", "alphas": [0.1, 0.03, 1e-3]}),
    "logistic": (MAPLogisticRegressionCV, {"prior_scales": [0.2, 3]}),
    "classes": (MAPLogisticRegressionCV, {"prior_scales": [0.2, 3]}),
    "counts": (
        MAPRegressionCV,
        {"likelihood": "poisson", "prior": "laplace", "prior_scales": [0.1, 0.2, 0.5]},
    ),
}


def fitted(table, model, weighted, intercept, layout):
    """The scores of the folds, and the fitted values along the path."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_ROWS, 32)) * (rng.random((N_ROWS, 32)) < 0.6)
    weights = rng.uniform(0.5, 2, N_ROWS)
    table(X, weights, rng)
    score = (X - np.median(X, axis=0))[:, :3].clip(-3, 3) @ [0.8, -0.5, 0.3]
    noisy = score + rng.logistic(size=N_ROWS)
    y = {
        "ridge": np.column_stack([noisy, 1e3 + score - noisy]),
        "lasso": noisy,
        "logistic": noisy > 0,
        "classes": np.digitize(noisy, [-1, 1]),
        "counts": rng.poisson(np.exp(score / 2)),
    }[model]
    kind, options = MODELS[model]
    if "prior" in options and table in (rare_flags, twins_in_training):
        options = options | {"prior": GaussianLaplace()}  # a lasso may take either of two twins
    splits = list(KFold(3).split(X))[:2]  # the third is like the second
    found = kind(**options, cv=splits, fit_intercept=intercept, tol=1e-13, store_posterior=False)
    weights = weights if weighted or not weights.all() else None
    found.fit(LAYOUTS[layout](X), y, weights)
    values = found.coef_path_ @ X.T + found.intercept_path_[..., None]
    return found.cv_scores_, values if weights is None else values[..., weights > 0]


@cache
def by_the_plain_route(*case):
    with forcing():
        return fitted(*case, "rows")


def compatible(pair):
    """Whether any one fit can take both."""
    rivals = (QUADRATIC_ONLY, NEVER_QUADRATIC), (SMOOTH_ONLY, L1_ONLY), (SPARSE_ONLY, DENSE_ONLY)
    return not any(one & set(pair) and other & set(pair) for one, other in rivals)


def models_for(pair):
    if SMOOTH_ONLY & set(pair):
        return ["ridge"]
    models = ["ridge", "lasso"] * (not NEVER_QUADRATIC & set(pair))
    models += ["logistic", "counts"] * (not QUADRATIC_ONLY & set(pair))
    with_l1 = [model for model in models if "prior" in MODELS[model][1]]
    return with_l1 if L1_ONLY & set(pair) else models


def cases():
    """Every pair on a table drawn by lot, and the pairs that once failed on their own tables."""
    rng = np.random.default_rng(0)

    def draw(options):
        return options[rng.integers(len(options))]

    for pair in filter(compatible, combinations([*RULES, *PLANS], 2)):
        table, model, layout = draw(TABLES), draw(models_for(pair)), draw(list(LAYOUTS))
        if (SPARSE_ONLY | {"thickened"}) & set(pair):
            layout = draw(["csr", "csc"])
        if (DENSE_ONLY | {"thinned"}) & set(pair):
            layout = draw(["rows", "columns"])
        turn = TABLES.index(table) + list(MODELS).index(model)  # not by lot, to share plain fits
        yield pair, table, model, turn % 2 == 0, turn % 3 > 0, layout
    for table in TABLES:
        yield ("subtraction", "written out"), table, "lasso", False, True, "rows"
        yield ("subtraction", "by pairs"), table, "ridge", True, True, "csr"
        yield ("subsample", "thinned"), table, "classes", True, True, "rows"
    yield ("subtraction", "spectrum"), huge_means, "ridge", True, False, "csc"
    yield ("subtraction", "by pairs"), huge_means, "lasso", False, False, "csc"
    yield ("subsample", "gathered"), huge_means, "counts", True, False, "columns"


def label(value):
    return " + ".join(value) if isinstance(value, tuple) else None


@pytest.mark.filterwarnings("ignore:The best score")
@pytest.mark.parametrize(
    ("pair", "table", "model", "weighted", "intercept", "layout"), list(cases()), ids=label
)
def test_two_shortcuts_change_no_fold(pair, table, model, weighted, intercept, layout):
    expected_scores, expected_values = by_the_plain_route(table, model, weighted, intercept)
    with forcing(*pair):
        scores, values = fitted(table, model, weighted, intercept, layout)
    assert_allclose(scores, expected_scores, rtol=1e-5)
    assert_allclose(values, expected_values, atol=1e-5)
