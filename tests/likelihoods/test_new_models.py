"""Three models that the package does not know, each written as one class.

Their log-likelihoods are written again here in the plainest way, for scipy to maximise.
"""

import pickle
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, stats
from scipy.special import expit, logit

from mapreg import MAPRegression, MAPRegressionCV, to_sklearn
from mapreg._likelihoods import Family, Response
from mapreg._likelihoods.curvature import ByRow, Diagonal, Operator
from mapreg._matrix import design_matrix
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._terms.layout import Predictor
from mapreg.priors import Cauchy, Flat, Gaussian, GroupLaplace, Laplace, RandomWalk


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


class CumulativeLogit(Family):
    """P(y <= k) = expit(threshold[k] - x @ coef), for y in range(n_classes)."""

    def __init__(self, n_classes):
        self.n_classes = n_classes

    @property
    def predictors(self):
        thresholds = [Predictor.parameter(f"threshold[{k}]") for k in range(self.n_classes - 1)]
        return [Predictor(intercept=False), *thresholds]

    def _ends(self, response, scores):
        """P(below) and P(up to) each row's class, and their logits' slopes in the scores."""
        y, rows = response.y.astype(int), np.arange(len(response))
        edges = np.pad(scores[1:] - scores[0], ((1, 1), (0, 0)), constant_values=(-np.inf, np.inf))
        slopes = np.zeros((2, self.n_classes + 1, len(y)))
        slopes[0, y, rows] = slopes[1, y + 1, rows] = 1
        slopes[:, 0] = -1
        return expit([edges[y, rows], edges[y + 1, rows]]), slopes[:, :-1]

    def row_terms(self, response, scores):
        (low, high), (by_low, by_high) = self._ends(response, scores)
        gradient = (high * (1 - high) * by_high - low * (1 - low) * by_low) / (high - low)
        return np.log(high - low), gradient  # NaN if the thresholds have crossed

    def row_curvature(self, response, scores):
        ends, slopes = self._ends(response, scores)
        with np.errstate(all="ignore"):
            first = [[-1], [1]] * ends * (1 - ends) / (ends[1] - ends[0])
            gradient = np.einsum("ei,eki->ki", first, slopes)
            second = np.einsum("ei,eki,eli->kli", first * (1 - 2 * ends), slopes, slopes)
            return ByRow.of(gradient[:, None] * gradient - second)

    def start(self, y, weights):
        shares = np.bincount(y.astype(int), weights, self.n_classes).cumsum() / weights.sum()
        return np.append(0, logit(shares[:-1]))

    def expected_value(self, scores):
        return expit(scores[0] - scores[1:]).sum(axis=0)


@dataclass(frozen=True, eq=False)
class RiskSets(Response):
    """Sums over the rows that are still at risk at each row's time, and over those before it."""

    @cached_property
    def _ranks(self):
        order = np.argsort(self.y["time"])
        times = self.y["time"][order]
        return order, *(times.searchsorted(self.y["time"], side) for side in ("left", "right"))

    def from_then_on(self, values):
        order, first, _ = self._ranks
        return values[..., order[::-1]].cumsum(axis=-1)[..., ::-1][..., first]

    def until_then(self, values):
        order, _, last = self._ranks
        return values[..., order].cumsum(axis=-1)[..., last - 1]


class Cox(Family):
    """The partial likelihood, with Breslow's rule for ties."""

    sum_over_rows = False
    fields = "event", "time"
    predictors = (Predictor(intercept=False),)

    def bind(self, y, weights):
        return RiskSets(y, weights)

    def _risks(self, response, scores):
        score = scores[0] - scores.max()
        risk = response.mass * np.exp(score)
        return score, risk, response.from_then_on(risk), response.mass * response.y["event"]

    def value_and_gradient(self, response, scores):
        score, risk, at_risk, events = self._risks(response, scores)
        if not at_risk.all():
            return -np.inf, np.zeros_like(scores)
        gradient = events - risk * response.until_then(events / at_risk)
        return events @ (score - np.log(at_risk)), gradient[None]

    def row_curvature(self, response, scores):
        _, risk, at_risk, events = self._risks(response, scores)
        with np.errstate(all="ignore"):
            expected = risk * response.until_then(events / at_risk)
            diagonal = expected - risk**2 * response.until_then(events / at_risk**2)

        def times(change):
            means = response.from_then_on(risk * change) / at_risk
            return expected * change - risk * response.until_then(events * means / at_risk)

        return Operator(diagonal[None], times)

    def start(self, y, weights):
        return np.zeros(1)

    def expected_value(self, scores):
        return scores[0]


