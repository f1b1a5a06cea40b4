"""Find the fastest peer that solves a problem, and the loosest tolerance at which it does."""

import multiprocessing
import resource
import time
from contextlib import suppress
from dataclasses import replace

from measuring import best_seconds
from peers import peers_for
from race import ACCURACY

TOLERANCES = [10.0**-exponent for exponent in range(2, 11)]
PEER_SECONDS, PEER_BYTES = 40, 8 * 2**30  # each peer runs in a child process, under these caps


def tighten(fit, problem, goal, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (PEER_BYTES, PEER_BYTES))
    for tol in TOLERANCES:
        start, answer = time.perf_counter(), fit(problem, tol)
        seconds, loss = time.perf_counter() - start, float(problem.loss(*answer))
        if loss <= goal and seconds < 1:  # again, now that its pages are in memory
            seconds = best_seconds(fit, problem, tol)
        pipe.send((seconds, tol, loss))
        if loss <= goal:
            return


def elect(problem, our_loss):
    runs, fork, goal = [], multiprocessing.get_context("fork"), our_loss * (1 + ACCURACY)
    for name, fit in peers_for(problem).items():
        if name == "skglm":  # compile it here, off the clock
            fit(replace(problem, X=problem.X[:60, :5], y=problem.y[:60] * 0 + [0, 1] * 30), 1e-2)
        ours, theirs = fork.Pipe(duplex=False)
        child = fork.Process(target=tighten, args=(fit, problem, goal, theirs))
        child.start()
        theirs.close()
        fastest = min((seconds for seconds, *_, loss in runs if loss <= goal), default=99)
        deadline = time.monotonic() + PEER_SECONDS
        with suppress(EOFError):
            while ours.poll(max(min(deadline - time.monotonic(), 1.5 + 6 * fastest), 0)):
                seconds, tol, loss = ours.recv()
                runs.append((seconds, name, tol, loss))
        child.kill()
        child.join()
    best = min([our_loss, *(loss for *_, loss in runs)])
    accurate = [run for run in runs if run[3] <= best * (1 + ACCURACY)]
    _, peer, tol, _ = min(accurate, default=(0, None, None, 0))
    return {"peer": peer, "tol": tol, "best_loss": best}
