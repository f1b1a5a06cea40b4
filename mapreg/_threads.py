"""Who has the cores: the passes over X, or BLAS.

The kernels and numpy's arithmetic use one core, but release the interpreter, so spans
of rows can run side by side. BLAS's threads spin after each call and would compete with them, and
numpy's and scipy's BLAS stall each other in the same way. So a fit holds BLAS to one thread, and
lets go only for a large factor. It uses as many threads as BLAS was allowed, by threadpoolctl or
the environment, and fits that run at the same time share them.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from functools import reduce
from itertools import count
from math import inf
from operator import iadd
from threading import Event, Lock, get_ident
from typing import Any, TypeVar

import numpy as np
from joblib import cpu_count
from threadpoolctl import ThreadpoolController

from mapreg._planner.shortcuts import most_threads, worth_any_threads, worth_blas_threads
from mapreg._typing import Array

Part = TypeVar("Part")
Answer = TypeVar("Answer")

_one_core = ContextVar("one_core", default=False)  # true in a part of shared work, or a tiny fit
_abandoned: ContextVar[Event | None] = ContextVar("abandoned", default=None)  # in a part


class _Cores:
    """The fits that are running in this process, and the limits that they have put on BLAS."""

    def __init__(self, libraries: ThreadpoolController) -> None:
        self.libraries = libraries
        self.blas = libraries.select(user_api="blas")
        self.lock = Lock()
        self.pool = ThreadPoolExecutor(os.cpu_count(), "mapreg")
        self.fits: set[int] = set()  # their threads
        self.limits: dict[int, Any] = {}  # by thread, the limit that it must undo
        self.allowed = 1

    def join(self, as_fit: bool = True) -> None:
        """Hold BLAS to one thread. Some libraries have a limit for each thread, so each does it."""
        with self.lock:
            before = _least_limit(self.blas)
            if threaded := [
                lib.filepath for lib in self.blas.lib_controllers if lib.num_threads > 1
            ]:
                limit = self.blas.select(filepath=threaded).limit(limits=1)
                self.limits[get_ident()] = limit.__enter__()
            if as_fit and not self.fits:
                self.allowed = self._cores_to_share(before)
            if as_fit:
                self.fits.add(get_ident())

    def leave(self) -> None:
        with self.lock:
            self.fits.discard(get_ident())
            # Only its exit as a context lets threadpoolctl heed other threads again.
            if limit := self.limits.pop(get_ident(), None):
                limit.__exit__(None, None, None)

    def _cores_to_share(self, blas_had: int) -> int:
        if self.blas.lib_controllers:  # if the limit went unheeded, the cores stay with BLAS
            return blas_had if _least_limit(self.blas) == 1 else 1
        # Apple's Accelerate tells no limit, so OpenMP's stands in.
        given = [os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")]
        limits = [int(text) for text in given if text.isdigit()]
        return max(min([_least_limit(self.libraries, cpu_count()), *limits]), 1)


def _least_limit(libraries: ThreadpoolController, default: int = 1) -> int:
    return int(min((library.num_threads for library in libraries.lib_controllers), default=default))


_STATE: dict[str, _Cores] = {}
_FORKING = Lock()  # held while the state is first made, and while the process forks


def _cores() -> _Cores:
    if not _STATE:
        with _FORKING:
            if not _STATE:
                _STATE["cores"] = _Cores(ThreadpoolController())
    return _STATE["cores"]


def _before_fork() -> None:
    """Wait until no thread is half-way through changing a limit."""
    _FORKING.acquire()
    if _STATE:
        _cores().lock.acquire()


def _after_fork() -> None:
    if _STATE:
        _cores().lock.release()
    _FORKING.release()


def _in_forked_child() -> None:
    """The parent's fits and its pool's threads are not here, so BLAS gets its threads back."""
    _after_fork()
    if _STATE:
        parents = _cores()
        _STATE["cores"] = _Cores(parents.libraries)
        while parents.limits:
            with parents.limits.popitem()[1]:
                pass


if sys.platform != "win32":
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child
    )


@contextmanager
def blas_held(entries: float = inf) -> Iterator[None]:
    """Hold BLAS to one thread, and give it back its limit afterwards.

    A fit of an X with few `entries` has no use for any threads, and is spared the trouble.
    """
    with ExitStack() as stack:
        if not worth_any_threads(entries):
            stack.callback(_one_core.reset, _one_core.set(True))
        elif not (_one_core.get() or get_ident() in _cores().fits):
            stack.callback(_cores().leave)
            _cores().join()
        yield


def blas_released(flops: float) -> AbstractContextManager[None]:
    """Give BLAS the cores back for work of this size, unless another fit is running."""
    return _released() if worth_blas_threads(flops) and not _one_core.get() else nullcontext()


@contextmanager
def _released() -> Iterator[None]:
    cores = _cores()
    with ExitStack() as stack:
        if cores.fits == {get_ident()}:
            cores.leave()
            stack.callback(cores.join)
        yield


def count_threads(flops: float) -> int:
    """Into how many parts to cut this work. Other fits do not change it, and so no rounding."""
    if (most := most_threads(flops)) == 1 or _one_core.get():
        return 1
    with blas_held():
        return min(most, _cores().allowed)


def even_spans(length: int, parts: int) -> list[slice]:
    if (parts := min(parts, length)) <= 1:
        return [slice(0, length)]
    return [slice(length * k // parts, length * (k + 1) // parts) for k in range(parts)]


def side_by_side(work: Callable[[Part], Answer], parts: Sequence[Part]) -> list[Answer]:
    """`work` on each part, in this fit's share of the cores."""
    if len(parts) == 1 or _one_core.get():
        return [work(part) for part in parts]
    errors: Any = np.geterr()
    answers: list[Any] = [None] * len(parts)
    abandoned = Event()

    def run(place: int) -> None:
        """Do this part, and then those that are waiting."""
        _one_core.set(True)
        _abandoned.set(abandoned)
        try:
            with np.errstate(**errors):  # another thread does not inherit it
                while place < len(parts) and not abandoned.is_set():
                    answers[place] = work(parts[place])
                    place = next(waiting)
        except CancelledError:  # the part that failed first has the reason
            pass
        except BaseException:
            abandoned.set()
            raise

    def run_in_pool(place: int) -> None:
        cores.join(as_fit=False)
        try:
            run(place)
        finally:
            cores.leave()

    with blas_held():
        cores = _cores()
        n_threads = max(min(cores.allowed // len(cores.fits), len(parts)), 1)
        waiting = count(n_threads)
        futures: list[Future[None]] = []
        try:
            with suppress(RuntimeError):  # the pool takes no work once the main thread has ended
                for place in range(1, n_threads):
                    futures.append(cores.pool.submit(copy_context().run, run_in_pool, place))
            for place in 0, *range(len(futures) + 1, n_threads):
                copy_context().run(run, place)
            wait(futures)
        except BaseException:  # such as Ctrl-C, which only the main thread sees
            abandoned.set()
            wait(futures)
            raise
        for future in futures:
            future.result()
        return answers


def heed_failures() -> None:
    """End a long part of shared work, if another has failed or was interrupted."""
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise CancelledError


def product(left: Array, right: Array) -> Array:
    """`left @ right` without the interpreter's lock, which `@` keeps if its result is short."""
    return np.asarray(np.dot(left, right) if right.flags.forc else left @ right)  # dot would copy


def total(parts: Iterable[Any]) -> Any:
    """The sum of fresh arrays, in the first of them."""
    return reduce(iadd, parts)
