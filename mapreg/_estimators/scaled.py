"""The estimators whose strength is a `prior_scale` in the score's units."""

from typing import Any, cast

import numpy as np

from mapreg._estimators.parameters import penalty_of
from mapreg._estimators.streaming import StreamingEstimator
from mapreg._inputs.arrays import class_labels
from mapreg._inputs.parameters import scale_or_evidence
from mapreg._inputs.weights import require_two_classes
from mapreg._priors.strength import Strength
from mapreg._typing import Array


class ScaledEstimator(StreamingEstimator):
    prior_scale: Any

    penalty = property(penalty_of)

    def _has_no_strength(self) -> bool:
        return np.array_equal(self.prior_scale, np.inf)

    def _strengths(self, n_targets: int) -> list[Strength]:
        return [Strength(scale_or_evidence(self.prior_scale))]

    def _stream_classes(self, classes: Any) -> Array:
        """A classifier's sorted classes, from those that this call and earlier ones declare."""
        known = vars(self).get("classes_")
        if classes is not None:
            labels = classes if hasattr(classes, "shape") else np.array(list(classes))
            found, _ = class_labels(labels, len(labels))
            require_two_classes(found)
            if known is None:
                known = found
            elif found.tolist() != known.tolist():
                raise ValueError(
                    f"classes={found.tolist()} is not the same as on the last call to partial_fit "
                    f"or fit, which had {known.tolist()}."
                )
        if known is None:
            raise ValueError(
                "classes must be passed on the first call to partial_fit: every label that "
                "the stream will hold."
            )
        return cast(Array, known)
