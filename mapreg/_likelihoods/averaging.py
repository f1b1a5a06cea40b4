"""A family's mean, averaged over independent normal terms in its scores, such as a new level's.

Scores and their variances are shaped (n_scores, n_rows). Integrals are by the trapezoid rule,
whose error falls exponentially with its step for smooth integrands. Gauss-Hermite nodes
would step over the rise of a logistic curve under a large scale.
"""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
from numpy.polynomial import chebyshev
from scipy.interpolate import CubicSpline
from scipy.special import log_softmax, logsumexp
from sklearn.utils import gen_batches

from mapreg._likelihoods.family import Family
from mapreg._typing import Array

BLOCK = 2**18  # entries held at once
STEP = 0.5  # between nodes, at most: in standard deviations, and in the score's units
TAIL = 7.0  # standard deviations past the integrand's peak, which leave out 1e-12 of it
MOST_TILT = 30.0  # standard deviations by which that peak moves; further weights would underflow
MOST_NODES = 2**12  # on each side of zero
FAR = 600.0  # log-odds past which a probability is their exponential, and would soon underflow
HALVINGS = 60  # of a bracket, which leave only its rounding
N_SCALES = 5  # at which a softmax is averaged, for each doubling of the variance
GUMBEL_RANGE = -5.0, 25.0  # outside which a standard Gumbel variable has 1e-11 of its mass


def averaged_mean(family: Family, scores: Array, variances: Array) -> Array:
    """The mean of `family.expected_value(scores + u)` over u ~ N(0, variances)."""
    if family.link == "identity":
        return np.array(family.expected_value(scores), dtype=float)
    return averaged(lambda moved, _: family.expected_value(moved), scores, variances)


