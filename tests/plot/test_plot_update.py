import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from mapreg import plot
from mapreg.conjugate import Beta, Dirichlet, Gamma, InverseGamma, Normal

Figure = pytest.importorskip("matplotlib.figure").Figure


@pytest.fixture
def ax():
    return Figure().subplots()


def test_draws_both_densities(ax):
    assert plot.update(Beta(3, 8), Beta(61, 50), ax=ax) is ax
    assert [line.get_label() for line in ax.lines] == ["prior", "posterior"]
    for line, parameters in zip(ax.lines, [(3, 8), (61, 50)], strict=True):
        assert_allclose(line.get_ydata(), stats.beta.pdf(line.get_xdata(), *parameters))


@pytest.mark.parametrize(
    ("prior", "posterior"),
    [
        (Beta(0.5, 0.5), Beta(1e6, 3e6)),
        (Gamma(0.001, 0.001), Gamma(21, 7)),
        (Normal(0, 1e6), Normal(5, 1e-3)),
        (InverseGamma(0.001, 0.001), InverseGamma(4, 8)),
    ],
)
def test_posterior_is_visible_under_a_vague_prior(ax, prior, posterior):
    x, density = plot.update(prior, posterior, ax=ax).lines[1].get_data()
    assert_allclose(np.diff(x) @ (density[1:] + density[:-1]) / 2, 1, atol=0.01)
    assert 0.5 < density.max() / ax.get_ylim()[1] < 1
    assert np.ptp(posterior.interval()) > 0.05 * np.ptp(ax.get_xlim())


def test_one_curve_for_each_category(ax):
    plot.update(Dirichlet(2), Dirichlet(2).update([1, 5, 9]), ax=ax)
    assert len(ax.lines) == 4
    x, density = ax.lines[3].get_data()
    assert_allclose(density, stats.beta.pdf(x, 11, 10))


def test_bad_input(ax):
    with pytest.raises(ValueError, match="Beta and Gamma"):
        plot.update(Beta(1, 1), Gamma(1, 1), ax=ax)
    with pytest.raises(ValueError, match="11 curves"):
        plot.update(Beta(1, 1), Beta(np.arange(1, 12), 1), ax=ax)
