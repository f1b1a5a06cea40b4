"""Typed state as plain data, and back.

A dataclass or a named tuple is saved as a dict, under the names of its fields. Its annotations say
how to read it again, so neither the order of its fields nor the name of its class is in a pickle.
"""

from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

import numpy as np

State = TypeVar("State")


def plain(value: Any) -> Any:
    """Write typed state in dicts and lists. Arrays and public classes stay as they are."""
    if isinstance(value, np.bool_):  # whose name differs between numpy's versions
        return bool(value)
    if hasattr(value, "to_plain"):
        return value.to_plain()
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {name: plain(part) for name, part in value._asdict().items()}
    if isinstance(value, dict):  # as pairs, since skops would turn some keys into text
        return [[key, plain(part)] for key, part in value.items()]
    return [plain(part) for part in value] if isinstance(value, list | tuple) else value


def typed(kind: type[State], data: Any) -> State:
    """Read what `plain` wrote of a value of this type. A field that it lacks takes its default."""
    return cast(State, _read(kind, data))


def _read(kind: Any, data: Any) -> Any:
    origin = get_origin(kind)
    parts = get_args(kind)
    if data is None:
        return None
    if origin is UnionType or NoneType in parts:
        return _read(parts[0], data)
    if origin is dict:
        return {key: _read(parts[1], part) for key, part in data}
    if origin is list:
        return [_read(parts[0], part) for part in data]
    if origin is tuple:
        return tuple(data)
    if hasattr(kind, "from_plain"):
        return kind.from_plain(data)
    if is_dataclass(kind) or hasattr(kind, "_asdict"):
        hints = get_type_hints(kind)
        return cast(Any, kind)(**{name: _read(hints[name], part) for name, part in data.items()})
    return data