# The same log-likelihoods in the coefficients, which are in the order of a summary's rows.


def location_scale(b, X, y, w):
    p = X.shape[1]
    scale = np.exp(b[p + 1] + X[:, [0, 2]] @ b[p + 2 :])
    return w @ stats.norm.logpdf(y, b[0] + X @ b[1 : p + 1], scale)


def cumulative_logit(b, X, y, w):
    coef, thresholds = np.split(b, [X.shape[1]])
    edges, y = np.r_[-np.inf, thresholds, np.inf], y.astype(int)
    chances = stats.logistic.cdf(edges[y + 1] - X @ coef) - stats.logistic.cdf(edges[y] - X @ coef)
    return w @ np.log(chances.clip(1e-300))


def partial_likelihood(b, X, y, w):
    times, codes = np.unique(y["time"], return_inverse=True)
    at_risk = np.bincount(codes, w * np.exp(X @ b)) @ (times[:, None] >= times)
    return (w * y["event"]) @ (X @ b - np.log(at_risk[codes]))


class Case(NamedTuple):
    family: Family
    log_likelihood: object
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    start: np.ndarray
    slopes: np.ndarray  # the places of the coefficients that have a prior


NAMES = "location-scale", "cumulative logit", "cox"
SUMS = NAMES[:2]


@cache
def case(name, n=None, p=4):
    n = n or (30_000 if name == "cox" else 800)
    rng = np.random.default_rng(0)
    X = rng.normal(0.5, 1, (n, p)) * (rng.random((n, p)) < 0.7)
    score, weights = X[:, :3] @ [0.8, -0.5, 0.02], rng.integers(1, 4, n).astype(float)
    if name == "location-scale":
        y = rng.normal(1 + score, np.exp(0.4 * X[:, 0] - 0.3))
        slopes = np.r_[1 : p + 1, p + 2, p + 3]
        return Case(LocationScale([0, 2]), location_scale, X, y, weights, np.zeros(p + 4), slopes)
    if name == "cumulative logit":
        y = np.digitize(score + rng.logistic(size=n), [-1, 0.3, 1.5]).astype(float)
        start = np.r_[np.zeros(p), -1, 0, 1]
        return Case(CumulativeLogit(4), cumulative_logit, X, y, weights, start, np.arange(p))
    time, end = rng.exponential(np.exp(-score)), rng.exponential(2, n)
    y = np.empty(n, [("event", bool), ("time", float)])
    y["event"], y["time"] = time <= end, np.ceil(20 * np.minimum(time, end))  # with many ties
    return Case(Cox(), partial_likelihood, X, y, weights, np.zeros(p), np.arange(p))


def differences(function, at, step=1e-5):
    moves = step * np.eye(len(at))
    return np.array([function(at + move) - function(at - move) for move in moves]) / (2 * step)


def model_of(name, prior="flat", **options):
    return MAPRegression(case(name).family, prior, **options)


def estimates(model):
    return model.posterior_._states[0].estimates


