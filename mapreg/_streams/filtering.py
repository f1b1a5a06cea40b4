"""One chunk's update of a diagonal posterior.

The chunk is fitted under the posterior so far, and only the diagonal of its information is kept
(Chapelle, Manavoglu and Rosales 2014). It reads and writes only the columns that it holds.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mapreg._fit.dominant_row import DominantRow, if_dominant, largest_residual
from mapreg._likelihoods import Family, Response
from mapreg._likelihoods.deviance import PowerVariance
from mapreg._linalg.lines import view
from mapreg._matrix import design_matrix
from mapreg._matrix.base import require_finite
from mapreg._matrix.sparse import canonical
from mapreg._objective.log_likelihood import NullModel, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._priors.penalty import Penalty
from mapreg._solvers import Result, Settings, maximise
from mapreg._streams.diagonal_past import DiagonalSummary
from mapreg._streams.passes import stacked
from mapreg._threads import blas_held
from mapreg._typing import Array

# A chunk's last Newton step may move the coefficients by this mean square, in posterior standard
# deviations. One that holds little surprise thus takes one step, as in an extended Kalman filter.
LAST_MOVE = 0.05
TOLS = 2e-3, 0.25  # the least and the greatest tolerance that this may lead to
IMAGINED = 0.1  # rows at the first chunk's mean, which keep the intercept finite
ROUNDS = 6  # of fitting a chunk and estimating the likelihood's parameter, if that may move far
FIRST_ROWS = 200  # from fewer, that estimate would misweigh them for good


class FirstRows(NamedTuple):
    """A stream's rows as they are, until there are enough. X is held as its non-zeros."""

    values: Array
    rows: Array
    columns: Array
    y: Array
    weights: Array

    @classmethod
    def of(cls, X: Any, y: Array, weights: Array | None) -> "FirstRows":
        X = sparse.coo_array(X)
        weights = np.ones(len(y)) if weights is None else weights
        return cls(*(array.copy() for array in (X.data, X.row, X.col, y, weights)))

    def before(self, X: Any, y: Array, weights: Array | None) -> tuple[Any, Array, Array]:
        """These first rows, stacked above a chunk's."""
        top = sparse.csr_array((self.values, (self.rows, self.columns)), (len(self.y), X.shape[1]))
        weights = np.ones(len(y)) if weights is None else weights
        return stacked((top, self.y, self.weights), (X, y, weights))


class SparseChunk(NamedTuple):
    """Rows, with only the columns of theta at `places`. An intercept's ones are among them."""

    places: Array
    X: Any
    intercept: bool

    @classmethod
    def of(cls, X: Any, intercept: bool) -> "SparseChunk":
        X = X.tocsr() if sparse.issparse(X) else sparse.csr_array(X)
        require_finite(X.data)
        if not X.has_canonical_format:
            X = canonical(X)
        indptr = X.indptr + intercept * np.arange(len(X.indptr), dtype=np.int64)
        from_X = np.ones(indptr[-1], dtype=bool)
        from_X[indptr[: -1 if intercept else 0]] = False  # an intercept's 1 leads each row
        data = np.ones(len(from_X))
        data[from_X] = X.data
        places = np.zeros(len(from_X), dtype=np.int64)
        places[from_X] = X.indices + int(intercept)
        places, codes = _renumbered(places)
        return cls(places, view("csr", (X.shape[0], len(places)), data, codes, indptr), intercept)


def _renumbered(values: Array) -> tuple[Array, Array]:
    """`np.unique` with its inverse, by a sort, which is several times quicker than an argsort.

    Zero is always among the values returned, so that there is one.
    """
    bits = len(values).bit_length()
    keys = values << bits | np.arange(len(values))
    keys.sort()
    ordered = np.concatenate([[0], keys >> bits])
    codes = np.empty_like(keys)
    new = ordered[1:] != ordered[:-1]
    codes[keys & (2**bits - 1)] = new.cumsum()
    return np.concatenate([[0], ordered[1:].compress(new)]), codes


