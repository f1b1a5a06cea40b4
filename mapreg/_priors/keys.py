"""Which columns each key of a dict of priors stands for."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from mapreg._priors.base import Prior
from mapreg._terms.columns import Columns
from mapreg._typing import Array

LEVEL, COLUMN, RANGE, PATTERN = range(4)  # in order of precedence
OWN_PRIOR = "offset", "smooth", "random"  # terms that only their own key covers
Level = tuple[int, Any]  # a column's position, and one of its levels
Places = dict[str, list[int]]  # by name


class Match(NamedTuple):
    kind: int
    places: Array  # of the coefficients that a key matches
    kept: Array  # which of them no stronger key took

    def covers(self, levels: Array) -> bool:
        """Whether it matches all of a category's levels, and not as one level's name."""
        return self.kind != LEVEL and bool(np.isin(levels, self.places).all())


def assign_columns(keys: list[Any], columns: Columns) -> tuple[list[Match], Array]:
    """The coefficients of each key; then those that none matches."""
    by_name = _places(() if columns.names is None else columns.names)
    for j, term in enumerate(columns.formula.terms if columns.formula else ()):
        for alias in set(term.aliases) - {term.name}:
            by_name.setdefault(alias, []).append(j)
    plain = np.flatnonzero(~np.isin(columns.inputs, columns.with_role(*OWN_PRIOR)))
    found = [_match(key, columns, by_name, plain) for key in keys]
    owner = np.full(columns.width, -1)
    for number in sorted(range(len(keys)), key=lambda number: found[number][0]):
        kind, places = found[number]
        rivals = np.unique(owner[places]) if kind == COLUMN else ()
        for rival in (other for other in rivals if other >= 0 and found[other][0] == COLUMN):
            raise ValueError(
                f"The priors for {keys[rival]!r} and {keys[number]!r} name the same column."
            )
        owner[places[owner[places] < 0]] = number
    matches = [
        Match(kind, places, np.flatnonzero(owner[places] == number))
        for number, (kind, places) in enumerate(found)
    ]
    return matches, np.flatnonzero(owner < 0)


def named_and_walked_levels(prior: Any, columns: Columns) -> tuple[set[Level], set[Level]]:
    """The levels that a key names, and those that a random walk covers."""
    stated = prior if isinstance(prior, Mapping) else {"*": prior}
    named: set[Level] = set()
    walked: set[Level] = set()
    for each, match in zip(stated.values(), assign_columns(list(stated), columns)[0], strict=True):
        if match.kind == LEVEL or (isinstance(each, Prior) and each._orders_levels):
            places = match.places[match.kept]
            inputs = columns.inputs[places]
            pairs = zip(inputs.tolist(), places - columns.inputs.searchsorted(inputs), strict=True)
            found = named if match.kind == LEVEL else walked
            found.update((j, columns.levels[j][k]) for j, k in pairs if j in columns.levels)
    return named, walked


def _places(names: Any) -> Places:
    places: Places = {}
    for place, name in enumerate(names):
        places.setdefault(name, []).append(place)
    return places


def _match(key: Any, columns: Columns, by_name: Places, plain: Array) -> tuple[int, Array]:
    """A pattern matches only among the `plain` coefficients."""
    if isinstance(key, str):
        return (PATTERN, plain) if key == "*" else _match_name(key, columns, by_name, plain)
    if columns.formula:
        raise ValueError(
            f"Under a formula, a key of prior is a term's label or a pattern with *; got {key!r}."
        )
    if isinstance(key, bool) or not isinstance(key, Integral | range):
        raise ValueError(
            f"A key of prior must be a column name, a pattern with *, an index or a range; "
            f"got {key!r}."
        )
    span = key if isinstance(key, range) else range(int(key), int(key) + 1)
    count = columns.count
    if not span or not all(-count <= end < count for end in (span[0], span[-1])):
        raise ValueError(
            f"No column matches the prior for {key!r}, or for part of it: "
            f"X has columns 0 to {count - 1}."
        )
    places = columns.coefficients(np.arange(span.start, span.stop, span.step) % count)
    return RANGE if isinstance(key, range) else COLUMN, places


def _match_name(key: str, columns: Columns, by_name: Places, plain: Array) -> tuple[int, Array]:
    if key in by_name:
        return COLUMN, columns.coefficients(by_name[key])
    by_level = columns.coef_names.tolist() if columns.encodes else []
    if key in by_level:
        if (place := by_level.index(key)) not in plain:
            raise ValueError(
                f"{key!r} cannot have a prior apart from the rest of its term. Give one to "
                f"{columns.name(columns.inputs[place])!r}."
            )
        return LEVEL, np.array([place])
    if not (by_name or columns.formula):
        raise ValueError(
            f"The prior names the column {key!r}, but X has no column names. Pass a data frame; "
            'in a Pipeline, call set_output(transform="pandas") so that names reach the last step.'
        )
    if columns.formula and (same := [name for name in by_name if _alike(name, key)]):
        return COLUMN, columns.coefficients(by_name[same[0]])
    # Only * is special: real names are full of brackets and question marks.
    pattern = re.compile(".*".join(map(re.escape, key.split("*"))), re.DOTALL)
    matched = np.isin(
        columns.inputs, [j for n in filter(pattern.fullmatch, by_name) for j in by_name[n]]
    )
    matched[[place for place, name in enumerate(by_level) if pattern.fullmatch(name)]] = True
    if matched[plain].any():
        return PATTERN, plain[matched[plain]]
    hint = _hint(key, [*dict.fromkeys([*by_name, *by_level])])
    raise ValueError(
        f"No {'term' if columns.formula else 'column'} matches the prior for {key!r}. {hint}"
    )


def _alike(label: str, key: str) -> bool:
    """Whether they differ only in spaces, in C(), and in the order of an interaction."""
    one, other = (
        sorted(re.sub(r"\bC\((.*?)\)", r"\1", text).replace(" ", "").split(":"))
        for text in (label, key)
    )
    return one == other


def _hint(key: str, names: list[str]) -> str:
    stem = key.strip("*")
    # A ColumnTransformer puts its step's name in front, which would hide a near miss.
    bare = {name: name.rpartition("__")[2].lower() for name in names}
    close = get_close_matches(stem.lower(), set(bare.values()))
    near = [name for name in names if stem.lower() in name.lower()]
    near = (near or [name for match in close for name in names if bare[name] == match])[:3]
    near = near or get_close_matches(stem, names)
    hint = f"Did you mean {' or '.join(map(repr, near))}?"
    if not near:
        hint = f"The columns begin {', '.join(map(repr, names[:5]))}."
    if key.lower() == "intercept":
        hint = (
            "The intercept's prior is always flat. To state one, add a column of ones to X and "
            "set fit_intercept=False."
        )
    if key.endswith("]") and key.partition("[")[0] in names:
        hint += " A level that these rows lack can be named if the column's dtype declares it."
    return hint
