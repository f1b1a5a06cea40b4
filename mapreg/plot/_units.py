"""What `standardize=True` multiplies each coefficient by."""

from typing import Any

import numpy as np

from mapreg._typing import Array

PER_DEVIATION = " per standard deviation of the column"


def deviations(model: Any) -> Array:
    """Return the standard deviation of each coefficient's column in the training rows."""
    found = vars(model).get("_deviations_")
    if found is None and hasattr(model, "posterior_"):
        moments = model.posterior_._states[0].column_moments
        found = moments and np.sqrt(moments[1])
    if found is None:
        raise ValueError(
            "standardize needs the spread of the columns, which this model has not kept: its "
            "posterior is diagonal, or an earlier release saved it. Fit it again."
        )
    return np.asarray(found)
