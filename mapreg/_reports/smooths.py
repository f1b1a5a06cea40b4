"""What a summary says of a formula's smooths, in place of their coefficients."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mapreg._posterior.marginals import Marginals
from mapreg._reports.mixed import rows_of
from mapreg._reports.statistics import partial_df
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
            "effective_df": np.nan
            if part.separated
            else partial_df(part, part.layout.places(coefficients)),
            "rows": rows_of(part, coefficients, weights),
        }
