"""The average prediction against one column."""

from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from mapreg._estimators.survival import SurvivalEstimator
from mapreg._inputs.parameters import checked_times
from mapreg._terms.terms import label
from mapreg._typing import Array
from mapreg._wrappers.changed_rows import Source, numbers_at
from mapreg._wrappers.effects import marginal_means
from mapreg._wrappers.variables import Variable, position_of, variable_at
from mapreg.plot._axes import axes, few_ticks, labels, legend_beside, room_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes

N_POINTS = 80  # of a curve
MOST_TICKS = 1000  # of a rug
MOST_CURVES = 20
MOST_LEVELS = 60
QUANTILES = 0.1, 0.5, 0.9  # at which a number is shown as `by`


def effects(
    model: Any,
    X: Any,
    column: str | int,
    *,
    by: str | int | None = None,
    ax: "Axes | None" = None,
    **options: Any,
) -> "Axes":
    """Draw `marginal_means`: a curve with a band and a rug, or points with bars and counts.

    For a survival model it draws the average chance of survival against the time, with a curve for
    each level of the column, or for three of its values. Cox's curves have no band.

    Parameters
    ----------
    model, X
        As for `marginal_means`.
    column : name or position
        The column of X along the horizontal axis, in its own units.
    by : name or position, optional
        A column whose levels each get a colour. A number is shown at its 10th, 50th and 90th
        percentiles.
    ax : matplotlib Axes, optional
        Where to draw. By default, on a new figure.
    **options
        `times`, `level`, `y`, `method`, `sample_weight` and `groups`, as for `marginal_means`.

    Returns
    -------
    matplotlib Axes
        Several classes or targets each have a colour too.
    """
    source = Source(model, X)
    variable = variable_at(source, position_of(source, column))
    if isinstance(source.model, SurvivalEstimator):
        return _survival_curves(model, X, [column, *[by] * (by is not None)], ax, options)
    x = None if variable.levels else _observed(source, variable)
    values = list(variable.levels or []) if x is None else _grid(x)
    at: dict[str | int, Any] = {variable.position: values}
    colours, title = [""], None
    if by is not None:
        other = variable_at(source, position_of(source, by))
        if other.position == variable.position:
            raise ValueError(f"by must be another column than {variable.name!r}.")
        shown = other.levels or _typical(_observed(source, other))
        at = {other.position: shown} | at
        colours, title = [label(value) for value in shown], other.name
    if len(colours) > MOST_CURVES or (x is None and len(values) > MOST_LEVELS):
        raise ValueError(
            f"A plot is limited to {MOST_LEVELS} levels along its axis, and {MOST_CURVES} for by. "
            "Draw some of them from marginal_means."
        )
    table = marginal_means(model, X, at, **options)
    numbers = np.reshape([table.estimate, table.lower, table.upper], (3, -1, len(values)))
    first_names = table.names[:: len(colours) * len(values)]
    outputs = [name.removesuffix(_suffix(source, at)).removesuffix(": ") for name in first_names]
    texts = labels(
        ", ".join(filter(None, (output, colour))) for output in outputs for colour in colours
    )
    width = max(5.6, 0.17 * len(values) * (x is None))
    ax = axes(ax, width + (room_for([*texts, *labels([title or ""])]) + 0.6) * (len(texts) > 1), 4)
    if x is None:
        handles = _points(ax, numbers, _counted(source, variable))
    else:
        handles = _curves(ax, numbers, np.array(values), x)
    ax.set_xlabel(labels([variable.name])[0], parse_math=False)
    quantity = str(table.subject).removeprefix("Averages of ").removeprefix("the ")
    ax.set_ylabel(f"{quantity}\nwith {100 * table.level:.10g}% interval", parse_math=False)
    if len(texts) > 1:
        legend_beside(ax, handles, texts, title if len(outputs) == 1 else None)
    return ax


