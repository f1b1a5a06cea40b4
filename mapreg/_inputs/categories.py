"""Which columns of X are categories, and what their levels are."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from mapreg._inputs.alerts import warn
from mapreg._inputs.factors import Factor, factor_of
from mapreg._inputs.frames import Frame, column_kinds
from mapreg._inputs.spelling import NUMBER, plain_spelling
from mapreg._priors.keys import named_and_walked_levels
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._terms.columns import Columns, listing
from mapreg._terms.terms import MISSING
from mapreg._typing import Array

DRESSED_NUMBER = re.compile(rf"\s*[$€£]?\s*({NUMBER}|[-+]?\d+([,.]\d+)+)\s*%?\s*")
IDENTIFIER = 0.9  # text with more levels per row than this is probably an identifier
FEW_ROWS = 20  # fewer rows than this may all differ by chance


def listed_columns(choice: Any, columns: Columns, labels: list[Any]) -> set[int]:
    """The positions that `categorical_features` names."""
    if isinstance(choice, str) and choice == "auto":
        return set()
    if isinstance(choice, str) or not np.iterable(choice):
        raise ValueError(
            f"categorical_features must be 'auto', or a list of names or positions; got {choice!r}."
        )
    entries = list(choice)
    found = set()
    if len(entries) == columns.count and all(
        isinstance(entry, bool | np.bool_) for entry in entries
    ):
        return set(np.flatnonzero(entries).tolist())
    for entry in entries:
        if isinstance(entry, str) and entry in labels:
            found.add(labels.index(entry))
        elif (
            isinstance(entry, Integral)
            and not isinstance(entry, bool)
            and -columns.count <= int(entry) < columns.count
        ):
            found.add(int(entry) % columns.count)
        else:
            known = (
                f"the columns {listing(labels)}"
                if labels
                else f"{columns.count} columns, without names"
            )
            raise ValueError(f"categorical_features holds {entry!r}, but X has {known}.")
    return found


def text_columns(frame: Frame) -> dict[int, bool]:
    """The columns that do not hold numbers, and whether their dtype says that they have levels."""
    kinds = enumerate(column_kinds(frame))
    return {j: kind == "category" for j, kind in kinds if kind in ("text", "digits", "category")}


def require_words(factor: Factor, name: str) -> None:
    """Refuse text that is mostly numbers, which may as well be a measurement as a code."""
    texts = [str(value) for value in factor.values if value is not None]
    counts = factor.counts[: len(texts)]
    if 2 * (counts @ [bool(DRESSED_NUMBER.fullmatch(text)) for text in texts]) > counts.sum():
        odd = [text for text in texts if not re.fullmatch(NUMBER, text.strip())]
        raise ValueError(
            f"X has text that is mostly numbers in the column {name!r}"
            + (f", but for {listing(odd)}" if odd else "")
            + ". Convert it to numbers or, if they are codes, list it in categorical_features."
        )


def require_no_text(X: Array, numeric: Iterable[int]) -> None:
    """An array's text is a category only if it is listed as one, and is never read as numbers."""
    if X.ndim != 2 or X.dtype.kind not in "OSUT":
        return
    for j in numeric:
        if any(isinstance(value, str | bytes) for value in X[:, j].tolist()):
            require_words(factor_of(X, j), f"x{j}")
            raise ValueError(f"X has strings in the column {j}. List it in categorical_features.")


def warn_of_identifiers(factors: dict[int, Factor], columns: Columns, prior: Any) -> None:
    """A grouping column is meant to be an identifier, and has checks of its own."""
    for column, factor in factors.items():
        n_rows = len(factor.codes)
        n_levels = np.count_nonzero(factor.counts)
        is_text = isinstance(factor.values[0], str)
        if n_rows < FEW_ROWS or n_levels <= IDENTIFIER * n_rows or not is_text:
            continue
        blocks = PriorBlocks.of(prior, columns).items if isinstance(prior, Mapping) else []
        if all(block.grouping != column for block in blocks):
            warn(
                f"The column {columns.name(column)!r} has {n_levels:,} different texts in "
                f"{n_rows:,} rows, and each gets a coefficient. If it is an identifier, drop it."
            )


