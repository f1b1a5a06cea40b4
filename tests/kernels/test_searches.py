"""The compiled searches, against the optimality conditions and scipy's optimisers."""

import signal
import traceback
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse

from mapreg._linalg.descent import SparseDescent, nearest_to_entering
from mapreg._linalg.faces import FaceSearch
from mapreg._linalg.homotopy import Homotopy
from mapreg._matrix import design_matrix
from mapreg._matrix.compressed import Compressed


def prior_of(size, l1=0.0, mean=0.0, lower=-np.inf, upper=np.inf):
    """The first coefficient is free, as an intercept is."""
    given = {"l1": l1, "mean": mean, "lower": lower, "upper": upper}
    free = {"l1": 0, "mean": 0, "lower": -np.inf, "upper": np.inf}
    return SimpleNamespace(
        **{name: np.append(free[name], np.full(size - 1, float(given[name]))) for name in given}
    )


PRIORS = {
    "lasso": ({"l1": 2}, 0),
    "elastic net": ({"l1": 2}, 3),
    "off centre": ({"l1": 2, "mean": 0.1}, 0),
    "positive": ({"lower": 0}, 0.1),
    "boxed lasso": ({"l1": 1, "lower": -0.05, "upper": 0.2}, 0),
    "mean outside the box": ({"l1": 1, "lower": 0.02, "upper": 0.3}, 0),
}


def by_scipy(matrix, slope, prior):
    """The maximum of slope @ t - t @ matrix @ t / 2 - L1, from t's parts about the mean."""
    size = len(slope)

    def loss(parts):
        theta = prior.mean + parts[:size] - parts[size:]
        pull = matrix @ theta - slope
        value = theta @ (pull - slope) / 2 + prior.l1 @ (parts[:size] + parts[size:])
        return value, np.append(prior.l1 + pull, prior.l1 - pull)

    low = np.append(prior.lower - prior.mean, prior.mean - prior.upper).clip(0)
    high = np.append(prior.upper - prior.mean, prior.mean - prior.lower).clip(0)
    parts, options = low, {"ftol": 0, "gtol": 1e-11, "maxcor": 50}
    for _ in range(3):
        bounds = optimize.Bounds(low, high)
        parts = optimize.minimize(loss, parts, jac=True, bounds=bounds, options=options).x
    return prior.mean + parts[:size] - parts[size:]


def value_of(matrix, slope, prior, theta):
    return slope @ theta - theta @ matrix @ theta / 2 - prior.l1 @ abs(theta - prior.mean)


@pytest.mark.parametrize("name", PRIORS)
@pytest.mark.parametrize("form", ["matrix", "gram", "columns"])
def test_each_search_finds_the_maximum_from_the_last(form, name, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(1, 1, (200, 60)) * (rng.random((200, 60)) < 0.15)
    X[:, 7] = 0
    X[:, 9] += X[:, 8]
    weights = rng.random(200)
    design = design_matrix(sparse.csr_array(X), None, True)
    full = np.column_stack([np.ones(200), X - X.mean(axis=0)])
    gram = full.T * weights @ full
    monkeypatch.setattr("mapreg._matrix.sparse.descent_form", lambda *_: form)
    search = FaceSearch(gram) if form == "matrix" else design.descent(weights)
    options, precision = PRIORS[name]
    prior = prior_of(61, **options)
    theta, y = prior.mean.clip(prior.lower, prior.upper), rng.normal(size=200)
    for turn in range(6):  # the factor is kept, changed, and made again under a new ridge
        y += rng.normal(size=200) * (2 if turn == 3 else 0.1)
        ridge = np.append(0, np.full(60, precision * (1.0 + turn // 4)))
        matrix, slope = gram + np.diag(ridge), y * weights @ full
        found, gain, left = search.maximise(
            theta, slope - matrix @ theta, prior, ridge, 1e-26, 1e-15, 0
        )
        assert left < 1e-12
        assert_allclose(found, by_scipy(matrix, slope, prior), atol=2e-6)
        values = [value_of(matrix, slope, prior, each) for each in (theta, found)]
        assert gain == pytest.approx(values[1] - values[0], rel=1e-9)
        theta = found


@pytest.mark.parametrize("l1", [1, 1e-2, 1e-5])
def test_a_face_holds_no_column_that_the_others_span(l1):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 50))
    X = np.column_stack([np.ones(20), X, X[:, :20], -X[:, :9], (X[:, :20] + X[:, 1:21]) / 2])
    gram, slope, prior = X.T @ X, rng.normal(size=20) @ X, prior_of(100, l1)
    start = rng.normal(size=100)
    theta, _, left = FaceSearch(gram).maximise(start, slope - gram @ start, prior, 0 * start, 1e-26)
    pull, active = slope - gram @ theta, theta != 0
    assert left < 1e-12
    assert np.linalg.matrix_rank(X[:, active]) == np.count_nonzero(active)
    assert_allclose(pull[active], (np.sign(theta) * prior.l1)[active], atol=1e-10)
    assert (abs(pull) <= prior.l1 + 1e-10).all()


def test_flat_copies_share_their_coefficient():
    X = np.random.default_rng(0).normal(size=(30, 4))[:, [0, 0, 1, 2, 3]]
    prior = prior_of(5, 1.0)
    prior.l1[1] = 0
    zeros = np.zeros(5)
    theta = FaceSearch(X.T @ X).maximise(zeros, X.sum(axis=1) @ X, prior, zeros, 1e-26)[0]
    assert theta[0] == pytest.approx(theta[1], rel=1e-2)


def test_bfgs_updates_the_factor_with_the_matrix_and_leaves_the_one_that_was_given():
    rng = np.random.default_rng(0)
    start, truth = (rows.T @ rows for rows in rng.normal(size=(2, 60, 20)))
    given, expected, ridge = start.copy(), start, rng.random(20)
    search, prior = FaceSearch(given), prior_of(20)
    for step, slope in rng.normal(size=(5, 2, 20)):
        found = search.maximise(0 * step, slope, prior, ridge, 0)[0]
        assert_allclose(found, np.linalg.solve(expected + np.diag(ridge), slope), atol=1e-12)
        search.update(step, fall := truth @ step)
        was = expected @ step
        expected = (
            expected + np.outer(fall, fall) / (fall @ step) - np.outer(was, was) / (was @ step)
        )
    assert_array_equal(given, start)


def test_the_homotopy_meets_the_optimality_conditions_at_every_turn():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 25)) + 2 * rng.normal(size=(40, 1))
    gram, slope, prior = X.T @ X, rng.normal(size=40) @ X, prior_of(25, 1.0)
    path, counts = Homotopy(gram), []
    strength = 2 * path.start(slope, prior)[1]
    while strength > 0:
        length, count, _ = path.segment(strength)
        path.advance(length, turns=length < strength)
        strength -= length
        counts.append(count)
        theta, pull = path.coefficients, slope - gram @ path.coefficients
        assert (abs(pull) <= strength * prior.l1 + 1e-9).all()
        assert_allclose(pull * theta, strength * prior.l1 * abs(theta), atol=1e-9)
    assert counts[-1] == 25
    assert set(np.diff(counts)) == {-1, 1}