class Update(NamedTuple):
    """The past after a chunk, but for the `terms` that are still to be written at its places."""

    past: DiagonalSummary
    terms: Array
    result: Result
    inflated: bool  # whether the chunk has made the estimated parameter far too large
    dominant: DominantRow | None = None

    def without_first_rows(self, count: int) -> "Update":
        """With its row counted from the chunk's start, if so many earlier rows led the chunk."""
        row = self.dominant and self.dominant._replace(position=self.dominant.position - count)
        return self._replace(dominant=row if row and row.position >= 0 else None)


def with_estimate(likelihood: Family, sums: Array | tuple[float, float]) -> Family:
    """The likelihood with its parameter filled in, if that was left to the stream."""
    if likelihood.parameter.variance is not None:
        return likelihood
    # A smaller overdispersion of counts is lost in rounding.
    floor = 1e-8 if likelihood.support == "counts" else 1e-100
    return likelihood.with_variance(max(sums[0] / sums[1], floor) if sums[1] > 0 else 1.0)


def filtered(
    past: DiagonalSummary,
    likelihood: Family,
    chunk: SparseChunk,
    y: Array,
    weights: Array | None,
    count: float,
    verbose: bool,
) -> Update:
    """The update of the `past` by a chunk of `count` observations. The past is not changed."""
    design = design_matrix(chunk.X, weights, False)

    def under(sums: Array) -> RowsLogLikelihood:
        return RowsLogLikelihood(
            with_estimate(likelihood, sums), design, likelihood.bind(y, weights)
        )

    def update(sums: Array, before: Array) -> Update:
        """Fit at the estimate of some `sums`, and add the chunk's own to those `before` it."""
        rows = under(sums)
        assumed = _with_sums(past, likelihood, sums)
        terms, spent, result = _fit(assumed, chunk, rows, verbose)
        require_finite(terms)
        if likelihood.parameter.variance is not None:
            return Update(assumed, terms, result, False)
        after = before + _sums(rows, result.point, count, spent)
        misfit = before[0] - 2 * result.point.value
        inflated = with_estimate(likelihood, after).is_inflated(*rows.tally, after[1], misfit)
        dominant = None
        if isinstance(likelihood, PowerVariance):
            largest = largest_residual(likelihood, y, rows.scored(result.point).score[0], weights)
            dominant = if_dominant(*largest, after[0], max(after[1], len(y)))
        return Update(_with_sums(past, likelihood, after), terms, result, inflated, dominant)

    before = np.array(past.sums)
    if likelihood.parameter.variance is None and not before[1]:
        sums = guess = _guess(likelihood, y, weights, count)
        for turn in range(ROUNDS):
            found = update(sums, guess * 0.1**turn)
            sums = np.array(found.past.sums)
        return found
    if likelihood.parameter.variance is not None or not likelihood.parameter.joint:
        return update(before, before)
    # Under too light a tail the fit would absorb an outlier, and hide it from the estimate. So if
    # the rows' errors before the fit ask for a far heavier one, bisect between the two.
    rows = under(before)
    surprised = before + _sums(rows, rows.at(past.at(chunk.places)[0].ravel()), count, 0)
    low, high = (
        with_estimate(likelihood, sums).parameter.variance or 0.0 for sums in (before, surprised)
    )
    if not 2 * low < high < np.inf:
        return update(before, before)
    for _ in range(ROUNDS):
        middle = (low * high) ** 0.5
        found = update(np.array([middle, 1]), before)
        rises = found.past.sums[0] > middle * found.past.sums[1]
        low, high = (middle, high) if rises else (low, middle)
    weight = found.past.sums[1]
    return found._replace(past=_with_sums(past, likelihood, np.array([middle * weight, weight])))


def _with_sums(past: DiagonalSummary, likelihood: Family, sums: Array) -> DiagonalSummary:
    pair = float(sums[0]), float(sums[1])
    return replace(
        past, sums=pair, dispersion=with_estimate(likelihood, pair).parameter.dispersion or 1.0
    )


