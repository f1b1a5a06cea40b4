"""A stream as plain data. It has no rows, and no matrix that the saved posterior has too."""

from dataclasses import replace
from typing import Any

import numpy as np

from mapreg._fit.model import Model
from mapreg._objective.data import PrecisionSums
from mapreg._posterior.public import Posterior
from mapreg._saving.packing import less_block, packed, unpacked, with_block
from mapreg._saving.schema import plain, typed
from mapreg._streams.diagonal import DiagonalStream
from mapreg._streams.full import Chunk, FullStream
from mapreg._streams.kept_rows import KeptRows
from mapreg._streams.passes import InMemory
from mapreg._streams.past import RowSummary
from mapreg._streams.stream import Stream
from mapreg._typing import Array

MATRICES = ("moments", "products"), ("expansion", "matrix")  # where a past has its large one


def saved_stream(stream: Stream, posterior: Posterior | None) -> Any:
    state = plain(stream.without_rows())
    for part, name in MATRICES if posterior and "past" in state else ():
        if found := state["past"][part]:
            found[name] = less_block(found[name], _matrix_of(posterior))
    return packed(state, {})


def opened_stream(saved: dict[str, Any], posterior: Posterior | None) -> Stream:
    state = unpacked(saved, {})
    if "past" not in state:
        return typed(DiagonalStream, state)
    for part, name in MATRICES:
        if (found := state["past"][part]) and isinstance(found[name], dict):
            found[name] = with_block(found[name]["_borders"], _matrix_of(posterior))
    return typed(FullStream, state)


def summed_old_rows(
    stream: FullStream, model: Model, precision_sums: PrecisionSums | None
) -> FullStream:
    """A young stream of format 3 had only its rows. It needs their sums to be saved again."""
    assert stream.kept is not None
    chunk = Chunk(InMemory(*stream.kept.blocks[0]), precision_sums=precision_sums)
    return replace(stream, kept=KeptRows(RowSummary())).updated(model, chunk, forgets=False)[0]


def _matrix_of(posterior: Posterior | None) -> Array:
    assert posterior is not None
    state = posterior._states[0]
    return next((each for each in (state.root, state.matrix) if each is not None), np.eye(0))
