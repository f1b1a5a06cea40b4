"""Cut a formula into names, numbers and symbols, and point at a place in it."""

import re
from typing import NamedTuple

MAX_LENGTH = 1_000_000
CONTEXT = 35  # characters shown on each side of a fault
TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    | (?P<name>(?:[^\W\d]|\.[\w.])[\w.]*)
    | (?P<quoted>`(?:\\[\\`]|[^`])*+`)
    | (?P<symbol>\*\*|\|\||[-+*/:^~|(),=.])
    | (?P<space>\s+)
    | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    kind: str  # "number", "name", "quoted", "end", or the symbol itself
    text: str  # without any backticks
    start: int
    stop: int


def tokens_of(formula: str) -> list[Token]:
    """Within backticks, a backslash escapes a backtick or a backslash."""
    if len(formula) > MAX_LENGTH:
        raise ValueError(
            f"A formula is limited to {MAX_LENGTH:,} characters, and this one has "
            f"{len(formula):,}. A dot stands for all the other columns."
        )
    tokens = []
    for match in TOKEN.finditer(formula):
        kind, text = str(match.lastgroup), match[0]
        if text == "`":
            raise fault(formula, match.start(), "This backtick is never closed.")
        if kind == "other":
            advice = "Put an odd name in backticks, and compute anything else as a column of X."
            raise fault(formula, match.start(), f"{text!r} has no meaning in a formula. {advice}")
        if kind == "quoted":
            text = re.sub(r"\\([\\`])", r"\1", text[1:-1])
        if kind != "space":
            tokens.append(Token(text if kind == "symbol" else kind, text, *match.span()))
    return [*tokens, Token("end", "", len(formula), len(formula))]


def fault(formula: str, place: int, message: str) -> ValueError:
    """An error that shows the text around a place, with a caret under it."""
    first = max(place - CONTEXT, 0)
    before = "..." * (first > 0) + formula[first:place]
    after = formula[place : place + CONTEXT] + "..." * (place + CONTEXT < len(formula))
    shown = "".join(letter if letter.isprintable() else " " for letter in before + after)
    return ValueError(f"{message}\n    {shown}\n    {' ' * len(before)}^")