def with_levels(columns: Columns, factors: dict[int, Factor], prior: Any) -> Columns:
    """Add the levels that are seen, and the declared ones that the prior has a use for."""
    possible = {j: _possible_levels(columns.levels.get(j, []), factors[j]) for j in factors}
    named, walked = named_and_walked_levels(
        prior, replace(columns, levels=columns.levels | possible)
    )
    levels = dict(columns.levels)
    for j, factor in sorted(factors.items()):
        known = columns.levels.get(j, [])
        name = columns.definition(j).group or columns.name(j)
        new = [value for value, count in zip(factor.values, factor.counts, strict=True) if count]
        new += [level for level in possible[j] if (j, level) in named] if named else []
        if factor.ordered:
            new += [level for level in factor.values if level is not None and (j, level) in walked]
        levels[j] = _merged(known, factor, new)
        _require_place_for_missing(levels[j], name, (j, None) in walked)
        is_walked = walked and any((j, level) in walked for level in levels[j])
        if is_walked and not (factor.declares or known or _sorts_well(levels[j])):
            warn(
                f"RandomWalk takes the text of {name!r} in alphabetical order: "
                f"{listing(levels[j])}. Give the column an ordered dtype."
            )
    found = replace(columns, levels=dict(sorted(levels.items())))
    if twins := [name for name, count in Counter(found.coef_names.tolist()).items() if count > 1]:
        raise ValueError(
            f"Two coefficients would share the name {listing(twins)}. A category may hold the same "
            "code as a number and as text: give it one type. Or rename the other column."
        )
    for name, j in {found.definition(j).group: j for j in factors}.items():
        if len(levels[j]) > len(known := columns.levels.get(j, [])):
            _warn_of_near_twins(levels[j], set(known), name)
    return found


def levels_in(factor: Factor) -> list[Any]:
    """The values that a column has, in the order that its levels would."""
    seen = [value for value, count in zip(factor.values, factor.counts, strict=True) if count]
    return _merged([], factor, seen)


def _possible_levels(known: list[Any], factor: Factor) -> list[Any]:
    """Those that a key may name. No dtype declares a missing value, so every column may have it."""
    levels = dict.fromkeys([*known, *factor.values])
    return list(levels if MISSING in levels else levels | {None: None})


def _require_place_for_missing(levels: list[Any], name: str, walked: bool) -> None:
    if not levels or levels[-1] is not None:
        return
    if MISSING in levels:
        raise ValueError(
            f"The column {name!r} has both missing values and the text {MISSING!r}, which would "
            "share a coefficient's name. Fill the missing values in, or rename that level."
        )
    if walked:
        raise ValueError(
            f"The column {name!r} has missing values, which have no place in a RandomWalk's order. "
            f"Give them a prior of their own, as in {{{name!r}: RandomWalk(), "
            f"{f'{name}[{MISSING}]'!r}: Gaussian()}}, or drop those rows."
        )


def _sorts_well(levels: list[Any]) -> bool:
    """Whether they are not text, or are text that differs in one letter, or in like numbers."""
    shapes = {re.sub(r"\d|^.$", "0", level) for level in levels if isinstance(level, str)}
    return len(shapes) < 2 or len(levels) < 3


def _merged(known: list[Any], factor: Factor, new: list[Any]) -> list[Any]:
    """In the dtype's order if that has them all, or else sorted if the known ones were.

    A missing value comes last in any case.
    """
    levels = list(dict.fromkeys([*known, *new]))
    if len(levels) == len(known):
        return known
    missing = [level for level in levels if level is None]
    known, levels = ([level for level in each if level is not None] for each in (known, levels))
    places = {level: place for place, level in enumerate(factor.values)} if factor.declares else {}
    if all(level in places for level in levels):
        levels.sort(key=places.__getitem__)
    elif known == sorted(known, key=_rank):
        levels.sort(key=_rank)
    return levels + missing


def _rank(level: Any) -> tuple[bool, Any]:
    return (False, level) if isinstance(level, Real) else (True, str(level))


def _warn_of_near_twins(levels: list[Any], known: set[Any], name: str) -> None:
    if all(isinstance(level, int | float | None) for level in levels):
        return
    alike = defaultdict(list)
    for level in levels:
        alike[plain_spelling(level)].append(level)
    groups = (group for group in alike.values() if len(group) > 1 and set(group) - known)
    if twins := [level for group in groups for level in group]:
        warn(
            f"The column {name!r} has levels that differ only by case, outer spaces, leading zeros "
            f"or type: {listing(twins)}. They are kept apart; to join them, clean the column."
        )
