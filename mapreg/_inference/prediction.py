"""How sure a posterior is of its predictions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit, logsumexp, softmax
from sklearn.utils import gen_batches

from mapreg._inference.marginals import Marginals, student_reach
from mapreg._matrix.base import require_finite
from mapreg._typing import Array

BLOCK = 2**20  # entries held at once


def _scores(part: Marginals, X: Any) -> Iterator[tuple[Array, Array]]:
    """For each block of rows: the scores' posterior means, and a root of their covariance.

    The shapes are (n_scores, n_rows) and (n_scores, n_rows, rank).
    """
    (intercept, shift, level), solution = part.origin, part.solution
    mean, root = solution.mean.reshape(part.shape), solution.root
    X = X.tocsr() if sparse.issparse(X) else X
    for rows in gen_batches(X.shape[0], max(BLOCK // (part.shape[0] * len(root)), 1)):
        block = (X[rows].toarray() if sparse.issparse(X) else X[rows]) - shift.astype(float)
        require_finite(block)
        block = np.column_stack([np.ones((len(block), int(intercept))), block])
        yield level + mean @ block.T, block @ root.reshape(*part.shape, root.shape[1])


def predictive(part: Marginals, X: Any) -> Array:
    """The mean and the standard deviation of a new target at each row, noise included."""
    blocks = [
        [mean[0], np.sqrt((root[0] ** 2).sum(axis=1) + part.solution.variance)]
        for mean, root in _scores(part, X)
    ]
    return np.hstack(blocks)


def target_interval(part: Marginals, X: Any, level: float) -> Array:
    """The lower and the upper end for a new target at each row."""
    mean, std = predictive(part, X)
    return np.asarray(mean + np.outer([-1, 1], student_reach(part.freedom, level) * std))


def probability_interval(part: Marginals, X: Any, level: float) -> Array:
    """The ends for the second class's probability, or for each class's if there are more."""
    reach, blocks = student_reach(np.inf, level), []
    for mean, root in _scores(part, X):
        odds = np.array([_log_odds(mean, root, k) for k in range(len(mean))])
        centre, std = np.moveaxis(odds, 0, -1)
        blocks.append(expit([centre - reach * std, centre + reach * std]))
    ends = np.concatenate(blocks, axis=1)
    return ends if part.shape[0] > 1 else ends[:, :, 0]


def _log_odds(mean: Array, root: Array, k: int) -> tuple[Array, Array]:
    """The log-odds of one class against the rest, and its standard deviation to first order."""
    if len(mean) == 1:
        return mean[0], np.linalg.norm(root[0], axis=1)
    rivals = np.where(np.arange(len(mean))[:, None] == k, -np.inf, mean)
    own = root[k] - np.einsum("ki,kij->ij", softmax(rivals, axis=0), root)
    return mean[k] - logsumexp(rivals, axis=0), np.linalg.norm(own, axis=1)
