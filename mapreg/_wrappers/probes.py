"""Find what a Pipeline or a formula does with a column, by changing it."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.utils import gen_batches

from mapreg._inputs.factors import is_missing
from mapreg._reports.averages import Rows, Slope
from mapreg._typing import Array
from mapreg._wrappers.changed_rows import SAMPLE, Level, Source

MOST_JUMPS = 0.05  # the share of rows that may lie on a jump, as the ends of a quantile map do
DISCRETE = "has no slope, since the Pipeline changes it in jumps. Compare values by marginal_means"
PARTLY_DISCRETE = DISCRETE.replace("changes it", "changes it partly")
STEEP = "has an infinite slope where it is 0. Compare values by marginal_means"


def encoded_levels(source: Source, position: int) -> list[Any] | None:
    """The levels that an encoder, or the model itself, was fitted to under this column's name."""
    name = source.names[position]
    for step in (step for each in source.transformers for step in _steps_of(each)):
        names = list(getattr(step, "feature_names_in_", []))
        if name in names and hasattr(step, "categories_"):
            levels = [
                None if is_missing(v) else v for v in step.categories_[names.index(name)].tolist()
            ]
            return list(dict.fromkeys(levels)) if _covers(source, position, levels) else None
    for j, levels in source.columns.levels.items():
        is_named = source.columns.definition(j).group.rpartition("__")[2] == name
        if is_named and source.named and _covers(source, position, levels):
            return levels
    return None


def _covers(source: Source, position: int, levels: list[Any]) -> bool:
    """Whether X holds only these, and so no earlier step has recoded the column."""
    factor = source.factor(position)
    seen = {value for value, count in zip(factor.values, factor.counts, strict=True) if count}
    return seen - {None} <= set(levels)


def _steps_of(transformer: Any) -> Iterator[Any]:
    yield transformer
    if isinstance(transformer, Pipeline | ColumnTransformer):
        parts = (
            transformer.steps if isinstance(transformer, Pipeline) else transformer.transformers_
        )
        yield from (step for _, part, *_ in parts for step in _steps_of(part))


def changed_places(source: Source, position: int, levels: list[Any] | None) -> Array:
    """The design's columns that change with an input. To say that none does takes every row."""
    factor = source.factor(position)
    values = levels or [factor.values[code] for code in np.flatnonzero(factor.counts)]
    trials: list[Any] = [Level(values[k]) for k in {0, len(values) // 2, len(values) - 1}]
    if len(values) == 1 and not levels:
        trials = [(values[0] or 0) + 1.0]
    changed = np.zeros(source.columns.width, dtype=bool)
    for rows in _sample_and_rest(source):
        for value in trials:
            try:
                after, before = rows.changed({position: value})
            except ValueError:  # so something reads it
                return np.arange(len(changed))
            changed |= _largest(abs(after.matrix - before)) > 0
        if changed.any():
            break
    return np.flatnonzero(changed)


def _sample_and_rest(source: Source) -> Iterator[Rows]:
    yield source.sample_rows
    if source.n_rows > SAMPLE:
        yield from map(source.rows, gen_batches(source.n_rows, 10 * SAMPLE))


def checked_slope(
    source: Source, slope: Slope, places: Array, has_zeros: bool
) -> tuple[Slope | None, str]:
    """The slope, told how to know a jump; or None, and the reason."""
    rows = source.sample_rows
    if not source.by_terms:
        design = rows.design.matrix
        ranges = _largest(design) + _largest(-design)
        slope = slope._replace(ranges=np.where(ranges > 0, ranges, np.inf))
        rise = None
        with suppress(ValueError):  # an encoder may refuse a value between its levels
            rise = _rise(rows, slope, *slope.ends(rows.numbers(slope.position)))
        if rise is None or (jumps := slope.jumps(rise)).mean() > MOST_JUMPS:
            return None, DISCRETE
        is_moved = _largest(abs(rise[np.flatnonzero(~jumps)]))[places] > 0
        is_stepped = (ranges[places] > 0) & ~is_moved
        if is_stepped.any():
            return None, PARTLY_DISCRETE if is_moved.any() else DISCRETE
    if has_zeros:
        zeros = np.zeros(rows.design.matrix.shape[0])
        lower, upper = slope.ends(zeros)
        near, far = (_largest(abs(_rise(rows, slope, k * lower, k * upper))) / k for k in (1, 100))
        if (near > 2 * far).any() and not (
            slope.ranges is not None and (near > 0.01 * slope.ranges).any()
        ):
            return None, STEEP
    return slope, ""


def _rise(rows: Rows, slope: Slope, lower: Array, upper: Array) -> Any:
    with warnings.catch_warnings(action="ignore"):
        below, above = (rows.changed({slope.position: end})[0].matrix for end in (lower, upper))
    return above - below


def _largest(matrix: Any) -> Array:
    largest = matrix.max(axis=0)
    return np.ravel(largest.toarray() if sparse.issparse(largest) else largest)
