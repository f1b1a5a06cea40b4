"""How often 90% intervals hold the truth, when the truth is drawn from the prior.

    python benchmarks/interval_coverage.py [WORD ...]

Words keep only the rows whose description has them all. The exit status is 1 if any coverage is
outside 87.5% to 92.5%.
"""

import sys
from functools import partial

import numpy as np
from scipy.special import expit

from mapreg import MAPLinearRegression, MAPLogisticRegression, predict_interval
from mapreg.priors import Gaussian, GroupLaplace, Laplace

LEVEL, BAND = 0.9, (0.875, 0.925)
REPEATS, NEW_ROWS = 1000, 20
NOISE = 2.0
GROUP_SCALE = 0.8


def grouped(rng, size):
    """A uniform direction for each group of up to three, and a norm that is gamma."""
    parts = np.split(rng.normal(size=size), range(3, size, 3))
    norms = (rng.gamma(len(own), GROUP_SCALE / len(own) ** 0.5) for own in parts)
    return np.concatenate([own * next(norms) / np.linalg.norm(own) for own in parts])


PRIORS = {
    "Gaussian": (Gaussian(0, 1), lambda rng, size: rng.normal(size=size)),
    "Laplace": (Laplace(0, 0.5), lambda rng, size: rng.laplace(0, 0.5, size)),
    "bounded": (Gaussian(0, 1, lower=0), lambda rng, size: abs(rng.normal(size=size))),
    "group": (None, grouped),
}
MODELS = [
    ("linear, noise given", partial(MAPLinearRegression, noise_scale=NOISE), 25, 10),
    ("linear, noise estimated", MAPLinearRegression, 25, 10),
    ("linear, noise estimated", MAPLinearRegression, 12, 4),
    ("logistic", MAPLogisticRegression, 200, 5),
    ("logistic", MAPLogisticRegression, 200, 10),
]


def share_inside(values, lower, upper):
    return np.mean((lower <= values) & (values <= upper))


def trial(model, draw, n_rows, n_columns, rng):
    """The shares of the coefficients and of the new rows that their intervals hold."""
    coef, X = draw(rng, n_columns), rng.normal(size=(n_rows + NEW_ROWS, n_columns))
    score = 0.5 + X @ coef
    if isinstance(model, MAPLogisticRegression):
        truth = expit(score)
        y = rng.random(len(X)) < truth
    else:
        truth = y = score + NOISE * rng.normal(size=len(X))
    table = model.fit(X[:n_rows], y[:n_rows]).summary(level=LEVEL)
    return (
        share_inside(coef, table.lower[1:], table.upper[1:]),
        share_inside(truth[n_rows:], *predict_interval(model, X[n_rows:], LEVEL)),
    )


def main(words):
    print("| Model | Rows x columns | Prior | Coefficients | Predictions |\n|---|---|---|---|---|")
    missed, error = False, 0.0
    for kind, make, n_rows, n_columns in MODELS:
        for name, (prior, draw) in PRIORS.items():
            row = f"| {kind} | {n_rows} x {n_columns} | {name} |"
            if not all(word in row for word in words):
                continue
            prior = prior or GroupLaplace(GROUP_SCALE, np.arange(n_columns) // 3)
            rng = np.random.default_rng(0)
            shares = [trial(make(prior), draw, n_rows, n_columns, rng) for _ in range(REPEATS)]
            coverage = np.mean(shares, axis=0)
            missed |= not all(BAND[0] <= share <= BAND[1] for share in coverage)
            error = max(error, np.std(shares, axis=0).max() / REPEATS**0.5)
            print(row, *(f"{share:.1%} |" for share in coverage), flush=True)
    print(f"\n{REPEATS} data sets a row; no standard error is above {100 * error:.1f} points.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
