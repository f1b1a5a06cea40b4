"""The error, the interval and the p-value of each row of a summary, from the posterior."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtr, stdtr

from mapreg._posterior.marginals import Marginals, t_quantile
from mapreg._reports.contrasts import Combinations
from mapreg._reports.sandwich import Sandwich
from mapreg._reports.satterthwaite import satterthwaite_df
from mapreg._typing import Array

MOST_SKEW = 1.5  # the largest skewness at which the gamma approximation is trusted
JOIN = 1.0  # the normal quantile past which a skewed distribution's short tail is normal


class SummaryRows(NamedTuple):
    std_error: Array
    lower: Array
    upper: Array
    p_value: Array
    df: Array


def posterior_rows(
    part: Marginals, rows: Combinations, level: float, sandwich: Sandwich | None = None
) -> SummaryRows:
    """The table's rows. One of a single free coefficient has its marginal; any other is Gaussian.

    If expectation propagation has run over the data's rows, both take the skewness that it found.
    """
    free = sparse.csr_array(rows.weights @ sparse.diags_array(1.0 * ~part.fixed))
    free.eliminate_zeros()
    axes = sparse.csr_array(free @ part.axes)
    mean = rows.weights @ part.mean + rows.constants
    widths = part.solution.covariance.widths_of(axes)
    errors = np.hypot(widths if sandwich is None else sandwich.errors(axes), rows.deviations)
    errors = (
        np.sqrt(errors**2 + added)
        if np.any(added := rows.sampling_variances(part, part.prior_blocks))
        else errors
    )
    df = np.full(len(mean), part.df)
    if sandwich is not None and sandwich.groups is not None:
        df[:] = sandwich.n_groups - 1
    elif part.state.learned:
        df = satterthwaite_df(part, axes, widths, partial(rows.sampling_variances, part))
    skew = part.rows.skewness(axes, part.solution.covariance) if part.rows else np.zeros(len(mean))
    skew = skew.clip(-MOST_SKEW, MOST_SKEW)
    quantiles = _skewed(np.outer([-1, 1], t_quantile(df, level)), skew)
    with np.errstate(divide="ignore", invalid="ignore"):
        ends = mean + quantiles * errors
        z_at_zero = -mean / errors
        inflation = errors / widths
    marginals = {
        place: (tilted, k)
        for tilted in part.solution.marginals
        for k, place in enumerate(tilted.factors.places)
    }
    for j in np.flatnonzero(np.diff(free.indptr) == 1) if marginals else ():
        if (place := free.indices[free.indptr[j]]) in marginals:
            tilted, k = marginals[place]
            weight = free.data[free.indptr[j]]
            constant = mean[j] - weight * part.mean[place]
            normal, values = tilted.table(k)
            coefficient = np.interp(quantiles[:, j] * inflation[j], normal, values)
            ends[:, j] = np.sort(constant + weight * coefficient)
            z_at_zero[j] = np.interp(-constant / weight, values, normal) / inflation[j]
            errors[j] = abs(weight) * tilted.width[k] * inflation[j]
    z_at_zero[~rows.testable] = np.nan
    lower, upper = ends.clip(*rows.limits)
    return SummaryRows(errors, lower, upper, two_tails(_unskewed(z_at_zero, skew), df), df)


def _skewed(normal: Array, skew: Array) -> Array:
    """The quantiles of a standardised gamma distribution (Wilson and Hilferty 1931).

    A gamma's short tail ends, and a posterior's does not, so past `JOIN` it goes on as a normal's.
    """
    inner = np.where(normal * np.sign(skew) < -JOIN, -JOIN * np.sign(skew), normal)
    gamma = inner + skew / 6 * (inner**2 - 1 + skew / 18 * inner**3)
    return np.asarray(gamma + (normal - inner) * _tail_slope(skew))


def _unskewed(values: Array, skew: Array) -> Array:
    """The inverse of `_skewed`: the normal quantiles that it would turn into these values."""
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


def two_tails(t: Array, df: Array) -> Array:
    """The p-value 2 * P(T < -abs(t)), for Student's T with `df` degrees of freedom."""
    tails = np.where(df < np.inf, stdtr(np.minimum(df, 1e300), -abs(t)), ndtr(-abs(t)))
    return np.asarray(2 * tails)


def method_of(part: Marginals) -> str:
    """How `posterior_rows` works without a sandwich, in words."""
    propagation = "expectation propagation" + " over the rows" * bool(part.rows)
    ways = [propagation] if part.factors or part.rows else []
    ways += ["a variational Gaussian for each group"] if part.groups else []
    if part.state.learned:
        return " and ".join([*ways, "Student's t with Satterthwaite's degrees of freedom"])
    if ways:
        return " and ".join(ways) + ", with Student's t for the noise" * (part.df < np.inf)
    if part.df < np.inf:
        return f"Student's t with {part.df:.6g} degrees of freedom"
    return "normal, from the Hessian at the mode"
