"""The rows of a log-likelihood, a few at a time."""

from collections.abc import Iterator

import numpy as np

from mapreg._likelihoods.checks import require_finite_rows
from mapreg._objective.expansion import SumLogLikelihood
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._typing import Array

PER_EPOCH = 400  # batches by default, which is enough steps to cross a valley of condition 1,000
SIZES = 16, 1024  # by default; below, numpy's charge for each call is all that is being paid for

Random = np.random.RandomState | np.random.Generator


class Batch:
    """Some rows, weighted to stand for all."""

    def __init__(self, whole: RowsLogLikelihood, rows: Array, known: Array | None) -> None:
        self.design = whole.design.with_rows(rows)
        self.y = whole.y[rows]
        self.likelihood = whole.likelihood
        self.known = known
        self.weights = np.full(len(rows), len(whole.y) / len(rows))
        if whole.weights is not None:
            self.weights *= whole.weights[rows]

    def gradient_change(self, start: Array, end: Array) -> Array:
        """How much the gradient at `end` exceeds that at `start`."""
        scores = self.design.times(np.concatenate([start, end]).reshape(-1, self.design.n_columns))
        half = len(scores) // 2
        total = self.likelihood._total
        before = total(self.y, scores[:half], self.weights)[1]
        after = total(self.y, scores[half:], self.weights)[1]
        change = self.design.transpose_times(after - before).ravel()
        return change if self.known is None else change - self.known @ (end - start)

    def diagonal(self, theta: Array) -> Array:
        """The diagonal of the Hessian."""
        score = self.design.times(theta.reshape(-1, self.design.n_columns))
        curvature = np.where(self.weights, self.likelihood._row_hessians(self.y, score)[0], 0)
        if not self.likelihood._self_concordant:
            require_finite_rows(self.likelihood, "curvature", curvature[0], self.y, score[0])
        squares = self.design.squares(curvature * self.weights).ravel()
        return squares if self.known is None else squares + self.known.diagonal()


class Batches:
    """Deals out the rows, in a new order each time that it is iterated."""

    def __init__(self, whole: LogLikelihood, size: int | None, random: Random) -> None:
        self.rows = _rows_of(whole)
        self.random = random
        self.known = whole.known.matrix if isinstance(whole, SumLogLikelihood) else None
        n_rows = len(self.rows.y)
        # Even sizes, since a last batch of one or two rows would shake the whole epoch.
        self.count = -(-n_rows // (size or int(np.clip(n_rows // PER_EPOCH, *SIZES))))

    def __iter__(self) -> Iterator[Batch]:
        for rows in np.array_split(self.random.permutation(len(self.rows.y)), self.count):
            yield Batch(self.rows, rows, self.known)


def split(
    whole: LogLikelihood, share: float, random: Random
) -> tuple[LogLikelihood, LogLikelihood]:
    """Rows to train on and to validate on. The first are weighted to stand for all.

    Each class gives up its share, and keeps at least one row.
    """
    rows = _rows_of(whole)
    weights = np.ones(len(rows.y)) if rows.weights is None else rows.weights
    strata = np.where(weights > 0, rows.likelihood._strata(rows.y).astype(int), -1)
    held = np.zeros(len(weights), dtype=bool)
    for stratum in range(strata.max() + 1):
        members = random.permutation(np.flatnonzero(strata == stratum))
        held[members[: min(int(np.ceil(share * len(members))), len(members) - 1)]] = True
    if not held.any():
        raise ValueError(
            "early_stopping has no rows to hold out: it needs two of some class, or two in a "
            "regression. Give more rows, or set early_stopping=False."
        )
    kept = weights * ~held
    train, validation = (
        RowsLogLikelihood(rows.likelihood, rows.design, rows.y, row_weights, rows.origin.level)
        for row_weights in (kept * (weights.sum() / kept.sum()), weights * held)
    )
    if isinstance(whole, SumLogLikelihood):
        return SumLogLikelihood(train, whole.known), validation
    return train, validation


def _rows_of(whole: LogLikelihood) -> RowsLogLikelihood:
    rows = whole.inner if isinstance(whole, SumLogLikelihood) else whole
    assert isinstance(rows, RowsLogLikelihood)
    return rows
