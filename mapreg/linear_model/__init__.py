"""scikit-learn's linear models, with its signatures and objectives, fitted by mapreg's ascent.

For the names here, changing ``sklearn`` to ``mapreg`` in the import line is the whole migration.
"""

from mapreg._saving.saved import claim as _claim
from mapreg.linear_model._absent import refuse as _refuse
from mapreg.linear_model._cv import ElasticNetCV, LassoCV, RidgeCV
from mapreg.linear_model._elastic_net import ElasticNet, Lasso, enet_path, lasso_path
from mapreg.linear_model._glm import GammaRegressor, PoissonRegressor, TweedieRegressor
from mapreg.linear_model._least_squares import LinearRegression, Ridge
from mapreg.linear_model._logistic import LogisticRegression
from mapreg.linear_model._logistic_cv import LogisticRegressionCV
from mapreg.linear_model._ridge_classifier import RidgeClassifier, RidgeClassifierCV

__all__ = [
    "ElasticNet",
    "ElasticNetCV",
    "GammaRegressor",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LogisticRegression",
    "LogisticRegressionCV",
    "PoissonRegressor",
    "Ridge",
    "RidgeCV",
    "RidgeClassifier",
    "RidgeClassifierCV",
    "TweedieRegressor",
    "enet_path",
    "lasso_path",
]

_claim(globals())
globals()["__getattr__"] = _refuse  # out of sight of type checkers, which would allow any name
