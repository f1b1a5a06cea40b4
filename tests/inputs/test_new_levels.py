"""Missing, new and respelt levels, in every kind of frame, and in an export."""

import datetime
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LogisticRegression, Ridge

from mapreg import (
    MAPLinearRegression,
    MAPLogisticRegression,
    MLELinearRegression,
    predict_interval,
    to_sklearn,
)
from mapreg.priors import Flat, Gaussian, RandomWalk

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

rng = np.random.default_rng(0)
CODES, x = rng.integers(3, size=90), rng.normal(size=90)
y, DESIGN = CODES + x + rng.normal(size=90), np.c_[np.eye(3)[CODES], x]
DAYS = [datetime.date(2020, month, 1) for month in (1, 2, 3)]


def table(levels, dtype=None):
    return pd.DataFrame({"kind": pd.Series([levels[code] for code in CODES], dtype=dtype), "x": x})


def chunked_dictionary(X):
    """Each chunk has a dictionary of its own."""
    kind = pa.array(X["kind"], from_pandas=True)
    return pa.table(
        {
            "kind": pa.chunked_array([kind[:1].dictionary_encode(), kind[1:].dictionary_encode()]),
            "x": x,
        }
    )


FRAMES = {
    "object": lambda X: X.astype({"kind": object}),
    "string": lambda X: X.astype({"kind": "string"}),
    "category": lambda X: X.astype({"kind": "category"}),
    "polars": pl.from_pandas,
    "polars category": lambda X: pl.from_pandas(X).cast({"kind": pl.Categorical}),
    "polars enum": lambda X: pl.from_pandas(X).cast({"kind": pl.Enum(["a", "unused", "b"])}),
    "arrow": pa.table,
    "arrow view": lambda X: pa.table(
        {"kind": pa.array(X["kind"], pa.string()).cast(pa.string_view()), "x": x}
    ),
    "arrow batch": lambda X: pa.table(X).to_batches()[0],
    "arrow dictionaries": chunked_dictionary,
    "arrow in pandas": lambda X: pa.table(X.astype({"kind": "category"})).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
}


@pytest.mark.parametrize("frame", FRAMES)
def test_a_missing_value_is_the_last_level(frame):
    X, expected = FRAMES[frame](table(["a", "b", None])), Ridge().fit(DESIGN, y)
    model = MAPLinearRegression().fit(X, y)
    found = dict(zip(model.coef_names_, model.coef_, strict=True))
    assert list(found)[2:] == ["kind[missing]", "x"]
    assert_allclose([found[name] for name in sorted(found)], expected.coef_)
    assert_allclose(model.predict(X), expected.predict(DESIGN))


@pytest.mark.parametrize("levels", [["a", "b", None], [1.0, 2.0, np.nan]], ids=["text", "numbers"])
@pytest.mark.parametrize("route", ["stream", "dask", "array"])
def test_a_missing_level_on_every_route(levels, route):
    X, model = table(levels, object), MAPLinearRegression(categorical_features=[0])
    if route == "stream":  # the missing level comes first
        for code in 2, 1, 0:
            model.partial_fit(X[code == CODES], y[code == CODES])
    elif route == "dask":
        model.fit(pytest.importorskip("dask.dataframe").from_pandas(table(levels), 3), y)
    else:
        model.fit(X.to_numpy(), y)
    assert_allclose(model.coef_, Ridge().fit(DESIGN, y).coef_)


def test_a_missing_level_has_no_place_in_a_walk_but_may_have_its_own_prior():
    X = table(["a", "b", None])
    with pytest.raises(ValueError, match=r"'kind\[missing\]': Gaussian"):
        MAPLinearRegression({"kind": RandomWalk()}).fit(X, y)
    model = MAPLinearRegression({"kind": RandomWalk(), "kind[missing]": Gaussian()})
    assert np.isfinite(model.fit(X, y).summary().std_error).all()
    assert model.fit(table(list("abc")), y).coef_names_[3] == "kind[missing]"


def test_digits_in_an_array_are_refused_until_listed():
    X = table(["01", "02", "10"], object).to_numpy()
    for rows in X, X.tolist():
        with pytest.raises(ValueError, match=r"mostly numbers.*'x0'"):
            MAPLinearRegression().fit(rows, y)
    assert MAPLinearRegression(categorical_features=[0]).fit(X, y).coef_names_[0] == "x0[01]"


def test_a_lazy_frame_is_told_to_collect():
    X = pl.from_pandas(table(list("abc")))
    with pytest.raises(ValueError, match="collect"):
        MAPLinearRegression().fit(X.lazy(), y)
    with pytest.raises(ValueError, match="collect"):
        MAPLinearRegression().fit(X, y).predict(X.lazy())


PRIORS = {"random": Gaussian(scale="evidence"), "proper": Gaussian(2, 1), "flat": Flat()}
OUTCOMES = {
    "auto": {"random": "quiet", "proper": "warns", "flat": "error"},
    "ignore": dict.fromkeys(PRIORS, "quiet"),
    "error": dict.fromkeys(PRIORS, "error"),
}


def outcome(predict, X):
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            return predict(X), "warns" if caught else "quiet"
    except ValueError:
        return None, "error"


