"""Least squares with an L1 penalty, alone or beside an L2 one."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import check_is_fitted

from mapreg._estimators.advice import converged
from mapreg._estimators.attributes import Attributes
from mapreg._estimators.parameters import BOOLEAN
from mapreg._estimators.selection import is_count, values_of
from mapreg._estimators.training import Fitted, read_rows
from mapreg._fit.diagnostics import duality_gap
from mapreg._inputs.arrays import finite_features
from mapreg._inputs.frames import is_single_precision
from mapreg._inputs.parameters import number, store_parameters, whole_number
from mapreg._objective.data import Data
from mapreg._objective.log_posterior import LogPosterior
from mapreg._priors.families import GaussianLaplace
from mapreg._priors.strength import Strength
from mapreg._tuning.paths import Problem
from mapreg.linear_model._base import LeastSquares, PlainDropIn, compressed, is_default, share


def enet_path(
    X: ArrayLike,
    y: ArrayLike,
    *,
    l1_ratio: float = 0.5,
    eps: float = 1e-3,
    n_alphas: int | str = "deprecated",
    alphas: int | ArrayLike | None = "warn",
    precompute: Any = "auto",
    Xy: ArrayLike | None = None,
    copy_X: bool = True,
    coef_init: ArrayLike | None = None,
    verbose: int = False,
    return_n_iter: bool = False,
    positive: bool = False,
    check_input: bool = True,
    **params: Any,
) -> tuple[Any, ...]:
    """Fit at falling alphas and without an intercept, as scikit-learn's function does.

    Parameters
    ----------
    X : array, data frame or sparse matrix of shape (n_samples, n_features)
        The columns.
    y : array of shape (n_samples,)
        One target.
    l1_ratio : float, default=0.5
        The L1 penalty's share. `Lasso.path` is this function too, as in scikit-learn.
    eps : float, default=1e-3
        The last alpha of the automatic grid over its first, which makes every coefficient 0.
    n_alphas : int, optional
        The older spelling of a count as `alphas`.
    alphas : int or array, optional
        The length of the automatic grid, by default 100, or a grid.
    precompute, Xy, copy_X, coef_init, verbose, check_input
        No effect.
    return_n_iter : bool, default=False
        Whether to return the numbers of iterations too.
    positive : bool, default=False
        Whether to keep every coefficient at or above zero.
    **params
        `sample_weight`, `tol`, `max_iter`, `random_state` and `selection`, as for `ElasticNet`.

    Returns
    -------
    alphas : ndarray of shape (n_alphas,)
        The grid, in falling order.
    coefs : ndarray of shape (n_features, n_alphas)
        The coefficients at each alpha.
    dual_gaps : ndarray of shape (n_alphas,)
        The duality gap at each.
    n_iters : list of int
        The number of iterations at each, if `return_n_iter`.
    """
    weights = params.pop("sample_weight", None)
    params.pop("do_screening", None)
    if unknown := sorted(params.keys() - {"tol", "max_iter", "random_state", "selection"}):
        raise ValueError(f"Unexpected parameters in params: {unknown}.")
    model = ElasticNet(l1_ratio=l1_ratio, fit_intercept=False, positive=positive, **params)
    if alphas is None or is_default(alphas):
        alphas = 100 if is_default(n_alphas) else n_alphas
    return model._path(X, y, weights, alphas, number(eps, "eps"))[: 3 + return_n_iter]


def lasso_path(
    X: ArrayLike,
    y: ArrayLike,
    *,
    eps: float = 1e-3,
    n_alphas: int | str = "deprecated",
    alphas: int | ArrayLike | None = "warn",
    precompute: Any = "auto",
    Xy: ArrayLike | None = None,
    copy_X: bool = True,
    coef_init: ArrayLike | None = None,
    verbose: int = False,
    return_n_iter: bool = False,
    positive: bool = False,
    **params: Any,
) -> tuple[Any, ...]:
    """Fit the lasso at falling alphas and without an intercept, as scikit-learn's function does.

    Parameters
    ----------
    X, y, eps, n_alphas, alphas, precompute, Xy, copy_X, coef_init, verbose, return_n_iter, \
