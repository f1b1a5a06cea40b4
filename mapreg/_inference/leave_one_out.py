"""Each row's score under the fit to all the other rows, without fitting again.

Every function gives the scores, shaped (grid, score, row), and says at which points of the grid
they can be trusted.
"""

from collections.abc import Callable, Iterator

import numpy as np

from mapreg._inference.linear_problem import LinearProblem
from mapreg._inference.paths import Path, Problem
from mapreg._inference.spectrum import MAX_SIDE, Spectrum, spectrum_side
from mapreg._linalg import cost
from mapreg._linalg.factors import inverse_root
from mapreg._matrix import DesignMatrix
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._typing import Array

ENTRIES = 2**24  # scores that are held at a time
SWAYING = 0.8  # a leverage beyond which one step no longer stands for a fit without the row
CROWDED = 0.5  # the same for the mean leverage: the share of the rows that the fit uses up
DOUBTFUL = 0.1  # the share of the loss that may come from swaying rows

LeftOut = Iterator[tuple[Array, Array]]


def is_exact(problem: Problem) -> bool:
    """Whether `exactly` serves this problem."""
    if not isinstance(problem, LinearProblem):
        return False
    return problem.is_ridge and spectrum_side(problem.data) <= MAX_SIDE


def chunks(count: int, size: int) -> list[slice]:
    """Runs of a grid of `count` points, each of which has `size` scores."""
    length = max(ENTRIES // size, 1)
    return [slice(start, start + length) for start in range(0, count, length)]


def exactly(problem: LinearProblem, grid: Array) -> LeftOut:
    """Ridge's residuals over one less the leverage, for a run of the grid at a time."""
    few = problem.design.n_rows <= problem.design.n_columns
    residuals_at = _in_sample_space(problem) if few else _in_column_space(problem)
    for run in chunks(len(grid), problem.y.size):
        residuals, room = residuals_at(grid[run])
        # A row that alone decides a flat coefficient leaves nothing to predict it from.
        trusted = room.min(axis=1) > 1e-14
        residuals /= np.maximum(room, 1e-14)[:, None]
        yield np.subtract(problem.y.T, residuals, out=residuals), trusted


def _in_sample_space(problem: LinearProblem) -> Callable[[Array], tuple[Array, Array]]:
    """Both are sums over what the fit leaves, so they keep their digits as it nears the rows."""
    assert problem.unit is not None
    design, unit, spectrum = problem.design, problem.unit, problem.spectrum
    if spectrum.design is not design:
        levels = np.array([[term.origin.level] for term in problem.terms])
        targets = problem.y.T - levels - design.times(unit.mean[None])
        spectrum = Spectrum(design, problem.weights, targets, 0 * levels[:, 0], unit.precision)

    def residuals_at(alphas: Array) -> tuple[Array, Array]:
        left = inverse_root(spectrum.values + alphas[:, None]) ** 2
        left[:, spectrum.values == 0] = 1 / np.maximum(alphas[:, None], 1e-200)
        left /= left.max(axis=1, keepdims=True, initial=1e-300)  # only their ratio is needed
        residuals = (left[:, None] * spectrum.along) @ spectrum.basis.T
        room = left @ (spectrum.basis**2).T
        room[:, spectrum.roots == 0] = 1
        return residuals * inverse_root(spectrum.roots**2), room

    return residuals_at


def _in_column_space(problem: LinearProblem) -> Callable[[Array], tuple[Array, Array]]:
    design, spectrum = problem.design, problem.spectrum
    seen, n_flat = spectrum.values > 0, spectrum.flat_factor.rank
    size, values = len(seen), spectrum.values[seen]
    axes = np.concatenate(
        [
            spectrum.coefficients(np.zeros((n_flat, size)), np.eye(n_flat)),
            spectrum.coefficients(np.diag(inverse_root(spectrum.values))[seen]),
        ]
    )
    if design.intercept:
        axes[:, 0] += axes[:, 1:] @ (design.shift - problem.terms[0].origin.shift)

    def residuals_at(alphas: Array) -> tuple[Array, Array]:
        factors = np.hstack([np.ones((len(alphas), n_flat)), 1 / (values + alphas[:, None])])
        room = np.zeros((len(alphas), design.n_rows))
        for rows in design.spans(4096) if len(axes) else []:
            loadings = design.with_rows(np.arange(*rows.indices(design.n_rows))).times(axes)
            room[:, rows] = factors @ np.square(loadings, out=loadings)
        if problem.weights is not None:
            room *= problem.weights
        fitted = problem.scores(problem.X, problem.ridge_path(alphas).raw)
        return np.subtract(problem.y.T, fitted, out=fitted), np.subtract(1, room, out=room)

    return residuals_at


def is_affordable(problem: Problem, path: Path) -> bool:
    """Whether `by_one_step` would cost less than five folds."""
    design, n_scores = problem.design, problem.likelihood.n_scores
    columns = (path.ridge < np.inf).any(axis=1).sum(axis=1).astype(float)
    if columns.max() * n_scores > MAX_SIDE:
        return False
    products = design.n_rows * columns * (columns * cost.MULTIPLY_ADD + 10 * cost.DENSE_ENTRY)
    step = products * n_scores**2 + 3 * np.array([cost.cholesky(k * n_scores) for k in columns])
    refit = np.minimum(step, 50 * design.pass_seconds * n_scores)
    if isinstance(problem, LinearProblem) and problem.data.moments is not None:
        refit = 0 * step + design.pass_seconds / 10 + 2 * cost.NEGLIGIBLE
    return bool(step.sum() <= max(5 * refit.sum(), cost.AFFORDABLE))


def by_one_step(problem: Problem, path: Path) -> LeftOut:
    """One Newton step from each mode, with the inactive coefficients held."""
    weights = np.ones(problem.design.n_rows) if problem.weights is None else problem.weights
    shape = len(problem.terms), problem.likelihood.n_scores, -1
    targets = problem.y.reshape(len(weights), -1).T
    for raw, ridge in zip(path.raw, path.ridge, strict=True):
        score = problem.scores(problem.X, raw[None])
        parts = (
            problem.terms,
            targets,
            raw.reshape(shape),
            ridge.reshape(shape),
            score.reshape(shape),
        )
        steps = [_step(problem, *part, weights) for part in zip(*parts, strict=True)]
        score += np.concatenate([change for change, _ in steps])
        leverage = np.max([leverage for _, leverage in steps], axis=0)
        losses = problem.losses(score, slice(None))[0] * weights
        swayed = losses[leverage > SWAYING].sum() > DOUBTFUL * losses.sum()
        crowded = leverage.sum() > CROWDED * np.count_nonzero(weights)
        yield score, np.array([not (swayed or crowded)])


def _step(
    problem: Problem,
    term: LogLikelihood,
    y: Array,
    raw: Array,
    ridge: Array,
    score: Array,
    weights: Array,
) -> tuple[Array, Array]:
    """The change in each row's scores when it is left out, and its leverage."""
    n_scores, free = len(raw), ridge < np.inf
    columns = np.flatnonzero(free.any(axis=0))
    if not len(columns):
        return 0 * score, 0 * weights
    point, index = term.at(term.origin.from_raw(raw)), np.flatnonzero(free)
    curvature = term.curvature(point, exact=True)
    curvature = curvature if free.all() else curvature.restricted(index)
    kept = free[:, columns].ravel()
    inverse = np.zeros((len(kept), len(kept)))
    inverse[np.ix_(kept, kept)] = curvature.factor(ridge[free]).inverse()
    release = np.zeros(len(kept))
    if isinstance(problem, LinearProblem):
        # Lasso's alpha is per row, so without a row the kinks pull that much less.
        has_l1 = np.zeros(len(point.theta), dtype=bool)
        for belief in problem.stated.items:
            has_l1[belief.columns + term.origin.intercept] = belief.tuned and belief.prior.kink > 0
        release = inverse @ (point.gradient * has_l1)[columns] / problem.data.weight
    spreads, drift = _spreads(problem.design, term, columns, inverse, release)
    pull = drift - np.einsum("ikl,li->ik", spreads, problem.likelihood.evaluate(y, score)[1])
    diagonal, coupling = problem.likelihood.curvature(score)
    bends = (
        np.zeros_like(spreads)
        if coupling is None
        else -coupling.T[:, :, None] * coupling.T[:, None]
    )
    bends[:, np.arange(n_scores), np.arange(n_scores)] = diagonal.T
    hats = spreads @ bends * weights[:, None, None]
    pull *= weights[:, None]
    if n_scores == 1:
        return pull.T / np.maximum(1 - hats[:, 0, 0], 1e-6), hats[:, 0, 0]
    change = np.linalg.solve(np.eye(n_scores) * (1 + 1e-9) - hats, pull[:, :, None])
    return change[:, :, 0].T, np.einsum("ikk->i", hats)


def _spreads(
    design: DesignMatrix, term: LogLikelihood, columns: Array, inverse: Array, move: Array
) -> tuple[Array, Array]:
    """Each row's covariance of its scores, and their change when the coefficients `move`."""
    n_scores, first = term.shape[0], int(design.intercept)
    offset = (design.shift - term.origin.shift)[columns[first:] - first]
    by_column = inverse.reshape(n_scores, len(columns), -1)
    narrow = design if len(columns) == design.n_columns else design.with_columns(columns)
    spreads, drift = (
        np.empty((design.n_rows, n_scores, n_scores)),
        np.empty((design.n_rows, n_scores)),
    )
    for rows, block in narrow.blocks(None):
        block[:, first:] += offset
        drift[rows] = block @ move.reshape(n_scores, -1).T
        for k in range(n_scores):
            half = (block @ by_column[k]).reshape(len(block), n_scores, -1)
            spreads[rows, k] = np.einsum("ilj,ij->il", half, block)
    return spreads, drift
