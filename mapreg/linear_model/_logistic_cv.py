"""Logistic regression with its penalty chosen by cross-validation."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config, metrics
from sklearn.utils.metadata_routing import (
    UNUSED,
    MetadataRequest,
    MetadataRouter,
    MethodMapping,
    process_routing,
)

from mapreg._estimators.advice import converged
from mapreg._estimators.attributes import Attributes
from mapreg._estimators.parameters import BOOLEAN
from mapreg._estimators.scorers import PathScorer
from mapreg._estimators.selection import Search, is_count
from mapreg._inputs.alerts import warn
from mapreg._inputs.parameters import number, store_parameters, whole_number
from mapreg._inputs.weights import weight_floors
from mapreg._objective.data import Data
from mapreg._priors.families import GaussianLaplace
from mapreg._priors.strength import Strength
from mapreg._tuning.paths import Problem
from mapreg._tuning.validation import Scorer
from mapreg._typing import Array
from mapreg.linear_model._base import is_default, share
from mapreg.linear_model._cv import DropInSelection, default_score
from mapreg.linear_model._logistic import Logistic, LogisticRegression

TABLES = "coefs_paths_", "n_iter_", "scores_"  # with an entry for each fold, C and l1_ratio


class LogisticRegressionCV(Logistic, DropInSelection):
    """`LogisticRegression` with `C` chosen by cross-validation, as scikit-learn's class has it.

    Parameters
    ----------
    Cs : int or array, default=10
        The values of `C` to try, or how many to space geometrically from 1e-4 to 1e4.
    l1_ratios : array, optional
        The L1 penalty's shares to try. By default the penalty is L2.
    cv : int, splitter, iterable of splits or None, default=None
        None is five stratified folds.
    penalty : {"l1", "l2", "elasticnet"}, optional
        The older spelling. "l1" and "l2" override `l1_ratios`.
    scoring : str, callable or None, optional
        The scorer of the folds and of `score`. By default it is accuracy.
    n_jobs : int, optional
        The number of folds to fit at once.
    verbose : int, default=0
        If positive, report the progress of the folds.
    refit : bool, default=True
        Whether to fit all the rows at the best mean score. If not, each fold's best is averaged.
    use_legacy_attributes : bool, optional
        False gives the shapes below. By default `C_` and `l1_ratio_` are arrays, `scores_` and
        `coefs_paths_` are dicts by class, and the axes are folds, Cs and any given `l1_ratios`.
    fit_intercept, dual, solver, tol, max_iter, class_weight, intercept_scaling, random_state
        As for `LogisticRegression`. "balanced" is worked out once, from all the rows.

    Attributes
    ----------
    C_, l1_ratio_ : float
        The selected values.
    Cs_, l1_ratios_ : ndarray
        The values tried.
    scores_, n_iter_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs)
        Each fit's score on its test rows, and its number of iterations.
    coefs_paths_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs, 1 or n_classes, n_coefficients)
        Each fit's coefficients, followed by any intercept.
    classes_, coef_, intercept_, converged_, n_features_in_, feature_names_in_
        As for `LogisticRegression`.
    """

    __metadata_request__score: ClassVar = {"sample_weight": UNUSED}  # the scorer requests it
    _options: ClassVar = Logistic._options | {
        "penalty": ("l1", "l2", "elasticnet", "deprecated"),
        "refit": BOOLEAN,
        "use_legacy_attributes": (*BOOLEAN, "warn"),
    }
    _cure_for_separation = "Give them a prior, with Cs that are all finite."

    def __init__(
        self,
        *,
        Cs: int | ArrayLike = 10,
        l1_ratios: ArrayLike | None = "warn",
        fit_intercept: bool = True,
        cv: Any = None,
        dual: bool = False,
        penalty: str = "deprecated",
        scoring: Any = "warn",
        solver: str = "lbfgs",
        tol: float = 1e-4,
        max_iter: int = 100,
        class_weight: dict[Any, float] | Literal["balanced"] | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        refit: bool = True,
        intercept_scaling: float = 1.0,
        random_state: Any = None,
        use_legacy_attributes: bool | str = "warn",
    ) -> None:
        store_parameters(self, locals())

    def score(  # type: ignore[override]
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        **score_params: Any,
    ) -> float:
        """Score the predictions by `scoring`.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.
        **score_params
            With metadata routing on, whatever the scorer requests.

        Returns
        -------
        float
            The greater the better.
        """
        scorer = self._scorer()
        if scorer is default_score and not score_params:
            return super().score(X, y, sample_weight)
        weighted = {} if sample_weight is None else {"sample_weight": sample_weight}
        if get_config()["enable_metadata_routing"]:
            weighted = process_routing(self, "score", **weighted, **score_params)["final"]["score"]
        elif score_params:
            raise ValueError(
                f"score takes {sorted(score_params)} only if metadata routing is on. Call "
                "sklearn.set_config(enable_metadata_routing=True)."
            )
        return float(scorer(self, X, y, **weighted))

    def get_metadata_routing(self) -> MetadataRouter:
        """Get the routing of metadata to this estimator, its splitter and its scorer.

        Returns
        -------
        MetadataRouter
            See scikit-learn's guide to metadata routing.
        """
        if (scorer := self._scorer()) is default_score:  # it gets weights without a request
            scorer = MetadataRequest(owner=type(self).__name__)
            scorer.score.add_request(param="sample_weight", alias=True)
        mapping = MethodMapping().add(caller="score", callee="score")
        return super().get_metadata_routing().add(final=scorer, method_mapping=mapping)

    def _scorer(self) -> Any:
        return (
            default_score if self.scoring is None or is_default(self.scoring) else super()._scorer()
        )

    def _second_is_positive(self, parameters: Collection[str]) -> bool:
        return "labels" in parameters  # scikit-learn passes pos_label only to such metrics

    def _path_scorer(self, search: Search) -> Scorer | None:
        """As in scikit-learn's, a macro average counts the classes that a fold lacks."""
        found = super()._path_scorer(search)
        if isinstance(self.scoring, str) and self.scoring.endswith("_macro"):
            assert isinstance(found, PathScorer)
            metric = getattr(metrics, self.scoring.replace("macro", "score"))
            classes = search.setup.outcome.classes
            scorer = metrics.make_scorer(metric, average="macro", labels=classes)
            return found._replace(scorer=scorer)
        return found

    def _plain(self, search: Search) -> Any:
        model = LogisticRegression()
        model.classes_ = search.setup.outcome.classes
        return model

    def _in_dtype_of(self, X: Any, attributes: Attributes) -> Attributes:
        return attributes  # scikit-learn's gives float64 for any X

    @property
    def _has_l1_ratios(self) -> bool:
        return not (self.l1_ratios is None or is_default(self.l1_ratios))

    def _l1_ratios(self) -> list[float]:
        fixed = {"l1": 1.0, "l2": 0.0}.get(self.penalty)
        if not self._has_l1_ratios and self.penalty != "elasticnet":
            return [fixed or 0.0]
        given = [share(each, "Each of l1_ratios") for each in _listed(self.l1_ratios, "l1_ratios")]
        return given if fixed is None else [fixed] * len(given)

    def _prior(self) -> Any:
        return GaussianLaplace(max(self._l1_ratios()))  # `_select` replaces it for each l1_ratio

    def _select(self, search: Search) -> Attributes:
        setup, problem, given, folds = search
        ratios = np.array(self._l1_ratios())
        Cs = self.Cs
        if self._has_l1_ratios and not np.array_equal(ratios, np.asarray(self.l1_ratios)):
            warn(f"penalty={self.penalty!r} overrides l1_ratios.")
        Cs = np.logspace(-4, 4, whole_number(Cs, "Cs")) if is_count(Cs) else _listed(Cs, "Cs")
        Cs = np.array([number(C, "Each of Cs", infinite=True) for C in Cs])
        weights = given.score_params.get("sample_weight")
        problems = [
            _InverseC(
                problem.data,
                setup.prior_blocks(GaussianLaplace(ratio)),
                problem.settings,
                by_alpha=True,
                score_weights=weights,
            )
            for ratio in ratios
        ]
        splits = folds.splits(given)
        scorer = self._path_scorer(search)
        order = Cs.argsort()
        found = [
            folds.score(each, 1 / Cs[order], None, splits, scorer, keep_paths=True)
            for each in problems
        ]
        reached = converged([status for each in found for status in each.statuses], setup)

        def table(by_ratio: list[Any]) -> Array:
            """Return the axes in the order fold, C as given, l1_ratio."""
            return np.moveaxis(np.array(by_ratio), 0, 2)[:, order.argsort()]

        raws = table([[path.raw for path in each.paths] for each in found])
        counts = table([[path.n_iter for path in each.paths] for each in found]).astype(np.int32)
        scores = table([each.scores for each in found])
        scored = np.flatnonzero(~np.isnan(scores).all(axis=(1, 2)))
        usable = np.nan_to_num(scores[scored], nan=-np.inf).reshape(len(scored), -1)
        best = usable.sum(axis=0).argmax() if self.refit else usable.argmax(axis=1)
        at_C, at_ratio = np.divmod(best, len(ratios))
        mean = raws[scored, at_C, at_ratio].mean(axis=0)
        if self.refit:
            attributes = self._refit(setup, problems[at_ratio], 1 / Cs[at_C], mean, 1)
        else:
            attributes = setup.attributes(mean, 0, 1) | {"converged_": reached}
        attributes |= {
            "Cs_": Cs,
            "C_": float(Cs[at_C].mean()),
            "l1_ratio_": float(ratios[at_ratio].mean()),
            "l1_ratios_": ratios if self._has_l1_ratios else np.array([None]),
            "coefs_paths_": np.roll(raws, -int(self.fit_intercept), axis=-1),
            "n_iter_": counts,
            "scores_": scores,
        }
        if self.use_legacy_attributes:
            return attributes | self._in_legacy_shapes(attributes)
        return attributes | {name: attributes[name].swapaxes(1, 2) for name in TABLES}

    def _in_legacy_shapes(self, attributes: Attributes) -> Attributes:
        paths, counts, scores = (
            attributes[name] if self._has_l1_ratios else attributes[name][:, :, 0]
            for name in TABLES
        )
        labels = attributes["classes_"][-len(attributes["coef_"]) :].tolist()
        l1_ratio: Any = attributes["l1_ratio_"] if self._has_l1_ratios or not self.refit else None
        return {
            "C_": np.tile(attributes["C_"], len(labels)),
            "l1_ratio_": np.tile(l1_ratio, len(labels)),
            "coefs_paths_": dict(zip(labels, np.moveaxis(paths, -2, 0), strict=True)),
            "scores_": {label: scores.copy() for label in labels},
            "n_iter_": counts[None],
        }


