"""What the CV classes share: fit a path of strengths, and keep the one that scores best."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from mapreg._estimators.advice import converged
from mapreg._estimators.attributes import Attributes, publish
from mapreg._estimators.base import MAPEstimator
from mapreg._estimators.parameters import common_settings, penalty_of
from mapreg._estimators.prediction import targets_of
from mapreg._estimators.selection import CrossValidated, Search, is_count, require_tuned, values_of
from mapreg._inputs.alerts import warn
from mapreg._inputs.parameters import option, whole_number
from mapreg._solvers.driver import Status
from mapreg._tuning.paths import Path
from mapreg._tuning.validation import Validation
from mapreg._typing import Array


class PathEstimator(CrossValidated, MAPEstimator):
    """A cross-validated model that publishes its path and its scores."""

    rule: str
    _default_scoring: str | None = None  # scikit-learn's name for what `scoring=None` gives
    _score_per_deviance = 1.0

    penalty = property(penalty_of)

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        **params: Any,
    ) -> Self:
        """Score each strength on held-out rows, and fit all the rows at the best.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            The columns, in any units.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            The targets, or a classifier's labels. By default, the formula's left side.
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
        settings = common_settings(self, self._outcome().weight_type, ("auto", True, False))
        y = targets_of(self, X, y)
        publish(self, self._cross_validate(self._spec(settings), X, y, sample_weight, params))
        return self

    def _select(self, search: Search) -> Attributes:
        setup, problem, given, _ = search
        name = "alphas" if self._by_alpha else "prior_scales"
        grid = np.sort(self._grid(search, name))
        grid = grid[::-1].copy() if self._by_alpha else grid
        path, scores = self._validate(search, grid)
        _warn_of_edge(scores.best(), grid, name)
        best = scores.best(self.rule == "1se")
        found = self._refit(setup, problem, grid[best], path.raw[best], given.y.ndim)
        shape = found["coef_"].shape
        first = int(setup.spec.intercept)
        raw = path.raw if len(shape) > 1 else path.raw[:, :1]
        intercepts = raw[:, :, 0] * first
        moments = problem.data.column_moments()
        return found | {
            f"{name}_": grid,
            "cv_scores_": scores.scores,
            "cv_std_errors_": scores.errors,
            "cv_method_": scores.method,
            "best_index_": best,
            "best_score_": float(scores.means[best]),
            "coef_path_": raw[:, :, first:].reshape(len(grid), *shape).copy(),
            "intercept_path_": intercepts if len(shape) > 1 else intercepts[:, 0],
            "_deviations_": moments and np.sqrt(moments[1]),
        }

    def _grid(self, search: Search, name: str) -> Array:
        """The automatic grid of the length that the parameter `name` gives, or its own values."""
        option(self.rule, "rule", ("best", "1se"))
        require_tuned(search.problem.stated, name, f", or use {type(self._plain(search)).__name__}")
        if is_count(given := getattr(self, name)):
            return search.problem.grid(whole_number(given, name))
        return values_of(given, name, zero=self._by_alpha)

    def _validate(self, search: Search, grid: Array) -> tuple[Path, Validation]:
        setup, problem, given, folds = search
        cautious = self.rule == "1se"
        # A scorer's checks of its input cost as much as a fit, so the default one is not called.
        is_default = self.scoring == self._default_scoring and setup.outcome.class_weight is None
        scorer = None if is_default else self._path_scorer(search)
        found = folds.validate(problem, grid, given, scorer, cautious)
        path = found.whole
        assert path is not None
        if scorer is None:
            unit = self._score_per_deviance
            found = found._replace(scores=found.scores * unit, errors=found.errors * unit)
        if cautious and found.method == "splitter" and len(found.scores) == 1:
            raise ValueError("rule='1se' needs a standard error, so cv needs two folds or more.")
        statuses = {*path.statuses, *found.statuses}
        if setup.likelihood.free_parameter:  # such a fit loses, or else its refit warns
            statuses.discard(Status.COLLAPSED)
        converged(list(statuses), setup)
        return path, found


def _warn_of_edge(best: int, grid: Array, name: str) -> None:
    if len(grid) > 1 and best in (0, len(grid) - 1):
        end = "weakest" if best else "strongest"
        hint = "the data may need no prior" if best else "the columns may say nothing of y"
        warn(
            f"The best score is at the edge of the grid, under its {end} prior "
            f"({name[:-1]}={grid[best]:.3g}). Give {name} that go further; or {hint}.",
        )
