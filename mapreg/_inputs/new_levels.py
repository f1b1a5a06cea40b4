"""`handle_unknown`: whether a level that training did not see is refused, warned of or let by."""

from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np

from mapreg._inputs.alerts import warn
from mapreg._inputs.parameters import HANDLE_UNKNOWN, option
from mapreg._inputs.spelling import known_spellings
from mapreg._terms.columns import Columns, listing
from mapreg._terms.terms import Unseen

SHOWN = 4  # pairs of spellings in a message


def vet_new_levels(
    unseen: list[Unseen],
    columns: Columns,
    handle_unknown: str,
    covered: Collection[int],
    groupings: Collection[int],
) -> None:
    """Raise or warn as the policy says.

    The prior of a `covered` column has a new level's mean. `groupings` have random effects.
    """
    option(handle_unknown, "handle_unknown", HANDLE_UNKNOWN)
    if handle_unknown == "ignore" or not unseen:
        return
    twins = [known_spellings(new.levels, _known(new, columns)) for new in unseen]
    respelt = [np.isin(new.places, list(found)) for new, found in zip(unseen, twins, strict=True)]
    mostly_respelt = np.any(respelt, axis=0).mean() > 0.5
    notices = []
    for new, found in zip(unseen, twins, strict=True):
        _require_comparable(new, columns, found)
        finding = _finding(new, columns, found)
        if found and mostly_respelt:
            raise ValueError(
                f"{finding} Spell the levels, and type the column, as in training. To take them "
                "for new levels, set handle_unknown='ignore'."
            )
        if handle_unknown == "error":
            raise ValueError(f"{finding} handle_unknown='error' refuses new levels.")
        if new.slope_on:
            raise ValueError(
                f"{finding} Only the known levels have random slopes. To give these rows none, set "
                "handle_unknown='ignore'."
            )
        if new.column not in covered:
            raise ValueError(
                f"{finding} Its prior says nothing of a new level. Give the whole column one such "
                "as Gaussian(scale='evidence'), or set handle_unknown='ignore' to use the mean of "
                "the known levels."
            )
        if new.column not in groupings:
            notices.append(
                f"{finding} A new level gets the mean of its prior. handle_unknown='ignore' "
                "accepts that without this warning, and 'error' refuses it."
            )
        elif found:
            notices.append(
                f"{finding} A new level is averaged over its prior. handle_unknown='ignore' gives "
                "it the prior's mean without this warning, and 'error' refuses it."
            )
    for notice in dict.fromkeys(notices):
        warn(notice)


def _finding(new: Unseen, columns: Columns, twins: dict[int, Any]) -> str:
    others = [level for place, level in enumerate(new.levels) if place not in twins]
    parts = [
        f"{_shown(new.levels[place])} where training had {_shown(known)}"
        for place, known in list(twins.items())[:SHOWN]
    ]
    if len(twins) > SHOWN:
        parts[-1] += f", and {len(twins) - SHOWN} more like these"
    named = [listing(level for level in others if level is not None)]
    if unknown := " and ".join(filter(None, named + [_shown(None)] * (None in others))):
        parts.append(f"{unknown}, which training did not see")
    return f"The {_subject(new, columns)} holds {'; '.join(parts)}."


def _known(new: Unseen, columns: Columns) -> list[Any]:
    return columns.crossed_levels[new.slope_on] if new.slope_on else columns.levels[new.column]


def _subject(new: Unseen, columns: Columns) -> str:
    names = (new.slope_on,) if new.slope_on else columns.definition(new.column).categories
    return f"{'column' if len(names) == 1 else 'interaction'} {':'.join(names)!r}"


def _shown(level: Any) -> str:
    if level is None:
        return "a missing value"
    if isinstance(level, str | Real | tuple):
        return repr(level)
    return f"the {type(level).__name__} {level}"


def _require_comparable(new: Unseen, columns: Columns, twins: dict[int, Any]) -> None:
    """Numbers are no new levels of a column of dates or bins, but a step that was left out."""
    known = [level for level in _known(new, columns) if level is not None]
    numbers = [level for level in new.levels if isinstance(level, Real)]
    if numbers and known and not (twins or any(isinstance(level, str | Real) for level in known)):
        raise ValueError(
            f"The {_subject(new, columns)} holds {numbers[0]!r}, but its levels in "
            f"training were like {_shown(known[0])}. Give it the same type."
        )
