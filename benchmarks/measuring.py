"""Time and memory of one call, and the mean of several races."""

import time
import tracemalloc
from statistics import geometric_mean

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


def run_races(race, tables, names):
    """Race the named tables, or all. Returns 1 if any fit disagreed with its peer's."""
    speedups, right = zip(*(race(name, tables[name]) for name in names or tables), strict=True)
    print(f"geometric mean {geometric_mean(speedups):.2f}x; least {min(speedups):.2f}x")
    return int(not all(right))
