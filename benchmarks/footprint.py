"""Small fits, memory, growth and start-up.

python benchmarks/footprint.py [small | memory | growth | startup ...]
"""

import subprocess
import sys
import warnings
from functools import partial

import numpy as np
from measuring import peak_bytes, seconds_of
from scipy import sparse
from sklearn import linear_model
from sklearn.datasets import load_diabetes
from sklearn.model_selection import GridSearchCV

from mapreg import MAPLinearRegression, MAPLogisticRegression, PriorWarning

MODELS = "ridge", "lasso", "logistic", "logistic L1"


def fitters(X, y):
    """A fit of each of MODELS. The L1 priors have a tenth of the strength that zeroes all."""
    labels = y > np.median(y)
    alpha = 0.1 * abs((y - y.mean()).astype(X.dtype) @ X).max() / len(y)
    scale = 10 / abs((labels - 0.5).astype(X.dtype) @ X).max()
    return [
        lambda: MAPLinearRegression().fit(X, y),
        lambda: MAPLinearRegression("laplace", alpha=alpha).fit(X, y),
        lambda: MAPLogisticRegression().fit(X, labels),
        lambda: MAPLogisticRegression("laplace", prior_scale=scale).fit(X, labels),
    ]


def dense_data(n_rows, n_columns=80):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_columns))
    return X, X @ rng.standard_normal(n_columns) / n_columns**0.5 + rng.standard_normal(n_rows)


def sparse_data(side, per_row=20, skew=1):
    """With `skew` above one, a few columns are common and most are rare, as words are."""
    rng = np.random.default_rng(0)
    columns = (side * rng.random(side * per_row) ** skew).astype(np.int32)
    starts = np.arange(side + 1, dtype=np.int32) * per_row
    X = sparse.csr_array((rng.standard_normal(len(columns)), columns, starts), shape=(side, side))
    X.sum_duplicates()
    truth = rng.standard_normal(side) * (rng.random(side) < 0.01)
    return X, X @ truth + 0.5 * rng.standard_normal(side)


def table(*titles):
    print("\n| " + " | ".join(titles) + " |\n|---|" + "--:|" * (len(titles) - 1))


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def small():
    X, y = load_diabetes(return_X_y=True)
    alphas, scales = {"alpha": np.logspace(-3, 1, 30)}, {"prior_scale": np.logspace(1, 3, 30)}
    pairs = {
        "Ridge()": (MAPLinearRegression(), linear_model.Ridge(), y),
        "Lasso()": (MAPLinearRegression("laplace"), linear_model.Lasso(), y),
        "Lasso(0.1)": (MAPLinearRegression("laplace", alpha=0.1), linear_model.Lasso(0.1), y),
        "LogisticRegression()": (
            MAPLogisticRegression(),
            linear_model.LogisticRegression(),
            y > np.median(y),
        ),
    }
    for prior, peer in ("gaussian", linear_model.Ridge), ("laplace", linear_model.Lasso):
        searches = GridSearchCV(MAPLinearRegression(prior), scales), GridSearchCV(peer(), alphas)
        pairs[f"Grid search, {peer.__name__}"] = *searches, y
    table("Diabetes", "mapreg, ms", "scikit-learn, ms", "Ratio")
    for name, (*models, target) in pairs.items():
        rounds = range(5 if "search" in name else 300)
        with warnings.catch_warnings(action="ignore", category=PriorWarning):  # of the least scales
            times = [[seconds_of(model.fit, X, target) for model in models] for _ in rounds]
        ours, theirs = 1e3 * np.median(times, axis=0)
        row(name, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}")


def memory():
    table("Peak extra memory, share of X", *MODELS)
    X, y = dense_data(200_000)
    for dtype in np.float32, np.float64:
        for order in "CF":
            laid = X.astype(dtype, order=order)
            shares = [peak_bytes(fit)[1] / laid.nbytes for fit in fitters(laid, y)]
            row(f"200,000 x 80, {laid.dtype}, order {order}", *(f"{s:.0%}" for s in shares))
    table("Peak extra memory, share of X", "logistic", "logistic L1")
    for n_classes in 3, 10:
        labels = np.argsort(np.argsort(y)) * n_classes // len(y)
        models = (MAPLogisticRegression(prior) for prior in ("gaussian", "laplace"))
        shares = [peak_bytes(model.fit, X, labels)[1] / X.nbytes for model in models]
        row(f"200,000 x 80, {n_classes} classes", *(f"{share:.0%}" for share in shares))


def growth():
    table("Seconds, and peak extra MB", *MODELS)
    for name, make in {
        "Dense {0:,} x 80": dense_data,
        "Skewed {0:,} x {0:,}": partial(sparse_data, skew=5),
        "Uniform {0:,} x {0:,}": sparse_data,
    }.items():
        costs = []
        for size in 100_000, 1_000_000:
            fits, rounds = fitters(*make(size)), range(3 if size < 1e6 else 1)
            costs.append(
                [(min(seconds_of(fit) for _ in rounds), peak_bytes(fit)[1] / 1e6) for fit in fits]
            )
            row(name.format(size), *(f"{time:.2f} s, {peak:.0f}" for time, peak in costs[-1]))
        row("Growth", *(f"{a:.0f}x, {b:.0f}x" for a, b in np.divide(costs[1], costs[0])))


def startup():
    script = (
        "import time, sklearn.linear_model; start = time.perf_counter(); import mapreg; "
        "print(time.perf_counter() - start)"
    )
    runs = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
    print(f"\nImporting mapreg after sklearn.linear_model: {1e3 * min(runs):.0f} ms")
    X, y = dense_data(200_000, 200)
    fit, bare = np.min(
        [
            [seconds_of(MAPLinearRegression().fit, X, y), seconds_of(np.dot, X.T, X)]
            for _ in range(7)
        ],
        axis=0,
    )
    print(f"Ridge on 200,000 x 200 takes {fit / bare:.2f} times a bare X.T @ X")


PARTS = {part.__name__: part for part in (small, memory, growth, startup)}


def report(names=()):
    for name in names or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    report(sys.argv[1:])
