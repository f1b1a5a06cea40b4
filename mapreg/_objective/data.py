"""The data of a fit, held in whichever form the planner finds quickest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from mapreg._caching import cached_property
from mapreg._likelihoods import Family, Response
from mapreg._matrix import DesignMatrix, design_matrix, quickest_layout
from mapreg._objective.equal_rows import merged
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.moments import Moments
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._objective.spread import Spread
from mapreg._planner.costs import Form
from mapreg._planner.plan import Inexactness, Plan
from mapreg._threads import blas_held
from mapreg._typing import Array


class Rows(NamedTuple):
    """Rows in memory."""

    X: Any
    y: Array  # a column for each target
    weights: Array | None
    design: DesignMatrix


class PrecisionSums(NamedTuple):
    """What precision weights do not tell by their total: the rows that have any, and their logs."""

    n_rows: float
    log_weights: float

    @classmethod
    def of(cls, X: Any, y: Array, weights: Array | None) -> "PrecisionSums":
        if weights is None:
            return cls(float(len(y)), 0.0)
        return cls(float(np.count_nonzero(weights)), float(np.log(weights[weights > 0]).sum()))

    def plus(self, other: "PrecisionSums") -> "PrecisionSums":
        return PrecisionSums(self.n_rows + other.n_rows, self.log_weights + other.log_weights)


class RunningSums(NamedTuple):
    """Sums over a stream's earlier rows, each row taken at the fit that it first entered."""

    log_likelihood: float
    numerator: float  # of the family's parameter; NaN if that was given
    denominator: float


