"""Warn of a random effect whose scale the rows cannot tell."""

from collections import defaultdict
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
        return cls(int(counted.sum()), np.ravel((X != 0).T @ counted.astype(float)), bool(binary))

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
    by_grouping: dict[int, list[Array]] = defaultdict(list)
    for k in stated.random_effects:
        by_grouping[stated.items[k].grouping or 0] += list(stated.items[k].by_effect)
    for column, effects in by_grouping.items():
        subject = f"The grouping column {columns.definition(column).group!r}"
        n_levels = len(columns.levels[column])
        if n_levels == 1:
            warn(
                f"{subject} has only one level, so the scale of its random effect cannot be "
                "estimated. Drop the column, or give its prior a scale."
            )
        elif n_levels * len(effects) >= n_rows and (
            rival := _rival(likelihood, level_counts(), effects)
        ):
            size = (
                "a level for every row"
                if len(effects) == 1
                else "no more rows in a level than effects"
            )
            warn(
                f"{subject} has {size}, so the scale of its random effect can "
                f"hardly be told from {rival}."
            )


def _rival(likelihood: Family, level_counts: LevelCounts, effects: list[Array]) -> str | None:
    """What an effect for every row is confounded with, and the cure; None if the model is sound."""
    if level_counts.by_column[np.concatenate(effects)].max() > len(effects):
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
