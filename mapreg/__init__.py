"""Linear and logistic regression with priors, for scikit-learn."""

from mapreg import priors
from mapreg._estimators.linear import MAPLinearRegression, MLELinearRegression
from mapreg._estimators.logistic import MAPLogisticRegression
from mapreg._estimators.peer_grading import PeerGrading
from mapreg._inference.posterior import Posterior

__version__ = "0.1.0"

__all__ = [
    "MAPLinearRegression",
    "MAPLogisticRegression",
    "MLELinearRegression",
    "PeerGrading",
    "Posterior",
    "priors",
]

for _name in __all__:  # pickles name this path, so the code behind it is free to move
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
