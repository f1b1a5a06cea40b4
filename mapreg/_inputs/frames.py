"""Read data frames through narwhals, or say which of their columns are in the way."""

import re
from numbers import Real
from typing import Any, TypeAlias, cast

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_dask_dataframe, is_into_dataframe, is_pandas_dataframe
from narwhals.exceptions import DuplicateError
from scipy import sparse

from mapreg._linalg.lines import require_sound
from mapreg._terms.columns import listing
from mapreg._typing import Array

Frame: TypeAlias = nw.DataFrame[Any]
Series: TypeAlias = nw.Series[Any]

# What to do with each kind of column that cannot be read as numbers. The other kinds are "number",
# and "digits" for a column of Python objects whose text spells numbers.
ADVICE = {
    "text": "Encode them, for example with OneHotEncoder, or drop them.",
    "category": "Encode them, for example with OneHotEncoder, or drop them.",
    "date": "Turn them into numbers, such as days since a start, or drop them.",
    "non-numeric": "Turn them into real numbers, or drop them.",
}


def is_frame(X: Any) -> bool:
    """Whether X is a data frame in memory."""
    return not isinstance(X, np.ndarray) and (is_into_dataframe(X) or _is_record_batch(X))


def _is_record_batch(X: Any) -> bool:
    return hasattr(X, "column_names") and hasattr(X, "__arrow_c_stream__")


def as_frame(X: Any, subject: str = "X") -> Frame:
    try:
        if is_into_dataframe(X):
            return cast(Frame, nw.from_native(X, eager_only=True))
        return nw.from_arrow(X, backend="pyarrow")
    except DuplicateError as error:
        repeats = ", ".join(re.findall(r"^- (.*) \d+ times$", str(error), re.MULTILINE))
        raise ValueError(
            f"{subject} has duplicated column names: {repeats}. Rename or drop the copies."
        ) from None


def as_table(X: Any) -> Any:
    """Something with columns to pick, in which text and numbers keep their own types."""
    if is_dask(X) or isinstance(X, np.ndarray):
        return X
    if is_frame(X):
        return as_frame(X)
    require_collected(X)
    if sparse.issparse(X):
        require_sound_indices(X)
        return X.tocsc()
    return np.asarray(X, dtype=object)


def series_as_frame(values: Any) -> Any:
    """A series as a frame of one column; anything else as it is."""
    if isinstance(values, np.ndarray) or not nw.dependencies.is_into_series(values):
        return values
    return nw.from_native(values, series_only=True).to_frame()


def is_dask(X: Any) -> bool:
    """An xarray has Dask's methods wherever its values are, and is read as an array."""
    return hasattr(type(X), "__dask_graph__") and not hasattr(type(X), "dims")


def in_memory(values: Any) -> Any:
    if is_dask(values):
        return values.compute()
    require_collected(values)
    return values


def require_collected(values: Any) -> None:
    if isinstance(values, np.ndarray | list | None) or is_dask(values) or is_frame(values):
        return
    if isinstance(nw.from_native(values, pass_through=True), nw.LazyFrame):
        raise ValueError(
            f"This {type(values).__name__} is a lazy frame, which has no rows yet. Bring them into "
            "memory first, as with .collect(), or use a Dask collection."
        )


def rows_of(values: Any, start: int, stop: int) -> Any:
    """A run of rows. A lone number, or None, stands for every row."""
    if values is None or np.isscalar(values):
        return values
    return getattr(values, "iloc", values)[start:stop]


def sample_of(X: Any) -> Frame:
    """A frame with a Dask frame's kinds of column. Only objects need rows to tell theirs."""
    if not is_dask_dataframe(X):
        return as_frame(X)
    if (X.dtypes == np.dtype(object)).any():
        return as_frame(X.partitions[0].compute())
    import pandas as pd

    return as_frame(pd.DataFrame(columns=X.columns).astype(X.dtypes.to_dict()))


def column_at(frame: Frame, position: int) -> Series:
    return frame.get_column(frame.columns[position])


def columns_at(frame: Frame, positions: list[int]) -> Frame:
    """Narwhals would take longer to pick a hundred of pandas' columns than their fit takes."""
    native = frame.to_native()
    return (
        as_frame(native.iloc[:, positions]) if is_pandas_dataframe(native) else frame[:, positions]
    )


def column_kinds(frame: Frame) -> list[str]:
    native = frame.to_native()
    if not is_pandas_dataframe(native):
        return [_kind(frame.get_column(name)) for name in frame.columns]
    # Asking narwhals about each of thousands of columns would take longer than their fit.
    return [
        "number" if dtype.kind in "fiub" else _kind(column_at(frame, j))
        for j, dtype in enumerate(native.dtypes)
    ]


def boolean_columns(frame: Frame) -> list[int]:
    native = frame.to_native()
    if is_pandas_dataframe(native):
        return [j for j, dtype in enumerate(native.dtypes) if dtype.kind == "b"]
    return [j for j, dtype in enumerate(frame.schema.dtypes()) if dtype == nw.Boolean]


def _kind(series: Series) -> str:
    dtype = series.dtype
    native = getattr(series.to_native(), "dtype", None)
    if dtype.is_numeric() or dtype == nw.Boolean:
        return "number"
    if dtype in (nw.Categorical, nw.Enum):
        return "category"
    if dtype == nw.String and not isinstance(native, np.dtype):
        return "text"
    return "date" if dtype.is_temporal() else _kind_of_objects(series.drop_nulls().to_list())


