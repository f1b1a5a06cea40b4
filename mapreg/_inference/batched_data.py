"""The data of a linear regression, kept as rows for a solver that deals them out in batches."""

from typing import Any

import numpy as np

from mapreg._design import design_of
from mapreg._inference.linear_data import LinearData
from mapreg._likelihoods import Normal
from mapreg._objective.rows import RowsTerm
from mapreg._typing import Array


class BatchedData(LinearData):
    def __init__(self, X: Any, y: Array, weights: Array | None, intercept: bool) -> None:
        super().__init__(None)
        self.design = design = design_of(X, weights, intercept).centred(weights)
        self.y, self.weights = y, weights
        self.weight = float(len(y) if weights is None else weights.sum())
        levels = np.average(y, axis=0, weights=weights) * intercept
        self.terms = [
            RowsTerm(design, Normal(), y[:, k] - level, weights, float(level))
            for k, level in enumerate(levels)
        ]

    def sharpen(self, budget: float = 0.0) -> bool:
        return False
