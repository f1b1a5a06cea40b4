"""Tell when two levels are one, spelt differently."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np

from mapreg._terms.terms import label

NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
IS_NUMBER = re.compile(NUMBER)
WHOLE_NUMBER = re.compile(r"\+?(-?)0*(\d+?)(\.0*)?")
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# Fractions below this are compared in float32, which they may have passed through. Above it,
# float32 would merge distinct levels.
SINGLE_RANGE = 1e4


def plain_spelling(level: Any) -> str:
    """The level without its type, case, outer spaces, leading zeros or time of midnight."""
    if isinstance(level, tuple):
        return "\n".join(map(plain_spelling, level))
    if level is None:  # text is stripped, so none can match a space
        return " "
    text = label(level).strip()
    if isinstance(level, int) or not text or text[0] not in "0123456789+-.":
        return text.casefold()
    if whole := WHOLE_NUMBER.fullmatch(text):
        return whole[1] + whole[2]
    if IS_NUMBER.fullmatch(text):
        number = float(text)
        return label(float(np.float32(number)) if abs(number) < SINGLE_RANGE else number)
    if ISO_DATE.match(date := text.replace("/", "-")):
        with suppress(ValueError):
            return datetime.fromisoformat(date).replace(tzinfo=None).isoformat()
    return text.lstrip("0").casefold()


def known_spellings(new: list[Any], known: list[Any]) -> dict[int, Any]:
    """For the place of each `new` level that is a `known` one respelt, that known one."""
    if all(type(level) is int for level in [*new, *known]):
        return {}
    by_spelling = {plain_spelling(level): level for level in known}
    spellings = enumerate(map(plain_spelling, new))
    return {place: by_spelling[plain] for place, plain in spellings if plain in by_spelling}
