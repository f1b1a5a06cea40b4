"""Estimates and their intervals, in front of their priors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mapreg._estimators.attributes import has_intercept
from mapreg._posterior.public import Posterior
from mapreg._reports.intervals import intervals
from mapreg._reports.mixed import level_mask
from mapreg._reports.report import places_in
from mapreg._reports.summary import Summary
from mapreg._terms.columns import listing
from mapreg._typing import Array
from mapreg._wrappers.intervals import unwrapped
from mapreg.plot._axes import axes, few_ticks, labels, room_for
from mapreg.plot._units import PER_DEVIATION, deviations

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_ROWS = 40
FURTHEST = 230  # the logarithm of a ratio, beyond which a log axis overflows


def coefficients(
    model: Any,
    *,
    names: Sequence[str] | None = None,
    level: float = 0.95,
    standardize: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw each coefficient's estimate and interval, with its prior's interval behind.

    Parameters
    ----------
    model : estimator, Pipeline, fitted search or Summary
        A fitted model that has a `posterior_`, or a wrapper that ends in one. Of several classes,
        each is drawn against the mean of all. A `Summary` is drawn as it is, at its own level and
        without priors; ratios go on a log axis.
    names : list of str, optional
        The coefficients to draw, as `summary` names them. By default all but the intercept,
        offsets and the levels of random effects are drawn or, of more than 40, the 40 that are
        most standard errors from zero. A model that has only levels has those drawn.
    level : float, default=0.95
        The probability inside each interval, the prior's too.
    standardize : bool, default=False
        Whether to draw a model's effect of one standard deviation of each column. Without
        `names`, the rows are then the largest 40 at most, in order of size.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.
    """
    if not isinstance(model, Summary):
        model = unwrapped(model)[1]
        table = _table(model, level)
    elif standardize:
        raise ValueError("standardize needs the model, which knows the spread of its columns.")
    else:
        table = model
        model = None
    numbers = np.array([table.estimate, table.lower, table.upper])
    if table.exponentiated:
        with np.errstate(divide="ignore"):
            numbers = np.log(numbers)
    units = np.ones(len(table.names))
    if standardize:
        units = _by_coefficient(model, deviations(model), 1.0)
    slopes = _slopes(table, model)
    if names is not None:
        shown = _named(table, names)
    elif standardize:
        shown = slopes[np.argsort(-abs(numbers[0] * units)[slopes], kind="stable")[:MOST_ROWS]]
    else:
        shown = _clearest(table, numbers[0], slopes)
    with np.errstate(invalid="ignore"):  # a constant column under a flat prior
        prior = _prior_interval(model, level, shown) * units[shown]
    texts = labels(table.names[j] for j in shown)
    ax = axes(ax, 5.6 + room_for(texts), 1.4 + 0.28 * len(shown))
    _draw(ax, table, numbers[:, shown] * units[shown], prior)
    ax.set_yticks(np.arange(len(shown)), texts, parse_math=False)
    subject = (
        "odds ratio" if table.odds_ratios else "ratio" if table.exponentiated else "coefficient"
    )
    subject = table.subject[0].lower() + table.subject[1:] if table.subject else subject
    subject += PER_DEVIATION * standardize
    if len(table.classes or ()) > 2 and not table.subject:
        subject += f"\nagainst {table.reference or 'the mean of the classes'}"
    if names is None and len(shown) < len(slopes):
        subject += (
            f"\n(the {'largest' if standardize else 'clearest'} {len(shown)} of {len(slopes):,})"
        )
    ax.set_xlabel(subject, parse_math=False)
    return ax


def _table(model: Any, level: float) -> Summary:
    """Return the summary, less the shift that several classes share, which no data can see."""
    names = model._posterior().names
    count = model._posterior()._parts[0].layout.n_shared
    if count < 3 or len(set(names)) < len(names):
        return model.summary(level=level)  # type: ignore[no-any-return]
    width = len(names) // count
    contrasts = {
        name: {other: (other == name) - 1 / count for other in names[j % width :: width]}
        for j, name in enumerate(names)
    }
    return model.summary(level=level, contrasts=contrasts)  # type: ignore[no-any-return]


def _by_coefficient(model: Any, of_columns: Array, of_intercept: Any) -> Array:
    """Return a value for each row of the summary."""
    layouts = [part.layout for part in model._posterior()._parts]
    values = np.insert(of_columns, 0, of_intercept) if has_intercept(model) else of_columns
    return np.concatenate([layout.by_column(values) for layout in layouts])