@pytest.mark.parametrize("policy", OUTCOMES)
@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("new", ["z", None])
def test_what_a_new_level_gets_in_a_model_and_its_export(policy, prior, new):
    X = table(list("abc"))
    model = MAPLinearRegression({"kind": PRIORS[prior]}, handle_unknown=policy).fit(X, y)
    later = X[:2].assign(kind=["a", new])
    (found, kind), (exported, exported_kind) = (
        outcome(each.predict, later) for each in (model, to_sklearn(model))
    )
    assert kind == OUTCOMES[policy][prior]
    assert exported_kind == ("warns" if (policy, prior) == ("auto", "random") else kind)
    if kind != "error":
        effect = {"random": 0, "proper": 2, "flat": model.coef_[:3].mean()}[prior]
        assert found[1] == pytest.approx(model.intercept_ + effect + model.coef_[3] * x[1])
        assert_allclose(exported, found)


def test_an_ignored_level_of_several_classes_takes_each_ones_mean():
    X = table(list("abc"))
    model = MAPLogisticRegression("flat", handle_unknown="ignore").fit(X, np.arange(90) % 7 % 3)
    new = X[:3].assign(kind="z")
    expected = np.mean([model.decision_function(new.assign(kind=kind)) for kind in "abc"], axis=0)
    assert_allclose(model.decision_function(new), expected)
    assert_allclose(to_sklearn(model).predict_proba(new), model.predict_proba(new))
    lower, upper = predict_interval(model, new)
    assert ((lower < model.predict_proba(new)) & (model.predict_proba(new) < upper)).all()


@pytest.mark.parametrize(
    ("levels", "respelt"),
    [
        (["Gas", "oil", "wood"], " gas"),
        (["02134", "02139", "07030"], 2134),
        (["7", "8", "12"], "7.0"),
        ([7, 8, 12], "07"),
        (["007A", "008B", "012C"], "7a"),
        (DAYS, "2020/01/01"),
        (["TRUE", "FALSE", "unknown"], True),
        (DAYS, "2020-01-01"),
        (["2020-01-01", "2020-02-01", "2020-03-01"], pd.Timestamp("2020-01-01")),
    ],
)
def test_a_respelt_level_is_an_error_in_most_rows_and_a_warning_in_few(levels, respelt):
    X = table(levels, "category")
    model = MAPLinearRegression({"kind": Gaussian(scale="evidence")}).fit(X, y)
    message = f"{respelt}'? where training had .*{levels[0]}"
    with pytest.raises(ValueError, match=message):
        model.predict(X[:3].assign(kind=pd.Series([respelt, respelt, levels[1]], dtype=object)))
    with pytest.warns(UserWarning, match=message):
        model.predict(X[:2].assign(kind=pd.Series([respelt, levels[1]], dtype=object)))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.from_pandas], ids=["pandas", "polars"])
@pytest.mark.parametrize(
    "levels",
    [["a", "b", None], [3, 1, None], [True, False, None], pd.to_datetime(DAYS), DAYS],
    ids=["text", "numbers", "booleans", "timestamps", "dates"],
)
def test_an_export_knows_every_level(levels, frame):
    X = frame(table(levels))
    model = MAPLinearRegression(categorical_features=["kind"]).fit(X, y)
    assert_allclose(to_sklearn(model).predict(X), model.predict(X))


@pytest.mark.parametrize("frame", ["object", "string", "category", "arrow"])
@pytest.mark.parametrize("policy", OUTCOMES)
def test_an_export_knows_a_missing_level_in_every_dtype(frame, policy):
    X = table(["a", "b", None])
    model = MAPLinearRegression(handle_unknown=policy).fit(FRAMES[frame](X), y)
    for dtype in object, "string", "category":
        assert_allclose(to_sklearn(model).predict(X.astype({"kind": dtype})), model.predict(X))


def test_levels_that_the_encoder_would_confuse_are_refused():
    X = table([2**60, 2**60 + 1, None], "Int64")  # it would hold them as floats
    with pytest.raises(ValueError, match="'kind' have no equivalent"):
        to_sklearn(MAPLinearRegression(categorical_features=["kind"]).fit(X, y))


def test_importances_are_by_input_column():
    X, labels = table(list("abc")), np.digitize(y, [0, 2])
    coef = LogisticRegression(tol=1e-10, max_iter=1000).fit(DESIGN, labels).coef_
    expected = np.linalg.norm(coef[:, :3]), np.linalg.norm(coef[:, 3])
    assert_allclose(MAPLogisticRegression().fit(X, labels).feature_importances_, expected, 1e-5)
    selector = SelectFromModel(MLELinearRegression(), importance_getter="feature_importances_")
    assert selector.fit(X, 9 * CODES + y).get_feature_names_out().tolist() == ["kind"]


def test_clusters_in_another_order_are_refused():
    X, groups = pd.DataFrame({"x": x}), pd.Series(np.arange(90) // 3)
    model = MLELinearRegression().fit(X, y)
    with pytest.raises(ValueError, match=r"groups\.loc\[X\.index\]"):
        model.summary(X, y, method="sandwich", groups=groups[::-1])
