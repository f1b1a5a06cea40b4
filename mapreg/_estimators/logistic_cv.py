"""Logistic regression whose prior scale is chosen by cross-validation."""

from collections.abc import Sequence
from typing import Any, Literal

from numpy.typing import ArrayLike

from mapreg._estimators.classifier import Classifier
from mapreg._estimators.logistic import MAPLogisticRegression
from mapreg._estimators.parameters import store_parameters
from mapreg._estimators.path import PathEstimator
from mapreg._estimators.selection import Search
from mapreg._solvers.driver import TOL


class MAPLogisticRegressionCV(Classifier, PathEstimator):
    """`MAPLogisticRegression` with `prior_scale` chosen by cross-validation along a path.

    Parameters
    ----------
    prior : str, prior or dict, default="gaussian"
        As for `MAPLogisticRegression`. The priors without a scale of their own are tuned.
    prior_scales : int or array, default=30
        The scales to try, or the length of an automatic grid.
    cv : int, splitter, iterable of splits or None, default=None
        None leaves one row out at a time by one Newton step, without refitting. Where that breaks
        down, or would cost more than five folds, five shuffled and stratified folds are used;
        `cv_method_` says which. A number gives that many stratified folds.
    scoring : str, callable or None, default=None
        A scikit-learn scorer. None is minus the log-loss, with the rows weighted as in the fit.
        Under leave-one-out a scorer is called on all the rows at once, and its X holds their
        held-out scores.
    rule, n_jobs, random_state, verbose
        As for `MAPLinearRegressionCV`.
    class_weight, categorical_features, handle_unknown, \
fit_intercept, positive, max_iter, tol, store_posterior
        As for `MAPLogisticRegression`. "balanced" is worked out once, from all the rows.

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
    The other attributes are those of `MAPLogisticRegression` at `prior_scale_`. `fit` warns if
    the best score is at either end of the grid.
    """

    _default_scoring = "neg_log_loss"
    _score_per_deviance = 0.5

    def __init__(
        self,
        prior: Any = "gaussian",
        *,
        prior_scales: int | ArrayLike = 30,
        cv: Any = None,
        scoring: Any = None,
        rule: Literal["best", "1se"] = "best",
        class_weight: dict[Any, float] | Literal["balanced"] | None = None,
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
        model = MAPLogisticRegression(self.prior)
        model.classes_ = search.setup.outcome.classes
        return model
