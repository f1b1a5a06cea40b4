"""Models saved by every release open, predict the same and carry on.

Run this file to save the present format's models. It leaves those that exist alone.
"""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier

import mapreg
from mapreg import linear_model
from mapreg._saving.saved import FORMAT_VERSION
from mapreg.likelihoods import Binomial, Normal, Tweedie, ZeroInflated
from mapreg.priors import (
    Fixed,
    Flat,
    Gaussian,
    GroupLaplace,
    Jeffreys,
    Laplace,
    RandomWalk,
    StudentT,
)

SAVED = Path(__file__).parent / "data" / "saved"
FILES = sorted(SAVED.glob("*/*.pickle"))
# The coefficients that the last release of format 3 gave each older stream after its second half.
CONTINUED = json.loads((SAVED / "continued.json").read_text())
HALF = 40
WITH_ROWS = "amounts_stream", "diagonal_stream"  # the young streams that format 3 saved with rows


def models():
    """Each kind of model, with its data and whether it stops half-way through a stream."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2 * HALF, 4))
    y = X @ [1.0, -0.5, 0.0, 0.2] + rng.standard_normal(len(X))
    labels = np.array(["low", "middle", "high"])[np.digitize(y, [-0.5, 0.5])]
    mixed = {0: Flat(), 1: Laplace(upper=0), 2: StudentT(4, scale=1.0), 3: Gaussian(0.1, 0.5)}
    earlier = mapreg.MAPLinearRegression().fit(X[:HALF], y[:HALF]).posterior_
    pairs = np.column_stack([np.arange(len(X)) // 4, rng.integers(8, size=len(X))])
    offset = {0: Fixed(1), "*": Flat()}
    times = np.rec.fromarrays([X[:, 3] < 1, np.exp(y).round(1) + 0.1]).view(np.ndarray)
    zeros = ZeroInflated("negative_binomial", [3])
    found = {
        "mle": (mapreg.MLELinearRegression(), X, y),
        "linear": (mapreg.MAPLinearRegression(mixed, prior_scale=0.5), X, y),
        "linear_evidence": (mapreg.MAPLinearRegression(prior_scale="evidence"), X, y),
        "linear_from_posterior": (mapreg.MAPLinearRegression(earlier), X[HALF:], y[HALF:]),
        "linear_stream": (mapreg.MAPLinearRegression("laplace", alpha=0.1), X, y),
        "linear_cv": (mapreg.MAPLinearRegressionCV(alphas=8), X, y),
        "logistic": (mapreg.MAPLogisticRegression(), X, labels),
        "logistic_stream": (mapreg.MAPLogisticRegression(), X, y > 0),
        "logistic_cv": (mapreg.MAPLogisticRegressionCV(prior_scales=8), X, y > 0),
        "general": (mapreg.MAPRegression(Normal(), "laplace"), X, y),
        "general_stream": (mapreg.MAPRegression("binomial"), X, y > 0),
        "general_cv": (mapreg.MAPRegressionCV("binomial", prior_scales=8), X, y > 0),
        "counts": (mapreg.MAPRegression("negative_binomial", offset), X, np.exp(y).round()),
        "amounts_stream": (
            mapreg.MAPRegression(Tweedie(1.3), weight_type="precision"),
            X,
            np.exp(y).round(),
        ),
        "diagonal_stream": (mapreg.MAPLinearRegression(store_posterior="diagonal"), X, y),
        "packed_stream": (mapreg.MAPLinearRegression(), rng.normal(size=(len(X), 32)).round(1), y),
        "sums_stream": (mapreg.MAPRegression("gamma"), X[:, :1], np.exp(y)),
        "categories_stream": (
            mapreg.MAPLinearRegression(
                {0: RandomWalk(), "*": GroupLaplace()}, categorical_features=[0]
            ),
            np.column_stack([np.arange(len(X)) % 8, X]),
            y,
        ),
        "many_levels": (
            mapreg.MAPLinearRegression(categorical_features=[0]),
            np.column_stack([np.arange(1100) % 1050, np.arange(1100) % 3]),
            np.resize(y, 1100).round(1),
        ),
        "mixed": (
            mapreg.MAPLogisticRegression(
                {0: Gaussian(scale="evidence"), "*": Flat()}, categorical_features=[0]
            ),
            np.column_stack([np.arange(len(X)) % 8, X[:, 0]]),
            y + np.arange(len(X)) % 8 / 2 > 1.75,
        ),
        "formula_stream": (
            mapreg.MLELinearRegression(formula="C(x0):log(x3) + s(x2, k=5) + (x2 | x1)"),
            np.column_stack([pairs[:, 1] % 2, np.arange(len(X)) % 8, X[:, 0], np.exp(X[:, 1])]),
            y + np.arange(len(X)) % 8 * (1 + X[:, 0] / 4) + np.arange(len(X)) % 2 * X[:, 0],
        ),
        "probit": (mapreg.MAPRegression(Binomial("probit")), X, y > 0),
        "beta_stream": (mapreg.MAPRegression("beta"), X, 1 / (1 + np.exp(y))),
        "zero_inflated": (
            mapreg.MAPRegression(zeros),
            X,
            np.exp(y + 1).round() * (pairs[:, 1] > 2),
        ),
        "jeffreys": (mapreg.MAPLogisticRegression(Jeffreys()), X, y > 1),
        "ordinal_stream": (mapreg.MAPOrdinalRegression(), X, np.digitize(y, [-0.5, 0.5])),
        "ordinal_cv": (mapreg.MAPOrdinalRegressionCV(prior_scales=8), X, np.digitize(y, [0, 1])),
        "cox": (mapreg.MAPSurvivalRegression(), X, times),
        "weibull_stream": (mapreg.MAPSurvivalRegression("weibull"), X, times),
        "lognormal_cv": (mapreg.MAPSurvivalRegressionCV("lognormal", prior_scales=8), X, times),
        "peer_grading": (mapreg.PeerGrading(), pairs, y),
    }
    for name in linear_model.__all__:
        if isinstance(kind := getattr(linear_model, name), type):
            amounts = np.exp(y) if name.endswith("Regressor") else y
            found[name] = kind(), X, y > 0 if is_classifier(kind()) else amounts
    return found


def fitted(name, model, X, y):
    if not name.endswith("stream"):
        return model.fit(X, y)
    options = {"classes": np.unique(y)} if is_classifier(model) else {}
    for _ in range(4 if "sums" in name else 0):  # past the rows that are kept as they are
        model.partial_fit(X[:HALF], y[:HALF])
    return model.partial_fit(X[:HALF], y[:HALF], **options)


def outputs(model, X):
    found = {"score": getattr(model, "predict_proba", model.predict)(X)}
    if hasattr(model, "predict_survival"):
        found["survival"] = model.predict_survival(X, [0.5, 2])
    if hasattr(model, "posterior_"):
        found["lower"] = model.summary().lower
    return found


class Plain(pickle.Pickler):
    """Writes arrays as lists, which every version of numpy reads."""

    def reducer_override(self, value):
        if isinstance(value, np.ndarray) and value.size:
            dtype = value.dtype.descr if value.dtype.names else value.dtype.str
            return np.array, (value.tolist(), dtype)
        if isinstance(value, np.ndarray):
            return np.zeros, (value.shape, value.dtype.str)
        return (type(value), (value.item(),)) if isinstance(value, np.generic) else NotImplemented


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.split(".")[0] in ("mapreg", "numpy", "builtins"), f"{module}.{name}"
        assert module.startswith("numpy") or "._" not in f"{module}.{name}", f"{module}.{name}"
        return super().find_class(module, name)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_saved_model_opens_whole(path):
    model, X, y, expected = pickle.loads(path.read_bytes())
    for name, values in outputs(model, X).items():
        assert_allclose(values, expected[name], rtol=1e-6 if name == "lower" else 1e-12)
    clone(model)  # which needs every parameter, those added since included
    if path.stem.endswith("stream"):
        expected = CONTINUED.get(f"{path.parent.name}/{path.stem}")
        if expected is None:
            fresh = pickle.loads(pickle.dumps(fitted(path.stem, clone(model), X, y)))
            expected = fresh.partial_fit(X[HALF:], y[HALF:]).coef_
        assert_allclose(model.partial_fit(X[HALF:], y[HALF:]).coef_, expected, atol=1e-8)


@pytest.mark.parametrize("name", models())
def test_the_present_format_is_saved_and_public(name):
    model, X, y = models()[name]
    outputs(fitted(name, model, X, y), X)
    opened = PublicOnly(io.BytesIO(pickle.dumps(model))).load()
    saved = pickle.loads((SAVED / f"format-{FORMAT_VERSION}" / f"{name}.pickle").read_bytes())[0]
    assert vars(opened).keys() == vars(saved).keys()


@pytest.mark.parametrize("name", WITH_ROWS)
def test_rows_that_an_earlier_format_saved_are_not_saved_again(name):
    model, X, _, expected = pickle.loads((SAVED / "format-3" / f"{name}.pickle").read_bytes())
    saved = pickle.dumps(model)
    assert sum(entry.tobytes() in saved for entry in X[:HALF].ravel()) < 4
    assert_allclose(pickle.loads(saved).predict(X), expected["score"])


def test_no_saved_state_depends_on_the_order_of_fields():
    model, X, y = models()["sums_stream"]
    state = fitted("sums_stream", model, X, y).__getstate__()

    def reversed_keys(value):
        if type(value) is dict:
            return {key: reversed_keys(value[key]) for key in reversed(value)}
        return [reversed_keys(part) for part in value] if type(value) is list else value

    assert list(state["_stream_"]["past"]["sums"]) == ["log_likelihood", "numerator", "denominator"]
    opened = object.__new__(type(model))
    opened.__setstate__(reversed_keys(state))
    expected = pickle.loads(pickle.dumps(model)).partial_fit(X, y)
    assert_allclose(opened.partial_fit(X, y).summary().upper, expected.summary().upper)


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("mapreg._saving.saved.FORMAT_VERSION", FORMAT_VERSION + 1)
        saved = pickle.dumps(mapreg.MAPLinearRegression())
    with pytest.raises(ValueError, match="Upgrade mapreg"):
        pickle.loads(saved)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(("name", "n_rows"), [("normal", 900), ("poisson", 1400), ("normal", 150)])
def test_a_pickle_holds_half_of_one_matrix(name, n_rows, method):
    rows = np.random.default_rng(0).normal(size=(n_rows, 200)) / 10
    y = np.random.default_rng(1).poisson(2, n_rows)
    model = getattr(mapreg.MAPRegression(name), method)(rows, y)
    saved = pickle.dumps(model)
    assert len(saved) < 8 * 200**2 * 0.62
    loaded = pickle.loads(saved)
    np.testing.assert_allclose(loaded.posterior_.variance, model.posterior_.variance, rtol=1e-12)
    for own in model, loaded:
        own.partial_fit(rows[:50], y[50:100])
    np.testing.assert_allclose(loaded.coef_, model.coef_, atol=1e-12)


if __name__ == "__main__":
    folder = SAVED / f"format-{FORMAT_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, (model, X, y) in models().items():
        if not (path := folder / f"{name}.pickle").exists():
            with path.open("wb") as file:
                Plain(file, protocol=4).dump((model, X, y, outputs(fitted(name, model, X, y), X)))
