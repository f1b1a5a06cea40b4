"""A row that makes most of an estimated dispersion, as a wild entry or a typing error does."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mapreg._fit.result import Fit
from mapreg._likelihoods import Family
from mapreg._likelihoods.deviance import PowerVariance
from mapreg._matrix import scores
from mapreg._objective.blocks import Blocks
from mapreg._objective.rows import RowsPoint
from mapreg._typing import Array

FEWEST_ROWS = 30  # among fewer, one often makes half by chance
PERFECT = 1e-12  # a dispersion, over the null model's, that is only rounding


class DominantRow(NamedTuple):
    position: int
    share: float  # of Pearson's statistic


def dominant_row(fit: Fit, blocks: Blocks | None) -> DominantRow | None:
    """The row with over half of Pearson's statistic, among `blocks` or the rows in memory."""
    mode = fit.mode
    data = fit.mode.regression.data
    if not (fit.estimated and isinstance(data.likelihood, PowerVariance)):
        return None
    likelihood = fit.likelihood
    if fit.dispersion.value < PERFECT * data.total_variance(0):
        return None
    at_mode = partial(
        _largest_of_rows, likelihood, mode.raw, mode.objective.log_likelihood.origin.intercept
    )
    if blocks is not None:
        n_rows = blocks.n_rows if data.sums is None else max(blocks.n_rows, data.count)
        largest = blocks.largest(at_mode)
    else:
        assert data.rows is not None
        X, y, weights, _ = data.rows
        point = mode.data_point
        n_rows = len(y) if weights is None else int(np.count_nonzero(weights))
        if isinstance(point, RowsPoint) and point.score.size == len(y):  # no rows were merged
            largest = largest_residual(likelihood, y[:, 0], point.score[0], weights)
        else:
            largest = at_mode(X, y[:, 0], weights)
    return if_dominant(*largest, mode.estimating_sums[0], n_rows)


def if_dominant(term: float, position: int, total: float, n_rows: float) -> DominantRow | None:
    if n_rows < FEWEST_ROWS or not (2 * term > total or term == np.inf):
        return None
    return DominantRow(position, term / total if term < total else 1.0)


def largest_residual(
    likelihood: Family, y: Array, score: Array, weights: Array | None
) -> tuple[float, int]:
    """The largest weighted square of a Pearson residual, and its position."""
    assert isinstance(likelihood, PowerVariance)
    with np.errstate(all="ignore"):
        terms = likelihood.squared_residuals(y, score)
        terms = terms if weights is None else np.where(weights > 0, terms * weights, 0)
    return float(terms.max()), int(terms.argmax())


def _largest_of_rows(
    likelihood: Family, raw: Array, intercept: bool, X: Any, y: Array, weights: Array | None
) -> tuple[float, int]:
    score = scores(X, raw[:, int(intercept) :])[0] + raw[0, 0] * intercept
    return largest_residual(likelihood, y, score, weights)
