"""Race the CV estimators against R's cv.glmnet: the same L1 grid, the same five folds.

    python benchmarks/tuning.py [TABLE ...]    needs Rscript and glmnet (Debian: r-cran-glmnet)
    python benchmarks/tuning.py --fresh        the tables that were never profiled

glmnet runs at its default threshold, which is looser than mapreg's, and chooses the grid.
Only the time inside each library counts.
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from measuring import seconds_of
from scipy import sparse
from scipy.stats import gmean
from sklearn.model_selection import PredefinedSplit
from tables import FRESH_TABLES, TABLES, problems

import mapreg

DEFAULT = "ames", "hotels", "genes", "lecturers", "speech", "loans", "tissues"
GLMNET = """
suppressMessages(library(glmnet)); a <- commandArgs(TRUE); setwd(a[1])
read <- function(name) readBin(name, "double", file.size(name) / 8)
y <- read("y"); shape <- c(length(y), as.integer(a[3]))
X <- if (!file.exists("i")) matrix(read("x"), length(y)) else
  sparseMatrix(read("i"), read("j"), x = read("x"), index1 = FALSE, dims = shape)
took <- system.time(fit <- cv.glmnet(X, y, family = a[2], foldid = read("folds") + 1,
  standardize = FALSE, nlambda = 50, lambda.min.ratio = 0.005))
cat(took[["elapsed"]], fit$lambda)
"""


def glmnet(problem, folds):
    """Its seconds, and its grid of penalties against a mean loss."""
    X, arrays = problem.X, {"y": problem.y, "folds": folds}
    if sparse.issparse(X):
        entries = X.tocoo()
        arrays |= {"i": entries.row, "j": entries.col, "x": entries.data}
    else:
        arrays["x"] = X.ravel("F")
    family = (
        "gaussian"
        if problem.model == "lasso"
        else "binomial"
        if problem.y.max() == 1
        else "multinomial"
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, values in arrays.items():
            values.astype(float).tofile(Path(folder, name))
        command = ["Rscript", "-e", GLMNET, folder, family, str(X.shape[1])]
        seconds, *grid = map(
            float, subprocess.check_output(command, stderr=subprocess.DEVNULL).split()
        )
    return seconds, np.array(grid)


def race(name, table):
    problem = dict(problems(table))["l1"]
    n = len(problem.y)
    order = np.lexsort((np.random.default_rng(0).random(n), problem.y * (problem.model != "lasso")))
    folds = np.argsort(order) % 5
    theirs, grid = glmnet(problem, folds)
    if problem.model == "lasso":
        model = mapreg.MAPLinearRegressionCV("laplace", alphas=grid, cv=PredefinedSplit(folds))
    else:  # glmnet's penalty is against a mean over the rows that a fold trains on
        model = mapreg.MAPLogisticRegressionCV(
            "laplace", prior_scales=1 / (grid * 0.8 * n), cv=PredefinedSplit(folds)
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the best score may be at an end of the grid
        ours = seconds_of(model.fit, problem.X, problem.y, settle=True)
    print(f"| {name} | {problem.model} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f}x |")
    return theirs / ours


if __name__ == "__main__":
    print("| Table | Model | mapreg, s | cv.glmnet, s | Speed-up |\n|---|---|--:|--:|--:|")
    names = FRESH_TABLES if sys.argv[1:] == ["--fresh"] else sys.argv[1:] or DEFAULT
    speedups = [race(name, (TABLES | FRESH_TABLES)[name]) for name in names]
    print(f"\nGeometric mean {gmean(speedups):.2f}x; least {min(speedups):.2f}x")
