"""Which columns each key of a dict of priors stands for."""

import re
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import numpy as np

from mapreg._typing import Array

EXACT, RANGE, PATTERN = range(3)  # in order of precedence


def assign_columns(
    keys: list[Any], names: Array | None, n_features: int
) -> tuple[list[tuple[Array, Array]], Array]:
    """For each key, the columns it matches and which of those it keeps; then the unmatched."""
    places = None if names is None else {name: place for place, name in enumerate(names)}
    found = [_match(key, places, n_features) for key in keys]
    owner = np.full(n_features, -1)
    for number in sorted(range(len(keys)), key=lambda number: found[number][0]):
        kind, columns = found[number]
        if kind == EXACT and owner[columns[0]] >= 0:
            rival = keys[owner[columns[0]]]
            raise ValueError(f"The priors for {rival!r} and {keys[number]!r} name the same column.")
        owner[columns[owner[columns] < 0]] = number
    matches = [
        (columns, np.flatnonzero(owner[columns] == number))
        for number, (_, columns) in enumerate(found)
    ]
    return matches, np.flatnonzero(owner < 0)


def _match(key: Any, places: dict[str, int] | None, n_features: int) -> tuple[int, Array]:
    if isinstance(key, str):
        return (PATTERN, np.arange(n_features)) if key == "*" else _match_name(key, places)
    if isinstance(key, bool) or not isinstance(key, Integral | range):
        raise ValueError(
            f"A key of prior must be a column name, a pattern with *, an index or a range; "
            f"got {key!r}."
        )
    span = key if isinstance(key, range) else range(int(key), int(key) + 1)
    if not span or not all(-n_features <= end < n_features for end in (span[0], span[-1])):
        raise ValueError(
            f"No column matches the prior for {key!r}, or for part of it: "
            f"X has columns 0 to {n_features - 1}."
        )
    columns = np.arange(span.start, span.stop, span.step)
    return RANGE if isinstance(key, range) else EXACT, columns % n_features


def _match_name(key: str, places: dict[str, int] | None) -> tuple[int, Array]:
    if places is None:
        raise ValueError(
            f"The prior names the column {key!r}, but X has no column names. Pass a data frame; "
            'in a Pipeline, call set_output(transform="pandas") so that names reach the last step.'
        )
    if key in places:
        return EXACT, np.array([places[key]])
    # Only * is special: real names are full of brackets and question marks.
    pattern = re.compile(".*".join(map(re.escape, key.split("*"))), re.DOTALL)
    columns = [place for name, place in places.items() if pattern.fullmatch(name)]
    if columns:
        return PATTERN, np.array(columns)
    stem = key.strip("*")
    # A ColumnTransformer puts its step's name in front, which would hide a near miss.
    bare = {name: name.rpartition("__")[2].lower() for name in places}
    close = get_close_matches(stem.lower(), set(bare.values()))
    near = [name for name in places if stem.lower() in name.lower()]
    near = (near or [name for match in close for name in places if bare[name] == match])[:3]
    near = near or get_close_matches(stem, places)
    hint = f"Did you mean {' or '.join(map(repr, near))}?"
    if not near:
        hint = f"The columns begin {', '.join(map(repr, list(places)[:5]))}."
    if key.lower() == "intercept":
        hint = (
            "The intercept's prior is always flat. To state one, add a column of ones to X and "
            "set fit_intercept=False."
        )
    raise ValueError(f"No column matches the prior for {key!r}. {hint}")
