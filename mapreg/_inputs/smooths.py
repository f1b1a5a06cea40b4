"""Where a smooth has its knots, and its level. The first training rows decide both."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mapreg._inputs import dask_blocks
from mapreg._inputs.alerts import warn
from mapreg._inputs.frames import as_table, is_dask
from mapreg._inputs.model_frame import NamedColumns
from mapreg._terms.expressions import columns_in
from mapreg._terms.formula.definitions import Definition
from mapreg._terms.splines import cubic_basis
from mapreg._typing import Array

FAR = 0.25  # beyond a smooth's knots, as a share of their span


def with_knots(term: Definition, inputs: NamedColumns, X: Any, earlier: Any) -> Definition:
    """`inputs` hold X, or the rows that stand for it. `earlier` is a span and then a centre."""
    if not term.size:
        return term
    if earlier and len(earlier) == 2 + term.size:
        return replace(term, span=tuple(earlier[:2]), centre=tuple(earlier[2:]))
    values = _values(term, inputs)
    low, high = float(values.min()), float(values.max())
    if not (((values > low) & (values < high)).any() and high - low < np.inf):
        raise ValueError(
            f"The smooth {term.name} needs three different values or more, and these rows have "
            "fewer. Use the column as it is."
        )
    term = replace(term, span=(low, high))
    if is_dask(X):
        sums = np.sum(dask_blocks.on_each(partial(_block_sums, term, inputs.positions), X), axis=0)
    else:
        sums = _sums(term, inputs)
    return replace(term, centre=tuple((sums / sums.sum()).tolist()))


def warn_if_far(term: Definition, inputs: NamedColumns) -> None:
    low, high = term.span
    values = _values(term, inputs)
    if max(low - values.min(), values.max() - high) > FAR * (high - low):
        warn(
            f"The first rows fixed the knots of {term.name} from {low:g} to {high:g}, and these "
            f"run from {values.min():g} to {values.max():g}. Beyond its knots a smooth is "
            "straight. Start afresh, with first rows that cover the whole range."
        )


def _values(term: Definition, inputs: NamedColumns) -> Array:
    values = inputs.computed(term.steps, term.name)
    return values if inputs.weights is None else values[inputs.weights > 0]


def _sums(term: Definition, inputs: NamedColumns) -> Array:
    basis = cubic_basis(inputs.computed(term.steps, term.name), term.size, *term.span)
    return np.asarray(basis.sum(axis=0) if inputs.weights is None else inputs.weights @ basis)


def _block_sums(term: Definition, positions: dict[str, int], block: Any) -> Array:
    inputs = NamedColumns(as_table(block), positions, list(dict.fromkeys(columns_in(term.steps))))
    return _sums(term, inputs) if len(block) else np.zeros(term.size)
