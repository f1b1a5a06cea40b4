import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, KFold

from mapreg import PeerGrading

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")

GIVEN = {"grade_mean": 72, "grade_scale": 9, "bias_scale": 4, "noise_scale": 5, "noise_df": 5}


def simulate(n_items=60, n_graders=40, *, noise=5, df=6, seed=0):
    rng = np.random.default_rng(seed)
    item = np.repeat(np.arange(n_items), 4)
    grader = rng.permutation(len(item)) % n_graders  # so some pairs repeat
    grades = rng.normal(75, 10, n_items)
    scales = noise * np.sqrt(df / rng.chisquare(df, n_graders))
    y = rng.normal(grades[item] + rng.normal(0, 5, n_graders)[grader], scales[grader])
    return np.column_stack([item, grader]), y, grades


def rmse(estimate, truth):
    return np.sqrt(np.mean((estimate - truth) ** 2))


def dense_posterior(model, X, y):
    """Mean and standard deviation of the grades and biases, with a flat prior on the mean grade."""
    n, m = len(model.items_), len(model.graders_)
    design = np.hstack([np.eye(n)[X[:, 0]], np.eye(m)[X[:, 1]]])
    weights = model.noise_scales_[X[:, 1]] ** -2
    precision = design.T * weights @ design
    precision[:n, :n] += (np.eye(n) - 1 / n) / model.grade_scale_**2
    precision[n:, n:] += np.eye(m) / model.bias_scale_**2
    covariance = np.linalg.inv(precision)
    return covariance @ design.T @ (weights * y), np.sqrt(np.diag(covariance))


@pytest.mark.parametrize("known", [{}, {0: 60.0, 3: 81.0}])
def test_fit_maximises_the_log_posterior(known):
    X, y, _ = simulate(8, 4)
    item, grader = X.T
    model = PeerGrading(**GIVEN, tol=0).fit(X, y, known_grades=known)
    centre = np.array([known.get(i, 72) for i in item])
    shared = 81 * (item[:, None] == item) * ~np.isin(item, list(known))

    def log_posterior(z):
        biases, variances, leniency = z[:4], np.exp(z[4:8]), z[8] if known else 0
        covariance = shared + np.diag(variances[grader])
        return (
            stats.multivariate_normal.logpdf(y, centre + biases[grader], covariance)
            + stats.norm.logpdf(list(known.values()), 72, 9).sum()
            + stats.norm.logpdf(biases, leniency, 4).sum()
            + np.sum(stats.invgamma.logpdf(variances, 2.5, scale=62.5) + z[4:8])
        )

    found = minimize(lambda z: -log_posterior(z), np.r_[np.zeros(4), np.full(4, 3), 0])
    assert_allclose(model.log_posterior_, -found.fun, atol=1e-7)
    assert_allclose([*model.biases_, model.bias_mean_], found.x[[0, 1, 2, 3, 8]], atol=1e-3)
    assert_allclose(model.noise_scales_, np.exp(found.x[4:8] / 2), rtol=1e-4)


def design(name):
    if name == "random":
        return simulate(150, 150)[0]
    if name == "judges":
        return np.argwhere(np.ones((100, 3)))
    teams = np.arange(120) // 6  # disconnected: everyone scores their five team-mates
    return np.argwhere((teams[:, None] == teams) & ~np.eye(120, dtype=bool))


@pytest.mark.parametrize("name", ["random", "judges", "teams"])
def test_grades_and_their_std_match_dense_algebra(name):
    X, rng = design(name), np.random.default_rng(0)
    y = rng.normal(rng.normal(75, 10, 150)[X[:, 0]] + rng.normal(0, 5, 150)[X[:, 1]], 4)
    model = PeerGrading(noise_df=1e6).fit(X, y)
    mean, std = dense_posterior(model, X, y)
    assert_allclose(np.r_[model.grades_, model.biases_], mean, atol=1e-6)
    assert_allclose(model.grade_std_, std[: len(model.items_)], rtol=0.05)


def test_recovers_a_simulated_class():
    X, y, grades = simulate(2000, 1000)
    model = PeerGrading().fit(X, y)
    learned = [model.grade_mean_, model.grade_scale_, model.bias_scale_, model.noise_scale_]
    assert_allclose(learned, [75, 10, 5, 5], rtol=0.07)
    assert 4 < model.noise_df_ < 9
    by_item = y.reshape(-1, 4)
    rivals = rmse(by_item.mean(axis=1), grades), rmse(np.median(by_item, axis=1), grades)
    assert rmse(model.grades_, grades) < 0.8 * min(rivals)
    assert 0.92 < np.mean(np.abs(model.grades_ - grades) < 1.96 * model.grade_std_) < 0.97
    assert model.converged_
    assert model.n_iter_ == len(model.history_) > 3
    assert (np.diff(model.history_) >= 0).all()


