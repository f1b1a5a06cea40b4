"""Read the events and the times of a survival model's y."""

from typing import Any

import numpy as np

from mapreg._inputs.frames import as_frame, in_memory, is_frame
from mapreg._typing import Array

FORM = (
    "y must be a structured array or a data frame with two fields: a boolean one, which is True "
    "where the event was seen and False where the time is censored, and one for the time."
)


def event_and_time(y: Any) -> tuple[Array, Any]:
    """The two fields, in either order and under any names."""
    y = in_memory(y)
    fields: list[Any] = []
    if is_frame(y):
        columns = list(as_frame(y, "y").iter_columns())
        if missing := [column for column in columns if column.is_null().any()]:
            row = missing[0].is_null().to_numpy().argmax()
            raise ValueError(f"Input y contains NaN in {missing[0].name!r}, first in row {row}.")
        fields = [column.to_numpy() for column in columns]
    elif isinstance(y, np.ndarray) and y.ndim == 1 and y.dtype.names:
        fields = [y[name] for name in y.dtype.names]
    fields = [np.array(each.tolist()) if each.dtype == object else each for each in fields]
    is_event = [each.dtype == bool for each in fields]
    if sorted(is_event) != [False, True]:
        hint = " Say which code is an event, as in status == 1." * (is_event == [False, False])
        raise ValueError(FORM + hint)
    event, time = fields if is_event[0] else fields[::-1]
    if np.ma.is_masked(event):
        raise ValueError("Input y contains a missing event.")
    return event, time
