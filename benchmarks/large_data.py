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
from scipy import special

from mapreg import MAPLinearRegression, MAPLogisticRegression

COLUMNS, BLOCK = 50, 100_000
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
        return make(solver="lbfgs")  # its default, ADMM, is slower here
    return {
        "linear": MAPLinearRegression(),
        "lasso": MAPLinearRegression("laplace", prior_scale=1),
        "logistic": MAPLogisticRegression(),
        "sgd": MAPLogisticRegression(solver="sgd", random_state=0),
    }[name]


def labelled(name):
    return name.endswith(("logistic", "sgd"))


def timed_fit(name, X, target, label):
    model, start = model_named(name), time.perf_counter()
    model.fit(X, label if labelled(name) else target)
    error = abs(np.ravel(model.coef_) - TRUTH).max()
    return f"{name}: {time.perf_counter() - start:.1f} s, largest error {error:.4f}"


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
            line = timed_fit(name, X.reshape(-1, COLUMNS), target, label)
            print(
                f"{line}, {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB allocated", flush=True
            )
            tracemalloc.stop()


def watch(processes, peaks, done):
    while not done.wait(0.02):
        peaks[:] = np.maximum(peaks, [process.memory_info().rss for process in processes])


def on_dask(names, n_blocks):
    import dask
    import dask.array as da
    import psutil
    from distributed import Client, LocalCluster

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
            line = timed_fit(name, *data)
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
