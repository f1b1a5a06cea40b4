"""The Axes that a plot draws on."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes(ax: "Axes | None") -> "Axes":
    """Return `ax`, or the Axes of a new figure."""
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("mapreg.plot needs matplotlib: pip install matplotlib") from error
    new: Axes = plt.subplots(layout="constrained")[1]
    return new