def averaged(
    function: Callable[[Array, Array], Array], scores: Array, variances: Array | None
) -> Array:
    """The mean of a function of the moved scores and of the rows that those belong to."""
    means = np.array(function(scores, np.arange(scores.shape[1])), dtype=float)
    if variances is None:
        return means
    for scales, rows in _rows_by_scale(variances):
        *others, (points, log_weights) = map(_normal_nodes, scales.max(axis=1))
        means[..., rows] = 0
        for run in gen_batches(len(rows), max(BLOCK // len(points), 1)):
            for nodes in product(*(zip(*each, strict=True) for each in others)):
                moves = np.array([*(np.full(len(points), point) for point, _ in nodes), points])
                weights = np.exp(log_weights + sum(log_weight for _, log_weight in nodes))
                moved = scores[:, rows[run], None] + scales[:, run, None] * moves[:, None]
                values = function(moved.reshape(len(scores), -1), rows[run].repeat(len(points)))
                values = values.reshape(*values.shape[:-1], -1, len(points))
                means[..., rows[run]] += values @ weights
    return means


def matching_scores(family: Family, scores: Array, variances: Array) -> Array:
    """The scores whose own mean is the `averaged_mean`, by bisection in the first of them."""
    rows = np.flatnonzero(variances.any(axis=0))
    if family.link == "identity" or not len(rows):
        return scores
    found = scores.astype(float)
    middle = found[:, rows]
    target = averaged_mean(family, middle, variances[:, rows])
    scales = np.sqrt(variances[:, rows].sum(axis=0)) * np.eye(len(scores), 1)
    reach = scales * _reach(scales)
    rises = family.expected_value(middle + reach) > family.expected_value(middle - reach)
    for _ in range(HALVINGS):
        reach = reach / 2
        middle = middle + np.where((family.expected_value(middle) < target) == rises, reach, -reach)
    found[:, rows] = middle
    return found


def averaged_log_odds(family: Family, scores: Array, variances: Array) -> Array:
    """A classifier's scores for its averaged probabilities. Small ones keep their digits."""
    found = scores.astype(float)
    for scales, rows in _rows_by_scale(variances):
        given = found[:, rows]
        if family.shift_invariant:
            logs = _interpolated_softmax(given, scales[0])
            found[:, rows] = logs + (given - logs).mean(axis=0)
        else:
            near = given.clip(-FAR, FAR)
            event, rest = (averaged_mean(family, way * near, variances[:, rows]) for way in (1, -1))
            found[:, rows] = np.log(event) - np.log(rest) + (given - near)
    return found


def _rows_by_scale(variances: Array) -> Iterator[tuple[Array, Array]]:
    """The standard deviations of rows that can share nodes, and those rows. None has all zeros.

    Their variances are within a factor of two, or all small.
    """
    rows = np.flatnonzero(variances.any(axis=0))
    octaves = np.where(variances[:, rows], np.frexp(variances[:, rows])[1].clip(-1), -2)
    _, kinds = np.unique(octaves, axis=1, return_inverse=True)
    for kind in range(kinds.max(initial=-1) + 1):
        alike = rows[kinds.ravel() == kind]
        yield np.sqrt(variances[:, alike]), alike


def _reach(scale: Array | float) -> Array:
    """In standard deviations. A log link moves the integrand's peak by `scale` of them."""
    return np.asarray(TAIL + np.minimum(scale, MOST_TILT))


def _normal_nodes(scale: float) -> tuple[Array, Array]:
    """Standard normal nodes that are fine enough for this scale, and their log-weights."""
    if not scale:
        return np.zeros(1), np.zeros(1)
    count = min(int(np.ceil(_reach(scale) * max(scale, 1) / STEP)), MOST_NODES)
    z = np.arange(-count, count + 1) * _reach(scale) / count
    return z, log_softmax(-(z**2) / 2)


def _interpolated_softmax(scores: Array, scales: Array) -> Array:
    """`_log_averaged_softmax` at each row's own scale, by a polynomial in the variance."""
    if not np.ptp(scales):
        return _log_averaged_softmax(scores, scales[0])
    variances = scales**2
    position = 2 * (variances - variances.min()) / np.ptp(variances) - 1
    points = chebyshev.chebpts1(N_SCALES)
    knots = np.sqrt(variances.min() + np.ptp(variances) * (points + 1) / 2)
    logs = np.array([_log_averaged_softmax(scores, knot) for knot in knots])
    series = chebyshev.chebfit(points, logs.reshape(N_SCALES, -1), N_SCALES - 1)
    return np.asarray(
        log_softmax(chebyshev.chebval(position, series.reshape(logs.shape), False), 0)
    )


def _log_averaged_softmax(scores: Array, scale: float) -> Array:
    """One integral serves any number of classes, where a grid would need an axis for each.

    A softmax is the chance that a score is the greatest once each has a standard Gumbel term.
    So if f and F are the density and distribution function of that term plus the normal one,
    p[k] is the integral over t of f(t - scores[k]) / F(t - scores[k]) * prod(F(t - scores)).
    """
    lowest, highest = np.array(GUMBEL_RANGE) + np.array([-scale, scale]) * _reach(scale)
    step = np.hypot(1, scale) * STEP / 2
    knots = np.arange(lowest, highest + step, step / 2)
    points, log_weights = _normal_nodes(scale)
    shifts = scale * points
    table = np.empty((2, len(knots)))
    for run in gen_batches(len(knots), max(BLOCK // len(shifts), 1)):
        terms = log_weights - np.exp((shifts - knots[run, None]).clip(max=FAR))
        table[:, run] = logsumexp(terms, axis=1), logsumexp(terms + shifts, axis=1)
    # log F(x), and log(f(x) / F(x)) + x. Past the last knot both are constant.
    spline = CubicSpline(knots, [table[0], table[1] - table[0]], axis=1)
    t = np.arange(lowest, highest, step)
    logs = np.empty(scores.shape)
    for run in gen_batches(scores.shape[1], max(BLOCK // (len(t) * len(scores)), 1)):
        x = t + (scores[:, run].max(axis=0) - scores[:, run])[:, :, None]
        log_cdf, log_ratio = spline(x.clip(max=knots[-1]))
        logs[:, run] = logsumexp(log_ratio - x + log_cdf.sum(axis=0), axis=2)
    return np.asarray(log_softmax(logs, axis=0))
