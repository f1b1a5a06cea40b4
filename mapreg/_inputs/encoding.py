"""X with its categories as codes: a sparse matrix with a column for each coefficient."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import validate_data

from mapreg._inputs import categories
from mapreg._inputs.arrays import checked_names, features
from mapreg._inputs.design import encoded
from mapreg._inputs.factors import factor_of
from mapreg._inputs.frames import (
    as_frame,
    is_dask,
    is_frame,
    require_collected,
    sample_of,
)
from mapreg._inputs.weights import row_weights
from mapreg._terms.columns import Columns, listing
from mapreg._terms.term import Unseen


def columns_of(estimator: Any) -> Columns:
    own = vars(estimator)
    return Columns(
        own.get("n_features_in_", 0), own.get("feature_names_in_"), own.get("_levels_", {})
    )


def training_features(estimator: Any, X: Any, reset: bool, sample_weight: Any = None) -> Any:
    """`features`, for rows that may bring new levels. The first rows decide what is a category.

    Dask input is only surveyed, and stands as one row.
    """
    stand_in = one_row(X, {}) if is_dask(X) else X
    if not (hasattr(estimator, "categorical_features") if reset else "_levels_" in vars(estimator)):
        return features(estimator, stand_in, reset)
    choice, earlier = estimator.categorical_features, _earlier_levels(estimator)
    auto = isinstance(choice, str) and choice == "auto"
    frame = sample_of(X) if reset and is_frame(stand_in) else None
    text = {} if frame is None else categories.text_columns(frame)
    if reset and auto and not (text or earlier):
        if isinstance(X, np.ndarray | list):
            categories.require_no_text(_as_table(X), set())
        return features(estimator, stand_in if frame is None or is_dask(X) else frame, reset)
    table = _as_table(X)
    _check_names(estimator, stand_in if is_dask(X) else table, reset)
    columns, listed = columns_of(estimator), set()
    if reset:
        listed = categories.listed_columns(choice, columns, [] if frame is None else frame.columns)
        known = {
            j: earlier[name] for j in range(columns.count) if (name := columns.name(j)) in earlier
        }
        columns = Columns(columns.count, columns.names, known)
    factors = {j: factor_of(table, j) for j in sorted({*columns.levels, *listed, *text})}
    if reset and isinstance(table, np.ndarray):
        categories.require_no_text(table, set(factors))
    if not factors:
        return features(estimator, stand_in, reset)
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
    if frame is not None:
        estimator._frame_library_ = str(frame.implementation)
    if is_dask(X):
        return encoded(one_row(X, columns.levels), columns)[0]
    return encoded(table, columns, factors)[0]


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
    for new in unseen:
        if weights is None or weights[new.rows].any():
            name, levels = columns_of(estimator).name(new.column), listing(new.levels)
            raise ValueError(f"These are not the training rows: {name!r} holds {levels}.")
    return X


def _as_table(X: Any) -> Any:
    """Something with columns to pick, in which text and numbers keep their own types."""
    if is_dask(X) or isinstance(X, np.ndarray):
        return X
    if is_frame(X):
        return as_frame(X)
    require_collected(X)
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
    if hasattr(X, "columns"):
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
