"""Read X's columns, or check them against those of a fit, by scikit-learn's rules."""

from functools import cache
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from mapreg._inputs.frames import as_frame, is_frame
from mapreg._terms.columns import Columns, listing
from mapreg._typing import Array


def checked_columns(X: Any, owner: str, fitted: Columns | None) -> Columns:
    """X's columns, which must be the `fitted` ones if there are any.

    `owner` is the name of the estimator, for messages.
    """
    record = _record_class(owner)()
    if is_frame(X):
        frame = as_frame(X)
        _require_order(frame.columns, None if fitted is None else fitted.names)
        X = frame.to_native()
    elif X.ndim != 2:
        raise ValueError(f"Expected 2D array, got {X.ndim}D array instead. Reshape your data.")
    if fitted is None:
        validate_data(record, X, skip_check_array=True)
        return Columns(record.n_features_in_, getattr(record, "feature_names_in_", None))
    record.feature_names_in_ = fitted.names
    if fitted.count:  # it is 0 if the coefficients were set by hand
        record.n_features_in_ = fitted.count
    validate_data(record, X, reset=False, skip_check_array=True)
    return fitted


@cache
def _record_class(owner: str) -> type:
    """`validate_data` reads and writes an estimator, and names its class in messages."""
    return type(owner, (BaseEstimator,), {})


def _require_order(columns: list[Any], fitted: Array | None) -> None:
    if fitted is not None and columns != list(fitted) and set(columns) == set(fitted):
        moved = [name for name, known in zip(columns, fitted, strict=True) if name != known]
        raise ValueError(
            "The feature names should match those that were passed during fit.\n"
            "Feature names must be in the same order as they were in fit.\n"
            f"These are out of place: {listing(moved)}. Pass X[model.feature_names_in_]."
        )
