"""The error, the interval and the p-value of each row of a summary, from the posterior."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtr, stdtr

from mapreg._posterior.marginals import Marginals, t_quantile
from mapreg._reports.contrasts import Combinations
from mapreg._reports.sandwich import Sandwich
from mapreg._reports.satterthwaite import satterthwaite_df
from mapreg._typing import Array

MOST_SKEW = 1.5  # past which an expansion says little
JOIN = 1.0  # the normal quantile past which a skewed distribution's short tail is normal


class Rows(NamedTuple):
    std_error: Array
    lower: Array
    upper: Array
    p_value: Array
    df: Array


def posterior_rows(
    part: Marginals, rows: Combinations, level: float, sandwich: Sandwich | None = None
) -> Rows:
    """A row of one free coefficient has that one's own marginal. Any other is Gaussian.

    Both are skewed by the sites of the data's rows, if there are any.
    """
    free = sparse.csr_array(rows.weights @ sparse.diags_array(1.0 * ~part.fixed))
    free.eliminate_zeros()
    axes, mean = sparse.csr_array(free @ part.axes), rows.weights @ part.mean
    widths = part.solution.covariance.widths_of(axes)
    errors = widths.copy() if sandwich is None else sandwich.errors(axes)
    df = np.full(len(mean), part.df)
    if sandwich is not None and sandwich.groups is not None:
        df[:] = sandwich.n_groups - 1
    elif part.state.learned:
        df = satterthwaite_df(part, axes, widths)
    skew = np.zeros(len(mean))
    if part.rows:
        skew = part.rows.skewness(axes, part.solution.covariance).clip(-MOST_SKEW, MOST_SKEW)
    reach = _skewed(np.outer([-1, 1], t_quantile(df, level)), skew)
    with np.errstate(divide="ignore", invalid="ignore"):
        ends, depths, inflation = mean + reach * errors, -mean / errors, errors / widths
    marginals = {
        place: (tilted, k)
        for tilted in part.solution.marginals
        for k, place in enumerate(tilted.factors.places)
    }
    for j in np.flatnonzero(np.diff(free.indptr) == 1) if marginals else ():
        place, weight = free.indices[free.indptr[j]], free.data[free.indptr[j]]
        if place in marginals:
            (tilted, k), constant = marginals[place], mean[j] - weight * part.mean[place]
            normal, values = tilted.table(k)
            ends[:, j] = np.sort(
                constant + weight * np.interp(reach[:, j] * inflation[j], normal, values)
            )
            depths[j] = np.interp(-constant / weight, values, normal) / inflation[j]
            errors[j] = abs(weight) * tilted.width[k] * inflation[j]
    depths[~rows.testable] = np.nan
    lower, upper = ends.clip(*rows.limits)
    return Rows(errors, lower, upper, two_tails(_unskewed(depths, skew), df), df)


def _skewed(normal: Array, skew: Array) -> Array:
    """The quantiles of a standardised gamma distribution (Wilson and Hilferty 1931).

    That has an end, which a posterior has not, so its short tail goes on as a normal one.
    """
    inner = np.where(normal * np.sign(skew) < -JOIN, -JOIN * np.sign(skew), normal)
    gamma = inner + skew / 6 * (inner**2 - 1 + skew / 18 * inner**3)
    return np.asarray(gamma + (normal - inner) * _tail_slope(skew))


def _unskewed(values: Array, skew: Array) -> Array:
    join = _skewed(-JOIN * np.sign(skew), skew)
    with np.errstate(invalid="ignore"):
        inner = np.where((values - join) * skew < 0, join, values)
        root = np.cbrt(1 + skew / 2 * (inner + skew / 6))
        normal = 3 * (inner + skew / 6) / (1 + root + root**2)
        return np.where(skew, normal + (values - inner) / _tail_slope(skew), values)


def _tail_slope(skew: Array) -> Array:
    return np.asarray((1 - JOIN * abs(skew) / 6) ** 2)


def intervals(part: Marginals, level: float) -> Array:
    """The lower and the upper end for each coefficient."""
    every = Combinations.of(part, sparse.eye_array(part.fixed.size))
    return np.array(posterior_rows(part, every, level)[1:3])


def two_tails(depths: Array, df: Array) -> Array:
    tails = np.where(df < np.inf, stdtr(np.minimum(df, 1e300), -abs(depths)), ndtr(-abs(depths)))
    return np.asarray(2 * tails)


def method_of(part: Marginals) -> str:
    """How `posterior_rows` works without a sandwich, in words."""
    ways = ["expectation propagation" + " over the rows" * bool(part.rows)]
    ways = ways * bool(part.factors or part.rows)
    ways += ["a variational Gaussian for each group"] * bool(part.groups)
    if part.state.learned:
        return " and ".join([*ways, "Student's t with Satterthwaite's degrees of freedom"])
    if ways:
        return " and ".join(ways) + ", with Student's t for the noise" * (part.df < np.inf)
    if part.df < np.inf:
        return f"Student's t with {part.df:.6g} degrees of freedom"
    return "normal, from the Hessian at the mode"