positive, **params
        As for `enet_path`.

    Returns
    -------
    tuple
        As for `enet_path`.
    """
    params.update(n_alphas=n_alphas, alphas=alphas, return_n_iter=return_n_iter, positive=positive)
    return enet_path(X, y, l1_ratio=1.0, eps=eps, **params)


class ElasticNet(LeastSquares, PlainDropIn):
    """Least squares with L1 and L2 penalties, as scikit-learn's class of this name has it.

    It minimises ``||y - X w - b||^2 / (2 n) + alpha * l1_ratio * ||w||_1
    + alpha * (1 - l1_ratio) * ||w||^2 / 2``.

    Parameters
    ----------
    alpha : float, default=1.0
        The strength of the penalty. Zero gives least squares.
    l1_ratio : float, default=0.5
        The L1 penalty's share, between 0 and 1.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is not penalised.
    precompute : bool or array, default=False
        No effect.
    max_iter : int, default=1000
        The most iterations. Each is a Newton step, of which a fit takes a few.
    copy_X : bool, default=True
        No effect: X is never changed.
    tol : float, default=1e-4
        No effect, unless it is under mapreg's own 1e-10.
    warm_start : bool, default=False
        Whether to start from the last fit.
    positive : bool, default=False
        Whether to keep every coefficient at or above zero.
    random_state : int, RandomState or None, default=None
        No effect.
    selection : {"cyclic", "random"}, default="cyclic"
        No effect.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients, with exact zeros.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept.
    dual_gap_ : float or ndarray of shape (n_targets,)
        A bound on how far the objective is above its minimum.
    n_iter_ : int or list of int
        The number of iterations for each target.
    converged_ : bool
        Whether the fit reached the optimum. If not, `fit` also warns.
    n_features_in_, feature_names_in_
        The number of columns, and their names if X had any.
    """

    __metadata_request__fit: ClassVar = {"check_input": UNUSED}
    _options: ClassVar = {"copy_X": BOOLEAN, "selection": ("cyclic", "random")}
    _default_max_iter = 1000
    alpha: float
    path = staticmethod(enet_path)

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: bool | ArrayLike = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        store_parameters(self, locals())

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        check_input: bool = True,
    ) -> Self:
        """Find the coefficients that minimise the objective.

        Parameters
        ----------
        X, y, sample_weight
            As for `mapreg.MAPLinearRegression.fit`.
        check_input : bool, default=True
            No effect: the input is always checked.

        Returns
        -------
        self
            The fitted model. If the fit fails, the model is left as it was.
        """
        return super().fit(X, y, sample_weight)

    @property
    def sparse_coef_(self) -> Any:
        """`coef_` as a CSR matrix with a row for each target."""
        check_is_fitted(self, "coef_")
        return compressed(self.coef_)

    def _path(self, X: Any, y: Any, sample_weight: Any, grid: Any, eps: float) -> tuple[Any, ...]:
        setup, X, y, weights = read_rows(self._spec(), X, y, sample_weight)
        if y.ndim > 1:
            raise ValueError(
                "The path takes a y of one dimension. Call it once for each target, or use "
                "scikit-learn's function for its multi-task penalty."
            )
        if is_count(grid) and self.l1_ratio == 0:
            raise ValueError("No alpha gives exact zeros at l1_ratio=0, so give alphas.")
        prior_blocks = setup.stated()
        with finite_features(setup.columns, X):
            data = Data.of(setup.likelihood, X, y, weights, False, smooth=prior_blocks.smooth)
            problem = Problem(
                data, prior_blocks, setup.spec.settings, by_alpha=True, keeps_ridge=False
            )
            if is_count(grid):
                grid = problem.grid(whole_number(grid, "alphas"), eps)
            grid = -np.sort(-values_of(grid, "alphas", zero=True))
            path = problem.path(grid)
            log_likelihood = data.log_likelihoods[0]
            gaps = []
            for alpha, raw in zip(grid, path.raw, strict=True):
                objective = LogPosterior(log_likelihood, problem.penalty(alpha))
                point = log_likelihood.at(log_likelihood.origin.from_raw(raw))
                gaps.append(duality_gap(objective, point, data.weight))
        converged(path.statuses, setup)
        dtype = np.float32 if is_single_precision(X) else float
        return grid, path.raw[:, 0].T.astype(dtype), np.array(gaps), path.n_iter.tolist()

    def _prior(self) -> Any:
        l1_ratio = share(self.l1_ratio, "l1_ratio")
        return "flat" if number(self.alpha, "alpha", zero=True) == 0 else GaussianLaplace(l1_ratio)

    def _strengths(self, n_targets: int) -> list[Strength]:
        return [Strength(alpha=number(self.alpha, "alpha", zero=True))] * n_targets

    def _attributes(self, fitted: Fitted) -> Attributes:
        modes = [fit.mode for fit in fitted.fits]
        weight = modes[0].regression.data.weight
        counts = [len(mode.result.history) for mode in modes]
        gaps = np.array([duality_gap(mode.objective, mode.point, weight) for mode in modes])
        if len(modes) > 1:
            return fitted.attributes() | {"n_iter_": counts, "dual_gap_": gaps}
        return fitted.attributes() | {"dual_gap_": gaps[0]}


class Lasso(ElasticNet):
    """Minimise ``||y - X w - b||^2 / (2 n) + alpha ||w||_1``, as scikit-learn's Lasso does.

    Parameters
    ----------
    alpha, fit_intercept, precompute, copy_X, max_iter, tol, warm_start, positive, random_state, \
selection
        As for `ElasticNet`, whose attributes it also has.
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: bool | ArrayLike = False,
        copy_X: bool = True,
        max_iter: int = 1000,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        store_parameters(self, locals())
        self.l1_ratio = 1.0
