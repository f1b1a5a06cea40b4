"""Priors: their densities, their assignment to columns, and the fits that they give."""

import pickle

import numpy as np
import pytest
from families import Logistic
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special, stats
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import ElasticNet
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from mapreg import MAPLinearRegression, MAPLogisticRegression
from mapreg.priors import Cauchy, Flat, Gaussian, GaussianLaplace, Laplace, StudentT

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 8)) * (RNG.random((80, 8)) < 0.7) * [1, 2, 1, 0.5, 1, 1, 3, 1]
SCORE = 0.5 + X @ [1, -0.5, 0, 2, 0.05, -1, 0.3, 0.8]
Y = SCORE + RNG.normal(size=80)
LABELS = {2: (Y + RNG.normal(size=80) > 0.5).astype(int), 3: np.digitize(Y, [-0.5, 1.5])}
NAMES = ["price", "log_price", "s_a", "s_b", "s_c", "t[1]", "u", "v"]

MIXED = {
    0: Gaussian(0.2, 0.3, upper=0.4),
    range(1, 3): Laplace([0.1, 0], [0.5, 0.05]),
    3: Flat(lower=-1, upper=1),
    4: GaussianLaplace(0.3, 0.1, 0.2),
    5: StudentT(4, -0.5, 1.0),
    6: Laplace(0, 0.5, lower=0, autoscale=True),
}
MIXED_BOUNDS = [(None, 0.4), (None, None), (None, None), (-1, 1)] + [(None, None)] * 4
MIXED_BOUNDS[6] = 0, None


def frame():
    return pytest.importorskip("pandas").DataFrame(X, columns=NAMES)


def mixed_log_prior(w):
    """MIXED, written out; the last column has the default."""
    z = (w[4] - 0.1) / 0.2
    return np.sum(
        -(((w[0] - 0.2) / 0.3) ** 2) / 2
        - abs(w[1] - 0.1) / 0.5
        - abs(w[2]) / 0.05
        - (0.3 * abs(z) + 0.7 * z**2 / 2)
        - 2.5 * np.log1p((w[5] + 0.5) ** 2 / 4)
        - abs(w[6]) * X[:, 6].std() / 0.5
        - (w[7] / 0.7) ** 2 / 2
    )


def mixed_log_posterior(runs, n_classes):
    score = runs[:, 0] + X @ runs[:, 1:].T
    if not n_classes:
        return -((Y - score[:, 0]) ** 2).sum() / 2 / 1.5**2 + mixed_log_prior(runs.T[1:])
    score = np.column_stack([0 * score, score]) if n_classes == 2 else score
    own = special.log_softmax(score, axis=1)[np.arange(len(X)), LABELS[n_classes]]
    return own.sum() + mixed_log_prior(runs.T[1:])


def fit_mixed(n_classes, layout=np.asarray, **options):
    """The fitted intercept and coefficients, with a row for each score."""
    if n_classes:
        model = MAPLogisticRegression(MIXED, prior_scale=0.7, **options)
    else:
        model = MAPLinearRegression(MIXED, prior_scale=0.7, noise_scale=1.5, **options)
    model.fit(layout(X), LABELS.get(n_classes, Y))
    return np.column_stack([np.ravel(model.intercept_), np.atleast_2d(model.coef_)])


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_no_search_improves_on_a_mixed_fit(n_classes):
    runs = fit_mixed(n_classes)
    bounds = [(None, None), *MIXED_BOUNDS] * len(runs)

    def loss(theta):
        return -mixed_log_posterior(theta.reshape(runs.shape), n_classes)

    best = optimize.minimize(loss, 0 * runs.ravel(), bounds=bounds, method="SLSQP", tol=1e-12)
    assert best.fun - 1e-3 < loss(runs) <= best.fun + 1e-8
    assert_allclose(runs[:, 1:], best.x.reshape(runs.shape)[:, 1:], atol=2e-3)
    assert (runs[:, 3] == 0).all()


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array, sparse.csc_matrix])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"solver": "natural"}, 1e-6),
        ({"solver": "gradient"}, 1e-6),
        ({"solver": "gradient", "learning_rate": 0.003}, 1e-3),
        ({"solver": "sgd", "random_state": 0}, 2e-2),
    ],
    ids=["natural", "gradient", "textbook", "sgd"],
)
def test_every_solver_and_layout_finds_the_mixed_fit(n_classes, layout, options, tolerance):
    assert_allclose(fit_mixed(n_classes, layout, **options), fit_mixed(n_classes), atol=tolerance)