@cache
def scipys_optimum(name, precision=0.0):
    _, log_likelihood, X, y, weights, start, slopes = case(name)

    def loss(b):
        return (precision * b[slopes] @ b[slopes] / 2 - log_likelihood(b, X, y, weights)) / len(y)

    found = optimize.minimize(loss, start, jac="3-point", method="BFGS", options={"gtol": 1e-9})
    return found.x, -found.fun * len(y)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_derivatives_match_finite_differences(name, layout):
    family, plain, X, y, weights, start, _ = case(name)
    rows = RowsLogLikelihood(
        family, design_matrix(layout(X), weights, True), family.bind(y, weights)
    )
    raw = start + np.random.default_rng(1).normal(0, 0.1, len(start))
    theta = rows.origin.from_raw(rows.layout.table(raw))
    assert len(theta) == len(start)  # no coefficient but the model's own

    point = rows.at(theta)
    assert point.value == pytest.approx(plain(raw, X, y, weights), rel=1e-12)
    expected = differences(lambda b: plain(b, X, y, weights), raw)
    assert_allclose(rows.origin.raw_gradient(point.gradient), expected, rtol=1e-6, atol=1e-4)
    hessian = -differences(lambda at: rows.at(at).gradient, theta)
    assert_allclose(rows.information_matrix(point), hessian, rtol=1e-6, atol=1e-4)
    steering = rows.hessian(point, rows.plan)
    assert_allclose(steering.times(theta), steering.matrix @ theta)  # the first needs no matrix


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("scale", [np.inf, 0.03])
@pytest.mark.parametrize(
    ("layout", "solver"),
    [(np.asarray, "auto"), (sparse.csc_array, "auto"), (np.asarray, "gradient")],
)
def test_the_fit_is_scipys_optimum(name, scale, layout, solver):
    _, plain, X, y, weights, *_ = case(name)
    model = model_of(name, Gaussian(scale=scale), solver=solver).fit(layout(X), y, weights)
    expected, _ = scipys_optimum(name, scale**-2)
    assert model.converged_
    assert_allclose(estimates(model), expected, atol=2e-5 if solver == "auto" else 2e-4)
    assert model.log_likelihood_ == pytest.approx(plain(estimates(model), X, y, weights), rel=1e-10)


@pytest.mark.parametrize("name", NAMES)
def test_errors_allow_for_every_parameter(name):
    _, plain, X, y, weights, *_ = case(name)
    table = model_of(name).fit(X, y, weights).summary()

    def gradient(at):
        return differences(lambda b: plain(b, X, y, weights), at, 1e-4)

    covariance = np.linalg.inv(-differences(gradient, table.estimate, 1e-3))
    assert_allclose(table.std_error, np.sqrt(covariance.diagonal()), rtol=1e-4)
    assert table.statistics["effective_df"] == len(covariance)


def test_rows_are_named_by_their_predictor():
    found = [model_of(name).fit(*case(name)[2:4]).summary().names for name in NAMES]
    columns = ["x0", "x1", "x2", "x3"]
    assert found == [
        ["intercept", *columns, "log scale: intercept", "log scale: x0", "log scale: x2"],
        [*columns, "threshold[0]", "threshold[1]", "threshold[2]"],
        columns,
    ]


@pytest.mark.parametrize("name", NAMES)
def test_columns_with_huge_means_change_no_slope(name):
    _, _, X, y, weights, _, slopes = case(name)
    near, far = (model_of(name).fit(X + mean, y, weights).summary() for mean in (0, 1e7))
    assert_allclose(far.estimate[slopes], near.estimate[slopes], atol=1e-6)
    assert_allclose(far.std_error[slopes], near.std_error[slopes], rtol=1e-5)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("p", [4, 300], ids=["narrow", "working set"])
def test_a_lasso_meets_the_kkt_conditions(name, p):
    _, plain, X, y, weights, _, slopes = case(name, 400, p)
    rate = 60
    found = estimates(model_of(name, Laplace(scale=1 / rate)).fit(X, y, weights))
    gradient = differences(lambda b: plain(b, X, y, weights), found)
    zero = slopes[found[slopes] == 0]
    assert 0 < len(zero) < len(slopes)
    assert (abs(gradient[zero]) <= rate).all()
    gradient[slopes] -= rate * np.sign(found[slopes])
    assert_allclose(np.delete(gradient, zero), 0, atol=0.02)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("prior", "log_prior"),
    [
        (Cauchy(scale=0.1), lambda b: stats.cauchy.logpdf(b, scale=0.1).sum()),
        (RandomWalk(scale=0.1), lambda b: stats.norm.logpdf(np.diff(b), scale=0.1).sum()),
        (GroupLaplace(groups=[0, 0], scale=0.02), lambda b: -np.linalg.norm(b) * 2**0.5 / 0.02),
    ],
    ids=["cauchy", "walk", "group"],
)
def test_other_priors_cover_their_columns_alone(name, prior, log_prior):
    _, plain, X, y, weights, _, slopes = case(name, 500)
    model = model_of(name, {range(1, 4, 2): prior, "*": Flat()}).fit(X, y, weights)

    def log_posterior(b):
        return plain(b, X, y, weights) + log_prior(b[slopes[[1, 3]]])

    assert_allclose(differences(log_posterior, estimates(model)), 0, atol=0.02)
    assert np.isfinite(model.summary().std_error).all()


