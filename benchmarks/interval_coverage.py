"""How often 90% intervals hold the truth.

    python benchmarks/interval_coverage.py [WORD ...]

Words keep only the rows whose description has them all. The exit status is 1 if any coverage is
outside 87% to 93%, but for the rows that show where a method fails.
"""

import sys
import warnings
from functools import partial

import numpy as np
from scipy.special import expit, log_ndtr
from sklearn.utils.parallel import Parallel, delayed

from mapreg import MAPRegression, marginal_effects, predict_interval
from mapreg.likelihoods import Normal, Poisson
from mapreg.priors import Flat, Gaussian, GroupLaplace, Laplace

LEVEL, BAND = 0.9, (0.87, 0.93)
REPEATS, NEW_ROWS = 1000, 20
FIXED = np.array([0.5, -0.3, 0.2, 0.0, 0.0])
LEARNED = Gaussian(scale="evidence")
PANELS = [  # the likelihood, the groups, their size and their scale
    ("binomial", 600, 3, 2.0),
    ("binomial", 300, 2, 1.5),
    ("binomial", 60, 4, 1.5),
    ("poisson", 300, 2, 1.0),
    ("negative_binomial", 100, 3, 1.0),
    ("gamma", 100, 3, 1.0),
]


def tweedie(rng, mean):
    """Of power 1.5 and dispersion 1: a Poisson number of exponential amounts."""
    return rng.gamma(rng.poisson(2 * mean**0.5), mean**0.5 / 2)


FAMILIES = {
    "normal": lambda rng, score: rng.normal(score, 2),
    "student_t": lambda rng, score: score + rng.standard_t(4, len(score)),
    "binomial": lambda rng, score: 1.0 * (rng.random(len(score)) < expit(score)),
    "poisson": lambda rng, score: rng.poisson(np.exp(score)),
    "quasi-Poisson": lambda rng, score: rng.negative_binomial(np.exp(score) / 2, 1 / 3),
    "negative_binomial": lambda rng, score: rng.negative_binomial(2, 2 / (2 + np.exp(score))),
    "gamma": lambda rng, score: rng.gamma(2, np.exp(score) / 2),
    "tweedie": lambda rng, score: tweedie(rng, np.exp(score)),
}
LIKELIHOODS = {"quasi-Poisson": Poisson(dispersion=None)}


