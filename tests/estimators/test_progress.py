"""`verbose` says how far long work is, and an interrupt at any line leaves the model as it was."""

import pickle
import re

import numpy as np
import pytest
from sklearn.base import clone

from mapreg import MAPLogisticRegression, MAPLogisticRegressionCV, _progress, linear_model

X = np.random.default_rng(0).normal(size=(200, 3))
Y = np.random.default_rng(1).logistic(X[:, 0]) > 0
WORK = [
    (MAPLogisticRegression(), r"iteration \d+ \(.* s\): .*relative gap .*\(tol 1e-10\), converged"),
    (MAPLogisticRegression(prior_scale="evidence"), r"evidence step 2 .*move by"),
    (MAPLogisticRegressionCV(prior_scales=9), r"leave-one-out, point 9 of 9 .*score"),
    (MAPLogisticRegressionCV("laplace", prior_scales=9, cv=3), r"fold 3 of 3, point 9 of 9"),
    (linear_model.LassoCV(), r"fold 5 of 5, point 100 of 100"),
    (linear_model.LogisticRegressionCV(), r"fold 5 of 5, point 10 of 10"),
]


@pytest.mark.parametrize(("model", "line"), WORK)
def test_lines_and_interrupts(model, line, capsys, monkeypatch):
    model = clone(model).fit(X, Y)
    assert not capsys.readouterr().out
    quiet, before = model.coef_, pickle.dumps(model.set_params(verbose=1))
    np.testing.assert_array_equal(clone(model).fit(X, Y).coef_, quiet)
    printed = capsys.readouterr().out
    assert re.search(line, printed)
    assert "\r" not in printed

    def interrupt(text, **_):
        if re.search(line, text):
            raise KeyboardInterrupt

    monkeypatch.setattr("builtins.print", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(-X, Y)
    assert pickle.dumps(model) == before


def test_many_quick_steps_print_few_lines(capsys, monkeypatch):
    monkeypatch.setattr(_progress, "monotonic", lambda: 0.0)
    model = MAPLogisticRegression(solver="gradient", learning_rate=1e-3, verbose=1).fit(X, Y)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == _progress.FREE_LINES + 1 < model.n_iter_[0]
    assert lines[-1].endswith("converged")


def test_passes_over_dask_blocks(capsys):
    rows = pytest.importorskip("dask.array").from_array(X, chunks=(25, 3))
    MAPLogisticRegression(verbose=1).fit(rows, Y)
    assert "pass 2, block 8 of 8" in capsys.readouterr().out
