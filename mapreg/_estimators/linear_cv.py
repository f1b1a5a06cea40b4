"""Linear regression whose strength is chosen by cross-validation."""

from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from mapreg._estimators.base import PriorArgument
from mapreg._estimators.linear import MAPLinearRegression
from mapreg._estimators.regressor import Regressor
from mapreg._estimators.selection import Given, PathSelection, Selection, require_two_rows
from mapreg._estimators.uncertainty import LinearUncertainty
from mapreg._inference.linear_problem import LinearProblem
from mapreg._inputs.arrays import features, finite_features, real_targets
from mapreg._inputs.parameters import number
from mapreg._inputs.weights import row_weights
from mapreg._solvers.driver import TOL
from mapreg._typing import Array


class LinearSelection(Selection, Regressor):
    """A linear regression whose subclass chooses an alpha and then calls `_refit`."""

    noise_scale: float | None = 1.0

    def _plain(self) -> Any:
        return MAPLinearRegression(self._prior())

    def _select(self, problem: LinearProblem, given: Given) -> None:
        raise NotImplementedError

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, **params: Any
    ) -> Self:
        """Score each alpha on held-out rows, and fit all the rows at the best.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            The columns, in any units.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        sample_weight : array of shape (n_samples,), optional
            Weights for the fits and the scores. A row is held out with all its weight.
        **params
            `groups` for the splitter; with metadata routing on, whatever the splitter and the
            scorer request.

        Returns
        -------
        self
            The fitted model. If the fit fails, the model is left as it was.
        """
        settings = self._settings()
        noise = None if self.noise_scale is None else number(self.noise_scale, "noise_scale")
        with self._draft() as draft:
            X = features(draft, X, reset=True)
            n_rows, n_features = np.shape(X)
            y, weights = real_targets(self, y, n_rows), row_weights(sample_weight, n_rows)
            require_two_rows(n_rows, weights)
            targets, beliefs = y.reshape(n_rows, -1), draft._beliefs(self._prior())
            draft._keeps_posterior(targets.shape[1] * n_features)
            given = self._given(X, y, weights, params)
            with finite_features(draft, X):
                rest = beliefs, settings, self.fit_intercept, noise
                draft._select(LinearProblem(X, targets, weights, *rest), given)
        return self

    def _refit(
        self, problem: LinearProblem, alphas: Any, starts: Array | None, y_ndim: int
    ) -> None:
        strengths = [problem.strength(a) for a in np.broadcast_to(alphas, len(problem.terms))]
        self._fit_data(problem.data, problem.stated, strengths, self._settings(), starts, y_ndim)


class MAPLinearRegressionCV(PriorArgument, LinearUncertainty, PathSelection, LinearSelection):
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
    noise_scale, fit_intercept, positive, max_iter, tol, store_posterior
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

    def __init__(
        self,
        prior: Any = "gaussian",
        *,
        alphas: int | ArrayLike = 100,
        cv: Any = None,
        scoring: Any = None,
        rule: Literal["best", "1se"] = "best",
        noise_scale: float | None = None,
        fit_intercept: bool = True,
        positive: bool = False,
        max_iter: int | None = None,
        tol: float = TOL,
        store_posterior: bool | Literal["auto"] = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.prior = prior
        self.alphas = alphas
        self.cv = cv
        self.scoring = scoring
        self.rule = rule
        self.noise_scale = noise_scale
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.max_iter = max_iter
        self.tol = tol
        self.store_posterior = store_posterior
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _select(self, problem: LinearProblem, given: Given) -> None:
        self.alphas_ = -np.sort(-self._grid(problem, self.alphas, "alphas", zero=True))
        path = problem.path(self.alphas_)
        best = self._choose(problem, self.alphas_, path, given, "alphas")
        self._refit(problem, self.alphas_[best], path.raw[best], given.y.ndim)
        self._publish_path(path)
