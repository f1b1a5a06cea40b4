"""Estimates and their intervals, in front of their priors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mapreg._estimators.intervals import unwrapped
from mapreg._inference.posterior.public import Posterior
from mapreg._inference.posterior.summary import Summary
from mapreg._inputs.frames import listing
from mapreg._typing import Array
from mapreg.plot._axes import axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_ROWS = 40


def coefficients(
    model: Any, *, names: Sequence[str] | None = None, level: float = 0.95, ax: "Axes | None" = None
) -> "Axes":
    """Draw each coefficient's estimate and interval, with its prior's interval behind.

    Parameters
    ----------
    model : estimator, Pipeline or fitted search
        A fitted model that has a `posterior_`, or a wrapper that ends in one.
    names : list of str, optional
        The coefficients to draw, as `summary` names them. By default all but the intercept are
        drawn or, if they are more than 40, the 40 that are most standard errors from zero.
    level : float, default=0.95
        The probability inside each interval, the prior's too.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.
    """
    _, model = unwrapped(model)
    table, width = model.summary(level=level), np.shape(model.coef_)[-1] + model.fit_intercept
    slopes = np.flatnonzero(np.arange(len(table.names)) % width >= model.fit_intercept)
    shown = _clearest(table, slopes) if names is None else _named(table, names)
    estimate, lower, upper = table.estimate[shown], table.lower[shown], table.upper[shown]
    prior = _prior_interval(model, level)[:, shown]
    left, right = _limits(np.concatenate([estimate, lower, upper, [0]]), prior)

    new, ax, rows = ax is None, axes(ax), np.arange(len(shown))
    if new:
        ax.figure.set_figheight(1.4 + 0.28 * len(shown))  # type: ignore[union-attr]
    percent = f"{100 * level:.10g}%"
    if (stated := np.isfinite(prior).any(axis=0)).any():
        start, end = prior[:, stated].clip(left, right)
        ax.barh(rows[stated], end - start, 0.6, start, color="0.87", label=f"prior, {percent}")
    ax.axvline(0, color="0.4", linewidth=0.8)
    ax.hlines(rows, lower, upper, color="C0", linewidth=2, label=f"posterior, {percent}")
    ax.plot(estimate, rows, "o", color="C0", markersize=5, label="estimate")
    ax.set_yticks(rows, [table.names[j] for j in shown], parse_math=False)
    thinned = names is None and len(shown) < len(slopes)
    some = f" (the clearest {len(shown)} of {len(slopes):,})" if thinned else ""
    ax.set(xlim=(left, right), ylim=(len(shown) - 0.5, -0.5), xlabel=f"coefficient{some}")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return ax


def _clearest(table: Summary, places: Array) -> Array:
    clarity = abs(table.estimate) / np.where(table.std_error > 0, table.std_error, np.inf)
    return np.sort(places[np.argsort(-clarity[places], kind="stable")[:MOST_ROWS]])


def _named(table: Summary, names: Sequence[str]) -> Array:
    names = [names] if isinstance(names, str) else list(names)
    if not names or not set(names) <= set(table.names):
        raise ValueError(f"names must be some of {listing(table.names)}; got {names}.")
    return np.array([table.names.index(name) for name in names])


def _prior_interval(model: Any, level: float) -> Array:
    earlier, posterior = getattr(model, "prior", None), model.posterior_
    if not isinstance(earlier, Posterior):
        return np.hstack([part.prior_interval(level) for part in posterior._parts])
    ends = np.hstack([part.interval(level) for part in earlier._parts])
    places = {name: place for place, name in enumerate(earlier.names)}
    return ends[:, [places.get(name, own) for own, name in enumerate(posterior.names)]]


def _limits(points: Array, prior: Array) -> tuple[float, float]:
    """Cover the points, and as much of the priors as leaves the points apart."""
    span = np.ptp(points) or 1.0
    near = prior[(prior > points.min() - span / 2) & (prior < points.max() + span / 2)]
    points = np.append(points, near)
    return float(points.min() - span / 20), float(points.max() + span / 20)
