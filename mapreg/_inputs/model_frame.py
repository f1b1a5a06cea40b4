"""X as a formula reads it: by the names of its columns, and only those that the terms use."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, Self

import numpy as np
from scipy import sparse

from mapreg._caching import cached_property
from mapreg._inputs.alerts import warn
from mapreg._inputs.arrays import matrix
from mapreg._inputs.factors import Factor, factor_of
from mapreg._inputs.frames import column_kinds, columns_at, frame_values
from mapreg._terms.columns import listing
from mapreg._terms.expressions import Step, columns_in, evaluate
from mapreg._terms.formula.definitions import Formula
from mapreg._typing import Array


def input_names(X: Any) -> tuple[list[str], bool]:
    """The names of X's columns, and whether they are its own. A label that is not text is none."""
    if sparse.issparse(X):
        raise ValueError(
            "A formula reads a data frame or an array, and X is a sparse matrix. Pass X.toarray(), "
            "or the categories as they were before they were encoded."
        )
    labels = list(getattr(X, "columns", ()))
    if not labels and len(X.shape) != 2:
        raise ValueError(
            f"A formula needs a data frame or a 2D array, and X has {len(X.shape)} dimensions."
        )
    if any(isinstance(label, str) for label in labels):
        return [str(label) for label in labels], True
    return [f"x{j}" for j in range(len(labels) or X.shape[1])], False


def absent(name: str, names: Sequence[str], named: bool) -> str:
    """Say that X has no such column, and which it may have been meant for."""
    if not named:
        return (
            f"X has no column {name!r}: it has no column names, so they are x0 to "
            f'x{len(names) - 1}. In a Pipeline, call set_output(transform="pandas") to keep them.'
        )
    # A ColumnTransformer puts its step's name in front, which would hide a near miss.
    plain = {each.rpartition("__")[2].strip().casefold(): each for each in names}
    near = [plain[each] for each in get_close_matches(name[:100].casefold(), plain)]
    near = near or [each for each in names if name and each.startswith(name)][:3]
    hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else f"It has {listing(names)}."
    return f"X has no column {name!r}. {hint}"


def positions_in(X: Any, formula: Formula) -> dict[str, int]:
    """Where X has each column. That is by place, unless it and the training rows have names."""
    names, named = input_names(X)
    if not (named and formula.named):
        if len(names) != len(formula.inputs):
            raise ValueError(
                f"X has {len(names)} features, but the formula is expecting {len(formula.inputs)} "
                "features as input. Only columns with names, in training too, may be left out."
            )
        if named != formula.named:
            warn(
                "Only one of X and the training rows has column names, so the formula takes the "
                "columns to be in the same order."
            )
        names = formula.inputs
    positions = {name: j for j, name in enumerate(names)}
    for name in formula.columns:
        if name not in positions:
            raise ValueError(absent(name, names, named))
    return positions


class NamedColumns:
    """Columns in memory, each read once. The `numeric` ones are read together, which is quicker."""

    def __init__(
        self, X: Any, positions: dict[str, int], numeric: list[str], weights: Array | None = None
    ) -> None:
        self.X = X
        self.weights = weights
        self.positions = positions
        self.numeric = {name: k for k, name in enumerate(numeric)}
        self.factors: dict[str, Factor] = {}

    def factor(self, name: str) -> Factor:
        if name not in self.factors:
            self.factors[name] = replace(
                factor_of(self.X, self.positions[name]), weights=self.weights
            )
        return self.factors[name]

    def cells(self, names: Sequence[str]) -> tuple[Array, list[tuple[Any, ...]]]:
        """Each row's place among the combinations of these columns' values, and those."""
        factors = [self.factor(name) for name in names]
        codes = np.zeros(self.X.shape[0], dtype=np.int64)
        for factor in factors:
            joined = codes * len(factor.values) + factor.codes
            _, rows, codes = np.unique(joined, return_index=True, return_inverse=True)
        levels = ([each.values[code] for code in each.codes[rows].tolist()] for each in factors)
        return codes, list(zip(*levels, strict=True))

    def indicator(self, name: str, level: Any) -> Array:
        factor = self.factor(name)
        return np.array([value == level for value in factor.values], dtype=float)[factor.codes]

    def numbers(self, name: str) -> Array:
        return self.values[:, self.numeric[name]]

    @cached_property
    def values(self) -> Array:
        names = list(self.numeric)
        places = [self.positions[name] for name in names]
        is_array = isinstance(self.X, np.ndarray)
        chosen = (
            self.X[:, places] if is_array else self._of_frame(columns_at(self.X, places), names)
        )
        values: Array = matrix(chosen).astype(float, copy=False)
        if not np.isfinite(values).all():
            row, k = np.argwhere(~np.isfinite(values))[0]
            fault = "NaN" if np.isnan(values[row, k]) else "infinity"
            raise ValueError(
                f"Input X contains {fault} in column {names[k]!r}, first in row {row}. Drop those "
                "rows, or fill them in, for example with SimpleImputer."
            )
        return values

    @staticmethod
    def _of_frame(frame: Any, names: list[str]) -> Any:
        try:
            values = frame_values(frame)
        except ValueError:
            kinds = zip(names, column_kinds(frame), strict=True)
            name, kind = next(pair for pair in kinds if pair[1] not in ("number", "digits"))
            raise ValueError(
                f"The formula needs numbers in the column {name!r}, which is a {kind} column. "
                "Convert it to numbers. Only a term of its own can be a category, as in C(g)."
            ) from None
        return values.toarray() if sparse.issparse(values) else values

    def computed(self, steps: Sequence[Step], label: str) -> Array:
        """The value of the term with this `label` at each row."""
        values = np.broadcast_to(evaluate(steps, self), self.X.shape[0])
        if len(steps) > 1 or not columns_in(steps):
            for row in np.flatnonzero(~np.isfinite(values))[:1]:
                names = dict.fromkeys(columns_in(steps))
                held = [f", where {name!r} is {self.numbers(name)[row]:g}" for name in names]
                raise ValueError(
                    f"The term {label} is not finite in row {row}{''.join(held[:4])}. Drop such "
                    "rows, or change the term."
                )
        return values


class ModelFrame:
    """A table with a column for each of a formula's terms."""

    def __init__(self, formula: Formula, inputs: NamedColumns) -> None:
        self.terms = formula.terms
        self.inputs = inputs
        self.n_rows = inputs.X.shape[0]

    @classmethod
    def of(cls, X: Any, formula: Formula) -> Self:
        return cls(formula, NamedColumns(X, positions_in(X, formula), formula.numeric))

    def numbers(self, columns: range) -> Array:
        terms = self.terms[columns.start : columns.stop]
        steps = [step for term in terms for step in term.steps]
        if len(steps) == len(terms) and steps == [
            Step("column", name) for name in self.inputs.numeric
        ]:
            return self.inputs.values  # which saves a copy
        values = np.empty((self.n_rows, len(terms)), order="F")
        for k, term in enumerate(terms):
            values[:, k] = self.inputs.computed(term.steps, term.name)
        return values

    def codes(self, column: int) -> tuple[Array, list[Any]]:
        first, *others = categories = self.terms[column].categories
        if others:
            return self.inputs.cells(categories)
        return self.inputs.factor(first).codes, self.inputs.factor(first).values
