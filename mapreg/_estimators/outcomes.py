"""What y holds: how it is read, its likelihood, and the shapes that it gives the coefficients."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from mapreg._estimators.attributes import Attributes, first_and_others
from mapreg._inputs.arrays import class_labels, numeric_targets
from mapreg._inputs.blocks import CheckedBlocks, Reader
from mapreg._inputs.frames import column_labels
from mapreg._inputs.weights import (
    class_factors,
    class_weighted,
    require_two_classes,
    row_weights,
    weight_floors,
)
from mapreg._likelihoods import Binomial, Categorical, Family
from mapreg._streams.passes import FirstPass
from mapreg._terms.columns import Columns, listing
from mapreg._typing import Array


@dataclass(frozen=True, kw_only=True)
class Outcome(ABC):
    """A kind of y. Reading rows returns a copy that knows their classes, if they have any."""

    classes: Array | None = None
    class_weight: Any = None
    weight_type: str = "frequency"  # as the user stated it
    multi_output: bool = False
    reads_blocks: ClassVar[bool] = True  # or else y must be in memory, whole
    absorbs_intercept: ClassVar[bool] = (
        False  # into thresholds or a baseline, so none can be dropped
    )

    def labels_of(self, y: Any) -> list[Any] | None:
        """Those of its columns, if they are several targets."""
        return column_labels(y)

    def seeing(self, y: Any) -> Self:
        """With what y's dtype declares."""
        return self

    def recorded(self, state: Attributes) -> Self:
        """As it was for the estimator that has these attributes."""
        return replace(self, classes=state.get("classes_"))

    @property
    @abstractmethod
    def likelihood(self) -> Family:
        """The likelihood of one target, with its weights as copies."""

    @abstractmethod
    def read(self, y: Any, n_rows: int, weights: Array | None) -> tuple[Self, Array, Array | None]:
        """The targets as the likelihood takes them, and the weights of the fit."""

    def reader(self, columns: Columns) -> Reader:
        """What checks one block of rows."""
        return Reader(columns, self.likelihood, self.multi_output)

    def first_pass(self, blocks: CheckedBlocks) -> tuple[Self, CheckedBlocks, FirstPass | None]:
        """The blocks as the likelihood takes them, and their `FirstPass` if that took a pass."""
        return self, blocks, None

    def for_scorers(
        self, y: Any, targets: Array, sample_weight: Any, weights: Array | None
    ) -> tuple[Any, Array | None]:
        """The y and weights that splitters and scorers see, from the user's and the fit's."""
        seen = targets if self.classes is None else self.classes[targets]
        is_pandas = hasattr(y, "iloc") and np.ndim(y) == seen.ndim
        return y if is_pandas else seen, row_weights(sample_weight, len(targets))

    @abstractmethod
    def attributes(
        self, coef: Array, intercept: Array | None, n_iter: int, y_ndim: int
    ) -> Attributes:
        """`coef_`, `intercept_` and `n_iter_` in scikit-learn's shapes, and any `classes_`.

        `coef` and `intercept` have a row for each score.
        """


@dataclass(frozen=True)
class Amounts(Outcome):
    """One numeric target or, if `multi_output`, several."""

    family: Family
    keeps_target_axis: bool = False  # whether a y of one column gives a `coef_` of one row

    @property
    def likelihood(self) -> Family:
        return self.family

    def read(self, y: Any, n_rows: int, weights: Array | None) -> tuple[Self, Array, Array | None]:
        return self, numeric_targets(y, n_rows, self.family, self.multi_output), weights

    def attributes(
        self, coef: Array, intercept: Array | None, n_iter: int, y_ndim: int
    ) -> Attributes:
        if self.family.n_scores > 1:
            return first_and_others(coef, intercept) | {"n_iter_": n_iter}
        if len(coef) == 1 and not (y_ndim == 2 and self.keeps_target_axis):
            coef = coef[0]
        if (
            intercept is not None
            and len(intercept) == 1
            and not (y_ndim == 2 and self.multi_output)
        ):
            intercept = intercept[0]
        return {
            "coef_": coef,
            "intercept_": 0.0 if intercept is None else intercept,
            "n_iter_": n_iter,
        }


