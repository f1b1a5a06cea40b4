"""Warnings that point at the user's own line, and messages that several layers share."""

import inspect
import warnings

WITHIN = "mapreg.", "contextlib"  # a fit runs inside a context manager


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Blame the first caller outside the package, however deep this is."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(WITHIN):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, category, stacklevel=level)


class PriorWarning(UserWarning):
    """A `prior_scale` is so small that the fit explains little of what the data clearly could.

    A search over a wide grid can silence it with
    ``warnings.simplefilter("ignore", mapreg.PriorWarning)``.
    """


def changed(parameter: str) -> str:
    return (
        f"{parameter} has changed since the earlier rows were fitted, and they cannot be read "
        "again. Change it back, or start afresh with fit or a clone."
    )
