"""A model that the package does not know, with two predictors, written as one class."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from outcomes import differences, estimates, information
from scipy import sparse, stats

from mapreg import MAPRegression, MAPRegressionCV, to_sklearn
from mapreg._likelihoods import Family
from mapreg._likelihoods.curvature import ByRow, Diagonal
from mapreg._terms.layout import Predictor
from mapreg.priors import Gaussian, Laplace


class LocationScale(Family):
    """y ~ N(mean, exp(log_scale)**2), where the log scale has `columns` of its own."""

    def __init__(self, columns=None):
        self.columns = columns

    @property
    def predictors(self):
        return Predictor(), Predictor("log scale", self.columns)

    def row_terms(self, response, scores):
        mean, log_scale = scores
        z = (response.y - mean) * np.exp(-log_scale)
        values = -(z**2 + np.log(2 * np.pi)) / 2 - log_scale
        return values, np.array([z * np.exp(-log_scale), z**2 - 1])

    def row_curvature(self, response, scores):
        """The expected information, since the observed is not positive semi-definite."""
        with np.errstate(over="ignore"):
            return Diagonal(np.array([np.exp(-2 * scores[1]), np.full(len(response), 2.0)]))

    def row_information(self, response, scores):
        inverse = np.exp(-scores[1])
        z = (response.y - scores[0]) * inverse
        return ByRow.of(np.array([[inverse**2, 2 * z * inverse], [2 * z * inverse, 2 * z**2]]))

    def start(self, y, weights):
        mean = np.average(y, weights=weights)
        return np.array([mean, np.log(np.average((y - mean) ** 2, weights=weights)) / 2])

    def expected_value(self, scores):
        return scores[0]


FAMILY = LocationScale([0, 2])
SLOPES = np.r_[1:5, 6, 7]  # among a summary's rows, those that have a prior


def rows(n=800):
    rng = np.random.default_rng(0)
    X = rng.normal(0.5, 1, (n, 4)) * (rng.random((n, 4)) < 0.7)
    y = rng.normal(1 + X[:, :3] @ [0.8, -0.5, 0.02], np.exp(0.4 * X[:, 0] - 0.3))
    return X, y, rng.integers(1, 4, n).astype(float)


def log_likelihood(b):
    X, y, weights = rows()
    return weights @ stats.norm.logpdf(y, b[0] + X @ b[1:5], np.exp(b[5] + X[:, [0, 2]] @ b[6:]))


@pytest.mark.parametrize("scale", [np.inf, 0.03])
@pytest.mark.parametrize(
    ("layout", "solver"),
    [(np.asarray, "auto"), (sparse.csc_array, "auto"), (np.asarray, "gradient")],
)
def test_the_fit_is_the_mode_and_its_errors_allow_for_both_predictors(scale, layout, solver):
    X, y, weights = rows()
    model = MAPRegression(FAMILY, Gaussian(scale=scale), solver=solver).fit(layout(X), y, weights)
    table = model.summary()

    def log_posterior(b):
        return log_likelihood(b) - ((b[SLOPES] / scale) ** 2).sum() / 2

    covariance = np.linalg.inv(information(log_posterior, table.estimate))
    step = covariance @ differences(log_posterior, table.estimate)
    assert_allclose(step, 0, atol=2e-5 if solver == "auto" else 2e-4)
    assert_allclose(table.std_error, np.sqrt(covariance.diagonal()), rtol=1e-4)
    assert model.log_likelihood_ == pytest.approx(log_likelihood(table.estimate), rel=1e-10)
    assert table.names[4:] == ["x3", "log scale: intercept", "log scale: x0", "log scale: x2"]


def test_a_lasso_meets_the_kkt_conditions():
    rate = 60
    found = estimates(MAPRegression(FAMILY, Laplace(scale=1 / rate)).fit(*rows()))
    gradient = differences(log_likelihood, found)
    zero = SLOPES[found[SLOPES] == 0]
    assert 0 < len(zero) < len(SLOPES)
    assert (abs(gradient[zero]) <= rate).all()
    gradient[SLOPES] -= rate * np.sign(found[SLOPES])
    assert_allclose(np.delete(gradient, zero), 0, atol=0.02)


def test_a_saved_model_opens_whole():
    X, y, _ = rows()
    model = MAPRegression(FAMILY).fit(X, y)
    opened = pickle.loads(pickle.dumps(model))
    assert str(opened.summary()) == str(model.summary())
    assert_allclose(opened.predict(X), model.predict(X))
    with pytest.raises(ValueError, match="no equivalent"):
        to_sklearn(model)


def test_a_sum_over_rows_may_be_split():
    X, y, _ = rows(30_000)
    table = MAPRegression(FAMILY).fit(X, y).summary()
    stream = MAPRegression(FAMILY)
    for run in np.array_split(np.arange(len(y)), 5):
        stream = pickle.loads(pickle.dumps(stream.partial_fit(X[run], y[run])))
    first = MAPRegression(FAMILY).fit(X[:10_000], y[:10_000])
    second = MAPRegression(FAMILY, first.posterior_).fit(X[10_000:], y[10_000:])
    by_batches = MAPRegression(FAMILY, solver="sgd", random_state=0).fit(X, y)
    for model in stream, second, by_batches:
        assert (abs(estimates(model) - table.estimate) < 0.1 * table.std_error).all()
    robust = by_batches.summary(X, y, method="sandwich")  # the model is true, so they agree
    assert_allclose(robust.std_error, table.std_error, rtol=0.05)


def test_a_predictor_takes_whole_input_columns_by_name_or_place():
    pd = pytest.importorskip("pandas")
    X, y, _ = rows()
    levels = np.digitize(X[:, 0], [0.1, 1])
    frame = pd.DataFrame({"g": pd.Categorical(levels), "x": X[:, 1]})
    dummies = np.column_stack([levels == 1, levels == 2, X[:, 1]])
    expected = MAPRegression(LocationScale([0, 1]), "flat").fit(dummies, y)
    for columns in ["g"], [0]:
        model = MAPRegression(LocationScale(columns), "flat").fit(frame, y)
        assert_allclose(model.coef_[1:], expected.coef_, atol=1e-4)
        assert_allclose(
            model.summary(frame, y, method="sandwich").std_error[[0, 2, 3, 4, 5, 7, 8]],
            expected.summary(dummies, y, method="sandwich").std_error,
            rtol=1e-4,
        )
    with pytest.raises(ValueError, match="no column 'h'"):
        MAPRegression(LocationScale(["h"])).fit(frame, y)


@pytest.mark.parametrize("scoring", [None, "r2"])
def test_cross_validation_scores_every_predictor(scoring):
    search = MAPRegressionCV(FAMILY, prior_scales=[1e-3, 1], cv=3, scoring=scoring)
    assert search.fit(*rows()[:2]).prior_scale_ == 1
