"""Residuals that are standard normal under any likelihood, if the model is right."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, ndtri

from mapreg._typing import Array
from mapreg._wrappers.residuals import means_and_residuals
from mapreg.plot._axes import few_ticks, side_by_side

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BINS = 20


def residuals(
    model: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    output: int | None = None,
    random_state: Any = 0,
    ax: Any = None,
) -> tuple["Axes", "Axes"]:
    """Draw randomised quantile residuals (Dunn and Smyth 1996) against the fit, and as a QQ plot.

    Each is the normal quantile of y's place in its fitted distribution. Where that has a jump, as
    for a count, the place is drawn at random within the jump. A censored time's is drawn above it.

    Parameters
    ----------
    model : estimator, Pipeline or fitted search
        Any fitted model but one of three unordered classes or more. A likelihood of your own needs
        `cdf`.
    X, y : array-like
        Rows that it was fitted on, or others.
    sample_weight : array of shape (n_samples,), optional
        The trials of shares, the exposure of rates, or precision weights. Rows without weight are
        left out.
    output : int, optional
        The column of y to draw, if there are several.
    random_state : int, RandomState, Generator or None, default=0
        The seed.
    ax : pair of matplotlib.axes.Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    tuple of two matplotlib.axes.Axes
        The first has the residuals against the fitted mean, with their quartiles in bins. The
        second is the QQ plot, with a band that holds each point 95% of the time.
    """
    if ax is not None and np.shape(ax) != (2,):
        raise ValueError("ax must be a pair of Axes, as from plt.subplots(1, 2).")
    quantity, fitted, found = means_and_residuals(model, X, y, sample_weight, output, random_state)
    left, right = side_by_side(2, 9, 4) if ax is None else ax
    dots: dict[str, Any] = {"markersize": 3, "markeredgewidth": 0, "rasterized": len(found) > 5000}
    left.plot(fitted, found, "o", alpha=np.clip(30 / len(found) ** 0.5, 0.1, 0.8), **dots)
    _quartiles(left, fitted, found)
    if fitted.min() > 0 and fitted.max() > 20 * np.median(fitted):
        left.set_xscale("log")
    else:
        few_ticks(left)
    left.set(xlabel=quantity, ylabel="quantile residual")

    count = len(found)
    right.plot(ndtri((np.arange(count) + 0.5) / count), np.sort(found), "o", **dots)
    half = np.unique(np.geomspace(1, (count + 1) / 2, 60).round())
    ranks = np.union1d(half, count + 1 - half)
    band = (ndtri(betaincinv(ranks, count + 1 - ranks, tail)) for tail in (0.025, 0.975))
    right.fill_between(ndtri((ranks - 0.5) / count), *band, color="0.87", linewidth=0)
    right.axline((0, 0), slope=1, color="0.4", linewidth=0.8)
    right.set(xlabel="normal quantile", ylabel="quantile residual")
    return left, right


def _quartiles(ax: "Axes", fitted: Array, found: Array) -> None:
    """Draw those of the residuals along the fit, over those of a standard normal."""
    shares = [0.25, 0.5, 0.75]
    for level in ndtri(shares):
        ax.axhline(level, color="0.4", linewidth=0.8, linestyle="--" if level else "-")
    if (count := min(len(found) // 50, BINS)) > 1:
        bins = np.array_split(np.argsort(fitted, kind="stable"), count)
        quartiles = [np.quantile(found[rows], shares) for rows in bins]
        ax.plot([np.median(fitted[rows]) for rows in bins], quartiles, color="C1")
