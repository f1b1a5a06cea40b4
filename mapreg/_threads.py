"""Who has the cores: the passes over X, or BLAS.

scipy's sparse products and numpy's arithmetic use one core, but release the interpreter, so spans
of rows can run side by side. BLAS's threads spin after each call and would compete with them, and
numpy's and scipy's BLAS stall each other in the same way. So a fit holds BLAS to one thread, and
lets go only for a large factor. It uses as many threads as BLAS was allowed, by threadpoolctl or
the environment, and fits that run at the same time share them.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from functools import reduce
from math import inf
from operator import iadd
from threading import Lock, get_ident
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from mapreg._planner.shortcuts import most_threads, worth_any_threads, worth_blas_threads
from mapreg._typing import Array

Part = TypeVar("Part")
Answer = TypeVar("Answer")

_one_core = ContextVar("one_core", default=False)  # true in a part of shared work, or a tiny fit


class _Cores:
    """The state of one process; a forked child has none of its parent's threads."""

    def __init__(self) -> None:
        self.blas = ThreadpoolController().select(user_api="blas")
        self.lock, self.pool = Lock(), ThreadPoolExecutor(os.cpu_count(), "mapreg")
        self.holders: dict[int, Any] = {}  # each thread, and the limit that it must undo
        self.allowed = 1

    def _blas_threads(self) -> int:
        return int(min((own.num_threads for own in self.blas.lib_controllers), default=1))

    def join(self) -> None:
        """Threadpoolctl may heed only one thread's limits, so each thread undoes its own."""
        with self.lock:
            before = self._blas_threads()
            limit = self.blas.limit(limits=1) if before > 1 else None
            if not self.holders:  # if the limit went unheeded, the cores stay with BLAS
                self.allowed = before if limit and self._blas_threads() == 1 else 1
            self.holders[get_ident()] = limit

    def leave(self) -> None:
        with self.lock:
            if limit := self.holders.pop(get_ident()):
                limit.restore_original_limits()


_BY_PROCESS: dict[int, _Cores] = {}


def _cores() -> _Cores:
    """Of two threads that come first at once, both must get the same one."""
    return _BY_PROCESS.get(os.getpid()) or _BY_PROCESS.setdefault(os.getpid(), _Cores())


@contextmanager
def blas_held(entries: float = inf) -> Iterator[None]:
    """Hold BLAS to one thread, and give it back its limit afterwards.

    A fit of an X with few `entries` has no use for any threads, and is spared the trouble.
    """
    with ExitStack() as stack:
        if not worth_any_threads(entries):
            stack.callback(_one_core.reset, _one_core.set(True))
        elif not (_one_core.get() or get_ident() in _cores().holders):
            _cores().join()
            stack.callback(_cores().leave)
        yield


def blas_released(flops: float) -> AbstractContextManager[None]:
    """Give BLAS the cores back for work of this size, unless another fit is running."""
    return _released() if worth_blas_threads(flops) and not _one_core.get() else nullcontext()


@contextmanager
def _released() -> Iterator[None]:
    cores = _cores()
    with ExitStack() as stack:
        if list(cores.holders) == [get_ident()]:
            cores.leave()
            stack.callback(cores.join)
        yield


def count_threads(flops: float) -> int:
    """Into how many parts to cut this work. Other fits do not change it, and so no rounding."""
    if (most := most_threads(flops)) == 1 or _one_core.get():
        return 1
    with blas_held():
        return min(most, _cores().allowed)


def even_spans(length: int, count: int) -> list[slice]:
    if (count := min(count, length)) <= 1:
        return [slice(0, length)]
    return [slice(length * k // count, length * (k + 1) // count) for k in range(count)]


def side_by_side(work: Callable[[Part], Answer], parts: Sequence[Part]) -> list[Answer]:
    """`work` on each part, in this fit's share of the cores."""
    if len(parts) == 1 or _one_core.get():
        return [work(part) for part in parts]
    errors: Any = np.geterr()

    def run(span: slice) -> list[Answer]:
        _one_core.set(True)
        with np.errstate(**errors):  # another thread does not inherit it
            return [work(part) for part in parts[span]]

    with blas_held():
        cores = _cores()
        spans, futures = even_spans(len(parts), cores.allowed // len(cores.holders)), []
        with suppress(RuntimeError):  # the pool takes no work once the main thread has ended
            while len(spans) > 1:
                futures.append(cores.pool.submit(copy_context().run, run, spans[-1]))
                spans.pop()
        try:
            answers = copy_context().run(run, slice(spans[-1].stop))
        finally:
            wait(futures)
        return answers + [answer for future in futures[::-1] for answer in future.result()]


def product(left: Array, right: Array) -> Array:
    """`left @ right` without the interpreter's lock, which `@` keeps if its result is short."""
    return np.asarray(np.dot(left, right) if right.flags.forc else left @ right)  # dot would copy


def total(parts: Iterable[Any]) -> Any:
    """The sum of fresh arrays, in the first of them."""
    return reduce(iadd, parts)
