"""The coordinates of theta: about the middle of the data, and not the user's own."""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from mapreg._linalg.factors import EPS, inverse_root
from mapreg._linalg.hessian import Hessian
from mapreg._terms.layout import Layout
from mapreg._typing import Array

CONSTANT = 1e-10  # a variance, over the mean square, that is only rounding


class Origin(NamedTuple):
    """Where theta is measured from: a score is `level + theta[0] + (x - shift) @ theta[1:]`.

    Measuring from the middle of the data keeps large means out of every product. The `raw`
    coefficients are those of the user's own X and y, as the layout's table.
    """

    layout: Layout
    shift: Array
    level: float = 0.0

    @property
    def intercept(self) -> bool:
        return self.layout.intercept

    def table(self, theta: Array) -> Array:
        """A copy of `theta` with one row for each score."""
        return self.layout.table(np.array(theta, dtype=float))

    def to_raw(self, theta: Array) -> Array:
        raw = self.table(theta)
        if self.intercept:
            raw[:, 0] += self.level - raw[:, 1:] @ self.shift
            self._measure_from_anchor(raw)
        return raw

    def from_raw(self, raw: Array) -> Array:
        table = np.array(raw, dtype=float).reshape(-1, self.layout.shape[1])
        if self.intercept:
            table[:, 0] += table[:, 1:] @ self.shift - self.level
            self._measure_from_anchor(table)
        return self.layout.flat(table)

    def _measure_from_anchor(self, table: Array) -> None:
        """Move a score's intercept, which the layout has no place for, into all the others."""
        if (anchor := self.layout.anchor) is not None:
            intercepts = table.reshape(-1, *self.layout.shape)[:, :, 0]
            intercepts -= intercepts[:, [anchor]]

    def jacobian(self) -> Any:
        """The sparse matrix that turns a change of theta into one of the flat raw coefficients."""
        n_scores, width = self.layout.shape
        identity = sparse.eye_array(n_scores * width, format="csr")
        mixing = np.eye(n_scores)
        if (anchor := self.layout.anchor) is not None:
            mixing[:, anchor] -= 1
        if self.intercept:
            places = np.zeros(width - 1, dtype=int), np.arange(1, width)
            move = sparse.csr_array((self.shift, places), shape=(width, width))
            identity = sparse.csr_array(identity - sparse.kron(mixing, move, "csr"))
        index = self.layout.flat(np.arange(n_scores * width).reshape(n_scores, width))
        return identity if self.layout.present is None else identity[index][:, index]

    def moved(self, theta: Array) -> Array:
        """`to_raw` as a flat vector: theta about another origin, if `shift` is the gap to it."""
        return self.layout.flat(self.to_raw(theta))

    def raw_gradient(self, gradient: Array) -> Array:
        """A gradient in the flat raw coefficients, or each along an array's last axis."""
        table = self.table(gradient)
        if self.intercept:
            if (anchor := self.layout.anchor) is not None:
                intercepts = table.reshape(-1, *self.layout.shape)[:, :, 0]
                intercepts[:, anchor] = -intercepts.sum(axis=1)
            table[:, 1:] += table[:, :1] * self.shift
        return self.layout.flat(table).reshape(gradient.shape)

    def of_columns(self, columns: Array) -> Self:
        """That of these sorted columns of the design, among which are any ones."""
        shift = self.shift[columns[self.intercept :] - self.intercept]
        return self._replace(layout=self.layout.of_columns(columns), shift=shift)

    def widened(self, places: Array, width: int, values: Array) -> tuple[Self, Array]:
        """The origin and `values`, with their columns at `places` among `width`.

        Each axis of `values` runs over theta. The new columns get zeros.
        """
        layout = self.layout.widened(places, width)
        first = int(self.intercept)
        index = layout.table(np.arange(layout.size))[:, np.append(np.arange(first), places + first)]
        origin = self._replace(layout=layout, shift=scattered(self.shift, places, width))
        return origin, scattered(values, self.layout.flat(index), layout.size)

    def column_rounding(self, diagonal: Array) -> Array:
        """The rounding of each stored column over its spread, from the diagonal of a Hessian."""
        if not self.intercept:
            return np.full(len(diagonal), EPS)
        table = self.table(diagonal)
        table[:, 1:] = table[:, :1] * (self.shift * inverse_root(table[:, 1:])) ** 2
        table[:, 0] = 0
        return np.asarray(EPS * np.sqrt(1 + self.layout.flat(table)))

    def _borders(self, hessian: Hessian) -> Array:
        """Each intercept's row of a Hessian, as far as its own score's coefficients go."""
        layout = self.layout
        borders = np.zeros(layout.shape)
        for k, border in enumerate(borders):
            unit = np.zeros(layout.shape)  # under a softmax, a contrast, which no anchor touches
            unit[:, 0] = (np.arange(len(unit)) == k) - layout.shift_invariant / len(unit)
            border[:] = layout.table(hessian.times(layout.flat(unit)))[k]
        return borders

    def raw_diagonal(self, hessian: Hessian) -> Array:
        """A Hessian's diagonal in the user's own coefficients, with a row for each score.

        That of a score without an intercept is left about the origin.
        """
        diagonal = self.table(hessian.diagonal)
        if self.intercept:
            mass, sums = np.split(self._borders(hessian), [1], axis=1)
            diagonal[:, :1] = mass
            diagonal[:, 1:] += self.shift * (2 * sums + mass * self.shift)
        return np.asarray(diagonal.clip(0))

    def idle(self, hessian: Hessian) -> Array:
        """The columns that are zero in a Hessian's rows, or constant beside an intercept."""
        diagonal = self.table(hessian.diagonal)
        idle = diagonal == 0
        if self.intercept:
            mass, sums = np.split(self._borders(hessian), [1], axis=1)
            idle[:, 1:] |= (mass > 0) & (sums**2 >= (1 - CONSTANT) * mass * diagonal[:, 1:])
        return self.layout.flat(idle)


def scattered(values: Array, places: Array, size: int) -> Array:
    """Zeros, but for `values` at these places along every axis."""
    whole = np.zeros((size,) * values.ndim)
    whole[np.ix_(*[places] * values.ndim)] = values
    return whole
