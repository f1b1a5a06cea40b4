"""The rows of a log-likelihood, a few at a time."""

from collections.abc import Iterator

import numpy as np

from mapreg._likelihoods.density import require_finite_curvature, require_sum_over_rows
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
        self.likelihood = whole.likelihood
        self.layout = whole.layout
        self.known = known
        response = whole.response[rows]
        self.response = response.reweighted(response.mass * (len(whole.y) / len(rows)))

    def gradient_change(self, start: Array, end: Array) -> Array:
        """How much the gradient at `end` exceeds that at `start`."""
        scores = self.design.times(self.layout.table(np.concatenate([start, end])))
        half = len(scores) // 2
        before = self.likelihood.value_and_gradient(self.response, scores[:half])[1]
        after = self.likelihood.value_and_gradient(self.response, scores[half:])[1]
        change = self.layout.flat(self.design.transpose_times(after - before))
        return change if self.known is None else change - self.known @ (end - start)

    def diagonal(self, theta: Array) -> Array:
        """The diagonal of the Hessian."""
        y, weights = self.response.y, self.response.mass
        scores = self.design.times(self.layout.table(theta))
        curvature = self.likelihood.row_curvature(self.response, scores).diagonal
        curvature = np.where(weights, curvature, 0)
        if not self.likelihood.self_concordant:
            require_finite_curvature(self.likelihood, "curvature", curvature, y, scores)
        squares = self.layout.flat(self.design.squares(curvature * weights))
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
    weights = rows.response.mass
    strata = np.where(weights > 0, rows.likelihood.strata(rows.y).astype(int), -1)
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
        RowsLogLikelihood(
            rows.likelihood, rows.design, rows.response.reweighted(each), rows.origin.level
        )
        for each in (kept * (weights.sum() / kept.sum()), weights * held)
    )
    if isinstance(whole, SumLogLikelihood):
        return SumLogLikelihood(train, whole.known), validation
    return train, validation


def _rows_of(whole: LogLikelihood) -> RowsLogLikelihood:
    rows = whole.inner if isinstance(whole, SumLogLikelihood) else whole
    if not isinstance(rows, RowsLogLikelihood):
        raise ValueError(
            "solver='sgd' takes the rows a few at a time, but Jeffreys' prior is not a sum over "
            "rows. Use the default solver."
        )
    require_sum_over_rows(rows.likelihood, "solver='sgd'", "Use the default solver.")
    return rows