def _slopes(table: Summary, model: Any) -> Array:
    if model is None:
        slopes = np.array([name.rpartition(": ")[2] != "intercept" for name in table.names])
        levels = table._is_level
    else:
        levels = np.concatenate([level_mask(part) for part in model._posterior()._parts])
        levels |= table._is_level
        slopes = _by_coefficient(model, np.ones(np.shape(model.coef_)[-1], dtype=bool), False)
    slopes &= (table.lower != table.upper) | (table.estimate == table.exponentiated)  # offsets
    reference = table.lower == table.upper
    if (slopes & ~levels & ~reference).any():
        slopes &= ~levels
    return np.flatnonzero(slopes | ~slopes.any())


def _clearest(table: Summary, estimate: Array, places: Array) -> Array:
    with np.errstate(all="ignore"):
        error = table.std_error / (table.estimate if table.exponentiated else 1)
        clarity = abs(estimate) / np.where(error > 0, error, np.inf)
    return np.sort(places[np.argsort(-clarity[places], kind="stable")[:MOST_ROWS]])


def _named(table: Summary, names: Sequence[str]) -> Array:
    names = [names] if isinstance(names, str) else list(names)
    if not names or not set(names) <= set(table.names):
        raise ValueError(f"names must be some of {listing(table.names)}; got {names}.")
    return np.array([table.names.index(name) for name in names])


def _prior_interval(model: Any, level: float, shown: Array) -> Array:
    """Return the ends of the priors; infinite ones if they are not of the quantities drawn."""
    endless = np.array([[-np.inf], [np.inf]])
    if model is None or model._posterior()._parts[0].layout.shift_invariant:
        return endless.repeat(len(shown), axis=1)
    earlier = getattr(model, "prior", None)
    posterior = model.posterior_
    if isinstance(earlier, Posterior):
        ends = np.hstack([*(intervals(part, level) for part in earlier._parts), endless])
        return np.asarray(ends[:, places_in(earlier, posterior.names)][:, shown])
    chosen = np.isin(np.arange(len(posterior.names)), shown).reshape(len(posterior._parts), -1)
    pairs = zip(posterior._parts, chosen, strict=True)
    return np.asarray(
        np.hstack([part.prior_interval(level, mask) for part, mask in pairs])[:, shown]
    )


def _draw(ax: "Axes", table: Summary, numbers: Array, prior: Array) -> None:
    """Draw coefficients, or the ratios that they are the logarithms of."""
    finite = numbers[abs(numbers) < (FURTHEST if table.exponentiated else np.inf)]
    limits = _limits(np.append(finite, 0), prior)
    rows = np.arange(numbers.shape[1])
    shown = np.exp if table.exponentiated else np.asarray
    estimate, lower, upper = shown(numbers.clip(*limits))
    percent = f"{100 * table.level:.10g}%"
    if (stated := np.isfinite(prior).any(axis=0) & (np.ptp(prior.clip(*limits), axis=0) > 0)).any():
        start, end = prior[:, stated].clip(*limits)
        ax.barh(rows[stated], end - start, 0.6, start, color="0.87", label=f"prior, {percent}")
    ax.axvline(float(table.exponentiated), color="0.4", linewidth=0.8)
    ax.hlines(rows, lower, upper, color="C0", linewidth=2, label=f"interval, {percent}")
    ax.plot(estimate, rows, "o", color="C0", markersize=5, label="estimate")
    if table.exponentiated:
        _ratio_ticks(ax, *limits)
    else:
        few_ticks(ax)
    ax.set(xlim=shown(limits), ylim=(len(rows) - 0.5, -0.5))
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)


def _ratio_ticks(ax: "Axes", left: float, right: float) -> None:
    """Label a log axis with a few plain numbers."""
    from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

    decades = (right - left) / np.log(10)
    spaced = LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,), numticks=8)
    ax.set_xscale("log")
    ax.xaxis.set_major_locator(MaxNLocator(5) if decades < 0.8 else spaced)
    ax.xaxis.set_major_formatter("{x:.10g}" if max(-left, right) < 10 else "{x:.0e}")
    ax.xaxis.set_minor_locator(NullLocator())


def _limits(points: Array, prior: Array) -> tuple[float, float]:
    """Cover the points, and as much of the priors as leaves the points apart."""
    span = np.ptp(points) or 1.0
    near = prior[(prior > points.min() - span / 2) & (prior < points.max() + span / 2)]
    points = np.append(points, near)
    return float(points.min() - span / 20), float(points.max() + span / 20)
