"""The average prediction against one column."""

from typing import TYPE_CHECKING, Any

import numpy as np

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
        `level`, `y`, `method`, `sample_weight` and `groups`, as for `marginal_means`.

    Returns
    -------
    matplotlib Axes
        Several classes or targets each have a colour too.
    """
    source = Source(model, X)
    variable = variable_at(source, position_of(source, column))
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
