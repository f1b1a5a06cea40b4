"""A matrix that is never written out."""

from collections.abc import Callable
from typing import Any, Self

from mapreg._typing import Array


class Operator:
    """A matrix A, given as the functions rows -> rows @ A and rows -> rows @ A.T."""

    __array_ufunc__ = None  # so that `array @ operator` comes to `__rmatmul__`

    def __init__(self, forward: Callable[[Any], Array], backward: Callable[[Any], Array]) -> None:
        self.forward = forward
        self.backward = backward

    def __rmatmul__(self, rows: Any) -> Array:
        return self.forward(rows)

    @property
    def T(self) -> Self:
        return type(self)(self.backward, self.forward)
