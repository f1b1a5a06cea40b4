"""Linear and logistic regression with priors, for scikit-learn."""

from mapreg import priors
from mapreg._estimators.linear import MAPLinearRegression, MLELinearRegression
from mapreg._estimators.logistic import MAPLogisticRegression

__version__ = "0.1.0"

__all__ = ["MAPLinearRegression", "MAPLogisticRegression", "MLELinearRegression", "priors"]

for _public in MAPLinearRegression, MAPLogisticRegression, MLELinearRegression:
    _public.__module__ = __name__  # pickles name this path, so the code behind it is free to move
