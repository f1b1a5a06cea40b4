"""Which columns of X are categories, and what their levels are."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse

from mapreg._caching import cached_property
from mapreg._inputs.alerts import warn
from mapreg._inputs.frames import column_kinds, is_dask, is_frame
from mapreg._priors.columns import Columns, label, listing
from mapreg._priors.keys import declared_levels_wanted
from mapreg._typing import Array

NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
DRESSED_NUMBER = re.compile(rf"\s*[$€£]?\s*({NUMBER}|[-+]?\d+([,.]\d+)+)\s*%?\s*")
IDENTIFIER = 0.9  # levels for each row
FEW_ROWS = 20  # which may all differ by chance


@dataclass(frozen=True)
class Factor:
    """A column as codes into some `values`, which are in order if its dtype `declares` them."""

    codes: Array
    values: list[Any]
    declares: bool = False
    ordered: bool = False
    weights: Array | None = None  # rows without any bring no level

    @cached_property
    def counts(self) -> Array:
        return np.bincount(self.codes, self.weights, len(self.values))


def factor_of(X: Any, column: int, name: str) -> Factor:
    """A missing value is an error."""
    if is_dask(X):
        own: Any = (
            X.iloc[:, [column]].drop_duplicates()
            if is_frame(X)
            else np.unique(X[:, column])[:, None]
        )
        return factor_of(own.compute(), 0, name)
    if hasattr(X, "iloc"):
        factor = _pandas_factor(X.iloc[:, column])
    elif is_frame(X):
        factor = _polars_factor(X.to_series(column))
    else:
        factor = _array_factor(
            X[:, [column]].toarray()[:, 0] if sparse.issparse(X) else X[:, column]
        )
    if factor.codes.min(initial=0) < 0:
        raise ValueError(
            f"Input X has a missing value (NaN) in the category column {name!r}, first in row "
            f"{factor.codes.argmin()}. Drop those rows, or give them a level such as 'missing'."
        )
    return factor


def cluster_codes(groups: Any, n_rows: int) -> Array:
    """A whole number for each row's cluster."""
    table = groups.to_frame() if hasattr(groups, "to_frame") else groups
    table = (
        table
        if is_frame(table)
        else np.asarray(groups, dtype=None if hasattr(groups, "shape") else object)
    )
    table = table[:, None] if len(table.shape) == 1 else table
    if tuple(table.shape) != (n_rows, 1):
        raise ValueError(
            f"groups must have one label for each of the {n_rows} rows; its shape is "
            f"{np.shape(groups)}."
        )
    try:
        codes = factor_of(table, 0, "groups").codes
    except ValueError as error:
        raise ValueError("groups has a missing value, or labels of mixed types.") from error
    return np.asarray(np.unique(codes, return_inverse=True)[1])


def _pandas_factor(series: Any) -> Factor:
    if hasattr(series, "cat"):
        own = series.cat
        return Factor(own.codes.to_numpy(), own.categories.tolist(), True, bool(own.ordered))
    codes, values = series.factorize()
    return Factor(codes, values.tolist())


def _polars_factor(series: Any) -> Factor:
    if str(series.dtype).startswith("Enum"):
        codes = series.to_physical().cast(int).fill_null(-1).to_numpy()
        return Factor(codes, series.dtype.categories.to_list(), True, True)
    series = series.cast(str) if str(series.dtype).startswith("Categorical") else series
    series = series.fill_nan(None) if series.dtype.is_float() else series
    codes = series.rank("dense").cast(int).fill_null(0).to_numpy() - 1
    return Factor(codes, series.drop_nulls().unique().sort().to_list())


def _array_factor(column: Array) -> Factor:
    if column.dtype == object:
        numbers: dict[Any, int] = {}
        codes = np.array([numbers.setdefault(value, len(numbers)) for value in column.tolist()])
        values = [own.item() if isinstance(own, np.generic) else own for own in numbers]
    else:
        distinct, codes = np.unique(np.asarray(column), return_inverse=True)
        values = distinct.tolist()
    missing = np.array(
        [not isinstance(own, str) and str(own) in ("None", "nan", "<NA>", "NaT") for own in values],
        bool,
    )
    return Factor(np.where(missing[codes] | np.ma.getmaskarray(column), -1, codes), values)


def listed_columns(choice: Any, columns: Columns, labels: list[Any]) -> set[int]:
    """The positions that `categorical_features` names."""
    if isinstance(choice, str) and choice == "auto":
        return set()
    if isinstance(choice, str) or not np.iterable(choice):
        raise ValueError(
            f"categorical_features must be 'auto', or a list of names or positions; got {choice!r}."
        )
    entries, found = list(choice), set()
    if len(entries) == columns.count and all(isinstance(own, bool | np.bool_) for own in entries):
        return set(np.flatnonzero(entries).tolist())
    for own in entries:
        if isinstance(own, str) and own in labels:
            found.add(labels.index(own))
        elif (
            isinstance(own, Integral)
            and not isinstance(own, bool)
            and -columns.count <= int(own) < columns.count
        ):
            found.add(int(own) % columns.count)
        else:
            known = (
                f"the columns {listing(labels)}"
                if labels
                else f"{columns.count} columns, without names"
            )
            raise ValueError(f"categorical_features holds {own!r}, but X has {known}.")
    return found


