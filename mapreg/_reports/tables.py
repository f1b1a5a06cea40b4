"""Rows of text as a table, for a terminal and for a notebook. Users' text stays text."""

from html import escape
from textwrap import fill
from typing import NamedTuple

import numpy as np

WIDTH = 100  # of the printed text around the tables


class Table(NamedTuple):
    rows: list[list[str]]  # the first is the header
    caption: str


def as_text(header: list[str], tables: list[Table], notes: list[str]) -> str:
    header = [fill(text, WIDTH, break_on_hyphens=False) for text in header]
    notes = [fill(f"Note: {note}", WIDTH, subsequent_indent="  ") for note in notes]
    return "\n".join(filter(None, [*header, "\n\n".join(map(_text, tables)), *notes]))


def as_html(header: list[str], tables: list[Table], notes: list[str]) -> str:
    parts = [f"<p>{escape(text)}</p>" for text in header if text] + [*map(_html, tables)]
    parts += [f"<p>Note: {escape(note)}</p>" for note in notes]
    # The classes stop a notebook from reading a name with dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _text(table: Table) -> str:
    rows = table.rows
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
    return "\n".join([*map(str.rstrip, lines), printable(table.caption)])


def _html(table: Table) -> str:
    head = "".join(f"<th>{cell}</th>" for cell in table.rows[0])
    body = "".join(
        f"<tr><th>{name}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        for name, *cells in (map(escape, row) for row in table.rows[1:])
    )
    return (
        f"<table><caption>{escape(table.caption)}</caption><thead><tr>{head}</tr></thead>"
        f"<tbody>{body}</tbody></table>"
    )


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def number_text(value: float, form: str) -> str:
    return "" if np.isnan(value) else format(value, form)


def p_value_text(value: float) -> str:
    return "<1e-16" if value < 1e-16 else number_text(value, ".2g")


def df_text(value: float) -> str:
    return number_text(value, ".1f" if value < 100 else ".0f" if value < 1e6 else ".1g")
