"""Turn pandas and polars frames into arrays, or say which columns are in the way."""

from collections import Counter
from numbers import Real
from typing import Any

import numpy as np

from mapreg._priors.columns import listing

ADVICE = {
    "text": "Encode them, for example with OneHotEncoder, or drop them.",
    "category": "Encode them, for example with OneHotEncoder, or drop them.",
    "date": "Turn them into numbers, such as days since a start, or drop them.",
    "non-numeric": "Turn them into real numbers, or drop them.",
}


def is_frame(X: Any) -> bool:
    return hasattr(X, "columns") and hasattr(X, "dtypes")


def is_dask(X: Any) -> bool:
    """An xarray has Dask's methods wherever its values are, and is read as an array."""
    return hasattr(type(X), "__dask_graph__") and not hasattr(type(X), "dims")


def in_memory(values: Any) -> Any:
    return values.compute() if is_dask(values) else values


def rows_of(values: Any, start: int, stop: int) -> Any:
    """A run of rows. A lone number, or None, stands for every row."""
    if values is None or np.isscalar(values):
        return values
    return getattr(values, "iloc", values)[start:stop]


def require_unique_columns(X: Any) -> None:
    repeated = [name for name, count in Counter(list(X.columns)).items() if count > 1]
    if repeated:
        raise ValueError(
            f"X has duplicated column names: {listing(repeated)}. Rename or drop the copies."
        )


def column_kinds(X: Any) -> list[str]:
    """For each column, "number" or a key of `ADVICE`. Dask's objects are left to each block."""
    is_pandas = hasattr(X, "iloc")
    kinds = [_pandas_kind(dtype) if is_pandas else _polars_kind(dtype) for dtype in X.dtypes]
    return [
        kind if kind != "object" else "number" if is_dask(X) else _object_kind(X.iloc[:, j])
        for j, kind in enumerate(kinds)
    ]


def frame_values(X: Any, subject: str = "X") -> Any:
    """The frame's numbers, with NaN for what is missing. A sparse frame stays sparse."""
    is_pandas, dtypes, kinds = hasattr(X, "iloc"), list(X.dtypes), column_kinds(X)
    for kind, advice in ADVICE.items():
        if kind in kinds:
            names = [name for name, own in zip(X.columns, kinds, strict=True) if own == kind]
            raise ValueError(f"{subject} has {kind} columns: {listing(names)}. {advice}")
    single = all(str(dtype).lower() == "float32" for dtype in dtypes)
    if not is_pandas:
        return (X if single else X.cast(float)).to_numpy()
    if dtypes and all(_is_sparse_about_zero(dtype) for dtype in dtypes):
        return X.astype(type(dtypes[0])(np.float32 if single else float, 0)).sparse.to_coo()
    if all(isinstance(dtype, np.dtype) and dtype.kind != "O" for dtype in dtypes):
        return X.to_numpy(dtype=np.float32 if single else float)
    return np.array([_floats(X.iloc[:, j]) for j in range(len(dtypes))]).T


def column_labels(y: Any) -> list[Any] | None:
    """Those of a frame of several targets."""
    return list(y.columns) if is_frame(y) and len(y.columns) > 1 else None


def order_of_targets(labels: list[Any], known: list[Any]) -> list[int]:
    """The place of each of these targets among those of an earlier fit.

    Default labels count by position, unless the others are the same numbers in another order.
    """
    positions = list(range(len(labels)))
    if len(labels) == len(set(known)) and set(labels) == set(known):
        return [known.index(label) for label in labels]
    if labels in (known, positions) or known == list(range(len(known))):
        return positions
    raise ValueError(
        f"y has the targets {listing(labels)}, but the earlier rows had {listing(known)}. Give "
        "the same targets, in any order, or an array in the earlier order."
    )


def _is_sparse_about_zero(dtype: Any) -> bool:
    fill = getattr(dtype, "fill_value", None)
    return isinstance(fill, Real | np.bool_) and bool(fill == 0)


def _floats(column: Any) -> Any:
    if hasattr(column.dtype, "fill_value"):  # sparse, which cannot convert a fill of NA
        column = column.astype(object)
        column = column.sparse.to_dense() if hasattr(column, "sparse") else column
    return column.to_numpy(dtype=float, na_value=np.nan)


def _pandas_kind(dtype: Any) -> str:
    if dtype.kind in "fiub":
        return "number"
    name = str(dtype).lower()
    if name.startswith(("category", "dictionary")):
        return "category"
    if dtype.kind in "mM" or name.startswith(("period", "time", "date")):
        return "date"
    if "str" in name or dtype.kind in "US":
        return "text"
    return "object" if dtype.kind == "O" else "non-numeric"


def _object_kind(column: Any) -> str:
    try:
        _floats(column)
    except (TypeError, ValueError):
        present = column.dropna()
        if any(isinstance(value, str) for value in present):
            return "text"
        return "date" if hasattr(present.iloc[0], "isoformat") else "non-numeric"
    return "number"


def _polars_kind(dtype: Any) -> str:
    name = str(dtype)
    if dtype.is_numeric() or name in ("Boolean", "Null"):
        return "number"
    if name.startswith(("Categorical", "Enum")):
        return "category"
    return "date" if dtype.is_temporal() else "text" if name == "String" else "non-numeric"
