"""Rows of X as a model's design, and as it would be with some inputs changed."""

from dataclasses import replace
from functools import cache
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

from mapreg._caching import cached_property
from mapreg._estimators.attributes import columns_of
from mapreg._inputs.arrays import finite_features, require_in_memory
from mapreg._inputs.design import design_of
from mapreg._inputs.encoding import new_features
from mapreg._inputs.factors import Factor, factor_of
from mapreg._inputs.frames import as_table, column_at, columns_at, frame_values
from mapreg._inputs.model_frame import ModelFrame, NamedColumns, input_names, positions_in
from mapreg._matrix.base import require_finite
from mapreg._reports.averages import Change, Design, Rows
from mapreg._snapshot import snapshot
from mapreg._terms.columns import Columns
from mapreg._terms.expressions import Step
from mapreg._terms.formula.definitions import Formula
from mapreg._typing import Array
from mapreg._wrappers.intervals import unwrapped

SCALERS = StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler
SAMPLE = 2000  # rows


class Source:
    """X, the transformers that it passes through, and the model that it reaches."""

    def __init__(self, model: Any, X: Any) -> None:
        self.transformers, final = unwrapped(model)
        self.model = snapshot(final)
        self.columns = columns_of(self.model)
        require_in_memory(X)
        self.X = X.tocsr() if sparse.issparse(X) else as_table(X)
        if len(self.X.shape) != 2:
            raise ValueError(
                "Effects need X as a data frame or a 2D array, with columns to change."
            )
        self.names, self.named = input_names(self.taken(slice(1)))
        self.n_rows = self.X.shape[0]
        if not self.n_rows:
            raise ValueError("X has no rows.")
        self.factor = cache(lambda position: factor_of(self.X, position))
        self.terms_reading = cache(self._terms_reading)

    def taken(self, rows: Array | slice) -> Any:
        taken = self.X[rows]
        return taken.toarray() if sparse.issparse(taken) else taken

    def transformed(self, table: Any) -> Any:
        if self.transformers:  # which may work in place
            table = table.clone() if isinstance(table, nw.DataFrame) else table.copy()
        X = table.to_native() if isinstance(table, nw.DataFrame) else table
        for transformer in self.transformers:
            X = transformer.transform(X)
        return X

    def encoded(self, X: Any) -> Design:
        matrix, unseen = new_features(X, type(self.model).__name__, self.columns)
        with finite_features(self.columns, matrix):
            require_finite(matrix.data if sparse.issparse(matrix) else matrix)
        return Design(np.arange(self.columns.width), matrix.astype(float, copy=False), unseen)

    def rows(self, rows: Array | slice) -> Rows:
        return (TermRows if self.by_terms else PipelineRows)(self, self.taken(rows))

    @cached_property
    def sample(self) -> Any:
        """Some rows from all over X."""
        return self.taken(np.unique(np.linspace(0, self.n_rows - 1, SAMPLE).astype(int)))

    @cached_property
    def sample_rows(self) -> Rows:
        return (TermRows if self.by_terms else PipelineRows)(self, self.sample)

    @cached_property
    def by_terms(self) -> bool:
        """Whether each column of X is still one of the model's, at most in other units."""
        scales = (type(t) in SCALERS and not getattr(t, "clip", False) for t in self.transformers)
        return all(scales) and not (self.transformers and self.columns.levels)

    @cached_property
    def scaling(self) -> Array:
        """The offset and the factor that the scalers give each column."""
        table = self.taken(np.zeros(2, dtype=int))
        for j in range(len(self.names)):
            table = with_numbers(table, j, np.arange(2.0) * 2**20)
        at_zero, far = np.asarray(self.transformed(table), dtype=float)
        return np.array([at_zero, (far - at_zero) / 2**20])

    @cached_property
    def formula(self) -> Formula:
        """The model's, or one that says what it does without any."""
        if self.columns.formula:
            return self.columns.formula
        terms = [self.columns.definition(j) for j in range(self.columns.count)]
        terms = [replace(t, steps=[Step("column", t.name)] * (not t.categories)) for t in terms]
        names = [term.name for term in terms]
        return Formula(
            text="", response=None, intercept=True, terms=terms, inputs=names, named=False
        )

    @cached_property
    def inputs(self) -> list[str]:
        """The model's name for each column of X, if it is `by_terms`."""
        table = as_table(self.transformed(self.taken(slice(1))))
        if not self.columns.formula:
            self.encoded(table)  # which checks the columns
            return self.formula.inputs
        return list(positions_in(table, self.formula))

    @cached_property
    def _readers(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for j, term in enumerate(self.formula.terms):
            for name in set(term.columns):
                found.setdefault(name, []).append(j)
        return found

    def _terms_reading(self, positions: tuple[int, ...]) -> tuple[list[int], Columns]:
        """The terms that read these columns of X, and the columns of a model of them alone."""
        chosen = sorted({j for k in positions for j in self._readers.get(self.inputs[k], [])})
        levels = {
            k: self.columns.levels[j] for k, j in enumerate(chosen) if j in self.columns.levels
        }
        formula = replace(self.formula, terms=[self.formula.terms[j] for j in chosen])
        return chosen, Columns.of(formula, levels)


class PipelineRows:
    """Rows that go through every transformer again."""

    def __init__(self, source: Source, table: Any) -> None:
        self.source = source
        self.table = table
        self.transformed = source.transformed(table)
        self.design = source.encoded(self.transformed)

    def numbers(self, position: int) -> Array:
        return numbers_at(self.table, position)

    def changed(self, change: Change) -> tuple[Design, Any]:
        table = self.table
        for position, value in change.items():
            table = self._with(table, position, value)
        return self.source.encoded(self.source.transformed(table)), self.design.matrix

    def _with(self, table: Any, position: int, value: Any) -> Any:
        """A level is copied from a row of X that has it, which keeps its type."""
        n_rows = table.shape[0]
        if not isinstance(value, Level):
            return with_numbers(table, position, np.broadcast_to(value, n_rows))
        factor = self.source.factor(position)
        rows = np.flatnonzero(
            np.array([each == value.value for each in factor.values])[factor.codes]
        )
        if not len(rows) and isinstance(value.value, Real):
            return with_numbers(table, position, np.full(n_rows, value.value))
        if not len(rows):  # only a frame has levels that are known by its columns' names
            name, values = table.columns[position], [value.value] * n_rows
            dtype = nw.String() if value.value is None else None
            return table.with_columns(
                nw.new_series(name, values, dtype, backend=table.implementation)
            )
        example = self.source.taken(rows[:1])
        if isinstance(table, np.ndarray):
            table = table.copy()
            table[:, position] = example[0, position]
            return table
        return table.with_columns(column_at(example, position)[np.zeros(n_rows, dtype=int)])


class TermRows(PipelineRows):
    """Rows of which only the terms that read a changed input are made again."""

    @cached_property
    def columns(self) -> NamedColumns:
        positions = {name: j for j, name in enumerate(self.source.inputs)}
        return NamedColumns(as_table(self.transformed), positions, self.source.formula.numeric)

    def numbers(self, position: int) -> Array:
        name = self.source.inputs[position]
        if self.source.transformers or name not in self.columns.numeric:
            return super().numbers(position)
        return np.ascontiguousarray(self.columns.numbers(name))

    def changed(self, change: Change) -> tuple[Design, Any]:
        source = self.source
        values = {
            k: value.value if isinstance(value, Level) else value for k, value in change.items()
        }
        if source.transformers:
            values = {k: source.scaling[0, k] + source.scaling[1, k] * x for k, x in values.items()}
        chosen, columns = source.terms_reading(tuple(change))
        assert columns.formula is not None
        named = {source.inputs[k]: value for k, value in values.items()}
        after, unseen = design_of(
            ModelFrame(columns.formula, _Changed(self.columns, named)), columns
        )
        before, _ = design_of(ModelFrame(columns.formula, _Changed(self.columns, {})), columns)
        unseen = [new._replace(column=chosen[new.column]) for new in unseen]
        unseen += [new for new in self.design.unseen if new.column not in chosen]
        return Design(source.columns.coefficients(chosen), after, unseen), before


class Level:
    """A value of an input that has only some."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Changed(NamedColumns):
    def __init__(self, original: NamedColumns, changes: dict[str, Any]) -> None:
        super().__init__(original.X, original.positions, [])
        self.original = original
        self.changes = changes

    def factor(self, name: str) -> Factor:
        if name not in self.changes:
            return self.original.factor(name)
        return Factor(np.zeros(self.X.shape[0], dtype=int), [self.changes[name]])

    def numbers(self, name: str) -> Array:
        if name not in self.changes:
            return self.original.numbers(name)
        return np.broadcast_to(np.asarray(self.changes[name], dtype=float), self.X.shape[0])


def numbers_at(table: Any, position: int) -> Array:
    """A column of numbers, with NaN for what is missing."""
    is_frame = isinstance(table, nw.DataFrame)
    column = frame_values(columns_at(table, [position])) if is_frame else table[:, [position]]
    return np.asarray(column.toarray() if sparse.issparse(column) else column, dtype=float)[:, 0]


def with_numbers(table: Any, position: int, values: Array) -> Any:
    if isinstance(table, np.ndarray):
        table = table.astype(object if table.dtype == object else float)
        table[:, position] = values
        return table
    column = nw.new_series(
        table.columns[position], values.astype(float), backend=table.implementation
    )
    return table.with_columns(column)