def from_prior(name, scale, size, rng):
    """A prior, and coefficients drawn from it."""
    if name == "Laplace":
        return Laplace(0, scale), rng.laplace(0, scale, size)
    normal = rng.normal(size=size)
    if name == "group":  # a uniform direction for each group of up to three, and a gamma norm
        parts = np.split(normal, range(3, size, 3))
        parts = [v * rng.gamma(len(v), scale / len(v) ** 0.5) / np.linalg.norm(v) for v in parts]
        return GroupLaplace(scale, np.arange(size) // 3), np.concatenate(parts)
    if name == "bounded":
        return Gaussian(0, scale, lower=0), scale * abs(normal)
    return LEARNED if name == "learned" else Gaussian(0, scale), scale * normal


def inside(values, lower, upper):
    return np.mean((lower <= values) & (values <= upper))


def independent(family, truth, n_rows, rng, likelihood=None, with_data=False):
    """The shares of the coefficients, and of new rows, that their intervals hold."""
    prior, coef = truth(rng)
    X = rng.normal(size=(n_rows + NEW_ROWS, len(coef)))
    score = 0.5 + X @ coef
    y, model = FAMILIES[family](rng, score), likelihood or LIKELIHOODS.get(family, family)
    data = X[:n_rows], y[:n_rows]
    model = MAPRegression(model, prior).fit(*data)
    table = model.summary(*data * with_data, level=LEVEL)
    found = [inside(coef, table.lower[1:], table.upper[1:]), np.nan, bool(table.notes)]
    # Whole numbers, and exact zeros, cover more than is asked by design.
    if family in ("normal", "student_t", "gamma", "binomial") and not with_data:
        new = (expit(score) if family == "binomial" else y)[n_rows:]
        found[1] = inside(new, *predict_interval(model, X[n_rows:], LEVEL))
    return found


def robust(family, n_groups, method, rng):
    """Clusters of 10 rows that share half of each column and of the noise; or unequal noise."""
    groups = np.arange(10 * n_groups or 200) // 10
    X, noise = rng.normal(size=(len(groups), 5)), rng.normal(size=len(groups))
    if n_groups:
        X = (X + rng.normal(size=(n_groups, 5))[groups]) / 2**0.5
        noise = (noise + rng.normal(size=n_groups)[groups]) / 2**0.5
    else:
        noise *= abs(X).mean(axis=1) ** 2
    y = 0.5 + X @ FIXED + noise
    if family == "binomial":  # logistic noise with the same ranks, so that FIXED is still true
        y = 1.0 * (0.5 + X @ FIXED + log_ndtr(noise) - log_ndtr(-noise) > 0)
    options = {"groups": groups} if n_groups and method == "sandwich" else {}
    model = MAPRegression(family, "flat").fit(X, y)
    table = model.summary(X, y, level=LEVEL, method=method, **options)
    return inside(FIXED, table.lower[1:], table.upper[1:]), np.nan, bool(table.notes)


def between(family, n_groups, rng):
    """A treatment that half of the groups of 10 rows get, beside their random intercepts."""
    groups = np.arange(10 * n_groups) // 10
    X, spread = np.column_stack([groups % 2, groups]), 2 if family == "normal" else 0.7
    y = FAMILIES[family](rng, 1 + 0.5 * X[:, 0] + spread * rng.normal(size=n_groups)[groups])
    model = MAPRegression(family, {0: Flat(), 1: LEARNED}, categorical_features=[1])
    table = model.fit(X, y).summary(level=LEVEL)
    return inside(0.5, table.lower[1], table.upper[1]), np.nan, bool(table.notes)


def panel(family, n_groups, size, scale, rng):
    """Small groups with random intercepts: the intercept, and slopes within and between them."""
    groups, truth = np.arange(n_groups * size) // size, np.array([-1, 0.5, 0.5])
    X = np.column_stack([rng.normal(size=len(groups)), groups % 2, groups])
    score = truth[0] + X[:, :2] @ truth[1:] + scale * rng.normal(size=n_groups)[groups]
    model = MAPRegression(family, {2: LEARNED, "*": Flat()}, categorical_features=[2])
    table = model.fit(X, FAMILIES[family](rng, score)).summary(level=LEVEL)
    return inside(truth, table.lower[:3], table.upper[:3]), np.nan, bool(table.notes)


def slopes(family, n_groups, size, rng):
    """Groups with a correlated intercept and slope: the mean intercept, and the mean slope."""
    groups, truth = np.arange(n_groups * size) // size, np.array([-0.5, 0.5])
    x = rng.normal(size=len(groups))
    effects = truth + rng.multivariate_normal([0, 0], [[1, 0.3], [0.3, 0.5]], n_groups)[groups]
    y = FAMILIES[family](rng, effects[:, 0] + effects[:, 1] * x)
    model = MAPRegression(family, "flat", formula="x0 + (x0 | x1)")
    table = model.fit(np.column_stack([x, groups]), y).summary(level=LEVEL)
    return inside(truth, table.lower[:2], table.upper[:2]), np.nan, bool(table.notes)


def curve(family, rng):
    """The band of a smooth, across its rows."""
    X = rng.uniform(size=(300, 1))
    score = 1.5 * np.sin(2 * np.pi * X[:, 0])
    model = MAPRegression(family, formula="s(x0)").fit(X, FAMILIES[family](rng, score))
    band = predict_interval(model, X, LEVEL, kind="mean")
    return np.nan, inside(model.likelihood_.mean(score), *band), bool(model.summary().notes)


def effects(family, rng):
    """The average slope of a number, and the average difference of a 0/1 column beside it."""
    X = np.column_stack([rng.normal(size=200), rng.integers(2, size=200)])
    link = {"normal": lambda score: score, "binomial": expit, "poisson": np.exp}[family]

    def score(x, arm):
        return 0.2 + 0.5 * x + 0.6 * arm - 0.4 * x * arm - 0.2 * x**2

    x, arm = X.T
    rises = link(score(x + 1e-5, arm)) - link(score(x - 1e-5, arm))
    truth = [rises.mean() / 2e-5, np.mean(link(score(x, 1)) - link(score(x, 0)))]
    model = MAPRegression(family, "flat", formula="x0 * x1 + I(x0**2)")
    table = marginal_effects(model.fit(X, FAMILIES[family](rng, score(x, arm))), X, level=LEVEL)
    return inside(np.array(truth), table.lower, table.upper), np.nan, bool(table.notes)


def fixed(prior, coef, rng):
    return prior, coef


def settings():
    """Each one's model, prior and truth, its trial, and whether it is meant to cover."""
    for family in FAMILIES:
        flat = partial(independent, family, partial(fixed, Flat(), FIXED), 200)
        yield f"{family}, 200 x 5 | flat | fixed", flat, True
        for name, scale in ("Gaussian", 0.5), ("Laplace", 0.3):
            trial = partial(independent, family, partial(from_prior, name, scale, 5), 200)
            yield f"{family}, 200 x 5 | {name} | drawn", trial, True
    for name, scale in ("Gaussian", 1), ("Laplace", 0.5), ("bounded", 1), ("group", 0.8):
        few, many = (partial(from_prior, name, scale, size) for size in (4, 10))
        known = partial(independent, "normal", many, 25, likelihood=Normal(2))
        yield f"normal, noise given, 25 x 10 | {name} | drawn", known, True
        yield f"normal, 12 x 4 | {name} | drawn", partial(independent, "normal", few, 12), True
        trial = partial(independent, "binomial", many, 200, with_data=True)
        yield f"binomial, 200 x 10, with the data | {name} | drawn", trial, True
    for with_data in True, False:
        wide = partial(from_prior, "Gaussian", 1, 100)
        trial = partial(independent, "binomial", wide, 50, with_data=with_data)
        row = f"binomial, 50 x 100{', with the data' * with_data} | Gaussian | drawn"
        yield row, trial, with_data  # without it, a note says that the intervals are rough
    for family, n_rows in ("normal", 50), ("binomial", 200), ("poisson", 100):
        trial = partial(independent, family, partial(from_prior, "learned", 0.5, 20), n_rows)
        yield f"{family}, {n_rows} x 20 | learned | drawn", trial, True
    for family, count in ("normal", 6), ("normal", 20), ("poisson", 6), ("binomial", 20):
        trial = partial(between, family, count)
        yield f"{family}, between {count} groups | learned | fixed", trial, True
    for family, count, size, scale in PANELS:
        trial = partial(panel, family, count, size, scale)
        yield f"{family}, {count} groups of {size} | learned | fixed", trial, True
    for family, count, size in ("normal", 18, 10), ("binomial", 150, 5), ("poisson", 20, 8):
        trial = partial(slopes, family, count, size)
        yield f"{family}, {count} groups of {size}, with slopes | learned | fixed", trial, True
    for family in "normal", "binomial":
        yield f"{family}, the band of a smooth | learned | fixed", partial(curve, family), True
    for family in "normal", "binomial", "poisson":
        yield f"{family}, 200 rows, marginal effects | flat | fixed", partial(effects, family), True
    for family, count in ("normal", 0), ("normal", 40), ("binomial", 40), ("normal", 10):
        rows = f"{count} clusters" if count else "unequal noise"
        trial = partial(robust, family, count, "sandwich")
        yield f"{family}, {rows}, sandwich | flat | fixed", trial, count != 10
    yield (
        "normal, 40 clusters, ignored | flat | fixed",
        partial(robust, "normal", 40, "auto"),
        False,
    )
    for name, prior in ("Gaussian", Gaussian(0, 0.5)), ("Laplace", Laplace(0, 0.3)):
        for size, scale in ("small", 1), ("large", 5):
            trial = partial(independent, "normal", partial(fixed, prior, scale * FIXED), 25)
            yield f"normal, 25 x 5 | {name} | fixed, {size}", trial, False


def measure(trial):
    rng = np.random.default_rng(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a fit that warns still counts
        shares = np.array([trial(rng) for _ in range(REPEATS)])
    return shares.mean(axis=0), shares[:, 0].std() / REPEATS**0.5


def main(words):
    chosen = [own for own in settings() if all(word in own[0] for word in words)]
    print(
        "| Model | Prior | Truth | Coefficients | Predictions | Notes |\n|---|---|---|---|---|---|"
    )
    results = Parallel(-1, return_as="generator")(delayed(measure)(own[1]) for own in chosen)
    missed, worst = False, 0.0
    for (row, _, meant), (shares, error) in zip(chosen, results, strict=True):
        missed |= meant and bool(((shares[:2] < BAND[0]) | (shares[:2] > BAND[1])).any())
        worst = np.fmax(worst, error)
        cells = ("" if np.isnan(share) else f"{share:.1%}" for share in shares)
        print("|", " | ".join([row, *cells]), "|", flush=True)
    print(f"\n{REPEATS} data sets a row; no standard error is above {100 * worst:.1f} points.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
