"""One chunk's update of a diagonal posterior.

The chunk is fitted under the posterior so far, and only the diagonal of its information is kept
(Chapelle, Manavoglu and Rosales 2014). It reads and writes only the columns that it holds.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mapreg._inference.streams.diagonal import DiagonalPast
from mapreg._likelihoods import Likelihood
from mapreg._matrix import design_matrix
from mapreg._matrix.base import require_finite
from mapreg._matrix.compressed import view
from mapreg._matrix.sparse import canonical
from mapreg._objective.log_likelihood import NullModel
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._priors.penalty import Penalty
from mapreg._solvers import Result, Settings, maximise
from mapreg._typing import Array

# A chunk's last Newton step may move the coefficients by this mean square, in posterior standard
# deviations. One that holds little surprise thus takes one step, as in an extended Kalman filter.
LAST_MOVE, TOLS = 0.05, (2e-3, 0.25)
IMAGINED = 0.1  # rows at the first chunk's mean, which keep the intercept finite
ROUNDS = 6  # of fitting the first chunk and estimating the likelihood's parameter


class Chunk(NamedTuple):
    """Rows, with only the columns of theta at `places`. An intercept's ones are among them."""

    places: Array
    X: Any
    intercept: bool

    @classmethod
    def of(cls, X: Any, intercept: bool) -> "Chunk":
        X, first = X.tocsr() if sparse.issparse(X) else sparse.csr_array(X), int(intercept)
        require_finite(X.data)
        if not X.has_canonical_format:
            X = canonical(X)
        indptr = X.indptr + first * np.arange(len(X.indptr), dtype=X.indptr.dtype)
        data, places = np.ones(indptr[-1]), np.zeros(indptr[-1], dtype=np.int64)
        own = np.ones(len(data), dtype=bool)
        own[indptr[: -1 if intercept else 0]] = False
        data[own], places[own] = X.data, X.indices + first
        places, codes = _renumbered(places)
        shape = X.shape[0], len(places)
        return cls(places, view("csr", shape, data, codes.astype(indptr.dtype), indptr), intercept)


def _renumbered(values: Array) -> tuple[Array, Array]:
    """`np.unique` with its inverse, by a sort, which is several times quicker than an argsort.

    Zero is always among the values returned, so that there is one.
    """
    bits = len(values).bit_length()
    keys = np.sort(values << bits | np.arange(len(values)))
    new = np.diff(ordered := keys >> bits, prepend=0) > 0
    codes = np.empty_like(keys)
    codes[keys & (2**bits - 1)] = new.cumsum()
    return np.append(0, ordered[new]), codes


class Update(NamedTuple):
    """The past after a chunk, but for the `terms` that are still to be written at its places."""

    past: DiagonalPast
    terms: Array
    result: Result


def with_estimate(likelihood: Likelihood, sums: tuple[float, float]) -> Likelihood:
    """The likelihood with its parameter filled in, if that was left to the stream."""
    if likelihood._estimate is not None:
        return likelihood
    floor = 1e-8 if likelihood._counts else 1e-100  # a smaller overdispersion is lost in rounding
    return likelihood._filled(max(sums[0] / sums[1], floor) if sums[1] > 0 else 1.0)


def filtered(
    past: DiagonalPast,
    likelihood: Likelihood,
    chunk: Chunk,
    y: Array,
    weights: Array | None,
    count: float,
) -> Update:
    """The rows make `count` observations. This changes nothing."""
    estimates, design = likelihood._estimate is None, design_matrix(chunk.X, weights, False)
    first = estimates and not past.sums[1]
    before = _guess(likelihood, y, weights, count) if first else np.array(past.sums)
    past = _with_sums(past, likelihood, before)
    for _ in range(ROUNDS if first else 1):
        rows = RowsLogLikelihood(with_estimate(likelihood, past.sums), design, y, weights)
        terms, spent, result = _fit(past, chunk, rows)
        if estimates:
            past = _with_sums(past, likelihood, before + _sums(rows, result, count, spent))
            before = before * (0.1 if first else 1)  # the guess is only a start
    require_finite(terms)
    return Update(past, terms, result)