@pytest.mark.parametrize(
    ("prior", "reference"),
    [
        (Gaussian(), stats.norm),
        (Laplace(), stats.laplace),
        (Cauchy(), stats.cauchy),
        (StudentT(3.5), stats.t(3.5)),
    ],
)
def test_densities_match_scipy(prior, reference):
    z = np.array([-30, -2, -0.3, 0.1, 5])
    assert_allclose(prior.log_density(z), reference.logpdf(z))
    slope = (reference.logpdf(z + 1e-6) - reference.logpdf(z - 1e-6)) / 2e-6
    assert_allclose(prior.gradient(z) - prior.kink * np.sign(z), slope, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "reference"), [(Logistic, stats.logistic), (Cauchy, stats.cauchy)]
)
def test_a_smooth_family_gives_the_mode_and_its_log_posterior(family, reference):
    def loss(theta):
        likelihood = stats.norm.logpdf(Y, theta[0] + X @ theta[1:]).sum()
        return -likelihood - reference.logpdf(theta[1:], 0.1, 0.4).sum()

    model = MAPLinearRegression(family(0.1), prior_scale=0.4, noise_scale=1).fit(X, Y)
    best = optimize.minimize(loss, np.zeros(9))
    assert_allclose(model.coef_, best.x[1:], atol=1e-5)
    assert model.log_posterior_ == pytest.approx(-best.fun)


def test_a_gaussian_with_arrays_has_its_closed_form():
    mean, scale = np.linspace(-1, 1, 8), np.r_[np.inf, np.geomspace(0.01, 3, 7)]
    model = MAPLinearRegression(Gaussian(mean, scale), noise_scale=2, fit_intercept=False)
    expected = np.linalg.solve(X.T @ X / 4 + np.diag(scale**-2), X.T @ Y / 4 + mean / scale**2)
    assert_allclose(model.fit(X, Y).coef_, expected)


def test_the_elastic_net_matches_scikit_learn_and_prior_says_the_same():
    model = MAPLinearRegression(GaussianLaplace(0.3), alpha=0.2).fit(X, Y)
    assert_allclose(model.coef_, ElasticNet(0.2, l1_ratio=0.3, tol=1e-14).fit(X, Y).coef_)
    again = MAPLinearRegression(model.prior_, noise_scale=model.noise_scale_).fit(X, Y)
    assert_allclose(again.coef_, model.coef_)


@pytest.mark.parametrize("family", [Gaussian, Laplace, Cauchy])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_autoscale_is_a_weighted_standard_scaler(family, layout):
    weights, wide = 1 + np.arange(80) % 3, np.column_stack([X, np.full(80, 0.1)])
    scaler = StandardScaler().fit(wide, sample_weight=weights)
    for model, y in (MAPLinearRegression(), Y), (MAPLogisticRegression(), LABELS[2]):
        model.set_params(prior=family(0, 0.3)).fit(scaler.transform(wide), y, weights)
        expected = model.coef_ / scaler.scale_
        model.set_params(prior__autoscale=True).fit(layout(wide), y, weights)
        assert_allclose(model.coef_, expected, atol=1e-6)


def pinned(value):
    return Flat(lower=value, upper=value)


def test_an_exact_key_beats_a_range_beats_the_first_pattern():
    keys = ["s_*", "*", "*price", range(3, 5), "s_c", -1, "t[1]"]
    prior = {key: pinned(k) for k, key in enumerate(keys)}
    model = MAPLinearRegression(prior).fit(frame(), Y)
    assert_array_equal(model.coef_, [1, 1, 0, 3, 4, 6, 1, 5])
    assert list(model.prior_) == keys


def test_an_array_covers_all_that_its_key_matches():
    prior = {"s_*": pinned([1, 2, 3]), "s_b": pinned(9)}
    assert_array_equal(MAPLinearRegression(prior).fit(frame(), Y).coef_[2:5], [1, 9, 3])


