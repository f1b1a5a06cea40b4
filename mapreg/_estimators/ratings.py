"""Ordered classes as an outcome, and their order."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from mapreg._estimators.attributes import Attributes, first_and_others
from mapreg._estimators.outcomes import Labels, distinct, places_among
from mapreg._inputs.alerts import warn
from mapreg._inputs.arrays import class_labels
from mapreg._inputs.blocks import CheckedBlocks
from mapreg._inputs.factors import factor_of
from mapreg._inputs.frames import is_frame, series_as_frame
from mapreg._inputs.weights import require_two_classes
from mapreg._likelihoods import Ordinal
from mapreg._streams.passes import FirstPass
from mapreg._terms.columns import listing
from mapreg._typing import Array


class Declared(NamedTuple):
    """Labels as a dtype or a list has them, and whether it says that this is their order."""

    labels: list[Any]
    ordered: bool

    @classmethod
    def by(cls, y: Any) -> Self | None:
        if hasattr(dtype := getattr(y, "dtype", None), "ordered"):  # pandas', also under Dask
            return cls(dtype.categories.tolist(), bool(dtype.ordered))  # type: ignore[union-attr]
        if is_frame(table := series_as_frame(y)) and (factor := factor_of(table, 0)).declares:
            return cls(factor.values, factor.ordered)
        return None


@dataclass(frozen=True, kw_only=True)
class Ratings(Labels):
    """A class that has no weight is left out, as if its rows were."""

    link: str
    declared: Declared | None = None
    order: list[Any] | None = None
    absorbs_intercept = True

    @property
    def likelihood(self) -> Ordinal:
        assert self.order is not None
        return Ordinal(self.order, self.link)

    def seeing(self, y: Any) -> Self:
        return self if self.order else replace(self, declared=Declared.by(y))

    def recorded(self, state: Attributes) -> Self:
        fitted = state["likelihood_"]
        return replace(self, classes=state["classes_"], order=fitted.order, link=fitted.link)

    def among(self, classes: Array) -> Self:
        """With these classes in order, unless it has some."""
        if self.order:
            return self
        require_two_classes(classes)
        order, ordered = classes.tolist(), False
        if self.declared and set(order) <= set(self.declared.labels):
            order, ordered = sorted(order, key=self.declared.labels.index), self.declared.ordered
        if isinstance(order[0], str | bytes) and not ordered and order == classes.tolist():
            warn(
                f"The classes are text without an order, so they were sorted: {listing(order)}. "
                "Give y an ordered dtype, as in pandas.Categorical(y, [...], ordered=True)."
            )
        return replace(self, classes=classes, order=order)

    def read(self, y: Any, n_rows: int, weights: Array | None) -> tuple[Self, Array, Array | None]:
        found, labels = class_labels(y, n_rows)
        seen = np.bincount(labels, weights) > 0
        outcome = self.among(found[seen])
        assert outcome.classes is not None
        places = np.zeros(len(found), dtype=labels.dtype)
        places[seen] = places_among(found[seen], outcome.classes)
        return outcome, places[labels], weights

    def first_pass(self, blocks: CheckedBlocks) -> tuple[Self, CheckedBlocks, FirstPass]:
        found, mass, spread, centre = FirstPass.of(blocks, distinct)
        outcome = self.among(found[mass > 0])
        assert outcome.classes is not None
        tally = outcome.likelihood.tally(
            places_among(found[mass > 0], outcome.classes), mass[mass > 0]
        )
        return outcome, blocks.labelled(outcome.classes, None), FirstPass(*tally, spread, centre)

    def attributes(
        self, coef: Array, intercept: Array | None, n_iter: int, y_ndim: int
    ) -> Attributes:
        assert self.classes is not None
        assert intercept is not None
        return first_and_others(coef, intercept) | {
            "classes_": self.classes,
            "order_": self.classes[np.argsort(np.argsort(self.likelihood.order))],
            "thresholds_": intercept[1:],
            "likelihood_": self.likelihood,
            "n_iter_": n_iter,
        }
