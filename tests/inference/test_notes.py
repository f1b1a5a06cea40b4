"""Each note appears when it should, names its columns, and goes away under its own cure."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPRegression
from mapreg.likelihoods import Poisson
from mapreg.priors import Flat, Gaussian, Laplace, MultivariateGaussian, StudentT

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 3))
Y = X @ [1, -1, 0.5] + RNG.normal(size=100)
LEARNED = Gaussian(scale="evidence")


def notes(model, X=X, y=Y, **options):
    return " ".join(model.fit(X, y, **options).summary().notes)


def test_one_scale_on_unlike_units():
    raw = X * [1000, 1, 500]
    found = notes(MAPLinearRegression(prior_scale="evidence"), raw, Y + 0.9 * X[:, 1])
    assert "decides 'x1', whose" in found
    assert "autoscale" in notes(MAPLinearRegression("laplace", alpha=20), raw)
    assert not notes(MAPLinearRegression(Gaussian(autoscale=True), prior_scale="evidence"), raw)


def test_rare_dummies_are_not_in_other_units():
    codes = np.minimum(np.random.default_rng(0).geometric(0.5, 3000), 11)
    y = np.sin(codes) / 2 + np.random.default_rng(1).normal(size=3000)
    assert not notes(MAPLinearRegression(LEARNED), np.eye(12)[codes], y)


@pytest.mark.parametrize(
    "prior",
    [
        Gaussian(2, 0.2),
        Laplace(2, 0.05),
        Gaussian(0, 1, lower=0),
        Flat(lower=0),
        MultivariateGaussian([2], [[0.04]]),
    ],
)
def test_a_prior_in_conflict(prior):
    assert "prior of 'x1'." in notes(MAPLinearRegression({1: prior, "*": Flat()}))
    assert not notes(MAPLinearRegression({1: StudentT(3, 2, 0.2), "*": Flat()}))


def test_an_earlier_posterior_in_conflict():
    earlier = MAPLinearRegression().fit(X, Y).posterior_
    assert "prior of 'x1'." in notes(MAPLinearRegression(earlier), X, Y + 2 * X[:, 1])
    assert not notes(MAPLinearRegression(earlier))


def test_overdispersed_counts_and_shares():
    counts = np.random.default_rng(0).poisson(np.exp(1 + Y / 2 + np.sin(np.arange(100))))
    model = MAPRegression("poisson")
    assert "overdispersed" in notes(model, X, counts)
    assert not model.summary(X, counts, method="sandwich").notes
    for cure in "negative_binomial", Poisson(dispersion=None):
        assert not notes(MAPRegression(cure), X, counts)
    shares = (50 * expit(Y)).round() / 50
    assert "overdispersed" in notes(MAPRegression("binomial"), X, shares, sample_weight=50)


def test_a_learned_scale_at_zero_or_beyond_telling():
    rows = np.c_[np.arange(100) % 4, np.arange(100) // 4 % 5, np.arange(100) % 2]
    y = Y - np.bincount(rows[:, 0], Y)[rows[:, 0]] / 25
    for others in Flat(), LEARNED:
        model = MAPLinearRegression({0: LEARNED, 1: others}, categorical_features=[0, 1])
        assert "for 'x0' is at zero" in notes(model, rows[:, :2], y + rows[:, 1])
    assert not notes(model.set_params(prior="gaussian", prior_scale=1), rows[:, :2], y)
    model = MAPLinearRegression({0: Flat(), 1: LEARNED}, categorical_features=[0, 1])
    assert "for 'x1' is arbitrary" in notes(model, rows[:, ::2])


def test_a_fit_that_stopped_short():
    with pytest.warns(ConvergenceWarning):
        assert "did not reach" in notes(MAPLogisticRegression(max_iter=1), X, Y > 0)


@pytest.mark.parametrize("prior", [Gaussian(0, 0.5), Laplace(0, 0.3), Flat()])
@pytest.mark.parametrize("name", ["normal", "poisson", "binomial"])
def test_true_models_seldom_have_notes(name, prior):
    rng, count = np.random.default_rng(0), 0
    for _ in range(40):
        score = X @ (rng.laplace(0, 0.3, 3) if prior.kink else rng.normal(0, 0.5, 3))
        draws = {"normal": rng.normal(score), "poisson": rng.poisson(np.exp(score))}
        count += bool(
            notes(MAPRegression(name, prior), X, draws.get(name, rng.logistic(score) > 0))
        )
    assert count < 4


def test_markup_in_a_note_or_a_label_stays_text():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=["a", "<i>b</i>", "c"])
    model = MAPLinearRegression({1: Gaussian(2, 0.2), "*": Flat()}).fit(frame, Y)
    page = model.summary(contrasts={"<u>": {"a": 1}})._repr_html_()
    assert "&lt;i&gt;b" in page
    assert "<i>" not in page
    assert "<u>" not in page
