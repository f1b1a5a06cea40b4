"""Show each model of a path to a user's scorer, with the rows as the user gave them."""

import re
from collections.abc import Callable, Collection
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
from sklearn import metrics

from mapreg._estimators.attributes import Attributes, column_attributes
from mapreg._inputs.alerts import warn
from mapreg._inputs.frames import is_frame, take_rows
from mapreg._objective.data import Data
from mapreg._terms.columns import Columns
from mapreg._typing import Array

# Metrics of probabilities, which are defined on a fold that lacks a class, and their signs.
OF_PROBABILITIES = {
    "neg_log_loss": ("log_loss", -1),
    "neg_brier_score": ("brier_score_loss", -1),
    "d2_log_loss_score": ("d2_log_loss_score", 1),
    "d2_brier_score": ("d2_brier_score", 1),
    "top_k_accuracy": ("top_k_accuracy_score", 1),
}


class Given(NamedTuple):
    """What splitters and scorers see of a call to `fit`."""

    X: Any
    y: Any
    split_params: dict[str, Any]
    score_params: dict[str, Any]


class PathScorer(NamedTuple):
    """`scoring` is the user's argument, and `plain` makes an estimator to hold each model."""

    scoring: Any
    scorer: Any
    plain: Callable[[], Any]
    given: Given
    columns: Columns
    # The metrics for which the second of two classes is positive even if the first is labelled 1.
    second_is_positive: Callable[[Collection[str]], bool]
    held: Callable[[Array, Data], Attributes]  # by a model, beside these coefficients
    # By score, a sparse root of the prior covariance of the random levels that the fold lacked.
    new_level_roots: Any = None

    def __call__(
        self, X: Any, raw: Array, intercept: bool, rows: Array, fitted: Data | None
    ) -> Array:
        given = self.given
        model = self.plain()
        model.n_features_in_ = X.shape[1]
        if self.new_level_roots is not None:
            model._doubts_ = self.new_level_roots
        first = int(intercept)
        y = take_rows(given.y, rows)
        if fitted and (is_frame(given.X) or self.columns.formula):
            X = take_rows(given.X, rows)
            vars(model).update(column_attributes(self.columns))
        params = {
            name: take_rows(value, rows) if np.shape(value)[:1] == (len(given.y),) else value
            for name, value in given.score_params.items()
        }
        classifies = hasattr(model, "classes_")
        if classifies and self._takes_places(model.classes_.tolist()):
            y = np.searchsorted(model.classes_, np.asarray(y))
            model.classes_ = np.arange(len(model.classes_))
        scores = []
        for each in raw if np.ndim(y) > 1 or classifies or raw.shape[1] > 1 else raw[:, 0]:
            model.coef_ = each[..., first:]
            model.intercept_ = each[..., 0] * first
            if fitted and fitted.log_likelihoods[0].size.general:
                vars(model).update(self.held(np.atleast_2d(each), fitted))
            scores.append(self._score(model, X, y, params))
        return np.array(scores, dtype=float)

    def _takes_places(self, classes: list[Any]) -> bool:
        """Whether to show the scorer each label as its place among the classes.

        scikit-learn's metrics take 1 for the positive class, whatever the labels are.
        """
        if isinstance(self.scoring, str) and self.scoring in OF_PROBABILITIES:
            return True
        parameters = _unset_parameters(self.scorer)
        if "pos_label" not in parameters or "labels=" in repr(self.scorer) or len(classes) != 2:
            return False
        return 1 not in classes or self.second_is_positive(parameters)

    def _score(self, model: Any, X: Any, y: Any, params: dict[str, Any]) -> Any:
        absent = np.setdiff1d(model.classes_, y) if hasattr(model, "classes_") else ()
        if isinstance(self.scoring, str) and self.scoring in OF_PROBABILITIES and len(absent):
            # A row of no weight for each absent class tells the metric which column is which.
            name, sign = OF_PROBABILITIES[self.scoring]
            shares = np.pad(model.predict_proba(X), [(0, len(absent)), (0, 0)], "edge")
            weights = np.pad(params.get("sample_weight", np.ones(len(y))), (0, len(absent)))
            shares = shares[:, 1] if shares.shape[1] == 2 else shares
            return sign * getattr(metrics, name)(
                np.append(y, absent), shares, sample_weight=weights
            )
        try:
            return self.scorer(model, X, y, **params)
        except ValueError:
            if not len(absent):
                raise
            return np.nan  # such as an area under a curve, which needs every class
        except TypeError as error:
            if "sample_weight" not in params or "sample_weight" not in str(error):
                raise
        warn(f"The scoring {self.scorer!r} takes no sample_weight, so its scores are not weighted.")
        del params["sample_weight"]
        return self.scorer(model, X, y, **params)


def _unset_parameters(scorer: Any) -> set[str]:
    """Those of a metric of scikit-learn's that its scorer leaves at their defaults.

    Only its `repr` tells in public what a scorer was made of. Other scorers have none.
    """
    made = re.fullmatch(r"make_scorer\((\w+)(.*)\)", repr(scorer), re.DOTALL)
    if not (made and callable(metric := getattr(metrics, made[1], None))):
        return set()
    return signature(metric).parameters.keys() - set(re.findall(r"(\w+)=(?!None)", made[2]))
