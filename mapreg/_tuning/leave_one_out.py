"""Each row's score under the fit to all the other rows, without fitting again.

Every function gives the scores, shaped (grid, score, row), and says at which points of the grid
they can be trusted.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse

from mapreg._fit.spectrum import Spectrum
from mapreg._likelihoods import Response
from mapreg._likelihoods.curvature import row_matrices
from mapreg._linalg.factors import inverse_root, reciprocal
from mapreg._linalg.schur import LevelsGram, uncentred_variances
from mapreg._matrix import DesignMatrix
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.costs import MAX_SPECTRUM_SIDE
from mapreg._planner.plan import leave_one_out_pays
from mapreg._planner.shortcuts import leaves_out_by_levels
from mapreg._threads import blas_released
from mapreg._tuning.paths import Path, Problem
from mapreg._typing import Array

ENTRIES = 2**24  # scores that are held at a time
MAX_REFITS = 20  # the most rows that are left out by fitting again
SWAYING = 0.8  # a leverage beyond which one step no longer stands for a fit without the row
CROWDED = 0.5  # a mean leverage beyond which one step is not trusted for any row
DOUBTFUL = 0.1  # the share of the loss that may come from swaying rows

LeftOut = Iterator[tuple[Array, Array]]


def is_exact(problem: Problem) -> bool:
    """Whether `exactly` serves this problem."""
    return problem.is_ridge and min(problem.rows.design.size[:2]) <= MAX_SPECTRUM_SIDE


def chunks(count: int, size: int) -> list[slice]:
    """Runs of a grid of `count` points, each of which has `size` scores."""
    length = max(ENTRIES // size, 1)
    return [slice(start, start + length) for start in range(0, count, length)]


def exactly(problem: Problem, grid: Array) -> LeftOut:
    """Ridge's y - residual / (1 - leverage) (Allen 1974), a run of the grid at a time."""
    few = problem.rows.design.n_rows <= problem.rows.design.n_columns
    by_levels = leaves_out_by_levels(problem.data.log_likelihoods[0].size, len(grid))
    few = few and not by_levels
    residuals_at = (_by_levels if by_levels else _in_sample_space if few else _in_column_space)(
        problem
    )
    every = np.arange(problem.rows.design.n_rows)
    for run in chunks(len(grid), problem.rows.y.size):
        residuals, room = residuals_at(grid[run])
        residuals /= np.maximum(room, 1e-300)[:, None]
        score = np.subtract(problem.rows.y.T, residuals, out=residuals)
        # Where a row all but decides a coefficient, that division has no digits left.
        lost = np.flatnonzero(room.min(axis=0) < (1e-14 if few else 1e-7))
        for row in lost[:MAX_REFITS]:
            X = problem.take(every[[row]])[0]
            fold = problem.fold(np.delete(every, row), every[:0])
            if fold is not None:
                score[:, :, [row]] = problem.scores(X, fold.path(grid[run]).raw)
        yield score, room[:, lost[MAX_REFITS:]].min(axis=1, initial=1) > 1e-9


def _in_sample_space(problem: Problem) -> Callable[[Array], tuple[Array, Array]]:
    """A function from alphas to the residuals and 1 - leverage, up to a common factor.

    Both are sums over 1 / (eigenvalue + alpha), so they keep their digits near a perfect fit.
    """
    assert problem.unit is not None
    design = problem.rows.design
    unit = problem.unit
    spectrum = problem.spectrum
    if spectrum.design is not design:
        levels = np.array([[origin.level] for origin in spectrum.origins])
        targets = problem.rows.y.T - levels - design.times(unit.mean[None])
        spectrum = Spectrum(
            design,
            problem.rows.weights,
            targets,
            0 * levels[:, 0],
            unit,
            spectrum.origins,
        )

    def residuals_at(alphas: Array) -> tuple[Array, Array]:
        left = reciprocal(spectrum.values + alphas[:, None])
        left[:, spectrum.values == 0] = 1 / np.maximum(alphas[:, None], 1e-200)
        left /= left.max(axis=1, keepdims=True, initial=1e-300)  # only their ratio is needed
        residuals = (left[:, None] * spectrum.along) @ spectrum.basis.T
        room = left @ (spectrum.basis**2).T
        room[:, spectrum.roots == 0] = 1
        return residuals * inverse_root(spectrum.roots**2), room

    return residuals_at


