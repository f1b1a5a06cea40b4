"""All that is asked of Dask: line blocks up, reduce over them, and map over them."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from mapreg._inputs.arrays import require_length
from mapreg._inputs.frames import is_dask, rows_of
from mapreg._progress import Meter


def aligned(X: Any, y: Any, weights: Any) -> tuple[int, list[tuple[Any, ...]]]:
    """The number of rows, and each block of X with its y and weights, led by its first row.

    X stays as it is cut, and the others are cut to match. Unknown lengths cost one pass.
    """
    import dask

    blocks, lengths = zip(*map(_blocks, (X, y, weights)), strict=True)
    lengths = dask.compute(*lengths)
    edges = np.cumsum([0, *lengths[0]]).tolist()
    if not edges[-1]:
        raise ValueError("X has no rows.")
    spans = [(k, start, edges[k + 1]) for k, start in enumerate(edges[:-1]) if edges[k + 1] > start]
    columns = [[start for _, start, _ in spans], [blocks[0][k] for k, _, _ in spans]]
    for name, values, pieces, sizes in zip(
        ("y", "sample_weight"), (y, weights), blocks[1:], lengths[1:], strict=True
    ):
        if isinstance(values, Real | None):
            columns.append([values] * len(spans))
            continue
        require_length(range(sum(sizes)), name, edges[-1])
        starts = np.cumsum([0, *sizes])
        columns.append([_between(pieces, starts, start, stop) for _, start, stop in spans])
    return edges[-1], list(zip(*columns, strict=True))


def _blocks(values: Any) -> tuple[list[Any], list[Any]]:
    """Runs of whole rows, and their lengths, which may be lazy too.

    The graphs are left unoptimised so that what X and y share is computed once in a pass.
    """
    import dask

    if isinstance(values, Real | None):
        return [], []
    if not is_dask(values):
        return [values if hasattr(values, "iloc") else np.asanyarray(values)], [len(values)]
    sizes = [np.nan] * values.npartitions
    if hasattr(values, "chunks"):
        sizes = values.chunks[0]
        values = _whole_rows(values)
    delayed = values.to_delayed(optimize_graph=False)
    blocks = delayed if isinstance(delayed, list) else delayed.ravel().tolist()
    pairs = zip(blocks, sizes, strict=True)
    return blocks, [dask.delayed(_length)(b) if np.isnan(n) else n for b, n in pairs]


def _whole_rows(array: Any) -> Any:
    return array.rechunk({1: -1}) if array.ndim == 2 and array.numblocks[1] > 1 else array


def _length(block: Any) -> int:
    return int(block.shape[0])


def _between(blocks: list[Any], edges: Any, start: int, stop: int) -> Any:
    """The rows from `start` to `stop` of blocks that begin at `edges`."""
    import dask

    pieces = []
    for k in range(edges.searchsorted(start, "right") - 1, edges.searchsorted(stop)):
        if is_dask(blocks[k]) and start <= edges[k] < edges[k + 1] <= stop:
            pieces.append(blocks[k])
        elif edges[k] < edges[k + 1]:
            cut = dask.delayed(rows_of) if is_dask(blocks[k]) else rows_of
            pieces.append(cut(blocks[k], max(start - edges[k], 0), stop - edges[k]))
    return pieces[0] if len(pieces) == 1 else dask.delayed(_concatenate)(*pieces)


def _concatenate(*pieces: Any) -> Any:
    if hasattr(pieces[0], "iloc"):
        import pandas as pd

        return pd.concat(pieces)
    module: Any = np.ma if any(map(np.ma.isMaskedArray, pieces)) else np
    return module.concatenate(pieces)


def reduce(
    read: Callable[..., Any], merge: Callable[[Any, Any], Any], parts: list[Any], meter: Meter
) -> Any:
    """Read every part where it is, and merge in a fixed tree, so that every run gives the same."""
    import dask
    from dask.callbacks import Callback

    summarise = dask.delayed(read, name="summarise")
    join = dask.delayed(merge, name="merge")
    level = [summarise(*part) for part in parts]
    keys = {task.key for task in level}
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        level = [join(*pair) for pair in pairs] + level[len(level) // 2 * 2 :]
    if not meter.shown:
        return level[0].compute()
    with Callback(posttask=lambda key, *_: meter() if key in keys else None):
        total = level[0].compute()
    while meter.count < len(parts):  # a distributed scheduler calls no callbacks
        meter()
    return total


def on_each(function: Callable[[Any], Any], X: Any, count: int | None = None) -> list[Any]:
    """The function of each block of X's rows, or of the first `count`, in one pass."""
    import dask

    task = dask.delayed(function)
    return list(dask.compute(*map(task, _blocks(X)[0][:count])))


def paired(predict: Callable[[Any], Any], X: Any, y: Any, weights: Any) -> list[Any]:
    """The predictions, y and the weights in memory.

    They come from one pass, because a shuffle may order its rows anew each time that it runs.
    """
    import dask

    lazy = dask.delayed(predict, name="predict")
    parts = dask.compute(*([lazy(block), *rest] for _, block, *rest in aligned(X, y, weights)[1]))
    columns = zip(*parts, strict=True)
    return [
        rows[0] if isinstance(rows[0], Real | None) else _concatenate(*rows) for rows in columns
    ]


def mapped(predict: Callable[[Any], Any], X: Any, row: Any) -> Any:
    """A lazy array of `predict` on each block of X, or a tuple if it gives one for this `row`."""
    example = predict(row)
    if isinstance(example, tuple):
        return tuple(
            mapped(lambda rows, k=k: predict(rows)[k], X, row)  # type: ignore[misc]
            for k in range(len(example))
        )
    on_block = partial(_predict_block, predict, example)
    if hasattr(X, "columns"):
        flat = X.map_partitions(on_block, meta=example[:0], enforce_metadata=False)
        return flat.map_blocks(np.asarray, chunks=_chunks(flat, example), meta=example[:0])
    X = _whole_rows(X)
    dropped = [1] if example.ndim == 1 else []
    return X.map_blocks(on_block, chunks=_chunks(X, example), drop_axis=dropped, meta=example[:0])


def _chunks(array: Any, example: Any) -> tuple[Any, ...]:
    return (array.chunks[0], *((size,) for size in example.shape[1:]))


def _predict_block(predict: Callable[[Any], Any], example: Any, rows: Any) -> Any:
    return predict(rows) if rows.shape[0] else example[:0]
