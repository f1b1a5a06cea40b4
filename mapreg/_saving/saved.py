"""What keeps a saved model opening: public paths and plain data in its pickle, and a version."""

from inspect import signature
from typing import Any

from sklearn import config_context

from mapreg._saving.upgrades import upgraded

FORMAT_VERSION = 4
ROUTED = "fit", "partial_fit", "predict", "score"  # the methods that can request metadata


def claim(namespace: dict[str, Any]) -> None:
    """Make pickles name this public module, so that the code behind it is free to move."""
    for name in namespace["__all__"]:
        if isinstance(namespace.get(name), type):
            namespace[name].__module__ = namespace["__name__"]


class Saved:
    """Stamps the state with its format, and writes it in types that pickle and skops both take."""

    def __getstate__(self) -> dict[str, Any]:
        state = {name: _plain(value) for name, value in dict(vars(self)).items()}
        if (request := state.pop("_metadata_request", None)) is not None:  # its class is private
            methods = (name for name in ROUTED if hasattr(self, f"set_{name}_request"))
            state["_requests"] = {name: dict(getattr(request, name).requests) for name in methods}
        return state | {"_format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop("_format_version")
        requests = state.pop("_requests", {})
        if version > FORMAT_VERSION:
            raise ValueError(
                f"This {type(self).__name__} was saved in format {version}, and this release of "
                f"mapreg reads up to format {FORMAT_VERSION}. Upgrade mapreg."
            )
        if version < FORMAT_VERSION:
            state = upgraded(state, version, signature(type(self).__init__).parameters)
        self.__dict__.update({name: _restored(value) for name, value in state.items()})
        for method, requested in requests.items():
            with config_context(enable_metadata_routing=True):
                getattr(self, f"set_{method}_request")(**requested)


def _plain(value: Any) -> Any:
    """Write a pandas series, or a dict with a range among its keys, as a tagged dict."""
    if hasattr(value, "iloc") and value.ndim == 1:
        return {"_series": [value.to_numpy(), value.index.tolist(), value.name]}
    if type(value) is dict and any(isinstance(key, range) for key in value):
        keys = [[key.start, key.stop, key.step] if isinstance(key, range) else key for key in value]
        return {"_ranges": [keys, list(value.values())]}
    return [_plain(each) for each in value] if type(value) is list else value


def _restored(value: Any) -> Any:
    if type(value) is dict and value.keys() == {"_series"}:
        import pandas as pd

        values, index, name = value["_series"]
        return pd.Series(values, None if index == list(range(len(index))) else index, name=name)
    if type(value) is dict and value.keys() == {"_ranges"}:
        keys, values = value["_ranges"]
        keys = [range(*key) if isinstance(key, list) else key for key in keys]
        return dict(zip(keys, values, strict=True))
    return [_restored(each) for each in value] if type(value) is list else value
