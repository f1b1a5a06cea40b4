"""scikit-learn's linear models, with its signatures and objectives, fitted by mapreg's ascent.

Changing ``sklearn`` to ``mapreg`` in the import line is the whole migration.
"""

from mapreg._saving import claim as _claim
from mapreg.linear_model._cv import ElasticNetCV, LassoCV, RidgeCV
from mapreg.linear_model._elastic_net import ElasticNet, Lasso
from mapreg.linear_model._least_squares import LinearRegression, Ridge
from mapreg.linear_model._logistic import LogisticRegression

__all__ = [
    "ElasticNet",
    "ElasticNetCV",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LogisticRegression",
    "Ridge",
    "RidgeCV",
]

_claim(globals())
