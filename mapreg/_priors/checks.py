"""The coefficients that a prior covers, against which it checks its arguments."""

from typing import Any, NamedTuple

import numpy as np

from mapreg._typing import Array


class Coverage(NamedTuple):
    """The coefficients that a prior's key matches."""

    subject: str  # how an error names the prior
    inputs: Array  # the column of X of each coefficient
    names: Array | None
    positive: bool  # whether the estimator bounds them below by zero

    def error(self, complaint: str) -> ValueError:
        return ValueError(f"{self.subject} {complaint}")

    def numbers(self, value: Any, argument: str) -> Array:
        """An argument as one number, or as one for each coefficient."""
        count = len(self.inputs)
        if has_labels(value):
            value = self.by_label(value, argument)
        if np.ma.is_masked(value):
            raise self.error(f"has a {argument} with masked entries. Fill them in.")
        try:
            if np.asarray(value).dtype.kind not in "fiubO":
                raise TypeError
            values = np.array(value, dtype=float)
        except (TypeError, ValueError):
            kinds = "a number, an array, 'evidence' or None" if argument == "scale" else "numeric"
            raise self.error(f"has {argument}={value!r}, which must be {kinds}.") from None
        if values.shape not in ((), (count,)):
            raise self.error(
                f"has a {argument} of shape {values.shape}, but covers {count} columns. "
                f"Give one number, or an array of length {count}."
            )
        return values

    def by_label(self, series: Any, argument: str) -> Any:
        """The rows of a series or frame whose labels are the coefficients' names."""
        if self.names is None:
            fault = "X has no column names of text to match them with"
        elif lacking := [name for name in self.names if name not in series.index]:
            fault = f"it lacks the column {lacking[0]!r}"
        elif len(matched := series.loc[self.names]) > len(self.names):
            fault = "some are repeated"
        else:
            return matched
        raise self.error(
            f"has a {argument} with labels, but {fault}. Label it with X's column "
            "names, or pass its .to_numpy() to go by position."
        )


def has_labels(value: Any) -> bool:
    """Whether it is a pandas series or frame whose index is not just 0, 1, 2 and so on."""
    return hasattr(value, "loc") and value.index.tolist() != list(range(len(value)))