def _survival_curves(
    model: Any, X: Any, columns: list[Any], ax: "Axes | None", options: dict[str, Any]
) -> "Axes":
    source = Source(model, X)
    variables = [variable_at(source, position_of(source, column)) for column in columns]
    at: dict[str | int, Any] = {
        each.position: each.levels or _typical(_observed(source, each)) for each in variables
    }
    if len(at) < len(variables):
        raise ValueError(f"by must be another column than {variables[0].name!r}.")
    texts = labels(", ".join(map(label, values)) for values in product(*at.values()))
    if len(texts) > MOST_CURVES:
        raise ValueError(
            f"A plot is limited to {MOST_CURVES} curves. Draw some of them from marginal_means."
        )
    likelihood = source.model._fitted_likelihood()
    if (times := options.pop("times", None)) is None:
        scores = np.atleast_2d(source.model._scores(source.transformed(source.X)).T)
        times = likelihood.telling_times(scores, N_POINTS)
    times = np.unique(checked_times(times))
    table = marginal_means(model, X, at, times=times, **options)
    numbers = np.reshape([table.estimate, table.lower, table.upper], (3, len(times), -1))
    title = ", ".join(each.name for each in variables)
    ax = axes(ax, 6.2 + room_for([*texts, *labels([title])]), 4)
    handles = _curves(ax, numbers.swapaxes(1, 2), times, times[:0])
    has_band = likelihood.sum_over_rows
    for line in handles:
        line.set_drawstyle("default" if has_band else "steps-post")
    band = f"\nwith {100 * table.level:.10g}% interval" * has_band
    ax.set(xlabel="time", ylabel=f"chance of survival{band}", ylim=(0, 1.02))
    legend_beside(ax, handles, texts, title)
    return ax


def _suffix(source: Source, at: dict[Any, Any]) -> str:
    """Return the name of the first row of means, after any class or target."""
    return ":".join(f"{source.names[j]}[{label(values[0])}]" for j, values in at.items())


def _observed(source: Source, variable: Variable) -> Array:
    if not len(variable.places):
        raise ValueError(f"The model does not use the column {variable.name!r}.")
    x = numbers_at(source.X, variable.position)
    return np.asarray(x[np.isfinite(x)])


def _typical(x: Array) -> list[float]:
    distinct = np.unique(x)
    if len(distinct) <= 5:
        return list(distinct.tolist())
    quantiles = np.unique(np.quantile(x, QUANTILES))
    digits = 3 + int(np.log10(max(abs(quantiles).max() / (np.ptp(quantiles) or np.inf), 1)))
    return list(dict.fromkeys(float(f"{value:.{digits}g}") for value in quantiles))


def _grid(x: Array) -> list[float]:
    """Even steps, and quantiles too, which follow a curve where most of a skewed column lies."""
    shares = np.linspace(0, 1, N_POINTS // 2)
    return list(
        np.unique([np.linspace(x.min(), x.max(), len(shares)), np.quantile(x, shares)]).tolist()
    )


def _counted(source: Source, variable: Variable) -> list[str]:
    factor = source.factor(variable.position)
    counts = dict(zip(factor.values, factor.counts.tolist(), strict=True))
    pairs = zip(labels(map(label, variable.levels or [])), variable.levels or [], strict=True)
    return [f"{text}\nn = {counts.get(level, 0):,}" for text, level in pairs]


def _curves(ax: "Axes", numbers: Array, grid: Array, x: Array) -> list[Any]:
    handles = []
    for k, (estimate, lower, upper) in enumerate(numbers.swapaxes(0, 1)):
        handles += ax.plot(grid, estimate, color=f"C{k}", linestyle="-" if k < 10 else "--")
        ax.fill_between(grid, lower, upper, color=f"C{k}", alpha=0.18, linewidth=0)
    ticks = np.sort(x)[:: len(x) // MOST_TICKS + 1]
    style: dict[str, Any] = {"marker": 2, "linestyle": "None", "color": "0.2", "alpha": 0.4}
    ax.plot(ticks, np.zeros(len(ticks)), transform=ax.get_xaxis_transform(), **style)
    few_ticks(ax)
    return handles


def _points(ax: "Axes", numbers: Array, texts: list[str]) -> list[Any]:
    handles = []
    places = np.arange(len(texts))
    count = numbers.shape[1]
    for k, (estimate, lower, upper) in enumerate(numbers.swapaxes(0, 1)):
        dodged = places + (k - (count - 1) / 2) * min(0.15, 0.7 / count)
        ax.vlines(dodged, lower, upper, color=f"C{k}", linewidth=2)
        handles += ax.plot(dodged, estimate, "o" if k < 10 else "s", color=f"C{k}")
    is_crowded = room_for([line for text in texts for line in text.split("\n")]) * len(texts) > 4.5
    texts = [text.replace("\n", ", ") for text in texts] if is_crowded else texts
    ax.set_xticks(places, texts, parse_math=False, rotation=90 * is_crowded)
    ax.set_xlim(-0.5, len(texts) - 0.5)
    return handles
