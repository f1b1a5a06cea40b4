"""A term's rows, a few at a time."""

from collections.abc import Iterator

import numpy as np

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
        self.design, self.y = whole.design.with_rows(rows), whole.y[rows]
        self.likelihood, self.known = whole.likelihood, known
        self.weights = np.full(len(rows), len(whole.y) / len(rows))
        if whole.weights is not None:
            self.weights *= whole.weights[rows]

    def gradient_change(self, start: Array, end: Array) -> Array:
        """How much the gradient at `end` exceeds that at `start`."""
        scores = self.design.times(np.concatenate([start, end]).reshape(-1, self.design.n_columns))
        n_scores = self.likelihood.n_scores
        before = self.likelihood.evaluate(self.y, scores[:n_scores])[1]
        after = self.likelihood.evaluate(self.y, scores[n_scores:])[1]
        change = self.design.transpose_times((after - before) * self.weights).ravel()
        return change if self.known is None else change - self.known @ (end - start)

    def diagonal(self, theta: Array) -> Array:
        """The diagonal of the curvature."""
        score = self.design.times(theta.reshape(-1, self.design.n_columns))
        own = self.design.squares(self.likelihood.curvature(score).diagonal * self.weights).ravel()
        return own if self.known is None else own + self.known.diagonal()


class Batches:
    """Deals out the rows of a term, in a new order each time that it is iterated."""

    def __init__(self, term: LogLikelihood, size: int | None, random: Random) -> None:
        self.rows, self.random = _rows_of(term), random
        self.known = term.known.matrix if isinstance(term, SumLogLikelihood) else None
        n_rows = len(self.rows.y)
        # Even sizes, since a last batch of one or two rows would shake the whole epoch.
        self.count = -(-n_rows // (size or int(np.clip(n_rows // PER_EPOCH, *SIZES))))

    def __iter__(self) -> Iterator[Batch]:
        for rows in np.array_split(self.random.permutation(len(self.rows.y)), self.count):
            yield Batch(self.rows, rows, self.known)


def split(term: LogLikelihood, share: float, random: Random) -> tuple[LogLikelihood, LogLikelihood]:
    """Terms to train on and to validate on. The first is weighted to stand for all the rows.

    Each class gives up its share, and keeps at least one row.
    """
    rows = _rows_of(term)
    weights = np.ones(len(rows.y)) if rows.weights is None else rows.weights
    groups = np.where(weights > 0, 0 if rows.quadratic else rows.y.astype(int), -1)
    held = np.zeros(len(weights), dtype=bool)
    for group in range(groups.max() + 1):
        members = random.permutation(np.flatnonzero(groups == group))
        held[members[: min(int(np.ceil(share * len(members))), len(members) - 1)]] = True
    if not held.any():
        raise ValueError(
            "early_stopping has no rows to hold out: it needs two of some class, or two in a "
            "regression. Give more rows, or set early_stopping=False."
        )
    kept = weights * ~held
    train, validation = (
        RowsLogLikelihood(rows.design, rows.likelihood, rows.y, own, rows.origin.level)
        for own in (kept * (weights.sum() / kept.sum()), weights * held)
    )
    validation.null_loss = np.nan  # it may lack a class, and then has no null model of its own
    training = SumLogLikelihood(train, term.known) if isinstance(term, SumLogLikelihood) else train
    training.unanchored = term.unanchored
    return training, validation


def _rows_of(term: LogLikelihood) -> RowsLogLikelihood:
    rows = term.inner if isinstance(term, SumLogLikelihood) else term
    assert isinstance(rows, RowsLogLikelihood)
    return rows
