"""Arithmetic on columns, held as a list of steps in postfix order, which is plain data."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mapreg._typing import Array

FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "log": np.log,
    "log1p": np.log1p,
    "log2": np.log2,
    "log10": np.log10,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "I": np.positive,
}
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
}


class Step(NamedTuple):
    """A "column", a "number", the "indicator" of a column's level, a function or an operator."""

    kind: str
    column: str | None = None
    value: Any = None


class NamedColumns(Protocol):
    def numbers(self, name: str) -> Array: ...

    def indicator(self, name: str, level: Any) -> Array: ...


def evaluate(steps: Sequence[Step], columns: NamedColumns) -> Any:
    """A value for each row, or one for all. It need not be finite."""
    stack: list[Any] = []
    with np.errstate(all="ignore"):
        for kind, column, value in steps:
            if kind == "number":
                stack.append(np.float64(value))
            elif column is not None:
                is_number = kind == "column"
                stack.append(
                    columns.numbers(column) if is_number else columns.indicator(column, value)
                )
            elif kind in FUNCTIONS:
                stack.append(FUNCTIONS[kind](stack.pop()))
            else:
                right = stack.pop()
                stack.append(OPERATORS[kind](stack.pop(), right))
    return stack.pop()


def product_of(factors: Sequence[Sequence[Step]]) -> list[Step]:
    """No steps if there are no factors."""
    return [step for steps in factors for step in steps] + [Step("*")] * (len(factors) - 1)


def columns_in(steps: Sequence[Step], kind: str = "column") -> list[str]:
    return [step.column for step in steps if step.kind == kind and step.column is not None]
