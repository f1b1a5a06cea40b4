"""Regression with any likelihood and any prior, for scikit-learn."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from mapreg import likelihoods, priors
from mapreg._estimators.general import MAPRegression
from mapreg._estimators.linear import MAPLinearRegression, MLELinearRegression
from mapreg._estimators.logistic import MAPLogisticRegression
from mapreg._estimators.ordinal import MAPOrdinalRegression
from mapreg._estimators.survival import MAPSurvivalRegression
from mapreg._inputs.alerts import PriorWarning
from mapreg._posterior.public import Posterior
from mapreg._reports.comparison import Comparison
from mapreg._reports.summary import Summary
from mapreg._saving.saved import claim as _claim
from mapreg._wrappers.intervals import predict_interval

if _TYPE_CHECKING:
    from mapreg._estimators.cross_validated import (
        MAPLinearRegressionCV,
        MAPLogisticRegressionCV,
        MAPOrdinalRegressionCV,
        MAPRegressionCV,
        MAPSurvivalRegressionCV,
    )
    from mapreg._peer_grading.estimator import PeerGrading
    from mapreg._wrappers.compare import compare
    from mapreg._wrappers.effects import marginal_effects, marginal_means
    from mapreg._wrappers.export import to_sklearn
    from mapreg._wrappers.scale_grid import prior_scale_grid

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "MAPLinearRegression",
    "MAPLinearRegressionCV",
    "MAPLogisticRegression",
    "MAPLogisticRegressionCV",
    "MAPOrdinalRegression",
    "MAPOrdinalRegressionCV",
    "MAPRegression",
    "MAPRegressionCV",
    "MAPSurvivalRegression",
    "MAPSurvivalRegressionCV",
    "MLELinearRegression",
    "PeerGrading",
    "Posterior",
    "PriorWarning",
    "Summary",
    "compare",
    "likelihoods",
    "marginal_effects",
    "marginal_means",
    "predict_interval",
    "prior_scale_grid",
    "priors",
    "to_sklearn",
]

_claim(globals())

_ON_DEMAND = {
    "MAPLinearRegressionCV": "_estimators.cross_validated",
    "MAPLogisticRegressionCV": "_estimators.cross_validated",
    "MAPOrdinalRegressionCV": "_estimators.cross_validated",
    "MAPRegressionCV": "_estimators.cross_validated",
    "MAPSurvivalRegressionCV": "_estimators.cross_validated",
    "PeerGrading": "_peer_grading.estimator",
    "compare": "_wrappers.compare",
    "marginal_effects": "_wrappers.effects",
    "marginal_means": "_wrappers.effects",
    "prior_scale_grid": "_wrappers.scale_grid",
    "to_sklearn": "_wrappers.export",
}


def __getattr__(name: str) -> _Any:
    """Load the less used parts on first use, which keeps importing the package quick."""
    if name in ("conjugate", "linear_model", "plot"):
        return _import_module(f"mapreg.{name}")
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'mapreg' has no attribute {name!r}")
    globals()[name] = getattr(_import_module(f"mapreg.{_ON_DEMAND[name]}"), name)
    _claim(globals())
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