def test_no_busy_grader_is_taken_for_the_truth():
    X, rng = np.argwhere(np.ones((2000, 3))), np.random.default_rng(0)
    y = rng.normal(rng.normal(0, 10, 2000)[X[:, 0]], np.array([3, 4, 6])[X[:, 1]])
    assert_allclose(PeerGrading().fit(X, y).noise_scales_, [3, 4, 6], rtol=0.1)


def test_noise_far_below_the_biases_is_found():
    X, y, _ = simulate(200, 100, noise=0.01)
    assert_allclose(PeerGrading().fit(X, y).noise_scale_, 0.01, rtol=0.15)


def test_full_marks_do_not_hide_the_low_grades():
    X, y, grades = simulate(400, 400, df=20)
    y, grades = np.minimum(y, 65), np.minimum(grades, 65)
    model = PeerGrading().fit(X, y)
    assert model.noise_scales_.min() > 0.1 * y.std()
    assert rmse(model.grades_, grades) < rmse(y.reshape(-1, 4).mean(axis=1), grades)


def test_a_slipped_digit_barely_moves_a_grade():
    X, y, _ = simulate(200, 200)
    before = PeerGrading().fit(X, y).grades_[0]
    y[0] *= 10
    assert abs(PeerGrading().fit(X, y).grades_[0] - before) < 5


@pytest.mark.parametrize(("unit", "origin"), [(1e-200, 0), (1e200, 0), (1, 1e9), (-0.01, 3)])
def test_any_units(unit, origin):
    X, y, _ = simulate()
    plain, moved = PeerGrading().fit(X, y), PeerGrading().fit(X[::-1], (unit * y + origin)[::-1])
    assert_allclose((moved.grades_ - origin) / unit, plain.grades_, rtol=1e-5)
    assert_allclose(moved.noise_scales_ / abs(unit), plain.noise_scales_, rtol=1e-4)
    assert_allclose(moved.grade_std_ / abs(unit), plain.grade_std_, rtol=1e-4)


def test_known_grades_anchor_a_lenient_class():
    X, y, grades = simulate(300, 300)
    model = PeerGrading().fit(X, y + 12, known_grades=pd.Series(grades[:30]))
    assert_array_equal(model.grades_[:30], grades[:30])
    assert_array_equal(model.grade_std_ == 0, np.arange(300) < 30)
    assert abs(model.bias_mean_ - 12) < 2
    assert abs(np.mean(model.grades_ - grades)) < 1.5


def test_huge_scales_act_as_flat_priors():
    X, y, _ = simulate()
    wide, flat = (PeerGrading(grade_scale=s, bias_scale=s).fit(X, y) for s in (1e4, 1e30))
    assert flat.bias_scale_ == 1e30
    assert_allclose(flat.grades_, wide.grades_, atol=0.05)


@pytest.mark.parametrize("value", [0.0, 0.1, 100.0])
def test_constant_scores(value):
    X, y, _ = simulate()
    model = PeerGrading().fit(X, np.full(len(y), value))
    assert_allclose(model.predict(X), value)
    assert (model.noise_scales_ > 0).all()


@pytest.mark.parametrize("seed", range(25))
def test_tiny_and_degenerate_classes(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 12)
    X, y = rng.integers(0, rng.integers(1, 8, 2), (n, 2)), rng.integers(1, 4, n)
    model = PeerGrading().fit(X, y, known_grades={X[0, 0]: 2.5} if seed % 2 else None)
    assert np.isfinite([*model.grades_, *model.grade_std_, *model.biases_]).all()
    assert (model.noise_scales_ > 0).all()


def test_items_scored_once_keep_their_order_within_a_grader():
    X = np.column_stack([np.arange(40), np.zeros(40)])
    y = np.random.default_rng(0).normal(70, 10, 40)
    model = PeerGrading().fit(X, y)
    assert_array_equal(model.grades_.argsort(), y.argsort())
    assert model.grades_.std() > 0.3 * y.std()


def test_predict_falls_back_on_the_prior():
    X, y, _ = simulate()
    model = PeerGrading().fit(X, y, known_grades={0: 70})
    grades, biases = [model.grades_[3], model.grade_mean_], [model.biases_[5], model.bias_mean_]
    predicted = model.predict([(3, 5), (3, "new"), (-7, 5), (-7, "new")])
    assert_allclose(predicted, np.add.outer(grades, biases).ravel())


