"""Data that does not fit in memory.

    python benchmarks/large_data.py memmap MODEL... [--rows N]
    python benchmarks/large_data.py dask MODEL... [--rows N]

A model is linear, lasso or logistic; sgd (logistic, memmap only); or dask-ml-linear or
dask-ml-logistic, which need dask-ml. The cluster is two processes of 1 GB on this machine.
"""

import argparse
import tempfile
import threading
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from scipy import special

from mapreg import MAPLinearRegression, MAPLogisticRegression

COLUMNS, BLOCK = 50, 50_000
TRUTH = np.random.default_rng(0).standard_normal(COLUMNS)


def block(number, log=None):
    """Uniform columns, a numeric target and a label. Each call leaves a byte in `log`."""
    if log:
        with log.open("ab") as file:
            file.write(b".")
    rng = np.random.default_rng(number + 1)
    X = rng.random((BLOCK, COLUMNS))
    signal = X @ TRUTH - TRUTH.sum() / 2
    return X, signal + rng.standard_normal(BLOCK), rng.random(BLOCK) < special.expit(signal)


def model_named(name):
    if name.startswith("dask-ml"):
        from dask_ml import linear_model

        make = linear_model.LogisticRegression if labelled(name) else linear_model.LinearRegression
        return make(solver="lbfgs")
    return {
        "linear": MAPLinearRegression(),
        "lasso": MAPLinearRegression("laplace", prior_scale=1),
        "logistic": MAPLogisticRegression(),
        "sgd": MAPLogisticRegression(solver="sgd", random_state=0),
    }[name]


def labelled(name):
    return name.endswith(("logistic", "sgd"))


def clocks(processes):
    return np.array([time.perf_counter(), sum(sum(each.cpu_times()[:2]) for each in processes)])


def timed_fit(name, processes, X, target, label):
    model, start = model_named(name), clocks(processes)
    model.fit(X, label if labelled(name) else target)
    wall, busy = clocks(processes) - start
    error = abs(np.ravel(model.coef_) - TRUTH).max()
    return f"{name}: {wall:.1f} s, {busy:.1f} s of CPU, largest error {error:.4f}"


def on_memmap(names, n_blocks):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("X", "target", "label")]
        for number in range(n_blocks):
            for path, values in zip(paths, block(number), strict=True):
                with path.open("ab") as file:
                    values.tofile(file)
        X, target, label = map(partial(np.memmap, mode="r"), paths, (float, float, bool))
        for name in names:
            tracemalloc.start()
            line = timed_fit(name, [psutil.Process()], X.reshape(-1, COLUMNS), target, label)
            peak = tracemalloc.get_traced_memory()[1]
            print(f"{line}, {peak / 1e6:.0f} MB allocated", flush=True)
            tracemalloc.stop()


def watch(processes, peaks, done):
    while not done.wait(0.1):
        peaks[:] = np.maximum(peaks, [process.memory_info().rss for process in processes])


def bytes_sent(client):
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


def on_dask(names, n_blocks):
    import dask
    import dask.array as da
    from distributed import Client, LocalCluster

    # Freed blocks stay with the allocator, since fresh pages would cost more than the arithmetic.
    allocator = {"MALLOC_TRIM_THRESHOLD_": 2**28, "MALLOC_MMAP_THRESHOLD_": 2**25}
    dask.config.set({f"distributed.nanny.pre-spawn-environ.{k}": v for k, v in allocator.items()})
    dask.config.set({"distributed.worker.profile.enabled": False})
    local = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    options = {"threads_per_worker": 1, "memory_limit": "1GB", "dashboard_address": None}
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(n_workers=2, **options, **local) as cluster,
        Client(cluster) as client,
    ):
        log = Path(folder, "reads")
        blocks = [dask.delayed(block)(number, log) for number in range(n_blocks)]
        layouts = ((BLOCK, COLUMNS), float), ((BLOCK,), float), ((BLOCK,), bool)
        data = [
            da.concatenate([da.from_delayed(own[k], *layout) for own in blocks])
            for k, layout in enumerate(layouts)
        ]
        pids = client.run(lambda: psutil.Process().pid).values()
        processes = [psutil.Process(), *map(psutil.Process, pids)]
        for name in names:
            client.run(lambda name=name: model_named(name) and None)  # imports are not timed
            log.write_bytes(b"")
            peaks, done = np.zeros(3), threading.Event()
            threading.Thread(target=watch, args=(processes, peaks, done), daemon=True).start()
            sent = bytes_sent(client)
            line = timed_fit(name, processes, *data)
            line += f", {(bytes_sent(client) - sent) / 1e6:.1f} MB between workers"
            done.set()
            print(
                f"{line}, {log.stat().st_size / n_blocks:.1f} passes, peak {peaks[0] / 1e6:.0f} MB "
                f"on the client and {peaks[1:].max() / 1e6:.0f} MB on a worker",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=["memmap", "dask"])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rows", type=int)
    given = parser.parse_args()
    run, rows = (on_dask, 50_000_000) if given.source == "dask" else (on_memmap, 10_000_000)
    rows = given.rows or rows
    print(f"{rows:,} rows by {COLUMNS} columns: {8e-9 * rows * COLUMNS:.1f} GB", flush=True)
    run(given.models, rows // BLOCK)