def test_violations_heed_bounds_and_the_set():
    prior = prior_of(6, 2.0, lower=0)
    gradient, chosen = np.array([9, 3, -9, 1.9, 1, 5.0]), np.array([1, 0, 0, 0, 0, 1], np.uint8)
    places, violations = nearest_to_entering(np.zeros(6), gradient, prior, chosen, -0.1)
    assert_array_equal(places, [1, 3])
    assert_allclose(violations, [0.5, -0.05])


@pytest.mark.parametrize("seed", range(40))
def test_no_numbers_make_a_search_crash_or_go_on_for_ever(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 25))

    def spoilt(values):
        odd = rng.choice([np.nan, np.inf, -np.inf, 0, -1, 1e300, 1e-300], values.shape)
        return np.where(rng.random(values.shape) < rng.choice([0, 0.02, 0.3]), odd, values)

    rows = rng.normal(size=(rng.integers(1, 30), size))
    matrix, (theta, gradient, ridge) = spoilt(rows.T @ rows), spoilt(rng.random((3, size)) ** 4)
    prior = prior_of(size, 0.1, lower=-1)
    prior = SimpleNamespace(**{name: spoilt(values) for name, values in vars(prior).items()})
    lines = Compressed.of(sparse.csr_array(matrix)).lines
    with np.errstate(all="ignore"):
        for search in FaceSearch(matrix), SparseDescent(lines, None, spoilt(theta), 1.0):
            for _ in range(2):
                assert search.maximise(theta, gradient, prior, ridge, 0, 0, 0)[0].shape == (size,)
                if search.exact:
                    search.update(theta, gradient)
    path = Homotopy(matrix)
    strength = path.start(gradient, prior)[1]
    for _ in range(3 * size):
        path.advance(path.segment(strength)[0], True)


def test_arrays_of_other_sizes_are_refused():
    ones, lines = np.ones(3), Compressed.of(sparse.csr_array(np.eye(3))).lines
    for call in [
        lambda: FaceSearch(np.ones((3, 4))),
        lambda: FaceSearch(np.eye(4)).maximise(ones, ones, prior_of(3), ones, 0),
        lambda: FaceSearch(np.eye(3)).maximise(ones, ones, prior_of(4), ones, 0),
        lambda: FaceSearch(np.eye(4)).update(ones, ones),
        lambda: SparseDescent(lines, np.ones(2), ones, 1),
        lambda: SparseDescent(lines, None, ones[:2], 1),
        lambda: SparseDescent(lines, None, ones, 1).maximise(
            ones, ones[:2], prior_of(3), ones, 0, 0, 0
        ),
        lambda: nearest_to_entering(ones, ones, prior_of(3), np.zeros(2, np.uint8), 0),
    ]:
        with pytest.raises(ValueError, match="do not fit together"):
            call()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="It needs a timer's signals.")
def test_a_signal_is_handled_in_the_middle_of_a_search():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 400)) + 30 * rng.normal(size=(400, 1))
    search = SparseDescent(Compressed.of(sparse.csc_array(X)).lines, np.ones(400), 0 * X[0], 1.0)
    arguments = 0 * X[0], rng.normal(size=400) @ X, prior_of(400, 1e-9), 0 * X[0], 0, 0, 0

    def interrupt(_, frame):
        if frame.f_code is search_for_long.__code__:
            raise KeyboardInterrupt

    def search_for_long():
        search.maximise(*arguments)

    before = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            search_for_long()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert any(frame.filename.endswith("descent.pyx") for frame in traceback.extract_tb(caught.tb))
