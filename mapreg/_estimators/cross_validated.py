"""The CV classes: the parameters of each, and the plain estimator that it tunes."""

from collections.abc import Sequence
from typing import Any, Literal

from numpy.typing import ArrayLike

from mapreg._estimators.general import GeneralRegressor, MAPRegression
from mapreg._estimators.linear import MAPLinearRegression, NormalRegressor
from mapreg._estimators.logistic import MAPLogisticRegression
from mapreg._estimators.ordinal import MAPOrdinalRegression, OrdinalClassifier
from mapreg._estimators.path_estimator import PathEstimator
from mapreg._estimators.prediction import Classifier
from mapreg._estimators.selection import Search
from mapreg._estimators.survival import MAPSurvivalRegression, SurvivalEstimator
from mapreg._inputs.parameters import store_parameters
from mapreg._likelihoods import Family, Survival, checked_likelihood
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
        The number of folds to fit at once. By default they share the threads that BLAS is allowed,
        where that pays.
    random_state : int, RandomState or None, default=None
        The seed of the five folds that stand in for leave-one-out. None is the same as 0.
    verbose : int, default=0
        If positive, report the progress of the path and the folds.
    noise_scale, weight_type, formula, categorical_features, handle_unknown, \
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
        formula: str | None = None,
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
    class_weight, formula, categorical_features, handle_unknown, \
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
        formula: str | None = None,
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
    weight_type, formula, categorical_features, handle_unknown, \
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
        likelihood: str | Family = "normal",
        prior: Any = "gaussian",
        *,
        prior_scales: int | ArrayLike = 30,
        cv: Any = None,
        scoring: Any = None,
        rule: Literal["best", "1se"] = "best",
        weight_type: Literal["auto", "frequency", "precision"] = "auto",
        formula: str | None = None,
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
        _, variance, _, joint = search.setup.likelihood.parameter
        judge = search.problem.judge if joint and variance is None else None
        model.likelihood_ = checked_likelihood(judge or self.likelihood)
        return model


class MAPOrdinalRegressionCV(OrdinalClassifier, PathEstimator):
    """`MAPOrdinalRegression` with `prior_scale` chosen by cross-validation along a path.

    Parameters
    ----------
    prior, link
        As for `MAPOrdinalRegression`. The priors without a scale of their own are tuned.
    cv : int, splitter, iterable of splits or None, default=None
        None gives five shuffled and stratified folds, and a number that many stratified ones.
    scoring : str, callable or None, default=None
        A scikit-learn scorer. None is minus the log-loss.
    prior_scales, rule, formula, categorical_features, handle_unknown, \
positive, max_iter, tol, store_posterior, n_jobs, random_state, verbose
        As for `MAPRegressionCV`.

    Attributes
    ----------
    prior_scales_, prior_scale_, cv_scores_, cv_std_errors_, cv_method_, coef_path_, \
intercept_path_, best_index_, best_score_
        As for `MAPRegressionCV`. The other attributes are those of `MAPOrdinalRegression`.
    """

    _default_scoring = "neg_log_loss"
    _score_per_deviance = 0.5

    def __init__(
        self,
        prior: Any = "gaussian",
        *,
        link: Literal["logit", "probit", "cloglog"] = "logit",
        prior_scales: int | ArrayLike = 30,
        cv: Any = None,
        scoring: Any = None,
        rule: Literal["best", "1se"] = "best",
        formula: str | None = None,
        categorical_features: Literal["auto"] | Sequence[str | int] = "auto",
        handle_unknown: Literal["auto", "ignore", "error"] = "auto",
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
        model = MAPOrdinalRegression(self.prior, link=self.link)
        model.classes_ = search.setup.outcome.classes
        return model


class MAPSurvivalRegressionCV(SurvivalEstimator, PathEstimator):
    """`MAPSurvivalRegression` with `prior_scale` chosen by cross-validation along a path.

    Parameters
    ----------
    likelihood, prior, weight_type
        As for `MAPSurvivalRegression`. The priors without a scale of their own are tuned.
    cv : int, splitter, iterable of splits or None, default=None
        None gives five shuffled folds with like shares of the events, unless the scale is given.
    scoring : callable or None, default=None
        A scikit-learn scorer. None is twice the test rows' mean log-density. For Cox's model their
        part is the partial likelihood of all the rows less that of the training rows.
    prior_scales, rule, formula, categorical_features, handle_unknown, \
fit_intercept, positive, max_iter, tol, store_posterior, n_jobs, random_state, verbose
        As for `MAPRegressionCV`.

    Attributes
    ----------
    prior_scales_, prior_scale_, cv_scores_, cv_std_errors_, cv_method_, coef_path_, \
intercept_path_, best_index_, best_score_
        As for `MAPRegressionCV`. The other attributes are those of `MAPSurvivalRegression`.
    """

    def __init__(
        self,
        likelihood: Literal["cox", "weibull", "lognormal"] | Survival = "cox",
        prior: Any = "gaussian",
        *,
        prior_scales: int | ArrayLike = 30,
        cv: Any = None,
        scoring: Any = None,
        rule: Literal["best", "1se"] = "best",
        weight_type: Literal["auto", "frequency", "precision"] = "auto",
        formula: str | None = None,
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
        model = MAPSurvivalRegression(self.likelihood, self.prior)
        model.likelihood_ = self._likelihood()
        return model
