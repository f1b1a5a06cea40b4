"""A few numbers for each of many coefficients, most of which a stream never meets."""

from typing import Self

import numpy as np

from mapreg._typing import Array


class Table:
    """A matrix with a column for each coefficient. Only those that were written take memory.

    `slots` says where each is among the `stored` ones, of which the first stays zero.
    """

    def __init__(self, height: int, size: int) -> None:
        self.slots, self.stored = np.zeros(size, dtype=np.uint32), np.zeros((height, 1))
        self.count = 1  # of the stored columns that are in use

    @property
    def height(self) -> int:
        return len(self.stored)

    @property
    def size(self) -> int:
        return len(self.slots)

    @classmethod
    def of(cls, size: int, places: Array, rows: Array) -> Self:
        """From what `entries` gives."""
        table = cls(rows.shape[1], size)
        table.put(places, rows.T)
        return table

    def entries(self) -> tuple[Array, Array]:
        """The places that were written, and a row for each."""
        places = np.flatnonzero(self.slots)
        return places, self.take(places).T.copy()

    def take(self, places: Array | slice) -> Array:
        return self.stored.take(self.slots[places], axis=1)

    def put(self, places: Array, columns: Array) -> None:
        """Write at distinct places. Wherever it is interrupted, it can be done again or undone."""
        slots = self.slots[places].astype(np.intp)
        if len(new := np.flatnonzero(slots == 0)):
            first, self.count = self.count, self.count + len(new)
            if self.count > (room := self.stored.shape[1]):
                more = max(self.count, min(2 * room, self.size + 1)) - room
                self.stored = np.pad(self.stored, [(0, 0), (0, more)])
            self.slots[places[new]] = slots[new] = np.arange(first, self.count)
        for stored, own in zip(self.stored, columns, strict=True):  # quicker than all at once
            stored[slots] = own
