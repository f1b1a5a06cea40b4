"""The cross-validated linear models, with scikit-learn's signatures and attributes."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.utils import Tags, column_or_1d

from mapreg._estimators.advice import converged
from mapreg._estimators.attributes import Attributes, publish
from mapreg._estimators.linear import MAPLinearRegression
from mapreg._estimators.parameters import BOOLEAN
from mapreg._estimators.scorers import Given
from mapreg._estimators.selection import CrossValidated, Search, is_count, values_of
from mapreg._estimators.training import Fitted
from mapreg._fit.diagnostics import duality_gap
from mapreg._inputs.parameters import number, store_parameters, whole_number
from mapreg._planner.costs import MAX_SPECTRUM_SIDE
from mapreg._priors.families import GaussianLaplace
from mapreg._tuning import leave_one_out
from mapreg._tuning.paths import Problem
from mapreg._tuning.validation import scored
from mapreg._typing import Array
from mapreg.linear_model._base import DropIn, LeastSquares, share
from mapreg.linear_model._elastic_net import ElasticNet, enet_path, lasso_path


class DropInSelection(CrossValidated, DropIn):
    """A drop-in that chooses its alpha by cross-validation."""

    _by_alpha = True

    def _plain(self, search: Search) -> Any:
        return MAPLinearRegression()

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, **params: Any
    ) -> Self:
        """Score each alpha on held-out rows, and fit all the rows at the best.

        Parameters
        ----------
        X, y, sample_weight, **params
            As for `mapreg.MAPLinearRegressionCV.fit`.

        Returns
        -------
        self
            The fitted model. If the fit fails, the model is left as it was.
        """
        attributes = self._cross_validate(self._spec(), X, y, sample_weight, params)
        publish(self, self._in_dtype_of(X, attributes))
        return self

    def _given(self, X: Any, y: Array, weights: Array | None, params: dict[str, Any]) -> Given:
        """Weight the default scorer without its having to ask."""
        given = super()._given(X, y, weights, params)
        if weights is None or self._scorer() is not default_score:
            return given
        return given._replace(score_params={"sample_weight": weights})


def default_score(model: Any, X: Any, y: Array, sample_weight: Array | None = None) -> Any:
    """Score by R squared, or a classifier by accuracy."""
    return model.score(X, y, sample_weight)


class RidgeSelection(DropInSelection):
    """What `RidgeCV` shares with `RidgeClassifierCV`."""

    alphas: ArrayLike
    store_cv_results: bool
    alpha_per_target: bool
    tol = 1e-4

    def _prior(self) -> Any:
        return "gaussian"

    def _scorer(self) -> Any:
        if self.scoring is not None or self.cv is None:
            return super()._scorer()
        return default_score

    def _select(self, search: Search) -> Attributes:
        setup, problem, given, folds = search
        grid = values_of(np.atleast_1d(self.alphas), "alphas", zero=self.cv is not None)
        kept: Attributes = {}
        if self.cv is None and leave_one_out.is_exact(problem):
            scores, kept = self._leave_one_out(search, grid)
        else:
            for name in "store_cv_results", "alpha_per_target":
                if getattr(self, name):
                    raise ValueError(
                        f"cv!=None and {name}=True are incompatible. It needs leave-one-out: "
                        f"cv=None, and at most {MAX_SPECTRUM_SIDE:,} rows or as many columns."
                    )
            splits = folds.five(problem) if self.cv is None else folds.splits(given)
            found = folds.score(problem, grid, None, splits, self._path_scorer(search))
            converged(found.statuses, setup)
            scores = found.means
        scores = np.nan_to_num(scores, nan=-np.inf)
        alpha = grid[scores.argmax(axis=0)]
        attributes = self._refit(setup, problem, alpha, None, given.y.ndim)
        del attributes["n_iter_"]
        return attributes | kept | {"alpha_": alpha, "best_score_": scores.max(axis=0)}

    def _leave_one_out(self, search: Search, grid: Array) -> tuple[Array, Attributes]:
        """Score each alpha, with a column for each target if they choose apart.

        Any `cv_results_` come second.
        """
        _, problem, given, _ = search
        n_rows, n_targets = problem.rows.y.shape
        scores = []
        kept = []
        apart = self.alpha_per_target and n_targets > 1
        every = np.arange(n_rows)
        views = [given._replace(y=y) for y in problem.rows.y.T] if apart else [given]
        searches = [search._replace(given=view) for view in views]
        scorers = [scorer for each in searches if (scorer := self._path_scorer(each))]
        for results, _ in leave_one_out.exactly(problem, grid):
            if scorers:
                parts = results.reshape(len(results), len(scorers), -1, n_rows)
                table = [
                    [scored(*pair, every) for pair in zip(scorers, each, strict=True)]
                    for each in parts
                ]
                scores.append(np.array(table))
            else:
                results -= problem.rows.y.T
                results *= (
                    results if problem.rows.weights is None else results * problem.rows.weights
                )
                scores.append(-results.mean(axis=2))
            kept += [results] * self.store_cv_results
        means = np.concatenate(scores) if apart else np.concatenate(scores).mean(axis=1)
        if not kept:
            return means, {}
        shape = problem.rows.y.shape if is_classifier(self) else given.y.shape
        return means, {"cv_results_": np.concatenate(kept).T.reshape(*shape, -1)}


class RidgeCV(LeastSquares, RidgeSelection):
    """Ridge regression with alpha chosen by cross-validation, as scikit-learn's class has it.

    Parameters
    ----------
    alphas : float or array, default=(0.1, 1.0, 10.0)
        The alphas to try.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is not penalised.
    scoring : str, callable or None, default=None
        None is minus the mean squared error under leave-one-out, and R squared under a `cv`.
    cv : int, splitter, iterable of splits or None, default=None
        None is exact leave-one-out, if there are at most 5,000 rows or 5,000 columns. Beyond
        that it is five shuffled folds.
    gcv_mode : {"auto", "svd", "eigen"} or None, default=None
        No effect.
    store_cv_results : bool, default=False
        Whether to keep `cv_results_`. It needs leave-one-out.
    alpha_per_target : bool, default=False
        Whether each target gets its own alpha. It needs leave-one-out.

    Attributes
    ----------
    alpha_, best_score_ : float or ndarray of shape (n_targets,)
        The winner and its score.
    cv_results_ : ndarray of shape (n_samples, n_alphas) or (n_samples, n_targets, n_alphas)
        The weighted squared errors of the rows left out, or with a `scoring` their predictions.
    coef_, intercept_, converged_, n_features_in_, feature_names_in_
        As for `Ridge`.
    """

    _options: ClassVar = {
        "gcv_mode": ("auto", "svd", "eigen", None),
        "store_cv_results": BOOLEAN,
        "alpha_per_target": BOOLEAN,
    }

    def __init__(
        self,
        alphas: ArrayLike = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:
        store_parameters(self, locals())


class ElasticNetCV(LeastSquares, DropInSelection):
    """The elastic net with its penalty chosen by cross-validation, as scikit-learn's class has it.

    Parameters
    ----------
    l1_ratio : float or list of float, default=0.5
        The L1 penalty's share, or the shares to try.
    eps : float, default=1e-3
        The last alpha of the automatic grid over its first, which makes every coefficient zero.
    alphas : int or array, default=100
        The length of the automatic grid, or the alphas to try.
    cv : int, splitter, iterable of splits or None, default=None
        None is five consecutive folds.
    verbose : int, default=0
        If positive, report the progress of the folds.
    n_jobs : int, optional
        The number of folds to fit at once.
    fit_intercept, precompute, max_iter, tol, copy_X, positive, random_state, selection
        As for `ElasticNet`.

    Attributes
    ----------
    alpha_, l1_ratio_ : float
        The winners.
    alphas_ : ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)
        The grid, in falling order.
    mse_path_ : ndarray of shape (n_l1_ratios, n_alphas, n_folds)
        The mean squared errors on the test rows, without any axis of length one.
    coef_, intercept_, dual_gap_, n_iter_, converged_, n_features_in_, feature_names_in_
        As for `ElasticNet`.
    """

    _options: ClassVar = ElasticNet._options
    _default_max_iter = 1000
    path: Any = staticmethod(enet_path)

    def __init__(
        self,
        *,
        l1_ratio: ArrayLike = 0.5,
        eps: float = 1e-3,
        alphas: int | ArrayLike = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        cv: Any = None,
        copy_X: bool = True,
        verbose: int = 0,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        store_parameters(self, locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        return tags

    def _prior(self) -> Any:
        return "laplace"  # `_select` replaces it for each l1_ratio

    def _select(self, search: Search) -> Attributes:
        setup, problem, given, folds = search
        if problem.rows.y.shape[1] > 1:
            name = type(self).__name__
            raise ValueError(f"For multi-task outputs, use scikit-learn's MultiTask{name}.")
        given = given._replace(y=column_or_1d(given.y, warn=True))
        ratios = [
            share(ratio, "l1_ratio")
            for ratio in values_of(np.ravel(self.l1_ratio), "l1_ratio", True)
        ]
        problems = [replace(problem, stated=setup.prior_blocks(GaussianLaplace(r))) for r in ratios]
        grids = np.array([self._grid(*pair) for pair in zip(problems, ratios, strict=True)])
        splits = folds.splits(given)
        found = [
            folds.score(each, grid, None, splits, None)
            for each, grid in zip(problems, grids, strict=True)
        ]
        converged([status for each in found for status in each.statuses], setup)
        row, column = divmod(int(np.nanargmax([each.means for each in found])), grids.shape[1])
        attributes = self._refit(setup, problems[row], grids[row, column], None, 1)
        if "l1_ratio" in vars(self):  # LassoCV has neither this parameter nor the attribute
            attributes["l1_ratio_"] = ratios[row]
        return attributes | {
            "mse_path_": np.squeeze([-each.scores.T for each in found]),
            "alphas_": grids if is_count(self.alphas) and len(grids) > 1 else grids[0],
            "alpha_": grids[row, column],
        }

    def _grid(self, problem: Problem, l1_ratio: float) -> Array:
        if not is_count(self.alphas):
            return -np.sort(-values_of(self.alphas, "alphas", zero=True))
        if l1_ratio == 0:
            raise ValueError(
                "Automatic alpha grid generation is not supported for l1_ratio=0, since no alpha "
                "gives exact zeros. Give alphas."
            )
        return -np.sort(-problem.grid(whole_number(self.alphas, "alphas"), number(self.eps, "eps")))

    def _attributes(self, fitted: Fitted) -> Attributes:
        mode = fitted.fits[0].mode
        gap = duality_gap(mode.objective, mode.point, mode.regression.data.weight)
        return fitted.attributes() | {"dual_gap_": np.float64(gap)}


class LassoCV(ElasticNetCV):
    """The lasso with alpha chosen by cross-validation, as scikit-learn's class has it.

    Parameters
    ----------
    eps, alphas, fit_intercept, precompute, max_iter, tol, copy_X, cv, verbose, n_jobs, positive, \
random_state, selection
        As for `ElasticNetCV`, whose attributes it also has, but for `l1_ratio_`.
    """

    l1_ratio = 1.0
    path = staticmethod(lasso_path)

    def __init__(
        self,
        *,
        eps: float = 1e-3,
        alphas: int | ArrayLike = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        copy_X: bool = True,
        cv: Any = None,
        verbose: int = False,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        store_parameters(self, locals())
