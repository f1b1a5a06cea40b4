"""Least squares, plain and with an L2 penalty."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from mapreg._estimators.attributes import Attributes
from mapreg._estimators.parameters import BOOLEAN
from mapreg._estimators.training import Fitted
from mapreg._fit.diagnostics import singular_values
from mapreg._inputs.parameters import alphas_for, store_parameters
from mapreg._priors.strength import Strength
from mapreg.linear_model._base import LeastSquares, PlainDropIn


class LinearRegression(LeastSquares, PlainDropIn):
    """Minimise ``||y - X w - b||^2``, as scikit-learn's class of this name does.

    Parameters
    ----------
    fit_intercept : bool, default=True
        Whether to fit an intercept.
    copy_X : bool, default=True
        No effect: X is never changed.
    tol : float, default=1e-6
        No effect, unless it is under mapreg's own 1e-10. It never decides the rank.
    n_jobs : int, optional
        No effect.
    positive : bool, default=False
        Whether to keep every coefficient at or above zero.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients; those of least norm if several fit equally well.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept.
    rank_ : int or None
        The rank of the centred X, judged on scaled columns. None with `positive=True`, or on a
        problem too large to factorise.
    singular_ : ndarray of shape (min(n_samples, n_features),) or None
        The singular values of the centred, weighted X. None where `rank_` is.
    converged_ : bool
        Whether the fit reached the optimum. If not, `fit` also warns.
    n_iter_ : int
        The number of iterations.
    n_features_in_, feature_names_in_
        The number of columns, and their names if X had any.
    """

    _keeps_target_axis = True
    _options: ClassVar = {"copy_X": BOOLEAN}

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
    ) -> None:
        store_parameters(self, locals())

    def _prior(self) -> Any:
        return "flat"

    def _strengths(self, n_targets: int) -> list[Strength]:
        return [Strength(alpha=0.0)] * n_targets

    def _attributes(self, fitted: Fitted) -> Attributes:
        mode = fitted.fits[0].mode
        singular = None if mode.rank is None else singular_values(mode)
        return fitted.attributes() | {"rank_": mode.rank, "singular_": singular}


class RidgePenalty(PlainDropIn):
    """What `Ridge` shares with `RidgeClassifier`."""

    alpha: ArrayLike
    _options: ClassVar = {
        "copy_X": BOOLEAN,
        "solver": ("auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"),
    }

    def _prior(self) -> Any:
        return "gaussian"

    def _strengths(self, n_targets: int) -> list[Strength]:
        return [Strength(alpha=alpha) for alpha in alphas_for(self.alpha, n_targets)]

    def _attributes(self, fitted: Fitted) -> Attributes:
        n_iter = np.array([len(fit.mode.result.history) for fit in fitted.fits], dtype=np.int32)
        return fitted.attributes() | {"n_iter_": n_iter, "solver_": "natural"}


class Ridge(LeastSquares, RidgePenalty):
    """Minimise ``||y - X w - b||^2 + alpha ||w||^2``, as scikit-learn's class of this name does.

    Parameters
    ----------
    alpha : float or array of shape (n_targets,), default=1.0
        The strength of the penalty.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is not penalised.
    copy_X : bool, default=True
        No effect: X is never changed.
    max_iter : int, optional
        No effect, unless it is over mapreg's own 500.
    tol : float, default=1e-4
        No effect, unless it is under mapreg's own 1e-10.
    solver : str, default="auto"
        Any of scikit-learn's names. No effect.
    positive : bool, default=False
        Whether to keep every coefficient at or above zero.
    random_state : int, RandomState or None, default=None
        No effect.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept.
    n_iter_ : ndarray of shape (n_targets,)
        The number of iterations.
    solver_ : str
        Always "natural".
    converged_ : bool
        Whether the fit reached the optimum. If not, `fit` also warns.
    n_features_in_, feature_names_in_
        The number of columns, and their names if X had any.
    """

    def __init__(
        self,
        alpha: ArrayLike = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
    ) -> None:
        store_parameters(self, locals())
