"""Frames as people load them give the clean frame's result, or a message that names the column."""

import datetime
import decimal
import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from mapreg import MAPLinearRegression, MAPLogisticRegression, linear_model

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")

rng = np.random.default_rng(0)
COLUMNS = {
    "age": rng.integers(20, 80, 50),
    "dose": rng.integers(0, 40, 50) / 4,
    "smoker": rng.random(50) < 0.4,
}
LOADED = pd.DataFrame(COLUMNS)
CLEAN = LOADED.astype(float)
y = (CLEAN.dose + rng.logistic(-5, 2, 50) > 0).astype(int).to_numpy()
MODELS = [MAPLinearRegression(), MAPLogisticRegression(), linear_model.Lasso(0.01)]
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)

FRAMES = {
    "mixed": LOADED,
    "nullable": LOADED.convert_dtypes(),
    "arrow": LOADED.convert_dtypes(dtype_backend="pyarrow"),
    "csv to arrow": pd.read_csv(io.StringIO(LOADED.to_csv(index=False)), dtype_backend="pyarrow"),
    "object": LOADED.astype(object),
    "decimal": LOADED.assign(dose=LOADED.dose.map(decimal.Decimal)),
    "arrow decimal": LOADED.astype({"dose": pd.ArrowDtype(pa.decimal128(6, 2))}),
    "sparse": CLEAN.astype(pd.SparseDtype(float, 0)),
    "partly sparse": LOADED.astype({"smoker": pd.SparseDtype(bool, False)}),
    "sparse of mixed types": LOADED.astype(
        {name: pd.SparseDtype(dtype, dtype.type(0)) for name, dtype in LOADED.dtypes.items()}
    ),
    "odd index": LOADED.set_axis(["row"] * 50),
    "polars": pl.DataFrame(COLUMNS),
    "polars decimal": pl.DataFrame(COLUMNS).cast({"dose": pl.Decimal(6, 2), "age": pl.UInt8}),
    "arrow table": pa.table(COLUMNS),
}


@pytest.mark.filterwarnings("error::UserWarning")
@each_model
@pytest.mark.parametrize("name", FRAMES)
def test_frames_give_the_clean_result(model, name):
    clean, fitted = clone(model).fit(CLEAN, y), clone(model).fit(FRAMES[name], y)
    assert_allclose(fitted.coef_, clean.coef_, rtol=1e-9)
    assert_array_equal(fitted.feature_names_in_, list(COLUMNS))
    assert_allclose(clean.predict(FRAMES[name]), clean.predict(CLEAN))


VECTORS = {
    "series": pd.Series(y, index=range(50, 0, -1)),
    "nullable": pd.Series(y, dtype="Int64"),
    "nullable boolean": pd.Series(y, dtype="boolean"),
    "arrow": pd.Series(y, dtype="int8[pyarrow]"),
    "object": pd.Series(y, dtype=object),
    "one column": pd.DataFrame({"ill": y}),
    "one nullable column": pd.DataFrame({"ill": y}, dtype="Float64"),
    "polars": pl.Series(y),
    "polars boolean": pl.Series(y > 0),
    "one polars column": pl.DataFrame({"ill": y}),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
@each_model
@pytest.mark.parametrize("name", VECTORS)
def test_targets_give_the_clean_result(model, name):
    clean, fitted = clone(model).fit(CLEAN, y), clone(model).fit(CLEAN, VECTORS[name])
    assert_allclose(fitted.coef_, clean.coef_)
    assert_allclose(fitted.predict(CLEAN), clean.predict(CLEAN))


@pytest.mark.parametrize("dtype", ["str", "category", "string[pyarrow]", pl.String, pl.Categorical])
def test_text_labels(dtype):
    words = np.array(["ill", "well"])
    labels = (pd if isinstance(dtype, str) else pl).Series(words[y].tolist(), dtype=dtype)
    expected = words[MAPLogisticRegression().fit(CLEAN, y).predict(CLEAN)]
    assert_array_equal(MAPLogisticRegression().fit(CLEAN, labels).predict(CLEAN), expected)


DAYS = [datetime.date(2024, 1, 1) + datetime.timedelta(day) for day in range(50)]
WORDS, GAP = ["a", "b"] * 25, [1] * 49 + [None]
BAD_COLUMNS = {
    "text": (pd.Series(WORDS), "text"),
    "object text": (pd.Series([1] * 49 + ["n/a"], dtype=object), "text"),
    "arrow text": (pd.Series(WORDS, dtype=pd.ArrowDtype(pa.string())), "text"),
    "category": (pd.Series(WORDS, dtype="category"), "category"),
    "numeric category": (pd.Series(y, dtype="category"), "category"),
    "timestamps": (pd.to_datetime(pd.Series(DAYS), utc=True), "date"),
    "object dates": (pd.Series(DAYS), "date"),
    "arrow dates": (pd.Series(DAYS, dtype="date32[pyarrow]"), "date"),
    "durations": (pd.to_timedelta(pd.Series(y), unit="D"), "date"),
    "lists": (pd.Series([[1, 2]] * 50), "non-numeric"),
    "NaN": (pd.Series(GAP, dtype=float), "NaN"),
    "NA": (pd.Series(GAP, dtype="Int64"), "NaN"),
    "None": (pd.Series(GAP, dtype=object), "NaN"),
    "object NA": (pd.Series([1] * 49 + [pd.NA], dtype=object), "NaN"),
    "arrow null": (pd.Series(GAP, dtype="int64[pyarrow]"), "NaN"),
    "infinity": (pd.Series([1] * 49 + [np.inf]), "infinity"),
    "polars text": (pl.Series(WORDS), "text"),
    "polars category": (pl.Series(WORDS, dtype=pl.Categorical), "category"),
    "polars dates": (pl.Series(DAYS), "date"),
    "polars null": (pl.Series(GAP), "NaN"),
}


@each_model
@pytest.mark.parametrize("name", BAD_COLUMNS)
def test_a_bad_column_is_named(model, name):
    column, cause = BAD_COLUMNS[name]
    if isinstance(column, pl.Series):
        frame = pl.DataFrame(COLUMNS).with_columns(dose=column)
    else:
        frame = LOADED.assign(dose=column)
    levels = name != "object text" and cause in ("text", "category")
    if not (levels and hasattr(model, "categorical_features")):
        with pytest.raises(ValueError, match=f"{cause}.* 'dose'"):
            clone(model).fit(frame, y)
    with pytest.raises(ValueError, match=f"{cause}.* 'dose'"):
        clone(model).fit(CLEAN, y).predict(frame)


@each_model
@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["age", "smoker", "dose"], "out of place: 'smoker', 'dose'"),
        (["age", "smoker"], "missing:\n- dose"),
        (["age", "dose", "smoker", "height"], "unseen at fit time:\n- height"),
    ],
    ids=["reordered", "missing", "extra"],
)
def test_changed_columns_are_named(model, library, columns, message):
    frame = library.DataFrame({**COLUMNS, "height": y})
    with pytest.raises(ValueError, match=message):
        clone(model).fit(CLEAN, y).predict(frame[columns])


@each_model
def test_duplicated_columns_are_named(model):
    with pytest.raises(ValueError, match=r"duplicated.*'dose'"):
        clone(model).fit(CLEAN[["age", "dose", "dose"]], y)


def test_a_float32_frame_keeps_its_dtype_in_a_drop_in():
    for frame in (
        LOADED.astype({"age": "int8", "dose": "float32"}),
        pl.DataFrame(COLUMNS).cast(pl.Float32),
    ):
        assert linear_model.Ridge().fit(frame, y).predict(frame).dtype == np.float32
