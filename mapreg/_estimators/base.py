"""The base of every regression estimator: check the input, run the pipeline, publish the fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from mapreg._estimators.advice import warn_of_dispersion, warn_of_shortfalls, warn_of_smothering
from mapreg._estimators.parameters import ascent_settings
from mapreg._estimators.posterior_prior import matched
from mapreg._fit.dominant_row import dominant_row
from mapreg._fit.model import Model, fit
from mapreg._fit.result import Fit
from mapreg._inputs.alerts import changed, warn
from mapreg._inputs.arrays import finite_features, require_in_memory, require_targets
from mapreg._inputs.blocks import (
    MAX_FILE_COEFFICIENTS,
    CheckedBlocks,
    Reader,
    by_blocks,
    require_few,
)
from mapreg._inputs.encoding import (
    columns_of,
    known_features,
    new_features,
    training_features,
)
from mapreg._inputs.frames import column_labels, is_dask
from mapreg._inputs.new_levels import vet_new_levels
from mapreg._inputs.weight_type import Weighting
from mapreg._inputs.weights import row_weights
from mapreg._likelihoods import Likelihood, NegativeBinomial
from mapreg._matrix import scores
from mapreg._objective.blocks import Blocks
from mapreg._objective.data import Census, Data
from mapreg._posterior.public import Posterior
from mapreg._priors.beliefs import Beliefs
from mapreg._priors.strength import Strength
from mapreg._saving.saved import Saved
from mapreg._solvers import Settings, Status
from mapreg._streams.passes import Survey
from mapreg._streams.past import Past
from mapreg._terms.columns import Columns
from mapreg._terms.term import Unseen
from mapreg._threads import blas_held
from mapreg._typing import Array

# The attributes that only some fits set, and which must not outlive theirs.
OPTIONAL = (
    "feature_names_in_",
    "posterior_",
    "log_evidence_",
    "rank_",
    "cv_results_",
    "_stream_",
    "_targets_",
    "_levels_",
    "_unseen_",
    "_frame_library_",
    "_weighting_",
    "_weight_type_",
)


class LinearModel(Saved, BaseEstimator):
    """A model whose scores are `X @ coef_.T + intercept_`.

    A subclass says what y is, and what the likelihood, the prior and its strength are.
    """

    coef_: Any
    intercept_: Any
    n_features_in_: int
    n_iter_: Any
    _targets_: list[Any]  # the labels of y's columns, if it had any
    _levels_: dict[int, list[Any]]  # of each category column, if there are any
    _unseen_: dict[int, Array]  # for each target, a new level's mean and variance
    _frame_library_: str  # of the frame that the levels came in
    _weighting_: dict[str, Any]  # of all the rows so far, unless their weights are stated copies
    _weight_type_: str  # the one that they were fitted under
    handle_unknown: str
    fit_intercept: bool
    positive: bool
    warm_start: bool
    _multi_output = False
    _cure_for_separation = "Give them a prior, such as prior='gaussian' with prior_scale=2.5."

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _likelihood(self) -> Likelihood:
        raise NotImplementedError

    def _prior(self) -> Any:
        raise NotImplementedError

    def _strengths(self, n_targets: int) -> list[Strength]:
        raise NotImplementedError

    def _targets(
        self, y: Any, n_rows: int, weights: Array | None, reset: bool
    ) -> tuple[Array, Array | None]:
        """The targets as the likelihood takes them, and the weights of the fit."""
        raise NotImplementedError

    def _blocks(
        self, X: Any, rows: Any, y: Any, weights: Any, streaming: bool
    ) -> tuple[CheckedBlocks, Survey | None]:
        """X, y and the weights as blocks, and their survey if checking them took one.

        `rows` is X as numbers or, if X is lazy, one row that stands for it.
        """
        raise NotImplementedError

    def _checked_blocks(
        self, X: Any, rows: Any, y: Any, weights: Any, likelihood: Likelihood | None = None
    ) -> CheckedBlocks:
        require_targets(self, y)
        require_few(self._columns.width)
        self._stated_beliefs()  # a bad prior is refused before a long pass, not after
        reader = Reader(self._columns, likelihood, self._multi_output)
        return CheckedBlocks(
            reader, X if is_dask(X) else rows, y, weights, vars(self).get("verbose")
        )

    def _publish_coefficients(self, raw: Array, n_iter: int, y_ndim: int) -> None:
        raise NotImplementedError

    def _publish(self, fits: list[Fit], stated: Beliefs) -> None:
        """Set the attributes beyond the coefficients."""

    def _start_stream(self, past: Past, fits: list[Fit], model: Model, y_ndim: int) -> None:
        """Keep what a later update needs, if this model offers any."""

    def _keeps_posterior(self, n_targets: int, data: Data | None = None) -> bool:
        """Whether a fit of this size stores its posterior. It refuses one that cannot."""
        return False

    def _settings(self) -> Settings:
        return ascent_settings(self)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Find the coefficients that maximise the log-posterior.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            The columns, in any units. A `numpy.memmap` is read in blocks.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            The targets, or a classifier's labels. A linear regression takes several targets, and
            fits each on its own.
        sample_weight : array of shape (n_samples,), optional
            Each row's copies or, as a regression's `weight_type` decides, its precision.

        Returns
        -------
        self
            The fitted model. If the fit fails, the model is left as it was.
        """
        settings, categories = self._settings(), vars(self).get("categorical_features", "auto")
        with self._draft(y) as draft:
            if not (
                by_blocks(X, settings.solver, categories)
                and draft._fit_blocks(X, y, sample_weight, settings)
            ):
                draft._fit_rows(X, y, sample_weight, settings)
        return self

    @contextmanager
    def _draft(self, y: Any) -> Iterator[Self]:
        """A copy to fit, which takes this model's place in one step if nothing goes wrong."""
        draft = object.__new__(type(self))
        draft.__dict__ = dict(vars(self))  # in one step, since a reader may add to it
        for name in OPTIONAL:
            draft.__dict__.pop(name, None)
        if labels := column_labels(y):
            draft._targets_ = labels
        with np.errstate(invalid="ignore", over="ignore"):  # the products are checked instead
            yield draft
        self.__dict__ = draft.__dict__

    def _rows(self, X: Any, y: Any, sample_weight: Any, reset: bool) -> tuple[Any, Array, Any]:
        """X, y and the weights, checked."""
        require_in_memory(X)
        X = (
            training_features(self, X, reset, sample_weight)
            if reset
            else known_features(self, X, sample_weight)
        )
        y, weights = self._targets(y, X.shape[0], row_weights(sample_weight, X.shape[0]), reset)
        if reset:
            self._read_weights(self._weighting_of(y, weights))
        return X, y, weights

    @property
    def _weight_type(self) -> str:
        """That of the fit: "frequency", "precision", or "unstated" for whole ones under "auto"."""
        return str(vars(self).get("_weight_type_", "frequency"))

    def _weighting_of(self, rows: Array | CheckedBlocks, weights: Any) -> Weighting | None:
        """That of a y or of blocks; None where the weights are copies whatever they hold."""
        if vars(self).get("weight_type", "frequency") == "frequency":
            return None
        if weights is None and not isinstance(self._likelihood(), NegativeBinomial):
            return Weighting.unweighted(
                rows.n_rows if isinstance(rows, CheckedBlocks) else len(rows)
            )
        if isinstance(rows, CheckedBlocks):
            return rows.reduce(Weighting.of, Weighting.plus)
        return Weighting.of(None, rows, weights)

    def _read_weights(
        self, weighting: Weighting | None, before: Any = None, forgetting: float = 1.0
    ) -> Weighting | None:
        """Decide the type of the weights, from these and those of a stream `before` them.

        Return the earlier ones if they were fitted as copies, and now turn out to be precisions.
        """
        earlier, streaming = None, before is not None and "_stream_" in vars(before)
        if streaming and weighting is not None:
            if "_weighting_" not in vars(before):
                raise ValueError(changed("weight_type"))
            earlier = Weighting(**before._weighting_).times(forgetting)
            weighting = weighting.plus(earlier)
        if weighting is not None:
            stated, counts = (
                vars(self)["weight_type"],
                isinstance(self._likelihood(), NegativeBinomial),
            )
            self._weighting_ = weighting._asdict()
            self._weight_type_ = weighting.automatic_type(counts) if stated == "auto" else stated
        was_precision = streaming and before._weight_type == "precision"
        if was_precision and self._weight_type != "precision":
            raise ValueError(changed("weight_type"))
        converted = self._likelihood()._precision_weights and not was_precision
        return earlier if converted and earlier and earlier.repeated else None

    @property
    def _census(self) -> Census | None:
        """That of all the rows so far, under precision weights."""
        precise = self._likelihood()._precision_weights
        return Weighting(**self._weighting_).census if precise else None

    def _model(self, n_targets: int, settings: Settings) -> Model:
        """The parameters, in the pipeline's terms."""
        prior, earlier = self._prior(), None
        if isinstance(prior, Posterior):
            earlier = matched(prior, self, n_targets, self._stated_beliefs())
        likelihood, strengths = self._likelihood(), self._strengths(n_targets)
        return Model(
            likelihood, self.fit_intercept, self._stated_beliefs, strengths, settings, earlier
        )

    def _fit_rows(self, X: Any, y: Any, sample_weight: Any, settings: Settings) -> None:
        X, y, weights = self._rows(X, y, sample_weight, reset=True)
        model = self._model(y.size // len(y), settings)
        likelihood, stated = model.likelihood, model.stated
        self._keeps_posterior(len(model.strengths))
        with (
            blas_held(X.shape[0] * X.shape[1] * likelihood._n_scores),
            finite_features(self._columns, X),
        ):
            data = Data.of(
                likelihood,
                X,
                y,
                weights,
                self.fit_intercept,
                smooth=stated.smooth,
                flat=stated.flat or model.strengths[0].alpha == 0,
                form="rows" if settings.solver == "sgd" else None,
            )
            past = Past(spread=data.column_spread if stated.autoscaled else None)
            self._fit_data(model, data, past, y.ndim)

    def _fit_blocks(self, X: Any, y: Any, sample_weight: Any, settings: Settings) -> bool:
        """Fit from summaries of X's blocks, unless X is a file with too many classes for that."""
        rows = training_features(self, X, reset=True)
        blocks, survey = self._blocks(X, rows, y, sample_weight, streaming=False)
        n_scores, n_features = self._likelihood()._n_scores, self._columns.width
        if not blocks.lazy and n_scores * n_features > MAX_FILE_COEFFICIENTS:
            return False
        require_few(n_features, n_scores)
        self._read_weights(self._weighting_of(blocks, sample_weight))
        model = self._model(blocks.n_targets, settings)
        data, past = Past().joined(model.likelihood, blocks, model.intercept, self._census, survey)
        self._fit_data(model, data, past, blocks.y_ndim, blocks)
        return True

    def _fit_data(
        self, model: Model, data: Data, past: Past, y_ndim: int, blocks: Blocks | None = None
    ) -> None:
        """`past` is what a stream would need beside the fit. `blocks` are rows not in memory."""
        fits = fit(model, data, self._warm_start(model))
        self._publish_fits(fits, model, y_ndim)
        warn_of_dispersion(fits[0].inflated, dominant_row(fits[0], blocks))
        if "prior_scale" in vars(self):
            warn_of_smothering(fits, model.stated)
        self._start_stream(past, fits, model, y_ndim)

    def _publish_fits(self, fits: list[Fit], model: Model, y_ndim: int) -> None:
        n_iter = max(len(each.mode.result.history) for each in fits)
        self._publish_coefficients(np.concatenate([each.mode.raw for each in fits]), n_iter, y_ndim)
        self.converged_ = self._converged([each.status for each in fits])
        self._publish(fits, model.stated)

    def _converged(self, statuses: list[Status]) -> bool:
        """Whether every ascent reached its optimum. It warns of each way in which one did not."""
        if all(status is Status.CONVERGED for status in statuses):
            return True
        first_order = vars(self).get("solver") in ("gradient", "sgd")
        warn_of_shortfalls(statuses, first_order, is_classifier(self), self._cure_for_separation)
        return False

    def _stated_beliefs(self) -> Beliefs:
        """The prior on each column, which is flat where a posterior stands in for them all."""
        prior = self._prior()
        if isinstance(prior, Posterior):
            return Beliefs.of("flat", self._columns, self.positive)
        return self._beliefs(prior)

    def _beliefs(self, prior: Any) -> Beliefs:
        columns = self._columns
        beliefs = Beliefs.of(prior, columns, self.positive)
        for belief in beliefs.items:
            if (
                belief.learned
                and len(belief.columns) == 1
                and (j := columns.inputs[belief.columns[0]]) not in columns.levels
            ):
                warn(
                    f"The column {columns.name(j)!r} has an 'evidence' prior to itself, and is "
                    "read as numbers. For a random intercept on its codes, list it in "
                    "categorical_features."
                )
        if not columns.levels:
            return beliefs
        alpha, scale = vars(self).get("alpha", 1), vars(self).get("prior_scale")
        flat = np.array_equal(alpha, 0) or scale == np.inf
        return beliefs.with_references(columns, self.fit_intercept, bool(flat))

    @property
    def _columns(self) -> Columns:
        return columns_of(self)

    def _new_levels(self, unseen: list[Unseen], n_scores: int, n_rows: int) -> Array:
        """The mean and the variance that they add, each by row of `coef_` and by row of X."""
        covered = vars(self).get("_unseen_", {})
        vet_new_levels(unseen, self._columns, self.handle_unknown, self._prior(), covered)
        extra = np.zeros((2, n_scores, n_rows))
        for new in unseen:
            extra[:, :, new.rows] += self._new_level(new.column)[:, :, None]
        return extra

    def _new_level(self, column: int) -> Array:
        """The mean and variance of its coefficients: its prior's, or else the known levels'."""
        if column in vars(self).get("_unseen_", {}):
            return np.asarray(self._unseen_[column].T)
        known = np.atleast_2d(self._dense_coef())[:, self._columns.coefficients([column])]
        return np.array([known.mean(axis=1), known.var(axis=1)])

    def _dense_coef(self) -> Array:
        return np.asarray(self.coef_.toarray() if sparse.issparse(self.coef_) else self.coef_)

    def _warm_start(self, model: Model) -> Array | None:
        """The last fit's raw coefficients, if they are wanted and have this shape."""
        if not (vars(self).get("warm_start") and hasattr(self, "coef_")):
            return None
        coef = np.atleast_2d(self._dense_coef())
        n_scores = len(model.strengths) * model.likelihood._n_scores
        if coef.shape != (n_scores, self._columns.width):
            return None
        intercept = np.broadcast_to(self.intercept_, n_scores)
        return np.column_stack([intercept, coef]) if self.fit_intercept else coef

    def _factors_of_scores(self, X: Any) -> tuple[Any, Array]:
        """X and `coef_`, or the parts of them that bear on the product."""
        return X, self._dense_coef()

    def _scores(self, X: Any) -> Array:
        """A score for each row, with a column for each row of a two-dimensional `coef_`."""
        check_is_fitted(self, "intercept_")
        X, unseen = new_features(self, X)
        with finite_features(self._columns, X):
            X, coef = self._factors_of_scores(X)
            score = scores(X, np.atleast_2d(coef)).T + self.intercept_
        if unseen:
            score = score + self._new_levels(unseen, *score.T.shape)[0].T
        return np.asarray(score if coef.ndim == 2 else score[:, 0])


class PriorArgument(LinearModel):
    """For an estimator whose prior is its argument `prior`."""

    prior: Any

    def set_params(self, **params: Any) -> Self:
        """Set parameters, such as `prior__scale` where the prior is an object."""
        nested = [name for name in params if name.startswith("prior__")]
        if nested and not hasattr(params.get("prior", self.prior), "set_params"):
            raise ValueError(
                f"{nested[0]} needs a prior object, such as prior=Gaussian(). For a string or a "
                "dict, search prior_scale, or list whole priors under prior."
            )
        super().set_params(**params)
        return self

    @property
    def penalty(self) -> str | None:
        """The penalty as scikit-learn names it; "l1" tells `SelectFromModel` of exact zeros."""
        priors = self.prior.values() if isinstance(self.prior, dict) else [self.prior]
        names = [each if isinstance(each, str) else type(each).__name__.lower() for each in priors]
        if "laplace" in names or any(getattr(each, "kink", 0) for each in priors):
            return "l1"
        return None if names == ["flat"] else "l2"

    def _prior(self) -> Any:
        return self.prior
