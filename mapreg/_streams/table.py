"""A few numbers for each of many coefficients, most of which a stream never meets."""

from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np

from mapreg._typing import Array


class Overwritten(NamedTuple):
    """What some slots held before the `newer` table was written over them."""

    slots: Array
    columns: Array
    newer: "Table"


class Table:
    """A matrix with a column for each coefficient. Only those that were written take memory.

    `slots` says where each is among the `stored` ones, of which the first stays zero.

    A table never changes as its readers see it, though an update costs only what it writes. The new
    table takes the arrays over, and the old one notes what they held (Baker 1991). So a thread can
    predict from one while another updates it, and an update that fails loses nothing.
    """

    def __init__(self, height: int, size: int) -> None:
        self.slots = np.zeros(size, dtype=np.uint32)
        self.stored = np.zeros((height, 1))
        self.count = 1  # of the stored columns that are in use
        self.overwritten: Overwritten | None = None

    @property
    def height(self) -> int:
        return len(self.stored)

    @property
    def size(self) -> int:
        return len(self.slots)

    @classmethod
    def of(cls, size: int, places: Array, rows: Array) -> Self:
        """The table with these `rows` at these `places`, as `entries` gives them."""
        return cls(rows.shape[1], size).updated(places, rows.T)

    @classmethod
    def from_plain(cls, state: dict[str, Any]) -> Self:
        return cls.of(**state)

    def to_plain(self) -> dict[str, Any]:
        """Only the columns that rows have informed. The last number of each is its age."""
        places, rows = self.entries()
        informed = rows[:, :-1].any(axis=1)
        return {"size": self.size, "places": places[informed], "rows": rows[informed]}

    def entries(self) -> tuple[Array, Array]:
        """The places that were written, and a row for each."""
        places = np.flatnonzero(self._slots_at(slice(None)))
        return places, self.take(places).T.copy()

    def take(self, places: Array | slice) -> Array:
        slots = self._slots_at(places)
        columns = self.stored.take(slots, axis=1)
        # A writer leaves its note first, so a read that it may have touched finds the note here.
        return columns if self.overwritten is None else self._restored().take(slots, axis=1)

    def _slots_at(self, places: Array | slice) -> Array:
        slots = np.array(self.slots[places])
        slots[slots >= self.count] = 0  # those belong to a newer table
        return slots

    def _restored(self) -> Array:
        """The stored columns as they were before any newer table wrote over them."""
        stored = self.stored[:, : self.count].copy()
        notes = []
        table = self
        while table.overwritten is not None:
            notes.append(table.overwritten)
            table = table.overwritten.newer
        for slots, columns, _ in reversed(notes):
            stored[:, slots[slots < self.count]] = columns[:, slots < self.count]
        return stored

    def updated(self, places: Array, columns: Array) -> Self:
        """The table with these columns at these distinct places."""
        if self.overwritten is not None:
            return self.of(self.size, *self.entries()).updated(places, columns)
        newer = copy(self)
        slots = self.slots[places].astype(np.intp)
        known = slots[slots > 0]
        fresh = np.flatnonzero(slots == 0)
        self.overwritten = Overwritten(known, self.stored.take(known, axis=1), newer)
        newer.count += len(fresh)
        if newer.count > (room := self.stored.shape[1]):
            more = max(newer.count, min(2 * room, self.size + 1)) - room
            newer.stored = np.pad(self.stored, [(0, 0), (0, more)])
        newer.slots[places[fresh]] = slots[fresh] = np.arange(self.count, newer.count)
        for stored, row in zip(newer.stored, columns, strict=True):  # quicker than all at once
            stored[slots] = row
        return newer
