"""The Axes that a plot draws on, and users' text as labels."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LONGEST = 44  # characters of a label
CHARACTER = 0.08  # inches


def axes(ax: "Axes | None", width: float = 6.4, height: float = 4.8) -> "Axes":
    """Return `ax`, or the Axes of a new figure of this size in inches."""
    return side_by_side(1, width, height)[0] if ax is None else ax


def side_by_side(count: int, width: float, height: float) -> list["Axes"]:
    """Return those of a new figure."""
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("mapreg.plot needs matplotlib: pip install matplotlib") from error
    figure = plt.figure(layout="constrained", figsize=(width, height))
    return [figure.add_subplot(1, count, 1 + k) for k in range(count)]


def labels(names: Any) -> list[str]:
    """Return names on one line each, with the middle of a long one left out if they stay apart."""
    whole = [name if name.isprintable() else repr(name) for name in map(str, names)]
    half = LONGEST // 2
    short = [
        text if len(text) <= LONGEST else f"{text[: half - 1]}…{text[-half:]}" for text in whole
    ]
    return [
        text if short.count(text) == 1 else name for text, name in zip(short, whole, strict=True)
    ]


def legend_beside(
    ax: "Axes", handles: list[Any], texts: list[str], title: str | None = None
) -> None:
    """Put it outside the Axes, where it covers nothing."""
    # The texts are set afterwards, or a name that starts with an underscore would be left out.
    place: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
    legend = ax.legend(handles, [""] * len(handles), frameon=False, **place)
    for shown, text in zip(legend.get_texts(), texts, strict=True):
        shown.set(text=text, parse_math=False)
    if title:
        legend.set_title(labels([title])[0])
        legend.get_title().set_parse_math(False)


def room_for(texts: list[str]) -> float:
    """Return about the width of the longest, in inches."""
    return CHARACTER * max(map(len, texts), default=0)


def few_ticks(ax: "Axes") -> None:
    """Keep the numbers along a linear x axis from running into each other."""
    ax.locator_params(axis="x", nbins=5)
    ax.ticklabel_format(axis="x", scilimits=(-3, 5), useMathText=True)
