"""What the plot of coefficients draws."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from sklearn.pipeline import make_pipeline

from mapreg import MAPLinearRegression, MAPLogisticRegression, MAPRegression, plot
from mapreg.priors import Flat, Gaussian

Figure = pytest.importorskip("matplotlib.figure").Figure

X = np.random.default_rng(0).normal(size=(40, 50))
Y = X[:, :3] @ [2, -1, 0.2] + X[:, -1]


def bands(ax):
    return [(bar.get_x(), bar.get_x() + bar.get_width()) for bar in ax.patches]


def test_it_draws_the_summary_in_front_of_the_priors():
    prior = {0: Flat(), 1: Gaussian(-1, 0.2), 2: Gaussian(0, 0.5, lower=0)}
    model, ax = MAPLinearRegression(prior).fit(X[:, :3], Y), Figure().subplots()
    assert plot.coefficients(make_pipeline(model), level=0.9, ax=ax) is ax
    table, ends = model.summary(level=0.9), np.array(ax.collections[0].get_segments())[:, :, 0]
    assert_allclose(ends, np.c_[table.lower, table.upper][1:])
    assert_allclose(ax.lines[-1].get_xdata(), model.coef_)
    expected = [stats.norm.interval(0.9, -1, 0.2), stats.halfnorm.interval(0.9, 0, 0.5)]
    assert_allclose(bands(ax), expected, atol=1e-3)


def test_an_earlier_posterior_is_drawn_as_the_prior():
    old = MAPLinearRegression().fit(X[:20, :3], Y[:20])
    new = MAPLinearRegression(old.posterior_).fit(X[20:, :3], Y[20:])
    ax, table = plot.coefficients(new, ax=Figure().subplots()), old.summary()
    assert_allclose(bands(ax), np.c_[table.lower, table.upper][1:])


def test_many_coefficients_are_thinned():
    model = MAPLogisticRegression().fit(X, np.digitize(Y, [-1, 1]))
    ax = plot.coefficients(model, ax=Figure().subplots())
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert len(labels) == 40
    assert "2: x0" in labels
    assert "40 of 150" in ax.get_xlabel()
    ax = plot.coefficients(model, names=["1: x7", "0: intercept"], ax=Figure().subplots())
    assert_allclose(ax.lines[-1].get_xdata(), [model.coef_[1, 7], model.intercept_[0]], atol=1e-6)
    with pytest.raises(ValueError, match="names must be some of"):
        plot.coefficients(model, names=["x7"])


def drawn(*arguments, **options):
    ax = plot.coefficients(*arguments, ax=Figure().subplots(), **options)
    ends = np.array(ax.collections[0].get_segments())[:, :, 0]
    return ax, [label.get_text() for label in ax.get_yticklabels()], ends


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("fit", ["fit", "partial_fit"])
def test_standardized_effects_are_ranked(fit, layout):
    raw, model = X[:, :3] * [1e4, 1, 1e-3] + 5, MAPRegression("poisson", "flat")
    getattr(model, fit)(layout(raw[:, ::-1]), np.exp(Y / 2).round())
    ax, labels, _ = drawn(model, standardize=True)
    assert labels == ["x2", "x1", "x0"]
    assert_allclose(ax.lines[-1].get_xdata(), model.coef_[::-1] * raw.std(axis=0), rtol=1e-6)


def test_a_summary_of_ratios_goes_on_a_log_axis():
    table = MAPLogisticRegression().fit(X[:, :2], Y > 0).summary(exponentiate=True, level=0.8)
    ax, labels, ends = drawn(table)
    assert (ax.get_xscale(), labels) == ("log", ["x0", "x1"])
    assert_allclose(ends, np.c_[table.lower, table.upper][1:])


def test_the_shift_that_classes_share_is_left_out():
    rows, labels = X[:, 5:7], np.arange(40) % 3
    vague, flat = (
        MAPLogisticRegression(own).fit(rows, labels) for own in (Gaussian(0, 100), "flat")
    )
    assert_allclose(drawn(vague)[2], drawn(flat)[2], atol=1e-3)
