"""The plots of a cross-validated model draw what the model holds."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes, load_iris
from sklearn.pipeline import make_pipeline

from mapreg import MAPLinearRegression, MAPLinearRegressionCV, MAPLogisticRegressionCV, plot

Figure = pytest.importorskip("matplotlib.figure").Figure


def test_the_lines_are_the_path_and_the_mean_scores():
    model = MAPLinearRegressionCV("laplace", cv=3).fit(*load_diabetes(return_X_y=True))
    lines = {line.get_label(): line for line in plot.path(model, ax=Figure().subplots()).lines}
    assert_allclose(lines["x2"].get_xydata(), np.c_[model.alphas_, model.coef_path_[:, 2]])
    curve, winner = plot.validation_curve(make_pipeline(model), ax=Figure().subplots()).lines
    assert_allclose(curve.get_ydata(), model.cv_scores_.mean(axis=0))
    assert_allclose(winner.get_xdata(), model.alpha_)


def test_one_of_several_classes_must_be_picked():
    model = MAPLogisticRegressionCV(prior_scales=8).fit(*load_iris(return_X_y=True))
    with pytest.raises(ValueError, match="from 0 to 2"):
        plot.path(model)
    lines = {
        line.get_label(): line for line in plot.path(model, output=2, ax=Figure().subplots()).lines
    }
    assert_allclose(lines["x1"].get_ydata(), model.coef_path_[:, 2, 1])


def test_a_plain_model_is_refused():
    with pytest.raises(ValueError, match="MAPLinearRegressionCV"):
        plot.validation_curve(MAPLinearRegression().fit([[0], [1]], [0, 1]))


def test_awkward_names_stay_text_and_fit_on_the_figure():
    X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    X = X.rename(columns={"bmi": "_bmi", "bp": "$a_b_c$", "s5": "a long name " * 12})
    model = MAPLinearRegressionCV("laplace", cv=3).fit(X, y)
    for draw in plot.coefficients, plot.path:
        ax = draw(model, standardize=True)
        ax.figure.canvas.draw()
        assert ax.figure.bbox.contains(*ax.get_legend().get_window_extent().max - 1)
        assert ax.get_position().width > 0.5
        boxes = [own.get_window_extent() for own in ax.get_xticklabels()]
        assert not any(one.overlaps(other) for one, other in pairwise(boxes))
    assert {"_bmi", "$a_b_c$"} <= {text.get_text() for text in ax.get_legend().get_texts()}
    line = next(line for line in ax.lines if line.get_label() == "_bmi")
    assert_allclose(line.get_ydata(), model.coef_path_[:, 2] * X["_bmi"].std(ddof=0))
