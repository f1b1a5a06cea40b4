"""What a summary says of a formula's smooths, in place of their coefficients."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mapreg._posterior.marginals import Marginals
from mapreg._reports.mixed import rows_of
from mapreg._terms.columns import Columns


def smooth_terms(
    part: Marginals, columns: Columns, prefix: str, weights: Any
) -> Iterator[dict[str, Any]]:
    """One target's `Summary.smooth_terms`. `weights` give the rows; None if they are contrasts."""
    for j in columns.with_role("smooth"):
        coefficients = columns.coefficients([j])
        yield {
            "term": prefix + columns.name(j),
            "size": len(coefficients),
            "effective_df": np.nan if part.separated else _effective_df(part, coefficients),
            "rows": rows_of(part, coefficients, weights),
        }


def _effective_df(part: Marginals, coefficients: Any) -> float:
    """Their number, less the trace of their prior's precision times their covariance."""
    places = part.layout.places(coefficients)
    places = places[~part.fixed[places]]
    _, covariance, precision, *_ = part.anchored
    shrinkage = precision[places] @ covariance.widths[places] ** 2
    if coupling := part.penalty.coupling:
        rows = np.flatnonzero(abs(coupling.rows[:, places]).sum(axis=1))
        shrinkage += coupling.weights[rows] @ covariance.widths_of(coupling.rows[rows]) ** 2
    return max(float(len(places) - shrinkage), 0.0)
