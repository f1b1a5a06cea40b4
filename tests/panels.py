"""Small panels with a random intercept, under each kind of likelihood."""

import numpy as np
import pandas as pd
from families import Counts
from scipy.special import expit

from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPRegression
from mapreg.priors import Flat, Gaussian

DRAWS = {
    "normal": lambda rng, eta: rng.normal(eta),
    "student_t": lambda rng, eta: eta + rng.standard_t(4, len(eta)),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "own": lambda rng, eta: rng.poisson(np.exp(eta)),
    "negative_binomial": lambda rng, eta: rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, len(eta))),
    "gamma": lambda rng, eta: np.exp(eta) * rng.gamma(2, 0.5, len(eta)),
    "tweedie": lambda rng, eta: rng.gamma(rng.poisson(np.exp(eta / 2)), np.exp(eta / 2)),
    "binomial": lambda rng, eta: 1.0 * (rng.random(len(eta)) < expit(eta)),
    "two classes": lambda rng, eta: 1 * (rng.random(len(eta)) < expit(eta)),
    "three classes": lambda rng, eta: np.digitize(rng.logistic(2 * eta), [-1, 1]),
}
PRIOR = {"g": Gaussian(scale="evidence"), "*": Flat()}


def panel(kind, n_groups=20, size=8, scale=1.0, seed=0):
    rng = np.random.default_rng(seed)
    codes = np.tile(np.arange(n_groups), size)
    x = rng.normal(size=len(codes))
    y = DRAWS[kind](rng, 0.5 * x + scale * rng.normal(size=n_groups)[codes])
    return pd.DataFrame({"x": x, "g": [f"g{code}" for code in codes]}), y


def mixed(kind, prior=PRIOR, **options):
    if kind == "normal":
        return MAPLinearRegression(prior, **options)
    if kind.endswith("classes"):
        return MAPLogisticRegression(prior, **options)
    return MAPRegression(Counts() if kind == "own" else kind, prior, **options)
