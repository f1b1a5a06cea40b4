"""The printed summary of a mixed model, its notes and its plot."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mapreg import Summary
from mapreg.priors import Flat, Gaussian

pd = pytest.importorskip("pandas")
from panels import DRAWS, mixed, panel  # noqa: E402

PARAMETERS = {"normal": "scale", "student_t": "scale", "negative_binomial": "shape"}
PARAMETERS |= dict.fromkeys(["gamma", "tweedie"], "dispersion")


@pytest.mark.parametrize("kind", DRAWS)
def test_a_random_term_is_printed_in_place_of_its_levels(kind):
    X, y = panel(kind, 40, 3)
    model = mixed(kind).fit(X, y)
    table = model.summary()
    assert table.names == list(table.to_frame().index) == model.posterior_.names
    scale = f"{model.prior_['g'].scale:.4g}"
    assert ["g", "intercept", scale, "40"] in [line.split() for line in str(table).splitlines()]
    assert f"<th>g</th><td>intercept</td><td>{scale}</td><td>40</td>" in table._repr_html_()
    assert table.priors == [f"Gaussian(scale={scale}) on 'g'", "Flat() on 'x'"]
    for text in str(table), table._repr_html_():
        assert "Flat()" in text
        assert not any(
            word in text for word in ("g[", "log_likelihood", "aic", "rough", "conflict")
        )
    if name := PARAMETERS.get(kind):
        expected = model.noise_scale_ if kind == "normal" else getattr(model.likelihood_, name)
        assert table.statistics[name] == pytest.approx(expected)
    assert_allclose(model.summary(X, y).to_frame(), table.to_frame())
    assert str(pickle.loads(pickle.dumps(table))) == str(table)


def test_references_contrasts_ratios_and_several_targets():
    model = mixed("three classes").fit(*panel("three classes"))
    table = model.summary(reference=1, exponentiate=True)
    (term,) = table.random_terms
    assert [table.names[j] for j in term["rows"]] == [name for name in table.names if "[" in name]
    assert_allclose(term["covariance"], model.random_covariance_["g"])
    assert "gap" in str(model.summary(contrasts={"gap": {"0: g[g0]": 1, "0: g[g1]": -1}}))
    X, y = panel("normal")
    table = mixed("normal").fit(X, np.c_[y, 2 * y]).summary()
    assert [term["group"] for term in table.random_terms] == ["y0: g", "y1: g"]
    assert "g[" not in str(table)


def test_the_name_of_a_grouping_column_stays_text():
    X, y = panel("normal")
    name = "<b>\x1b[2J"
    model = mixed("normal", {name: Gaussian(scale="evidence"), "*": Flat()})
    table = model.fit(X.rename(columns={"g": name}), y).summary()
    assert "\x1b" not in str(table)
    assert "<b>" not in table._repr_html_()


@pytest.mark.parametrize("kind", DRAWS)
def test_a_scale_at_zero_is_a_result_with_a_note(kind):
    X, y = panel(kind, 1, 30)
    alike = pd.concat([X.assign(g=name) for name in "abcdef"])
    model = mixed(kind).fit(alike, np.tile(y, 6))
    assert model.converged_
    (note,) = [note for note in model.summary().notes if "'g'" in note]
    assert "at zero" in note


def test_a_summary_of_format_3_opens():
    table = mixed("normal", "gaussian").fit(*panel("normal")).summary()
    opened = object.__new__(Summary)
    opened.__setstate__(
        {k: v for k, v in vars(table).items() if k not in ("random_terms", "priors")}
    )
    assert str(opened) == str(table)


@pytest.mark.parametrize("kind", ["poisson", "three classes"])
def test_a_plot_leaves_out_the_levels_unless_there_is_nothing_else(kind):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    from mapreg import plot

    def drawn(model):
        labels = [label.get_text() for label in plot.coefficients(model).get_yticklabels()]
        pyplot.close("all")
        return {label.rpartition(": ")[2] for label in labels}

    X, y = panel(kind, 5, 20)
    model = mixed(kind).fit(X, y)
    assert drawn(model) == drawn(model.summary()) == {"x"}
    alone = mixed(kind, {"g": Gaussian(scale="evidence")}).fit(X[["g"]], y)
    assert drawn(alone) == {f"g[g{code}]" for code in range(5)}