LOADERS = {
    "strings": lambda X: X.astype(str),
    "mixed": lambda X: [(i if i % 2 else str(i - 1), ("class", j)) for i, j in (X + 1).tolist()],
    "category": lambda X: pd.DataFrame(X, columns=["essay", "by"]).astype(str).astype("category"),
    "nullable": lambda X: pd.DataFrame(X).astype({0: "Int64", 1: "string"}),
    "long ids": lambda X: pd.DataFrame({"a": X[:, 0] + 2**60, "b": X[:, 1] / 2}),
    "dates": lambda X: pd.DataFrame({"a": pd.to_datetime(X[:, 0], unit="D"), "b": X[:, 1]}),
    "polars": lambda X: pl.DataFrame({"a": X[:, 0], "b": X[:, 1].astype(str)}).cast(
        {"b": pl.Categorical}
    ),
    "arrow": lambda X: pa.table({"a": X[:, 0], "b": X[:, 1].astype(str)}),
}


@pytest.mark.parametrize("name", LOADERS)
def test_labels_of_any_kind(name):
    X, y, _ = simulate()
    labelled = LOADERS[name](X)
    model = PeerGrading(**GIVEN).fit(labelled, pd.Series(y, dtype="Float64"))
    model = pickle.loads(pickle.dumps(model))
    assert_allclose(model.predict(labelled), PeerGrading(**GIVEN).fit(X, y).predict(X))


def test_fitted_state_is_plain():
    model = PeerGrading().fit(*simulate()[:2])
    assert {type(value) for value in vars(model).values()} <= {
        np.ndarray,
        float,
        int,
        bool,
        type(None),
    }


def test_grid_search():
    X, y, _ = simulate()
    folds = KFold(3, shuffle=True, random_state=0)
    search = GridSearchCV(PeerGrading(**GIVEN), {"bias_scale": [0.01, 5]}, cv=folds)
    assert search.fit(X.astype(str), y).best_params_ == {"bias_scale": 5}


PAIRS = [("a", 1), ("a", 2), ("b", 1)]


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (PAIRS, [1, np.nan, np.inf], "score is missing.* row 1 .* 1 more"),
        (PAIRS, [1, 2, pd.NA], "score is missing.* row 2"),
        (PAIRS, [1, "absent", 2], "not a finite number in row 1"),
        (PAIRS, [1, 2], "one score for each of 3 rows"),
        (PAIRS, None, "requires y"),
        ([("a", 1), (None, 2)], [1, 2], "item is missing in row 1"),
        (np.array([[1, 1], [2, np.nan]]), [1, 2], "grader is missing in row 1"),
        (pd.DataFrame([["a", "x"], [None, "y"]], dtype="string"), [1, 2], "item is missing"),
        (pd.DataFrame([[1, None], [2, 3]], dtype="category"), [1, 2], "grader is missing"),
        (pl.DataFrame({"a": [1, None], "b": ["x", "y"]}), [1, 2], "item is missing in row 1"),
        (pd.DataFrame(PAIRS, columns=["grader", "item"]), [1, 2, 3], "grader before the item"),
        ([({}, 1)], [1], "hashable"),
        (np.ones((3, 3)), [1, 2, 3], "two columns"),
        (np.ones((0, 2)), [], "at least one row"),
    ],
)
def test_bad_data(X, y, message):
    with pytest.raises(ValueError, match=message):
        PeerGrading().fit(X, y)


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ({"a": np.nan}, "known grade of 'a'"),
        ({"A": 1}, "No item in known_grades"),
        ([1, 2], "dict"),
        (pd.Series([1, 2], index=["a", "a"]), "twice"),
    ],
)
def test_bad_known_grades(known, message):
    with pytest.raises(ValueError, match=message):
        PeerGrading().fit(PAIRS, [1, 2, 3], known_grades=known)


@pytest.mark.parametrize(
    "bad", [{"noise_scale": 0}, {"noise_df": np.inf}, {"grade_mean": "70"}, {"max_iter": 0}]
)
def test_bad_parameters(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        PeerGrading(**bad).fit(PAIRS, [1, 2, 3])


def test_warnings_and_unfitted():
    X, y, _ = simulate()
    with pytest.raises(NotFittedError):
        PeerGrading().predict(X)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert not PeerGrading(max_iter=1).fit(X, y).converged_
    with pytest.warns(UserWarning, match="no score, such as 999"):
        PeerGrading().fit(X, y, known_grades={0: 70, 999: 50})