def _kind_of_objects(values: list[Any]) -> str:
    types = set(map(type, values))
    has_text = any(issubclass(kind, str) for kind in types)
    if any(hasattr(kind, "strftime") for kind in types) and not has_text:
        return "date"
    try:
        flat = np.array(values, dtype=float).ndim == 1
    except (TypeError, ValueError):
        return "text" if has_text else "non-numeric"
    return "digits" if has_text else "number" if flat else "non-numeric"


def frame_values(frame: Frame, subject: str = "X") -> Any:
    """The frame's numbers, with NaN for what is missing. A sparse frame stays sparse."""
    kinds = column_kinds(frame)
    for kind, advice in ADVICE.items():
        if kind in kinds:
            names = [
                name for name, found in zip(frame.columns, kinds, strict=True) if found == kind
            ]
            raise ValueError(f"{subject} has {kind} columns: {listing(names)}. {advice}")
    if is_pandas_dataframe(frame.to_native()):
        return _pandas_values(frame.to_native())
    single = set(frame.schema.dtypes()) == {nw.Float32()}
    values = np.empty(frame.shape, np.float32 if single else float, order="F")
    for j, series in enumerate(frame.iter_columns()):
        values[:, j] = series.to_numpy()
    return values


def _pandas_values(X: Any) -> Any:
    """Narwhals would make sparse columns dense, and columns of mixed types into objects."""
    dtypes = list(X.dtypes)
    wanted = np.float32 if all(str(dtype).lower() == "float32" for dtype in set(dtypes)) else float
    if dtypes and all(_is_sparse_about_zero(dtype) for dtype in dtypes):
        return X.astype(type(dtypes[0])(wanted, 0)).sparse.to_coo()
    if all(isinstance(dtype, np.dtype) and dtype.kind != "O" for dtype in dtypes):
        return X.to_numpy(dtype=wanted)
    return np.array([_floats(X.iloc[:, j]) for j in range(len(dtypes))]).T


def _is_sparse_about_zero(dtype: Any) -> bool:
    fill = getattr(dtype, "fill_value", None)
    return isinstance(fill, Real | np.bool_) and bool(fill == 0)


def _floats(column: Any) -> Any:
    if hasattr(column.dtype, "fill_value"):  # a sparse column cannot convert a fill value of NA
        column = column.astype(object)
        column = column.sparse.to_dense() if hasattr(column, "sparse") else column
    return column.to_numpy(dtype=float, na_value=np.nan)


def is_single_precision(X: Any) -> bool:
    """Whether X is float32, or a frame whose columns numpy would join as that."""
    if not is_frame(X):
        return bool(getattr(X, "dtype", None) == np.float32)
    narrower = {nw.Boolean(), nw.Int8(), nw.Int16(), nw.UInt8(), nw.UInt16()}
    frame = as_frame(X)
    others = (series.dtype for series in frame.iter_columns() if series.dtype not in narrower)
    return next(others, None) == nw.Float32 and all(dtype == nw.Float32 for dtype in others)


def take_rows(values: Any, rows: Array) -> Any:
    """These rows of a frame, a series or an array, as the same kind of thing."""
    if is_frame(values):
        return as_frame(values)[rows.tolist()].to_native()
    return values.iloc[rows] if hasattr(values, "iloc") else np.asarray(values)[rows]


def require_same_order(values: Any, subject: str, *others: Any) -> None:
    """Refuse a series whose index is that of one of the `others`, reordered."""
    if not hasattr(values, "iloc"):
        return
    indices = [other.index for other in others if hasattr(other, "iloc")]
    if any(index.equals(values.index) for index in indices):
        return
    if any(len(index) == len(values) and set(index) == set(values.index) for index in indices):
        raise ValueError(
            f"{subject} has the index labels of the rows, but in another order. Pass "
            f"{subject}.loc[X.index] to pair them by label, or {subject}.to_numpy() by position."
        )


def column_labels(y: Any) -> list[Any] | None:
    """The column labels of y, if it is a frame of several targets."""
    if not (is_dask_dataframe(y) or is_frame(y)):
        return None
    labels = list(y.columns if is_dask(y) else as_frame(y, "y").columns)
    return labels if len(labels) > 1 else None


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


def with_targets_in_order(y: Any, known: list[Any] | None) -> Any:
    """A frame of several targets, with its columns in the order of an earlier fit's."""
    labels = column_labels(y)
    if not (known and labels):
        return y
    order = np.argsort(order_of_targets(labels, known)).tolist()
    return y.iloc[:, order] if is_dask(y) else as_frame(y, "y")[:, order].to_native()


def require_sound_indices(X: Any) -> None:
    """Refuse indices that point outside a sparse matrix, before compiled code follows them."""
    if X.ndim != 2:
        return
    if X.format == "coo":
        for places, width in zip((X.row, X.col), X.shape, strict=True):
            require_sound(np.array([0, len(X.data)]), places, len(X.data), 1, width)
    elif X.format in ("csr", "csc", "bsr"):
        shape = np.array(X.shape) // getattr(X, "blocksize", 1)
        require_sound(X.indptr, X.indices, len(X.data), *shape[:: -1 if X.format == "csc" else 1])
