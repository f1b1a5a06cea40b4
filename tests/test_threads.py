"""Threads change the time of a fit, and nothing else."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from threadpoolctl import threadpool_info, threadpool_limits

from mapreg import (
    MAPLinearRegression,
    MAPLinearRegressionCV,
    MAPLogisticRegression,
    MAPLogisticRegressionCV,
    _matrix,
    _threads,
)
from mapreg._planner import shortcuts

LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "float32": np.float32,
    "csr": sparse.csr_array,
    "csc": sparse.csc_array,
}


@pytest.fixture
def workers(monkeypatch):
    """Make any work worth sharing, and collect the names of the pool's threads that took some."""
    names, errstate = set(), np.errstate

    def noted(**options):
        if (name := threading.current_thread().name).startswith("mapreg"):
            names.add(name)
        return errstate(**options)

    monkeypatch.setattr(shortcuts, "HAND_OVER", 1)
    monkeypatch.setattr(_matrix.dense, "SHARED_ENTRIES", 2**10)
    monkeypatch.setattr(np, "errstate", noted)
    return names


def blas_limits():
    return {own["num_threads"] for own in threadpool_info() if own["user_api"] == "blas"}


def data(n_classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3001, 200)) * (rng.random((3001, 200)) < 0.04)
    y = X[:, :20].sum(axis=1) + rng.normal(size=len(X))
    return X, y.argsort().argsort() * n_classes // len(y) if n_classes else y, rng.random(len(y))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_any_number_of_threads_gives_the_same_fit(n_classes, prior, layout, workers):
    X, y, weights = data(n_classes)
    model = (MAPLogisticRegression if n_classes else MAPLinearRegression)(prior, prior_scale=0.2)
    model.set_params(tol=1e-14)
    with threadpool_limits(1):
        expected = clone(model).fit(LAYOUTS[layout](X), y, weights).coef_
    assert not workers
    with threadpool_limits(3):
        assert_allclose(model.fit(LAYOUTS[layout](X), y, weights).coef_, expected, atol=1e-7)
    assert workers


def test_the_limit_of_blas_comes_back_even_after_an_error():
    X, y, _ = data(0)
    with threadpool_limits(2):
        MAPLinearRegressionCV("laplace", cv=3, n_jobs=2).fit(X, y)
        assert blas_limits() == {2}
        X[-1, -1] = np.nan
        with pytest.raises(ValueError, match="NaN"):
            MAPLinearRegression().fit(X, y)
        assert blas_limits() == {2}


def threads_used():
    return len(set(_threads.side_by_side(lambda _: threading.get_ident(), range(4))))


@pytest.mark.parametrize("leaves_first", [False, True])
def test_fits_that_run_at_once_share_the_cores(leaves_first):
    joined, may_leave, seen = threading.Event(), threading.Event(), []

    def other_fit():
        with _threads.blas_held():
            seen.append((threads_used(), blas_limits()))
            joined.set()
            may_leave.wait(10)

    other = threading.Thread(target=other_fit)
    with threadpool_limits(2):
        with _threads.blas_held():
            assert threads_used() == 2
            other.start()
            joined.wait(10)
            seen.append((threads_used(), blas_limits()))
            if leaves_first:
                may_leave.set()
                other.join()
        may_leave.set()
        other.join()
        assert blas_limits() == {2}
    assert seen == [(1, {1})] * 2


def test_a_fit_may_outlive_the_main_thread():
    script = """
import threading, numpy, threadpoolctl, mapreg
X = numpy.random.default_rng(0).normal(size=(60_000, 40))
def fit():
    threading.main_thread().join()
    with threadpoolctl.threadpool_limits(2):
        print(mapreg.MLELinearRegression().fit(X, 3 * X[:, 0]).coef_[0].round(6))
threading.Thread(target=fit).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "3.0"


def output_of(body):
    """What a fresh interpreter prints, in which BLAS has two threads."""
    script = """
import os, signal, threading, concurrent.futures, numpy, threadpoolctl, mapreg
X = numpy.random.default_rng(0).normal(size=(2000, 10))
def limits():
    found = threadpoolctl.threadpool_info()
    return {lib["num_threads"] for lib in found if lib["user_api"] == "blas"}
before = limits()
"""
    env = os.environ | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    command = [sys.executable, "-W", "ignore", "-c", script + body]
    return subprocess.check_output(command, text=True, env=env, timeout=100).strip()


def test_another_thread_can_limit_blas_after_a_fit():
    body = """
worker = concurrent.futures.ThreadPoolExecutor(1)
worker.submit(mapreg.MLELinearRegression().fit, X, X[:, 0]).result()
with threadpoolctl.threadpool_limits(1):
    print(limits() <= {1})
"""
    assert output_of(body) == "True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_a_fit_has_its_blas_and_can_fit():
    body = """
inside, done = threading.Event(), threading.Event()
class Waiting(mapreg.likelihoods.Normal):
    def gradient(self, y, score):
        if threading.current_thread() is fit:
            inside.set(), done.wait(60)
        return super().gradient(y, score)
fit = threading.Thread(target=mapreg.MAPRegression(Waiting(1)).fit, args=(X, X[:, 0]))
fit.start(), inside.wait(60)
if not (child := os.fork()):
    signal.alarm(30)
    coef = mapreg.MAPRegression("gamma", "flat").fit(X, numpy.exp(X[:, 0])).coef_
    print(limits() == before, coef[0].round(6), flush=True)
    os._exit(0)
os.waitpid(child, 0), done.set(), fit.join()
"""
    assert output_of(body) == "True 1.0"


@pytest.mark.filterwarnings("ignore:The best score")
@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
def test_folds_side_by_side_give_the_same_scores(prior, workers, monkeypatch):
    monkeypatch.setattr(shortcuts, "HAND_OVER", np.inf)  # so that only folds take a thread
    monkeypatch.setattr("mapreg._tuning.paths.folds_side_by_side", lambda _: True)
    X, y, weights = data(2)
    model = MAPLogisticRegressionCV(prior, prior_scales=[0.01, 0.1, 1], cv=3)
    with threadpool_limits(1):
        expected = clone(model).fit(X, y, weights)
    assert not workers
    with threadpool_limits(3):
        model.fit(X, y, weights)
    assert workers
    assert_allclose(model.cv_scores_, expected.cv_scores_, rtol=1e-9)
    assert_allclose(model.coef_path_, expected.coef_path_, atol=1e-9)


@pytest.mark.parametrize(("failing", "error"), [(0, KeyboardInterrupt), (1, ValueError)])
def test_a_part_that_fails_ends_the_others(failing, error):
    begun, both = [], threading.Barrier(2)

    def work(part):
        begun.append(part)
        both.wait(60)
        if part == failing:
            raise error
        while True:
            _threads.heed_failures()

    with threadpool_limits(2), pytest.raises(error):
        _threads.side_by_side(work, range(6))
    assert sorted(begun) == [0, 1]