def _in_column_space(problem: Problem) -> Callable[[Array], tuple[Array, Array]]:
    design = problem.rows.design
    spectrum = problem.spectrum
    seen = spectrum.values > 0
    n_flat = spectrum.flat_factor.rank
    size = len(seen)
    values = spectrum.values[seen]
    axes = np.concatenate(
        [
            spectrum.coefficients(np.zeros((n_flat, size)), np.eye(n_flat)),
            spectrum.coefficients(np.diag(inverse_root(spectrum.values))[seen]),
        ]
    )
    if design.intercept:
        axes[:, 0] += axes[:, 1:] @ (design.shift - spectrum.origins[0].shift)

    def residuals_at(alphas: Array) -> tuple[Array, Array]:
        factors = np.hstack([np.ones((len(alphas), n_flat)), 1 / (values + alphas[:, None])])
        room = np.zeros((len(alphas), design.n_rows))
        for rows in design.spans(4096) if len(axes) else []:
            loadings = design.with_rows(np.arange(*rows.indices(design.n_rows))).times(axes)
            room[:, rows] = factors @ np.square(loadings, out=loadings)
        if problem.rows.weights is not None:
            room *= problem.rows.weights
        fitted = problem.scores(problem.rows.X, problem.ridge_path(alphas).raw)
        return np.subtract(problem.rows.y.T, fitted, out=fitted), np.subtract(1, room, out=room)

    return residuals_at


def _by_levels(problem: Problem) -> Callable[[Array], tuple[Array, Array]]:
    """The same from a factor for each alpha, which eliminates the largest category."""
    assert problem.unit is not None
    unit, (X, y, weights, design) = problem.unit, problem.rows
    targets = problem.data.log_likelihoods
    starts = [target.at(unit.mean) for target in targets]
    gram = targets[0].information(starts[0]).by_levels
    assert isinstance(gram, LevelsGram)
    rows = sparse.hstack([np.ones((len(y), int(design.intercept))), design.X], format="csr")

    def residuals_at(alphas: Array) -> tuple[Array, Array]:
        raw = np.empty((len(alphas), len(targets), design.n_columns))
        leverages = np.empty((len(alphas), len(y)))
        for place, alpha in enumerate(alphas):
            factor = gram.factor(unit.times(alpha).hessian(unit.mean))
            for k, (target, start) in enumerate(zip(targets, starts, strict=True)):
                step = factor.solve(start.gradient * ~unit.fixed) * ~unit.fixed
                raw[place, k] = target.origin.to_raw(unit.mean + step)
            leverages[place] = uncentred_variances(factor, rows)
        return y.T - problem.scores(X, raw), 1 - leverages * (1 if weights is None else weights)

    return residuals_at


def is_affordable(problem: Problem, path: Path) -> bool:
    """Whether `by_one_step` would cost less than five folds. It takes no joint prior."""
    size = problem.rows.design.size
    held = problem.data.log_likelihoods[0].size
    if held.general or not problem.penalty_at_one(1.0).separable:
        return False
    columns = (path.ridge < np.inf).any(axis=1).sum(axis=1)
    return leave_one_out_pays(size._replace(n_scores=held.n_scores), held.form == "rows", columns)