@pytest.mark.parametrize("name", NAMES)
def test_the_evidence_is_at_its_peak(name):
    _, plain, X, y, weights, _, slopes = case(name, 500)
    learned = model_of(name, "gaussian", prior_scale="evidence").fit(X, y, weights)

    def laplaces_approximation(scale):
        model = model_of(name, Gaussian(scale=scale)).fit(X, y, weights)
        mode = estimates(model)
        log_prior = stats.norm.logpdf(mode[slopes], scale=scale).sum()
        assert model.log_posterior_ == pytest.approx(plain(mode, X, y, weights) + log_prior)
        return (
            model.log_posterior_ + np.linalg.slogdet(2 * np.pi * model.posterior_.covariance)[1] / 2
        )

    below, at, above = map(laplaces_approximation, learned.prior_scale_ * np.array([0.95, 1, 1.05]))
    assert learned.log_evidence_ == pytest.approx(at, abs=1e-4)
    assert at > max(below, above)


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_model_opens_whole(name):
    _, _, X, y, *_ = case(name, 500)
    model = model_of(name, "gaussian").fit(X, y)
    opened = pickle.loads(pickle.dumps(model))
    assert str(opened.summary()) == str(model.summary())
    assert_allclose(opened.predict(X), model.predict(X))
    with pytest.raises(ValueError, match="no equivalent"):
        to_sklearn(model)


@pytest.mark.parametrize("name", NAMES)
def test_a_path_holds_the_modes(name):
    family, _, X, y, *_ = case(name, 500)

    def first_coefficient(model, X, y):
        return np.ravel(model.coef_)[0]

    scales = [0.01, 0.02, 0.05, 0.2]
    search = MAPRegressionCV(
        family, "laplace", prior_scales=scales, cv=3, scoring=first_coefficient
    )
    for scale, found in zip(scales, search.fit(X, y).coef_path_, strict=True):
        assert_allclose(found, model_of(name, Laplace(scale=scale)).fit(X, y).coef_, atol=1e-4)


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_over_rows_may_be_split(name):
    _, _, X, y, *_ = case(name, 30_000)
    table = model_of(name, "gaussian").fit(X, y).summary()
    stream = model_of(name, "gaussian")
    for rows in np.array_split(np.arange(len(y)), 5):
        stream = pickle.loads(pickle.dumps(stream.partial_fit(X[rows], y[rows])))
    first = model_of(name, "gaussian").fit(X[:10_000], y[:10_000])
    second = model_of(name, first.posterior_).fit(X[10_000:], y[10_000:])
    by_batches = model_of(name, "gaussian", solver="sgd", random_state=0).fit(X, y)
    for model in stream, second, by_batches:
        assert (abs(estimates(model) - table.estimate) < 0.1 * table.std_error).all()
    robust = by_batches.summary(X, y, method="sandwich")  # the model is true, so they agree
    assert_allclose(robust.std_error, table.std_error, rtol=0.05)


@pytest.mark.parametrize("name", SUMS)
def test_dask_gives_the_same_fit(name):
    da = pytest.importorskip("dask.array")
    _, _, X, y, *_ = case(name)
    lazy = model_of(name).fit(da.from_array(X + 100, (300, -1)), da.from_array(y, 300)).summary()
    table = model_of(name).fit(X + 100, y).summary()
    assert_allclose(lazy.estimate, table.estimate, atol=1e-3 * table.std_error.max())
    assert_allclose(lazy.std_error, table.std_error, rtol=1e-4)


