"""The error for a name that only scikit-learn offers."""

import dis
import inspect
from importlib import import_module
from typing import NoReturn


def refuse(name: str) -> NoReturn:
    """Say where to get the name, both to ``module.name`` and to ``from module import name``."""
    if name.startswith("_") or name not in import_module("sklearn.linear_model").__all__:
        raise AttributeError(f"module {__package__!r} has no attribute {name!r}")
    message = f"{__package__} does not offer {name}. Take it from sklearn.linear_model."
    # An import statement would drop an AttributeError's message, and hasattr takes no other error.
    frame = inspect.currentframe()
    caller = frame and frame.f_back
    if caller and dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM":
        raise ImportError(message, name=__package__)
    raise AttributeError(message)
