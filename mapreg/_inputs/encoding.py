"""X with its categories as codes: a sparse matrix with a column for each coefficient."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.validation import validate_data

from mapreg._inputs import categories
from mapreg._inputs.arrays import checked_names, features, matrix
from mapreg._inputs.categories import Factor, factor_of
from mapreg._inputs.frames import frame_values, is_dask, is_frame
from mapreg._inputs.weights import row_weights
from mapreg._matrix.coded import with_codes
from mapreg._priors.columns import Columns, listing
from mapreg._typing import Array


class Unseen(NamedTuple):
    """The levels of one column that have no coefficient, and a mask of their rows."""

    column: int
    levels: list[Any]
    rows: Array


def columns_of(estimator: Any) -> Columns:
    own = vars(estimator)
    return Columns(
        own.get("n_features_in_", 0), own.get("feature_names_in_"), own.get("_levels_", {})
    )


def training_features(estimator: Any, X: Any, reset: bool, sample_weight: Any = None) -> Any:
    """`features`, for rows that may bring new levels. The first rows decide what is a category.

    Dask input is only surveyed, and stands as one row.
    """
    choice, earlier = getattr(estimator, "categorical_features", None), _earlier_levels(estimator)
    auto = isinstance(choice, str) and choice == "auto"
    possible = hasattr(estimator, "categorical_features") and (earlier or is_frame(X) or not auto)
    if not (possible if reset else "_levels_" in vars(estimator)):
        return features(estimator, one_row(X, {}) if is_dask(X) else X, reset)
    table = _as_table(X)
    text = categories.text_columns(table) if reset else {}
    if reset and auto and not (text or earlier):
        return features(estimator, one_row(X, {}) if is_dask(X) else X, reset)
    _check_names(estimator, one_row(X, {}) if is_dask(X) else table, reset)
    columns, listed = columns_of(estimator), set()
    if reset:
        listed = categories.listed_columns(
            choice, columns, list(table.columns) if is_frame(X) else []
        )
        known = {
            j: earlier[name] for j in range(columns.count) if (name := columns.name(j)) in earlier
        }
        columns = Columns(columns.count, columns.names, known)
    factors = {
        j: factor_of(table, j, columns.name(j)) for j in sorted({*columns.levels, *listed, *text})
    }
    if not factors:
        return features(estimator, one_row(X, {}) if is_dask(X) else X, reset)
    for j in sorted(text.keys() - listed - columns.levels.keys()):
        if not text[j]:
            categories.require_words(factors[j], columns.name(j))
        if not is_dask(X):
            categories.warn_of_identifiers(factors[j], columns.name(j))
    if sample_weight is not None:
        weights = row_weights(sample_weight, table.shape[0])
        factors = {j: replace(own, weights=weights) for j, own in factors.items()}
    columns = categories.with_levels(columns, factors, estimator._prior())
    estimator._levels_ = columns.levels
    if is_dask(X):
        return encoded(one_row(X, columns.levels), columns)[0]
    return encoded(table, columns, factors.pop)[0]


def new_features(estimator: Any, X: Any) -> tuple[Any, list[Unseen]]:
    """`features`, for rows to predict. A level that training did not see has no entry."""
    if "_levels_" not in vars(estimator) or is_dask(X):
        return features(estimator, X, reset=False), []
    table = _as_table(X)
    _check_names(estimator, table, reset=False)
    return encoded(table, columns_of(estimator))


def known_features(estimator: Any, X: Any, sample_weight: Any) -> Any:
    """`features`, for the rows that the model was fitted on."""
    X, unseen = new_features(estimator, X)
    weights = row_weights(sample_weight, X.shape[0])
    for column, levels, rows in unseen:
        if weights is None or weights[rows].any():
            name = columns_of(estimator).name(column)
            raise ValueError(f"These are not the training rows: {name!r} holds {listing(levels)}.")
    return X


def encoded(
    X: Any, columns: Columns, factor_at: Callable[[int], Factor] | None = None
) -> tuple[Any, list[Unseen]]:
    """Its memory is an index and a value for each cell of X, however many levels there are."""
    (n_rows, count), starts = X.shape, columns.inputs.searchsorted(np.arange(columns.count))
    if not n_rows:
        raise ValueError("X has no rows.")
    numeric = [j for j in range(count) if j not in columns.levels]
    numbers = _numbers(X, numeric) if numeric else np.empty((n_rows, 0))
    slots = sorted(columns.levels) if sparse.issparse(numbers) else list(range(count))
    places = np.empty((n_rows, len(slots)), np.int32 if n_rows * count < 2**31 else np.int64)
    values, unseen = np.ones(places.shape), []
    if not sparse.issparse(numbers):
        places[:, numeric], values[:, numeric] = starts[numeric], numbers
    for column, levels in columns.levels.items():
        name, slot = columns.name(column), slots.index(column)
        factor = factor_at(column) if factor_at else factor_of(X, column, name)
        known = {level: place for place, level in enumerate(levels)}
        found = np.array([known.get(value, -1) for value in factor.values])
        places[:, slot] = (starts[column] + found.clip(0)).astype(places.dtype)[factor.codes]
        if found.min() < 0 and (rows := (found < 0)[factor.codes]).any():
            new = [factor.values[code] for code in np.unique(factor.codes[rows])]
            categories.require_same_type(new, levels, name)
            values[rows, slot] = 0
            unseen.append(Unseen(column, new, rows))
    codes = with_codes(places, values, columns.width)
    if not sparse.issparse(numbers):
        return codes, unseen
    rest = sparse.csr_array(numbers, dtype=float)
    rest = sparse.csr_array((rest.data, starts[numeric][rest.indices], rest.indptr), codes.shape)
    return rest + sparse.csr_array(codes), unseen


def _numbers(X: Any, chosen: list[int]) -> Any:
    if is_frame(X):
        return matrix(frame_values(X.iloc[:, chosen] if hasattr(X, "iloc") else X[:, chosen]), None)
    return matrix(X[:, chosen], None)


def _as_table(X: Any) -> Any:
    """Something with columns to pick, in which text and numbers keep their own types."""
    if is_frame(X) or is_dask(X) or isinstance(X, np.ndarray):
        return X
    return X.tocsc() if sparse.issparse(X) else np.asarray(X, dtype=object)


def _check_names(estimator: Any, X: Any, reset: bool) -> None:
    if is_frame(X):
        checked_names(estimator, X, reset)
    elif X.ndim != 2:
        raise ValueError(f"Expected 2D array, got {X.ndim}D array instead. Reshape your data.")
    else:
        validate_data(estimator, X, reset=reset, skip_check_array=True)


def _earlier_levels(estimator: Any) -> dict[str, list[Any]]:
    """Those of a posterior that serves as the prior, by column name."""
    return getattr(getattr(estimator, "prior", None), "_levels", {})


def one_row(X: Any, levels: dict[int, list[Any]]) -> Any:
    """A row that stands for a Dask collection: zeros, and each category's first level."""
    if is_frame(X):
        import pandas as pd

        return pd.DataFrame(
            [[levels.get(j, [0.0])[0] for j in range(len(X.columns))]], None, X.columns
        )
    if X.ndim != 2:
        raise ValueError(
            f"Expected 2D array, got {X.ndim}D array instead. For one column, pass X[:, None]."
        )
    if np.isnan(X.shape[1]):
        raise ValueError("The number of X's columns is unknown. Call X.compute_chunk_sizes().")
    row = [levels.get(j, [0.0])[0] for j in range(X.shape[1])]
    return np.array([row], dtype=object if levels else float)
