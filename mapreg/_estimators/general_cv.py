"""Regression with any likelihood, whose prior scale is chosen by cross-validation."""

from collections.abc import Sequence
from typing import Any, Literal

from numpy.typing import ArrayLike

from mapreg._estimators.general import GeneralRegressor, MAPRegression
from mapreg._estimators.parameters import store_parameters
from mapreg._estimators.path import PathEstimator
from mapreg._estimators.selection import Search
from mapreg._likelihoods import Likelihood
from mapreg._solvers.driver import TOL


class MAPRegressionCV(GeneralRegressor, PathEstimator):
    """`MAPRegression` with `prior_scale` chosen by cross-validation along a path.

    Parameters
    ----------
    likelihood, prior
        As for `MAPRegression`. The priors without a scale of their own are tuned.
    prior_scales : int or array, default=30
        The scales to try, or the length of an automatic grid.
    cv : int, splitter, iterable of splits or None, default=None
        None leaves one row out at a time by one Newton step, without refitting. Where that breaks
        down, or would cost more than five folds, five shuffled folds are used; `cv_method_` says
        which.
    scoring : str, callable or None, default=None
        A scikit-learn scorer. None is minus the mean deviance or, for a likelihood that has none,
        twice the mean log-density. Each fit estimates its own shape or scale, but all are scored
        with that of the fit in the middle of the grid. Under leave-one-out a scorer is called on
        all the rows at once, and its X holds their held-out scores.
    rule, n_jobs, random_state, verbose
        As for `MAPLinearRegressionCV`.
    weight_type, categorical_features, handle_unknown, \
fit_intercept, positive, max_iter, tol, store_posterior
        As for `MAPRegression`.

    Attributes
    ----------
    prior_scales_ : ndarray of shape (n_scales,)
        The grid, from the strongest prior to the weakest.
    prior_scale_ : float
        The winner.
    cv_scores_, cv_std_errors_, cv_method_, coef_path_, intercept_path_, best_index_, best_score_
        As for `MAPLinearRegressionCV`.

    Notes
    -----
    The other attributes are those of `MAPRegression` at `prior_scale_`. `fit` warns if the best
    score is at either end of the grid.
    """

    def __init__(
        self,
        likelihood: str | Likelihood = "normal",
        prior: Any = "gaussian",
        *,
        prior_scales: int | ArrayLike = 30,
        cv: Any = None,
        scoring: Any = None,
        rule: Literal["best", "1se"] = "best",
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
        model = MAPRegression(self.likelihood, self.prior)
        likelihood = search.setup.likelihood
        is_estimated = likelihood._joint and likelihood._estimate is None
        model.likelihood_ = (is_estimated and search.problem.judge) or likelihood
        return model