def text_columns(X: Any) -> dict[int, bool]:
    """The columns that cannot be read as numbers, and whether their dtype says they have levels."""
    kinds = column_kinds(X) if is_frame(X) else []
    return {j: kind == "category" for j, kind in enumerate(kinds) if kind in ("text", "category")}


def require_words(factor: Factor, name: str) -> None:
    """Refuse text that is mostly numbers, which may as well be a measurement as a code."""
    texts, counts = list(map(str, factor.values)), factor.counts
    if 2 * (counts @ [bool(DRESSED_NUMBER.fullmatch(own)) for own in texts]) > counts.sum():
        odd = [own for own in texts if not re.fullmatch(NUMBER, own.strip())]
        raise ValueError(
            f"X has text that is mostly numbers in the column {name!r}"
            + (f", but for {listing(odd)}" if odd else "")
            + ". Convert it to numbers or, if they are codes, list it in categorical_features."
        )


def warn_of_identifiers(factor: Factor, name: str) -> None:
    n_rows, n_levels = len(factor.codes), np.count_nonzero(factor.counts)
    if n_rows >= FEW_ROWS and n_levels > IDENTIFIER * n_rows and isinstance(factor.values[0], str):
        warn(
            f"The column {name!r} has {n_levels:,} different texts in {n_rows:,} rows, and each "
            "gets a coefficient. If it is an identifier, drop it."
        )


def with_levels(columns: Columns, factors: dict[int, Factor], prior: Any) -> Columns:
    """Add the levels that are seen, and the declared ones that the prior has a use for."""
    every = {
        j: [*dict.fromkeys([*columns.levels.get(j, []), *own.values])] for j, own in factors.items()
    }
    ordered = {j for j, own in factors.items() if own.ordered}
    wanted, levels = (
        declared_levels_wanted(prior, Columns(columns.count, columns.names, every), ordered),
        {},
    )
    for j, factor in sorted(factors.items()):
        known, pairs = columns.levels.get(j, []), zip(factor.values, factor.counts, strict=True)
        levels[j] = _merged(
            known, factor, [own for own, count in pairs if count or (j, own) in wanted]
        )
        if len(levels[j]) > len(known):
            _warn_of_near_twins(levels[j], set(known), columns.name(j))
    found = Columns(columns.count, columns.names, levels)
    if doubtful := {
        j
        for j in levels
        if not (factors[j].declares or j in columns.levels or _sorts_well(levels[j]))
    }:
        _warn_of_walks(prior, Columns(columns.count, columns.names, every), doubtful)
    if twins := [name for name, count in Counter(found.coef_names.tolist()).items() if count > 1]:
        raise ValueError(
            f"Two coefficients would share the name {listing(twins)}. A category may hold the same "
            "code as a number and as text: give it one type. Or rename the other column."
        )
    return found


def _sorts_well(levels: list[Any]) -> bool:
    """Whether they are not text, or are text that differs in one letter, or in like numbers."""
    shapes = {re.sub(r"\d|^.$", "0", own) for own in levels if isinstance(own, str)}
    return len(shapes) < 2 or len(levels) < 3


def _warn_of_walks(prior: Any, columns: Columns, doubtful: set[int]) -> None:
    walked = declared_levels_wanted(prior, columns, doubtful) - declared_levels_wanted(
        prior, columns, set()
    )
    for j in sorted({j for j, _ in walked}):
        warn(
            f"RandomWalk takes the text of {columns.name(j)!r} in alphabetical order: "
            f"{listing(sorted(columns.levels[j], key=_rank))}. Give the column an ordered dtype."
        )


def _merged(known: list[Any], factor: Factor, new: list[Any]) -> list[Any]:
    """In the dtype's order if that has them all, or else sorted if the known ones were."""
    levels = list(dict.fromkeys([*known, *new]))
    places = {own: place for place, own in enumerate(factor.values)} if factor.declares else {}
    if len(levels) == len(known):
        return known
    if all(own in places for own in levels):
        return sorted(levels, key=places.__getitem__)
    return sorted(levels, key=_rank) if known == sorted(known, key=_rank) else levels


def _rank(level: Any) -> tuple[bool, Any]:
    return (False, level) if isinstance(level, Real) else (True, str(level))


def _warn_of_near_twins(levels: list[Any], known: set[Any], name: str) -> None:
    alike = defaultdict(list)
    for level in levels:
        if isinstance(level, str):
            alike[level.strip().casefold()].append(level)
    if twins := [
        own for each in alike.values() if len(each) > 1 and set(each) - known for own in each
    ]:
        warn(
            f"The column {name!r} has levels that differ only by case or by outer spaces: "
            f"{listing(twins)}. They are kept apart; to join them, clean the text."
        )


def require_same_type(unseen: list[Any], levels: list[Any], name: str) -> None:
    """A level must not pass for a new one because it is now text, or has other digits."""
    twins = {_likeness(own): own for own in levels}
    plain = any(isinstance(own, str | Real) for own in levels)
    for own in unseen:
        if _likeness(own) in twins or (isinstance(own, Real) and not plain):
            raise ValueError(
                f"The column {name!r} holds {own!r}, but its level in training was "
                f"{twins.get(_likeness(own), levels[0])!r}. Give it the same type."
            )


def _likeness(level: Any) -> str:
    fraction = isinstance(level, float) and abs(level) < 1e4 and not level.is_integer()
    return str(np.float32(level)) if fraction else label(level)