def test_coxs_rows_are_never_chunked_merged_or_sampled():
    _, plain, X, y, *_ = case("cox", 200_000)
    X, sizes = (X > 0.5).astype(float), set()  # so few distinct rows that others' would be merged

    class Watched(Cox):
        def _risks(self, response, scores):
            sizes.add(len(response))
            return super()._risks(response, scores)

    found = MAPRegression(Watched(), "flat").fit(X, y).coef_
    assert sizes == {len(y)}
    assert_allclose(differences(lambda b: plain(b, X, y, np.ones(len(y))), found), 0, atol=0.5)


@pytest.mark.parametrize(
    "use",
    [
        lambda X, y: model_of("cox").partial_fit(X, y),
        lambda X, y: model_of("cox", solver="sgd").fit(X, y),
        lambda X, y: model_of("cox", "gaussian", store_posterior="diagonal").partial_fit(X, y),
        lambda X, y: model_of("cox").fit(X, y).summary(X, y, method="sandwich"),
    ],
    ids=["partial_fit", "sgd", "diagonal", "sandwich"],
)
def test_what_needs_a_sum_over_rows_is_refused(use):
    with pytest.raises(ValueError, match="not a sum over rows"):
        use(*case("cox", 500)[2:4])


def test_a_free_parameter_needs_the_intercept():
    with pytest.raises(ValueError, match=r"nothing of 'threshold\[0\]'"):
        model_of("cumulative logit", fit_intercept=False).fit(*case("cumulative logit")[2:4])


def test_a_predictor_takes_whole_input_columns_by_name_or_place():
    pd = pytest.importorskip("pandas")
    _, _, X, y, *_ = case("location-scale")
    levels = np.digitize(X[:, 0], [0.1, 1])
    frame = pd.DataFrame({"g": pd.Categorical(levels), "x": X[:, 1]})
    dummies = np.column_stack([levels == 1, levels == 2, X[:, 1]])
    expected = MAPRegression(LocationScale([0, 1]), "flat").fit(dummies, y)
    for columns in ["g"], [0]:
        model = MAPRegression(LocationScale(columns), "flat").fit(frame, y)
        assert_allclose(model.coef_[:, 1:], expected.coef_, atol=1e-4)
        assert_allclose(
            model.summary(frame, y, method="sandwich").std_error[[0, 2, 3, 4, 5, 7, 8]],
            expected.summary(dummies, y, method="sandwich").std_error,
            rtol=1e-4,
        )
    with pytest.raises(ValueError, match="no column 'h'"):
        MAPRegression(LocationScale(["h"])).fit(frame, y)


@pytest.mark.parametrize("scoring", [None, "r2"])
def test_cross_validation_scores_every_predictor(scoring):
    family, _, X, y, *_ = case("location-scale")
    search = MAPRegressionCV(family, prior_scales=[1e-3, 1], cv=3, scoring=scoring).fit(X, y)
    assert search.prior_scale_ == 1


def test_thresholds_go_with_a_random_intercept():
    family, _, X, y, *_ = case("cumulative logit", 600)
    groups = np.argsort(np.argsort(y + np.random.default_rng(0).normal(0, 2, 600))) // 6
    prior = {4: Gaussian(scale="evidence"), "*": Flat()}
    model = MAPRegression(family, prior, categorical_features=[4])
    table = model.fit(np.column_stack([X + 1e3, groups]), y).summary()
    fixed = np.r_[:4, -3:0]
    found = np.append(table.estimate[fixed], model.prior_[4].scale)
    found[4:7] -= 1e3 * found[:4].sum()
    grid = np.linspace(-6, 6, 61)

    def integrated(b):
        edges = np.r_[-np.inf, b[4:7], np.inf][[y.astype(int), y.astype(int) + 1]]
        low, high = expit((edges - X @ b[:4])[:, :, None] - b[7] * grid)
        sums = np.eye(100)[groups].T @ np.log(high - low)
        return np.log(np.exp(sums) @ stats.norm.pdf(grid)).sum()

    covariance = np.linalg.inv(-differences(lambda b: differences(integrated, b), found, 1e-3))
    errors = np.sqrt(covariance.diagonal())
    assert_allclose(covariance @ differences(integrated, found) / errors, 0, atol=0.02)
    assert_allclose(table.std_error[:4], errors[:4], rtol=0.01)
