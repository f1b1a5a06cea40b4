"""What keeps a saved model opening: public paths in its pickle, and a format version."""

from typing import Any

FORMAT_VERSION = 1


def claim(namespace: dict[str, Any]) -> None:
    """Make pickles name this public module, so that the code behind it is free to move."""
    for name in namespace["__all__"]:
        if isinstance(namespace.get(name), type):
            namespace[name].__module__ = namespace["__name__"]


class Saved:
    """Stamps the state with its format. A migration from an older one belongs in `__setstate__`."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop("_format_version")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"This {type(self).__name__} was saved in format {version}, and this release of "
                f"mapreg reads up to format {FORMAT_VERSION}. Upgrade mapreg."
            )
        self.__dict__.update(state)
