"""solver="sgd": `python benchmarks/minibatches.py [accuracy] [throughput] [stopping]`.

Times are of the processor, so run it with OMP_NUM_THREADS=1.
"""

import sys
import time
import warnings

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from workloads import WORKLOADS

from mapreg import MAPLinearRegression, MAPLogisticRegression, MLELinearRegression

SGD = {"solver": "sgd", "random_state": 0, "store_posterior": False}


def model_for(problem):
    if problem.model == "logistic_l2":
        return MAPLogisticRegression(prior_scale=problem.strength**0.5)
    prior = "laplace" if problem.model == "lasso" else "gaussian"
    return MAPLinearRegression(prior, alpha=problem.strength)


def timed(model, problem, **changes):
    start = time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = clone(model).set_params(**changes).fit(problem.X, problem.y)
    return model, time.process_time() - start


def excess(problem, model, exact):
    best = problem.loss(exact.coef_, exact.intercept_)
    return problem.loss(model.coef_, model.intercept_) / best - 1


def accuracy():
    print("workload: epochs to 1e-3; epochs, excess loss and seconds in all; natural seconds")
    for name in "ridge_tall", "lasso_tall", "logistic_tall":
        problem = WORKLOADS[name]()
        exact, quickest = timed(model_for(problem), problem)
        model, seconds = timed(exact, problem, **SGD)
        first = excess(problem, timed(model, problem, max_iter=1)[0], exact)
        gaps = model.history_[-1] - model.history_  # proportional to the excess loss
        enough = 1 + np.argmax(first * gaps / gaps[0] < 1e-3)
        print(
            f"{name}: {enough}; {np.max(model.n_iter_)}, {excess(problem, model, exact):.0e}, "
            f"{seconds:.1f} s, converged_={model.converged_}; {quickest:.2f} s"
        )


def throughput():
    problem = WORKLOADS["logistic_tall"]()
    exact = model_for(problem).fit(problem.X, problem.y)
    print("logistic_tall: batch size, rows a second, excess loss after 3 epochs")
    for size in 16, 64, 256, 1024, 4096, 16384:
        model, seconds = timed(exact, problem, batch_size=size, max_iter=3, **SGD)
        print(f"{size}: {3 * len(problem.y) / seconds:,.0f}, {excess(problem, model, exact):.0e}")


def stopping():
    """Least squares cut short, beside the Gaussian prior whose fit is nearest to it."""
    rng = np.random.default_rng(0)
    X, truth = rng.normal(size=(400, 300)), rng.normal(size=300) / 10
    y = X @ truth + 2 * rng.normal(size=400)
    scales = np.geomspace(0.003, 3, 121)
    path = [MAPLinearRegression(prior_scale=s, noise_scale=2).fit(X, y).coef_ for s in scales]
    models = {f"{n} epochs": MLELinearRegression(max_iter=n, **SGD) for n in (1, 3, 10, 30, 100)}
    models["early_stopping"] = MLELinearRegression(early_stopping=True, **SGD)
    models["least squares"] = MLELinearRegression()
    models["true prior"] = MAPLinearRegression(prior_scale=0.1, noise_scale=2)
    warnings.simplefilter("ignore", ConvergenceWarning)
    print("fit: iterations, nearest prior_scale, relative distance to it, error in coef_")
    for name, model in models.items():
        coef = model.fit(X, y).coef_
        gaps = np.linalg.norm(path - coef, axis=1) / np.linalg.norm(coef)
        print(
            f"{name}: {model.n_iter_}, {scales[gaps.argmin()]:.3f}, {gaps.min():.0%}, "
            f"{np.linalg.norm(coef - truth):.2f}"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, throughput, stopping)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
