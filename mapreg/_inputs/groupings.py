"""Warn of a random effect whose scale the rows cannot tell."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from mapreg._inputs.alerts import warn
from mapreg._likelihoods import Family
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._terms.columns import Columns
from mapreg._typing import Array


class LevelCounts(NamedTuple):
    """Of the rows that have weight: how many, their number in each column, and if y is 0 or 1."""

    n_rows: int
    by_column: Array
    binary: bool

    @classmethod
    def of(cls, X: Any, y: Array, weights: Array | None) -> Self:
        counted = np.ones(len(y), dtype=bool) if weights is None else weights > 0
        binary = not y.dtype.names and np.isin(y[counted], [0, 1]).all()
        return cls(int(counted.sum()), np.ravel(X.T @ counted.astype(float)), bool(binary))

    def plus(self, other: "LevelCounts") -> "LevelCounts":
        return LevelCounts(
            self.n_rows + other.n_rows,
            self.by_column + other.by_column,
            self.binary and other.binary,
        )


def vet_groupings(
    stated: PriorBlocks,
    columns: Columns,
    likelihood: Family,
    n_rows: int,
    level_counts: Callable[[], LevelCounts],
) -> None:
    """The counts may cost a pass over the rows, so only a column of many levels asks for them."""
    for column in (block.grouping for block in stated.items):
        if column is None:
            continue
        subject = f"The grouping column {columns.name(column)!r}"
        n_levels = len(columns.levels[column])
        if n_levels == 1:
            warn(
                f"{subject} has only one level, so the scale of its random effect cannot be "
                "estimated. Drop the column, or give its prior a scale."
            )
        elif n_levels >= n_rows and (rival := _rival(likelihood, level_counts(), columns, column)):
            warn(
                f"{subject} has a level for every row, so the scale of its random effect can "
                f"hardly be told from {rival}."
            )


def _rival(
    likelihood: Family, level_counts: LevelCounts, columns: Columns, column: int
) -> str | None:
    """What a level for every row is confounded with, and the cure; None if it is a sound model."""
    if level_counts.by_column[columns.coefficients([column])].max() > 1:
        return None
    name, variance, *_ = likelihood.parameter
    if variance is None:
        name = "noise" if likelihood.quadratic else f"likelihood's {name}"
        return f"the {name}, which is estimated too. Drop the column, or state one of the two"
    if likelihood.shift_invariant or (level_counts.binary and likelihood.support != "counts"):
        return (
            "the size of the other coefficients: a row with one outcome cannot show extra spread. "
            "Drop the column, or give its prior a scale"
        )
    return None
