from typing import Literal, Protocol

from mapreg._linalg.lines import Lines
from mapreg._typing import Array

FUTILE: float

class Separable(Protocol):
    @property
    def mean(self) -> Array: ...
    @property
    def l1(self) -> Array: ...
    @property
    def lower(self) -> Array: ...
    @property
    def upper(self) -> Array: ...

def nearest_to_entering(
    theta: Array, gradient: Array, prior: Separable, chosen: Array, least: float
) -> tuple[Array, Array]: ...

class SparseDescent:
    exact: Literal[False]
    def __init__(
        self,
        lines: Lines,
        weights: Array | None,
        sums: Array,
        weight: float,
        shift: Array | None = None,
    ) -> None: ...
    def maximise(
        self,
        theta: Array,
        gradient: Array,
        prior: Separable,
        ridge: Array,
        rounding: float,
        goal: float,
        forcing: float,
    ) -> tuple[Array, float, float]: ...
