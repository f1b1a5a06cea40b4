"""What every stream offers. A stream never changes: each step returns a new one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from mapreg._inputs.weight_type import Weighting
from mapreg._likelihoods import Family
from mapreg._streams.kept_rows import MAX_BYTES
from mapreg._typing import Array

UNSETTLED = (
    "The first rows of this stream say too little for so many coefficients, as when events are "
    "rare or the order is sorted, and {}. They now count only near their own mode, so the stream "
    "may end a standard deviation or more from the fit of all the rows. {}"
)
UNSETTLED_BY = {
    "saving": UNSETTLED.format(
        "a saved copy holds only their sums", "Save it later, or go on from the model in memory."
    ),
    "size": UNSETTLED.format(
        f"no more than {MAX_BYTES >> 20} MB of them are kept",
        "Start with a larger chunk, or use fit, which takes memory maps and Dask.",
    ),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Stream(ABC):
    """What is kept of the rows so far. It is saved under the names of its fields.

    A chunk passes through these methods in order, and then through the subclass's `updated`.
    """

    intercept: bool
    y_ndim: int  # of the first rows, which decides the shape of `coef_`

    @abstractmethod
    def times(self, factor: float) -> Self:
        """With every row's weight multiplied by `factor`."""

    @abstractmethod
    def widened(self, places: Array, width: int) -> Self:
        """With its columns at `places` among `width`. The others are levels that are new."""

    @abstractmethod
    def as_precisions(self, weighting: Weighting, likelihood: Family) -> Self:
        """With the weights so far, which were fitted as copies, taken for precisions."""

    @abstractmethod
    def without_rows(self) -> Self:
        """With sums alone, as it is to be saved."""

    @property
    def can_refit(self) -> bool:
        """Whether the next chunk will refit all its rows, so that the likelihood may change."""
        return False

    @property
    def estimates_parameter(self) -> bool:
        """Whether the likelihood's dispersion, shape or scale was left to it, or may still be."""
        return True
