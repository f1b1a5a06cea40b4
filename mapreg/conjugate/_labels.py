"""Match pandas arguments by label, to each other and to those that a distribution was made from."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

Method = TypeVar("Method", bound=Callable[..., Any])


def by_label(method: Method) -> Method:
    """Put labelled arguments in one order, which the distribution that results remembers.

    Axes are counted from the last, as broadcasting counts them.
    """

    @wraps(method)
    def matched(self: Any, *given: Any, **named: Any) -> Any:
        labels = dict(vars(self).get("_labels", {}))
        given = tuple(_aligned(value, labels) for value in given)
        result = method(self, *given, **{k: _aligned(v, labels) for k, v in named.items()})
        made = self if result is None else result
        if labels and np.ndim(next(iter(vars(made).values()))):
            vars(made)["_labels"] = labels
        return result

    return cast(Method, matched)


def _aligned(value: Any, labels: dict[int, list[Any]]) -> Any:
    """Return `value` in the order of `labels`, which takes those of any axis that it lacks."""
    for axis, index in enumerate(value.axes if hasattr(value, "iloc") else ()):
        given = index.tolist()
        place = value.ndim - axis
        known = labels.setdefault(place, given)
        if given == known:
            continue
        if not index.is_unique or len(given) != len(known) or set(given) != set(known):
            # Default labels count by position, unless the others are those numbers reordered.
            if known == list(range(len(known))):
                labels[place] = given
            if labels[place] is given or given == list(range(len(given))):
                continue
            odd = [label for label in [*given, *known] if (label in given) != (label in known)]
            fault = f"{odd[0]!r} is not in all of them" if odd else "some are repeated"
            raise ValueError(
                f"The labels of the groups do not match: {fault}. Reindex them alike, with "
                "fill_value=0 for counts, or use .to_numpy() to pair them by position."
            )
        value = value.take(index.get_indexer(known), axis=axis)
    return value
