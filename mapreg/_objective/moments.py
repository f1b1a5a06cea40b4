"""The sufficient statistics of a quadratic likelihood."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import lapack

from mapreg._likelihoods import Family
from mapreg._linalg.factors import EPS, Cholesky, inverse_root, rank_tolerance, root_of
from mapreg._linalg.hessian import DenseHessian
from mapreg._linalg.root_factor import resolved_directions
from mapreg._matrix.base import (
    DesignMatrix,
    require_finite,
    require_squarable,
    rounding_of,
    triangle_of,
)
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.origin import Origin, scattered
from mapreg._objective.quadratic import GramLogLikelihood, QRLogLikelihood
from mapreg._objective.spread import Spread
from mapreg._planner.plan import Plan, stream_keeps_qr
from mapreg._terms.layout import Layout
from mapreg._typing import Array

MAX_ROOTED = 2000  # columns; merging wider roots would take seconds for every chunk
LOSSLESS = 1e-6  # the least reciprocal condition at which a Gram matrix keeps ten digits
CANCELLED_SQUARE = 1e-14  # the share of a constant's square that centring may leave
CANCELLED_PRODUCT = 1e-11  # the same for its products, which a lazy shift has rounded too


@dataclass(frozen=True)
class Moments:
    """The weight, means and centred sums of products of X's columns followed by the targets.

    The mean is `shift + offset`, kept apart so that a large mean costs no digits; both are zero
    without an intercept. `products` is the matrix of sums or, if `rooted`, a matrix whose Gram
    matrix that is: dearer to find, but good to twice the digits.
    """

    n_features: int
    intercept: bool
    weight: float
    shift: Array
    offset: Array
    products: Array
    rooted: bool

    @classmethod
    def of(
        cls, design: DesignMatrix, y: Array, weights: Array | None, rooted: bool = False
    ) -> Self:
        """The moments of the rows, in one pass. `y` has a column for each target."""
        level = y[0 if weights is None else weights.argmax()] * design.intercept
        if design.intercept:  # by way of one row, so that a constant target becomes zero
            y = y - level
            rest = y.sum(axis=0) / len(y) if weights is None else weights @ y / weights.sum()
            y -= (level + rest) - level
            level = level + rest
        with np.errstate(invalid="ignore", over="ignore"):
            products = design.root(weights, y) if rooted else design.gram(weights, y)
        # A rare, tiny value escapes the design's sample, and leaves a square of zero.
        vanished = (
            np.einsum("ij,ij->j", products, products) if rooted else products.diagonal()
        ) == 0
        if vanished.any():
            require_squarable(abs(products[:, vanished]).max(axis=0).clip(max=1e-200))
        offset = np.zeros(products.shape[1] - design.intercept)
        if design.intercept:
            sums = products[0, 1:]
            offset = products[0, 1:] / products[0, 0]
            products = products[1:, 1:]
            if not rooted:
                before = products.diagonal().copy()
                if (sums * offset > EPS / 10 * before).any():
                    products -= sums[:, None] * offset
                if len(constant := _only_rounding(products, before)):
                    products[constant] = products[:, constant] = 0
        weight = float(design.n_rows if weights is None else weights.sum())
        shift = np.concatenate([design.shift, level])
        return cls(len(design.shift), design.intercept, weight, shift, offset, products, rooted)

    @classmethod
    def lasting(cls, design: DesignMatrix, y: Array, weights: Array | None) -> Self:
        """The moments of rows that will not be seen again: by QR, if a Gram matrix loses digits."""
        if design.n_columns > MAX_ROOTED or not stream_keeps_qr(design.size):
            return cls.of(design, y, weights)
        if design.n_rows > design.n_columns and not Plan.of(design.size, quadratic=True).tiny:
            moments = cls.of(design, y, weights)._rooted_if_lossless()
            if moments.rooted:
                return moments
        return cls.of(design, y, weights, rooted=True)

    def merged(self, other: Self) -> Self:
        """The moments of both sets of rows: their sums, plus the spread between their means."""
        one, other = self._rooted_if_lossless(), other._rooted_if_lossless()
        if one.weight < other.weight:  # the heavier one's shift is nearer the joint mean
            one, other = other, one
        weight = one.weight + other.weight
        gap = (other.shift - one.shift) + (other.offset - one.offset)
        gap[(one.squares() + other.squares() == 0) & (abs(gap) <= rounding_of(one.shift))] = 0
        offset = one.offset + gap * (other.weight / weight)
        between = gap[None] * np.sqrt(one.weight * (other.weight / weight))
        if rooted := one.rooted and other.rooted:
            rows = [one.products, other.products, between[: self.intercept]]
            products = triangle_of([np.concatenate(rows)])
        else:
            products = one._gram() + other._gram() + between.T @ between
        require_finite(products)
        shift = one.shift + offset  # what this rounds away stays in the offset
        offset -= shift - one.shift
        return replace(
            self, weight=weight, shift=shift, offset=offset, products=products, rooted=rooted
        )

    def times(self, factor: float) -> Self:
        """The moments with every row's weight multiplied by `factor`."""
        products = self.products * (factor**0.5 if self.rooted else factor)
        return replace(self, weight=self.weight * factor, products=products)

    def widened(self, places: Array, width: int) -> Self:
        """These moments with their columns at `places` among `width`; the others were zero."""
        index = np.append(places, width + np.arange(self.n_targets))
        size = width + self.n_targets
        shift, offset = (scattered(array, index, size) for array in (self.shift, self.offset))
        if self.rooted:
            products = np.zeros((len(self.products), size))
            products[:, index] = self.products
            products = triangle_of([products])
        else:
            products = scattered(self.products, index, size)
        return replace(self, n_features=width, shift=shift, offset=offset, products=products)

    def root(self) -> Array:
        """A matrix whose Gram matrix is that of the sums."""
        return self.products if self.rooted else root_of(self.products)

    def _gram(self) -> Array:
        return self.products.T @ self.products if self.rooted else self.products

    def _rooted_if_lossless(self) -> Self:
        if not self.rooted and self.n_features <= MAX_ROOTED:
            with suppress(np.linalg.LinAlgError):
                factor = Cholesky(self.products, np.zeros(len(self.products)))
                if factor.reciprocal_condition >= LOSSLESS:
                    root = factor.upper * np.sqrt(self.squares())
                    return replace(self, products=root, rooted=True)
        return self

    def without(self, part: Self, constant: Callable[[Array], bool]) -> Self | None:
        """The moments of the other rows, if a Gram matrix keeps their digits.

        It does if the columns that lose nearly all their spread are `constant` there, as a rare
        dummy may be.
        """
        weight = self.weight - part.weight
        gap = (part.shift - self.shift) + (part.offset - self.offset)
        between = np.outer(gap, gap * (part.weight * self.weight / weight))
        products = self.products - part.products - between
        unvarying = self.squares() == 0  # then so are the other rows, whatever the rounding says
        products[unvarying] = products[:, unvarying] = 0
        if len(lost := np.flatnonzero(products.diagonal() < 1e-3 * self.products.diagonal())):
            if not (self.intercept and lost[-1] < self.n_features and constant(lost)):
                return None
            products[lost] = products[:, lost] = 0
        offset = self.offset - gap * (part.weight / weight)
        return replace(self, weight=weight, offset=offset, products=products)

    def mean_squared_errors(self, raw: Array) -> Array | None:
        """Each model's mean squared error over the targets; None if a Gram matrix loses it.

        `raw` holds the models' coefficients.
        """
        first = int(self.intercept)
        total = np.zeros(len(raw))
        # The sums were rounded about the shift, which may be far from a fold's own mean.
        uncentred = self.squares() + self.weight * self.offset**2
        for target, each in enumerate(raw.swapaxes(0, 1)):
            mix = np.zeros((len(raw), len(self.products)))  # of the columns, less the target
            mix[:, : self.n_features], mix[:, self.n_features + target] = each[:, first:], -1
            squares = np.einsum("gj,gj->g", mix @ self.products, mix)
            squares += self.weight * (mix @ self.mean + each[:, 0] * first) ** 2
            if (squares < LOSSLESS * (mix**2 @ uncentred)).any():
                return None
            total += squares / self.weight
        return np.asarray(total / raw.shape[1])

    @property
    def n_targets(self) -> int:
        return len(self.shift) - self.n_features

    @property
    def mean(self) -> Array:
        mean: Array = self.shift + self.offset
        return mean

    def squares(self) -> Array:
        """The sum of squares of each column and target."""
        if self.rooted:
            return np.asarray(np.einsum("ij,ij->j", self.products, self.products))
        return self.products.diagonal()

    def spread(self) -> Spread:
        """The spread of X's columns: about their means or, without an intercept, about zero."""
        columns = slice(self.n_features)
        return Spread(self.weight, self.mean[columns], self.squares()[columns] / self.weight)

    def log_likelihoods(self, likelihood: Family) -> list[LogLikelihood]:
        """The log-likelihood of each target at unit noise. They share one Hessian."""
        width = self.n_features
        first = int(self.intercept)
        mean = self.mean
        layout = Layout(self.intercept, width)
        origins = [Origin(layout, mean[:width], float(level)) for level in mean[width:]]
        if self.rooted:
            rows, unexplained = self._without_rounding()
            whole = np.zeros((first + len(rows), first + rows.shape[1]))
            whole[:first, :first], whole[first:, first:] = np.sqrt(self.weight), rows
            gram = DenseHessian(root=np.ascontiguousarray(whole[:, : first + width]))
            parts = zip(whole.T[first + width :], unexplained, origins, strict=True)
            return [QRLogLikelihood(likelihood, gram, *part) for part in parts]
        whole = np.zeros((first + len(self.products), first + width))
        whole[:first, :first], whole[first:, first:] = self.weight, self.products[:, :width]
        gram = DenseHessian(
            whole[: first + width], column_rounding=origins[0].column_rounding(whole.diagonal())
        )
        parts = zip(whole[first + width :], self.squares()[width:] / 2, origins, strict=True)
        return [GramLogLikelihood(likelihood, gram, *part) for part in parts]

    def _without_rounding(self) -> tuple[Array, Array]:
        """The root less the directions of X that are only rounding, and what y loses with them."""
        width = self.n_features
        squares = self.squares()[: self.n_features]
        # Stored numbers are only as exact as their size, mean included, allows.
        coarseness = np.sqrt(squares + self.weight * self.mean[:width] ** 2) * inverse_root(squares)
        varies = (squares > 0) & (coarseness * EPS < 0.5)
        rows = self.products.copy()
        rows[:, :width] *= varies
        unit = rows[:, :width][:, varies] / np.sqrt(squares[varies])
        tolerance = rank_tolerance(min(unit.shape))
        if varies.all() and len(rows) >= width:
            inexactness = width * (tolerance + EPS * coarseness.max(initial=0))
            triangle = unit[:width]  # it is its own LU factor
            if (
                not width
                or lapack.dgecon(triangle, lapack.dlange("1", triangle))[0] > 100 * inexactness
            ):
                return rows[:width], (rows[width:, width:] ** 2).sum(axis=0)
        if 0 < len(rows) < unit.shape[1] and coarseness.max() < 1e6:
            lengths = np.einsum("ij,ij->i", unit, unit)
            with suppress(np.linalg.LinAlgError):  # rows that are clearly independent all count
                if Cholesky(unit @ unit.T, np.zeros(len(rows))).precise and lengths.min() > 1e-6:
                    return rows, np.zeros(rows.shape[1] - width)
        basis = resolved_directions(unit, EPS * coarseness[varies])
        kept = basis.T @ rows
        return kept, ((rows[:, width:] - basis @ kept[:, width:]) ** 2).sum(axis=0)


def _only_rounding(products: Array, before: Array) -> Array:
    """The columns that centring has left nothing of, from their sums of squares `before` it.

    A square vanishes sooner than the other products, which subtracting a fold still needs.
    """
    suspects = np.flatnonzero(products.diagonal() <= CANCELLED_SQUARE * before)
    if not len(suspects):
        return suspects
    lengths = np.sqrt(before)
    rounding = CANCELLED_PRODUCT * np.outer(lengths[suspects], lengths)
    return np.asarray(suspects[(abs(products[suspects]) <= rounding).all(axis=1)])
