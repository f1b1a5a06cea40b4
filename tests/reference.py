"""Slow, plain solvers in extended precision, which share no code with mapreg.

Each maximises `log-likelihood - l1 * abs(w).sum() - l2 * (w @ w) / 2` within bounds, the noise
being 1 for a linear model.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

LONG = np.longdouble


@dataclass
class Problem:
    """Data and a penalty. `y` holds reals, or labels from 0 if `logistic`."""

    X: Any
    y: Any
    weights: Any = None
    l1: float = 0.0
    l2: float = 0.0
    logistic: bool = False
    intercept: bool = True
    lower: float = -np.inf
    upper: float = np.inf

    def __post_init__(self):
        rows = np.asarray(self.X.toarray() if sparse.issparse(self.X) else self.X).astype(LONG)
        self.w = np.ones(len(rows), LONG) if self.weights is None else self.weights.astype(LONG)
        self.mean = self.w @ rows / self.w.sum() * self.intercept
        self.rows = rows - self.mean
        self.norms = np.sqrt(self.w @ self.rows**2)

    def residuals(self, score):
        """The derivative of each row's log-likelihood in its scores."""
        if not self.logistic:
            return np.asarray(self.y, LONG)[:, None] - score
        if score.shape[1] == 1:
            sign = 2 * np.asarray(self.y, LONG)[:, None] - 1
            return sign * np.exp(-np.logaddexp(0, sign * score))
        odds = np.exp(score - score.max(axis=1, keepdims=True))
        own = np.eye(score.shape[1])[self.y]
        rivals = odds * (1 - own) / odds.sum(axis=1, keepdims=True)
        return own * rivals.sum(axis=1, keepdims=True) - rivals

    def scores(self, model):
        coef = np.atleast_2d(model.coef_).astype(LONG)
        return self.rows @ coef.T + (coef @ self.mean + model.intercept_)

    def violation(self, model):
        """The worst breach of the optimality conditions, as a correlation with the residuals."""
        coef = np.atleast_2d(model.coef_).astype(LONG)
        residuals = self.residuals(self.scores(model))
        weighted = residuals * self.w[:, None]
        gradient = weighted.T @ self.rows - self.l2 * coef
        up = np.where(coef >= 0, gradient - self.l1, gradient + self.l1) * (coef < self.upper)
        down = np.where(coef <= 0, -gradient - self.l1, self.l1 - gradient) * (coef > self.lower)
        units = np.sqrt(self.norms**2 + self.l2)
        slopes = np.maximum(up, down).clip(0) / np.where(units > 0, units, 1)
        level = abs(weighted.sum(axis=0)).max() / np.sqrt(self.w.sum()) * self.intercept
        # A fit that is all but perfect is held against the size of y instead.
        floor = 1e-6 * self.w @ np.asarray(self.y, LONG) ** 2 * (not self.logistic)
        size = np.sqrt((weighted * residuals).sum() + floor)
        inside = ((coef >= self.lower) & (coef <= self.upper)).all()
        return float(max(slopes.max(), level) / (size or 1)) if inside else np.inf
