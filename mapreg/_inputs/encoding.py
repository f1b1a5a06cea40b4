"""Find the categories of X and their levels, and give X as the design of those terms."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mapreg._inputs import categories, formulas
from mapreg._inputs.alerts import changed
from mapreg._inputs.arrays import features
from mapreg._inputs.column_names import checked_columns
from mapreg._inputs.design import design_of, encoded
from mapreg._inputs.factors import Factor, factor_of
from mapreg._inputs.frames import as_table, is_dask, is_frame, sample_of
from mapreg._inputs.model_frame import positions_in
from mapreg._inputs.weights import row_weights
from mapreg._terms.columns import Columns, listing
from mapreg._terms.terms import Unseen


class Coding(NamedTuple):
    """What decides which columns are categories, and which levels they have."""

    categorical_features: Any
    prior: Any  # whose keys may name levels that the rows lack
    earlier_levels: Mapping[str, list[Any]]  # by name, those of a posterior that is the prior
    earlier_knots: Mapping[str, list[float]]  # likewise, each smooth's span and centre
    formula: Any


class Encoded(NamedTuple):
    """Rows to predict that are a design already."""

    design: Any


class Features(NamedTuple):
    """Training rows as numbers. One row stands for a Dask collection, which is only surveyed."""

    X: Any
    columns: Columns
    frame_library: str | None = None  # of the frame that the levels came in


def first_features(X: Any, owner: str, coding: Coding | None, sample_weight: Any) -> Features:
    """The first training rows, which decide what is a category. Without `coding`, nothing is."""
    if coding and coding.formula is not None:
        X = as_table(X)
        choice, prior, levels, knots, text = coding
        weights = None if is_dask(X) else row_weights(sample_weight, X.shape[0])
        applied = formulas.first_columns(X, text, choice, prior, {**levels, **knots}, weights)
        return _of_formula(applied, str(X.implementation) if is_frame(X) else None)
    stand_in = _zeros(X, {}) if is_dask(X) else X
    if coding is None:
        return Features(*features(stand_in, owner))
    choice, _, earlier, *_ = coding
    frame = sample_of(X) if is_frame(stand_in) else None
    text = {} if frame is None else categories.text_columns(frame)
    if isinstance(choice, str) and choice == "auto" and not (text or earlier):
        if isinstance(X, np.ndarray | list):
            table = as_table(X)
            categories.require_no_text(table, range(table.shape[-1] if table.ndim else 0))
        return Features(*features(stand_in if frame is None or is_dask(X) else frame, owner))
    table = as_table(X)
    columns = checked_columns(stand_in if is_dask(X) else table, owner, None)
    listed = categories.listed_columns(choice, columns, [] if frame is None else frame.columns)
    known = {j: earlier[name] for j in range(columns.count) if (name := columns.name(j)) in earlier}
    factors = {j: factor_of(table, j) for j in sorted({*known, *listed, *text})}
    if isinstance(table, np.ndarray):
        categories.require_no_text(table, (j for j in range(columns.count) if j not in factors))
    if not factors:
        return Features(*features(stand_in, owner))
    unlisted = {j: factors[j] for j in sorted(text.keys() - listed - known.keys())}
    for j, factor in unlisted.items():
        if not text[j]:
            categories.require_words(factor, columns.name(j))
    found = _with_levels(table, replace(columns, levels=known), factors, coding, sample_weight)
    if not is_dask(X):
        categories.warn_of_identifiers(unlisted, found.columns, coding.prior)
    return found._replace(frame_library=None if frame is None else str(frame.implementation))


def further_features(
    X: Any, owner: str, fitted: Columns, coding: Coding | None, sample_weight: Any
) -> Features:
    """More training rows, with the `fitted` columns. They may bring new levels."""
    if (coding and coding.formula) != (fitted.formula and fitted.formula.text):
        raise ValueError(changed("formula"))
    if coding and fitted.formula:
        X = as_table(X)
        weights = None if is_dask(X) else row_weights(sample_weight, X.shape[0])
        return _of_formula(formulas.further_columns(X, fitted, coding.prior, weights), None)
    stand_in = _zeros(X, {}) if is_dask(X) else X
    if coding is None or not fitted.levels:
        return Features(*features(stand_in, owner, fitted))
    table = as_table(X)
    checked_columns(stand_in if is_dask(X) else table, owner, fitted)
    factors = {j: factor_of(table, j) for j in sorted(fitted.levels)}
    return _with_levels(table, fitted, factors, coding, sample_weight)


def _of_formula(applied: formulas.Applied, frame_library: str | None) -> Features:
    return Features(design_of(applied.frame, applied.columns)[0], applied.columns, frame_library)


def _with_levels(
    table: Any, columns: Columns, factors: dict[int, Factor], coding: Coding, sample_weight: Any
) -> Features:
    if sample_weight is not None:
        weights = row_weights(sample_weight, table.shape[0])
        factors |= {j: replace(factor, weights=weights) for j, factor in factors.items()}
    columns = categories.with_levels(columns, factors, coding.prior)
    if is_dask(table):
        return Features(encoded(_zeros(table, columns.levels), columns)[0], columns)
    return Features(encoded(table, columns, factors)[0], columns)


def new_features(X: Any, owner: str, fitted: Columns) -> tuple[Any, list[Unseen]]:
    """Rows to predict. A level that training did not see has no entry."""
    if isinstance(X, Encoded):
        return X.design, []
    if not fitted.encodes or is_dask(X):
        return features(X, owner, fitted)[0], []
    table = as_table(X)
    return encoded(table, fitted if fitted.formula else checked_columns(table, owner, fitted))


def known_features(X: Any, owner: str, fitted: Columns, sample_weight: Any) -> Any:
    """The rows that a model was fitted on."""
    X, unseen = new_features(X, owner, fitted)
    weights = row_weights(sample_weight, X.shape[0])
    for new in unseen:
        if weights is None or weights[new.rows].any():
            raise ValueError(
                f"These are not the training rows: {fitted.name(new.column)!r} holds "
                f"{listing(new.levels)}."
            )
    return X


def one_row(X: Any, fitted: Columns) -> Any:
    """A row that stands for a Dask collection, whose columns are checked with it."""
    if fitted.formula is None:
        return _zeros(X, fitted.levels)
    positions_in(X, fitted.formula)
    return Encoded(np.zeros((1, fitted.width)))  # no one value suits every function


def _zeros(X: Any, levels: dict[int, list[Any]]) -> Any:
    """A row with a Dask collection's columns: zeros, and each category's first level."""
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
