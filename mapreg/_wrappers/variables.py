"""What a column of X is to a model: a number with a slope, some levels, or neither."""

import warnings
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mapreg._inputs.categories import levels_in, text_columns
from mapreg._inputs.frames import columns_at, is_frame
from mapreg._inputs.model_frame import absent
from mapreg._reports.averages import Slope
from mapreg._terms.columns import listing
from mapreg._typing import Array
from mapreg._wrappers.changed_rows import Level, Source, numbers_at

STEP = 1e-4  # of a central difference, in the column's standard deviations
SAMPLE = 2000  # rows from which a column's spread is taken, and a Pipeline is probed
FEW = 50  # distinct numbers, up to which a column can be taken for levels
JUMP = 0.01  # of a design's column over a step, as a share of its range


class Variable(NamedTuple):
    position: int
    name: str
    levels: list[Any] | None  # of a category or a 0/1 column
    slope: Slope | None  # of a number on which the model depends smoothly
    places: Array  # of the coefficients whose columns it changes
    is_category: bool = False


def listed(given: Any) -> list[Any]:
    """Several things, or one."""
    return list(given) if np.iterable(given) and not isinstance(given, str) else [given]


def position_of(source: Source, column: Any) -> int:
    count = len(source.names)
    if (
        isinstance(column, Integral)
        and not isinstance(column, bool)
        and -count <= int(column) < count
    ):
        return int(column) % count
    if not isinstance(column, str):
        raise ValueError(f"A column is a name, or a position under {count}; got {column!r}.")
    if column not in source.names:
        raise ValueError(absent(column, source.names, source.named))
    return source.names.index(column)


def variable_at(source: Source, position: int) -> Variable:
    name = source.names[position]
    if source.by_terms:
        chosen, columns = source.terms_reading((position,))
        places = source.columns.coefficients(chosen)
        if (levels := _fitted_levels(source, position)) is not None:
            return Variable(position, name, levels, None, places, True)
        if not columns.count:
            return Variable(position, name, None, None, places)
    elif not _holds_numbers(source, position):
        return _category(source, position)
    sample = numbers_at(source.taken(_sample(source)), position)
    if np.isin(sample[~np.isnan(sample)], [0, 1]).all() or not np.nanstd(sample):
        sample = numbers_at(source.X, position)
    sample = sample[~np.isnan(sample)]
    spread = (sample.std() or abs(sample[0]) or 1.0) if len(sample) else 1.0
    slope = Slope(position, STEP * float(spread))
    if not source.by_terms:
        places = _probed_places(source, position)
    if np.isin(sample, [0, 1]).all():
        return Variable(position, name, [0, 1], None, places)
    if source.by_terms or not len(places) or _is_smooth(source, slope):
        return Variable(position, name, None, slope, places)
    is_few = len(source.factor(position).values) <= FEW
    return _category(source, position) if is_few else Variable(position, name, None, None, places)


def own_levels(source: Source, position: int, cure: str) -> list[Any]:
    """The values that X has in a column, in order. They must be few if they are fractions."""
    levels = levels_in(source.factor(position))
    if len(levels) > FEW and any(isinstance(level, float) and level % 1 for level in levels):
        raise ValueError(
            f"The column {source.names[position]!r} has {len(levels):,} different numbers. {cure}"
        )
    return levels


def checked_values(variable: Variable, given: Any) -> list[Any]:
    """The values that a user would set a column to."""
    values = [value.item() if isinstance(value, np.generic) else value for value in listed(given)]
    if variable.is_category and variable.levels is not None:
        if unknown := [value for value in values if value not in variable.levels]:
            raise ValueError(
                f"The column {variable.name!r} has no level {listing(unknown)}. Its levels are "
                f"{listing(variable.levels)}."
            )
    elif not all(isinstance(value, Real) and np.isfinite(float(value)) for value in values):
        raise ValueError(f"The values for {variable.name!r} must be finite numbers; got {values}.")
    if not values:
        raise ValueError(f"at gives the column {variable.name!r} no values.")
    return values


def _fitted_levels(source: Source, position: int) -> list[Any] | None:
    name = source.inputs[position]
    _, columns = source.terms_reading((position,))
    alone = (j for j in columns.levels if columns.definition(j).categories == (name,))
    return next((columns.levels[j] for j in alone), source.formula.levels.get(name))


def _holds_numbers(source: Source, position: int) -> bool:
    if is_frame(source.X):
        column = columns_at(source.X, [position])
        return not (text_columns(column) or column.schema.dtypes()[0].is_temporal())
    is_text = not sparse.issparse(source.X) and source.X.dtype.kind in "OSUT"
    return not (is_text and any(isinstance(value, str) for value in source.factor(position).values))


def _category(source: Source, position: int) -> Variable:
    levels = levels_in(source.factor(position))
    return Variable(
        position, source.names[position], levels, None, _probed_places(source, position), True
    )


def _sample(source: Source) -> Array:
    return np.unique(np.linspace(0, source.n_rows - 1, SAMPLE).astype(int))


def _probed_places(source: Source, position: int) -> Array:
    """The design's columns that change when rows swap their values of this input."""
    factor = source.factor(position)
    present = np.flatnonzero(factor.counts)
    rows = source.rows(_sample(source))
    changed = np.zeros(source.columns.width, dtype=bool)
    values = [Level(factor.values[code]) for code in present[[0, len(present) // 2, -1]]]
    for value in values if len(present) > 1 else []:
        after, before = rows.changed({position: value})
        changed |= np.ravel(abs(after.matrix - before).sum(axis=0)) > 0
    return np.flatnonzero(changed | (len(present) == 1))


def _is_smooth(source: Source, slope: Slope) -> bool:
    """Whether small steps change the design, without a jump. An encoder may refuse them."""
    rows = source.rows(_sample(source))
    try:
        with warnings.catch_warnings(action="ignore"):
            ends = slope.ends(rows.numbers(slope.position))
            low, high = (rows.changed({slope.position: end})[0].matrix for end in ends)
    except ValueError:
        return False
    middle = rows.design.matrix
    bends, reach = (_largest(abs(each)) for each in (low + high - 2 * middle, middle))
    return bool(abs(high - low).max() > 0 and (bends <= JUMP * reach + 1e-3 * (reach == 0)).all())


def _largest(matrix: Any) -> Array:
    largest = matrix.max(axis=0)
    return np.ravel(largest.toarray() if sparse.issparse(largest) else largest)
