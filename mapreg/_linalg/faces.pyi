from typing import Literal

from mapreg._linalg.descent import Separable
from mapreg._typing import Array

class FaceSearch:
    exact: Literal[True]
    damping: float
    least_pivot: float
    def __init__(self, matrix: Array, rough: bool = False) -> None: ...
    def maximise(
        self,
        theta: Array,
        gradient: Array,
        prior: Separable,
        ridge: Array,
        rounding: float,
        goal: float = 0,
        forcing: float = 0,
    ) -> tuple[Array, float, float]: ...
    def update(self, step: Array, fall: Array) -> None: ...
