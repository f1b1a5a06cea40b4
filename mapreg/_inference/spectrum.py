"""Every ridge fit of one data set, from one decomposition."""

from typing import Self

import numpy as np
from scipy.linalg import solve_triangular

from mapreg._inference.linear_data import LinearData
from mapreg._linalg import cost
from mapreg._linalg.factors import inverse_root, rank_tolerance, root_of
from mapreg._linalg.root_factor import RootFactor
from mapreg._matrix import DenseMatrix, DesignMatrix
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.quadratic import QRLogLikelihood
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._priors.penalty import Penalty
from mapreg._typing import Array

MAX_SIDE = 5000  # the lesser of rows and columns; its eigenvectors take about twenty seconds
SVD_BUDGET = 2.0  # seconds of QR, up to which small eigenvalues are worth finding accurately


class Spectrum:
    """Least squares under `alpha * precision`, for any alpha; a precision of zero is flat.

    With the flat columns projected out, the rows' space has a `basis` in which the fit keeps the
    share `values / (values + alpha)` of each coordinate, `along`, of each target.
    """

    def __init__(
        self,
        design: DesignMatrix,
        weights: Array | None,
        targets: Array,
        rest: Array,
        precision: Array,
    ) -> None:
        """`targets` has a row for each; `rest` is the sum of squares that is not in them."""
        self.design, self.rest = design, rest
        self.roots = np.ones(design.n_rows) if weights is None else np.sqrt(weights)
        self.spread, self.flat = inverse_root(precision), np.flatnonzero(precision == 0)
        units = np.zeros((len(self.flat), len(precision)))
        units[np.arange(len(units)), self.flat] = 1
        columns = (
            (design.times(units) * self.roots).T if len(units) else np.zeros((len(self.roots), 0))
        )
        self.flat_factor = RootFactor(columns, np.zeros(len(units)))
        flat_basis = columns @ self.flat_factor.pseudo_inverse
        self.overlap = self._loadings(flat_basis.T)
        others = np.linalg.qr(flat_basis, mode="complete")[0][:, self.flat_factor.rank :]
        self.axes: Array | None = None
        self.values, vectors = self._decompose(others, weights)
        self.basis = others @ vectors
        targets = targets * self.roots
        self.along, self.flat_along = targets @ self.basis, targets @ flat_basis

    @classmethod
    def of(cls, terms: list[LogLikelihood], prior: Penalty) -> Self:
        """The spectrum of quadratic terms that share a curvature, about the prior's mean.

        It is in the space of the data's own rows if they are few.
        """
        first, mean = terms[0], prior.mean
        if isinstance(first, RowsLogLikelihood) and first.design.n_rows < len(mean):
            targets = np.array([term.y for term in terms]) - first.design.times(mean[None])  # type: ignore[attr-defined]
            return cls(first.design, first.weights, targets, np.zeros(len(terms)), prior.precision)
        points = [term.at(mean) for term in terms]
        curvature = first.curvature(points[0])
        if isinstance(first, QRLogLikelihood):
            root = first.root
            targets = np.array([term.target for term in terms]) - root @ mean  # type: ignore[attr-defined]
            rest = np.array([term.unexplained for term in terms])  # type: ignore[attr-defined]
        else:
            root = root_of(curvature.matrix)  # whose rows are independent
            gradients = [point.gradient for point in points]
            system = np.vstack([root, *gradients]) * inverse_root(curvature.diagonal)
            triangle, rank = np.asarray(np.linalg.qr(system.T, mode="r")), len(root)
            targets = triangle[:rank, rank:].T
            if rank:
                targets = solve_triangular(triangle[:rank, :rank], targets.T).T
            squares = np.array([-2 * point.value for point in points])
            rest = np.maximum(squares - (targets**2).sum(axis=1), 0)
        if not len(root):
            root, targets = np.zeros((1, len(mean))), np.zeros((len(terms), 1))
        zeros = np.zeros(len(mean))
        return cls(DenseMatrix(root, zeros, False, zeros), None, targets, rest, prior.precision)

    def _loadings(self, vectors: Array) -> Array:
        """Each row of `vectors` times the weighted design."""
        if not len(vectors):
            return np.zeros((0, len(self.spread)))
        return self.design.transpose_times(vectors * self.roots)

    def _decompose(self, others: Array, weights: Array | None) -> tuple[Array, Array]:
        """By the kernel's eigenvalues if they keep their digits, by singular values if not."""
        design, size = self.design, others.shape[1]
        seconds = cost.qr(design.n_rows, design.n_columns)
        if size and seconds > 10 * cost.NEGLIGIBLE:
            parts = [design.times(block * self.spread**2) for _, block in design.blocks(weights)]
            kernel = np.concatenate(parts) * self.roots
            values, vectors = np.linalg.eigh(others.T @ kernel @ others)
            if values[0] > 1e-8 * values[-1] or seconds > SVD_BUDGET:
                return values * (values > rank_tolerance(size) * kernel.diagonal().max()), vectors
        rows = next(design.blocks(weights, least=design.n_rows))[1] * self.spread
        rounding = rank_tolerance(size) * np.sqrt(np.einsum("ij,ij->j", rows, rows).max())
        vectors, singular, axes = np.linalg.svd(others.T @ rows, size > design.n_columns)
        singular[singular <= rounding] = 0
        values, self.axes = np.zeros(size), np.zeros((size, design.n_columns))
        values[: len(singular)], self.axes[: len(singular)] = singular**2, singular[:, None] * axes
        return values, vectors

    def coefficients(self, shares: Array, flat_shares: Array | float = 0.0) -> Array:
        """For each row, the coefficients whose scores are `shares * values` in the basis.

        Their scores in the flat columns' own basis are `flat_shares`.
        """
        shares = shares * (self.values > 0)
        if self.axes is None:
            theta = self._loadings(shares @ self.basis.T) * self.spread**2
        else:
            theta = shares @ self.axes * self.spread
        flat_shares = flat_shares - theta @ self.overlap.T
        theta[:, self.flat] = flat_shares @ self.flat_factor.pseudo_inverse.T
        return np.asarray(theta)

    def fits(self, alphas: Array) -> Array:
        """The modes less the prior's mean, of shape (alphas, targets, coefficients)."""
        shares = self.along * inverse_root(self.values + alphas[:, None, None]) ** 2
        flat_shares = np.tile(self.flat_along, (len(alphas), 1))
        theta = self.coefficients(shares.reshape(len(flat_shares), len(self.values)), flat_shares)
        return np.reshape(theta, (len(alphas), len(self.along), -1))


def spectrum_side(data: LinearData) -> int:
    """The side of the matrix that a spectrum of this data decomposes."""
    width = data.terms[0].shape[1]
    if data.design is not None:
        return min(width, data.design.n_rows)
    assert data.moments is not None
    return min(width, len(data.moments.products) + data.moments.intercept)
