"""Linear regression whose strength is chosen by cross-validation."""

from collections.abc import Sequence
from typing import Any, Literal

from numpy.typing import ArrayLike

from mapreg._estimators.least_squares import NormalRegressor
from mapreg._estimators.linear import MAPLinearRegression
from mapreg._estimators.parameters import store_parameters
from mapreg._estimators.path import PathEstimator
from mapreg._estimators.selection import Search
from mapreg._solvers.driver import TOL


class MAPLinearRegressionCV(NormalRegressor, PathEstimator):
    """`MAPLinearRegression` with `alpha` chosen by cross-validation along a path.

    Parameters
    ----------
    prior : str, prior or dict, default="gaussian"
        As for `MAPLinearRegression`. The priors without a scale of their own are tuned.
    alphas : int or array, default=100
        The alphas to try, or the length of an automatic grid. Several targets share one alpha.
    cv : int, splitter, iterable of splits or None, default=None
        None leaves one row out at a time without refitting: exactly under Gaussian and flat
        priors, and by one Newton step under others. Where that step breaks down, or would cost
        more than five folds, five shuffled folds are used; `cv_method_` says which.
    scoring : str, callable or None, default=None
        A scikit-learn scorer. None is minus the mean squared error. Under leave-one-out a scorer
        is called on all the held-out predictions at once, and its X holds those predictions.
    rule : {"best", "1se"}, default="best"
        "1se" takes the strongest prior whose score is within a standard error of the best.
    n_jobs : int, optional
        The number of folds to fit at once.
    random_state : int, RandomState or None, default=None
        The seed of the five folds that stand in for leave-one-out. None is the same as 0.
    verbose : int, default=0
        If positive, report the progress of the path and the folds.
    noise_scale, weight_type, categorical_features, handle_unknown, \
fit_intercept, positive, max_iter, tol, store_posterior
        As for `MAPLinearRegression`.

    Attributes
    ----------
    alphas_ : ndarray of shape (n_alphas,)
        The grid, from the strongest prior to the weakest.
    cv_scores_ : ndarray of shape (n_folds, n_alphas)
        The scores, in which more is better. Leave-one-out pools its rows into one fold.
    cv_std_errors_ : ndarray of shape (n_alphas,)
        The standard error of each mean score. It is NaN for one split, and for leave-one-out
        with a scorer unless ``rule="1se"``.
    cv_method_ : str
        "leave-one-out", "approximate leave-one-out", "five folds" or "splitter".
    coef_path_, intercept_path_ : ndarray
        The fit to all the rows at each alpha, which is their first axis.
    best_index_ : int
        The winner's place in the grid.
    best_score_ : float
        Its mean score.
    alpha_, prior_scale_ : float or ndarray of shape (n_targets,)
        The winner in both spellings.

    Notes
    -----
    The other attributes are those of `MAPLinearRegression` at `alpha_`. `fit` warns if the best
    score is at either end of the grid.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from mapreg import MAPLinearRegressionCV
    >>> MAPLinearRegressionCV().fit(*load_diabetes(return_X_y=True)).cv_method_
    'leave-one-out'
    """

    _by_alpha = True
    _default_scoring = "neg_mean_squared_error"

    def __init__(
        self,
        prior: Any = "gaussian",
        *,
        alphas: int | ArrayLike = 100,
        cv: Any = None,
        scoring: Any = None,
        rule: Literal["best", "1se"] = "best",
        noise_scale: float | None = None,
        weight_type: Literal["auto", "frequency", "precision"] = "auto",
        categorical_features: Literal["auto"] | Sequence[str | int] = "auto",
        handle_unknown: Literal["auto", "ignore", "error"] = "auto",
        fit_intercept: bool = True,
        positive: bool = False,
        max_iter: int | None = None,
        tol: float = TOL,
        store_posterior: bool | Literal["auto"] = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        store_parameters(self, locals())

    def _plain(self, search: Search) -> Any:
        return MAPLinearRegression(self.prior)
