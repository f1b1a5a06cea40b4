"""The data of a linear regression, held in whichever form is quickest to fit."""

from typing import Any, Self

import numpy as np

from mapreg._likelihoods import Normal
from mapreg._linalg import cost
from mapreg._matrix import DenseMatrix, DesignMatrix, design_matrix
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.moments import Moments
from mapreg._objective.quadratic import GramLogLikelihood
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._objective.rows_hessian import RowsHessian
from mapreg._typing import Array

SMALL = 1000  # columns, up to which a Gram matrix is cheap enough to be worth its exactness


class LinearData:
    """One term for each target: from the moments where they are cheap, from the rows if not."""

    terms: list[LogLikelihood]
    y: Array  # a column for each target; these two are known only where `design` is
    weights: Array | None
    may_sharpen = True

    def __init__(self, moments: Moments | None) -> None:
        self.moments = moments
        self.design: DesignMatrix | None = None
        if moments is not None:
            self.terms, self.weight = list(moments.terms()), moments.weight

    @classmethod
    def of(
        cls, X: Any, y: Array, weights: Array | None, intercept: bool, flat: bool, smooth: bool
    ) -> Self:
        """Choose the form; `flat` and `smooth` describe the prior."""
        design = design_matrix(X, weights, intercept)
        rows = RowsHessian(design, None, None)
        # With no prior to steady it, only a factor can tell the rank.
        needs_rank = flat and smooth and rows.factor_seconds < cost.PATIENT
        quicker = smooth and rows.explicit and not rows.wide
        if not (design.n_columns <= SMALL + 1 or needs_rank or quicker):
            return cls._of_rows(design, y, weights)
        rooted = rows.wide or (flat and rows.root_seconds < 10 * cost.NEGLIGIBLE)
        data = cls(Moments.of(design, y, weights, rooted))
        data.design, data.y, data.weights = design, y, weights
        if isinstance(term := data.terms[0], GramLogLikelihood):
            term.fixed_curvature.refit_is_cheap = not rooted and rows.root_seconds < cost.CHEAP
        return data

    @classmethod
    def for_batches(cls, X: Any, y: Array, weights: Array | None, intercept: bool) -> Self:
        """Keep the rows, whatever that costs, for a solver that deals them out."""
        data = cls._of_rows(design_matrix(X, weights, intercept), y, weights)
        data.may_sharpen = False
        return data

    @classmethod
    def _of_rows(cls, design: DesignMatrix, y: Array, weights: Array | None) -> Self:
        data, design = cls(None), design.centred(weights)
        data.design, data.y, data.weights = design, y, weights
        data.weight = float(len(y) if weights is None else weights.sum())
        levels = np.average(y, axis=0, weights=weights) * design.intercept
        data.terms = [
            RowsLogLikelihood(design, Normal(), target - level, weights, float(level))
            for target, level in zip(y.T, levels, strict=True)
        ]
        return data

    def variances(self) -> Array:
        """The variance of each column of X."""
        if self.design is not None:
            return self.design.variances(self.weights)
        assert self.moments is not None
        return self.moments.squares()[: self.moments.n_features] / self.weight

    def sharpen(self, budget: float = cost.LAST_RESORT) -> bool:
        """Turn to a QR factor of the rows, if there is none yet and it is within the budget."""
        if self.design is None or (self.moments is not None and self.moments.rooted):
            return False
        if not (self.may_sharpen and cost.qr(self.design.n_rows, self.design.n_columns) <= budget):
            return False
        self.moments = Moments.of(self.design, self.y, self.weights, rooted=True)
        self.terms = list(self.moments.terms())
        return True

    def residual_squares(self, target: int, theta: Array) -> float:
        """The sum of squared residuals, from the rows if a Gram matrix would lose its digits."""
        term = self.terms[target]
        squares = -2 * term.at(theta).value
        from_gram = self.moments is not None and not self.moments.rooted
        if self.design is None or not from_gram or squares > 1e-5 * term.null_loss:
            return squares
        level, design = term.origin.level, self.design
        theta = theta.copy()
        theta[: design.intercept] += (design.shift - term.origin.shift) @ theta[design.intercept :]
        residual = self.y[:, target] - level - design.times(theta[None])[0]
        return float(residual @ (residual if self.weights is None else residual * self.weights))

    def refined(self, target: int, theta: Array) -> Array:
        """The raw least-squares coefficients, after a last step from extended-precision residuals.

        An intercept is a difference of large products, so it needs more digits of the slopes
        than they need themselves. Only small problems are worth it.
        """
        term, design = self.terms[target], self.design
        raw = term.origin.to_raw(theta).ravel()
        small = isinstance(design, DenseMatrix) and design.X.size <= 2**12
        if not small or design is None or self.moments is None or not self.moments.rooted:
            return raw
        X, first = design.X.astype(np.longdouble), int(design.intercept)
        residual = self.y[:, target] - X @ raw[first:] - raw[:first].sum()
        residual *= 1 if self.weights is None else self.weights
        gradient = np.append(np.full(first, residual.sum()), residual @ (X - term.origin.shift))
        factor = term.curvature(term.at(theta)).factor(np.zeros(len(theta)))
        if factor.rank < len(theta):
            return raw
        step = factor.solve(gradient.astype(float))
        return np.asarray(raw + term.origin._replace(level=0.0).to_raw(step)[0])