@dataclass(frozen=True)
class Data:
    """The log-likelihood of each target, and what else is at hand of the rows behind them."""

    log_likelihoods: list[LogLikelihood]
    weight: float
    rows: Rows | None = None
    moments: Moments | None = None
    spread: Spread | None = None
    qr_at: Inexactness = Inexactness.NEVER  # the least that is worth `by_qr`
    precision_sums: PrecisionSums | None = None  # under precision weights
    sums: RunningSums | None = None
    make_qr: Callable[[], "Data"] | None = None  # for `by_qr`, where the `rows` are not at hand

    @classmethod
    @blas_held()
    def of(
        cls,
        likelihood: Family,
        X: Any,
        y: Array,
        weights: Array | None,
        intercept: bool,
        *,
        smooth: bool = True,
        flat: bool = False,
        form: Form | None = None,
    ) -> Self:
        """`smooth` and `flat` describe the prior. A solver that needs the rows names `form`."""
        design = design_matrix(X, weights, intercept)
        quadratic = likelihood.quadratic
        design = design if form else quickest_layout(design, weights, quadratic)
        plan = Plan.of(design.size._replace(form=form), quadratic, smooth, flat)
        y = y.reshape(len(y), -1)
        qr_at = Inexactness.NEVER if form else plan.qr_at
        precision_sums = PrecisionSums.of(X, y, weights) if likelihood.precision_weights else None
        if plan.form != "rows":
            moments = Moments.of(design, y, weights, rooted=plan.form == "qr")
            return cls.of_moments(
                likelihood,
                moments,
                Rows(X, y, weights, design),
                qr_at,
                precision_sums=precision_sums,
            )
        # In the space of a few rows, the ones must be orthogonal to the other columns.
        if quadratic or design.n_columns > design.n_rows:
            design = design.centred(weights)
        rows = Rows(X, y, weights, design)
        y_means = np.zeros(y.shape[1])
        if (
            plan.merges_rows
            and likelihood.sum_over_rows
            and not (form or precision_sums or y.dtype.names)
        ):
            design, y, weights = merged(design, y[:, 0], weights)
            y = y[:, None]
        if quadratic and intercept:  # only the residual counts, so y can be centred too
            y_means = np.average(y, axis=0, weights=weights)
        parts: list[LogLikelihood] = []
        for target, y_mean in zip(y.T, y_means.tolist(), strict=True):
            response = likelihood.bind(target - y_mean if y_mean else target, weights)
            parts.append(RowsLogLikelihood(likelihood, design, response, y_mean))
        weight = float(len(y) if weights is None else weights.sum())
        return cls(parts, weight, rows, qr_at=qr_at, precision_sums=precision_sums)

    @classmethod
    def of_moments(
        cls,
        likelihood: Family,
        moments: Moments,
        rows: Rows | None = None,
        qr_at: Inexactness = Inexactness.NEVER,
        spread: Spread | None = None,
        precision_sums: PrecisionSums | None = None,
    ) -> Self:
        parts = moments.log_likelihoods(likelihood)
        return cls(parts, moments.weight, rows, moments, spread, qr_at, precision_sums)

    @property
    def likelihood(self) -> Family:
        return self.log_likelihoods[0].likelihood

    @property
    def count(self) -> float:
        """The number of observations, from which degrees of freedom are spent."""
        return self.weight if self.precision_sums is None else self.precision_sums.n_rows

    def under(self, likelihood: Family) -> Self:
        return replace(
            self, log_likelihoods=[part.under(likelihood) for part in self.log_likelihoods]
        )

    def estimates(self, raw: Array) -> dict[str, Any]:
        """What the likelihood holds beside these coefficients, such as a shape or a baseline."""
        rows = self.log_likelihoods[0]

        def read() -> tuple[Response, Array]:
            """For a likelihood whose one score has no intercept."""
            assert isinstance(rows, RowsLogLikelihood)
            at_shift = raw[:, rows.layout.intercept :] @ rows.origin.shift
            return rows.response, rows.scores(rows.origin.from_raw(raw)) + at_shift[:, None]

        return self.likelihood.estimates(raw[:, :1].ravel(), read)

    @property
    def wide(self) -> bool:
        """Whether the columns are known to outnumber the rows."""
        if self.rows is not None:
            return len(self.rows.y) < self.rows.design.n_columns
        return self.moments is not None and len(self.moments.products) < self.moments.n_features

    @cached_property
    def by_qr(self) -> "Data":
        """The data with its rows as a QR factor, which is the most exact form."""
        if self.make_qr is not None:
            return self.make_qr().under(self.likelihood)
        assert self.rows is not None
        moments = Moments.of(self.rows.design, self.rows.y, self.rows.weights, rooted=True)
        return Data.of_moments(
            self.likelihood, moments, self.rows, precision_sums=self.precision_sums
        )

    @cached_property
    def column_spread(self) -> Spread | None:
        """The columns' means and variances, unless the rows are gone and took them along."""
        if self.rows is not None:
            return Spread.of(self.rows.X, self.rows.weights)
        if self.moments is not None and self.moments.intercept:
            return self.moments.spread()
        return self.spread

    def column_moments(self) -> tuple[Array, Array] | None:
        """The columns' means and variances for a report, from whatever has them soonest."""
        if self.rows is not None and not (self.moments and self.moments.intercept):
            return self.rows.design.column_moments(self.rows.weights)
        spread = self.moments.spread() if self.moments and self.moments.intercept else self.spread
        return spread and spread[1:]

    def total_variance(self, target: int) -> float:
        """The null deviance of an observation: y's variance, if it is normal. 1 for none."""
        return 2 * self.log_likelihoods[target].null.loss / self.count or 1.0

    def misfit(self, target: int, theta: Array, value: float) -> float:
        """Minus twice the log-likelihood's `value` at theta: the sum of squares, if it is one.

        Only a QR factor keeps the digits of a nearly perfect fit, so otherwise the rows are read.
        """
        log_likelihood = self.log_likelihoods[target]
        if (
            self.rows is None
            or not log_likelihood.quadratic
            or log_likelihood.size.form == "qr"
            or -2 * value > 1e-5 * log_likelihood.null.loss
        ):
            return -2 * value
        _, y, weights, design = self.rows
        theta = theta.copy()
        gap = design.shift - log_likelihood.origin.shift
        theta[: design.intercept] += gap @ theta[design.intercept :]
        residual = y[:, target] - log_likelihood.origin.level - design.times(theta[None])[0]
        return float(residual @ (residual if weights is None else residual * weights))
