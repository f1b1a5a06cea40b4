"""Check X and y, and give them the forms that the layers below expect."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array, column_or_1d

from mapreg._inputs.column_names import checked_columns
from mapreg._inputs.frames import (
    as_frame,
    frame_values,
    in_memory,
    is_dask,
    is_frame,
    require_collected,
    require_sound_indices,
    series_as_frame,
)
from mapreg._inputs.times import event_and_time
from mapreg._likelihoods import Family
from mapreg._linalg.factors import NonFiniteError
from mapreg._matrix.base import SQUARABLE
from mapreg._objective.spread import WildEntryError
from mapreg._terms.columns import Columns, listing
from mapreg._typing import Array


def features(X: Any, owner: str, fitted: Columns | None = None) -> tuple[Any, Columns]:
    """X as a 2-D array of real numbers, or CSR or CSC, and its columns; never a needless copy.

    The columns must be the `fitted` ones, if there are any. NaN is left to `finite_features`.
    """
    if (type(X) is np.ndarray or sparse.issparse(X)) and (fitted is None or fitted.names is None):
        X = matrix(X, owner)  # with no names on either side, only the count needs checking
        if fitted is None or X.shape[1] == fitted.count:
            return X, fitted or Columns(X.shape[1])
    require_in_memory(X)
    if is_frame(X):
        frame = as_frame(X)
        columns = checked_columns(frame, owner, fitted)
        return matrix(frame_values(frame), owner), columns
    X = matrix(X, owner)
    return X, checked_columns(X, owner, fitted)


def require_in_memory(X: Any) -> None:
    if is_dask(X):
        raise ValueError(
            "This needs X in memory, and X is a Dask collection. Pass X.compute(). Dask input "
            "suits fit, partial_fit and the predictions of the estimators without cross-validation."
        )
    require_collected(X)


def matrix(X: Any, owner: str | None = None) -> Any:
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(float), np.nan)
    if type(X) in (np.ndarray, np.memmap) and X.ndim == 2 and X.size and X.dtype.kind in "fiub":
        return X
    if sparse.issparse(X):
        require_sound_indices(X)
        if X.format in ("csr", "csc") and X.ndim == 2 and X.dtype == float and min(X.shape):
            return X
    if isinstance(X, np.ndarray) and X.dtype.kind in "mM":
        raise ValueError("X holds dates. Turn them into numbers, such as days since a start.")
    return check_array(
        X,
        accept_sparse=["csr", "csc"],
        dtype=[np.float64, np.float32],
        ensure_all_finite=False,
        estimator=owner,
        input_name="X",
    )


@contextmanager
def finite_features(columns: Columns, X: Any) -> Iterator[None]:
    """Name the columns at fault if the products inside find that X is not finite."""
    try:
        with np.errstate(invalid="ignore", over="ignore"):
            yield
    except NonFiniteError:
        raise ValueError(_fault(X, columns.known_names)) from None
    except WildEntryError as error:
        names = columns.known_names
        column = error.args[0]
        raise ValueError(
            f"Input X has values in column {listing([column if names is None else names[column]])} "
            "that are too large beside its others, as a code for missing values is. Summaries of "
            "blocks would lose the others. Replace those values, or call fit on rows in memory."
        ) from None


def _fault(X: Any, names: Array | None) -> str:
    ends = [X.max(axis=0), X.min(axis=0)]  # both carry NaN through
    ends = [_dense(end).ravel() for end in ends]
    size = abs(np.array(ends, dtype=float)).max(axis=0)
    extreme = (size > SQUARABLE) | ((size > 0) & (size < 1e10 / SQUARABLE))
    for found, fault, advice in [
        (np.isnan(size), "NaN", "Drop those rows, or fill them in, for example with SimpleImputer"),
        (np.isinf(size), "infinity", "Drop those rows, or replace the values"),
        (extreme, "values too large or too small to square", "Rescale them"),
    ]:
        if found.any():
            columns = np.flatnonzero(found) if names is None else names[found]
            noun = "column" if len(columns) == 1 else "columns"
            return f"Input X contains {fault} in {noun} {listing(columns)}. {advice}."
    return "The products of X, y and the weights overflow or vanish. Rescale them."


def require_targets(y: Any, owner: str) -> None:
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None.")


def require_length(values: Sized, subject: str, n_rows: int) -> None:
    if len(values) != n_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {n_rows} rows "
            f"and {subject} has {len(values)}."
        )


def finite_reals(values: Any, subject: str) -> Array:
    """A finite float64 array of one or two dimensions."""
    values = in_memory(values)
    if is_frame(table := series_as_frame(values)):
        columns = _dense(frame_values(as_frame(table, subject), subject))
        values = columns if table is values else columns[:, 0]
    elif isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    if not (type(values) is np.ndarray and values.ndim in (1, 2) and values.dtype.kind in "fiub"):
        if getattr(getattr(values, "dtype", None), "kind", "") in ("m", "M"):
            raise ValueError(
                f"{subject} holds dates or spans. Turn them into numbers, such as days."
            )
        values = check_array(
            values, ensure_2d=False, dtype=np.float64, ensure_all_finite=False, input_name=subject
        )
    reals: Array = values.astype(float, copy=False)
    largest = max(reals.max(initial=0), -reals.min(initial=0))
    if not largest < SQUARABLE:
        row = np.nonzero(~(abs(reals) < SQUARABLE))[0][0]
        if np.isnan(largest):
            raise ValueError(f"Input {subject} contains NaN, first in row {row}.")
        raise ValueError(
            f"Input {subject} contains infinity or a value too large to square, first in row "
            f"{row}. Drop that row, or rescale {subject}."
        )
    if 0 < largest < 1 / SQUARABLE:
        raise ValueError(f"The values of {subject} are too small to square. Rescale them.")
    return reals


def _dense(values: Any) -> Any:
    return values.toarray() if sparse.issparse(values) else values


def real_targets(y: Any, n_rows: int) -> Array:
    targets = finite_reals(y, "y")
    require_length(targets, "y", n_rows)
    if not targets.size:
        raise ValueError("y has no columns.")
    return targets


def numeric_targets(y: Any, n_rows: int, likelihood: Family, multi_output: bool) -> Array:
    """y, which must be in the likelihood's support, and one column unless `multi_output`."""
    if likelihood.fields is not None:
        return _structured_targets(y, n_rows, likelihood)
    targets = real_targets(y, n_rows)
    if not multi_output:
        targets = targets if targets.ndim == 1 else column_or_1d(targets, warn=True)
        likelihood.require_support(targets)
    return targets


