"""One column of any table as codes into its distinct values."""

from dataclasses import dataclass, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from mapreg._caching import cached_property
from mapreg._inputs.frames import Series, as_frame, column_at, is_dask, is_frame, series_as_frame
from mapreg._typing import Array


@dataclass(frozen=True)
class Factor:
    """A column as codes into some `values`, which are in order if its dtype `declares` them.

    A missing value of any kind is None, and comes last.
    """

    codes: Array
    values: list[Any]
    declares: bool = False
    ordered: bool = False
    weights: Array | None = None  # a value seen only in rows of zero weight is no level

    @cached_property
    def counts(self) -> Array:
        return np.bincount(self.codes, self.weights, len(self.values))


def factor_of(X: Any, column: int) -> Factor:
    """One column of X as a factor. For a Dask collection it has a row for each distinct value."""
    if is_dask(X) and hasattr(X, "columns"):
        return factor_of(X.iloc[:, [column]].drop_duplicates().compute(), 0)
    if is_dask(X):
        blocks = X[:, column].to_delayed().tolist()
        values = [value for block in blocks for value in _array_factor(block.compute()).values]
        return factor_of(np.array(values, dtype=object)[:, None], 0)
    if is_frame(X):
        factor = _series_factor(column_at(as_frame(X), column))
    elif sparse.issparse(X):
        factor = _array_factor(X[:, [column]].toarray()[:, 0])
    else:
        factor = _array_factor(X[:, column])
    return _with_missing_last(factor)


def cluster_codes(groups: Any, n_rows: int) -> Array:
    """A whole number for each row's cluster."""
    table = series_as_frame(groups)
    if not is_frame(table):
        table = np.asarray(groups, dtype=None if hasattr(groups, "shape") else object)
        table = table[:, None] if table.ndim == 1 else table
    if tuple(table.shape) != (n_rows, 1):
        raise ValueError(
            f"groups must have one label for each of the {n_rows} rows; its shape is "
            f"{np.shape(groups)}."
        )
    factor = factor_of(table, 0)
    if factor.values[-1] is None:
        raise ValueError(f"groups has a missing value, first in row {factor.codes.argmax()}.")
    return np.asarray(np.unique(factor.codes, return_inverse=True)[1])


def _series_factor(series: Series) -> Factor:
    """Here a code of -1 stands for a missing value."""
    native = series.to_native()
    if series.implementation.is_pandas_like():  # pandas finds codes far faster than it ranks
        if hasattr(native, "cat"):
            levels = native.cat
            return Factor(levels.codes.to_numpy(), levels.categories.tolist(), True, levels.ordered)
        if series.dtype != nw.Categorical:
            codes, values = native.factorize()
            return Factor(codes, values.tolist())
        series = column_at(as_frame(series.alias("levels").to_frame().to_arrow()), 0)
    # A polars Categorical shares its categories with every other, so they declare nothing.
    declares = series.dtype == nw.Enum or (
        series.dtype == nw.Categorical and not series.implementation.is_polars()
    )
    if not declares:
        return _by_ranking(series.cast(nw.String) if series.dtype == nw.String else series)
    factor = _by_ranking(series)
    declared = series.cat.get_categories().to_list()
    declared = list(dict.fromkeys(declared))
    places = {value: place for place, value in enumerate(declared)}
    recoded = np.array([*(places.get(value, -1) for value in factor.values), -1])
    return Factor(recoded[factor.codes], declared, True, nw.is_ordered_categorical(series))


def _by_ranking(series: Series) -> Factor:
    if series.null_count() == len(series):
        return Factor(np.full(len(series), -1), [])
    codes = series.rank("dense").cast(nw.Int64).fill_null(0).to_numpy() - 1
    present = np.flatnonzero(codes >= 0)
    ranks, first = np.unique(codes[present], return_index=True)
    codes = np.where(codes >= 0, ranks.searchsorted(codes), -1)
    return Factor(codes, series[present[first].tolist()].to_list())


def _array_factor(column: Array) -> Factor:
    if column.dtype == object:
        numbers: dict[Any, int] = {}
        codes = np.array([numbers.setdefault(value, len(numbers)) for value in column.tolist()])
        values = [value.item() if isinstance(value, np.generic) else value for value in numbers]
    else:
        distinct, codes = np.unique(np.asarray(column), return_inverse=True)
        values = distinct.tolist()
    return Factor(np.where(np.ma.getmaskarray(column), -1, codes).astype(np.intp), values)


def _with_missing_last(factor: Factor) -> Factor:
    """Join the codes of -1 and every NaN, NA, NaT and None in one value."""
    present = np.array([not is_missing(value) for value in factor.values], dtype=bool)
    if present.all() and factor.codes.min(initial=0) >= 0:
        return factor
    values = [value for value, kept in zip(factor.values, present, strict=True) if kept]
    recoded = np.append(np.where(present, present.cumsum() - 1, len(values)), len(values))
    codes = recoded[factor.codes]
    return replace(factor, codes=codes, values=values + [None] * bool((codes == len(values)).any()))


def is_missing(value: Any) -> bool:
    return not isinstance(value, str | int) and str(value) in ("None", "nan", "NaN", "<NA>", "NaT")
