"""Draw the pictures of choosing-the-scale.md."""

from pathlib import Path

from sklearn.datasets import load_diabetes

from mapreg import MAPLinearRegressionCV, plot

model = MAPLinearRegressionCV("laplace", rule="1se")
model.fit(*load_diabetes(return_X_y=True, as_frame=True))
for name, draw in {"validation-curve": plot.validation_curve, "path": plot.path}.items():
    figure = draw(model).figure
    figure.set_size_inches(7, 3.6)
    figure.savefig(Path(__file__).with_name(f"{name}.png"), dpi=110)