def _with_sums(past: DiagonalPast, likelihood: Likelihood, sums: Array) -> DiagonalPast:
    own = float(sums[0]), float(sums[1])
    return replace(past, sums=own, dispersion=with_estimate(likelihood, own)._dispersion or 1.0)


def _fit(past: DiagonalPast, chunk: Chunk, rows: RowsLogLikelihood) -> tuple[Array, float, Result]:
    """The new terms, the degrees of freedom that the chunk spends, and its fit."""
    start, known = past.at(chunk.places)
    if chunk.intercept and not known[:, 0].all():
        start[:, 0], known[:, 0] = _imagined(rows)
    precision = known + past.prior(chunk.places)[1]
    mean, fixed = start.ravel(), precision.ravel() == np.inf
    room = np.where(fixed, 0, np.inf)
    ridge = np.where(fixed, 0, precision.ravel())
    penalty = Penalty(mean, np.zeros(len(mean)), ridge, mean - room, mean + room)
    careful = rows.quadratic or len(start) > 1  # one step is exact, or is far from it
    allowed = 0 if careful else LAST_MOVE * len(chunk.places) * past.dispersion
    tol = min(max(allowed / (rows.null.loss or 1), TOLS[0]), TOLS[1])
    result = maximise(LogPosterior(rows, penalty), mean, Settings(tol=tol))
    mode = result.point.theta.reshape(start.shape)
    curvature = rows.likelihood._row_information(rows.y, (chunk.X @ mode.T).T).diagonal.clip(0)
    if rows.weights is not None:
        curvature = np.where(rows.weights > 0, curvature, 0) * rows.weights
    gained = _information(chunk.X, curvature, precision)
    spent = float((gained / (precision + gained)).sum())
    return past.terms_of(chunk.places, mode, known + gained), spent, result


def _information(X: Any, curvature: Array, precision: Array) -> Array:
    """What the rows say of each coefficient, allowing for doubt about the others in each row.

    For a single row this gives the exact marginal variances, as assumed density filtering does.
    """
    squares, counts, columns = X.data**2, np.diff(X.indptr), X.indices.astype(np.intp)
    rows, gained = np.repeat(np.arange(len(counts)), counts), np.empty_like(precision)
    for own, weight, known in zip(gained, curvature, precision, strict=True):
        entries = squares * weight.take(rows)
        from_other_rows = np.bincount(columns, entries, len(own)).take(columns) - entries
        shares = entries / (known.take(columns) + from_other_rows)
        others = np.bincount(rows, shares, len(counts)).take(rows) - shares
        own[:] = np.bincount(columns, entries / (1 + others), len(own))
    return gained


def _imagined(rows: RowsLogLikelihood) -> tuple[Array, Array]:
    """A first mean and precision for the intercept, which has no prior."""
    values, mass = rows.tally
    score = NullModel.of(rows.likelihood, values, mass, True).score
    scores = np.repeat(score[:, None], len(values), axis=1)
    curvature = rows.likelihood._row_hessians(values, scores).diagonal @ mass / len(rows.y)
    return score, IMAGINED * np.where(curvature > 0, curvature, 1)


def _guess(likelihood: Likelihood, y: Array, weights: Array | None, count: float) -> Array:
    """Sums from y alone, with the weight of one row."""
    if likelihood._quadratic:
        squares = (y - np.average(y, weights=weights)) ** 2 * (1 if weights is None else weights)
        return np.array([squares.sum() / count or 1.0, 1.0])
    return np.array([likelihood._search_range(*likelihood._tally(y, weights), count)[0], 1.0])


def _sums(rows: RowsLogLikelihood, result: Result, count: float, spent: float) -> Array:
    """A chunk's part of the estimate. Its residuals lack the degrees of freedom that it spent."""
    left = max(count - spent, count / 100)
    if rows.quadratic:
        return np.array([-2 * result.point.value, left])
    numerator, denominator = rows.over_rows(rows.likelihood._estimating_sums, result.point)
    return np.array([numerator, denominator * left / count if rows.likelihood._joint else left])