@dataclass(frozen=True)
class Times(Amounts):
    """Times to an event, of which some are censored."""

    needs_events: bool = True  # unless earlier rows had some

    @property
    def absorbs_intercept(self) -> bool:  # type: ignore[override]
        return not self.family.predictors[0].intercept

    def labels_of(self, y: Any) -> None:
        return None

    def recorded(self, state: Attributes) -> Self:
        return replace(self, needs_events=False)

    def read(self, y: Any, n_rows: int, weights: Array | None) -> tuple[Self, Array, Array | None]:
        _, y, _ = super().read(y, n_rows, weights)
        self._require_events(y, weights)
        return self, y, weights

    def first_pass(self, blocks: CheckedBlocks) -> tuple[Self, CheckedBlocks, FirstPass | None]:
        if not self.family.sum_over_rows:  # such rows are refused, or read whole
            return self, blocks, None
        found = FirstPass.of(blocks, self.family.tally)
        self._require_events(found.values, found.mass)
        return self, blocks, found

    def _require_events(self, y: Array, weights: Array | None) -> None:
        if self.needs_events and not y["event"].any(where=weights is None or weights > 0):
            raise ValueError(
                "y has no events: every time is censored, or has no weight. Its boolean field must "
                "be True where the event was seen."
            )


class Labels(Outcome):
    """The classes of a logistic regression, which sees each label as its place among them.

    Unless a stream has declared them, or a fit has found them, they are those that y holds.
    """

    @property
    def likelihood(self) -> Family:
        assert self.classes is not None
        return Binomial() if len(self.classes) == 2 else Categorical(len(self.classes))

    def read(self, y: Any, n_rows: int, weights: Array | None) -> tuple[Self, Array, Array | None]:
        classes, labels = class_labels(y, n_rows)
        if self.classes is not None:
            labels = places_among(classes, self.classes)[labels]
            classes = self.classes
        weights = class_weighted(self.class_weight, classes, labels, weights)
        require_two_classes(classes)
        if weights is not None:
            floors = weight_floors(np.bincount(labels, weights), n_rows)
            weights = weights if floors is None else np.maximum(weights, floors[labels])
        return replace(self, classes=classes), labels, weights

    def reader(self, columns: Columns) -> Reader:
        return Reader(columns, None, multi_output=False)

    def first_pass(self, blocks: CheckedBlocks) -> tuple[Self, CheckedBlocks, FirstPass]:
        found, mass, spread, centre = FirstPass.of(blocks, distinct)
        classes = found if self.classes is None else self.classes
        require_two_classes(classes)
        mass = np.bincount(places_among(found, classes), mass, len(classes))
        factors = None
        if self.class_weight is not None:
            factors = class_factors(self.class_weight, classes, mass)
            mass = mass * factors
        floors = weight_floors(mass, blocks.n_rows) if self.classes is None else None
        blocks = blocks.labelled(classes, factors, floors)
        outcome = replace(self, classes=classes)
        if factors is None and floors is None:
            return outcome, blocks, FirstPass(np.arange(len(mass)), mass, spread, centre)
        return outcome, blocks, FirstPass.of(blocks, outcome.likelihood.tally)

    def attributes(
        self, coef: Array, intercept: Array | None, n_iter: int, y_ndim: int
    ) -> Attributes:
        return {
            "classes_": self.classes,
            "coef_": coef,
            "intercept_": np.zeros(len(coef)) if intercept is None else intercept,
            "n_iter_": np.array([n_iter], dtype=np.int32),
        }


def places_among(labels: Array, classes: Array) -> Array:
    places = {label: place for place, label in enumerate(classes.tolist())}
    if unknown := [label for label in labels.tolist() if label not in places]:
        raise ValueError(
            f"y holds {listing(unknown)}, but the classes are {listing(classes)}. A "
            "stream needs every label as classes in the first call to partial_fit."
        )
    return np.array([places[label] for label in labels.tolist()])


def distinct(y: Array, weights: Array | None) -> tuple[Array, Array]:
    labels, places = np.unique(y, return_inverse=True)
    return labels, np.bincount(places, weights)
