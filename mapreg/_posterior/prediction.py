"""Predictions, and how sure a posterior is of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import logsumexp, softmax
from sklearn.utils import gen_batches

from mapreg._likelihoods import Likelihood
from mapreg._likelihoods.checks import require_finite_rows
from mapreg._linalg.covariance import Covariance
from mapreg._matrix.base import require_finite
from mapreg._posterior.marginals import Marginals, t_quantile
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
        return float(np.allclose(means(score, likelihood), y, rtol=1e-12, atol=0))
    null = likelihood._call(
        "deviance", observed, np.full(len(y), likelihood._baseline_score(y, weights))
    )
    return float(1 - (weights @ deviances) / (weights @ null))


def design_blocks(part: Marginals, X: Any) -> Iterator[tuple[slice, Any]]:
    """Runs of rows in the posterior's coordinates. They are sparse if there are many levels."""
    (intercept, shift, _), by_levels = part.origin, bool(part.state.levels)
    X = X.tocsr() if sparse.issparse(X) else X
    width = 64 if by_levels else max(part.shape[0] * part.fixed.size, 64)
    for rows in gen_batches(X.shape[0], max(BLOCK // width, 1)):
        ones = np.ones((rows.stop - rows.start, 1))
        if by_levels:
            column = sparse.csr_array(ones)
            block = sparse.csr_array(X[rows]) - column @ sparse.csr_array(shift[None])
            require_finite(block.data)
            yield rows, sparse.hstack([column, block], format="csr") if intercept else block
        else:
            block = (X[rows].toarray() if sparse.issparse(X) else X[rows]) - shift.astype(float)
            require_finite(block)
            yield rows, np.column_stack([ones[:, : int(intercept)], block])


def score_roots(covariance: Covariance, block: Any, n_scores: int) -> Array:
    """A root of the covariance of each row's scores, of shape (n_scores, n_rows, rank)."""
    if sparse.issparse(block):  # there is one score, or they are independent
        alone = np.eye(n_scores)
        widths = [covariance.widths_of(sparse.kron(own[None], block, "csr")) for own in alone]
        return np.asarray(np.array(widths)[:, :, None] * alone[:, None])
    return np.array([covariance.whitened(block, k * block.shape[1]) for k in range(n_scores)])


def _scores(part: Marginals, X: Any, extra: Array) -> Iterator[tuple[Array, Array]]:
    """For each block of rows: the scores' posterior means, and their `score_roots`.

    Unseen levels add an `extra` mean and variance, each by score and by row.
    """
    mean, covariance = part.solution.mean.reshape(part.shape), part.solution.covariance
    for rows, block in design_blocks(part, X):
        root = score_roots(covariance, block, len(mean))
        shifts, variances = extra[:, :, rows]
        if variances.any():
            apart = np.eye(len(root))[:, None] * np.sqrt(variances)[:, :, None]
            root = np.concatenate([root, apart], axis=2)
        yield part.origin.level + mean @ block.T + shifts, root


def predictive_std(part: Marginals, X: Any, extra: Array) -> Array:
    """The standard deviation of a new target at each row, under a normal likelihood."""
    doubt = np.concatenate([(root[0] ** 2).sum(axis=1) for _, root in _scores(part, X, extra)])
    return np.asarray(np.sqrt(doubt + part.solution.variance))


def interval(part: Marginals, X: Any, extra: Array, likelihood: Likelihood, level: float) -> Array:
    """The lower and the upper ends at each row, with a column for each score."""
    dispersion, quantile = part.solution.variance, t_quantile(part.df, level)
    blocks = [
        [
            likelihood._interval(*_one_score(mean, root, k), quantile, dispersion)
            for k in range(len(mean))
        ]
        for mean, root in _scores(part, X, extra)
    ]
    return np.moveaxis(np.concatenate(blocks, axis=2), 0, -1)


def _one_score(mean: Array, root: Array, k: int) -> tuple[Array, Array]:
    """The score and its standard deviation; of several, one's log-odds against the rest."""
    if len(mean) == 1:
        return mean[0], np.linalg.norm(root[0], axis=1)
    rivals = np.where(np.arange(len(mean))[:, None] == k, -np.inf, mean)
    own = root[k] - np.einsum("ki,kij->ij", softmax(rivals, axis=0), root)
    return mean[k] - logsumexp(rivals, axis=0), np.linalg.norm(own, axis=1)
