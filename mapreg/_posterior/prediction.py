"""Predictions, and how sure a posterior is of them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

from mapreg._likelihoods import Family
from mapreg._linalg.covariance import Covariance
from mapreg._matrix.base import require_finite
from mapreg._posterior.marginals import Marginals, t_quantile
from mapreg._terms.layout import Layout
from mapreg._typing import Array

BLOCK = 2**20  # entries held at once


def design_blocks(part: Marginals, X: Any) -> Iterator[tuple[slice, Any]]:
    """Runs of rows in the posterior's coordinates. They are sparse if there are many levels."""
    intercept, shift = part.origin.intercept, part.origin.shift
    by_levels = bool(part.state.levels)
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


def score_roots(covariance: Covariance, block: Any, layout: Layout) -> Array:
    """A root of the covariance of each row's scores, of shape (n_scores, n_rows, rank)."""
    if sparse.issparse(block):  # there is one score, or they are independent
        alone = np.eye(layout.n_scores)
        widths = [covariance.widths_of(sparse.kron(unit[None], block, "csr")) for unit in alone]
        return np.asarray(np.array(widths)[:, :, None] * alone[:, None])
    roots = []
    start = 0  # of the score's coefficients in theta
    for present in layout.mask:
        roots.append(covariance.whitened(block if present.all() else block[:, present], start))
        start += int(np.count_nonzero(present))
    return np.array(roots)


def _scores(part: Marginals, X: Any, extra: Array) -> Iterator[tuple[Array, Array]]:
    """For each block of rows: the scores' posterior means, and their `score_roots`.

    Unseen levels add an `extra` mean and variance, each by score and by row.
    """
    mean, covariance = part.origin.table(part.solution.mean), part.solution.covariance
    for rows, block in design_blocks(part, X):
        root = score_roots(covariance, block, part.layout)
        shifts, variances = extra[:, :, rows]
        if variances.any():
            apart = np.eye(len(root))[:, None] * np.sqrt(variances)[:, :, None]
            root = np.concatenate([root, apart], axis=2)
        yield part.origin.level + mean @ block.T + shifts, root


def predictive_std(part: Marginals, X: Any, extra: Array) -> Array:
    """The standard deviation of a new target at each row, under a normal likelihood."""
    variance = np.concatenate([(root[0] ** 2).sum(axis=1) for _, root in _scores(part, X, extra)])
    return np.asarray(np.sqrt(variance + part.solution.variance))


def interval(
    part: Marginals, X: Any, extra: Array, likelihood: Family, level: float, of_mean: bool
) -> Array:
    """The lower and the upper ends at each row, with a column for each score."""
    dispersion, quantile = part.solution.variance, t_quantile(part.df, level)
    scores = _scores(part, X, extra)
    ends = (
        likelihood.mean_interval if of_mean else partial(likelihood.interval, dispersion=dispersion)
    )
    return np.concatenate([ends(mean, root, quantile) for mean, root in scores], axis=1)