def _fit(
    past: DiagonalSummary, chunk: SparseChunk, rows: RowsLogLikelihood, verbose: bool
) -> tuple[Array, float, Result]:
    """The new terms, the degrees of freedom that the chunk spends, and its fit."""
    prior = past.prior(chunk.places)
    start, known = past.at(chunk.places, prior)
    if chunk.intercept and not known[:, 0].all():
        start[:, 0], known[:, 0] = _imagined(rows)
    precision = known + prior[1]
    mean = start.ravel()
    fixed = precision.ravel() == np.inf
    room = np.where(fixed, 0, np.inf)
    ridge = np.where(fixed, 0, precision.ravel())
    penalty = Penalty(mean, np.zeros(len(mean)), ridge, mean - room, mean + room)
    careful = rows.quadratic or len(start) > 1  # one step is exact; or, under a softmax, too rough
    allowed = 0 if careful else LAST_MOVE * len(chunk.places) * past.dispersion
    tol = min(max(allowed / (rows.null.loss or 1), TOLS[0]), TOLS[1])
    objective = LogPosterior(rows, penalty)
    n_rows, n_columns = chunk.X.shape
    # Without a factor, BLAS sees only vectors.
    with blas_held(n_rows * (n_columns if objective.plan(mean, rough=True).factorises else 1)):
        result = maximise(objective, mean, Settings(tol=tol, verbose=verbose, rough=True))
    mode = result.point.theta.reshape(start.shape)
    score = rows.scored(result.point).score
    curvature = rows.likelihood.row_information(rows.response, score).diagonal.clip(0)
    if rows.weights is not None:
        curvature = np.where(rows.weights > 0, curvature, 0) * rows.weights
    gained = _information(chunk.X, curvature, precision)
    spent = float((gained / (precision + gained)).sum())
    return past.terms_of(prior, mode, known + gained), spent, result


def _information(X: Any, curvature: Array, precision: Array) -> Array:
    """What the rows say of each coefficient, allowing for the variance of the others in each row.

    Entry (i, j) adds h_i x_ij**2 / (1 + h_i sum over k != j of x_ik**2 v_ik), where h_i is the
    row's curvature, and v_ik is coefficient k's variance without that row.
    For a single row this gives the exact marginal variances, as assumed density filtering does.
    """
    rows = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
    gained = np.empty_like(precision)
    for k, (weight, known) in enumerate(zip(curvature, precision, strict=True)):
        entries = X.data**2 * weight.take(rows)
        from_other_rows = np.bincount(X.indices, entries, len(known)).take(X.indices) - entries
        shares = entries / (known.take(X.indices) + from_other_rows)
        others = np.bincount(rows, shares, X.shape[0]).take(rows) - shares
        gained[k] = np.bincount(X.indices, entries / (1 + others), len(known))
    return gained


def _imagined(rows: RowsLogLikelihood) -> tuple[Array, Array]:
    """A first mean and precision for the intercept, which has no prior."""
    values, mass = rows.tally
    score = NullModel.of(rows.likelihood, values, mass, True).score
    scores = np.repeat(score[:, None], len(values), axis=1)
    curvature = (
        rows.likelihood.row_curvature(Response(values), scores).diagonal @ mass / len(rows.y)
    )
    return score, IMAGINED * np.where(curvature > 0, curvature, 1)


def _guess(likelihood: Family, y: Array, weights: Array | None, count: float) -> Array:
    """A first guess of the parameter from y alone, as sums with the weight of one row."""
    if likelihood.quadratic:
        squares = (y - np.average(y, weights=weights)) ** 2 * (1 if weights is None else weights)
        return np.array([squares.sum() / count or 1.0, 1.0])
    return np.array([likelihood.search_range(*likelihood.tally(y, weights), count)[0], 1.0])


def _sums(rows: RowsLogLikelihood, point: Point, count: float, spent: float) -> Array:
    """A chunk's part of the estimate. Its residuals lack the degrees of freedom that it spent."""
    left = max(count - spent, count / 100)
    if rows.quadratic:
        return np.array([-2 * point.value, left])
    numerator, denominator = rows.over_rows(rows.likelihood.estimating_sums, point)
    return np.array(
        [numerator, denominator * left / count if rows.likelihood.parameter.joint else left]
    )