def test_a_series_is_matched_by_name():
    means = frame().mean()
    model = MAPLinearRegression(pinned(means[::-1])).fit(frame(), Y)
    assert_array_equal(model.coef_, means)


def test_a_fit_keeps_its_own_arrays():
    mean = np.ones(8)
    model = MAPLinearRegression(Laplace(mean)).fit(X, Y)
    mean[:] = 0
    assert_array_equal(model.prior_.mean, 1)


def test_only_priors_without_a_scale_take_the_estimators():
    prior = {0: Gaussian(1, 0.1), 1: Laplace(), 2: "flat"}
    model = MAPLinearRegression(prior, prior_scale=3).fit(X, Y)
    assert model.prior_ == {0: Gaussian(1, 0.1), 1: Laplace(0, 3), 2: Flat()}
    assert prior[1] == Laplace()


@pytest.mark.parametrize("prior", [*MIXED.values(), Cauchy(), Logistic(1, 2)], ids=repr)
def test_priors_survive_clone_pickle_and_repr(prior):
    assert clone(prior) == pickle.loads(pickle.dumps(prior)) == eval(repr(prior)) == prior
    assert clone(prior).set_params(upper=7) != prior


def test_a_priors_scale_can_be_searched():
    scales = [1e-3, 1]
    search = GridSearchCV(MAPLinearRegression(Laplace()), {"prior__scale": scales}, cv=2).fit(X, Y)
    assert search.best_estimator_.prior_ == Laplace(scale=1)


def test_names_pass_a_column_transformer_when_a_fold_lacks_a_level():
    data = frame().assign(state=["rare"] * 2 + ["a", "b"] * 39)
    encoder = OneHotEncoder(sparse_output=False, handle_unknown="ignore")
    columns = ColumnTransformer([("cat", encoder, ["state"])], remainder="passthrough")
    prior = {"cat__state_*": Gaussian(0, 1e-6), "remainder__price": Gaussian(upper=0)}
    pipeline = make_pipeline(columns, MAPLinearRegression(prior)).set_output(transform="pandas")
    fits = cross_validate(pipeline, data, Y, cv=KFold(2), return_estimator=True)["estimator"]
    for fit, n_levels in zip(fits, [2, 3], strict=True):
        assert_allclose(fit[-1].coef_[: n_levels + 1], 0, atol=1e-9)
    with pytest.raises(ValueError, match="Did you mean 'remainder__log_price'"):
        pipeline.set_params(maplinearregression__prior={"log_prize": Flat()}).fit(data, Y)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("log_prize", "No column matches the prior for 'log_prize'. Did you mean 'log_price'"),
        ("zzz*", "The columns begin 'price'"),
        ("intercept", "always flat"),
    ],
)
def test_a_name_that_matches_nothing_is_refused(key, message):
    with pytest.raises(ValueError, match=message):
        MAPLinearRegression({key: Flat()}).fit(frame(), Y)


class Broken(Logistic):
    def curvature(self, z):
        return 1.0


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"price": Flat()}, "set_output"),
        ({8: Flat()}, "columns 0 to 7"),
        ({range(10**12): Flat()}, "columns 0 to 7"),
        ({0.5: Flat()}, "A key of prior"),
        ({7: Flat(), -1: Flat()}, "same column"),
        ({0: 3}, "The prior for 0 must be"),
        (Gaussian, "an instance"),
        (Gaussian(lower=1, upper=0), "crossed"),
        (Gaussian(lower=np.nan), "NaN as a bound"),
        (Gaussian([1, 2]), "length 8"),
        ({range(3): Laplace(0, [1, 2])}, "length 3"),
        (Gaussian(np.inf), "finite mean"),
        (Gaussian(1j), "numeric"),
        (Gaussian(0, 0), "positive scale"),
        (Gaussian(0, "0.5"), "'evidence' or None"),
        (Gaussian(autoscale="no"), "True or False"),
        (StudentT(0), "df"),
        (GaussianLaplace(2), "l1_ratio"),
        (Broken(), "shaped like z"),
    ],
)
def test_a_bad_prior_is_refused(prior, message):
    with pytest.raises(ValueError, match=message):
        MAPLinearRegression(prior).fit(X, Y)
