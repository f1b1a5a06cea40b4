"""Time and memory of one call."""

import time
import tracemalloc

SETTLE_SECONDS = 0.15  # BLAS threads spin for a while after a call, and would slow the next one
LONG_SECONDS = 3


def seconds_of(function, *arguments, settle=False):
    if settle:
        time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def best_seconds(function, *arguments):
    """The best of three calls, or the time of one if that is long."""
    first = seconds_of(function, *arguments, settle=True)
    rounds = range(2 if first < LONG_SECONDS else 0)
    return min([first, *(seconds_of(function, *arguments, settle=True) for _ in rounds)])


def peak_bytes(function, *arguments):
    """The result, and the most that Python and numpy had allocated during the call."""
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
