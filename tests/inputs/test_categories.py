"""Category columns give the fit of their dummies, on every route, or a message that names them."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from sklearn.base import clone, is_classifier

from mapreg import (
    MAPLinearRegression,
    MAPLinearRegressionCV,
    MAPLogisticRegression,
    MAPLogisticRegressionCV,
    MAPRegression,
    MAPRegressionCV,
    MLELinearRegression,
    plot,
    predict_interval,
)
from mapreg.priors import Fixed, Flat, Gaussian, GroupLaplace, Laplace, RandomWalk, StudentT

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:The best score is at the",
    "ignore:The column 'town' holds 'new'",
    "ignore:The first rows of this stream",
)

rng, N = np.random.default_rng(0), 900
FRAME = pd.DataFrame(
    {
        "town": rng.choice(list("abcdefg"), N),
        "year": rng.integers(2000, 2020, N),
        "fuel": rng.choice(["diesel", "petrol", "gas"], N),
    }
)
DUMMIES = pd.concat([pd.get_dummies(FRAME[[name]], dtype=float) for name in FRAME], axis=1)
SCORE = (DUMMIES - DUMMIES.mean()).to_numpy() @ rng.normal(size=11) / DUMMIES.std().max()
NUMBERS, COUNTS = SCORE + rng.normal(size=N) / 3, rng.poisson(np.exp(SCORE))
CLASSES = np.digitize(SCORE + rng.logistic(size=N), [-1, 1])
MODELS = [
    (MAPLinearRegression(), NUMBERS),
    (MAPLinearRegression("laplace", prior_scale=0.02), np.c_[NUMBERS, COUNTS]),
    (MAPLinearRegression(prior_scale="evidence", fit_intercept=False), NUMBERS),
    (MAPLinearRegression(Gaussian(autoscale=True)), NUMBERS),
    (MAPLogisticRegression(), CLASSES),
    (MAPLogisticRegression("laplace"), CLASSES > 0),
    (MAPRegression("negative_binomial"), COUNTS),
]
OTHERS = [
    (MAPLinearRegression(solver="sgd", random_state=0), NUMBERS),
    (MAPLinearRegressionCV(alphas=9), NUMBERS),
    (MAPLinearRegressionCV("laplace", alphas=9, cv=3, scoring="r2"), NUMBERS),
    (MAPLogisticRegressionCV(prior_scales=5, scoring="accuracy"), CLASSES),
    (MAPRegressionCV("poisson", prior_scales=5, cv=3), COUNTS),
]


def named(cases):
    return pytest.mark.parametrize(("model", "y"), cases, ids=[repr(own) for own, _ in cases])


def assert_same(found, expected, X, dummies, tol=1e-5):
    assert_allclose(found.coef_, expected.coef_, atol=tol)
    assert_allclose(found.summary().upper, expected.summary().upper, tol, tol)
    assert_allclose(predict_interval(found, X), predict_interval(expected, dummies), tol, tol)


@named(MODELS + OTHERS)
def test_levels_equal_their_dummies(model, y):
    weights = np.arange(N) % 3
    if not is_classifier(model):
        model = clone(model).set_params(weight_type="frequency")
    found = pickle.loads(pickle.dumps(clone(model).fit(FRAME, y, weights)))
    assert_same(found, clone(model).fit(DUMMIES, y, weights), FRAME[:9], DUMMIES[:9])
    assert found.coef_names_[[0, 7, 10]].tolist() == ["town[a]", "year", "fuel[petrol]"]


@named(MODELS)
def test_dask_frames_equal_their_dummies(model, y):
    dd = pytest.importorskip("dask.dataframe")
    lazy = dd.from_pandas(FRAME.astype({"town": "category"}), npartitions=2)
    with pytest.importorskip("dask").config.set(scheduler="synchronous"):
        found, expected = clone(model).fit(lazy, y), clone(model).fit(DUMMIES, y)
        assert_allclose(found.predict(lazy).compute(), found.predict(FRAME))
    assert_same(found, expected, FRAME[:9], DUMMIES[:9], 1e-4)


@pytest.mark.filterwarnings("ignore:This chunk disagrees")
@named([*MODELS, (MLELinearRegression(), NUMBERS)])
@pytest.mark.parametrize("first", [40, 300])
def test_a_stream_takes_up_new_levels(model, y, first):
    late = FRAME["town"].isin(["a", "d"]) | (FRAME["fuel"] == "diesel")
    chunks = np.split(np.argsort(late, kind="stable").to_numpy(), [first, 600])
    options = {"classes": np.unique(y)} if is_classifier(model) else {}
    found, expected = clone(model), clone(model)
    for rows in chunks:
        found = pickle.loads(pickle.dumps(found)).partial_fit(FRAME.iloc[rows], y[rows], **options)
        if hasattr(model, "prior"):
            expected = pickle.loads(pickle.dumps(expected))
            expected.partial_fit(DUMMIES.iloc[rows], y[rows], **options)
    dummies = DUMMIES[:9] if hasattr(model, "prior") else FRAME[:9]
    if not hasattr(model, "prior"):
        expected.fit(FRAME, y)
    assert_same(found, expected, FRAME[:9], dummies, 1e-4)


def test_a_refused_chunk_adds_no_level():
    stream = MAPLinearRegression().partial_fit(FRAME, NUMBERS)
    with pytest.raises(ValueError, match="NaN"):
        stream.partial_fit(FRAME.assign(town="new"), NUMBERS * np.nan)
    assert len(stream.coef_names_) == 11


def test_a_posterior_as_the_prior_gains_levels_and_keeps_its_own():
    first, options = FRAME["town"] < "e", {"noise_scale": 0.3}
    later = ~first | (FRAME.index < 50)
    plain = MAPLinearRegression(Gaussian(1, 0.5), **options)
    earlier = clone(plain).fit(FRAME[~later], NUMBERS[~later]).posterior_
    found = MAPLinearRegression(earlier, **options).fit(FRAME[later].iloc[:, ::-1], NUMBERS[later])
    expected, new = plain.fit(FRAME, NUMBERS), FRAME[:3].assign(town=["a", "g", "new"])
    assert_allclose(predict_interval(found, new.iloc[:, ::-1]), predict_interval(expected, new))


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.to_numpy(),
        lambda X: X.to_numpy().tolist(),
        lambda X: pl.from_pandas(X),
        lambda X: X.astype({"year": pd.SparseDtype(float, 0)}),
        lambda X: X.apply(lambda own: own.rank(method="dense") if own.dtype != int else own),
        lambda X: sparse.csr_array(
            X.apply(lambda own: own.rank(method="dense") - 1 if own.dtype != int else own)
        ),
    ],
    ids=["objects", "lists", "polars", "sparse frame", "floats", "sparse"],
)
def test_listed_columns_of_any_table(convert):
    found = MLELinearRegression(categorical_features=[0, -1]).fit(convert(FRAME), NUMBERS)
    assert_allclose(
        found.predict(convert(FRAME)), MLELinearRegression().fit(FRAME, NUMBERS).predict(FRAME)
    )
    assert found.coef_[0] == found.coef_[8] == 0


@pytest.mark.parametrize(
    ("model", "y", "dropped"),
    [
        (MLELinearRegression(fit_intercept=False), NUMBERS, ["fuel_diesel"]),
        (MAPLinearRegression(alpha=0), NUMBERS, ["town_a", "fuel_diesel"]),
        (MAPLogisticRegression("flat"), CLASSES, ["town_a", "fuel_diesel"]),
        (MAPRegression("poisson", "flat"), COUNTS, ["town_a", "fuel_diesel"]),
    ],
)
def test_reference_levels_equal_dropped_dummies(model, y, dropped):
    found, expected = clone(model).fit(FRAME, y), clone(model).fit(DUMMIES.drop(columns=dropped), y)
    errors = found.summary().std_error
    assert_allclose(errors[errors > 0], expected.summary().std_error, rtol=1e-5)
    assert_allclose(found.coef_[found.coef_ != 0], expected.coef_.ravel(), atol=1e-6)
    assert getattr(found, "rank_", None) == getattr(expected, "rank_", None)


def test_keys_go_from_a_level_to_a_pattern():
    X = FRAME.assign(town=FRAME["town"].map("[{}]*".format))
    prior = {
        "f*[g*": Fixed(2),
        "*": Fixed(1),
        range(2): Fixed(3),
        0: Fixed(4),
        "town[[b]*]": Fixed(5),
    }
    coef = MAPLinearRegression(prior).fit(X, NUMBERS).coef_
    assert coef.tolist() == [4, 5, 4, 4, 4, 4, 4, 3, 1, 2, 1]
    chosen = MAPLinearRegression({"fuel[gas]": Fixed(0), "*": Flat()}).fit(FRAME, NUMBERS)
    assert chosen.coef_names_[chosen.coef_ == 0].tolist() == ["town[a]", "fuel[gas]"]


def test_a_declared_level_can_be_named_and_an_ordered_one_is_walked_through():
    X = FRAME[["town"]].astype(pd.CategoricalDtype(list("abcxdefg"), ordered=True))
    assert MAPLinearRegression({"town[x]": Gaussian(2, 1)}).fit(X, NUMBERS).coef_[
        3
    ] == pytest.approx(2)
    coef = MAPLinearRegression(RandomWalk()).fit(X, NUMBERS).coef_
    assert coef[3] == pytest.approx((coef[2] + coef[4]) / 2)
    assert len(MAPLinearRegression().fit(X, NUMBERS).coef_) == 7


@pytest.mark.parametrize(
    ("prior", "known"),
    [
        (Laplace(1, 2), stats.laplace(1, 2)),
        (StudentT(6, -1, 2), stats.t(6, -1, 2)),
        (Gaussian(0, 2, lower=0), stats.halfnorm(0, 2)),
        (GroupLaplace(2), stats.norm(0, 2 * (8 / 7) ** 0.5)),
    ],
    ids=["laplace", "student", "bounded", "group"],
)
def test_a_new_level_has_its_priors_moments(prior, known):
    model = MAPLinearRegression({"town": prior}, noise_scale=1).fit(FRAME[["town"]], NUMBERS)
    mean, std = model.predict(pd.DataFrame({"town": ["new"]}), return_std=True)
    assert mean == pytest.approx(model.intercept_ + known.mean())
    assert std**2 == pytest.approx(1 + model.posterior_.covariance[0, 0] + known.var(), rel=1e-4)


def test_a_new_level_widens_the_intervals_of_each_class():
    model, X = MAPLogisticRegression().fit(FRAME, CLASSES), FRAME[:1]
    expected = clone(model).fit(DUMMIES.assign(new=0.0), CLASSES)
    row = DUMMIES[:1].assign(new=1.0, **{f"town_{X['town'][0]}": 0.0})
    assert_allclose(
        predict_interval(model, X.assign(town="new")), predict_interval(expected, row), 1e-5
    )


@pytest.mark.parametrize(
    "prior", [Flat(), Gaussian(np.zeros(7)), RandomWalk()], ids=["flat", "array", "walk"]
)
def test_a_new_level_without_a_prior_is_named(prior):
    model = MAPLinearRegression({"town": prior}).fit(FRAME, NUMBERS)
    with pytest.raises(ValueError, match="'town' holds 'new'"):
        model.predict(FRAME.assign(town="new"))


@pytest.mark.parametrize(
    ("column", "listed", "message"),
    [
        (["missing", None, "b"], "auto", "'town' has both missing values and the text 'missing'"),
        (np.array(["01", "2", "3"], object), "auto", "mostly numbers.*'town'. Convert"),
        (["12.5", "n/a", "1,200"], "auto", "mostly numbers.*'town', but for 'n/a', '1,200'"),
        (pd.array(["1", "2", "3"], "string"), "auto", "mostly numbers.*'town'. Convert"),
        ([1, "1", "a"], ["town"], r"share the name 'town\[1\]'"),
        (list("abc"), ["city"], "categorical_features holds 'city'"),
        (list("abc"), "town", "categorical_features must be"),
        (pd.to_datetime(["2020"] * 3), "auto", "date columns: 'town'"),
    ],
)
def test_bad_columns_are_named(column, listed, message):
    with pytest.raises(ValueError, match=message):
        MAPLinearRegression(categorical_features=listed).fit(
            FRAME[:3].assign(town=column), [0, 1, 2]
        )


def test_faults_at_prediction_are_named():
    model = MAPLinearRegression(categorical_features=["year"]).fit(FRAME.assign(age=1.0), NUMBERS)
    with pytest.raises(ValueError, match=r"'year' holds '20..' where training had 20"):
        model.predict(FRAME.astype(str).assign(age=1.0))
    with pytest.raises(ValueError, match="NaN in column 'age'"):
        model.predict(FRAME.assign(age=np.nan))


@pytest.mark.parametrize(
    ("column", "prior", "message"),
    [
        ([f"id{k}" for k in range(N)], "gaussian", "'town' has 900 different texts"),
        (["a", "A", "b ", "b", "c"] * 180, "gaussian", "'town'.*: 'A', 'a', 'b', 'b '"),
        (FRAME["year"], {"town": Gaussian(scale="evidence")}, "'town'.*categorical_features"),
    ],
)
def test_doubtful_columns_warn(column, prior, message):
    with pytest.warns(UserWarning, match=message):
        MAPLinearRegression(prior).fit(FRAME.assign(town=column), NUMBERS)


def test_levels_stay_text_in_plots():
    X = pd.DataFrame({"_x": FRAME["fuel"].map("<b>$a_b_{}$".format)})
    model = MAPLinearRegressionCV(alphas=5).fit(X, NUMBERS)
    assert "<b>" not in model.summary()._repr_html_()
    ticks, lines = plot.coefficients(model), plot.path(model)
    for ax, texts in (ticks, ticks.get_yticklabels()), (lines, lines.get_legend().get_texts()):
        ax.figure.canvas.draw()
        assert {text.get_text() for text in texts} >= set(model.coef_names_)


def test_a_level_without_weight_is_unseen():
    codes = np.arange(40)[:, None] % 4
    y, kept = np.sin(np.arange(40)) + codes[:, 0], codes[:, 0] > 0
    weighted = MLELinearRegression(categorical_features=[0]).fit(codes, y, 1.0 * kept)
    dropped = MLELinearRegression(categorical_features=[0]).fit(codes[kept], y[kept])
    found = weighted.summary(codes, y, method="sandwich", sample_weight=1.0 * kept)
    assert_allclose(found.upper, dropped.summary(codes[kept], y[kept], method="sandwich").upper)
    with pytest.raises(ValueError, match="training did not see"):
        weighted.predict([[0]])


def test_a_level_with_other_digits_is_not_new():
    model = MAPLinearRegression(categorical_features=[0]).fit(np.float32([[0.1], [0.2]]), [0, 1])
    with pytest.raises(ValueError, match=r"0\.1 where training had 0\.10+1"):
        model.predict([[0.1]])


def test_a_walk_is_not_cut_misordered_or_extended_in_silence():
    X = np.array([[f"week{k}"] for k in range(1, 13)], dtype=object)
    walk = MAPLinearRegression(RandomWalk(1), noise_scale=1, categorical_features=[0])
    with pytest.warns(UserWarning, match="alphabetical order: 'week1', 'week10'"):
        walk.fit(X, np.sin(np.arange(12)))
    earlier = walk.fit(X[:5], np.sin(np.arange(5))).posterior_
    with pytest.raises(ValueError, match=r"lacks 'x0\[week6\]'"):
        walk.set_params(prior=earlier).fit(X[5:6], [1])
    with pytest.raises(ValueError, match="cut it out"):
        walk.set_params(prior={0: RandomWalk(1), "x0[week2]": Fixed(0)}).fit(X[:5], np.arange(5))