def _structured_targets(y: Any, n_rows: int, likelihood: Family) -> Array:
    event, time = event_and_time(y)
    require_length(event, "y", n_rows)
    targets = np.empty(n_rows, likelihood.fields)
    targets["event"], targets["time"] = event, finite_reals(time, "y's time")
    likelihood.require_support(targets)
    return targets


def require_labels(y: Any) -> None:
    """Refuse the missing values that conversion to an array would hide."""
    missing = np.ravel(np.ma.getmask(y))
    if is_frame(table := series_as_frame(y)):
        nulls = [series.is_null().to_numpy() for series in as_frame(table, "y").iter_columns()]
        missing = np.any(nulls, axis=0)
    if missing.any():
        raise ValueError(
            f"Input y contains NaN or a missing label, first in row {missing.argmax()}."
        )


def class_labels(y: Any, n_rows: int) -> tuple[Array, Array]:
    """The sorted classes, and each row's place among them."""
    y = in_memory(y)
    if not (type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind != "c"):
        require_labels(y)
        y = column_or_1d(y, warn=True)
    require_length(y, "y", n_rows)
    if y.dtype.kind in "iu" and 0 <= y.min() <= y.max() < 256:  # the usual labels need no sorting
        seen = np.bincount(y.astype(np.intp, copy=False)) > 0
        return np.flatnonzero(seen).astype(y.dtype), (seen.cumsum() - 1).astype(np.uint8)[y]
    try:
        classes = np.unique(y)
    except TypeError:
        kinds = sorted({type(label).__name__ for label in y})
        raise ValueError(
            f"y mixes labels of types {listing(kinds)}; some may be missing."
        ) from None
    if classes.dtype == object and all(isinstance(label, Real | np.bool_) for label in classes):
        classes = np.array(classes.tolist())
        y = np.array(y.tolist())
    if classes.dtype.kind == "f":
        finite_reals(y, "y")
        if (classes % 1).any():
            raise ValueError(
                "Unknown label type: continuous. A classifier needs discrete classes; "
                "for a numeric target use MAPLinearRegression."
            )
    return classes, np.searchsorted(classes, y).astype(np.min_scalar_type(len(classes)))