def by_one_step(problem: Problem, path: Path) -> LeftOut:
    """One Newton step from each mode, with the inactive coefficients held (Rad and Maleki 2020)."""
    weights = (
        np.ones(problem.rows.design.n_rows)
        if problem.rows.weights is None
        else problem.rows.weights
    )
    shape = len(problem.data.log_likelihoods), problem.data.likelihood.n_scores, -1
    targets = problem.responses(slice(None))
    for place, (raw, ridge) in enumerate(zip(path.raw, path.ridge, strict=True)):
        data = problem.data.under(path.likelihoods[place]) if path.likelihoods else problem.data
        score = problem.scores(problem.rows.X, raw[None])
        parts = (
            data.log_likelihoods,
            targets,
            raw.reshape(shape),
            ridge.reshape(shape),
            score.reshape(shape),
        )
        steps = [_step(problem, *part, weights) for part in zip(*parts, strict=True)]
        score += np.concatenate([change for change, _ in steps])
        leverage = np.max([leverage for _, leverage in steps], axis=0)
        losses = problem.deviances(score, slice(None))[0] * weights
        losses = abs(losses)  # without a deviance they may have either sign
        swayed = losses[leverage > SWAYING].sum() > DOUBTFUL * losses.sum()
        crowded = leverage.sum() > CROWDED * np.count_nonzero(weights)
        yield score, np.array([not (swayed or crowded)])


def _step(
    problem: Problem,
    log_likelihood: LogLikelihood,
    response: Response,
    raw: Array,
    ridge: Array,
    score: Array,
    weights: Array,
) -> tuple[Array, Array]:
    """The change in each row's scores when it is left out, and its leverage."""
    n_scores = len(raw)
    active = ridge < np.inf
    columns = np.flatnonzero(active.any(axis=0))
    if not len(columns):
        return 0 * score, 0 * weights
    point = log_likelihood.at(log_likelihood.origin.from_raw(raw))
    index = np.flatnonzero(active)
    unidentified = LogPosterior(log_likelihood, problem.penalty_at_one(1.0)).unidentified
    hessian = log_likelihood.information(point, unidentified)
    hessian = hessian if active.all() else hessian.restricted(index)
    kept = active[:, columns].ravel()
    inverse = np.zeros((len(kept), len(kept)))
    inverse[np.ix_(kept, kept)] = hessian.factor(ridge[active]).inverse()
    release = np.zeros(len(kept))
    if problem.by_alpha:
        # Lasso's alpha is per row, so without a row the L1 terms pull that much less.
        has_l1 = np.zeros(len(point.theta), dtype=bool)
        for prior_block in problem.stated.items:
            has_l1[prior_block.columns + log_likelihood.origin.intercept] = (
                prior_block.tuned and prior_block.prior.kink > 0
            )
        release = inverse @ (point.gradient * has_l1)[columns] / problem.data.weight
    spreads, drift = _spreads(problem.rows.design, log_likelihood, columns, inverse, release)
    likelihood = log_likelihood.likelihood
    gradients = likelihood.value_and_gradient(response.reweighted(None), score)[1]
    pull = drift - np.einsum("ikl,li->ik", spreads, gradients)
    curvatures = row_matrices(likelihood.row_information(response, score))
    hats = spreads @ curvatures * weights[:, None, None]
    pull *= weights[:, None]
    if n_scores == 1:
        return pull.T / np.maximum(1 - hats[:, 0, 0], 1e-6), hats[:, 0, 0]
    change = np.linalg.solve(np.eye(n_scores) * (1 + 1e-9) - hats, pull[:, :, None])
    return change[:, :, 0].T, np.einsum("ikk->i", hats)


def _spreads(
    design: DesignMatrix, log_likelihood: LogLikelihood, columns: Array, inverse: Array, move: Array
) -> tuple[Array, Array]:
    """Each row's covariance of its scores, and their change when the coefficients `move`."""
    n_scores = log_likelihood.layout.n_scores
    first = int(design.intercept)
    offset = (design.shift - log_likelihood.origin.shift)[columns[first:] - first]
    by_column = inverse.reshape(n_scores, len(columns), -1)
    narrow = design if len(columns) == design.n_columns else design.with_columns(columns)
    spreads = np.empty((design.n_rows, n_scores, n_scores))
    drift = np.empty((design.n_rows, n_scores))
    with blas_released(2 * design.n_rows * inverse.size):
        for rows, block in narrow.blocks(None):
            block[:, first:] += offset
            drift[rows] = block @ move.reshape(n_scores, -1).T
            for k in range(n_scores):
                half = (block @ by_column[k]).reshape(len(block), n_scores, -1)
                spreads[rows, k] = np.einsum("ilj,ij->il", half, block)
    return spreads, drift
