"""Predictions, and how sure a posterior is of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import logsumexp, softmax
from sklearn.utils import gen_batches

from mapreg._inference.marginals import Marginals, t_quantile
from mapreg._likelihoods import Likelihood
from mapreg._likelihoods.checks import require_finite_rows
from mapreg._matrix.base import require_finite
from mapreg._typing import Array

BLOCK = 2**20  # entries held at once


def means(score: Array, likelihood: Likelihood) -> Array:
    """The mean of y at each score. It may overflow, but it may not be NaN."""
    found = likelihood._call("mean", score)
    require_finite_rows(likelihood, "mean", np.where(np.isinf(found), 0, found), None, score)
    return found


def deviance_explained(
    likelihood: Likelihood, y: Array, score: Array, weights: Array | None
) -> float:
    """One less the deviance over that of a constant score."""
    weights = np.ones(len(y)) if weights is None else weights
    y, score, weights = (each[weights > 0] for each in (y, score, weights))
    observed = likelihood._observed(y, weights)
    deviances = likelihood._call("deviance", observed, score)
    require_finite_rows(
        likelihood, "deviance", np.where(np.isinf(deviances), 0, deviances), y, score
    )
    if y.min() == y.max():  # nothing to explain, so only a perfect fit scores, as for R²
        return float(not deviances.any())
    null = likelihood._call(
        "deviance", observed, np.full(len(y), likelihood._baseline_score(y, weights))
    )
    return float(1 - (weights @ deviances) / (weights @ null))


def _scores(part: Marginals, X: Any) -> Iterator[tuple[Array, Array]]:
    """For each block of rows: the scores' posterior means, and a root of their covariance.

    The shapes are (n_scores, n_rows) and (n_scores, n_rows, rank).
    """
    (intercept, shift, level), solution = part.origin, part.solution
    mean, root = solution.mean.reshape(part.shape), solution.root
    X = X.tocsr() if sparse.issparse(X) else X
    for rows in gen_batches(X.shape[0], max(BLOCK // max(part.shape[0] * len(root), 64), 1)):
        block = (X[rows].toarray() if sparse.issparse(X) else X[rows]) - shift.astype(float)
        require_finite(block)
        block = np.column_stack([np.ones((len(block), int(intercept))), block])
        yield level + mean @ block.T, block @ root.reshape(*part.shape, root.shape[1])


def predictive_std(part: Marginals, X: Any) -> Array:
    """The standard deviation of a new target at each row, under a normal likelihood."""
    doubt = np.concatenate([(root[0] ** 2).sum(axis=1) for _, root in _scores(part, X)])
    return np.asarray(np.sqrt(doubt + part.solution.variance))


def interval(part: Marginals, X: Any, likelihood: Likelihood, level: float) -> Array:
    """The lower and the upper ends at each row, with a column for each score."""
    dispersion, quantile = part.solution.variance, t_quantile(part.df, level)
    blocks = [
        [
            likelihood._interval(*_one_score(mean, root, k), quantile, dispersion)
            for k in range(len(mean))
        ]
        for mean, root in _scores(part, X)
    ]
    return np.moveaxis(np.concatenate(blocks, axis=2), 0, -1)


def _one_score(mean: Array, root: Array, k: int) -> tuple[Array, Array]:
    """The score and its standard deviation; of several, one's log-odds against the rest."""
    if len(mean) == 1:
        return mean[0], np.linalg.norm(root[0], axis=1)
    rivals = np.where(np.arange(len(mean))[:, None] == k, -np.inf, mean)
    own = root[k] - np.einsum("ki,kij->ij", softmax(rivals, axis=0), root)
    return mean[k] - logsumexp(rivals, axis=0), np.linalg.norm(own, axis=1)
