"""An estimator's parameters as plain values, and the same with what the data has settled."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mapreg._estimators.attributes import Attributes, column_attributes, columns_of
from mapreg._estimators.outcomes import Outcome
from mapreg._estimators.posterior_prior import matched, require_same_model
from mapreg._fit.model import Model
from mapreg._inputs.alerts import warn
from mapreg._inputs.blocks import CheckedBlocks
from mapreg._inputs.encoding import Coding
from mapreg._inputs.weight_type import Weighting
from mapreg._likelihoods import Family
from mapreg._objective.data import PrecisionSums
from mapreg._posterior.public import Posterior
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._priors.strength import Strength
from mapreg._solvers import Settings
from mapreg._terms.columns import Columns
from mapreg._typing import Array


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What an estimator asks for. The functions that fit see this, and not the estimator."""

    owner: str  # the name of the estimator, for messages
    outcome: Outcome
    prior: Any
    strengths: Callable[[int], list[Strength]]  # for so many targets
    intercept: bool
    positive: bool
    settings: Settings
    cure_for_separation: str
    coding: Coding | None = None  # None if X may hold only numbers
    has_no_strength: bool = False  # whether the priors without a scale are in effect flat
    store_posterior: bool | str = False


@dataclass(frozen=True)
class Setup:
    """A `Spec` with the training rows' columns, their classes and the meaning of their weights."""

    spec: Spec
    columns: Columns
    outcome: Outcome
    target_labels: list[Any] | None = None
    frame_library: str | None = None
    weighting: Weighting | None = None  # None if the weights are stated copies
    weight_type: str = "frequency"  # or "precision", or "unstated" for whole ones under "auto"

    @classmethod
    def recorded(cls, spec: Spec, estimator: object) -> Self:
        """The setup of a fitted estimator, from what `attributes` gave it."""
        state = vars(estimator)
        return cls(
            spec,
            columns_of(estimator),
            spec.outcome.recorded(state),
            state.get("_targets_"),
            state.get("_frame_library_"),
            Weighting(**state["_weighting_"]) if "_weighting_" in state else None,
            state.get("_weight_type_", "frequency"),
        )

    def attributes(self, raw: Array, n_iter: int, y_ndim: int) -> Attributes:
        """The attributes of every fit. `raw` has a row for each score, led by any intercept."""
        optional = {"_targets_": self.target_labels, "_frame_library_": self.frame_library}
        found: Attributes = {name: value for name, value in optional.items() if value is not None}
        found |= column_attributes(self.columns)
        if self.outcome.absorbs_intercept:
            found["_absorbs_intercept_"] = True
        if self.weighting is not None:
            found["_weighting_"] = self.weighting._asdict()
            found["_weight_type_"] = self.weight_type
        coef = np.ascontiguousarray(raw[:, int(self.spec.intercept) :])
        intercept = raw[:, 0].copy() if self.spec.intercept else None
        return found | self.outcome.attributes(coef, intercept, n_iter, y_ndim)

    @property
    def likelihood(self) -> Family:
        return self.outcome.likelihood.weighted_by(self.weight_type).over(
            self.columns, self._first_score_only
        )

    def _first_score_only(self) -> set[int]:
        """The offsets and random effects; in a posterior, the columns of one score alone."""
        columns, prior = self.columns, self.spec.prior
        if isinstance(prior, Posterior):
            layout = prior._states[0].origin.layout
            last = layout.mask[:, layout.intercept :].sum(axis=0) < 2
            names = columns.coef_names if prior._columns is None else prior._columns
            known = np.isin(columns.coef_names, names[: len(last)][last[: len(names)]])
        else:
            known = np.zeros(columns.width, dtype=bool)
            for block in PriorBlocks.of(prior, columns).items:
                known[block.columns] = block.known or block.grouping is not None
        return set(range(columns.count)) - set(columns.inputs[~known].tolist())

    def weighting_of(self, rows: Array | CheckedBlocks, weights: Any) -> Weighting | None:
        """What the weights of a y or of blocks show; None if they are stated to be copies."""
        if self.outcome.weight_type == "frequency":
            return None
        if weights is None and not self.outcome.likelihood.case_weights:
            n_rows = rows.n_rows if isinstance(rows, CheckedBlocks) else len(rows)
            return Weighting.unweighted(n_rows)
        if isinstance(rows, CheckedBlocks):
            return rows.reduce(Weighting.of, Weighting.plus)
        return Weighting.of(None, rows, weights)

    def weighted(self, weighting: Weighting | None) -> Self:
        """With the type of the weights decided from the `weighting` of all the rows."""
        weight_type = self.outcome.weight_type
        if weighting is not None and weight_type == "auto":
            weight_type = weighting.automatic_type(self.outcome.likelihood.case_weights)
        return replace(self, weighting=weighting, weight_type=weight_type)

    @property
    def precision_sums(self) -> PrecisionSums | None:
        """The sums over all the rows so far, under precision weights."""
        precise = self.likelihood.precision_weights
        return self.weighting.precision_sums if precise and self.weighting else None

    @property
    def weights_need_type(self) -> bool:
        """Whether an estimated dispersion, shape or scale rests on weights of unknown meaning."""
        return self.weight_type == "unstated" and bool(self.likelihood.estimated_parameter)

    def stated(self) -> PriorBlocks:
        """The prior on each column, which is flat where a posterior stands in for them all."""
        if isinstance(self.spec.prior, Posterior):
            return PriorBlocks.of_flat(self.columns, self.spec.positive)
        return self.prior_blocks(self.spec.prior)

    def prior_blocks(self, prior: Any) -> PriorBlocks:
        columns = self.columns
        prior_blocks = PriorBlocks.of(prior, columns, self.spec.positive)
        for block in prior_blocks.items:
            is_alone = block.learned and len(block.columns) == 1
            if is_alone and (j := columns.inputs[block.columns[0]]) not in columns.levels:
                warn(
                    f"The column {columns.name(j)!r} has an 'evidence' prior to itself, and is "
                    "read as numbers. For a random intercept on its codes, list it in "
                    "categorical_features."
                )
        if len(columns.levels) + len(prior_blocks.splines) == 0:
            return prior_blocks
        return prior_blocks.with_references(columns, self.spec.intercept, self.spec.has_no_strength)

    def model(self, n_targets: int) -> Model:
        spec = self.spec
        earlier = None
        if isinstance(spec.prior, Posterior):
            classes = self.outcome.classes
            require_same_model(spec.prior, spec.intercept, classes, n_targets)
            earlier = matched(spec.prior, self.columns, self.target_labels, self.stated())
        strengths = spec.strengths(n_targets)
        return Model(
            self.likelihood, spec.intercept, self.stated, strengths, spec.settings, earlier
        )
