"""Every ridge fit of one data set, from one decomposition (Golub, Heath and Wahba 1979)."""

from typing import Self

import numpy as np
from scipy.linalg import lapack, qr, solve_triangular

from mapreg._linalg.factors import inverse_root, rank_tolerance, reciprocal, root_of
from mapreg._linalg.root_factor import PseudoInverse, graded_svd
from mapreg._matrix import DenseMatrix, DesignMatrix
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.origin import Origin
from mapreg._objective.quadratic import QRLogLikelihood
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._planner.plan import Inexactness, spectrum_by_svd
from mapreg._priors.penalty import Penalty
from mapreg._threads import blas_released
from mapreg._typing import Array


class Spectrum:
    """Least squares under any multiple, alpha, of a smooth and quadratic penalty.

    With the flat columns projected out, the rows' space has a `basis` in which the fit keeps the
    share `values / (values + alpha)` of each coordinate, `along`, of each target.
    """

    def __init__(
        self,
        design: DesignMatrix,
        weights: Array | None,
        targets: Array,
        rest: Array,
        penalty: Penalty,
        origins: list[Origin],
    ) -> None:
        """`targets` has a row for each target; `rest` is each one's sum of squares beyond it."""
        self.design = design
        self.rest = rest
        self.origins = origins
        self.roots = np.ones(design.n_rows) if weights is None else np.sqrt(weights)
        precision = np.where(penalty.fixed, np.inf, penalty.precision)
        self.spread = inverse_root(precision)
        self.flat = np.flatnonzero(precision == 0)
        units = np.zeros((len(self.flat), len(precision)))
        units[np.arange(len(units)), self.flat] = 1
        columns = (
            (design.times(units) * self.roots).T if len(units) else np.zeros((len(self.roots), 0))
        )
        self.flat_factor = PseudoInverse(columns)
        flat_basis = self.flat_factor.whitened(columns)
        self.overlap = self._loadings(flat_basis.T)
        self.axes: Array | None = None
        others = _Complement(flat_basis)
        with blas_released(design.n_rows**2 * design.n_columns):
            self.values, vectors = self._decompose(others, weights)
            self.basis = others.expanded(vectors)
        targets = targets * self.roots
        self.along = targets @ self.basis
        self.flat_along = targets @ flat_basis

    @classmethod
    def of(cls, parts: list[LogLikelihood], penalty: Penalty) -> Self:
        """The spectrum of quadratic log-likelihoods that share a Hessian, about the prior's mean.

        It is in the space of the data's own rows if they are few.
        """
        first = parts[0]
        mean = penalty.mean
        origins = [part.origin for part in parts]
        if isinstance(first, RowsLogLikelihood) and first.design.n_rows < len(mean):
            targets = np.array([part.y for part in parts]) - first.design.times(mean[None])  # type: ignore[attr-defined]
            return cls(
                first.design,
                first.weights,
                targets,
                np.zeros(len(parts)),
                penalty,
                origins,
            )
        points = [part.at(mean) for part in parts]
        hessian = first.information(points[0])
        if isinstance(first, QRLogLikelihood):
            root = first.root
            targets = np.array([part.target for part in parts]) - root @ mean  # type: ignore[attr-defined]
            rest = np.array([part.unexplained for part in parts])  # type: ignore[attr-defined]
        else:
            root = root_of(hessian.matrix)  # whose rows are independent
            gradients = [point.gradient for point in points]
            system = np.vstack([root, *gradients]) * inverse_root(hessian.diagonal)
            triangle = np.asarray(np.linalg.qr(system.T, mode="r"))
            rank = len(root)
            targets = triangle[:rank, rank:].T
            if rank:
                targets = solve_triangular(triangle[:rank, :rank], targets.T).T
            squares = np.array([-2 * point.value for point in points])
            rest = np.maximum(squares - (targets**2).sum(axis=1), 0)
        if not len(root):
            root = np.zeros((1, len(mean)))
            targets = np.zeros((len(parts), 1))
        zeros = np.zeros(len(mean))
        return cls(DenseMatrix(root, zeros, False, zeros), None, targets, rest, penalty, origins)

    def _loadings(self, vectors: Array) -> Array:
        """Each row of `vectors` times the weighted design."""
        if not len(vectors):
            return np.zeros((0, len(self.spread)))
        return self.design.transpose_times(vectors * self.roots)

    def _decompose(self, others: "_Complement", weights: Array | None) -> tuple[Array, Array]:
        """The kernel's eigenvalues and eigenvectors; by an SVD if `eigh` would lose digits."""
        design = self.design
        size = others.size
        svd_at = spectrum_by_svd(design.size)
        if size and svd_at > Inexactness.NONE:
            kernel = design.kernel(self.spread**2, keep=False)
            kernel *= self.roots
            kernel *= self.roots[:, None]
            floor = rank_tolerance(size) * kernel.diagonal().max()
            kernel = others.reduced(others.reduced(kernel).T)
            values, vectors = np.linalg.eigh(kernel)
            if values[0] > 1e-8 * values[-1] or svd_at is Inexactness.NEVER:
                return values * (values > floor), vectors
            del kernel, vectors
        projected = design.written_out(weights)
        projected *= self.spread
        before = np.einsum("ij,ij->j", projected, projected)
        projected = others.reduced(projected)
        # What the flat columns leave of a column may be only its rounding.
        after = np.einsum("ij,ij->j", projected, projected)
        projected[:, after <= rank_tolerance(size) ** 2 * before] = 0
        vectors, singular, axes = graded_svd(projected)
        axes *= singular[:, None]
        self.axes = axes
        return np.append(singular**2, np.zeros(size - len(singular))), vectors

    def coefficients(self, shares: Array, flat_shares: Array | float = 0.0) -> Array:
        """For each row, the coefficients whose scores are `shares * values` in the basis.

        Their scores in the flat columns' own basis are `flat_shares`.
        """
        shares = shares * (self.values > 0)
        if self.axes is None:
            theta = self._loadings(shares @ self.basis.T) * self.spread**2
        else:
            theta = shares[:, : len(self.axes)] @ self.axes * self.spread
        flat_shares = flat_shares - theta @ self.overlap.T
        theta[:, self.flat] = self.flat_factor.draws(flat_shares)
        return np.asarray(theta)

    def fits(self, alphas: Array) -> Array:
        """The modes less the prior's mean, of shape (alphas, targets, coefficients)."""
        shares = self.along * reciprocal(self.values + alphas[:, None, None])
        flat_shares = np.tile(self.flat_along, (len(alphas), 1))
        theta = self.coefficients(shares.reshape(len(flat_shares), len(self.values)), flat_shares)
        return np.reshape(theta, (len(alphas), len(self.along), -1))


class _Complement:
    """An orthonormal basis of what some columns leave, held as Householder reflections."""

    def __init__(self, columns: Array) -> None:
        self.count = columns.shape[1]
        self.size = len(columns) - columns.shape[1]
        self.reflections = qr(columns, mode="raw")[0] if self.count else ()

    def _reflected(self, matrix: Array, way: str) -> Array:
        if not (self.count and matrix.size):
            return matrix
        room = 64 * matrix.shape[1] + 4160
        turned = lapack.dormqr("R", way, *self.reflections, matrix.T, room, overwrite_c=True)[0]
        return np.asarray(turned.T)

    def reduced(self, matrix: Array) -> Array:
        """The coordinates of each column of `matrix`, which is overwritten."""
        return self._reflected(matrix, "N")[self.count :]

    def expanded(self, coordinates: Array) -> Array:
        return self._reflected(np.pad(coordinates, [(self.count, 0), (0, 0)]), "T")
