"""Linear and logistic regression with priors, for scikit-learn."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from mapreg import priors
from mapreg._estimators.intervals import predict_interval
from mapreg._estimators.linear import MAPLinearRegression, MLELinearRegression
from mapreg._estimators.linear_cv import MAPLinearRegressionCV
from mapreg._estimators.logistic import MAPLogisticRegression
from mapreg._estimators.logistic_cv import MAPLogisticRegressionCV
from mapreg._estimators.peer_grading import PeerGrading
from mapreg._inference.posterior import Posterior
from mapreg._inference.summary import Summary
from mapreg._saving import claim as _claim

__version__ = "0.1.0"

__all__ = [
    "MAPLinearRegression",
    "MAPLinearRegressionCV",
    "MAPLogisticRegression",
    "MAPLogisticRegressionCV",
    "MLELinearRegression",
    "PeerGrading",
    "Posterior",
    "Summary",
    "predict_interval",
    "priors",
]

_claim(globals())


def __getattr__(name: str) -> _ModuleType:
    """Load a public module on first use, which keeps importing the package quick."""
    if name in ("conjugate", "linear_model", "plot"):
        return _import_module(f"mapreg.{name}")
    raise AttributeError(f"module 'mapreg' has no attribute {name!r}")