def _listed(values: Any, name: str) -> Any:
    if np.ndim(values) != 1 or not len(values):
        raise ValueError(f"{name} must be a list of numbers to try; got {values!r}.")
    return values


@dataclass(frozen=True)
class _InverseC(Problem):
    """A problem whose grid holds 1 / C, and whose every fold is fitted, as in scikit-learn."""

    score_weights: Any = None  # those that the scorer gets, which leave out `class_weight`
    # `coefs_paths_` must equal plain fits, but a path follower stops once the loss has settled.
    follows: ClassVar[bool] = False
    fold_needs: ClassVar[str] = "a fold's test rows need some weight and a score that is defined"

    def strength(self, value: float) -> Strength:
        """Return alpha = 1 / (C * the rows' total weight), which differs from fold to fold."""
        return Strength(alpha=float(value / self.data.weight))

    def can_score(self, test: Array) -> bool:
        return self.score_weights is None or bool(np.asarray(self.score_weights)[test].any())

    def fold(self, train: Array, test: Array, label: str = "a fold") -> Problem:
        """Return the training rows' problem. A class that they lack gets a trace of weight."""
        if fold := super().fold(train, test, label):
            return fold
        X, y, weights, design = self.rows
        labels = y[:, 0].astype(int)
        weights = np.bincount(train, minlength=len(y)) * (1.0 if weights is None else weights)
        if (floors := weight_floors(np.bincount(labels, weights), len(y))) is not None:
            weights = np.maximum(weights, floors[labels])
        likelihood = self.data.likelihood
        data = Data.of(likelihood, X, y, weights, design.intercept, smooth=self.stated.smooth)
        return replace(self, data=data, keeps_ridge=False, label=label)
