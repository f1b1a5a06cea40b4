"""Read a model in one thread while another fits it."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Model = TypeVar("Model")
Method = TypeVar("Method", bound=Callable[..., Any])


def snapshot(model: Model) -> Model:
    """The model as it is now. A fit replaces its dict of attributes whole, and this keeps it."""
    view = object.__new__(type(model))
    view.__dict__ = model.__dict__
    return view


def on_snapshot(method: Method) -> Method:
    """Make a method that only reads the model see one fit from start to end."""

    @wraps(method)
    def read(self: Any, *arguments: Any, **named: Any) -> Any:
        return method(snapshot(self), *arguments, **named)

    return cast(Method, read)
