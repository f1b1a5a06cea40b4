"""Logistic regression whose prior scale is chosen by cross-validation."""

from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from mapreg._estimators.base import PriorArgument
from mapreg._estimators.logistic import MAPLogisticRegression
from mapreg._estimators.selection import PathSelection
from mapreg._estimators.uncertainty import LogisticUncertainty
from mapreg._inference.logistic import fit_logistic
from mapreg._inference.logistic_problem import LogisticProblem
from mapreg._inputs.arrays import class_labels, features, finite_features
from mapreg._inputs.weights import class_weighted, require_every_class, row_weights
from mapreg._solvers.driver import TOL


class MAPLogisticRegressionCV(PriorArgument, LogisticUncertainty, PathSelection):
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
    class_weight, fit_intercept, positive, max_iter, tol, store_posterior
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

    def __init__(
        self,
        prior: Any = "gaussian",
        *,
        prior_scales: int | ArrayLike = 30,
        cv: Any = None,
        scoring: Any = None,
        rule: Literal["best", "1se"] = "best",
        class_weight: dict[Any, float] | Literal["balanced"] | None = None,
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
        self.prior_scales = prior_scales
        self.cv = cv
        self.scoring = scoring
        self.rule = rule
        self.class_weight = class_weight
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.max_iter = max_iter
        self.tol = tol
        self.store_posterior = store_posterior
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _plain(self) -> Any:
        model = MAPLogisticRegression(self.prior)
        model.classes_ = self.classes_
        return model

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, **params: Any
    ) -> Self:
        """Score each scale on held-out rows, and fit all the rows at the best.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            The columns, in any units.
        y : array of shape (n_samples,)
            The labels, of two classes or more.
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
        with self._draft() as draft:
            X = features(draft, X, reset=True)
            n_rows, n_features = np.shape(X)
            classes, labels = class_labels(self, y, n_rows)
            own = row_weights(sample_weight, n_rows)
            weights = class_weighted(self.class_weight, classes, labels, own)
            require_every_class(classes, np.bincount(labels, weights))
            draft.classes_, beliefs = classes, draft._beliefs(self.prior)
            draft._keeps_posterior(n_features * (len(classes) if len(classes) > 2 else 1))
            given = self._given(X, classes[labels], own, params)
            with finite_features(draft, X):
                rest = beliefs, settings, self.fit_intercept, len(classes)
                problem = LogisticProblem(X, labels, weights, *rest)
                grid = np.sort(self._grid(problem, self.prior_scales, "prior_scales", zero=False))
                draft.prior_scales_, path = grid, problem.path(grid)
                best = draft._choose(problem, grid, path, given, "prior_scales")
                scale, start = float(grid[best]), path.raw[best]
                mode = fit_logistic(problem.term, problem.beliefs, scale, settings, start)
                draft._publish_coefficients(mode)
                draft._publish(mode, problem.beliefs)
                draft._publish_path(path)
        return self
