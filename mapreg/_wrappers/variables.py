"""What a column of X is to a model: a number with a slope, some levels, or neither."""

from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mapreg._inputs.categories import levels_in, text_columns
from mapreg._inputs.frames import boolean_columns, columns_at, is_frame
from mapreg._inputs.model_frame import absent
from mapreg._reports.averages import Slope
from mapreg._terms.columns import listing
from mapreg._typing import Array
from mapreg._wrappers import probes
from mapreg._wrappers.changed_rows import Source, numbers_at

STEP = 1e-4  # of a central difference, in the column's standard deviations
FEW = 50  # distinct numbers or dates, up to which a column can be taken for levels


class Variable(NamedTuple):
    position: int
    name: str
    places: Array  # of the coefficients whose columns it changes
    levels: list[Any] | None = None  # of a category or a 0/1 column
    slope: Slope | None = None  # of a number on which the model depends smoothly
    is_category: bool = False
    obstacle: str = ""  # why it has no effect to give


def listed(given: Any) -> list[Any]:
    """Several things, or one."""
    return list(given) if np.iterable(given) and not isinstance(given, str) else [given]


def position_of(source: Source, column: Any) -> int:
    count = len(source.names)
    is_whole = isinstance(column, Integral) and not isinstance(column, bool)
    if is_whole and -count <= column < count:
        return int(column) % count
    if not isinstance(column, str):
        raise ValueError(f"A column is a name, or a position under {count}; got {column!r}.")
    if column not in source.names:
        raise ValueError(absent(column, source.names, source.named))
    return source.names.index(column)


def variable_at(source: Source, position: int) -> Variable:
    found = Variable(position, source.names[position], np.arange(0))
    if source.by_terms:
        levels = _fitted_levels(source, position)
        found = found._replace(
            places=source.columns.coefficients(source.terms_reading((position,))[0])
        )
    else:
        levels = probes.encoded_levels(source, position)
        if levels is None and not _holds_numbers(source, position):
            levels = levels_in(source.factor(position))
        found = found._replace(places=probes.changed_places(source, position, levels))
    if not len(found.places):
        return found
    if levels is None:
        return _number(source, found)
    obstacle = "has only one level" * (len(levels) < 2)
    if len(levels) > FEW and hasattr(levels[0], "strftime") and not source.by_terms:
        obstacle = "holds dates, which have no slope. Give the Pipeline a number of days"
    return found._replace(levels=levels, is_category=True, obstacle=obstacle)


def _number(source: Source, found: Variable) -> Variable:
    position = found.position
    x = numbers_at(source.sample, position)
    is_plain = source.by_terms and all(len(term.steps) < 2 for term in _terms(source, position))
    if not is_plain or np.isin(x[~np.isnan(x)], [0, 1]).all() or not np.ptp(x):
        x = numbers_at(source.X, position)
    x = x[~np.isnan(x)]
    if is_frame(source.X) and boolean_columns(columns_at(source.X, [position])):
        return found._replace(levels=[False, True])
    if np.isin(x, [0, 1]).all() and _was_indicator(source, position, x):
        return found._replace(levels=[0, 1])
    spread = (x.std() or abs(x[0]) or 1.0) if len(x) else 1.0
    slope = Slope(position, STEP * float(spread), -1.0 if x.max(initial=0) == 0 > x.sum() else 1.0)
    if is_plain:
        return found._replace(slope=slope)
    checked, obstacle = probes.checked_slope(source, slope, found.places, bool((x == 0).any()))
    if obstacle == probes.DISCRETE and len(source.factor(position).values) <= FEW:
        return found._replace(levels=levels_in(source.factor(position)), is_category=True)
    return found._replace(slope=checked, obstacle=obstacle)


def _was_indicator(source: Source, position: int, x: Array) -> bool:
    """Whether training had only 0 and 1 too. If its moments do not tell, X must have both."""
    moments = source.model._posterior()._states[0].column_moments
    if source.by_terms and moments:
        terms = zip(source.terms_reading((position,))[0], _terms(source, position), strict=True)
        for j in (j for j, t in terms if len(t.steps) == 1 and not (t.categories or t.size)):
            offset, factor = source.scaling[:, position] if source.transformers else (0, 1)
            place = source.columns.coefficients([j])[0]
            mean = (moments.mean[place] - offset) / factor
            return bool(np.isclose(moments.variance[place] / factor**2, mean * (1 - mean), 1e-5))
    return bool(len(x) and np.ptp(x))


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


def _terms(source: Source, position: int) -> list[Any]:
    return [source.formula.terms[j] for j in source.terms_reading((position,))[0]]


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
